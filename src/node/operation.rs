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

use crate::Error;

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
    /// ready sends nothing and loses nothing.
    #[must_use = "it does nothing until it is awaited or waited for"]
    pub struct Operation<F> {
        #[pin]
        future: F,
    }
}

impl<F: Future> Operation<F> {
    pub(crate) fn new(future: F) -> Self {
        Self { future }
    }

    /// Blocks the calling thread until it is ready.
    ///
    /// # Panics
    ///
    /// In an inline or deferred handler, where blocking would stop the reactor.
    pub fn wait(self) -> F::Output {
        block_on(self.future)
    }

    /// Like [`wait`](Self::wait), but gives up after `timeout`.
    ///
    /// # Errors
    ///
    /// Its own, or [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn wait_timeout<T>(self, timeout: Duration) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let outcome = block_until(Instant::now().checked_add(timeout), self.future);
        outcome.unwrap_or_else(|| Err(Error::timed_out(timeout)))
    }
}

impl<F: Future> Future for Operation<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        self.project().future.poll(context)
    }
}

impl<F> fmt::Debug for Operation<F> {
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

pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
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
