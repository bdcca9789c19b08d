//! Clean closes, aborts, and teardown under load.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use verbline::{ErrorKind, Event, SendError};

use crate::world::{End, Fabric, World, pattern};

pub fn a_clean_close_delivers_what_both_sides_had_accepted(fabric: Fabric) {
    let (mut world, client, server) = World::pair(fabric);
    let messages: Vec<_> = (0..30).map(|seed| pattern(seed, 5000)).collect();
    for message in &messages {
        world.try_send(client, message).unwrap();
        world.try_send(server, message).unwrap();
    }
    world.worker(client.0).close(client.1);
    assert_eq!(world.try_send(client, b"late"), Err(SendError::Closed));
    for end in [client, server] {
        let closure = world.until_closed(end);
        assert!(closure.error.is_none() && closure.unconfirmed == 0, "{closure:?}");
        assert!(world.received(end) == messages);
        world.until_empty(end.0);
    }
}

pub fn closing_from_both_sides_at_once_is_clean(fabric: Fabric) {
    let (mut world, client, server) = World::pair(fabric);
    [client, server].iter().for_each(|end| world.worker(end.0).close(end.1));
    for end in [client, server] {
        assert!(world.until_closed(end).error.is_none());
    }
}

pub fn a_close_stays_clean_when_its_worker_is_dropped_at_once(fabric: Fabric) {
    let (mut world, client, server) = World::pair(fabric);
    world.send(client, b"last");
    world.worker(client.0).close(client.1);
    assert!(world.until_closed(client).error.is_none());
    world.members[client.0].worker = None;
    assert!(world.until_closed(server).error.is_none());
    assert_eq!(world.received(server), [b"last"]);
}

pub fn an_abort_or_a_dropped_worker_reads_differently_from_a_close(fabric: Fabric) {
    let (mut world, client, server) = World::pair(fabric);
    world.worker(client.0).abort(client.1);
    for end in [client, server] {
        assert_eq!(world.until_failed(end).kind(), ErrorKind::Aborted);
    }
    let (mut world, client, server) = World::pair(fabric);
    world.members[server.0].worker = None;
    let error = world.until_failed(client);
    assert!(error.to_string().contains("its worker was dropped"), "{error}");
    world.until_empty(client.0);
}

pub fn messages_that_an_aborting_peer_never_saw_are_unconfirmed_and_the_close_unclean(
    fabric: Fabric,
) {
    let (mut world, client, server) = World::pair(fabric);
    // A second connection keeps shared QPs alive, and acknowledging.
    let address = world.listen(server.0);
    world.connect(client.0, server.0, address);
    world.members[client.0].paused = true;
    world.worker(server.0).close(server.1);
    world.worker(server.0).flush();
    world.worker(server.0).abort(server.1);
    world.until_closed(server);
    world.try_send(client, b"too late").unwrap();
    world.members[client.0].paused = false;
    let closure = world.until_closed(client);
    assert!(closure.error.is_some() && closure.unconfirmed == 1, "{closure:?}");
}

pub fn a_message_from_a_peer_that_has_left_still_comes_after_connected(fabric: Fabric) {
    let mut world = World::new(fabric);
    let (client, server) = (world.add(fabric.builder()), world.add(fabric.builder()));
    let address = world.listen(server);
    let near = world.dial(client, address);
    world.members[server].paused = true;
    world.until("the server has greeted and aborted", |world| {
        let mut done = false;
        world.worker(server).poll(|worker, event| match event {
            Event::Connected { connection, .. } => {
                worker.send(connection, b"go away").unwrap();
                worker.abort(connection);
            }
            other => done |= matches!(other, Event::Closed { .. }),
        });
        world.members[client].paused |= world.stats(server).posts > 0;
        done
    });
    world.members[client].paused = false;
    world.until_closed(near);
    assert!(world.received(near).len() <= world.record(client).connected.len());
}

pub fn an_old_id_does_not_reach_the_next_connection_in_its_place(fabric: Fabric) {
    let (mut world, old, server) = World::pair(fabric);
    world.worker(old.0).close(old.1);
    world.until_empty(old.0);
    let address = world.listen(server.0);
    let (new, far) = world.connect(old.0, server.0, address);
    assert_eq!(world.try_send(old, b"stale"), Err(SendError::Closed));
    world.worker(old.0).abort(old.1);
    world.send(new, b"fresh");
    assert_eq!(world.until_received(far, 1), [b"fresh"]);
}

pub fn aborting_at_any_point_of_the_set_up_leaves_nothing_behind(fabric: Fabric) {
    let (mut world, client, server) = World::pair(fabric);
    let address = world.listen(server.0);
    for steps in 0..fabric.scaled(60, 10) {
        let end = world.dial(client.0, address);
        (0..steps * steps / 4).for_each(|_| world.step());
        world.worker(end.0).abort(end.1);
        assert_eq!(world.until_failed(end).kind(), ErrorKind::Aborted);
    }
    world.send(client, b"still here");
    world.worker(client.0).close(client.1);
    assert_eq!(world.until_received(server, 1), [b"still here"]);
    [client.0, server.0].into_iter().for_each(|member| world.until_empty(member));
}

