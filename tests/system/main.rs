//! Whole systems in the simulator: `Worker`s and `Node`s use every API on every kind of QP, while
//! networks, devices and processes fail.
//!
//! | Variable | Effect |
//! | --- | --- |
//! | `VERBLINE_SEEDS=0..20000` | runs that range, in place of the first 200 |
//! | `VERBLINE_SEED=7` | runs that seed alone, and tells its story |

mod calm;
mod chance;
mod hosts;
mod ledger;
mod node;
mod payload;
mod storm;
mod tally;
mod worker;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;

use verbline::{QpKind, sim};

use tally::Tally;
use world::World;

const KINDS: [QpKind; 3] = [QpKind::Rc, QpKind::Ud, QpKind::Xrc];
/// Enough for everything to happen.
const USUAL_SEEDS: Range<u64> = 0..200;

/// What the runs must have seen, beside every action and mishap.
const SIGHTS: [(&str, &[&str]); 19] = [
    ("worker connected: ", &["rc", "ud", "xrc"]),
    ("node connected: ", &["rc", "ud", "xrc"]),
    ("message arrived: ", &["short", "fragmented", "long"]),
    ("request arrived: ", &["short", "fragmented", "long"]),
    ("reply arrived: ", &["short", "fragmented", "long"]),
    ("stream message arrived: ", &["short", "fragmented", "long"]),
    ("publication arrived: ", &["Wait", "DropOldest", "KeepLatest", "Evict", "multicast"]),
    ("lagging: ", &["Wait", "DropOldest", "KeepLatest", "Evict"]),
    ("gap: ", &["DropOldest", "KeepLatest", "eviction", "multicast", "an interruption"]),
    ("subscription ", &["resumed", "restarted", "failed: Evicted"]),
    ("batch ", &["succeeded: Read", "succeeded: Write", "failed: TimedOut"]),
    ("call's outcome: ", &["NotSent", "Refused", "Unknown", "Failed"]),
    ("call failed: ", &["Cancelled", "Overloaded", "TimedOut"]),
    ("connection failed: ", &["Aborted", "PeerLost", "PeerSilent", "Stalled", "Transport"]),
    ("RDMA ", &["READs", "WRITEs"]),
    ("", &["connection was full", "stream was full", "topic was full"]),
    ("", &["connection closed cleanly", "stream ended well", "request cancelled"]),
    ("", &["retransmissions", "flushed sends", "stray packets", "messages lost, as reported"]),
    (
        "",
        &[
            "datagram arrived",
            "binding failed: Transport",
            "device event shown",
            "restart on the same adapter",
        ],
    ),
];

/// What a handler panics with on request.
struct Deliberate;

/// Returns what happened, and a digest of every packet.
fn run(seed: u64, narrates: bool) -> (Tally, u64) {
    let mut world = World::new(seed, narrates);
    world.storm();
    world.heal();
    world.settle();
    world.greet();
    world.close();
    world.switch_off();
    let mut ledger = world.book.lock();

    ledger.tally.add("steps", world.steps);
    (std::mem::take(&mut ledger.tally), world.simulation.trace())
}

fn seeds() -> Vec<u64> {
    let range = std::env::var("VERBLINE_SEEDS").map_or(USUAL_SEEDS, |text| {
        let ends = text.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
        ends.filter(|ends| !ends.is_empty()).expect("VERBLINE_SEEDS is a range such as 0..20000")
    });
    sim::seeds(range).collect()
}

#[test]
fn whatever_fails_everything_ends_once_in_order_and_intact_and_nothing_is_left() {
    let (seeds, mut tally, mut failed) = (seeds(), Tally::default(), Vec::new());
    for &seed in &seeds {
        match catch_unwind(|| run(seed, seeds.len() == 1)) {
            Ok((of_run, _)) => tally.merge(of_run),
            Err(_) => failed.push(seed),
        }
    }
    println!("{tally}{} of {} seeds passed", seeds.len() - failed.len(), seeds.len());
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    if seeds.len() >= USUAL_SEEDS.count() {
        let mishaps = storm::TROUBLES.iter().chain(&storm::ALWAYS);
        let missing: Vec<_> = SIGHTS
            .iter()
            .flat_map(|(start, ends)| ends.iter().map(move |end| format!("{start}{end}")))
            .chain(worker::ACTIONS.map(|(_, action)| format!("worker: {action:?}")))
            .chain(node::ACTIONS.map(|(_, action)| format!("node: {action:?}")))
            .chain(mishaps.map(|(_, mishap)| format!("mishap: {mishap:?}")))
            .filter(|sight| !tally.has(sight))
            .collect();
        assert!(missing.is_empty(), "these never happened: {missing:?}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in sim::seeds(0..5) {
        assert!(run(seed, false) == run(seed, false), "seed {seed} ran in two ways");
    }
}
