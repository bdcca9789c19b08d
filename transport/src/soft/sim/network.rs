//! A test's handles on a simulated network and on each of its devices.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::cq::{Core, SharedCore};
use super::device::SimDevice;
use super::port::{Element, Port, SimFabric};
use super::wire::{Station, Wire};
use super::{Counters, Model, Profile, SEED_VARIABLE, Traffic};
use crate::device::{Device, DeviceError, EventContext, EventKind, Gid, LinkLayer};
use crate::device::{QpAttributes, QpState, QpType, Result};
use crate::soft::adapter::Claim;
use crate::soft::device::SoftDevice;
use crate::soft::multicast::{Member, Subscriber};

/// What all the devices of one network share.
pub(super) struct World {
    pub start: Instant,
    pub wire: Mutex<Wire>,
    pub cores: Mutex<BTreeMap<Station, Arc<SharedCore>>>,
    members: Mutex<BTreeMap<(Gid, Member), Subscriber>>,
}

impl World {
    pub fn join(self: &Arc<Self>, group: Gid, member: Member, subscriber: Subscriber) -> Claim {
        self.members.lock().insert((group, member), subscriber);
        self.announce_members(group);
        Box::new(Place { world: Arc::clone(self), group, member })
    }

    fn forget_groups_of(&self, port: Gid) {
        let of_port = |(_, member): &(Gid, Member), _: &mut _| member.port == port;
        let forgotten: Vec<_> = self.members.lock().extract_if(.., of_port).collect();
        forgotten.iter().for_each(|((group, _), _)| self.announce_members(*group));
    }

    fn announce_members(&self, group: Gid) {
        let all = self.members.lock();
        let joined = all.iter().filter(|((joined, _), _)| *joined == group);
        let members: Vec<_> = joined.clone().map(|((_, member), _)| *member).collect();
        joined.for_each(|(_, subscriber)| (subscriber.0)(members.clone()));
    }

    fn with_core(&self, station: Station, action: impl FnOnce(&mut Core)) {
        let core = self.cores.lock().get(&station).cloned();
        if let Some(core) = core
            && let Some(core) = core.lock().as_mut()
        {
            action(core);
        }
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("World")
    }
}

#[derive(Debug)]
struct Place {
    world: Arc<World>,
    group: Gid,
    member: Member,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.world.members.lock().remove(&(self.group, self.member));
        self.world.announce_members(self.group);
    }
}

/// A switch, a clock and a source of randomness. If it is dropped by a panic, it prints its seed.
#[derive(Debug)]
pub struct Network {
    world: Arc<World>,
    seed: u64,
}

impl Network {
    /// A network with the default [`Model`] and no device.
    pub fn new(seed: u64) -> Self {
        let (wire, cores, members) =
            (Mutex::new(Wire::new(seed)), Mutex::default(), Mutex::default());
        Self { world: Arc::new(World { start: Instant::now(), wire, cores, members }), seed }
    }

    /// Plugs in a new device.
    pub fn open(&self, profile: Profile) -> Adapter {
        let port = Arc::new(Port::new(Arc::clone(&self.world), profile));
        let device = Arc::new(SoftDevice::new(SimFabric(Arc::clone(&port))));
        let opened = Arc::new(Mutex::new(Arc::new(SimDevice::new(&device, &port))));
        Adapter { device, opened, port }
    }

    /// Changes how it behaves from now on.
    pub fn set_model(&self, model: Model) {
        self.world.wire.lock().model = model;
    }

    /// Stops all traffic between two devices, or lets it flow again.
    pub fn set_partition(&self, a: &Adapter, b: &Adapter, parted: bool) {
        self.world.wire.lock().set_partition(a.port.id, b.port.id, parted);
    }

    /// The virtual time.
    pub fn now(&self) -> Instant {
        self.world.start + self.elapsed()
    }

    /// The virtual time since it was made.
    pub fn elapsed(&self) -> Duration {
        self.world.wire.lock().now
    }

    /// When a device or the switch next has something to do.
    pub fn next_due(&self) -> Option<Instant> {
        self.world.wire.lock().next_due().map(|due| self.world.start + due)
    }

