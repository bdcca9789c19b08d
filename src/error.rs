//! What can go wrong, each in one line that names the cause and, where there is one, the remedy.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use verbline_transport::device::DeviceError;

/// Why an operation failed or a connection ended. It displays as one line for people.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    outcome: Outcome,
    message: Arc<str>,
}

/// What an [`Error`] is about, for programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting, address or key is invalid, or a method was used where it cannot work.
    InvalidInput,
    /// The transport or QP kind that was asked for is not available between these two nodes.
    Unavailable,
    /// Memory, descriptors or a configured limit ran out on this side.
    Exhausted,
    /// Nothing answered at the address, or not in time.
    Unreachable,
    /// The peer answered and said no.
    Refused,
    /// The two sides do not share a key.
    Unauthenticated,
    /// The node at the address does not have the name that was
    /// [insisted on](crate::ConnectOptions::peer_name).
    WrongPeer,
    /// The peer's process ended: its host closed or reset the session.
    PeerLost,
    /// Nothing came from the peer for the whole [timeout](crate::Builder::peer_timeout). It is
    /// paused or cut off, or its host is down, so it may still be running.
    PeerSilent,
    /// The peer heard nothing from this node for its timeout, and gave it up. This process was
    /// paused or cut off, and the peer is not to blame.
    PresumedDead,
    /// The peer is alive, but took nothing for the whole stall timeout.
    Stalled,
    /// One side ended the connection without delivering what it had accepted.
    Aborted,
    /// The peer sent something that Verbline never would.
    Protocol,
    /// The device, the path through it or the operating system failed.
    Transport,
    /// A deadline passed.
    TimedOut,
    /// One side cancelled the call or the stream.
    Cancelled,
    /// The peer does not serve that method.
    UnknownMethod,
    /// The peer has too many calls in hand to take another.
    Overloaded,
    /// A message, a reply or metadata is longer than one of the two sides allows.
    TooLarge,
    /// The peer's handler failed or panicked.
    Remote,
    /// The publisher ended a subscription that had fallen too far behind.
    Evicted,
    /// The stream, the connection or the node has been closed.
    Closed,
    /// There is no room now, and the operation was one that does not wait.
    Full,
    /// A typed request or reply could not be encoded or decoded.
    Codec,
    /// A guard, a grant or a transfer has some of those bytes of the region.
    InUse,
    /// The peer has revoked the descriptor's grant.
    Revoked,
}

/// What became of the request behind an [`Error`]. Verbline never repeats one by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// It did not leave this side whole, or there was none. It is safe to repeat.
    NotSent,
    /// The peer turned it away before any handler saw it. It is safe to repeat.
    Refused,
    /// It may have been handled, in whole or in part.
    Unknown,
    /// A handler ran, and no good reply came of it.
    Failed,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, outcome: Outcome::NotSent, message: message.to_string().into() }
    }

    pub(crate) fn with_outcome(self, outcome: Outcome) -> Self {
        Self { outcome, ..self }
    }

    pub(crate) fn timed_out(timeout: Duration) -> Self {
        Self::new(ErrorKind::TimedOut, format_args!("timed out after {timeout:?}"))
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "the program cancelled it")
    }

    pub(crate) fn shut_down() -> Self {
        Self::new(ErrorKind::Closed, "the node has been shut down")
    }

    pub(crate) fn presumed_dead() -> Self {
        let message = "the peer heard nothing from this node and gave it up; this process was paused or cut off";
        Self::new(ErrorKind::PresumedDead, message)
    }

    pub(crate) fn evicted() -> Self {
        let message = "the subscription fell too far behind and was evicted; read sooner, or let it drop messages";
        Self::new(ErrorKind::Evicted, message)
    }

    /// `what` is a method, a topic or a pattern.
    pub(crate) fn bad_name(what: &str, name: &str, why: &str) -> Self {
        let name = &name[..name.floor_char_boundary(250)];
        Self::new(ErrorKind::InvalidInput, format_args!("{name:?} is not a valid {what}: {why}"))
    }

    pub(crate) fn already_served(method: &str) -> Self {
        Self::new(ErrorKind::InvalidInput, format_args!("the method {method:?} is already served"))
    }

    pub(crate) fn protocol(what: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Protocol, format_args!("the peer broke the protocol: {what}"))
    }

    pub(crate) fn device(error: DeviceError) -> Self {
        let kind = match error {
            _ if error.is_exhausted() => ErrorKind::Exhausted,
            _ if error.is_unsupported() => ErrorKind::Unavailable,
            _ => ErrorKind::Transport,
        };
        Self::new(kind, error)
    }

    /// A device that could not be opened.
    pub(crate) fn unopened(error: DeviceError) -> Self {
        let kind = if error.is_exhausted() { ErrorKind::Exhausted } else { ErrorKind::Unavailable };
        Self::new(kind, error)
    }

    /// A failed system call, while trying to do `action`.
    pub(crate) fn os(action: impl Into<String>, error: impl Into<std::io::Error>) -> Self {
        Self::device(DeviceError::os(action, error))
    }

    /// The system gives one reason, whether it is threads or room for a stack that it lacks.
    pub(crate) fn no_thread(action: &str, error: io::Error) -> Self {
        if error.kind() != io::ErrorKind::WouldBlock {
            return Self::os(action, error);
        }
        let remedy = "raise `ulimit -u`, `ulimit -v` or the container's limit on processes";
        Self::new(ErrorKind::Exhausted, format_args!("cannot {action}: {error}; {remedy}"))
    }

    pub(crate) fn prefixed(&self, prefix: impl fmt::Display) -> Self {
        Self::new(self.kind, format_args!("{prefix}: {self}")).with_outcome(self.outcome)
    }

    /// What it is about.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What became of the call, the stream or the messages that it is about.
    pub fn outcome(&self) -> Outcome {
        self.outcome
    }
}

