//! The two words through which an engine's peers get its attention.
//!
//! An engine polls only the rings that were busy lately. A writer whose ring is dormant sets the
//! bit of that ring's class in the bell, and any writer that finds the engine asleep wakes it.
//! Every peer can write the bell, so it is only a hint about where to look. None can write the word
//! that says whether the engine sleeps, so none can make it miss another's wake-up.

use super::atomic::{AtomicU64, Ordering, fence};

/// Rings that share one bit of the bell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Class(u32);

impl Class {
    pub const COUNT: usize = u64::BITS as usize;

    pub fn of(number: u64) -> Self {
        Self((number % Self::COUNT as u64) as u32)
    }

    pub fn index(self) -> usize {
        self.0 as usize
    }

    pub fn rang_in(self, rung: u64) -> bool {
        rung & 1 << self.0 != 0
    }
}

#[derive(Debug, Default)]
#[repr(transparent)]
pub(super) struct Bell(AtomicU64);

impl Bell {
    /// For a peer that has published something, before it looks whether the owner sleeps.
    #[inline]
    pub fn ring(&self, class: Class) {
        self.0.fetch_or(1 << class.0, Ordering::AcqRel);
    }

    /// The classes that have rung since the last call, for [`Class::rang_in`].
    #[inline]
    pub fn answer(&self) -> u64 {
        if self.0.load(Ordering::Relaxed) == 0 {
            return 0;
        }
        self.0.swap(0, Ordering::AcqRel)
    }

    /// For an owner whose sleep has begun. It writes, so that whoever rings later sees that sleep.
    pub fn is_quiet(&self) -> bool {
        self.0.fetch_or(0, Ordering::AcqRel) == 0
    }
}

/// Tells one sleep from every other of its device's engines. Zero is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct SleepNumber(pub u64);

/// The sleep that an engine is in, which its peers map read-only.
#[derive(Debug, Default)]
#[repr(transparent)]
pub(super) struct Sleep(AtomicU64);

impl Sleep {
    /// For a peer that has published something and then fenced. Calls `wake`, which returns whether
    /// it got through, unless the owner is awake or this sleep has been `ended` already.
    #[inline(always)]
    pub fn interrupt(&self, ended: &mut SleepNumber, wake: impl FnOnce() -> bool) -> bool {
        let sleep = self.0.load(Ordering::Relaxed);
        let woken = sleep != 0 && sleep != ended.0 && wake();
        if woken {
            ended.0 = sleep;
        }
        woken
    }

    /// The owner may sleep once it has checked, after this call, its bell and all that it polls.
    pub fn begin(&self, number: SleepNumber) {
        self.0.store(number.0, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    pub fn end(&self) {
        self.0.store(0, Ordering::Relaxed);
    }
}
