//! How connections end.
//!
//! A clean close is a frame behind the last message, which the peer answers with its own. Each
//! side reports the other's over the session, and ends once both reports are in: a device's
//! acknowledgement does not prove that a program got anything. Whatever the cause, what the device
//! had already received is still delivered, and every send is retired, before the one `Closed`.

use std::time::Duration;

use super::attach::DRAIN_TIMEOUT;
use super::connection::{Awaits, Cause, Closing, Connection, Ending, Phase};
use super::fallback::DATA_PORT_ADVICE;
use super::{ConnectionId, Event, Handler, Worker};
use crate::control::mail::{Request, Serial};
use crate::wire::control::Farewell;
use crate::wire::packet::Token;
use crate::{Error, ErrorKind, QpKind, Transport};

/// A peer's death or abort fails the QP a moment before the session says which it was.
const EXPLANATION_PATIENCE: Duration = Duration::from_millis(500);

impl Worker {
    /// Begins a clean close. The connection takes no more messages, and delivers those that both
    /// sides have accepted; keep polling until [`Event::Closed`]. The peer's side closes by itself.
    ///
    /// Calls in flight are answered first. Streams and subscriptions deliver what has been written
    /// to them, and end with the connection. One that stays paused, or a call without a timeout,
    /// can hold the close up for the [stall timeout](crate::Builder::stall_timeout).
    pub fn close(&mut self, connection: ConnectionId) {
        self.mark_multicast_for(connection.0);
        let Some(connection) = self.connections.get_mut(connection.0) else { return };
        if !connection.takes_messages() {
            return;
        }
        connection.closing = Closing::Queued;
        connection.accepted += 1;
        connection.refused_len = None;
        connection.refuse_new_channels();
        if let Some(link) = &mut connection.link {
            let mut outlet = self.outlets.of(link);
            link.seal(&mut outlet);
        }
        self.agenda.mark_due(connection);
    }

    /// Ends a connection without waiting for the peer. Messages that are still on their way may
    /// be lost; [`Event::Closed`] says how many.
    pub fn abort(&mut self, connection: ConnectionId) {
        self.fail(
            connection.0,
            Error::new(ErrorKind::Aborted, "the program aborted the connection"),
        );
    }

    pub(super) fn on_peer_close(&mut self, token: Token) {
        let Some(connection) = self.connections.get_mut(token) else { return };
        connection.peer_closed = true;
        let serial = connection.serial;
        self.request(Request::SawClose { serial });
        self.close(ConnectionId(token));
    }

