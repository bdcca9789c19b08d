//! Topics, and that every message is delivered or reported missing.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use futures_lite::future::zip;
use verbline::{ErrorKind, Lag, Publisher, Subscription, Update};

use crate::probes::{Tally, all, failure, numbered};
use crate::world::World;

pub const POLICIES: [Lag; 4] = [Lag::Wait, Lag::DropOldest, Lag::KeepLatest, Lag::Evict];

pub async fn publish(topic: &Publisher, sequences: std::ops::RangeInclusive<u64>, len: usize) {
    for sequence in sequences {
        assert_eq!(topic.publish(numbered(sequence, len)).await.unwrap(), sequence);
    }
}

#[track_caller]
pub fn next_message(world: &World, subscription: &Subscription) -> (String, u64) {
    match world.wait(subscription.recv()).unwrap() {
        Update::Publication(message) => (message.topic().to_owned(), message.sequence()),
        other => panic!("{other:?}"),
    }
}

pub fn patterns_pick_their_topics_and_dropping_unsubscribes(world: &World) {
    let (server, peer) = world.pair(world.builder().max_message_len(100));
    let cases = [
        ("a.b", &["a.b", "a.b"][..]),
        ("a.*", &["a.b", "a.c", "a.b"]),
        ("a.>", &["a.b", "a.b.c", "a.c", "a.b"]),
    ];
    let subscriptions = cases.map(|(pattern, _)| world.wait(peer.subscribe(pattern)).unwrap());
    for topic in ["a", "a.b", "a.b.c", "b.b", "a.c", "a.b"] {
        world.wait(server.publisher(topic).unwrap().publish("")).unwrap();
    }
    for (subscription, (_, topics)) in subscriptions.iter().zip(cases) {
        topics.iter().for_each(|topic| assert_eq!(next_message(world, subscription).0, *topic));
    }
    let topic = server.publisher("a.b").unwrap();
    world.wait(topic.wait_for_subscribers(3)).unwrap();
    let [kept, rest @ ..] = subscriptions;
    let clone = kept.clone();
    drop((kept, rest));
    world.until("one is left", || topic.subscribers() == 1);
    assert_eq!(failure(topic.try_publish(vec![0; 101])).0, ErrorKind::TooLarge);
    topic.try_publish("").unwrap();
    assert_eq!(next_message(world, &clone), ("a.b".into(), 3));

    assert_eq!(failure(server.publisher("a.*")).0, ErrorKind::InvalidInput);
    assert_eq!(failure(world.wait(peer.subscribe("a.>.b"))).0, ErrorKind::InvalidInput);
}

pub fn the_first_message_after_subscribing_arrives_and_a_restart_shows(world: &World) {
    let (server, peer) = world.pair(world.builder().workers(2));
    let topic = server.publisher("news").unwrap();
    let subscribe_and_publish = |sequence| {
        let subscription = world.wait(peer.subscribe("news")).unwrap();
        world.wait(publish(&topic, sequence..=sequence, 8));
        assert_eq!(next_message(world, &subscription).1, sequence);
        subscription
    };
    let subscription = (1..=world.scaled(10_000, 100)).map(subscribe_and_publish).last().unwrap();

    world.stop(&server);
    assert!(matches!(world.wait(subscription.recv()), Ok(Update::Interrupted(_))));
    let reborn = world.start(world.builder());
    let topic = reborn.publisher("news").unwrap();
    world.wait(publish(&topic, 1..=3, 8));
    reborn.listen(server.local_addr().unwrap()).unwrap();
    assert!(matches!(world.wait(subscription.recv()), Ok(Update::Restarted)));
    assert!(matches!(world.wait(subscription.recv()), Ok(Update::Gap(gap)) if gap.missing() == 3));
    world.wait(publish(&topic, 4..=4, 8));
    assert_eq!(next_message(world, &subscription).1, 4);
}

pub fn a_burst_of_a_million_is_delivered_or_reported_to_its_very_end(world: &World) {
    let (server, peer) = world.pair(world.builder());
    let (topic, total) = (server.publisher("burst").unwrap(), world.scaled(1_000_000, 10_000));
    let subscription = world.wait(peer.subscribe("burst").lag(Lag::DropOldest)).unwrap();
    let mut tally = Tally::default();
    world.wait(zip(publish(&topic, 1..=total, 8), tally.read_to(&subscription, total)));
    assert_eq!(tally.latest["burst"], total);
}

