//! Peers that send what no worker would. Each is a real worker whose link is written directly.

mod fuzz;
mod malformed;

use super::{ConnectionId, Worker};
use crate::wire::packet::{Flow, PacketHeader};

/// A frame of any kind, known or not.
fn frame(kind: u16, body: &[u8]) -> Vec<u8> {
    [&kind.to_le_bytes(), &(body.len() as u16).to_le_bytes(), body].concat()
}

impl Worker {
    /// Sends any bytes as the frames of a good packet. Returns false if that has to wait.
    fn forge_frames(&mut self, connection: ConnectionId, frames: &[u8]) -> bool {
        let link = self.connections.get_mut(connection.0).filter(|each| !each.is_ending());
        let Some(link) = link.and_then(|connection| connection.link.as_mut()) else { return false };
        let mut outlet = self.outlets.of(link);
        link.seal(&mut outlet);
        let Some(packet) = link.packet_for(0, &mut outlet) else { return false };
        let frames = &frames[..frames.len().min(packet.capacity - packet.len)];
        packet.buffer.bytes_mut()[packet.len..][..frames.len()].copy_from_slice(frames);
        packet.len += frames.len();
        link.seal(&mut outlet);
        outlet.queue.post_sends();
        true
    }

    /// Sends a packet with the peer's token, whatever the credits and the sequence numbers.
    fn forge_packet(&mut self, connection: ConnectionId, flow: Flow, rest: &[u8]) -> bool {
        let link = self.connections.get(connection.0).and_then(|each| each.link.as_ref());
        let header = link.map(|link| PacketHeader { token: link.peer_token, flow }.encode());
        header.is_some_and(|header| self.forge_send(connection, &[&header, rest].concat()))
    }

    /// Sends any bytes at all on the connection's QP.
    fn forge_send(&mut self, connection: ConnectionId, bytes: &[u8]) -> bool {
        let link = self.connections.get_mut(connection.0).filter(|each| !each.is_ending());
        let Some(link) = link.and_then(|connection| connection.link.as_mut()) else { return false };
        let mut outlet = self.outlets.of(link);
        link.seal(&mut outlet);
        let Some(mut buffer) = link.reserve(&mut outlet) else { return false };
        buffer.bytes_mut()[..bytes.len()].copy_from_slice(bytes);
        link.submit(buffer, bytes.len(), 0, &mut outlet);
        outlet.queue.post_sends();
        true
    }
}
