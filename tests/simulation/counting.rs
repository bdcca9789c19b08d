//! Every send is accounted for once: across wraps, through errors and with no traffic to help.

use std::time::Duration;

use verbline::sim::{Fault, Quirk};
use verbline::{Transport, Worker};

use crate::networks::conditions_of;
use crate::world::{World, pattern};
use crate::{KINDS, fabric};

/// A send queue's own sequence numbers always begin 100 short of all three.
#[test]
fn traffic_crosses_the_wraps_of_16_24_and_32_bits_on_a_bad_network() {
    const STARTS: &[Quirk] = &[
        Quirk::FirstSequence((1 << 16) - 40),
        Quirk::FirstSequence((1 << 24) - 40),
        Quirk::FirstSequence((1 << 31) - 40),
        Quirk::FirstSequence(u32::MAX - 40),
        Quirk::FirstSequence(u32::MAX),
    ];
    let messages: Vec<_> = (0..300).map(|nth| pattern(nth, nth % 4 * 50)).collect();
    for (qp, start) in KINDS.into_iter().flat_map(|qp| STARTS.chunks(1).map(move |it| (qp, it))) {
        println!("{qp} with {start:?}");
        let mut world = World::new(fabric(qp, start));
        world.sim().set_conditions(conditions_of(215));
        let [client, server] = [(); 2].map(|()| world.add(Worker::builder().packing(false)));
        let address = world.listen(server);
        let (near, far) = world.connect(client, server, address);
        for message in &messages {
            [near, far].into_iter().for_each(|end| world.send(end, message));
        }
        world.worker(client).close(near.1);
        for end in [near, far] {
            assert!(world.until_closed(end).error.is_none() && world.received(end) == messages);
            world.until_empty(end.0);
        }
    }
}

#[test]
fn qp_numbers_above_65_535_that_agree_in_their_low_bits_are_told_apart() {
    for qp in KINDS {
        let mut world = World::new(fabric(qp, &[]));
        let client = world.add(Worker::builder());
        let servers = world.add_node(Worker::builder().no_auth(), 2);
        let links = [0, 1].map(|nth| {
            let address = world.listen(servers[nth]);
            world.connect(client, servers[nth], address)
        });
        for (near, far) in links {
            world.prove(near, far);
            world.prove(far, near);
        }
        // Only a datagram address shows a number, but all of a worker's come from one range.
        let [first, second] = [0, 1].map(|nth| {
            let address = world.worker(servers[nth]).bind_datagrams(Transport::Rdma).unwrap();
            address.to_string().rsplit('/').next().unwrap().parse::<u32>().unwrap()
        });
        assert!(first > 65_535 && second > first && first as u16 == second as u16);
    }
}

#[test]
fn a_post_that_fails_anywhere_in_a_list_leaves_each_message_delivered_or_unconfirmed() {
    const LIST: u64 = 16;
    let messages: Vec<_> = (0..=LIST as usize).map(|nth| pattern(nth, nth % 2 * 500)).collect();
    for (qp, place) in KINDS.into_iter().flat_map(|qp| (0..=LIST).map(move |nth| (qp, nth))) {
        println!("{qp}, post {place}");
        let mut world = World::new(fabric(qp, &[]));
        let [client, server] = [(); 2].map(|()| world.add(Worker::builder().packing(false)));
        let address = world.listen(server);
        let (near, far) = world.connect(client, server, address);
        // That widens the window enough for a whole list.
        world.send(near, &[0; 400_000]);
        world.until_received(far, 1);
        world.pass(Duration::from_millis(1));

        let (host, posts) = (world.hosts[client], world.stats(client).posts);
        world.sim().inject(host, Fault::CallAfter(place));
        messages.iter().for_each(|message| world.try_send(near, message).unwrap());
        world.worker(client).flush();
        assert!(world.stats(client).posts - posts <= 2, "they did not go as a list");
        assert!(world.until_failed(near).to_string().contains("made this call fail"));
        world.until_failed(far);
        let arrived = &world.received(far)[1..];
        assert!(messages.starts_with(arrived) && arrived.len() as u64 <= place);
        let unconfirmed = world.closure(near).unwrap().unconfirmed as usize;
        assert!((messages.len() - arrived.len()..=messages.len()).contains(&unconfirmed));
        [client, server].into_iter().for_each(|member| world.until_empty(member));
    }
}

#[test]
fn a_lone_message_is_confirmed_and_its_memory_back_within_a_millisecond() {
    for qp in KINDS {
        let mut world = World::new(fabric(qp, &[]));
        let (near, _) = world.add_pair();
        for len in [0, 32, 1000, 20_000, 600_000] {
            world.pass(Duration::from_secs(1));
            let start = world.elapsed();
            world.send(near, &vec![0; len]);
            let is_over = |world: &mut World| {
                let stats = world.stats(near.0);
                world.worker(near.0).unconfirmed(near.1) == Some(0)
                    && stats.send_buffers_in_use + stats.sends_outstanding == 0
            };
            // A step polls first and then moves the clock.
            while !is_over(&mut world) {
                let waited = world.elapsed() - start;
                assert!(waited < Duration::from_millis(1), "{qp}, {len} bytes: {waited:?}");
                world.step();
            }
        }
    }
}
