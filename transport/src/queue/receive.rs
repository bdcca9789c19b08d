//! A queue's SRQs: growing them, lending what arrives, and posting it again.

use std::sync::Arc;

use super::context::{Context, Key, Kind};
use super::datagram::Datagram;
use super::pool::{BufferIndex, Holder, Loan, Pool};
use super::supplier::Srq;
use super::{BUFFER_LEN, POLL_BATCH, QpKind, Queue};
use crate::device::{Completion, CompletionQueue, GRH_LEN, Mtu, Purpose, QpNumber};
use crate::device::{RecvRequest, Result, Span, SrqHandle, Status};
use crate::unusually;

/// Any sender can fill the largest MTU, and a buffer too small for it may fail the QP.
const DATAGRAM_BUFFER_LEN: usize = (GRH_LEN + Mtu::B4096.bytes()).next_multiple_of(64);

/// A post costs as much as receiving a short message, so this many share one.
const RECEIVE_LIST_LEN: usize = POLL_BATCH / 2;
/// The buffer of a longer message is posted at the next poll, while it is still in the cache.
const LAZILY_POSTED_LEN: u32 = 512;

/// Names an SRQ within its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SrqId(Key);

pub(super) struct Receiver {
    handle: SrqHandle,
    kind: QpKind,
    /// Buffers that are the device's but have not been posted yet.
    unposted: Vec<RecvRequest>,
    pub srq: Arc<Srq>,
    pub pool: Pool,
}

impl Receiver {
    pub fn posted(&self) -> usize {
        self.pool.count(Holder::Device) - self.unposted.len()
    }

    #[inline(always)]
    fn queue_up(&mut self, owner: Key, index: BufferIndex, span: Span) {
        let wr_id = Context { kind: Kind::Receive, owner, index: index.0 }.encode();
        self.unposted.push(RecvRequest { wr_id, span });
    }
}

/// One received message, whose buffer is on loan until [`Queue::release`].
#[derive(Debug)]
#[must_use = "the buffer is lost unless it is released"]
pub struct Received {
    loan: Loan,
    completion: Completion,
    srq: SrqId,
    kind: QpKind,
}

impl Received {
    /// The SRQ that it came through.
    pub fn srq(&self) -> SrqId {
        self.srq
    }

    /// The kind of QP that carried it.
    #[inline]
    pub fn kind(&self) -> QpKind {
        self.kind
    }

    /// The local QP that carried it; on XRC, the receive QP.
    #[inline]
    pub fn qp(&self) -> QpNumber {
        self.completion.qp
    }

    /// What the sender sent.
    #[inline(always)]
    pub fn payload(&self) -> &[u8] {
        match self.kind {
            QpKind::Ud => self.datagram().map_or(&[], |datagram| datagram.payload()),
            QpKind::Rc | QpKind::Xrc => self.written(),
        }
    }

    /// On UD, the payload with its addressing.
    #[inline(always)]
    pub fn datagram(&self) -> Option<Datagram<'_>> {
        Datagram::new(self.written(), &self.completion).filter(|_| self.kind == QpKind::Ud)
    }

    #[inline(always)]
    fn written(&self) -> &[u8] {
        self.loan.bytes().get(..self.completion.len as usize).unwrap_or_else(|| unusually(&[]))
    }
}

impl Queue {
    /// Takes charge of an SRQ, for as long as the queue lives. It starts empty.
    pub fn add_srq(&mut self, srq: Arc<Srq>) -> SrqId {
        assert!(Arc::ptr_eq(&srq.supplier, &self.supplier), "the SRQ is of another queue");
        let buffer_len = if srq.kind == QpKind::Ud { DATAGRAM_BUFFER_LEN } else { BUFFER_LEN };
        let receiver = Receiver {
            handle: srq.inner.handle(),
            kind: srq.kind,
            unposted: Vec::with_capacity(POLL_BATCH),
            pool: Pool::new(Purpose::Receive, buffer_len),
            srq,
        };
        SrqId(self.receivers.insert(receiver).expect("a device has fewer SRQs than the table"))
    }

