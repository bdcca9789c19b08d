//! Three subscribers that keep up, and one that does not.

use std::cell::Cell;

use futures_lite::future::zip;
use verbline::{ErrorKind, Event, Lag, Node, NodeEvent, Peer, SubscribeOptions};

use crate::probes::{Tally, all, failure, numbered};
use crate::pubsub::{POLICIES, next_message, publish};
use crate::world::World;

/// Several times what narrow windows and backlogs hold.
const TOTAL: u64 = 200;

fn assert_named(world: &World, server: &Node, laggard: verbline::NodeId, policy: Lag) {
    let (peer, pattern, lag) = world.event(server, |event| match event {
        NodeEvent::Lagging { peer, pattern, lag, .. } if pattern != "ticks.eur" => {
            Some((peer, pattern, lag))
        }
        _ => None,
    });
    assert_eq!((peer.info().unwrap().peer_node, &*pattern, lag), (laggard, "ticks.*", policy));
}

/// `connect` gives each subscriber its node and its way to the publisher.
fn lag_behind(world: &World, server: &Node, lag: Lag, connect: impl Fn() -> (Node, Peer)) {
    let [ticks, other] = ["ticks.eur", "other"].map(|name| server.publisher(name).unwrap());
    let fast = [(); 3].map(|()| world.wait(connect().1.subscribe("ticks.eur")).unwrap());
    let (laggard, peer) = connect();
    let slow = world.wait(peer.subscribe("ticks.*").lag(lag)).unwrap();
    let beside = world.wait(peer.subscribe("other")).unwrap();

    let mut published = 0;
    while published < TOTAL && ticks.try_publish(numbered(published + 1, 100)).is_ok() {
        published += 1;
        fast.iter().for_each(|each| assert_eq!(next_message(world, each).1, published));
    }
    assert_eq!(published < TOTAL, lag == Lag::Wait, "{lag:?} after {published}");
    world.prove(&peer);
    world.wait(publish(&other, 1..=1, 8));
    assert_eq!(next_message(world, &beside).1, 1);

    let mut tally = Tally::default();
    match lag {
        Lag::Wait => {
            assert_named(world, server, laggard.id(), lag);
            let keep_up = all(fast
                .iter()
                .map(async |each| Tally::default().read_to(each, TOTAL - published).await));
            let read = zip(keep_up, tally.read_to(&slow, TOTAL));
            world.wait(zip(publish(&ticks, published + 1..=TOTAL, 100), read));
            assert_eq!(tally.missing, 0);
        }
        Lag::Evict => {
            assert_named(world, server, laggard.id(), lag);
            let end = loop {
                match world.wait(slow.recv()) {
                    Ok(update) => tally.note(update),
                    end => break end,
                }
            };
            assert_eq!(failure(end).0, ErrorKind::Evicted);
            assert_eq!(tally.latest["ticks.eur"], tally.delivered);
            assert!(tally.missing > 0 && tally.accounted() < TOTAL, "{tally:?}");
            world.until("it is gone", || ticks.subscribers() == 3);
        }
        _ => {
            world.wait(tally.read_to(&slow, TOTAL));
            assert!(tally.missing > 0 && tally.latest["ticks.eur"] == TOTAL, "{tally:?}");
        }
    }
}

pub fn a_laggard_on_its_own_node_gets_its_policy_and_the_rest_flows(world: &World) {
    for lag in POLICIES {
        let server = world.server(world.narrow().workers(2));
        lag_behind(world, &server, lag, || {
            let node = world.start(world.narrow());
            (node.clone(), node.peer(server.local_addr().unwrap()))
        });
    }
}

pub fn a_laggard_on_a_shared_connection_gets_its_policy_and_the_rest_flows(world: &World) {
    for lag in POLICIES {
        let (server, node) = (world.server(world.narrow()), world.start(world.narrow()));
        lag_behind(world, &server, lag, || (node.clone(), node.peer(server.local_addr().unwrap())));
    }
}

pub fn a_subscriber_whose_reactor_stands_still_is_named_under_every_policy(world: &World) {
    for lag in POLICIES {
        let (server, mut worker) = (world.server(world.narrow()), world.worker(&[]));
        let ticks = server.publisher("ticks.eur").unwrap();
        let connection =
            worker.connect_with(server.local_addr().unwrap(), world.options()).unwrap();
        worker.subscribe_with(connection, "ticks.*", &SubscribeOptions::new().lag(lag)).unwrap();
        let (confirmed, accounted, ended) = (Cell::new(false), Cell::new(0), Cell::new(false));
        let count = |_: &mut verbline::Worker, event: Event<'_>| match event {
            Event::Subscribed { .. } => confirmed.set(true),
            Event::Publication { .. } => accounted.update(|count| count + 1),
            Event::Gap { missing, .. } => accounted.update(|count| count + missing),
            Event::Unsubscribed { .. } => ended.set(true),
            _ => {}
        };
        world.drive(&mut worker, count, |_| confirmed.get().then_some(()));

        let mut published = 0;
        let mut offer = || published += u64::from(ticks.try_publish(numbered(0, 10_000)).is_ok());
        let named = world.until_some("it is named", || {
            offer();
            match server.try_event()?.unwrap() {
                NodeEvent::Lagging { peer, lag, .. } => Some((peer.info()?.peer_node, lag)),
                _ => None,
            }
        });
        assert_eq!(named, (worker.node_id(), lag));
        let done = || if lag == Lag::Evict { ended.get() } else { accounted.get() >= published };
        world.drive(&mut worker, count, |_| done().then_some(()));
        assert!(accounted.get() == published || (lag == Lag::Evict && accounted.get() < published));
    }
}
