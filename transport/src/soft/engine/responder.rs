//! The receiving half of the engine: from an arrived packet to a buffer and a completion.

use std::sync::Arc;

use super::{Aftermath, Queues};
use crate::device::{Completion, EventKind, GRH_LEN, QpAttributes, QpNumber, QpState, QpType};
use crate::device::{Gid, Lid, RecvRequest, RnrTimer, Status};
use crate::soft::link::{Endpoint, Incoming, Responder, Service, Slot, Verdict, lid_of_gid};
use crate::soft::link::{MAX_INLINE, Route, route_header};
use crate::soft::operation::Operation;
use crate::soft::shared::QpStatus;
use crate::unusually;

pub(super) struct Receiver<'a> {
    queues: &'a mut Queues,
    /// The poller's array. Completions skip the CQ while they can go there.
    out: &'a mut [Completion],
    pub filled: usize,
}

/// Where a packet takes its buffer from.
#[derive(Clone, Copy)]
enum Source {
    Qp(Slot),
    Srq(Slot),
}

impl Responder for Receiver<'_> {
    fn accept(&mut self, packet: &impl Incoming) -> Verdict {
        let outcome = match packet.route().service {
            Service::Rc => self.accept_rc(packet),
            Service::Xrc => self.accept_xrc(packet),
            Service::Ud => self.accept_datagram(packet),
        };
        outcome.err().unwrap_or(Verdict::Delivered)
    }

    fn accept_transfer(&mut self, packet: &impl Incoming, operation: Operation) -> Verdict {
        self.queues.accept_transfer(packet, operation)
    }

    #[inline(always)]
    unsafe fn accept_short(
        &mut self,
        source: &Gid,
        route: &Route,
        payload: *const u8,
        len: usize,
    ) -> bool {
        let has_grh = route.service == Service::Ud;
        let offset = if has_grh { GRH_LEN } else { 0 };
        let Some(srq) = self.queues.ready_srq(route) else { return unusually(false) };
        let Some(srq) = self.queues.srqs.get_mut(srq) else { return unusually(false) };
        let (Some(entry), [others @ .., buffer]) =
            (self.out.get_mut(self.filled), &srq.receives[..])
        else {
            return unusually(false);
        };
        let RecvRequest { wr_id, span } = *buffer;
        let wrong_kind = srq.xrc != (route.service == Service::Xrc);
        if wrong_kind
            || (span.len as usize) < offset + MAX_INLINE
            || others.len() < srq.limit as usize
        {
            return unusually(false);
        }
        // SAFETY: whoever posted the buffer gave all of it to the device, and it has room for the
        // header and for the padded payload, which the caller says is readable.
        unsafe { payload.copy_to_nonoverlapping(span.start.add(offset), MAX_INLINE) };
        let mut source_lid = Lid(0);
        if has_grh {
            let header = route_header(*source, self.queues.device.gid, len);
            // SAFETY: as above.
            unsafe { span.start.cast::<[u8; GRH_LEN]>().write_unaligned(header) };
            source_lid = lid_of_gid(*source);
        }
        let (status, len) = (Status::SUCCESS, (offset + len) as u32);
        let (qp, source_qp) = (route.destination, route.source);
        *entry = Completion { wr_id, status, qp, len, source_qp, source_lid, has_grh };
        self.filled += 1;
        srq.receives.pop();
        true
    }
}

impl Queues {
    /// Looks a queue up only if its number is of this endpoint.
    #[inline]
    pub(super) fn local(&self, number: u32) -> Option<Slot> {
        (Endpoint::of(number) == self.endpoint).then_some(Slot::of(number))
    }

    /// The SRQ for a packet whose QP plainly takes it.
    #[inline(always)]
    fn ready_srq(&self, route: &Route) -> Option<Slot> {
        let destination = route.destination.get();
        if route.service == Service::Xrc {
            let qp = self.xrc_recv_qps.get(Slot::of(destination))?;
            let ready = Endpoint::of(destination) == Endpoint::XRC_DOMAIN
                && !qp.is_destroyed()
                && qp.admits(route);
            return self.local(route.srq.get()).filter(|_| ready);
        }
        let qp = self.qps.get(self.local(destination)?)?;
        let ready = match route.service {
            Service::Ud => qp.takes_datagram(route) && route.srq.get() == 0,
            _ => qp.qp_type == QpType::Rc && qp.status.admits(route),
        };
        qp.srq.filter(|_| ready)
    }

    /// The verdict on a queue that is not there, or not yet: its creation may be in the mail.
    #[cold]
    pub(super) fn missing(&self, otherwise: Verdict) -> Verdict {
        if self.commands.has_mail() { Verdict::NoBuffer(RnrTimer(1)) } else { otherwise }
    }

    #[cold]
    fn cache_xrc_recv_qp(&mut self, slot: Slot) -> Result<(), Verdict> {
        let current = self.device.xrc_recv_qps.lock().get(&slot).cloned();
        self.xrc_recv_qps.insert(slot, current.ok_or(Verdict::Unreachable)?);
        Ok(())
    }

    #[cold]
    pub(super) fn break_qp(&mut self, slot: Slot) {
        if let Some(qp) = self.qps.get(slot) {
            qp.status.fail();
            self.aftermath.push(Aftermath::Broken(slot));
        }
    }

    /// The QP has no CQ, so an event is all that its owner can get.
    #[cold]
    pub(super) fn break_xrc_recv_qp(&mut self, number: QpNumber) {
        if let Ok(qp) = self.xrc_recv_qp(number).cloned()
            && qp.apply(&QpAttributes::to(QpState::Error)) != QpState::Error
        {
            self.device.raise(EventKind::QpAccessError, Some(qp.context));
        }
    }

