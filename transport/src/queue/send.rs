//! A queue's send side: the shared budget and pool, and list posts.
//!
//! The last request of each list is signalled, so none waits for further traffic to be retired.

use std::collections::VecDeque;
use std::sync::Arc;

use super::context::{Context, Key, Kind};
use super::drain::Phase;
use super::pool::{BufferIndex, Holder, Loan};
use super::supplier::{Ah, QKEY, Qp, Supplier};
use super::transfer::Held;
use super::{Event, QpFailure, Queue};
use crate::device::{CompletionQueue, DeviceError, QpHandle, QpNumber, Result, SendRequest, Span};
use crate::device::{SrqNumber, Target, WrId};
use crate::{rarely, usually};

/// A list is posted once it has this many requests,
pub(super) const MAX_LIST_LEN: usize = 16;
/// or this many bytes, so that the device can start on bulk data while more is being copied.
/// That does not pay where each post is a system call.
const MAX_LIST_BYTES: usize = 16 << 10;

const CACHE_LINE: usize = 64;

/// Just short of where sequence numbers wrap, so that every busy QP tries that out early.
const FIRST_SEQUENCE: u32 = u32::MAX - 100;

/// Names a QP within its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QpId(pub(super) Key);

/// The caller's own name for a send, returned when it is retired.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SendTag(pub u64);

/// Where a send goes.
#[derive(Clone, Debug)]
pub enum Destination {
    /// RC: to the connected QP.
    Connected,
    /// XRC: to this SRQ on the connected node.
    Srq(SrqNumber),
    /// UD: to this QP on that port.
    Datagram(Arc<Ah>, QpNumber),
}

impl Destination {
    #[inline(always)]
    fn address_handle(&self, supplier: &Arc<Supplier>) -> Option<&Arc<Ah>> {
        let Self::Datagram(ah, _) = self else { return None };
        assert!(Arc::ptr_eq(&ah.supplier, supplier), "the AH is of another queue");
        Some(ah)
    }

    #[inline(always)]
    pub(super) fn target(&self) -> Target {
        match *self {
            Self::Connected => Target::Connected,
            Self::Srq(number) => Target::Srq(number),
            Self::Datagram(ref ah, qp) => Target::Datagram { ah: ah.handle, qp, qkey: QKEY },
        }
    }
}

/// A buffer to write one send in, with a slot reserved on its QP and in the CQ.
#[derive(Debug)]
#[must_use = "the reservation is lost unless it is sent or cancelled"]
pub struct SendBuffer {
    loan: Loan,
    qp: QpId,
}

impl SendBuffer {
    /// All [`BUFFER_LEN`](super::BUFFER_LEN) bytes, holding whatever was last sent from them.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.loan.bytes_mut()
    }
}

pub(super) struct Outstanding {
    pub tag: SendTag,
    pub cargo: Cargo,
    pub _ah: Option<Arc<Ah>>,
}

/// What the device has until a request is retired.
pub(super) enum Cargo {
    /// It copied the payload during the post.
    Nothing,
    Buffer(BufferIndex),
    /// The oldest of the QP's `transfers`.
    Transfer,
}

pub(super) struct Sender {
    pub handle: QpHandle,
    pub phase: Phase,
    max_inline: u32,
    /// Slots and buffers that it holds, reservations included, and the most slots that it may.
    pub slots: u32,
    pub buffers: u32,
    pub max_slots: u32,
    pub outstanding: VecDeque<Outstanding>,
    /// The sequence number of the first in `outstanding`.
    pub oldest: u32,
    pub qp: Arc<Qp>,
    pub transfers: VecDeque<Held>,
}

impl Sender {
    /// A broken queue takes nothing: the buffers that it has freed may still be read.
    #[inline(always)]
    pub fn has_slot(&self, free_slots: usize, failure: &Option<DeviceError>) -> bool {
        usually(matches!(self.phase, Phase::Active))
            && usually(failure.is_none())
            && usually(self.slots < self.max_slots)
            && usually(within_share(self.slots, free_slots))
    }

    #[inline(always)]
    pub fn next_wr_id(&self, owner: Key) -> WrId {
        let index = self.oldest.wrapping_add(self.outstanding.len() as u32);
        Context { kind: Kind::Send, owner, index }.encode()
    }
}

/// Requests for one QP that have yet to be posted.
#[derive(Default)]
pub(super) struct List {
    qp: Option<Key>,
    requests: Vec<SendRequest>,
    bytes: usize,
    max_bytes: usize,
    /// Buffers that are free again once the post returns.
    inlined: Vec<BufferIndex>,
}

impl List {
    pub fn new(posts_are_costly: bool) -> Self {
        let (requests, inlined) =
            (Vec::with_capacity(MAX_LIST_LEN), Vec::with_capacity(MAX_LIST_LEN));
        let max_bytes = if posts_are_costly { usize::MAX } else { MAX_LIST_BYTES };
        Self { requests, inlined, max_bytes, ..Self::default() }
    }
}

