//! Messages arrive whole, once and in order.

use verbline::{Event, SendError};

use crate::world::{Fabric, World, pattern};

pub fn every_size_around_every_threshold_arrives_intact(fabric: Fabric) {
    let thresholds = [1, 32, 44, 164, 176, 4072, 8244, 2 * 8244, 256 << 10];
    let sizes = thresholds.into_iter().flat_map(|size| [size - 1, size, size + 1]).chain([1 << 20]);
    let messages: Vec<_> = sizes.map(|size| pattern(size, size)).collect();
    let (mut world, client, server) = World::pair(fabric);
    // One at a time, so that each is alone in its packet, and then all together.
    for (sent, message) in messages.iter().enumerate() {
        world.send(client, message);
        world.until_received(server, sent + 1);
    }
    messages.iter().for_each(|message| world.send(server, message));
    assert!(world.received(server) == messages);
    assert!(world.until_received(client, messages.len()) == messages);
}

pub fn a_message_written_in_place_equals_one_that_is_copied(fabric: Fabric) {
    let (mut world, client, server) = World::pair(fabric);
    let messages = [0, 7, 32, 4000, 9000, 100_000, 5].map(|len| pattern(len, len));
    for message in &messages {
        let fill = |buffer: &mut [u8]| buffer.copy_from_slice(message);
        world.worker(client.0).send_in_place(client.1, message.len(), fill).unwrap();
    }
    assert!(world.until_received(server, messages.len()) == messages);
}

pub fn messages_sent_before_the_connection_is_up_arrive_in_order(fabric: Fabric) {
    let mut world = World::new(fabric);
    let (client, server) = (world.add(fabric.builder()), world.add(fabric.builder()));
    let address = world.listen(server);
    let near = world.dial(client, address);
    let messages = [3, 20_000, 0].map(|len| pattern(len, len));
    messages.iter().for_each(|message| world.try_send(near, message).unwrap());
    world.worker(client).close(near.1);
    assert!(world.until_closed(near).error.is_none());
    assert!(world.record(server).messages.values().eq([&messages]));
}

pub fn a_lone_message_leaves_without_a_poll_and_is_confirmed_without_more_traffic(fabric: Fabric) {
    let (mut world, client, server) = World::pair(fabric);
    world.members[client.0].paused = true;
    world.try_send(client, b"alone").unwrap();
    assert_eq!(world.until_received(server, 1), [b"alone"]);
    world.members[client.0].paused = false;
    world.until("it is confirmed", |world| world.worker(client.0).unconfirmed(client.1) == Some(0));
}

pub fn later_messages_share_packets_and_a_flush_sends_them(fabric: Fabric) {
    let (mut world, client, server) = World::pair(fabric);
    world.members[client.0].paused = true;
    let posts = world.stats(client.0).posts;
    let messages: Vec<_> = (0..20).map(|seed| pattern(seed, 32)).collect();
    messages.iter().for_each(|message| world.try_send(client, message).unwrap());
    world.worker(client.0).flush();
    assert_eq!(world.stats(client.0).posts - posts, 2);
    assert_eq!(world.until_received(server, messages.len()), messages);
}

pub fn a_stream_without_packing_arrives_in_order(fabric: Fabric) {
    let unpacked = fabric.builder().packing(false);
    let (mut world, client, server) = World::pair_with(fabric, unpacked, fabric.builder());
    let messages: Vec<_> = (0..fabric.scaled(20_000, 300)).map(|n| pattern(n, n % 100)).collect();
    messages.iter().for_each(|message| world.send(client, message));
    assert!(world.until_received(server, messages.len()) == messages);
}

pub fn a_handler_can_reply_from_the_borrowed_payload(fabric: Fabric) {
    let (mut world, client, server) = World::pair(fabric);
    world.members[server.0].paused = true;
    let messages = [32, 5000, 50_000, 1].map(|len| pattern(len, len));
    messages.iter().for_each(|message| world.send(client, message));
    world.until("the echoes return", |world| {
        world.worker(server.0).poll(|worker, event| {
            if let Event::Message { connection, payload, .. } = event {
                worker.send(connection, payload).unwrap();
            }
        });
        world.received(client).len() == messages.len()
    });
    assert!(world.received(client) == messages);
}

pub fn the_lower_of_the_two_limits_refuses_a_message_and_nothing_else(fabric: Fabric) {
    let strict = fabric.builder().max_message_len(100);
    let (mut world, client, server) = World::pair_with(fabric, fabric.builder(), strict);
    for _ in 0..3 {
        let refusal = world.try_send(client, &[0; 101]);
        assert!(matches!(refusal, Err(SendError::TooLarge { len: 101, limit: 100, .. })));
        world.send(client, &[1; 100]);
    }
    assert_eq!(world.until_received(server, 3), [[1; 100]; 3]);
}

pub fn the_connection_reports_what_it_uses(fabric: Fabric) {
    let (mut world, client, server) = World::pair(fabric);
    for end in [client, server] {
        let info = world.worker(end.0).info(end.1).unwrap();
        assert_eq!((info.transport, info.qp, info.peer_worker), (fabric.transport, fabric.qp, 0));
    }
}
