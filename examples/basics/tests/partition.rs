//! Testing a system of your own on the simulated network: a ledger, and a client that retries.
//!
//! A partition that falls between a deposit and its reply leaves the client unsure, so it sends the
//! deposit again. That window is microseconds wide. On a virtual clock a test can aim at it, sit
//! through the timeouts for free, and replay what it finds.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use verbline::sim::{self, Simulation};
use verbline::{Error, Node, Outcome, Peer};

const ADDRESS: &str = "127.0.0.1:7471";
const DEPOSITS: u64 = 20;
const SEEDS: std::ops::Range<u64> = 0..8;
/// Longer than `peer_timeout`, so each side gives the other up.
const OUTAGE: Duration = Duration::from_secs(8);
const MINUTE: Duration = Duration::from_secs(60);

// The system under test. It has the same code on a real network.

#[derive(Default)]
struct Ledger {
    /// The bug that the tests look for.
    forgets_ids: bool,
    ids: BTreeSet<u64>,
    balance: u64,
}

fn serve_ledger(node: &Node, ledger: Arc<Mutex<Ledger>>) -> Result<(), Error> {
    node.serve_typed("deposit", move |(id, amount): (u64, u64), _| {
        let mut ledger = ledger.lock().unwrap();
        if ledger.ids.insert(id) || ledger.forgets_ids {
            ledger.balance += amount;
        }
        async { Ok(()) }
    })
}

/// Deposits 1 at a time, and returns how often it had to send one again.
async fn deposit_all(ledger: &Peer) -> Result<u32, Error> {
    let mut retries = 0;
    for id in 0..DEPOSITS {
        while let Err(error) = ledger.call_typed::<()>("deposit", &(id, 1u64)).wait_for_peer().await
        {
            if error.outcome() != Outcome::Unknown {
                return Err(error);
            }
            retries += 1;
        }
    }
    Ok(retries)
}

// The tests.

#[derive(Debug, PartialEq)]
struct Run {
    cut_after: Duration,
    balance: u64,
    retries: u32,
    elapsed: Duration,
    trace: u64,
}

/// Parts the client from the ledger at a moment that the seed picks, and later heals the network.
/// `check` runs while the simulation lives, so that its panic prints the seed.
fn deposit_across_a_partition(seed: u64, ledger: Ledger, check: impl FnOnce(Run)) {
    let mut simulation = Simulation::new(seed);
    let (there, server) = simulation.start_node(Node::builder().listen(ADDRESS), &[]).unwrap();
    let (here, client) = simulation.start_node(Node::builder(), &[]).unwrap();
    let ledger = Arc::new(Mutex::new(ledger));
    serve_ledger(&server, Arc::clone(&ledger)).unwrap();
    let peer = client.peer(ADDRESS);
    simulation.run(MINUTE, peer.connect()).expect("it connects in time").unwrap();

    // `run` gives `None` when its time is up. A future that is only lent to it goes on in the next.
    let mut deposits = pin!(deposit_all(&peer));
    let cut_after = Duration::from_micros(20 + seed % 50 * 3);
    assert!(simulation.run(cut_after, &mut deposits).is_none(), "it ended before the partition");
    simulation.partition(here, there);
    assert!(simulation.run(OUTAGE, &mut deposits).is_none(), "it ended during the partition");
    assert!(!peer.is_connected());
    simulation.heal(here, there);
    let retries = simulation.run(MINUTE, deposits).expect("it recovers in time").unwrap();

    let balance = ledger.lock().unwrap().balance;
    let (elapsed, trace) = (simulation.elapsed(), simulation.trace());
    check(Run { cut_after, balance, retries, elapsed, trace });
}

#[test]
fn each_deposit_counts_once_wherever_the_partition_falls() {
    for seed in sim::seeds(SEEDS) {
        deposit_across_a_partition(seed, Ledger::default(), |run| {
            let Run { cut_after, balance, retries, elapsed, .. } = run;
            println!(
                "seed {seed}: cut after {cut_after:?}, {retries} sent again, \
                 balance {balance} after {elapsed:.1?} of virtual time"
            );
            assert!(retries > 0, "the partition hit no deposit");
            assert_eq!(balance, DEPOSITS);
        });
    }
}

#[test]
fn a_ledger_that_forgets_ids_is_caught_and_the_seed_replays_it() {
    let run_with_the_bug = |seed| {
        let mut result = None;
        let ledger = Ledger { forgets_ids: true, ..Ledger::default() };
        deposit_across_a_partition(seed, ledger, |run| result = Some(run));
        result.unwrap()
    };
    let mut runs = SEEDS.map(|seed| (seed, run_with_the_bug(seed)));
    let (seed, run) = runs.find(|(_, run)| run.balance != DEPOSITS).expect("a seed finds the bug");
    println!("without ids, seed {seed} turns {DEPOSITS} deposits into {}", run.balance);
    assert_eq!(run_with_the_bug(seed), run);
}
