//! Random choices.

use std::time::Duration;

use fastrand::Rng;

pub trait Chance {
    fn one_in(&mut self, times: u32) -> bool;
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T;
    fn weighted<T: Copy>(&mut self, choices: &[(u32, T)]) -> T;
    /// From less than a round trip to many, and far short of any timeout.
    fn moment(&mut self) -> Duration;
}

impl Chance for Rng {
    fn one_in(&mut self, times: u32) -> bool {
        self.u32(..times) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.usize(..choices.len())]
    }

    fn weighted<T: Copy>(&mut self, choices: &[(u32, T)]) -> T {
        let mut left = self.u32(..choices.iter().map(|(weight, _)| weight).sum::<u32>());
        for &(weight, choice) in choices {
            match left.checked_sub(weight) {
                Some(rest) => left = rest,
                None => return choice,
            }
        }
        unreachable!("the draw is below the sum of the weights")
    }

    fn moment(&mut self) -> Duration {
        let most = self.pick(&[20, 300, 300, 20_000]);
        Duration::from_micros(self.u64(..most))
    }
}
