//! Topics that go to a multicast group.

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use verbline::Transport;
use verbline::{DatagramAddress, Lag, SendError, SubscribeOptions, SubscriptionId, TopicId};

use crate::actions::At;
use crate::record::pattern;
use crate::world::{End, Fabric, World};

struct Stage {
    world: World,
    near: End,
    group: DatagramAddress,
    topic: At<TopicId>,
    member: At<SubscriptionId>,
}

/// A publisher, and a subscriber in a group that no other test is in.
fn stage(fabric: Fabric) -> Stage {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let own = std::process::id() << 2 | (NEXT.fetch_add(1, Ordering::Relaxed) % 4);
    let (ip, transport) = (Ipv4Addr::from_bits(239 << 24 | own), fabric.transport);
    let builder = fabric.builder().no_auth();
    let (mut world, near, far) = World::pair_with(fabric, builder.clone(), builder);
    let join = |end: End| world.worker(end.0).join(transport.unwrap_or(Transport::Rdma), ip.into());
    let [group, _] = [near, far].map(join).map(Result::unwrap);
    let topic = (far.0, world.worker(far.0).multicast("ticks", group).unwrap());
    world.publish(topic, b"before anyone listens");
    let member = world.subscribe_with(near, "ticks", &SubscribeOptions::new().multicast(group));
    Stage { world, near, group, topic, member }
}

pub fn members_and_other_subscribers_account_for_a_whole_burst(fabric: Fabric) {
    let Stage { mut world, near, topic, member, .. } = stage(fabric);
    let outsider = world.subscribe(near, "ticks", Lag::Wait);
    if world.simulation.is_some() {
        world.spoil_datagrams(0.05);
    }
    // News of a join takes time to spread.
    let mut count = 0;
    while world.subscription(member).delivered == 0 {
        count = world.publish(topic, b"probe") - 1;
        world.until_accounted(member, count);
    }
    (0..5000).for_each(|nth| _ = world.publish(topic, &pattern(nth, 200)));
    world.until_accounted(member, count + 5000);
    assert_eq!(world.until_accounted(outsider, count + 5000).missing, 0);
    let refusal = world.worker(topic.0).publish(topic.1, &[0; 4096]);
    assert!(matches!(refusal, Err(SendError::TooLarge { .. })));
}

pub fn the_loss_of_the_very_last_message_is_reported_without_another(fabric: Fabric) {
    for closes in [false, true] {
        let Stage { mut world, near, group, topic, member } = stage(fabric);
        world.publish(topic, b"arrives");
        assert_eq!(world.until_accounted(member, 1).delivered, 1);
        world.pass(Duration::from_secs(1));
        world.change_conditions(|it| it.loss = 1.0);
        world.publish(topic, b"is lost");
        world.pass(Duration::from_millis(1));
        world.spoil_datagrams(0.0);
        if closes {
            world.worker(near.0).close(near.1);
        }
        assert_eq!(world.until_accounted(member, 2).missing, 1);

        world.worker(near.0).leave(group);
        let options = SubscribeOptions::new().multicast(group);
        let refusal = world.worker(near.0).subscribe_with(near.1, "ticks", &options);
        assert_eq!(refusal, Err(SendError::NotJoined));
    }
}
