#![doc = include_str!("../../docs/simulation.md")]

mod hardware;
mod nodes;
mod sockets;

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use verbline_transport::device::{DeviceError, EventKind};
use verbline_transport::soft::sim::{self, Adapter, Network};

pub use self::hardware::{Conditions, Counters, Fault, Quirk};
use self::sockets::{Internet, Sockets};
use crate::control::Control;
use crate::environment::Environment;
use crate::node::Stepped;
use crate::worker::node::Parts;
use crate::{Builder, Error, ErrorKind, Event, Transport, Worker};

/// A turn of a poll loop takes this long at least, so that a busy worker cannot stop the clock.
const SHORTEST_STEP: Duration = Duration::from_nanos(250);
/// So that a caller with timers of its own is never overtaken by much.
const LONGEST_STEP: Duration = Duration::from_millis(10);

/// The seeds to try: `usual`, or only the one that the variable `VERBLINE_SEED` names.
///
/// # Panics
///
/// If the variable is set to anything but a number.
pub fn seeds(usual: Range<u64>) -> impl Iterator<Item = u64> {
    sim::seeds(usual)
}

/// Names a node, with its device, to the simulation that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Host(usize);

struct Machine {
    adapter: Adapter,
    surroundings: Arc<Surroundings>,
    /// A node ends with its last worker.
    control: Weak<Mutex<Control>>,
}

/// Nodes on one switch, with a virtual clock. All that is left to chance comes from one seed.
///
/// A panic that unwinds past it prints the seed, and the command that replays the test.
pub struct Simulation {
    network: Arc<Network>,
    internet: Arc<Mutex<Internet>>,
    machines: Vec<Machine>,
    nodes: Vec<(Host, Stepped)>,
}

struct Surroundings {
    network: Arc<Network>,
    first_sequence: Option<u32>,
}

impl Environment for Surroundings {
    fn now(&self) -> Instant {
        self.network.now()
    }

    fn random(&self) -> u64 {
        self.network.random()
    }

    fn first_sequence(&self) -> u32 {
        self.first_sequence.unwrap_or_else(|| self.random() as u32)
    }
}

impl Simulation {
    /// A network in the default [`Conditions`], with no node.
    pub fn new(seed: u64) -> Self {
        let network = Arc::new(Network::new(seed));
        let internet = Internet::new(network.now(), Conditions::default().latency);
        Self {
            network,
            internet: Arc::new(Mutex::new(internet)),
            machines: Vec::new(),
            nodes: Vec::new(),
        }
    }

    /// Starts a node of workers that the caller polls, on a host of its own whose only transport is
    /// a simulated RDMA adapter.
    ///
    /// # Errors
    ///
    /// As for [`Builder::build_many`].
    pub fn start_workers(
        &mut self,
        builder: Builder,
        workers: usize,
        quirks: &[Quirk],
    ) -> Result<(Host, Vec<Worker>), Error> {
        let host = self.add_host(quirks);
        Ok((host, self.restart_workers(host, builder, workers)?))
    }

    fn add_host(&mut self, quirks: &[Quirk]) -> Host {
        let (network, first_sequence) = (self.network.clone(), hardware::first_sequence(quirks));
        self.machines.push(Machine {
            adapter: network.open(hardware::profile(quirks)),
            surroundings: Arc::new(Surroundings { network, first_sequence }),
            control: Weak::new(),
        });
        Host(self.machines.len() - 1)
    }

