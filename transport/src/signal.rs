//! A descriptor that one thread makes readable to wake another.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};

/// Readable from [`raise`](Self::raise) until [`clear`](Self::clear).
#[derive(Debug)]
pub struct Signal(OwnedFd);

impl Signal {
    /// A signal that is not raised.
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Fails unless `count` descriptors can be opened. Another thread may still take them next.
    pub fn check_room_for(count: usize) -> io::Result<()> {
        (0..count).map(|_| Self::new()).collect::<io::Result<Vec<_>>>().map(drop)
    }

    /// Makes the descriptor readable.
    pub fn raise(&self) {
        // The only possible failure is a full counter, which is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Call before looking for the work that it announces, or a raise in between is lost.
    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
