//! A connection's row: whom it is with, and what holds it up.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ConnectionInfo;
use crate::metrics::flow::Flow;
use crate::wire::control::Escaped;

/// One connection.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Connection {
    /// Names it within its node. It changes if the connection falls back to another transport.
    pub id: u64,
    /// The worker that it belongs to.
    pub worker: usize,
    /// The address that this side dialled. `None` if the peer did the dialling.
    pub dialled: Option<String>,
    /// The node at the other end, once the handshake is done.
    pub peer: Option<Peer>,
    /// The worker at the other end.
    pub peer_worker: Option<usize>,
    /// `shm`, `rdma` or `tcp`, once one has been chosen.
    pub transport: Option<String>,
    /// That transport's device.
    pub device: Option<String>,
    /// `rc`, `ud` or `xrc`.
    pub qp: String,
    /// The QP that it sends on.
    pub lqpn: Option<u32>,
    /// On the dialling side, each better transport and why it is not used.
    pub skipped: Vec<Skipped>,
    /// How far its life has come.
    pub state: ConnectionState,
    /// What its sending waits for at this moment, if anything.
    pub waiting_for: Option<Wait>,
    /// `None` if its worker did not answer, or does not have it yet.
    pub flow: Option<Flow>,
}

/// Another node. It displays, escaped, as its name and address.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Peer {
    /// Its [id](crate::NodeId), as it displays. It is empty for a peer that was refused.
    pub node: String,
    /// The name that it gives itself.
    pub name: Option<String>,
    /// Its end of the TCP session.
    pub address: String,
    /// Where it says that it can be dialled.
    pub listening: Option<String>,
}

/// A transport that is not used.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Skipped {
    /// `shm`, `rdma` or `tcp`.
    pub transport: String,
    /// Why not, for people.
    pub reason: String,
}

vocabulary! {
    /// How far a [`Connection`]'s life has come. It is `Unknown` if only a worker that did not
    /// answer could tell.
    ConnectionState {
        /// No packet has come from the peer yet.
        Connecting "connecting",
        /// It is up.
        Open "open",
        /// It is delivering what both sides had accepted.
        Closing "closing",
        /// It has ended, and the device has yet to let go of its buffers.
        Draining "draining",
    }
}

vocabulary! {
    /// What holds a [`Connection`] up. [`Connection::diagnosis`] says more.
    Wait {
        /// Its own worker is not being polled.
        Polling "polling",
        /// The session with the peer node.
        Handshake "handshake",
        /// The accepting worker's answer.
        Acceptance "acceptance",
        /// The first packet, which proves the data path.
        FirstPacket "first-packet",
        /// The peer has promised no receive buffer.
        Credits "credits",
        /// UD's congestion window is full.
        Acks "acks",
        /// It has its share of the send queue or the send pool.
        SendQueue "send-queue",
        /// A stream's or subscription's window is full.
        Reader "reader",
        /// The peer has yet to make room for a long payload, or to READ it.
        Transfer "transfer",
        /// The peer's handlers.
        Replies "replies",
    }
}

impl Wait {
    fn meaning(self) -> &'static str {
        match self {
            Self::Polling => "its worker is not being polled; look for a handler that blocks",
            Self::Handshake => "the handshake is not done; check the address and any firewall",
            Self::Acceptance => "the accepting worker has not answered; it must be polled",
            Self::FirstPacket => "no packet has come yet; `verbline doctor ADDR` tests the path",
            Self::Credits => "it is out of credits: the peer's worker is behind, or is not polled",
            Self::Acks => "it waits for ACKs: packets are being lost, or the peer is not polled",
            Self::SendQueue => {
                "its share of the send queue is full: the link or the peer is behind"
            }
            Self::Reader => "the peer's program is not reading a stream or a subscription",
            Self::Transfer => "a long payload waits for the peer to take it",
            Self::Replies => "calls wait for the peer to answer them",
            Self::Unknown => "it waits for something that this release does not know",
        }
    }
}

impl Connection {
    /// Why it may be slow, in one line for people, with peers' text escaped. It is empty if nothing
    /// stands out.
    pub fn diagnosis(&self) -> String {
        let mut reasons: Vec<_> = self.waiting_for.iter().map(|it| it.meaning().into()).collect();
        if let Some(Flow { paused, traffic, .. }) = self.flow {
            if paused {
                reasons.push("this program has not read what came, so the peer is held".to_owned());
            }
            // A few are probes, sent whenever the peer is slow to poll. Beyond that, 1% is news.
            if traffic.retransmissions >= 32.max(traffic.bytes_sent / 4096 / 100) {
                reasons.push(format!("{} packets were sent again", traffic.retransmissions));
            }
        }
        // That shared memory does not reach another host is no news.
        if self.transport.as_deref() == Some("tcp") {
            let rdma = self.skipped.iter().filter(|skipped| skipped.transport == "rdma");
            reasons
                .extend(rdma.map(|it| format!("it is on tcp, not rdma: {}", Escaped(&it.reason))));
        }
        reasons.join("; ")
    }
}

impl Peer {
    pub(crate) fn of(info: &ConnectionInfo) -> Self {
        Self {
            node: info.peer_node.to_string(),
            name: info.peer_name.clone(),
            address: info.peer_address.to_string(),
            listening: info.peer_listening.clone(),
        }
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = Escaped(&self.address);
        match &self.name {
            Some(name) => f.pad(&format!("{} ({address})", Escaped(name))),
            None => f.pad(&address.to_string()),
        }
    }
}
