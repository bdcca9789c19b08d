//! A timeout that leaves out the time for which this process itself stood still.

use std::time::{Duration, Instant};

const LOOKS_PER_TIMEOUT: u32 = 5;

/// It must be looked at five times to run out, and a late look counts as one that was on time. So
/// a node that wakes from a pause gives its peers the chance to be heard.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patience {
    left: Duration,
    interval: Duration,
    last_look: Instant,
}

impl Patience {
    pub fn new(timeout: Duration, now: Instant) -> Self {
        Self { left: timeout, interval: timeout / LOOKS_PER_TIMEOUT, last_look: now }
    }

    pub fn has_run_out(&mut self, now: Instant) -> bool {
        let passed = now.saturating_duration_since(std::mem::replace(&mut self.last_look, now));
        self.left = self.left.saturating_sub(passed.min(self.interval));
        self.left.is_zero()
    }

    /// How long after the last look the next is due.
    pub fn next_look(&self) -> Duration {
        self.left.min(self.interval)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When five seconds of patience end, if the first look is `late`.
    fn end(late: Duration) -> Duration {
        let start = Instant::now();
        let mut patience = Patience::new(Duration::from_secs(5), start);
        let mut now = start + patience.next_look() + late;
        while !patience.has_run_out(now) {
            now += patience.next_look();
        }
        now - start
    }

    #[test]
    fn a_pause_of_our_own_is_added_to_the_timeout() {
        assert_eq!(end(Duration::ZERO), Duration::from_secs(5));
        assert_eq!(end(Duration::from_secs(3600)), Duration::from_secs(3605));
    }
}
