//! Random publishing on the simulator: whatever a subscriber is not given, it is told of.

use std::time::Duration;

use proptest::prelude::*;
use verbline::{ErrorKind, Lag, SendError};

use crate::world::{Fabric, World};

const TOPICS: [&str; 3] = ["a.x", "a.y", "b.x"];
/// Each pattern, with the topics that it matches.
const PATTERNS: [(&str, [bool; 3]); 3] =
    [(">", [true; 3]), ("a.*", [true, true, false]), ("b.x", [false, false, true])];

#[derive(Clone, Debug)]
enum Step {
    Subscribe { connection: usize, pattern: usize, lag: Lag },
    Publish { topic: usize, len: usize, count: usize },
    Pause(usize, bool),
    Wait { micros: u64 },
}

fn step() -> impl Strategy<Value = Step> {
    let lag = prop::sample::select(&[Lag::Wait, Lag::DropOldest, Lag::KeepLatest, Lag::Evict]);
    let len = prop_oneof![12 => 0..300usize, 4 => 3000..12_000usize, 1 => 255_000..275_000usize];
    prop_oneof![
        2 => (0..2usize, 0..3usize, lag)
            .prop_map(|(connection, pattern, lag)| Step::Subscribe { connection, pattern, lag }),
        8 => (0..3usize, len, 1..20usize).prop_map(|(topic, len, count)| Step::Publish { topic, len, count }),
        3 => (0..100usize, any::<bool>()).prop_map(|(pick, paused)| Step::Pause(pick, paused)),
        4 => (0..200u64).prop_map(|micros| Step::Wait { micros }),
    ]
}

fn run(mut world: World, room: usize, steps: Vec<Step>) {
    let builder = world.fabric.builder().stream_window(room).send_backlog(room);
    let publisher = world.add(builder.clone());
    // Some messages are too large for the second.
    let ends = [1 << 20, 270_000].map(|longest| {
        let member = world.add(builder.clone().max_message_len(longest));
        world.connect(member, publisher).0
    });
    let topics = TOPICS.map(|name| world.topic(publisher, name).1);
    let (mut published, mut subscriptions) = ([0; 3], Vec::new());
    for step in steps {
        match step {
            Step::Subscribe { connection, pattern, lag } => {
                let (pattern, matches) = PATTERNS[pattern];
                let id = world.subscribe(ends[connection], pattern, lag);
                let before = (0..3).filter(|&at| matches[at]).map(|at| published[at]).sum();
                assert_eq!(world.subscription(id).position, Some(before));
                subscriptions.push((id, lag, matches, 0));
            }
            Step::Publish { topic, len, count } => {
                for _ in 0..count {
                    match world.worker(publisher).publish(topics[topic], &vec![0; len]) {
                        Err(SendError::Full) => break,
                        outcome => published[topic] = outcome.unwrap(),
                    }
                    for (.., matches, due) in &mut subscriptions {
                        *due += u64::from(matches[topic]);
                    }
                }
            }
            Step::Pause(pick, paused) => {
                if let Some((id, ..)) = subscriptions.get(pick % subscriptions.len().max(1)) {
                    world.pause_subscription(*id, paused);
                }
            }
            Step::Wait { micros } => world.pass(Duration::from_micros(micros)),
        }
    }
    subscriptions.iter().for_each(|(id, ..)| world.pause_subscription(*id, false));
    ends.iter().for_each(|end| world.worker(end.0).close(end.1));
    world.until_empty();
    for (id, lag, _, count) in subscriptions {
        let seen = world.subscription(id);
        match seen.end.clone().flatten().unwrap().kind() {
            // Those published after the eviction are no longer its own.
            ErrorKind::Evicted => {
                assert!(lag == Lag::Evict && seen.missing > 0 && seen.accounted() <= count)
            }
            kind => assert_eq!((kind, seen.accounted()), (ErrorKind::Closed, count)),
        }
        assert!(lag != Lag::Wait || id.0 == ends[1].0 || seen.missing == 0);
    }
}

pub fn delivered_and_missing_add_up_to_published_under_every_policy(fabric: Fabric) {
    let room = prop::sample::select(&[1usize, 1000, 20_000, 400_000]);
    let steps = prop::collection::vec(step(), 1..60);
    proptest!(crate::cases(60), |(seed: u64, spoilt: bool, room in room, steps in steps)| {
        let mut world = World::seeded(fabric, seed);
        world.spoil_datagrams(if spoilt { 0.05 } else { 0.0 });
        run(world, room, steps);
    });
}

pub fn an_evicted_subscriber_is_told_of_all_up_to_its_eviction(fabric: Fabric) {
    for (len, polls) in [(0, 0), (1000, 1), (20_000, 3), (300_000, 5)] {
        let (mut world, near, far) = World::pair(fabric);
        let (topic, subscription) =
            (world.topic(far.0, "t"), world.subscribe(near, "t", Lag::Evict));
        world.pause_subscription(subscription, true);
        let mut published = 0;
        while world.worker(far.0).subscribers(topic.1) > 0 {
            published = world.publish(topic, &vec![0; len]);
            world.worker(far.0).poll(|_, _| ());
            (0..polls).for_each(|_| world.step());
        }
        assert_eq!(world.until_unsubscribed(subscription).unwrap().kind(), ErrorKind::Evicted);
        world.until_accounted(subscription, published);
    }
}
