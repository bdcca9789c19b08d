//! Whole transfers over the modelled network. All times are virtual; `--nocapture` prints figures.

use std::time::Duration;

use super::super::WINDOW;
use super::model::{Link, Network, Random, wire_time};

const ENDLESS: u64 = u64::MAX;

fn link(round_trip: Duration) -> Link {
    Link { delay: round_trip / 2, ..Link::default() }
}

/// The share of a link's time that `packets` take up.
fn utilization(packets: u64, span: Duration) -> f64 {
    packets as f64 * wire_time(4096).div_duration_f64(span)
}

#[test]
fn every_packet_arrives_once_and_in_order_despite_loss_duplicates_and_reordering() {
    const PACKETS: u64 = 400;
    for seed in 0..1000 {
        let mut random = Random(!seed);
        let mut rate = || (random.unit() * 0.125).min(0.1);
        let round_trip =
            Duration::from_nanos([300, 10_000, 2_000_000, 20_000_000][seed as usize % 4]);
        let link =
            Link { loss: rate(), duplication: rate(), reordering: rate(), ..link(round_trip) };
        let mut network = Network::pair(seed, link, [PACKETS; 2]);
        network.endpoints[0].credit = WINDOW;
        network.endpoints[1].credit = 1 << (seed / 4 % 8);
        network.run_until(Duration::from_secs(60));
        for endpoint in &network.endpoints {
            let outcome = (endpoint.delivered, endpoint.acked, endpoint.reliable.deadline());
            assert_eq!(outcome, (PACKETS, PACKETS, None), "seed {seed}; a rerun replays it");
        }
    }
}

#[test]
fn one_percent_loss_keeps_most_of_the_goodput() {
    let span = Duration::from_millis(30);
    let goodput = |seed, loss| {
        let link = Link { loss, ..link(Duration::from_micros(10)) };
        let mut network = Network::pair(seed, link, [ENDLESS, 0]);
        network.run_until(span);
        utilization(network.endpoints[1].delivered, span)
    };
    let lossless = goodput(0, 0.0);
    assert!(lossless > 0.99, "{lossless}");
    for seed in 0..5 {
        let kept = goodput(seed, 0.01) / lossless;
        println!("seed {seed}: {kept:.3} of lossless, which is {lossless:.3} of the link");
        assert!(kept > 0.85, "seed {seed} kept {kept}");
    }
}

fn incast(seed: u64, quota: u64) -> Network {
    let hop = link(Duration::from_micros(5));
    let mut network = Network::new(seed);
    let bottleneck = network.add_link(Link { buffer_bytes: Some(1 << 20), ..hop });
    let back = network.add_link(hop);
    for _ in 0..64 {
        let routes = [vec![network.add_link(hop), bottleneck], vec![back, network.add_link(hop)]];
        network.connect(routes, [quota, 0]);
    }
    network
}

#[test]
fn incast_fills_the_link_and_starves_no_sender() {
    let span = Duration::from_millis(50);
    for seed in 0..3 {
        let mut network = incast(seed, ENDLESS);
        network.run_until(span);
        let shares = || network.endpoints.iter().skip(1).step_by(2).map(|end| end.delivered);
        let total: u64 = shares().sum();
        let repeats: u64 = network.endpoints.iter().map(|end| end.reliable.retransmissions()).sum();
        let used = utilization(total, span);
        let least = shares().min().unwrap() as f64 * 64.0 / total as f64;
        println!(
            "seed {seed}: {used:.3} of the link, least share {least:.2}, {repeats}/{total} repeated"
        );
        assert!(used > 0.9 && least > 0.4, "seed {seed} used {used}, least share {least}");
    }
}

#[test]
fn short_incast_is_not_held_up_by_its_tail() {
    const PACKETS: u64 = 64;
    for seed in 0..3 {
        let mut network = incast(seed, PACKETS);
        let mut span = Duration::ZERO;
        while network.endpoints.iter().any(|end| end.acked < end.quota) {
            span += Duration::from_micros(10);
            network.run_until(span);
            assert!(utilization(64 * PACKETS, span) > 0.7, "seed {seed} is unfinished at {span:?}");
        }
        println!("seed {seed}: {:.3} of the link", utilization(64 * PACKETS, span));
    }
}

#[test]
fn descheduled_peer_costs_a_few_probes_and_no_throughput_afterwards() {
    let millis = Duration::from_millis;
    let mut network = Network::pair(0, link(Duration::from_micros(10)), [ENDLESS, 0]);
    network.run_until(millis(1));
    network.endpoints[1].asleep_until = millis(11);
    network.run_until(millis(11));
    let before = network.endpoints[1].delivered;
    network.run_until(millis(12));
    let used = utilization(network.endpoints[1].delivered - before, millis(1));
    assert!(used > 0.95, "{used}");
    assert!((1..=5).contains(&network.endpoints[0].reliable.retransmissions()));
}

#[test]
fn slow_path_is_learned_within_a_few_probes() {
    let mut network = Network::pair(0, link(Duration::from_millis(20)), [2000, 0]);
    network.run_until(Duration::from_millis(700));
    assert_eq!(network.endpoints[0].acked, 2000);
    assert!(network.endpoints[0].reliable.retransmissions() <= 5);
}
