//! Taking a QP out of a CQ that other QPs go on using.
//!
//! Stop posting; move to ERR; pass a marker through the send queue, after which no older send
//! remains; if the QP uses an SRQ, wait for the event that says it will take no more buffers;
//! then poll the CQ dry once more, since nothing orders that event against completions. Only then
//! may the QP be destroyed, which on some adapters deletes its unpolled completions.
//!
//! Markers and events can go missing, so at its deadline a QP is reset instead, which stops the
//! device without any completion. That can delete completions too, so the CQ is polled dry first.

use std::time::Instant;

use super::context::{Context, Key, Kind};
use super::{Event, Progress, QpFailure, QpId, Queue, Sweep};
use crate::device::{
    CompletionQueue, DeviceError, QpAttributes, QpState, QpType, SendRequest, Span, Status,
};

#[derive(Clone, Copy, Debug)]
pub(super) enum Phase {
    Active,
    /// An event has said that it failed, and a completion that says why may be in the CQ.
    Failing(Sweep),
    /// It takes no more sends, and its owner has been told to drain it.
    Failed {
        last_wqe_reached: bool,
    },
    Draining(Drain),
}

impl Phase {
    pub fn progress(&self) -> Progress {
        match self {
            Self::Active => Progress::Active,
            Self::Failing(_) | Self::Failed { .. } => Progress::Failed,
            Self::Draining(drain) if drain.is_sweeping() => Progress::Sweeping,
            Self::Draining(drain) if drain.marker == Marker::Gone => Progress::AwaitingLastWqe,
            Self::Draining(_) => Progress::AwaitingMarker,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Drain {
    deadline: Instant,
    marker: Marker,
    last_wqe_reached: bool,
    /// Set once the drain is to be cut short.
    overdue: Option<Sweep>,
    /// Set once the device can add no more of this QP's completions.
    sweep: Option<Sweep>,
}

impl Drain {
    fn is_sweeping(&self) -> bool {
        self.sweep.is_some() || self.overdue.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Marker {
    /// Waiting for one of the CQ entries kept for markers.
    Queued,
    Posted,
    /// Back, or done without.
    Gone,
}

impl Queue {
    /// Starts a QP's teardown; [`Event::Drained`] ends it, after all its [`Event::Sent`]s.
    /// Messages that it has already received are still delivered.
    pub fn drain(&mut self, QpId(key): QpId, deadline: Instant) {
        self.post_sends();
        let Some(sender) = self.senders.get_mut(key) else { return };
        let event_came = match sender.phase {
            Phase::Active => false,
            Phase::Failing(_) => true,
            Phase::Failed { last_wqe_reached } => last_wqe_reached,
            Phase::Draining(_) => return,
        };
        let last_wqe_reached = event_came || sender.qp.qp_type == QpType::XrcSend;
        let (marker, overdue, sweep) = (Marker::Queued, None, None);
        sender.phase =
            Phase::Draining(Drain { deadline, marker, last_wqe_reached, overdue, sweep });
        if !(event_came && self.draining.contains(&key)) {
            self.draining.push(key);
        }
        let flushing = sender.qp.inner.modify(&QpAttributes::to(QpState::Error));
        if flushing.is_err() || self.failure.is_some() {
            self.cut_short(key);
        }
    }

    /// Passes on the async event that a QP will take no more SRQ buffers. It may come unasked,
    /// when the QP has failed by itself, and more than once.
    pub fn last_wqe_reached(&mut self, QpId(key): QpId) {
        let sweep = self.start_sweep();
        let Some(sender) = self.senders.get_mut(key) else { return };
        match &mut sender.phase {
            Phase::Active => {
                sender.phase = Phase::Failing(sweep);
                self.draining.push(key);
            }
            Phase::Failing(_) => {}
            Phase::Failed { last_wqe_reached }
            | Phase::Draining(Drain { last_wqe_reached, .. }) => *last_wqe_reached = true,
        }
    }

    /// When [`expire`](Self::expire) is next needed.
    pub fn next_deadline(&self) -> Option<Instant> {
        let waiting = self.draining.iter().filter_map(|&key| self.drain_of(key));
        waiting.filter(|drain| !drain.is_sweeping()).map(|drain| drain.deadline).min()
    }

    /// Cuts short the drains whose deadline has passed.
    pub fn expire(&mut self, now: Instant) {
        for place in 0..self.draining.len() {
            let key = self.draining[place];
            if self.drain_of(key).is_some_and(|drain| drain.deadline <= now) {
                self.give_up(key);
            }
        }
    }

    /// Stops a QP's sends, and tells its owner the first time.
    #[cold]
    pub(super) fn fail_qp(&mut self, key: Key, cause: impl FnOnce() -> QpFailure) {
        if let Some(sender) = self.senders.get_mut(key)
            && matches!(sender.phase, Phase::Active | Phase::Failing(_))
        {
            let last_wqe_reached = matches!(sender.phase, Phase::Failing(_));
            sender.phase = Phase::Failed { last_wqe_reached };
            self.events.push_back(Event::QpFailed { qp: QpId(key), cause: cause() });
        }
    }

    /// The CQ or an SRQ is unusable: nothing more will complete.
    #[cold]
    pub fn break_down(&mut self, cause: DeviceError) {
        if self.failure.is_none() {
            self.failure = Some(cause.clone());
            self.events.push_back(Event::BrokeDown(cause));
            for place in 0..self.draining.len() {
                self.cut_short(self.draining[place]);
            }
        }
    }

    pub(super) fn complete_marker(&mut self, key: Key) {
        match self.drain_of_mut(key) {
            Some(drain) if drain.marker == Marker::Posted => {
                drain.marker = Marker::Gone;
                self.free_markers += 1;
            }
            _ => self.counters.stale_completions += 1,
        }
    }

    /// Whether a drain can go on without waiting for the device.
    pub(super) fn drains_need_polling(&self) -> bool {
        let can_go_on = |drain: Drain| match drain.marker {
            _ if drain.is_sweeping() => true,
            Marker::Queued => self.free_markers > 0,
            Marker::Posted => false,
            Marker::Gone => drain.last_wqe_reached,
        };
        self.draining.iter().any(|&key| self.drain_of(key).is_none_or(can_go_on))
    }

    /// Moves every drain on as far as it can go.
    #[cold]
    pub(super) fn advance_drains(&mut self) {
        let mut draining = std::mem::take(&mut self.draining);
        draining.retain(|&key| !self.advance(key));
        self.draining = draining;
    }

    /// Returns whether the drain has ended.
    fn advance(&mut self, key: Key) -> bool {
        if let Some(Phase::Failing(sweep)) = self.senders.get(key).map(|sender| sender.phase) {
            if !self.has_swept(sweep) {
                return false;
            }
            self.fail_qp(key, || QpFailure::other("the device moved the QP to the error state"));
        }
        let Some(drain) = self.drain_of(key) else { return true };
        match (drain.sweep, drain.marker) {
            (Some(sweep), _) if self.has_swept(sweep) => {
                self.finish(key, drain);
                return true;
            }
            (None, Marker::Gone) if drain.last_wqe_reached => self.begin_last_sweep(key),
            (None, _) if drain.overdue.is_some_and(|sweep| self.has_swept(sweep)) => {
                self.cut_short(key)
            }
            (None, Marker::Queued) if self.free_markers > 0 && drain.overdue.is_none() => {
                self.post_marker(key)
            }
            _ => {}
        }
        false
    }

    fn post_marker(&mut self, key: Key) {
        let Some(sender) = self.senders.get(key) else { return };
        let marker = SendRequest {
            wr_id: Context { kind: Kind::Marker, owner: key, index: 0 }.encode(),
            span: Span::EMPTY,
            target: sender.qp.marker.target(),
            signalled: true,
            inline: false,
        };
        // SAFETY: the sender keeps the QP and the marker's address handle alive, both made by
        // this CQ's supplier, and the span is empty.
        if unsafe { self.cq.post_send(sender.handle, &[marker]) }.is_err() {
            return self.give_up(key);
        }
        if let Some(drain) = self.drain_of_mut(key) {
            drain.marker = Marker::Posted;
            self.free_markers -= 1;
        }
    }

    fn give_up(&mut self, key: Key) {
        let sweep = self.start_sweep();
        if let Some(drain) = self.drain_of_mut(key) {
            drain.overdue.get_or_insert(sweep);
        }
    }

    fn cut_short(&mut self, key: Key) {
        if self.drain_of(key).is_some_and(|drain| drain.sweep.is_none())
            && let Some(sender) = self.senders.get(key)
        {
            // This fails only if the device is gone, and then it reads no buffer either.
            let _ = sender.qp.inner.modify(&QpAttributes::to(QpState::Reset));
            self.counters.drains_cut_short += 1;
            self.begin_last_sweep(key);
        }
    }

    fn begin_last_sweep(&mut self, key: Key) {
        let sweep = self.start_sweep();
        if let Some(drain) = self.drain_of_mut(key) {
            drain.sweep = Some(sweep);
        }
    }

    fn finish(&mut self, key: Key, drain: Drain) {
        if self.failure.is_some() {
            // A broken queue is not polled, and a software device carries out a reset only when it
            // is called. Until then a peer could still copy from what is released here.
            let _ = self.cq.poll(&mut []);
        }
        self.free_markers += u32::from(drain.marker == Marker::Posted);
        self.retire(key, usize::MAX, Status::FLUSHED);
        let sender = self.senders.remove(key);
        self.counters.rnr_retries += sender.and_then(|it| it.qp.rnr_retries()).unwrap_or(0);
        self.qp_count -= 1;
        self.events.push_back(Event::Drained(QpId(key)));
    }

    fn drain_of(&self, key: Key) -> Option<Drain> {
        match self.senders.get(key)?.phase {
            Phase::Draining(drain) => Some(drain),
            Phase::Active | Phase::Failing(_) | Phase::Failed { .. } => None,
        }
    }

    fn drain_of_mut(&mut self, key: Key) -> Option<&mut Drain> {
        match &mut self.senders.get_mut(key)?.phase {
            Phase::Draining(drain) => Some(drain),
            Phase::Active | Phase::Failing(_) | Phase::Failed { .. } => None,
        }
    }
}
