//! Nodes whose reactors are tasks of a tokio runtime.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::{JoinSet, spawn_blocking, yield_now};
use verbline::{Batch, Bytes, ErrorKind as Kind, Node, NodeBuilder, Outcome, Peer, PollMode};

use crate::probes::{Stuck, failure, number_of, numbered};
use crate::world::{PATIENCE, World, own_address};

fn one_thread() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn two_threads() -> Runtime {
    Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap()
}

/// Looks at the clock first, so that its timer cannot make up for a lost wake-up.
fn run_on<F: Future>(runtime: &Runtime, test: F) -> F::Output {
    runtime.block_on(async {
        tokio::select! {
            biased;
            () = tokio::time::sleep(PATIENCE) => panic!("it never became ready"),
            output = test => output,
        }
    })
}

/// Runs a test on a runtime of one thread.
pub fn run<F: Future>(test: F) -> F::Output {
    run_on(&one_thread(), test)
}

/// A server of `echo` and the way to it, both on the current runtime.
pub fn pair(builder: NodeBuilder) -> (Node, Peer) {
    let server = builder.clone().start_on(&Handle::current()).unwrap();
    server.serve("echo", |request| async { Ok(request.into_body()) }).unwrap();
    let address = server.listen(own_address()).unwrap();
    (server, builder.start_on(&Handle::current()).unwrap().peer(address))
}

pub fn one_thread_runs_both_nodes_and_every_kind_of_handler(world: &World) {
    let here = || format!("{:?}", std::thread::current().id());
    for mode in [PollMode::Adaptive, PollMode::Event, PollMode::Busy] {
        run(async {
            let (server, peer) = pair(world.builder().poll_mode(mode));
            let timed = move |_| async move {
                tokio::time::sleep(Duration::from_millis(1)).await;
                Ok(here())
            };
            server.serve("async", timed).unwrap();
            server.serve_inline("inline", move |_| Ok(here())).unwrap();
            server.serve_deferred("deferred", move |_, it| it.reply(here())).unwrap();
            let streamed = move |_, it: verbline::Stream| async move { Ok(it.send(here()).await?) };
            server.serve_stream("stream", streamed).unwrap();
            for method in ["async", "inline", "deferred"] {
                assert_eq!(peer.call(method, "").await.unwrap(), here());
            }
            assert_eq!(peer.open("stream").await.unwrap().recv().await.unwrap().unwrap(), here());
            let long = numbered(7, 600_000);
            assert!(peer.call("echo", long.clone()).await.unwrap() == long);
            assert!(server.shutdown(PATIENCE).await.is_empty());
        });
    }
}

pub fn a_handler_that_begins_without_a_task_fails_waits_and_is_cancelled_as_usual(world: &World) {
    run(async {
        let (server, peer) = pair(world.builder());
        let stuck = Stuck::serve(&server);
        let moody = |request: verbline::Request| async {
            // A burst of these uses up the budget of the reactor's task.
            tokio::task::coop::consume_budget().await;
            match &request.body()[..] {
                b"fail" => return Err("as asked".into()),
                b"panic" => panic!("a secret"),
                b"yield" => yield_now().await,
                _ => {}
            }
            Ok(request.into_body())
        };
        server.serve("moody", moody).unwrap();
        for (body, reason) in [("fail", "as asked"), ("panic", "it panicked")] {
            let error = peer.call("moody", body).await.unwrap_err();
            assert!(error.kind() == Kind::Remote && error.to_string().contains(reason), "{error}");
        }
        let bodies = ["yield", "at once"].repeat(200);
        let calls: Vec<_> = bodies.iter().map(|body| peer.call("moody", *body).start()).collect();
        for (call, body) in calls.into_iter().zip(bodies) {
            assert_eq!(call.await.unwrap(), body);
        }
        let call = peer.call("stuck", "").start();
        while stuck.begun() == 0 {
            yield_now().await;
        }
        drop(call);
        while stuck.dropped() == 0 {
            yield_now().await;
        }
        assert_eq!(stuck.begun(), 1);
    });
}

