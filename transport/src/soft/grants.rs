//! The memory that a software device's peers may READ and WRITE.
//!
//! Only the device's own engines touch it, each while it holds the grant's lock. So revoking is
//! taking that lock, which waits for one local copy at most and never for a peer.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::RwLock;

use super::adapter::{Claim, Resource};
use super::link::Fabric;
use super::operation::Loan;
use crate::block::{SharedFile, Stamp};
use crate::device::{DeviceError, Direction, Domain, LocalKey, RegionSpec, Registration, Remote};
use crate::device::{RemoteKey, Result, Rights, Span};

#[derive(Debug, Default)]
pub(super) struct Grants(RwLock<Table>);

#[derive(Debug, Default)]
struct Table {
    by_key: HashMap<RemoteKey, Arc<Grant>>,
    /// Drawn for the first grant.
    secret: Option<u128>,
    made: u64,
}

#[derive(Debug)]
struct Grant {
    address: u64,
    len: u64,
    rights: Rights,
    /// `None` once revoked.
    memory: RwLock<Option<Granted>>,
}

#[derive(Debug)]
struct Granted {
    start: NonNull<u8>,
    stamp: Option<Stamp>,
}

// SAFETY: whoever registered the memory gave it to the device, on whichever thread that runs.
unsafe impl Send for Granted {}
// SAFETY: as for `Send`.
unsafe impl Sync for Granted {}

/// Bytes that a request has been found to have the right to, unless they are revoked first.
pub(super) struct Permit {
    grant: Arc<Grant>,
    offset: usize,
    len: u32,
}

impl Permit {
    /// Runs `access` and holds off revocation meanwhile. `None` if it is too late.
    pub fn with<T>(&self, access: impl FnOnce(Span, Option<Loan<'_>>) -> T) -> Option<T> {
        let memory = self.grant.memory.read();
        let Granted { start, stamp } = memory.as_ref()?;
        // SAFETY: `permit` checked the range against the grant, whose memory is still mapped.
        let start = unsafe { start.add(self.offset) }.as_ptr();
        let loan = stamp.as_ref().map(|stamp| Loan { file: &stamp.file, stamp: Some(stamp.value) });
        Some(access(Span { start, len: self.len, ..Span::EMPTY }, loan))
    }
}

impl Grants {
    pub fn permit(&self, remote: Remote, len: u32, direction: Direction) -> Option<Permit> {
        let grant = Arc::clone(self.0.read().by_key.get(&remote.key)?);
        let allowed = match direction {
            Direction::Read => grant.rights.remote_read,
            Direction::Write => grant.rights.remote_write,
        };
        let offset = remote.address.checked_sub(grant.address)?;
        let within = offset.checked_add(len.into())? <= grant.len;
        (allowed && within).then_some(Permit { grant, offset: offset as usize, len })
    }

    fn grant(&self, spec: &RegionSpec<'_>, fabric: &impl Fabric) -> Result<Remote> {
        let stamp = spec.file.and_then(SharedFile::stamp);
        let mut table = self.0.write();
        let secret = table.secret.map_or_else(|| fabric.secret(), Ok);
        let secret = secret.map_err(|error| DeviceError::os("make a remote key", error))?;
        table.secret = Some(secret);
        let mut remote = Remote::default();
        while remote.key.0 == 0 || table.by_key.contains_key(&remote.key) {
            table.made += 1;
            remote = name(secret, table.made);
        }
        if spec.keeps_address {
            remote.address = spec.bytes.addr().get() as u64;
        }
        let memory = RwLock::new(Some(Granted { start: spec.bytes.cast(), stamp }));
        let (address, len, rights) = (remote.address, spec.bytes.len() as u64, spec.rights);
        table.by_key.insert(remote.key, Arc::new(Grant { address, len, rights, memory }));
        Ok(remote)
    }

    fn revoke(&self, key: RemoteKey) {
        let grant = self.0.write().by_key.remove(&key);
        if let Some(grant) = grant {
            *grant.memory.write() = None;
        }
    }
}

/// The key is a secret permutation of the count, so none repeats within 2³² grants. The address
/// is made up: it gives away nothing about the process, and is 62 more bits to guess.
fn name(secret: u128, count: u64) -> Remote {
    let hash = |input: (u8, u64)| {
        let mut hasher = DefaultHasher::new();
        (secret, input).hash(&mut hasher);
        hasher.finish()
    };
    let feistel_round =
        |(left, right): (u16, u16), round| (right, left ^ hash((round, right.into())) as u16);
    let (high, low) = (1..=6).fold(((count >> 16) as u16, count as u16), feistel_round);
    Remote {
        address: hash((0, count)) >> 2,
        key: RemoteKey(u32::from(high) << 16 | u32::from(low)),
    }
}

#[derive(Debug)]
pub(super) struct SoftDomain<F> {
    pub fabric: Arc<F>,
    pub grants: Arc<Grants>,
}

impl<F: Fabric> Domain for SoftDomain<F> {
    unsafe fn register(&self, spec: &RegionSpec<'_>) -> Result<Box<dyn Registration>> {
        let _claim = self.fabric.claim(Resource::Memory(spec.pinned_len(super::PAGE_LEN)))?;
        let is_open = spec.rights.remote_read || spec.rights.remote_write;
        let remote = is_open.then(|| self.grants.grant(spec, &*self.fabric)).transpose()?;
        Ok(Box::new(SoftRegistration { grants: Arc::clone(&self.grants), remote, _claim }))
    }
}

#[derive(Debug)]
struct SoftRegistration {
    grants: Arc<Grants>,
    remote: Option<Remote>,
    _claim: Claim,
}

impl Registration for SoftRegistration {
    fn key(&self) -> LocalKey {
        LocalKey(0)
    }

    fn remote(&self) -> Remote {
        self.remote.unwrap_or_default()
    }
}

impl Drop for SoftRegistration {
    fn drop(&mut self) {
        if let Some(remote) = self.remote {
            self.grants.revoke(remote.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::name;

    #[test]
    fn keys_do_not_repeat_and_depend_on_the_secret() {
        // Random keys would collide about five times in so many.
        let keys: HashSet<_> = (0..200_000).map(|count| name(7, count).key).collect();
        assert_eq!(keys.len(), 200_000);
        assert_ne!(name(7, 1).key, name(8, 1).key);
    }
}
