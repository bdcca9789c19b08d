//! Two workers on one thread, on a device or in a simulation: one grants, and the other transfers.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use verbline::sim::{self, Conditions, Quirk, Simulation};
use verbline::{Access, Batch, BatchError, BatchId, Builder, ConnectOptions, ConnectionId};
use verbline::{Descriptor, Error, Event, Grant, QpKind, Region, Stats, Transport, Worker};

/// Only a hang gets here, even under an emulated CPU.
pub const PATIENCE: Duration = Duration::from_secs(120);
pub const PIECE: usize = 256 << 10;

/// What a test runs over. Without a transport it is simulated.
#[derive(Clone, Copy, Debug)]
pub struct Fabric {
    pub transport: Option<Transport>,
    pub qp: QpKind,
}

impl Fabric {
    /// No timeout ends anything before the test's patience does.
    pub fn configure<T>(self, builder: Builder<T>) -> Builder<T> {
        let builder = builder.transport(self.transport.unwrap_or(Transport::Rdma));
        let never = 2 * PATIENCE;
        builder.connect_timeout(never).peer_timeout(never).call_timeout(never).stall_timeout(never)
    }
}

/// Bytes that differ from those of any other seed, and from themselves when shifted.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[derive(Default)]
pub struct Side {
    /// `None` once dropped.
    worker: Option<Worker>,
    /// Not polled for now.
    pub paused: bool,
    pub connected: Vec<ConnectionId>,
    pub closed: BTreeMap<ConnectionId, Option<Error>>,
    pub results: BTreeMap<BatchId, Result<(), BatchError>>,
    pub messages: usize,
    pub notices: Vec<Vec<u8>>,
    /// To revoke and copy within the callback for the next notice, and that copy.
    pub awaited: Option<(Grant, Region)>,
    pub at_notice: Vec<u8>,
}

impl Side {
    pub fn worker(&mut self) -> &mut Worker {
        self.worker.as_mut().unwrap()
    }

    pub fn kill(&mut self) {
        self.worker = None;
    }

    pub fn stats(&mut self) -> Stats {
        self.worker().stats()
    }

    /// The latest.
    pub fn connection(&self) -> ConnectionId {
        *self.connected.last().unwrap()
    }

    pub fn region(&mut self, bytes: &[u8]) -> Region {
        let region = self.worker().region(bytes.len()).unwrap();
        region.write(..).unwrap().copy_from_slice(bytes);
        region
    }

    pub fn grant(&mut self, region: &Region, access: Access) -> Grant {
        let connection = self.connection();
        self.worker().grant(connection, region, .., access).unwrap()
    }

    pub fn start(&mut self, batch: Batch) -> BatchId {
        let connection = self.connection();
        self.worker().transfer(connection, batch).unwrap()
    }

    fn poll(&mut self) -> bool {
        let Some(worker) = self.worker.as_mut().filter(|_| !self.paused) else { return false };
        worker.poll(|_, event| match event {
            Event::Connected { connection, .. } => self.connected.push(connection),
            Event::Closed { connection, error, .. } => {
                self.closed.insert(connection, error.cloned());
            }
            Event::Message { .. } => self.messages += 1,
            Event::Transferred { batch, result, .. } => {
                assert!(!self.closed.contains_key(&batch.connection()));
                assert!(self.results.insert(batch, result.map_err(Clone::clone)).is_none());
            }
            Event::Notice { payload, .. } => {
                self.notices.push(payload.to_vec());
                if let Some((grant, region)) = self.awaited.take() {
                    grant.revoke().unwrap();
                    self.at_notice = region.read(..).unwrap().to_vec();
                }
            }
            _ => {}
        })
    }
}

pub struct World {
    pub owner: Side,
    pub holder: Side,
    fabric: Fabric,
    builder: Builder,
    quirks: &'static [Quirk],
    address: Option<SocketAddr>,
    simulation: Option<Simulation>,
    start: Instant,
}

impl World {
    pub fn new(fabric: Fabric) -> Self {
        Self::with(fabric, fabric.configure(Worker::builder()), &[])
    }

