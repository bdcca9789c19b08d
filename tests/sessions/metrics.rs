//! What workers and nodes count.

use std::time::Duration;

use verbline::metrics::{OTHERS, Traffic, prometheus};
use verbline::sim::{Conditions, Fault, Quirk, Simulation};
use verbline::{ErrorKind, Event, Lag, Node, QpKind, SubscribeOptions, Update, Worker};

use crate::pair::{ADDRESS, Pair};

#[test]
fn both_ends_count_every_kind_and_size_of_message_alike_and_keep_the_counts_after_the_close() {
    let sizes = [0, 32, 32, 5000, 20_000, 300_000, 600_000];
    let payload = sizes.iter().sum::<usize>() as u64;
    for qp in [QpKind::Rc, QpKind::Ud, QpKind::Xrc] {
        let mut pair = Pair::new(&Worker::builder().send_backlog(4 << 20));
        let connection = pair.connect(qp);
        let topic = pair.workers[1].topic("news").unwrap();
        let stream = pair.workers[0].open(connection, "sink").unwrap();
        pair.workers[0].subscribe(connection, "news").unwrap();
        pair.settle();
        // One by one, so that the short ones take the direct paths, and then behind the long ones.
        for (at_once, sizes) in [(false, sizes.to_vec()), (true, sizes.into_iter().rev().collect())]
        {
            for message in sizes.into_iter().map(|len| vec![7; len]) {
                let [client, server] = &mut pair.workers;
                client.send(connection, &message).unwrap();
                client.call(connection, "echo", &message).unwrap();
                client.write(stream, &message).unwrap();
                server.publish(topic, &message).unwrap();
                if !at_once {
                    pair.settle();
                }
            }
        }
        pair.settle();
        assert_eq!(pair.got, [28, 42]);
        let [client, server] = pair.accounts().map(|account| account.traffic);
        assert_eq!([client.messages_received, server.messages_received], pair.got, "{qp}");
        assert_eq!([server.messages_sent, client.messages_sent], pair.got, "{qp}");
        for (from, to, least) in [(client, server, 6 * payload), (server, client, 4 * payload)] {
            assert_eq!(from.bytes_sent, to.bytes_received, "{qp}");
            assert!((least..least + least / 20).contains(&from.bytes_sent), "{qp}: {from:?}");
        }
        let [topic] = &pair.workers[1].metrics().workers[0].topics[..] else { panic!() };
        assert_eq!((topic.messages, topic.bytes, topic.subscribers), (14, 2 * payload, 1));

        pair.workers[0].close(connection);
        pair.settle();
        for (after, before) in pair.accounts().into_iter().zip([client, server]) {
            let Traffic { messages_sent, messages_received, bytes_sent, .. } = after.traffic;
            assert_eq!((after.connections, after.connects, after.failures), (0, 1, 0));
            assert_eq!(
                (messages_sent, messages_received),
                (before.messages_sent, before.messages_received)
            );
            assert!(bytes_sent > before.bytes_sent);
        }
    }
}

#[test]
fn a_sender_that_waits_for_credits_stalls_once_however_often_it_tries() {
    let mut pair = Pair::new(&Worker::builder());
    let connection = pair.connect(QpKind::Rc);
    assert_eq!(pair.accounts()[0].traffic.credit_stalls, 0);
    for _ in 0..50 {
        pair.workers[0].send(connection, &[0; 100]).unwrap();
        pair.simulation.step(&mut pair.workers[..1], |_, _, _| ());
    }
    assert_eq!(pair.accounts()[0].traffic.credit_stalls, 1);
}

#[test]
fn sends_that_find_an_overcommitted_srq_empty_are_counted_beyond_their_qps_lives() {
    let mut pair = Pair::with_quirks(&Worker::builder(), &[Quirk::MaxCqEntries(128)]);
    let connections = [(); 30].map(|()| pair.connect(QpKind::Rc));
    let before = pair.workers[0].stats().rnr_retries;
    for connection in connections {
        pair.workers[0].send(connection, b"hi").unwrap();
    }
    (0..200).for_each(|_| pair.simulation.step(&mut pair.workers[..1], |_, _, _| ()));
    connections.into_iter().for_each(|connection| pair.workers[0].close(connection));
    pair.settle();
    let stats = pair.workers[0].stats();
    assert!(stats.qps == 0 && stats.rnr_retries > before, "{stats:?}");
    assert_eq!(stats.rnr_retries, pair.simulation.counters(pair.server).rnr_naks);
}

#[test]
fn packets_that_are_sent_again_count_as_such_and_not_as_bytes() {
    let mut pair = Pair::new(&Worker::builder());
    let connection = pair.connect(QpKind::Ud);
    let mut lossy = Conditions::default();
    lossy.loss = 0.1;
    pair.simulation.set_conditions(lossy);
    pair.workers[0].send(connection, &[0; 200_000]).unwrap();
    pair.settle();
    pair.workers[0].close(connection);
    pair.settle();
    let [sender, receiver] = pair.accounts().map(|account| account.traffic);
    assert_eq!((sender.bytes_sent, receiver.messages_received), (receiver.bytes_received, 1));
    assert!(sender.retransmissions > 0);
    assert_eq!(sender.retransmissions, pair.workers[0].stats().retransmissions);
}

