//! The frames of the channels that share a connection: calls, streams and subscriptions.
//!
//! What is sent for every message has a fixed head of at most 12 bytes, so that a 32-byte call
//! fits one cache line. All else is a [`Signal`], encoded with postcard.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use verbline_transport::device::Remote;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::control::TransportCode;
use super::name::Name;

/// A channel's slot, and with the top bit whether it was the other side that opened it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ChannelId(pub u16);

impl ChannelId {
    /// How many each side may have open on one connection.
    pub const MAX_OPEN: usize = 4096;
    /// For a long message, if every other slot is taken.
    pub const SPARE: Self = Self(Self::MAX_OPEN as u16);
    /// No channel, but the connection's slices.
    pub const SLICES: Self = Self(Self::THEIRS - 1);
    const THEIRS: u16 = 1 << 15;

    #[inline]
    pub fn new(ours: bool, slot: usize) -> Self {
        Self(slot as u16 | if ours { 0 } else { Self::THEIRS })
    }

    /// The channel that the peer means.
    #[inline]
    pub fn from_peer(id: U16) -> Self {
        Self(id.get() ^ Self::THEIRS)
    }

    #[inline]
    pub fn is_ours(self) -> bool {
        self.0 & Self::THEIRS == 0
    }

    #[inline]
    pub fn slot(self) -> usize {
        (self.0 & !Self::THEIRS).into()
    }

    /// The head of a frame that needs no more than the channel.
    #[inline]
    pub fn head(self) -> [u8; 2] {
        self.0.to_le_bytes()
    }
}

/// Stands for a method or topic name in the frames of the side that defined it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Alias(pub u16);

impl Alias {
    pub const MAX_DEFINED: usize = 1024;
}

/// The head of a whole call or publication.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct NamedHead {
    pub channel: U16,
    pub alias: U16,
    /// A call's [`Timeout`], or a publication's sequence number.
    pub number: U64,
}

impl NamedHead {
    pub const LEN: usize = size_of::<Self>();

    #[inline]
    pub fn encode(channel: ChannelId, alias: Alias, number: u64) -> [u8; Self::LEN] {
        // As two words, which is how a device will read them back.
        let ids = u32::from(channel.0) | u32::from(alias.0) << u16::BITS;
        let mut head = [0; Self::LEN];
        head[..4].copy_from_slice(&ids.to_le_bytes());
        head[4..].copy_from_slice(&number.to_le_bytes());
        head
    }
}

/// The time that remains, in nanoseconds. Clocks need not agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Timeout(pub u64);

impl Timeout {
    pub const NONE: Self = Self(u64::MAX);

    /// Centuries count as no timeout.
    #[inline]
    pub fn new(time: std::time::Duration) -> Self {
        let whole = time.as_secs().saturating_mul(1_000_000_000);
        Self(whole.saturating_add(time.subsec_nanos().into()))
    }

    #[inline]
    pub fn get(self) -> Option<std::time::Duration> {
        (self != Self::NONE).then(|| std::time::Duration::from_nanos(self.0))
    }
}

/// What a channel is opened for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Opening {
    /// Either is followed by any metadata and then the request, which a stream leaves empty.
    Call {
        method: Name,
        timeout: Timeout,
    },
    Stream {
        method: Name,
        timeout: Timeout,
    },
    /// One-way messages.
    Messages,
    Subscription {
        pattern: Name,
        lag: LagCode,
        group: Option<GroupCode>,
    },
    /// One plain message, which is never refused. `End` says that it has been delivered.
    LongMessage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum LagCode {
    Wait,
    DropOldest,
    KeepLatest,
    Evict,
}

pub(crate) type GroupCode = (TransportCode, IpAddr);

/// What the bytes of a parcel are. A parcel is whatever crosses in chunks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Role {
    Metadata,
    Request,
    /// It ends the channel.
    Reply,
    Item,
    Publication {
        topic: Name,
        sequence: u64,
    },
    /// Words that explain a status. It ends the channel.
    Failure(Status),
    LongMessage,
}

/// How the accepting side ends a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Status {
    Done,
    Failed,
    Cancelled,
    TimedOut,
    UnknownMethod,
    Overloaded,
    Closing,
    TooLarge,
    Stalled,
    Evicted { missing: u64 },
}

