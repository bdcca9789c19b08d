//! Registered memory: the only way from a request to the program's bytes.

use std::collections::HashMap;
use std::ops::Range;
use std::ptr::{NonNull, with_exposed_provenance, with_exposed_provenance_mut};

use verbline_transport::device::{
    DeviceError, RegionSpec, Registration, RemoteKey, Result, Rights,
};
use verbline_transport::verbs::abi::*;

use super::{Id, State};

const ACCESS_REMOTE_ATOMIC: u32 = 1 << 3;
/// Hints that a device is free to ignore, such as relaxed ordering.
const ACCESS_OPTIONAL: u32 = 0x3ff << 20;

struct Region {
    pd: Id,
    addresses: Range<u64>,
    writable: bool,
    _for_peers: Box<dyn Registration>,
}

#[derive(Default)]
pub struct Regions(HashMap<Id, Region>);

/// The bytes in a scatter/gather list.
pub fn total_len(list: &[ibv_sge]) -> usize {
    list.iter().map(|entry| entry.length as usize).sum()
}

/// Copies a list's bytes without looking at its keys.
///
/// # Safety
///
/// Every entry must be readable.
pub unsafe fn gather_unchecked(list: &[ibv_sge]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(total_len(list));
    for entry in list.iter().filter(|entry| entry.length > 0) {
        let start = with_exposed_provenance(entry.addr as usize);
        // SAFETY: the caller's promise.
        bytes.extend(unsafe { std::slice::from_raw_parts::<u8>(start, entry.length as usize) });
    }
    bytes
}

impl Regions {
    pub fn remove(&mut self, id: Id) {
        self.0.remove(&id);
    }

    pub fn allow(&self, pd: Id, list: &[ibv_sge], write: bool) -> bool {
        list.iter().filter(|entry| entry.length > 0).all(|entry| {
            self.0.get(&Id(entry.lkey)).is_some_and(|region| {
                let inside = region.addresses.contains(&entry.addr)
                    && u64::from(entry.length) <= region.addresses.end - entry.addr;
                inside && region.pd == pd && (region.writable || !write)
            })
        })
    }

    /// Copies a list's bytes, if its keys allow that.
    pub fn gather(&self, pd: Id, list: &[ibv_sge]) -> Option<Vec<u8>> {
        // SAFETY: each entry lies in a region, which is readable while it is registered.
        self.allow(pd, list, false).then(|| unsafe { gather_unchecked(list) })
    }

    /// Copies into a list as much of `bytes` as it holds, if its keys allow that.
    pub fn scatter(&self, pd: Id, list: &[ibv_sge], mut bytes: &[u8]) -> Option<()> {
        self.allow(pd, list, true).then_some(())?;
        for entry in list.iter().filter(|entry| entry.length > 0) {
            let (part, rest) = bytes.split_at(bytes.len().min(entry.length as usize));
            let start: *mut u8 = with_exposed_provenance_mut(entry.addr as usize);
            // SAFETY: the entry lies in a writable region, and `bytes` is the adapter's own.
            unsafe { start.copy_from_nonoverlapping(part.as_ptr(), part.len()) };
            bytes = rest;
        }
        Some(())
    }
}

impl State {
    /// Returns the key for peers.
    ///
    /// # Safety
    ///
    /// The addresses must stay readable until the region is destroyed, and writable if `access`
    /// says so.
    pub unsafe fn register(
        &mut self,
        id: Id,
        pd: Id,
        addresses: Range<u64>,
        access: u32,
    ) -> Result<RemoteKey> {
        const ACTION: &str = "register memory";
        let remote_changes = IBV_ACCESS_REMOTE_WRITE | ACCESS_REMOTE_ATOMIC;
        let known = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | remote_changes;
        let writable = access & IBV_ACCESS_LOCAL_WRITE != 0;
        if access & !(known | ACCESS_OPTIONAL) != 0 {
            return Err(DeviceError::unsupported(ACTION, "there are no windows and no paging"));
        }
        if access & remote_changes != 0 && !writable {
            return Err(DeviceError::invalid(ACTION, "remote writes need LOCAL_WRITE as well"));
        }
        let start = NonNull::new(with_exposed_provenance_mut(addresses.start as usize));
        let Some(start) = start.filter(|_| !addresses.is_empty()) else {
            return Err(DeviceError::invalid(ACTION, "the range is empty, null or wraps around"));
        };
        let bytes =
            NonNull::slice_from_raw_parts(start, (addresses.end - addresses.start) as usize);
        let rights = Rights {
            local_write: writable,
            remote_read: access & IBV_ACCESS_REMOTE_READ != 0,
            remote_write: access & IBV_ACCESS_REMOTE_WRITE != 0,
        };
        let spec = RegionSpec { bytes, rights, file: None, keeps_address: true };
        // SAFETY: the caller keeps the bytes mapped, and the program orders its own accesses with
        // those of its peers, as it must on an adapter.
        let for_peers = unsafe { self.device.domain().register(&spec) }?;
        let key = for_peers.remote().key;
        self.regions.0.insert(id, Region { pd, addresses, writable, _for_peers: for_peers });
        Ok(key)
    }
}
