//! What a child inherits neither disturbs its parent nor hides that parent's death.

#[path = "../../transport/tests/support/fork.rs"]
mod fork;

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_lite::future::{block_on, poll_once};
use rustix::process::{Pid, Signal, WaitOptions, test_kill_process, waitpid};
use verbline::{
    Access, Batch, Bytes, ErrorKind, Event, Lag, Node, NodeEvent, Peer, QpKind, TokioWorker,
    Update, Worker, inspect,
};

use self::fork::in_a_fork;
use crate::probes::Held;
use crate::process::{Line, Process};
use crate::traffic::{self, TOPIC, Traffic};
use crate::world::{Device, World, own_address};
use crate::{on_every_path, peer, side_by_side};

/// Runs `test` while another thread repeats `step`.
fn while_repeating<T>(mut step: impl FnMut() + Send, test: impl FnOnce() -> T) -> T {
    let over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !over.load(Ordering::Relaxed) {
                step();
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(test));
        over.store(true, Ordering::Relaxed);
        outcome.unwrap()
    })
}

fn during_traffic<T>(node: &Node, peer: &Peer, test: impl FnOnce() -> T) -> T {
    let traffic = block_on(Traffic::open(node, peer)).unwrap();
    while_repeating(move || block_on(traffic.step_each()).unwrap(), test)
}

/// Returns the parent's copy.
fn dropped_in_a_fork<T>(world: &World, handles: T) -> T {
    let (handles, child) = in_a_fork(handles, |handles| {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        drop(handles);
    });
    let ended = || waitpid(Some(child), WaitOptions::NOHANG).unwrap();
    let (_, status) = world.until_some("the child has ended", ended);
    assert_eq!(status.exit_status(), Some(0), "{status:?}");
    handles
}

pub fn forker(world: &World, _: &mut Line) {
    let ((_far, address), node) = (peer::start(world), world.server(world.builder().inspect(true)));
    let mut watch = inspect::watch(std::process::id()).unwrap();
    let (peer, own) = (node.peer(&address), node.peer(node.local_addr().unwrap()));
    let (held, mut worker) = (Held::serve(&node), world.worker(&[]));
    let connection = worker.connect_with(&address, world.options()).unwrap();
    world.drive(&mut worker, |_, _| (), |worker| worker.info(connection).map(drop));

    let traffic = world.wait(Traffic::open(&node, &peer)).unwrap();
    let watcher = world.wait(peer.subscribe(TOPIC).lag(Lag::KeepLatest)).unwrap();
    let call = own.call("hold", "").start();
    world.until("it is in hand", || held.count() == 1);
    let (page, mut buffer) = (node.region(4096).unwrap(), node.buffer(1 << 20).unwrap());
    buffer.fill(7);
    let grant = world.wait(own.grant(&page, .., Access::Write)).unwrap();
    let reply = world.wait(peer.call("produce", "1000000")).unwrap();
    let handles = (traffic, watcher, call, held.take(), grant, page, buffer, reply, worker);
    let again = |handles, _| dropped_in_a_fork(world, handles);
    let handles = during_traffic(&node, &peer, || (0..crate::scaled(10)).fold(handles, again));
    let (handles, node, peer, own) = dropped_in_a_fork(world, (handles, node, peer, own));

    let (traffic, watcher, call, mut requests, grant, page, buffer, reply, mut worker) = handles;
    world.wait(traffic.step_each()).unwrap();
    assert!(matches!(world.wait(watcher.recv()), Ok(Update::Publication(_) | Update::Gap(_))));
    let responder = requests.pop().unwrap().1;
    responder.reply("answered");
    assert_eq!(world.wait(call).unwrap(), "answered");
    let buffer = Bytes::from(buffer);
    assert!(
        world.wait(peer.call("echo", buffer.clone())).unwrap() == buffer
            && reply.len() == 1_000_000
    );

    let mut accepted = None;
    while let Some(event) = node.try_event() {
        let Ok(NodeEvent::Connected { peer: each, .. }) = event else { panic!("{event:?}") };
        accepted = accepted.or((each != peer && each != own).then_some(each));
    }
    let source = node.region(page.len()).unwrap();
    let write = Batch::new().write(&source, .., &grant.descriptor(), 0);
    world.wait(accepted.unwrap().transfer(write)).unwrap();
    worker.call(connection, "echo", b"").unwrap();
    let answered = std::cell::Cell::new(None);
    let note = |_: &mut Worker, event: Event<'_>| {
        if let Event::Reply { result, .. } = event {
            answered.set(Some(result.is_ok()));
        }
    };
    assert!(world.drive(&mut worker, note, |_| answered.get()));
    while watch.next(Some(Duration::ZERO)).unwrap().is_some() {}
    world.prove(&world.client(world.builder(), &node));
    world.until_some("it is still watched", || watch.next(Some(Duration::ZERO)).unwrap());
    assert_eq!(inspect::snapshot(std::process::id()).unwrap().nodes.len(), 1);
}

#[test]
fn a_forked_child_that_drops_every_kind_of_handle_disturbs_nothing() {
    on_every_path(|world| Process::start(world, forker).succeeds());
}

/// As a program's own guard type might.
struct ShutsDown(Node);

impl Drop for ShutsDown {
    fn drop(&mut self) {
        self.0.shutdown(Duration::ZERO).wait();
    }
}

pub fn forker_with_a_guard(world: &World, _: &mut Line) {
    let guard = dropped_in_a_fork(world, ShutsDown(world.server(world.builder())));
    world.prove(&world.client(world.builder(), &guard.0));
}

#[test]
fn a_shutdown_in_a_forked_child_returns_and_leaves_its_parent_listening() {
    Process::start(&World::new(Device::Shm, QpKind::Rc), forker_with_a_guard).succeeds();
}

