//! The kernel's own count of RDMA objects, from `rdma resource show`, around many connections.

use std::process::Command;
use std::time::{Duration, Instant};

use verbline::{Event, Transport, Worker};

const CONNECTIONS: usize = 200;

/// All objects of one kind. Rows name the thread that made them, so they cannot be told by process.
fn count(kind: &str) -> usize {
    let output = Command::new("rdma").args(["resource", "show", kind]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stdout).lines().count()
}

fn poll_until(workers: &mut [Worker; 2], mut holds: impl FnMut(usize) -> bool) {
    let (mut events, deadline) = (0, Instant::now() + Duration::from_secs(120));
    while !holds(events) {
        assert!(Instant::now() < deadline, "after {events} events");
        for worker in &mut *workers {
            let ends =
                |event: Event<'_>| matches!(event, Event::Connected { .. } | Event::Closed { .. });
            while worker.poll(|_, event| events += usize::from(ends(event))) {}
        }
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_resource_show_returns_to_its_baseline() {
    let all = || ["qp", "cq", "srq", "mr", "pd", "ctx"].map(count);
    let baseline = all();
    let builder =
        Worker::builder().transport(Transport::Rdma).connect_timeout(Duration::from_secs(120));
    let mut workers =
        [(); 2].map(|()| builder.clone().peer_timeout(Duration::MAX).build().unwrap());
    let address = workers[1].listen("127.0.0.1:0").unwrap();
    let connections: Vec<_> =
        (0..CONNECTIONS).map(|_| workers[0].connect(address).unwrap()).collect();
    poll_until(&mut workers, |events| events == 2 * CONNECTIONS);
    assert_eq!(all()[..3], [baseline[0] + 2 * CONNECTIONS, baseline[1] + 2, baseline[2] + 2]);

    for (nth, &connection) in connections.iter().enumerate() {
        workers[0].send(connection, &[0; 5000]).unwrap();
        if nth % 2 == 0 {
            workers[0].abort(connection);
        }
    }
    poll_until(&mut workers, |events| events == CONNECTIONS);
    poll_until(&mut workers, |_| count("qp") == baseline[0] + CONNECTIONS);

    drop(workers);
    assert_eq!(all(), baseline);
}
