//! Measured time, in nanoseconds, and the schedule of `--rate`.

const NANOS_PER_SEC: u128 = 1_000_000_000;

/// Reads the CPU's cycle counter where that is steady. Time passes only between `resume` and
/// `pause`, so what is done in between costs the result nothing and makes no message late.
pub struct Stopwatch {
    clock: quanta::Clock,
    resumed_at: u64,
    elapsed: u64,
}

impl Stopwatch {
    pub fn new() -> Self {
        Self { clock: quanta::Clock::new(), resumed_at: 0, elapsed: 0 }
    }

    pub fn resume(&mut self) {
        self.resumed_at = self.clock.raw();
    }

    #[inline(always)]
    pub fn now(&self) -> u64 {
        self.elapsed + self.clock.delta_as_nanos(self.resumed_at, self.clock.raw())
    }

    pub fn pause(&mut self) {
        self.elapsed = self.now();
    }

    /// The time at the latest pause.
    pub fn elapsed(&self) -> u64 {
        self.elapsed
    }
}

/// When each message is due, however late those before it were.
#[derive(Clone, Copy)]
pub struct Schedule {
    pub per_sec: u64,
}

impl Schedule {
    /// The first is due after one interval, so that N messages take N intervals.
    pub fn due(self, index: u64) -> u64 {
        let nanos = ((u128::from(index) + 1) * NANOS_PER_SEC).div_ceil(self.per_sec.into());
        nanos.try_into().unwrap_or(u64::MAX)
    }

    pub fn count_due(self, now: u64) -> u64 {
        (u128::from(now) * u128::from(self.per_sec) / NANOS_PER_SEC) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_released_exactly_when_it_is_due() {
        for per_sec in [1, 3, 7_000, 999_999_937] {
            let schedule = Schedule { per_sec };
            for index in [0, 1, 2, 1_000_003] {
                assert_eq!(schedule.count_due(schedule.due(index) - 1), index);
                assert_eq!(schedule.count_due(schedule.due(index)), index + 1);
            }
            assert_eq!(schedule.due(per_sec - 1), 1_000_000_000);
        }
    }
}
