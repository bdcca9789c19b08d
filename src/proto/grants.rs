//! What each end of a connection remembers of the grants on it.
//!
//! Grants are never announced, only revocations are, and a slot's latest revocation covers all its
//! earlier ones. So it does not matter whether a descriptor or its revocation arrives first, and
//! both ends remember one number for each slot at most.

use std::collections::BTreeMap;

use crate::wire::region::{GrantId, MOST_GRANTS};

/// The owner's end.
pub(crate) struct Granted<T> {
    slots: Vec<Option<(u64, T)>>,
    vacant: Vec<u16>,
    generations: u64,
    /// The generation of each slot's latest revocation, until the peer has been told.
    untold: BTreeMap<u16, u64>,
}

impl<T> Default for Granted<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), vacant: Vec::new(), generations: 0, untold: BTreeMap::new() }
    }
}

impl<T> Granted<T> {
    pub fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    /// `None` if every slot is taken.
    pub fn insert(&mut self, value: T) -> Option<GrantId> {
        if self.vacant.is_empty() && self.slots.len() < MOST_GRANTS {
            self.vacant.push(self.slots.len() as u16);
            self.slots.push(None);
        }
        let slot = self.vacant.pop()?;
        self.generations += 1;
        self.slots[usize::from(slot)] = Some((self.generations, value));
        Some(GrantId { slot, generation: self.generations })
    }

    pub fn get(&self, id: GrantId) -> Option<&T> {
        let (generation, value) = self.slots.get(usize::from(id.slot))?.as_ref()?;
        (*generation == id.generation).then_some(value)
    }

    pub fn revoke(&mut self, id: GrantId) {
        if self.get(id).is_some() {
            self.slots[usize::from(id.slot)] = None;
            self.vacant.push(id.slot);
            self.untold.insert(id.slot, id.generation);
        }
    }

    pub fn has_untold(&self) -> bool {
        !self.untold.is_empty()
    }

    /// Offers `tell` each revocation that the peer lacks, until it gives `None`.
    pub fn tell(&mut self, mut tell: impl FnMut(GrantId) -> Option<()>) -> Option<()> {
        while let Some(untold) = self.untold.first_entry() {
            tell(GrantId { slot: *untold.key(), generation: *untold.get() })?;
            untold.remove();
        }
        Some(())
    }
}

/// The holder's end: the latest generation that has been revoked, by slot.
#[derive(Default)]
pub(crate) struct Revoked(Vec<u64>);

impl Revoked {
    /// `None` if there can be no such grant.
    pub fn insert(&mut self, id: GrantId) -> Option<()> {
        let slot = Some(usize::from(id.slot)).filter(|&slot| slot < MOST_GRANTS)?;
        self.0.resize(self.0.len().max(slot + 1), 0);
        self.0[slot] = self.0[slot].max(id.generation);
        Some(())
    }

    pub fn contains(&self, id: GrantId) -> bool {
        self.0.get(usize::from(id.slot)).is_some_and(|&latest| id.generation <= latest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_late_revocation_covers_a_slots_past_but_not_its_present() {
        let (mut granted, mut revoked) = (Granted::default(), Revoked::default());
        let past = [(); 100].map(|()| {
            let id = granted.insert(()).unwrap();
            granted.revoke(id);
            id
        });
        let present = granted.insert(()).unwrap();
        granted.revoke(past[0]);
        assert_eq!(granted.untold.len(), 1);
        granted.tell(|id| revoked.insert(id)).unwrap();
        assert!(past.iter().all(|&id| revoked.contains(id) && granted.get(id).is_none()));
        assert!(!revoked.contains(present) && granted.get(present).is_some());
    }
}
