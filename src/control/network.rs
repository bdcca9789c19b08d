//! The sockets that the control plane runs on, which a simulation replaces.

use std::io;
use std::net::SocketAddr;

use crate::Error;

/// Never reused within a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SocketId(pub usize);

/// The two ends of a connected socket.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ends {
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

/// Stream sockets that never block. Readiness is edge-triggered, and may be spurious: whoever
/// steps the control plane tells it each socket that may have become ready.
pub(crate) trait Network: Send {
    /// Returns the address that was bound.
    fn listen(&mut self, id: SocketId, address: SocketAddr) -> io::Result<SocketAddr>;

    /// Takes a connection from `listener`, and names it `id`.
    fn accept(&mut self, listener: SocketId, id: SocketId) -> io::Result<Ends>;

    /// Starts to look up and connect to `host:port`.
    fn dial(&mut self, id: SocketId, address: &str);

    /// How the dial ended, or `None` if it has not.
    fn dialled(&mut self, id: SocketId) -> Option<Result<Ends, Error>>;

    fn read(&mut self, id: SocketId, into: &mut [u8]) -> io::Result<usize>;

    fn write(&mut self, id: SocketId, bytes: &[u8]) -> io::Result<usize>;

    fn close(&mut self, id: SocketId);

    /// How many descriptors the process may have open.
    fn most_sockets(&self) -> usize {
        usize::MAX
    }

    /// Sockets that may have become ready without the caller being told.
    fn take_ready(&mut self) -> Vec<SocketId>;
}