    /// Moves the clock to `time`, unless that is past, and does all that is due by then.
    pub fn advance_to(&self, time: Instant) {
        let limit = time.saturating_duration_since(self.world.start).max(self.elapsed());
        let next = || self.world.wire.lock().next_run(limit);
        while let Some((station, frame)) = next() {
            self.world.with_core(station, |core| core.run(frame));
        }
    }

    /// The next number from the seed.
    pub fn random(&self) -> u64 {
        self.world.wire.lock().rng.u64(..)
    }

    /// What it has carried so far.
    pub fn traffic(&self) -> Traffic {
        self.world.wire.lock().traffic
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let (seed, elapsed, thread) = (self.seed, self.elapsed(), std::thread::current());
            let test = thread.name().filter(|&name| name != "main").unwrap_or_default();
            eprintln!("the simulation with seed {seed} failed after {elapsed:?}; to replay it:");
            eprintln!("    {SEED_VARIABLE}={seed} cargo test --workspace {test}");
        }
    }
}

/// A simulated device, with the means to inspect and to break it.
#[derive(Clone, Debug)]
pub struct Adapter {
    device: Arc<SoftDevice<SimFabric>>,
    opened: Arc<Mutex<Arc<SimDevice>>>,
    port: Arc<Port>,
}

impl Adapter {
    /// The device itself, as it was last opened.
    pub fn device(&self) -> Arc<dyn Device> {
        Arc::clone(&self.opened.lock()) as _
    }

    /// Opens the device. A lost one must have been [repaired](Self::repair), and all that was made
    /// on it before stays dead.
    pub fn open(&self) -> Result<Arc<dyn Device>> {
        if self.port.books.lock().absent {
            let action = format!("open {}", self.device.info().name);
            return Err(DeviceError::new(libc::ENODEV, action, "there is no such device"));
        }
        if self.port.dead.swap(false, Ordering::Relaxed) {
            self.port.books.lock().life += 1;
            while self.device.context.state.next_event().is_some() {}
            *self.opened.lock() = Arc::new(SimDevice::new(&self.device, &self.port));
        }
        Ok(self.device())
    }

    /// Has it use this entry of its GID table, or with `None` choose one.
    pub fn set_gid_index(&self, index: Option<u8>) {
        self.port.books.lock().wanted_gid_index = index;
    }

    /// Takes the port down, unless it is. Its QPs keep their state, and its groups forget it.
    pub fn take_down(&self) -> bool {
        let changed = self.port.world.wire.lock().set_down(self.port.id, true);
        if changed {
            self.port.world.forget_groups_of(self.port.address().gid);
            self.inject_on(EventKind::PortError, None);
        }
        changed
    }

    /// Brings the port up, and lets a lost device be opened again.
    pub fn repair(&self) {
        self.port.books.lock().absent = false;
        if self.port.world.wire.lock().set_down(self.port.id, false) {
            self.inject_on(EventKind::PortActive, None);
        }
    }

    /// Moves the port's GID to another index. What was made with the old one falls silent.
    pub fn move_gid(&self) {
        let mut books = self.port.books.lock();
        books.gid_index = books.gid_index.wrapping_add(1);
        books.sources.values_mut().for_each(|moved| *moved = true);
        drop(books);
        self.inject_on(EventKind::GidChange, None);
    }

    /// Gives the port a new LID. Returns false unless it is on InfiniBand.
    pub fn change_lid(&self) -> bool {
        let has_lid = self.port.address().link_layer == LinkLayer::InfiniBand;
        if has_lid {
            self.port.world.wire.lock().change_lid(self.port.id);
            self.inject_on(EventKind::LidChange, None);
        }
        has_lid
    }

    /// What it holds now, and what has gone wrong so far.
    pub fn counters(&self) -> Counters {
        let books = self.port.books.lock();
        let count = |wanted| books.elements.values().filter(|each| each.0 == wanted).count();
        Counters {
            rc_qps: count(Element::Qp(QpType::Rc)),
            ud_qps: count(Element::Qp(QpType::Ud)),
            xrc_send_qps: count(Element::Qp(QpType::XrcSend)),
            xrc_recv_qps: count(Element::Qp(QpType::XrcRecv)),
            srqs: count(Element::Srq),
            cqs: count(Element::Cq),
            ..books.counters
        }
    }

