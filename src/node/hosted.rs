//! Reactors as tasks of the program's tokio runtime.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};

use tokio::runtime::Handle;

use super::operation::{Home, ThreadRole};
use super::pacer::{Pacer, yield_to_others};
use super::reactor::{Reactor, Serving};
use super::shared::Shared;
use super::shutdown::Running;
use super::{Node, NodeBuilder};
use crate::{Builder, Error};

impl NodeBuilder {
    /// Starts a node whose reactors and async handlers are tasks of `runtime`, so that nothing
    /// changes threads. The runtime may have a single thread, and needs its I/O driver but no
    /// timers. It needs the feature `tokio`.
    ///
    /// With a single thread, a call's handler gets a task of its own only once it has to wait.
    ///
    /// The node makes progress only while the runtime does, and shuts down with it. Dropping it
    /// never blocks. On the runtime's own threads its `wait` methods fail, since they would wait
    /// for themselves; elsewhere, `spawn_blocking` included, they work.
    ///
    /// # Errors
    ///
    /// As for [`start`](Self::start). Also if [`pin`](Self::pin) or
    /// [`handler_threads`](Self::handler_threads) was set, or the runtime has no I/O driver or has
    /// been shut down.
    pub fn start_on(self, runtime: &Handle) -> Result<Node, Error> {
        let Self { settings, threads } = self;
        let threads = threads.borrowed(runtime.clone())?;
        let workers = Builder { settings, threads: () }.build_many(threads.count()?)?;
        let pacers = workers.iter().map(|worker| Pacer::new(worker, runtime));
        let pacers = pacers.collect::<Result<Vec<_>, _>>()?;
        let home = Home { runtime: Some(runtime.id()), simulated: false };
        let (node, reactors) = threads.assemble(workers, Some(std::process::id()), home);
        for (reactor, pacer) in reactors.into_iter().zip(pacers) {
            runtime.spawn(Hosted::new(&node.0.shared, reactor).run(pacer));
        }
        threads.listen(&node).map(|()| node)
    }
}

/// A reactor that the runtime may drop at any time.
struct Hosted {
    shared: Arc<Shared>,
    /// `None` once it has ended by itself.
    reactor: Option<(Serving, Reactor)>,
    _running: Running,
}

impl Hosted {
    fn new(shared: &Arc<Shared>, reactor: Reactor) -> Self {
        let _running = Running::begin(shared, ThreadRole::Reactor);
        let reactor = Some((Serving::begin(shared), reactor));
        Self { shared: Arc::clone(shared), reactor, _running }
    }

    async fn run(mut self, mut pacer: Pacer) {
        let Some((_, reactor)) = &mut self.reactor else { return };
        let turn = |context: &mut Context<'_>| {
            ThreadRole::Reactor.play(|| reactor.poll_hosted(context, &mut pacer))
        };
        if poll_fn(turn).await.is_ok() {
            self.reactor = None;
        }
    }
}

impl Drop for Hosted {
    fn drop(&mut self) {
        let Some((serving, mut reactor)) = self.reactor.take() else { return };
        if self.shared.is_inherited() {
            return std::mem::forget((serving, reactor));
        }
        self.shared.shut_down_unasked();
        // A program that returns from `main` drops its runtime right after its last message.
        if !std::thread::panicking() {
            ThreadRole::Reactor.play(|| reactor.linger());
        }
        drop(serving);
    }
}

/// Whether blocking the calling thread would keep that runtime from running its tasks.
pub(super) fn is_driving(runtime: tokio::runtime::Id) -> bool {
    struct Woken(AtomicBool);

    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    if !Handle::try_current().is_ok_and(|current| current.id() == runtime) {
        return false;
    }
    // Blocking threads have a handle too. Only a scheduler's thread puts a yield's wake-up off.
    let woken = Arc::new(Woken(false.into()));
    yield_to_others(&mut Context::from_waker(&Waker::from(Arc::clone(&woken))));
    !woken.0.load(Ordering::Relaxed)
}
