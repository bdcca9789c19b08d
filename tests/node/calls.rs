//! Calls and the kinds of handler.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use verbline::{Bytes, ErrorKind as Kind, HandlerError, Outcome};

use crate::probes::{Held, Stuck, failure, numbered};
use crate::world::{PATIENCE, World, own_address};

pub fn every_kind_of_handler_answers_every_size(world: &World) {
    let (server, peer) = world.pair(world.builder());
    server.serve("async", |request| async move { Ok(request.into_body()) }).unwrap();
    server.serve_deferred("deferred", |request, reply| reply.reply(request.into_body())).unwrap();
    for method in ["echo", "async", "deferred"] {
        for len in [0, 32, 4000, 5000, 300_000] {
            let body = numbered(len as u64, len);
            assert!(world.wait(peer.call(method, body.clone())).unwrap() == body, "{method} {len}");
        }
    }
    let info = peer.info().unwrap();
    assert_eq!((info.transport, info.qp), (world.transport(), world.qp));
}

pub fn a_handler_sees_who_calls_and_can_call_back(world: &World) {
    let server = world.server(world.builder().name("server"));
    let client = world.start(world.builder().name("client").advertise("127.0.0.1:9"));
    client.serve_inline("greeting", |_| Ok("hello")).unwrap();
    let client_id = client.id();
    let introduce = move |request: verbline::Request| async move {
        let info = request.peer().info().unwrap();
        assert_eq!((info.peer_node, request.method()), (client_id, "introduce"));
        let greeting = request.peer().call("greeting", "").await?;
        let tag = request.metadata().get("tag").unwrap();
        Ok([&greeting, request.peer().to_string().as_bytes(), tag].join(&b' '))
    };
    server.serve("introduce", introduce).unwrap();

    let peer = client.peer(server.local_addr().unwrap());
    let reply = world.wait(peer.call("introduce", "").metadata("tag", "7")).unwrap();
    assert_eq!(reply, "hello client at 127.0.0.1:9 7");
    assert_eq!(peer.info().unwrap().peer_name.as_deref(), Some("server"));
    assert_eq!(peer, client.peer(server.local_addr().unwrap()));
}

pub fn a_panic_in_any_kind_of_handler_fails_that_call_alone(world: &World) {
    fn explode<T>() -> Result<T, HandlerError> {
        panic!("a secret")
    }
    let (server, peer) = world.pair(world.builder().handler_threads(1));
    let held = Held::serve(&server);
    server.serve_inline("inline", |_| explode::<Bytes>()).unwrap();
    server.serve("async", |_| async { explode::<Bytes>() }).unwrap();
    server.serve("before its future", |_| std::future::ready(explode::<Bytes>())).unwrap();
    server.serve_deferred("deferred", |_, _responder| explode().unwrap()).unwrap();
    server.serve_stream("stream", |_, _| async { explode() }).unwrap();
    server.serve("sound", |_| async { Ok("sound") }).unwrap();
    let bystander = peer.call("hold", "bystander").start();

    let stream = world.wait(peer.open("stream")).unwrap();
    let methods = ["inline", "async", "before its future", "deferred"];
    let errors = methods.map(|method| world.wait(peer.call(method, "")).unwrap_err());
    for error in errors.into_iter().chain(world.wait(stream.recv()).map(drop).err()) {
        assert_eq!((error.kind(), error.outcome()), (Kind::Remote, Outcome::Failed));
        assert_eq!(error.to_string(), "the handler failed: it panicked");
    }
    assert_eq!(failure(world.wait(stream.close())), (Kind::Remote, Outcome::Failed));
    assert_eq!(world.wait(peer.call("sound", "")).unwrap(), "sound");
    held.echo_all();
    assert_eq!(world.wait(bystander).unwrap(), "bystander");
}

pub fn dropping_a_call_drops_its_handler_and_tells_its_responder(world: &World) {
    let (server, peer) = world.pair(world.builder());
    let (stuck, held) = (Stuck::serve(&server), Held::serve(&server));
    let calls = ["stuck", "hold"].map(|method| peer.call(method, "").start());
    world.until("both have begun", || stuck.begun() == 1 && held.count() == 1);
    let (_, responder) = held.take().remove(0);
    assert!(stuck.dropped() == 0 && !responder.is_cancelled());

    drop(calls);
    world.wait(responder.cancelled());
    world.until("the handler is dropped", || stuck.dropped() == 1);
    responder.reply("too late");
    world.prove(&peer);
}

