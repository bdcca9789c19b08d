//! Owned borrows of a block's ranges. One that is forgotten keeps its range, and its block, for good.

use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;

use bytes::Bytes;

use super::Block;

/// Why a range cannot be leased.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LeaseError {
    /// It does not lie within the block.
    #[error("bytes {range:?} do not lie within the {len} that there are")]
    OutOfRange {
        /// What was asked for.
        range: Range<usize>,
        /// The block's length.
        len: usize,
    },
    /// Part of it has a lease that excludes this one.
    #[error("some of bytes {0:?} are in use")]
    InUse(Range<usize>),
}

fn check_bounds(block: &Block, range: &Range<usize>) -> Result<(), LeaseError> {
    if range.start > range.end || range.end > block.len() {
        return Err(LeaseError::OutOfRange { range: range.clone(), len: block.len() });
    }
    Ok(())
}

fn locate(block: &Block, range: &Range<usize>) -> NonNull<[u8]> {
    // SAFETY: a lease's range was checked to lie within its block.
    NonNull::slice_from_raw_parts(unsafe { block.start().add(range.start) }, range.len())
}

/// Bytes of a block that nothing changes while this lives.
#[derive(Debug)]
pub struct ReadLease {
    block: Block,
    range: Range<usize>,
}

impl ReadLease {
    pub(super) fn take(block: &Block, range: Range<usize>) -> Result<Self, LeaseError> {
        check_bounds(block, &range)?;
        let mut leased = block.0.leased.lock();
        if leased.is_written(&range) {
            return Err(LeaseError::InUse(range));
        }
        leased.add_reader(&range);
        Ok(Self { block: block.clone(), range })
    }

    /// The block that it is of.
    pub fn block(&self) -> &Block {
        &self.block
    }

    /// Its place in the block.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// The same bytes, not copied. The lease ends with the last clone or slice.
    pub fn into_bytes(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl Deref for ReadLease {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the block is alive and initialised, no write lease overlaps this one, and peers
        // can map it only for reading.
        unsafe { locate(&self.block, &self.range).as_ref() }
    }
}

impl AsRef<[u8]> for ReadLease {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for ReadLease {
    fn drop(&mut self) {
        if !self.block.is_inherited() {
            self.block.0.leased.lock().remove_reader(&self.range);
        }
    }
}

/// The sole right to some bytes of a block.
#[derive(Debug)]
pub struct WriteLease {
    block: Block,
    range: Range<usize>,
}

impl WriteLease {
    pub(super) fn take(block: &Block, range: Range<usize>) -> Result<Self, LeaseError> {
        check_bounds(block, &range)?;
        let mut leased = block.0.leased.lock();
        if leased.is_written(&range) || leased.is_read(&range) {
            return Err(LeaseError::InUse(range));
        }
        leased.add_writer(&range);
        Ok(Self { block: block.clone(), range })
    }

    /// The block that it is of.
    pub fn block(&self) -> &Block {
        &self.block
    }

    /// Its place in the block.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// Makes its first `len` bytes a lease of their own, and keeps the rest.
    ///
    /// # Panics
    ///
    /// If it is shorter than `len`.
    pub fn split_to(&mut self, len: usize) -> Self {
        assert!(len <= self.range.len(), "a lease was split beyond its end");
        let front = self.range.start..self.range.start + len;
        let mut leased = self.block.0.leased.lock();
        leased.remove_writer(&self.range);
        self.range.start = front.end;
        leased.add_writer(&front);
        leased.add_writer(&self.range);
        Self { block: self.block.clone(), range: front }
    }

    /// Becomes a read lease, with no moment at which another writer could come between.
    pub fn freeze(mut self) -> ReadLease {
        let range = std::mem::take(&mut self.range);
        let mut leased = self.block.0.leased.lock();
        leased.remove_writer(&range);
        leased.add_reader(&range);
        ReadLease { block: self.block.clone(), range }
    }

    /// For a device, which may write there for as long as the lease is kept and not looked at.
    pub(crate) fn raw(&self) -> NonNull<[u8]> {
        locate(&self.block, &self.range)
    }
}

impl Deref for WriteLease {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the block is alive and initialised, and no other lease overlaps this one.
        unsafe { self.raw().as_ref() }
    }
}

impl DerefMut for WriteLease {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `self` is borrowed exclusively.
        unsafe { self.raw().as_mut() }
    }
}

impl AsRef<[u8]> for WriteLease {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for WriteLease {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for WriteLease {
    fn drop(&mut self) {
        if !self.block.is_inherited() {
            self.block.0.leased.lock().remove_writer(&self.range);
        }
    }
}
