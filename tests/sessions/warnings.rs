//! What the control path logs.

use std::future::pending;
use std::time::Duration;

use verbline::sim::{Fault, Simulation};
use verbline::{Node, NodeEvent};

use crate::log;

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn a_flood_of_refusals_logs_ten_warnings_and_then_their_number() {
    log::capture();
    let mut simulation = Simulation::new(1);
    let picky = Node::builder().no_auth().admit(|_| Err("the flood gate is shut".into()));
    let server = simulation.start_node(picky, &[]).unwrap().1;
    let address = server.listen("127.0.0.1:7471").unwrap();
    let builder = verbline::Worker::builder().name("flood\u{202e}");
    let mut client = simulation.start_workers(builder, 1, &[]).unwrap().1;
    for attempts in 1..=47 {
        client[0].connect(address).unwrap();
        while client[0].stats().failed_connects < attempts {
            simulation.step(&mut client, |_, _, _| ());
        }
    }
    simulation.run(11 * SECOND, pending::<()>());
    let text = log::with("left out in 10s count=37");
    let warnings = text.lines().filter(|it| it.starts_with("WARN") && it.contains("flood gate"));
    let named: Vec<_> = warnings.map(|line| line.contains(r"peer=flood\u{202e} (")).collect();
    assert_eq!(named, [true; 10]);
}

#[test]
fn a_connections_life_and_a_rebuild_are_logged_with_whom_they_concern() {
    log::capture();
    let mut simulation = Simulation::new(1);
    let [(host, server), (_, client)] = ["logged server", "logged client"]
        .map(|name| simulation.start_node(Node::builder().no_auth().name(name), &[]).unwrap());
    let peer = client.peer(server.listen("127.0.0.1:7471").unwrap());
    simulation.run(SECOND, peer.connect()).unwrap().unwrap();
    for fault in [Fault::Qp, Fault::Cq] {
        simulation.run(SECOND, pending::<()>());
        assert!(simulation.inject(host, fault));
    }
    simulation.run(SECOND, pending::<()>());
    let text = log::with("INFO message=the queue was rebuilt");
    for words in [
        ["DEBUG message=connected over rdma on rc", "peer=logged server ("],
        ["DEBUG message=accepted over rdma on rc", "peer=logged client ("],
        ["WARN message=a QP failed", "peer=logged client ("],
        ["INFO message=a connection failed", "peer=logged server ("],
        ["WARN message=a queue is out of use", "a CQ overran or failed"],
    ] {
        assert!(text.lines().any(|line| words.iter().all(|it| line.contains(it))), "{words:?}");
    }
}

#[test]
fn a_flood_of_failed_qps_logs_ten_warnings() {
    log::capture();
    let mut simulation = Simulation::new(1);
    let (host, server) = simulation.start_node(Node::builder().no_auth(), &[]).unwrap();
    let address = server.listen("127.0.0.1:7471").unwrap();
    let builder = verbline::Worker::builder().name("brittle");
    let mut client = simulation.start_workers(builder, 1, &[]).unwrap().1;
    (0..13).for_each(|_| _ = client[0].connect(address).unwrap());
    while simulation.elapsed() < SECOND {
        simulation.step(&mut client, |_, _, _| ());
    }
    assert!(simulation.inject(host, Fault::AllQps));
    simulation.run(11 * SECOND, pending::<()>());
    let text = log::with("left out in 10s count=3\n");
    let warnings = text.lines().filter(|it| it.starts_with("WARN") && it.contains("brittle"));
    assert_eq!(warnings.count(), 10);
}

#[test]
fn a_subscriber_that_keeps_lagging_is_logged_once_in_a_while_and_escaped() {
    log::capture();
    let mut simulation = Simulation::new(1);
    let builder = Node::builder().no_auth().send_backlog(4096).stream_window(4096);
    let server = simulation.start_node(builder.clone(), &[]).unwrap().1;
    let sloth = builder.name("sloth\u{202e}").advertise("tree\u{202e}:1");
    let client = simulation.start_node(sloth, &[]).unwrap().1;
    let peer = client.peer(server.listen("127.0.0.1:7471").unwrap());
    let subscription = simulation.run(SECOND, peer.subscribe("news")).unwrap().unwrap();
    let (publisher, mut episodes) = (server.publisher("news").unwrap(), 0);
    for _ in 0..3 {
        while simulation.run(SECOND / 10, publisher.publish(vec![0; 1000])).is_some() {}
        while simulation.run(SECOND / 10, subscription.recv()).is_some() {}
        while let Some(event) = server.try_event() {
            episodes += usize::from(matches!(event.unwrap(), NodeEvent::Lagging { .. }));
        }
    }
    let line = r"WARN message=a subscriber is lagging peer=sloth\u{202e} at tree\u{202e}:1";
    assert!(episodes >= 3, "{episodes}");
    assert_eq!(log::with("a subscriber is lagging").matches(line).count(), 1);
}
