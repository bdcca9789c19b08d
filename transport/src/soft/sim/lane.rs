//! One QP's reliable packets to one engine: go-back-N under the QP's own timeout and retry count.
//!
//! As on a real fabric, a receiver that has no use for a packet says nothing, so a peer that is
//! gone, not ready or cut off looks the same and costs the whole retry time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::wire::Packet;
use crate::device::Retries;
use crate::soft::link::{Peer, Slot, Tag, Verdict};

pub(super) type LaneKey = (Slot, Peer);

/// How far the receiver has got.
#[derive(Clone, Copy, Debug, Default)]
struct Progress {
    delivered: u64,
    /// The verdict on the next packet, after which the lane takes no more.
    refusal: Option<Verdict>,
    /// The sender has given the lane up.
    abandoned: bool,
}

/// The receiver's side of a lane. It travels with the packets, so the receiver keeps no table,
/// and its identity tells this lane from an earlier one of the same QP.
#[derive(Debug)]
struct FarEnd {
    key: LaneKey,
    progress: Mutex<Progress>,
}

#[derive(Clone, Debug)]
pub(super) struct Numbered {
    pub packet: Packet,
    /// It arrives even if its lane has been given up.
    pub straggles: bool,
    number: u64,
    far_end: Arc<FarEnd>,
}

#[derive(Clone, Debug)]
pub(super) struct Ack {
    progress: Progress,
    far_end: Arc<FarEnd>,
}

impl Ack {
    pub fn key(&self) -> LaneKey {
        self.far_end.key
    }
}

impl Numbered {
    /// Offers the packet to `accept` if it is the next, and returns the answer, if any.
    pub fn arrive(&self, accept: impl FnOnce(&Packet) -> Verdict) -> Option<Ack> {
        let mut progress = self.far_end.progress.lock();
        if self.number > progress.delivered || (progress.abandoned && !self.straggles) {
            return None;
        }
        if self.number == progress.delivered && progress.refusal.is_none() {
            match accept(&self.packet) {
                Verdict::Delivered => progress.delivered += 1,
                Verdict::NotReady | Verdict::Unreachable | Verdict::Skipped => return None,
                refusal => progress.refusal = Some(refusal),
            }
        }
        Some(Ack { progress: *progress, far_end: Arc::clone(&self.far_end) })
    }
}

pub(super) struct Lane {
    far_end: Arc<FarEnd>,
    unanswered: VecDeque<(Tag, Numbered)>,
    /// When each of those first leaves its port. No timer runs before that.
    departures: VecDeque<Duration>,
    sent: u64,
    retries: Retries,
    retried: u8,
    waiting_since: Duration,
}

impl Lane {
    pub fn new(key: LaneKey, retries: Retries, now: Duration) -> Self {
        let far_end = Arc::new(FarEnd { key, progress: Mutex::default() });
        let (unanswered, departures) = Default::default();
        Self { far_end, unanswered, departures, sent: 0, retries, retried: 0, waiting_since: now }
    }

    pub fn push(&mut self, tag: Tag, packet: Packet) -> Numbered {
        let far_end = Arc::clone(&self.far_end);
        let numbered = Numbered { packet, straggles: false, number: self.sent, far_end };
        self.sent += 1;
        self.unanswered.push_back((tag, numbered.clone()));
        numbered
    }

    /// Follows each [`push`](Self::push).
    pub fn note_departure(&mut self, at: Duration) {
        self.departures.push_back(at);
    }

    /// Whether every packet has had its verdict. The lane must then be dropped.
    pub fn is_over(&self) -> bool {
        self.unanswered.is_empty()
    }

    pub fn deadline(&self) -> Option<Duration> {
        let left = self.departures.front().copied().unwrap_or_default();
        Some(self.waiting_since.max(left) + self.retries.timeout.duration()?)
    }

    pub fn acknowledge(&mut self, ack: &Ack, now: Duration, verdicts: &mut Vec<(Tag, Verdict)>) {
        if !Arc::ptr_eq(&ack.far_end, &self.far_end) {
            return;
        }
        let delivered = |(_, sent): &mut (Tag, Numbered)| sent.number < ack.progress.delivered;
        while let Some((tag, _)) = self.unanswered.pop_front_if(delivered) {
            verdicts.push((tag, Verdict::Delivered));
            self.departures.pop_front();
            (self.retried, self.waiting_since) = (0, now);
        }
        if let Some(refusal) = ack.progress.refusal {
            self.end(refusal, verdicts);
        }
    }

    /// Returns what to send again, the deadline having passed.
    pub fn time_out(&mut self, now: Duration, verdicts: &mut Vec<(Tag, Verdict)>) -> Vec<Numbered> {
        if self.retried >= self.retries.count {
            self.end(Verdict::Unreachable, verdicts);
        }
        (self.retried, self.waiting_since) = (self.retried.saturating_add(1), now);
        self.unanswered.iter().map(|(_, sent)| sent.clone()).collect()
    }

    fn end(&mut self, cause: Verdict, verdicts: &mut Vec<(Tag, Verdict)>) {
        let endings = std::iter::once(cause).chain(std::iter::repeat(Verdict::Skipped));
        verdicts.extend(self.unanswered.drain(..).map(|(tag, _)| tag).zip(endings));
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.far_end.progress.lock().abandoned = true;
    }
}
