//! A worker's timers: UD retransmission, teardown deadlines, and the check for idle and stalled
//! connections. A worker whose connections are all idle has none running.

use std::time::{Duration, Instant};

use verbline_transport::device::Mtu;

use super::Worker;
use super::connection::{Closing, Connection, Phase};
use super::fallback::DATA_PORT_ADVICE;
use super::port::Port;
use crate::settings::Settings;
use crate::{Error, ErrorKind, Transport};

/// A worker that takes longer than this between two readings of the clock reads it at every poll.
const SLOW_POLLING: Duration = Duration::from_micros(200);

impl Worker {
    #[inline(never)]
    pub(super) fn run_timers(&mut self) {
        self.time_lone_call();
        self.outlets.ports.iter_mut().for_each(|port| port.queue.post_receives());
        let Some(due) = self.agenda.next_timer else { return };
        let now = self.outlets.environment.now();
        if self.last_clock_read.replace(now).is_none_or(|last| now - last > SLOW_POLLING) {
            self.polls_until_timers = 1;
        }
        if now < due {
            return;
        }
        self.agenda.next_timer = None;
        for port in &mut self.outlets.ports {
            port.queue.expire(now);
            if let Some(deadline) = port.queue.next_deadline() {
                self.agenda.wake_at(deadline);
            }
        }
        self.expire_endings(now);
        self.run_datagram_timers(now);
        self.expire_channels(now);
        self.expire_batches(now);
        self.run_multicast_timer(now);
        self.run_recovery_timer(now);
        if self.agenda.next_idle_check.take_if(|check| *check <= now).is_some() {
            self.check_watched(now);
        }
        self.expire_exposures(now);
        if let Some(check) = self.agenda.next_idle_check {
            self.agenda.wake_at(check);
        }
    }

    fn expire_channels(&mut self, now: Instant) {
        if self.agenda.next_deadline.take_if(|deadline| *deadline <= now).is_none() {
            return self.agenda.next_deadline.into_iter().for_each(|at| self.agenda.wake_at(at));
        }
        for _ in 0..self.agenda.deadlined.len() {
            let token = self.agenda.deadlined.pop_front();
            let Some(connection) = token.and_then(|token| self.connections.get_mut(token)) else {
                continue;
            };
            connection.listed.deadlined = false;
            let mux = connection.mux(&self.settings);
            let (next, has_output) = (mux.expire(now, &mut self.ledger), mux.has_output());
            if let Some(deadline) = next {
                self.agenda.expect_deadline(connection, deadline);
            }
            if has_output {
                self.agenda.mark_due(connection);
            }
        }
    }

    fn run_datagram_timers(&mut self, now: Instant) {
        for _ in 0..self.agenda.timed.len() {
            let token = self.agenda.timed.pop_front();
            let connection = token.and_then(|token| self.connections.get_mut(token));
            let Some(connection) = connection.filter(|each| !each.is_ending()) else { continue };
            connection.listed.timed = false;
            if let Some(reliable) = connection.link.as_mut().and_then(|link| link.reliable.as_mut())
            {
                reliable.on_timeout(now);
                if reliable.ack_due() || reliable.retransmission_due() {
                    self.agenda.mark_due(connection);
                }
            }
            self.agenda.follow(connection, &*self.outlets.environment, self.settings.idle_after);
        }
    }

    /// A sleeper would keep its peers waiting for delayed ACKs.
    pub(super) fn send_delayed_acks(&mut self) {
        for &token in &self.agenda.timed {
            let connection = self.connections.get_mut(token).filter(|each| !each.is_ending());
            if let Some(link) = connection.and_then(|connection| connection.link.as_mut()) {
                let mut outlet = self.outlets.of(link);
                link.acknowledge(true, &mut outlet);
            }
        }
        self.outlets.post();
    }

    fn check_watched(&mut self, now: Instant) {
        // Until it has been served, a channel with nothing that it may send looks held up.
        self.serve_due();
        for _ in 0..self.agenda.watched.len() {
            let Some(token) = self.agenda.watched.pop_front() else { break };
            let connection = self.connections.get_mut(token).filter(|each| !each.is_ending());
            let Some(connection) = connection else { continue };
            let outcome = check(connection, &mut self.outlets.ports, &self.settings);
            let Settings { idle_after, stall_timeout, .. } = self.settings;
            // A peer that is granted no packets cannot answer.
            let gagged = connection.link.as_ref().is_some_and(|link| link.credits.paused);
            let waited = if gagged { Duration::ZERO } else { idle_after };
            let channels_wait: Result<_, Error> =
                connection.mux.as_mut().map_or(Ok(false), |mux| {
                    let slices_wait = mux.check_slices(waited, stall_timeout)?;
                    Ok(slices_wait | mux.check_stalls(waited, stall_timeout, &mut self.ledger))
                });
            if connection.returning_credits || connection.has_channel_output() {
                self.agenda.mark_due(connection);
            }
            match outcome.and_then(|busy| Ok(busy | channels_wait?)) {
                Ok(true) => self.agenda.watched.push_back(token),
                Ok(false) => connection.listed.watched = false,
                Err(error) => self.fail(token, error),
            }
        }
        self.outlets.ports.iter_mut().for_each(|port| port.queue.expedite());
        if !self.trim_transfers() && self.agenda.watched.is_empty() {
            self.scratch = Vec::new();
        } else {
            self.agenda.next_idle_check = Some(now + self.settings.idle_after);
        }
    }
}

