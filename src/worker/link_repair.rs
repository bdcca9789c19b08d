//! What a UD link sends beside its packets: retransmissions and pure ACKs.

use zerocopy::IntoBytes;

use super::link::{DATAGRAM_HEADERS_LEN, Link, Outlet};
use crate::wire::packet::{Flow, PACKET_HEADER_LEN, PacketHeader};
use crate::wire::sequence::SequenceHeader;

impl Link {
    /// Sends again what is known to be lost.
    pub fn retransmit(&mut self, outlet: &mut Outlet<'_>) {
        while self.reliable.as_ref().is_some_and(|reliable| reliable.retransmission_due())
            && let Some(mut buffer) = self.reserve(outlet)
        {
            let now = outlet.environment.now();
            let due = self.reliable.as_mut().and_then(|reliable| reliable.due_retransmission(now));
            let Some((header, stored)) = due else { return outlet.queue.cancel(buffer) };
            let len = stored.bytes.len();
            buffer.bytes_mut()[..len].copy_from_slice(&stored.bytes);
            stamp(buffer.bytes_mut(), &header);
            self.submit(buffer, len, 0, outlet);
        }
    }

    /// Sends a pure ACK if one is due, or with `even_if_early` if one is owed at all.
    pub fn acknowledge(&mut self, even_if_early: bool, outlet: &mut Outlet<'_>) {
        let Some(reliable) = &mut self.reliable else { return };
        if !(reliable.ack_due() || (even_if_early && reliable.ack_pending())) {
            return;
        }
        let Some(mut buffer) = outlet.queue.reserve(self.qp) else {
            self.starved = true;
            return;
        };
        let ack = reliable.take_ack();
        let header = PacketHeader { token: self.peer_token, flow: Flow::default() };
        let len = PACKET_HEADER_LEN + ack.bytes().len();
        buffer.bytes_mut()[..PACKET_HEADER_LEN].copy_from_slice(&header.encode());
        buffer.bytes_mut()[PACKET_HEADER_LEN..len].copy_from_slice(ack.bytes());
        self.submit(buffer, len, 0, outlet);
    }
}

#[inline]
pub(super) fn stamp(datagram: &mut [u8], header: &SequenceHeader) {
    datagram[PACKET_HEADER_LEN..DATAGRAM_HEADERS_LEN].copy_from_slice(header.as_bytes());
}
