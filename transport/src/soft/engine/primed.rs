//! The short way for a lone inline send like the last: it leaves first, and is accounted for while
//! it travels.

use super::Engine;
use super::queues::{Payload, Progress, Wqe};
use super::requester::keep;
use crate::device::{SendRequest, Status, Target};
use crate::soft::link::{Links, MAX_INLINE, Peer, Route, Service, Slot, Tag};
use crate::soft::objects::SoftAh;
use crate::{unusually, usually};

/// A QP that is known to take such a send. Whatever could change that clears it.
pub(super) struct Primed {
    pub qp: Slot,
    pub target: Target,
    pub peer: Peer,
    pub route: Route,
}

impl Primed {
    /// # Safety
    ///
    /// The request's address handle, if any, must be alive and of a software device.
    #[inline(always)]
    unsafe fn matches(&self, qp: Slot, request: &SendRequest) -> bool {
        let short = request.inline && request.span.len as usize <= MAX_INLINE;
        let alike = match (request.target, &self.target) {
            (Target::Connected, Target::Connected) => true,
            (Target::Srq(srq), Target::Srq(last)) => srq == *last,
            (Target::Datagram { ah, qp, qkey }, Target::Datagram { qp: last, qkey: key, .. }) => {
                // SAFETY: the caller vouches for the handle.
                (qp, qkey) == (*last, *key) && self.peer.gid == unsafe { SoftAh::destination(ah) }
            }
            _ => false,
        };
        usually(qp == self.qp) && usually(short) && usually(alike)
    }
}

impl<L: Links> Engine<L> {
    /// Returns false, having done nothing, unless it has taken the request.
    ///
    /// # Safety
    ///
    /// As for [`CompletionQueue::post_send`](crate::device::CompletionQueue::post_send).
    #[inline(always)]
    pub(super) unsafe fn send_primed(&mut self, slot: Slot, request: &SendRequest) -> bool {
        let Some(primed) = &self.primed else { return unusually(false) };
        // SAFETY: the caller keeps the address handle alive.
        if !unsafe { primed.matches(slot, request) } {
            return false;
        }
        let service = primed.route.service;
        let SendRequest { wr_id, signalled, span, .. } = *request;
        // SAFETY: the caller keeps the span readable, and `matches` has checked its length.
        if !usually(unsafe { self.links.send_primed(span) }) {
            return false;
        }
        let qp = self.queues.qps.get_mut(slot).expect("a QP that goes is no longer primed");
        let tag = (service != Service::Ud).then(|| Tag { qp: slot, sequence: qp.next_sequence() });
        self.links.count_primed(tag, service);
        let progress = tag.map_or(Progress::Done(Status::SUCCESS), |_| Progress::InFlight);
        let (peer, route, payload) = (primed.peer, primed.route, Payload::Posted(span));
        let send = qp.sends.push_back_mut(Wqe { wr_id, signalled, progress, peer, route, payload });
        if tag.is_some() {
            // SAFETY: as above.
            unsafe { keep(span, &mut send.payload) };
        }
        if !usually(qp.has_room()) {
            self.primed = None;
        }
        match service {
            Service::Xrc if qp.front_moved.is_none() => self.watch_lanes(slot),
            Service::Ud if self.primed.is_some() => self.complete_later(slot),
            Service::Ud => self.complete(slot),
            Service::Rc | Service::Xrc => {}
        }
        true
    }
}
