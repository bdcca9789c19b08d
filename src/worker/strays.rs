//! Packets that name no connection of the QP that carried them.

use verbline_transport::queue::Received;

use super::Worker;
use crate::control::mail::PortIndex;
use crate::{Error, QpKind};

impl Worker {
    /// On RC the QP says whose packet it was, and that connection would go on with a gap. On a
    /// shared QP it may be a late one, of a connection that has ended.
    #[cold]
    #[inline(never)]
    pub(super) fn blame_stray(&mut self, port: PortIndex, received: &Received) {
        if received.kind() != QpKind::Rc.of_queue() {
            return;
        }
        let qp = self.outlets.ports[port.0].numbers.get(&received.qp());
        let owner = qp.and_then(|qp| self.connections.get(self.qps.get(qp)?.owner?));
        if let Some(connection) = owner.filter(|connection| !connection.deaf) {
            self.deafen(connection.token, Error::protocol("a packet without its token"));
        }
    }
}
