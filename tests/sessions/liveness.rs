//! Peers in other processes that are killed or stopped.

use std::io::{BufRead, BufReader, Lines};
use std::net::SocketAddr;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use verbline::{Builder, ConnectOptions, Error, ErrorKind, Event, Node, NodeEvent};
use verbline::{QpKind, Transport, Worker};

use crate::{PATIENCE, eventually, next_disconnection, next_event, next_outcome, worker};

const AS_PEER: &str = "VERBLINE_TEST_AS_PEER";

/// This test binary again, running the calling test as a listener.
pub struct Peer {
    child: Child,
    pub address: SocketAddr,
    /// It says when a connection comes up, and how each ends.
    reports: Lines<BufReader<ChildStderr>>,
}

impl Peer {
    fn start() -> Self {
        Self::start_with(worker)
    }

    /// In the new process this never returns.
    pub fn start_with(build: impl FnOnce() -> Worker) -> Self {
        if std::env::var_os(AS_PEER).is_some() {
            set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
            let mut server = build();
            eprintln!("{}", server.listen("127.0.0.1:0").unwrap());
            while server.wait(Some(2 * PATIENCE), |_, event| match event {
                Event::Connected { .. } => eprintln!("connected"),
                Event::Closed { error, .. } => eprintln!("{:?}", error.map(Error::kind)),
                _ => {}
            }) {}
            std::process::exit(1);
        }
        let test = std::thread::current().name().unwrap().to_owned();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([&test, "--exact", "--include-ignored", "--nocapture"]).env(AS_PEER, "1");
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut reports = BufReader::new(child.stderr.take().unwrap()).lines();
        let address = reports.next().unwrap().unwrap().parse().unwrap();
        Self { child, address, reports }
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    fn next_report(&mut self) -> String {
        self.reports.next().unwrap().unwrap()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Signals a connected peer, with or without messages on their way, and returns what we are told.
fn report_after(signal: Signal, builder: &Builder, qp: QpKind, sending: bool) -> String {
    let peer = Peer::start();
    let mut client = builder.clone().build().unwrap();
    let connection = client.connect_with(peer.address, ConnectOptions::new().qp(qp)).unwrap();
    next_outcome(&mut client, &mut []).unwrap();
    peer.signal(signal);
    if sending {
        client.send(connection, &vec![0; 4 << 20]).unwrap();
    }
    let error = next_outcome(&mut client, &mut []).unwrap_err();
    let kind = if signal == Signal::STOP { ErrorKind::PeerSilent } else { ErrorKind::PeerLost };
    assert_eq!(error.kind(), kind, "{error}");
    while client.stats().qps + client.stats().sends_outstanding > 0 {
        assert!(client.wait(Some(Duration::from_secs(60)), |_, _| ()), "{:?}", client.stats());
    }
    error.to_string()
}

fn killed_peers_are_lost(transport: Transport, kinds: &[QpKind]) {
    for (&qp, sending) in kinds.iter().flat_map(|qp| [(qp, false), (qp, true)]) {
        let report =
            report_after(Signal::KILL, &Worker::builder().transport(transport), qp, sending);
        assert!(report.starts_with("the peer at 127.0.0.1:"), "{report}");
    }
}

#[test]
fn a_killed_peer_is_reported_lost_whether_or_not_we_are_sending() {
    killed_peers_are_lost(Transport::Shm, &[QpKind::Rc, QpKind::Ud, QpKind::Xrc]);
}

#[test]
fn a_killed_peer_is_reported_lost_on_tcp() {
    killed_peers_are_lost(Transport::Tcp, &[QpKind::Rc, QpKind::Ud, QpKind::Xrc]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_killed_peer_is_reported_lost_on_rdma() {
    killed_peers_are_lost(Transport::Rdma, &[QpKind::Rc, QpKind::Ud]);
}

#[test]
fn a_stopped_peer_is_reported_silent_when_its_heartbeats_end() {
    let builder = Worker::builder().peer_timeout(Duration::from_secs(1));
    for qp in [QpKind::Rc, QpKind::Ud, QpKind::Xrc] {
        let report = report_after(Signal::STOP, &builder, qp, true);
        assert!(report.ends_with("is silent: no heartbeat for 1s"), "{report}");
    }
}

#[test]
fn a_peer_that_is_not_polled_keeps_its_connection_through_heartbeats() {
    let timeout = Duration::from_secs(1);
    let (mut client, mut server) =
        (Worker::builder().peer_timeout(timeout).build().unwrap(), worker());
    let connection = client.connect(server.listen("127.0.0.1:0").unwrap()).unwrap();
    next_outcome(&mut client, &mut [&mut server]).unwrap();
    while client.wait(Some(2 * timeout), |_, event| panic!("{event:?}")) {}
    assert_eq!(client.unconfirmed(connection), Some(0));
}

#[test]
fn a_node_tells_a_pause_a_crash_a_restart_and_a_clean_close_apart() {
    let mut first_life = Peer::start();
    let node = Node::builder().peer_timeout(Duration::from_secs(2)).start().unwrap();
    let peer = node.peer(first_life.address);
    let reconnect = || {
        eventually("it connects", || peer.connect().wait().is_ok());
        next_event(&node, |event| match event {
            NodeEvent::Connected { restarted, .. } => Some(restarted),
            _ => None,
        })
    };
    let ending = || next_disconnection(&node).map(|error| error.kind());
    assert!(!reconnect());
    assert_eq!(first_life.next_report(), "connected");

    first_life.signal(Signal::STOP);
    assert_eq!(ending(), Some(ErrorKind::PeerSilent));
    first_life.signal(Signal::CONT);
    assert_eq!(first_life.next_report(), "Some(PresumedDead)");
    assert!(!reconnect(), "it was only paused");

    let address = first_life.address;
    drop(first_life);
    assert_eq!(ending(), Some(ErrorKind::PeerLost));
    let second_life = Node::builder().listen(address).start().unwrap();
    assert!(reconnect(), "it has restarted");

    second_life.serve("echo", |request| async move { Ok(request.into_body()) }).unwrap();
    peer.call("echo", "").wait().unwrap();
    assert!(second_life.shutdown(PATIENCE).wait().is_empty());
    assert_eq!(ending(), None);
}

#[test]
fn a_publisher_hears_of_a_subscriber_that_is_cut_off_but_not_of_one_that_leaves() {
    let publisher = Node::builder().listen("127.0.0.1:0").start().unwrap();
    let mut subscriber = worker();
    let connection = subscriber.connect(publisher.local_addr().unwrap()).unwrap();
    let topic = publisher.publisher("a.b").unwrap();
    let [leaving, _] = ["a.b", "a.*"].map(|it| subscriber.subscribe(connection, it).unwrap());
    for count in [2, 1] {
        eventually("the publisher counts them", || {
            subscriber.poll(|_, _| ());
            topic.subscribers() == count
        });
        subscriber.unsubscribe(leaving);
    }
    drop(subscriber);
    let lost = next_event(&publisher, |event| match event {
        NodeEvent::SubscriberLost { pattern, error, .. } => Some((pattern, error.kind())),
        _ => None,
    });
    assert_eq!(lost, ("a.*".to_owned(), ErrorKind::Aborted));
}