#[test]
fn only_the_side_that_dials_again_counts_a_reconnect() {
    let mut pair = Pair::new(&Worker::builder());
    pair.connect(QpKind::Rc);
    pair.connect(QpKind::Rc);
    assert!(pair.simulation.inject(pair.server, Fault::Qp));
    pair.settle();
    pair.connect(QpKind::Rc);
    pair.connect(QpKind::Rc);
    let counts = pair
        .accounts()
        .map(|it| (it.peer, it.connections, it.connects, it.reconnects, it.failures));
    assert_eq!(counts, [("server".into(), 3, 4, 1, 1), ("client".into(), 3, 4, 0, 1)]);
    pair.workers[0].connect((pair.address.ip().to_string()) + ":1").unwrap();
    pair.settle();
    assert_eq!(pair.workers[0].stats().failed_connects, 1);
}

#[test]
fn what_a_publisher_drops_is_what_its_subscriber_misses() {
    for lag in [Lag::DropOldest, Lag::Evict] {
        let mut pair = Pair::new(&Worker::builder().send_backlog(4096));
        let connection = pair.connect(QpKind::Rc);
        let topic = pair.workers[1].topic("news").unwrap();
        pair.workers[0].subscribe_with(connection, ">", &SubscribeOptions::new().lag(lag)).unwrap();
        pair.settle();
        (0..200).for_each(|_| _ = pair.workers[1].publish(topic, &[0; 1000]).unwrap());
        pair.settle();
        let [subscriber, publisher] = pair.accounts().map(|account| account.traffic);
        assert!(pair.missed > 0);
        assert_eq!([subscriber.gaps, publisher.dropped_publications], [pair.missed; 2]);
    }
}

#[test]
fn peers_and_topics_beyond_the_limits_are_counted_together() {
    let mut pair = Pair::new(&Worker::builder());
    for number in 0..258 {
        let builder = Worker::builder().name(format!("peer {number}"));
        let mut visitor = pair.simulation.start_workers(builder, 1, &[]).unwrap().1.remove(0);
        visitor.connect(pair.address).unwrap();
        let mut is_up = false;
        while !is_up {
            visitor.poll(|_, _| ());
            pair.workers[1].poll(|_, event| is_up |= matches!(event, Event::Connected { .. }));
            pair.simulation.advance([&mut visitor, &mut pair.workers[1]]);
        }
    }
    for number in 0..1030 {
        let topic = pair.workers[1].topic(&format!("t{number}")).unwrap();
        pair.workers[1].publish(topic, b"hi").unwrap();
    }
    let metrics = pair.workers[1].metrics().workers.remove(0);
    let (peer, topic) = (metrics.peers.last().unwrap(), metrics.topics.last().unwrap());
    assert_eq!((metrics.peers.len(), &*peer.peer, peer.connects), (257, OTHERS, 2));
    assert_eq!((metrics.topics.len(), &*topic.topic, topic.messages), (1025, OTHERS, 6));
}

#[test]
fn a_node_gathers_its_reactors_and_counts_what_its_own_subscriptions_drop() {
    let mut simulation = Simulation::new(1);
    let builder = Node::builder().no_auth().workers(2).stream_window(4096);
    let [server, client] = ["server", "client"]
        .map(|name| simulation.start_node(builder.clone().name(name), &[]).unwrap().1);
    let (peer, second) = (client.peer(server.listen(ADDRESS).unwrap()), Duration::from_secs(1));
    let subscribed = simulation.run(second, peer.subscribe("news").lag(Lag::DropOldest));
    let (subscription, publisher) =
        (subscribed.unwrap().unwrap(), server.publisher("news").unwrap());
    for _ in 0..20 {
        simulation.run(second, publisher.publish(vec![0; 1000])).unwrap().unwrap();
        simulation.run(second / 100, std::future::pending::<()>());
    }
    let Some(Ok(Update::Gap(gap))) = subscription.try_recv() else { panic!("none was dropped") };
    let metrics = simulation.run(second, client.metrics()).unwrap().unwrap();
    assert_eq!(metrics.missed_publications, gap.missing());
    assert!(metrics.workers.iter().map(|it| (it.worker, it.responsive)).eq([(0, true), (1, true)]));
    assert_eq!(metrics.workers.iter().map(|it| it.traffic.messages_received).sum::<u64>(), 20);
    let line = format!("missed_publications_total{{node=\"client\"}} {}\n", gap.missing());
    assert!(prometheus([&metrics]).contains(&line));

    simulation.run(5 * second, client.shutdown(second)).unwrap();
    simulation.run(second, std::future::pending::<()>());
    let refusal = simulation.run(second, client.metrics()).unwrap();
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::Closed);
}
