//! The structures that engines share, each in a sealed memfd.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::NonNull;

use super::bell::{Bell, Sleep};
use super::ring::Ring;
use crate::mapping::{Access, Mapping};
use crate::memfd::{adopt, create};

/// Room for payloads that are neither inline nor in send memory. Only what is used is resident.
pub(super) const SPILL_LEN: usize = 1 << 20;

/// A structure that lives at the start of shared memory.
///
/// # Safety
///
/// It must consist of atomics alone, so that any bytes are a valid value and a peer may change
/// them at any time, and need no more than page alignment. If peers may only read it, they must
/// use nothing but relaxed loads.
pub(super) unsafe trait Layout: Sized {
    /// Plain bytes that follow it.
    const TAIL: usize;
    const PEERS: Access = Access::ReadWrite;
    const LEN: usize = size_of::<Self>() + Self::TAIL;
}

// SAFETY: a bell is one `AtomicU64`.
unsafe impl Layout for Bell {
    const TAIL: usize = 0;
}

// SAFETY: it is one `AtomicU64`, and peers call only `interrupt`, which is a relaxed load.
unsafe impl Layout for Sleep {
    const TAIL: usize = 0;
    const PEERS: Access = Access::ReadOnly;
}

// SAFETY: a ring is `AtomicU64`s and padding, aligned to 128 bytes.
unsafe impl Layout for Ring {
    const TAIL: usize = SPILL_LEN;
}

#[derive(Debug)]
pub(super) struct Shared<T> {
    mapping: Mapping,
    layout: PhantomData<T>,
}

impl<T: Layout> Shared<T> {
    pub fn create() -> io::Result<(OwnedFd, Self)> {
        let (file, mapping) = create(T::LEN, T::PEERS)?;
        Ok((file, Self { mapping, layout: PhantomData }))
    }

    pub fn adopt(file: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self { mapping: adopt(file, T::LEN, T::PEERS)?, layout: PhantomData })
    }

    /// The first of the `T::TAIL` bytes after the structure.
    #[inline]
    pub fn tail(&self) -> NonNull<u8> {
        // SAFETY: the mapping is `T::LEN` long.
        unsafe { self.mapping.start().add(size_of::<T>()) }
    }
}

impl<T: Layout> std::ops::Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned, long enough and alive, and `Layout` promises the
        // rest.
        unsafe { self.mapping.start().cast().as_ref() }
    }
}
