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
use crate::unusually;

const INDEX_BITS: u32 = 24;
const GENERATION_BITS: u32 = 18;
const SLOT_BITS: u32 = 20;
const KIND_SHIFT: u32 = SLOT_BITS + GENERATION_BITS + INDEX_BITS;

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

/// One owner, past or present: its slot and generation, where `wr_id` has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Key(u64);

impl Key {
    const MASK: u64 = ((1 << (SLOT_BITS + GENERATION_BITS)) - 1) << INDEX_BITS;

    fn new(slot: usize, generation: u32) -> Self {
        Self(((slot as u64) << GENERATION_BITS | u64::from(generation)) << INDEX_BITS)
    }

    #[inline(always)]
    fn slot(self) -> usize {
        (self.0 >> (GENERATION_BITS + INDEX_BITS)) as usize
    }

    fn generation(self) -> u32 {
        (self.0 >> INDEX_BITS) as u32 & LAST_GENERATION
    }
}

/// A decoded `wr_id`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Context {
    pub kind: Kind,
    pub owner: Key,
    pub index: u32,
}

impl Context {
    #[inline(always)]
    pub fn encode(self) -> WrId {
        WrId((self.kind as u64) << KIND_SHIFT | self.owner.0 | u64::from(self.index & INDEX_MASK))
    }

    pub fn decode(wr_id: WrId) -> Option<Self> {
        let kinds = [Kind::Receive, Kind::Send, Kind::Marker];
        kinds.into_iter().find_map(|kind| Self::decode_as(kind, wr_id))
    }

    /// `None` if it is of another kind.
    #[inline(always)]
    pub fn decode_as(kind: Kind, WrId(bits): WrId) -> Option<Self> {
        let (owner, index) = (Key(bits & Key::MASK), bits as u32 & INDEX_MASK);
        (bits >> KIND_SHIFT == kind as u64).then_some(Self { kind, owner, index })
    }
}

struct Entry<T> {
    key: Key,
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
                self.entries.push(Entry { key: Key::new(self.entries.len(), 0), owner: None });
                self.entries.len() as u32 - 1
            })
        })?;
        let entry = &mut self.entries[slot as usize];
        entry.owner = Some(owner);
        Some(entry.key)
    }

    #[inline(always)]
    pub fn get(&self, key: Key) -> Option<&T> {
        match self.entries.get(key.slot()) {
            Some(Entry { key: live, owner: Some(owner) }) if *live == key => Some(owner),
            _ => unusually(None),
        }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        match self.entries.get_mut(key.slot()) {
            Some(Entry { key: live, owner: Some(owner) }) if *live == key => Some(owner),
            _ => unusually(None),
        }
    }

    pub fn remove(&mut self, key: Key) -> Option<T> {
        self.get(key)?;
        let entry = &mut self.entries[key.slot()];
        if key.generation() < LAST_GENERATION {
            entry.key = Key::new(key.slot(), key.generation() + 1);
            self.vacant.push(key.slot() as u32);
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
            slot in 0..SLOTS,
            generation in 0..=LAST_GENERATION,
            index in 0..=INDEX_MASK,
        ) {
            let context = Context { kind, owner: Key::new(slot, generation), index };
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
        assert_ne!(latest.slot(), first.slot());
    }
}
