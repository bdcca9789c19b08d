//! Real threads: blocking, pinning, other runtimes, and handlers that do not return.

use std::sync::mpsc;
use std::time::Duration;

use verbline::{Bytes, ErrorKind as Kind, Outcome, Request, Task};

use crate::probes::{Turnstile, failure};
use crate::world::{PATIENCE, World, block_on};

pub fn threads_share_one_handle_and_block_on_it(world: &World) {
    let (server, peer) = world.pair(world.builder());
    let count = world.scaled(300, 30);
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let peer = &peer;
            scope.spawn(move || {
                for body in (0..count).map(|nth| format!("{thread} {nth}")) {
                    assert_eq!(peer.call("echo", body.clone()).wait().unwrap(), body);
                    peer.send(body).wait().unwrap();
                }
            });
        }
    });
    (0..4 * count).for_each(|_| drop(server.recv().wait_timeout(PATIENCE).unwrap()));
    let briefly = Duration::from_millis(1);
    assert_eq!(failure(server.recv().wait_timeout(briefly)), (Kind::TimedOut, Outcome::NotSent));

    // Its handler never returns, but may have acted on all that it was sent.
    server.serve_stream("endless", |_, _| std::future::pending()).unwrap();
    let stream = peer.open("endless").wait().unwrap();
    assert_eq!(failure(stream.close().wait_timeout(briefly)), (Kind::TimedOut, Outcome::Unknown));
}

pub fn an_async_handler_that_blocks_stalls_no_reactor_and_an_inline_one_may_not(world: &World) {
    let (server, peer) = world.pair(world.builder());
    let (turnstile, pass) = Turnstile::new();
    let block = move |_| {
        pass();
        async { Ok("released") }
    };
    server.serve("block", block).unwrap();
    server.serve("async", |_| async { Ok("async") }).unwrap();
    server.serve_inline("wait", |request| Ok(request.peer().call("any", "").wait()?)).unwrap();
    let blocked = peer.call("block", "").start();
    turnstile.until_entered();
    world.prove(&peer);
    assert_eq!(world.wait(peer.call("async", "")).unwrap(), "async");
    assert_eq!(failure(world.wait(peer.call("wait", ""))), (Kind::Remote, Outcome::Failed));
    turnstile.release();
    assert_eq!(world.wait(blocked).unwrap(), "released");
}

pub fn each_reactor_is_pinned_to_its_core(world: &World) {
    let cores: Vec<_> = core_affinity::get_core_ids().unwrap().iter().map(|core| core.id).collect();
    let cores = [cores[cores.len() - 1], cores[0]];
    let (server, client) = (world.server(world.builder().pin(cores)), world.start(world.builder()));
    let allowed = |_| {
        Ok(format!(
            "{:?}",
            core_affinity::get_core_ids().unwrap().iter().map(|it| it.id).collect::<Vec<_>>()
        ))
    };
    server.serve_inline("cores", allowed).unwrap();
    for (worker, core) in cores.into_iter().enumerate() {
        let peer = client.peer_with(server.local_addr().unwrap(), world.options().worker(worker));
        assert_eq!(world.wait(peer.call("cores", "")).unwrap(), format!("[{core}]"));
    }
    for builder in [
        world.builder().pin([cores[0], 100_000]),
        world.builder().pin(cores).workers(3),
        world.builder().workers(0),
        world.builder().handler_threads(0),
    ] {
        assert_eq!(failure(builder.start()).0, Kind::InvalidInput);
    }
}

pub fn handlers_run_on_the_programs_runtime_and_fail_once_it_has_ended(world: &World) {
    let (spawn, tasks) = mpsc::channel::<Task>();
    let builder = world.builder().spawner(move |task| spawn.send(task).expect("it has ended"));
    let server = world.server(builder);
    let peer = world.client(world.builder(), &server);
    let name = |_| async { Ok(std::thread::current().name().unwrap().to_owned()) };
    server.serve("name", name).unwrap();
    server.serve_stream("stream", |_, _| async { Ok(()) }).unwrap();
    let run_one = move || tasks.recv().map(block_on);
    let runtime = std::thread::Builder::new().name("runtime".into()).spawn(run_one).unwrap();
    assert_eq!(world.wait(peer.call("name", "")).unwrap(), "runtime");
    runtime.join().unwrap().unwrap();

    assert_eq!(failure(world.wait(peer.call("name", ""))), (Kind::Remote, Outcome::Failed));
    assert_eq!(
        failure(world.wait(world.wait(peer.open("stream")).unwrap().recv())).0,
        Kind::Remote
    );
    world.prove(&peer);
}

pub fn a_shutdown_lets_go_of_the_spawner(world: &World) {
    let (spawn, tasks) = mpsc::channel::<Task>();
    let node = world.start(world.builder().spawner(move |task| drop(spawn.send(task))));
    world.stop(&node);
    assert!(matches!(tasks.try_recv(), Err(mpsc::TryRecvError::Disconnected)));
}

pub fn a_reactor_that_was_given_up_on_ends_when_its_handler_returns(world: &World) {
    let (server, peer) = world.pair(world.builder());
    let (turnstile, pass) = Turnstile::new();
    let block = move |_| {
        pass();
        Ok("")
    };
    server.serve_inline("block", block).unwrap();
    let _blocked = peer.call("block", "").start();
    turnstile.until_entered();
    assert_eq!(world.stop(&server).threads, 1);
    assert_eq!(failure(world.wait(server.recv())).0, Kind::Closed);
    turnstile.release();
    world.until("its connection has ended", || !peer.is_connected());
}

pub fn a_handler_thread_that_was_blocked_during_a_shutdown_still_ends(world: &World) {
    thread_local!(static WITNESS: std::cell::Cell<Option<mpsc::Sender<()>>> = const { std::cell::Cell::new(None) });
    let (server, peer) = world.pair(world.builder().handler_threads(1));
    let ((turnstile, pass), (witness, thread_ended)) = (Turnstile::new(), mpsc::channel());
    let block = move |_| {
        WITNESS.set(Some(witness.clone()));
        pass();
        // As any blocking call may, this uses up the thread's token.
        std::thread::park_timeout(Duration::ZERO);
        async { Ok("") }
    };
    server.serve("block", block).unwrap();
    let _blocked = peer.call("block", "").start();
    turnstile.until_entered();
    assert_eq!(world.stop(&server).threads, 1);
    turnstile.release();
    assert_eq!(thread_ended.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
}

pub fn a_reactor_that_the_program_brings_down_takes_its_node_along(world: &World) {
    struct Mined;
    impl AsRef<[u8]> for Mined {
        fn as_ref(&self) -> &[u8] {
            b"mined"
        }
    }
    impl Drop for Mined {
        fn drop(&mut self) {
            panic!("a buffer's owner panics");
        }
    }
    let (server, peer) = world.pair(world.builder().workers(2));
    server.serve_inline("mine", |_: Request| Ok(Bytes::from_owner(Mined))).unwrap();
    let _call = peer.call("mine", "").start();
    assert_eq!(failure(world.wait(server.recv())).0, Kind::Closed);
}
