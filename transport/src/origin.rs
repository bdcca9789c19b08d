//! Telling a forked child from its parent without a system call.
//!
//! A child has none of its parent's other threads, so a lock that one of them held at the fork is
//! held for ever. A drop that takes a lock asks here first. What would be unsound in a child checks
//! the process id instead, which also sees a fork that bypassed libc.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

/// Greater in a child than in any of its ancestors.
static FORKS: AtomicU32 = AtomicU32::new(0);
/// Not a `Once`, which a fork could catch half done. Counting a fork twice does no harm.
static IS_COUNTING: AtomicBool = AtomicBool::new(false);

/// The process that made something.
#[derive(Clone, Copy, Debug)]
pub struct Origin(u32);

impl Origin {
    /// This process.
    #[inline]
    pub fn here() -> Self {
        if !IS_COUNTING.load(Ordering::Acquire) {
            start_counting();
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this process is a forked child of that one.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

#[cold]
fn start_counting() {
    extern "C" fn count() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the handler only changes an atomic, which a child may do.
    if unsafe { libc::pthread_atfork(None, None, Some(count)) } == 0 {
        IS_COUNTING.store(true, Ordering::Release);
    }
}
