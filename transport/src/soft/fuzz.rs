//! What the links' tests and fuzz targets share: an engine's two halves, reduced to bookkeeping.

use std::collections::VecDeque;

use verbline_fuzz::Input;

use super::link::{Incoming, LinkHint, Links, MAX_MESSAGE, Outgoing, Peer, Responder, Route};
use super::link::{Service, Slot, Tag, Verdict};
use super::operation::{Encoded, MAX_TRANSFER, Operation};
use crate::device::{Gid, QpNumber, RnrTimer, Span, SrqNumber};

pub(super) static ZEROS: [u8; MAX_MESSAGE] = [0; _];

/// A packet as a link offered it.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Offered {
    pub route: Route,
    pub operation: Option<Encoded>,
    pub len: usize,
    /// Its first bytes and its last, or none if its sender took it back.
    pub ends: Vec<u8>,
}

impl Offered {
    pub fn new(route: Route, operation: Option<Operation>, payload: &[u8]) -> Self {
        let (len, operation) = (payload.len(), operation.map(Operation::encode));
        let ends = [&payload[..len.min(56)], &payload[len.saturating_sub(8)..]].concat();
        Self { route, operation, len, ends }
    }
}

/// A route's key decides, so that a model can tell.
pub(super) fn verdict_on(route: &Route) -> Verdict {
    match route.key {
        1 => Verdict::NoBuffer(RnrTimer(3)),
        2 => Verdict::Invalid,
        _ => Verdict::Delivered,
    }
}

#[derive(Default)]
pub(super) struct Recorder(pub Vec<Offered>);

impl Recorder {
    fn record(&mut self, packet: &impl Incoming, operation: Option<Operation>) -> Verdict {
        assert!(packet.len() <= if operation.is_some() { MAX_TRANSFER } else { MAX_MESSAGE });
        let mut payload = vec![0; packet.len()];
        // SAFETY: the vector is as long as the packet.
        let stands = unsafe { packet.copy_to(payload.as_mut_ptr()) };
        let offered = self.0.push_mut(Offered::new(*packet.route(), operation, &payload));
        if !stands {
            offered.ends.clear();
        }
        verdict_on(packet.route())
    }
}

impl Responder for Recorder {
    fn accept(&mut self, packet: &impl Incoming) -> Verdict {
        self.record(packet, None)
    }

    fn accept_transfer(&mut self, packet: &impl Incoming, operation: Operation) -> Verdict {
        self.record(packet, Some(operation))
    }

    unsafe fn accept_short(&mut self, _: &Gid, route: &Route, at: *const u8, len: usize) -> bool {
        let taken = route.key == 0;
        // SAFETY: the caller says that so much is readable, and no test writes it meanwhile.
        let payload = unsafe { std::slice::from_raw_parts(at, len) };
        self.0.extend(taken.then(|| Offered::new(*route, None, payload)));
        taken
    }
}

pub(super) fn route(input: &mut Input<'_>, services: &[Service]) -> Route {
    Route {
        service: input.pick(services),
        source: QpNumber::new(input.near(&[1 << 16]) as u32),
        destination: QpNumber::new(input.near(&[1 << 16]) as u32),
        srq: SrqNumber::new(input.within(0..=1)),
        key: input.pick(&[0, 0, 0, 3, 3, 3, 1, 2]),
    }
}

pub(super) fn operation(input: &mut Input<'_>) -> Encoded {
    let kind = if input.one_in(16) { input.near(&[0, 5]) } else { input.within(1..=4) };
    [kind, input.any(), input.near(&[8, 8, MAX_TRANSFER as u64]) << 32 | 7, input.any()]
}

/// Whatever its peer does, each reliable packet gets one verdict, in order, unless it is withdrawn.
#[derive(Default)]
pub(super) struct Sends {
    count: u32,
    pub awaited: VecDeque<Tag>,
}

impl Sends {
    pub fn send(&mut self, input: &mut Input<'_>, links: &mut impl Links, peer: &Peer, to: &Route) {
        let lens: &[_] = if input.one_in(16) { &[MAX_TRANSFER] } else { &[0, 32, 57, 4096] };
        let (start, len) = (ZEROS.as_ptr().cast_mut(), input.pick(lens) as u32);
        let reliable = to.service != Service::Ud;
        let operation = (reliable && input.one_in(4)).then(|| Operation::Write(Default::default()));
        let (qp, hint) = (Slot(input.within(0..=1)), &mut LinkHint::default());
        for _ in 0..if len <= 57 && input.one_in(16) { 300 } else { 1 } {
            self.count += 1;
            let tag = reliable.then_some(Tag { qp, sequence: self.count });
            let packet =
                Outgoing { peer, route: to, payload: Span { start, len, ..Span::EMPTY }, tag };
            // SAFETY: the payload is static, and short enough for either call.
            let outcome = unsafe {
                match operation {
                    Some(operation) => links.send_transfer(&packet, operation, None, hint),
                    None => links.send(&packet, hint),
                }
            };
            self.awaited.extend(tag.filter(|_| outcome.is_ok()));
        }
        links.announce();
    }

    pub fn withdraw(&mut self, links: &mut impl Links, qp: Slot) {
        links.withdraw(qp);
        self.awaited.retain(|tag| tag.qp != qp);
    }

    pub fn settle(&mut self, links: &mut impl Links, promptly: bool) -> Vec<Verdict> {
        let mut verdicts = Vec::new();
        links.settle(promptly, &mut verdicts);
        verdicts.iter().for_each(|&(tag, _)| assert_eq!(self.awaited.pop_front(), Some(tag)));
        verdicts.into_iter().map(|(_, verdict)| verdict).collect()
    }
}
