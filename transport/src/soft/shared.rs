//! What a software device's handles, on any thread, share with its engines.
//!
//! An engine's state is touched only by the thread that polls it. Other threads send it
//! [`Command`]s, which it carries out before its next post or poll.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::adapter::Habits;
use super::grants::Grants;
use super::link::{Incoming, Route, Slot, Verdict, destination};
use super::multicast::{Group, Ticket};
use crate::device::{AsyncEvent, EventContext, EventKind, Gid, Psn, QpAttributes, QpNumber};
use crate::device::{QpState, QpType, RnrTimer};

/// Events beyond this are dropped: nobody is reading them.
const MAX_EVENTS: usize = 1 << 18;

pub(super) enum Command {
    CreateQp(Slot, NewQp),
    ModifyQp(Slot, QpAttributes),
    DestroyQp(Slot),
    CreateSrq { slot: Slot, depth: u32, xrc: bool, context: EventContext },
    ArmSrqLimit(Slot, u32),
    DestroySrq(Slot),
    SetGroup(Ticket, Option<Group>),
}

pub(super) struct NewQp {
    pub qp_type: QpType,
    pub send_depth: u32,
    pub receive_depth: u32,
    pub srq: Option<Slot>,
    pub status: Arc<QpStatus>,
}

/// State of the whole device.
pub(super) struct DeviceState {
    pub gid: Gid,
    pub habits: Habits,
    pub xrc_recv_qps: Mutex<BTreeMap<Slot, Arc<QpStatus>>>,
    pub grants: Arc<Grants>,
    events: Mutex<VecDeque<AsyncEvent>>,
    announce_event: Box<dyn Fn() + Send + Sync>,
}

impl DeviceState {
    pub fn new(
        gid: Gid,
        habits: Habits,
        announce_event: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        let announce_event = Box::new(announce_event);
        Self {
            gid,
            habits,
            xrc_recv_qps: Mutex::default(),
            grants: Arc::default(),
            events: Mutex::default(),
            announce_event,
        }
    }

    #[cold]
    pub fn raise(&self, kind: EventKind, context: Option<EventContext>) {
        let mut events = self.events.lock();
        if events.len() < MAX_EVENTS {
            events.push_back(AsyncEvent { kind, context });
        }
        drop(events);
        (self.announce_event)();
    }

    pub fn next_event(&self) -> Option<AsyncEvent> {
        self.events.lock().pop_front()
    }
}

impl fmt::Debug for DeviceState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceState").field("gid", &self.gid).finish_non_exhaustive()
    }
}

/// A QP's state and whom it receives from, in one word, because any engine may consult an XRC
/// receive QP and none may take a lock to do so.
#[derive(Debug)]
pub(super) struct QpStatus {
    pub context: EventContext,
    word: AtomicU64,
    /// The halves of the GID that it is connected to, which `word` publishes.
    peer_gid: [AtomicU64; 2],
    /// Changes to RESET that the QP's engine has yet to carry out.
    resets_in_the_mail: AtomicU32,
    pub rnr_retries: AtomicU64,
}

const STATES: [QpState; 6] = {
    use QpState::{Error, Init, Reset, Rtr, Rts, SendError};
    [Reset, Init, Rtr, Rts, SendError, Error]
};
const STATE_MASK: u64 = 0x7;
const DESTROYED: u64 = 0x8;
const REMOTE_ACCESS: u64 = 0x10;
const RNR_SHIFT: u32 = 8;
const PEER_SHIFT: u32 = 16;

fn peer_bits(peer: QpNumber, psn: Psn) -> u64 {
    u64::from(peer.get()) << 24 | u64::from(psn.get())
}

impl QpStatus {
    pub fn new(context: EventContext) -> Self {
        let (word, peer_gid, resets_in_the_mail, rnr_retries) = Default::default();
        Self { context, word, peer_gid, resets_in_the_mail, rnr_retries }
    }

    pub fn state(&self) -> QpState {
        STATES[(self.word.load(Ordering::Acquire) & STATE_MASK) as usize]
    }

