//! A node's rows: what the control plane knows, and over that what the workers have said.
//!
//! Who owns a QP is known here, so it can be told even of a worker that is stuck.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use super::Control;
use super::connections::{Connection, Role, Stage};
use super::mail::{PortIndex, Serial};
use super::network::SocketId;
use super::survey::Report;
use crate::inspect::{self, ConnectionState, Context, NodeSnapshot, Peer, Qp, QpPhase};
use crate::inspect::{Skipped, Thread, Wait};
use crate::metrics::{DeviceMetrics, WorkerMetrics};
use crate::wire::control::WorkerIndex;
use crate::{NodeId, QpKind, Transport};

type Reports = BTreeMap<WorkerIndex, Report>;

impl Control {
    pub(super) fn snapshot(&self, mut reports: Reports, with_rows: bool) -> NodeSnapshot {
        let mut snapshot = NodeSnapshot::default();
        snapshot.metrics.node = self.node().to_string();
        snapshot.metrics.name.clone_from(&self.settings.name);
        snapshot.metrics.missed_publications = self.missed_publications.load(Ordering::Relaxed);
        for (worker, link) in self.workers.iter().enumerate().filter(|(_, link)| !link.stopped) {
            let (last, responsive) =
                (&link.respondent, reports.contains_key(&WorkerIndex(worker as u16)));
            let metrics = WorkerMetrics { worker, responsive, ..last.metrics.clone() };
            snapshot.metrics.workers.push(metrics);
            snapshot.threads.push(Thread { worker, responsive, ..last.thread });
        }
        self.add_devices(&mut snapshot);
        if !with_rows {
            return snapshot;
        }
        snapshot.listening = self.listeners.values().map(|it| it.address.to_string()).collect();
        let mut qps = BTreeMap::new();
        for report in reports.values_mut() {
            snapshot.cqs.append(&mut report.cqs);
            snapshot.srqs.append(&mut report.srqs);
            snapshot.mrs.append(&mut report.mrs);
            qps.append(&mut report.qps);
        }
        let unheld = |qp, port, worker: WorkerIndex| {
            let known = reports.contains_key(&worker);
            let phase = if known { QpPhase::Connecting } else { QpPhase::Unknown };
            Qp { phase, ..Qp::of(qp, self.device_name(port), worker.0.into()) }
        };
        for (place, shared) in self.shared_qps.iter().map(|(sharers, qp)| (sharers.place, qp)) {
            qps.entry(shared.serial)
                .or_insert_with(|| unheld(&shared.qp, place.port, place.worker));
        }
        for (&serial, connection) in &self.connections {
            let row = self.connection_row(serial, connection, reports.get(&connection.worker));
            if let Some(lease) = &connection.lease {
                let qp = qps.entry(lease.qp_serial);
                let qp =
                    qp.or_insert_with(|| unheld(&lease.qp, connection.port, connection.worker));
                qp.connections.push(row.id);
                if connection.kind != QpKind::Ud {
                    qp.peer.clone_from(&row.peer);
                }
                if (qp.phase, row.state) == (QpPhase::Connecting, ConnectionState::Draining) {
                    qp.phase = QpPhase::Sweeping;
                }
            }
            snapshot.connections.push(row);
        }
        snapshot.qps = qps.into_values().chain(self.xrc_receiver_rows()).collect();
        snapshot
    }

    fn add_devices(&self, snapshot: &mut NodeSnapshot) {
        let missing = self.ports.missing.iter().map(|(transport, why)| skipped(*transport, why));
        snapshot.unavailable = missing.collect();
        for port in &self.ports.open {
            snapshot.metrics.devices.push(DeviceMetrics::of(&port.name, &port.budget));
            match port.device() {
                Ok(device) => snapshot.contexts.push(Context {
                    device: port.name.clone(),
                    port: device.info().port,
                    transport: port.transport.to_string(),
                }),
                Err(why) => snapshot.unavailable.push(skipped(port.transport, &why)),
            }
        }
    }

    fn connection_row(
        &self,
        serial: Serial,
        connection: &Connection,
        report: Option<&Report>,
    ) -> inspect::Connection {
        let Connection { stage, port, kind, session, .. } = *connection;
        let has_port = stage != Stage::AwaitingSession && connection.lease.is_some();
        let seen = report.and_then(|report| report.connections.get(&serial));
        let info = seen.and_then(|seen| seen.info.as_deref());
        let (dialled, choice) = match &connection.role {
            Role::Connecting { address, .. } => (
                Some(address.clone()),
                self.sessions.get(&session).and_then(|it| it.choices.get(&kind)),
            ),
            Role::Accepting(_) => (None, None),
        };
        let passed_over = info.map(|info| &info.skipped);
        let passed_over = passed_over.or(choice.filter(|it| it.port == port).map(|it| &it.skipped));
        let state = match (seen, stage) {
            (_, Stage::Ended) => ConnectionState::Draining,
            (Some(seen), _) => seen.state,
            (None, Stage::Attached) if report.is_none() => ConnectionState::Unknown,
            (None, _) => ConnectionState::Connecting,
        };
        let waiting_for = match stage {
            _ if report.is_none() => Some(Wait::Polling),
            Stage::AwaitingSession => Some(Wait::Handshake),
            Stage::AwaitingAccept => Some(Wait::Acceptance),
            _ => seen.and_then(|seen| seen.waiting_for),
        };
        inspect::Connection {
            id: serial.0,
            worker: connection.worker.0.into(),
            dialled,
            peer: (info.map(Peer::of).or_else(|| self.peer_of(session)))
                .or_else(|| connection.departed.as_deref().cloned()),
            peer_worker: info.map(|info| info.peer_worker),
            transport: has_port.then(|| self.ports.get(port).transport.to_string()),
            device: has_port.then(|| self.device_name(port)),
            qp: kind.to_string(),
            lqpn: connection.lease.as_ref().map(|lease| lease.qp.number().get()),
            skipped: passed_over
                .into_iter()
                .flatten()
                .map(|it| skipped(it.transport, &it.reason))
                .collect(),
            state,
            waiting_for,
            flow: seen.map(|seen| seen.flow),
        }
    }

    fn xrc_receiver_rows(&self) -> impl Iterator<Item = Qp> {
        self.sessions.iter().flat_map(move |(&id, session)| {
            session.xrc_receivers.values().map(move |(port, qp)| Qp {
                device: self.device_name(*port),
                lqpn: qp.number().get(),
                qp_type: "XRC_TGT".to_owned(),
                peer: self.peer_of(id),
                phase: QpPhase::Active,
                ..Qp::default()
            })
        })
    }

    /// The peer of an established session.
    pub(super) fn peer_of(&self, id: SocketId) -> Option<Peer> {
        let session = self.sessions.get(&id)?;
        let (greeting, ends) = session.peer()?;
        Some(Peer {
            node: NodeId(greeting.node.0).to_string(),
            name: session.introduction.name.as_deref().map(str::to_owned),
            address: ends.peer.to_string(),
            listening: session.introduction.address.as_deref().map(str::to_owned),
        })
    }

    fn device_name(&self, port: PortIndex) -> String {
        self.ports.get(port).name.clone()
    }
}

fn skipped(transport: Transport, why: &impl ToString) -> Skipped {
    Skipped { transport: transport.to_string(), reason: why.to_string() }
}
