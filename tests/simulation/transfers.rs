//! READs that take their time.

use std::future::pending;
use std::time::Duration;

use futures_lite::future::poll_once;
use verbline::sim::{Conditions, Simulation};
use verbline::{Access, Batch, ErrorKind, Node, NodeEvent, QpKind, Worker};

use crate::world::{PATIENCE, World, pattern};
use crate::{KINDS, fabric};

#[test]
fn a_read_whose_future_is_dropped_or_forgotten_writes_only_to_memory_that_it_still_holds() {
    const LEN: usize = 100_000;
    const LATENCY: Duration = Duration::from_millis(20);
    for qp in KINDS {
        let mut simulation = Simulation::new(0);
        let builder = Node::builder().qp(qp).listen("127.0.0.1:0");
        let [owner, holder] =
            [(); 2].map(|()| simulation.start_node(builder.clone(), &[]).unwrap().1);
        let remote = owner.region(LEN).unwrap();
        remote.write(..).unwrap().fill(7);
        let to_holder = owner.peer(holder.local_addr().unwrap());
        let granted = simulation.run(PATIENCE, to_holder.grant(&remote, .., Access::Read));
        let grant = granted.unwrap().unwrap();
        let event = simulation.run(PATIENCE, holder.event()).unwrap().unwrap();
        let NodeEvent::Connected { peer: to_owner, .. } = event else { panic!("{event:?}") };
        let mut conditions = Conditions::default();
        conditions.latency = LATENCY;
        simulation.set_conditions(conditions);

        for (polls, forget) in (0..4).flat_map(|polls| [(polls, false), (polls, true)]) {
            let sink = holder.region(LEN).unwrap();
            let read = Batch::new().read(&sink, .., &grant.descriptor(), 0);
            let mut future = Box::pin(to_owner.transfer(read.clone()));
            for _ in 0..polls {
                assert!(simulation.run(PATIENCE, poll_once(&mut future)).unwrap().is_none());
                simulation.run(LATENCY / 2, pending::<()>());
            }
            if forget {
                std::mem::forget(future)
            } else {
                drop(future)
            }
            assert_eq!(
                sink.write(..).err().map(|it| it.kind()),
                (polls > 0).then_some(ErrorKind::InUse)
            );
            drop((sink, read));
            let marked = holder.region(LEN).unwrap();
            marked.write(..).unwrap().fill(0xa5);

            let next = holder.region(LEN).unwrap();
            let read = to_owner.transfer(Batch::new().read(&next, .., &grant.descriptor(), 0));
            simulation.run(PATIENCE, read).unwrap().unwrap();
            assert!(
                *marked.read(..).unwrap() == [0xa5; LEN] && *next.read(..).unwrap() == [7; LEN]
            );
        }
    }
}

#[test]
fn reads_that_queue_for_seconds_behind_others_on_a_slow_link_all_end() {
    for qp in [QpKind::Rc, QpKind::Xrc] {
        let mut world = World::new(fabric(qp, &[]));
        let owner = world.add(Worker::builder());
        let address = world.listen(owner);
        let links = [(); 8].map(|()| {
            let reader = world.add(Worker::builder());
            world.connect(reader, owner, address)
        });
        let mut conditions = Conditions::default();
        conditions.bits_per_second = 4_000_000;
        world.sim().set_conditions(conditions);
        let message = pattern(0, 600_000);
        links.iter().for_each(|&(_, from)| world.send(from, &message));
        for (to, _) in links {
            assert!(world.until_received(to, 1)[0] == message && world.stats(to.0).reads > 0);
        }
    }
}
