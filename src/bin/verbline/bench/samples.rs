//! Collects times at the cost of one increment each, and makes a histogram of them afterwards.

use hdrhistogram::Histogram;

/// Times below this many nanoseconds have a counter each. Beside a longer one, recording is cheap.
const SHORT: usize = 1 << 16;
const HOUR: u64 = 3600 * 1_000_000_000;

pub struct Samples {
    short: Box<[u64; SHORT]>,
    long: Histogram<u64>,
}

impl Samples {
    pub fn new() -> Self {
        Self {
            short: vec![0; SHORT].try_into().expect("it has that length"),
            long: Histogram::new_with_max(HOUR, 3).expect("the bounds are valid"),
        }
    }

    /// Also touches every counter, so that none takes a page fault later.
    pub fn clear(&mut self) {
        self.short.fill(0);
        self.long.reset();
    }

    #[inline(always)]
    pub fn record(&mut self, nanos: u64) {
        match self.short.get_mut(nanos as usize) {
            Some(count) => *count += 1,
            None => self.record_long(nanos),
        }
    }

    #[cold]
    fn record_long(&mut self, nanos: u64) {
        self.long.saturating_record(nanos);
    }

    pub fn into_histogram(mut self) -> Histogram<u64> {
        for (nanos, &count) in (0..).zip(self.short.iter()).filter(|(_, count)| **count > 0) {
            self.long.saturating_record_n(nanos, count);
        }
        self.long
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_histogram_is_the_one_that_recording_each_sample_would_give() {
        let (mut samples, mut expected) = (Samples::new(), Samples::new().long);
        for nanos in [0, 95, 95, SHORT as u64 - 1, SHORT as u64, 1 << 30, u64::MAX] {
            samples.record(nanos);
            expected.saturating_record(nanos);
        }
        let histogram = samples.into_histogram();
        assert_eq!((histogram.len(), histogram.min()), (7, 0));
        assert_eq!(histogram, expected);
    }
}
