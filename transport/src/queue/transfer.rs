//! One-sided READ and WRITE. Each takes a send's slot, and holds its memory until it is retired.

use std::ptr::NonNull;
use std::sync::Arc;

use bytes::Bytes;

use super::drain::Phase;
use super::send::{Cargo, Outstanding};
use super::{Destination, Event, Pinned, QpId, Queue, SendTag};
use crate::block::{Block, WriteLease};
use crate::device::{CompletionQueue, DeviceError, Direction, LocalKey, QpType, Remote, Rights};
use crate::device::{Span, Status, TransferRequest};

/// Why a transfer or an exposure was not accepted.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Refusal {
    /// The QP has its share of the send budget. Try again after a send or transfer has ended.
    #[error("the QP has no room now")]
    NoRoom,
    /// The memory cannot be registered, most often for want of lockable memory.
    #[error(transparent)]
    CannotPin(DeviceError),
    /// The QP has failed or is draining, and will never take it.
    #[error("the QP has failed or is closing")]
    QpFailed,
    /// It is too long, or its destination does not suit an RC or XRC QP.
    #[error(transparent)]
    Invalid(DeviceError),
}

/// A refusal, with the memory that was offered. No event follows.
#[derive(Debug)]
pub struct Refused<M> {
    /// Untouched.
    pub memory: M,
    /// Why.
    pub reason: Refusal,
}

/// What a posted transfer keeps from being freed or used.
pub(super) struct Held {
    /// First, so that the memory outlives it.
    pin: Option<Arc<Pinned>>,
    block: Option<Block>,
    memory: Memory,
}

enum Memory {
    Sink(WriteLease),
    Source(Bytes),
}

impl Queue {
    /// The longest READ or WRITE.
    pub fn max_transfer_len(&self) -> usize {
        self.supplier.max_transfer_len()
    }

    /// Fills `sink` from the peer's memory. Exactly one [`Event::Transferred`] will follow, and
    /// return it. A later send may arrive before the peer's memory has been read.
    pub fn read(
        &mut self,
        qp: QpId,
        from: &Destination,
        sink: WriteLease,
        remote: Remote,
        tag: SendTag,
    ) -> Result<(), Refused<WriteLease>> {
        // SAFETY: the lease lies in its block, and `Held` drops the pin first.
        let pin = self.admit(qp, from, sink.len()).and_then(|()| unsafe {
            let pin = self.supplier.pin_locally(sink.raw(), Rights::SINK, Some(sink.block()));
            pin.map_err(Refusal::CannotPin)
        });
        match pin {
            Ok(pin) => {
                let held = Held { pin, block: None, memory: Memory::Sink(sink) };
                self.post_transfer(qp, from, held, remote, tag);
                Ok(())
            }
            Err(reason) => Err(Refused { memory: sink, reason }),
        }
    }

    /// Copies `source` to the peer's memory. Exactly one [`Event::Transferred`] will follow. A
    /// later send on this QP to the same destination arrives only after all of the data.
    pub fn write(
        &mut self,
        qp: QpId,
        to: &Destination,
        source: Bytes,
        remote: Remote,
        tag: SendTag,
    ) -> Result<(), Refused<Bytes>> {
        if let Err(reason) = self.admit(qp, to, source.len()) {
            return Err(Refused { memory: source, reason });
        }
        let (block, bytes) = (self.supplier.blocks().containing(&source), NonNull::from(&*source));
        // SAFETY: the block was found from these bytes, and `Held` drops the pin first.
        match unsafe { self.supplier.pin_locally(bytes, Rights::SOURCE, block.as_ref()) } {
            Ok(pin) => {
                let held = Held { pin, block, memory: Memory::Source(source) };
                self.post_transfer(qp, to, held, remote, tag);
                Ok(())
            }
            Err(cause) => Err(Refused { memory: source, reason: Refusal::CannotPin(cause) }),
        }
    }

    fn admit(&mut self, qp: QpId, to: &Destination, len: usize) -> Result<(), Refusal> {
        let invalid = |cause: String| {
            Err(Refusal::Invalid(DeviceError::invalid(format!("transfer {len} bytes"), cause)))
        };
        // Earlier sends go first, and posting them may fail the QP.
        self.post_sends();
        let sender = self.senders.get(qp.0).filter(|sender| matches!(sender.phase, Phase::Active));
        let sender = sender.filter(|_| self.failure.is_none()).ok_or(Refusal::QpFailed)?;
        match (sender.qp.qp_type, to) {
            (QpType::Rc, Destination::Connected) | (QpType::XrcSend, Destination::Srq(_)) => {}
            _ => return invalid("it takes an RC or XRC QP, and a destination to suit".into()),
        }
        if len > self.max_transfer_len() {
            return invalid(format!("the device moves {} at most", self.max_transfer_len()));
        }
        if !sender.has_slot(self.free_slots, &self.failure) {
            self.cq.expedite();
            return Err(Refusal::NoRoom);
        }
        Ok(())
    }

    fn post_transfer(
        &mut self,
        QpId(owner): QpId,
        to: &Destination,
        held: Held,
        remote: Remote,
        tag: SendTag,
    ) {
        let sender = self.senders.get_mut(owner).expect("the QP was just found to have room");
        let counters = &mut self.counters;
        let (direction, bytes, count, byte_count) = match &held.memory {
            Memory::Sink(sink) => {
                (Direction::Read, sink.raw(), &mut counters.reads, &mut counters.read_bytes)
            }
            Memory::Source(source) => {
                let bytes = NonNull::from(&**source);
                (Direction::Write, bytes, &mut counters.writes, &mut counters.written_bytes)
            }
        };
        *count += 1;
        *byte_count += bytes.len() as u64;
        let key = held.pin.as_ref().map_or(LocalKey(0), |pin| pin.registration.key());
        let request = TransferRequest {
            wr_id: sender.next_wr_id(owner),
            direction,
            span: Span { start: bytes.as_ptr().cast(), len: bytes.len() as u32, key },
            file: held.block.as_ref().and_then(Block::file),
            remote,
            target: to.target(),
        };
        // SAFETY: the sender keeps the QP alive, and from here on the memory, which nothing else
        // can change or, if it is a sink, see until the transfer is retired.
        let outcome = unsafe { self.cq.post_transfer(sender.handle, &request) };
        sender.outstanding.push_back(Outstanding { tag, cargo: Cargo::Transfer, _ah: None });
        sender.transfers.push_back(held);
        sender.slots += 1;
        self.free_slots -= 1;
        if let Err(cause) = outcome {
            // A device may have queued what it refused, so the drain retires it.
            self.fail_qp(owner, || super::QpFailure::other(cause));
        }
    }
}

impl Held {
    /// The device must have finished with it.
    #[inline(never)]
    pub(super) fn finish(self, tag: SendTag, status: Status) -> Event {
        drop(self.pin);
        let sink = match self.memory {
            Memory::Sink(sink) => Some(sink),
            Memory::Source(_) => None,
        };
        Event::Transferred { tag, status, sink }
    }
}