    /// Returns the state that it was in.
    pub fn apply(&self, attributes: &QpAttributes) -> QpState {
        if let Some(path) = &attributes.path {
            let halves: [u64; 2] = zerocopy::transmute!(destination(path).0);
            for (place, half) in self.peer_gid.iter().zip(halves) {
                place.store(half, Ordering::Relaxed);
            }
        }
        let change = |mut word: u64| {
            word = word & !STATE_MASK | attributes.state as u64;
            if let Some(allowed) = attributes.remote_access {
                word = word & !REMOTE_ACCESS | if allowed { REMOTE_ACCESS } else { 0 };
            }
            if let Some(timer) = attributes.min_rnr_timer {
                word = word & !(0xff << RNR_SHIFT) | u64::from(timer.0) << RNR_SHIFT;
            }
            if let (Some(peer), Some(psn)) = (attributes.dest_qp, attributes.rq_psn) {
                word = word & ((1 << PEER_SHIFT) - 1) | peer_bits(peer, psn) << PEER_SHIFT;
            }
            Some(word)
        };
        let (Ok(before) | Err(before)) =
            self.word.fetch_update(Ordering::AcqRel, Ordering::Acquire, change);
        STATES[(before & STATE_MASK) as usize]
    }

    /// Comes before the change is applied, whose ordering then publishes it.
    pub fn reset_requested(&self) {
        self.resets_in_the_mail.fetch_add(1, Ordering::Relaxed);
    }

    pub fn reset_carried_out(&self) {
        self.resets_in_the_mail.fetch_sub(1, Ordering::Relaxed);
    }

    /// Shows a failure that the engine found, unless the owner has reset the QP since.
    pub fn fail(&self) {
        let _ = self.word.fetch_update(Ordering::AcqRel, Ordering::Acquire, |word| {
            let current = self.resets_in_the_mail.load(Ordering::Relaxed) == 0;
            current.then_some(word & !STATE_MASK | QpState::Error as u64)
        });
    }

    pub fn mark_destroyed(&self) {
        self.word.fetch_or(DESTROYED, Ordering::Release);
    }

    pub fn is_destroyed(&self) -> bool {
        self.word.load(Ordering::Acquire) & DESTROYED != 0
    }

    pub fn allows_remote_access(&self) -> bool {
        self.word.load(Ordering::Acquire) & REMOTE_ACCESS != 0
    }

    /// Whether this connected QP takes a packet.
    #[inline(always)]
    pub fn admits(&self, route: &Route) -> bool {
        let word = self.word.load(Ordering::Acquire);
        let is = |state: QpState| word & STATE_MASK == state as u64;
        word >> PEER_SHIFT == peer_bits(route.source, Psn::new(route.key))
            && (is(QpState::Rts) || is(QpState::Rtr))
    }

    fn peer_gid(&self) -> Gid {
        let halves = self.peer_gid.each_ref().map(|half| half.load(Ordering::Relaxed));
        Gid(zerocopy::transmute!(halves))
    }

    /// The verdict if it does not, and otherwise what to say if there is no buffer. A route can be
    /// guessed, so the packet must also be from the QP's own peer.
    pub fn admit(&self, packet: &impl Incoming) -> Result<RnrTimer, Verdict> {
        // Read first, so that a QP which becomes ready just now is asked again, not given up on.
        let early = matches!(self.state(), QpState::Reset | QpState::Init);
        match self.admits(packet.route()) && packet.may_be_from(self.peer_gid()) {
            true => Ok(RnrTimer((self.word.load(Ordering::Relaxed) >> RNR_SHIFT) as u8)),
            false if early => Err(Verdict::NotReady),
            false => Err(Verdict::Unreachable),
        }
    }
}

/// Hands out the lowest free number, so that reuse comes as early as on any adapter.
#[derive(Debug, Default)]
pub(super) struct Numbers {
    next: u32,
    freed: BTreeSet<u32>,
}

impl Numbers {
    pub fn take(&mut self, limit: u32) -> Option<u32> {
        self.freed.pop_first().or_else(|| {
            (self.next < limit).then(|| {
                self.next += 1;
                self.next - 1
            })
        })
    }

    pub fn give_back(&mut self, number: u32) {
        self.freed.insert(number);
    }
}
