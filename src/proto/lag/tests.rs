use proptest::prelude::*;

use super::*;

fn publication(topic: usize, sequence: u64, len: usize) -> Entry {
    let topic = Name::new(&topic.to_string()).unwrap();
    Entry::Publication { topic, sequence, payload: vec![0; len].into() }
}

#[test]
fn keeping_the_latest_keeps_one_for_each_topic_and_stops_at_a_fence() {
    let mut queue = LagQueue::new(Lag::KeepLatest, 10_000);
    [(0, 1), (1, 1), (0, 2)].into_iter().for_each(|(t, s)| queue.push(publication(t, s, 0)));
    let fence = queue.fence();
    queue.push(publication(0, 3, 0));
    assert_eq!(queue.pop(), Some(Entry::Gap { topic: Name::new("0").ok(), missing: 1 }));
    assert_eq!(queue.pop(), Some(publication(0, 2, 0)));
    assert!(!queue.has_reached(fence));
    assert_eq!(queue.pop(), Some(publication(1, 1, 0)));
    assert!(queue.has_reached(fence));
    assert_eq!([queue.pop(), queue.pop()], [Some(publication(0, 3, 0)), None]);
}

#[test]
fn a_reader_that_is_always_behind_gets_a_message_for_each_gap() {
    for lag in [Lag::DropOldest, Lag::KeepLatest] {
        let (mut queue, mut sequences) = (LagQueue::new(lag, 200), 1..);
        let mut read = || {
            sequences.by_ref().take(10).for_each(|nth| queue.push(publication(0, nth, 0)));
            queue.pop()
        };
        for _ in 0..5 {
            assert!(matches!(read(), Some(Entry::Gap { .. })));
            assert!(matches!(read(), Some(Entry::Publication { .. })));
        }
    }
}

#[test]
fn a_fence_is_reached_after_its_losses_and_before_any_later_message() {
    let mut queue = LagQueue::new(Lag::DropOldest, 0);
    queue.push(publication(0, 1, 0));
    let fence = queue.fence();
    queue.push(publication(0, 2, 0));
    assert!(!queue.has_reached(fence));
    assert_eq!(queue.pop(), Some(Entry::Gap { topic: Name::new("0").ok(), missing: 1 }));
    (3..6).for_each(|nth| queue.push(publication(0, nth, 0)));
    assert!(queue.has_reached(fence));
    assert_eq!(queue.pop(), Some(publication(0, 2, 0)));
}

proptest! {
    #[test]
    fn each_topics_gaps_and_publications_add_up_in_order(
        lag in prop::sample::select(&[Lag::Wait, Lag::DropOldest, Lag::KeepLatest]),
        steps in prop::collection::vec(prop::option::weighted(0.7, (0..3usize, 0..400usize)), 0..200),
    ) {
        let mut queue = LagQueue::new(lag, 1000);
        let (mut published, mut accounted) = ([0; 3], [0; 3]);
        for step in steps.into_iter().chain([None; 250]) {
            if let Some((topic, len)) = step {
                published[topic] += 1;
                queue.push(match len % 4 {
                    0 => Entry::Gap { topic: Name::new(&topic.to_string()).ok(), missing: 1 },
                    _ => publication(topic, published[topic], len),
                });
                prop_assert!(lag == Lag::Wait || queue.cost <= 1000);
                continue;
            }
            match queue.pop() {
                Some(Entry::Publication { topic, sequence, .. }) => {
                    let count = &mut accounted[topic.parse::<usize>().unwrap()];
                    *count += 1;
                    prop_assert_eq!(sequence, *count);
                }
                Some(Entry::Gap { topic, missing }) => {
                    accounted[topic.unwrap().parse::<usize>().unwrap()] += missing;
                }
                None => {}
            }
        }
        prop_assert_eq!((accounted, queue.cost, queue.latest.len()), (published, 0, 0));
    }
}
