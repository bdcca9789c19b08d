//! A list of reads and writes, and what became of them.

use std::ops::{Range, RangeBounds};
use std::time::Duration;

use bytes::Bytes;

use super::{Access, Descriptor, Region};
use crate::Error;

/// Reads and writes between local [regions](Region) and one peer's [descriptors](Descriptor), for
/// [`Peer::transfer`](crate::Peer::transfer) or [`Worker::transfer`](crate::Worker::transfer).
///
/// Its entries can have any length. They run in no promised order, and each succeeds or fails by
/// itself. Building one checks nothing and borrows nothing.
#[derive(Clone, Debug, Default)]
#[must_use = "it does nothing until it is given to `transfer`"]
pub struct Batch {
    pub(crate) entries: Vec<Entry>,
    pub(crate) notice: Option<Bytes>,
    pub(crate) timeout: Option<Duration>,
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    /// To the peer's memory.
    pub access: Access,
    pub region: Region,
    pub range: Range<usize>,
    pub descriptor: Descriptor,
    pub offset: usize,
}

impl Batch {
    /// One with no entries.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an entry that fills `range` of `region` from the peer's memory, starting `offset`
    /// bytes into what `from` covers.
    pub fn read(
        self,
        region: &Region,
        range: impl RangeBounds<usize>,
        from: &Descriptor,
        offset: usize,
    ) -> Self {
        self.with(Access::Read, region, region.resolve(range), *from, offset)
    }

    /// Adds an entry that copies `range` of `region` to the peer's memory, starting `offset`
    /// bytes into what `to` covers.
    pub fn write(
        self,
        region: &Region,
        range: impl RangeBounds<usize>,
        to: &Descriptor,
        offset: usize,
    ) -> Self {
        self.with(Access::Write, region, region.resolve(range), *to, offset)
    }

    /// Gives the peer's program up to 200 bytes once every entry has succeeded, and never if one
    /// has not. The batch then succeeds only when the peer has taken them.
    pub fn notice(mut self, notice: impl Into<Bytes>) -> Self {
        self.notice = Some(notice.into());
        self
    }

    /// Fails whatever is unfinished after this long. The default is the
    /// [call timeout](crate::Builder::call_timeout).
    ///
    /// Local bytes that a device still has stay [in use](crate::ErrorKind::InUse) until it has
    /// finished with them or the connection has ended.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    fn with(
        mut self,
        access: Access,
        region: &Region,
        range: Range<usize>,
        descriptor: Descriptor,
        offset: usize,
    ) -> Self {
        self.entries.push(Entry { access, region: region.clone(), range, descriptor, offset });
        self
    }
}

/// Some of a [`Batch`] failed. It displays as its first failure, and converts to that.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{first}")]
pub struct BatchError {
    pub(crate) first: Error,
    pub(crate) entries: Vec<Result<(), Error>>,
}

impl BatchError {
    /// The first failure. If every entry succeeded, it is the notice's.
    pub fn error(&self) -> &Error {
        &self.first
    }

    /// Each entry's result, in the order in which they were added. One that failed has moved no
    /// byte if its outcome is [`NotSent`](crate::Outcome::NotSent), and otherwise may have moved any.
    pub fn entries(&self) -> &[Result<(), Error>] {
        &self.entries
    }
}

impl From<BatchError> for Error {
    fn from(error: BatchError) -> Self {
        error.first
    }
}
