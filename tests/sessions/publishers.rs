//! What a publishing worker is told of its subscribers and their room.

use verbline::{ConnectionId, ErrorKind, Event, Worker};

use crate::{eventually, worker};

/// A publisher with these topics, and a subscriber that has these patterns confirmed.
fn pair(topics: &[&str], patterns: &[&str]) -> (Worker, Worker, ConnectionId) {
    let (mut publisher, mut subscriber) = (worker(), worker());
    topics.iter().for_each(|name| _ = publisher.topic(name).unwrap());
    let connection = subscriber.connect(publisher.listen("127.0.0.1:0").unwrap()).unwrap();
    patterns.iter().for_each(|it| _ = subscriber.subscribe(connection, it).unwrap());
    let mut confirmed = 0;
    eventually("all are confirmed", || {
        publisher.poll(|_, _| ());
        subscriber.poll(|_, it| confirmed += usize::from(matches!(it, Event::Subscribed { .. })));
        confirmed == patterns.len()
    });
    (publisher, subscriber, connection)
}

#[test]
fn a_subscriber_that_matched_no_topic_is_no_loss() {
    let (mut publisher, mut subscriber, connection) = pair(&["news"], &["sport", "*"]);
    subscriber.abort(connection);
    let (mut lost, mut closed) = (Vec::new(), false);
    eventually("the connection ends", || {
        subscriber.poll(|_, _| ());
        publisher.poll(|_, event| match event {
            Event::SubscriberLost { pattern, .. } => lost.push(pattern.to_owned()),
            Event::Closed { .. } => closed = true,
            _ => {}
        });
        closed
    });
    assert_eq!(lost, ["*"]);
}

#[test]
fn a_subscriber_that_a_new_topic_makes_too_wide_is_a_loss() {
    let names: Vec<_> = (0..2048).map(|nth| nth.to_string()).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let (mut publisher, _subscriber, _) = pair(&names, &[">"; 512]);
    publisher.topic("another").unwrap();
    let mut lost = Vec::new();
    publisher.poll(|_, event| {
        if let Event::SubscriberLost { pattern, error, .. } = event {
            lost.push((pattern.to_owned(), error.kind()));
        }
    });
    assert_eq!(lost, [(">".to_owned(), ErrorKind::Overloaded)]);
}

#[test]
fn topics_that_wait_for_one_subscriber_get_its_room_in_turn() {
    let names = ["a", "b", "c"];
    let (mut publisher, mut subscriber, _) = pair(&names, &[">"]);
    let topics = names.map(|name| publisher.topic(name).unwrap());
    let fill =
        |publisher: &mut Worker, topic| while publisher.publish(topic, &[0; 4096]).is_ok() {};
    topics.into_iter().for_each(|topic| fill(&mut publisher, topic));
    let mut turns = Vec::new();
    eventually("there has been room six times", || {
        subscriber.poll(|_, _| ());
        publisher.poll(|publisher, event| {
            if let Event::TopicWritable { topic, .. } = event {
                turns.push(topic);
                fill(publisher, topic);
            }
        });
        turns.len() >= 6
    });
    assert_eq!(turns[..6], topics.repeat(2));
}
