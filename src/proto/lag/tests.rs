use proptest::prelude::*;

use super::*;

fn publication(topic: usize, sequence: u64, len: usize) -> Entry {
    let topic = Name::new(&topic.to_string()).unwrap();
    Entry::Publication { topic, sequence, payload: vec![0; len].into() }
}

#[test]
fn keeping_the_latest_keeps_one_for_each_topic_on_each_side_of_a_note() {
    let mut queue = NotedQueue::new(Lag::KeepLatest, 10_000);
    [(0, 1), (1, 1), (0, 2)].into_iter().for_each(|(t, s)| queue.push(publication(t, s, 0)));
    queue.push_note(());
    (3..=4).for_each(|nth| queue.push(publication(0, nth, 0)));
    let gap = || Entry::Gap { topic: Name::new("0").ok(), missing: 1 };
    let before = [gap(), publication(0, 2, 0), publication(1, 1, 0)].map(Item::Entry);
    let after = [gap(), publication(0, 4, 0)].map(Item::Entry);
    let expected: Vec<_> = before.into_iter().chain([Item::Note(())]).chain(after).collect();
    assert_eq!(std::iter::from_fn(|| queue.pop()).collect::<Vec<_>>(), expected);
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
fn queues_between_notes_share_one_limit() {
    for lag in [Lag::Wait, Lag::DropOldest] {
        let mut queue = NotedQueue::new(lag, 3 * ENTRY_COST);
        for nth in 1..=5 {
            queue.push(publication(0, nth, 0));
            assert_eq!(queue.is_full(), lag == Lag::Wait && nth >= 3);
            queue.push_note(());
        }
        let kept = std::iter::from_fn(|| queue.pop()).filter_map(|item| match item {
            Item::Entry(Entry::Publication { sequence, .. }) => Some(sequence),
            _ => None,
        });
        assert!(kept.eq(if lag == Lag::Wait { 1..=5 } else { 3..=5 }));
    }
}

proptest! {
    #[test]
    fn a_note_comes_after_exactly_what_was_pushed_before_it(
        lag in prop::sample::select(&[Lag::Wait, Lag::DropOldest, Lag::KeepLatest]),
        steps in prop::collection::vec((0..10u8, 0..400usize), 0..200),
    ) {
        let mut queue = NotedQueue::new(lag, 1000);
        let (mut pushed, mut accounted) = (0, 0);
        for (step, number) in steps.into_iter().chain([(9, 0); 400]) {
            pushed += u64::from(step < 5);
            match step {
                0..4 => queue.push(publication(number % 3, pushed, number)),
                4 => queue.push(Entry::Gap { topic: None, missing: 1 }),
                5 | 6 => queue.push_note(pushed),
                7 => queue.remove_note(number % 4),
                _ => match queue.pop() {
                    Some(Item::Entry(entry)) => accounted += entry.count(),
                    Some(Item::Note(before)) => prop_assert_eq!(accounted, before),
                    None => prop_assert_eq!(accounted, pushed),
                },
            }
        }
        prop_assert_eq!(accounted, pushed);
    }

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
