//! Which ranges of a block are leased: a reader-writer lock that never waits.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

/// Empty ranges conflict with nothing, and are not recorded.
#[derive(Default)]
pub(super) struct Ranges {
    /// Ends by starts. They are disjoint.
    written: BTreeMap<usize, usize>,
    /// How many leases there are of each start and end.
    read: BTreeMap<(usize, usize), u64>,
}

impl Ranges {
    pub fn is_written(&self, range: &Range<usize>) -> bool {
        let last = self.written.range(..range.end).next_back();
        !range.is_empty() && last.is_some_and(|(_, &end)| end > range.start)
    }

    pub fn is_read(&self, range: &Range<usize>) -> bool {
        let mut earlier = self.read.range(..(range.end, 0)).rev();
        !range.is_empty() && earlier.any(|(&(_, end), _)| end > range.start)
    }

    pub fn add_writer(&mut self, range: &Range<usize>) {
        if !range.is_empty() {
            self.written.insert(range.start, range.end);
        }
    }

    pub fn remove_writer(&mut self, range: &Range<usize>) {
        if !range.is_empty() {
            self.written.remove(&range.start);
        }
    }

    pub fn add_reader(&mut self, range: &Range<usize>) {
        if !range.is_empty() {
            *self.read.entry((range.start, range.end)).or_default() += 1;
        }
    }

    pub fn remove_reader(&mut self, range: &Range<usize>) {
        if let Entry::Occupied(mut count) = self.read.entry((range.start, range.end)) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
