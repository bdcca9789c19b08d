//! The methods that a member serves, and what they carry.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// A call: openraft's `AppendEntriesRequest`, which is also its heartbeat.
pub const APPEND: &str = "raft.append";
/// A call: openraft's `VoteRequest`.
pub const VOTE: &str = "raft.vote";
/// A stream: the vote and the snapshot's metadata, then its parts. One response comes back.
pub const SNAPSHOT: &str = "raft.snapshot";
/// A call: a [`Command`] for a [`Reply`].
pub const EXECUTE: &str = "kv.execute";
/// A call: a key for its value in this member's copy.
pub const PEEK: &str = "kv.peek";
/// A call: nothing for a [`Status`].
pub const STATUS: &str = "kv.status";

/// The most bytes in a key and its value. openraft allows an append one heartbeat interval.
pub const MAX_PAIR_LEN: usize = 128 << 10;

/// A member's place in the list of addresses.
pub type MemberId = usize;

/// What a member calls itself, and what those who dial it insist on.
pub fn member_name(id: MemberId) -> String {
    format!("member-{id}")
}

/// A read goes through the log too, which is the simplest way to make it linearizable.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    Put { key: String, value: Bytes },
    Get { key: String },
}

impl Command {
    pub fn pair_len(&self) -> usize {
        match self {
            Self::Put { key, value } => key.len() + value.len(),
            Self::Get { key } => key.len(),
        }
    }
}

/// A redirection is a value and not a handler's error, so that the client can match on it.
#[derive(Serialize, Deserialize)]
pub enum Reply {
    Done(Option<Bytes>),
    NotLeader { leader: Option<MemberId> },
}

/// One member's view.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// Every election raises it.
    pub term: u64,
    /// Whom it takes for the leader.
    pub leader: Option<MemberId>,
    /// The index of the last entry in its copy of the table.
    pub applied: Option<u64>,
    /// The index of the last entry that its log has given up for a snapshot.
    pub purged: Option<u64>,
    /// The transport to each member that it has dialled.
    pub transports: BTreeMap<MemberId, String>,
    /// The last snapshot that this process received.
    pub received: Option<Transfer>,
}

/// How a snapshot arrived.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Transfer {
    /// Its length on the stream.
    pub bytes: u64,
    /// From its first message to its last.
    pub took: Duration,
    /// How many arrived in that time.
    pub heartbeats: u64,
}
