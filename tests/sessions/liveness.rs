//! Peers in other processes that are killed or stopped.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use verbline::{Builder, ConnectOptions, ErrorKind, QpKind, Transport, Worker};

use crate::{next_outcome, worker};

const AS_PEER: &str = "VERBLINE_TEST_AS_PEER";

/// This test binary again, running the calling test as a listener.
struct Peer(Child, String);

impl Peer {
    /// In the new process this never returns.
    fn start() -> Self {
        if std::env::var_os(AS_PEER).is_some() {
            set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
            let mut server = worker();
            eprintln!("{}", server.listen("127.0.0.1:0").unwrap());
            loop {
                server.wait(None, |_, _| ());
            }
        }
        let test = std::thread::current().name().unwrap().to_owned();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([&test, "--exact", "--include-ignored", "--nocapture"]).env(AS_PEER, "1");
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let address = BufReader::new(child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
        Self(child, address)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Signals a connected peer, with or without messages on their way, and returns what we are told.
fn report_after(signal: Signal, builder: &Builder, qp: QpKind, sending: bool) -> String {
    let peer = Peer::start();
    let mut client = builder.clone().build().unwrap();
    let connection = client.connect_with(&peer.1, ConnectOptions::new().qp(qp)).unwrap();
    next_outcome(&mut client, &mut []).unwrap();
    kill_process(Pid::from_child(&peer.0), signal).unwrap();
    if sending {
        client.send(connection, &vec![0; 4 << 20]).unwrap();
    }
    let error = next_outcome(&mut client, &mut []).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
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
fn a_stopped_peer_is_reported_lost_when_its_heartbeats_end() {
    let builder = Worker::builder().peer_timeout(Duration::from_secs(1));
    for qp in [QpKind::Rc, QpKind::Ud, QpKind::Xrc] {
        let report = report_after(Signal::STOP, &builder, qp, true);
        assert!(report.ends_with("is gone: no heartbeat for 1s"), "{report}");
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
