//! Putting fragmented messages together again, and the worker's memory budget for longer ones.

use std::collections::VecDeque;

/// One connection's message in the making.
#[derive(Debug, Default)]
pub(crate) struct Reassembly {
    bytes: Vec<u8>,
    /// The length of the message, while there is one.
    total_len: Option<usize>,
}

impl Reassembly {
    #[inline]
    pub fn total_len(&self) -> Option<usize> {
        self.total_len
    }

    /// How much of it has come.
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// Memory is taken as the bytes arrive, never on the strength of `total_len`.
    pub fn begin(&mut self, total_len: usize) {
        self.bytes.clear();
        self.total_len = Some(total_len);
    }

    /// Adds a fragment and returns the message if that completes it. Give the allocation back
    /// with [`reuse`](Self::reuse).
    pub fn add(&mut self, fragment: &[u8]) -> Result<Option<Vec<u8>>, &'static str> {
        let total_len = self.total_len.ok_or("a fragment belongs to no message")?;
        let missing = total_len - self.bytes.len();
        if fragment.is_empty() || fragment.len() > missing {
            return Err("a fragment is empty or runs past its message");
        }
        if self.bytes.capacity() - self.bytes.len() < fragment.len() {
            self.bytes.reserve_exact(self.bytes.len().max(fragment.len()).min(missing));
        }
        self.bytes.extend_from_slice(fragment);
        if fragment.len() < missing {
            return Ok(None);
        }
        self.total_len = None;
        Ok(Some(std::mem::take(&mut self.bytes)))
    }

    pub fn reuse(&mut self, allocation: Vec<u8>) {
        self.bytes = allocation;
    }

    /// Frees the allocation unless a message is in the making.
    pub fn shrink(&mut self) {
        if self.total_len.is_none() {
            self.bytes = Vec::new();
        }
    }
}

/// Decides which long parcels may come. The others wait their turn, so a crowd of senders is slowed
/// down rather than refused.
#[derive(Debug)]
pub(crate) struct ReassemblyBudget<Id> {
    /// At least the longest message, so that the first in line can always go on eventually.
    free: usize,
    waiting: VecDeque<(Id, usize)>,
}

impl<Id: Copy + Eq> ReassemblyBudget<Id> {
    pub fn new(bytes: usize) -> Self {
        Self { free: bytes, waiting: VecDeque::new() }
    }

    pub fn free(&self) -> usize {
        self.free
    }

    /// Returns whether the message may go on at once.
    pub fn claim(&mut self, id: Id, len: usize) -> bool {
        let admitted = self.waiting.is_empty() && len <= self.free;
        if admitted {
            self.free -= len;
        } else {
            self.waiting.push_back((id, len));
        }
        admitted
    }

    /// Ends a claim, admitted or not.
    pub fn release(&mut self, id: Id, len: usize) {
        match self.waiting.iter().position(|&(waiting, _)| waiting == id) {
            Some(place) => drop(self.waiting.remove(place)),
            None => self.free += len,
        }
    }

    /// The next claim that there is room for now.
    pub fn admit_next(&mut self) -> Option<Id> {
        let (id, len) = self.waiting.pop_front_if(|(_, len)| *len <= self.free)?;
        self.free -= len;
        Some(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claimed_length_allocates_nothing_and_cannot_be_overrun() {
        let mut message = Reassembly::default();
        assert!(message.add(b"x").is_err());
        message.begin(1 << 30);
        assert_eq!(message.add(b"abc"), Ok(None));
        assert!(message.bytes.capacity() < 64);
        message.begin(4);
        assert_eq!(message.add(b"abc"), Ok(None));
        assert!(message.add(b"de").is_err());
        assert_eq!(message.add(b"d"), Ok(Some(b"abcd".to_vec())));
    }

    #[test]
    fn long_claims_beyond_the_budget_wait_their_turn() {
        const UNIT: usize = 2 << 20;
        let mut budget = ReassemblyBudget::new(10 * UNIT);
        let claims = [('a', 8), ('b', 8), ('c', 1), ('d', 2)];
        assert_eq!(
            claims.map(|(id, len)| budget.claim(id, len * UNIT)),
            [true, false, false, false]
        );
        budget.release('c', UNIT);
        assert_eq!(budget.admit_next(), None);
        budget.release('a', 8 * UNIT);
        assert_eq!([(); 3].map(|()| budget.admit_next()), [Some('b'), Some('d'), None]);
    }
}
