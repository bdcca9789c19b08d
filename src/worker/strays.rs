//! Packets that name no connection of the QP that carried them.

use verbline_transport::queue::Received;

use super::Worker;
use super::connection::Connection;
use crate::control::mail::{Origin, PortIndex};
use crate::wire::packet::PacketHeader;
use crate::{Error, QpKind};

impl Worker {
    /// On RC the QP says whose packet it was, and that connection would go on with a gap. On a
    /// shared QP it may be a late one, of a connection that has ended.
    #[cold]
    #[inline(never)]
    pub(super) fn blame_stray(&mut self, port: PortIndex, received: &Received) {
        let carried_it = |connection: &&Connection| {
            connection.link.as_ref().is_some_and(|link| {
                (link.port, link.kind) == (port, QpKind::Rc)
                    && matches!(link.origin, Origin::Through(qp) if qp == received.qp())
            })
        };
        if received.kind() != QpKind::Rc.of_queue() {
            return;
        }
        // What follows a violation still names its connection, which saves the search.
        let named = PacketHeader::decode(received.payload())
            .and_then(|(header, _)| self.connections.get(header.token));
        let owner = named.filter(carried_it).or_else(|| self.connections.iter().find(carried_it));
        if let Some(connection) = owner.filter(|connection| !connection.deaf) {
            self.deafen(connection.token, Error::protocol("a packet without its token"));
        }
    }
}
