//! Channels on a connection that ends.

use std::time::Duration;

use verbline::{CallOptions, ConnectOptions, ErrorKind as Kind, Lag, Outcome, SendError};

use crate::actions::verdict;
use crate::record::pattern;
use crate::world::{End, Fabric, World};

pub fn a_clean_close_from_either_side_answers_the_calls_in_flight(fabric: Fabric) {
    for by_caller in [true, false] {
        let (mut world, near, far) = World::pair(fabric);
        let (deferred, held) = world.hold(near, far, &CallOptions::new());
        let long = world.call(near, "echo", &pattern(0, 600_000));
        world.until("it has begun", |world| world.stats(far.0).channel_bytes > 0);
        let closer = if by_caller { near } else { far };
        world.worker(closer.0).close(closer.1);
        assert_eq!(world.worker(closer.0).call(closer.1, "echo", b""), Err(SendError::Closed));
        let error = world.ask(if by_caller { far } else { near }, "echo", b"").unwrap_err();
        assert_eq!(verdict(&error), (Kind::Closed, Outcome::Refused));

        assert!(world.reply_to(long).unwrap() == pattern(0, 600_000));
        world.worker(far.0).reply(held, b"at last").unwrap();
        assert_eq!(world.reply_to(deferred).unwrap(), "at last");
        assert!(world.until_closed(near).is_none() && world.until_closed(far).is_none());
        world.until_empty();
    }
}

pub fn a_clean_close_delivers_what_streams_and_topics_had_accepted(fabric: Fabric) {
    for closers in [[true, false], [false, true], [true, true]] {
        let (mut world, near, far) = World::pair(fabric);
        let (ours, theirs) = world.open(near, far);
        let (topic, subscription) =
            (world.topic(far.0, "t"), world.subscribe(near, "t", Lag::Wait));
        let written = [ours, theirs].map(|stream| world.fill(stream, &[7; 3000]));
        let publisher = world.worker(far.0);
        let published = std::iter::from_fn(|| publisher.publish(topic.1, &[7; 3000]).ok()).count();
        for (end, _) in [near, far].into_iter().zip(closers).filter(|(_, closes)| *closes) {
            world.worker(end.0).close(end.1);
        }
        assert!(world.until_closed(near).is_none() && world.until_closed(far).is_none());
        assert_eq!([theirs, ours].map(|stream| world.stream(stream).messages.len()), written);
        assert_eq!(world.subscription(subscription).delivered, published as u64);
        assert_eq!(world.end_of(ours).unwrap().kind(), Kind::Closed);
        world.until_empty();
    }
}

pub fn an_abort_or_a_dropped_worker_ends_every_channel_before_the_connection(fabric: Fabric) {
    for dropped in [false, true] {
        let (mut world, near, far) = World::pair(fabric);
        let (call, _) = world.hold(near, far, &CallOptions::new());
        let (_, held) = world.hold(far, near, &CallOptions::new());
        let (stream, _) = world.open(near, far);
        let subscription = world.subscribe(near, "theirs", Lag::Wait);
        let topic = world.topic(near.0, "ours");
        world.subscribe(far, "ours", Lag::Wait);
        world.members[far.0].paused = true;
        let unsent = world.call(near, "echo", &pattern(0, 300_000));
        while world.worker(near.0).publish(topic.1, &[0; 3000]).is_ok() {}
        match dropped {
            true => world.members[far.0].worker = None,
            false => world.worker(far.0).abort(far.1),
        }

        assert_eq!(world.until_closed(near).unwrap().kind(), Kind::Aborted);
        assert_eq!(verdict(&world.reply_to(call).unwrap_err()), (Kind::Aborted, Outcome::Unknown));
        assert_eq!(
            verdict(&world.reply_to(unsent).unwrap_err()),
            (Kind::Aborted, Outcome::NotSent)
        );
        assert_eq!(world.until_cancelled(near.0, held).kind(), Kind::Aborted);
        assert_eq!(world.end_of(stream).unwrap().kind(), Kind::Aborted);
        assert_eq!(world.until_unsubscribed(subscription).unwrap().kind(), Kind::Aborted);
        assert!(world.record(near.0).writable_topics.contains(&topic.1));
        world.members[far.0].paused = false;
        world.until_empty();
    }
}

/// Only XRC, and RC on an adapter, confirm anything while the receiver is not polled.
pub fn confirmed_messages_outlive_an_abort_that_comes_before_the_receiver_polls(fabric: Fabric) {
    for len in [32, 8000] {
        let (mut world, near, far) = World::pair(fabric);
        world.prove(near);
        world.pass(Duration::from_millis(1));
        world.members[far.0].paused = true;
        let messages = [0, 1].map(|nth| pattern(nth, len));
        messages.iter().for_each(|message| world.worker(near.0).send(near.1, message).unwrap());
        world.until("both are confirmed", |world| {
            world.worker(near.0).unconfirmed(near.1) == Some(0)
        });
        world.worker(near.0).abort(near.1);
        world.until("the QP is gone", |world| world.stats(near.0).qps == 0);
        // This takes the session that told of the abort, so the receiver's node has heard of it.
        let options = ConnectOptions::new().worker(1);
        let address = world.address_of(far.0);
        let probe = world.worker(near.0).connect_with(address, options).unwrap();
        world.until_closed(End(near.0, probe)).unwrap();

        world.members[far.0].paused = false;
        assert_eq!(world.until_closed(far).unwrap().kind(), Kind::Aborted);
        assert!(world.record(far.0).messages == messages);
        world.until_empty();
    }
}
