//! Publishing and subscribing.

use verbline::{ErrorKind, Lag, QpKind, SendError, Transport};

use crate::record::pattern;
use crate::world::{Fabric, World};

pub fn publications_of_every_size_reach_every_subscriber(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    let topic = world.topic(far.0, "sizes");
    let subscriptions = ["sizes", ">"].map(|pattern| world.subscribe(near, pattern, Lag::Wait));
    let messages: Vec<_> = fabric.thresholds().into_iter().map(|len| pattern(len, len)).collect();
    for (message, sequence) in messages.iter().zip(1..) {
        assert_eq!(world.publish(topic, message), sequence);
        world.step();
    }
    for subscription in subscriptions {
        assert!(world.until_accounted(subscription, messages.len() as u64).payloads == messages);
    }
}

pub fn wildcards_select_topics_made_before_and_after(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    let names = ["a", "a.b", "a.b.c", "x.b"];
    names[..2].iter().for_each(|name| _ = world.topic(far.0, name));
    let cases = [
        ("a", &names[..1]),
        ("a.*", &names[1..2]),
        ("a.>", &names[1..3]),
        ("*.b", &["a.b", "x.b"]),
        (">", &names),
        ("b", &[]),
    ];
    let subscriptions = cases.map(|(pattern, _)| world.subscribe(near, pattern, Lag::Wait));
    for name in names {
        let topic = world.topic(far.0, name);
        world.publish(topic, name.as_bytes());
    }
    world.worker(far.0).close(far.1);
    for (subscription, (pattern, topics)) in subscriptions.into_iter().zip(cases) {
        assert_eq!(world.until_unsubscribed(subscription).unwrap().kind(), ErrorKind::Closed);
        assert_eq!(world.subscription(subscription).payloads, topics, "{pattern}");
    }
    assert!(world.worker(far.0).topic("a.*").is_err());
    let refusal = world.worker(near.0).subscribe(near.1, "a.>.b");
    assert!(matches!(refusal, Err(SendError::InvalidName { .. })));
}

pub fn a_subscription_gets_all_from_its_confirmation_to_its_end(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    let topic = world.topic(far.0, "news");
    for round in 0..fabric.scaled(300, 10) as u64 {
        let subscription = world.subscribe(near, "news", Lag::Wait);
        assert_eq!(world.record(far.0).subscribers[&topic.1], 1);
        world.publish(topic, b"first");
        assert_eq!(world.until_accounted(subscription, 1).position, Some(2 * round));
        world.publish(topic, b"too late");
        world.worker(near.0).unsubscribe(subscription.1);
        assert!(world.until_unsubscribed(subscription).is_none());
        world.until("it has left", |world| world.record(far.0).subscribers[&topic.1] == 0);
        assert_eq!(world.subscription(subscription).payloads, ["first"]);
    }
    world.until_quiet();
}

pub fn a_message_too_large_for_one_subscriber_is_a_gap_for_it(fabric: Fabric) {
    let (mut world, near, far) =
        World::pair_with(fabric, fabric.builder().max_message_len(100), fabric.builder());
    let (topic, subscription) = (world.topic(far.0, "t"), world.subscribe(near, "t", Lag::Wait));
    [100, 101, 1].into_iter().for_each(|len| _ = world.publish(topic, &pattern(0, len)));
    assert_eq!(world.until_accounted(subscription, 3).missing, 1);
}

pub fn a_laggard_is_named_and_its_policy_spares_all_other_traffic(fabric: Fabric) {
    const COUNT: u64 = 200;
    for lag in [Lag::Wait, Lag::DropOldest, Lag::KeepLatest, Lag::Evict] {
        let builder = fabric.builder().stream_window(10_000).send_backlog(10_000);
        let (mut world, near, far) = World::pair_with(fabric, builder.clone(), builder.clone());
        let other = world.add(builder);
        let (apart, _) = world.connect(other, far.0);
        let [topic, aside] = ["lag.here", "aside"].map(|name| world.topic(far.0, name));
        let fast = [near, near, apart].map(|end| world.subscribe(end, "lag.here", Lag::Wait));
        let (slow, unharmed) =
            (world.subscribe(near, "lag.*", lag), world.subscribe(near, "aside", Lag::Wait));
        world.pause_subscription(slow, true);

        let mut published = 0;
        while published < COUNT && world.worker(far.0).publish(topic.1, &[0; 500]).is_ok() {
            published += 1;
            fast.into_iter().for_each(|each| _ = world.until_accounted(each, published));
        }
        assert_eq!(published < COUNT, lag == Lag::Wait);
        world.publish(aside, b"");
        world.until_accounted(unharmed, 1);
        world.prove(near);
        let mut lagging = world.record(far.0).lagging.clone();
        lagging.dedup();
        assert_eq!(lagging, [(far.1, "lag.*".into(), lag)]);

        world.pause_subscription(slow, false);
        if lag == Lag::Evict {
            assert_eq!(world.until_unsubscribed(slow).unwrap().kind(), ErrorKind::Evicted);
            assert!(world.subscription(slow).missing > 0);
            continue;
        }
        let last = world.publish(topic, b"last");
        let seen = world.until_accounted(slow, last);
        assert_eq!(seen.payloads.last().unwrap(), "last");
        assert_eq!(seen.missing > 0, lag != Lag::Wait);
        assert!(fast.into_iter().all(|each| world.until_accounted(each, last).missing == 0));
    }
}

pub fn a_long_burst_is_delivered_or_reported_to_the_last(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    if world.simulation.is_some() {
        world.spoil_datagrams(0.03);
    }
    let count = match (fabric.transport, fabric.qp) {
        (Some(Transport::Shm), QpKind::Rc) | (None, QpKind::Ud) => 1_000_000,
        _ => fabric.scaled(100_000, 20_000) as u64,
    };
    let topic = world.topic(far.0, "burst");
    let waited = world.subscribe(near, "burst", Lag::Wait);
    let dropping = world.subscribe(near, "burst", Lag::DropOldest);
    world.pause_subscription(dropping, true);
    for sequence in 1..=count {
        world.publish(topic, &sequence.to_le_bytes());
        if sequence == count / 2 {
            world.pause_subscription(dropping, false);
        }
    }
    for (subscription, loses) in [(waited, false), (dropping, true)] {
        let seen = world.until_accounted(subscription, count);
        assert_eq!(seen.missing > 0, loses);
        assert_eq!(seen.payloads.last().unwrap()[..], count.to_le_bytes());
    }
}
