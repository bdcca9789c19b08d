//! Who is at the other end of a connection.

use std::fmt;
use std::net::SocketAddr;

use verbline_transport::device::{Gid, Mtu};

use crate::{QpKind, Transport};

/// One life of one node: random, and new at every start.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub(crate) [u64; 2]);

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}{:016x}", self.0[0], self.0[1])
    }
}

impl fmt::Debug for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NodeId({self})")
    }
}

/// Who is at the other end of a connection, what it uses, and why.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConnectionInfo {
    /// What carries its messages.
    pub transport: Transport,
    /// The kind of QP under it.
    pub qp: QpKind,
    /// The peer node's end of the TCP session that set it up. Two nodes share one session, so
    /// this is a port that can be dialled only if it was this node that dialled first.
    pub peer_address: SocketAddr,
    /// The peer node, in this life of it.
    pub peer_node: NodeId,
    /// The [name](crate::Builder::name) that the peer gives itself.
    pub peer_name: Option<String>,
    /// Where the peer says that it can be dialled: what it [advertises](crate::Builder::advertise),
    /// or else where it listened when this connection was made.
    pub peer_listening: Option<String>,
    /// The [index](crate::Worker::index) of the worker at the other end.
    pub peer_worker: usize,
    /// The longest message that both sides allow.
    pub max_message_len: usize,
    /// On the connecting side: each better transport, and why it is not used.
    pub skipped: Vec<SkippedTransport>,
    /// On RDMA, ours and then the peer's.
    pub(crate) gids: Option<[Gid; 2]>,
    /// On RDMA's RC and UD, the MTU of our port and then of the peer's.
    pub(crate) mtus: Option<[Mtu; 2]>,
}

/// A transport that a connection would have preferred.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SkippedTransport {
    /// Which one.
    pub transport: Transport,
    /// Why it is not used, for people.
    pub reason: String,
}
