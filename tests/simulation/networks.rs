//! Loss, duplicates, reordering and partitions.

use std::time::Duration;

use verbline::sim::{Conditions, seeds};
use verbline::{ErrorKind, QpKind};

use crate::scale::Flood;
use crate::world::{World, pattern};
use crate::{KINDS, fabric};

/// Every mix of 0, 2, ... 10% loss, duplicates and reordering comes up within 216 seeds.
pub fn conditions_of(seed: u64) -> Conditions {
    let mut conditions = Conditions::default();
    [conditions.loss, conditions.duplication, conditions.reordering] =
        [1, 6, 36].map(|place| (seed / place % 6) as f64 * 0.02);
    conditions.jitter = Duration::from_micros(seed % 7);
    conditions
}

/// Connects, sends both ways and closes. Returns the world, with all accounted for.
pub fn converse(qp: QpKind, seed: u64, conditions: Conditions) -> World {
    let mut world = World::seeded(fabric(qp, &[]), seed);
    world.sim().set_conditions(conditions);
    let (client, server) = world.add_pair();
    let lengths = [0, 30, 4000, 1, 20_000, 500, 9000];
    let messages: Vec<_> = (0..35).map(|nth| pattern(nth, lengths[nth % lengths.len()])).collect();
    for message in &messages {
        world.send(client, message);
        world.send(server, message);
        world.step();
    }
    world.worker(client.0).close(client.1);
    for end in [client, server] {
        let closure = world.until_closed(end);
        assert!(closure.error.is_none(), "{closure:?}");
        assert!(world.received(end) == messages);
        world.until_empty(end.0);
    }
    world
}

#[test]
fn a_thousand_bad_networks_deliver_every_ud_message_once_and_in_order() {
    for seed in seeds(0..1000) {
        let conditions = conditions_of(seed);
        let world = converse(QpKind::Ud, seed, conditions);
        let resent = world.stats(0).retransmissions + world.stats(1).retransmissions;
        assert!(resent > 0 || conditions.loss < 0.09, "nothing was lost");
    }
}

#[test]
fn ud_goodput_at_1_percent_loss_is_above_70_percent_of_lossless() {
    let [lossless, lossy] = [0.0, 0.01].map(|loss| {
        let mut conditions = Conditions::default();
        conditions.loss = loss;
        Flood::new(QpKind::Ud, 1, conditions).goodput(Duration::from_millis(15))
    });
    println!("goodput: {lossless:.3} of the link without loss, {lossy:.3} with");
    assert!(lossless > 0.9 && lossy > 0.7 * lossless, "{lossy} of {lossless}");
}

#[test]
fn a_silent_peer_is_reported_lost_on_both_sides_within_the_timeout_whether_idle_or_busy() {
    for (qp, busy) in KINDS.into_iter().flat_map(|qp| [(qp, false), (qp, true)]) {
        let mut world = World::new(fabric(qp, &[]));
        let (client, server) = world.add_pair();
        world.prove(client, server);
        world.pass(Duration::from_secs(1));
        let (a, b, start) = (world.hosts[client.0], world.hosts[server.0], world.elapsed());
        world.sim().partition(a, b);
        while busy && world.try_send(client, &[0; 5000]).is_ok() {}
        for end in [client, server] {
            let error = world.until_failed(end);
            // A QP that is sending runs out of retries first.
            let by_qp =
                busy && error.to_string().ends_with("the peer's device did not acknowledge");
            assert!(by_qp || error.kind() == ErrorKind::PeerSilent, "{qp}: {error}");
        }
        let waited = world.elapsed() - start;
        assert!((3000..=6500).contains(&waited.as_millis()), "{qp}: {waited:?}");
        assert_eq!(world.closure(client).unwrap().unconfirmed > 0, busy, "{qp}");
        [client.0, server.0].into_iter().for_each(|member| world.until_empty(member));

        world.sim().heal(a, b);
        let address = world.listen(server.0);
        let (near, far) = world.connect(client.0, server.0, address);
        world.prove(near, far);
    }
}

#[test]
fn a_partition_of_two_seconds_loses_nothing() {
    for qp in KINDS {
        let mut world = World::new(fabric(qp, &[]));
        let (client, server) = world.add_pair();
        let (a, b, message) = (world.hosts[client.0], world.hosts[server.0], pattern(0, 16 << 20));
        world.send(client, &message);
        (0..100).for_each(|_| world.step());
        world.sim().partition(a, b);
        world.pass(Duration::from_secs(2));
        assert!(world.received(server).is_empty());
        world.sim().heal(a, b);
        assert!(world.until_received(server, 1) == [message], "{qp}");
    }
}
