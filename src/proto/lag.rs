//! Publications that wait for a subscriber, and what gives way when there are too many.
//!
//! Whatever goes in comes out, as itself or counted in a gap.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use bytes::Bytes;

use crate::Lag;
use crate::wire::name::Name;

/// What an entry costs beyond its payload, so that empty ones are bounded too.
pub(crate) const ENTRY_COST: usize = 64;
/// Losses on further topics are counted together.
const MOST_TOPICS_WITH_LOSSES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    Publication { topic: Name, sequence: u64, payload: Bytes },
    Gap { topic: Option<Name>, missing: u64 },
}

impl Entry {
    fn cost(&self) -> usize {
        match self {
            Self::Publication { payload, .. } => ENTRY_COST + payload.len(),
            Self::Gap { .. } => ENTRY_COST,
        }
    }

    /// How many publications it stands for.
    pub fn count(&self) -> u64 {
        match self {
            Self::Publication { .. } => 1,
            Self::Gap { missing, .. } => *missing,
        }
    }
}

#[derive(Debug)]
pub(crate) struct LagQueue {
    pub lag: Lag,
    limit: usize,
    entries: VecDeque<Entry>,
    cost: usize,
    /// How many entries have left the front.
    departed: u64,
    /// Older than all that waits on their topics, so they are reported first.
    losses: BTreeMap<Option<Name>, u64>,
    /// Under [`Lag::KeepLatest`], the place of each topic's entry.
    latest: BTreeMap<Name, u64>,
    /// Gaps, and then as many entries, which can no longer be lost. Without those, a reader that is
    /// slower than the publisher would find a new gap at every turn, and never a message.
    promised: VecDeque<Entry>,
    /// The places that those entries had.
    promised_places: Range<u64>,
}

