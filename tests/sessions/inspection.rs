//! Who owns each queue, and why a connection is slow, as the local socket tells it.

use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use verbline::inspect::{
    self, Connection, ConnectionState, EventKind, NodeSnapshot, QpPhase, Wait,
};
use verbline::{
    Builder, ConnectOptions, ConnectionId, ErrorKind, Event, QpKind, Transport, Worker,
};

use crate::{PATIENCE, eventually, next_outcome};

/// A process is inspected as a whole, so these tests take turns.
pub fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock()
}

pub fn inspectable(name: &str) -> Builder {
    Worker::builder().name(name).inspect(true)
}

/// Polls the workers while another thread runs `job`.
pub fn polling<T: Send>(workers: &mut [&mut Worker], job: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| {
        let job = scope.spawn(job);
        eventually("the job ends", || {
            workers.iter_mut().for_each(|worker| _ = worker.poll(|_, _| ()));
            job.is_finished()
        });
        job.join().unwrap()
    })
}

/// The node with this name, once all the workers that are polled have answered in time.
fn look(name: &str, workers: &mut [&mut Worker]) -> NodeSnapshot {
    let polled: Vec<_> = workers.iter().map(|worker| worker.node_id().to_string()).collect();
    let mut found = None;
    eventually("they answer", || {
        let nodes = polling(workers, || inspect::snapshot(std::process::id())).unwrap().nodes;
        let is_late =
            |it: &NodeSnapshot| polled.contains(&it.metrics.node) && !it.threads[0].responsive;
        let is_whole = !nodes.iter().any(is_late);
        found = nodes.into_iter().find(|node| node.metrics.name.as_deref() == Some(name));
        is_whole
    });
    found.unwrap()
}

fn connect(client: &mut Worker, server: &mut Worker, qp: QpKind) -> ConnectionId {
    let address = server.listen("127.0.0.1:0").unwrap();
    let connection = client.connect_with(address, ConnectOptions::new().qp(qp)).unwrap();
    next_outcome(client, &mut [server]).unwrap();
    connection
}

/// The client's one connection, once it waits for that.
fn waiting(wait: Option<Wait>, workers: &mut [&mut Worker]) -> Connection {
    let mut row = Connection::default();
    eventually(&format!("it waits for {wait:?}"), || {
        row = look("client", workers).connections.remove(0);
        row.waiting_for == wait
    });
    row
}

#[test]
fn every_qp_names_its_peer_on_both_nodes_of_one_process() {
    let _turn = take_turn();
    let [mut client, mut server] = ["client", "server"].map(|it| inspectable(it).build().unwrap());
    for qp in [QpKind::Rc, QpKind::Ud, QpKind::Xrc] {
        connect(&mut client, &mut server, qp);
    }
    let [ours, theirs] = ["client", "server"].map(|it| look(it, &mut [&mut client, &mut server]));
    for (node, other) in [(&ours, &theirs), (&theirs, &ours)] {
        let qp = |node: &NodeSnapshot, kind: &str| {
            node.qps.iter().find(|qp| qp.qp_type == kind).unwrap().clone()
        };
        assert_eq!((node.qps.len(), node.connections.len(), node.srqs.len()), (4, 3, 3));
        assert_eq!(qp(node, "RC").rqpn, Some(qp(other, "RC").lqpn));
        assert_eq!(qp(node, "XRC_INI").rqpn, Some(qp(other, "XRC_TGT").lqpn));
        for kind in ["RC", "XRC_INI", "XRC_TGT"] {
            let peer = qp(node, kind).peer.unwrap();
            assert_eq!((&peer.node, &peer.name), (&other.metrics.node, &other.metrics.name));
        }
        for (connection, kind) in node.connections.iter().zip(["RC", "UD", "XRC_INI"]) {
            let qp = qp(node, kind);
            assert_eq!(
                (connection.lqpn, &qp.connections[..]),
                (Some(qp.lqpn), &[connection.id][..])
            );
            assert_eq!((connection.state, qp.phase), (ConnectionState::Open, QpPhase::Active));
            assert_eq!(connection.peer.as_ref().unwrap().name, other.metrics.name);
            assert_eq!(connection.waiting_for, None);
        }
        let srq = node.srqs.iter().find(|srq| srq.serves == "rc").unwrap();
        assert_eq!(srq.lqpn, [qp(node, "RC").lqpn]);
        assert!(
            srq.posted > 0 && node.mrs.iter().any(|mr| mr.purpose == "receive" && mr.mrlen > 0)
        );
        assert_eq!(node.cqs.len(), node.contexts.len());
        assert_eq!(node.cqs.iter().map(|cq| cq.qps).sum::<usize>(), 3);
        let tid = rustix::thread::gettid().as_raw_nonzero().get().unsigned_abs();
        assert_eq!(node.threads[0].tid, Some(tid));
        assert!(
            node.metrics.devices.iter().any(|it| it.device == srq.device && it.pinned_bytes == 0)
        );
    }
}