pub fn every_policy_accounts_for_all_on_every_worker(world: &World) {
    let server = world.server(world.narrow().workers(3));
    let client = world.start(world.narrow().workers(2));
    let topics = ["t.a", "t.b"].map(|name| server.publisher(name).unwrap());
    let each = world.scaled(3000, 300);
    let mut readers = Vec::new();
    for worker in 0..3 {
        let peer = client.peer_with(server.local_addr().unwrap(), world.options().worker(worker));
        for lag in [Lag::Wait, Lag::DropOldest, Lag::KeepLatest] {
            let subscription = world.wait(peer.subscribe("t.*").lag(lag)).unwrap();
            readers.push((lag, subscription, Tally::default()));
        }
    }
    let write = all(topics.iter().map(|topic| publish(topic, 1..=each, 100)));
    let read = all(readers.iter_mut().map(|(_, from, tally)| tally.read_to(from, 2 * each)));
    world.wait(zip(write, read));
    for (lag, subscription, tally) in &readers {
        assert!(*lag != Lag::Wait || tally.missing == 0, "{tally:?}");
        assert!(*lag == Lag::DropOldest || tally.latest.values().eq(&[each; 2]), "{tally:?}");
        world.prove(subscription.peer());
        assert!(subscription.try_recv().is_none());
    }
}

pub fn every_policy_accounts_for_all_across_reconnects_to_other_workers(world: &World) {
    for lag in POLICIES {
        let builder = if lag == Lag::Evict { world.builder() } else { world.narrow() };
        let server = world.server(builder.clone().workers(3));
        let peer = world.client(builder, &server);
        let topics = ["t.a", "t.b"].map(|name| server.publisher(name).unwrap());
        let write = |sequences: std::ops::RangeInclusive<u64>| {
            all(topics.iter().map(move |topic| publish(topic, sequences.clone(), 100)))
        };
        let subscription = world.wait(peer.subscribe("t.*").lag(lag)).unwrap();
        let (mut tally, mut workers) = (Tally::default(), BTreeSet::new());
        for round in 0..4 {
            let read = async {
                while tally.resumptions <= round {
                    tally.note(subscription.recv().await.unwrap());
                }
            };
            let write_around_a_disconnect = async {
                write(200 * round + 1..=200 * round + 100).await;
                peer.disconnect();
                write(200 * round + 101..=200 * round + 200).await;
            };
            world.wait(zip(write_around_a_disconnect, read));
            workers.insert(peer.info().unwrap().peer_worker);
        }
        world.wait(zip(write(801..=801), tally.read_to(&subscription, 2 * 801)));
        assert_eq!((tally.interruptions, tally.resumptions, workers.len()), (4, 4, 3), "{lag:?}");
        world.prove(&peer);
        assert!(subscription.try_recv().is_none());
    }
}

pub fn a_subscription_to_a_peer_that_dialled_ends_with_that_connection(world: &World) {
    let server = world.server(world.builder());
    let client = world.start(world.builder());
    let peer = client.peer(server.local_addr().unwrap());
    world.wait(peer.send("subscribe to me")).unwrap();
    let back = world.wait(server.recv()).unwrap().peer;
    let subscription = world.wait(back.subscribe("news")).unwrap();
    world.wait(publish(&client.publisher("news").unwrap(), 1..=1, 8));
    peer.disconnect();
    assert_eq!(next_message(world, &subscription).1, 1);
    assert_eq!(failure(world.wait(subscription.recv())).0, ErrorKind::Closed);
    assert_eq!(failure(world.wait(back.call("echo", ""))).0, ErrorKind::Closed);
}

/// Returns the tallies of two members of the group, and of a subscriber that is not in it.
pub fn multicast(world: &World, total: u64) -> [Tally; 3] {
    let std::net::IpAddr::V4(own) = crate::world::own_address().ip() else { unreachable!() };
    let ip = Ipv4Addr::from_bits(239 << 24 | own.to_bits() & 0xff_ffff).into();
    let server = world.server(world.builder().no_auth().workers(2));
    let group = world.wait(server.join(world.transport(), ip)).unwrap();
    let topic = server.multicast("ticks", group).unwrap();
    assert_eq!(failure(topic.try_publish(vec![0; 5000])).0, ErrorKind::TooLarge);
    let subscriptions = [true, true, false].map(|member| {
        let client = world.start(world.builder().no_auth());
        let peer = client.peer(server.local_addr().unwrap());
        let through_group = || world.wait(peer.subscribe("ticks").multicast(group));
        assert_eq!(failure(through_group()).0, ErrorKind::InvalidInput);
        if !member {
            return world.wait(peer.subscribe("ticks")).unwrap();
        }
        world.wait(client.join(world.transport(), ip)).unwrap();
        through_group().unwrap()
    });
    let mut tallies: [Tally; 3] = Default::default();
    for first in (1..=total).step_by(50) {
        let read = all(tallies
            .iter_mut()
            .zip(&subscriptions)
            .map(|(tally, from)| tally.read_to(from, first + 49)));
        world.wait(zip(publish(&topic, first..=first + 49, 32), read));
    }
    tallies
}

pub fn a_multicast_topic_reaches_members_and_others(world: &World) {
    let tallies = multicast(world, 1000);
    assert!(tallies.iter().all(|tally| tally.delivered > 0), "{tallies:?}");
    assert_eq!(tallies[2].missing, 0);
}
