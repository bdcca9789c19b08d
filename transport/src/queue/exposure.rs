//! Memory that peers may READ or WRITE, under a registration of its own.

use std::fmt;
use std::ptr::NonNull;

use bytes::Bytes;

use super::{Pinned, Refusal, Refused, Supplier};
use crate::block::{Block, WriteLease};
use crate::device::{DeviceError, RegionSpec, Remote, Rights};

/// Memory that is open to every peer of one device that knows its [`Remote`].
///
/// Dropping it revokes that, on any thread and without waiting for a peer, and only then releases
/// the memory. A transfer that comes too late fails, and so do its QPs. If the device cannot
/// revoke it, the memory is never released.
pub struct Exposure<M> {
    /// No bytes need none.
    pin: Option<Pinned>,
    len: usize,
    /// Until it is revoked.
    memory: Option<M>,
}

impl<M> Exposure<M> {
    /// Its first byte, as peers name it.
    pub fn remote(&self) -> Remote {
        self.pin.as_ref().map(|pin| pin.registration.remote()).unwrap_or_default()
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Revokes it as a drop does, and gives the memory back.
    pub fn revoke(mut self) -> Result<M, DeviceError> {
        self.close()?;
        Ok(self.memory.take().expect("only a failure takes the memory"))
    }

    fn close(&mut self) -> Result<(), DeviceError> {
        self.pin.take().map_or(Ok(()), Pinned::deregister).inspect_err(|error| {
            tracing::warn!(%error, len = self.len, "memory that peers may still reach is withheld");
            std::mem::forget(self.memory.take());
        })
    }
}

impl<M> Drop for Exposure<M> {
    fn drop(&mut self) {
        // It has been logged, and there is nobody else to tell.
        let _ = self.close();
    }
}

// Not derived: that would read bytes which a peer may be writing.
impl<M> fmt::Debug for Exposure<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exposure").field("len", &self.len).finish_non_exhaustive()
    }
}

impl Supplier {
    /// Lets peers READ `bytes`, through any queue of this device. It is refused only with
    /// [`Refusal::CannotPin`].
    pub fn expose_for_reading(&self, bytes: Bytes) -> Result<Exposure<Bytes>, Refused<Bytes>> {
        let block = self.blocks().containing(&bytes);
        let (file, raw) = (block.as_ref().and_then(Block::file), NonNull::from(&*bytes));
        let spec = RegionSpec { bytes: raw, rights: Rights::READABLE, file, keeps_address: false };
        // SAFETY: a `Bytes` keeps its contents in place and unchanged.
        unsafe { self.expose(&spec, bytes) }
    }

    /// Lets peers WRITE the leased bytes, through any queue of this device. It is refused only
    /// with [`Refusal::CannotPin`].
    pub fn expose_for_writing(
        &self,
        lease: WriteLease,
    ) -> Result<Exposure<WriteLease>, Refused<WriteLease>> {
        let (bytes, rights) = (lease.raw(), Rights::WRITABLE);
        // SAFETY: the lease is the sole right to its bytes.
        unsafe {
            self.expose(&RegionSpec { bytes, rights, file: None, keeps_address: false }, lease)
        }
    }

    /// # Safety
    ///
    /// Holding `memory` untouched must be all that registering `spec` requires.
    unsafe fn expose<M>(
        &self,
        spec: &RegionSpec<'_>,
        memory: M,
    ) -> Result<Exposure<M>, Refused<M>> {
        let len = spec.bytes.len();
        // SAFETY: an exposure holds the memory, and shows it to nobody, until the pin has gone.
        match (len > 0).then(|| unsafe { self.pin(spec, "memory that peers use") }).transpose() {
            Ok(pin) => Ok(Exposure { pin, len, memory: Some(memory) }),
            Err(cause) => Err(Refused { memory, reason: Refusal::CannotPin(cause) }),
        }
    }
}
