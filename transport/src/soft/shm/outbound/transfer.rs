//! Writing the records of READ and WRITE.

use super::{Outbound, Unanswered, offset_in};
use crate::soft::link::{Outgoing, Refusal, Verdict};
use crate::soft::operation::{Loan, Operation};
use crate::soft::shm::record::{self, Kind, Label, Place};

/// Bulk data leaves this much of the spill area to sends, which on UD are lost without room.
const SPILL_KEPT_FOR_SENDS: usize = 128 << 10;

impl Outbound {
    /// # Safety
    ///
    /// As for [`Links::send_transfer`](crate::soft::link::Links::send_transfer).
    pub unsafe fn send_transfer(
        &mut self,
        packet: &Outgoing<'_>,
        operation: Operation,
        loan: Option<Loan<'_>>,
    ) -> Result<(), Refusal> {
        self.find_room(packet)?;
        let (start, len) = (packet.payload.start, packet.payload.len as usize);
        let lent = loan.filter(|_| len > 0).and_then(|Loan { file, stamp }| {
            let offset = offset_in(file.mapping(), packet.payload)?;
            let place = Place::Block { id: file.id(), offset, stamp };
            self.offered.lend(file, len, &self.socket).then_some(place)
        });
        let place = match lent {
            Some(place) => place,
            None if len == 0 => Place::Spill(0),
            None => {
                let offset = self.reserve_spill(len, SPILL_KEPT_FOR_SENDS);
                let offset = offset.ok_or_else(|| self.starve(packet.tag))?;
                // SAFETY: the payload is readable, and the reservation lies within the spill area.
                unsafe { start.copy_to(self.ring.tail().add(offset).as_ptr(), len) };
                Place::Spill(offset)
            }
        };
        let route = record::route_index(packet.route);
        let label = Label { kind: Kind::Transfer, route, round: self.round, len: len as u32 };
        if self.routes[route].as_ref() != Some(packet.route) {
            self.define_route(label, *packet.route);
        }
        let body = record::encode_transfer(operation, place);
        let position = self.writer.write(&self.ring, label.encode(), &body);
        if let (Place::Spill(offset), 1..) = (place, len) {
            self.spilled.push_back((position, offset));
        }
        let (tag, verdict) = (packet.tag, Verdict::Delivered);
        self.unanswered.push_back(Unanswered { position, tag, verdict, stands: false });
        self.last_transfer = Some(position);
        Ok(())
    }
}
