//! The memfd behind a shareable block: a page that only its owner writes, and then the data.
//!
//! A peer copies from the data in its own time, and revoking may not wait for it. So each grant
//! has a stamp in the first page, which the peer checks before and after it copies.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use rustix::process::{Resource, getrlimit};

use crate::mapping::{Access, Mapping};
use crate::memfd;

const STAMPS: u64 = 511;

/// What a grant wrote in its place among the stamps, which the value itself gives. Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StampValue(pub u64);

/// The start of the file.
#[repr(C)]
pub(crate) struct Preface {
    /// Not zero once the block is gone, and peers should unmap it.
    freed: AtomicU64,
    stamps: [AtomicU64; STAMPS as usize],
}

impl Preface {
    /// `None` if the mapping is too short to hold one.
    pub fn of(mapping: &Mapping) -> Option<&Self> {
        // SAFETY: the mapping is page-aligned and long enough, and any bytes are valid atomics.
        // Through a read-only mapping there are only relaxed loads, which are allowed there.
        (mapping.len() >= size_of::<Self>()).then(|| unsafe { mapping.start().cast().as_ref() })
    }

    pub fn is_freed(&self) -> bool {
        self.freed.load(Ordering::Relaxed) != 0
    }

    /// Whether the grant stands, and so has stood for all that was read before this call.
    pub fn bears(&self, stamp: StampValue) -> bool {
        fence(Ordering::Acquire);
        self.place(stamp).load(Ordering::Relaxed) == stamp.0
    }

    fn place(&self, stamp: StampValue) -> &AtomicU64 {
        &self.stamps[(stamp.0 % STAMPS) as usize]
    }
}

/// A block's memory as a file that peers on this host can map for reading.
#[derive(Debug)]
pub struct SharedFile {
    descriptor: OwnedFd,
    mapping: Mapping,
    id: u64,
    stamps_tried: AtomicU64,
}

impl SharedFile {
    pub(super) fn create(len: usize) -> io::Result<Self> {
        let whole = len.max(1).checked_add(rustix::param::page_size());
        let whole = whole.ok_or(io::ErrorKind::OutOfMemory)?;
        // A memfd is never refused for its size, and would fail only once it was touched.
        drop(Mapping::anonymous(whole)?);
        let (descriptor, mapping) = memfd::create(whole, Access::ReadOnly)?;
        // Descriptors are handed out lowest first, and connections need them more.
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        if descriptor.as_raw_fd() as u64 > limit / 2 {
            return Err(rustix::io::Errno::MFILE.into());
        }
        let mut id = [0; 8];
        crate::fill_random(&mut id)?;
        Ok(Self { descriptor, mapping, id: u64::from_ne_bytes(id), stamps_tried: 0.into() })
    }

    pub(super) fn data(&self) -> NonNull<u8> {
        // SAFETY: the mapping is longer than a page.
        unsafe { self.mapping.start().add(rustix::param::page_size()) }
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }

    pub(crate) fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    /// Names it to peers.
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    /// `None` in a forked child, which does not have the mapping.
    fn preface(&self) -> Option<&Preface> {
        if self.mapping.is_inherited() { None } else { Preface::of(&self.mapping) }
    }

    /// `None` if every place is taken.
    pub(crate) fn stamp(self: &Arc<Self>) -> Option<Stamp> {
        const ORDER: Ordering = Ordering::Relaxed;
        let preface = self.preface()?;
        let mut values = (0..STAMPS).map(|_| StampValue(self.stamps_tried.fetch_add(1, ORDER) + 1));
        let value = values.find(|&value| {
            preface.place(value).compare_exchange(0, value.0, ORDER, ORDER).is_ok()
        })?;
        Some(Stamp { file: Arc::clone(self), value })
    }
}

impl Drop for SharedFile {
    fn drop(&mut self) {
        if let Some(preface) = self.preface() {
            preface.freed.store(1, Ordering::Relaxed);
        }
    }
}

/// Tells peers that a grant stands, until it is dropped.
#[derive(Debug)]
pub(crate) struct Stamp {
    pub file: Arc<SharedFile>,
    pub value: StampValue,
}

impl Drop for Stamp {
    fn drop(&mut self) {
        if let Some(preface) = self.file.preface() {
            preface.place(self.value).store(0, Ordering::Relaxed);
            // A peer that sees any later write to the data sees this too.
            fence(Ordering::SeqCst);
        }
    }
}
