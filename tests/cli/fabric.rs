//! `devices`, `watch` and `res`, on the software device. `tests/lab/pair/tools` has the rest.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use verbline::{ConnectOptions, Node, QpKind, Transport, Worker};

use crate::harness::{DEADLINE, Process, eventually, lines, listen, run, verbline};

/// Turns the text after it around.
const UNRULY_NAME: &str = "left\u{202e}thgir";

fn without_rdma(arguments: &str) -> Command {
    let mut command = verbline(arguments);
    command.env("VERBLINE_LIBIBVERBS", "absent.so");
    command
}

fn res(arguments: &str) -> Vec<Value> {
    let rows = run(&mut verbline(&format!("res {arguments} --json"))).row();
    rows.as_array().unwrap().clone()
}

/// A client that has made one call on each kind of QP.
fn client(address: &str, kinds: &[QpKind]) -> (Node, Vec<verbline::Peer>) {
    let node = Node::builder().transport(Transport::Shm).name(UNRULY_NAME).start().unwrap();
    let peers = kinds.iter().map(|&qp| node.peer_with(address, ConnectOptions::new().qp(qp)));
    let peers: Vec<_> = peers.collect();
    peers.iter().for_each(|peer| drop(peer.call("echo", "hi").wait().unwrap()));
    (node, peers)
}

/// Returns once it is watching.
fn watch(mut command: Command) -> Process {
    let (reader, writer) = io::pipe().unwrap();
    let watcher = Process::start(command.stderr(writer));
    let said = lines(Some(reader)).recv_timeout(DEADLINE).unwrap();
    assert!(said.starts_with("watching "), "{said}");
    watcher
}

fn signal(process: &Process, signal: Signal) {
    kill_process(Pid::from_raw(process.id() as i32).unwrap(), signal).unwrap();
}

#[test]
fn a_host_without_rdma_lists_the_software_device_and_says_why() {
    let inventory = run(&mut without_rdma("devices --json")).row();
    let devices = inventory["devices"].as_array().unwrap().iter();
    let abilities: Vec<_> =
        devices.map(|it| json!([it["ifname"], it["xrc"], it["multicast"]])).collect();
    assert_eq!(abilities, [json!(["shm", true, true]), json!(["tcp", true, false])]);
    assert_eq!(inventory["problems"][0]["kind"], "no-library");

    let outcome = run(&mut without_rdma("devices"));
    assert!(outcome.status == Some(0) && outcome.stderr[0].contains("absent.so"), "{outcome:?}");
    assert_eq!(outcome.stdout[0], "shm (transport shm)");
    assert_eq!(
        run(&mut without_rdma("devices --device tcp:1")).success()[0],
        "tcp (transport tcp)"
    );
}

#[test]
fn a_mistake_is_answered_with_what_would_be_right() {
    for (arguments, status, words) in [
        ("devices --device mlx9", 1, &["mlx9", "shm or tcp", "absent.so"][..]),
        ("devices --device shm:2", 1, &["no port 2", "use port 1"]),
        ("watch", 1, &["absent.so", "--pid"]),
        ("watch --pid 4294967295", 1, &["not running"]),
        ("res conn --pid 4294967295 -j", 1, &["not running"]),
        ("res mr purpose recieve", 2, &["send, receive"]),
        ("res qp state rst", 2, &["\"rst\"", "RTS"]),
        ("res conn waiting-for credit", 2, &["\"credit\"", "credits"]),
        ("res qps", 2, &["\"qps\"", "qp, cm_id"]),
        ("res qp lqpn", 2, &["\"lqpn\" has no value"]),
        ("res qp lqpn 7-5", 2, &["lqpn", "5-7"]),
        ("res cq rqpn 5", 2, &["\"rqpn\"", "cqn"]),
        ("res qp link mlx9/1", 1, &["mlx9", "shm"]),
        ("res qp link shm/2", 1, &["no port 2"]),
    ] {
        run(&mut without_rdma(arguments)).fails(status, words);
    }
    let mut devices = verbline("devices");
    run(devices.env("VERBLINE_GID_INDEX", "x")).fails(1, &["VERBLINE_GID_INDEX"]);
}

#[test]
fn a_reader_that_has_gone_is_no_failure() {
    let (server, _) = listen(&mut verbline("serve"));
    for arguments in ["devices -j", "res -j", &format!("watch --pid {}", server.id())] {
        let (_, writer) = io::pipe().unwrap();
        assert_eq!(run(verbline(arguments).stdout(writer)).status, Some(0), "{arguments}");
    }
}

