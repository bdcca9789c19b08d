//! The asking side of READ and WRITE.
//!
//! A link watches over a packet only until its verdict, which for a READ comes before the data.
//! So while the data is late, an empty WRITE asks whether the peer is still there. One that is
//! gone fails the READ, one that answers is given about a minute, and one that is not being polled
//! is waited for, as it is with a send.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::queues::{Payload, Progress, Wqe};
use super::requester::address;
use super::{Aftermath, Engine, Queues, no_such_queue};
use crate::block::SharedFile;
use crate::device::{DeviceError, Direction, QpState, QpType, Remote, Result, SendRequest, Span};
use crate::device::{Status, TransferRequest};
use crate::soft::link::{Incoming, LinkHint, Links, Outgoing, Peer, Refusal, Route, Slot};
use crate::soft::link::{Tag, Verdict};
use crate::soft::operation::{Loan, MAX_TRANSFER, Operation, Ticket};

/// The data may be queued behind other READs' on a slow link, so this is far above a retry count.
const MAX_ANSWERED_PROBES: u8 = 128;

pub(super) struct Transfer {
    pub span: Span,
    remote: Remote,
    file: Option<Arc<SharedFile>>,
    serial: u32,
    direction: Direction,
    /// The timeouts that a READ has seen since it was accepted.
    timeouts: u8,
}

impl Transfer {
    pub fn is_read(&self) -> bool {
        self.direction == Direction::Read
    }

    /// # Safety
    ///
    /// The span of a WRITE must be readable, and stay unchanged while it is in flight.
    pub unsafe fn transmit(
        &self,
        links: &mut impl Links,
        (peer, route): (&Peer, &Route),
        tag: Tag,
        hint: &mut LinkHint,
    ) -> Progress {
        let Self { span, remote, serial, .. } = *self;
        if span.len as usize > MAX_TRANSFER {
            return Progress::Done(Status::LOCAL_LENGTH);
        }
        let ticket = Ticket { sequence: tag.sequence, serial };
        let (operation, payload) = match self.direction {
            Direction::Write => (Operation::Write(remote), span),
            Direction::Read if self.timeouts > 0 => (Operation::Write(remote), Span::EMPTY),
            Direction::Read => (Operation::Read { remote, len: span.len, ticket }, Span::EMPTY),
        };
        let packet = Outgoing { peer, route, payload, tag: Some(tag) };
        let loan = self.file.as_deref().map(|file| Loan { file, stamp: None });
        // SAFETY: the caller vouches for the payload, and its length was just checked.
        match unsafe { links.send_transfer(&packet, operation, loan, hint) } {
            Ok(()) => Progress::InFlight,
            Err(Refusal::Full) => Progress::Waiting,
            Err(Refusal::Unreachable) => Progress::Done(Status::RETRY_EXCEEDED),
            Err(Refusal::Exhausted) => Progress::Done(Status::EXHAUSTED),
        }
    }
}

/// The READs that have been accepted and have no data yet.
#[derive(Default)]
pub(super) struct Reads {
    /// Their QPs, each with its next timeout.
    watched: Vec<(Slot, Instant)>,
    serial: u32,
}

impl Reads {
    #[inline]
    pub fn any(&self) -> bool {
        !self.watched.is_empty()
    }

    pub fn forget(&mut self, slot: Slot) {
        self.watched.retain(|&(watched, _)| watched != slot);
    }
}

impl<L: Links> Engine<L> {
    /// # Safety
    ///
    /// As for [`post_transfer`](crate::device::CompletionQueue::post_transfer).
    pub(super) unsafe fn enqueue_transfer(
        &mut self,
        slot: Slot,
        request: &TransferRequest<'_>,
    ) -> Result<()> {
        let TransferRequest { wr_id, direction, span, file, remote, target } = *request;
        self.primed = None;
        let qp = self.queues.qps.get_mut(slot).ok_or_else(|| no_such_queue().cause)?;
        if qp.qp_type == QpType::Ud {
            return Err(DeviceError::invalid("post a transfer", "UD has no READ or WRITE"));
        }
        let as_send = SendRequest { wr_id, span, target, signalled: true, inline: false };
        // SAFETY: only a UD QP looks at an address handle.
        let (peer, route) = unsafe { address(qp, &as_send) }?;
        self.reads.serial = self.reads.serial.wrapping_add(1);
        let (file, serial) = (file.cloned(), self.reads.serial);
        let transfer = Transfer { span, remote, file, serial, direction, timeouts: 0 };
        let progress = if qp.state == QpState::Error {
            Progress::Done(Status::FLUSHED)
        } else if qp.stalled && qp.holds_up::<L>(peer.endpoint) {
            Progress::Waiting
        } else {
            let tag = Tag { qp: slot, sequence: qp.next_sequence() };
            // SAFETY: the caller keeps the span readable and unchanged.
            unsafe { transfer.transmit(&mut self.links, (&peer, &route), tag, &mut qp.hint) }
        };
        let payload = Payload::Transfer(transfer);
        qp.sends.push_back(Wqe { wr_id, signalled: true, progress, peer, route, payload });
        self.links.announce();
        if progress == Progress::Waiting && !std::mem::replace(&mut qp.stalled, true) {
            self.stalled.push(slot);
        }
        match progress {
            Progress::Done(_) if qp.state == QpState::Error => self.complete(slot),
            Progress::Done(_) => self.fail(slot),
            _ => {}
        }
        Ok(())
    }

