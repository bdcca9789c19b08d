//! How often each thing has happened, which shows that the runs do what they claim.

use std::collections::BTreeMap;
use std::fmt;

#[derive(Default, PartialEq)]
pub struct Tally(BTreeMap<String, u64>);

impl Tally {
    pub fn count(&mut self, what: impl fmt::Display) {
        self.add(what, 1);
    }

    pub fn add(&mut self, what: impl fmt::Display, times: u64) {
        *self.0.entry(what.to_string()).or_default() += times;
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(what, times)| self.add(what, times));
    }

    pub fn has(&self, what: &str) -> bool {
        self.0.get(what).is_some_and(|&times| times > 0)
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(what, times)| writeln!(f, "{times:>10}  {what}"))
    }
}
