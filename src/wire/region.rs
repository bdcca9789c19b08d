//! Descriptors, and the frames that regions need beside READ and WRITE.

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The live grants on one connection, each way.
pub(crate) const MOST_GRANTS: usize = 4096;
/// The pieces and notices that may be unanswered on one connection, each way.
pub(crate) const MOST_IN_FLIGHT: usize = 16;
pub(crate) const LONGEST_PIECE: usize = 256 << 10;
/// It fits one packet at the least MTU.
pub(crate) const LONGEST_NOTICE: usize = 200;

/// Names a grant on its connection. A slot's later grants have greater generations, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct GrantId {
    pub slot: u16,
    pub generation: u64,
}

/// The start of a region frame. `Confirm`, `Get` and `Notice` are answered in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Head {
    /// This grant has ended, as have all earlier ones in its slot.
    Revoked(GrantId),
    /// The bytes that follow are to be written, unless the grant has ended.
    Put {
        grant: GrantId,
        offset: u64,
    },
    /// Asks whether the grant still holds, and so whether every `Put` so far was written.
    Confirm(GrantId),
    Get {
        grant: GrantId,
        offset: u64,
        len: u32,
    },
    /// The bytes that follow are for the program.
    Notice,
    /// The bytes that follow answer the oldest `Get`.
    Data,
    /// The oldest request was carried out, or refused.
    Done {
        succeeded: bool,
    },
}

impl Head {
    pub const LONGEST: usize = 32;

    pub fn encode(self, buffer: &mut [u8; Self::LONGEST]) -> &[u8] {
        postcard::to_slice(&self, buffer).expect("the buffer holds the longest head")
    }

    /// The head, and the bytes after it.
    pub fn decode(body: &[u8]) -> Option<(Self, &[u8])> {
        let (head, bytes) = postcard::take_from_bytes::<Self>(body).ok()?;
        let longest = match head {
            Self::Put { .. } | Self::Data => usize::MAX,
            Self::Notice => LONGEST_NOTICE,
            Self::Get { len, .. } if len as usize > LONGEST_PIECE => return None,
            Self::Revoked(_) | Self::Confirm(_) | Self::Get { .. } | Self::Done { .. } => 0,
        };
        (bytes.len() <= longest).then_some((head, bytes))
    }
}

/// All that using a grant takes, so that nothing has to arrive before it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RawDescriptor {
    pub version: u8,
    pub flags: u8,
    pub slot: U16,
    pub key: U32,
    pub generation: U64,
    /// The connection's token at the end that granted, and at the other.
    pub owner: U64,
    pub holder: U64,
    pub address: U64,
    pub len: U64,
    pub checksum: U64,
}

impl RawDescriptor {
    const VERSION: u8 = 1;
    pub const WRITABLE: u8 = 1;
    /// The key and address are valid. Otherwise the bytes go in frames.
    pub const KEYED: u8 = 2;

    pub fn sealed(mut self) -> Self {
        self.version = Self::VERSION;
        let covered = &self.as_bytes()[..size_of::<Self>() - size_of::<U64>()];
        let fnv_1a = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        self.checksum = covered.iter().fold(0xcbf2_9ce4_8422_2325, fnv_1a).into();
        self
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Self::read_from_bytes(bytes).ok().filter(|raw| {
            *raw == raw.sealed()
                && raw.flags & !(Self::WRITABLE | Self::KEYED) == 0
                && usize::from(raw.slot.get()) < MOST_GRANTS
                && usize::try_from(raw.len.get()).is_ok()
        })
    }

    pub fn grant(&self) -> GrantId {
        GrantId { slot: self.slot.get(), generation: self.generation.get() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_head_fits_its_buffer() {
        let grant = GrantId { slot: u16::MAX, generation: u64::MAX };
        let head = Head::Get { grant, offset: u64::MAX, len: LONGEST_PIECE as u32 };
        assert_eq!(Head::decode(head.encode(&mut [0; _])), Some((head, &[][..])));
    }
}
