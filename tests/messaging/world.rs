//! Workers on one thread, with a record of all that each has been told.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use verbline::sim::{self, Host, Quirk, Simulation};
use verbline::{Builder, CallId, ConnectOptions, ConnectionId, Error, Event, QpKind, SendError};
use verbline::{Stats, Transport, Worker};

/// Only a hang gets here, even under an emulated CPU.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// What a test runs over.
#[derive(Clone, Copy, Debug)]
pub struct Fabric {
    pub transport: Transport,
    pub qp: QpKind,
    /// If it is simulated, how its hosts differ from the usual.
    pub quirks: Option<&'static [Quirk]>,
}

impl Fabric {
    pub fn builder(self) -> Builder {
        Worker::builder().transport(self.transport).connect_timeout(PATIENCE).peer_timeout(PATIENCE)
    }

    pub fn options(self) -> ConnectOptions {
        ConnectOptions::new().qp(self.qp)
    }

    /// Less of everything where the device may be emulated.
    pub fn scaled(self, on_software: usize, on_verbs: usize) -> usize {
        if self.transport == Transport::Rdma && self.quirks.is_none() {
            on_verbs
        } else {
            on_software
        }
    }
}

/// One end of a connection: a worker of the world, and its id there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End(pub usize, pub ConnectionId);

#[derive(Debug)]
pub struct Closure {
    pub error: Option<Error>,
    pub unconfirmed: u64,
}

#[derive(Default)]
pub struct Record {
    pub connected: Vec<ConnectionId>,
    pub messages: BTreeMap<ConnectionId, Vec<Vec<u8>>>,
    pub requests: Vec<(CallId, Vec<u8>)>,
    pub replies: BTreeMap<CallId, Result<Vec<u8>, Error>>,
    pub writable: BTreeSet<ConnectionId>,
    pub closed: BTreeMap<ConnectionId, Closure>,
}

impl Record {
    pub fn note(&mut self, event: Event<'_>) {
        let concerned = match event {
            Event::Connected { connection, .. } => {
                self.connected.push(connection);
                connection
            }
            Event::Message { connection, payload, .. } => {
                self.messages.entry(connection).or_default().push(payload.to_vec());
                connection
            }
            Event::Request { call, payload, .. } => {
                self.requests.push((call, payload.to_vec()));
                call.connection()
            }
            Event::Reply { call, result, .. } => {
                let result = result.map(<[u8]>::to_vec).map_err(Error::clone);
                assert!(self.replies.insert(call, result).is_none(), "a call ended twice");
                call.connection()
            }
            Event::Writable { connection, .. } => {
                self.writable.insert(connection);
                connection
            }
            Event::Closed { connection, error, unconfirmed, .. } => {
                let closure = Closure { error: error.cloned(), unconfirmed };
                return assert!(self.closed.insert(connection, closure).is_none(), "closed twice");
            }
            _ => return,
        };
        assert!(!self.closed.contains_key(&concerned), "{event:?} came after the close");
    }
}

pub struct Member {
    /// `None` once dropped.
    pub worker: Option<Worker>,
    pub record: Record,
    /// Not polled for now.
    pub paused: bool,
}

pub struct World {
    pub fabric: Fabric,
    pub members: Vec<Member>,
    pub simulation: Option<Simulation>,
    /// In a simulation, each member's host.
    pub hosts: Vec<Host>,
    start: Instant,
}

impl World {
    pub fn new(fabric: Fabric) -> Self {
        Self::seeded(fabric, sim::seeds(0..1).next().unwrap())
    }

    pub fn seeded(fabric: Fabric, seed: u64) -> Self {
        let simulation = fabric.quirks.map(|_| Simulation::new(seed));
        Self { fabric, members: Vec::new(), simulation, hosts: Vec::new(), start: Instant::now() }
    }

    pub fn elapsed(&self) -> Duration {
        self.simulation.as_ref().map_or_else(|| self.start.elapsed(), Simulation::elapsed)
    }

    /// A client and a server on default settings, connected.
    pub fn pair(fabric: Fabric) -> (Self, End, End) {
        Self::pair_with(fabric, fabric.builder(), fabric.builder())
    }

    pub fn pair_with(fabric: Fabric, client: Builder, server: Builder) -> (Self, End, End) {
        let mut world = Self::new(fabric);
        let (client, server) = (world.add(client), world.add(server));
        let address = world.listen(server);
        let (near, far) = world.connect(client, server, address);
        (world, near, far)
    }

    pub fn add(&mut self, builder: Builder) -> usize {
        self.add_node(builder, 1)[0]
    }

