//! Workers on one thread, on a device or in a simulation.

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use verbline::sim::{self, Conditions, Host, Quirk, Simulation};
use verbline::{Builder, ConnectOptions, ConnectionId, Error, QpKind, Stats, Transport, Worker};

use crate::record::{Deliberate, METHODS, Record};

/// Only a hang gets here, even under an emulated CPU.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// What a test runs over. Without a transport it is simulated.
#[derive(Clone, Copy, Debug)]
pub struct Fabric {
    pub transport: Option<Transport>,
    pub qp: QpKind,
}

impl Fabric {
    /// No timeout ends anything before the test's patience does.
    pub fn builder(self) -> Builder {
        let builder = Worker::builder().transport(self.transport.unwrap_or(Transport::Rdma));
        let never = 2 * PATIENCE;
        builder.connect_timeout(never).peer_timeout(never).call_timeout(never).stall_timeout(never)
    }

    /// Less of everything where the device may be emulated.
    pub fn scaled(self, on_software: usize, on_verbs: usize) -> usize {
        if self.transport == Some(Transport::Rdma) { on_verbs } else { on_software }
    }

    /// Lengths either side of the inline limits, a packet less each head, the request classes,
    /// half a window, a window, and the longest parcel that needs no leave.
    pub fn thresholds(self) -> Vec<usize> {
        let edges = [1024, 4060, 4070, 8232, 8242, (128 << 10) - 64, (256 << 10) - 64, 256 << 10];
        let around = edges.into_iter().flat_map(|edge| edge - 1..=edge + 1);
        (0..200).step_by(self.scaled(1, 16)).chain(around).chain([(1 << 20) + 1]).collect()
    }
}

/// One end of a connection: a worker of the world, and its id there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End(pub usize, pub ConnectionId);

pub struct Member {
    /// `None` once dropped.
    pub worker: Option<Worker>,
    pub record: Record,
    /// Not polled for now.
    pub paused: bool,
    pub host: Option<Host>,
    address: Option<SocketAddr>,
}

pub struct World {
    pub fabric: Fabric,
    pub members: Vec<Member>,
    pub simulation: Option<Simulation>,
    /// For the simulated hosts that are added from now on.
    pub quirks: &'static [Quirk],
    start: Instant,
}

impl World {
    pub fn new(fabric: Fabric) -> Self {
        Self::seeded(fabric, sim::seeds(0..1).next().unwrap())
    }

    pub fn seeded(fabric: Fabric, seed: u64) -> Self {
        let simulation = fabric.transport.is_none().then(|| Simulation::new(seed));
        Self { fabric, members: Vec::new(), simulation, quirks: &[], start: Instant::now() }
    }

    /// A client and a server, connected.
    pub fn pair(fabric: Fabric) -> (Self, End, End) {
        Self::pair_with(fabric, fabric.builder(), fabric.builder())
    }

    pub fn pair_with(fabric: Fabric, client: Builder, server: Builder) -> (Self, End, End) {
        let mut world = Self::new(fabric);
        let (client, server) = (world.add(client), world.add(server));
        let (near, far) = world.connect(client, server);
        (world, near, far)
    }

    /// A node of one worker, which serves [`METHODS`] and streams to `talk`.
    pub fn add(&mut self, builder: Builder) -> usize {
        let (host, mut worker) = match &mut self.simulation {
            Some(simulation) => {
                let (host, mut workers) =
                    simulation.start_workers(builder, 1, self.quirks).unwrap();
                (Some(host), workers.remove(0))
            }
            None => (None, builder.build().unwrap()),
        };
        METHODS.into_iter().for_each(|method| worker.serve(method).unwrap());
        worker.serve_stream("talk").unwrap();
        let (worker, record) = (Some(worker), Record::default());
        self.members.push(Member { worker, record, paused: false, host, address: None });
        self.members.len() - 1
    }

    pub fn worker(&mut self, member: usize) -> &mut Worker {
        self.members[member].worker.as_mut().unwrap()
    }

    pub fn stats(&self, member: usize) -> Stats {
        self.members[member].worker.as_ref().unwrap().stats()
    }

    pub fn record(&mut self, member: usize) -> &mut Record {
        &mut self.members[member].record
    }

    pub fn elapsed(&self) -> Duration {
        self.simulation.as_ref().map_or_else(|| self.start.elapsed(), Simulation::elapsed)
    }

