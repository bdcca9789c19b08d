//! A timer that can be pushed back without reading the clock.

use std::time::{Duration, Instant};

/// Fires between one and two periods after it was last postponed.
#[derive(Default)]
pub(super) struct Timer {
    deadline: Option<Instant>,
    postponed: bool,
    /// The caller has been given this deadline, and will call back by then.
    taken: bool,
}

impl Timer {
    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub(super) fn set(&mut self, deadline: Instant) {
        *self = Self { deadline: Some(deadline), postponed: false, taken: false };
    }

    #[inline]
    pub(super) fn is_taken(&self) -> bool {
        self.taken
    }

    pub(super) fn mark_taken(&mut self) {
        self.taken = self.deadline.is_some();
    }

    pub(super) fn give_again(&mut self) {
        self.taken = false;
    }

    /// Makes the next expiry start another period instead of firing.
    #[inline]
    pub(super) fn postpone(&mut self) {
        self.postponed = true;
    }

    /// Whether the timer fires. Once it expires it starts over, whether it fires or not.
    pub(super) fn fires(&mut self, now: Instant, period: Duration) -> bool {
        if self.deadline.is_none_or(|deadline| now < deadline) {
            return false;
        }
        let fires = !self.postponed;
        self.set(now + period);
        fires
    }
}
