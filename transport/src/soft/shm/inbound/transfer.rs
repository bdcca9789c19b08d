//! Reading the records of READ and WRITE.

use super::{Arrival, Inbound};
use crate::block::{Preface, StampValue};
use crate::device::Gid;
use crate::soft::link::{Incoming, Responder, Route, Verdict};
use crate::soft::operation::MAX_TRANSFER;
use crate::soft::shm::memory::SPILL_LEN;
use crate::soft::shm::record::{self, Place};
use crate::soft::shm::ring::{Body, Corrupt};

/// An offer comes before its record, but perhaps behind others and behind wake-ups.
const MESSAGES_PER_SEARCH: usize = 256;

impl Inbound {
    pub(super) fn take_transfer(
        &mut self,
        route: &Route,
        body: &Body,
        len: usize,
        to: &mut impl Responder,
    ) -> Result<Verdict, Corrupt> {
        // The writer can refill the spill area while this is being copied.
        self.reader.acknowledge(&self.ring);
        let (operation, place) = record::decode_transfer(body)?;
        let (area, area_len, offset, stamp) = match place {
            Place::Spill(offset) => (self.ring.tail(), SPILL_LEN, offset, None),
            Place::Block { id, offset, stamp } => {
                let found = self.find_window(id);
                let Some(window) = self.windows.latest().filter(|_| found) else {
                    return Ok(Verdict::Unmapped);
                };
                let preface = Preface::of(window).ok_or(Corrupt)?;
                (window.start(), window.len(), offset, stamp.map(|stamp| (preface, stamp)))
            }
        };
        if len > MAX_TRANSFER || offset.checked_add(len).is_none_or(|end| end > area_len) {
            return Err(Corrupt);
        }
        let payload = area.as_ptr().wrapping_add(offset);
        let arrival = Arrival { link: self, route, payload, len };
        let verdict = to.accept_transfer(&Stamped { arrival, stamp }, operation);
        self.copied_bulk = len > 0;
        Ok(verdict)
    }

    fn find_window(&mut self, id: u64) -> bool {
        for _ in 0..MESSAGES_PER_SEARCH {
            if self.windows.touch(id) {
                return true;
            }
            if !self.read_socket() {
                break;
            }
        }
        false
    }
}

/// A payload that its owner may revoke without a word to its engine.
struct Stamped<'a> {
    arrival: Arrival<'a>,
    stamp: Option<(&'a Preface, StampValue)>,
}

impl Incoming for Stamped<'_> {
    fn source(&self) -> Gid {
        self.arrival.source()
    }

    fn route(&self) -> &Route {
        self.arrival.route()
    }

    fn len(&self) -> usize {
        self.arrival.len()
    }

    unsafe fn copy_to(&self, to: *mut u8) -> bool {
        let granted = || self.stamp.is_none_or(|(preface, stamp)| preface.bears(stamp));
        // SAFETY: the caller's promise is the one that this needs.
        granted() && unsafe { self.arrival.copy_to(to) } && granted()
    }
}
