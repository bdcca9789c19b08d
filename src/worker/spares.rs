//! Heap copies of UD packets, kept until they are acknowledged or their turn comes.
//!
//! They cannot stay in registered buffers: a slow peer would then starve the pools that every
//! connection shares.

use verbline_transport::device::Mtu;

/// Enough for several full windows without allocating.
const MOST_KEPT: usize = 512;

pub(super) struct StoredPacket {
    /// The whole datagram.
    pub bytes: Vec<u8>,
    /// How many of our messages its acknowledgement confirms.
    pub messages: u16,
}

#[derive(Default)]
pub(super) struct Spares(Vec<Vec<u8>>);

impl Spares {
    #[inline]
    pub fn store(&mut self, datagram: &[u8], messages: u16) -> StoredPacket {
        let mut bytes = self.0.pop().unwrap_or_else(|| Vec::with_capacity(Mtu::B4096.bytes()));
        bytes.extend_from_slice(datagram);
        StoredPacket { bytes, messages }
    }

    #[inline]
    pub fn recycle(&mut self, StoredPacket { mut bytes, .. }: StoredPacket) {
        if self.0.len() < MOST_KEPT {
            bytes.clear();
            self.0.push(bytes);
        }
    }
}
