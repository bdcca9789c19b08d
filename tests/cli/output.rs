//! What a run reports.

use std::fs::{self, File};

use serde_json::Value;

use crate::harness::{bench, command, run, scratch};

fn number(row: &Value, field: &str) -> f64 {
    row[field].as_f64().unwrap_or_else(|| panic!("no {field} in {row}"))
}

fn assert_close(left: f64, right: f64) {
    assert!((left / right - 1.0).abs() < 1e-6, "{left} is not {right}");
}

#[test]
fn latency_json_has_ordered_percentiles_of_half_a_round_trip() {
    let row = bench("latency --json --count 500 --poll event").row();
    for (field, value) in [("transport", "shm"), ("qp", "rc"), ("timing", "one-way")] {
        assert_eq!(row[field], value);
    }
    assert_eq!((number(&row, "size"), number(&row, "count")), (32.0, 500.0));
    let times = ["min_ns", "p50_ns", "p90_ns", "p99_ns", "p999_ns", "max_ns"];
    let times = times.map(|field| number(&row, field));
    assert!(times[0] > 0.0 && times.is_sorted(), "{row}");
    let round_trips = 2.0 * number(&row, "mean_ns") * 500.0 / 1e9;
    assert!(round_trips < 1.01 * number(&row, "seconds"), "{row}");
}

#[test]
fn rpc_reports_whole_round_trips_and_pubsub_halves() {
    for (test, timing, samples_per_trip) in [("rpc", "round-trip", 1.0), ("pubsub", "one-way", 2.0)]
    {
        let row = bench(&format!("{test} --json --count 2000 --poll event")).row();
        assert!(row["test"] == test && row["timing"] == timing && row["window"] == 1, "{row}");
        // One round trip starts when the last ends, so together they take the whole run.
        let round_trips = samples_per_trip * number(&row, "mean_ns") * 2000.0 / 1e9;
        assert!((0.6..1.01).contains(&(round_trips / number(&row, "seconds"))), "{row}");
    }
}

#[test]
fn the_table_shows_the_rate_of_overlapping_calls() {
    for (window, shown) in [(1, false), (8, true)] {
        let lines = bench(&format!("rpc --count 100 --poll event --window {window}")).success();
        assert!(lines[0].starts_with("RPC round trip"), "{lines:#?}");
        assert_eq!(lines[2].ends_with("rate") && lines[3].ends_with("/s"), shown, "{lines:#?}");
    }
}

#[test]
fn the_plot_has_the_setting_and_names_each_size() {
    let directory = scratch("plot");
    let arguments = "pubsub --size 8,4KiB --count 200 --poll event --plot out.svg";
    let lines = run(command(arguments).current_dir(&directory)).success();
    let svg = fs::read_to_string(directory.join("out.svg")).unwrap();
    assert!(svg.starts_with("<svg") && svg.trim_end().ends_with("</svg>"), "{svg}");
    for text in [&lines[0], "transport shm", "8 B", "4 KiB", "99%", "Latency by size", "p99.9"] {
        assert!(svg.contains(text), "no {text} in {svg}");
    }
}

#[test]
fn a_stream_is_plotted_by_size_and_names_its_transport() {
    let directory = scratch("stream-plot");
    let arguments = "bandwidth --size 4KiB,0,8 --count 50 --transport tcp --plot out.svg";
    run(command(arguments).current_dir(&directory)).success();
    let svg = fs::read_to_string(directory.join("out.svg")).unwrap();
    for text in ["transport tcp", "Bandwidth by size", "Message rate by size", "0 B", "4 KiB"] {
        assert!(svg.contains(text), "no {text} in {svg}");
    }
}

#[test]
fn stream_json_has_consistent_rates_and_no_percentiles() {
    let row = bench("bandwidth --json --count 20").row();
    assert_eq!(row["size"], 1 << 20);
    assert_close(number(&row, "messages_per_sec"), 20.0 / number(&row, "seconds"));
    assert_close(number(&row, "bytes_per_sec"), number(&row, "messages_per_sec") * 1_048_576.0);
    assert!(row.get("timing").is_none() && row.get("p50_ns").is_none(), "{row}");
}

#[test]
fn without_a_count_a_run_is_bounded_by_time() {
    for test in ["latency", "rate"] {
        let row = bench(&format!("{test} --json")).row();
        assert!(number(&row, "seconds") >= 1.0 && number(&row, "count") >= 1.0, "{row}");
    }
}

#[test]
fn the_table_names_the_transport_that_auto_chose_and_has_a_row_per_size() {
    let lines = bench("latency --size 8,4KiB --count 10 --qp ud").success();
    let [heading, _, columns, first, second] = &lines[..] else { panic!("{lines:#?}") };
    assert!(heading.contains("transport shm, qp ud"), "{heading}");
    assert!(columns.contains("p99.9"), "{columns}");
    assert!(first.trim().starts_with("8 B") && second.trim().starts_with("4 KiB"), "{lines:#?}");
}

#[test]
fn a_schedule_is_never_run_ahead_of() {
    for test in ["latency", "latency --window 4", "rate", "rpc", "pubsub"] {
        let row =
            bench(&format!("{test} --json --verify --rate 200 --count 40 --poll event")).row();
        assert_eq!(row["count"], 40);
        assert!(number(&row, "seconds") >= 0.2, "{row}");
    }
}

#[test]
fn on_a_schedule_a_delay_counts_against_every_message_behind_it() {
    // All are due at once. Timed from when they left, their round trips could not exceed the run.
    let row = bench("latency --json --rate 1000000000 --count 2000 --poll event").row();
    let round_trips = 2.0 * number(&row, "mean_ns") * 2000.0 / 1e9;
    assert!(round_trips > 2.0 * number(&row, "seconds"), "{row}");
}

#[test]
fn each_size_gets_an_hgrm_file_with_all_its_samples() {
    let directory = scratch("hgrm");
    let arguments = "latency --json --size 8,64 --count 50 --poll event --hgrm out.hgrm";
    let rows = run(command(arguments).current_dir(&directory)).rows();
    assert_eq!(rows.len(), 2);
    for row in rows {
        let text = fs::read_to_string(directory.join(format!("out.{}.hgrm", row["size"]))).unwrap();
        assert!(text.lines().any(|line| line.starts_with('#') && line.contains("transport shm")));
        let last = text.lines().rfind(|line| !line.starts_with('#')).unwrap();
        let last: Vec<f64> = last.split_whitespace().map(|cell| cell.parse().unwrap()).collect();
        assert_close(last[0] * 1e3, number(&row, "max_ns"));
        assert_eq!(last[1..], [1.0, 50.0]);
    }
}

#[test]
fn a_closed_stdout_ends_the_run_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    run(command("rate --size 1,2 --count 10").stdout(writer)).success();
}

#[test]
fn a_result_that_cannot_be_written_is_a_failure() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    run(command("rate --count 10").stdout(full)).fails(1, &["cannot print the result"]);
    bench("latency --hgrm /dev/null/out.hgrm").fails(1, &["cannot write /dev/null/out.hgrm"]);
    bench("rpc --plot /dev/null/out.svg").fails(1, &["cannot write /dev/null/out.svg"]);
}
