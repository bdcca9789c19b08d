//! The simulated network does what its model says, or no test that uses it means anything.

use std::collections::BTreeSet;
use std::time::Duration;

use verbline_transport::queue::*;
use verbline_transport::soft::sim::{Model, Profile, Traffic};

use crate::host::SHORTEST;
use crate::rig::Rig;

const DATAGRAMS: usize = 4000;
const LEN: usize = 4096;

/// Sends datagrams at full speed. Returns the tags that arrive, the traffic and the time taken.
fn flood(seed: u64, model: Model) -> (Vec<u64>, Traffic, Duration) {
    let mut rig = Rig::seeded(Some(Profile::default()), seed);
    rig.network.as_ref().unwrap().set_model(model);
    let [from, to] = rig.hosts.each_mut().map(|host| host.add_ud().unwrap());
    let destination = rig.hosts[0].datagrams_to(&rig.hosts[1], to);
    for _ in 0..DATAGRAMS {
        rig.until("room to send", |[a, _]| a.send(from, &destination, LEN).is_some());
    }
    rig.until("the last to leave", |[a, _]| a.outstanding.is_empty());
    let elapsed = rig.network.as_ref().unwrap().elapsed();
    (0..1000).for_each(|_| rig.step());
    let tags = rig.hosts[1].arrivals.iter().map(|arrival| arrival.tag).collect();
    (tags, rig.network.as_ref().unwrap().traffic(), elapsed)
}

#[test]
fn datagrams_leave_at_the_speed_of_the_port_and_jitter_keeps_their_order() {
    let (tags, _, elapsed) =
        flood(0, Model { jitter: Duration::from_micros(9), ..Model::default() });
    assert!(tags.len() == DATAGRAMS && tags.is_sorted());
    let gigabits = (DATAGRAMS * LEN * 8) as f64 / elapsed.as_nanos() as f64;
    assert!((24.0..25.0).contains(&gigabits), "{gigabits} Gb/s");
}

#[test]
fn datagrams_are_lost_repeated_and_reordered_as_the_seed_decides() {
    let model = Model { loss: 0.1, duplication: 0.1, reordering: 0.1, ..Model::default() };
    let (tags, traffic, _) = flood(1, model);
    let distinct = tags.iter().collect::<BTreeSet<_>>().len();
    assert_eq!(distinct + traffic.lost as usize, DATAGRAMS);
    assert!((300..500).contains(&traffic.lost) && (260..460).contains(&(tags.len() - distinct)));
    assert!(!tags.is_sorted());
    assert_eq!(flood(1, model).1, traffic);
    assert_ne!(flood(2, model).1.trace, traffic.trace);
}

#[test]
fn a_send_is_acknowledged_after_one_round_trip_although_the_peer_never_polls() {
    let mut rig = Rig::new(Some(Profile::default()));
    rig.network.as_ref().unwrap().set_model(Model::default());
    let [qp, _] = rig.rc_pair().unwrap();
    rig.hosts[1].polled = false;
    rig.hosts[0].send(qp, &Destination::Connected, SHORTEST);
    rig.hosts[0].queue.post_sends();
    let (network, queue) = (rig.network.as_ref().unwrap(), &mut rig.hosts[0].queue);
    while !queue.poll() {
        network.advance_to(network.next_due().unwrap());
    }
    assert_eq!(network.elapsed().as_micros(), 10);
}