pub fn a_deadline_travels_as_the_time_that_remains(world: &World) {
    let (server, peer) = world.pair(world.builder());
    let stuck = Stuck::serve(&server);
    server.serve_typed("left", |(), request| async move { Ok(request.remaining()) }).unwrap();
    let left = |timeout| {
        world.wait(peer.call_typed::<Option<Duration>>("left", &()).timeout(timeout)).unwrap()
    };
    let remaining = left(10 * PATIENCE).unwrap();
    assert!(9 * PATIENCE < remaining && remaining <= 10 * PATIENCE, "{remaining:?}");
    assert_eq!(left(Duration::MAX), None);

    let (timeout, start) = (Duration::from_millis(50), world.elapsed());
    let late = world.wait(peer.call("stuck", "").timeout(timeout));
    assert_eq!(failure(late), (Kind::TimedOut, Outcome::Unknown));
    assert!(world.elapsed() - start >= timeout);
    assert_eq!(
        failure(world.wait(peer.call("stuck", "").timeout(Duration::ZERO))).0,
        Kind::TimedOut
    );
    world.prove(&peer);
    world.until("the handlers are dropped", || stuck.dropped() == stuck.begun());
}

pub fn each_failure_has_its_kind_and_outcome(world: &World) {
    let server = world.server(world.builder().max_message_len(1000).max_calls(2));
    let held = Held::serve(&server);
    server.serve_inline("fail", |_| Err::<Bytes, _>("no stock".into())).unwrap();
    server.serve_inline("long", |_| Ok(vec![0; 1001])).unwrap();
    server.serve_deferred("forget", |_, responder| drop(responder)).unwrap();
    server.serve_deferred("reject", |_, responder| responder.reject("no")).unwrap();
    server.serve_stream("stream", |_, _| async { Ok(()) }).unwrap();
    assert_eq!(failure(server.serve_inline("echo", |_| Ok(""))).0, Kind::InvalidInput);
    let client = world.start(world.builder());
    let peer = client.peer(server.local_addr().unwrap());
    let nobody = client.peer(world.vacant_address());

    for (call, kind, outcome) in [
        (peer.call("echo", vec![0; 1001]), Kind::TooLarge, Outcome::NotSent),
        (peer.call("echo", "").metadata("key", [0; 9000]), Kind::TooLarge, Outcome::NotSent),
        (peer.call("long", ""), Kind::TooLarge, Outcome::Failed),
        (peer.call("", ""), Kind::InvalidInput, Outcome::NotSent),
        (peer.call("missing", ""), Kind::UnknownMethod, Outcome::Refused),
        (peer.call("stream", ""), Kind::UnknownMethod, Outcome::Refused),
        (peer.call("fail", ""), Kind::Remote, Outcome::Failed),
        (peer.call("forget", ""), Kind::Remote, Outcome::Failed),
        (peer.call("reject", ""), Kind::Remote, Outcome::Failed),
        (nobody.call("echo", ""), Kind::Unreachable, Outcome::NotSent),
        (
            nobody.call("echo", "").wait_for_peer().timeout(Duration::from_millis(20)),
            Kind::TimedOut,
            Outcome::NotSent,
        ),
        (
            client.peer("no port").call("echo", "").wait_for_peer(),
            Kind::InvalidInput,
            Outcome::NotSent,
        ),
    ] {
        let error = world.wait(call).unwrap_err();
        assert_eq!((error.kind(), error.outcome()), (kind, outcome), "{error}");
    }

    let [first, second] = [(); 2].map(|()| peer.call("hold", "").start());
    world.until("both are held", || held.count() == 2);
    assert_eq!(failure(world.wait(peer.call("echo", ""))), (Kind::Overloaded, Outcome::Refused));
    world.stop(&client);
    for call in [first, second] {
        assert_eq!(failure(world.wait(call)), (Kind::Closed, Outcome::Unknown));
    }
    assert_eq!(failure(world.wait(peer.call("echo", ""))), (Kind::Closed, Outcome::NotSent));
}

pub fn calls_beyond_what_a_connection_takes_wait_their_turn(world: &World) {
    let (server, peer) = world.pair(world.builder());
    let held = Held::serve(&server);
    let calls: Vec<_> = (0..5000).map(|nth| peer.call("hold", numbered(nth, 8)).start()).collect();
    world.until("the connection is full", || held.count() == 4096);
    let late = peer.call("echo", "").timeout(Duration::from_millis(10));
    assert_eq!(failure(world.wait(late)), (Kind::TimedOut, Outcome::NotSent));
    held.echo_all();
    world.until("the rest have come", || held.count() == 5000 - 4096);
    held.echo_all();
    for (nth, call) in (0..).zip(calls) {
        assert_eq!(world.wait(call).unwrap(), numbered(nth, 8));
    }
}

