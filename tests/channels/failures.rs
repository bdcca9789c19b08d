//! Calls that fail, and what their errors say became of them.

use std::time::Duration;

use verbline::{CallOptions, ErrorKind as Kind, Outcome, SendError};

use crate::actions::verdict;
use crate::record::pattern;
use crate::world::{Fabric, World};

pub fn an_unknown_method_is_refused_by_name_until_it_is_served(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    for (method, len) in [("late", 0), ("late", 20_000), ("late", 300_000), ("talk", 0)] {
        let error = world.ask(near, method, &pattern(0, len)).unwrap_err();
        assert_eq!(verdict(&error), (Kind::UnknownMethod, Outcome::Refused));
        assert!(error.to_string().contains(method), "{error}");
    }
    let stream = world.worker(near.0).open(near.1, "echo").unwrap();
    let error = world.end_of((near.0, stream)).unwrap();
    assert_eq!(verdict(&error), (Kind::UnknownMethod, Outcome::Refused));
    assert!(world.record(far.0).requests.is_empty());

    world.worker(far.0).serve("late").unwrap();
    assert_eq!(world.ask(near, "late", b"now").unwrap(), b"now"[..]);
    assert_eq!(world.worker(far.0).serve("late").unwrap_err().kind(), Kind::InvalidInput);
    let refusal = world.worker(near.0).call(near.1, "", b"");
    assert!(matches!(refusal, Err(SendError::InvalidName { .. })));
    world.until_quiet();
}

pub fn a_rejection_carries_the_start_of_its_reason_escaped(fabric: Fabric) {
    let (mut world, near, _) = World::pair(fabric);
    let long = "é".repeat(3000);
    for (reason, shown) in [("", ""), ("no\nway", "no\\nway"), (&long, &long[..4096])] {
        let error = world.ask(near, "fail", reason.as_bytes()).unwrap_err();
        assert_eq!(verdict(&error), (Kind::Remote, Outcome::Failed));
        assert_eq!(error.to_string(), format!("the handler failed: {shown}"));
    }
    world.until_quiet();
}

pub fn a_panicking_callback_fails_that_call_alone(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    for (nth, len) in [32, 20_000].into_iter().enumerate() {
        let request = pattern(0, len);
        let calls = ["echo", "panic", "echo"].map(|method| world.call(near, method, &request));
        let [before, failed, after] = calls.map(|call| world.reply_to(call));
        assert!(before.unwrap() == request && after.unwrap() == request);
        assert_eq!(verdict(&failed.unwrap_err()), (Kind::Remote, Outcome::Failed));
        assert_eq!(world.record(far.0).panics, nth + 1);
    }
    world.until_quiet();
}

pub fn calls_beyond_the_servers_limit_are_refused_and_refusals_take_no_place(fabric: Fabric) {
    let (mut world, near, far) =
        World::pair_with(fabric, fabric.builder(), fabric.builder().max_calls(2));
    let (_, held) = world.hold(near, far, &CallOptions::new());
    (0..50).for_each(|_| _ = world.call(near, "missing", b""));
    world.prove(near);

    world.hold(near, far, &CallOptions::new());
    for len in [0, 300_000] {
        let error = world.ask(near, "echo", &pattern(0, len)).unwrap_err();
        assert_eq!(verdict(&error), (Kind::Overloaded, Outcome::Refused));
    }
    assert_eq!(world.record(far.0).requests.len(), 3);
    world.worker(far.0).reply(held, b"").unwrap();
    world.prove(near);
}

pub fn too_large_a_request_is_not_sent_and_too_large_a_reply_fails_its_call(fabric: Fabric) {
    let mut world = World::new(fabric);
    let client = world.add(fabric.builder());
    let server = world.add(fabric.builder().max_message_len(1000));
    let near = world.dial(client, server);
    let error = world.ask(near, "echo", &[0; 1001]).unwrap_err();
    assert_eq!(verdict(&error), (Kind::TooLarge, Outcome::NotSent));

    assert_eq!(world.ask(near, "echo", &[0; 1000]).unwrap().len(), 1000);
    let refusal = world.worker(client).call(near.1, "echo", &[0; 1001]);
    assert!(matches!(refusal, Err(SendError::TooLarge { len: 1001, limit: 1000, .. })));
    let error = world.ask(near, "grow", &1001usize.to_le_bytes()).unwrap_err();
    assert_eq!(verdict(&error), (Kind::TooLarge, Outcome::Failed));
    world.until_quiet();
}

pub fn a_timeout_ends_the_call_on_both_sides_even_if_one_is_not_polled(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    let brief = CallOptions::new().timeout(Duration::from_millis(5));
    let patient = world.hold(near, far, &CallOptions::new());

    let (call, held) = world.hold(near, far, &brief);
    world.members[near.0].paused = true;
    let error = world.until_cancelled(far.0, held);
    assert!(matches!(error.kind(), Kind::TimedOut | Kind::Cancelled), "{error}");
    assert_eq!(world.worker(far.0).reply(held, b"late"), Err(SendError::Closed));
    world.members[near.0].paused = false;
    assert_eq!(verdict(&world.reply_to(call).unwrap_err()), (Kind::TimedOut, Outcome::Unknown));

    world.members[far.0].paused = true;
    for (len, outcome) in [(32, Outcome::Unknown), (300_000, Outcome::NotSent)] {
        let call = world.call_with(near, "echo", &pattern(0, len), &brief);
        assert_eq!(verdict(&world.reply_to(call).unwrap_err()), (Kind::TimedOut, outcome));
    }
    world.members[far.0].paused = false;
    world.worker(far.0).reply(patient.1, b"").unwrap();
    world.reply_to(patient.0).unwrap();
    world.until_quiet();
    assert!(world.record(far.0).requests.iter().all(|request| request.payload.len() <= 32));
}

pub fn a_cancelled_call_tells_its_handler_if_it_has_one(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    let (call, held) = world.hold(near, far, &CallOptions::new());
    (0..2).for_each(|_| world.worker(near.0).cancel(call.1));
    assert_eq!(verdict(&world.reply_to(call).unwrap_err()), (Kind::Cancelled, Outcome::Unknown));
    assert_eq!(world.until_cancelled(far.0, held).kind(), Kind::Cancelled);
    world.until_quiet();

    // The old id must not reach the call that has its slot now.
    let long = world.call(near, "echo", &pattern(0, 4 << 20));
    world.worker(near.0).cancel(call.1);
    world.until("it has begun", |world| world.stats(far.0).channel_bytes > 0);
    assert!(!world.record(near.0).replies.contains_key(&long.1));
    world.worker(near.0).cancel(long.1);
    assert_eq!(verdict(&world.reply_to(long).unwrap_err()), (Kind::Cancelled, Outcome::NotSent));
    world.until_quiet();
    assert_eq!((world.record(far.0).requests.len(), world.record(far.0).cancelled.len()), (1, 1));
}

pub fn a_call_on_a_connection_that_is_never_made_is_not_sent(fabric: Fabric) {
    let mut world = World::new(fabric);
    let client = world.add(fabric.builder());
    let server = world.add(fabric.builder().max_connections(1));
    world.connect(client, server);
    let near = world.dial(client, server);
    let error = world.ask(near, "echo", b"").unwrap_err();
    assert_eq!(verdict(&error), (Kind::Refused, Outcome::NotSent));
    world.until_closed(near).unwrap();
    assert_eq!(world.worker(client).call(near.1, "echo", b""), Err(SendError::Closed));
}
