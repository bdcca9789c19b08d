//! Page-aligned memory that is unmapped on drop.
//!
//! No mapping is inherited by a forked child, so a child can neither keep a peer's memory alive
//! nor make the parent's pinned pages copy-on-write.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// Whether a mapping of shared memory can be written through.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Access {
    ReadOnly,
    ReadWrite,
}

#[derive(Debug)]
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// In any other process, the range is empty or somebody else's.
    process: u32,
}

// SAFETY: a mapping belongs to the process, not a thread, and this type hands out only raw
// pointers, whose users answer for their own accesses.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed private memory. Pages become resident only when touched.
    pub(crate) fn anonymous(len: usize) -> io::Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no existing memory is replaced.
        let start = unsafe { mm::mmap_anonymous(null_mut(), len, protection, MapFlags::PRIVATE) }?;
        Self::adopt(start.cast(), len)
    }

    /// The first `len` bytes of `file`, which must be unable to shrink below that.
    pub(crate) fn shared(file: BorrowedFd<'_>, len: usize, access: Access) -> io::Result<Self> {
        let protection = match access {
            Access::ReadOnly => ProtFlags::READ,
            Access::ReadWrite => ProtFlags::READ | ProtFlags::WRITE,
        };
        // SAFETY: the kernel chooses the address, so no existing memory is replaced.
        let start = unsafe { mm::mmap(null_mut(), len, protection, MapFlags::SHARED, file, 0) }?;
        Self::adopt(start.cast(), len)
    }

    fn adopt(start: *mut u8, len: usize) -> io::Result<Self> {
        let start = NonNull::new(start).ok_or(io::ErrorKind::AddrNotAvailable)?;
        let mapping = Self { start, len, process: std::process::id() };
        // SAFETY: the range is the mapping just made, and this advice leaves its content alone.
        unsafe { mm::madvise(start.as_ptr().cast(), len, Advice::LinuxDontFork) }?;
        Ok(mapping)
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Whether this process is a forked child of the one that has the mapping.
    pub(crate) fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: this value owns the range, and pointers into it must not outlive it.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}
