//! A worker's resources and counters.

use serde::{Deserialize, Serialize};

/// Where a worker's resources are, and what it has counted, over all its devices.
/// [`Worker::metrics`](crate::Worker::metrics) adds each peer's and topic's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Stats {
    /// Connections, from the request to the `Closed` event.
    pub connections: usize,
    /// Calls, streams and subscriptions, begun by either side, until both have let go of them.
    pub channels: usize,
    /// What those count against windows and budgets: requests, unsent replies and long messages.
    pub channel_bytes: usize,
    /// The memory that long transfers hold: what peers may READ, what is being received into or a
    /// device may still write, and what is kept for the next until the worker has been idle.
    pub transfer_bytes: usize,
    /// Grants that it has made, until the poll after their revocation.
    pub grants: usize,
    /// Batches that have not been reported.
    pub batches: usize,
    /// READs and WRITEs that have outlived their batches. Their local ranges are still in use.
    pub abandoned_transfers: usize,
    /// QPs on its CQs, draining ones too.
    pub qps: usize,
    /// Send buffers that are being filled or that a device may still read.
    pub send_buffers_in_use: usize,
    /// Work requests that have not been retired.
    pub sends_outstanding: usize,
    /// Receive buffers that it has.
    pub receive_buffers: usize,
    /// Those of them that are posted. Up to 16 on each device wait for a later poll.
    pub receives_posted: usize,
    /// Packets that its peers may send without hearing from it again.
    pub credits_granted: usize,
    /// Lists of work requests handed to a device.
    pub posts: u64,
    /// RDMA READs that it has posted. The receiver of a long message does the READing.
    pub reads: u64,
    /// The bytes that they asked for.
    pub read_bytes: u64,
    /// RDMA WRITEs that it has posted.
    pub writes: u64,
    /// The bytes that they carried.
    pub written_bytes: u64,
    /// UD packets sent again.
    pub retransmissions: u64,
    /// Sends that found no receive buffer at the peer, on the software device. An adapter retries
    /// without telling the program, and counts only for its whole port.
    pub rnr_retries: u64,
    /// Work requests that ended without success.
    pub flushed_sends: u64,
    /// Completions that named no live request, and were dropped.
    pub stale_completions: u64,
    /// Packets that belonged to no connection or came from the wrong place, and were dropped.
    pub stray_packets: u64,
    /// Connections that ended before they were up.
    pub failed_connects: u64,
}
