//! Keeps an XRC receiver that is not being polled from holding up its siblings.
//!
//! An adapter acknowledges whether or not its program polls. A link that waits for polls cannot,
//! and since a QP's sends complete in order, one idle receiver would stop a whole shared QP. So
//! when the first send has waited a while, the engine adopts all that are on their way to that
//! receiver: it keeps copies, in case they must be sent again, and completes the originals. And
//! sends that wait for room on one receiver's link let those to the others pass.

use std::time::{Duration, Instant};

use super::Engine;
use super::queues::{Payload, Progress, Qp, Wqe};
use crate::device::{QpType, Status};
use crate::soft::link::{Endpoint, Links, Slot};

/// A send is adopted after one to two of these.
const PATIENCE: Duration = Duration::from_millis(10);
const CHORES_PER_LOOK: u32 = 64;
/// A QP that keeps this many copies adopts only what a link has taken, which bounds its memory.
const MAX_ADOPTED: usize = 4096;

#[derive(Default)]
pub(super) struct Lanes {
    /// XRC QPs that have had sends outstanding since the last look.
    watched: Vec<Slot>,
    next_look: Option<Instant>,
    chores: u32,
}

impl Lanes {
    #[inline]
    pub fn is_time_to_look(&mut self, promptly: bool) -> bool {
        if self.watched.is_empty() {
            return false;
        }
        self.chores = self.chores.wrapping_add(1);
        promptly || self.chores.is_multiple_of(CHORES_PER_LOOK)
    }

    pub fn forget(&mut self, slot: Slot) {
        self.watched.retain(|&watched| watched != slot);
    }
}

impl Qp {
    /// The send with this sequence number has had a verdict, or is being tried again.
    #[inline]
    pub(super) fn note_progress(&mut self, sequence: u32) {
        if sequence == self.first_send {
            self.front_moved = self.front_moved.map(|_| true);
        } else if !self.adopted.is_empty() {
            self.adopted.retain(|(_, send)| send.progress != Progress::Done(Status::SUCCESS));
        }
    }

    /// Whether sends to one receiver may pass those that wait for room on the way to another.
    pub(super) fn has_lanes<L: Links>(&self) -> bool {
        L::WAITS_FOR_POLLS && self.qp_type == QpType::XrcSend
    }

    /// Whether a new send must queue behind those that have stalled this QP.
    #[cold]
    pub(super) fn holds_up<L: Links>(&self, lane: Endpoint) -> bool {
        let mut sends = self.adopted.iter().map(|(_, send)| send).chain(&self.sends);
        !self.has_lanes::<L>()
            || self.resume_at.is_some()
            || sends.any(|send| send.progress == Progress::Waiting && send.peer.endpoint == lane)
    }

    fn adopt_first_lane(&mut self) {
        // A send that awaits a retry has been refused, which an adapter would not hide either.
        let takes_waiting = self.resume_at.is_none() && self.adopted.len() < MAX_ADOPTED;
        let adoptable = |send: &Wqe| match send.progress {
            _ if send.is_transfer() => false,
            Progress::InFlight => true,
            Progress::Waiting => takes_waiting,
            Progress::Accepted | Progress::Done(_) => false,
        };
        let first = self.sends.front().filter(|send| adoptable(send));
        let Some(peer) = first.map(|send| send.peer) else { return };
        for (position, send) in self.sends.iter_mut().enumerate() {
            if send.peer == peer && send.is_transfer() {
                // What follows could overtake it, if both had to be sent again.
                break;
            }
            if send.peer == peer && adoptable(send) {
                let span = send.payload.span();
                // SAFETY: the poster keeps the span readable and unchanged until it completes.
                let bytes = unsafe { std::slice::from_raw_parts(span.start, span.len as usize) };
                let copy = Wqe { payload: Payload::Copied(bytes.into()), ..*send };
                self.adopted.push_back((self.first_send.wrapping_add(position as u32), copy));
                send.progress = Progress::Done(Status::SUCCESS);
            }
        }
    }
}

impl<L: Links> Engine<L> {
    #[cold]
    pub(super) fn watch_lanes(&mut self, slot: Slot) {
        if let Some(qp) = self.queues.qps.get_mut(slot) {
            qp.front_moved = Some(true);
            self.lanes.watched.push(slot);
            self.lanes.next_look.get_or_insert_with(|| self.links.now() + PATIENCE);
        }
    }

    pub(super) fn next_look(&self) -> Option<Duration> {
        let due = self.lanes.next_look.filter(|_| !self.lanes.watched.is_empty())?;
        Some(due.saturating_duration_since(self.links.now()))
    }

    #[cold]
    pub(super) fn free_blocked_lanes(&mut self) {
        let now = self.links.now();
        if self.lanes.next_look.is_some_and(|due| now < due) {
            return;
        }
        // A verdict that has come is better than a copy.
        self.settle(true);
        for place in (0..self.lanes.watched.len()).rev() {
            let slot = self.lanes.watched[place];
            let Some(qp) = self.queues.qps.get_mut(slot) else { continue };
            if qp.sends.is_empty() {
                qp.front_moved = None;
                self.lanes.watched.swap_remove(place);
            } else if qp.front_moved.replace(false) == Some(false) {
                qp.adopt_first_lane();
                self.complete(slot);
            }
        }
        self.lanes.next_look = (!self.lanes.watched.is_empty()).then(|| now + PATIENCE);
    }
}
