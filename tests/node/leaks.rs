//! However a node ends, its threads, descriptors and mappings go. Each test counts them in a
//! process of its own.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use verbline::{Error, ErrorKind, Node, Task};

use crate::probes::{Held, Stuck};
use crate::world::{PATIENCE, World, block_on, own_address};

const ALONE: &str = "VERBLINE_TEST_ALONE";

/// Threads, descriptors and shared mappings. Private ones are the allocator's, which keeps some.
fn census() -> [usize; 3] {
    let entries = |path| std::fs::read_dir(path).unwrap().count();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let shared = maps.lines().filter(|line| line.split(' ').nth(1).unwrap().ends_with('s'));
    [entries("/proc/self/task"), entries("/proc/self/fd"), shared.count()]
}

/// Runs the calling test again, alone. There, `test` gets a check for the return to baseline.
fn alone(world: &World, test: impl FnOnce(&dyn Fn())) {
    if std::env::var_os(ALONE).is_some() {
        let baseline = census();
        let check = || world.until("all is released", || census() == baseline);
        test(&check);
        return check();
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output =
        command.args(["--exact", "--include-ignored", &name]).env(ALONE, "").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains(" 1 passed"), "{report}");
}

pub fn running_out_of_descriptors_at_each_step_leaves_nothing(world: &World) {
    let set_up = |patience| -> Result<(), Error> {
        let server = world.builder().workers(2).listen(own_address()).start()?;
        server.serve("echo", |request| async move { Ok(request.into_body()) })?;
        let peer = world.builder().start()?.peer(server.local_addr().unwrap());
        let reply = world.wait(peer.call("echo", "").timeout(patience));
        world.stop(&server);
        reply.map(drop)
    };
    alone(world, |check| {
        let (usual, in_use) = (getrlimit(Resource::Nofile), census()[1] as u64);
        let enough = (0..200).position(|spare| {
            setrlimit(Resource::Nofile, Rlimit { current: Some(in_use + spare), ..usual }).unwrap();
            // A listener that cannot accept says nothing, so only a timeout ends that attempt.
            let outcome = set_up(if spare < 100 { Duration::from_millis(250) } else { PATIENCE });
            setrlimit(Resource::Nofile, usual).unwrap();
            check();
            outcome.is_ok()
        });
        assert!(enough > Some(10), "{enough:?}");

        let taken = world.server(world.builder());
        assert!(world.builder().listen(taken.local_addr().unwrap()).start().is_err());
        assert!(world.builder().pin([100_000, 0]).start().is_err());
    });
}

pub fn a_node_that_starts_short_of_descriptors_has_every_transport_or_is_exhausted(world: &World) {
    let devices = |node: Node| -> Vec<_> {
        world.wait(node.metrics()).unwrap().devices.into_iter().map(|it| it.device).collect()
    };
    alone(world, |_| {
        let (usual, in_use) = (getrlimit(Resource::Nofile), census()[1] as u64);
        let first = (0..200).find_map(|spare| {
            // The census counted its own descriptor.
            let limit = Rlimit { current: Some(in_use - 1 + spare), ..usual };
            setrlimit(Resource::Nofile, limit).unwrap();
            let started = Node::builder().workers(4).start();
            setrlimit(Resource::Nofile, usual).unwrap();
            started
                .inspect_err(|error| {
                    let blames_the_limit = error.to_string().ends_with("raise `ulimit -n`");
                    assert!(
                        error.kind() == ErrorKind::Exhausted && blames_the_limit,
                        "{spare}: {error:?}"
                    );
                })
                .ok()
        });
        assert_eq!(devices(first.unwrap()), devices(Node::builder().start().unwrap()));
    });
}

/// One of each handle, in use.
fn handles(world: &World) -> Vec<Box<dyn Send>> {
    let (server, client) = (world.server(world.builder()), world.start(world.builder()));
    let peer = client.peer(server.local_addr().unwrap());
    let (held, _) = (Held::serve(&server), Stuck::serve(&server));
    let topic = server.publisher("news").unwrap();
    let subscription = world.wait(peer.subscribe("news")).unwrap();
    let stream = world.wait(peer.open("stuck stream")).unwrap();
    let call = peer.call("hold", "").start();
    world.wait(peer.send("kept")).unwrap();
    let message = world.wait(server.recv()).unwrap();
    world.until("it is in hand", || held.count() == 1);
    let (server, client) = (Box::new((server, topic)), Box::new((client, peer, subscription)));
    vec![server, client, Box::new((call, stream)), Box::new((held.take(), message))]
}

pub fn handles_can_be_dropped_in_every_order(world: &World) {
    alone(world, |check| {
        // Each drop is on a thread of its own, since a node's last waits for what is in flight.
        for mut order in 0..world.scaled(24, 3) as usize {
            let mut left = handles(world);
            std::thread::scope(|scope| {
                while !left.is_empty() {
                    let (count, (tell, dropped)) = (left.len(), mpsc::channel::<()>());
                    let next = left.remove(order % count);
                    scope.spawn(move || drop((next, tell)));
                    let _ = dropped.recv_timeout(Duration::from_millis(10));
                    order /= count;
                }
            });
            check();
        }
    });
}

pub fn a_node_can_be_dropped_during_a_panic_or_in_its_own_handler(world: &World) {
    alone(world, |check| {
        let unwound = catch_unwind(AssertUnwindSafe(|| {
            let mut handles = handles(world);
            handles.reverse();
            panic!("with {} handles in hand", handles.len());
        }));
        assert!(unwound.is_err());
        check();

        let on_a_thread = |task: Task| drop(std::thread::spawn(|| block_on(task)));
        for kind in ["inline", "async", "on the program's runtime"] {
            let own = kind != "on the program's runtime";
            let server = world.server(if own {
                world.builder()
            } else {
                world.builder().spawner(on_a_thread)
            });
            let (peer, last) =
                (world.client(world.builder(), &server), Arc::new(Mutex::new(None::<Node>)));
            let taken = Arc::clone(&last);
            let quit = move |_| Ok(taken.lock().take().map_or("twice", |_node| "gone"));
            match kind {
                "inline" => server.serve_inline("quit", quit).unwrap(),
                _ => {
                    server.serve("quit", move |request| std::future::ready(quit(request))).unwrap()
                }
            }
            *last.lock() = Some(server);
            assert_eq!(world.wait(peer.call("quit", "")).unwrap(), "gone", "{kind}");
            drop(peer);
            check();
        }
    });
}

pub fn a_node_can_be_dropped_before_or_after_its_runtime(world: &World) {
    alone(world, |check| {
        for runtime_first in [true, false] {
            // It never runs its tasks, and the spawner keeps it alive.
            let queue = Arc::new(Mutex::new(Vec::<Task>::new()));
            let spawned = Arc::clone(&queue);
            let server =
                world.server(world.builder().spawner(move |task| spawned.lock().push(task)));
            Stuck::serve(&server);
            let call = world.client(world.builder(), &server).call("stuck", "").start();
            world.until("it is spawned", || queue.lock().len() == 1);
            if runtime_first {
                queue.lock().clear();
                assert!(world.wait(call).is_err());
            } else {
                drop(call);
            }
            drop((server, queue));
            check();
        }
    });
}
