//! The blocks of a peer that one link has mapped, so as to copy straight out of them.
//!
//! The writer offers a block's file on the socket before the first record that points into it.
//! The reader may unmap it at any time, or never map it: it then refuses the record, and the
//! writer copies for a while and offers its files afresh.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::socket::Socket;
use crate::block::{Preface, SharedFile};
use crate::mapping::{Access, Mapping};
use crate::memfd;

/// A mapping costs a unit for each of these that it begins, which bounds their number and their
/// address space together.
const UNIT_LEN: usize = 256 << 20;
const UNITS_PER_LINK: usize = 64;
const UNITS_PER_ENGINE: usize = 2048;

/// How often an engine looks for mappings that are of no more use.
pub(super) const LOOK_EVERY: Duration = Duration::from_millis(100);
const IDLE_LOOKS: u32 = 20;

/// A shorter payload is not worth a new mapping.
const LEAST_OFFERED_LEN: usize = 16 << 10;
const COPIES_AFTER_REFUSAL: u32 = 16;

/// A message that comes with a block's file.
#[derive(Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Offer {
    id: u64,
    len: u64,
}

/// The writer's side: the files that it expects the reader to have, the latest used last.
#[derive(Default)]
pub(super) struct Offered {
    ids: VecDeque<u64>,
    copies_due: u32,
}

impl Offered {
    /// Whether to point into `file` for a payload of `len` bytes, having offered it if need be.
    pub fn lend(&mut self, file: &SharedFile, len: usize, socket: &Socket) -> bool {
        if self.copies_due > 0 {
            self.copies_due -= 1;
            return false;
        }
        let offer = Offer { id: file.id(), len: file.mapping().len() as u64 };
        if let Some(place) = self.ids.iter().rposition(|&id| id == offer.id) {
            self.ids.remove(place);
        } else if len < LEAST_OFFERED_LEN
            || file.mapping().len() > UNITS_PER_LINK * UNIT_LEN
            || socket.send(offer.as_bytes(), &[file.descriptor()]).is_err()
        {
            return false;
        } else if self.ids.len() == UNITS_PER_LINK {
            self.ids.pop_front();
        }
        self.ids.push_back(offer.id);
        true
    }

    pub fn note_refusal(&mut self) {
        self.ids.clear();
        self.copies_due = COPIES_AFTER_REFUSAL;
    }
}

/// The units that all of an engine's links have mapped.
#[derive(Clone, Default)]
pub(super) struct MappedUnits(Arc<AtomicUsize>);

impl MappedUnits {
    pub fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

struct Window {
    id: u64,
    mapping: Mapping,
    idle_looks: u32,
    total: MappedUnits,
}

impl Window {
    fn units(&self) -> usize {
        self.mapping.len().div_ceil(UNIT_LEN)
    }

    fn is_freed(&self) -> bool {
        Preface::of(&self.mapping).is_none_or(Preface::is_freed)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.total.0.fetch_sub(self.units(), Ordering::Relaxed);
    }
}

/// The reader's side: its mappings, the latest used last.
pub(super) struct Windows {
    all: VecDeque<Window>,
    total: MappedUnits,
}

impl Windows {
    pub fn new(total: MappedUnits) -> Self {
        Self { all: VecDeque::new(), total }
    }

    /// Maps what is offered if it can, at the cost of what was used longest ago.
    pub fn adopt(&mut self, &Offer { id, len }: &Offer, file: BorrowedFd<'_>) {
        let len = usize::try_from(len).unwrap_or(usize::MAX);
        let units = len.div_ceil(UNIT_LEN);
        self.all.retain(|window| !window.is_freed());
        if self.touch(id) || !(1..=UNITS_PER_LINK).contains(&units) {
            return;
        }
        while self.all.iter().map(Window::units).sum::<usize>() + units > UNITS_PER_LINK
            || self.total.get() + units > UNITS_PER_ENGINE
        {
            if self.all.pop_front().is_none() {
                return;
            }
        }
        if let Ok(mapping) = memfd::adopt(file, len, Access::ReadOnly) {
            self.total.0.fetch_add(units, Ordering::Relaxed);
            self.all.push_back(Window { id, mapping, idle_looks: 0, total: self.total.clone() });
        }
    }

    /// Makes a file the [`latest`](Self::latest), if it is mapped.
    pub fn touch(&mut self, id: u64) -> bool {
        let place = self.all.iter().rposition(|window| window.id == id);
        let Some(mut window) = place.and_then(|place| self.all.remove(place)) else { return false };
        window.idle_looks = 0;
        self.all.push_back(window);
        true
    }

    pub fn latest(&self) -> Option<&Mapping> {
        self.all.back().map(|window| &window.mapping)
    }

    /// A mapping keeps the peer's memory from being freed, so none outlasts its use by long.
    pub fn close_unused(&mut self) {
        self.all.retain_mut(|window| {
            window.idle_looks += 1;
            window.idle_looks <= IDLE_LOOKS && !window.is_freed()
        });
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::block::{Block, Blocks};

    fn offer(windows: &mut Windows, block: &Block, id: u64) {
        let file = block.file().unwrap();
        windows.adopt(&Offer { id, len: file.mapping().len() as u64 }, file.descriptor());
    }

    #[test]
    fn a_peer_gets_only_so_many_mappings_and_the_oldest_go_first() {
        let (total, block) = (MappedUnits::default(), Blocks::default().shareable(1).unwrap());
        let mut windows = Windows::new(total.clone());
        (0..1000).for_each(|id| offer(&mut windows, &block, id));
        assert_eq!(total.get(), UNITS_PER_LINK);
        assert!(windows.touch(999) && !windows.touch(0));
        for len in [0, 1 << 20, u64::MAX] {
            windows.adopt(&Offer { id: 1000, len }, block.file().unwrap().descriptor());
            assert!(!windows.touch(1000), "a file was mapped as {len} bytes");
        }
        drop(windows);
        assert_eq!(total.get(), 0);
    }

    #[test]
    fn a_freed_block_is_unmapped_at_the_next_look_and_an_idle_one_later() {
        let [freed, idle] = [(); 2].map(|()| Blocks::default().shareable(1).unwrap());
        let mut windows = Windows::new(MappedUnits::default());
        offer(&mut windows, &freed, 1);
        offer(&mut windows, &idle, 2);
        drop(freed);
        windows.close_unused();
        assert!(!windows.touch(1) && windows.touch(2));
        (0..=IDLE_LOOKS).for_each(|_| windows.close_unused());
        assert!(windows.latest().is_none());
    }
}
