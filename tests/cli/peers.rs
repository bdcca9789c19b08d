//! The two processes: finding each other, sharing cores, and ending together.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};
use verbline::{Event, Worker};

use crate::harness::{DEADLINE, Process, bench, command, eventually, listen, run, scratch};

/// A client that has printed one result and has minutes of work left.
fn running_client(options: &str) -> Process {
    let sizes = ["32"; 600].join(",");
    let client = Process::start(&mut command(&format!("rate --json --size {sizes} {options}")));
    client.await_a_result();
    client
}

/// The state and the parent of a process that exists.
fn status(pid: u32) -> Option<(String, u32)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.into(), fields.next()?.parse().ok()?))
}

fn child_of(parent: &Process) -> u32 {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let mut pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.find(|&pid| status(pid).is_some_and(|(_, of)| of == parent.id())).unwrap()
}

#[test]
fn a_listener_runs_its_clients_test_and_then_exits() {
    let (listener, address) = listen(&mut command("bandwidth --poll event"));
    let options = "--json --verify --size 0,100 --count 50 --qp ud --poll adaptive";
    let rows = bench(&format!("latency {options} --connect {address}")).rows();
    assert_eq!(rows.len(), 2);
    assert!(rows.iter().all(|row| row["timing"] == "one-way" && row["qp"] == "ud"), "{rows:?}");
    assert!(listener.finish().success().is_empty());
}

#[test]
fn a_listener_with_a_key_turns_away_the_wrong_one_and_serves_the_right_one() {
    let directory = scratch("keys");
    fs::write(directory.join("right"), [b'r'; 32]).unwrap();
    fs::write(directory.join("wrong"), [b'w'; 32]).unwrap();
    let (listener, address) = listen(command("rate --key-file right").current_dir(&directory));
    let connect = |key| {
        let arguments = format!("rate --json --count 10 --connect {address} --key-file {key}");
        run(command(&arguments).current_dir(&directory))
    };
    connect("wrong").fails(1, &["key"]);
    assert_eq!(connect("right").row()["count"], 10);
    listener.finish().success();
}

#[test]
fn idle_connections_stay_open_beside_the_measured_one() {
    for qp in ["rc", "ud", "xrc"] {
        let options = "--json --verify --count 100 --poll adaptive --connections 150";
        assert_eq!(bench(&format!("latency {options} --qp {qp}")).row()["connections"], 150);
    }
}

#[test]
fn two_processes_on_one_core_sleep_instead_of_spinning() {
    let core = core_affinity::get_core_ids().unwrap()[0].id;
    let row = bench(&format!("latency --json --count 1000 --cores {core}")).row();
    assert_eq!(row["poll"], "event");
    let row = bench(&format!("latency --json --cores {core} --poll busy")).row();
    assert_eq!(row["poll"], "busy");
}

#[test]
fn a_killed_listener_fails_its_client() {
    let (listener, address) = listen(&mut command("rate"));
    let client = running_client(&format!("--connect {address}"));
    drop(listener);
    client.finish().fails(1, &[]);
}

#[test]
fn a_killed_client_fails_its_listener() {
    let (listener, address) = listen(&mut command("rate"));
    drop(running_client(&format!("--connect {address}")));
    listener.finish().fails(1, &[]);
}

#[test]
fn a_killed_peer_process_is_named_as_the_cause() {
    let client = running_client("");
    kill_process(Pid::from_raw(child_of(&client) as i32).unwrap(), Signal::KILL).unwrap();
    client.finish().fails(1, &["the peer process was killed", "SIGKILL"]);
}

#[test]
fn even_a_stopped_peer_process_ends_with_a_killed_client() {
    let client = running_client("");
    let peer = child_of(&client);
    // Stopped, it cannot notice the lost connection and leave by itself.
    kill_process(Pid::from_raw(peer as i32).unwrap(), Signal::STOP).unwrap();
    drop(client);
    eventually("the peer ends", || {
        status(peer).is_none_or(|(state, _)| state == "Z").then_some(())
    });
}

#[test]
fn a_listener_refuses_a_client_that_talks_nonsense() {
    // Not a message; a plan for messages of 32 GiB; an answer to no question.
    let cases: [(&[u8], _); 3] = [
        (b"hello", "unexpected message"),
        (&[2, 0x80, 0x80, 0x80, 0x80, 0x80, 1, 0, 1], "the limit is 1 GiB"),
        (&[3], "out of turn"),
    ];
    for (message, complaint) in cases {
        let (listener, address) = listen(&mut command("rate --poll event"));
        let mut worker = Worker::builder().build().unwrap();
        let connection = worker.connect(address).unwrap();
        worker.send(connection, message).unwrap();
        let mut closed = false;
        while !closed {
            assert!(worker.wait(Some(DEADLINE), |_, event| {
                closed |= matches!(event, Event::Closed { .. });
            }));
        }
        listener.finish().fails(1, &[complaint]);
    }
}
