//! The sending half of the engine: posting, retrying, completing and flushing.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::completions::Completions;
use super::primed::Primed;
use super::queues::{Attempts, Payload, Progress, Qp, Wqe};
use super::{Engine, no_such_queue};
use crate::copy::copy_short_raw;
use crate::device::{Completion, DeviceError, EventKind, PostError, QpState, QpType};
use crate::device::{QpNumber, Result, SendRequest, Span, SrqNumber, Status, Target};
use crate::soft::link::{BATCH_OF_SENDS, BATCH_PATIENCE};
use crate::soft::link::{Endpoint, LinkHint, Links, MAX_INLINE, MAX_MESSAGE, Outgoing, Peer};
use crate::soft::link::{Refusal, Route, Service, Slot, Tag, Verdict};
use crate::soft::multicast::Groups;
use crate::soft::objects::SoftAh;

const RNR_FOR_EVER: u8 = 7;

impl<L: Links> Engine<L> {
    /// # Safety
    ///
    /// As for [`CompletionQueue::post_send`](crate::device::CompletionQueue::post_send).
    #[inline(never)]
    pub(super) unsafe fn enqueue(
        &mut self,
        slot: Slot,
        list: &[SendRequest],
    ) -> Result<(), PostError> {
        self.primed = None;
        let qp = self.queues.qps.get_mut(slot).ok_or_else(no_such_queue)?;
        let mut outcome = Ok(());
        let (mut any_done, mut failed) = (false, false);
        for (posted, request) in list.iter().enumerate() {
            // SAFETY: the caller keeps the request's address handle alive.
            let (peer, route) = match unsafe { address(qp, request) } {
                Ok(addressed) => addressed,
                Err(cause) => {
                    outcome = Err(PostError { posted, cause });
                    break;
                }
            };
            let tag = Tag { qp: slot, sequence: qp.next_sequence() };
            let progress = if qp.state == QpState::Error || failed {
                Progress::Done(Status::FLUSHED)
            } else if qp.stalled && qp.holds_up::<L>(peer.endpoint) {
                Progress::Waiting
            } else {
                let (links, groups) = (&mut self.links, &self.queues.groups);
                // SAFETY: the caller keeps the span readable and unchanged.
                unsafe { transmit(links, groups, &peer, &route, request.span, tag, &mut qp.hint) }
            };
            any_done |= matches!(progress, Progress::Done(_));
            failed |= progress.is_failure() && qp.state != QpState::Error;
            if progress == Progress::Waiting && !std::mem::replace(&mut qp.stalled, true) {
                self.stalled.push(slot);
            }
            let SendRequest { wr_id, signalled, span, .. } = *request;
            let payload = Payload::Posted(span);
            let send =
                qp.sends.push_back_mut(Wqe { wr_id, signalled, progress, peer, route, payload });
            if request.inline && !matches!(progress, Progress::Done(_)) {
                // SAFETY: the span is readable, and `address` checked its length.
                unsafe { keep(span, &mut send.payload) };
            }
            let went = matches!(progress, Progress::InFlight | Progress::Done(Status::SUCCESS));
            let unicast = route.destination != QpNumber::MULTICAST;
            if L::WAITS_FOR_POLLS && list.len() == 1 && went && unicast && qp.has_room() {
                self.links.prime(qp.hint, &peer, &route);
                self.primed = Some(Primed { qp: slot, target: request.target, peer, route });
            }
        }
        self.links.announce();
        if qp.sends.len() >= BATCH_OF_SENDS {
            // A streaming sender polls seldom, and would run out of slots before chores were due.
            self.polls_until_chores = 1;
        }
        if L::WAITS_FOR_POLLS && qp.qp_type == QpType::XrcSend && qp.front_moved.is_none() {
            self.watch_lanes(slot);
        }
        if failed {
            self.fail(slot);
        } else if any_done && self.primed.is_some() {
            self.complete_later(slot);
        } else if any_done {
            self.complete(slot);
        }
        outcome
    }

    #[inline]
    pub(super) fn settle(&mut self, promptly: bool) {
        self.links.settle(promptly, &mut self.verdicts);
        if !self.verdicts.is_empty() {
            self.apply_verdicts();
        }
    }

