//! `verbline doctor` on a host without RDMA, and against listeners that are right and wrong.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc::{self, TryRecvError};
use std::thread;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, getsockname, listen, socket_with};
use serde_json::Value;
use verbline::{Event, Node, SharedKey, Transport, Worker};

use crate::harness::{self, DEADLINE, run, scratch, verbline};
use crate::tool::QP_KINDS;

const KEY: &str = "correct horse battery staple";

struct Report(Vec<Value>);

/// As on a host that has no libibverbs.
fn doctor(arguments: &str) -> Command {
    let mut command = verbline(&format!("doctor {arguments}"));
    command.env("VERBLINE_LIBIBVERBS", "libibverbs-absent.so");
    command
}

fn examine(arguments: &str) -> Report {
    Report::of(&mut doctor(arguments))
}

impl Report {
    /// Checks what holds for every report: its fields, its remedies and the status.
    fn of(command: &mut Command) -> Self {
        let outcome = run(command.arg("--json"));
        let json: Value = serde_json::from_str(&outcome.stdout.concat()).unwrap();
        let findings = json["findings"].as_array().unwrap().clone();
        for finding in &findings {
            let fields: Vec<_> = finding.as_object().unwrap().keys().collect();
            assert_eq!(fields.len(), 6, "{finding}");
            let grave = finding["severity"] == "fault" || finding["severity"] == "warning";
            assert!(!grave || finding["remedy"].is_string(), "{finding}");
        }
        match findings.iter().find(|finding| finding["severity"] == "fault") {
            Some(fault) => _ = outcome.fails(1, &[fault["name"].as_str().unwrap()]),
            None => _ = outcome.success(),
        }
        Self(findings)
    }

    /// The finding that reads `severity check [subject] name`.
    #[track_caller]
    fn has(&self, wanted: &str) -> &Value {
        let found = self.0.iter().find(|finding| summary(finding) == wanted);
        found.unwrap_or_else(|| panic!("no {wanted:?} in {:#?}", self.0))
    }

    #[track_caller]
    fn ends_in(&self, wanted: &str) -> &Value {
        let last = self.0.last().unwrap();
        assert_eq!(summary(last), wanted, "{:#?}", self.0);
        last
    }
}

fn summary(finding: &Value) -> String {
    let words = ["severity", "check", "subject", "name"].map(|field| finding[field].as_str());
    words.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn assert_says(finding: &Value, field: &str, words: &str) {
    assert!(finding[field].as_str().unwrap().contains(words), "{finding}");
}

/// Something that answers a greeting with these bytes, and leaves.
fn impostor(answer: &'static [u8]) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        assert!(stream.read(&mut [0; 4096]).unwrap() > 0);
        stream.write_all(answer).unwrap();
    });
    address
}

#[test]
fn a_host_without_rdma_is_a_finding_and_its_other_transports_are_tested() {
    let report = examine("");
    // With an adapter, the library is all that keeps the host from using it.
    let has_adapter = fs::read_dir("/sys/class/infiniband").is_ok_and(|all| all.count() > 0);
    let severity = if has_adapter { "fault" } else { "note" };
    assert_says(report.has(&format!("{severity} library no-library")), "seen", "absent.so");
    report.has("note loopback rdma not-tested");
    for (transport, qp) in ["shm", "tcp"].into_iter().flat_map(|it| QP_KINDS.map(|qp| (it, qp))) {
        report.has(&format!("ok loopback {transport} {qp} ok"));
    }
    let faults = report.0.iter().filter(|finding| finding["severity"] == "fault");
    assert_eq!(faults.count(), usize::from(has_adapter));
}

#[test]
fn rdma_that_is_asked_for_and_missing_is_a_fault_with_its_remedy_in_the_table() {
    let outcome = run(&mut doctor("--transport rdma"));
    outcome.fails(1, &["library (no-library)"]);
    let row = outcome.stdout.iter().position(|row| row.starts_with("fault ")).unwrap();
    assert!(outcome.stdout[row].contains("no-library: cannot load"), "{outcome:#?}");
    assert_eq!(outcome.stdout[row + 1].trim(), "remedy: correct or unset VERBLINE_LIBIBVERBS");
}

