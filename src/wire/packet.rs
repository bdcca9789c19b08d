//! The data path's packets. One packet is one work request and spends one receive buffer.
//!
//! ```text
//! packet   8-byte header, on UD a 12-byte sequence header, then any number of frames
//! header   bits 0..48 the receiver's token, 48..56 credits granted, 56..64 flags
//! frame    1 byte kind, 1 byte zero, 2 bytes body length, then the body
//! ```
//!
//! All integers are little-endian. A 32-byte message takes 44 bytes, or 56 on UD.

use serde::{Deserialize, Serialize};
use verbline_transport::unusually;

pub(crate) const PACKET_HEADER_LEN: usize = 8;
pub(crate) const FRAME_HEADER_LEN: usize = 4;
/// A first fragment's body begins with the length of the whole message.
pub(crate) const TOTAL_LEN_LEN: usize = 4;

/// Names a connection to the worker that receives on it: a slot in its table, and a salt that
/// differs from that of the slot's earlier connections. Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "u64")]
pub(crate) struct Token(u64);

impl Token {
    pub const BITS: u32 = 48;
    /// Marks a raw datagram, since no connection has it.
    pub const RAW: Self = Self(0);
    const SLOT_BITS: u32 = 20;
    const SALTS: u64 = (1 << (Self::BITS - Self::SLOT_BITS)) - 1;

    pub fn new(slot: usize, random: u64) -> Self {
        debug_assert!(slot < 1 << Self::SLOT_BITS);
        Self((1 + random % Self::SALTS) << Self::SLOT_BITS | slot as u64)
    }

    /// The token for this slot's next connection.
    pub fn successor(self) -> Self {
        Self::new(self.slot(), self.0 >> Self::SLOT_BITS)
    }

    #[inline]
    pub fn slot(self) -> usize {
        (self.0 % (1 << Self::SLOT_BITS)) as usize
    }

    #[inline]
    pub fn bits(self) -> u64 {
        self.0
    }
}

impl From<u64> for Token {
    /// Keeps the low 48 bits.
    #[inline]
    fn from(bits: u64) -> Self {
        Self(bits % (1 << Self::BITS))
    }
}

/// What a packet says about flow control.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Flow {
    /// How many more packets the receiver of this one may send.
    pub credits: u8,
    /// This packet spends no credit, but the one buffer kept for such packets. It has no frames.
    pub control: bool,
    /// The peer's last control packet has arrived, so it may send another.
    pub control_seen: bool,
    /// This packet spent the sender's last credit.
    pub hungry: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PacketHeader {
    pub token: Token,
    pub flow: Flow,
}

impl PacketHeader {
    #[inline]
    pub fn encode(self) -> [u8; PACKET_HEADER_LEN] {
        let Flow { credits, control, control_seen, hungry } = self.flow;
        let flags = u64::from(control) | u64::from(control_seen) << 1 | u64::from(hungry) << 2;
        (self.token.0 | u64::from(credits) << Token::BITS | flags << 56).to_le_bytes()
    }

    /// The header and what follows it. Unknown flags are ignored.
    #[inline]
    pub fn decode(packet: &[u8]) -> Option<(Self, &[u8])> {
        packet.split_first_chunk().map(|(header, rest)| (Self::of(*header), rest))
    }

