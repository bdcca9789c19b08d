//! The one word through which all of an engine's peers get its attention.
//!
//! An engine polls only the rings that were busy lately. A writer whose ring is dormant sets the
//! bit of that ring's class here, and any writer that finds the engine asleep wakes it. Peers can
//! write the word, so it is only ever a hint about where to look.

use super::atomic::{AtomicU64, Ordering, fence};

const ASLEEP: u64 = 1 << 63;

/// Rings that share one bit of the bell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Class(u32);

impl Class {
    pub const COUNT: usize = 63;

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
    /// For a peer that has published something and then fenced. Returns whether it must wake
    /// the owner; of all the peers that ring, only one is told to.
    #[inline]
    pub fn ring(&self, dormant: Option<Class>) -> bool {
        let word = match dormant {
            Some(class) => self.0.fetch_or(1 << class.0, Ordering::AcqRel),
            None => self.0.load(Ordering::Relaxed),
        };
        word & ASLEEP != 0 && self.0.fetch_and(!ASLEEP, Ordering::AcqRel) & ASLEEP != 0
    }

    /// The classes that have rung since the last call, for [`Class::rang_in`].
    #[inline]
    pub fn answer(&self) -> u64 {
        if self.0.load(Ordering::Relaxed) & !ASLEEP == 0 {
            return 0;
        }
        self.0.fetch_and(ASLEEP, Ordering::AcqRel) & !ASLEEP
    }

    /// Returns false if a class has rung. Otherwise the owner may sleep once it has checked,
    /// after this call, everything that it polls.
    pub fn fall_asleep(&self) -> bool {
        let word = self.0.fetch_or(ASLEEP, Ordering::AcqRel);
        fence(Ordering::SeqCst);
        word & !ASLEEP == 0
    }

    pub fn wake_up(&self) {
        self.0.fetch_and(!ASLEEP, Ordering::AcqRel);
    }
}