    pub fn add_node(&mut self, builder: Builder, workers: usize) -> Vec<usize> {
        let first = self.members.len();
        let workers = match self.simulation.as_mut().zip(self.fabric.quirks) {
            Some((simulation, quirks)) => {
                let (host, workers) = simulation.start_workers(builder, workers, quirks).unwrap();
                self.hosts.extend(workers.iter().map(|_| host));
                workers
            }
            None => builder.build_many(workers).unwrap(),
        };
        let member =
            |worker| Member { worker: Some(worker), record: Record::default(), paused: false };
        self.members.extend(workers.into_iter().map(member));
        (first..self.members.len()).collect()
    }

    pub fn worker(&mut self, member: usize) -> &mut Worker {
        self.members[member].worker.as_mut().unwrap()
    }

    pub fn stats(&self, member: usize) -> Stats {
        self.members[member].worker.as_ref().unwrap().stats()
    }

    pub fn record(&self, member: usize) -> &Record {
        &self.members[member].record
    }

    pub fn listen(&mut self, member: usize) -> SocketAddr {
        self.worker(member).listen("127.0.0.1:0").unwrap()
    }

    /// Starts a connection without waiting for it.
    pub fn dial(&mut self, client: usize, address: impl std::fmt::Display) -> End {
        let options = self.fabric.options();
        End(client, self.worker(client).connect_with(address, options).unwrap())
    }

    pub fn connect(&mut self, client: usize, server: usize, address: SocketAddr) -> (End, End) {
        let before = self.record(server).connected.len();
        let near = self.dial(client, address);
        self.until_connected(near);
        self.until("the server is connected", |world| {
            world.record(server).connected.len() > before
        });
        (near, End(server, self.record(server).connected[before]))
    }

    pub fn until_connected(&mut self, end: End) {
        self.until("the connection is up", |world| {
            assert!(world.closure(end).is_none(), "{:?}", world.closure(end));
            world.record(end.0).connected.contains(&end.1)
        });
    }

    /// Polls every member once.
    pub fn step(&mut self) {
        let mut progress = false;
        for Member { worker, record, paused, .. } in &mut self.members {
            if let Some(worker) = worker.as_mut().filter(|_| !*paused) {
                progress |= worker.poll(|_, event| record.note(event));
            }
        }
        if let Some(simulation) = &mut self.simulation {
            let polled = self.members.iter_mut().filter(|member| !member.paused);
            simulation.advance(polled.filter_map(|member| member.worker.as_mut()));
        } else if !progress {
            // The control threads need a core too.
            std::thread::yield_now();
        }
    }

    pub fn until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        let deadline = self.elapsed() + PATIENCE;
        while !holds(self) {
            assert!(self.elapsed() < deadline, "never came to pass: {what}");
            self.step();
        }
    }

    pub fn try_send(
        &mut self,
        End(member, connection): End,
        message: &[u8],
    ) -> Result<(), SendError> {
        self.worker(member).send(connection, message)
    }

    /// Polls for as long as the connection is full.
    pub fn send(&mut self, end: End, message: &[u8]) {
        self.until("the message is accepted", |world| match world.try_send(end, message) {
            Err(SendError::Full) => false,
            outcome => outcome.map(|()| true).unwrap(),
        });
    }

    pub fn received(&self, End(member, connection): End) -> &[Vec<u8>] {
        self.record(member).messages.get(&connection).map_or(&[], Vec::as_slice)
    }

    pub fn until_received(&mut self, end: End, count: usize) -> &[Vec<u8>] {
        self.until("the messages arrive", |world| {
            let arrived = world.received(end).len() >= count;
            assert!(arrived || world.closure(end).is_none(), "{:?}", world.closure(end));
            arrived
        });
        self.received(end)
    }

    pub fn closure(&self, End(member, connection): End) -> Option<&Closure> {
        self.record(member).closed.get(&connection)
    }

    pub fn until_closed(&mut self, end: End) -> &Closure {
        self.until("the connection closes", |world| world.closure(end).is_some());
        self.closure(end).unwrap()
    }

    pub fn until_failed(&mut self, end: End) -> Error {
        self.until_closed(end).error.clone().expect("it closed cleanly")
    }

    /// Waits until a worker has no connection, and all that connections use is back.
    pub fn until_empty(&mut self, member: usize) {
        self.until("every resource is back", |world| {
            let stats = world.stats(member);
            let held = stats.connections + stats.qps + stats.credits_granted;
            let sending = stats.send_buffers_in_use + stats.sends_outstanding;
            held + sending == 0 && stats.receives_posted == stats.receive_buffers
        });
        assert_eq!(self.stats(member).stale_completions, 0);
    }
}

/// Bytes that differ with `seed` and along their length.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((seed * 8 + at).wrapping_mul(0x9e37_79b9) >> 13) as u8).collect()
}
