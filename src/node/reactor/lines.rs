//! A reactor's side of each route: dialling, backing off, and the jobs that wait meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::{Core, Timer};
use crate::node::Peer;
use crate::node::command::{Job, Ticket, Work};
use crate::node::events::News;
use crate::node::peer::Route;
use crate::node::shared::Handle;
use crate::{CallOptions, ConnectionId, Error, ErrorKind, Outcome, SendError, Worker};

const SHORTEST_BACKOFF: Duration = Duration::from_millis(5);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

pub(super) struct Line {
    route: Arc<Route>,
    pub state: State,
    /// In the order in which they were started.
    pub waiting: BTreeMap<Ticket, Waiting>,
    backoff: Duration,
    /// Why the last dial failed.
    failure: Option<Error>,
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

pub(super) struct Waiting {
    pub job: Job,
    since: Instant,
    deadline: Option<Instant>,
}

impl Line {
    fn new(route: &Arc<Route>) -> Self {
        let (route, waiting) = (Arc::clone(route), BTreeMap::new());
        Self { route, state: State::BackingOff, waiting, backoff: SHORTEST_BACKOFF, failure: None }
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

    pub(super) fn start(&mut self, worker: &mut Worker, mut job: Job) {
        let id = job.route.id;
        let state = self.lines.get(&id).map(|line| line.state);
        match state {
            _ if self.stopping => return job.work.fail(Error::shut_down()),
            None if job.route.dial.is_none() => return job.work.fail(connection_gone()),
            Some(State::Up { connection, .. }) => {
                let timeout = job.timeout;
                match self.dispatch(worker, connection, job, timeout) {
                    Some(refused) => job = refused,
                    None => return,
                }
            }
            _ => {}
        }
        let since = self.now();
        let deadline = since.checked_add(job.timeout.unwrap_or(self.shared.settings.call_timeout));
        self.timers.extend(deadline.map(|at| (at, Timer::Job(id, job.ticket))));
        let line = self.lines.entry(id).or_insert_with(|| Line::new(&job.route));
        line.waiting.insert(job.ticket, Waiting { job, since, deadline });
        if state.is_none() {
            self.redial(worker, id);
        }
    }

    /// Gives a job to the worker, or back if it must wait for room or for the next connection.
    fn dispatch(
        &mut self,
        worker: &mut Worker,
        connection: ConnectionId,
        mut job: Job,
        timeout: Option<Duration>,
    ) -> Option<Job> {
        let started = match &mut job.work {
            Work::Connect(answer) => {
                answer.update(|answer| *answer = Some(Ok(())));
                Ok(())
            }
            Work::Call { method, body, metadata, slot } => {
                let options = CallOptions { timeout, metadata: std::mem::take(metadata) };
                let call = worker.start_call(connection, method, &*body, &options);
                *metadata = options.metadata;
                call.map(|call| self.track_call(call, slot))
            }
            Work::Stream { method, metadata, pipe } => {
                let options = CallOptions { timeout, metadata: metadata.clone() };
                let stream = worker.open_with(connection, method, &options);
                stream.map(|stream| self.track_stream(worker, stream, pipe, false))
            }
            Work::Messages(pipe) => {
                let stream = worker.open_messages(connection);
                stream.map(|stream| self.track_stream(worker, stream, pipe, true))
            }
            Work::Subscribe(feed) => self.subscribe(worker, connection, feed, timeout),
        };
        match started {
            Ok(()) => {}
            Err(SendError::Full | SendError::Closed) => return Some(job),
            Err(error) => job.work.fail(error.into()),
        }
        None
    }

    pub(super) fn withdraw(&mut self, route: Ticket, ticket: Ticket) -> Option<Job> {
        let waiting = self.lines.get_mut(&route)?.waiting.remove(&ticket)?;
        if let Some(at) = waiting.deadline {
            self.timers.remove(&(at, Timer::Job(route, ticket)));
        }
        Some(waiting.job)
    }

    pub(super) fn time_out(&mut self, route: Ticket, ticket: Ticket) {
        let Some(job) = self.withdraw(route, ticket) else { return };
        let timed_out = Error::timed_out(job.timeout.unwrap_or(self.shared.settings.call_timeout));
        let message = match self.lines.get(&route) {
            Some(Line { state: State::Up { .. }, .. }) => "behind other calls".to_owned(),
            Some(Line { failure: Some(failure), .. }) => format!("waiting for the peer: {failure}"),
            _ => "while connecting".to_owned(),
        };
        job.work.fail(Error::new(ErrorKind::TimedOut, format_args!("{timed_out} {message}")));
    }

    pub(super) fn redial(&mut self, worker: &mut Worker, id: Ticket) {
        let Some(line) = self.lines.get_mut(&id) else { return };
        let Some((address, options)) =
            line.route.dial.as_ref().filter(|_| !line.waiting.is_empty())
        else {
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

    pub(super) fn fail_waiting(
        &mut self,
        id: Ticket,
        error: &Error,
        doomed: impl Fn(&Job) -> bool,
    ) {
        let waiting = self.lines.get(&id).into_iter().flat_map(|line| line.waiting.values());
        let jobs = waiting.map(|waiting| &waiting.job).filter(|job| doomed(job));
        for ticket in jobs.map(|job| job.ticket).collect::<Vec<_>>() {
            self.withdraw(id, ticket).into_iter().for_each(|job| job.work.fail(error.clone()));
        }
    }

    fn back_off(&mut self, id: Ticket) {
        let (now, random) = (self.now(), self.shared.environment.random());
        let Some(line) = self.lines.get_mut(&id) else { return };
        // From half to all of it, so that clients that lost one server do not return together.
        let pause = line.backoff.mul_f64(0.5 + (random % 512) as f64 / 1024.0);
        (line.state, line.backoff) = (State::BackingOff, LONGEST_BACKOFF.min(2 * line.backoff));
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
        let line = self.lines.entry(route.id).or_insert_with(|| Line::new(&route));
        (line.state, line.failure) = (State::Up { connection, since }, None);
        *route.info.lock() = worker.info(connection).cloned();
        route.connected.store(true, Ordering::Release);
        self.shared.events.update(|events| events.push(&route, News::Connected));
        self.on_writable(worker, connection);
    }

    pub(super) fn on_writable(&mut self, worker: &mut Worker, connection: ConnectionId) {
        let Some(&id) = self.routes.get(&connection) else { return };
        let now = self.now();
        while let Some((ticket, Waiting { job, since, deadline })) =
            self.lines.get_mut(&id).and_then(|line| line.waiting.pop_first())
        {
            let left = job.timeout.map(|timeout| timeout.saturating_sub(now - since));
            if let Some(job) = self.dispatch(worker, connection, job, left) {
                let waiting = Waiting { job, since, deadline };
                self.lines.entry(id).and_modify(|line| drop(line.waiting.insert(ticket, waiting)));
                return;
            }
            if let Some(at) = deadline {
                self.timers.remove(&(at, Timer::Job(id, ticket)));
            }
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
        if now - since > LONGEST_BACKOFF {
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

fn connection_gone() -> Error {
    Error::new(
        ErrorKind::Closed,
        "the peer's connection has ended, and only the peer can dial it again",
    )
}
