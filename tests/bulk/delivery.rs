//! Long payloads arrive whole, in order, by the expected means and without holding up short ones.

use verbline::{Bytes, CallOptions, Event, Lag, Node};

use crate::record::pattern;
use crate::support::{MIB, THRESHOLD, payload};
use crate::world::{End, Fabric, World};

pub fn every_kind_of_payload_arrives_either_side_of_every_threshold(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    let (ours, theirs) = world.open(near, far);
    let (topic, subscription) = (world.topic(near.0, "t"), world.subscribe(far, "t", Lag::Wait));
    let mut read = 0;
    // What needs no leave, which is also one READ; rendezvous; one slice; and two.
    let lens = [256 << 10, THRESHOLD, MIB, 2 * MIB].into_iter().flat_map(|at| at - 1..=at + 1);
    for (count, len) in (1..).zip(lens) {
        let message = pattern(count, len);
        assert_eq!(world.carry(near, far, len), fabric.read_of(len));
        assert!(world.ask(near, "echo", &message).unwrap() == message, "a call of {len}");
        world.write(ours, &message);
        assert!(world.until_read(theirs, count)[count - 1] == message, "an item of {len}");
        world.publish(topic, &message);
        let published = &world.until_accounted(subscription, count as u64).payloads[count - 1];
        assert!(*published == message, "a publication of {len}");
        read += fabric.read_of(len);
        assert_eq!([near, far].map(|end| world.stats(end.0).read_bytes), [read, 4 * read]);
    }
    world.worker(near.0).close(near.1);
    assert!(world.until_closed(near).is_none());
    world.until_released();
}

pub fn long_messages_keep_their_place_and_a_close_waits_for_them(fabric: Fabric) {
    let lens = [THRESHOLD, 1, 0, MIB + 1, THRESHOLD + 1, 300_000, 9, THRESHOLD];
    let messages: Vec<_> = (0..).zip(lens).map(|(seed, len)| payload(seed, len)).collect();
    // A backlog that takes them all, and one that takes a long message only when it is empty.
    for backlog in [4 * MIB, 1000] {
        let mut world = World::new(fabric);
        let client = world.add(fabric.builder().send_backlog(backlog));
        let server = world.add(fabric.builder());
        let near = world.dial(client, server);
        messages.iter().for_each(|message| world.send(near, message));
        world.worker(client).close(near.1);
        world.until("it closes", |world| {
            let delivered = world.record(server).messages.len();
            let unconfirmed = world.worker(client).unconfirmed(near.1);
            assert!(unconfirmed != Some(0) || delivered == messages.len());
            unconfirmed.is_none()
        });
        assert!(world.until_closed(near).is_none());
        assert!(world.record(server).messages == messages);
        world.until_released();
    }
}

pub fn bytes_are_shared_on_the_way_out_and_kept_without_a_copy(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    let (stream, _) = world.open(near, far);
    let (topic, _) = (world.topic(near.0, "t"), world.subscribe(far, "t", Lag::Wait));
    let (_, held) = world.hold(far, near, &CallOptions::new());
    let all = [0, 1, 2, 3, 4].map(|seed| payload(seed, MIB));
    let worker = world.worker(near.0);
    worker.send_bytes(near.1, &all[0]).unwrap();
    worker.call_bytes(near.1, "hold", &all[1], &CallOptions::new()).unwrap();
    worker.reply_bytes(held, &all[2]).unwrap();
    worker.write_bytes(stream.1, &all[3]).unwrap();
    worker.publish_bytes(topic.1, &all[4]).unwrap();
    assert!(!all.iter().any(Bytes::is_unique));

    let mut arrived = Vec::new();
    world.members[far.0].paused = true;
    world.until("all have arrived and been let go of", |world| {
        world.worker(far.0).poll(|worker, event| {
            if let Event::Message { payload, .. }
            | Event::Request { payload, .. }
            | Event::Reply { result: Ok(payload), .. }
            | Event::StreamMessage { payload, .. }
            | Event::Publication { payload, .. } = event
            {
                let kept = worker.keep(payload);
                assert_eq!(kept.as_ptr(), payload.as_ptr());
                arrived.push(kept);
            }
        });
        arrived.len() == all.len() && all.iter().all(Bytes::is_unique)
    });
    arrived.sort();
    assert!(arrived == all);
}

pub fn short_calls_overtake_a_long_transfer_either_way(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    let message = payload(0, 16 * MIB);
    world.send(near, &message);
    world.until_under_way(near.0, far.0);
    [near, far, near, far].into_iter().for_each(|end| world.prove(end));
    assert!(world.record(far.0).messages.is_empty(), "the calls waited for the transfer");
    assert!(world.next_message(far.0) == message);
}

pub fn a_buffer_of_256_mib_arrives_intact(fabric: Fabric) {
    const LEN: usize = 256 * MIB;
    let (mut world, End(client, connection), far) = World::pair(fabric);
    let mut buffer = world.worker(client).buffer(LEN).unwrap();
    for (seed, part) in buffer.chunks_mut(MIB).enumerate() {
        part.copy_from_slice(&pattern(seed, MIB));
    }
    let message = Bytes::from(buffer);
    world.send(End(client, connection), &message);
    assert!(world.next_message(far.0) == message);
    assert_eq!(world.stats(far.0).read_bytes, LEN as u64);
    world.until_released();
}

pub fn a_nodes_buffer_makes_a_round_trip(fabric: Fabric) {
    let start = || Node::builder().transport(fabric.transport.unwrap()).start().unwrap();
    let (client, server) = (start(), start());
    server.serve("echo", |request| async move { Ok(request.into_body()) }).unwrap();
    let peer = client.peer(server.listen("127.0.0.1:0").unwrap());
    let mut buffer = client.buffer(3 * MIB).unwrap();
    assert!(buffer.iter().all(|&byte| byte == 0));
    buffer.copy_from_slice(&pattern(1, 3 * MIB));
    let part = Bytes::from(buffer).slice(1..);
    assert!(peer.call("echo", part.clone()).wait().unwrap() == part);
    assert!(Bytes::from(client.buffer(0).unwrap()).is_empty());
    assert_eq!(client.buffer(usize::MAX).unwrap_err().kind(), verbline::ErrorKind::Exhausted);
}
