//! `serve` and `call`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;

use rustix::process::Signal;
use verbline::{CallId, Event, Worker};

use crate::harness::{DEADLINE, run, scratch, verbline};
use crate::tool::{QP_KINDS, Tool};

/// A server that has got a call from the tool, and has not answered it.
fn call_in_hand(options: &str) -> (Worker, CallId, Tool) {
    let mut server = Worker::builder().build().unwrap();
    server.serve("work").unwrap();
    let address = server.listen("127.0.0.1:0").unwrap();
    let caller = Tool::start(&format!("call {address} work hi {options}"));
    let mut received = None;
    while received.is_none() {
        assert!(server.wait(Some(DEADLINE), |_, event| {
            if let Event::Request { call, .. } = event {
                received = Some(call);
            }
        }));
    }
    (server, received.unwrap(), caller)
}

#[test]
fn stdin_comes_back_byte_for_byte_on_each_qp_kind() {
    let (_server, address) = Tool::listen("serve");
    let mut random = fastrand::Rng::with_seed(1);
    let large: Vec<_> = (0..3 << 20).map(|_| random.u8(..)).collect();
    for qp in QP_KINDS {
        for request in [&b""[..], b"line\n", b"\0\xff\r\n\n\xc3", &large] {
            let mut caller = Tool::start(&format!("call {address} echo --qp {qp}"));
            caller.feed(request);
            assert!(caller.output() == request, "{} bytes on {qp}", request.len());
        }
    }
}

#[test]
fn a_body_is_sent_as_it_is_and_stdin_is_left_alone() {
    let (_server, address) = Tool::listen("serve");
    for body in [&b"hello"[..], b"", b"-5", b"\xff\xfe\n"] {
        let mut command = verbline(&format!("call {address} echo"));
        command.arg(OsStr::from_bytes(body)).stdin(File::open("/dev/zero").unwrap());
        assert_eq!(Tool::spawn(&mut command).output(), body);
    }
}

#[test]
fn host_names_ipv6_and_each_poll_mode_work() {
    for (host, poll) in [("localhost", "event"), ("[::1]", "busy"), ("127.0.0.1", "adaptive")] {
        let server = Tool::start(&format!("serve --listen {host}:0 --poll {poll}"));
        let address = server.address();
        let (_, port) = address.rsplit_once(':').unwrap();
        let caller = Tool::start(&format!("call {host}:{port} echo hi --poll {poll}"));
        assert_eq!(caller.output(), b"hi");
        server.signal(Signal::TERM);
        assert_eq!(server.output(), b"");
    }
}

#[test]
fn a_server_with_a_key_answers_only_those_who_have_it() {
    let directory = scratch("serve-key");
    fs::write(directory.join("key"), [b'k'; 32]).unwrap();
    let start = |arguments: &str| Tool::spawn(verbline(arguments).current_dir(&directory));
    let server = start("serve --listen 127.0.0.1:0 --key-file key");
    let call = format!("call {} echo hi", server.address());
    start(&call).exit().fails(1, &["key"]);
    assert_eq!(start(&format!("{call} --key-file key")).output(), b"hi");
}

#[test]
fn an_unknown_method_and_a_taken_address_are_named() {
    let (_server, address) = Tool::listen("serve");
    run(&mut verbline(&format!("call {address} ecko hi"))).fails(1, &["no method \"ecko\"; "]);
    run(&mut verbline(&format!("serve --listen {address}"))).fails(1, &[&address, "; "]);
}

#[test]
fn endless_input_is_refused_at_the_limit() {
    let mut command = verbline("call 127.0.0.1:0 echo");
    run(command.stdin(File::open("/dev/zero").unwrap())).fails(1, &["longer than 1 GiB", "; "]);
}

#[test]
fn the_timeout_covers_connecting() {
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let arguments = format!("call {} echo hi --timeout 50ms", mute.local_addr().unwrap());
    let outcome = run(&mut verbline(&arguments));
    assert!(!outcome.fails(1, &["timed out after 50ms", "--timeout"]).contains("may have run"));
}

#[test]
fn a_handlers_failure_is_quoted_on_one_line() {
    let (mut server, call, caller) = call_in_hand("");
    server.reject(call, "out of\npaper").unwrap();
    let mut closed = false;
    while !closed {
        assert!(server.wait(Some(DEADLINE), |_, event| {
            closed |= matches!(event, Event::Closed { .. });
        }));
    }
    let (outcome, output) = caller.finish();
    outcome.fails(1, &[r"out of\npaper"]);
    assert_eq!(output, b"");
}

#[test]
fn a_call_that_is_cut_short_says_that_it_may_have_run() {
    let (server, _, caller) = call_in_hand("--qp ud");
    drop(server);
    caller.exit().fails(1, &["no reply", "may have run"]);

    let (_server, _, caller) = call_in_hand("");
    caller.signal(Signal::INT);
    caller.exit().fails(1, &["stopped by a signal", "may have run"]);
}

#[test]
fn a_closed_stdout_is_no_failure_but_a_full_one_is() {
    let (_server, address) = Tool::listen("serve");
    let mut command = verbline(&format!("call {address} echo hi"));
    let (_, writer) = std::io::pipe().unwrap();
    run(command.stdout(writer)).success();
    let full = File::options().write(true).open("/dev/full").unwrap();
    run(command.stdout(full)).fails(1, &["cannot write to stdout"]);
}
