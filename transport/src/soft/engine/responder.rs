//! The receiving half of the engine: from an arrived packet to a buffer and a completion.

use std::sync::Arc;

use super::Queues;
use crate::device::{Completion, EventKind, GRH_LEN, QpAttributes, QpNumber, QpState, QpType};
use crate::device::{RecvRequest, RnrTimer, Status};
use crate::soft::link::{Endpoint, Incoming, Responder, Service, Slot, Verdict, lid_of_gid};
use crate::soft::shared::QpStatus;

pub(super) struct Receiver<'a>(pub &'a mut Queues);

/// Where a packet takes its buffer from.
#[derive(Clone, Copy)]
enum Source {
    Qp(Slot),
    Srq(Slot),
}

impl Responder for Receiver<'_> {
    #[inline]
    fn accept(&mut self, packet: &impl Incoming) -> Verdict {
        let outcome = match packet.route().service {
            Service::Rc => self.0.accept_rc(packet),
            Service::Xrc => self.0.accept_xrc(packet),
            Service::Ud => self.0.accept_datagram(packet),
        };
        outcome.err().unwrap_or(Verdict::Delivered)
    }
}

impl Queues {
    /// Looks a queue up only if its number is of this endpoint.
    #[inline]
    fn local(&self, number: u32) -> Option<Slot> {
        (Endpoint::of(number) == self.endpoint).then_some(Slot::of(number))
    }

    /// The verdict on a queue that is not there, or not yet: its creation may be in the mail.
    #[cold]
    fn missing(&self, otherwise: Verdict) -> Verdict {
        if self.commands.has_mail() { Verdict::NoBuffer(RnrTimer(1)) } else { otherwise }
    }

    #[inline]
    fn accept_rc(&mut self, packet: &impl Incoming) -> Result<(), Verdict> {
        let route = packet.route();
        let slot = self.local(route.destination.get()).ok_or(Verdict::Unreachable)?;
        let qp = self.qps.get(slot).filter(|qp| qp.qp_type == QpType::Rc);
        let qp = qp.ok_or_else(|| self.missing(Verdict::Unreachable))?;
        let timer = qp.status.admit(route).map_err(|verdict| self.missing(verdict))?;
        let source = qp.srq.map_or(Source::Qp(slot), Source::Srq);
        let outcome = self.deliver(source, timer, packet, None);
        if outcome == Err(Verdict::Invalid) {
            self.break_qp(slot);
        }
        outcome
    }

    #[cold]
    fn break_qp(&mut self, slot: Slot) {
        if let Some(qp) = self.qps.get(slot) {
            qp.status.fail();
            self.broken.push(slot);
        }
    }

    #[inline]
    fn accept_xrc(&mut self, packet: &impl Incoming) -> Result<(), Verdict> {
        let route = packet.route();
        let timer = self.xrc_recv_qp(route.destination)?.admit(route)?;
        let is_xrc = |&slot: &Slot| self.srqs.get(slot).is_some_and(|srq| srq.xrc);
        let outcome = match self.local(route.srq.get()).filter(is_xrc) {
            Some(slot) => self.deliver(Source::Srq(slot), timer, packet, None),
            None => Err(self.missing(Verdict::Invalid)),
        };
        if outcome == Err(Verdict::Invalid) {
            // The QP has no CQ, so an event is all that its owner can get.
            let qp = Arc::clone(self.xrc_recv_qp(route.destination)?);
            if qp.apply(&QpAttributes::to(QpState::Error)) != QpState::Error {
                self.device.raise(EventKind::QpAccessError, Some(qp.context));
            }
        }
        outcome
    }

    #[inline]
    fn xrc_recv_qp(&mut self, number: QpNumber) -> Result<&Arc<QpStatus>, Verdict> {
        if Endpoint::of(number.get()) != Endpoint::XRC_DOMAIN {
            return Err(Verdict::Unreachable);
        }
        let slot = Slot::of(number.get());
        if self.xrc_recv_qps.get(slot).is_none_or(|cached| cached.is_destroyed()) {
            let current = self.device.xrc_recv_qps.lock().get(&slot).cloned();
            self.xrc_recv_qps.insert(slot, current.ok_or(Verdict::Unreachable)?);
        }
        self.xrc_recv_qps.get(slot).ok_or(Verdict::Unreachable)
    }

    /// Nobody hears the verdict on a datagram: any refusal is a silent drop.
    #[inline]
    fn accept_datagram(&mut self, packet: &impl Incoming) -> Result<(), Verdict> {
        let route = packet.route();
        let slot = self.local(route.destination.get()).ok_or(Verdict::Unreachable)?;
        let qp = self.qps.get(slot).ok_or(Verdict::Unreachable)?;
        let receiving = matches!(qp.state, QpState::Rtr | QpState::Rts | QpState::SendError);
        if qp.qp_type != QpType::Ud || !receiving || qp.qkey.0 != route.key {
            return Err(Verdict::Unreachable);
        }
        let source = qp.srq.map_or(Source::Qp(slot), Source::Srq);
        let destination = match route.srq.get() {
            0 => self.device.gid,
            _ => self.groups.group_of(route).ok_or(Verdict::Unreachable)?,
        };
        let header = packet.header(destination);
        self.deliver(source, RnrTimer(0), packet, Some(&header))
    }

    #[inline]
    fn deliver(
        &mut self,
        source: Source,
        timer: RnrTimer,
        packet: &impl Incoming,
        header: Option<&[u8; GRH_LEN]>,
    ) -> Result<(), Verdict> {
        let RecvRequest { wr_id, span } =
            self.next_buffer(source).ok_or(Verdict::NoBuffer(timer))?;
        let offset = header.map_or(0, |header| header.len());
        let len = offset + packet.len();
        let fits = len <= span.len as usize;
        if fits {
            // SAFETY: whoever posted the buffer gave it to the device, and `len` fits in it.
            let intact = unsafe {
                if let Some(header) = header {
                    span.start.cast::<[u8; GRH_LEN]>().write_unaligned(*header);
                }
                packet.copy_to(span.start.add(offset))
            };
            if !intact {
                return Err(Verdict::Unreachable);
            }
        }
        self.consume_buffer(source);
        let route = packet.route();
        let mut completion = Completion {
            wr_id,
            status: if fits { Status::SUCCESS } else { Status::LOCAL_LENGTH },
            qp: route.destination,
            len: len as u32,
            source_qp: route.source,
            source_lid: lid_of_gid(packet.source()),
            has_grh: header.is_some(),
        };
        packet.amend(&mut completion);
        self.completions.push(completion, None);
        if fits { Ok(()) } else { Err(Verdict::Invalid) }
    }

    #[inline]
    fn next_buffer(&self, source: Source) -> Option<RecvRequest> {
        match source {
            Source::Qp(slot) => self.qps.get(slot)?.receives.front().copied(),
            Source::Srq(slot) => self.srqs.get(slot)?.receives.last().copied(),
        }
    }

    #[inline]
    fn consume_buffer(&mut self, source: Source) -> Option<RecvRequest> {
        let srq = match source {
            Source::Qp(slot) => return self.qps.get_mut(slot)?.receives.pop_front(),
            Source::Srq(slot) => self.srqs.get_mut(slot)?,
        };
        let buffer = srq.receives.pop();
        if srq.receives.len() < srq.limit as usize {
            srq.limit = 0;
            self.device.raise(EventKind::SrqLimitReached, Some(srq.context));
        }
        buffer
    }
}
