//! How `pub` and `sub` end early: by a signal, a closed stdout or a lost peer.

use std::io::Write;
use std::process::ChildStdin;

use rustix::process::Signal;

use crate::tool::{QP_KINDS, Tool};

/// A publisher and a subscriber that have passed one line, and wait for the next.
fn quiet_pair(qp: &str) -> (Tool, ChildStdin, Tool) {
    let (mut publisher, address) = Tool::listen("pub news --wait-for 1");
    let mut subscriber = Tool::start(&format!("sub {address} news --qp {qp}"));
    let mut stdin = publisher.stdin();
    stdin.write_all(b"one\n").unwrap();
    subscriber.expect("one\n");
    (publisher, stdin, subscriber)
}

/// A publisher with endless input, and a subscriber whose output nobody reads any more.
fn flooded_pair() -> (Tool, Tool) {
    let (mut publisher, address) = Tool::listen("pub news --wait-for 1");
    let mut subscriber = Tool::start(&format!("sub {address} news"));
    publisher.feed_endlessly("again\n");
    subscriber.expect(&"again\n".repeat(100_000));
    (publisher, subscriber)
}

#[test]
fn a_signal_ends_a_listener_that_waits_for_its_first_peer() {
    for arguments in ["serve", "pub news --wait-for 1"] {
        for signal in [Signal::INT, Signal::TERM] {
            let (listener, _) = Tool::listen(arguments);
            listener.signal(signal);
            assert_eq!(listener.output(), b"");
        }
    }
}

#[test]
fn a_stopped_publisher_closes_cleanly() {
    for qp in QP_KINDS {
        let (publisher, _stdin, subscriber) = quiet_pair(qp);
        publisher.signal(Signal::TERM);
        publisher.output();
        assert_eq!(subscriber.output(), b"");
    }
}

#[test]
fn a_stopped_subscriber_closes_cleanly() {
    for qp in QP_KINDS {
        let (publisher, stdin, subscriber) = quiet_pair(qp);
        subscriber.signal(Signal::INT);
        assert_eq!(subscriber.output(), b"");
        drop(stdin);
        publisher.output();
    }
}

#[test]
fn a_signal_ends_a_subscriber_whose_stdout_is_full() {
    let (publisher, subscriber) = flooded_pair();
    subscriber.signal(Signal::TERM);
    subscriber.exit().success();
    publisher.signal(Signal::TERM);
    publisher.output();
}

#[test]
fn a_signal_ends_a_publisher_whose_subscriber_does_not_read() {
    let (publisher, subscriber) = flooded_pair();
    publisher.signal(Signal::INT);
    let published = publisher.exit();
    let (received, output) = subscriber.finish();
    assert!(output.chunks(6).all(|line| line == b"again\n"));
    // Whether its last lines still fitted is a race, but a loss is never silent.
    if received.status != Some(0) {
        received.fails(1, &["lost the publisher"]);
    }
    if received.status != Some(0) || published.status != Some(0) {
        published.fails(1, &["stopped before 1 of the subscribers"]);
    }
}

#[test]
fn a_closed_stdout_ends_a_subscriber_quietly_with_or_without_traffic() {
    let (_publisher, _stdin, idle) = quiet_pair("rc");
    let (_flooder, busy) = flooded_pair();
    for mut subscriber in [idle, busy] {
        subscriber.close_stdout();
        subscriber.exit().success();
    }
}

#[test]
fn a_killed_publisher_fails_its_subscriber() {
    for qp in QP_KINDS {
        let (publisher, _stdin, subscriber) = quiet_pair(qp);
        drop(publisher);
        subscriber.exit().fails(1, &["lost the publisher at 127.0.0.1:", "; "]);
    }
}

#[test]
fn a_killed_subscriber_is_reported_and_the_publisher_fails_at_its_end() {
    let (publisher, mut stdin, subscriber) = quiet_pair("rc");
    drop(subscriber);
    assert!(publisher.next_warning().starts_with("verbline: lost the subscriber at 127.0.0.1:"));
    stdin.write_all(b"two\n").unwrap();
    drop(stdin);
    publisher.exit().fails(1, &["1 of the subscribers may lack messages"]);
}
