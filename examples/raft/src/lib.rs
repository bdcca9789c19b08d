//! A replicated key-value store: openraft for consensus, and Verbline for all that it sends.

#![forbid(unsafe_code)]

mod client;
mod cluster;
mod member;
mod network;
mod protocol;
mod settings;
mod storage;

pub use client::Client;
pub use cluster::Cluster;
pub use member::run_member;
pub use protocol::{MAX_PAIR_LEN, MemberId, Status, Transfer};
pub use settings::Settings;

/// The program only reports its errors, so their text is all that it needs.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

openraft::declare_raft_types!(
    Types:
        D = protocol::Command,
        R = Option<bytes::Bytes>,
        NodeId = MemberId,
        Node = openraft::EmptyNode,
        SnapshotData = storage::Image,
);

type Raft = openraft::Raft<Types>;
type Entry = openraft::Entry<Types>;
type LogId = openraft::LogId<MemberId>;
type Vote = openraft::Vote<MemberId>;
type SnapshotMeta = openraft::SnapshotMeta<MemberId, openraft::EmptyNode>;
