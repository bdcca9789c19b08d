//! A node with no threads, for a simulation to step.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::Node;
use super::builder::Threads;
use super::operation::{Home, ThreadRole};
use super::reactor::Reactor;
use super::shared::Shared;
use crate::{Error, Stats, Worker};

/// Dropping it ends the node at once.
pub(crate) struct Stepped {
    shared: Arc<Shared>,
    reactors: Vec<Reactor>,
    busy: bool,
}

impl Threads {
    pub(crate) fn start_stepped(&self, workers: Vec<Worker>) -> Result<(Node, Stepped), Error> {
        let (node, reactors) = self.assemble(workers, None, Home::SIMULATION);
        let stepped = Stepped { shared: Arc::clone(&node.0.shared), reactors, busy: false };
        self.listen(&node).map(|()| (node, stepped))
    }
}

impl Stepped {
    /// Returns whether it still runs.
    pub fn step(&mut self) -> bool {
        ThreadRole::Reactor.play(|| self.reactors.retain_mut(Reactor::step));
        self.busy = self.shared.tasks.run_some();
        !self.reactors.is_empty()
    }

    pub fn stats(&self) -> impl Iterator<Item = Stats> {
        self.reactors.iter().map(|reactor| reactor.worker.stats())
    }

    pub fn next_step(&mut self, now: Instant) -> Option<Instant> {
        let reactors = self.reactors.iter_mut().filter_map(|reactor| reactor.next_step(now));
        reactors.chain(self.busy.then_some(now)).min()
    }
}

impl Drop for Stepped {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Ordering::Release);
        self.reactors.clear();
        self.shared.tasks.stop();
        self.shared.conclude(0);
    }
}
