//! The context table: from a completion's `wr_id` to its owner, in constant time.
//!
//! A failed completion carries nothing else that can be trusted, so `wr_id` says it all:
//!
//! ```text
//! 63    62 61       42 41          24 23                              0
//! |  kind |    slot   |  generation  | buffer index or send sequence  |
//! ```
//!
//! A slot's generation advances each time its owner leaves. It never wraps: a slot that has used
//! its last generation is retired for good, so no old `wr_id` can ever match a later owner.

use crate::device::WrId;

const INDEX_BITS: u32 = 24;
const GENERATION_BITS: u32 = 18;
const SLOT_BITS: u32 = 20;

/// Send sequences and buffer indexes are taken modulo one more than this.
pub(super) const INDEX_MASK: u32 = (1 << INDEX_BITS) - 1;
const LAST_GENERATION: u32 = (1 << GENERATION_BITS) - 1;
const SLOTS: usize = 1 << SLOT_BITS;

/// What a request was. Zero is left out so that a zeroed completion is malformed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Send = 1,
    Receive = 2,
    Marker = 3,
}

/// One owner, past or present.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Key {
    slot: u32,
    generation: u32,
}

/// A decoded `wr_id`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Context {
    pub kind: Kind,
    pub owner: Key,
    pub index: u32,
}

impl Context {
    #[inline]
    pub fn encode(self) -> WrId {
        let owner =
            u64::from(self.owner.slot) << GENERATION_BITS | u64::from(self.owner.generation);
        let kind_and_owner = (self.kind as u64) << (SLOT_BITS + GENERATION_BITS) | owner;
        WrId(kind_and_owner << INDEX_BITS | u64::from(self.index & INDEX_MASK))
    }

    #[inline]
    pub fn decode(WrId(bits): WrId) -> Option<Self> {
        let code = bits >> (SLOT_BITS + GENERATION_BITS + INDEX_BITS);
        let kind = [Kind::Receive, Kind::Send, Kind::Marker]
            .into_iter()
            .find(|&kind| kind as u64 == code)?;
        let owner = Key {
            slot: (bits >> (GENERATION_BITS + INDEX_BITS)) as u32 % SLOTS as u32,
            generation: (bits >> INDEX_BITS) as u32 & LAST_GENERATION,
        };
        Some(Self { kind, owner, index: bits as u32 & INDEX_MASK })
    }
}

struct Entry<T> {
    generation: u32,
    owner: Option<T>,
}

pub(super) struct ContextTable<T> {
    entries: Vec<Entry<T>>,
    vacant: Vec<u32>,
}

impl<T> Default for ContextTable<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), vacant: Vec::new() }
    }
}

impl<T> ContextTable<T> {
    /// `None` if every slot is taken.
    pub fn insert(&mut self, owner: T) -> Option<Key> {
        let slot = self.vacant.pop().or_else(|| {
            (self.entries.len() < SLOTS).then(|| {
                self.entries.push(Entry { generation: 0, owner: None });
                self.entries.len() as u32 - 1
            })
        })?;
        let entry = &mut self.entries[slot as usize];
        entry.owner = Some(owner);
        Some(Key { slot, generation: entry.generation })
    }

    #[inline]
    pub fn get(&self, key: Key) -> Option<&T> {
        let entry = self.entries.get(key.slot as usize)?;
        entry.owner.as_ref().filter(|_| entry.generation == key.generation)
    }

    #[inline]
    pub fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        let entry = self.entries.get_mut(key.slot as usize)?;
        entry.owner.as_mut().filter(|_| entry.generation == key.generation)
    }

    pub fn remove(&mut self, key: Key) -> Option<T> {
        self.get(key)?;
        let entry = &mut self.entries[key.slot as usize];
        if entry.generation < LAST_GENERATION {
            entry.generation += 1;
            self.vacant.push(key.slot);
        }
        entry.owner.take()
    }

    #[inline]
    pub fn owners_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.iter_mut().filter_map(|entry| entry.owner.as_mut())
    }

    pub fn owners(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().filter_map(|entry| entry.owner.as_ref())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    #[derive(Clone, Debug)]
    enum Step {
        Insert,
        Remove(Index),
        /// A `wr_id` once given out, with some bits flipped.
        Complete(Index, u64),
    }

    fn step() -> impl Strategy<Value = Step> {
        let damage = prop_oneof![Just(0), (0..64u32).prop_map(|bit| 1u64 << bit), any::<u64>()];
        prop_oneof![
            Just(Step::Insert),
            any::<Index>().prop_map(Step::Remove),
            (any::<Index>(), damage).prop_map(|(which, damage)| Step::Complete(which, damage)),
        ]
    }

    fn wr_id(owner: Key) -> WrId {
        Context { kind: Kind::Send, owner, index: 0 }.encode()
    }

    /// The slot and generation bits.
    const OWNER_BITS: u64 = (u64::MAX >> 2) & !(INDEX_MASK as u64);

    proptest! {
        #[test]
        fn a_wr_id_reaches_only_the_live_owner_that_it_was_made_for(
            steps in prop::collection::vec(step(), 1..200),
        ) {
            let mut table = ContextTable::default();
            // Every owner ever made: its value is its place in this list.
            let mut history = vec![(table.insert(0).unwrap(), true)];
            for step in steps {
                match step {
                    Step::Insert => history.push((table.insert(history.len()).unwrap(), true)),
                    Step::Remove(which) => {
                        let which = which.index(history.len());
                        let (key, live) = &mut history[which];
                        prop_assert_eq!(table.remove(*key), std::mem::take(live).then_some(which));
                    }
                    Step::Complete(which, damage) => {
                        let bits = wr_id(which.get(&history).0).0 ^ damage;
                        let made_for = history.iter().position(|&(key, live)| {
                            live && bits >> 62 != 0 && (wr_id(key).0 ^ bits) & OWNER_BITS == 0
                        });
                        let reached = Context::decode(WrId(bits)).and_then(|c| table.get(c.owner));
                        prop_assert_eq!(reached.copied(), made_for);
                    }
                }
            }
        }

        #[test]
        fn every_field_survives_encoding(
            kind in prop::sample::select(&[Kind::Send, Kind::Receive, Kind::Marker][..]),
            slot in 0..SLOTS as u32,
            generation in 0..=LAST_GENERATION,
            index in 0..=INDEX_MASK,
        ) {
            let context = Context { kind, owner: Key { slot, generation }, index };
            prop_assert_eq!(Context::decode(context.encode()), Some(context));
        }
    }

    #[test]
    fn a_slot_is_retired_before_its_generation_could_wrap() {
        let mut table = ContextTable::default();
        let first = table.insert(()).unwrap();
        let mut latest = first;
        for _ in 0..LAST_GENERATION + 2 {
            table.remove(latest).unwrap();
            latest = table.insert(()).unwrap();
            assert_ne!(wr_id(latest), wr_id(first));
        }
        assert_ne!(latest.slot, first.slot);
    }
}
