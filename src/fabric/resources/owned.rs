//! What a Verbline node says of its own objects, as rows.

use std::collections::HashMap;

use super::row::ranges;
use super::{ResourceKind, Row, Value};
use crate::inspect::{Connection, NodeSnapshot, Peer, Qp, QpPhase, Snapshot};

pub(super) fn rows(kind: ResourceKind, snapshot: &Snapshot, node: &NodeSnapshot) -> Vec<Row> {
    let owner = Owner { snapshot, node };
    let on = |device: &str| Row::default().with("ifname", device);
    match kind {
        ResourceKind::CmId => Vec::new(),
        ResourceKind::Ctx | ResourceKind::Pd => each(&node.contexts, |context| {
            let metrics = node.metrics.devices.iter().find(|it| it.device == context.device);
            owner.sign(on(&context.device), None).with("pinned", metrics.map(|it| it.pinned_bytes))
        }),
        ResourceKind::Cq => each(&node.cqs, |cq| {
            (owner.sign(on(&cq.device).with("cqe", cq.cqe), Some(cq.worker)))
                .with("qps", cq.qps)
                .with("sends", cq.sends_outstanding)
                .with("send-depth", cq.send_budget)
                .with("failure", cq.failure.as_ref())
        }),
        ResourceKind::Srq => each(&node.srqs, |srq| {
            let row = on(&srq.device)
                .with("type", if srq.xrc_number.is_some() { "XRC" } else { "BASIC" })
                .with("lqpn", ranges(srq.lqpn.iter().map(|&number| number.into())));
            (owner.sign(row, Some(srq.worker)))
                .with("serves", srq.serves.to_uppercase())
                .with("xrc-number", srq.xrc_number)
                .with("posted", srq.posted)
                .with("buffers", srq.buffers)
                .with("depth", srq.depth)
        }),
        ResourceKind::Mr => each(&node.mrs, |mr| {
            let row = on(&mr.device).with("lkey", Value::Hex(mr.lkey.into()));
            owner.sign(row.with("mrlen", mr.mrlen), Some(mr.worker)).with("purpose", &mr.purpose)
        }),
        ResourceKind::Qp => {
            let by_id = node.connections.iter().map(|it| (it.id, it)).collect();
            each(&node.qps, |qp| owner.qp(qp, &by_id))
        }
        ResourceKind::Conn => each(&node.connections, |connection| owner.connection(connection)),
    }
}

fn each<T>(objects: &[T], row: impl FnMut(&T) -> Row) -> Vec<Row> {
    objects.iter().map(row).collect()
}

struct Owner<'a> {
    snapshot: &'a Snapshot,
    node: &'a NodeSnapshot,
}

impl Owner<'_> {
    fn sign(&self, row: Row, worker: Option<usize>) -> Row {
        let (process, metrics) = (&self.snapshot.process, &self.node.metrics);
        let thread = self.node.threads.iter().find(|thread| Some(thread.worker) == worker);
        row.with("pid", process.pid)
            .with("comm", &process.comm)
            .with("process", process.pid)
            .with("node", &metrics.node)
            .with("node-name", metrics.name.as_ref())
            .with("worker", worker)
            .with("core", thread.and_then(|thread| thread.core))
    }

    fn port(&self, device: &str) -> Option<u8> {
        self.node.contexts.iter().find(|context| context.device == device).map(|it| it.port)
    }

    fn qp(&self, qp: &Qp, by_id: &HashMap<u64, &Connection>) -> Row {
        let connections: Vec<_> = qp.connections.iter().filter_map(|id| by_id.get(id)).collect();
        let flows = connections.iter().filter_map(|connection| connection.flow);
        // A UD QP has no peer of its own.
        let mut peers = connections.iter().filter_map(|connection| connection.peer.as_ref());
        let only_peer = peers.next().filter(|first| peers.all(|other| other.node == first.node));
        let state = match qp.phase {
            QpPhase::Active => Some("RTS"),
            QpPhase::AwaitingMarker | QpPhase::AwaitingLastWqe | QpPhase::Sweeping => Some("ERR"),
            _ => None,
        };
        let row = Row::default()
            .with("ifname", &qp.device)
            .with("port", self.port(&qp.device))
            .with("lqpn", qp.lqpn)
            .with("rqpn", qp.rqpn)
            .with("type", &qp.qp_type)
            .with("state", state);
        with_peer(self.sign(row, qp.worker), qp.peer.as_ref().or(only_peer))
            .with("conns", qp.connections.len())
            .with("sends", qp.sends_outstanding)
            .with("send-depth", qp.send_depth)
            .with("credits", flows.map(|flow| u64::from(flow.credits)).reduce(|a, b| a + b))
            .with("rnr-retries", qp.rnr_retries)
            .with("drain", qp.phase.to_string())
    }

    fn connection(&self, connection: &Connection) -> Row {
        let row = Row::default()
            .with("ifname", connection.device.as_ref())
            .with("port", connection.device.as_ref().and_then(|device| self.port(device)))
            .with("id", connection.id)
            .with("transport", connection.transport.as_ref())
            .with("type", connection.qp.to_uppercase())
            .with("lqpn", connection.lqpn)
            .with("state", connection.state.to_string());
        let mut row = with_peer(self.sign(row, Some(connection.worker)), connection.peer.as_ref())
            .with("peer-worker", connection.peer_worker)
            .with("dialled", connection.dialled.as_ref());
        if let Some(flow) = connection.flow {
            row = row
                .with("credits", flow.credits)
                .with("credits-granted", flow.credits_granted)
                .with("sends", flow.sends_outstanding)
                .with("backlog", flow.backlog_bytes)
                .with("paused", flow.paused)
                .with("channels", flow.channels)
                .with("blocked-channels", flow.blocked_channels)
                .with("calls-out", flow.calls_out)
                .with("calls-in", flow.calls_in)
                .with("messages-sent", flow.traffic.messages_sent)
                .with("messages-received", flow.traffic.messages_received)
                .with("bytes-sent", flow.traffic.bytes_sent)
                .with("bytes-received", flow.traffic.bytes_received)
                .with("credit-stalls", flow.traffic.credit_stalls)
                .with("retransmissions", flow.traffic.retransmissions);
        }
        row.with("waiting-for", connection.waiting_for.map(|wait| wait.to_string()))
            .with("diagnosis", Some(connection.diagnosis()).filter(|text| !text.is_empty()))
    }
}

fn with_peer(row: Row, peer: Option<&Peer>) -> Row {
    let Some(peer) = peer else { return row };
    row.with("peer", &peer.address)
        .with("peer-name", peer.name.as_ref())
        .with("peer-node", &peer.node)
        .with("peer-listening", peer.listening.as_ref())
}