/// Whether a QP that holds `held` of something may take one of the `free`. Alone it gets a
/// quarter, and each further stalled QP a quarter of what is left, so some always remains.
#[inline]
fn within_share(held: u32, free: usize) -> bool {
    usually(free > 3 * (held as usize + 1)) || (held == 0 && free > 0)
}

impl Queue {
    /// Takes charge of a QP that has reached RTS, until it has been [drained](Self::drain).
    pub fn add_qp(&mut self, qp: Arc<Qp>) -> Result<QpId> {
        assert!(Arc::ptr_eq(&qp.supplier, &self.supplier), "the QP is of another queue");
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        // One slot is kept for the drain marker.
        let max_slots = qp.send_depth.min(qp.inner.send_depth()) - 1;
        let sender = Sender {
            handle: qp.inner.handle(),
            phase: Phase::Active,
            max_inline: qp.inner.max_inline(),
            slots: 0,
            buffers: 0,
            max_slots,
            outstanding: VecDeque::with_capacity(max_slots as usize),
            oldest: FIRST_SEQUENCE,
            qp,
            transfers: VecDeque::new(),
        };
        let full = || DeviceError::exhausted("add a QP", "the context table is full");
        let key = self.senders.insert(sender).ok_or_else(full)?;
        self.qp_count += 1;
        Ok(QpId(key))
    }

    /// Reserves all that one send needs. `None` if the QP has failed, or has its share already
    /// and must wait for a [`Event::Sent`].
    #[inline]
    pub fn reserve(&mut self, qp: QpId) -> Option<SendBuffer> {
        let sender = self.senders.get_mut(qp.0)?;
        let allowed = sender.has_slot(self.free_slots, &self.failure)
            && within_share(sender.buffers, self.free_buffers.len());
        if !allowed {
            self.make_room();
            return None;
        }
        let loan = self.send_pool.lend(self.free_buffers.pop()?, Holder::Pool)?;
        sender.slots += 1;
        sender.buffers += 1;
        self.free_slots -= 1;
        Some(SendBuffer { loan, qp })
    }

    /// Whether the sends that are outstanding have taken every slot or every buffer.
    pub fn is_spent(&self) -> bool {
        self.free_slots == 0 || self.free_buffers.is_empty()
    }

    /// Only posted sends can ever free a slot.
    #[cold]
    fn make_room(&mut self) {
        self.post_sends();
        self.cq.expedite();
    }

    /// Says that a send of about `len` bytes may follow soon. Where a peer's core has read the
    /// buffer that it will get, this takes those lines back while there is time.
    #[inline]
    pub fn expect_buffered_send(&mut self, len: usize) {
        if self.cq.lends_buffers()
            && let Some(&index) = self.free_buffers.last()
            && let Some(mut loan) = self.send_pool.lend(index, Holder::Pool)
        {
            let (lines, _) = loan.bytes_mut().as_chunks_mut::<CACHE_LINE>();
            lines.iter_mut().take(len.div_ceil(CACHE_LINE)).for_each(|line| line[0] = 0);
            self.send_pool.take_back(loan, Holder::Pool);
        }
    }

    /// Whether each post is a system call.
    #[inline]
    pub fn posts_are_costly(&self) -> bool {
        self.list.max_bytes == usize::MAX
    }

    /// Gives up a reservation.
    pub fn cancel(&mut self, SendBuffer { loan, qp }: SendBuffer) {
        self.free_buffers.push(self.send_pool.take_back(loan, Holder::Pool).0);
        self.free_slots += 1;
        if let Some(sender) = self.senders.get_mut(qp.0) {
            sender.slots -= 1;
            sender.buffers -= 1;
        }
    }

    /// Accepts the buffer's first `len` bytes; exactly one [`Event::Sent`] will follow. They may
    /// wait in a list until [`post_sends`](Self::post_sends).
    #[inline]
    pub fn send(&mut self, buffer: SendBuffer, len: usize, to: &Destination, tag: SendTag) {
        let owner = buffer.qp.0;
        if self.list.qp != Some(owner) {
            self.post_sends();
        }
        let sender = self.senders.get_mut(owner);
        let Some(sender) = sender.filter(|sender| matches!(sender.phase, Phase::Active)) else {
            self.cancel(buffer);
            return self.events.push_back(Event::Sent { tag, succeeded: false });
        };
        let ah = to.address_handle(&self.supplier).cloned();
        assert!(len <= buffer.loan.bytes().len(), "the send is longer than its buffer");
        let (index, whole) = self.send_pool.take_back(buffer.loan, Holder::Device);
        let inline = len <= sender.max_inline as usize;
        if inline {
            sender.buffers -= 1;
            self.list.inlined.push(index);
        }
        let wr_id = sender.next_wr_id(owner);
        let cargo = if inline { Cargo::Nothing } else { Cargo::Buffer(index) };
        sender.outstanding.push_back(Outstanding { tag, cargo, _ah: ah });
        self.list.qp = Some(owner);
        self.list.bytes += len;
        self.list.requests.push(SendRequest {
            wr_id,
            span: Span { len: len as u32, ..whole },
            target: to.target(),
            signalled: false,
            inline,
        });
        if self.list.requests.len() == MAX_LIST_LEN || self.list.bytes >= self.list.max_bytes {
            self.post_sends();
        }
    }

