//! Credits, backlogs and stalls.

use std::time::Duration;

use verbline::{ErrorKind, SendError};

use crate::world::{End, Fabric, World, pattern};

/// Sends until the connection is full, and returns what it took.
fn fill(world: &mut World, end: End) -> Vec<Vec<u8>> {
    let messages = (0..10_000).map(|seed| pattern(seed, 3000));
    let taken: Vec<_> =
        messages.take_while(|message| world.try_send(end, message).is_ok()).collect();
    assert_eq!(world.try_send(end, &[0; 3000]), Err(SendError::Full));
    taken
}

pub fn a_full_connection_becomes_writable_and_loses_nothing(fabric: Fabric) {
    let (mut world, client, server) = World::pair(fabric);
    let mut messages = fill(&mut world, client);
    world.until("it is writable", |world| world.record(client.0).writable.contains(&client.1));
    messages.push(pattern(1, 3000));
    world.try_send(client, &pattern(1, 3000)).unwrap();
    assert!(world.until_received(server, messages.len()) == messages);
}

pub fn sixty_four_flooders_are_promised_only_posted_buffers_and_none_starves(fabric: Fabric) {
    const FLOODERS: usize = 64;
    let mut world = World::new(fabric);
    let server = world.add(fabric.builder());
    let address = world.listen(server);
    let nodes = fabric.scaled(8, 2);
    let workers = fabric.scaled(FLOODERS, 4) / nodes;
    let clients: Vec<_> =
        (0..nodes).flat_map(|_| world.add_node(fabric.builder(), workers)).collect();
    let ends: Vec<_> =
        clients.iter().cycle().take(FLOODERS).map(|&c| world.dial(c, address)).collect();
    ends.iter().for_each(|&end| world.until_connected(end));

    // Enough to outlast slow start, in which one UD timeout puts a flow hundreds behind.
    let (message, enough) = (pattern(0, 2000), fabric.scaled(1000, 150));
    let mut counts = std::collections::BTreeMap::new();
    world.until("every flooder gets through", |world| {
        ends.iter().for_each(|&end| while world.try_send(end, &message).is_ok() {});
        let stats = world.stats(server);
        assert!(stats.credits_granted <= stats.receives_posted, "{stats:?}");
        for (connection, messages) in std::mem::take(&mut world.members[server].record.messages) {
            *counts.entry(connection).or_insert(0) += messages.len();
        }
        counts.len() == FLOODERS && counts.values().all(|&count| count >= enough)
    });
    let most = counts.values().max().unwrap();
    assert!(*most <= 20 * enough, "one flooder got {most} while another got {enough}");
}

pub fn an_idle_connection_hands_its_window_back(fabric: Fabric) {
    let (mut world, client, server) = World::pair(fabric);
    let floor = 3;
    world.until("the window grows", |world| {
        fill(world, client);
        world.stats(server.0).credits_granted > 2 * floor
    });
    world.until("it shrinks", |world| world.stats(server.0).credits_granted <= floor);
}

pub fn a_peer_that_stops_polling_holds_up_nobody_else_and_then_loses_nothing(fabric: Fabric) {
    let mut world = World::new(fabric);
    let sender = world.add(fabric.builder());
    let mut links = Vec::new();
    for _ in 0..fabric.scaled(7, 3) {
        let receiver = world.add(fabric.builder());
        let address = world.listen(receiver);
        links.push(world.connect(sender, receiver, address));
    }
    let (lively, lively_far) = links.pop().unwrap();
    let mut stalled = Vec::new();
    for (near, far) in links {
        // First a wide window, so that it holds as much as a connection can.
        let warm_up = fill(&mut world, near).len();
        world.until_received(far, warm_up);
        world.members[far.0].paused = true;
        stalled.push((far, warm_up, fill(&mut world, near)));
    }
    let bulk = pattern(0, 500_000);
    world.send(lively, &bulk);
    assert!(world.until_received(lively_far, 1) == [bulk]);
    for (far, warm_up, messages) in stalled {
        world.members[far.0].paused = false;
        assert!(world.until_received(far, warm_up + messages.len())[warm_up..] == messages);
    }
}

pub fn a_peer_that_never_polls_again_is_reported_as_stalled(fabric: Fabric) {
    let impatient = fabric.builder().stall_timeout(Duration::from_millis(300));
    let (mut world, client, server) = World::pair_with(fabric, impatient, fabric.builder());
    world.members[server.0].paused = true;
    let accepted = fill(&mut world, client).len() as u64;
    assert_eq!(world.until_failed(client).kind(), ErrorKind::Stalled);
    assert!((1..=accepted).contains(&world.closure(client).unwrap().unconfirmed));
    world.until_empty(client.0);
}

pub fn long_messages_beyond_the_reassembly_budget_take_turns(fabric: Fabric) {
    // Four of the longest message are the whole budget.
    let len = fabric.scaled(17 << 20, 100_000);
    let mut world = World::new(fabric);
    let client = world.add(fabric.builder());
    let server = world.add(fabric.builder().max_message_len(len));
    let address = world.listen(server);
    let links: Vec<_> = (0..6).map(|_| world.connect(client, server, address)).collect();
    let message = pattern(0, len);
    links.iter().for_each(|&(near, _)| world.send(near, &message));
    for (_, far) in links {
        assert!(world.until_received(far, 1)[0] == message);
    }
}