    fn apply_verdicts(&mut self) {
        for index in 0..self.verdicts.len() {
            let (tag, verdict) = self.verdicts[index];
            let Some(qp) = self.queues.qps.get_mut(tag.qp) else {
                if tag.qp == Slot::RESPONSES {
                    self.queues.settle_response(tag, verdict);
                }
                continue;
            };
            let is_first = tag.sequence == qp.first_send && qp.state != QpState::Error;
            if is_first
                && verdict == Verdict::Delivered
                && !qp.sends.front().is_some_and(Wqe::is_transfer)
            {
                qp.attempts = Attempts::default();
                qp.note_progress(tag.sequence);
                report(qp, tag.qp, Status::SUCCESS, &mut self.queues.completions);
                if qp.sends.front().is_some_and(|next| matches!(next.progress, Progress::Done(_))) {
                    self.complete(tag.qp);
                }
                continue;
            }
            self.primed = None;
            // An earlier verdict of this batch may have failed the QP.
            if qp.send_mut(tag.sequence).is_none_or(|send| send.progress != Progress::InFlight) {
                continue;
            }
            let mut progress = judge(qp, verdict, &self.links);
            if let Some(send) = qp.send_mut(tag.sequence) {
                if verdict == Verdict::Delivered && send.is_read() {
                    progress = Progress::Accepted;
                }
                send.progress = progress;
            }
            if qp.qp_type == QpType::XrcSend {
                qp.note_progress(tag.sequence);
            }
            if progress == Progress::Waiting && !std::mem::replace(&mut qp.stalled, true) {
                self.stalled.push(tag.qp);
            }
            match progress {
                Progress::Done(Status::SUCCESS) => self.complete(tag.qp),
                Progress::Done(_) => self.fail(tag.qp),
                Progress::Accepted => self.watch_reads(tag.qp),
                Progress::Waiting | Progress::InFlight => {}
            }
        }
        self.verdicts.clear();
    }

    /// Offers waiting sends to the links again.
    pub(super) fn resume_stalled(&mut self) {
        self.primed = None;
        for index in (0..self.stalled.len()).rev() {
            let slot = self.stalled[index];
            if self.resume(slot) {
                self.stalled.remove(index);
                self.complete(slot);
            }
        }
        self.links.announce();
    }

    /// Returns whether nothing waits any more.
    fn resume(&mut self, slot: Slot) -> bool {
        let Some(qp) = self.queues.qps.get_mut(slot) else { return true };
        if qp.resume_at.is_some_and(|at| self.links.now() < at) {
            return false;
        }
        if qp.resume_at.take().is_some() {
            qp.note_progress(qp.first_send);
        }
        let has_lanes = qp.has_lanes::<L>();
        let adopted = qp.adopted.iter_mut().map(|(sequence, send)| (*sequence, send));
        let sequences = (0..).map(|position| qp.first_send.wrapping_add(position));
        let (mut waits, mut failed) = (false, false);
        let mut full_lanes = [false; 1 << u8::BITS];
        for (sequence, send) in adopted.chain(sequences.zip(&mut qp.sends)) {
            let full = &mut full_lanes[usize::from(send.peer.endpoint.0)];
            if send.progress == Progress::Waiting && !*full {
                let (tag, span, hint) =
                    (Tag { qp: slot, sequence }, send.payload.span(), &mut qp.hint);
                let (links, groups) = (&mut self.links, &self.queues.groups);
                // SAFETY: an inline payload is copied at once. An adopted one stays in its box
                // until its verdict or withdrawal, and the poster of any other keeps it unchanged
                // until it is retired.
                send.progress = unsafe {
                    match &send.payload {
                        Payload::Transfer(transfer) => {
                            transfer.transmit(links, (&send.peer, &send.route), tag, hint)
                        }
                        _ => transmit(links, groups, &send.peer, &send.route, span, tag, hint),
                    }
                };
                *full = send.progress == Progress::Waiting;
                waits |= *full;
                failed = send.progress.is_failure();
                if failed || (waits && !has_lanes) {
                    break;
                }
            }
        }
        qp.stalled = waits && !failed;
        if failed {
            self.fail(slot);
        }
        failed || !waits
    }

    pub(super) fn next_retry(&self) -> Option<Duration> {
        let due = self.stalled.iter().filter_map(|&slot| self.queues.qps.get(slot)?.resume_at);
        let wait = due.min().map(|at| at.saturating_duration_since(self.links.now()));
        wait.into_iter().chain(self.next_read_timeout()).min()
    }

