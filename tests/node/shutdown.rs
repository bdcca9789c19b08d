//! What a shutdown finishes, and what it gives up on.

use std::time::Duration;

use futures_lite::future::zip;
use verbline::{ErrorKind as Kind, Outcome, Update};

use crate::probes::{Held, Stuck, Tally, failure, numbered};
use crate::pubsub::publish;
use crate::streams::both_ends;
use crate::world::{Device, PATIENCE, World, own_address};

pub fn a_shutdown_finishes_what_had_begun_and_refuses_the_rest(world: &World) {
    let (server, client) = (world.server(world.builder().workers(2)), world.start(world.builder()));
    let peer = client.peer(server.local_addr().unwrap());
    let (held, topic) = (Held::serve(&server), server.publisher("news").unwrap());
    let subscription = world.wait(peer.subscribe("news")).unwrap();
    let (near, far) = both_ends(world, &server, &peer, "stream");
    let call = peer.call("hold", "begun").start();
    world.until("it is in hand", || held.count() == 1);
    world.wait(publish(&topic, 1..=500, 100));
    (0..100).for_each(|nth| far.peer().try_send(numbered(nth, 100)).unwrap());

    let shutdown = server.shutdown(PATIENCE);
    assert_eq!(failure(topic.try_publish("")), (Kind::Closed, Outcome::NotSent));
    assert_eq!(failure(far.peer().try_send("")), (Kind::Closed, Outcome::NotSent));
    assert_eq!(failure(server.listen(own_address())).0, Kind::Closed);
    let refused = world.until_some("calls are refused", || world.wait(peer.call("echo", "")).err());
    assert_eq!((refused.kind(), refused.outcome()), (Kind::Closed, Outcome::Refused));
    world.wait(far.send("last words")).unwrap();
    drop(far);
    assert_eq!(world.wait(near.recv()).unwrap().unwrap(), "last words");
    held.echo_all();

    assert_eq!(world.wait(shutdown).to_string(), "nothing");
    assert_eq!(world.wait(call).unwrap(), "begun");
    (0..100)
        .for_each(|nth| assert_eq!(world.wait(client.recv()).unwrap().payload, numbered(nth, 100)));
    let mut tally = Tally::default();
    world.wait(tally.read_to(&subscription, 500));
    assert_eq!(tally.missing, 0);
    let end = world.wait(subscription.recv());
    assert!(matches!(&end, Ok(Update::Interrupted(why)) if why.kind() == Kind::Closed), "{end:?}");
    assert!(world.wait(server.shutdown(Duration::ZERO)).is_empty());
}

pub fn a_shutdown_ends_at_its_limit_and_says_what_it_abandoned(world: &World) {
    let (node, peer) = world.pair(world.builder());
    let stuck = Stuck::serve(&node);
    let _silent = (world.device != Device::Sim)
        .then(|| std::net::TcpStream::connect(node.local_addr().unwrap()).unwrap());
    let call_in = peer.call("stuck", "").start();
    let stream = world.wait(peer.open("stuck stream")).unwrap();
    let _live = world.wait(peer.subscribe("news")).unwrap();
    world.until("both handlers run", || stuck.begun() == 2);

    let mut stopped = world.worker(&[]);
    let to_stopped = node.peer(stopped.listen(own_address()).unwrap());
    let mut subscribe = to_stopped.subscribe("news");
    let subscription = world.drive(&mut stopped, |_, _| {}, |_| subscribe.try_wait()).unwrap();
    let call_out = to_stopped.call("any", "").start();
    (0..3).for_each(|_| to_stopped.try_send("unread").unwrap());

    let (limit, start) = (Duration::from_secs(1), world.elapsed());
    let shutdown = node.shutdown(limit);
    let (abandoned, ended) = world.wait(zip(shutdown, subscription.recv()));
    assert_eq!(abandoned.to_string(), "1 call, 1 request, 1 stream, 3 messages, 2 connections");
    let latest = if world.device == Device::Sim { 2 * limit } else { PATIENCE / 4 };
    assert!((limit..latest).contains(&(world.elapsed() - start)));
    assert_eq!(stuck.dropped(), 2);
    assert_eq!(failure(ended).0, Kind::Closed);
    assert_eq!(failure(world.wait(call_out)), (Kind::Closed, Outcome::Unknown));
    assert_eq!(failure(world.wait(call_in)).1, Outcome::Unknown);
    assert_eq!(failure(world.wait(stream.recv())).1, Outcome::Unknown);
}

pub fn a_node_lasts_as_long_as_any_handle_that_the_program_made(world: &World) {
    let (server, peer) = world.pair(world.builder());
    let topic = server.publisher("news").unwrap();
    let subscription = world.wait(peer.subscribe("news")).unwrap();
    world.wait(peer.send("")).unwrap();
    let caused_by_the_peer = world.wait(server.recv()).unwrap().peer;
    drop((server, peer));
    world.wait(publish(&topic, 1..=1, 8));
    world.prove(subscription.peer());

    drop(topic);
    assert_eq!(crate::pubsub::next_message(world, &subscription).1, 1);
    assert!(matches!(world.wait(subscription.recv()), Ok(Update::Interrupted(_))));
    assert_eq!(failure(caused_by_the_peer.try_send("")).0, Kind::Closed);
}
