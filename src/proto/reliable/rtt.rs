//! The round-trip estimate, and the timeout that follows from it.
//!
//! One transmission is timed at once. An answer to a later probe says nothing about it, so the
//! timeout then stays backed off until a clean sample arrives (Karn's rule).

use std::time::{Duration, Instant};

use super::receiver::ACK_DELAY;
use super::sender::Serial;

/// Assumed until the first sample. A guess that is too low only costs a few probes.
const INITIAL_RTT: Duration = Duration::from_micros(250);

/// Allows for the longest ACK delay, and as much again for a peer that is late to its timer.
const TIMEOUT_MARGIN: Duration = ACK_DELAY.saturating_mul(4);

pub(super) const MAX_TIMEOUT: Duration = Duration::from_millis(250);

/// Doubles even the shortest timeout past `MAX_TIMEOUT`.
const MAX_BACKOFF: u8 = 12;

/// On a round trip this short the clock is a real cost, so only some sends are timed.
const SHORT_RTT: Duration = Duration::from_micros(20);
const SENDS_BETWEEN_SHORT_SAMPLES: u8 = 31;

struct Sample {
    serial: Serial,
    sent: Instant,
    /// The first probe sent after it.
    probe: Option<Serial>,
}

pub(super) struct Rtt {
    smoothed: Duration,
    deviation: Duration,
    measured: bool,
    backoff: u8,
    sends_to_skip: u8,
    sample: Option<Sample>,
}

impl Rtt {
    pub(super) fn new() -> Self {
        Self {
            smoothed: INITIAL_RTT,
            deviation: INITIAL_RTT / 2,
            measured: false,
            backoff: 0,
            sends_to_skip: 0,
            sample: None,
        }
    }

    pub(super) fn timeout(&self) -> Duration {
        let spread = (self.deviation * 4).max(self.smoothed / 2);
        ((self.smoothed + spread + TIMEOUT_MARGIN) * (1 << self.backoff)).min(MAX_TIMEOUT)
    }

    /// How long an overtaken packet may take to turn up.
    pub(super) fn reordering_allowance(&self) -> Duration {
        self.smoothed / 4
    }

    pub(super) fn back_off(&mut self) {
        self.backoff = (self.backoff + 1).min(MAX_BACKOFF);
        self.sends_to_skip = 0;
    }

    #[inline]
    pub(super) fn on_send(&mut self, serial: Serial, now: &impl Fn() -> Instant) {
        if self.sends_to_skip > 0 {
            self.sends_to_skip -= 1;
        } else if self.sample.is_none() {
            self.sample = Some(Sample { serial, sent: now(), probe: None });
        }
    }

    pub(super) fn on_probe(&mut self, serial: Serial) {
        if let Some(sample) = &mut self.sample {
            sample.probe.get_or_insert(serial);
        }
    }

    /// Nothing is in flight, so a sample left open would measure idle time.
    #[inline]
    pub(super) fn on_idle(&mut self) {
        self.sample = None;
    }

    /// Returns whether the estimate changed.
    #[inline(always)]
    pub(super) fn on_echo(&mut self, echo: Serial, now: &impl Fn() -> Instant) -> bool {
        match self.sample.take_if(|sample| sample.serial <= echo) {
            Some(sample) if sample.probe.is_none_or(|probe| echo < probe) => {
                self.update(now().saturating_duration_since(sample.sent).min(MAX_TIMEOUT));
                true
            }
            _ => false,
        }
    }

    #[inline(never)]
    fn update(&mut self, rtt: Duration) {
        if self.measured {
            self.deviation = (self.deviation * 3 + self.smoothed.abs_diff(rtt)) / 4;
            self.smoothed = (self.smoothed * 7 + rtt) / 8;
        } else {
            (self.smoothed, self.deviation, self.measured) = (rtt, rtt / 2, true);
        }
        self.backoff = 0;
        if rtt < SHORT_RTT {
            self.sends_to_skip = SENDS_BETWEEN_SHORT_SAMPLES;
        }
    }
}
