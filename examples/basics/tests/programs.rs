//! Runs each program as a reader would, and looks for its conclusion.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

#[track_caller]
fn assert_prints(command: &mut Command, expected: &[&str]) {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{}\n{stdout}{stderr}", output.status);
    for words in expected {
        assert!(stdout.contains(words), "no {words:?} in:\n{stdout}");
    }
}

#[test]
fn kv_cache_verifies_its_pages_and_revokes_its_grants() {
    let mut program = Command::new(env!("CARGO_BIN_EXE_kv-cache"));
    assert_prints(&mut program, &["revoked 24 grants", "verified 24 pages"]);
}

#[test]
fn market_data_recovers_from_a_gap_and_ends_with_equal_books() {
    let mut program = Command::new(env!("CARGO_BIN_EXE_market-data"));
    assert_prints(&mut program, &["dashboard: missed", "all 4 books equal"]);
}

#[test]
fn xrc_echo_reaches_every_server_worker_through_one_qp() {
    let mut program = Command::new(env!("CARGO_BIN_EXE_xrc-echo"));
    assert_prints(&mut program, &["connections share 1 QP", "every echo matched"]);
}

#[test]
fn worker_rpc_gets_its_reply_its_stream_and_its_price() {
    let mut program = Command::new(env!("CARGO_BIN_EXE_worker-rpc"));
    assert_prints(&mut program, &["echo: hi", "count: three", "count is done", "prices.eur: 1.09"]);
}

#[test]
fn datagrams_answers_another_process() {
    struct KillOnDrop(Child);

    impl Drop for KillOnDrop {
        fn drop(&mut self) {
            let _ = self.0.kill();
            let _ = self.0.wait();
        }
    }

    let program = || Command::new(env!("CARGO_BIN_EXE_datagrams"));
    let mut answerer =
        KillOnDrop(program().args(["answer", "shm"]).stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(answerer.0.stdout.take().unwrap()).lines();
    let address = lines.next().expect("it prints its address").unwrap();
    assert_prints(program().args(["ask", &address]), &[&format!("{address} says you are shm/")]);
}
