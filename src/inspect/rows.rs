//! A process's nodes, and the verbs objects of each.
//!
//! Where `rdma resource show` has a field, it has the same name and value here.

use serde::{Deserialize, Serialize};
use verbline_transport::device::QpType;
use verbline_transport::queue;

use super::{Connection, Peer, Process, Skipped};
use crate::metrics::Metrics;

/// What [`snapshot`](super::snapshot) returns.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Snapshot {
    /// Whose it is.
    pub process: Process,
    /// Its nodes that can be inspected.
    pub nodes: Vec<NodeSnapshot>,
}

impl Snapshot {
    /// Its nodes' metrics as [Prometheus text](crate::metrics::prometheus).
    pub fn prometheus(&self) -> String {
        crate::metrics::prometheus(self.nodes.iter().map(|node| &node.metrics))
    }
}

/// One node. A worker that did not answer has no CQ, SRQ or MR rows, and its QPs and connections
/// have only what the control thread knows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct NodeSnapshot {
    /// Its id, its name and its counters.
    pub metrics: Metrics,
    /// The addresses that it listens at.
    pub listening: Vec<String>,
    /// One for each worker.
    pub threads: Vec<Thread>,
    /// Its open devices.
    pub contexts: Vec<Context>,
    /// The transports that it could not open, or has lost.
    pub unavailable: Vec<Skipped>,
    /// One for each worker and device.
    pub cqs: Vec<Cq>,
    /// One for each worker, device and kind of QP that has been used.
    pub srqs: Vec<Srq>,
    /// The buffer pools' registrations. Those of transfers and regions are not listed.
    pub mrs: Vec<Mr>,
    /// Its QPs, draining ones too.
    pub qps: Vec<Qp>,
    /// Its connections, from the request to the end.
    pub connections: Vec<Connection>,
}

/// Where a worker runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Thread {
    /// The worker's [index](crate::Worker::index).
    pub worker: usize,
    /// False if it was not polled within 500 ms of being asked.
    pub responsive: bool,
    /// The thread that polled it when it last answered.
    pub tid: Option<u32>,
    /// The core that it was on then.
    pub core: Option<usize>,
    /// Whether that thread could run on no other.
    pub pinned: bool,
}

/// An open device: one verbs context, and its one PD.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Context {
    /// The device's name, which is the kernel's `ifname` for an adapter.
    pub device: String,
    /// The one port of it that the node uses, from 1.
    pub port: u8,
    /// `shm`, `rdma` or `tcp`. The kernel has no rows for the first and the last.
    pub transport: String,
}

/// A worker's CQ on one device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Cq {
    /// The device's name.
    pub device: String,
    /// The worker that polls it.
    pub worker: usize,
    /// The entries that were asked for. An adapter may round them up.
    pub cqe: u32,
    /// The QPs that complete on it.
    pub qps: usize,
    /// Work requests that have not been retired.
    pub sends_outstanding: usize,
    /// The most that there may be, on all its QPs together.
    pub send_budget: usize,
    /// Why it is being rebuilt, if it is.
    pub failure: Option<String>,
}

/// A shared receive queue.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Srq {
    /// The device's name.
    pub device: String,
    /// The worker that it belongs to.
    pub worker: usize,
    /// The kind of connection that it serves: `rc`, `ud` or `xrc`.
    pub serves: String,
    /// The number that XRC senders address it by. That is not the kernel's `srqn`.
    pub xrc_number: Option<u32>,
    /// The QPs that are attached to it.
    pub lqpn: Vec<u32>,
    /// The most receives that it can hold.
    pub depth: usize,
    /// The buffers that it has.
    pub buffers: usize,
    /// Those of them that are posted.
    pub posted: usize,
}

/// One registration of a buffer pool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Mr {
    /// The device's name.
    pub device: String,
    /// The worker that it belongs to.
    pub worker: usize,
    /// `send` or `receive`.
    pub purpose: String,
    /// Its local key. It has no remote rights.
    pub lkey: u32,
    /// Its length in bytes.
    pub mrlen: usize,
}

/// A queue pair.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Qp {
    /// The device's name.
    pub device: String,
    /// Its number on that device.
    pub lqpn: u32,
    /// The QP that an RC or an XRC send QP is connected to.
    pub rqpn: Option<u32>,
    /// `RC`, `UD`, `XRC_INI` or `XRC_TGT`.
    #[serde(rename = "type")]
    pub qp_type: String,
    /// The worker that posts to it. An XRC receive QP has none.
    pub worker: Option<usize>,
    /// The node at the other end. A UD QP has many: see its connections.
    pub peer: Option<Peer>,
    /// The [ids](Connection::id) of the connections that send on it.
    pub connections: Vec<u64>,
    /// How far it is from being destroyed.
    pub phase: QpPhase,
    /// Its send queue's slots that are in use.
    pub sends_outstanding: Option<usize>,
    /// The most that may be.
    pub send_depth: Option<usize>,
    /// Sends that found no receive buffer at the peer. An adapter does not say.
    pub rnr_retries: Option<u64>,
}

impl Qp {
    /// What any thread can tell of it.
    pub(crate) fn of(qp: &queue::Qp, device: String, worker: usize) -> Self {
        let qp_type = match qp.qp_type() {
            QpType::Rc => "RC",
            QpType::Ud => "UD",
            QpType::XrcSend => "XRC_INI",
            QpType::XrcRecv => "XRC_TGT",
        };
        Self {
            device,
            lqpn: qp.number().get(),
            rqpn: qp.remote().map(|number| number.get()),
            qp_type: qp_type.to_owned(),
            worker: Some(worker),
            rnr_retries: qp.rnr_retries(),
            ..Self::default()
        }
    }
}

vocabulary! {
    /// How far a [`Qp`] is from being destroyed. It is `Unknown` if its worker did not answer.
    QpPhase {
        /// No worker has it yet.
        Connecting "connecting",
        /// It is in use.
        Active "active",
        /// It takes no more sends, and is about to be drained.
        Failed "failed",
        /// It is in the error state, and the marker behind its last send has yet to return.
        AwaitingMarker "awaiting-marker",
        /// The device has yet to say that it will take no more SRQ buffers.
        AwaitingLastWqe "awaiting-last-wqe",
        /// The CQ is being emptied of its last completions.
        Sweeping "sweeping",
    }
}