pub fn a_short_call_passes_long_ones_that_waited_for_the_same_dial(world: &World) {
    let address = world.vacant_address();
    let peer = world.start(world.builder()).peer(address);
    let body = numbered(0, 8000);
    let long = (0..600).map(|_| peer.call("hold", body.clone()).wait_for_peer().start());
    let _long: Vec<_> = long.collect();
    let short = peer.call("short", "").wait_for_peer().start();
    let server = world.start(world.builder());
    let held = Held::serve(&server);
    server.serve_inline("short", |_| Ok("passed")).unwrap();
    server.listen(address).unwrap();
    assert_eq!(world.wait(short).unwrap(), "passed");
    assert!(held.count() < 600);
    world.stop(&server);
}

pub fn calls_to_one_peer_have_a_limit_that_dropping_them_gives_back(world: &World) {
    let address = world.vacant_address();
    let peer = world.start(world.builder()).peer(address);
    let start = || peer.call("echo", "").wait_for_peer().start();
    let calls: Vec<_> = (0..65_536).map(|_| start()).collect();
    assert_eq!(failure(world.wait(start())), (Kind::Full, Outcome::NotSent));
    drop(calls);
    assert_eq!(failure(world.wait(peer.connect())).0, Kind::Unreachable);
    let _server = world.server_at(world.builder(), address);
    assert_eq!(world.wait(start()).unwrap(), "");
}

pub fn typed_calls_carry_values_and_refuse_other_types(world: &World) {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Order {
        item: String,
        count: u8,
    }
    let (server, peer) = world.pair(world.builder());
    let double = |order: Order, _| async move {
        Ok(order.count.checked_mul(2).map(|count| Order { count, ..order }).ok_or("too many"))
    };
    server.serve_typed("double", double).unwrap();
    let order = |count| Order { item: "tea".into(), count };
    let call =
        |count| world.wait(peer.call_typed::<Result<Order, String>>("double", &order(count)));
    assert_eq!(call(3).unwrap(), Ok(order(6)));
    assert_eq!(call(200).unwrap(), Err("too many".into()));

    let wrong_reply = world.wait(peer.call_typed::<u8>("double", &order(1)));
    assert_eq!(failure(wrong_reply), (Kind::Codec, Outcome::Failed));
    let wrong_request = world.wait(peer.call_typed::<u8>("double", &200u8)).unwrap_err();
    assert!(wrong_request.to_string().contains("cannot decode the request"), "{wrong_request}");
}

pub fn the_try_forms_never_wait_and_reach_the_same_results(world: &World) {
    let server = world.start(world.builder().listen(own_address()));
    let held = Held::serve(&server);
    server
        .serve_stream("one", |_, stream| async move {
            Ok(stream.send(stream.recv().await?.unwrap()).await?)
        })
        .unwrap();
    let peer = world.client(world.builder(), &server);
    assert!(server.try_recv().is_none() && server.try_event().is_none());

    let mut call = peer.call("hold", "call");
    world.until("it is held", || {
        assert!(call.try_wait().is_none());
        held.count() == 1
    });
    held.echo_all();
    assert_eq!(world.until_some("the reply comes", || call.try_wait()).unwrap(), "call");
    assert!(server.try_event().is_some());

    let mut open = peer.open("one");
    let stream = world.until_some("it opens", || open.try_wait()).unwrap();
    assert!(stream.try_recv().is_none());
    stream.try_send("item").unwrap();
    assert_eq!(world.until_some("it returns", || stream.try_recv()).unwrap().unwrap(), "item");

    let mut subscribe = peer.subscribe("news");
    let subscription = world.until_some("it is confirmed", || subscribe.try_wait()).unwrap();
    assert!(subscription.try_recv().is_none());
    assert_eq!(server.publisher("news").unwrap().try_publish("first").unwrap(), 1);
    let update = world.until_some("it arrives", || subscription.try_recv()).unwrap();
    assert!(
        matches!(update, verbline::Update::Publication(message) if message.payload() == "first")
    );

    peer.try_send("message").unwrap();
    assert_eq!(world.until_some("it arrives", || server.try_recv()).unwrap().payload, "message");
}
