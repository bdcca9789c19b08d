//! Registered buffers of one size, and loans of them.
//!
//! A loan is a bare pointer, to keep reference counts off the data path. That is sound because a
//! buffer has one loan at most, and a pool that is dropped with a loan out leaks its memory.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use super::budget::Charge;
use super::supplier::Supplier;
use crate::device::{LocalKey, Memory, Purpose, Result, Span};
use crate::unusually;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct BufferIndex(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    Pool,
    Borrower,
    Device,
}

struct Buffer {
    start: NonNull<u8>,
    key: LocalKey,
    holder: Holder,
}

/// The sole right to one buffer's bytes.
#[derive(Debug)]
pub(super) struct Loan {
    start: NonNull<u8>,
    len: u32,
    index: BufferIndex,
    pool: u64,
}

// SAFETY: a loan is an exclusive borrow of plain bytes.
unsafe impl Send for Loan {}

impl Loan {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the memory was zeroed when allocated and outlives the loan, and neither the
        // device nor another loan has this buffer.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len as usize) }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `bytes`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len as usize) }
    }
}

pub(super) struct Pool {
    id: u64,
    purpose: Purpose,
    buffer_len: u32,
    buffers: Vec<Buffer>,
    slabs: Vec<(Box<dyn Memory>, Charge)>,
}

// SAFETY: the pointers lead into `slabs`, which moves with the pool.
unsafe impl Send for Pool {}

impl Pool {
    pub fn new(purpose: Purpose, buffer_len: usize) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self { id, purpose, buffer_len: buffer_len as u32, buffers: Vec::new(), slabs: Vec::new() }
    }

    pub fn len(&self) -> u32 {
        self.buffers.len() as u32
    }

    pub fn count(&self, holder: Holder) -> usize {
        self.buffers.iter().filter(|buffer| buffer.holder == holder).count()
    }

    pub fn registrations(&self) -> impl Iterator<Item = (Purpose, LocalKey, usize)> {
        self.slabs.iter().map(|(memory, _)| (self.purpose, memory.key(), memory.bytes().len()))
    }

    /// Registers `count` more buffers and returns them.
    pub fn grow(
        &mut self,
        count: u32,
        supplier: &Supplier,
    ) -> Result<impl DoubleEndedIterator<Item = BufferIndex> + use<>> {
        let (first, buffer_len) = (self.len(), self.buffer_len as usize);
        let (memory, charge) =
            supplier.allocate(count as usize * buffer_len, self.purpose, first == 0)?;
        let (base, key) = (memory.bytes().cast::<u8>(), memory.key());
        self.buffers.extend((0..count as usize).map(|nth| {
            // SAFETY: the memory is `count` buffers long.
            let start = unsafe { base.add(nth * buffer_len) };
            Buffer { start, key, holder: Holder::Pool }
        }));
        self.slabs.push((memory, charge));
        Ok((first..first + count).map(BufferIndex))
    }

    /// `None` unless `from` holds such a buffer: a completion's index may be anything.
    #[inline(always)]
    pub fn lend(&mut self, index: BufferIndex, from: Holder) -> Option<Loan> {
        debug_assert_ne!(from, Holder::Borrower);
        let buffer = match self.buffers.get_mut(index.0 as usize) {
            Some(buffer) if buffer.holder == from => buffer,
            _ => return unusually(None),
        };
        buffer.holder = Holder::Borrower;
        Some(Loan { start: buffer.start, len: self.buffer_len, index, pool: self.id })
    }

    /// Ends a loan, and returns the buffer as a request would name it.
    #[inline]
    pub fn take_back(&mut self, loan: Loan, to: Holder) -> (BufferIndex, Span) {
        assert!(loan.pool == self.id, "a buffer was returned to another queue");
        (loan.index, self.hand_over(loan.index, to))
    }

    /// Moves a buffer that is not on loan.
    #[inline]
    pub fn hand_over(&mut self, index: BufferIndex, to: Holder) -> Span {
        let buffer = &mut self.buffers[index.0 as usize];
        buffer.holder = to;
        Span { start: buffer.start.as_ptr(), len: self.buffer_len, key: buffer.key }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.count(Holder::Borrower) > 0 {
            std::mem::forget(std::mem::take(&mut self.slabs));
        }
    }
}
