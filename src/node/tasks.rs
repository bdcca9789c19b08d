//! Where async handlers run: on the program's runtime, or on threads of the node's own.

use std::pin::Pin;
use std::sync::Arc;

use async_executor::Executor;
use parking_lot::{Mutex, RwLock};

use super::operation::{ThreadRole, block_on};
use super::shared::Shared;
use super::watched::Watched;
use crate::Error;

/// One run of an async handler, for a [`spawner`](crate::Builder::spawner). Dropping it fails its
/// call.
pub type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

pub(super) type Spawner = Arc<dyn Fn(Task) + Send + Sync>;

pub(super) struct Tasks {
    spawner: Option<Spawner>,
    /// Let go of at the end, since its tasks refer to the node.
    executor: RwLock<Option<Arc<Executor<'static>>>>,
    threads_to_start: Mutex<usize>,
    stopped: Arc<Watched<bool>>,
}

impl Tasks {
    pub fn new(spawner: Option<Spawner>, threads: usize) -> Self {
        let executor = RwLock::new(spawner.is_none().then(Arc::default));
        Self { spawner, executor, threads_to_start: Mutex::new(threads), stopped: Arc::default() }
    }

    pub fn spawn(&self, task: Task) {
        if let Some(spawn) = &self.spawner {
            spawn(task);
        } else if let Some(executor) = &*self.executor.read() {
            executor.spawn(task).detach();
        }
    }

    /// Returns whether any task was ready.
    #[cfg(feature = "sim")]
    pub fn run_some(&self) -> bool {
        const MOST: usize = 1024;
        let executor = self.executor.read().clone();
        executor.is_some_and(|it| (0..MOST).take_while(|_| it.try_tick()).count() > 0)
    }

    pub fn stop(&self) {
        let executor = self.executor.write().take();
        self.stopped.update(|stopped| *stopped = true);
        drop(executor);
    }
}

impl Shared {
    pub fn start_handler_threads(self: &Arc<Self>) -> Result<(), Error> {
        let mut left = self.tasks.threads_to_start.lock();
        while *left > 0
            && let Some(executor) = self.tasks.executor.read().clone()
        {
            let stopped = Arc::clone(&self.tasks.stopped);
            self.spawn_thread("verbline-tasks".into(), ThreadRole::Handlers, move || {
                block_on(executor.run(stopped.until(|stopped| stopped.then_some(()))));
            })?;
            *left -= 1;
        }
        Ok(())
    }
}
