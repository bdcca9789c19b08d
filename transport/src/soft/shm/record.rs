//! What the shared-memory link puts in a ring's records.
//!
//! A transport header would not leave room for a small message in one cache line. So the writer
//! defines a route once, in a small table that both sides keep, and packets carry its index.

use super::ring::{Body, Corrupt};
use crate::block::StampValue;
use crate::device::{QpNumber, RnrTimer, SrqNumber};
use crate::soft::link::{Route, Service, Verdict};
use crate::soft::operation::Operation;

pub(super) const ROUTES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// The body is the payload.
    Inline,
    /// The body is the payload's offset in the link's spill area.
    Spilled,
    /// The body is the payload's offset in the sender's send memory.
    Lent,
    /// The body defines a route.
    Route,
    /// The body is an operation of a READ or WRITE, and the place of its payload.
    Transfer,
}

/// Where a transfer's payload lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Spill(usize),
    Block { id: u64, offset: usize, stamp: Option<StampValue> },
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Label {
    pub kind: Kind,
    pub route: usize,
    /// Flips at every rewind; reliable packets of the old round are skipped.
    pub round: bool,
    pub len: u32,
}

impl Label {
    #[inline]
    pub fn encode(self) -> u64 {
        u64::from(self.len)
            | (self.route as u64) << 32
            | (self.kind as u64) << 40
            | u64::from(self.round) << 43
    }

    #[inline]
    pub fn decode(bits: u64) -> Self {
        let kind = match bits >> 40 & 7 {
            0 => Kind::Inline,
            1 => Kind::Spilled,
            2 => Kind::Lent,
            3 => Kind::Route,
            _ => Kind::Transfer,
        };
        Self {
            kind,
            route: (bits >> 32) as usize % ROUTES,
            round: bits >> 43 & 1 != 0,
            len: bits as u32,
        }
    }
}

#[inline]
pub(super) fn route_index(route: &Route) -> usize {
    let mixed = route.source.get() + 2 * route.destination.get() + 8 * route.srq.get();
    mixed as usize % ROUTES
}

pub(super) fn encode_route(route: &Route) -> Body {
    let Route { service, source, destination, srq, key } = *route;
    let fields = [service as u32, source.get(), destination.get(), srq.get(), key];
    std::array::from_fn(|index| fields.get(index).map_or(0, |&field| field.into()))
}

pub(super) fn decode_route(body: &[u64]) -> Result<Route, Corrupt> {
    let &[service, source, destination, srq, key, ..] = body else { return Err(Corrupt) };
    let services = [Service::Rc, Service::Xrc, Service::Ud];
    Ok(Route {
        service: *services.get(service as usize).ok_or(Corrupt)?,
        source: QpNumber::new(source as u32),
        destination: QpNumber::new(destination as u32),
        srq: SrqNumber::new(srq as u32),
        key: key as u32,
    })
}

/// Marks an offset as one in a block.
const IN_BLOCK: u64 = 1 << 63;

pub(super) fn encode_transfer(operation: Operation, place: Place) -> Body {
    let place = match place {
        Place::Spill(offset) => [offset as u64, 0, 0],
        Place::Block { id, offset, stamp } => {
            [offset as u64 | IN_BLOCK, id, stamp.map_or(0, |stamp| stamp.0)]
        }
    };
    let mut words = operation.encode().into_iter().chain(place);
    std::array::from_fn(|_| words.next().unwrap_or(0))
}

pub(super) fn decode_transfer(body: &[u64]) -> Result<(Operation, Place), Corrupt> {
    let Some((&operation, &[offset, id, stamp])) = body.split_first_chunk() else {
        return Err(Corrupt);
    };
    let stamp = (stamp != 0).then_some(StampValue(stamp));
    let place = match offset & IN_BLOCK {
        0 => Place::Spill(offset as usize),
        _ => Place::Block { id, offset: (offset & !IN_BLOCK) as usize, stamp },
    };
    Ok((Operation::decode(operation).ok_or(Corrupt)?, place))
}

const NOT_READY: u8 = 32;
const INVALID: u8 = 33;
const UNREACHABLE: u8 = 34;
const DENIED: u8 = 35;
const UNMAPPED: u8 = 36;

pub(super) fn encode_refusal(verdict: Verdict) -> u8 {
    match verdict {
        Verdict::NoBuffer(timer) => timer.0 % NOT_READY,
        Verdict::NotReady => NOT_READY,
        Verdict::Invalid => INVALID,
        Verdict::Denied => DENIED,
        Verdict::Unmapped => UNMAPPED,
        Verdict::Unreachable | Verdict::Delivered | Verdict::Skipped | Verdict::Exhausted => {
            UNREACHABLE
        }
    }
}

pub(super) fn decode_refusal(reason: u8) -> Verdict {
    match reason {
        ..NOT_READY => Verdict::NoBuffer(RnrTimer(reason)),
        NOT_READY => Verdict::NotReady,
        INVALID => Verdict::Invalid,
        DENIED => Verdict::Denied,
        UNMAPPED => Verdict::Unmapped,
        _ => Verdict::Unreachable,
    }
}
