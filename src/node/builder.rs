//! The settings that only a `Node` has, and starting its threads.

use std::fmt;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::Node;
use super::command::Commands;
use super::meter::Meter;
use super::operation::{Home, ThreadRole};
use super::reactor::{LONGEST_BACKOFF, Reactor, SHORTEST_BACKOFF};
use super::shared::{Handle, Shared};
use super::tasks::{Spawner, Task, Tasks};
use crate::settings::Settings;
use crate::{Builder, Error, ErrorKind, QpKind, Worker};

/// Settings for a [`Node`]: all those of a worker's [`Builder`], and its threads.
pub type NodeBuilder = Builder<Threads>;

/// What a [`NodeBuilder`] has beyond a worker's settings.
#[derive(Clone, Default)]
pub struct Threads {
    addresses: Vec<String>,
    workers: Option<usize>,
    cores: Option<Vec<usize>>,
    qp: QpKind,
    longest_backoff: Option<Duration>,
    handler_threads: Option<usize>,
    spawner: Option<Spawner>,
    /// The reactors and the handlers are all tasks of one thread.
    single: bool,
}

impl NodeBuilder {
    /// Accepts connections at this address. With port 0, [`Node::local_addr`] has the one chosen.
    pub fn listen(mut self, address: impl fmt::Display) -> Self {
        self.threads.addresses.push(address.to_string());
        self
    }

    /// The number of reactor threads, over which connections are spread. The default is one, or
    /// one for each core that is [pinned](Self::pin).
    pub fn workers(mut self, count: usize) -> Self {
        self.threads.workers = Some(count);
        self
    }

    /// Pins each reactor thread to one of these cores.
    pub fn pin(mut self, cores: impl IntoIterator<Item = usize>) -> Self {
        self.threads.cores = Some(cores.into_iter().collect());
        self
    }

    /// The kind of QP that [`Node::peer`] dials with. The default is RC.
    pub fn qp(mut self, qp: QpKind) -> Self {
        self.threads.qp = qp;
        self
    }

    /// The longest pause between dials of a [`Peer`](crate::Peer) that does not answer, and so
    /// how late its return may be noticed. The default is 1 s, and the least 5 ms.
    pub fn max_redial_interval(mut self, interval: Duration) -> Self {
        self.threads.longest_backoff = Some(interval.min(Settings::LONGEST_WAIT));
        self
    }

    /// The number of threads that run async handlers. They start with the first such handler. The
    /// default is as many as there are reactors, and at least two.
    pub fn handler_threads(mut self, count: usize) -> Self {
        self.threads.handler_threads = Some(count);
        self
    }

    /// Runs async handlers on the program's own runtime instead, as those that use its timers or
    /// sockets must. `spawn` is called on a reactor thread, and must not block.
    pub fn spawner(mut self, spawn: impl Fn(Task) + Send + Sync + 'static) -> Self {
        self.threads.spawner = Some(Arc::new(spawn));
        self
    }

    /// Starts the node's threads.
    ///
    /// # Errors
    ///
    /// As for [`build`](Builder::build), [`Worker::listen`] and [`Worker::pin`], and
    /// [`Exhausted`](ErrorKind::Exhausted) if a thread cannot be started.
    pub fn start(self) -> Result<Node, Error> {
        let Self { settings, threads } = self;
        let workers = Builder { settings, threads: () }.build_many(threads.count()?)?;
        let (node, reactors) = threads.assemble(workers, Some(std::process::id()), Home::default());
        let started = threads.spawn(&node, reactors).and_then(|()| threads.listen(&node));
        started.map(|()| node)
    }
}

