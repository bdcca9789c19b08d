//! Running `Node`s and their futures on the virtual clock, with no threads.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use super::{Host, Quirk, Simulation};
use crate::settings::Settings;
use crate::{Builder, Error, Node, NodeBuilder, Stats};

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Simulation {
    /// Starts a [`Node`] on a host of its own. Its reactors and handlers run only while the
    /// simulation does, so its futures go to [`run`](Self::run), and their blocking forms fail
    /// as [`InvalidInput`](crate::ErrorKind::InvalidInput).
    ///
    /// # Errors
    ///
    /// As for [`NodeBuilder::start`].
    pub fn start_node(
        &mut self,
        builder: NodeBuilder,
        quirks: &[Quirk],
    ) -> Result<(Host, Node), Error> {
        let host = self.add_host(quirks);
        Ok((host, self.restart_node(host, builder)?))
    }

    /// Like [`restart_workers`](Self::restart_workers), for a [`Node`].
    ///
    /// # Errors
    ///
    /// As for [`NodeBuilder::start`], or if the host's last node has not ended.
    pub fn restart_node(&mut self, host: Host, builder: NodeBuilder) -> Result<Node, Error> {
        let Builder { settings, threads } = builder;
        let workers =
            self.restart_workers(host, Builder { settings, threads: () }, threads.count()?)?;
        let (node, stepped) = threads.start_stepped(workers)?;
        self.nodes.push((host, stepped));
        Ok(node)
    }

    /// Runs every node until `future` is ready, or for `limit` of virtual time at most.
    pub fn run<F: IntoFuture>(&mut self, limit: Duration, future: F) -> Option<F::Output> {
        let end = self.network.now() + limit.min(Settings::LONGEST_WAIT);
        let woken = Arc::new(Woken(AtomicBool::new(true)));
        let waker = Waker::from(Arc::clone(&woken));
        let mut future = pin!(future.into_future());
        loop {
            if woken.0.swap(false, Ordering::Relaxed)
                && let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker))
            {
                return Some(output);
            }
            let now = self.network.now();
            if now >= end {
                return None;
            }
            self.nodes.retain_mut(|(_, node)| node.step());
            let latest = if woken.0.load(Ordering::Relaxed) { now } else { end };
            self.advance_by_latest([], Some(latest));
        }
    }

    /// The [`Stats`] of each reactor of a host's [`Node`]. There are none once it has ended.
    pub fn stats(&self, host: Host) -> Vec<Stats> {
        let nodes = self.nodes.iter().filter(|(each, _)| *each == host);
        nodes.flat_map(|(_, node)| node.stats()).collect()
    }

    /// Ends a host's [`Node`] at once, with no shutdown.
    pub fn kill(&mut self, host: Host) {
        self.nodes.retain(|(each, _)| *each != host);
    }
}
