//! What `sub` prints of what `pub` reads.

use std::fs::File;
use std::io::Write;

use crate::harness::{DEADLINE, run, verbline};
use crate::tool::{QP_KINDS, Tool};

/// Several times what the pipes, the window and the backlog hold together.
const FLOOD: usize = 200_000;

fn numbered_lines(count: usize) -> Vec<u8> {
    (1..=count).flat_map(|number| format!("{number:031}\n").into_bytes()).collect()
}

fn numbers(output: &[u8]) -> Vec<usize> {
    str::from_utf8(output).unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

/// What the gaps add up to. Every line must be one.
fn missed(warnings: &[String]) -> usize {
    let count = |line: &String| {
        line.strip_prefix("verbline: gap: missed ")?.split(' ').next()?.parse::<usize>().ok()
    };
    warnings.iter().map(|line| count(line).expect(line)).sum()
}

#[test]
fn every_subscriber_gets_every_line_on_each_qp_kind() {
    let long = vec![b'x'; 1 << 20];
    let odd = b"\n\n\0\xff\r\n\nno newline";
    let input = [b"\n", &numbered_lines(FLOOD)[..], &long, odd].concat();
    let (mut publisher, address) = Tool::listen("pub news.eu --wait-for 3");
    publisher.feed(&input);
    let subscribers = QP_KINDS.into_iter().zip(["news.eu", "news.*", ">"]).map(|(qp, pattern)| {
        let mut subscriber = Tool::start(&format!("sub {address} {pattern} --qp {qp}"));
        (qp, subscriber.drain(), subscriber)
    });
    for (qp, output, subscriber) in subscribers.collect::<Vec<_>>() {
        subscriber.exit().success();
        let output = output.recv_timeout(DEADLINE).unwrap();
        assert!(output.strip_suffix(b"\n") == Some(&input), "{} bytes on {qp}", output.len());
    }
    assert_eq!(publisher.output(), b"");
}

#[test]
fn each_line_is_printed_before_the_next_is_written() {
    for (qp, poll) in QP_KINDS.into_iter().zip(["event", "adaptive", "busy"]) {
        let (mut publisher, address) =
            Tool::listen(&format!("pub news --wait-for 1 --poll {poll}"));
        let mut subscriber = Tool::start(&format!("sub {address} news --qp {qp} --poll {poll}"));
        let mut stdin = publisher.stdin();
        for (written, printed) in [("one\n", "one\n"), ("\ntw", "\n"), ("o\n", "two\n")] {
            stdin.write_all(written.as_bytes()).unwrap();
            subscriber.expect(printed);
        }
        drop(stdin);
        assert_eq!(subscriber.output(), b"");
        publisher.output();
    }
}

#[test]
fn empty_input_is_no_message_and_needs_no_subscriber() {
    assert_eq!(run(&mut verbline("pub news --listen 127.0.0.1:0")).status, Some(0));
    let (mut publisher, address) = Tool::listen("pub news --wait-for 1");
    publisher.feed(b"");
    assert_eq!(Tool::start(&format!("sub {address} news")).output(), b"");
    publisher.output();
}

#[test]
fn a_subscriber_leaves_at_its_count_and_the_publisher_goes_on() {
    for qp in QP_KINDS {
        let (mut publisher, address) = Tool::listen("pub news --wait-for 1");
        let fed = publisher.feed(&numbered_lines(FLOOD));
        let subscriber = Tool::start(&format!("sub {address} news --count 3 --qp {qp}"));
        assert_eq!(subscriber.output(), numbered_lines(3));
        fed.recv_timeout(DEADLINE).unwrap();
        publisher.output();
    }
}

#[test]
fn a_subscriber_that_may_lag_holds_nobody_up_and_accounts_for_every_message() {
    for (qp, lag) in QP_KINDS.into_iter().zip(["drop-oldest", "keep-latest", "drop-oldest"]) {
        let (mut publisher, address) = Tool::listen("pub news --wait-for 1");
        let subscriber = Tool::start(&format!("sub {address} news --lag {lag} --qp {qp}"));
        publisher.feed(&numbered_lines(FLOOD)).recv_timeout(DEADLINE).unwrap();
        let (outcome, output) = subscriber.finish();
        let numbers = numbers(&output);
        assert_eq!((outcome.status, numbers.last()), (Some(0), Some(&FLOOD)), "{outcome:?}");
        assert!(numbers.is_sorted_by(|a, b| a < b) && numbers.len() < FLOOD);
        assert_eq!(numbers.len() + missed(&outcome.stderr), FLOOD);
        publisher.output();
    }
}

#[test]
fn an_evicted_subscriber_prints_what_it_got_and_both_sides_fail() {
    let (mut publisher, address) = Tool::listen("pub news --wait-for 1");
    let subscriber = Tool::start(&format!("sub {address} news --lag evict"));
    publisher.feed(&numbered_lines(FLOOD)).recv_timeout(DEADLINE).unwrap();
    let (mut outcome, output) = subscriber.finish();
    assert!(output == numbered_lines(numbers(&output).len()));
    let gaps: Vec<_> = outcome.stderr.drain(..outcome.stderr.len() - 1).collect();
    assert!(missed(&gaps) > 0);
    outcome.fails(1, &["evicted", "--lag drop-oldest"]);
    assert!(publisher.next_warning().ends_with("the subscriber fell too far behind"));
    publisher.exit().fails(1, &["1 of the subscribers may lack messages"]);
}

#[test]
fn an_over_long_line_fails_the_publisher_after_the_lines_before_it() {
    let (mut publisher, address) = Tool::listen("pub news --wait-for 1");
    let subscriber = Tool::start(&format!("sub {address} news"));
    publisher.feed(&[b"one\n", &vec![b'x'; (64 << 20) + 1][..], b"\nthree\n"].concat());
    publisher.exit().fails(1, &["line 2 is longer than 64 MiB", "; "]);
    assert_eq!(subscriber.output(), b"one\n");
}

#[test]
fn input_that_has_no_lines_or_cannot_be_read_fails_the_publisher() {
    for (path, words) in [("/dev/zero", "line 1 is longer"), ("/", "cannot read stdin")] {
        let mut command = verbline("pub news --listen 127.0.0.1:0");
        let publisher = Tool::spawn(command.stdin(File::open(path).unwrap()));
        publisher.address();
        publisher.exit().fails(1, &[words]);
    }
}