    /// Changes the tags that `old` picks, in a QP's unretired sends and in every waiting
    /// [`Event::Sent`].
    pub fn retag(&mut self, qp: QpId, old: impl Fn(SendTag) -> bool, new: SendTag) {
        let unretired = self.senders.get_mut(qp.0).into_iter().flat_map(|it| &mut it.outstanding);
        let sends = unretired.filter(|each| !matches!(each.cargo, Cargo::Transfer));
        let unreported = self.events.iter_mut().filter_map(|event| match event {
            Event::Sent { tag, .. } => Some(tag),
            _ => None,
        });
        let tags = sends.map(|each| &mut each.tag).chain(unreported);
        tags.filter(|tag| old(**tag)).for_each(|tag| *tag = new);
    }

    /// The longest payload that [`send_inline`](Self::send_inline) takes on a QP.
    pub fn max_inline(&self, qp: QpId) -> usize {
        self.senders.get(qp.0).map_or(0, |sender| sender.max_inline as usize)
    }

    /// Posts one short send at once, with no buffer and no list. If the QP has no room or a list
    /// is waiting, it returns false without calling `payload`.
    #[inline(always)]
    pub fn send_inline<'a>(
        &mut self,
        QpId(owner): QpId,
        to: &Destination,
        tag: SendTag,
        payload: impl FnOnce() -> &'a [u8],
    ) -> bool {
        let Some(sender) = self.senders.get_mut(owner) else { return false };
        if rarely(self.list.qp.is_some()) || !sender.has_slot(self.free_slots, &self.failure) {
            return false;
        }
        let (ah, payload) = (to.address_handle(&self.supplier), payload());
        assert!(payload.len() <= sender.max_inline as usize, "the send is too long to be inline");
        let request = SendRequest {
            wr_id: sender.next_wr_id(owner),
            span: Span {
                start: payload.as_ptr().cast_mut(),
                len: payload.len() as u32,
                ..Span::EMPTY
            },
            target: to.target(),
            signalled: true,
            inline: true,
        };
        // SAFETY: the sender keeps the QP alive, and from here on the address handle, both checked
        // to be this CQ's. The payload is only read, and only during the call.
        let outcome = unsafe { self.cq.post_send(sender.handle, &[request]) };
        sender.outstanding.push_back(Outstanding { tag, cargo: Cargo::Nothing, _ah: ah.cloned() });
        sender.slots += 1;
        self.free_slots -= 1;
        self.counters.posts += 1;
        if let Err(error) = outcome {
            self.fail_qp(owner, || QpFailure::other(error.cause));
        }
        true
    }

    /// Hands the waiting list to the device.
    #[inline]
    pub fn post_sends(&mut self) {
        if let Some(owner) = self.list.qp.take() {
            self.post_list(owner);
        }
    }

    fn post_list(&mut self, owner: Key) {
        let sender = self.senders.get(owner).expect("a QP's list is posted before it drains");
        if let Some(last) = self.list.requests.last_mut() {
            last.signalled = true;
        }
        // SAFETY: the sender keeps the QP alive and its outstanding sends their address handles,
        // all checked to be this CQ's. The pool has each buffer down as the device's, and lends
        // it again only after this call if it is inline, or else once the send is retired.
        let outcome = unsafe { self.cq.post_send(sender.handle, &self.list.requests) };
        self.counters.posts += 1;
        self.list.requests.clear();
        self.list.bytes = 0;
        while let Some(index) = self.list.inlined.pop() {
            self.free_buffer(index);
        }
        if let Err(error) = outcome {
            // Capacity is tracked here, so a refusal never means "try again". The drain retires
            // those that were posted and those that were not alike.
            self.fail_qp(owner, || QpFailure::other(error.cause));
        }
    }

    #[inline]
    pub(super) fn free_buffer(&mut self, index: BufferIndex) {
        self.send_pool.hand_over(index, Holder::Pool);
        self.free_buffers.push(index);
    }
}

#[cfg(test)]
mod tests {
    use super::within_share;

    #[test]
    fn one_qp_gets_a_quarter_and_a_dozen_stalled_ones_leave_some() {
        let mut free = 256;
        let shares = [(); 12].map(|()| {
            let mut held = 0;
            while within_share(held, free) {
                (held, free) = (held + 1, free - 1);
            }
            held
        });
        assert_eq!(shares[0], 64);
        assert!(free > 0, "{shares:?}");
    }
}
