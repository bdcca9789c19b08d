//! Floods, sleepers and hoarders.

use std::time::Duration;

use futures_lite::future::zip;
use verbline::sim::Quirk;
use verbline::{ErrorKind, Event, Node, NodeEvent, Outcome, QpKind, Request};

use crate::probes::{all, failure, number_of, numbered};
use crate::world::{World, own_address};

/// About fifty receive buffers for each kind of QP, which is the fewest that a worker runs with.
const FEW_BUFFERS: &[Quirk] = &[Quirk::MaxCqEntries(256)];
const LEAST_MEMORY: &[Quirk] = &[Quirk::LockedMemory(1 << 20)];

fn assert_never_disconnected(node: &Node) {
    while let Some(event) = node.try_event() {
        assert!(matches!(event, Ok(NodeEvent::Connected { .. })), "{event:?}");
    }
}

pub fn a_thousand_calls_to_a_sleeping_receiver_wait_in_the_library(world: &World) {
    let mut worker = world.worker(FEW_BUFFERS);
    worker.serve("echo").unwrap();
    let echo = |worker: &mut verbline::Worker, event: Event<'_>| match event {
        Event::Request { call, payload, .. } => drop(worker.reply(call, payload)),
        Event::Closed { error, .. } => panic!("disconnected: {error:?}"),
        _ => {}
    };
    let client = world.start(world.builder());
    let peer = client.peer(worker.listen(own_address()).unwrap());
    let mut first = peer.call("echo", "");
    world.drive(&mut worker, echo, |_| first.try_wait()).unwrap();

    let calls: Vec<_> =
        (0..1000).map(|nth| peer.call("echo", numbered(nth, 1000)).start()).collect();
    let unanswered = world.wait(peer.call("echo", "").timeout(Duration::from_secs(2)));
    assert_eq!(failure(unanswered).0, ErrorKind::TimedOut);
    for (nth, mut call) in (0..).zip(calls) {
        assert!(
            world.drive(&mut worker, echo, |_| call.try_wait()).unwrap() == numbered(nth, 1000)
        );
    }
    assert_never_disconnected(&client);
    assert_eq!(world.counters(worker.node_id()).map_or(0, |counters| counters.rnr_naks), 0);
    drop(worker);
}

pub fn both_sides_flood_long_requests_whose_handlers_call_back(world: &World) {
    let nodes =
        [(); 2].map(|()| world.start_with(world.narrow().listen(own_address()), LEAST_MEMORY));
    for node in &nodes {
        node.serve_inline("echo", |request| Ok(request.into_body())).unwrap();
        let bounce = |request: Request| async move {
            Ok(request.peer().call("echo", request.body().clone()).await?)
        };
        node.serve("bounce", bounce).unwrap();
    }
    let out = nodes[0].peer(nodes[1].local_addr().unwrap());
    world.wait(out.connect()).unwrap();
    let back = world.event(&nodes[1], |event| match event {
        NodeEvent::Connected { peer, .. } => Some(peer),
        _ => None,
    });
    let flood = |nth: u64| {
        let body = numbered(nth, [200_000, 8000, 30_000][nth as usize % 3]);
        let call = [&out, &back][nth as usize % 2].call("bounce", body.clone()).start();
        // Cancels need room too.
        (!nth.is_multiple_of(5)).then_some((call, body))
    };
    for (call, body) in (0..world.scaled(120, 20)).filter_map(flood).collect::<Vec<_>>() {
        assert!(world.wait(call).unwrap() == body);
    }
    nodes.iter().for_each(assert_never_disconnected);
    assert_eq!(world.wait(nodes[0].shutdown(crate::world::PATIENCE)).connections, 0);
}

pub fn keeping_ten_pools_of_messages_starves_nothing(world: &World) {
    let mut gauge = world.worker(&[]);
    let gauged = world.start(world.builder()).peer(gauge.listen(own_address()).unwrap());
    let mut call = gauged.call("none", "");
    world.drive(&mut gauge, |_, _| {}, |_| call.try_wait()).unwrap_err();
    let count = 10 * gauge.stats().receive_buffers as u64;
    assert!(count > 0);
    drop(gauge);

    let server = world.server(world.builder());
    let client = world.start(world.builder());
    let peer = client.peer(server.local_addr().unwrap());
    let mut kept = Vec::new();
    for nth in 0..count {
        world.wait(peer.send(numbered(nth, 900))).unwrap();
        let reply = world.wait(peer.call("echo", numbered(nth, 900))).unwrap();
        kept.push([reply, world.wait(server.recv()).unwrap().payload]);
    }
    for (nth, both) in (0..).zip(kept) {
        assert!(both.iter().all(|each| *each == numbered(nth, 900)), "{nth}");
    }
}