pub fn a_panicking_handler_costs_one_connection_and_no_buffer(fabric: Fabric) {
    let (mut world, doomed, far) = World::pair(fabric);
    let address = world.listen(far.0);
    let (other, other_far) = world.connect(doomed.0, far.0, address);
    world.members[far.0].paused = true;
    world.send(doomed, b"boom");
    world.until("the handler panics", |world| {
        let explode =
            |_: &mut _, event: Event<'_>| assert!(!matches!(event, Event::Message { .. }));
        catch_unwind(AssertUnwindSafe(|| world.worker(far.0).poll(explode))).is_err()
    });
    world.members[far.0].paused = false;
    assert!(world.until_failed(far).to_string().contains("panicked"));
    world.send(other, b"fine");
    world.worker(other.0).close(other.1);
    assert_eq!(world.until_received(other_far, 1), [b"fine"]);
    world.until_empty(far.0);
}

pub fn dropping_one_worker_leaves_its_siblings_connections_running(fabric: Fabric) {
    let mut world = World::new(fabric);
    let client = world.add(fabric.builder());
    let servers = world.add_node(fabric.builder(), 2);
    let [(doomed, _), (kept, far)] = [servers[0], servers[1]].map(|server| {
        let address = world.listen(server);
        world.connect(client, server, address)
    });
    world.members[servers[0]].worker = None;
    // Before the client has heard, so that these do go out.
    (0..3).for_each(|_| world.try_send(doomed, &[0; 5000]).unwrap());
    world.until_failed(doomed);
    let bulk = pattern(0, 2 << 20);
    world.send(kept, &bulk);
    assert!(world.until_received(far, 1) == [bulk]);
}

/// Each message names its connection and its place, so a misrouted completion would show.
fn numbered(connection: usize, sequence: usize) -> Vec<u8> {
    let filler = pattern(connection + sequence, [0, 20, 300, 5000][sequence % 4]);
    [&(connection as u32).to_le_bytes()[..], &(sequence as u32).to_le_bytes(), &filler].concat()
}

pub fn tearing_down_half_of_many_connections_under_load_harms_none_of_the_rest(fabric: Fabric) {
    let (count, rounds) = (fabric.scaled(1000, 200), fabric.scaled(24, 8));
    let mut world = World::new(fabric);
    let (client, server) = (world.add(fabric.builder()), world.add(fabric.builder()));
    let address = world.listen(server);
    let ends: Vec<_> = (0..count).map(|_| world.dial(client, address)).collect();
    world.until("all are up", |world| world.record(client).connected.len() == count);
    let qps = if fabric.qp == verbline::QpKind::Rc { count } else { 1 };
    assert_eq!([world.stats(client).qps, world.stats(server).qps], [qps; 2]);

    let mut accepted = vec![0; count];
    for round in 0..rounds {
        for (index, &end) in ends.iter().enumerate() {
            if world.try_send(end, &numbered(index, accepted[index])).is_ok() {
                accepted[index] += 1;
            }
            // A quarter from this side, spread over the rounds, with sends outstanding.
            if index % 4 == 0 && round == 1 + index / 4 % (rounds - 1) {
                world.worker(client).abort(end.1);
            }
            if index % 16 == 0 {
                world.step();
            }
        }
        // And a quarter from the other, once a message has told it which they are.
        world.until("the server has heard all", |world| {
            world.record(server).messages.len() == count
        });
        let heard = world.record(server).messages.iter();
        let doomed: Vec<_> =
            heard.filter(|(_, got)| got[0][0] % 4 == 1).map(|(&id, _)| id).collect();
        doomed
            .into_iter()
            .filter(|_| round >= rounds / 2)
            .for_each(|id| world.worker(server).abort(id));
    }
    ends.iter().for_each(|end| world.worker(client).close(end.1));
    [client, server].into_iter().for_each(|member| world.until_empty(member));

    let sender_of = |got: &[Vec<u8>]| u32::from_le_bytes(got[0][..4].try_into().unwrap()) as usize;
    let far: BTreeMap<_, _> = world
        .record(server)
        .messages
        .iter()
        .map(|(&id, got)| (sender_of(got), End(server, id)))
        .collect();
    let mut torn_down = 0;
    for (index, &end) in ends.iter().enumerate() {
        let got = far.get(&index).map_or(&[][..], |&far| world.received(far));
        assert!(got.iter().enumerate().all(|(sequence, got)| *got == numbered(index, sequence)));
        let closure = world.closure(end).unwrap();
        if index % 4 < 2 && closure.error.is_some() {
            torn_down += 1;
            assert!(
                got.len() <= accepted[index] && closure.unconfirmed as usize <= accepted[index]
            );
            // Whichever side aborts, only what the sender is told of may be lost.
            assert!(got.len() + closure.unconfirmed as usize >= accepted[index]);
        } else {
            assert!(closure.error.is_none(), "{closure:?}");
            assert_eq!(got.len(), rounds);
        }
    }
    assert_eq!(torn_down, count / 2);
}