pub fn tasks_on_many_threads_share_many_reactors(world: &World) {
    let count = world.scaled(300, 30);
    run_on(&two_threads(), async {
        let server = world.builder().workers(2).start_on(&Handle::current()).unwrap();
        server.serve("echo", |request| async { Ok(request.into_body()) }).unwrap();
        let address = server.listen(own_address()).unwrap();
        let client = world.builder().workers(2).start_on(&Handle::current()).unwrap();
        let mut callers = JoinSet::new();
        for task in 0..8 {
            let peer = client.peer_with(address, world.options().worker(task as usize % 2));
            callers.spawn(async move {
                for body in (0..count).map(|nth| numbered(task * count + nth, 32)) {
                    assert_eq!(peer.call("echo", body.clone()).await.unwrap(), body);
                }
            });
        }
        callers.join_all().await;
    });
}

pub fn a_flood_starves_no_other_task_and_busy_tasks_starve_no_reactor(world: &World) {
    let flooder = world.server(world.builder());
    let flood = |_, stream: verbline::Stream| async move {
        loop {
            stream.send(numbered(0, 64)).await?;
        }
    };
    flooder.serve_stream("flood", flood).unwrap();
    run(async {
        let client = world.builder().start_on(&Handle::current()).unwrap();
        let peer = client.peer(flooder.local_addr().unwrap());
        let stream = peer.open("flood").await.unwrap();
        stream.recv().await.unwrap();
        let mut load = JoinSet::new();
        load.spawn(async move { while stream.recv().await.is_ok() {} });
        for _ in 0..100 {
            // Never idle, and not even as polite as `yield_now`.
            load.spawn(std::future::poll_fn(|context| {
                context.waker().wake_by_ref();
                std::task::Poll::Pending
            }));
        }
        for _ in 0..5 {
            tokio::time::sleep(Duration::from_millis(1)).await;
            assert_eq!(peer.call("echo", "between").await.unwrap(), "between");
        }
    });
}

pub fn an_idle_runtime_sleeps_and_is_woken_by_peers_threads_and_timeouts(world: &World) {
    let parks = Arc::new(AtomicU64::new(0));
    let (parked, unparked) = (Arc::clone(&parks), Arc::clone(&parks));
    // No timers, so that only the node can wake it.
    let runtime = Builder::new_current_thread()
        .enable_io()
        .on_thread_park(move || _ = parked.fetch_add(1, Ordering::SeqCst))
        .on_thread_unpark(move || _ = unparked.fetch_add(1, Ordering::SeqCst))
        .build()
        .unwrap();
    let node = world.builder().start_on(runtime.handle()).unwrap();
    node.serve("echo", |request| async { Ok(request.into_body()) }).unwrap();
    let inbound = world.start(world.builder()).peer(node.listen(own_address()).unwrap());
    let other = world.server(world.builder());
    let (_stuck, outbound) = (Stuck::serve(&other), node.peer(other.local_addr().unwrap()));
    let nowhere = node.peer(world.vacant_address());
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let thread = std::thread::spawn(move || runtime.block_on(stopped));

    let fall_asleep = || world.until("it sleeps", || parks.load(Ordering::SeqCst) % 2 == 1);
    for _ in 0..world.scaled(100, 20) {
        fall_asleep();
        world.prove(&inbound);
        fall_asleep();
        world.prove(&outbound);
    }
    let brief = Duration::from_millis(20);
    assert_eq!(failure(world.wait(outbound.call("stuck", "").timeout(brief))).0, Kind::TimedOut);
    let patient = nowhere.call("any", "").wait_for_peer().timeout(brief);
    assert_eq!(failure(world.wait(patient)).0, Kind::TimedOut);
    world.until("nothing wakes it for a while", || {
        let before = parks.load(Ordering::SeqCst);
        std::thread::sleep(brief);
        before % 2 == 1 && parks.load(Ordering::SeqCst) == before
    });
    stop.send(()).unwrap();
    thread.join().unwrap().unwrap();
}

