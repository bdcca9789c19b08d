//! The memory that long parcels arrive in. It is used again, since faulting in fresh pages costs
//! more than filling them. Every byte is overwritten before any is shown.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;
use verbline_transport::block::{Block, Blocks, ReadLease, WriteLease};

const MOST_SPARES: usize = 8;
/// Spares that do not suit a parcel are freed down to this, so they add only a constant to it.
const MOST_UNSUITED_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(crate) struct Landings {
    blocks: Blocks,
    shelf: Arc<Mutex<Shelf>>,
}

/// The program may let go of a message on any thread.
#[derive(Default)]
struct Shelf {
    /// Oldest first.
    spares: VecDeque<Spare>,
    /// The bytes of the blocks that parcels or READs have.
    filling: usize,
    /// Whether blocks are taken back. Somebody must be going to trim them.
    open: bool,
    used_since_trim: bool,
}

struct Spare {
    block: Block,
    /// It was here at the last trim already.
    stale: bool,
}

impl Shelf {
    fn spare_bytes(&self) -> usize {
        self.spares.iter().map(|spare| spare.block.len()).sum()
    }
}

impl Landings {
    /// `None` if the system has no memory.
    pub(super) fn take(&mut self, len: usize) -> Option<Landing> {
        let mut shelf = self.shelf.lock();
        (shelf.open, shelf.used_since_trim) = (true, true);
        let suits = |spare: &Spare| (len..=len.saturating_mul(2)).contains(&spare.block.len());
        let block = match shelf.spares.iter().rposition(suits) {
            Some(place) => shelf.spares.remove(place)?.block,
            None => {
                while shelf.spare_bytes() > MOST_UNSUITED_BYTES {
                    shelf.spares.pop_front();
                }
                self.blocks.private(len).ok()?
            }
        };
        shelf.filling += block.len();
        let loan = Arc::new(Loan { block, shelf: Arc::downgrade(&self.shelf) });
        Some(Landing(Arc::new(Filling(loan))))
    }

    /// Gives up the spares that have not been wanted since the last call.
    pub fn trim(&mut self) -> Vec<Block> {
        let shelf = &mut *self.shelf.lock();
        let stale = std::iter::from_fn(|| shelf.spares.pop_front_if(|spare| spare.stale));
        let stale = stale.map(|spare| spare.block).collect();
        shelf.spares.iter_mut().for_each(|spare| spare.stale = true);
        let used = std::mem::take(&mut shelf.used_since_trim);
        shelf.open = used || shelf.filling > 0 || !shelf.spares.is_empty();
        stale
    }

    pub fn needs_trimming(&self) -> bool {
        self.shelf.lock().open
    }

    pub fn bytes_held(&self) -> usize {
        let shelf = self.shelf.lock();
        shelf.filling + shelf.spare_bytes()
    }
}

/// One parcel's block. Each READ holds a clone, so no other parcel gets it before they have ended.
#[derive(Clone)]
pub(crate) struct Landing(Arc<Filling>);

impl Landing {
    pub(super) fn lease(&self, range: Range<usize>) -> Option<WriteLease> {
        self.0.0.block.write(range).ok()
    }

    /// `None` while any of it is being written.
    pub(super) fn into_bytes(self, len: usize) -> Option<Bytes> {
        let loan = Arc::clone(&self.0.0);
        Some(Bytes::from_owner(Delivered { lease: loan.block.read(0..len).ok()?, _loan: loan }))
    }
}

/// A block while it counts as a transfer's.
struct Filling(Arc<Loan>);

impl Drop for Filling {
    fn drop(&mut self) {
        if let Some(shelf) = self.0.shelf() {
            shelf.lock().filling -= self.0.block.len();
        }
    }
}

/// A block while it is off the shelf.
struct Loan {
    block: Block,
    shelf: Weak<Mutex<Shelf>>,
}

impl Loan {
    /// A forked child has none, since it may be locked for ever.
    fn shelf(&self) -> Option<Arc<Mutex<Shelf>>> {
        if self.block.is_inherited() { None } else { self.shelf.upgrade() }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let Some(shelf) = self.shelf() else { return };
        let mut shelf = shelf.lock();
        if shelf.open && shelf.spares.len() < MOST_SPARES {
            shelf.spares.push_back(Spare { block: self.block.clone(), stale: false });
        }
    }
}

struct Delivered {
    /// First, so that the block is free by the time that it is back on the shelf.
    lease: ReadLease,
    _loan: Arc<Loan>,
}

impl AsRef<[u8]> for Delivered {
    fn as_ref(&self) -> &[u8] {
        &self.lease
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_block_is_used_again_only_once_its_message_has_been_dropped() {
        let mut landings = Landings::default();
        let mut receive = || landings.take(MIB).unwrap().into_bytes(MIB).unwrap();
        let (first, second) = (receive(), receive());
        let place = first.as_ptr();
        assert_ne!(place, second.as_ptr());
        drop(first);
        assert_eq!(landings.bytes_held(), MIB);
        assert_eq!(landings.take(MIB - 1).unwrap().into_bytes(1).unwrap().as_ptr(), place);
    }

    #[test]
    fn a_spare_is_given_up_even_while_others_are_in_demand() {
        let mut landings = Landings::default();
        drop([MIB, 100 * MIB].map(|len| landings.take(len)));
        for given_up in [0, 1, 0] {
            drop(landings.take(MIB));
            assert_eq!(landings.trim().len(), given_up);
        }
        assert_eq!(landings.bytes_held(), MIB);
        assert_eq!((landings.trim().len(), landings.needs_trimming()), (1, false));
    }
}
