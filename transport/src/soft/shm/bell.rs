//! The one word through which all of an engine's peers get its attention.
//!
//! An engine polls only the rings that were busy lately. A writer whose ring is dormant sets the
//! bit of that ring's class here, and any writer that finds the engine asleep wakes it. Peers can
//! write the word, so it is only ever a hint about where to look.

use super::atomic::{AtomicU64, Ordering, fence};

const ASLEEP: u64 = 1 << 63;
const CLASSES: u64 = (1 << Class::COUNT) - 1;
/// The bits between count sleeps, so that a slow peer cannot end a later one without a wake-up.
const SLEEPS: u64 = !(ASLEEP | CLASSES);

/// Rings that share one bit of the bell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Class(u32);

impl Class {
    pub const COUNT: usize = 40;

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
    /// For a peer that has published something and then fenced. If the owner is asleep, calls
    /// `wake`, which returns whether it got through. Other peers are spared the call only after
    /// that, so one that is stopped half-way silences nobody.
    #[inline]
    pub fn ring(&self, dormant: Option<Class>, wake: impl FnOnce() -> bool) {
        let word = match dormant {
            Some(class) => self.0.fetch_or(1 << class.0, Ordering::AcqRel),
            None => self.0.load(Ordering::Relaxed),
        };
        if word & ASLEEP != 0 && wake() {
            // One attempt: it only saves others a system call, and a peer could fail it for ever.
            let seen = self.0.load(Ordering::Relaxed);
            if seen & !CLASSES == word & !CLASSES {
                let _ = self.0.compare_exchange(
                    seen,
                    seen & !ASLEEP,
                    Ordering::AcqRel,
                    Ordering::Relaxed,
                );
            }
        }
    }

    /// The classes that have rung since the last call, for [`Class::rang_in`].
    #[inline]
    pub fn answer(&self) -> u64 {
        if self.0.load(Ordering::Relaxed) & CLASSES == 0 {
            return 0;
        }
        self.0.fetch_and(!CLASSES, Ordering::AcqRel) & CLASSES
    }

    /// Returns false if a class has rung. Otherwise the owner may sleep once it has checked,
    /// after this call, everything that it polls. `sleeps` must differ from recent calls'.
    pub fn fall_asleep(&self, sleeps: u64) -> bool {
        let word = self.0.fetch_or(ASLEEP | sleeps << Class::COUNT & SLEEPS, Ordering::AcqRel);
        fence(Ordering::SeqCst);
        word & CLASSES == 0
    }

    pub fn wake_up(&self) {
        self.0.fetch_and(CLASSES, Ordering::AcqRel);
    }
}
