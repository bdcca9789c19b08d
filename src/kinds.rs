//! What a connection can run on: a transport, and a kind of QP.

use std::fmt;

use verbline_transport::queue;

/// What carries a connection's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory, between processes of one user on one host.
    Shm,
    /// InfiniBand or RoCE, through libibverbs.
    Rdma,
    /// Any IP network: RC and XRC over TCP, and UD over UDP.
    Tcp,
}

impl Transport {
    /// Best first.
    pub(crate) const ALL: [Self; 3] = [Self::Shm, Self::Rdma, Self::Tcp];
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Shm => "shm",
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
        })
    }
}

/// The kind of queue pair under a connection. All are reliable and ordered; they differ in how
/// many QPs a node needs, and in speed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum QpKind {
    /// A QP for each connection.
    #[default]
    Rc,
    /// One QP for each worker, with reliability in software.
    Ud,
    /// Two QPs for each worker and peer node.
    Xrc,
}

impl QpKind {
    pub(crate) const COUNT: usize = queue::QpKind::ALL.len();

    pub(crate) fn of_queue(self) -> queue::QpKind {
        match self {
            Self::Rc => queue::QpKind::Rc,
            Self::Ud => queue::QpKind::Ud,
            Self::Xrc => queue::QpKind::Xrc,
        }
    }
}

impl fmt::Display for QpKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rc => "rc",
            Self::Ud => "ud",
            Self::Xrc => "xrc",
        })
    }
}