    /// A lone datagram is done as soon as it is written. Like reliable sends it is reported in a
    /// batch, which keeps that work out of most round trips.
    #[inline(always)]
    pub(super) fn complete_later(&mut self, slot: Slot) {
        if let Some((other, _)) =
            self.unreported.replace((slot, 0)).filter(|&(other, _)| other != slot)
        {
            self.complete(other);
        }
    }

    pub(super) fn complete_if_due(&mut self, promptly: bool) {
        let Some((slot, chores)) = &mut self.unreported else { return };
        *chores += 1;
        let waiting = self.queues.qps.get(*slot).map_or(0, |qp| qp.sends.len());
        if promptly || waiting >= BATCH_OF_SENDS || *chores >= BATCH_PATIENCE {
            let slot = *slot;
            self.unreported = None;
            self.complete(slot);
        }
    }

    /// Reports the sends at the front of the queue that are done.
    #[inline]
    pub(super) fn complete(&mut self, slot: Slot) {
        let Some(qp) = self.queues.qps.get_mut(slot) else { return };
        while let Some(Progress::Done(status)) = qp.sends.front().map(|send| send.progress) {
            if status != Status::SUCCESS && qp.state != QpState::Error {
                return self.fail(slot);
            }
            report(qp, slot, status, &mut self.queues.completions);
        }
    }

    /// Moves a QP to ERR. The first failed send keeps its cause, and the rest are flushed.
    #[cold]
    pub(super) fn fail(&mut self, slot: Slot) {
        let Some(qp) = self.queues.qps.get_mut(slot) else { return };
        self.primed = None;
        self.links.withdraw(slot);
        self.reads.forget(slot);
        qp.state = QpState::Error;
        qp.resume_at = None;
        qp.adopted.clear();
        qp.status.fail();
        let (mut gap, mut cause_reported) = (false, false);
        while let Some(send) = qp.sends.front() {
            let status = match send.progress {
                Progress::Done(Status::SUCCESS) if !gap => Status::SUCCESS,
                Progress::Done(cause) if cause != Status::SUCCESS && !cause_reported => {
                    cause_reported = true;
                    cause
                }
                _ => Status::FLUSHED,
            };
            gap |= status != Status::SUCCESS;
            report(qp, slot, status, &mut self.queues.completions);
        }
        qp.flush_receives(&mut self.queues.completions);
        if qp.srq.is_some() {
            for _ in 0..self.queues.device.habits.last_wqe_events {
                self.queues.device.raise(EventKind::LastWqeReached, Some(qp.status.context));
            }
        }
    }
}

#[inline(always)]
fn report(qp: &mut Qp, slot: Slot, status: Status, completions: &mut Completions) {
    let Some(&Wqe { wr_id, signalled, .. }) = qp.sends.front() else { return };
    qp.sends.pop_front();
    let tag = Tag { qp: slot, sequence: qp.first_send };
    qp.first_send = qp.first_send.wrapping_add(1);
    if signalled || (status != Status::SUCCESS && completions.reports_unsignalled(status)) {
        let completion = Completion { wr_id, status, qp: qp.number, ..Completion::default() };
        completions.push(completion, Some(tag));
    }
}

/// What a verdict makes of a send, given the QP's retry limits.
#[inline(always)]
fn judge(qp: &mut Qp, verdict: Verdict, links: &impl Links) -> Progress {
    let (attempts, limit, wait, failure) = match verdict {
        Verdict::Delivered => {
            qp.attempts = Attempts::default();
            return Progress::Done(Status::SUCCESS);
        }
        Verdict::Skipped | Verdict::Unmapped => return Progress::Waiting,
        Verdict::Denied => return Progress::Done(Status::REMOTE_ACCESS),
        Verdict::Unreachable => return Progress::Done(Status::RETRY_EXCEEDED),
        Verdict::Exhausted => return Progress::Done(Status::EXHAUSTED),
        Verdict::Invalid => return Progress::Done(Status::REMOTE_INVALID_REQUEST),
        Verdict::NoBuffer(timer) => {
            qp.status.rnr_retries.fetch_add(1, Ordering::Relaxed);
            let limit = (qp.retries.rnr_count != RNR_FOR_EVER).then_some(qp.retries.rnr_count);
            (&mut qp.attempts.no_buffer, limit, timer.duration(), Status::RNR_RETRY_EXCEEDED)
        }
        Verdict::NotReady => {
            let timeout = qp.retries.timeout.duration();
            let wait = timeout.unwrap_or(Duration::from_millis(100));
            let limit = timeout.map(|_| qp.retries.count);
            (&mut qp.attempts.not_ready, limit, wait, Status::RETRY_EXCEEDED)
        }
    };
    if limit.is_some_and(|limit| *attempts >= limit) {
        return Progress::Done(failure);
    }
    *attempts = attempts.saturating_add(1);
    qp.resume_at = Some(links.now() + wait);
    Progress::Waiting
}

