//! Registering memory that the library did not allocate, and READ and WRITE.

use std::fmt::Debug;
use std::ptr::NonNull;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{LocalKey, Result, Span, Target, WrId};
use crate::block::SharedFile;

/// The key that opens registered memory to peers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RemoteKey(pub u32);

/// A byte of a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Remote {
    /// Where it is, as its owner's device counts.
    pub address: u64,
    /// What opens it.
    pub key: RemoteKey,
}

impl Remote {
    /// The byte `offset` further on. Only its owner's device checks that there is one.
    pub fn at(self, offset: u64) -> Self {
        Self { address: self.address.wrapping_add(offset), ..self }
    }
}

/// What a registration allows, beyond being read by its own device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rights {
    /// Its own device may write it. Being written by peers implies this.
    pub local_write: bool,
    /// Peers may READ it.
    pub remote_read: bool,
    /// Peers may WRITE it.
    pub remote_write: bool,
}

impl Rights {
    /// For the source of a WRITE.
    pub const SOURCE: Self = Self { local_write: false, remote_read: false, remote_write: false };
    /// For the sink of a READ.
    pub const SINK: Self = Self { local_write: true, ..Self::SOURCE };
    /// For peers to READ.
    pub const READABLE: Self = Self { remote_read: true, ..Self::SOURCE };
    /// For peers to WRITE.
    pub const WRITABLE: Self = Self { remote_write: true, ..Self::SINK };
}

/// Memory to be registered.
#[derive(Clone, Copy, Debug)]
pub struct RegionSpec<'a> {
    /// At least one byte.
    pub bytes: NonNull<[u8]>,
    /// Who may do what.
    pub rights: Rights,
    /// The file that holds the bytes, if peers on this host may map it.
    pub file: Option<&'a Arc<SharedFile>>,
    /// Whether peers must be able to name it by its address in this process, as C programs do.
    pub keeps_address: bool,
}

impl RegionSpec<'_> {
    /// The length of the pages that it touches, which is what registering it pins.
    pub fn pinned_len(&self, page_len: usize) -> usize {
        (self.bytes.addr().get() % page_len + self.bytes.len()).next_multiple_of(page_len)
    }
}

/// A device's protection domain. What is registered here serves all the device's QPs.
pub trait Domain: Debug + Send + Sync {
    /// Registers memory until the result is dropped.
    ///
    /// # Safety
    ///
    /// The bytes must stay mapped until then. If peers may read them nothing may change them
    /// meanwhile, and if peers may write them nothing else may use them. Rights of peers end only
    /// with a [`Registration::deregister`] that succeeds.
    unsafe fn register(&self, spec: &RegionSpec<'_>) -> Result<Box<dyn Registration>>;
}

/// Registered memory. Dropping it deregisters it, and ignores a failure.
pub trait Registration: Debug + Send + Sync {
    /// The key that this device's own requests must carry.
    fn key(&self) -> LocalKey;
    /// Its first byte as peers name it, if they have any rights.
    fn remote(&self) -> Remote;
    /// Once this has succeeded no peer reaches the memory. It waits for none.
    fn deregister(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

/// Which way a transfer's bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer's memory.
    Read,
    /// To the peer's memory.
    Write,
}

/// One READ or WRITE. It is always signalled, and an empty one needs no valid keys.
#[derive(Clone, Copy, Debug)]
pub struct TransferRequest<'a> {
    /// Returned in the completion.
    pub wr_id: WrId,
    /// Which of the two.
    pub direction: Direction,
    /// The local sink or source.
    pub span: Span,
    /// The file that holds a source, if peers on this host may map it.
    pub file: Option<&'a Arc<SharedFile>>,
    /// The first of the peer's bytes.
    pub remote: Remote,
    /// On XRC it takes an SRQ of the peer, although it uses no receive.
    pub target: Target,
}