pub fn blocking_fails_on_the_runtimes_threads_and_works_on_others(world: &World) {
    const REFUSED: (Kind, Outcome) = (Kind::InvalidInput, Outcome::NotSent);
    let (_server, threaded) = world.pair(world.builder());
    for runtime in [one_thread(), two_threads()] {
        let (builder, threaded) = (world.builder(), threaded.clone());
        let in_a_task = runtime.spawn(async move {
            let (server, peer) = pair(builder);
            assert_eq!(failure(peer.call("echo", "").wait()), REFUSED);
            assert_eq!(failure(peer.call("echo", "").start().wait()).1, Outcome::Unknown);
            assert_eq!(failure(peer.open("any").wait()), REFUSED);
            assert_eq!(failure(peer.subscribe("any").wait()), REFUSED);
            assert_eq!(failure(peer.send("").wait()), REFUSED);
            assert_eq!(failure(server.recv().wait_timeout(PATIENCE)), REFUSED);
            assert_eq!(peer.transfer(Batch::new()).wait().unwrap_err().error().kind(), REFUSED.0);
            assert_eq!(threaded.call("echo", "its own").wait().unwrap(), "its own");

            let blocking = spawn_blocking(move || peer.call("echo", "apart").wait());
            assert_eq!(blocking.await.unwrap().unwrap(), "apart");
            let shutdown = tokio::spawn(async move { server.shutdown(PATIENCE).wait() });
            assert!(shutdown.await.unwrap_err().is_panic());
        });
        run_on(&runtime, in_a_task).unwrap();
    }
    // The future that is given to `block_on` holds up the tasks only if they share its thread.
    let from_main = || async { pair(world.builder()) };
    assert_eq!(run(async { failure(from_main().await.1.call("echo", "").wait()) }), REFUSED);
    run_on(&two_threads(), async {
        let (_server, peer) = from_main().await;
        assert_eq!(peer.call("echo", "main").wait().unwrap(), "main");
    });
}

pub fn a_node_dropped_in_its_runtime_delivers_and_blocks_nothing(world: &World) {
    run(async {
        let (server, peer) = pair(world.builder());
        for number in 0..100 {
            peer.send(numbered(number, 100)).await.unwrap();
        }
        // Had this blocked, the only thread could not have delivered them within its grace.
        drop(peer);
        for number in 0..100 {
            assert_eq!(number_of(&server.recv().await.unwrap().payload), number);
        }
        drop(server);
        while Handle::current().metrics().num_alive_tasks() > 0 {
            yield_now().await;
        }
    });
}

pub fn a_runtime_that_ends_delivers_what_was_sent_and_fails_who_waits(world: &World) {
    for runtime in [one_thread(), two_threads()] {
        let other = world.server(world.builder());
        let _stuck = Stuck::serve(&other);
        let node = world.builder().start_on(runtime.handle()).unwrap();
        node.serve("pending", |_| pending::<Result<Bytes, _>>()).unwrap();
        let peer = node.peer(other.local_addr().unwrap());
        let inbound = other.peer(node.listen(own_address()).unwrap()).call("pending", "").start();
        let outbound = peer.call("stuck", "").start();
        run_on(&runtime, peer.send("last words")).unwrap();
        drop(runtime);

        assert_eq!(world.wait(other.recv()).unwrap().payload, "last words");
        assert_eq!(failure(world.wait(outbound)), (Kind::Closed, Outcome::Unknown));
        world.wait(inbound).unwrap_err();
        assert_eq!(failure(peer.call("echo", "").wait()), (Kind::Closed, Outcome::NotSent));
        assert_eq!(failure(world.wait(node.recv())).0, Kind::Closed);
        assert_eq!(world.stop(&node).calls, 1);
    }
}

pub fn what_a_runtime_cannot_do_is_refused_at_the_start(world: &World) {
    let (runtime, deaf) = (one_thread(), Builder::new_current_thread().build().unwrap());
    let handle = runtime.handle().clone();
    for builder in [world.builder().pin([0]), world.builder().handler_threads(2)] {
        assert_eq!(failure(builder.start_on(&handle)).0, Kind::InvalidInput);
    }
    let error = world.builder().start_on(deaf.handle()).unwrap_err();
    assert!(error.to_string().contains("enable_io"), "{error}");
    drop(runtime);
    assert_eq!(failure(world.builder().start_on(&handle)).0, Kind::Closed);
}
