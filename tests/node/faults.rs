//! What only a simulation can do to a node: loss, partitions and failing devices.

use std::future::pending;
use std::time::Duration;

use futures_lite::future::zip;
use verbline::sim::{Conditions, Counters, Fault};
use verbline::{ErrorKind as Kind, Lag, Outcome, Update};

use crate::probes::{Held, Stuck, Tally, failure, numbered};
use crate::pubsub::{POLICIES, publish};
use crate::world::{World, own_address};

fn lossy(loss: f64) -> Conditions {
    let mut conditions = Conditions::default();
    (conditions.loss, conditions.duplication, conditions.reordering) = (loss, 0.05, 0.05);
    conditions
}

pub fn a_burst_survives_loss_duplicates_and_reordering_to_its_last_message(world: &World) {
    let (server, peer) = world.pair(world.builder());
    let (topic, total) = (server.publisher("burst").unwrap(), 50_000);
    let [complete, dropping] = [Lag::Wait, Lag::DropOldest]
        .map(|lag| world.wait(peer.subscribe("burst").lag(lag)).unwrap());
    let (mut all, mut some) = (Tally::default(), Tally::default());
    world.sim().set_conditions(lossy(0.05));
    world.wait(zip(publish(&topic, 1..=total, 100), all.read_to(&complete, total)));

    world.sim().set_conditions(lossy(1.0));
    world.wait(publish(&topic, total + 1..=total + 1, 100));
    world.sim().run(Duration::from_millis(1), pending::<()>());
    world.sim().set_conditions(lossy(0.05));
    world.wait(zip(all.read_to(&complete, total + 1), some.read_to(&dropping, total + 1)));
    assert!(all.missing == 0 && some.missing > 0, "{all:?} {some:?}");
}

pub fn lost_multicast_is_reported_without_a_further_publication(world: &World) {
    world.sim().set_conditions(lossy(0.3));
    let [members @ .., outsider] = crate::pubsub::multicast(world, 1000);
    assert!(members.iter().all(|tally| tally.missing > 0 && tally.delivered > 0), "{members:?}");
    assert_eq!(outsider.missing, 0);
}

pub fn a_partition_fails_every_waiter_and_healing_reports_what_was_missed(world: &World) {
    let builder = world.builder().peer_timeout(Duration::from_secs(5));
    let (server, client) = (world.server(builder.clone().workers(2)), world.start(builder));
    let peer = client.peer(server.local_addr().unwrap());
    let (stuck, topic) = (Stuck::serve(&server), server.publisher("news").unwrap());
    let subscriptions = POLICIES.map(|lag| world.wait(peer.subscribe("news").lag(lag)).unwrap());
    let (call, stream) =
        (peer.call("stuck", "").start(), world.wait(peer.open("stuck stream")).unwrap());
    world.until("both handlers run", || stuck.begun() == 2);

    let hosts = [server.id(), client.id()].map(|node| world.host(node));
    world.sim().partition(hosts[0], hosts[1]);
    peer.try_send("lost").unwrap();
    world.wait(publish(&topic, 1..=10, 100));
    assert_eq!(failure(world.wait(call)).1, Outcome::Unknown);
    assert_eq!(failure(world.wait(stream.recv())).1, Outcome::Unknown);
    assert_eq!(failure(world.wait(peer.flush())).1, Outcome::Unknown);
    world.until("the server has let go", || stuck.dropped() == 2 && topic.subscribers() == 0);
    world.wait(publish(&topic, 11..=20, 100));

    world.sim().heal(hosts[0], hosts[1]);
    world.wait(topic.wait_for_subscribers(4)).unwrap();
    world.wait(publish(&topic, 21..=21, 100));
    for subscription in &subscriptions {
        let mut tally = Tally::default();
        world.wait(tally.read_to(subscription, 21));
        assert_eq!((tally.missing, tally.interruptions, tally.resumptions), (20, 1, 1));
    }
    assert!(stuck.begun() == 2 && server.try_recv().is_none());
}

pub fn a_killed_node_fails_its_own_waiters_and_its_peers(world: &World) {
    let (server, peer) = world.pair(world.builder());
    let (held, host) = (Held::serve(&server), world.host(server.id()));
    let subscription = world.wait(peer.subscribe("news")).unwrap();
    let call = peer.call("hold", "").start();
    world.until("it is in hand", || held.count() == 1);
    world.sim().kill(host);
    assert!(held.take()[0].1.is_cancelled());
    assert_eq!(failure(world.wait(server.recv())).0, Kind::Closed);
    assert_eq!(failure(world.wait(call)).1, Outcome::Unknown);
    assert!(matches!(world.wait(subscription.recv()), Ok(Update::Interrupted(_))));
    assert_eq!(world.counters(server.id()), Some(Counters::default()));

    let _reborn = world.server_at(world.builder(), server.local_addr().unwrap());
    assert!(matches!(world.wait(subscription.recv()), Ok(Update::Restarted)));
}

pub fn failing_each_step_of_a_connection_gives_an_error_and_leaks_nothing(world: &World) {
    let mut failures = 0;
    for (victim, successes) in (0..2).flat_map(|victim| (0..40).map(move |nth| (victim, nth))) {
        let nodes = [world.start(world.builder()), world.server(world.builder())];
        let peer = nodes[0].peer(nodes[1].local_addr().unwrap());
        let host = world.host(nodes[victim].id());
        world.sim().inject(host, Fault::CallAfter(successes));
        let call = || world.wait(peer.call("echo", numbered(successes, 20_000)));
        let reply = call().or_else(|_| {
            failures += 1;
            call()
        });
        match reply {
            Ok(reply) => assert!(reply == numbered(successes, 20_000)),
            // That one ends the worker's use of its device.
            Err(error) => assert!(error.to_string().contains("cannot post a receive"), "{error}"),
        }
        for node in &nodes {
            world.wait(node.shutdown(Duration::from_secs(1)));
            assert_eq!(world.counters(node.id()), Some(Counters::default()));
        }
    }
    assert!((5..75).contains(&failures), "{failures}");
}

pub fn a_failed_qp_interrupts_a_subscription_and_loses_nothing_unreported(world: &World) {
    let server = world.start(world.builder().listen(own_address()));
    let (peer, topic) = (world.client(world.builder(), &server), server.publisher("news").unwrap());
    let subscription = world.wait(peer.subscribe("news")).unwrap();
    let (host, mut tally) = (world.host(server.id()), Tally::default());
    let qps = || world.counters(server.id()).map(|all| all.rc_qps + all.ud_qps + all.xrc_qps);
    let healthy = qps();
    for round in 0..5 {
        world.until("the failed QP is gone", || qps() == healthy);
        world.wait(publish(&topic, 1000 * round + 1..=1000 * round + 1000, 100));
        world.wait(tally.read_to(&subscription, 1000 * round + 1));
        assert!(world.sim().inject(host, Fault::Qp));
        while tally.resumptions <= round {
            tally.note(world.wait(subscription.recv()).unwrap());
        }
        world.wait(tally.read_to(&subscription, 1000 * round + 1000));
    }
    assert!(tally.missing > 0 && tally.interruptions == 5, "{tally:?}");
}
