//! What can go wrong, each in one line that names the cause and, where there is one, the remedy.

use std::fmt;
use std::sync::Arc;

use verbline_transport::device::DeviceError;

/// Why an operation failed or a connection ended. It displays as one line for people.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
}

/// What an [`Error`] is about, for programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting, address or key is invalid.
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
    /// The peer's process ended, or its heartbeats stopped.
    PeerLost,
    /// The peer is alive, but took nothing for the whole stall timeout.
    Stalled,
    /// One side ended the connection without delivering what it had accepted.
    Aborted,
    /// The peer sent something that Verbline never would.
    Protocol,
    /// The device, the path through it or the operating system failed.
    Transport,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string().into() }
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

    /// A failed system call, while trying to do `action`.
    pub(crate) fn os(action: impl Into<String>, error: impl Into<std::io::Error>) -> Self {
        Self::device(DeviceError::os(action, error))
    }

    pub(crate) fn prefixed(&self, prefix: impl fmt::Display) -> Self {
        Self::new(self.kind, format_args!("{prefix}: {self}"))
    }

    /// What it is about.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Why a message was not accepted. None of it was sent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SendError {
    /// Too much is waiting for the peer. Poll, and try again at
    /// [`Event::Writable`](crate::Event::Writable).
    #[error("the connection's send backlog is full; poll until it is writable")]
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
    /// The connection has ended or is closing, or was never this worker's.
    #[error("the connection is closed")]
    Closed,
}
