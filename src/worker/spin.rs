//! How long the adaptive reactor spins before it sleeps.
//!
//! Spinning pays only if the peer is running on another core and answers soon. Each spin that
//! finds nothing halves the next, so a worker that shares its core, or is mostly idle, soon stops
//! wasting it. A full spin is tried now and then, in case that has changed.

use std::time::Duration;

const LONGEST: Duration = Duration::from_micros(50);
const SLEEPS_BETWEEN_TRIES: u32 = 64;

#[derive(Debug, Default)]
pub(super) struct SpinBudget {
    fruitless_spins: u32,
}

impl SpinBudget {
    pub fn get(&self) -> Duration {
        match self.fruitless_spins {
            spins if spins.is_multiple_of(SLEEPS_BETWEEN_TRIES) => LONGEST,
            spins => LONGEST / (1 << spins.min(8)),
        }
    }

    pub fn paid_off(&mut self) {
        self.fruitless_spins = 0;
    }

    pub fn ran_out(&mut self) {
        self.fruitless_spins = self.fruitless_spins.wrapping_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fruitless_spinning_dies_down_and_one_success_restores_it() {
        let mut budget = SpinBudget::default();
        let spins = [(); 1000].map(|()| {
            budget.ran_out();
            budget.get()
        });
        assert!(spins.iter().sum::<Duration>() < Duration::from_micros(2) * 1000);
        assert!(spins[500..].contains(&LONGEST));
        budget.paid_off();
        assert_eq!(budget.get(), LONGEST);
    }
}