#[test]
fn a_slow_connection_says_what_it_waits_for() {
    let _turn = take_turn();
    let (mut client, mut server) = (inspectable("client").build().unwrap(), crate::worker());
    server.serve("ignore").unwrap();
    server.serve_stream("pause").unwrap();
    let connection = client.connect(server.listen("127.0.0.1:0").unwrap()).unwrap();
    waiting(Some(Wait::Acceptance), &mut [&mut client]);
    next_outcome(&mut client, &mut [&mut server]).unwrap();

    client.send(connection, &[0; 100_000]).unwrap();
    let flow = waiting(Some(Wait::Credits), &mut [&mut client]).flow.unwrap();
    assert!(flow.credits == 0 && flow.backlog_bytes > 50_000 && flow.traffic.credit_stalls > 0);
    assert_eq!(waiting(None, &mut [&mut client, &mut server]).diagnosis(), "");

    client.call(connection, "ignore", b"").unwrap();
    let row = waiting(Some(Wait::Replies), &mut [&mut client, &mut server]);
    assert_eq!(row.flow.unwrap().calls_out, 1);

    let (stream, mut is_paused) = (client.open(connection, "pause").unwrap(), false);
    eventually("the stream is paused", || {
        client.poll(|_, _| ());
        server.poll(|server, event| {
            if let Event::StreamOpened { stream, .. } = event {
                server.pause_stream(stream, true);
                is_paused = true;
            }
        });
        is_paused
    });
    (0..2).for_each(|_| client.write(stream, &[0; 140_000]).unwrap());
    eventually("a third is taken", || {
        server.poll(|_, _| ());
        client.poll(|_, _| ());
        client.write(stream, &[0; 140_000]).is_ok()
    });
    let row = waiting(Some(Wait::Reader), &mut [&mut client, &mut server]);
    assert!(row.diagnosis().contains("not reading"));
}

#[test]
fn a_qp_that_is_being_drained_says_so_and_still_names_its_peer() {
    let _turn = take_turn();
    let [mut client, mut server] = ["client", "server"].map(|it| inspectable(it).build().unwrap());
    let mut draining = None;
    // A drain takes only a few polls, so the question may come too late for one.
    eventually("a drain is seen", || {
        let connection = connect(&mut client, &mut server, QpKind::Rc);
        client.abort(connection);
        let snapshot = std::thread::scope(|scope| {
            let asker = scope.spawn(|| inspect::snapshot(std::process::id()));
            while !asker.is_finished() {
                std::thread::sleep(Duration::from_millis(20));
                client.poll(|_, _| ());
                server.poll(|_, _| ());
            }
            asker.join().unwrap().unwrap()
        });
        let node =
            snapshot.nodes.into_iter().find(|it| it.metrics.name.as_deref() == Some("client"));
        let phases = [QpPhase::AwaitingMarker, QpPhase::AwaitingLastWqe, QpPhase::Sweeping];
        draining = node.filter(|it| it.qps.iter().any(|qp| phases.contains(&qp.phase)));
        eventually("the drain ends", || {
            client.poll(|_, _| ());
            server.poll(|_, _| ());
            client.stats().connections == 0
        });
        draining.is_some()
    });
    let NodeSnapshot { qps, connections, .. } = draining.unwrap();
    assert_eq!(qps[0].peer.as_ref().unwrap().name.as_deref(), Some("server"));
    assert_eq!(
        (connections[0].state, connections[0].lqpn),
        (ConnectionState::Draining, Some(qps[0].lqpn))
    );
}