/// Forks while another thread does little but hold the lock that dropping `handle` takes.
fn dropped_in_forks_during<T>(world: &World, handle: T, step: impl FnMut() + Send) {
    let again = |handle, _| dropped_in_a_fork(world, handle);
    while_repeating(step, || (0..crate::scaled(30)).fold(handle, again));
}

pub fn contended_forker(world: &World, _: &mut Line) {
    let node = world.server(world.builder());
    let (own, page) = (node.peer(node.local_addr().unwrap()), node.region(4096).unwrap());
    let lease = || drop(page.read(2..).unwrap());
    dropped_in_forks_during(world, (page.read(..1).unwrap(), page.write(1..2).unwrap()), lease);

    let grant = world.wait(own.grant(&page, .., Access::Read)).unwrap();
    let regrant = || drop(block_on(own.grant(&page, .., Access::Read)).unwrap());
    dropped_in_forks_during(world, grant, regrant);

    let mut waiting = Box::pin(node.notice());
    assert!(block_on(poll_once(&mut waiting)).is_none());
    let wait = || assert!(block_on(poll_once(node.notice())).is_none());
    dropped_in_forks_during(world, waiting, wait);
}

#[test]
fn a_forked_child_waits_for_no_lock_that_a_thread_of_its_parent_held() {
    Process::start(&World::new(Device::Shm, QpKind::Rc), contended_forker).succeeds();
}

pub fn forker_with_a_runtime(world: &World, _: &mut Line) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let watched = |epoll: &PathBuf| {
        std::fs::read_to_string(epoll).unwrap_or_default().matches("tfd:").count()
    };
    let mut files = std::fs::read_dir("/proc/self/fdinfo").unwrap().map(|it| it.unwrap().path());
    let epoll = files.find(|file| watched(file) > 0).expect("the runtime has an epoll set");
    let before = watched(&epoll);
    let worker = TokioWorker::new(world.worker(&[]), runtime.handle()).unwrap();
    let worker = dropped_in_a_fork(world, worker);
    assert_eq!(watched(&epoll), before + 1);
    drop(worker);
    assert_eq!(watched(&epoll), before);
}

#[test]
fn a_forked_child_leaves_a_worker_registered_with_its_parents_runtime() {
    Process::start(&World::new(Device::Shm, QpKind::Rc), forker_with_a_runtime).succeeds();
}

/// The child lasts until the test closes the line.
pub fn parent_of_a_lasting_child(world: &World, line: &mut Line) {
    let node = world.start(world.builder().inspect(true));
    traffic::serve(&node).unwrap();
    let address = node.listen(own_address()).unwrap();
    let (peer, how) = (node.peer(line.ask(address)), line.hear());
    world.prove(&peer);
    during_traffic(&node, &peer, || {
        let child = if how == "Spawned" {
            #[expect(clippy::zombie_processes, reason = "it outlives this process")]
            let child = Command::new("cat").stdout(Stdio::null()).spawn().unwrap();
            Pid::from_child(&child)
        } else {
            in_a_fork((), |()| drop(line.next())).1
        };
        line.say(child.as_raw_pid());
        loop {
            std::thread::park();
        }
    })
}

#[derive(Clone, Copy, Debug)]
enum Child {
    Spawned,
    /// It has copies of its parent's sockets, so only the heartbeats can tell.
    OnlyForked,
}

fn outlive_its_parent(world: &World, how: Child) {
    let (builder, told_of) = match how {
        Child::Spawned => (world.builder(), ErrorKind::PeerLost),
        Child::OnlyForked => {
            (world.builder().peer_timeout(Duration::from_secs(3)), ErrorKind::PeerSilent)
        }
    };
    let node = world.start(builder);
    traffic::serve(&node).unwrap();
    let mut parent = Process::start(world, parent_of_a_lasting_child);
    let address = parent.line.hear();
    let traffic = world.wait(Traffic::open(&node, &node.peer(&address))).unwrap();
    parent.line.say(node.listen(own_address()).unwrap());
    let child = parent.line.ask(format_args!("{how:?}")).parse().unwrap();
    world.wait(traffic.step_each()).unwrap();
    let mut watch = inspect::watch(parent.id().as_raw_pid().unsigned_abs()).unwrap();
    parent.kill();
    world.until_some("the watcher is told", || watch.next(Some(Duration::ZERO)).err());

    for _dialled_and_accepted in 0..2 {
        let error = world.event(&node, |event| match event {
            NodeEvent::Disconnected { error, .. } => error,
            _ => None,
        });
        assert_eq!(error.kind(), told_of, "{error}");
    }
    test_kill_process(Pid::from_raw(child).unwrap()).expect("the child still lives");
    let maps = std::fs::read_to_string(format!("/proc/{child}/maps")).unwrap();
    assert!(!maps.contains("memfd:"), "{maps}");
    if let Child::Spawned = how {
        for entry in std::fs::read_dir(format!("/proc/{child}/fd")).unwrap().flatten() {
            let target = std::fs::read_link(entry.path()).unwrap_or_default();
            let is = |kind| target.to_string_lossy().contains(kind);
            let standard = entry.file_name().to_string_lossy().parse::<u32>().unwrap() < 3;
            assert!(
                standard || !["socket:", "memfd:", "anon_inode:"].into_iter().any(is),
                "{target:?}"
            );
        }
        node.listen(address).unwrap();
    }
    world.stop(&node);
}

#[test]
fn a_child_that_outlives_its_killed_parent_does_not_hide_the_death() {
    side_by_side([Child::Spawned, Child::OnlyForked], |how| {
        on_every_path(|world| outlive_its_parent(world, how));
    });
}