    /// Starts a QP's timer, unless it is running or no READ awaits its data.
    pub(super) fn watch_reads(&mut self, slot: Slot) {
        if let Some(qp) = self.queues.qps.get(slot)
            && let Some(timeout) = qp.retries.timeout.duration()
            && self.reads.watched.iter().all(|&(watched, _)| watched != slot)
            && qp.sends.iter().any(|send| send.progress == Progress::Accepted)
        {
            self.reads.watched.push((slot, self.links.now() + timeout));
        }
    }

    pub(super) fn finish_read(&mut self, slot: Slot, status: Status) {
        if status == Status::SUCCESS {
            self.complete(slot);
        } else {
            self.fail(slot);
        }
        self.reads.forget(slot);
        self.watch_reads(slot);
    }

    pub(super) fn next_read_timeout(&self) -> Option<Duration> {
        let due = self.reads.watched.iter().map(|&(_, due)| due).min()?;
        Some(due.saturating_duration_since(self.links.now()))
    }

    #[inline(never)]
    pub(super) fn time_out_reads(&mut self) {
        let now = self.links.now();
        while let Some(place) = self.reads.watched.iter().position(|&(_, due)| due <= now) {
            let (slot, _) = self.reads.watched.swap_remove(place);
            let Some(qp) = self.queues.qps.get_mut(slot) else { continue };
            let late = qp.sends.iter_mut().find(|send| send.progress == Progress::Accepted);
            let Some(Wqe { progress, payload: Payload::Transfer(read), .. }) = late else {
                continue;
            };
            if read.timeouts >= MAX_ANSWERED_PROBES {
                *progress = Progress::Done(Status::RETRY_EXCEEDED);
                self.fail(slot);
                continue;
            }
            // The verdict on the empty WRITE starts the timer again.
            (read.timeouts, *progress) = (read.timeouts.saturating_add(1), Progress::Waiting);
            if !std::mem::replace(&mut qp.stalled, true) {
                self.stalled.push(slot);
            }
        }
    }
}

impl Queues {
    /// Takes the answer to a READ. One that nobody awaits is dropped as if it were delivered,
    /// since its link carries the answers for other QPs too.
    pub(super) fn take_response(
        &mut self,
        packet: &impl Incoming,
        ticket: Ticket,
        granted: bool,
    ) -> Verdict {
        let route = packet.route();
        let Some(slot) = self.local(route.destination.get()) else { return Verdict::Delivered };
        let qp = self.qps.get_mut(slot);
        let qp = qp.filter(|qp| qp.peer_qp == route.source && qp.sq_psn.get() == route.key);
        let qp = qp.filter(|qp| packet.may_be_from(qp.peer_gid));
        let send = qp.and_then(|qp| qp.send_mut(ticket.sequence));
        let Some(Wqe { progress, payload: Payload::Transfer(read), .. }) = send else {
            return Verdict::Delivered;
        };
        if !read.is_read() || read.serial != ticket.serial || matches!(progress, Progress::Done(_))
        {
            return Verdict::Delivered;
        }
        let (status, verdict) = if !granted {
            (Status::REMOTE_ACCESS, Verdict::Delivered)
        } else if packet.len() != read.span.len as usize {
            (Status::REMOTE_OPERATION, Verdict::Delivered)
        // SAFETY: the poster gave the device this many bytes until the READ is over.
        } else if unsafe { packet.copy_to(read.span.start) } {
            (Status::SUCCESS, Verdict::Delivered)
        } else {
            (Status::REMOTE_ACCESS, Verdict::Denied)
        };
        *progress = Progress::Done(status);
        self.aftermath.push(Aftermath::ReadEnded(slot, status));
        verdict
    }
}
