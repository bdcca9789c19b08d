//! A node's threads, and how it ends.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::command::Command;
use super::operation::{ROLE, ThreadRole, block_until, contain};
use super::shared::Shared;
use super::{Node, Operation};
use crate::Error;
use crate::settings::Settings;

/// How long a node that has been dropped may take to deliver what it had accepted.
const GRACE: Duration = Duration::from_secs(1);
/// How long after the deadline a thread may take to end before it counts as stuck.
const LAST_WORDS: Duration = Duration::from_millis(250);
/// How long a reactor that is not stuck may take to release its queues and count what is left.
const TEARDOWN: Duration = Duration::from_secs(5);

/// What a [shutdown](Node::shutdown) gave up on at its deadline. It displays as one line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Abandoned {
    /// This node's calls that had no reply yet.
    pub calls: usize,
    /// Peers' calls that its handlers had not answered.
    pub requests: usize,
    /// Streams that had not ended.
    pub streams: usize,
    /// This node's [batches](crate::Batch) that had not ended.
    pub batches: usize,
    /// One-way messages that peers are not known to have. Those that were lost earlier count too,
    /// if no send or flush has said so and their [`Peer`](crate::Peer) is still held.
    pub messages: u64,
    /// Connections that did not close cleanly, so that their last messages, replies and
    /// publications may be lost.
    pub connections: usize,
    /// Threads that are stuck in a handler. They end when it returns.
    pub threads: usize,
}

impl Abandoned {
    /// Whether everything was finished and delivered.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for Abandoned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = [
            (self.calls as u64, "call"),
            (self.requests as u64, "request"),
            (self.streams as u64, "stream"),
            (self.batches as u64, "batch transfer"),
            (self.messages, "message"),
            (self.connections as u64, "connection"),
            (self.threads as u64, "stuck thread"),
        ];
        let plural = |(count, what)| format!("{count} {what}{}", if count == 1 { "" } else { "s" });
        let parts: Vec<_> =
            counts.into_iter().filter(|(count, _)| *count > 0).map(plural).collect();
        f.write_str(&if parts.is_empty() { "nothing".into() } else { parts.join(", ") })
    }
}

#[derive(Default)]
pub(super) struct Life {
    threads: Vec<JoinHandle<()>>,
    /// Of those, the reactors and the threads for handlers that have not ended.
    running: [usize; 2],
    /// The reactors that have not begun their teardown.
    pub serving: usize,
    pub abandoned: Abandoned,
    over: bool,
}

/// Counts a thread or a reactor's task as running, even if it panics or never starts.
pub(super) struct Running(Arc<Shared>, usize);

impl Running {
    pub fn begin(shared: &Arc<Shared>, role: ThreadRole) -> Self {
        let kind = usize::from(role == ThreadRole::Handlers);
        shared.life.lock().running[kind] += 1;
        Self(Arc::clone(shared), kind)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            self.0.life.update(|life| life.running[self.1] -= 1);
        }
    }
}

impl Node {
    /// Stops listening, refuses new work, and lets calls and streams finish and connections close
    /// for up to `timeout`. Then it fails whatever is left, and says what that was. Its own
    /// subscriptions end at once.
    ///
    /// It begins when this is called, whether or not the result is awaited, and only the first
    /// call's timeout counts. A stuck handler delays it by half a second at most. In a forked child
    /// it does nothing, since the node is the parent's.
    ///
    /// [`wait`](Operation::wait) panics on the tokio runtime that runs this node, and in a simulation.
    pub fn shutdown(
        &self,
        timeout: Duration,
    ) -> Operation<impl Future<Output = Abandoned> + Send + use<>> {
        let shared = Arc::clone(&self.0.shared);
        let is_inherited = shared.is_inherited();
        if !is_inherited && let Some(deadline) = shared.begin_shutdown(timeout) {
            shared.supervise_apart(deadline);
        }
        let over = async move {
            if is_inherited {
                return Abandoned::default();
            }
            shared.life.until(|life| life.over.then_some(life.abandoned)).await
        };
        Operation::infallible(self.0.home, over)
    }
}

