//! Who is blamed for a stall, and who is not. These need a virtual clock.

use std::time::Duration;

use verbline::{Builder, CallOptions, ErrorKind, Lag};

use crate::record::pattern;
use crate::world::{Fabric, World};

const STALL: Duration = Duration::from_millis(100);

fn impatient(fabric: Fabric) -> Builder {
    fabric.builder().stall_timeout(STALL).idle_after(STALL / 10)
}

pub fn a_stream_that_stays_paused_stalls_alone(fabric: Fabric) {
    let (mut world, near, far) = World::pair_with(fabric, impatient(fabric), fabric.builder());
    let (ours, theirs) = world.open(near, far);
    world.worker(far.0).pause_stream(theirs.1, true);
    (0..2).for_each(|_| world.write(ours, &pattern(0, 300_000)));
    assert_eq!(world.end_of(ours).unwrap().kind(), ErrorKind::Stalled);
    assert_eq!(world.end_of(theirs).unwrap().kind(), ErrorKind::Cancelled);
    world.prove(near);
    world.until_quiet();
}

pub fn a_subscriber_that_is_waited_for_is_evicted_only_when_it_stops(fabric: Fabric) {
    let (mut world, near, far) =
        World::pair_with(fabric, fabric.builder().stream_window(5000), impatient(fabric));
    let (topic, subscription) = (world.topic(far.0, "t"), world.subscribe(near, "t", Lag::Wait));
    let mut published = 0;
    // It takes a window now and then, and later only says that it is still reading.
    for round in 0..20 {
        if round < 10 {
            world.pause_subscription(subscription, false);
        }
        world.pause_subscription(subscription, true);
        let publisher = world.worker(far.0);
        published += std::iter::from_fn(|| publisher.publish(topic.1, &[0; 1000]).ok()).count();
        world.pass(STALL / 2);
        assert!(world.subscription(subscription).end.is_none());
    }
    assert_eq!(world.until_unsubscribed(subscription).unwrap().kind(), ErrorKind::Evicted);
    world.until_accounted(subscription, published as u64);
    assert!(world.record(far.0).writable_topics.contains(&topic.1));
}

pub fn long_messages_on_a_slow_link_are_no_stall(fabric: Fabric) {
    let (mut world, near, far) = World::pair_with(fabric, impatient(fabric), impatient(fabric));
    let (ours, theirs) = world.open(near, far);
    let (topic, subscription) = (world.topic(near.0, "t"), world.subscribe(far, "t", Lag::Wait));
    world.change_conditions(|it| it.bits_per_second = 100_000_000);
    let message = pattern(0, 2 << 20);
    for _ in 0..2 {
        world.write(ours, &message);
        world.publish(topic, &message);
    }
    assert!(world.until_read(theirs, 2) == [&message[..]; 2]);
    assert_eq!(world.until_accounted(subscription, 2).missing, 0);
    assert!(world.elapsed() > 4 * STALL);
}

pub fn a_transfer_that_waits_for_a_budget_stalls_only_if_the_queue_does(fabric: Fabric) {
    const LEN: usize = 16 << 20;
    let server = impatient(fabric).max_message_len(LEN);
    let (mut world, near, far) = World::pair_with(fabric, impatient(fabric), server);
    let streams = [(); 6].map(|()| world.open(near, far));
    streams.iter().for_each(|(_, theirs)| world.worker(far.0).pause_stream(theirs.1, true));
    world.change_conditions(|it| it.bits_per_second = 2_000_000_000);
    let message = vec![1; LEN];
    for (ours, _) in streams {
        world.write(ours, &message);
    }
    // Four fill the budget. While they are unread, nothing moves.
    streams[..4].iter().for_each(|&(_, theirs)| _ = world.until_read(theirs, 1));
    assert!(world.elapsed() > 2 * STALL);
    world.worker(far.0).pause_stream(streams[0].1.1, false);
    world.until_read(streams[4].1, 1);
    assert_eq!(world.end_of(streams[5].0).unwrap().kind(), ErrorKind::Stalled);
}

pub fn a_paused_subscriber_that_may_lose_messages_is_never_a_stall(fabric: Fabric) {
    let builder = fabric.builder().stream_window(100);
    let (mut world, near, far) = World::pair_with(fabric, builder, impatient(fabric));
    let topic = world.topic(far.0, "t");
    let subscription = world.subscribe(near, "t", Lag::KeepLatest);
    world.pause_subscription(subscription, true);
    let other = world.add(fabric.builder());
    let (feeder, _) = world.connect(other, far.0);
    // Each poll of the publisher's publishes from its handler, just before it looks for stalls.
    world.members[far.0].paused = true;
    let mut published = 0;
    while world.elapsed() < 5 * STALL {
        world.worker(other).send(feeder.1, b"").unwrap();
        world.pass(STALL / 10);
        world.worker(far.0).poll(|worker, _| {
            (0..2).for_each(|_| published = worker.publish(topic.1, b"tick").unwrap());
        });
    }
    world.members[far.0].paused = false;
    world.pause_subscription(subscription, false);
    assert!(world.until_accounted(subscription, published).missing > 0);
    world.prove(near);
}

pub fn a_close_waits_for_a_slow_call_only_if_that_has_a_timeout(fabric: Fabric) {
    for timeout in [20 * STALL, Duration::MAX] {
        let (mut world, near, far) = World::pair_with(fabric, impatient(fabric), impatient(fabric));
        let (call, held) = world.hold(near, far, &CallOptions::new().timeout(timeout));
        [near, far].into_iter().for_each(|end| world.worker(end.0).close(end.1));
        world.pass(10 * STALL);
        let waited = timeout != Duration::MAX;
        assert_eq!(world.worker(far.0).reply(held, b"").is_ok(), waited);
        assert_eq!(world.reply_to(call).is_ok(), waited);
        assert_eq!(world.until_closed(near).is_none(), waited);
        world.until_empty();
    }
}

pub fn a_close_waits_for_a_long_message_that_waits_for_its_turn(fabric: Fabric) {
    const LEN: usize = 16 << 20;
    let (mut world, near, far) =
        World::pair_with(fabric, fabric.builder(), impatient(fabric).max_message_len(LEN));
    let other = world.add(fabric.builder());
    let (apart, beside) = world.connect(other, far.0);
    let message = vec![1; LEN];
    // These fill the budget.
    let streams = [(); 4].map(|()| world.open(apart, beside));
    for (ours, theirs) in streams {
        world.worker(far.0).pause_stream(theirs.1, true);
        world.write(ours, &message);
        world.until_read(theirs, 1);
    }
    world.worker(near.0).send(near.1, &message).unwrap();
    world.pass(STALL / 2);
    world.worker(far.0).close(far.1);
    world.pass(5 * STALL);
    world.worker(far.0).pause_stream(streams[0].1.1, false);
    assert!(world.until_closed(far).is_none());
    assert!(world.record(far.0).messages == [message]);
}
