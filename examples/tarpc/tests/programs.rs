//! Runs the example and the benchmark as a user would.

use std::process::Command;

fn stdout(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_service_gives_the_same_answer_on_both() {
    assert_eq!(
        stdout(env!("CARGO_BIN_EXE_example-tarpc"), &[]),
        "on TCP, 500 calls add up to 125250\non Verbline, 500 calls add up to 125250\n"
    );
}

#[test]
fn the_benchmark_measures_every_contender_at_both_windows() {
    let lines =
        stdout(env!("CARGO_BIN_EXE_versus"), &["--rounds", "1", "--millis", "20", "--json"]);
    let rows = lines.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let cases = rows.map(|row| {
        assert!(row["p50_ns"].as_f64() > Some(0.0) && row["messages_per_sec"].as_f64() > Some(0.0));
        format!("{} {} {}", row["rpc"], row["transport"], row["window"]).replace('"', "")
    });
    let contenders = ["tarpc tcp", "verbline shm", "verbline tcp", "tarpc verbline-shm"];
    let expected = [1, 64].map(|window| contenders.map(|name| format!("{name} {window}")));
    assert_eq!(cases.collect::<Vec<_>>(), expected.as_flattened());
}
