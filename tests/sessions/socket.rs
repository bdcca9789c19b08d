//! The local socket's limits, against clients and names that these tests make.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::process::Uid;
use serde_json::Value;
use verbline::{ErrorKind, Worker, inspect};

use crate::inspection::{inspectable, polling, take_turn};
use crate::{PATIENCE, eventually};

const SNAPSHOT: &str = "{\"version\":1,\"request\":\"snapshot\",\"later\":[]}\n";
const WATCH: &str = "{\"version\":1,\"request\":\"watch\"}\n";

fn name_of(worker: &Worker) -> String {
    let (node, mut name) = (worker.node_id().to_string(), None);
    eventually("it is listed", || {
        let table = std::fs::read("/proc/net/unix").unwrap();
        let table = String::from_utf8_lossy(&table);
        let row = table.lines().find(|row| row.ends_with(&node));
        name = row.and_then(|row| Some(row.split_once(" @")?.1.to_owned()));
        name.is_some()
    });
    name.unwrap()
}

fn address(name: &str) -> SocketAddr {
    SocketAddr::from_abstract_name(name).unwrap()
}

fn visit(name: &str, request: &str) -> BufReader<UnixStream> {
    let mut socket = UnixStream::connect_addr(&address(name)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    // It may have been turned away already.
    let _ = socket.write_all(request.as_bytes());
    BufReader::new(socket)
}

/// `Null` if the socket was closed without one.
fn answer(visitor: &mut BufReader<UnixStream>) -> Value {
    let mut line = String::new();
    let _ = visitor.read_line(&mut line);
    serde_json::from_str(&line).unwrap_or_default()
}

/// A name that the process's own socket could have, once that has gone.
fn vacated_name() -> String {
    name_of(&inspectable("gone").build().unwrap()) + "0"
}

#[test]
fn a_node_is_open_only_if_asked_and_only_while_it_lives() {
    let (_turn, pid) = (take_turn(), std::process::id());
    let is_listed = || inspect::processes().unwrap().iter().any(|process| process.pid == pid);
    let _closed = crate::worker();
    // A child that another test is starting may hold a copy for a moment.
    eventually("none is open", || !is_listed());
    let open = inspectable("open").build().unwrap();
    assert!(is_listed());
    drop(open);
    eventually("it has gone", || !is_listed());
    let error = inspect::snapshot(pid).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unavailable && error.to_string().contains("VERBLINE_INSPECT")
    );
}

#[test]
fn a_bad_request_is_told_why_and_a_later_releases_fields_are_ignored() {
    let _turn = take_turn();
    let mut worker = inspectable("node").build().unwrap();
    let name = name_of(&worker);
    let cases = [
        ("hello\n", "malformed"),
        (&"x".repeat(5000), "4096 bytes"),
        ("{\"version\":2,\"request\":\"snapshot\"}\n", "version 1, not 2"),
        ("{\"version\":1,\"request\":\"close\"}\n", "only `snapshot` and `watch`"),
    ];
    for (request, complaint) in cases {
        let answer = answer(&mut visit(&name, request));
        assert!(answer["error"].as_str().unwrap().contains(complaint), "{answer}");
    }
    let answer = polling(&mut [&mut worker], || answer(&mut visit(&name, SNAPSHOT)));
    assert_eq!(answer["snapshot"]["metrics"]["name"], "node");
}

#[test]
fn clients_are_limited_and_a_silent_one_loses_its_place() {
    let (_turn, pid) = (take_turn(), std::process::id());
    let mut worker = inspectable("node").build().unwrap();
    let name = name_of(&worker);
    let mut watchers: Vec<_> = (0..16).map(|_| inspect::watch(pid).unwrap()).collect();
    let refusal = inspect::watch(pid).unwrap_err();
    assert!(refusal.kind() == ErrorKind::Refused && refusal.to_string().contains("watchers"));
    let silent: Vec<_> = (0..16).map(|_| visit(&name, "{")).collect();
    assert!(inspect::snapshot(pid).unwrap_err().to_string().contains("limit of 32 clients"));
    for mut visitor in silent {
        assert_eq!(visitor.read(&mut [0]).unwrap(), 0);
    }
    polling(&mut [&mut worker], || inspect::snapshot(pid)).unwrap();
    watchers.pop();
    eventually("a watcher's place is free", || answer(&mut visit(&name, WATCH))["error"].is_null());
}

#[test]
fn an_answer_from_a_later_release_is_read_as_far_as_it_is_known() {
    let (_turn, pid) = (take_turn(), std::process::id());
    let listener = UnixListener::bind_addr(&address(&vacated_name())).unwrap();
    let exchange = |reply: &str| {
        std::thread::scope(|scope| {
            let client = scope.spawn(|| inspect::snapshot(pid));
            writeln!(listener.accept().unwrap().0, "{reply}").unwrap();
            client.join().unwrap()
        })
    };
    let later = r#"{"version":1,"snapshot":{"mws":[],"qps":[{"lqpn":7,"phase":"new","x":1}]}}"#;
    let qp = exchange(later).unwrap().nodes.remove(0).qps.remove(0);
    assert_eq!((qp.lqpn, qp.phase), (7, inspect::QpPhase::Unknown));
    let error = exchange(r#"{"version":2,"snapshot":[]}"#).unwrap_err();
    assert!(error.to_string().contains("version 2"), "{error}");
    assert_eq!(exchange("[[").unwrap_err().kind(), ErrorKind::Protocol);
}

#[test]
#[ignore = "needs root"]
fn neither_side_talks_to_another_user() {
    let _turn = take_turn();
    fn as_nobody<T: Send>(job: impl FnOnce() -> T + Send) -> T {
        let become_nobody = || rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
        std::thread::scope(|scope| scope.spawn(|| (become_nobody(), job()).1).join().unwrap())
    }
    let name = vacated_name();
    let squatter = as_nobody(|| UnixListener::bind_addr(&address(&name)).unwrap());
    assert_eq!(inspect::snapshot(std::process::id()).unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(squatter.accept().unwrap().0.read(&mut [0]).unwrap(), 0, "it was sent a request");

    let worker = inspectable("node").build().unwrap();
    let name = name_of(&worker);
    assert_eq!(as_nobody(|| answer(&mut visit(&name, WATCH))), Value::Null);
    assert_eq!(answer(&mut visit(&name, WATCH))["version"], 1);
    let error = as_nobody(|| inspect::snapshot(std::process::id())).unwrap_err();
    assert!(error.to_string().contains("run as user 0"), "{error}");
}
