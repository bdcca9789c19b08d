//! The packets of READ and WRITE, as every link carries them.
//!
//! A WRITE is one packet. A READ is one packet each way, and the engine that owns the memory
//! sends the second.

use crate::block::{SharedFile, StampValue};
use crate::device::{Remote, RemoteKey};

/// The longest READ or WRITE. Other packets wait for at most a few copies of this length.
pub(crate) const MAX_TRANSFER: usize = 256 << 10;

/// Ties a response to its READ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    /// The READ's place in its QP's sends.
    pub sequence: u32,
    /// Counts an engine's READs, and so tells it from one of an earlier QP in the same slot.
    pub serial: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    /// The payload goes there.
    Write(Remote),
    Read {
        remote: Remote,
        len: u32,
        ticket: Ticket,
    },
    /// The payload is what was read.
    Response(Ticket),
    /// The memory was revoked after the READ had been accepted.
    Denial(Ticket),
}

pub(crate) type Encoded = [u64; 4];

impl Operation {
    pub fn encode(self) -> Encoded {
        const NONE: Ticket = Ticket { sequence: 0, serial: 0 };
        let (kind, remote, len, ticket) = match self {
            Self::Write(remote) => (1, remote, 0, NONE),
            Self::Read { remote, len, ticket } => (2, remote, len, ticket),
            Self::Response(ticket) => (3, Remote::default(), 0, ticket),
            Self::Denial(ticket) => (4, Remote::default(), 0, ticket),
        };
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        [kind, remote.address, pair(remote.key.0, len), pair(ticket.sequence, ticket.serial)]
    }

    pub fn decode([kind, address, key_and_len, ticket]: Encoded) -> Option<Self> {
        let remote = Remote { address, key: RemoteKey(key_and_len as u32) };
        let len = (key_and_len >> 32) as u32;
        let ticket = Ticket { sequence: ticket as u32, serial: (ticket >> 32) as u32 };
        match kind {
            1 => Some(Self::Write(remote)),
            2 if len as usize <= MAX_TRANSFER => Some(Self::Read { remote, len, ticket }),
            3 => Some(Self::Response(ticket)),
            4 => Some(Self::Denial(ticket)),
            _ => None,
        }
    }
}

/// Leave for a link to have its peer copy a payload straight from the file that holds it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Loan<'a> {
    pub file: &'a SharedFile,
    /// The copy is good only while the file bears this, if it is given.
    pub stamp: Option<StampValue>,
}