    /// Lets `successes` more calls that make, change or post something succeed, and fails the next.
    pub fn fail_call_after(&self, successes: u64) {
        let mut books = self.port.books.lock();
        books.failing_call = Some(books.counters.calls.saturating_add(successes).saturating_add(1));
    }

    /// Sends on the latest packets that partitions have kept from it, even those of QPs that are
    /// gone. Returns false if there are none.
    pub fn release_stragglers(&self) -> bool {
        self.port.world.wire.lock().release_stragglers(self.port.id)
    }

    /// Raises an event on a CQ, QP or SRQ chosen by the seed, or on the port, as its kind needs.
    /// Returns false if there is no such object.
    pub fn inject(&self, kind: EventKind) -> bool {
        use EventKind::{
            CommunicationEstablished, LastWqeReached, PathMigrated, PathMigrationError,
        };
        use EventKind::{QpAccessError, QpFatal, QpRequestError, SendQueueDrained};
        let suits: fn(Element) -> bool = match kind {
            EventKind::CqError => |element| element == Element::Cq,
            EventKind::SrqError | EventKind::SrqLimitReached => |element| element == Element::Srq,
            QpFatal
            | QpRequestError
            | QpAccessError
            | CommunicationEstablished
            | LastWqeReached
            | SendQueueDrained
            | PathMigrated
            | PathMigrationError => |element| matches!(element, Element::Qp(_)),
            _ => {
                self.inject_on(kind, None);
                return true;
            }
        };
        let elements = self.port.books.lock().elements.clone();
        let suitable: Vec<_> = elements.into_values().filter(|each| suits(each.0)).collect();
        let chosen = self.port.world.wire.lock().rng.choice(suitable);
        chosen.map(|(_, context)| self.inject_on(kind, Some(context))).is_some()
    }

    /// Returns false if it has none.
    pub fn fail_all_qps(&self) -> bool {
        let elements = self.port.books.lock().elements.clone();
        let qps = elements.into_values().filter(|each| matches!(each.0, Element::Qp(_)));
        qps.map(|(_, context)| self.inject_on(EventKind::QpFatal, Some(context))).count() > 0
    }

    /// Raises an event, after doing the damage that it reports. A failed CQ or device falls
    /// silent and flushes nothing, and a new subnet manager knows nothing of its groups.
    pub fn inject_on(&self, kind: EventKind, context: Option<EventContext>) {
        use EventKind::{LastWqeReached, QpAccessError, QpFatal, QpRequestError};
        let state = &self.device.context.state;
        state.raise(kind, context);
        match (kind, context) {
            (EventKind::DeviceFatal, _) => {
                self.port.dead.store(true, Ordering::Relaxed);
                self.port.books.lock().absent = true;
                self.for_each_core(|core| core.halted = true);
                for status in state.xrc_recv_qps.lock().values() {
                    status.apply(&QpAttributes::to(QpState::Error));
                }
            }
            (EventKind::SubnetManagerChange | EventKind::ClientReregister, _) => {
                self.port.world.forget_groups_of(state.gid);
            }
            (EventKind::CqError, Some(cq)) => {
                self.for_each_core(|core| core.halted |= core.engine.context() == cq);
            }
            (EventKind::SrqError, Some(srq)) => {
                self.for_each_core(|core| core.engine.break_srq(srq))
            }
            (QpFatal | QpRequestError | QpAccessError | LastWqeReached, Some(qp)) => {
                self.for_each_core(|core| core.engine.break_qp(qp));
                for status in state.xrc_recv_qps.lock().values().filter(|each| each.context == qp) {
                    status.apply(&QpAttributes::to(QpState::Error));
                }
            }
            _ => {}
        }
    }

    fn for_each_core(&self, action: impl Fn(&mut Core)) {
        let stations: Vec<_> = self.port.world.cores.lock().keys().copied().collect();
        for station in stations.into_iter().filter(|station| station.port == self.port.id) {
            self.port.world.with_core(station, |core| {
                action(core);
                core.run(None);
            });
        }
    }
}