#[test]
fn every_bad_setting_is_named_and_the_good_ones_still_apply() {
    let variables =
        [("VERBLINE_POLL", "often"), ("VERBLINE_KEY", "secret"), ("VERBLINE_TRANSPORT", "shm")];
    let report = Report::of(doctor("").envs(variables));
    assert_says(report.has("fault settings VERBLINE_POLL bad-setting"), "remedy", "adaptive");
    let misnamed = report.has("fault settings VERBLINE_KEY bad-setting").to_string();
    assert!(misnamed.contains("VERBLINE_KEY_FILE") && !misnamed.contains("secret"), "{misnamed}");
    report.ends_in("ok loopback shm xrc ok");
}

#[test]
fn the_loopback_tests_keep_off_a_running_services_data_port() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    examine(&format!("--transport tcp --data-port {port}")).has("ok loopback tcp rc ok");
}

#[test]
fn a_listener_that_serves_nothing_sees_only_a_connection_open_and_close() {
    let mut worker = Worker::builder().build().unwrap();
    let address = worker.listen("127.0.0.1:0").unwrap();
    let ((sender, events), (_running, stop)) = (mpsc::channel(), mpsc::channel::<()>());
    thread::spawn(move || {
        while stop.try_recv() == Err(TryRecvError::Empty) {
            worker.wait(Some(Duration::from_millis(50)), |_, event| {
                _ = sender.send(match event {
                    Event::Connected { .. } => "connected".to_owned(),
                    Event::Closed { error: None, .. } => "closed".to_owned(),
                    other => format!("{other:?}"),
                });
            });
        }
    });
    for (transport, qp) in ["shm", "tcp"].into_iter().flat_map(|it| QP_KINDS.map(|qp| (it, qp))) {
        let report = examine(&format!("{address} --transport {transport} --qp {qp}"));
        report.ends_in(&format!("ok full-packets {transport} {qp} ok"));
        assert_eq!(
            [(); 2].map(|()| events.recv_timeout(DEADLINE).unwrap()),
            ["connected", "closed"]
        );
    }
}

#[test]
fn a_benchmarks_listener_still_waits_for_its_client() {
    let (listener, address) = harness::listen(&mut harness::command("rate --poll event"));
    examine(&address).ends_in("ok full-packets shm rc ok");
    harness::bench(&format!("rate --poll event --count 10 --connect {address}")).success();
    listener.finish().success();
}

#[test]
fn each_transport_that_is_passed_over_is_explained() {
    let node = Node::builder().transport(Transport::Tcp).listen("127.0.0.1:0").start().unwrap();
    let address = node.local_addr().unwrap();
    let report = examine(&format!("localhost:{}", address.port()));
    report.has("note transport shm not-offered");
    assert_says(report.has("note transport rdma unavailable-here"), "seen", "absent.so");
    report.ends_in("ok full-packets tcp rc ok");
    examine(&format!("{address} --transport shm")).ends_in("fault transport shm not-offered");
}

#[test]
fn a_forwarder_that_leaves_out_the_data_port_is_named() {
    let node = Node::builder().listen("127.0.0.1:0").start().unwrap();
    let (target, forwarder) =
        (node.local_addr().unwrap(), TcpListener::bind("127.0.0.2:0").unwrap());
    let address = forwarder.local_addr().unwrap();
    thread::spawn(move || {
        for client in forwarder.incoming().take(2) {
            let ends = [client.unwrap(), TcpStream::connect(target).unwrap()];
            for [mut from, mut to] in
                [[0, 1], [1, 0]].map(|it| it.map(|end| ends[end].try_clone().unwrap()))
            {
                thread::spawn(move || io::copy(&mut from, &mut to));
            }
        }
    });
    let report = examine(&format!("{address} --transport tcp"));
    assert_says(
        report.ends_in("fault first-packet tcp rc data-port-blocked"),
        "remedy",
        "data port",
    );
}