impl Threads {
    pub(crate) fn count(&self) -> Result<usize, Error> {
        let invalid = |message| Err(Error::new(ErrorKind::InvalidInput, message));
        match (self.workers, self.cores.as_ref().map(Vec::len)) {
            _ if self.handler_threads == Some(0) => {
                invalid("`handler_threads` is 0; it must be at least 1".to_owned())
            }
            _ if self.longest_backoff.is_some_and(|longest| longest < SHORTEST_BACKOFF) => {
                invalid(format!("`max_redial_interval` must be at least {SHORTEST_BACKOFF:?}"))
            }
            (Some(workers), Some(cores)) if workers != cores => invalid(format!(
                "{workers} workers cannot be pinned to {cores} cores; name one for each"
            )),
            (workers, cores) => Ok(workers.or(cores).unwrap_or(1)),
        }
    }

    /// For a node with no threads of its own.
    #[cfg(feature = "tokio")]
    pub(super) fn borrowed(mut self, runtime: tokio::runtime::Handle) -> Result<Self, Error> {
        if self.cores.is_some() || self.handler_threads.is_some() {
            let message = "`pin` and `handler_threads` are for a node's own threads; on a runtime, leave them out and set up the runtime's";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        if self.spawner.is_none() {
            self.single = runtime.runtime_flavor() == tokio::runtime::RuntimeFlavor::CurrentThread;
            self.spawner = Some(Arc::new(move |task| drop(runtime.spawn(task))));
        }
        Ok(self)
    }

    pub(super) fn assemble(
        &self,
        workers: Vec<Worker>,
        process: Option<u32>,
        home: Home,
    ) -> (Node, Vec<Reactor>) {
        let commons = workers[0].commons();
        let handler_threads = self.handler_threads.unwrap_or(workers.len().max(2));
        let shared = Arc::new(Shared {
            id: workers[0].node_id(),
            settings: Arc::clone(&commons.settings),
            environment: Arc::clone(&commons.environment),
            qp: commons.settings.qp.unwrap_or(self.qp),
            longest_backoff: self.longest_backoff.unwrap_or(LONGEST_BACKOFF),
            blocks: workers[0].blocks().clone(),
            commands: workers.iter().map(|each| Arc::new(Commands::new(each.signal()))).collect(),
            listening: workers[0].listening(workers.len()),
            addresses: Default::default(),
            routes: Default::default(),
            services: Default::default(),
            load: Default::default(),
            tasks: Tasks::new(
                self.spawner.clone(),
                process.map_or(0, |_| handler_threads),
                self.single,
            ),
            topics: Default::default(),
            inbox: Default::default(),
            events: Default::default(),
            notices: Default::default(),
            stopping: Default::default(),
            life: Default::default(),
            process,
            home,
            meter: Meter::new(commons),
        });
        let epoch = shared.environment.random();
        let reactors = workers.into_iter().map(|worker| Reactor::new(worker, &shared, epoch));
        let reactors = reactors.collect();
        (Node(Handle::owning(shared)), reactors)
    }

    fn spawn(&self, node: &Node, reactors: Vec<Reactor>) -> Result<(), Error> {
        for (index, mut reactor) in reactors.into_iter().enumerate() {
            let core = self.cores.as_ref().map(|cores| cores[index]);
            let (tell, pinned) = mpsc::channel();
            node.0.shared.spawn_thread(
                format!("verbline-{index}"),
                ThreadRole::Reactor,
                move || {
                    let _ = tell.send(core.map_or(Ok(()), |core| reactor.worker.pin(core)));
                    reactor.run();
                },
            )?;
            pinned.recv().unwrap_or_else(|_| Err(Error::shut_down()))?;
        }
        Ok(())
    }

    pub(super) fn listen(&self, node: &Node) -> Result<(), Error> {
        self.addresses.iter().try_for_each(|address| node.listen(address).map(drop))
    }
}

impl fmt::Debug for Threads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut threads = f.debug_struct("Threads");
        threads.field("addresses", &self.addresses).field("workers", &self.workers);
        threads.field("cores", &self.cores).field("qp", &self.qp).finish_non_exhaustive()
    }
}
