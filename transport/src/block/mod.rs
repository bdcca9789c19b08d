//! Owned memory that devices can READ into and WRITE from, behind leases on its ranges.

mod file;
mod lease;
mod ranges;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};

pub use self::file::SharedFile;
pub(crate) use self::file::{Preface, Stamp, StampValue};
pub use self::lease::{LeaseError, ReadLease, WriteLease};
use self::ranges::Ranges;
use crate::Origin;
use crate::device::{DeviceError, Result};
use crate::mapping::Mapping;
use crate::queue::Pinned;

/// Makes a node's blocks, and recognises bytes that lie in one. Clones are the same registry.
#[derive(Clone, Debug, Default)]
pub struct Blocks {
    /// Each block's end, by its start. A block leaves before its memory is unmapped.
    by_start: Arc<RwLock<BTreeMap<usize, Entry>>>,
}

#[derive(Debug)]
struct Entry {
    end: usize,
    block: Weak<Inner>,
}

impl Blocks {
    /// A block that no peer ever maps.
    pub fn private(&self, len: usize) -> Result<Block> {
        let mapping = Mapping::anonymous(len.max(1))
            .map_err(|error| DeviceError::os(format!("allocate {len} bytes"), error))?;
        Ok(self.enrol(Backing::Private(mapping), len))
    }

    /// A block whose bytes cross shared memory with one copy. A peer on this host that is sent
    /// any part of it can read all of it. It is private instead if descriptors are short.
    pub fn shareable(&self, len: usize) -> Result<Block> {
        match SharedFile::create(len) {
            Ok(file) => Ok(self.enrol(Backing::Shareable(Arc::new(file)), len)),
            Err(error) => {
                tracing::debug!(%error, len, "a block is private instead of shareable");
                self.private(len)
            }
        }
    }

    fn enrol(&self, backing: Backing, len: usize) -> Block {
        let ((leased, pins), registry, origin) = (Default::default(), self.clone(), Origin::here());
        let block = Block(Arc::new(Inner { pins, backing, len, leased, registry, origin }));
        let start = block.start().addr().get();
        let entry = Entry { end: start + len, block: Arc::downgrade(&block.0) };
        self.by_start.write().insert(start, entry);
        block
    }

    /// The live block that holds all of `bytes`.
    pub fn containing(&self, bytes: &[u8]) -> Option<Block> {
        let start = bytes.as_ptr().addr();
        let by_start = self.by_start.read();
        let (_, entry) = by_start.range(..=start).next_back()?;
        let within = !bytes.is_empty() && start + bytes.len() <= entry.end;
        within.then(|| entry.block.upgrade().map(Block))?
    }
}

/// Page-aligned memory that starts zeroed. Clones and leases share it, and the last frees it.
#[derive(Clone)]
pub struct Block(Arc<Inner>);

struct Inner {
    /// Before the memory, which must outlive its registrations.
    pins: Mutex<Vec<Arc<Pinned>>>,
    backing: Backing,
    len: usize,
    leased: Mutex<Ranges>,
    registry: Blocks,
    origin: Origin,
}

enum Backing {
    Private(Mapping),
    Shareable(Arc<SharedFile>),
}

impl Backing {
    fn start(&self) -> NonNull<u8> {
        match self {
            Self::Private(mapping) => mapping.start(),
            Self::Shareable(file) => file.data(),
        }
    }
}

impl Block {
    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// Whether peers on this host may map it.
    pub fn is_shareable(&self) -> bool {
        self.file().is_some()
    }

    /// Whether this process is a forked child of the one that made it.
    pub fn is_inherited(&self) -> bool {
        self.0.origin.is_inherited()
    }

    /// Leases a range for reading, unless part of it is leased for writing.
    pub fn read(&self, range: Range<usize>) -> Result<ReadLease, LeaseError> {
        ReadLease::take(self, range)
    }

    /// Leases a range for writing, unless part of it is leased at all.
    pub fn write(&self, range: Range<usize>) -> Result<WriteLease, LeaseError> {
        WriteLease::take(self, range)
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        self.0.backing.start()
    }

    pub(crate) fn file(&self) -> Option<&Arc<SharedFile>> {
        match &self.0.backing {
            Backing::Private(_) => None,
            Backing::Shareable(file) => Some(file),
        }
    }

    /// The registrations of all of it, one for each device at most.
    pub(crate) fn pins(&self) -> &Mutex<Vec<Arc<Pinned>>> {
        &self.0.pins
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut block = f.debug_struct("Block");
        block.field("len", &self.len()).field("shareable", &self.is_shareable()).finish()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            // Deregistering takes locks too.
            return std::mem::forget(std::mem::take(self.pins.get_mut()));
        }
        self.registry.by_start.write().remove(&self.backing.start().addr().get());
    }
}
