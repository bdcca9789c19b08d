//! Polling a worker from a task.

use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::task::ready;

use tokio::runtime::Handle;
use tokio::task::coop;

use crate::node::Pacer;
use crate::{Error, Event, Worker};

/// A [`Worker`] that a tokio task can wait on. It dereferences to the worker for everything else.
/// It needs the feature `tokio`.
#[derive(Debug)]
pub struct TokioWorker {
    worker: Worker,
    pacer: Pacer,
}

impl TokioWorker {
    /// Registers a worker with `runtime`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the runtime has no I/O driver,
    /// [`Closed`](crate::ErrorKind::Closed) if it has been shut down, and
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if descriptors have run out.
    pub fn new(worker: Worker, runtime: &Handle) -> Result<Self, Error> {
        Pacer::new(&worker, runtime).map(|pacer| Self { worker, pacer })
    }

    /// Like [`Worker::wait`], but other tasks run while it spins or sleeps, and now and then when
    /// it never has to. Dropping the future loses nothing, so it suits `select!` and `timeout`.
    ///
    /// # Errors
    ///
    /// [`Closed`](crate::ErrorKind::Closed) if the runtime has been shut down.
    ///
    /// # Panics
    ///
    /// As for [`Worker::poll`].
    pub async fn wait(
        &mut self,
        mut handler: impl FnMut(&mut Worker, Event<'_>),
    ) -> Result<(), Error> {
        poll_fn(|context| {
            let budget = ready!(coop::poll_proceed(context));
            let turn = self.pacer.poll(context, &mut self.worker, false, None, &mut handler);
            turn.map_ok(|()| budget.made_progress())
        })
        .await
    }

    /// The worker, no longer registered.
    pub fn into_inner(self) -> Worker {
        self.worker
    }
}

impl Deref for TokioWorker {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.worker
    }
}

impl DerefMut for TokioWorker {
    fn deref_mut(&mut self) -> &mut Worker {
        &mut self.worker
    }
}
