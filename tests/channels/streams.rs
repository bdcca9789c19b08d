//! Streams.

use std::time::Duration;

use verbline::{CallOptions, ErrorKind as Kind, Outcome, SendError};

use crate::actions::verdict;
use crate::record::pattern;
use crate::world::{Fabric, World};

pub fn messages_of_every_size_arrive_in_order_both_ways(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    let (ours, theirs) = world.open(near, far);
    let messages: Vec<_> = fabric.thresholds().into_iter().map(|len| pattern(len, len)).collect();
    for message in &messages {
        world.write(ours, message);
        world.write(theirs, message);
    }
    for stream in [ours, theirs] {
        assert!(world.until_read(stream, messages.len()) == messages);
    }
}

pub fn the_least_window_and_backlog_still_carry_every_size(fabric: Fabric) {
    let builder = fabric.builder().stream_window(1).send_backlog(0);
    let (mut world, near, far) = World::pair_with(fabric, builder.clone(), builder);
    let (ours, theirs) = world.open(near, far);
    let messages = [0, 300_000, 1, 20_000, 300_000, 0].map(|len| pattern(len, len));
    messages.iter().for_each(|message| world.write(ours, message));
    assert!(world.until_read(theirs, messages.len()) == messages);
}

pub fn either_half_can_finish_first_while_the_other_goes_on(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    for opener_first in [true, false] {
        let (ours, theirs) = world.open(near, far);
        let (first, second) = if opener_first { (ours, theirs) } else { (theirs, ours) };
        world.write(first, b"question");
        world.worker(first.0).finish(first.1);
        assert_eq!(world.worker(first.0).write(first.1, b""), Err(SendError::Closed));
        world.until("the finish arrives", |world| world.stream(second).finished);
        world.write(second, b"answer");
        world.worker(second.0).finish(second.1);
        for (stream, heard) in [(first, "answer"), (second, "question")] {
            assert!(world.end_of(stream).is_none());
            assert!(world.stream(stream).finished && world.stream(stream).messages == [heard]);
        }
    }
    world.until_quiet();
}

pub fn releasing_delivers_what_was_written_and_discards_what_comes(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    let (ours, theirs) = world.open(near, far);
    let written = world.fill(theirs, &[1; 5000]);
    world.write(ours, &pattern(0, 300_000));
    world.worker(far.0).release(theirs.1);
    assert!(world.end_of(ours).is_none() && world.end_of(theirs).is_none());
    assert_eq!([ours, theirs].map(|stream| world.stream(stream).messages.len()), [written, 0]);

    let (ours, theirs) = world.open(near, far);
    world.write(ours, b"last");
    world.worker(near.0).release(ours.1);
    (0..6).for_each(|nth| world.write(theirs, &pattern(nth, 100_000 * nth)));
    world.worker(far.0).finish(theirs.1);
    assert!(world.end_of(ours).is_none() && world.end_of(theirs).is_none());
    assert_eq!([ours, theirs].map(|stream| world.stream(stream).messages.len()), [0, 1]);
    world.until_quiet();
}

pub fn a_rejection_follows_what_was_written_and_reaches_even_a_released_stream(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    for released in [false, true] {
        let (ours, theirs) = world.open(near, far);
        assert_eq!(world.worker(near.0).reject_stream(ours.1, "no"), Err(SendError::Closed));
        if released {
            world.worker(near.0).release(ours.1);
        }
        let written = world.fill(theirs, &[1; 5000]);
        world.worker(far.0).reject_stream(theirs.1, "enough").unwrap();
        let error = world.end_of(ours).unwrap();
        assert_eq!(verdict(&error), (Kind::Remote, Outcome::Failed));
        assert!(error.to_string().ends_with("enough"), "{error}");
        assert_eq!(world.stream(ours).messages.len(), if released { 0 } else { written });
        assert!(world.end_of(theirs).is_none());
    }
    world.until_quiet();
}

pub fn either_side_or_a_timeout_can_end_a_stream_in_mid_message(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    for (by_opener, len) in [(true, 200_000), (false, 200_000), (true, 4 << 20), (false, 4 << 20)] {
        let (ours, theirs) = world.open(near, far);
        [ours, theirs].into_iter().for_each(|stream| world.write(stream, &pattern(0, len)));
        (0..3).for_each(|_| world.step());
        let (member, stream) = if by_opener { ours } else { theirs };
        world.worker(member).cancel_stream(stream);
        for stream in [ours, theirs] {
            assert_eq!(world.end_of(stream).unwrap().kind(), Kind::Cancelled);
        }
    }
    let options = CallOptions::new().timeout(Duration::from_millis(5)).metadata("key", "value");
    let stream = world.worker(near.0).open_with(near.1, "talk", &options).unwrap();
    assert_eq!(world.end_of((near.0, stream)).unwrap().kind(), Kind::TimedOut);
    world.until_quiet();
    assert_eq!(world.record(far.0).opened[4].metadata.get("key"), Some(&b"value"[..]));
}

pub fn a_paused_stream_takes_one_window_and_holds_up_no_other(fabric: Fabric) {
    let builder = fabric.builder().stream_window(10_640).send_backlog(10_640);
    let (mut world, near, far) = World::pair_with(fabric, builder.clone(), builder);
    let [(ours, theirs), other] = [(); 2].map(|()| world.open(near, far));
    world.worker(far.0).pause_stream(theirs.1, true);
    (0..20).for_each(|nth| world.write(ours, &pattern(nth, 1000)));
    world.until_read(theirs, 10);
    (0..100).for_each(|nth| world.write(other.0, &pattern(nth, 1000)));
    world.until_read(other.1, 100);
    world.prove(near);
    assert_eq!((world.stream(theirs).messages.len(), world.fill(ours, b"")), (10, 0));

    world.stream(ours).writable = false;
    world.worker(far.0).pause_stream(theirs.1, false);
    world.until("it is writable", |world| world.stream(ours).writable);
    let expected: Vec<_> = (0..20).map(|nth| pattern(nth, 1000)).collect();
    assert!(world.until_read(theirs, 20) == expected);
}
