//! A worker's counters for each peer.
//!
//! The data path counts in the connection that it has in hand, and mostly what it needs anyway.
//! A peer's account holds what its ended connections had counted, and a snapshot adds the rest.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use super::Worker;
use super::connection::{Closing, Connection};
use crate::inspect::{Event, EventKind, Peer};
use crate::metrics::{DeviceMetrics, Metrics, OTHERS, PeerMetrics, Traffic, WorkerMetrics};
use crate::wire::packet::Token;
use crate::{ConnectionInfo, Error};

/// Peers choose their names, and each account is a dozen series for ever.
const MAX_ACCOUNTS: usize = 256;

#[derive(Default)]
pub(super) struct Accounts {
    all: Vec<Account>,
    by_peer: BTreeMap<String, u16>,
    pub failed_connects: u64,
}

#[derive(Default)]
struct Account {
    metrics: PeerMetrics,
    /// Dialled connections that have ended, and that no new one has followed.
    unreplaced: u64,
}

/// Where a connection that has come up is counted.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    account: u16,
    dialled: bool,
}

impl Accounts {
    fn open(&mut self, info: &ConnectionInfo, dialled: bool) -> Entry {
        let peer = (info.peer_name.clone().or_else(|| info.peer_listening.clone()))
            .unwrap_or_else(|| info.peer_address.ip().to_canonical().to_string());
        let has_room = self.all.len() < MAX_ACCOUNTS || self.by_peer.contains_key(&peer);
        let peer = if has_room { peer } else { OTHERS.to_owned() };
        let place = *self.by_peer.entry(peer).or_insert_with_key(|peer| {
            let metrics = PeerMetrics { peer: peer.clone(), ..PeerMetrics::default() };
            self.all.push(Account { metrics, unreplaced: 0 });
            self.all.len() as u16 - 1
        });
        let account = &mut self.all[usize::from(place)];
        account.metrics.connections += 1;
        account.metrics.connects += 1;
        if dialled && account.unreplaced > 0 {
            account.unreplaced -= 1;
            account.metrics.reconnects += 1;
        }
        Entry { account: place, dialled }
    }

    fn close(&mut self, connection: &Connection, failed: bool) {
        let Some(entry) = connection.entry else { return self.failed_connects += 1 };
        let account = &mut self.all[usize::from(entry.account)];
        account.unreplaced += u64::from(entry.dialled);
        account.metrics.connections -= 1;
        account.metrics.failures += u64::from(failed);
        account.metrics.traffic.add(&connection.traffic());
    }
}

impl Connection {
    pub fn traffic(&self) -> Traffic {
        let mut traffic = self.mux.as_ref().map(|mux| mux.traffic).unwrap_or_default();
        traffic.messages_sent += self.accepted - u64::from(self.closing != Closing::No);
        traffic.messages_received += self.delivered;
        if let Some(link) = &self.link {
            traffic.bytes_sent += link.bytes_sent;
            traffic.bytes_received += link.bytes_received;
            traffic.credit_stalls += link.credit_stalls;
            traffic.retransmissions += link.reliable.as_ref().map_or(0, |ud| ud.retransmissions());
        }
        traffic
    }
}

impl Worker {
    /// Its [`stats`](Self::stats), with its counters for each peer and topic. It visits every
    /// connection, buffer and topic, so keep it off a hot path.
    pub fn metrics(&self) -> Metrics {
        let devices = self.outlets.ports.iter();
        Metrics {
            node: self.node.id.to_string(),
            name: self.settings.name.clone(),
            devices: devices.map(|it| DeviceMetrics::of(&it.name, it.queue.budget())).collect(),
            workers: vec![self.own_metrics()],
            missed_publications: self.node.commons.missed_publications.load(Ordering::Relaxed),
        }
    }

    pub(super) fn own_metrics(&self) -> WorkerMetrics {
        let mut peers: Vec<_> = self.accounts.all.iter().map(|it| it.metrics.clone()).collect();
        for connection in self.connections.iter() {
            if let Some(entry) = connection.entry {
                peers[usize::from(entry.account)].traffic.add(&connection.traffic());
            }
        }
        let mut traffic = Traffic::default();
        peers.iter().for_each(|peer| traffic.add(&peer.traffic));
        let (worker, stats, topics) = (self.index(), self.stats(), self.topics.metrics());
        WorkerMetrics { worker, responsive: true, stats, traffic, peers, topics }
    }

    /// Call at a connection's first packet, while it still says whether it was dialled.
    pub(super) fn note_connected(&mut self, token: Token) {
        let Some(connection) = self.connections.get_mut(token) else { return };
        let Some(info) = connection.info.as_deref() else { return };
        let dialled = connection.dialling.is_some();
        let verb = if dialled { "connected" } else { "accepted" };
        let message = format!("{verb} over {} on {}", info.transport, info.qp);
        connection.entry = Some(self.accounts.open(info, dialled));
        if let Some(connection) = self.connections.get(token) {
            self.note(connection, EventKind::Connected, &message);
        }
    }

    /// Call while it still has its link.
    pub(super) fn note_closed(&mut self, connection: &Connection, error: Option<&Error>) {
        self.accounts.close(connection, error.is_some());
        match error {
            None => self.note(connection, EventKind::Closed, &"closed"),
            Some(error) => self.note(connection, EventKind::Failed, error),
        }
    }

    pub(super) fn note(
        &self,
        connection: &Connection,
        kind: EventKind,
        message: &dyn std::fmt::Display,
    ) {
        let peer = || connection.info.as_deref().map(Peer::of);
        let shown = || peer().map(tracing::field::display);
        let (worker, id) = (self.index(), connection.serial.0);
        match kind {
            EventKind::Failed => {
                tracing::info!(worker, id, peer = shown(), error = %message, "a connection failed");
            }
            _ => tracing::debug!(worker, id, peer = shown(), "{message}"),
        }
        let port = connection.link.as_ref().map(|link| &self.outlets.ports[link.port.0]);
        self.node.commons.journal.record(kind, message, |event| Event {
            worker: Some(worker),
            connection: Some(id),
            device: port.map(|port| port.name.clone()),
            port: port.map(|port| port.queue.port()),
            lqpn: connection.link.as_ref().map(|link| link.qp_number.get()),
            peer: peer(),
            ..event
        });
    }
}