    pub fn change_conditions(&mut self, change: impl FnOnce(&mut Conditions)) {
        let mut conditions = Conditions::default();
        change(&mut conditions);
        self.simulation.as_mut().unwrap().set_conditions(conditions);
    }

    /// Loses, repeats and reorders this share of the datagrams.
    pub fn spoil_datagrams(&mut self, share: f64) {
        self.change_conditions(|it| [it.loss, it.duplication, it.reordering] = [share; 3]);
    }

    /// It listens from the first time that it is asked.
    pub fn address_of(&mut self, server: usize) -> SocketAddr {
        let Member { worker, address, .. } = &mut self.members[server];
        *address.get_or_insert_with(|| worker.as_mut().unwrap().listen("127.0.0.1:0").unwrap())
    }

    /// Starts a connection without waiting for it.
    pub fn dial(&mut self, client: usize, server: usize) -> End {
        let address = self.address_of(server);
        let options = ConnectOptions::new().qp(self.fabric.qp);
        End(client, self.worker(client).connect_with(address, options).unwrap())
    }

    pub fn connect(&mut self, client: usize, server: usize) -> (End, End) {
        self.try_connect(client, server).unwrap()
    }

    pub fn try_connect(&mut self, client: usize, server: usize) -> Result<(End, End), Error> {
        let before = self.record(server).connected.len();
        let near = self.dial(client, server);
        self.until_some("the connection is up", |world| {
            if let Some(error) = world.record(client).closed.get(&near.1) {
                return Some(Err(error.clone().unwrap()));
            }
            let far = End(server, *world.record(server).connected.get(before)?);
            world.record(client).connected.contains(&near.1).then_some(Ok((near, far)))
        })
    }

    /// Polls every member once.
    pub fn step(&mut self) {
        let mut progress = false;
        for Member { worker, record, paused, .. } in &mut self.members {
            let Some(worker) = worker.as_mut().filter(|_| !*paused) else { continue };
            let poll = || worker.poll(|worker, event| record.note(worker, event));
            match catch_unwind(AssertUnwindSafe(poll)) {
                Ok(any) => progress |= any,
                Err(panic) if panic.is::<Deliberate>() => record.panics += 1,
                Err(panic) => resume_unwind(panic),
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

    #[track_caller]
    pub fn until_some<T>(&mut self, what: &str, mut get: impl FnMut(&mut Self) -> Option<T>) -> T {
        let deadline = self.elapsed() + PATIENCE;
        loop {
            if let Some(value) = get(self) {
                return value;
            }
            assert!(self.elapsed() < deadline, "never came to pass: {what}");
            self.step();
        }
    }

    #[track_caller]
    pub fn until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        self.until_some(what, |world| holds(world).then_some(()));
    }

    /// Lets virtual time pass. Where time is real, it polls a few hundred times instead.
    pub fn pass(&mut self, time: Duration) {
        let end = self.elapsed() + time;
        match self.simulation {
            Some(_) => self.until("the time passes", |world| world.elapsed() >= end),
            None => (0..300).for_each(|_| self.step()),
        }
    }

    #[track_caller]
    pub fn until_closed(&mut self, End(member, connection): End) -> Option<Error> {
        self.until_some("it closes", |world| world.record(member).closed.get(&connection).cloned())
    }

    /// Waits until no worker has a channel, or anything that one uses.
    #[track_caller]
    pub fn until_quiet(&mut self) {
        self.until_all("every channel is gone", |stats| {
            stats.channels + stats.channel_bytes + stats.send_buffers_in_use == 0
        });
    }

    /// Waits until no worker has a connection, or anything that one uses.
    #[track_caller]
    pub fn until_empty(&mut self) {
        self.until_quiet();
        self.until_all("every resource is back", |stats| {
            stats.connections + stats.qps + stats.credits_granted + stats.sends_outstanding == 0
                && stats.receives_posted == stats.receive_buffers
        });
    }

    #[track_caller]
    fn until_all(&mut self, what: &str, holds: impl Fn(Stats) -> bool) {
        self.until(what, |world| {
            let mut workers = world.members.iter().filter_map(|member| member.worker.as_ref());
            workers.all(|worker| holds(worker.stats()))
        });
    }
}
