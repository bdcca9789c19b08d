//! Granted memory, shared by the program's handle and the worker. Either can take it back.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;
use verbline_transport::Origin;
use verbline_transport::block::WriteLease;
use verbline_transport::device::Remote;
use verbline_transport::queue::{Exposure, Supplier};

use crate::control::mail::{Inbox, Mail};
use crate::proto::mux::Violation;
use crate::wire::packet::Token;
use crate::{Access, Descriptor, Error, ErrorKind, Region};

pub(super) enum Memory {
    /// The device serves these two.
    OpenToRead(Exposure<Bytes>),
    OpenToWrite(Exposure<WriteLease>),
    /// The worker serves these two, from frames.
    Readable(Bytes),
    Writable(WriteLease),
    /// The device could not revoke it, so nobody gets it back.
    Withheld(Error),
}

impl Memory {
    pub fn lease(region: &Region, range: Range<usize>, access: Access) -> Result<Self, Error> {
        Ok(match access {
            Access::Read => Self::Readable(region.lease_to_read(range)?.into_bytes()),
            Access::Write => Self::Writable(region.lease_to_write(range)?),
        })
    }

    /// Hands it to the device, if it can be pinned.
    pub fn expose(self, supplier: &Supplier) -> Self {
        let exposed = match self {
            Self::Readable(bytes) => (supplier.expose_for_reading(bytes).map(Self::OpenToRead))
                .map_err(|refused| (Self::Readable(refused.memory), refused.reason)),
            Self::Writable(lease) => (supplier.expose_for_writing(lease).map(Self::OpenToWrite))
                .map_err(|refused| (Self::Writable(refused.memory), refused.reason)),
            open => Ok(open),
        };
        exposed.unwrap_or_else(|(memory, reason)| {
            tracing::debug!(%reason, "a grant is served from frames");
            memory
        })
    }

    pub fn remote(&self) -> Option<Remote> {
        match self {
            Self::OpenToRead(exposure) => Some(exposure.remote()),
            Self::OpenToWrite(exposure) => Some(exposure.remote()),
            Self::Readable(_) | Self::Writable(_) | Self::Withheld(_) => None,
        }
    }

    fn release(self) -> Result<(), Error> {
        let revoked = match self {
            Self::OpenToRead(exposure) => exposure.revoke().map(drop),
            Self::OpenToWrite(exposure) => exposure.revoke().map(drop),
            Self::Readable(_) | Self::Writable(_) => Ok(()),
            Self::Withheld(error) => return Err(error),
        };
        revoked.map_err(|error| {
            let message =
                format_args!("{error}; the peer may still reach the range, which stays in use");
            Error::new(ErrorKind::Transport, message)
        })
    }
}

/// One of a grant's two holds on its memory. Dropping either revokes it.
pub(super) struct Hold {
    memory: Arc<Mutex<Option<Memory>>>,
    origin: Origin,
}

impl Hold {
    pub fn pair(memory: Memory) -> (Self, Self) {
        let (memory, origin) = (Arc::new(Mutex::new(Some(memory))), Origin::here());
        (Self { memory: Arc::clone(&memory), origin }, Self { memory, origin })
    }

    /// The memory goes under the lock, so that a second revoker returns no sooner than the first.
    fn revoke(&self) -> Result<(), Error> {
        let mut memory = self.memory.lock();
        let released = memory.take().map_or(Ok(()), Memory::release);
        *memory = released.clone().err().map(Memory::Withheld);
        released
    }

    pub fn is_live(&self) -> bool {
        !matches!(*self.memory.lock(), None | Some(Memory::Withheld(_)))
    }

    /// Does nothing once revoked.
    pub fn put(&self, offset: u64, bytes: &[u8]) -> Result<(), Violation> {
        let mut memory = self.memory.lock();
        let target = match &mut *memory {
            None => return Ok(()),
            Some(Memory::Writable(lease)) => {
                span(offset, bytes.len()).and_then(|at| lease.get_mut(at))
            }
            Some(_) => None,
        };
        target.ok_or("a write that its grant does not allow")?.copy_from_slice(bytes);
        Ok(())
    }

    /// `None` if it is revoked or does not allow that.
    pub fn get<T>(&self, offset: u64, len: usize, take: impl FnOnce(&[u8]) -> T) -> Option<T> {
        match &*self.memory.lock() {
            Some(Memory::Readable(bytes)) => bytes.get(span(offset, len)?).map(take),
            _ => None,
        }
    }
}

fn span(offset: u64, len: usize) -> Option<Range<usize>> {
    let start = usize::try_from(offset).ok()?;
    Some(start..start.checked_add(len)?)
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            // Dropping the memory would deregister it.
            return std::mem::forget(Arc::clone(&self.memory));
        }
        // The other hold finds a failure there.
        let _ = self.revoke();
    }
}

/// One peer's right to read or write a range of a [`Region`]. It lasts until it is
/// [revoked](Self::revoke) or dropped, or its connection ends.
#[must_use = "dropping it revokes it"]
pub struct Grant {
    pub(super) hold: Hold,
    pub(super) descriptor: Descriptor,
    pub(super) connection: Token,
    pub(super) worker: Weak<Inbox<Mail>>,
}

impl Grant {
    /// What to send the peer.
    pub fn descriptor(&self) -> Descriptor {
        self.descriptor
    }

    /// Whether it still holds, which it does until its connection ends.
    pub fn is_live(&self) -> bool {
        self.hold.is_live()
    }

    /// Takes the range back, as dropping does. Once this succeeds the peer changes no byte of it,
    /// and it can be used again. It works on any thread, and waits for neither the peer nor a poll.
    ///
    /// The peer is told after the worker's next poll. A READ or WRITE that it starts before it has
    /// heard fails the connection, and on XRC all that share its QP.
    ///
    /// # Errors
    ///
    /// [`Transport`](ErrorKind::Transport) if the device could not deregister the range. The peer
    /// may then still reach it, so it stays [in use](ErrorKind::InUse) for good. A drop withholds
    /// it in the same way.
    pub fn revoke(self) -> Result<(), Error> {
        self.hold.revoke()
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        if self.hold.origin.is_inherited() {
            return;
        }
        let _ = self.hold.revoke();
        if let Some(worker) = self.worker.upgrade() {
            worker.post(Mail::Revoked { token: self.connection, grant: self.descriptor.grant() });
        }
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grant").field("descriptor", &self.descriptor).finish_non_exhaustive()
    }
}
