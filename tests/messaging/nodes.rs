//! Several workers to a node.

use verbline::ErrorKind;

use crate::world::{End, Fabric, World, pattern};

pub fn workers_that_listen_at_one_address_take_connections_in_turn(fabric: Fabric) {
    let mut world = World::new(fabric);
    let client = world.add(fabric.builder());
    let servers = world.add_node(fabric.builder(), 3);
    let address = world.listen(servers[0]);
    assert_eq!(world.worker(servers[1]).listen(address).unwrap(), address);
    for _ in 0..4 {
        let end = world.dial(client, address);
        world.until_connected(end);
    }
    assert!(servers.iter().map(|&server| world.record(server).connected.len()).eq([2, 2, 0]));
}

pub fn a_connection_can_name_the_remote_worker(fabric: Fabric) {
    let mut world = World::new(fabric);
    let client = world.add(fabric.builder());
    let servers = world.add_node(fabric.builder(), 3);
    let address = world.listen(servers[0]);
    let [third, missing] = [2, 3].map(|index| {
        End(
            client,
            world.worker(client).connect_with(address, fabric.options().worker(index)).unwrap(),
        )
    });
    world.send(third, b"for the third");
    world.until("it arrives there", |world| !world.record(servers[2]).messages.is_empty());
    assert_eq!(world.worker(client).info(third.1).unwrap().peer_worker, 2);
    let error = world.until_failed(missing);
    assert_eq!(error.kind(), ErrorKind::Refused);
    assert!(error.to_string().ends_with("it has no worker 3, only 3"), "{error}");
}

pub fn a_worker_that_is_not_polled_holds_up_no_sibling(fabric: Fabric) {
    let mut world = World::new(fabric);
    let client = world.add(fabric.builder());
    let servers = world.add_node(fabric.builder(), 2);
    let [(to_idle, idle), (to_lively, lively)] = [servers[0], servers[1]].map(|server| {
        let address = world.listen(server);
        world.connect(client, server, address)
    });
    let bulk = pattern(0, fabric.scaled(3 << 20, 1 << 20));
    // The first widens the window, so that the second holds all that a connection can.
    world.send(to_idle, &bulk);
    world.until_received(idle, 1);
    world.members[idle.0].paused = true;
    world.send(to_idle, &bulk);
    world.send(to_lively, &bulk);
    assert!(world.until_received(lively, 1)[0] == bulk);
    world.members[idle.0].paused = false;
    assert!(world.until_received(idle, 2)[1] == bulk);
}

pub fn a_worker_can_reach_itself_and_its_sibling(fabric: Fabric) {
    let mut world = World::new(fabric);
    let workers = world.add_node(fabric.builder(), 2);
    let address = world.listen(workers[1]);
    for client in workers.clone() {
        let near = world.dial(client, address);
        world.send(near, b"hello");
    }
    world.until("both arrive", |world| world.record(workers[1]).messages.len() == 2);
}

pub fn nodes_that_dial_each_other_at_once_can_all_talk(fabric: Fabric) {
    let count = fabric.scaled(8, 3);
    let mut world = World::new(fabric);
    let nodes: Vec<_> = (0..count).map(|_| world.add(fabric.builder())).collect();
    let addresses: Vec<_> = nodes.iter().map(|&node| world.listen(node)).collect();
    for &from in &nodes {
        for to in nodes.iter().filter(|&&to| to != from) {
            let end = world.dial(from, addresses[*to]);
            world.try_send(end, b"hello").unwrap();
        }
    }
    for &node in &nodes {
        world.until("it hears from all", |world| world.record(node).messages.len() == count - 1);
        let expected = match fabric.qp {
            verbline::QpKind::Rc => 2 * (count - 1),
            verbline::QpKind::Xrc => count - 1,
            _ => 1,
        };
        world.until("it has no spare QP", |world| world.stats(node).qps == expected);
    }
}

pub fn a_connection_beyond_the_limit_is_refused_and_harms_no_other(fabric: Fabric) {
    let small = fabric.builder().max_connections(1);
    let (mut world, client, server) = World::pair_with(fabric, fabric.builder(), small);
    let address = world.listen(server.0);
    let surplus = world.dial(client.0, address);
    let error = world.until_failed(surplus);
    assert!(
        error.to_string().ends_with("limit of 1 connections; raise `max_connections`"),
        "{error}"
    );
    assert_eq!(world.worker(server.0).connect(address).unwrap_err().kind(), ErrorKind::Exhausted);
    world.send(client, b"fine");
    assert_eq!(world.until_received(server, 1), [b"fine"]);
}