    pub fn with(fabric: Fabric, builder: Builder, quirks: &'static [Quirk]) -> Self {
        let seed = sim::seeds(0..1).next().unwrap();
        let simulation = fabric.transport.is_none().then(|| Simulation::new(seed));
        let (owner, holder, address, start) =
            (Side::default(), Side::default(), None, Instant::now());
        let mut world = Self { owner, holder, fabric, builder, quirks, address, simulation, start };
        world.holder = world.new_side();
        world.restart_owner();
        world
    }

    pub fn new_side(&mut self) -> Side {
        let builder = self.builder.clone();
        let worker = match &mut self.simulation {
            Some(simulation) => {
                simulation.start_workers(builder, 1, self.quirks).unwrap().1.remove(0)
            }
            None => builder.build().unwrap(),
        };
        Side { worker: Some(worker), ..Side::default() }
    }

    pub fn restart_owner(&mut self) {
        self.owner = self.new_side();
        self.address = Some(self.owner.worker().listen("127.0.0.1:0").unwrap());
        self.connect();
    }

    pub fn connect(&mut self) {
        let before = self.owner.connected.len();
        let options = ConnectOptions::new().qp(self.fabric.qp);
        let dialled = self.holder.worker().connect_with(self.address.unwrap(), options).unwrap();
        self.until("the connection is up", |world| {
            assert!(!world.holder.closed.contains_key(&dialled), "{:?}", world.holder.closed);
            world.owner.connected.len() > before && world.holder.connected.last() == Some(&dialled)
        });
    }

    pub fn elapsed(&self) -> Duration {
        self.simulation.as_ref().map_or_else(|| self.start.elapsed(), Simulation::elapsed)
    }

    /// A device keeps the conditions that it has.
    pub fn change_conditions(&mut self, change: impl FnOnce(&mut Conditions)) {
        let mut conditions = Conditions::default();
        change(&mut conditions);
        self.simulation.iter_mut().for_each(|simulation| simulation.set_conditions(conditions));
    }

    pub fn step(&mut self) {
        let progress = self.owner.poll() | self.holder.poll();
        if let Some(simulation) = &mut self.simulation {
            let polled = [&mut self.owner, &mut self.holder].into_iter().filter(|it| !it.paused);
            simulation.advance(polled.filter_map(|side| side.worker.as_mut()));
        } else if !progress {
            // The control threads need a core too.
            std::thread::yield_now();
        }
    }

    #[track_caller]
    pub fn until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        let deadline = self.elapsed() + PATIENCE;
        while !holds(self) {
            assert!(self.elapsed() < deadline, "never came to pass: {what}");
            self.step();
        }
    }

    #[track_caller]
    pub fn result(&mut self, batch: BatchId) -> Result<(), BatchError> {
        self.until("the batch ends", |world| world.holder.results.contains_key(&batch));
        self.holder.results[&batch].clone()
    }

    #[track_caller]
    pub fn run(&mut self, batch: Batch) -> Result<(), BatchError> {
        let batch = self.holder.start(batch);
        self.result(batch)
    }

    /// Probes with empty entries, which are checked like any other and never posted.
    #[track_caller]
    pub fn until_known_revoked(&mut self, descriptor: &Descriptor) {
        let nothing = self.holder.region(&[]);
        let probe = match descriptor.access() {
            Access::Read => Batch::new().read(&nothing, .., descriptor, 0),
            _ => Batch::new().write(&nothing, .., descriptor, 0),
        };
        self.until("the holder hears", |world| world.run(probe.clone()).is_err());
    }

    /// How the holder's end of the latest connection ended, once both have.
    #[track_caller]
    pub fn until_closed(&mut self) -> Option<Error> {
        self.until("both ends close", |world| {
            let sides = [&world.owner, &world.holder];
            sides.iter().all(|it| it.worker.is_none() || it.closed.contains_key(&it.connection()))
        });
        self.holder.closed.get(&self.holder.connection()).cloned().flatten()
    }
}
