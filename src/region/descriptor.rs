//! What a peer needs in order to use a grant.

use std::fmt;

use bytes::Bytes;
use verbline_transport::device::{Remote, RemoteKey};
use zerocopy::IntoBytes;

use crate::wire::packet::Token;
use crate::wire::region::{GrantId, RawDescriptor};
use crate::{Error, ErrorKind};

/// What a grant lets its peer do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// Read the range, which nothing can write meanwhile.
    Read,
    /// Write the range, which nothing else can read or write meanwhile.
    Write,
}

/// Names a [`Grant`](crate::Grant) to its peer, which uses it in a [`Batch`](crate::Batch). It can
/// travel by any means, but works only on the connection that it was granted on.
///
/// With the feature `serde` it can be part of a typed request or reply.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Descriptor(RawDescriptor);

/// A connection's tokens, at the end that grants and at the other.
type Ends = [Token; 2];

impl Descriptor {
    pub(crate) fn new(
        [owner, holder]: Ends,
        grant: GrantId,
        access: Access,
        len: usize,
        remote: Option<Remote>,
    ) -> Self {
        let writable = if access == Access::Write { RawDescriptor::WRITABLE } else { 0 };
        let Remote { address, key } = remote.unwrap_or_default();
        let raw = RawDescriptor {
            flags: writable | remote.map_or(0, |_| RawDescriptor::KEYED),
            slot: grant.slot.into(),
            key: key.0.into(),
            generation: grant.generation.into(),
            owner: owner.bits().into(),
            holder: holder.bits().into(),
            address: address.into(),
            len: (len as u64).into(),
            ..RawDescriptor::default()
        };
        Self(raw.sealed())
    }

    /// The length of the granted range. A batch counts offsets from that range's start.
    pub fn len(&self) -> usize {
        self.0.len.get() as usize
    }

    /// Whether the granted range has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What it allows.
    pub fn access(&self) -> Access {
        if self.0.flags & RawDescriptor::WRITABLE == 0 { Access::Read } else { Access::Write }
    }

    /// A few dozen bytes, for [`from_bytes`](Self::from_bytes).
    pub fn to_bytes(&self) -> Bytes {
        Bytes::copy_from_slice(self.0.as_bytes())
    }

    /// The descriptor that [`to_bytes`](Self::to_bytes) was given.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the bytes have been cut, extended or damaged.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        RawDescriptor::decode(bytes).map(Self).ok_or_else(|| {
            let message = "the descriptor is malformed; pass exactly what `to_bytes` gave";
            Error::new(ErrorKind::InvalidInput, message)
        })
    }

    pub(crate) fn grant(&self) -> GrantId {
        self.0.grant()
    }

    /// `None` if its bytes go in frames.
    pub(crate) fn remote(&self) -> Option<Remote> {
        let remote = Remote { address: self.0.address.get(), key: RemoteKey(self.0.key.get()) };
        (self.0.flags & RawDescriptor::KEYED != 0).then_some(remote)
    }

    /// Whether it allows that use, revocation aside.
    pub(crate) fn check(
        &self,
        ends: Ends,
        access: Access,
        offset: usize,
        len: usize,
    ) -> Result<(), Error> {
        let why = if ends.map(Token::bits) != [self.0.owner.get(), self.0.holder.get()] {
            "was granted on another connection; ask this peer for a new one".to_owned()
        } else if access != self.access() {
            format!("allows {:?}, not {access:?}; ask for a grant that does", self.access())
        } else if offset.checked_add(len).is_none_or(|end| end > self.len()) {
            format!("covers {} bytes, not {len} from offset {offset}; stay within it", self.len())
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidInput, format_args!("the descriptor {why}")))
    }
}

/// Without its key, which logs should not have.
impl fmt::Debug for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut descriptor = f.debug_struct("Descriptor");
        descriptor.field("access", &self.access()).field("len", &self.len()).finish_non_exhaustive()
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Descriptor {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.as_bytes().serialize(serializer)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Descriptor {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_bytes(&Vec::<u8>::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