#[test]
fn res_says_whom_each_queue_of_a_server_is_for() {
    let (server, address) = listen(&mut verbline("serve"));
    let _client = client(&address, &[QpKind::Rc, QpKind::Ud, QpKind::Xrc]);
    let own = format!("link shm pid {}", server.id());

    let qps = res(&format!("qp {own}"));
    let mut types: Vec<_> = qps.iter().map(|qp| qp["type"].as_str().unwrap()).collect();
    types.sort_unstable();
    assert_eq!(types, ["RC", "UD", "XRC_INI", "XRC_TGT"]);
    let [rc] = &res(&format!("show qp {own} type rc"))[..] else { panic!("{qps:?}") };
    let told = json!([rc["peer-name"], rc["worker"], rc["state"], rc["drain"], rc["port"]]);
    assert_eq!(told, json!([UNRULY_NAME, 0, "RTS", "active", 1]));
    assert!(["core", "rqpn", "sends", "send-depth", "credits"].iter().all(|it| rc[it].is_u64()));

    let lqpn = &rc["lqpn"];
    let [connection] = &res(&format!("conn {own} lqpn {lqpn}"))[..] else { panic!() };
    assert_eq!([&connection["peer"], &connection["messages-received"]], [&rc["peer"], &json!(1)]);
    assert_eq!(res(&format!("srq {own} lqpn {lqpn}"))[0]["serves"], "RC");

    let [summary] = &res(&own)[..] else { panic!() };
    for kind in ["qp", "cq", "srq", "mr", "pd", "ctx", "conn"] {
        let rows = res(&format!("{kind} {own}")).len();
        assert!(rows > 0 && summary[kind] == rows, "{rows} of {kind} against {summary}");
    }

    let table = run(&mut verbline(&format!("res qp {own} type rc -d"))).success();
    let column = |name| table[1][table[0].find(name).unwrap()..].split(' ').next().unwrap();
    assert_eq!([column("LQPN"), column("PEER-NAME")], [&lqpn.to_string(), r"left\u{202e}thgir"]);
}

#[test]
fn a_stopped_process_is_named_and_hides_no_other() {
    let [(stopped, _), (running, _)] = [(); 2].map(|()| listen(&mut verbline("serve")));
    signal(&stopped, Signal::STOP);
    eventually("it has stopped", || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", stopped.id())).unwrap();
        status.contains("(stopped)").then_some(())
    });
    let both = format!("res ctx dev shm pid {},{} -j", stopped.id(), running.id());
    let outcome = run(&mut verbline(&both));
    let rows: Vec<Value> = serde_json::from_str(&outcome.stdout[0]).unwrap();
    assert!(rows.len() == 1 && rows[0]["pid"] == running.id(), "{outcome:?}");
    assert!(outcome.stderr[0].contains(&format!("process {}", stopped.id())), "{outcome:?}");

    let unasked = run(&mut verbline(&format!("res cm_id pid {}", stopped.id())));
    assert!(unasked.status == Some(0) && unasked.stderr.is_empty(), "{unasked:?}");
}

#[test]
fn a_worker_that_is_not_polled_is_named() {
    let _unpolled = Worker::builder().inspect(true).build().unwrap();
    let pid = std::process::id();
    let outcome = run(&mut verbline(&format!("res qp pid {pid}")));
    let named = format!("worker 0 of process {pid} was not polled");
    assert!(outcome.status == Some(0) && outcome.stderr[0].contains(&named), "{outcome:?}");
}

#[test]
fn watch_tells_of_each_connection_at_once_and_ends_well() {
    let (server, address) = listen(&mut verbline("serve"));
    let start = |flags| watch(verbline(&format!("watch --pid {} {flags}", server.id())));
    let [counted, for_people, interrupted] = ["-j --count 3", "", ""].map(start);

    let (node, _peers) = client(&address, &[QpKind::Rc]);
    interrupted.await_a_result();
    signal(&interrupted, Signal::INT);
    interrupted.finish().success();

    node.shutdown(DEADLINE).wait();
    let events = counted.finish().rows();
    let told: Vec<_> = events.iter().map(|it| json!([it["event"], it["peer-name"]])).collect();
    for event in ["CONNECTED", "QP_LAST_WQE_REACHED", "CLOSED"] {
        assert!(told.contains(&json!([event, UNRULY_NAME])), "{events:?}");
    }
    assert!(humantime::parse_rfc3339(events[0]["time"].as_str().unwrap()).is_ok());

    drop(server);
    let line = &for_people.finish().success()[0];
    assert!(line.contains("CONNECTED") && line.contains(r"left\u{202e}thgir"), "{line}");
}

#[test]
fn watch_names_a_killed_peer_in_the_events_that_follow_its_death() {
    let (publisher, address) = listen(&mut verbline("pub news --wait-for 2"));
    let watcher = watch(verbline(&format!("watch --pid {} -j --count 3", publisher.id())));
    let mut subscribe = verbline(&format!("sub {address} news --transport shm"));
    let subscriber = Process::start(subscribe.env("VERBLINE_NAME", "doomed"));
    let open = || res(&format!("conn pid {} state open", publisher.id())).pop();
    eventually("it has connected", open);
    drop(subscriber);
    let events = watcher.finish().rows();
    assert!(events.iter().any(|it| it["event"] == "QP_LAST_WQE_REACHED"), "{events:?}");
    assert!(events.iter().all(|it| it["peer-name"] == "doomed"), "{events:?}");
}

#[test]
#[ignore = "needs root"]
fn another_user_is_not_taken_for_nobody_in_a_user_namespace() {
    let mut unmapped = Command::new("unshare");
    unmapped.args(["--user", env!("CARGO_BIN_EXE_verbline"), "serve"]).stderr(Stdio::piped());
    let (server, _) = listen(unmapped.stdout(Stdio::piped()));
    let name = eventually("its socket is listed", || {
        let table = String::from_utf8_lossy(&std::fs::read("/proc/net/unix").unwrap()).into_owned();
        let mut names = table.lines().filter_map(|row| Some(row.split_once(" @")?.1.to_owned()));
        names.find(|name| name.contains(&format!("/65534/{}/", server.id())))
    });
    let mut socket =
        UnixStream::connect_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    // It may have hung up already.
    let _ = socket.write_all(b"{\"version\":1,\"request\":\"snapshot\"}\n");
    let answer = socket.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(answer, Ok(0) | Err(io::ErrorKind::ConnectionReset)), "{answer:?}");
}
