//! Why a device call failed, in one line that a person can act on.

use std::io;

/// The result of a device call.
pub type Result<T, E = DeviceError> = std::result::Result<T, E>;

/// A failed device call. It displays as "cannot ACTION: CAUSE", and a cause that the user can
/// cure ends with "; REMEDY".
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot {}: {}", .0.action, .0.cause)]
pub struct DeviceError(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    action: String,
    cause: String,
    errno: i32,
}

impl DeviceError {
    /// An error with the `errno` that a verbs call would report.
    #[cold]
    pub fn new(errno: i32, action: impl Into<String>, cause: impl Into<String>) -> Self {
        Self(Box::new(Details { action: action.into(), cause: cause.into(), errno }))
    }

    /// A failed system or library call that needs no explanation beyond the system's own.
    #[cold]
    pub fn os(action: impl Into<String>, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let errno = error.raw_os_error().unwrap_or(libc::EIO);
        let remedy = match errno {
            libc::EMFILE => "; raise `ulimit -n`",
            libc::ENFILE => "; raise `fs.file-max`",
            libc::ENOMEM => "; free some memory, or raise `ulimit -v`",
            _ => "",
        };
        Self::new(errno, action, format!("{error}{remedy}"))
    }

    /// A request that makes no sense, or not in this state.
    pub fn invalid(action: impl Into<String>, cause: impl Into<String>) -> Self {
        Self::new(libc::EINVAL, action, cause)
    }

    /// A request for something that this device does not have.
    pub fn unsupported(action: impl Into<String>, cause: impl Into<String>) -> Self {
        Self::new(libc::EOPNOTSUPP, action, cause)
    }

    /// A fault in the device itself.
    pub fn failed(action: impl Into<String>, cause: impl Into<String>) -> Self {
        Self::new(libc::EIO, action, cause)
    }

    /// A request beyond a queue's size or a resource limit.
    pub fn exhausted(action: impl Into<String>, cause: impl Into<String>) -> Self {
        Self::new(libc::ENOMEM, action, cause)
    }

    /// The `errno` that a verbs call would report.
    pub fn errno(&self) -> i32 {
        self.0.errno
    }

    /// Whether a local resource ran out.
    pub fn is_exhausted(&self) -> bool {
        self.lacks_descriptors() || matches!(self.0.errno, libc::ENOMEM | libc::ENOSPC)
    }

    /// Whether it was descriptors that ran out.
    pub fn lacks_descriptors(&self) -> bool {
        matches!(self.0.errno, libc::EMFILE | libc::ENFILE)
    }

    /// Whether the port is down, and may come up again.
    pub fn is_port_down(&self) -> bool {
        self.0.errno == libc::ENETDOWN
    }

    /// Whether the device lacks what was asked for.
    pub fn is_unsupported(&self) -> bool {
        self.0.errno == libc::EOPNOTSUPP
    }
}

/// A list post that stopped early.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct PostError {
    /// How many requests are live. The rest were not posted and will never complete.
    pub posted: usize,
    /// Why the next one was refused.
    pub cause: DeviceError,
}
