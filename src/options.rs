//! The choices for one connection, call, stream or subscription.

use std::time::Duration;

use crate::wire::channel::LagCode;
use crate::{DatagramAddress, Metadata, QpKind};

/// Choices for one connection, for [`Worker::connect_with`](crate::Worker::connect_with) or
/// [`Node::peer_with`](crate::Node::peer_with).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ConnectOptions {
    pub(crate) qp: Option<QpKind>,
    pub(crate) worker: Option<usize>,
    pub(crate) peer_name: Option<String>,
}

impl ConnectOptions {
    /// The kind of QP that the node dials with by default, to whichever worker listens at the address.
    pub fn new() -> Self {
        Self::default()
    }

    /// The kind of QP to use, whatever `VERBLINE_QP` says.
    pub fn qp(self, qp: QpKind) -> Self {
        Self { qp: Some(qp), ..self }
    }

    /// Connects to the peer node's worker with this [index](crate::Worker::index), whichever of
    /// its workers listens at the address.
    pub fn worker(self, index: usize) -> Self {
        Self { worker: Some(index), ..self }
    }

    /// Connects only if the node at the address has this [name](crate::Builder::name). Otherwise
    /// it fails as [`WrongPeer`](crate::ErrorKind::WrongPeer), and that node is sent no message and
    /// sees no connection. It guards against a wrong or reused address, not a peer that lies.
    pub fn peer_name(self, name: impl Into<String>) -> Self {
        Self { peer_name: Some(name.into()), ..self }
    }
}

/// Choices for one call or stream on a [`Worker`](crate::Worker).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CallOptions {
    pub(crate) timeout: Option<Duration>,
    pub(crate) metadata: Metadata,
}

impl CallOptions {
    /// No metadata. A call has the [default timeout](crate::Builder::call_timeout), and a stream
    /// has none.
    pub const fn new() -> Self {
        Self { timeout: None, metadata: Metadata::new() }
    }

    /// How long it may take in all. The peer is told how much of that is left.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Adds a key and a value for the handler.
    pub fn metadata(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.metadata.push(key, value);
        self
    }
}

/// What happens when a subscriber falls behind by more than its
/// [window](crate::Builder::stream_window) and the publisher's
/// [backlog](crate::Builder::send_backlog). Whatever it misses is reported to it as a gap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Lag {
    /// The publisher waits, on the topics that it matches. A subscriber that takes nothing for the
    /// publisher's [stall timeout](crate::Builder::stall_timeout) is evicted.
    #[default]
    Wait,
    /// The oldest messages make way.
    DropOldest,
    /// A message that is still waiting is replaced by the next on its topic.
    KeepLatest,
    /// The subscription is ended.
    Evict,
}

impl From<Lag> for LagCode {
    fn from(lag: Lag) -> Self {
        match lag {
            Lag::Wait => Self::Wait,
            Lag::DropOldest => Self::DropOldest,
            Lag::KeepLatest => Self::KeepLatest,
            Lag::Evict => Self::Evict,
        }
    }
}

impl From<LagCode> for Lag {
    fn from(code: LagCode) -> Self {
        match code {
            LagCode::Wait => Self::Wait,
            LagCode::DropOldest => Self::DropOldest,
            LagCode::KeepLatest => Self::KeepLatest,
            LagCode::Evict => Self::Evict,
        }
    }
}

/// Choices for one subscription on a [`Worker`](crate::Worker).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SubscribeOptions {
    pub(crate) lag: Lag,
    pub(crate) timeout: Option<Duration>,
    pub(crate) group: Option<DatagramAddress>,
}

impl SubscribeOptions {
    /// The publisher waits for it, and everything comes over the connection.
    pub fn new() -> Self {
        Self::default()
    }

    /// What happens when it falls behind.
    pub fn lag(self, lag: Lag) -> Self {
        Self { lag, ..self }
    }

    /// How long the publisher may take to confirm it, in place of the
    /// [default](crate::Builder::call_timeout).
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Takes the topics that the publisher [sends to this group](crate::Worker::multicast) from
    /// there, at best effort. The worker must have [joined](crate::Worker::join) it.
    pub fn multicast(self, group: DatagramAddress) -> Self {
        Self { group: Some(group), ..self }
    }
}
