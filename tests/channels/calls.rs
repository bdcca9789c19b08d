//! Calls that succeed.

use std::time::Duration;

use verbline::{CallOptions, Metadata, SendError, Transport};

use crate::record::pattern;
use crate::world::{Fabric, World};

pub fn requests_and_replies_of_every_size_arrive_intact(fabric: Fabric) {
    let (mut world, near, _) = World::pair(fabric);
    for len in fabric.thresholds() {
        let request = pattern(len, len);
        assert!(world.ask(near, "echo", &request).unwrap() == request, "{len} bytes");
    }
    world.until_quiet();
}

pub fn calls_of_every_size_can_be_in_flight_together_with_or_without_packing(fabric: Fabric) {
    for packing in [true, false] {
        let builder = fabric.builder().packing(packing);
        let (mut world, near, _) = World::pair_with(fabric, builder.clone(), builder);
        let sizes = fabric.thresholds();
        let start = |&len: &usize| (len, world.call(near, "echo", &pattern(len, len)));
        for (len, call) in sizes.iter().map(start).collect::<Vec<_>>() {
            assert!(world.reply_to(call).unwrap() == pattern(len, len), "{len} bytes");
        }
        world.until_quiet();
    }
}

/// How many batches a round makes depends on the credits in hand, which grow with use.
pub fn a_burst_of_calls_leaves_in_a_few_batches_unless_posts_are_system_calls(fabric: Fabric) {
    let (mut world, near, _) = World::pair(fabric);
    let on_tcp = world.worker(near.0).info(near.1).unwrap().transport == Transport::Tcp;
    let mut most_posts = 0;
    for _ in 0..200 {
        let before = world.stats(near.0).posts;
        let calls: Vec<_> = (0..64).map(|nth| world.call(near, "echo", &pattern(nth, 8))).collect();
        most_posts = most_posts.max(world.stats(near.0).posts - before);
        for (nth, call) in calls.into_iter().enumerate() {
            assert_eq!(world.reply_to(call).unwrap(), pattern(nth, 8));
        }
    }
    assert_eq!(most_posts, if on_tcp { 1 } else { 4 });
}

pub fn either_end_can_call_and_the_dialler_before_it_is_connected(fabric: Fabric) {
    let mut world = World::new(fabric);
    let (client, server) = (world.add(fabric.builder()), world.add(fabric.builder()));
    let near = world.dial(client, server);
    assert_eq!(world.ask(near, "relay", b"there and back").unwrap(), b"there and back"[..]);
    assert_eq!([client, server].map(|member| world.record(member).requests.len()), [1, 1]);
    world.until_quiet();
}

pub fn metadata_and_the_time_left_reach_the_handler(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    let (timeout, filler) = (Duration::from_secs(1000), pattern(1, Metadata::MAX_LEN - 18));
    let options = CallOptions::new().timeout(timeout).metadata("a", "").metadata("b", &filler);
    for len in [0, 32, 300_000] {
        let call = world.call_with(near, "echo", &pattern(2, len), &options);
        assert!(world.reply_to(call).unwrap() == pattern(2, len));
        let request = world.record(far.0).requests.pop().unwrap();
        assert!(request.metadata.iter().eq([("a", &[][..]), ("b", &filler)]));
        assert!((timeout / 2..=timeout).contains(&request.timeout.unwrap()));
    }
    let refusal = world.worker(near.0).call_with(near.1, "echo", b"", &options.metadata("", ""));
    assert!(matches!(refusal, Err(SendError::MetadataTooLarge { .. })));

    world.hold(near, far, &CallOptions::new().timeout(Duration::MAX));
    let request = world.record(far.0).requests.pop().unwrap();
    assert_eq!((request.timeout, request.metadata), (None, Metadata::default()));
}

pub fn deferred_replies_can_come_in_any_order_but_only_once(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    let calls =
        [0, 32, 20_000, 300_000].map(|len| (len, world.hold(near, far, &CallOptions::new())));
    for (len, (call, held)) in calls.into_iter().rev() {
        world.worker(far.0).reply(held, &pattern(len, len)).unwrap();
        assert_eq!(world.worker(far.0).reply(held, b"again"), Err(SendError::Closed));
        assert_eq!(world.worker(far.0).reject(held, "again"), Err(SendError::Closed));
        assert!(world.reply_to(call).unwrap() == pattern(len, len));
    }
    world.until_quiet();
}

pub fn more_methods_than_aliases_are_never_confused(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    let names: Vec<_> = (0..1100).map(|nth| format!("method-{nth}")).collect();
    names.iter().step_by(3).for_each(|name| world.worker(far.0).serve(name).unwrap());
    for _ in 0..2 {
        let calls: Vec<_> = names.iter().map(|name| world.call(near, name, b"")).collect();
        for (nth, call) in calls.into_iter().enumerate() {
            assert_eq!(world.reply_to(call).is_ok(), nth % 3 == 0, "{nth}");
        }
    }
}

pub fn short_calls_pass_a_long_request_and_a_long_reply(fabric: Fabric) {
    let (mut world, near, _) = World::pair(fabric);
    let len = 16 << 20;
    for (method, request) in [("echo", pattern(len, len)), ("grow", len.to_le_bytes().into())] {
        let long = world.call(near, method, &request);
        (0..5).for_each(|_| world.prove(near));
        assert!(!world.record(near.0).replies.contains_key(&long.1));
        assert!(world.reply_to(long).unwrap() == pattern(len, len));
    }
}

pub fn a_connection_with_too_many_calls_is_writable_when_one_ends(fabric: Fabric) {
    for (len, most) in [(0, 4096), (64 << 10, 64)] {
        let (mut world, near, far) = World::pair(fabric);
        let (worker, request) = (world.worker(near.0), pattern(0, len));
        let calls: Vec<_> =
            std::iter::from_fn(|| worker.call(near.1, "hold", &request).ok()).collect();
        assert_eq!(
            (calls.len(), worker.call(near.1, "echo", &request)),
            (most, Err(SendError::Full))
        );
        world.until("all arrive", |world| world.record(far.0).requests.len() == most);
        assert!(world.record(near.0).writable.is_empty());
        let held = world.record(far.0).requests[0].id;
        world.worker(far.0).reply(held, b"").unwrap();
        world.until("it is writable", |world| world.record(near.0).writable.contains(&near.1));
        world.worker(near.0).call(near.1, "echo", &request).unwrap();
    }
}
