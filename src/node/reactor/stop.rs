//! A reactor's part in a shutdown.

use std::collections::BTreeSet;
use std::time::Instant;

use super::lines::State;
use super::{Core, Timer};
use crate::node::command::Work;
use crate::node::pipe::Pipe;
use crate::node::regions::RegionWork;
use crate::{Error, Outcome, Worker};

impl Core {
    pub(super) fn stop(&mut self, worker: &mut Worker, deadline: Instant) {
        self.stopping = true;
        self.timers.insert((deadline, Timer::Stop));
        for (&id, feed) in &self.subscriptions {
            feed.end(Error::shut_down());
            worker.unsubscribe(id);
        }
        std::mem::take(&mut self.interrupted)
            .values()
            .for_each(|feed| feed.end(Error::shut_down()));
        for id in self.lines.keys().copied().collect::<Vec<_>>() {
            self.fail_waiting(id, &Error::shut_down(), |job| {
                matches!(job.work, Work::Subscribe(_))
            });
        }
    }

    /// A shutdown reports one-way messages whose pipe ends meanwhile, since no send or flush may.
    pub(super) fn write_off(&mut self, pipe: &Pipe) {
        if self.shared.check_running().is_err() {
            self.abandoned.messages += pipe.state.lock().write_off();
        }
    }

    /// Closes the connections that have no more to start or to write; a close itself waits for
    /// calls. Returns whether any line is left.
    pub(super) fn wind_down(&mut self, worker: &mut Worker) -> bool {
        let streams = self.streams.iter();
        let busy =
            streams.filter(|(_, it)| !it.one_way || !it.pipe.state.lock().outgoing.is_empty());
        let busy: BTreeSet<_> = busy.map(|(id, _)| id.connection()).collect();
        self.lines.retain(|_, line| {
            match line.state {
                _ if !line.waiting.is_empty() => {}
                State::BackingOff => return false,
                State::Dialling(connection) => worker.abort(connection),
                State::Up { connection, .. } if !busy.contains(&connection) => {
                    worker.close(connection)
                }
                State::Up { .. } => {}
            }
            true
        });
        !self.lines.is_empty()
    }
}

/// However a reactor ends, nobody is left waiting for it.
impl Drop for Core {
    fn drop(&mut self) {
        // The others would wait for this one's share of every publication and connection.
        if std::thread::panicking() {
            self.shared.shut_down_unasked();
        }
        let (unsent, unknown) =
            (Error::shut_down(), Error::shut_down().with_outcome(Outcome::Unknown));
        let mut left = self.abandoned;
        for mut line in std::mem::take(&mut self.lines).into_values() {
            left.connections += usize::from(matches!(line.state, State::Up { .. }));
            for waiting in std::mem::take(&mut line.waiting).into_values() {
                match &waiting.job.work {
                    Work::Call { .. } => left.calls += 1,
                    Work::Stream { .. } => left.streams += 1,
                    Work::Messages(pipe) => left.messages += pipe.state.lock().write_off(),
                    Work::Region(work) => {
                        left.batches += usize::from(matches!(**work, RegionWork::Transfer { .. }));
                    }
                    Work::Connect(_) | Work::Subscribe(_) => {}
                }
                waiting.job.work.fail(unsent.clone());
            }
        }
        left.calls += self.calls.len();
        self.calls.values().for_each(|slot| slot.complete(Err(unknown.clone())));
        left.batches += self.batches.len();
        left.requests += self.requests.len();
        self.requests.values().for_each(|cancelled| cancelled.update(|it| *it = true));
        for stream in self.streams.values() {
            stream.pipe.end(Err(unknown.clone()));
            match stream.one_way {
                true => left.messages += stream.pipe.state.lock().write_off(),
                false => left.streams += 1,
            }
        }
        let feeds = self.subscriptions.values().chain(self.interrupted.values());
        feeds.for_each(|feed| feed.end(unsent.clone()));
        self.commands.close();
        let total = &mut self.shared.life.lock().abandoned;
        total.calls += left.calls;
        total.requests += left.requests;
        total.streams += left.streams;
        total.batches += left.batches;
        total.messages += left.messages;
        total.connections += left.connections;
    }
}