    pub(super) fn on_peer_verdict(&mut self, serial: Serial, cause: Cause, delivered: Option<u64>) {
        let token = self.tokens.get(&serial);
        if let Some(connection) = token.and_then(|&token| self.connections.get_mut(token)) {
            connection.peer_delivered = delivered;
            let token = connection.token;
            self.end(token, cause);
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, token: Token, error: Error) {
        let error = self.with_gids(token, error);
        self.end_and_tell(token, &error.clone(), Cause::Failed(error));
    }

    pub(super) fn fail_unexplained(&mut self, token: Token, error: Error) {
        let error = self.with_gids(token, error);
        let patience = self.outlets.environment.now() + EXPLANATION_PATIENCE;
        self.agenda.wake_at(patience);
        self.end_and_tell(token, &error.clone(), Cause::Unexplained { error, patience });
    }

    /// On a path that has never carried a packet, a wrong GID is the likeliest cause.
    fn with_gids(&self, token: Token, error: Error) -> Error {
        let unproved = self.connections.get(token).filter(|it| it.awaits_first_packet());
        match unproved.and_then(|connection| connection.info.as_ref()?.gids) {
            Some([ours, theirs]) if blames_path(&error) => {
                error.prefixed(format_args!("from GID {ours} to GID {theirs}"))
            }
            _ => error,
        }
    }

    fn end_and_tell(&mut self, token: Token, reason: &Error, cause: Cause) {
        let path_failed = blames_path(reason);
        if path_failed && self.fall_back(token, reason) {
            return;
        }
        if let Some(connection) = self.connections.get(token).filter(|each| !each.is_ending()) {
            let farewell = Farewell { path_failed, ..Farewell::new(reason, connection.delivered) };
            self.request(Request::Disconnect { serial: connection.serial, farewell });
            self.end(token, cause);
        }
    }

    /// Stops a connection's sending and starts its teardown.
    pub(super) fn end(&mut self, token: Token, cause: Cause) {
        let Some(connection) = self.connections.get_mut(token) else { return };
        if let Phase::Ending(ending) = &mut connection.phase {
            if matches!(ending.cause, Cause::Unexplained { .. }) {
                ending.cause = cause;
            }
            return;
        }
        let mut own_qp = None;
        let awaits = connection.link.as_mut().map_or(Awaits::Nothing, |link| {
            let port = &mut self.outlets.ports[link.port.0];
            link.discard_open_packet(&mut port.queue);
            port.queue.post_sends();
            own_qp = port.serials.get(&link.qp).copied().filter(|_| link.kind == QpKind::Rc);
            own_qp.map_or(Awaits::Sends(port.queue.start_sweep()), |_| Awaits::Drain)
        });
        let deadline = self.outlets.environment.now() + DRAIN_TIMEOUT;
        connection.phase = Phase::Ending(Box::new(Ending { cause, deadline, awaits }));
        connection.backlog = Default::default();
        connection.regions.iter_mut().for_each(|regions| regions.revoke_all());
        connection.refuse_new_channels();
        self.agenda.ending.push_back(token);
        self.agenda.wake_at(deadline);
        if let Some(qp) = own_qp {
            self.drain_qp(qp);
        }
    }

    /// Gives up waiting where a deadline has passed, and sets the timer for the rest.
    pub(super) fn expire_endings(&mut self, now: std::time::Instant) {
        for place in 0..self.agenda.ending.len() {
            let connection = self.connections.get_mut(self.agenda.ending[place]);
            let Some(Connection { phase: Phase::Ending(ending), .. }) = connection else {
                continue;
            };
            match &ending.cause {
                Cause::Unexplained { error, patience } if *patience <= now => {
                    ending.cause = Cause::Failed(error.clone());
                }
                Cause::Unexplained { patience, .. } => self.agenda.wake_at(*patience),
                Cause::Closed | Cause::Failed(_) => {}
            }
            match ending.awaits {
                // The queue keeps their buffers until they do complete.
                Awaits::Sends(_) if ending.deadline <= now => ending.awaits = Awaits::Nothing,
                Awaits::Sends(_) => self.agenda.wake_at(ending.deadline),
                Awaits::Drain | Awaits::Nothing => {}
            }
        }
    }

    /// Whether an ending connection needs only another poll, with no wake-up to announce it.
    pub(super) fn endings_need_polling(&self) -> bool {
        let mut endings =
            self.agenda.ending.iter().filter_map(|&token| self.connections.get(token));
        endings.any(|connection| self.is_over(connection) || !self.is_swept(connection))
    }

    fn is_swept(&self, connection: &Connection) -> bool {
        match (&connection.phase, &connection.link) {
            (Phase::Ending(ending), Some(link)) => match ending.awaits {
                Awaits::Sends(sweep) => self.outlets.ports[link.port.0].queue.has_swept(sweep),
                Awaits::Drain | Awaits::Nothing => true,
            },
            _ => true,
        }
    }

    fn is_over(&self, connection: &Connection) -> bool {
        let Phase::Ending(ending) = &connection.phase else { return false };
        let released = match ending.awaits {
            Awaits::Drain => false,
            Awaits::Sends(_) => {
                self.is_swept(connection)
                    && connection.link.as_ref().is_none_or(|link| link.outstanding == 0)
            }
            Awaits::Nothing => true,
        };
        released && !matches!(ending.cause, Cause::Unexplained { .. })
    }

    /// Reports the connections whose teardown is complete. Returns whether there were any.
    #[cold]
    pub(super) fn finish_endings(&mut self, handler: &mut impl Handler) -> bool {
        let mut any = false;
        for _ in 0..self.agenda.ending.len() {
            let Some(&token) = self.agenda.ending.front() else { break };
            if self.connections.get(token).is_some_and(|connection| !self.is_over(connection)) {
                self.agenda.ending.rotate_left(1);
                continue;
            }
            // It stays on the list meanwhile, in case the handler panics.
            self.end_channels(token, handler);
            self.agenda.ending.pop_front();
            if let Some(connection) = self.connections.remove(token) {
                any = true;
                self.report_closed(connection, handler);
            }
        }
        any
    }

    fn end_channels(&mut self, token: Token, handler: &mut impl Handler) {
        if let Some(connection) = self.connections.get(token).filter(|it| it.regions.is_some()) {
            self.end_batches(token, verdict(connection), handler);
        }
        let Some(connection) = self.connections.get_mut(token) else { return };
        if connection.mux.is_some() {
            let error = verdict(connection);
            connection.mux(&self.settings).end_all(error.as_ref(), &mut self.ledger);
            self.report_notices(handler);
        }
    }

    fn report_closed(&mut self, mut connection: Connection, handler: &mut impl Handler) {
        let (token, serial) = (connection.token, connection.serial);
        let error = verdict(&connection);
        self.note_closed(&connection, error.as_ref());
        self.tokens.remove(&serial);
        self.request(Request::Detached { serial });
        let now = self.outlets.environment.now();
        self.lingering.adopt(&mut connection, now);
        self.expire_exposures(now);
        if let Some(link) = connection.link.take() {
            link.credits.close(&mut self.outlets.ports[link.port.0].pools[link.kind as usize]);
            if let Some(reliable) = link.reliable {
                self.past_retransmissions += reliable.retransmissions();
                let (unacknowledged, held) = reliable.into_packets();
                unacknowledged.chain(held).for_each(|packet| self.outlets.spares.recycle(packet));
            }
        }
        // Its open packet may have held the buffer that another connection waits for.
        self.unblock();
        if connection.known {
            let unconfirmed = if error.is_some() { connection.unconfirmed() } else { 0 };
            let connection = ConnectionId(token);
            handler(self, Event::Closed { connection, error: error.as_ref(), unconfirmed });
        }
    }
}

fn blames_path(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Transport | ErrorKind::Unreachable)
}

/// Why the connection ended, or `None` if nothing was lost either way.
fn verdict(connection: &Connection) -> Option<Error> {
    let Phase::Ending(ending) = &connection.phase else { return None };
    let error = match &ending.cause {
        Cause::Closed if connection.closing == Closing::Written => return None,
        Cause::Closed => Error::protocol("it claimed to have seen a close that was never sent"),
        Cause::Failed(error) | Cause::Unexplained { error, .. } => error.clone(),
    };
    let on_tcp = connection.info.as_ref().is_some_and(|info| info.transport == Transport::Tcp);
    Some(match &connection.dialling {
        Some(address) if on_tcp && error.kind() == ErrorKind::Transport => {
            let message = format!("cannot connect to {address}: {error}; {DATA_PORT_ADVICE}");
            Error::new(ErrorKind::Transport, message)
        }
        Some(address) => error.prefixed(format_args!("cannot connect to {address}")),
        None => error,
    })
}
