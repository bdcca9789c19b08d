//! Running out of what the process has, said before it can pass for a peer's fault.

use std::io;

use verbline_transport::Signal;
use verbline_transport::block::Blocks;

use crate::{Error, ErrorKind, Transport};

/// A link on shared memory takes a socket each way, and four files while it is being made.
const DESCRIPTORS: usize = 8;
/// Its rings, the peer's send pool, and a first pool of receive buffers.
const ADDRESS_SPACE: usize = 16 << 20;

/// The software device makes a link when the first packet needs one, and if it cannot, all that
/// shows is a packet that went unanswered.
pub(super) fn check_for_a_link(transport: Transport) -> Result<(), Error> {
    if transport == Transport::Rdma {
        return Ok(());
    }
    let descriptors: Result<Vec<_>, _> = (0..DESCRIPTORS).map(|_| Signal::new()).collect();
    descriptors.map_err(|error| Error::os("open a connection's descriptors", error))?;
    Blocks::default().private(ADDRESS_SPACE).map(drop).map_err(Error::device)
}

impl Error {
    /// The system gives one reason, whether it is threads or room for a stack that it lacks.
    pub(crate) fn no_thread(action: &str, error: io::Error) -> Self {
        if error.kind() != io::ErrorKind::WouldBlock {
            return Self::os(action, error);
        }
        let remedy = "raise `ulimit -u`, `ulimit -v` or the container's limit on processes";
        Self::new(ErrorKind::Exhausted, format_args!("cannot {action}: {error}; {remedy}"))
    }
}