impl Shared {
    pub fn spawn_thread(
        self: &Arc<Self>,
        name: String,
        role: ThreadRole,
        run: impl FnOnce() + Send + 'static,
    ) -> Result<(), Error> {
        let running = Running::begin(self, role);
        let thread = std::thread::Builder::new().name(name).spawn(move || {
            let _running = running;
            ROLE.set(role);
            run();
        });
        let thread = thread.map_err(|error| Error::no_thread("start a thread", error))?;
        self.life.lock().threads.push(thread);
        Ok(())
    }

    /// When the program has dropped the node, a reactor has panicked, or its runtime has ended.
    pub fn shut_down_unasked(self: &Arc<Self>) {
        if self.is_inherited() {
            return std::mem::forget(Arc::clone(self));
        }
        // A runtime may have no thread but this one, and sees to the end by itself.
        let may_block = ROLE.get() == ThreadRole::Program && !self.home.is_a_runtime();
        match self.begin_shutdown(GRACE) {
            Some(deadline) if may_block => self.supervise(deadline),
            Some(deadline) => self.supervise_apart(deadline),
            None => {}
        }
    }

    /// Returns the deadline, if threads must now be seen to their end.
    fn begin_shutdown(&self, timeout: Duration) -> Option<Instant> {
        if self.stopping.swap(true, Ordering::AcqRel) {
            return None;
        }
        drop(self.addresses.lock());
        self.listening.stop();
        // Once this has the lock, every publication that was accepted is in the queues.
        self.topics.update(|_| ());
        let deadline = self.environment.now() + timeout.min(Settings::LONGEST_WAIT);
        self.commands.iter().for_each(|commands| commands.push(Command::Stop(deadline)));
        self.process.map(|_| deadline)
    }

    fn supervise_apart(self: &Arc<Self>, deadline: Instant) {
        let shared = Arc::clone(self);
        let thread = std::thread::Builder::new().name("verbline-stop".into());
        if thread.spawn(move || shared.supervise(deadline)).is_err() {
            ThreadRole::Program.play(|| self.supervise(deadline));
        }
    }

    /// It is no reactor's job, since any of them may be the one that is stuck.
    fn supervise(&self, deadline: Instant) {
        let wait = |limit: Instant, done: fn(&Life) -> bool| {
            block_until(Some(limit), self.life.until(|life| done(life).then_some(())))
        };
        wait(deadline + LAST_WORDS, |life| life.running[0] == 0);
        wait(Instant::now() + TEARDOWN, |life| life.running[0] <= life.serving);
        self.tasks.stop();
        wait(deadline.max(Instant::now() + LAST_WORDS), |life| life.running[1] == 0);
        let mut life = self.life.lock();
        let (threads, stuck) = (std::mem::take(&mut life.threads), life.running.iter().sum());
        drop(life);
        for thread in threads.into_iter().filter(|thread| stuck == 0 || thread.is_finished()) {
            // A panic there has been printed already.
            let _ = thread.join();
        }
        self.conclude(stuck);
    }

    /// Wakes all who still wait on the node, and lets go of what refers to it.
    pub fn conclude(&self, stuck_threads: usize) {
        self.commands.iter().for_each(|commands| commands.close());
        let services = std::mem::take(&mut *self.services.write());
        services.into_values().for_each(|service| _ = contain(|| drop(service)));
        let outboxes = self.routes.lock().outboxes();
        let lost: u64 = outboxes.iter().map(|pipe| pipe.state.lock().write_off()).sum();
        self.life.lock().abandoned.messages += lost;
        self.topics.update(|_| ());
        self.inbox.update(|inbox| inbox.closed = true);
        self.events.update(|events| events.closed = true);
        self.notices.update(|notices| notices.closed = true);
        self.life.update(|life| (life.abandoned.threads, life.over) = (stuck_threads, true));
    }
}