#[test]
fn a_worker_that_is_not_polled_is_named_and_so_are_its_qps_peers() {
    let _turn = take_turn();
    let mut client = inspectable("client").build().unwrap();
    let mut server = Worker::builder().name("server").transport(Transport::Tcp).build().unwrap();
    connect(&mut client, &mut server, QpKind::Rc);
    let before = look("client", &mut [&mut client]);
    let stuck = look("client", &mut []);
    let (worker, connection) = (&stuck.metrics.workers[0], &stuck.connections[0]);
    assert!(!worker.responsive && worker.peers == before.metrics.workers[0].peers);
    assert_eq!((stuck.qps[0].lqpn, &stuck.qps[0].peer), (before.qps[0].lqpn, &before.qps[0].peer));
    assert_eq!((connection.waiting_for, connection.flow), (Some(Wait::Polling), None));
    assert_eq!(connection.skipped, before.connections[0].skipped);
    let diagnosis = connection.diagnosis();
    assert!(diagnosis.contains("not being polled") && diagnosis.contains("tcp, not rdma"));
    assert!(look("client", &mut [&mut client]).metrics.workers[0].responsive);
}

#[test]
fn a_watcher_follows_a_connection_from_its_start_to_its_nodes_end() {
    let _turn = take_turn();
    let mut server = inspectable("server").max_connections(1).build().unwrap();
    let mut client = Worker::builder().name("evil\u{202e}").build().unwrap();
    let mut watch = inspect::watch(std::process::id()).unwrap();
    let connection = connect(&mut client, &mut server, QpKind::Rc);
    client.connect(server.listen("127.0.0.1:0").unwrap()).unwrap();
    next_outcome(&mut client, &mut [&mut server]).unwrap_err();
    client.abort(connection);
    let events = polling(&mut [&mut client, &mut server], || {
        [(); 4].map(|()| watch.next(Some(PATIENCE)).unwrap().unwrap())
    });
    let find = |kind| events.iter().find(|event| event.kind == kind).unwrap();
    let up = find(EventKind::Connected);
    for event in [EventKind::Async, EventKind::Failed].map(find) {
        assert_eq!((event.connection, event.lqpn, &event.peer), (up.connection, up.lqpn, &up.peer));
    }
    assert_eq!(find(EventKind::Async).name.as_deref(), Some("QP_LAST_WQE_REACHED"));
    assert!(find(EventKind::Refused).message.contains("max_connections"));
    for event in &events {
        assert_eq!(event.node, server.node_id().to_string());
        assert!(event.to_string().contains(r"peer evil\u{202e} (127.0.0.1:"), "{event}");
    }
    assert_eq!(watch.next(Some(Duration::ZERO)).unwrap(), None);
    drop(server);
    assert_eq!(watch.next(Some(PATIENCE)).unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_slow_watcher_is_told_how_many_events_it_missed() {
    const FAILURES: u64 = 3000;
    let _turn = take_turn();
    let mut worker = inspectable("client").build().unwrap();
    let address = worker.listen("127.0.0.1:0").unwrap();
    let mut watch = inspect::watch(std::process::id()).unwrap();
    for _ in 0..FAILURES {
        let connection =
            worker.connect_with(address, ConnectOptions::new().peer_name("x")).unwrap();
        worker.abort(connection);
        worker.poll(|_, _| ());
    }
    assert_eq!(worker.stats().failed_connects, FAILURES);
    let (mut seen, mut missed) = (0, 0);
    while seen + missed < FAILURES {
        match watch.next(Some(PATIENCE)).unwrap().unwrap().missed {
            Some(count) => missed += count,
            None => seen += 1,
        }
    }
    assert!(missed > 0 && seen + missed == FAILURES, "{seen} and {missed}");
}