    /// Starts another node on a host, with the same adapter, GID and QP numbers.
    ///
    /// # Errors
    ///
    /// As for [`Builder::build_many`], or if the host's last node has not ended.
    pub fn restart_workers(
        &mut self,
        host: Host,
        builder: Builder,
        workers: usize,
    ) -> Result<Vec<Worker>, Error> {
        let Machine { adapter, surroundings, control } = self.machine(host);
        if control.strong_count() > 0 {
            let message = "the host still has a node; drop its workers, or `kill` it";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        adapter.set_gid_index(builder.settings.verbs.gid_index);
        let hardware = adapter.clone();
        let open_device = move |transport, _: &_| match transport {
            Transport::Rdma => hardware.open(),
            _ => Err(DeviceError::unsupported(
                format!("use {transport}"),
                "a simulated host has only rdma",
            )),
        };
        let parts = Parts::open(builder.settings, workers, surroundings.clone(), open_device)?;
        let mut control = Weak::new();
        let workers = parts.into_workers(|commons, ports| {
            let sockets = Sockets { internet: Arc::clone(&self.internet), host };
            let inline = Arc::new(Mutex::new(Control::new(commons, ports, Box::new(sockets))));
            control = Arc::downgrade(&inline);
            Ok((inline, None))
        })?;
        self.machines[host.0].control = control;
        Ok(workers)
    }

    /// Polls each worker once, and then [advances](Self::advance). The handler is also given the
    /// worker's place in `workers`.
    pub fn step(
        &mut self,
        workers: &mut [Worker],
        mut handler: impl FnMut(usize, &mut Worker, Event<'_>),
    ) {
        for (index, worker) in workers.iter_mut().enumerate() {
            worker.poll(|worker, event| handler(index, worker, event));
        }
        self.advance(workers);
    }

    /// Runs the control planes and every [`Node`](crate::Node), and moves the clock to when they,
    /// the network or one of `workers` next has something to do: by 250 ns at least and 10 ms at
    /// most.
    ///
    /// Name the workers that are being polled. The others behave like stuck threads.
    pub fn advance<'a>(&mut self, workers: impl IntoIterator<Item = &'a mut Worker>) {
        self.nodes.retain_mut(|(_, node)| node.step());
        self.advance_by_latest(workers, None);
    }

    fn advance_by_latest<'a>(
        &mut self,
        workers: impl IntoIterator<Item = &'a mut Worker>,
        latest: Option<Instant>,
    ) {
        let now = self.network.now();
        let controls = self.machines.iter().filter_map(|machine| machine.control.upgrade());
        let control_due = controls.filter_map(|control| control.lock().step([])).min();
        let worker_due = workers.into_iter().filter_map(|worker| worker.next_poll(now)).min();
        let mut internet = self.internet.lock();
        let node_due = self.nodes.iter_mut().filter_map(|(_, node)| node.next_step(now)).min();
        let due = [
            latest,
            control_due,
            worker_due,
            node_due,
            internet.next_due(),
            self.network.next_due(),
        ];
        let next = due.into_iter().flatten().fold(now + LONGEST_STEP, Instant::min);
        let next = next.max(now + SHORTEST_STEP);
        self.network.advance_to(next);
        internet.advance_to(next);
    }

    /// The virtual time since the start.
    pub fn elapsed(&self) -> Duration {
        self.network.elapsed()
    }

    /// Changes how the network behaves from now on.
    ///
    /// # Panics
    ///
    /// If a share is not from 0 to 1, the speed is zero, or a delay exceeds a day.
    pub fn set_conditions(&mut self, conditions: Conditions) {
        self.network.set_model(conditions.model());
        self.internet.lock().latency = conditions.latency;
    }

    /// Stops everything between two hosts, heartbeats included, and tells neither.
    pub fn partition(&mut self, a: Host, b: Host) {
        self.set_partition(a, b, true);
    }

    /// Ends a [partition](Self::partition).
    pub fn heal(&mut self, a: Host, b: Host) {
        self.set_partition(a, b, false);
    }

    fn set_partition(&mut self, a: Host, b: Host, parted: bool) {
        self.network.set_partition(self.adapter(a), self.adapter(b), parted);
        self.internet.lock().set_partition(a, b, parted);
    }

    /// Breaks something on a host's adapter; where there are several, the seed picks one. Returns
    /// false if there is none.
    pub fn inject(&mut self, host: Host, fault: Fault) -> bool {
        let adapter = self.adapter(host);
        adapter.inject(match fault {
            Fault::Qp => EventKind::QpFatal,
            Fault::Srq => EventKind::SrqError,
            Fault::Cq => EventKind::CqError,
            Fault::Device => EventKind::DeviceFatal,
            Fault::PortDown => return adapter.take_down(),
            Fault::LidChanged => return adapter.change_lid(),
            Fault::GidMoved => {
                adapter.move_gid();
                return true;
            }
            Fault::Event(code) => EventKind::from_code(code),
            Fault::AllQps => return adapter.fail_all_qps(),
            Fault::Stragglers => return adapter.release_stragglers(),
            Fault::CallAfter(successes) => {
                adapter.fail_call_after(successes);
                return true;
            }
        })
    }

    /// Brings a host's port up, and lets its device be opened again if it was lost.
    pub fn repair(&mut self, host: Host) {
        self.adapter(host).repair();
    }

    /// What a host's adapter holds and has counted, also after its node has ended.
    pub fn counters(&self, host: Host) -> Counters {
        Counters::of(self.adapter(host))
    }

    /// A digest of every packet so far, and of when it arrived. Equal runs have equal traces.
    pub fn trace(&self) -> u64 {
        self.network.traffic().trace
    }

    fn adapter(&self, host: Host) -> &Adapter {
        &self.machine(host).adapter
    }

    fn machine(&self, host: Host) -> &Machine {
        self.machines.get(host.0).expect("the host is of another simulation")
    }
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut simulation = f.debug_struct("Simulation");
        simulation.field("hosts", &self.machines.len()).field("elapsed", &self.elapsed());
        simulation.finish_non_exhaustive()
    }
}
