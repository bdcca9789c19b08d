//! When to first look for an answer.
//!
//! A line that its reader is spinning on crosses twice: the writer must take it away before it can
//! fill it. So in a conversation each side takes its next line as soon as it has spoken, and leaves
//! the other's alone until the answer is likely to be there. That wait is learnt from whether the
//! first look succeeds, and falls to nothing when answers are slow or the program is busy anyway.

use std::hint::black_box;

/// The wait is kept in fractions of a round, which takes about a dozen cycles.
const STEPS_PER_ROUND: u32 = 16;
/// The wait settles where a third of first looks are too early. With fewer, two sides that each
/// wait for the other's wait would drive them both up.
const STEPS_AFTER_HIT: u32 = 4;
const STEPS_AFTER_MISS: u32 = 8;
const LONGEST: u32 = 96 * STEPS_PER_ROUND;
/// An answer that takes more empty polls than this is not worth waiting for blindly.
const NEAR_MISS_POLLS: u32 = 64;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Turn {
    /// Nothing has come since the last send, or no conversation is going on.
    #[default]
    Nobodys,
    Ours,
    /// We have answered, and not looked since.
    Theirs,
    /// The first look was too early, by this many polls so far.
    Overdue(u32),
}

#[derive(Default)]
pub(super) struct Pace {
    turn: Turn,
    steps: u32,
}

impl Pace {
    /// After a lone send. Returns whether it answers something.
    #[inline(always)]
    pub fn spoke(&mut self) -> bool {
        let answers = self.turn == Turn::Ours;
        self.turn = if answers { Turn::Theirs } else { Turn::Nobodys };
        answers
    }

    #[inline(always)]
    pub fn awaits_first_look(&self) -> bool {
        self.turn == Turn::Theirs
    }

    /// Waits, and returns zero. The look must depend on that, or the processor would make it early.
    #[inline(always)]
    pub fn hold_off(&self) -> usize {
        let square = |zero: usize| zero.wrapping_mul(zero);
        let round = |zero, _| square(square(square(square(zero))));
        (0..self.steps / STEPS_PER_ROUND).fold(black_box(0), round)
    }

    #[inline(always)]
    pub fn looked(&mut self, found: bool) {
        self.turn = match (self.turn, found) {
            (Turn::Theirs, true) => {
                self.steps = self.steps.saturating_sub(STEPS_AFTER_HIT);
                Turn::Ours
            }
            (Turn::Overdue(_), true) => {
                self.steps = LONGEST.min(self.steps + STEPS_AFTER_MISS);
                Turn::Ours
            }
            (_, true) => Turn::Ours,
            (Turn::Theirs, false) => Turn::Overdue(0),
            (Turn::Overdue(NEAR_MISS_POLLS), false) => {
                self.steps -= self.steps.div_ceil(8);
                Turn::Nobodys
            }
            (Turn::Overdue(polls), false) => Turn::Overdue(polls + 1),
            (turn, false) => turn,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn converse(pace: &mut Pace, empty_polls: u32) {
        pace.looked(true);
        assert!(pace.spoke() && pace.awaits_first_look());
        assert_eq!(pace.hold_off(), 0);
        (0..empty_polls).for_each(|_| pace.looked(false));
    }

    #[test]
    fn near_misses_lengthen_the_wait_up_to_a_limit_and_hits_or_slow_answers_end_it() {
        for empty_polls in [0, NEAR_MISS_POLLS + 2] {
            let mut pace = Pace::default();
            (0..1000).for_each(|_| converse(&mut pace, 1));
            assert_eq!(pace.steps, LONGEST);
            (0..1000).for_each(|_| converse(&mut pace, empty_polls));
            assert_eq!(pace.steps, 0);
        }
    }

    #[test]
    fn a_side_that_only_sends_never_waits() {
        let mut pace = Pace::default();
        converse(&mut pace, 0);
        assert!(!pace.spoke() && !pace.awaits_first_look());
    }
}
