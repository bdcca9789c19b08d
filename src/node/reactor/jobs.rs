//! Jobs: given to the worker at once, or kept on their line until it has a connection and room.

use std::time::{Duration, Instant};

use super::lines::{Line, State, connection_gone};
use super::{Core, Timer};
use crate::node::command::{Job, Ticket, Work};
use crate::node::regions::RegionWork;
use crate::{CallOptions, ConnectionId, Error, ErrorKind, SendError, Worker};

pub(super) struct Waiting {
    pub job: Job,
    since: Instant,
    deadline: Option<Instant>,
}

impl Core {
    pub(super) fn start(&mut self, worker: &mut Worker, mut job: Job) {
        let id = job.route.id;
        let state = self.lines.get(&id).map(|line| line.state);
        match state {
            _ if self.stopping => return self.fail(job, Error::shut_down()),
            None if job.route.dial.is_none() => return self.fail(job, connection_gone()),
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
        let line = self.lines.entry(id).or_insert_with(|| Line::new(&job.route, since));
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
        if let Work::Region(mut work) = job.work {
            if let RegionWork::Transfer { batch, .. } = &mut *work {
                batch.timeout = timeout;
            }
            let work = self.start_region_work(worker, connection, *work)?;
            return Some(Job { work: Work::Region(Box::new(work)), ..job });
        }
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
            Work::Region(_) => unreachable!("it has been started above"),
        };
        match started {
            Ok(()) => {}
            Err(SendError::Full | SendError::Closed) => return Some(job),
            Err(error) => job.work.fail(error.into()),
        }
        None
    }

    fn fail(&mut self, job: Job, error: Error) {
        if let Work::Messages(pipe) = &job.work {
            pipe.end(Err(error.clone()));
            self.write_off(pipe);
        }
        job.work.fail(error);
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
        self.fail(job, Error::new(ErrorKind::TimedOut, format_args!("{timed_out} {message}")));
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
            self.withdraw(id, ticket).into_iter().for_each(|job| self.fail(job, error.clone()));
        }
    }

    pub(super) fn on_writable(&mut self, worker: &mut Worker, connection: ConnectionId) {
        let Some(&id) = self.routes.get(&connection) else { return };
        while let Some(&ticket) = self.lines.get(&id).and_then(|line| line.waiting.keys().next())
            && self.retry(worker, connection, id, ticket)
        {}
    }

    /// Returns whether the job has left the line.
    pub(super) fn retry(
        &mut self,
        worker: &mut Worker,
        connection: ConnectionId,
        id: Ticket,
        ticket: Ticket,
    ) -> bool {
        let waiting = self.lines.get_mut(&id).and_then(|line| line.waiting.remove(&ticket));
        let Some(Waiting { job, since, deadline }) = waiting else { return true };
        let left = job.timeout.map(|timeout| timeout.saturating_sub(self.now() - since));
        if let Some(job) = self.dispatch(worker, connection, job, left) {
            let waiting = Waiting { job, since, deadline };
            self.lines.entry(id).and_modify(|line| drop(line.waiting.insert(ticket, waiting)));
            return false;
        }
        if let Some(at) = deadline {
            self.timers.remove(&(at, Timer::Job(id, ticket)));
        }
        true
    }
}
