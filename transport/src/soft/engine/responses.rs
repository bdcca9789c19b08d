//! The owner's side of READ and WRITE: checking a request, and carrying it out.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use slab::Slab;

use super::{Aftermath, Engine, Queues};
use crate::device::{Direction, QpType, Remote, RnrTimer, Span, SrqNumber};
use crate::soft::grants::Permit;
use crate::soft::link::{Endpoint, Incoming, LinkHint, Links, Outgoing, Peer, Refusal, Route};
use crate::soft::link::{Service, Slot, Tag, Verdict};
use crate::soft::operation::{Loan, Operation, Ticket};
use crate::soft::shared::QpStatus;

/// READs that have been accepted and whose data has not been taken. Further ones are told to wait.
const MAX_PER_PEER: usize = 256;
const MAX_RESPONSES: usize = 1 << 14;

struct Response {
    peer: Peer,
    /// The READ's own, and the QP that admitted it.
    request: Route,
    qp: Arc<QpStatus>,
    ticket: Ticket,
    /// An empty READ needs none.
    permit: Option<Permit>,
}

/// Each is tagged with [`Slot::RESPONSES`] and its index, from its READ until its last verdict.
#[derive(Default)]
pub(super) struct Responses {
    all: Slab<Response>,
    /// Those that no link has.
    waiting: VecDeque<usize>,
    counts: BTreeMap<Peer, usize>,
    hint: LinkHint,
}

impl Responses {
    #[inline]
    pub fn any_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    fn has_room(&self, peer: &Peer) -> bool {
        self.all.len() < MAX_RESPONSES && self.counts.get(peer).is_none_or(|&n| n < MAX_PER_PEER)
    }

    fn add(&mut self, response: Response) {
        *self.counts.entry(response.peer).or_default() += 1;
        self.waiting.push_back(self.all.insert(response));
    }

    fn remove(&mut self, index: usize) -> Option<Response> {
        let response = self.all.try_remove(index)?;
        let count = self.counts.get_mut(&response.peer)?;
        *count -= 1;
        if *count == 0 {
            self.counts.remove(&response.peer);
        }
        Some(response)
    }
}

impl Queues {
    pub(super) fn accept_transfer(
        &mut self,
        packet: &impl Incoming,
        operation: Operation,
    ) -> Verdict {
        let outcome = match operation {
            Operation::Write(remote) => self.accept_write(packet, remote),
            Operation::Read { remote, len, ticket } => {
                self.accept_read(packet, remote, len, ticket)
            }
            Operation::Response(ticket) => return self.take_response(packet, ticket, true),
            Operation::Denial(ticket) => return self.take_response(packet, ticket, false),
        };
        self.aftermath.push(Aftermath::Transferred);
        if let Err(Verdict::Denied | Verdict::Invalid) = outcome {
            self.break_responder(packet.route());
        }
        outcome.err().unwrap_or(Verdict::Delivered)
    }

    fn accept_write(&mut self, packet: &impl Incoming, remote: Remote) -> Result<(), Verdict> {
        self.admit_transfer(packet)?;
        let len = u32::try_from(packet.len()).map_err(|_| Verdict::Invalid)?;
        let Some(permit) = self.permit(remote, len, Direction::Write)? else { return Ok(()) };
        // SAFETY: the span is as long as the packet, and its owner gave peers leave to write it.
        let copied = permit.with(|span, _| unsafe { packet.copy_to(span.start) });
        if copied.ok_or(Verdict::Denied)? { Ok(()) } else { Err(Verdict::Unreachable) }
    }

    fn accept_read(
        &mut self,
        packet: &impl Incoming,
        remote: Remote,
        len: u32,
        ticket: Ticket,
    ) -> Result<(), Verdict> {
        let request = *packet.route();
        let (qp, timer) = self.admit_transfer(packet)?;
        let permit = self.permit(remote, len, Direction::Read)?;
        let peer = Peer { gid: packet.source(), endpoint: Endpoint::of(request.source.get()) };
        if !self.responses.has_room(&peer) {
            return Err(Verdict::NoBuffer(timer));
        }
        self.responses.add(Response { peer, request, qp, ticket, permit });
        Ok(())
    }

    fn permit(&self, at: Remote, len: u32, way: Direction) -> Result<Option<Permit>, Verdict> {
        (len > 0)
            .then(|| self.device.grants.permit(at, len, way).ok_or(Verdict::Denied))
            .transpose()
    }

