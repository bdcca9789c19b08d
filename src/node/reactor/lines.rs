//! A reactor's side of each route: dialling, backing off, and its connection.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::jobs::Waiting;
use super::{Core, Timer};
use crate::node::Peer;
use crate::node::command::Ticket;
use crate::node::events::News;
use crate::node::peer::Route;
use crate::node::shared::Handle;
use crate::{ConnectionId, Error, ErrorKind, Outcome, Worker};

pub const SHORTEST_BACKOFF: Duration = Duration::from_millis(5);
/// Unless the program chooses another.
pub const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

pub(super) struct Line {
    route: Arc<Route>,
    pub state: State,
    /// In the order in which they were started.
    pub waiting: BTreeMap<Ticket, Waiting>,
    backoff: Duration,
    /// Why the last dial failed.
    pub failure: Option<Error>,
}

#[derive(Clone, Copy)]
pub(super) enum State {
    /// Its timer is running.
    BackingOff,
    Dialling(ConnectionId),
    Up {
        connection: ConnectionId,
        since: Instant,
    },
}

impl Line {
    pub fn new(route: &Arc<Route>, now: Instant) -> Self {
        // Or else a program that tries every few milliseconds would dial every time.
        let recent = route.rested.lock().take().filter(|(_, since)| now - *since < LONGEST_BACKOFF);
        let backoff = recent.map_or(SHORTEST_BACKOFF, |(backoff, _)| backoff);
        let (route, waiting) = (Arc::clone(route), BTreeMap::new());
        Self { route, state: State::BackingOff, waiting, backoff, failure: None }
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.route.connected.store(false, Ordering::Release);
    }
}

impl Core {
    pub(super) fn route(&self, connection: ConnectionId) -> Option<&Arc<Route>> {
        self.lines.get(self.routes.get(&connection)?).map(|line| &line.route)
    }

    pub(super) fn peer(&self, connection: ConnectionId) -> Option<Peer> {
        let route = Arc::clone(self.route(connection)?);
        Some(Peer { node: Handle::guest(&self.shared), route })
    }

    pub(super) fn redial(&mut self, worker: &mut Worker, id: Ticket) {
        let now = self.now();
        let Some(line) = self.lines.get_mut(&id) else { return };
        let Some((address, options)) =
            line.route.dial.as_ref().filter(|_| !line.waiting.is_empty())
        else {
            *line.route.rested.lock() = Some((line.backoff, now));
            return drop(self.lines.remove(&id));
        };
        match worker.connect_with(address, options.clone()) {
            Ok(connection) => {
                line.state = State::Dialling(connection);
                self.routes.insert(connection, id);
            }
            Err(error) => self.on_dial_failed(id, &error),
        }
    }

    fn on_dial_failed(&mut self, id: Ticket, error: &Error) {
        let error = error.clone().with_outcome(Outcome::NotSent);
        let hopeless = self.stopping || error.kind() == ErrorKind::InvalidInput;
        self.fail_waiting(id, &error, |job| hopeless || !job.patient);
        self.lines.entry(id).and_modify(|line| line.failure = Some(error));
        self.back_off(id);
    }

    fn back_off(&mut self, id: Ticket) {
        let (now, random) = (self.now(), self.shared.environment.random());
        let Some(line) = self.lines.get_mut(&id) else { return };
        // From half to all of it, so that clients that lost one server do not return together.
        let pause = line.backoff.mul_f64(0.5 + (random % 512) as f64 / 1024.0);
        line.state = State::BackingOff;
        line.backoff = self.shared.longest_backoff.min(2 * line.backoff);
        self.timers.insert((now + pause, Timer::Redial(id)));
    }

    pub(super) fn disconnect(&mut self, worker: &mut Worker, id: Ticket) {
        if let Some(Line { state: State::Up { connection, .. }, .. }) = self.lines.get(&id) {
            worker.close(*connection);
        }
    }

    pub(super) fn on_connected(&mut self, worker: &mut Worker, connection: ConnectionId) {
        let route =
            self.route(connection).cloned().unwrap_or_else(|| Route::new(&self.commands, None));
        let since = self.now();
        self.routes.insert(connection, route.id);
        let line = self.lines.entry(route.id).or_insert_with(|| Line::new(&route, since));
        (line.state, line.failure) = (State::Up { connection, since }, None);
        let info = worker.info(connection);
        let before = std::mem::replace(&mut *route.info.lock(), info.cloned());
        let restarted = before.zip(info).is_some_and(|(old, new)| old.peer_node != new.peer_node);
        route.connected.store(true, Ordering::Release);
        self.shared.events.update(|events| events.push(&route, News::Connected { restarted }));
        // Each gets its try, so that long calls with no room do not keep short ones waiting.
        let waiting = self.lines.get(&route.id).into_iter().flat_map(|line| line.waiting.keys());
        for ticket in waiting.copied().collect::<Vec<_>>() {
            self.retry(worker, connection, route.id, ticket);
        }
    }

    pub(super) fn on_closed(&mut self, connection: ConnectionId, error: Option<&Error>) {
        self.shared.inbox.lock().forget((self.index, connection));
        let now = self.now();
        let Some(id) = self.routes.remove(&connection) else { return };
        let Some(line) = self.lines.get_mut(&id) else { return };
        let State::Up { since, .. } = line.state else {
            return self.on_dial_failed(id, error.unwrap_or(&connection_gone()));
        };
        self.abandoned.connections += usize::from(self.stopping && error.is_some());
        line.route.connected.store(false, Ordering::Release);
        let news = News::Disconnected(error.cloned());
        self.shared.events.update(|events| events.push(&line.route, news));
        if line.route.answered.swap(false, Ordering::Relaxed) || now - since > LONGEST_BACKOFF {
            line.backoff = SHORTEST_BACKOFF;
        }
        if line.route.dial.is_some() {
            return self.back_off(id);
        }
        let error = error.cloned().unwrap_or_else(connection_gone).with_outcome(Outcome::NotSent);
        self.fail_waiting(id, &error, |_| true);
        self.lines.remove(&id);
    }
}

pub(super) fn connection_gone() -> Error {
    Error::new(
        ErrorKind::Closed,
        "the peer's connection has ended, and only the peer can dial it again",
    )
}
