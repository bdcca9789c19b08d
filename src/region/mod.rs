//! Memory that peers read and write directly, and the plain values that go with it.

mod batch;
mod descriptor;

use std::fmt;
use std::ops::{Bound, Deref, DerefMut, Range, RangeBounds};

use verbline_transport::block::{Block, Blocks, LeaseError, ReadLease, WriteLease};

pub(crate) use self::batch::Entry;
pub use self::batch::{Batch, BatchError};
pub use self::descriptor::{Access, Descriptor};
use crate::{Error, ErrorKind};

/// Memory that peers can be [granted](crate::Peer::grant), and that [batches](Batch) move bytes
/// into and out of. Clones are the same memory.
///
/// Each byte has any number of readers or one writer, whether those are guards, grants or
/// transfers. Whatever would break that rule fails at once instead of waiting.
#[derive(Clone)]
pub struct Region(Block);

impl Region {
    pub(crate) fn new(blocks: &Blocks, len: usize) -> Result<Self, Error> {
        blocks.private(len).map(Self).map_err(Error::device)
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Borrows a range for reading.
    ///
    /// # Errors
    ///
    /// [`InUse`](ErrorKind::InUse) while a guard, a peer or a transfer can write any of it, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if it is not within the region.
    pub fn read(&self, range: impl RangeBounds<usize>) -> Result<ReadGuard, Error> {
        self.lease_to_read(self.resolve(range)).map(ReadGuard)
    }

    /// Borrows a range for writing.
    ///
    /// # Errors
    ///
    /// [`InUse`](ErrorKind::InUse) while a guard, a peer or a transfer can read or write any of
    /// it, and [`InvalidInput`](ErrorKind::InvalidInput) if it is not within the region.
    pub fn write(&self, range: impl RangeBounds<usize>) -> Result<WriteGuard, Error> {
        self.lease_to_write(self.resolve(range)).map(WriteGuard)
    }

    /// Leasing checks the result. No region is as long as a bound that saturates.
    pub(crate) fn resolve(&self, range: impl RangeBounds<usize>) -> Range<usize> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        start..end
    }

    pub(crate) fn lease_to_read(&self, range: Range<usize>) -> Result<ReadLease, Error> {
        self.0.read(range).map_err(|error| refusal("read", error))
    }

    pub(crate) fn lease_to_write(&self, range: Range<usize>) -> Result<WriteLease, Error> {
        self.0.write(range).map_err(|error| refusal("write", error))
    }
}

fn refusal(verb: &str, error: LeaseError) -> Error {
    match error {
        LeaseError::OutOfRange { range, len } => Error::new(
            ErrorKind::InvalidInput,
            format_args!("cannot {verb} bytes {range:?} of a region of {len}; stay within it"),
        ),
        LeaseError::InUse(range) => Error::new(
            ErrorKind::InUse,
            format_args!(
                "cannot {verb} bytes {range:?} of the region: some are in use; drop their guard, \
                 revoke their grant or let their transfer end"
            ),
        ),
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// Bytes of a [`Region`] that nothing changes until this is dropped.
pub struct ReadGuard(ReadLease);

/// Bytes of a [`Region`] that nothing else reads or writes until this is dropped.
pub struct WriteGuard(WriteLease);

macro_rules! guard {
    ($name:ident) => {
        impl Deref for $name {
            type Target = [u8];

            fn deref(&self) -> &[u8] {
                &self.0
            }
        }

        impl AsRef<[u8]> for $name {
            fn as_ref(&self) -> &[u8] {
                self
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.0.range()).finish()
            }
        }
    };
}

guard!(ReadGuard);
guard!(WriteGuard);

impl DerefMut for WriteGuard {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl AsMut<[u8]> for WriteGuard {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}