#[test]
fn a_limit_that_keeps_packets_small_is_not_taken_for_a_narrow_path() {
    let node = Node::builder().max_message_len(500).listen("127.0.0.1:0").start().unwrap();
    examine(&node.local_addr().unwrap().to_string()).ends_in("note full-packets shm rc not-tested");
}

#[test]
fn each_way_for_keys_to_differ_has_its_own_name() {
    let directory = scratch("doctor-keys");
    fs::write(directory.join("right"), KEY).unwrap();
    fs::write(directory.join("wrong"), KEY.to_uppercase()).unwrap();
    let open = Node::builder().listen("127.0.0.1:0");
    let keyed = Node::builder().listen("127.0.0.1:0").key(SharedKey::new(KEY).unwrap());
    let [open, keyed] = [open, keyed].map(|builder| builder.start().unwrap());
    for (node, option, verdict) in [
        (&keyed, "--key-file right", "ok full-packets shm rc ok"),
        (&keyed, "--key-file wrong", "fault key wrong-key"),
        (&keyed, "", "fault key key-missing"),
        (&open, "--key-file right", "fault key key-unused"),
    ] {
        let mut command = doctor(&format!("{} {option}", node.local_addr().unwrap()));
        Report::of(command.current_dir(&directory)).ends_in(verdict);
    }
}

#[test]
fn a_listeners_refusal_is_quoted_and_stays_text() {
    let builder = Node::builder().admit(|peer| match peer.name.as_deref() {
        Some("audit") => Ok(()),
        _ => Err("only audit\nok \x1b[2J".into()),
    });
    let node = builder.listen("127.0.0.1:0").start().unwrap();
    let address = node.local_addr().unwrap().to_string();
    examine(&address).ends_in("fault admission not-admitted");
    let table = run(&mut doctor(&address)).stdout;
    assert!(table.iter().any(|row| row.ends_with(r"only audit\nok \u{1b}[2J")), "{table:#?}");
    Report::of(doctor(&address).env("VERBLINE_NAME", "audit")).ends_in("ok full-packets shm rc ok");
}

#[test]
fn what_is_not_a_node_of_our_version_fails_the_handshake() {
    for (answer, name) in [
        (&b"HTTP/1.1 400 Bad Request\r\n\r\n"[..], "not-verbline"),
        (b"VERBLINE\x02\x00\x63\x64", "version-mismatch"),
        (b"", "handshake-broken"),
    ] {
        examine(&impostor(answer).to_string()).ends_in(&format!("fault handshake {name}"));
    }
}

#[test]
fn a_port_that_refuses_stays_silent_or_drops_is_told_apart() {
    let port =
        socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
    bind(&port, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let address = SocketAddr::try_from(getsockname(&port).unwrap()).unwrap();
    examine(&address.to_string()).ends_in("fault connect no-listener");

    listen(&port, 0).unwrap();
    examine(&format!("{address} --timeout 1s")).ends_in("fault handshake handshake-timeout");

    // A full backlog drops connections as a firewall does.
    let connect = || TcpStream::connect_timeout(&address, Duration::from_millis(200)).ok();
    let _backlog: Vec<_> = std::iter::from_fn(connect).take(16).collect();
    examine(&format!("{address} --timeout 200ms")).ends_in("fault connect connect-timeout");
}

#[test]
fn a_worker_that_is_not_polled_is_not_taken_for_a_firewall() {
    let mut worker = Worker::builder().build().unwrap();
    let address = worker.listen("127.0.0.1:0").unwrap();
    examine(&format!("{address} --timeout 3s")).ends_in("fault transport shm rc not-polled");
}

#[test]
fn a_name_that_cannot_exist_fails_the_lookup_and_a_malformed_address_is_bad_usage() {
    // No name server is asked about a name with an empty label.
    examine("no..such.invalid:7471").ends_in("fault resolve unknown-host");
    run(&mut doctor("::1:7471")).fails(2, &["[::1]:port"]);
}