    fn admit_transfer(
        &mut self,
        packet: &impl Incoming,
    ) -> Result<(Arc<QpStatus>, RnrTimer), Verdict> {
        let route = packet.route();
        let qp = match route.service {
            Service::Rc => {
                let qp = self.local(route.destination.get()).and_then(|slot| self.qps.get(slot));
                let qp = qp.filter(|qp| qp.qp_type == QpType::Rc);
                Arc::clone(&qp.ok_or_else(|| self.missing(Verdict::Unreachable))?.status)
            }
            Service::Xrc => Arc::clone(self.xrc_recv_qp(route.destination)?),
            Service::Ud => return Err(Verdict::Unreachable),
        };
        let timer = qp.admit(packet).map_err(|verdict| self.missing(verdict))?;
        let srq = self.local(route.srq.get()).and_then(|slot| self.srqs.get(slot));
        if route.service == Service::Xrc && !srq.is_some_and(|srq| srq.xrc) {
            return Err(self.missing(Verdict::Invalid));
        }
        if qp.allows_remote_access() { Ok((qp, timer)) } else { Err(Verdict::Denied) }
    }

    /// Fails the QP that has admitted a request on this route.
    fn break_responder(&mut self, route: &Route) {
        match route.service {
            Service::Xrc => self.break_xrc_recv_qp(route.destination),
            _ => self.break_qp(Slot::of(route.destination.get())),
        }
    }

    /// As `break_responder`, some time after the request, when its QP's number may be another's.
    fn break_if_current(&mut self, qp: &Arc<QpStatus>, route: &Route) {
        let current = match route.service {
            Service::Xrc => self.xrc_recv_qp(route.destination).ok(),
            _ => self.qps.get(Slot::of(route.destination.get())).map(|qp| &qp.status),
        };
        if current.is_some_and(|current| Arc::ptr_eq(current, qp)) && qp.admits(route) {
            self.break_responder(route);
        }
    }

    #[inline(never)]
    pub(super) fn settle_response(&mut self, tag: Tag, verdict: Verdict) {
        let index = tag.sequence as usize;
        if verdict == Verdict::Skipped || verdict.rewinds() {
            self.responses.waiting.push_back(index);
        } else if let Some(response) = self.responses.remove(index)
            && verdict == Verdict::Denied
        {
            self.break_if_current(&response.qp, &response.request);
        }
    }
}

impl<L: Links> Engine<L> {
    /// Offers waiting responses to the links.
    #[inline(never)]
    pub(super) fn respond(&mut self) {
        self.primed = None;
        let mut full = None;
        for _ in 0..self.queues.responses.waiting.len() {
            let Responses { all, waiting, hint, .. } = &mut self.queues.responses;
            let Some(index) = waiting.pop_front() else { return };
            let Some(response) = all.get(index) else { continue };
            if full == Some(response.peer) {
                waiting.push_back(index);
                continue;
            }
            let tag = Tag { qp: Slot::RESPONSES, sequence: index as u32 };
            let (outcome, revoked) = response.transmit(&mut self.links, tag, hint);
            let revoked = revoked.then(|| (Arc::clone(&response.qp), response.request));
            match outcome {
                Ok(()) => {}
                Err(Refusal::Full) => {
                    full = Some(response.peer);
                    waiting.push_back(index);
                }
                Err(Refusal::Unreachable | Refusal::Exhausted) => {
                    self.queues.responses.remove(index);
                }
            }
            if let Some((qp, route)) = revoked {
                self.queues.break_if_current(&qp, &route);
            }
        }
    }
}

impl Response {
    /// Also returns whether the memory has been revoked, so that the packet was a denial.
    fn transmit(
        &self,
        links: &mut impl Links,
        tag: Tag,
        hint: &mut LinkHint,
    ) -> (Result<(), Refusal>, bool) {
        let Route { source, destination, key, .. } = self.request;
        let (service, srq) = (Service::Rc, SrqNumber::default());
        let route = Route { service, source: destination, destination: source, srq, key };
        let mut send = |operation, payload, loan: Option<Loan<'_>>| {
            let packet = Outgoing { peer: &self.peer, route: &route, payload, tag: Some(tag) };
            // SAFETY: the payload is empty, or is held against revocation until after the
            // announcement, and its loan has a stamp. No longer READ is ever decoded.
            let outcome = unsafe { links.send_transfer(&packet, operation, loan, hint) };
            links.announce();
            outcome
        };
        let response = Operation::Response(self.ticket);
        let sent = match &self.permit {
            Some(permit) => permit.with(|span, loan| send(response, span, loan)),
            None => Some(send(response, Span::EMPTY, None)),
        };
        match sent {
            Some(outcome) => (outcome, false),
            None => (send(Operation::Denial(self.ticket), Span::EMPTY, None), true),
        }
    }
}