/// Trims a connection that has been quiet and fails one that has stalled. Returns whether it
/// needs watching still.
///
/// Time is counted in checks, so that a worker which was not polled for a while does not blame
/// its peers.
fn check(
    connection: &mut Connection,
    ports: &mut [Port],
    settings: &Settings,
) -> Result<bool, Error> {
    let has_channel_output = connection.has_channel_output();
    // A close that waits behind such a call is not the peer's to take yet.
    let close_deferred = connection.closing == Closing::Queued
        && connection.mux.as_ref().is_some_and(|mux| mux.has_timed_call());
    // Nor can the peer's close pass its own long parcel, which may be waiting for this side.
    let peer_held_up = connection.closing == Closing::Written
        && connection.mux.as_ref().is_some_and(|mux| mux.receives_long());
    let Connection { link: Some(link), watch, .. } = connection else { return Ok(false) };
    let sent = std::mem::replace(&mut watch.packets_sent, link.packets_sent) != link.packets_sent;
    let heard = std::mem::replace(&mut watch.packets_received, link.packets_received)
        != link.packets_received;
    let confirmed =
        std::mem::replace(&mut watch.confirmed, connection.confirmed) != connection.confirmed;
    // In whole packets, so that a trickle of bytes cannot hold a claim on the budget for ever.
    let reassembled = connection.reassembly.len() / Mtu::B4096.bytes();
    let grew = std::mem::replace(&mut watch.packets_reassembled, reassembled) != reassembled;
    let completed =
        std::mem::replace(&mut watch.delivered, connection.delivered) != connection.delivered;
    let offered = connection.accepted - u64::from(close_deferred);
    // A long message is timed by its channel, which knows a queue that moves from a stall.
    let unconfirmed = offered > connection.confirmed && !connection.backlog.is_long_under_way();
    let sending = unconfirmed || has_channel_output;
    if !sent && !sending {
        connection.backlog.shrink();
        connection.returning_credits = link.credits.has_surplus();
    }
    if !heard {
        link.credits.rest(&mut ports[link.port.0].pools[link.kind as usize]);
        connection.reassembly.shrink();
    }

    let proving = matches!(connection.phase, Phase::Connecting);
    let mid_message = connection.reassembly.total_len().is_some() && !link.credits.paused;
    let awaits_close = connection.closing == Closing::Written && !sending;
    let add = |waited: Duration, waiting: bool| match waiting {
        true => waited + settings.idle_after,
        false => Duration::ZERO,
    };
    watch.sending_stalled_for =
        add(watch.sending_stalled_for, sending && !proving && !sent && !confirmed);
    watch.waited_for_peer = add(
        watch.waited_for_peer,
        proving
            || (mid_message && !grew && !completed)
            || (awaits_close && !heard && !peer_held_up),
    );

    // Half, so that this side moves on before the other gives up.
    let patience = settings.connect_timeout / if connection.has_fallback { 2 } else { 1 };
    if proving && watch.waited_for_peer > patience {
        let advice = match connection.info.as_ref().map(|info| info.transport) {
            Some(Transport::Tcp) => format!(" {DATA_PORT_ADVICE}"),
            _ => ", on RoCE, the GID index, the MTU and UDP port 4791".into(),
        };
        let message = format!(
            "the handshake succeeded, but no packet came over {} in {patience:?}; check that both \
             workers are polled and{advice}",
            ports[link.port.0].name
        );
        return Err(Error::new(ErrorKind::Unreachable, message));
    }
    if !proving && watch.sending_stalled_for.max(watch.waited_for_peer) > settings.stall_timeout {
        let message = format!(
            "the peer is alive but has made no progress for {:?}; poll its worker, or raise `stall_timeout`",
            settings.stall_timeout
        );
        return Err(Error::new(ErrorKind::Stalled, message));
    }
    Ok(sent
        || heard
        || sending
        || proving
        || mid_message
        || awaits_close
        || close_deferred
        || connection.returning_credits)
}
