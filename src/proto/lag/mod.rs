//! Publications that wait for a subscriber, and what gives way when there are too many.
//!
//! Whatever goes in comes out, as itself or counted in a gap.

mod noted;

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

pub(crate) use self::noted::{Item, NotedQueue};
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

/// A topic's one entry under [`Lag::KeepLatest`].
#[derive(Debug)]
struct Latest {
    place: u64,
    /// Losses that are newer than it, and so must not be reported while it waits.
    lost_since: u64,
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
    latest: BTreeMap<Name, Latest>,
    /// Gaps, and then as many entries, which can no longer be lost. Without those, a reader that is
    /// slower than the publisher would find a new gap at every turn, and never a message.
    promised: VecDeque<Entry>,
}

impl LagQueue {
    pub fn new(lag: Lag, limit: usize) -> Self {
        let (entries, losses, latest, promised) = Default::default();
        Self { lag, limit, entries, cost: 0, departed: 0, losses, latest, promised }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.losses.is_empty() && self.promised.is_empty()
    }

    /// Under the policies that drop nothing, the caller must now wait or evict.
    pub fn cost(&self) -> usize {
        self.cost
    }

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
            (Lag::KeepLatest, Entry::Gap { topic, missing }) => {
                self.cost -= entry.cost();
                match topic.as_ref().and_then(|topic| self.latest.get_mut(topic)) {
                    Some(latest) => latest.lost_since = latest.lost_since.saturating_add(*missing),
                    None => self.count_losses(topic.clone(), *missing),
                }
            }
            (Lag::KeepLatest, Entry::Publication { topic, .. }) => {
                let first = Latest { place: end, lost_since: 0 };
                let latest = self.latest.entry(topic.clone()).or_insert(first);
                let (place, lost) = (latest.place, std::mem::take(&mut latest.lost_since));
                self.count_losses(Some(topic.clone()), lost);
                match self.entries.get_mut((place - self.departed) as usize) {
                    Some(older) => {
                        let older = std::mem::replace(older, entry);
                        self.lose(older);
                    }
                    None => self.entries.push_back(entry),
                }
            }
            _ => self.entries.push_back(entry),
        }
        if self.drops() {
            self.shed(self.limit, 1);
        }
    }

    fn drops(&self) -> bool {
        matches!(self.lag, Lag::DropOldest | Lag::KeepLatest)
    }

    /// Loses the oldest entries until it is within `limit`, or has only `spared` left.
    fn shed(&mut self, limit: usize, spared: usize) {
        while self.cost > limit
            && self.entries.len() > spared
            && let Some(oldest) = self.take_front()
        {
            self.lose(oldest);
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
        let gaps = self.losses.len();
        let losses = std::mem::take(&mut self.losses).into_iter();
        self.promised.extend(losses.map(|(topic, missing)| Entry::Gap { topic, missing }));
        for _ in 0..gaps {
            let Some(entry) = self.pop_entry() else { break };
            self.promised.push_back(entry);
        }
    }

    fn end(&self) -> u64 {
        self.departed + self.entries.len() as u64
    }

    fn take_front(&mut self) -> Option<Entry> {
        let entry = self.entries.pop_front()?;
        if let Entry::Publication { topic, .. } = &entry
            && self.latest.get(topic).is_some_and(|latest| latest.place == self.departed)
            && let Some((topic, latest)) = self.latest.remove_entry(topic)
        {
            self.count_losses(Some(topic), latest.lost_since);
        }
        self.departed += 1;
        Some(entry)
    }

    fn lose(&mut self, entry: Entry) {
        self.cost -= entry.cost();
        let count = entry.count();
        let topic = match entry {
            Entry::Publication { topic, .. } => Some(topic),
            Entry::Gap { topic, .. } => topic,
        };
        self.count_losses(topic, count);
    }

    fn count_losses(&mut self, mut topic: Option<Name>, count: u64) {
        if count == 0 {
            return;
        }
        if self.losses.len() >= MOST_TOPICS_WITH_LOSSES && !self.losses.contains_key(&topic) {
            topic = None;
        }
        let missing = self.losses.entry(topic).or_default();
        *missing = missing.saturating_add(count);
    }
}

#[cfg(test)]
mod tests;