/// Follows the channel's id in a signal frame.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Signal {
    Open(Opening),
    /// Chunks follow: at once up to [`EAGER_LEN`], and otherwise after `Proceed`.
    Begin {
        role: Role,
        len: u32,
    },
    Proceed,
    /// Widens the window by this many bytes.
    Credit(u64),
    /// The sender has no more items.
    Finish,
    /// From the side that opened the channel. It is answered with the end.
    Cancel,
    /// The last frame from the accepting side, after which the slot is free.
    End(Status),
    /// Asks for the number back, once all before it has been delivered.
    Sync(u64),
    Synced(u64),
    /// The subscription is in force. `position` counts all that has been published and matches.
    Confirmed {
        epoch: u64,
        position: u64,
    },
    Gap {
        topic: Option<Name>,
        missing: u64,
    },
    /// The last sequence number that has gone to a topic's multicast group.
    Mark {
        topic: Name,
        sequence: u64,
    },
    /// The receiver has no room to give yet, but is making progress towards it.
    Alive,
    /// Instead of `Proceed`: the parcel may also come in slices. A chunk still ends it, if need be
    /// an empty one.
    Pull,
    /// The parcel's next bytes can be READ until this is answered.
    Slice {
        remote: Remote,
        len: u32,
    },
    /// For the connection's oldest unanswered slice. Unless it was taken, it and all the rest of
    /// its parcel must come in chunks.
    Answer {
        taken: bool,
    },
}

impl Signal {
    /// What the smallest packet leaves.
    pub const MAX_LEN: usize = 230;
    pub const MAX_SLICE_SIGNAL_LEN: usize = 21;
}

/// A parcel up to this long needs no leave.
pub(crate) const EAGER_LEN: usize = 256 << 10;
/// The longest plain message that may come in fragments.
pub(crate) const MAX_FRAGMENTED_LEN: usize = 1 << 20;
/// From this length on a parcel goes by rendezvous where it can, and a plain message is a parcel.
/// Peers need not agree on it.
pub(crate) const LEAST_PULLED_LEN: usize = 512 << 10;
const _: () = assert!(EAGER_LEN < LEAST_PULLED_LEN && LEAST_PULLED_LEN <= MAX_FRAGMENTED_LEN);

/// In each direction of a connection.
pub(crate) const MAX_UNANSWERED_SLICES: usize = 2;
/// Only a parcel's last slice may be shorter.
pub(crate) const LEAST_SLICE_LEN: usize = 64 << 10;

/// Follows the packet header in a multicast publication, before the topic and the payload.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct MulticastHead {
    pub epoch: U64,
    pub sequence: U64,
    pub topic_len: u8,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_signals_fit_the_smallest_packet() {
        let name = Name::new(&"n".repeat(Name::MAX_LEN)).unwrap();
        let group = Some((TransportCode(255), IpAddr::from([0xff; 16])));
        let publication = Role::Publication { topic: name.clone(), sequence: u64::MAX };
        for signal in [
            Signal::Open(Opening::Call { method: name.clone(), timeout: Timeout::NONE }),
            Signal::Open(Opening::Subscription {
                pattern: name.clone(),
                lag: LagCode::Evict,
                group,
            }),
            Signal::Begin { role: publication, len: u32::MAX },
            Signal::Gap { topic: Some(name.clone()), missing: u64::MAX },
            Signal::Mark { topic: name, sequence: u64::MAX },
        ] {
            let bytes = postcard::to_stdvec(&signal).unwrap();
            assert!(bytes.len() <= Signal::MAX_LEN, "{signal:?} takes {}", bytes.len());
            assert_eq!(postcard::from_bytes(&bytes), Ok(signal));
        }
    }

    #[test]
    fn the_room_that_is_made_for_a_slice_holds_any() {
        let key = verbline_transport::device::RemoteKey(u32::MAX);
        let slice = Signal::Slice { remote: Remote { address: u64::MAX, key }, len: u32::MAX };
        assert_eq!(postcard::to_stdvec(&slice).unwrap().len(), Signal::MAX_SLICE_SIGNAL_LEN);
    }
}
