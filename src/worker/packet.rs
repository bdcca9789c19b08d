//! A packet while it is being filled, and what its completion says of it.

use verbline_transport::queue::{SendBuffer, SendTag};

use crate::wire::packet::{FRAME_HEADER_LEN, FrameKind, Token};

/// Where a packet is put together if the device will copy it during the post.
#[repr(align(64))]
pub(super) struct InlinePacket(pub [u8; 192]);

/// Whose a send is, and how many messages its success confirms.
#[derive(Clone, Copy)]
pub(super) struct Receipt {
    pub connection: Token,
    pub messages: u16,
}

impl Receipt {
    #[inline]
    pub fn tag(self) -> SendTag {
        SendTag(self.connection.bits() | u64::from(self.messages) << Token::BITS)
    }

    #[inline]
    pub fn of(SendTag(bits): SendTag) -> Self {
        Self { connection: bits.into(), messages: (bits >> Token::BITS) as u16 }
    }
}

/// A packet that has a buffer and a credit, and takes frames until it is sealed.
pub(super) struct OpenPacket {
    pub buffer: SendBuffer,
    pub len: usize,
    pub capacity: usize,
    pub messages: u16,
    pub calls: usize,
}

impl OpenPacket {
    #[inline]
    pub fn fits(&self, body_len: usize) -> bool {
        FRAME_HEADER_LEN + body_len <= self.capacity - self.len
    }

    /// The longest body that fits, given that one does.
    pub fn room(&self) -> usize {
        self.capacity - self.len - FRAME_HEADER_LEN
    }

    /// Nothing is added if `fill` panics.
    #[inline(always)]
    pub fn add(&mut self, kind: FrameKind, body_len: usize, fill: impl FnOnce(&mut [u8])) {
        let end = self.len + FRAME_HEADER_LEN + body_len;
        let (header, body) = self.buffer.bytes_mut()[self.len..end].split_at_mut(FRAME_HEADER_LEN);
        header.copy_from_slice(&kind.header(body_len));
        fill(body);
        self.len = end;
        self.messages += u16::from(matches!(kind, FrameKind::Message | FrameKind::Close));
    }
}