    #[inline(always)]
    pub fn of(header: [u8; PACKET_HEADER_LEN]) -> Self {
        let bits = u64::from_le_bytes(header);
        let flag = |bit: u32| bits >> (56 + bit) & 1 != 0;
        let credits = (bits >> Token::BITS) as u8;
        let flow = Flow { credits, control: flag(0), control_seen: flag(1), hungry: flag(2) };
        Self { token: bits.into(), flow }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FrameKind {
    Message = 1,
    FirstFragment = 2,
    Fragment = 3,
    Close = 4,
    ReturnCredits = 5,
    // The rest belong to channels.
    Call = 6,
    Reply = 7,
    Item = 8,
    Publication = 9,
    Chunk = 10,
    Signal = 11,
    Alias = 12,
    /// For regions, not channels.
    Region = 16,
}

impl FrameKind {
    #[inline]
    fn of_channel(code: u16) -> Option<Self> {
        use FrameKind::*;
        let kinds = [Call, Reply, Item, Publication, Chunk, Signal, Alias];
        kinds.get(usize::from(code.wrapping_sub(Call as u16))).copied()
    }

    #[inline]
    pub fn header(self, body_len: usize) -> [u8; FRAME_HEADER_LEN] {
        debug_assert!(body_len <= u16::MAX.into());
        (self as u32 | (body_len as u32) << 16).to_le_bytes()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame<'a> {
    /// A whole message.
    Message(&'a [u8]),
    /// The start of a message that is `total_len` long.
    FirstFragment { total_len: u32, bytes: &'a [u8] },
    /// More of that message.
    Fragment(&'a [u8]),
    /// The sender has sent all its messages.
    Close,
    /// The sender gives up this many credits.
    ReturnCredits(u8),
    /// Its body is for the connection's channels to read.
    Channel(FrameKind, &'a [u8]),
    /// Its body is for the connection's regions to read.
    Region(&'a [u8]),
}

impl<'a> Frame<'a> {
    /// The first frame and what follows it. `None` if it is cut short or of no known kind.
    pub fn decode(frames: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (kind, body, rest) = Self::split(frames)?;
        let frame = if kind == FrameKind::Message as u16 {
            Self::Message(body)
        } else if let Some(kind) = FrameKind::of_channel(kind) {
            Self::Channel(kind, body)
        } else {
            Self::decode_other(kind, body)?
        };
        Some((frame, rest))
    }

    /// The first frame's body and what follows it, if it is whole and of this kind.
    #[inline(always)]
    pub fn decode_as(kind: FrameKind, frames: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
        let (code, body, rest) = Self::split(frames)?;
        (code == kind as u16).then_some((body, rest))
    }

    /// Whether the first frame says that it belongs to a channel.
    #[inline(always)]
    pub fn is_of_channel(frames: &[u8]) -> bool {
        let kinds = FrameKind::Call as u16..=FrameKind::Alias as u16;
        frames.first_chunk().is_some_and(|&code| kinds.contains(&u16::from_le_bytes(code)))
    }

    #[inline(always)]
    fn split(frames: &'a [u8]) -> Option<(u16, &'a [u8], &'a [u8])> {
        let (header, rest) = frames.split_first_chunk()?;
        let header = u32::from_le_bytes(*header);
        match rest.split_at_checked((header >> 16) as usize) {
            Some((body, rest)) => Some((header as u16, body, rest)),
            None => unusually(None),
        }
    }

    fn decode_other(kind: u16, body: &'a [u8]) -> Option<Self> {
        let is = |candidate: FrameKind| kind == candidate as u16;
        Some(match body {
            _ if is(FrameKind::Fragment) => Self::Fragment(body),
            _ if is(FrameKind::FirstFragment) => {
                let (total_len, bytes) = body.split_first_chunk()?;
                Self::FirstFragment { total_len: u32::from_le_bytes(*total_len), bytes }
            }
            _ if is(FrameKind::Region) => Self::Region(body),
            [] if is(FrameKind::Close) => Self::Close,
            &[credits] if is(FrameKind::ReturnCredits) => Self::ReturnCredits(credits),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_token_is_never_zero_and_differs_from_its_predecessor() {
        for random in [0, Token::SALTS - 1, Token::SALTS, u64::MAX] {
            let token = Token::new(0, random);
            assert!(token.bits() != 0 && token.successor().bits() != 0);
            assert!(token.successor() != token && token.successor().slot() == 0);
            assert_eq!(Token::from(token.bits()), token);
        }
    }

    proptest! {
        #[test]
        fn decoding_any_bytes_makes_progress_or_stops(bytes in prop::collection::vec(0..14u8, 0..64)) {
            let mut frames = &bytes[..];
            while let Some((_, rest)) = Frame::decode(frames) {
                prop_assert!(rest.len() + FRAME_HEADER_LEN <= frames.len());
                frames = rest;
            }
        }
    }
}