/// The nearest kind of I/O error, which [holds](io::Error::downcast) the error itself.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use {ErrorKind as Ours, io::ErrorKind as Io};
        let kind = match error.kind {
            Ours::InvalidInput | Ours::TooLarge => Io::InvalidInput,
            Ours::Unavailable => Io::Unsupported,
            Ours::Unreachable | Ours::Refused | Ours::WrongPeer => Io::ConnectionRefused,
            Ours::UnknownMethod | Ours::Overloaded => Io::ConnectionRefused,
            Ours::Unauthenticated | Ours::Revoked => Io::PermissionDenied,
            Ours::PeerLost | Ours::Aborted | Ours::Cancelled | Ours::Remote => Io::ConnectionReset,
            Ours::PresumedDead | Ours::Transport | Ours::Evicted => Io::ConnectionAborted,
            Ours::PeerSilent | Ours::Stalled | Ours::TimedOut => Io::TimedOut,
            Ours::Protocol | Ours::Codec => Io::InvalidData,
            Ours::Closed => Io::BrokenPipe,
            Ours::Full => Io::WouldBlock,
            Ours::InUse => Io::ResourceBusy,
            Ours::Exhausted => Io::Other,
        };
        Self::new(kind, error)
    }
}

/// Why a message was not accepted. None of it was sent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SendError {
    /// Too much is waiting for the peer. Poll, and try again at
    /// [`Event::Writable`](crate::Event::Writable), or its like for a stream or a topic.
    #[error("too much is waiting for the peer; try again when it is writable")]
    Full,
    /// The message is longer than one of the two sides allows.
    #[error(
        "a message of {len} bytes exceeds the limit of {limit}; raise `max_message_len` on both sides"
    )]
    #[non_exhaustive]
    TooLarge {
        /// The message's length.
        len: usize,
        /// The lower of the two sides' limits.
        limit: usize,
    },
    /// The connection, call or stream has ended or is closing, or was never this worker's.
    #[error("the connection, call or stream is closed")]
    Closed,
    /// The metadata takes more than [`Metadata::MAX_LEN`](crate::Metadata::MAX_LEN).
    #[error("metadata of {len} bytes exceeds the limit of 8192; move some into the request")]
    #[non_exhaustive]
    MetadataTooLarge {
        /// What it takes.
        len: usize,
    },
    /// A method's name or a pattern is malformed.
    #[error("the method or pattern is not valid: {why}")]
    #[non_exhaustive]
    InvalidName {
        /// What is wrong with it.
        why: &'static str,
    },
    /// A subscription names a multicast group that the worker is not in.
    #[error("only a member can subscribe through a group; call `join`")]
    NotJoined,
}

impl From<SendError> for Error {
    fn from(error: SendError) -> Self {
        let kind = match error {
            SendError::Full => ErrorKind::Full,
            SendError::TooLarge { .. } | SendError::MetadataTooLarge { .. } => ErrorKind::TooLarge,
            SendError::Closed => ErrorKind::Closed,
            SendError::InvalidName { .. } | SendError::NotJoined => ErrorKind::InvalidInput,
        };
        Self::new(kind, error)
    }
}

/// Why a [datagram](crate::Worker::send_to) was not accepted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SendToError {
    /// Too many datagrams are on their way out. Poll, and try again.
    #[error("too many datagrams are waiting to leave; poll and try again")]
    Full,
    /// The payload does not fit in one packet.
    #[error("a datagram of {len} bytes exceeds the limit of {limit}; split it or use a connection")]
    #[non_exhaustive]
    TooLarge {
        /// The payload's length.
        len: usize,
        /// As [`Worker::max_datagram_len`](crate::Worker::max_datagram_len) gives it.
        limit: usize,
    },
    /// Datagrams are not bound on the address's transport, or are no longer.
    #[error("datagrams are not bound on that transport; call `bind_datagrams`")]
    NotBound,
    /// The address is of a group that the worker is not in.
    #[error("only a member can send to a group; call `join`")]
    NotJoined,
    /// The last attempt to find the way to the address failed. It is tried anew after 5 s.
    #[error("the destination cannot be reached; check the address and the route to it")]
    Unreachable,
}

impl From<SendToError> for Error {
    fn from(error: SendToError) -> Self {
        let kind = match error {
            SendToError::Full => ErrorKind::Full,
            SendToError::TooLarge { .. } => ErrorKind::TooLarge,
            SendToError::NotBound | SendToError::NotJoined => ErrorKind::InvalidInput,
            SendToError::Unreachable => ErrorKind::Unreachable,
        };
        Self::new(kind, error)
    }
}
