//! Nodes that start, fail to start, end and start again on one adapter.

use std::any::Any;
use std::future::pending;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use verbline::sim::{Counters, Fault, Host, Quirk, Simulation};
use verbline::{Bytes, CallId, ErrorKind, Node, NodeBuilder, QpKind, Worker};

use crate::world::{End, PATIENCE, World};
use crate::{KINDS, fabric};

const ADDRESS: &str = "127.0.0.1:7471";
const MOMENT: Duration = Duration::from_millis(1);

/// Connects, and leaves a call and a message with a server that is not being polled.
fn begin_life(world: &mut World, [client, server]: [usize; 2]) -> (End, End, CallId) {
    let address = world.worker(server).listen(ADDRESS).unwrap();
    let (near, far) = world.connect(client, server, address);
    // That leaves each side credits to spare.
    world.prove(near, far);
    world.prove(far, near);
    world.pass(MOMENT);
    world.members[server].paused = true;
    let call = world.worker(client).call(near.1, "hold", b"").unwrap();
    world.send(near, b"early");
    world.pass(Duration::from_micros(20));
    (near, far, call)
}

fn answer(world: &mut World, server: usize, reply: &[u8]) {
    world.members[server].paused = false;
    world.until("the request is read", |world| !world.record(server).requests.is_empty());
    let (call, _) = world.members[server].record.requests.remove(0);
    world.worker(server).reply(call, reply).unwrap();
}

/// Both lives have the same GIDs, QP numbers, sequence numbers and call slot, so that not even an
/// adapter can tell their packets apart.
#[test]
fn acks_data_and_replies_of_an_earlier_life_are_discarded_and_counted() {
    for (qp, victim) in KINDS.into_iter().flat_map(|qp| [(qp, 0), (qp, 1)]) {
        println!("{qp}, member {victim} restarts");
        let mut world = World::new(fabric(qp, &[Quirk::FirstSequence(7)]));
        let members @ [client, server] = [(); 2].map(|()| world.add(Worker::builder()));
        let hosts = members.map(|member| world.hosts[member]);
        world.worker(server).serve("hold").unwrap();
        let (near, far, _) = begin_life(&mut world, members);
        world.sim().partition(hosts[0], hosts[1]);
        answer(&mut world, server, b"old");
        [near, far].into_iter().for_each(|end| world.send(end, b"old"));
        world.pass(MOMENT);
        world.members[victim].worker = None;
        world.sim().heal(hosts[0], hosts[1]);
        world.until_empty(1 - victim);
        world.pass(MOMENT);
        let reborn =
            world.sim().restart_workers(hosts[victim], Worker::builder(), 1).unwrap().pop();
        world.members[victim].worker = reborn;
        world.worker(victim).serve("hold").unwrap();
        members.into_iter().for_each(|member| world.members[member].record = Default::default());

        let (near, far, call) = begin_life(&mut world, members);
        let before = members.map(|member| world.stats(member).stray_packets);
        assert!(hosts.into_iter().all(|host| world.sim().inject(host, Fault::Stragglers)));
        world.pass(MOMENT);
        if qp == QpKind::Rc {
            // Each took the sequence number of a packet of this life, so the connection must end.
            world.members[server].paused = false;
            assert_eq!(world.until_failed(near).kind(), ErrorKind::Protocol);
            world.until_failed(far);
            assert!(world.record(client).replies[&call].is_err());
        } else {
            assert!(world.record(client).replies.is_empty());
            assert_eq!(world.worker(client).unconfirmed(near.1), Some((qp == QpKind::Ud).into()));
            answer(&mut world, server, b"new");
            world.until("the call ends", |world| !world.record(client).replies.is_empty());
            assert_eq!(world.record(client).replies[&call].as_ref().unwrap(), b"new");
            world.worker(client).close(near.1);
            assert!([near, far].into_iter().all(|end| world.until_closed(end).error.is_none()));
        }
        assert!(world.received(near).len() == 1 && world.received(far)[1..] == [b"early"]);
        assert!(members.into_iter().all(|each| world.stats(each).stray_packets > before[each]));
    }
}