    /// Registers and posts up to `count` more buffers, at least one, and returns how many.
    pub fn grow(&mut self, SrqId(key): SrqId, count: u32) -> Result<u32> {
        let plan = self.supplier.plan;
        let in_all_srqs: u32 = self.receivers.owners().map(|receiver| receiver.pool.len()).sum();
        let receiver = self.receivers.get_mut(key).expect("SRQs are never removed");
        let depth = plan.depth_of(receiver.kind);
        let room = (depth - receiver.pool.len()).min(plan.receive_room() - in_all_srqs);
        if room == 0 {
            return Err(self.supplier.budget.full_srq(depth, count));
        }
        let count = count.min(room);
        for index in receiver.pool.grow(count, &self.supplier)? {
            let span = receiver.pool.hand_over(index, Holder::Device);
            receiver.queue_up(key, index, span);
        }
        self.post_receive_lists();
        self.failure.clone().map_or(Ok(count), Err)
    }

    /// Gives a buffer back. It is posted by [`post_receives`](Self::post_receives), or by a poll
    /// once a few are waiting.
    #[inline(always)]
    pub fn release(&mut self, received: Received) {
        self.recycle(received.srq.0, received.loan);
        if received.completion.len > LAZILY_POSTED_LEN {
            self.unposted_receives += RECEIVE_LIST_LEN;
        }
    }

    #[inline(always)]
    fn recycle(&mut self, owner: Key, loan: Loan) {
        let receiver = self.receivers.get_mut(owner).expect("the buffer is of another queue");
        let (index, span) = receiver.pool.take_back(loan, Holder::Device);
        receiver.queue_up(owner, index, span);
        self.unposted_receives += 1;
    }

    /// How many completions a poll may take, so that no more buffers are ever out of their SRQs
    /// than the [slack](super::Plan::RECEIVE_SLACK) covers.
    #[inline(always)]
    pub(super) fn make_receive_room(&mut self) -> usize {
        if self.unposted_receives < RECEIVE_LIST_LEN {
            return POLL_BATCH - self.unposted_receives;
        }
        self.post_receive_lists();
        POLL_BATCH
    }

    /// Posts the released buffers, as one list for each SRQ.
    #[inline]
    pub fn post_receives(&mut self) {
        if self.unposted_receives > 0 {
            self.post_receive_lists();
        }
    }

    #[inline(never)]
    fn post_receive_lists(&mut self) {
        self.unposted_receives = 0;
        let mut failure = None;
        for receiver in self.receivers.owners_mut().filter(|each| !each.unposted.is_empty()) {
            // SAFETY: the receiver keeps the SRQ alive and `add_srq` checked that it is this
            // CQ's. The pool has the buffers down as the device's, so it lends none until its
            // completion comes, and it deregisters them before it frees them.
            match unsafe { self.cq.post_srq_recv(receiver.handle, &receiver.unposted) } {
                Ok(()) => receiver.unposted.clear(),
                Err(error) => {
                    receiver.unposted.drain(..error.posted);
                    failure = Some(error.cause);
                }
            }
        }
        if let Some(cause) = failure {
            self.break_down(cause);
        }
    }

    #[inline(always)]
    pub(super) fn complete_receive(
        &mut self,
        Context { owner, index, .. }: Context,
        completion: Completion,
    ) -> Option<Received> {
        let lent = self.receivers.get_mut(owner).and_then(|receiver| {
            Some((receiver.pool.lend(BufferIndex(index), Holder::Device)?, receiver.kind))
        });
        let Some((loan, kind)) = lent else {
            std::hint::cold_path();
            self.counters.stale_completions += 1;
            return None;
        };
        if completion.status != Status::SUCCESS {
            std::hint::cold_path();
            // The QP that had taken the buffer reports its own failure, through an async event.
            self.counters.failed_receives += 1;
            self.recycle(owner, loan);
            return None;
        }
        Some(Received { loan, completion, srq: SrqId(owner), kind })
    }
}
