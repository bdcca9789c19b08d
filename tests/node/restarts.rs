//! One handle, and a server that comes and goes.

use std::time::Duration;

use verbline::{ErrorKind, NodeEvent, Outcome};

use crate::probes::{Held, failure, numbered};
use crate::world::World;

pub fn one_handle_outlasts_a_hundred_restarts_and_repeats_no_call(world: &World) {
    let (address, client) = (world.vacant_address(), world.start(world.builder()));
    let peer = client.peer(address);
    assert_eq!(
        failure(world.wait(peer.call("echo", ""))),
        (ErrorKind::Unreachable, Outcome::NotSent)
    );
    for life in 0..world.scaled(100, 3) {
        let early = peer.call("echo", "early").wait_for_peer().start();
        let server = world.server_at(world.builder(), address);
        let held = Held::serve(&server);
        assert_eq!(world.wait(early).unwrap(), "early");
        assert_eq!(peer.info().unwrap().peer_node, server.id());

        let interrupted = peer.call("hold", numbered(life, 8)).start();
        world.until("it is in hand", || held.count() > 0);
        assert_eq!(world.stop(&server).requests, 1);
        assert_eq!(failure(world.wait(interrupted)).1, Outcome::Unknown);
        assert!(held.take().iter().map(|(body, _)| body).eq([&numbered(life, 8)]));

        assert!(matches!(world.wait(client.event()), Ok(NodeEvent::Connected { .. })));
        let gone = world.wait(client.event());
        assert!(matches!(gone, Ok(NodeEvent::Disconnected { error: Some(_), .. })), "{gone:?}");
    }
}

pub fn a_subscription_and_a_stream_can_wait_for_a_server_that_starts_later(world: &World) {
    let address = world.vacant_address();
    let peer = world.start(world.builder()).peer(address);
    let (mut subscribe, mut open) =
        (peer.subscribe("news").wait_for_peer(), peer.open("hello").wait_for_peer());
    assert!(subscribe.try_wait().is_none() && open.try_wait().is_none());
    assert_eq!(failure(world.wait(peer.subscribe("news"))).0, ErrorKind::Unreachable);
    assert_eq!(failure(world.wait(peer.open("hello"))).0, ErrorKind::Unreachable);

    let server = world.start(world.builder());
    server
        .serve_stream("hello", |_, stream| async move { Ok(stream.send("hello").await?) })
        .unwrap();
    server.listen(address).unwrap();
    let (subscription, stream) = (world.wait(subscribe).unwrap(), world.wait(open).unwrap());
    assert_eq!(world.wait(stream.recv()).unwrap().unwrap(), "hello");
    server.publisher("news").unwrap().try_publish("").unwrap();
    assert_eq!(crate::pubsub::next_message(world, &subscription).1, 1);
}

pub fn dials_thin_out_however_the_calls_are_spaced(world: &World) {
    for pause in [Duration::ZERO, Duration::from_millis(20)] {
        let peer = world.start(world.builder()).peer(world.vacant_address());
        let (end, mut dials) = (world.elapsed() + Duration::from_secs(10), 0);
        while world.elapsed() < end {
            assert_eq!(failure(world.wait(peer.call("echo", ""))).0, ErrorKind::Unreachable);
            world.sim().run(pause, std::future::pending::<()>());
            dials += 1;
        }
        assert!((10..30).contains(&dials), "{dials} dials with pauses of {pause:?}");
    }
}

pub fn a_server_that_was_long_away_is_found_within_the_redial_interval(world: &World) {
    let interval = Duration::from_millis(50);
    let client = world.start(world.builder().max_redial_interval(interval));
    for _ in 0..5 {
        let address = world.vacant_address();
        let call = client.peer(address).call("echo", "").wait_for_peer().start();
        world.sim().run(Duration::from_secs(3), std::future::pending::<()>());
        let (_server, back) = (world.server_at(world.builder(), address), world.elapsed());
        world.wait(call).unwrap();
        assert!(world.elapsed() - back < 2 * interval);
    }
    let refused = world.builder().max_redial_interval(Duration::ZERO).start().unwrap_err();
    assert_eq!(refused.to_string(), "`max_redial_interval` must be at least 5ms");
}

pub fn a_server_that_answered_is_dialled_again_without_the_old_back_off(world: &World) {
    let (_server, peer) = world.pair(world.builder());
    for _ in 0..20 {
        world.prove(&peer);
        peer.disconnect();
        world.until("it has closed", || !peer.is_connected());
    }
    let start = world.elapsed();
    world.prove(&peer);
    assert!(world.elapsed() - start < Duration::from_millis(100));
}
