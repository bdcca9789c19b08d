//! Futures that need no runtime, and can block instead.

use std::cell::Cell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::shared::Shared;
use crate::{BatchError, Error, Outcome};

/// Whose thread this is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ThreadRole {
    Program,
    Reactor,
    Handlers,
}

thread_local! {
    pub(super) static ROLE: Cell<ThreadRole> = const { Cell::new(ThreadRole::Program) };
}

impl ThreadRole {
    /// Gives the calling thread this role while `run` runs.
    pub fn play<T>(self, run: impl FnOnce() -> T) -> T {
        struct Restore(ThreadRole);
        impl Drop for Restore {
            fn drop(&mut self) {
                ROLE.set(self.0);
            }
        }
        let _restore = Restore(ROLE.replace(self));
        run()
    }
}

/// Where a node's reactors run. By default that is on threads of their own.
#[derive(Clone, Copy, Default)]
pub(super) struct Home {
    #[cfg(feature = "tokio")]
    pub runtime: Option<tokio::runtime::Id>,
    pub simulated: bool,
}

impl Home {
    #[cfg(feature = "sim")]
    pub const SIMULATION: Self = Self {
        #[cfg(feature = "tokio")]
        runtime: None,
        simulated: true,
    };

    pub fn is_a_runtime(self) -> bool {
        #[cfg(feature = "tokio")]
        return self.runtime.is_some();
        #[cfg(not(feature = "tokio"))]
        false
    }

    /// Refuses to block a thread that the reactors need.
    pub fn check_may_block(self) -> Result<(), Error> {
        if self.simulated {
            let message = "a simulated node cannot `wait`; give the future to `Simulation::run`";
            return Err(Error::new(crate::ErrorKind::InvalidInput, message));
        }
        #[cfg(feature = "tokio")]
        if self.runtime.is_some_and(super::hosted::is_driving) {
            let message = "cannot block a thread of the tokio runtime that runs this node; use `.await` in place of `wait`";
            return Err(Error::new(crate::ErrorKind::InvalidInput, message));
        }
        Ok(())
    }

    /// Blocks on a future that may have `begun` to send something already.
    pub fn wait<T>(
        self,
        begun: bool,
        future: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let outcome = if begun { Outcome::Unknown } else { Outcome::NotSent };
        self.check_may_block().map_err(|error| error.with_outcome(outcome))?;
        block_on(future)
    }
}

/// Runs the program's code on a thread of the node's, which its panic must not end.
pub(super) fn contain<T>(run: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(run)).ok()
}

pub(super) fn wake(waker: Waker) {
    contain(|| waker.wake());
}

pin_project_lite::pin_project! {
    /// Something that may have to wait. Await it on any runtime, or block with
    /// [`wait`](Self::wait).
    ///
    /// Unless its method says otherwise it does nothing until then, and dropping it before it is
    /// ready sends nothing and takes nothing from a queue. A message that it was given is dropped
    /// with it. It is not `Unpin`, so [`pin!`] one that a loop polls by reference.
    #[project(!Unpin)]
    #[must_use = "it does nothing until it is awaited or waited for"]
    pub struct Operation<F: Future> {
        #[pin]
        future: F,
        home: Home,
        // What `wait` gives where it must not block, from an error and the number of its parts.
        refusal: fn(Error, usize) -> F::Output,
        parts: usize,
        // What giving up on it says of the peer.
        abandoned: Outcome,
    }
}

impl<T, F: Future<Output = Result<T, Error>>> Operation<F> {
    pub(super) fn new(node: &Shared, future: F) -> Self {
        Self {
            future,
            home: node.home,
            refusal: |error, _| Err(error),
            parts: 1,
            abandoned: Outcome::NotSent,
        }
    }

    /// For a wait on what has been sent already.
    pub(super) fn after_sending(node: &Shared, future: F) -> Self {
        Self { abandoned: Outcome::Unknown, ..Self::new(node, future) }
    }
}

impl<F: Future<Output = Result<(), BatchError>>> Operation<F> {
    pub(super) fn batch(node: &Shared, entries: usize, future: F) -> Self {
        let refusal = |error, entries| Err(super::regions::fail_whole_batch(error, entries));
        Self { future, home: node.home, refusal, parts: entries, abandoned: Outcome::Unknown }
    }
}

impl<F: Future> Operation<F> {
    pub(super) fn infallible(home: Home, future: F) -> Self {
        Self {
            future,
            home,
            refusal: |error, _| panic!("{error}"),
            parts: 1,
            abandoned: Outcome::NotSent,
        }
    }

    /// Blocks the calling thread until it is ready. On a thread of the tokio runtime that runs its
    /// node, or in a simulation, it fails at once as [`InvalidInput`](crate::ErrorKind::InvalidInput).
    ///
    /// # Panics
    ///
    /// In an inline or deferred handler, where blocking would stop the reactor. In those two
    /// places too, if its output has no way to fail.
    pub fn wait(self) -> F::Output {
        match self.home.check_may_block() {
            Ok(()) => block_on(self.future),
            Err(error) => (self.refusal)(error, self.parts),
        }
    }

    /// Like [`wait`](Self::wait), but drops it after `timeout`. The outcome of that error is
    /// [`Unknown`](Outcome::Unknown) for a flush or a close, and otherwise
    /// [`NotSent`](Outcome::NotSent).
    ///
    /// # Errors
    ///
    /// Its own, or [`TimedOut`](crate::ErrorKind::TimedOut).
    ///
    /// # Panics
    ///
    /// In an inline or deferred handler.
    pub fn wait_timeout<T>(self, timeout: Duration) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.home.check_may_block()?;
        let outcome = block_until(Instant::now().checked_add(timeout), self.future);
        outcome.unwrap_or_else(|| Err(Error::timed_out(timeout).with_outcome(self.abandoned)))
    }
}

impl<F: Future> Future for Operation<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        self.project().future.poll(context)
    }
}

impl<F: Future> fmt::Debug for Operation<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").finish_non_exhaustive()
    }
}

struct Unparker {
    thread: Thread,
    /// A handler that blocks while it is polled may use up the thread's own token.
    woken: AtomicBool,
}

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.woken.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

pub(super) fn block_on<F: Future>(future: F) -> F::Output {
    block_until(None, future).expect("only a deadline ends the wait early")
}

pub(super) fn block_until<F: Future>(deadline: Option<Instant>, future: F) -> Option<F::Output> {
    assert!(
        ROLE.get() != ThreadRole::Reactor,
        "an inline or deferred handler cannot block; use a `try_` form or an async handler"
    );
    let unparker = Arc::new(Unparker { thread: std::thread::current(), woken: false.into() });
    let waker = Waker::from(Arc::clone(&unparker));
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        loop {
            let left = match deadline {
                Some(end) => Some(end.checked_duration_since(Instant::now())?),
                None => None,
            };
            if unparker.woken.swap(false, Ordering::Acquire) {
                break;
            }
            left.map_or_else(std::thread::park, std::thread::park_timeout);
        }
    }
}

pub(super) fn poll_once<F: Future + Unpin>(future: &mut F) -> Option<F::Output> {
    match Pin::new(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}
