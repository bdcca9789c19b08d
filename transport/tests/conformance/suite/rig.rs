//! Two ends on one fabric, and waiting on them.
//!
//! A software device works only while its CQs and its events are polled, so every wait polls all
//! of them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use verbline_transport::device::*;

use super::end::{End, Qp};

/// Six retries of 67 ms for silence, and no limit for a receiver without a buffer.
pub const PATIENT: Retries = Retries { timeout: AckTimeout(14), count: 6, rnr_count: 7 };
/// Gives up on silence within a fraction of a second.
pub const HASTY: Retries = Retries { timeout: AckTimeout(10), count: 2, rnr_count: 7 };
/// 0.64 ms.
pub const RNR_TIMER: RnrTimer = RnrTimer(12);
/// Close enough to the end of the sequence space that most tests wrap it.
pub const PSN: Psn = Psn::new(0x00ff_fffe);

/// How long any wait may take, under an emulated CPU too.
pub const DEADLINE: Duration = Duration::from_secs(30);
const LINGER: Duration = Duration::from_millis(40);

/// Where a back end's devices come from, and its clock.
pub trait Fabric {
    /// Opens a device that can reach all the others.
    fn open(&self) -> Arc<dyn Device>;
    /// Lets a moment pass, and returns the time since the fabric was made.
    fn tick(&self) -> Duration;
}

/// A fabric on the wall clock.
pub struct RealTime {
    open: fn() -> Result<Arc<dyn Device>>,
    start: Instant,
}

impl RealTime {
    pub fn new(open: fn() -> Result<Arc<dyn Device>>) -> Self {
        Self { open, start: Instant::now() }
    }
}

impl Fabric for RealTime {
    fn open(&self) -> Arc<dyn Device> {
        (self.open)().unwrap_or_else(|error| panic!("{error}"))
    }

    fn tick(&self) -> Duration {
        std::thread::yield_now();
        self.start.elapsed()
    }
}

pub enum Layout {
    TwoDevices,
    OneDevice,
}

/// By convention `a` sends and `b` receives.
pub struct Rig {
    pub a: End,
    pub b: End,
    /// Further ends that a test has added.
    pub others: Vec<End>,
    /// The async events of all devices.
    pub events: Vec<AsyncEvent>,
    fabric: Box<dyn Fabric>,
}

impl Rig {
    pub fn new(fabric: impl Fabric + 'static, layout: Layout) -> Self {
        let first = fabric.open();
        let second = match layout {
            Layout::TwoDevices => fabric.open(),
            Layout::OneDevice => first.clone(),
        };
        let (a, b) = (End::new(first, 1024), End::new(second, 1024));
        Self { a, b, others: Vec::new(), events: Vec::new(), fabric: Box::new(fabric) }
    }

    fn pump(&mut self) -> Duration {
        for end in [&mut self.a, &mut self.b].into_iter().chain(&mut self.others) {
            while let Some(event) = end.device.next_event().unwrap() {
                self.events.push(event);
            }
            if end.polled {
                end.poll().unwrap();
            }
        }
        self.fabric.tick()
    }

    #[track_caller]
    pub fn until(&mut self, what: &str, mut holds: impl FnMut(&mut Self) -> bool) {
        let deadline = self.fabric.tick() + DEADLINE;
        while !holds(self) {
            assert!(
                self.pump() < deadline,
                "gave up waiting for {what}\na: {:?}\nb: {:?}\nevents: {:?}",
                self.a.completions,
                self.b.completions,
                self.events,
            );
        }
    }

    /// Gives something that must not happen the time to happen.
    pub fn linger(&mut self) {
        let until = self.pump() + LINGER;
        while self.pump() < until {}
    }

    /// Fails if either end has, or soon gets, a completion that the test has not taken.
    #[track_caller]
    pub fn expect_silence(&mut self) {
        self.linger();
        assert_eq!(outcomes(&self.a.completions), [], "at the sender");
        assert_eq!(outcomes(&self.b.completions), [], "at the receiver");
    }

    /// Takes the next `count` completions of `a`.
    #[track_caller]
    pub fn at_a(&mut self, count: usize) -> Vec<Completion> {
        self.until("completions at a", |rig| rig.a.completions.len() >= count);
        self.a.completions.drain(..count).collect()
    }

    /// Takes the next `count` completions of `b`.
    #[track_caller]
    pub fn at_b(&mut self, count: usize) -> Vec<Completion> {
        self.until("completions at b", |rig| rig.b.completions.len() >= count);
        self.b.completions.drain(..count).collect()
    }

    pub fn count_events(&self, kind: EventKind, context: EventContext) -> usize {
        let wanted = AsyncEvent { kind, context: Some(context) };
        self.events.iter().filter(|event| **event == wanted).count()
    }

    #[track_caller]
    pub fn await_event(&mut self, kind: EventKind, context: EventContext) {
        self.until(&format!("the event \"{kind}\""), |rig| rig.count_events(kind, context) > 0);
    }

    #[track_caller]
    pub fn await_state(&mut self, qp: &Qp, state: QpState) {
        self.until(&format!("a QP in {state:?}"), |_| qp.state().unwrap() == state);
    }

    /// Two connected RC QPs with receive queues of their own.
    pub fn rc_pair(&self, retries: Retries) -> (Qp, Qp) {
        let (a, b) = (self.a.rc_qp(), self.b.rc_qp());
        self.connect(&a, &b, retries);
        (a, b)
    }

    /// Takes an RC QP of each end from RESET to RTS.
    pub fn connect(&self, a: &Qp, b: &Qp, retries: Retries) {
        bring_up(a, QpType::Rc, Route::new(&self.a, &self.b, b), retries);
        bring_up(b, QpType::Rc, Route::new(&self.b, &self.a, a), retries);
    }
}

/// The way from one end to a QP of another.
#[derive(Clone, Copy)]
pub struct Route {
    path: Path,
    mtu: Mtu,
    peer: QpNumber,
}

impl Route {
    pub fn new(from: &End, to: &End, peer: &Qp) -> Self {
        let mtu = from.port.mtu.min(to.port.mtu);
        Self { path: from.port.path_to(&to.port.address), mtu, peer: peer.number() }
    }

    pub fn ready_to_receive(self, qp_type: QpType) -> QpAttributes {
        QpAttributes::ready_to_receive(qp_type, self.path, self.mtu, self.peer, PSN, RNR_TIMER)
    }
}

/// Takes a connected QP of any type from RESET to RTS.
pub fn bring_up(qp: &Qp, qp_type: QpType, route: Route, retries: Retries) {
    qp.modify(&QpAttributes::init_connected()).unwrap();
    qp.modify(&route.ready_to_receive(qp_type)).unwrap();
    qp.modify(&QpAttributes::ready_to_send(qp_type, PSN, retries)).unwrap();
}

pub fn set_state(qp: &Qp, state: QpState) {
    qp.modify(&QpAttributes::to(state)).unwrap();
}

/// The id and status of each completion.
pub fn outcomes<'a>(completions: impl IntoIterator<Item = &'a Completion>) -> Vec<(u64, Status)> {
    completions.into_iter().map(|completion| (completion.wr_id.0, completion.status)).collect()
}

/// What [`outcomes`] gives if these requests all end the same way.
pub fn all(ids: impl IntoIterator<Item = u64>, status: Status) -> Vec<(u64, Status)> {
    ids.into_iter().map(|id| (id, status)).collect()
}
