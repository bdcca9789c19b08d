//! Where async handlers run: on the program's runtime, or on threads of the node's own.

use std::pin::Pin;
use std::sync::Arc;

use async_executor::Executor;
use parking_lot::{Mutex, RwLock};

use super::operation::{ThreadRole, block_on, contain};
use super::shared::Shared;
use super::watched::Watched;
use crate::Error;

/// One run of an async handler, for a [`spawner`](crate::Builder::spawner). Dropping it fails its
/// call.
pub type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

pub(super) type Spawner = Arc<dyn Fn(Task) + Send + Sync>;

#[derive(Clone)]
enum Runtime {
    Program(Spawner),
    Own(Arc<Executor<'static>>),
}

pub(super) struct Tasks {
    /// Let go of at the end, since its tasks refer to the node.
    runtime: RwLock<Option<Runtime>>,
    threads_to_start: Mutex<usize>,
    stopped: Arc<Watched<bool>>,
    pub share_the_reactors_thread: bool,
}

impl Tasks {
    pub fn new(spawner: Option<Spawner>, threads: usize, share_the_reactors_thread: bool) -> Self {
        let runtime = spawner.map_or_else(|| Runtime::Own(Arc::default()), Runtime::Program);
        let runtime = RwLock::new(Some(runtime));
        let threads_to_start = Mutex::new(threads);
        Self { runtime, threads_to_start, stopped: Arc::default(), share_the_reactors_thread }
    }

    pub fn spawn(&self, task: Task) {
        let runtime = self.runtime.read().clone();
        match runtime {
            Some(Runtime::Program(spawn)) => spawn(task),
            Some(Runtime::Own(executor)) => executor.spawn(task).detach(),
            None => {}
        }
    }

    /// Returns whether any task was ready.
    #[cfg(feature = "sim")]
    pub fn run_some(&self) -> bool {
        const MOST: usize = 1024;
        let Some(Runtime::Own(executor)) = self.runtime.read().clone() else { return false };
        (0..MOST).take_while(|_| executor.try_tick()).count() > 0
    }

    pub fn stop(&self) {
        let runtime = self.runtime.write().take();
        self.stopped.update(|stopped| *stopped = true);
        contain(|| drop(runtime));
    }
}

impl Shared {
    pub fn start_handler_threads(self: &Arc<Self>) -> Result<(), Error> {
        let mut left = self.tasks.threads_to_start.lock();
        while *left > 0
            && let Some(Runtime::Own(executor)) = self.tasks.runtime.read().clone()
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