    pub(super) fn xrc_recv_qp(&mut self, number: QpNumber) -> Result<&Arc<QpStatus>, Verdict> {
        if Endpoint::of(number.get()) != Endpoint::XRC_DOMAIN {
            return Err(Verdict::Unreachable);
        }
        let slot = Slot::of(number.get());
        if self.xrc_recv_qps.get(slot).is_none_or(|cached| cached.is_destroyed()) {
            self.cache_xrc_recv_qp(slot)?;
        }
        self.xrc_recv_qps.get(slot).ok_or(Verdict::Unreachable)
    }
}

impl<'a> Receiver<'a> {
    pub fn new(queues: &'a mut Queues, out: &'a mut [Completion], filled: usize) -> Self {
        Self { queues, out, filled }
    }

    fn accept_rc(&mut self, packet: &impl Incoming) -> Result<(), Verdict> {
        let route = packet.route();
        let slot = self.queues.local(route.destination.get()).ok_or(Verdict::Unreachable)?;
        let qp = self.queues.qps.get(slot).filter(|qp| qp.qp_type == QpType::Rc);
        let qp = qp.ok_or_else(|| self.queues.missing(Verdict::Unreachable))?;
        let timer = qp.status.admit(packet).map_err(|verdict| self.queues.missing(verdict))?;
        let source = qp.srq.map_or(Source::Qp(slot), Source::Srq);
        let outcome = self.deliver(source, timer, packet, None);
        if outcome == Err(Verdict::Invalid) {
            self.queues.break_qp(slot);
        }
        outcome
    }

    fn accept_xrc(&mut self, packet: &impl Incoming) -> Result<(), Verdict> {
        let route = packet.route();
        let timer = self.queues.xrc_recv_qp(route.destination)?.admit(packet)?;
        let is_xrc = |&slot: &Slot| self.queues.srqs.get(slot).is_some_and(|srq| srq.xrc);
        let outcome = match self.queues.local(route.srq.get()).filter(is_xrc) {
            Some(slot) => self.deliver(Source::Srq(slot), timer, packet, None),
            None => Err(self.queues.missing(Verdict::Invalid)),
        };
        if outcome == Err(Verdict::Invalid) {
            self.queues.break_xrc_recv_qp(route.destination);
        }
        outcome
    }

    /// Nobody hears the verdict on a datagram: any refusal is a silent drop.
    fn accept_datagram(&mut self, packet: &impl Incoming) -> Result<(), Verdict> {
        let route = packet.route();
        let slot = self.queues.local(route.destination.get()).ok_or(Verdict::Unreachable)?;
        let qp = self.queues.qps.get(slot).ok_or(Verdict::Unreachable)?;
        if !qp.takes_datagram(route) {
            return Err(Verdict::Unreachable);
        }
        let source = qp.srq.map_or(Source::Qp(slot), Source::Srq);
        let destination = match route.srq.get() {
            0 => self.queues.device.gid,
            _ => self.queues.groups.group_of(route).ok_or(Verdict::Unreachable)?,
        };
        let header = packet.header(destination);
        self.deliver(source, RnrTimer(0), packet, Some(&header))
    }

    fn deliver(
        &mut self,
        source: Source,
        timer: RnrTimer,
        packet: &impl Incoming,
        header: Option<&[u8; GRH_LEN]>,
    ) -> Result<(), Verdict> {
        let Queues { qps, srqs, device, completions, .. } = &mut *self.queues;
        let no_buffer = Verdict::NoBuffer(timer);
        let completion = match source {
            Source::Qp(slot) => {
                let receives = &mut qps.get_mut(slot).ok_or(no_buffer)?.receives;
                let completion = fill(*receives.front().ok_or(no_buffer)?, packet, header)?;
                receives.pop_front();
                completion
            }
            Source::Srq(slot) => {
                let srq = srqs.get_mut(slot).ok_or(no_buffer)?;
                let completion = fill(*srq.receives.last().ok_or(no_buffer)?, packet, header)?;
                srq.receives.pop();
                if srq.receives.len() < srq.limit as usize {
                    srq.limit = 0;
                    device.raise(EventKind::SrqLimitReached, Some(srq.context));
                }
                completion
            }
        };
        match self.out.get_mut(self.filled) {
            Some(entry) => (*entry, self.filled) = (completion, self.filled + 1),
            None => completions.push(completion, None),
        }
        if completion.status == Status::SUCCESS { Ok(()) } else { Err(Verdict::Invalid) }
    }
}

/// Copies a packet into a posted buffer. After an error the buffer counts as unused.
fn fill(
    RecvRequest { wr_id, span }: RecvRequest,
    packet: &impl Incoming,
    header: Option<&[u8; GRH_LEN]>,
) -> Result<Completion, Verdict> {
    let offset = header.map_or(0, |header| header.len());
    let len = offset + packet.len();
    let fits = len <= span.len as usize;
    if fits {
        // SAFETY: whoever posted the buffer gave it to the device, and what is written fits in it.
        unsafe {
            if let Some(header) = header {
                span.start.cast::<[u8; GRH_LEN]>().write_unaligned(*header);
            }
            if !packet.copy_to(span.start.add(offset)) {
                return Err(Verdict::Unreachable);
            }
        }
    }
    let route = packet.route();
    let mut completion = Completion {
        wr_id,
        status: if fits { Status::SUCCESS } else { Status::LOCAL_LENGTH },
        qp: route.destination,
        len: len as u32,
        source_qp: route.source,
        source_lid: header.map_or(Lid(0), |_| lid_of_gid(packet.source())),
        has_grh: header.is_some(),
    };
    packet.amend(&mut completion);
    Ok(completion)
}
