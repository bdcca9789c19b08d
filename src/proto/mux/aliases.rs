//! Numbers that stand for names on one connection.
//!
//! An alias is looked up as its frame is written and as it arrives, never in between, so it can be
//! given a new meaning at any time.

use std::collections::BTreeMap;

use verbline_transport::usually;

use crate::wire::channel::Alias;
use crate::wire::name::Name;

/// What we have told the peer.
#[derive(Default)]
pub(super) struct Aliases {
    names: Vec<Name>,
    by_name: BTreeMap<Name, Alias>,
    next: Alias,
}

impl Aliases {
    /// `hint` is the answer from last time.
    #[inline(always)]
    pub fn find(&self, name: &str, hint: &mut Alias) -> Option<Alias> {
        let same = |known: &Name| are_equal(known.as_bytes(), name.as_bytes());
        if !usually(self.names.get(usize::from(hint.0)).is_some_and(same)) {
            *hint = self.search(name)?;
        }
        Some(*hint)
    }

    #[inline(never)]
    pub fn search(&self, name: &str) -> Option<Alias> {
        self.by_name.get(name).copied()
    }

    pub fn next(&self) -> Alias {
        self.next
    }

    /// Gives a name the [next](Self::next) alias, which may be the oldest.
    pub fn define(&mut self, name: Name) {
        match self.names.get_mut(usize::from(self.next.0)) {
            Some(oldest) => drop(self.by_name.remove(&std::mem::replace(oldest, name.clone()))),
            None => self.names.push(name.clone()),
        }
        self.by_name.insert(name, self.next);
        self.next = Alias((self.next.0 + 1) % Alias::MAX_DEFINED as u16);
    }
}

/// Compares names of usual lengths by their two ends, where a call to `memcmp` would show.
#[inline(always)]
fn are_equal(a: &[u8], b: &[u8]) -> bool {
    #[inline(always)]
    fn ends<const N: usize>(bytes: &[u8]) -> (Option<[u8; N]>, Option<[u8; N]>) {
        (bytes.first_chunk().copied(), bytes.last_chunk().copied())
    }
    a.len() == b.len()
        && match a.len() {
            4..=8 => ends::<4>(a) == ends::<4>(b),
            9..=16 => ends::<8>(a) == ends::<8>(b),
            _ => a == b,
        }
}

/// What the peer has told us.
#[derive(Default)]
pub(super) struct PeerAliases(Vec<PeerName>);

pub(super) struct PeerName {
    /// `None` while it is lent to a callback.
    pub name: Option<Name>,
    /// It is known to be a method that takes calls.
    pub served: bool,
}

impl PeerAliases {
    pub fn define(&mut self, alias: Alias, name: &[u8]) -> Result<(), &'static str> {
        let name = str::from_utf8(name).ok().and_then(|text| Name::new(text).ok());
        let entry = PeerName { name: Some(name.ok_or("a malformed name")?), served: false };
        match usize::from(alias.0) {
            place if place < self.0.len() => self.0[place] = entry,
            place if place == self.0.len() && place < Alias::MAX_DEFINED => self.0.push(entry),
            _ => return Err("an alias out of turn"),
        }
        Ok(())
    }

    #[inline]
    pub fn get_mut(&mut self, alias: Alias) -> Option<&mut PeerName> {
        self.0.get_mut(usize::from(alias.0))
    }
}

#[cfg(test)]
mod tests {
    use super::are_equal;

    #[test]
    fn names_that_differ_in_any_byte_or_in_length_are_unequal() {
        for len in 1..40 {
            let name = vec![b'a'; len];
            assert!(are_equal(&name, &name.clone()) && !are_equal(&name, &name[1..]));
            for place in 0..len {
                let mut other = name.clone();
                other[place] = b'b';
                assert!(!are_equal(&name, &other));
            }
        }
    }
}
