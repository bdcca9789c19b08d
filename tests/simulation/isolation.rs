//! What a peer that has been cut off costs the others.

use std::time::Duration;

use verbline::{SendError, Worker};

use crate::world::{End, World};
use crate::{KINDS, fabric};

const MESSAGE: [u8; 16 << 10] = [7; 16 << 10];

/// Keeps every backlog full for a while. Returns what each connection took.
fn stream(world: &mut World, links: &[(End, End)]) -> Vec<usize> {
    let (end, mut taken) = (world.elapsed() + Duration::from_millis(1), vec![0; links.len()]);
    world.until("the time is up", |world| {
        for (&(near, far), count) in links.iter().zip(&mut taken) {
            *count += std::iter::from_fn(|| world.try_send(near, &MESSAGE).ok()).count();
            world.members[far.0].record.messages.clear();
        }
        world.elapsed() >= end
    });
    taken
}

#[test]
fn a_silent_peer_takes_nothing_more_slows_no_other_and_soon_fails_at_once() {
    for qp in KINDS {
        let mut world = World::new(fabric(qp, &[]));
        let sender = world.add(Worker::builder());
        let links = [(); 2].map(|()| {
            let receiver = world.add(Worker::builder());
            let address = world.listen(receiver);
            world.connect(sender, receiver, address)
        });
        let [(silent, silent_far), (lively, _)] = links;
        stream(&mut world, &links[1..]);
        let alone = stream(&mut world, &links[1..])[0];
        stream(&mut world, &links);
        let (a, b, start) = (world.hosts[sender], world.hosts[silent_far.0], world.elapsed());
        world.sim().partition(a, b);
        stream(&mut world, &links);

        while world.closure(silent).is_none() {
            let taken = stream(&mut world, &links);
            assert!(taken[0] == 0 && 10 * taken[1] >= 9 * alone, "{qp}: {taken:?} of {alone}");
            assert!(world.elapsed() - start < Duration::from_secs(6), "{qp}");
            world.pass(Duration::from_millis(990));
        }
        assert_eq!(world.try_send(silent, &MESSAGE), Err(SendError::Closed));
        assert!(world.closure(lively).is_none());
        assert_eq!(world.stats(sender).send_buffers_in_use, 0, "{qp}");
    }
}
