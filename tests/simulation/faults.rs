//! Adapters that fail.

use std::time::Duration;

use verbline::sim::{Fault, seeds};
use verbline::{ErrorKind, Event, Worker};

use crate::world::{End, World, pattern};
use crate::{KINDS, fabric};

/// A connection with a long message under way in each direction.
fn busy_pair(world: &mut World) -> (End, End) {
    let (near, far) = world.add_pair();
    [near, far].into_iter().for_each(|end| world.send(end, &[0; 1 << 20]));
    (0..50).for_each(|_| world.step());
    (near, far)
}

#[test]
fn a_failed_cq_srq_or_device_closes_its_connections_with_the_reason() {
    for qp in KINDS {
        for (fault, reason) in [
            (Fault::Cq, "a CQ overran or failed"),
            (Fault::Srq, "an SRQ failed"),
            (Fault::Device, "the device failed"),
        ] {
            println!("{qp} with {fault:?}");
            let mut world = World::new(fabric(qp, &[]));
            let (near, far) = busy_pair(&mut world);
            let (host, start) = (world.hosts[far.0], world.elapsed());
            assert!(world.sim().inject(host, fault));
            for (end, reason) in [(far, reason), (near, "on sim1 failed")] {
                let error = world.until_failed(end);
                assert!(error.to_string().contains(reason), "{error}");
            }
            assert_eq!(world.until_failed(far).kind(), ErrorKind::Transport);
            assert!(world.elapsed() - start < Duration::from_secs(6), "{:?}", world.elapsed());
            world.until_empty(near.0);
        }
    }
}

#[test]
fn a_failed_qp_closes_its_connection_and_the_next_one_works() {
    for (qp, seed) in KINDS.into_iter().flat_map(|qp| seeds(0..6).map(move |seed| (qp, seed))) {
        let mut world = World::seeded(fabric(qp, &[]), seed);
        let (near, far) = busy_pair(&mut world);
        let host = world.hosts[seed as usize % 2];
        assert!(world.sim().inject(host, Fault::Qp));
        for end in [near, far] {
            let error = world.until_failed(end);
            assert!(error.to_string().contains("failed"), "{qp}: {error}");
            world.until_empty(end.0);
        }
        let address = world.listen(far.0);
        let (near, far) = world.connect(near.0, far.0, address);
        world.prove(near, far);
        world.prove(far, near);
    }
}

#[test]
fn harmless_events_are_shown_to_the_program_and_close_nothing() {
    let mut world = World::new(fabric(KINDS[0], &[]));
    let (near, far) = world.add_pair();
    let host = world.hosts[far.0];
    for code in [4, 5, 6, 9, 10, 12, 13, 15, 17, 18, 20, 99] {
        assert!(world.sim().inject(host, Fault::Event(code)));
        world.sim().advance([]);
        let mut shown = Vec::new();
        world.worker(far.0).poll(|_, event| {
            if let Event::Device(event) = event {
                shown.extend(event.code());
            }
        });
        assert_eq!(shown, [code]);
        world.prove(near, far);
    }
}

#[test]
fn whichever_call_fails_each_side_gets_the_message_or_a_reason_and_nothing_is_left() {
    for (qp, victim) in KINDS.into_iter().flat_map(|qp| [(qp, 0), (qp, 1)]) {
        let mut failures = 0;
        for successes in 0..70 {
            println!("{qp}, member {victim}, after {successes} calls");
            let mut world = World::new(fabric(qp, &[]));
            let [client, server] = [(); 2].map(|()| world.add(Worker::builder()));
            let (host, address) = (world.hosts[victim], world.listen(server));
            world.sim().inject(host, Fault::CallAfter(successes));
            let (near, message) = (world.dial(client, address), pattern(0, 20_000));
            world.try_send(near, &message).unwrap();
            world.worker(client).close(near.1);
            match world.until_closed(near).error.clone() {
                None => {
                    world.until("it arrives", |world| !world.record(server).messages.is_empty());
                    assert!(world.record(server).messages.values().eq([&[message]]));
                }
                Some(error) => {
                    assert!(error.to_string().contains("made this call fail"), "{error}");
                    failures += 1;
                }
            }
            for member in [client, server] {
                world.until("no connection is left", |world| world.stats(member).connections == 0);
            }
            world.members.clear();
            assert_eq!([world.counters(client), world.counters(server)], [Default::default(); 2]);
        }
        assert!((5..70).contains(&failures), "{qp}: {failures}");
    }
}
