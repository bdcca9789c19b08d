//! The simulator's own promises.

use std::time::Duration;

use verbline::sim::{Conditions, Simulation};
use verbline::{ErrorKind, Node, Transport, Worker};

use crate::networks::{conditions_of, converse};
use crate::world::World;
use crate::{KINDS, fabric};

#[test]
fn the_same_seed_gives_the_same_trace_and_another_seed_another() {
    for qp in KINDS {
        let [first, again, other] = [1, 1, 2].map(|seed| {
            let mut world = converse(qp, seed, conditions_of(215));
            (world.sim().trace(), world.elapsed(), world.stats(0), world.stats(1))
        });
        assert_eq!(first, again, "{qp}");
        assert_ne!(first.0, other.0, "{qp}");
    }
}

#[test]
fn an_idle_connection_outlives_a_virtual_minute() {
    let mut world = World::new(fabric(KINDS[0], &[]));
    let (near, far) = world.add_pair();
    world.pass(Duration::from_secs(60));
    world.prove(near, far);
}

#[test]
fn an_address_belongs_to_its_listener_until_that_node_ends() {
    let mut world = World::new(fabric(KINDS[0], &[]));
    let [client, first, second] = [(); 3].map(|()| world.add(Worker::builder()));
    let address = world.worker(first).listen("127.0.0.1:7471").unwrap();
    let taken = world.worker(second).listen(address).unwrap_err();
    assert!(taken.to_string().contains("choose another port"), "{taken}");
    world.members[first].worker = None;
    for (address, why) in [("localhost:7471", "refused"), ("elsewhere:7471", "looks up no names")] {
        let end = world.dial(client, address);
        let error = world.until_failed(end);
        assert!(
            error.kind() == ErrorKind::Unreachable && error.to_string().contains(why),
            "{error}"
        );
    }
    world.worker(second).listen(address).unwrap();
    let (near, far) = world.connect(client, second, address);
    world.prove(near, far);
}

#[test]
fn shared_memory_is_unavailable() {
    let builder = Worker::builder().transport(Transport::Shm);
    let error = Simulation::new(0).start_workers(builder, 1, &[]).unwrap_err();
    assert_eq!(error.to_string(), "cannot use shm: a simulated host has only rdma");
}

#[test]
#[should_panic = "a simulated worker cannot wait"]
fn waiting_on_the_virtual_clock_panics_instead_of_hanging() {
    let (_, mut workers) = Simulation::new(0).start_workers(Worker::builder(), 1, &[]).unwrap();
    workers[0].wait(Some(Duration::from_millis(1)), |_, _| {});
}

#[test]
fn blocking_on_a_simulated_node_fails_instead_of_hanging() {
    let mut simulation = Simulation::new(0);
    let (_, node) = simulation.start_node(Node::builder(), &[]).unwrap();
    let peer = node.peer("127.0.0.1:7471");
    for error in [
        peer.call("echo", "hi").wait().unwrap_err(),
        peer.open("upload").wait().unwrap_err(),
        peer.subscribe("prices").wait().unwrap_err(),
        peer.connect().wait().unwrap_err(),
        node.recv().wait_timeout(Duration::MAX).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains("Simulation::run"), "{error}");
    }
}

#[test]
#[should_panic = "`loss` is 10; it must be from 0 to 1"]
fn a_percentage_in_place_of_a_share_is_refused() {
    let mut conditions = Conditions::default();
    conditions.loss = 10.0;
    Simulation::new(0).set_conditions(conditions);
}
