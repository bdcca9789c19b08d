//! Control-path mail for a thread that must be able to check for it at no cost.

use std::sync::atomic::{AtomicBool, Ordering};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

/// Many writers, one reader. An empty mailbox costs its reader one load and no lock.
///
/// It neither wakes the reader nor bounds itself: each user does both in its own way.
#[derive(Debug)]
pub struct Mailbox<T> {
    has_mail: CachePadded<AtomicBool>,
    mail: Mutex<Vec<T>>,
}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self { has_mail: CachePadded::default(), mail: Mutex::default() }
    }
}

impl<T> Mailbox<T> {
    /// Adds an item after all earlier ones.
    pub fn push(&self, item: T) {
        let mut mail = self.mail.lock();
        mail.push(item);
        self.has_mail.store(true, Ordering::Release);
    }

    /// How many items wait.
    pub fn waiting(&self) -> usize {
        self.mail.lock().len()
    }

    /// Whether [`take`](Self::take) would return anything.
    #[inline]
    pub fn has_mail(&self) -> bool {
        self.has_mail.load(Ordering::Acquire)
    }

    /// Everything that waits, oldest first.
    pub fn take(&self) -> Vec<T> {
        let mut mail = self.mail.lock();
        self.has_mail.store(false, Ordering::Relaxed);
        std::mem::take(&mut mail)
    }
}
