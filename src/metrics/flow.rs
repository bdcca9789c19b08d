//! One connection's gauges, which each layer adds its part to.

use serde::{Deserialize, Serialize};

use super::Traffic;

/// A connection's credits, queues and counters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Flow {
    /// Packets that it may send now.
    pub credits: u32,
    /// Packets that the peer may send without hearing from it again.
    pub credits_granted: u32,
    /// Whether this side is holding the peer back, because its program has not read what came.
    pub paused: bool,
    /// Its work requests that have not been retired.
    pub sends_outstanding: usize,
    /// The bytes of plain messages, stream messages, publications and replies that wait to leave.
    pub backlog_bytes: usize,
    /// Its open calls, streams and subscriptions.
    pub channels: usize,
    /// Its calls that the peer has yet to answer.
    pub calls_out: usize,
    /// The peer's calls that this side has yet to answer.
    pub calls_in: usize,
    /// Its streams and subscriptions that wait for the peer's program to read.
    pub blocked_channels: usize,
    /// What it has carried.
    pub traffic: Traffic,
}
