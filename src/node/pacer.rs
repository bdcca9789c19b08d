//! Waiting as a task of a tokio runtime: spinning is yielding, and sleeping is the runtime's.

use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;

use crate::{Error, ErrorKind, Event, Worker};

/// Other tasks may take any time between two polls, so counting polls does not keep time.
const TIMER_INTERVAL: Duration = Duration::from_micros(100);

#[derive(Clone, Copy, Debug)]
enum Pace {
    Working,
    Spinning { since: Instant },
    Sleeping,
}

/// Decides when a worker's task is next polled.
#[derive(Debug)]
pub(crate) struct Pacer {
    /// A copy of the worker's, so that either may be dropped first. Only a drop takes it.
    descriptor: Option<AsyncFd<OwnedFd>>,
    process: u32,
    pace: Pace,
    timers_due: Instant,
}

impl Pacer {
    pub fn new(worker: &Worker, runtime: &Handle) -> Result<Self, Error> {
        let failed = |error| Error::os("register a worker with the tokio runtime", error);
        let descriptor = worker.as_fd().try_clone_to_owned().map_err(failed)?;
        let _entered = runtime.enter();
        // Its successor is `unsafe`, for fear of descriptors that are not owned. This one is.
        #[allow(deprecated)]
        let register = || AsyncFd::with_interest(descriptor, Interest::READABLE);
        let registered = catch_unwind(AssertUnwindSafe(register)).map_err(|_| {
            let message = "the tokio runtime has no I/O driver; build it with `enable_io`";
            Error::new(ErrorKind::InvalidInput, message)
        })?;
        let descriptor = registered.map_err(|error| match error.raw_os_error() {
            Some(_) => failed(error),
            None => runtime_gone(),
        })?;
        let (descriptor, process) = (Some(descriptor), std::process::id());
        Ok(Self { descriptor, process, pace: Pace::Working, timers_due: Instant::now() })
    }

    /// Polls the worker. It is ready if anything happened, or if the caller was `busy` itself.
    /// Otherwise the task will be woken when there may be work, and by `deadline` at the latest.
    #[inline]
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        worker: &mut Worker,
        busy: bool,
        deadline: Option<Instant>,
        mut handler: impl FnMut(&mut Worker, Event<'_>),
    ) -> Poll<Result<(), Error>> {
        let now = Instant::now();
        if now >= self.timers_due {
            self.timers_due = now + TIMER_INTERVAL;
            worker.run_timers_at_next_poll();
        }
        if !(worker.poll(&mut handler) || busy) {
            if self.keeps_spinning(worker, now) {
                yield_to_others(context);
                return Poll::Pending;
            }
            if worker.arm_until(deadline, handler) {
                return self.sleep(context, worker);
            }
        }
        if let Pace::Spinning { .. } = std::mem::replace(&mut self.pace, Pace::Working) {
            worker.end_spin(true);
        }
        Poll::Ready(Ok(()))
    }

    fn keeps_spinning(&mut self, worker: &mut Worker, now: Instant) -> bool {
        let since = match self.pace {
            Pace::Working => now,
            Pace::Spinning { since } => since,
            Pace::Sleeping => return false,
        };
        let spins = now - since < worker.spin_limit();
        self.pace = if spins { Pace::Spinning { since } } else { Pace::Sleeping };
        if !spins {
            worker.end_spin(false);
        }
        spins
    }

    fn sleep(&self, context: &mut Context<'_>, worker: &Worker) -> Poll<Result<(), Error>> {
        while let Some(descriptor) = &self.descriptor
            && let Poll::Ready(readiness) = descriptor.poll_read_ready(context)
        {
            readiness.map_err(|_| runtime_gone())?.clear_ready();
        }
        // The runtime hears only of edges, and the last one has just been forgotten.
        if worker.descriptor_is_readable() {
            yield_to_others(context);
        }
        Poll::Pending
    }
}

impl Drop for Pacer {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            // The runtime's epoll set is the parent's too, which would never be woken again.
            std::mem::forget(self.descriptor.take());
        }
    }
}

/// Has the task woken once the runtime has run its other tasks and looked at its own descriptors.
/// A task that simply woke itself would keep `block_on`'s future waiting for dozens of turns.
pub(super) fn yield_to_others(context: &mut Context<'_>) {
    let _ = pin!(tokio::task::yield_now()).poll(context);
}

fn runtime_gone() -> Error {
    Error::new(ErrorKind::Closed, "the tokio runtime has been shut down")
}
