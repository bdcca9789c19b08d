//! Why a QP takes no more sends.

use std::fmt;

use crate::device::Status;

/// Why a QP failed. It displays as a phrase for people.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum QpFailure {
    /// One of its requests completed so.
    Completed(Status),
    /// Anything else.
    Other(Box<str>),
}

impl QpFailure {
    /// One that no completion has explained.
    pub fn other(why: impl ToString) -> Self {
        Self::Other(why.to_string().into())
    }

    /// Whether a link could not be made for want of descriptors or mappings.
    pub fn is_exhausted(&self) -> bool {
        matches!(self, Self::Completed(Status::EXHAUSTED))
    }
}

impl fmt::Display for QpFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Completed(status) => status.fmt(f),
            Self::Other(why) => why.fmt(f),
        }
    }
}
