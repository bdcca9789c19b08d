//! Nodes on real threads or in a simulation, and one way to wait for either.

use std::cell::{RefCell, RefMut};
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};

use verbline::sim::{self, Counters, Host, Quirk, Simulation};
use verbline::{Abandoned, ConnectOptions, Event, Node, NodeBuilder, NodeEvent, NodeId, Peer};
use verbline::{QpKind, Transport, Worker};

/// Only a hang gets here, even under an emulated CPU.
pub const PATIENCE: Duration = Duration::from_secs(120);
/// How often a condition that wakes nobody is looked at.
const PROBE_INTERVAL: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Shm,
    Tcp,
    Sim,
    Rdma,
}

pub struct World {
    pub device: Device,
    pub qp: QpKind,
    started: Instant,
    sim: Option<RefCell<Simulation>>,
    hosts: RefCell<Vec<(NodeId, Host)>>,
}

impl World {
    pub fn new(device: Device, qp: QpKind) -> Self {
        let seed = sim::seeds(0..1).next().unwrap();
        let sim = (device == Device::Sim).then(|| RefCell::new(Simulation::new(seed)));
        Self { device, qp, started: Instant::now(), sim, hosts: RefCell::default() }
    }

    pub fn sim(&self) -> RefMut<'_, Simulation> {
        self.sim.as_ref().expect("the test needs a simulation").borrow_mut()
    }

    pub fn transport(&self) -> Transport {
        match self.device {
            Device::Shm => Transport::Shm,
            Device::Tcp => Transport::Tcp,
            Device::Sim | Device::Rdma => Transport::Rdma,
        }
    }

    pub fn options(&self) -> ConnectOptions {
        ConnectOptions::new().qp(self.qp)
    }

    /// Less of everything where the device is slow or may be emulated.
    pub fn scaled(&self, in_memory: u64, otherwise: u64) -> u64 {
        if matches!(self.device, Device::Shm | Device::Sim) { in_memory } else { otherwise }
    }

    pub fn builder(&self) -> NodeBuilder {
        let builder = Node::builder().transport(self.transport()).qp(self.qp);
        builder.connect_timeout(PATIENCE).peer_timeout(PATIENCE).call_timeout(PATIENCE)
    }

    /// Windows and backlogs that a few dozen short messages fill.
    pub fn narrow(&self) -> NodeBuilder {
        self.builder().stream_window(4096).send_backlog(4096)
    }

    pub fn start(&self, builder: NodeBuilder) -> Node {
        self.start_with(builder, &[])
    }

    /// Only a simulated host has the quirks.
    pub fn start_with(&self, builder: NodeBuilder, quirks: &[Quirk]) -> Node {
        let Some(sim) = &self.sim else { return builder.start().unwrap() };
        let (host, node) = sim.borrow_mut().start_node(builder, quirks).unwrap();
        self.hosts.borrow_mut().push((node.id(), host));
        node
    }

    /// A node that serves `echo`, and then listens.
    pub fn server_at(&self, builder: NodeBuilder, address: SocketAddr) -> Node {
        let server = self.start(builder);
        server.serve_inline("echo", |request| Ok(request.into_body())).unwrap();
        server.listen(address).unwrap();
        server
    }

    pub fn server(&self, builder: NodeBuilder) -> Node {
        self.server_at(builder, own_address())
    }

    /// The way to `server` from a new node.
    pub fn client(&self, builder: NodeBuilder, server: &Node) -> Peer {
        self.start(builder).peer(server.local_addr().unwrap())
    }

    pub fn pair(&self, builder: NodeBuilder) -> (Node, Peer) {
        let server = self.server(builder.clone());
        let peer = self.client(builder, &server);
        (server, peer)
    }

    /// An address that was this test's a moment ago, and that nothing listens on.
    pub fn vacant_address(&self) -> SocketAddr {
        let node = self.server(self.builder());
        self.stop(&node);
        node.local_addr().unwrap()
    }

    /// Ends a node with no time to finish anything.
    pub fn stop(&self, node: &Node) -> Abandoned {
        self.wait(node.shutdown(Duration::ZERO))
    }

    pub fn worker(&self, quirks: &[Quirk]) -> Worker {
        let builder = Worker::builder().transport(self.transport());
        let builder = builder.connect_timeout(PATIENCE).peer_timeout(PATIENCE);
        let Some(sim) = &self.sim else { return builder.build().unwrap() };
        let (host, mut workers) = sim.borrow_mut().start_workers(builder, 1, quirks).unwrap();
        self.hosts.borrow_mut().push((workers[0].node_id(), host));
        workers.remove(0)
    }

    pub fn host(&self, node: NodeId) -> Host {
        self.hosts.borrow().iter().find(|(each, _)| *each == node).unwrap().1
    }

    /// `None` outside a simulation.
    pub fn counters(&self, node: NodeId) -> Option<Counters> {
        Some(self.sim.as_ref()?.borrow().counters(self.host(node)))
    }

    pub fn elapsed(&self) -> Duration {
        self.sim.as_ref().map_or_else(|| self.started.elapsed(), |sim| sim.borrow().elapsed())
    }

    /// Polls only when woken, so a lost wake-up fails the test.
    #[track_caller]
    pub fn wait<F: IntoFuture>(&self, future: F) -> F::Output {
        let output = match &self.sim {
            Some(sim) => sim.borrow_mut().run(PATIENCE, future),
            None => block_on(future.into_future()),
        };
        output.expect("it never became ready")
    }

    #[track_caller]
    pub fn until(&self, what: &str, mut holds: impl FnMut() -> bool) {
        let end = self.elapsed() + PATIENCE;
        while !holds() {
            assert!(self.elapsed() < end, "waited in vain until {what}");
            match &self.sim {
                Some(sim) => sim.borrow_mut().advance([]),
                None => std::thread::park_timeout(PROBE_INTERVAL),
            }
        }
    }

    #[track_caller]
    pub fn until_some<T>(&self, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
        let mut found = None;
        self.until(what, || {
            found = probe();
            found.is_some()
        });
        found.unwrap()
    }

    /// Polls a worker until `probe` gives something.
    #[track_caller]
    pub fn drive<T>(
        &self,
        worker: &mut Worker,
        mut handler: impl FnMut(&mut Worker, Event<'_>),
        mut probe: impl FnMut(&mut Worker) -> Option<T>,
    ) -> T {
        let end = self.elapsed() + PATIENCE;
        loop {
            if let Some(found) = probe(worker) {
                return found;
            }
            assert!(self.elapsed() < end, "polled the worker in vain");
            if let Some(sim) = &self.sim {
                worker.poll(&mut handler);
                sim.borrow_mut().advance([&mut *worker]);
            } else {
                worker.wait(Some(PROBE_INTERVAL), &mut handler);
            }
        }
    }

    /// Skips a node's events up to the first that `pick` takes.
    #[track_caller]
    pub fn event<T>(&self, node: &Node, mut pick: impl FnMut(NodeEvent) -> Option<T>) -> T {
        loop {
            if let Some(picked) = pick(self.wait(node.event()).unwrap()) {
                return picked;
            }
        }
    }

    #[track_caller]
    pub fn prove(&self, peer: &Peer) {
        assert_eq!(self.wait(peer.call("echo", "proof")).unwrap(), "proof");
    }
}

