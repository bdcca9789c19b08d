//! What two nodes say over their TCP session, encoded with postcard.
//!
//! A later version may append fields to a message, which older ones ignore, and may add messages
//! and variants, which it sends only to peers whose greeting has the matching feature bit.

use serde::{Deserialize, Serialize};
use verbline_transport::device::{Address, Invitation, Mtu, QpNumber, SrqNumber};
use verbline_transport::queue::QpEnd;

use super::name::Name;
use super::packet::Token;
use crate::Transport;

/// The first bytes in each direction.
pub(crate) const MAGIC: &[u8; 8] = b"VERBLINE";
pub(crate) const VERSIONS: Versions = Versions { oldest: 1, newest: 1 };

macro_rules! wire_id {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub(crate) struct $name(pub $inner);
    };
}

wire_id!(
    /// One life of one node: random, and new at every start.
    NodeId([u64; 2])
);
wire_id!(
    /// A listening address. Random, so that only a peer that has dialled it can connect to it.
    ListenerKey(u64)
);
wire_id!(
    /// A connection within a session: even if the side that dialled the session began it.
    ConnectionNumber(u64)
);
wire_id!(
    /// An XRC send QP and its receive QP, numbered by the sending side.
    XrcPair(u64)
);
wire_id!(
    /// A worker's place in its node.
    WorkerIndex(u16)
);
wire_id!(
    /// A transport as a number, so that an offer of a newer one can be passed over.
    TransportCode(u8)
);

wire_id!(
    /// Why a session is ended. One that is not known counts as a fault.
    Cause(u8)
);

impl Cause {
    pub const FAULT: Self = Self(0);
    pub const REFUSED: Self = Self(1);
    pub const SILENCE: Self = Self(2);
}

impl From<Transport> for TransportCode {
    fn from(transport: Transport) -> Self {
        match transport {
            Transport::Shm => Self(1),
            Transport::Rdma => Self(2),
            Transport::Tcp => Self(3),
        }
    }
}

/// Words from the peer, for people.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Text(String);

impl Text {
    const MAX_CHARS: usize = 400;

    pub fn new(text: impl ToString) -> Self {
        Self(text.to_string().chars().take(Self::MAX_CHARS).collect())
    }
}

impl std::fmt::Display for Text {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Escaped(&Self::new(&self.0).0).fmt(f)
    }
}

/// Displays a peer's words so that they cannot forge log lines or drive a terminal.
pub(crate) struct Escaped<'a>(pub &'a str);

impl std::fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '"' | '\'' | '\\' => write!(f, "{c}"),
            _ => write!(f, "{}", c.escape_debug()),
        })
    }
}

/// The protocol versions that the sender speaks. Both use the highest that they share. Whatever
/// else a later version changes, its greeting begins with these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Versions {
    pub oldest: u16,
    pub newest: u16,
}

/// The first message of each side.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Greeting {
    pub versions: Versions,
    pub features: u64,
    pub node: NodeId,
    pub nonce: [u64; 2],
    pub has_key: bool,
    /// How long the sender waits for a sign of life.
    pub peer_timeout_ms: u64,
    pub offers: Vec<Offer>,
}

#[cfg(test)]
impl Greeting {
    pub fn sample() -> Self {
        Self {
            versions: VERSIONS,
            features: 0,
            node: NodeId([1, 2]),
            nonce: [3, 4],
            has_key: false,
            peer_timeout_ms: 5000,
            offers: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub transport: TransportCode,
    /// Or why the sender cannot use that transport.
    pub port: Result<OfferedPort, Text>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct OfferedPort {
    pub address: Address,
    pub xrc: bool,
}

/// The listener's proof, for a dialler that has given its own and is admitted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub listener: ListenerKey,
    /// The listener already has a session with the dialler.
    pub acquainted: bool,
    pub introduction: Introduction,
}

/// Every message after the greeting.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Message {
    Heartbeat,
    Connect(Request),
    Accept {
        number: ConnectionNumber,
        end: End,
    },
    /// The sender's program has been given all that the receiver sent, up to its close.
    SawClose {
        number: ConnectionNumber,
    },
    /// Ends a connection, or refuses one.
    Disconnect {
        number: ConnectionNumber,
        farewell: Farewell,
    },
    /// Asks for an XRC receive QP connected to this send QP.
    OpenXrc {
        pair: XrcPair,
        transport: TransportCode,
        sender: QpEnd,
    },
    XrcOpened {
        pair: XrcPair,
        receiver: Result<QpEnd, Text>,
    },
    CloseXrc {
        pair: XrcPair,
    },
    /// Lets the receiver reach the sender's device, for the request or answer that follows.
    Invite {
        transport: TransportCode,
        invitation: Invitation,
    },
    /// The dialler's proof. Either side sends it again if its address may have changed.
    Introduce(Introduction),
    Welcome(Welcome),
    /// The sender refuses or ends the session.
    Goodbye {
        cause: Cause,
        reason: Text,
    },
    /// The sender's ports have changed. These replace the offers in its greeting.
    Offers(Vec<Offer>),
}

/// What a node says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Introduction {
    pub name: Option<Name>,
    pub address: Option<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Request {
    pub number: ConnectionNumber,
    pub listener: ListenerKey,
    pub worker: Option<WorkerIndex>,
    pub transport: TransportCode,
    pub end: End,
}

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct End {
    pub token: Token,
    pub worker: WorkerIndex,
    pub max_message_len: u32,
    /// The size of its receive buffers.
    pub max_packet_len: u16,
    /// What each channel may have uncredited towards it.
    pub window: u32,
    pub queues: Queues,
}

/// Where one end sends from and receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Queues {
    Rc(QpEnd),
    Ud { address: Address, mtu: Mtu, qp: QpNumber, first_sequence: u32 },
    Xrc { sends_on: XrcPair, srq: SrqNumber },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Farewell {
    pub reason: Text,
    /// How many of the receiver's messages the sender's program was given, at least.
    pub delivered: u64,
    /// The sender's device or its path failed, so another transport may do better.
    pub path_failed: bool,
}

impl Farewell {
    pub fn new(reason: impl ToString, delivered: u64) -> Self {
        Self { reason: Text::new(reason), delivered, path_failed: false }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_text_cannot_break_the_line_or_reach_the_terminal() {
        let text = Text(format!("it's \"x\"\n\u{1b}[2J\u{202e}é{}", "y".repeat(1000)));
        let shown = text.to_string();
        assert!(shown.starts_with(r#"it's "x"\n\u{1b}[2J\u{202e}é"#), "{shown}");
        assert!(shown.len() < 500);
    }
}
