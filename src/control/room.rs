//! Running out of what the process has, said before it can pass for a peer's fault.

use verbline_transport::Signal;
use verbline_transport::block::Blocks;

use super::Control;
use super::connections::{Connection, Role};
use crate::{Error, Transport};

/// A link on shared memory takes a socket each way, and four files while it is being made.
const DESCRIPTORS: usize = 8;
/// Its rings, the peer's send pool, and a first pool of receive buffers.
const ADDRESS_SPACE: usize = 16 << 20;

/// How many of a session's latest connections are looked at for one that has the same link.
const NEIGHBOURS: usize = 16;

impl Control {
    /// Only the first connection on a link pays for the check. Should a later one need a link
    /// after all and find no room, its QP fails as exhausted.
    pub(super) fn check_room_for(&self, new: &Connection) -> Result<(), Error> {
        let link = |connection: &Connection| {
            let far_worker = match connection.role {
                Role::Connecting { worker, .. } => worker,
                Role::Accepting(end) => Some(end.worker.0.into()),
            };
            (connection.worker, connection.port, connection.kind, connection.listener, far_worker)
        };
        let all =
            self.sessions.get(&new.session).into_iter().flat_map(|it| it.connections.values());
        let mut latest = all.rev().take(NEIGHBOURS).filter_map(|at| self.connections.get(at));
        match latest.any(|other| other.lease.is_some() && link(other) == link(new)) {
            true => Ok(()),
            false => check_for_a_link(self.ports.get(new.port).transport),
        }
    }
}

/// The software device makes a link when the first packet needs one, and a side that cannot
/// even accept one can only leave that packet unanswered.
pub(super) fn check_for_a_link(transport: Transport) -> Result<(), Error> {
    if transport == Transport::Rdma {
        return Ok(());
    }
    Signal::check_room_for(DESCRIPTORS)
        .map_err(|error| Error::os("open a connection's descriptors", error))?;
    Blocks::default().private(ADDRESS_SPACE).map(drop).map_err(Error::device)
}
