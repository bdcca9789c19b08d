//! What a node has counted, for each worker, peer and topic.
//!
//! Take a [`Metrics`] from [`Worker::metrics`](crate::Worker::metrics) or
//! [`Node::metrics`](crate::Node::metrics), and read its fields or render it with [`prometheus`].
//! No counter falls while its worker lives, whatever becomes of the connections that it counted.

pub(crate) mod flow;
mod prometheus;
pub(crate) mod stats;

use serde::{Deserialize, Serialize};
use verbline_transport::queue::Budget;

pub use self::prometheus::prometheus;
use self::stats::Stats;

/// Stands for all the peers, or all the topics, that came after a worker's limit of names.
pub const OTHERS: &str = "(others)";

/// A node's counters and gauges at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Metrics {
    /// The node's [id](crate::NodeId), as it displays.
    pub node: String,
    /// The node's [name](crate::Builder::name).
    pub name: Option<String>,
    /// The devices that it has open. All its workers share them.
    pub devices: Vec<DeviceMetrics>,
    /// Its workers, in order. One that has been dropped is left out.
    pub workers: Vec<WorkerMetrics>,
    /// The sum of the [`Gap`](crate::Gap)s that a [`Node`](crate::Node)'s subscriptions have
    /// returned. Unlike [`Traffic::gaps`] it includes what they dropped themselves, and what was
    /// published between two connections.
    pub missed_publications: u64,
}

/// The memory that a node has pinned on one device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DeviceMetrics {
    /// The device's name.
    pub device: String,
    /// What its buffers and transfers pin, and an estimate for its queues' rings. It is 0 on the
    /// software device.
    pub pinned_bytes: usize,
    /// The locked-memory limit, if that binds it.
    pub pinned_limit: Option<usize>,
}

impl DeviceMetrics {
    pub(crate) fn of(device: &str, budget: &Budget) -> Self {
        Self { device: device.into(), pinned_bytes: budget.pinned(), pinned_limit: budget.limit() }
    }
}

/// One worker's part of [`Metrics`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct WorkerMetrics {
    /// Its [index](crate::Worker::index).
    pub worker: usize,
    /// False if it was not polled within 500 ms of being asked. The rest is then what it said last.
    pub responsive: bool,
    /// What [`Worker::stats`](crate::Worker::stats) returns.
    pub stats: Stats,
    /// The sum over its peers.
    pub traffic: Traffic,
    /// The first 256 peers that it has had, and [`OTHERS`].
    pub peers: Vec<PeerMetrics>,
    /// The first 1,024 topics that it publishes, and [`OTHERS`].
    pub topics: Vec<TopicMetrics>,
}

/// All of a worker's connections with one peer, past and present.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PeerMetrics {
    /// Its name, or else the address that it listens at, or else its IP address. These outlast a
    /// restart. The peer chooses the first two, so escape this before printing it.
    pub peer: String,
    /// Connections that are up now.
    pub connections: usize,
    /// Connections that have come up.
    pub connects: u64,
    /// Those of them that this worker dialled after an earlier one that it dialled had ended.
    pub reconnects: u64,
    /// Those of them that ended with an error.
    pub failures: u64,
    /// What they have carried.
    pub traffic: Traffic,
}

/// What has crossed one connection, or several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Traffic {
    /// Plain messages, requests, replies, stream messages and publications that are not multicast.
    pub messages_sent: u64,
    /// The same, from the peer.
    pub messages_received: u64,
    /// The bytes of packets with Verbline's headers, and of long payloads that the peer READ.
    /// Retransmissions, bare ACKs and batches on regions are left out.
    pub bytes_sent: u64,
    /// The same, from the peer.
    pub bytes_received: u64,
    /// Times that something had to wait because the peer had promised no receive buffer.
    pub credit_stalls: u64,
    /// UD packets sent again. On RC and XRC that is the device's business, and cannot be seen.
    pub retransmissions: u64,
    /// The peer's publications that subscriptions here were told they had missed.
    pub gaps: u64,
    /// Publications that the peer's subscriptions were told they had missed, for lagging.
    pub dropped_publications: u64,
}

impl Traffic {
    pub(crate) fn add(&mut self, more: &Self) {
        // A peer says how long its gaps are.
        self.gaps = self.gaps.saturating_add(more.gaps);
        self.messages_sent += more.messages_sent;
        self.messages_received += more.messages_received;
        self.bytes_sent += more.bytes_sent;
        self.bytes_received += more.bytes_received;
        self.credit_stalls += more.credit_stalls;
        self.retransmissions += more.retransmissions;
        self.dropped_publications += more.dropped_publications;
    }
}

/// One topic of one worker. Each reactor of a [`Node`](crate::Node) counts every publication.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TopicMetrics {
    /// Its name.
    pub topic: String,
    /// Messages published, however many subscribers each had.
    pub messages: u64,
    /// Their payloads' bytes.
    pub bytes: u64,
    /// Subscriptions that match it now.
    pub subscribers: usize,
    /// Those of them that its publisher is waiting for.
    pub lagging: usize,
}
