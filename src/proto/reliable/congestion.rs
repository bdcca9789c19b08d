//! The congestion window: additive increase and multiplicative decrease, in packets.

use super::WINDOW;
use super::sender::Serial;

const INITIAL: usize = 16;
const MINIMUM: usize = 2;

/// A small window grows by one packet per this many, not per round trip. Otherwise many senders
/// with a few packets each would overshoot a shared buffer by a large part of its size.
const SLOWEST_STEP: usize = 8;

pub(super) struct Congestion {
    window: usize,
    /// Below this the window doubles each round trip.
    threshold: usize,
    delivered_since_step: usize,
    /// The last transmission before the latest cut. Losses up to it belong to that cut.
    cut_at: Serial,
    /// The window before that cut, less the packets lost from it.
    survivors: usize,
}

impl Congestion {
    pub(super) fn new() -> Self {
        Self {
            window: INITIAL,
            threshold: WINDOW,
            delivered_since_step: 0,
            cut_at: Serial::NONE,
            survivors: 0,
        }
    }

    #[inline]
    pub(super) fn window(&self) -> usize {
        self.window
    }

    /// Whether `in_network` packets come close enough to the window to test it.
    #[inline]
    pub(super) fn is_pressed(&self, in_network: usize) -> bool {
        in_network * 2 > self.window
    }

    /// Counts packets that left a pressed window, by an ACK that echoes `echo`.
    pub(super) fn on_delivered(&mut self, packets: usize, echo: Serial) {
        if echo <= self.cut_at {
            return;
        }
        if self.window < self.threshold {
            self.window = (self.window + packets).min(self.threshold);
            return;
        }
        self.delivered_since_step += packets;
        let step = self.window.max(SLOWEST_STEP);
        if self.delivered_since_step >= step {
            self.delivered_since_step -= step;
            self.window = (self.window + 1).min(WINDOW);
        }
    }

    /// A stray loss takes a quarter of the window. Heavy loss leaves only what got through.
    pub(super) fn on_lost(&mut self, lost: Serial, latest: Serial) {
        if lost > self.cut_at {
            self.cut_at = latest;
            self.survivors = self.window;
            self.threshold = (self.window * 3 / 4).max(MINIMUM);
            self.delivered_since_step = 0;
        }
        self.survivors = self.survivors.saturating_sub(1);
        self.window = self.survivors.clamp(MINIMUM, self.threshold);
    }
}