impl LagQueue {
    pub fn new(lag: Lag, limit: usize) -> Self {
        let (entries, losses, latest, promised, promised_places) = Default::default();
        Self {
            lag,
            limit,
            entries,
            cost: 0,
            departed: 0,
            losses,
            latest,
            promised,
            promised_places,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.losses.is_empty() && self.promised.is_empty()
    }

    /// Under the policies that drop nothing, the caller must now wait or evict.
    pub fn is_full(&self) -> bool {
        self.cost >= self.limit
    }

    pub fn is_half_empty(&self) -> bool {
        self.cost <= self.limit / 2
    }

    pub fn has_losses(&self) -> bool {
        !self.losses.is_empty()
    }

    pub fn push(&mut self, entry: Entry) {
        let end = self.end();
        self.cost += entry.cost();
        match (self.lag, &entry) {
            (Lag::KeepLatest, Entry::Gap { .. }) => self.lose(entry),
            (Lag::KeepLatest, Entry::Publication { topic, .. }) => {
                let place = *self.latest.entry(topic.clone()).or_insert(end) - self.departed;
                match self.entries.get_mut(place as usize) {
                    Some(older) => {
                        let older = std::mem::replace(older, entry);
                        self.lose(older);
                    }
                    None => self.entries.push_back(entry),
                }
            }
            _ => self.entries.push_back(entry),
        }
        if matches!(self.lag, Lag::DropOldest | Lag::KeepLatest) {
            while self.cost > self.limit
                && self.entries.len() > 1
                && let Some(oldest) = self.take_front()
            {
                self.lose(oldest);
            }
        }
    }

    pub fn pop(&mut self) -> Option<Entry> {
        if self.promised.is_empty() && self.has_losses() {
            self.promise();
        }
        self.promised.pop_front().or_else(|| self.pop_entry())
    }

    fn pop_entry(&mut self) -> Option<Entry> {
        self.take_front().inspect(|entry| self.cost -= entry.cost())
    }

    fn promise(&mut self) {
        let (gaps, first) = (self.losses.len(), self.departed);
        let losses = std::mem::take(&mut self.losses).into_iter();
        self.promised.extend(losses.map(|(topic, missing)| Entry::Gap { topic, missing }));
        for _ in 0..gaps {
            let Some(entry) = self.pop_entry() else { break };
            self.promised.push_back(entry);
        }
        self.promised_places = first..self.departed;
    }

    /// Marks this point, which nothing that comes later will pass.
    pub fn fence(&mut self) -> u64 {
        self.latest.clear();
        self.end()
    }

    /// Whether all that came before a fence has left.
    pub fn has_reached(&self, fence: u64) -> bool {
        let Range { start, end } = self.promised_places;
        match self.promised.len() as u64 {
            0 => self.departed >= fence && self.losses.is_empty(),
            left => left <= end - start && end - left >= fence,
        }
    }

    fn end(&self) -> u64 {
        self.departed + self.entries.len() as u64
    }

    fn take_front(&mut self) -> Option<Entry> {
        let entry = self.entries.pop_front()?;
        if let Entry::Publication { topic, .. } = &entry
            && self.latest.get(topic) == Some(&self.departed)
        {
            self.latest.remove(topic);
        }
        self.departed += 1;
        Some(entry)
    }

    fn lose(&mut self, entry: Entry) {
        self.cost -= entry.cost();
        let count = entry.count();
        let mut topic = match entry {
            Entry::Publication { topic, .. } => Some(topic),
            Entry::Gap { topic, .. } => topic,
        };
        if self.losses.len() >= MOST_TOPICS_WITH_LOSSES && !self.losses.contains_key(&topic) {
            topic = None;
        }
        let missing = self.losses.entry(topic).or_default();
        *missing = missing.saturating_add(count);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn publication(topic: usize, sequence: u64, len: usize) -> Entry {
        let topic = Name::new(&topic.to_string()).unwrap();
        Entry::Publication { topic, sequence, payload: vec![0; len].into() }
    }

    #[test]
    fn keeping_the_latest_keeps_one_for_each_topic_and_stops_at_a_fence() {
        let mut queue = LagQueue::new(Lag::KeepLatest, 10_000);
        [(0, 1), (1, 1), (0, 2)].into_iter().for_each(|(t, s)| queue.push(publication(t, s, 0)));
        let fence = queue.fence();
        queue.push(publication(0, 3, 0));
        assert_eq!(queue.pop(), Some(Entry::Gap { topic: Name::new("0").ok(), missing: 1 }));
        assert_eq!(queue.pop(), Some(publication(0, 2, 0)));
        assert!(!queue.has_reached(fence));
        assert_eq!(queue.pop(), Some(publication(1, 1, 0)));
        assert!(queue.has_reached(fence));
        assert_eq!([queue.pop(), queue.pop()], [Some(publication(0, 3, 0)), None]);
    }

    #[test]
    fn a_reader_that_is_always_behind_gets_a_message_for_each_gap() {
        for lag in [Lag::DropOldest, Lag::KeepLatest] {
            let (mut queue, mut sequences) = (LagQueue::new(lag, 200), 1..);
            let mut read = || {
                sequences.by_ref().take(10).for_each(|nth| queue.push(publication(0, nth, 0)));
                queue.pop()
            };
            for _ in 0..5 {
                assert!(matches!(read(), Some(Entry::Gap { .. })));
                assert!(matches!(read(), Some(Entry::Publication { .. })));
            }
        }
    }

    #[test]
    fn a_fence_is_reached_after_its_losses_and_before_any_later_message() {
        let mut queue = LagQueue::new(Lag::DropOldest, 0);
        queue.push(publication(0, 1, 0));
        let fence = queue.fence();
        queue.push(publication(0, 2, 0));
        assert!(!queue.has_reached(fence));
        assert_eq!(queue.pop(), Some(Entry::Gap { topic: Name::new("0").ok(), missing: 1 }));
        (3..6).for_each(|nth| queue.push(publication(0, nth, 0)));
        assert!(queue.has_reached(fence));
        assert_eq!(queue.pop(), Some(publication(0, 2, 0)));
    }

    proptest! {
        #[test]
        fn each_topics_gaps_and_publications_add_up_in_order(
            lag in prop::sample::select(&[Lag::Wait, Lag::DropOldest, Lag::KeepLatest]),
            steps in prop::collection::vec(prop::option::weighted(0.7, (0..3usize, 0..400usize)), 0..200),
        ) {
            let mut queue = LagQueue::new(lag, 1000);
            let (mut published, mut accounted) = ([0; 3], [0; 3]);
            for step in steps.into_iter().chain([None; 250]) {
                if let Some((topic, len)) = step {
                    published[topic] += 1;
                    queue.push(publication(topic, published[topic], len));
                    prop_assert!(lag == Lag::Wait || queue.cost <= 1000);
                    continue;
                }
                match queue.pop() {
                    Some(Entry::Publication { topic, sequence, .. }) => {
                        let count = &mut accounted[topic.parse::<usize>().unwrap()];
                        *count += 1;
                        prop_assert_eq!(sequence, *count);
                    }
                    Some(Entry::Gap { topic, missing }) => {
                        accounted[topic.unwrap().parse::<usize>().unwrap()] += missing;
                    }
                    None => {}
                }
            }
            prop_assert_eq!((accounted, queue.cost, queue.latest.len()), (published, 0, 0));
        }
    }
}
