//! Too little room: in receive queues, in pools and in budgets.

use std::time::Duration;

use verbline::sim::Quirk;
use verbline::{ErrorKind, Outcome, QpKind};

use crate::actions::verdict;
use crate::record::pattern;
use crate::world::{Fabric, World};

/// Simulated hosts get about the fewest buffers that they can work with.
fn cramped(fabric: Fabric) -> World {
    let mut world = World::new(fabric);
    world.quirks = &[Quirk::MaxCqEntries(256)];
    world
}

fn assert_no_receive_queue_ran_dry(world: &World) {
    for member in &world.members {
        assert!(member.record.closed.is_empty(), "{:?}", member.record.closed);
        if let Some((simulation, host)) = world.simulation.as_ref().zip(member.host) {
            assert_eq!(simulation.counters(host).rnr_naks, 0);
        }
    }
}

pub fn a_thousand_calls_wait_in_the_library_for_a_server_that_is_not_polled(fabric: Fabric) {
    let mut world = cramped(fabric);
    let [client, server] = [(); 2].map(|()| world.add(fabric.builder()));
    let (near, _) = world.connect(client, server);
    world.members[server].paused = true;
    let calls: Vec<_> =
        (0..1000).map(|nth| world.call(near, "echo", &pattern(nth, 1000))).collect();
    world.pass(Duration::from_secs(2));
    world.members[server].paused = false;
    for (nth, call) in calls.into_iter().enumerate() {
        assert!(world.reply_to(call).unwrap() == pattern(nth, 1000));
    }
    assert_no_receive_queue_ran_dry(&world);
    world.until_quiet();
}

pub fn floods_both_ways_whose_handlers_call_back_all_end(fabric: Fabric) {
    let mut world = cramped(fabric);
    let [client, server] = [(); 2].map(|()| world.add(fabric.builder()));
    let (near, far) = world.connect(client, server);
    let request = |nth: usize| pattern(nth, [100, 50_000, 250_000, 400_000][nth / 2 % 4]);
    let start = |nth| world.call([near, far][nth % 2], "relay", &request(nth));
    let calls: Vec<_> = (0..fabric.scaled(160, 16)).map(start).collect();
    let mut answered = 0;
    for (nth, &call) in calls.iter().enumerate() {
        match world.reply_to(call) {
            Ok(reply) => answered += usize::from(reply == request(nth)),
            Err(error) => assert!(error.to_string().contains("too much is waiting"), "{error}"),
        }
    }
    assert!(answered >= calls.len() / 2, "{answered}");
    assert_no_receive_queue_ran_dry(&world);
    world.until_quiet();
}

pub fn keeping_ten_pools_of_payloads_holds_no_buffer(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    let count = 10 * world.stats(near.0).receive_buffers.max(world.stats(far.0).receive_buffers);
    let ask = |nth| world.ask(near, "echo", &pattern(nth, 100)).unwrap();
    let kept: Vec<_> = (0..count).map(ask).collect();
    world.until("every buffer is posted", |world| {
        let stats = [near, far].map(|end| world.stats(end.0));
        stats.iter().all(|stats| stats.receives_posted == stats.receive_buffers)
    });
    assert!(count > 0 && kept.iter().enumerate().all(|(nth, bytes)| *bytes == pattern(nth, 100)));
}

pub fn no_peer_of_a_crowd_starves_over_ten_windows_one_way(fabric: Fabric) {
    let mut world = cramped(fabric);
    let builder = fabric.builder().stream_window(10_000).send_backlog(200_000);
    let server = world.add(builder.clone());
    let mut streams = Vec::new();
    for _ in 0..if world.simulation.is_some() { 40 } else { 6 } {
        let client = world.add(builder.clone());
        match world.try_connect(client, server) {
            Ok((near, far)) => streams.push(world.open(near, far)),
            Err(error) => assert!(fabric.qp == QpKind::Xrc && streams.len() > 1, "{error}"),
        }
    }
    let messages: Vec<_> = (0..100).map(|nth| pattern(nth, 1000)).collect();
    for &(ours, _) in &streams {
        messages.iter().for_each(|message| world.write(ours, message));
    }
    for (_, theirs) in streams {
        assert!(world.until_read(theirs, messages.len()) == messages);
    }
}

pub fn a_caller_that_takes_no_replies_is_refused_and_others_are_served(fabric: Fabric) {
    const LEN: usize = 8 << 20;
    let builder = fabric.builder().max_message_len(LEN);
    let (mut world, near, far) = World::pair_with(fabric, builder.clone(), builder.clone());
    let other = world.add(builder);
    let (apart, _) = world.connect(other, far.0);
    let calls = [(); 12].map(|()| world.call(near, "grow", &LEN.to_le_bytes()));
    world.worker(near.0).flush();
    world.members[near.0].paused = true;
    world.until("the replies pile up", |world| world.stats(far.0).channel_bytes > 64 << 20);
    world.prove(apart);
    assert_eq!(world.stats(far.0).channel_bytes, 9 * LEN);

    calls[..9].iter().for_each(|call| world.worker(near.0).cancel(call.1));
    world.members[near.0].paused = false;
    let error = world.reply_to(calls[11]).unwrap_err();
    assert_eq!(verdict(&error), (ErrorKind::Overloaded, Outcome::Refused));
    world.until_quiet();
}