#[test]
fn a_host_takes_one_node_at_a_time() {
    let mut simulation = Simulation::new(0);
    let (host, _workers) = simulation.start_workers(Worker::builder(), 1, &[]).unwrap();
    let error = simulation.restart_workers(host, Worker::builder(), 1).unwrap_err();
    assert!(error.to_string().contains("still has a node"), "{error}");
}

#[test]
fn whichever_call_fails_as_a_node_starts_it_says_so_leaves_nothing_and_can_start_again() {
    for qp in KINDS {
        let mut simulation = Simulation::new(0);
        let (host, _) = simulation.start_workers(Worker::builder(), 1, &[]).unwrap();
        let builder = Node::builder().workers(3).qp(qp).listen(ADDRESS);
        let mut failures = 0;
        let server = loop {
            simulation.inject(host, Fault::CallAfter(failures));
            match simulation.restart_node(host, builder.clone()) {
                Ok(node) => break node,
                Err(error) => assert!(error.to_string().contains("made this call fail"), "{error}"),
            }
            assert_eq!(simulation.counters(host), Counters::default());
            failures += 1;
        };
        assert!(failures >= 6, "{failures}");
        simulation.inject(host, Fault::CallAfter(u64::MAX));
        server.serve("echo", |request| async move { Ok(request.into_body()) }).unwrap();
        let (_, client) = simulation.start_node(Node::builder().qp(qp), &[]).unwrap();
        let reply = simulation.run(PATIENCE, client.peer(ADDRESS).call("echo", "hi"));
        assert_eq!(reply.unwrap().unwrap(), "hi");
    }
}

/// Two nodes' handles in four groups, all in use.
fn handles(simulation: &mut Simulation, builder: NodeBuilder) -> ([Host; 2], Vec<Box<dyn Any>>) {
    let (there, server) = simulation.start_node(builder.clone().listen(ADDRESS), &[]).unwrap();
    let (here, client) = simulation.start_node(builder, &[]).unwrap();
    server.serve("stuck", |_| pending::<Result<Bytes, _>>()).unwrap();
    let (peer, topic) = (client.peer(ADDRESS), server.publisher("news").unwrap());
    let call = peer.call("stuck", "").start();
    let script = async {
        let subscription = peer.subscribe("news").await.unwrap();
        peer.send("kept").await.unwrap();
        (subscription, server.recv().await.unwrap())
    };
    let (subscription, message) = simulation.run(PATIENCE, script).unwrap();
    let (server, client) = (Box::new((server, topic)), Box::new((client, peer)));
    ([here, there], vec![server, client, Box::new((call, subscription)), Box::new(message)])
}

#[test]
fn handles_dropped_in_any_order_in_a_panic_or_after_the_simulation_leave_nothing() {
    const ORDERS: usize = 24;
    for (qp, mut order) in KINDS.into_iter().flat_map(|qp| (0..=ORDERS).map(move |nth| (qp, nth))) {
        let mut simulation = Simulation::new(0);
        let (hosts, mut left) = handles(&mut simulation, Node::builder().qp(qp));
        if order == ORDERS {
            let all = std::mem::take(&mut left);
            let fail = move || {
                let _in_hand = all;
                resume_unwind(Box::new(()))
            };
            assert!(catch_unwind(AssertUnwindSafe(fail)).is_err());
        }
        for count in (1..=left.len()).rev() {
            left.remove(order % count);
            order /= count;
            simulation.run(MOMENT, pending::<()>());
        }
        let start = simulation.elapsed();
        while hosts.map(|host| simulation.counters(host)) != [Counters::default(); 2] {
            assert!(simulation.elapsed() - start < PATIENCE, "{qp}: a node never ended");
            simulation.run(100 * MOMENT, pending::<()>());
        }
        let outliving = handles(&mut simulation, Node::builder().qp(qp));
        drop((simulation, outliving));
    }
}
