//! Whole nodes in the simulator: at scale, on bad networks, and on adapters that fail.

mod addressing;
mod counting;
mod cramped;
mod faults;
mod isolation;
mod limits;
mod lives;
mod networks;
mod recovery;
mod recovery_of_nodes;
mod scale;
mod simulator;
mod transfers;
#[expect(dead_code, reason = "it also serves the messaging suite")]
#[path = "../messaging/world.rs"]
mod world;

use std::net::SocketAddr;
use std::time::Duration;

use verbline::sim::{Counters, Quirk, Simulation};
use verbline::{Error, QpKind, Transport};

use world::{End, Fabric, World, pattern};

const KINDS: [QpKind; 3] = [QpKind::Rc, QpKind::Ud, QpKind::Xrc];

fn fabric(qp: QpKind, quirks: &'static [Quirk]) -> Fabric {
    Fabric { transport: Transport::Rdma, qp, quirks: Some(quirks) }
}

impl World {
    fn sim(&mut self) -> &mut Simulation {
        self.simulation.as_mut().unwrap()
    }

    fn counters(&self, member: usize) -> Counters {
        self.simulation.as_ref().unwrap().counters(self.hosts[member])
    }

    fn pass(&mut self, time: Duration) {
        let end = self.elapsed() + time;
        self.until("the time is up", |world| world.elapsed() >= end);
    }

    /// Adds a client and a server on default settings, and connects them.
    fn add_pair(&mut self) -> (End, End) {
        let [client, server] = [(); 2].map(|()| self.add(verbline::Worker::builder()));
        let address = self.listen(server);
        self.connect(client, server, address)
    }

    fn try_connect(
        &mut self,
        client: usize,
        server: usize,
        address: SocketAddr,
    ) -> Result<(End, End), Error> {
        let (before, near) = (self.record(server).connected.len(), self.dial(client, address));
        self.until("it is up or refused", |world| {
            let up = world.record(client).connected.contains(&near.1);
            world.closure(near).is_some() || (up && world.record(server).connected.len() > before)
        });
        match self.closure(near) {
            Some(closure) => Err(closure.error.clone().unwrap()),
            None => Ok((near, End(server, self.record(server).connected[before]))),
        }
    }

    /// Checks that a message of many packets crosses.
    #[track_caller]
    fn prove(&mut self, from: End, to: End) {
        let (before, message) = (self.received(to).len(), pattern(1, 100_000));
        self.send(from, &message);
        assert!(self.until_received(to, before + 1)[before] == message);
    }
}
