//! Two simulated workers whose counters can be compared.

use std::time::Duration;

use verbline::metrics::PeerMetrics;
use verbline::sim::{Host, Quirk, Simulation};
use verbline::{Builder, ConnectOptions, ConnectionId, Event, QpKind, Worker};

pub const ADDRESS: &str = "127.0.0.1:7471";

/// A client and a server that echoes calls, in that order.
pub struct Pair {
    pub simulation: Simulation,
    pub workers: [Worker; 2],
    pub server: Host,
    pub address: std::net::SocketAddr,
    /// How many messages of any kind each program has been given.
    pub got: [u64; 2],
    pub missed: u64,
    /// The server's end of the latest connection.
    pub accepted: Option<ConnectionId>,
}

impl Pair {
    pub fn new(builder: &Builder) -> Self {
        Self::with_quirks(builder, &[])
    }

    pub fn with_quirks(builder: &Builder, quirks: &[Quirk]) -> Self {
        let mut simulation = Simulation::new(1);
        let [(_, client), (host, mut server)] = ["client", "server"].map(|name| {
            let (host, mut workers) =
                simulation.start_workers(builder.clone().name(name).no_auth(), 1, quirks).unwrap();
            (host, workers.remove(0))
        });
        server.serve("echo").unwrap();
        server.serve_stream("sink").unwrap();
        let address = server.listen(ADDRESS).unwrap();
        Self {
            simulation,
            workers: [client, server],
            server: host,
            address,
            got: [0; 2],
            missed: 0,
            accepted: None,
        }
    }

    pub fn connect(&mut self, qp: QpKind) -> ConnectionId {
        let connection = self.workers[0].connect_with(self.address, ConnectOptions::new().qp(qp));
        self.settle();
        connection.unwrap()
    }

    pub fn settle(&mut self) {
        self.settle_watched(|_| ());
    }

    /// Runs for a second, and shows the workers before each step.
    pub fn settle_watched(&mut self, mut look: impl FnMut(&[Worker; 2])) {
        let end = self.simulation.elapsed() + Duration::from_secs(1);
        while self.simulation.elapsed() < end {
            look(&self.workers);
            self.simulation.step(&mut self.workers, |side, worker, event| match event {
                Event::Request { call, payload, .. } => {
                    self.got[side] += 1;
                    worker.reply(call, payload).unwrap();
                }
                Event::Message { .. }
                | Event::Reply { result: Ok(_), .. }
                | Event::StreamMessage { .. }
                | Event::Publication { .. } => self.got[side] += 1,
                Event::Connected { connection, .. } if side == 1 => {
                    self.accepted = Some(connection)
                }
                Event::Gap { missing, .. } => self.missed += missing,
                _ => {}
            });
        }
    }

    /// Each side's account of the other.
    pub fn accounts(&self) -> [PeerMetrics; 2] {
        self.workers.each_ref().map(|worker| {
            let metrics = worker.metrics().workers.remove(0);
            let [peer] = metrics.peers.try_into().unwrap();
            assert_eq!((metrics.stats, metrics.traffic), (worker.stats(), peer.traffic));
            peer
        })
    }
}