/// Any port on a loopback address of its own, so that no other test takes it during a restart.
pub fn own_address() -> SocketAddr {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let own = (std::process::id() << 12).wrapping_add(NEXT.fetch_add(1, Ordering::Relaxed));
    (Ipv4Addr::from_bits(127 << 24 | 1 << 22 | own & 0x3f_ffff), 0).into()
}

/// A waker that remembers.
pub struct Bell {
    rung: AtomicBool,
    thread: Thread,
}

impl Bell {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { rung: false.into(), thread: std::thread::current() })
    }

    pub fn has_rung(&self) -> bool {
        self.rung.swap(false, Ordering::AcqRel)
    }

    pub fn poll<F: Future + Unpin>(self: &Arc<Self>, future: &mut F) -> Poll<F::Output> {
        pin!(future).poll(&mut Context::from_waker(&Waker::from(Arc::clone(self))))
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.rung.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

pub fn block_on<F: Future>(future: F) -> Option<F::Output> {
    let (bell, mut future, end) = (Bell::new(), pin!(future), Instant::now() + PATIENCE);
    loop {
        if let Poll::Ready(output) = bell.poll(&mut future) {
            return Some(output);
        }
        // Also a future that always wakes itself must meet the deadline.
        loop {
            let left = end.checked_duration_since(Instant::now())?;
            if bell.has_rung() {
                break;
            }
            std::thread::park_timeout(left);
        }
    }
}
