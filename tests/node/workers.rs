//! A node's several workers, and a plain `Worker` at the other end.

use std::cell::RefCell;

use verbline::{Event, NodeEvent, Worker};

use crate::pubsub::next_message;
use crate::world::{World, own_address};

pub fn connections_are_spread_over_the_workers_of_both_nodes(world: &World) {
    let server = world.server(world.builder().workers(3));
    assert_ne!(server.local_addr().unwrap().port(), 0);
    let worker_of = |peer: &verbline::Peer| {
        world.prove(peer);
        peer.info().unwrap().peer_worker
    };
    let peers = [(); 3].map(|()| world.client(world.builder(), &server));
    let mut workers = peers.each_ref().map(worker_of);
    workers.sort_unstable();
    assert_eq!(workers, [0, 1, 2]);

    let (target, client) = (world.server(world.builder()), world.start(world.builder().workers(2)));
    let addresses = [target.local_addr().unwrap(), target.listen(own_address()).unwrap()];
    let dialling_workers = addresses.map(|address| {
        world.prove(&client.peer(address));
        world.event(&target, |event| match event {
            NodeEvent::Connected { peer, .. } => Some(peer.info()?.peer_worker),
            _ => None,
        })
    });
    assert_eq!(dialling_workers, [0, 1]);
}

pub fn a_node_uses_all_that_a_worker_offers(world: &World) {
    let mut worker = world.worker(&[]);
    worker.serve("echo").unwrap();
    worker.serve_stream("mirror").unwrap();
    let topic = worker.topic("news").unwrap();
    let serve = |worker: &mut Worker, event: Event<'_>| match event {
        Event::Request { call, payload, .. } => worker.reply(call, payload).unwrap(),
        Event::Message { connection, payload, .. } => worker.send(connection, payload).unwrap(),
        Event::StreamMessage { stream, payload, .. } => worker.write(stream, payload).unwrap(),
        Event::StreamFinished { stream, .. } => worker.finish(stream),
        Event::Subscribers { count: 1, .. } => drop(worker.publish(topic, b"welcome")),
        _ => {}
    };
    let node = world.start(world.builder());
    let peer = node.peer(worker.listen(own_address()).unwrap());
    let mut script = Box::pin(async {
        assert_eq!(peer.call("echo", "call").await?, "call");
        peer.send("message").await?;
        peer.flush().await?;
        assert_eq!(node.recv().await?.payload, "message");
        let stream = peer.open("mirror").await?;
        stream.send("item").await?;
        assert_eq!(stream.recv().await?.unwrap(), "item");
        stream.close().await?;
        let subscription = peer.subscribe("news").await?;
        peer.call("echo", "").await.map(|_| subscription)
    });
    let bell = crate::world::Bell::new();
    let subscription = world.drive(&mut worker, serve, |_| match bell.poll(&mut script) {
        std::task::Poll::Ready(subscription) => Some(subscription.unwrap()),
        std::task::Poll::Pending => None,
    });
    assert_eq!(next_message(world, &subscription), ("news".into(), 1));
    // Only the node's own stream of one-way messages, and the subscription, are left.
    world.drive(&mut worker, serve, |worker| (worker.stats().channels == 2).then_some(()));
    drop(worker);
}

pub fn a_worker_uses_all_that_a_node_offers(world: &World) {
    let (node, mut worker) = (world.server(world.builder()), world.worker(&[]));
    node.serve_stream("greet", |_, stream| async move { Ok(stream.send("item").await?) }).unwrap();
    let topic = node.publisher("news").unwrap();
    let connection = worker.connect_with(node.local_addr().unwrap(), world.options()).unwrap();
    worker.call(connection, "echo", b"call").unwrap();
    worker.open(connection, "greet").unwrap();
    worker.subscribe(connection, "news").unwrap();
    worker.send(connection, b"message").unwrap();
    let heard = RefCell::new(Vec::new());
    let note = |_: &mut Worker, event: Event<'_>| match event {
        Event::Subscribed { .. } => drop(topic.try_publish("publication")),
        Event::StreamClosed { error: None, .. } => heard.borrow_mut().push("end".to_owned()),
        Event::Reply { result: Ok(payload), .. }
        | Event::StreamMessage { payload, .. }
        | Event::Publication { payload, .. }
        | Event::Message { payload, .. } => {
            heard.borrow_mut().push(str::from_utf8(payload).unwrap().to_owned());
        }
        _ => {}
    };
    let message = world.drive(&mut worker, note, |_| node.try_recv()).unwrap();
    message.peer.try_send(message.payload).unwrap();
    world.drive(&mut worker, note, |_| (heard.borrow().len() == 5).then_some(()));
    heard.borrow_mut().sort();
    assert_eq!(*heard.borrow(), ["call", "end", "item", "message", "publication"]);
    drop(worker);
}
