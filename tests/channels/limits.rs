//! A peer that goes past a limit is refused, and no other is harmed.

use verbline::{ErrorKind, Lag, Outcome};

use crate::actions::verdict;
use crate::world::{Fabric, World};

pub fn greedy_callers_leave_places_for_a_modest_one(fabric: Fabric) {
    let (mut world, first, far) =
        World::pair_with(fabric, fabric.builder(), fabric.builder().max_calls(8192));
    let [second, modest] = [(); 2].map(|()| {
        let client = world.add(fabric.builder());
        world.connect(client, far.0).0
    });
    (0..4096).for_each(|_| _ = world.call(first, "hold", b""));
    world.until("all are held", |world| world.record(far.0).requests.len() == 4096);
    let calls: Vec<_> = (0..4096).map(|_| world.call(second, "hold", b"")).collect();
    let error = world.reply_to(calls[4095]).unwrap_err();
    assert_eq!(verdict(&error), (ErrorKind::Overloaded, Outcome::Refused));
    assert_eq!(world.record(far.0).requests.len(), 7168);
    world.prove(modest);
}

pub fn subscriptions_that_match_too_many_topics_are_refused_or_ended(fabric: Fabric) {
    let (mut world, near, far) = World::pair(fabric);
    let other = world.add(fabric.builder());
    let (apart, _) = world.connect(other, far.0);
    let topics: Vec<_> = (0..1024).map(|nth| world.topic(far.0, &format!("t.{nth}"))).collect();
    let wide: Vec<_> = (0..1024).map(|_| world.worker(near.0).subscribe(near.1, ">")).collect();
    let wide: Vec<_> = wide.into_iter().map(|id| (near.0, id.unwrap())).collect();
    let refused = world.worker(near.0).subscribe(near.1, "t.0").unwrap();
    let error = world.until_unsubscribed((near.0, refused)).unwrap();
    assert_eq!(verdict(&error), (ErrorKind::Overloaded, Outcome::Refused));
    assert!(error.to_string().contains("narrower patterns"), "{error}");

    let bystander = world.subscribe(apart, ">", Lag::Wait);
    world.topic(far.0, "another");
    // Each that ends makes room for the others.
    let ended = world.until_unsubscribed(wide[0]).unwrap();
    assert_eq!(ended.kind(), ErrorKind::Overloaded);
    world.publish(topics[0], b"news");
    for subscription in [bystander, wide[1], wide[1023]] {
        assert_eq!(world.until_accounted(subscription, 1).payloads, ["news"]);
    }
}
