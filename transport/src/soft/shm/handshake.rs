//! The first message in each direction on a link's socket. Numbers are little-endian.

use std::io;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::soft::link::{Magic, is_exhaustion};

/// Names the layout of these messages and of the shared memory.
pub(super) const MAGIC: Magic = Magic(*b"VERBSHM1");

/// It comes with the ring, the dialler's sleep word and its send memory.
#[derive(Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Hello {
    pub magic: Magic,
    pub send_memory: U64,
    pub source: [u8; 16],
    pub endpoint: u8,
}

/// A welcome comes with the acceptor's bell and its sleep word.
#[derive(Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Answer {
    magic: Magic,
    outcome: u8,
}

const WELCOME: u8 = 0;
const REFUSED: u8 = 1;
const EXHAUSTED: u8 = 2;

impl Hello {
    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        decode(bytes)
    }
}

impl Answer {
    pub const WELCOME: Self = Self { magic: MAGIC, outcome: WELCOME };

    pub fn refusal(cause: &io::Error) -> Self {
        Self { magic: MAGIC, outcome: if is_exhaustion(cause) { EXHAUSTED } else { REFUSED } }
    }

    /// Fails unless it is a welcome.
    pub fn check(bytes: &[u8]) -> io::Result<()> {
        match decode::<Self>(bytes)?.outcome {
            WELCOME => Ok(()),
            EXHAUSTED => {
                let cause = "the peer is out of descriptors or mappings, or of links for us";
                Err(io::Error::new(io::ErrorKind::QuotaExceeded, cause))
            }
            _ => Err(io::ErrorKind::ConnectionRefused.into()),
        }
    }
}

/// The version comes first, since another's message may have any length.
fn decode<T: FromBytes>(bytes: &[u8]) -> io::Result<T> {
    MAGIC.check(bytes)?;
    T::read_from_bytes(bytes).map_err(|_| io::ErrorKind::InvalidData.into())
}