/// Checks a request as a provider would, and works out where it goes.
///
/// # Safety
///
/// The request's address handle, if any, must be alive and of a software device.
#[inline(always)]
pub(super) unsafe fn address(qp: &Qp, request: &SendRequest) -> Result<(Peer, Route)> {
    const ACTION: &str = "post a send";
    if !qp.reached_rts {
        return Err(DeviceError::invalid(ACTION, "the QP has not reached RTS"));
    }
    if !qp.has_room() {
        return Err(DeviceError::exhausted(ACTION, "the send queue is full"));
    }
    if request.inline && request.span.len as usize > MAX_INLINE {
        return Err(DeviceError::exhausted(ACTION, "it is too long to be inline"));
    }
    let connected = Route {
        service: Service::Rc,
        source: qp.number,
        destination: qp.peer_qp,
        srq: SrqNumber::default(),
        key: qp.sq_psn.get(),
    };
    let (gid, queue, route) = match (qp.qp_type, request.target) {
        (QpType::Rc, Target::Connected) => (qp.peer_gid, qp.peer_qp.get(), connected),
        (QpType::XrcSend, Target::Srq(srq)) => {
            (qp.peer_gid, srq.get(), Route { service: Service::Xrc, srq, ..connected })
        }
        (QpType::Ud, Target::Datagram { ah, qp: destination, qkey }) => {
            let route = Route { service: Service::Ud, destination, key: qkey.0, ..connected };
            // SAFETY: the caller promises that the handle is alive.
            (unsafe { SoftAh::destination(ah) }, destination.get(), route)
        }
        _ => return Err(DeviceError::invalid(ACTION, "its target does not suit the QP's type")),
    };
    Ok((Peer { gid, endpoint: Endpoint::of(queue) }, route))
}

/// # Safety
///
/// The span must be readable, and no longer than [`MAX_INLINE`].
#[inline(always)]
pub(super) unsafe fn keep(Span { start, len, .. }: Span, payload: &mut Payload) {
    *payload = Payload::Inline { bytes: [0; MAX_INLINE], len };
    // SAFETY: the caller vouches for the source, and the payload has room for it.
    unsafe { copy_short_raw(start, payload.span().start, len as usize) };
}

/// # Safety
///
/// `payload` must be readable, and stay unchanged while in flight if longer than [`MAX_INLINE`].
#[inline(always)]
unsafe fn transmit<L: Links>(
    links: &mut L,
    groups: &Groups,
    peer: &Peer,
    route: &Route,
    payload: Span,
    tag: Tag,
    hint: &mut LinkHint,
) -> Progress {
    let reliable = route.service != Service::Ud;
    if payload.len as usize > if reliable { MAX_MESSAGE } else { links.mtu().bytes() } {
        return Progress::Done(Status::LOCAL_LENGTH);
    }
    if !reliable && route.destination == QpNumber::MULTICAST {
        // SAFETY: the caller vouches for the payload, and its length was just checked.
        unsafe { groups.fan_out(links, peer.gid, &{ *route }, payload) };
        return Progress::Done(Status::SUCCESS);
    }
    let answered = reliable || L::PACES_DATAGRAMS;
    let packet = Outgoing { peer, route, payload, tag: answered.then_some(tag) };
    // SAFETY: the caller vouches for the payload, and its length was just checked.
    match unsafe { links.send(&packet, hint) } {
        // A datagram that finds no room is lost, as in a switch. Waiting would let one stalled
        // peer hold up the QP that all peers share.
        _ if !answered => Progress::Done(Status::SUCCESS),
        Ok(()) => Progress::InFlight,
        Err(Refusal::Full) => Progress::Waiting,
        Err(Refusal::Unreachable) => Progress::Done(Status::RETRY_EXCEEDED),
        Err(Refusal::Exhausted) => Progress::Done(Status::EXHAUSTED),
    }
}