/// Takes `count` messages from each of `senders`, checking each one's order.
async fn receive_from_all(node: &Node, senders: usize, count: u64) {
    let mut next = std::collections::BTreeMap::new();
    for _ in 0..senders as u64 * count {
        let message = node.recv().await.unwrap();
        let expected = next.entry(message.peer.info().unwrap().peer_name).or_insert(0);
        assert_eq!(number_of(&message.payload), *expected);
        *expected += 1;
    }
    assert_eq!(next.into_values().collect::<Vec<_>>(), vec![count; senders]);
}

/// Forty of these are more than ten narrow windows.
async fn send_forty(peer: &verbline::Peer) {
    for nth in 0..40 {
        peer.send(numbered(nth, 1100)).await.unwrap();
    }
    peer.flush().await.unwrap();
}

pub fn all_to_all_one_way_traffic_runs_for_many_windows(world: &World) {
    let start = |nth| {
        world.start_with(world.narrow().name(format!("n{nth}")).listen(own_address()), FEW_BUFFERS)
    };
    let nodes: Vec<_> = (0..world.scaled(5, 3)).map(start).collect();
    let others = |node: &Node| {
        let others = nodes.iter().filter(|other| other.id() != node.id());
        others.map(|other| node.peer(other.local_addr().unwrap())).collect::<Vec<_>>()
    };
    let peers: Vec<_> = nodes.iter().flat_map(others).collect();
    let receivers = nodes.iter().map(|node| receive_from_all(node, nodes.len() - 1, 40));
    world.wait(zip(all(peers.iter().map(send_forty)), all(receivers)));
    nodes.iter().for_each(assert_never_disconnected);
}

pub fn more_senders_than_receive_buffers_all_get_through_or_are_refused(world: &World) {
    let server = world.start_with(world.narrow().listen(own_address()), FEW_BUFFERS);
    let mut admitted = Vec::new();
    for nth in 0..64 {
        let peer = world.client(world.narrow().name(format!("n{nth}")), &server);
        match world.wait(peer.connect()) {
            Ok(()) => admitted.push(peer),
            Err(error) => {
                assert_eq!((world.qp, error.outcome()), (QpKind::Xrc, Outcome::NotSent), "{error}");
                assert!(error.to_string().contains("receive"), "{error}");
            }
        }
    }
    assert!(admitted.len() > 4, "{}", admitted.len());
    let receive = receive_from_all(&server, admitted.len(), 40);
    world.wait(zip(all(admitted.iter().map(send_forty)), receive));
}

pub fn slow_and_steady_readers_are_not_taken_for_stalled(world: &World) {
    const COUNT: usize = 200;
    let stall = std::time::Duration::from_secs(1);
    let (server, peer) = world.pair(world.builder().stall_timeout(stall));
    let (near, far) = crate::streams::both_ends(world, &server, &peer, "slow");
    let publisher = server.publisher("slow").unwrap();
    let subscription = world.wait(peer.subscribe("slow")).unwrap();
    let mut writes = std::pin::pin!(async {
        let short = || vec![0; 10_000];
        let each = async |count: usize, kind: u8| {
            for _ in 0..count {
                match kind {
                    0 => near.send(short()).await.unwrap(),
                    1 => _ = publisher.publish(short()).await.unwrap(),
                    _ => peer.send(vec![0; 100_000]).await.unwrap(),
                }
            }
        };
        futures_lite::future::zip(
            futures_lite::future::zip(each(COUNT, 0), each(COUNT, 1)),
            each(COUNT, 2),
        )
        .await;
        std::future::pending::<()>().await;
    });
    // Half of each queue takes them several stall timeouts.
    for _ in 0..COUNT / 2 {
        world.sim().run(stall / 4, &mut writes);
        assert!(far.try_recv().unwrap().unwrap().is_some());
        assert!(matches!(subscription.try_recv(), Some(Ok(verbline::Update::Publication(_)))));
        server.try_recv().unwrap().unwrap();
    }
}
