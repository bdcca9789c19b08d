//! Every byte arrives, in order, at each size where the way that a message travels changes.

use crate::harness::bench;

/// The largest message that is inline on shm (UD, then RC and XRC), inline on a NIC (likewise), one
/// UD packet, one RC or XRC packet, and within the send backlog.
const THRESHOLDS: [u64; 7] = [32, 44, 164, 176, 4072, 8244, 262_144];
/// Messages from here up are sent in smaller numbers.
const LARGE: u64 = 100_000;

fn verify(options: &str, small_count: u64, large_count: u64) {
    let around = THRESHOLDS.into_iter().flat_map(|size| [size - 1, size, size + 1]);
    let sizes = [0, 1].into_iter().chain(around).chain([1 << 20]);
    let (small, large): (Vec<_>, Vec<_>) = sizes.partition(|&size| size < LARGE);
    for (sizes, count) in [(small, small_count), (large, large_count)] {
        let list = sizes.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
        let rows = bench(&format!(
            "{options} --transport shm --verify --json --size {list} --count {count}"
        ))
        .rows();
        assert_eq!(rows.len(), sizes.len());
        for (row, size) in rows.iter().zip(sizes) {
            assert_eq!(row["size"], size);
            assert_eq!(row["count"], count);
            assert_eq!(row["verified"], true);
            assert_eq!(row["transport"], "shm");
            for name in ["qp", "poll"] {
                let used = format!("--{name} {}", row[name].as_str().unwrap());
                assert!(options.contains(&used), "{row}");
            }
        }
    }
}

macro_rules! on_each_qp_kind {
    ($($qp:ident),*) => {$(
        mod $qp {
            fn verify(options: &str, small_count: u64, large_count: u64) {
                let options = format!("{options} --qp {}", stringify!($qp));
                super::verify(&options, small_count, large_count);
            }

            #[test]
            fn a_stream_is_intact_with_busy_polling() {
                verify("rate --poll busy", 2000, 20);
            }

            #[test]
            fn a_stream_is_intact_with_adaptive_polling() {
                verify("rate --poll adaptive", 2000, 20);
            }

            #[test]
            fn a_stream_is_intact_with_event_polling() {
                verify("rate --poll event", 2000, 20);
            }

            #[test]
            fn an_unpacked_stream_in_a_window_is_intact() {
                verify("rate --poll adaptive --no-packing --window 75", 300, 4);
            }

            #[test]
            fn overlapping_ping_pongs_are_intact() {
                verify("latency --poll adaptive --window 5", 40, 8);
            }

            #[test]
            fn overlapping_calls_are_intact() {
                verify("rpc --poll adaptive --window 5", 40, 8);
            }

            #[test]
            fn overlapping_publications_are_intact() {
                verify("pubsub --poll event --window 5", 40, 8);
            }
        }
    )*};
}

on_each_qp_kind!(rc, ud, xrc);

#[test]
fn a_window_wider_than_flow_control_allows_is_intact() {
    for test in ["rpc", "pubsub"] {
        let options = "--json --verify --window 4096 --size 4KiB --count 10000 --connections 2";
        assert_eq!(bench(&format!("{test} {options}")).row()["count"], 10_000);
    }
}
