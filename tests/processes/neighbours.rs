//! A process that is slow or silent harms nobody else.

use std::time::Duration;

use verbline::{ErrorKind, Lag, NodeEvent, Outcome, Publisher};

use crate::on_every_path;
use crate::peer::{self, POLICIES};
use crate::probes::{failure, numbered};
use crate::traffic::Traffic;

const LEN: usize = 10_000;
/// Several times what a window and a backlog hold.
const COUNT: u64 = 300;

pub async fn publish(topic: &Publisher, count: u64, len: usize) {
    for nth in 0..count {
        topic.publish(numbered(nth, len)).await.unwrap();
    }
}

#[test]
fn a_process_that_never_reads_gets_its_policy_and_three_others_get_everything() {
    on_every_path(|world| {
        let node = world.server(world.builder());
        let own = node.local_addr().unwrap();
        let mut fast = [(); 3].map(|()| peer::start(world).0);
        let (mut laggard, address) = peer::start(world);
        let (name, beside) = (laggard.line.ask("id"), peer::start(world));
        let calls = world.wait(Traffic::open(&node, &node.peer(&beside.1))).unwrap();
        for lag in POLICIES {
            let topic = node.publisher(&format!("{lag:?}.ticks")).unwrap();
            for process in &mut fast {
                process.line.ask(format_args!("subscribe {own} {lag:?}.ticks Wait"));
                process.line.say("read");
            }
            laggard.line.ask(format_args!("subscribe {own} {lag:?}.* {lag:?}"));
            // A node that runs would drop in its own queue, and the publisher would never know.
            laggard.stop();

            let mut published = 0;
            let named = world.until_some("the laggard is named", || {
                published += u64::from(topic.try_publish(numbered(0, LEN)).is_ok());
                match node.try_event()?.unwrap() {
                    NodeEvent::Lagging { peer, pattern, lag: applied, .. }
                        if pattern == format!("{lag:?}.*") =>
                    {
                        Some((format!("{:?}", peer.info()?.peer_node), applied))
                    }
                    _ => None,
                }
            });
            assert_eq!(named, (name.clone(), lag));
            world.wait(calls.step_each()).unwrap();
            if lag == Lag::Wait {
                assert_eq!(failure(topic.try_publish("held")).0, ErrorKind::Full);
                laggard.resume();
                laggard.line.say("read");
            }
            world.wait(publish(&topic, COUNT, LEN));
            let total = world.wait(topic.publish("")).unwrap();
            assert_eq!(total, published + COUNT + 1);
            let everything = format!("{total} delivered, 0 missing");
            fast.iter_mut().for_each(|process| assert_eq!(process.line.hear(), everything));

            laggard.resume();
            let told =
                if lag == Lag::Wait { laggard.line.hear() } else { laggard.line.ask("read") };
            let counts: Vec<u64> = told.split(' ').filter_map(|word| word.parse().ok()).collect();
            match lag {
                Lag::Wait => assert_eq!(told, everything),
                Lag::Evict => assert_eq!(told, "Evicted"),
                _ => assert!(counts[1] > 0 && counts[0] + counts[1] == total, "{told} of {total}"),
            }
            world.prove(&node.peer(&address));
        }
    });
}

#[test]
fn a_silent_process_holds_a_bounded_share_and_a_stream_to_another_goes_on() {
    on_every_path(|world| {
        let node = world.start(world.builder());
        let [(silent, to_silent), (_live, to_live)] = [(); 2].map(|()| peer::start(world));
        let (doomed, sound) = (node.peer(to_silent), node.peer(to_live));
        let stream = world.wait(doomed.open("sink")).unwrap();
        let traffic = world.wait(Traffic::open(&node, &sound)).unwrap();
        world.wait(stream.send("first")).unwrap();
        silent.stop();

        // No timeout can come to the rescue, since they all outlast the test's patience.
        let mut accepted = 0;
        for _ in 0..20 {
            while stream.try_send(numbered(0, LEN)).is_ok() {
                accepted += LEN;
            }
            world.wait(traffic.step_each()).unwrap();
        }
        assert!(accepted < 1 << 20, "{accepted} bytes wait for it");
        assert_eq!(failure(stream.try_send(numbered(0, LEN))).0, ErrorKind::Full);
    });
}

#[test]
fn a_stream_to_a_silent_process_lets_go_of_its_messages_and_then_fails_at_once() {
    on_every_path(|world| {
        let node = world.start(world.builder().peer_timeout(Duration::from_secs(3)));
        let (silent, address) = peer::start(world);
        let (stream, message) =
            (world.wait(node.peer(address).open("sink")).unwrap(), numbered(0, LEN));
        silent.stop();
        world.wait(async { while stream.send(message.clone()).await.is_ok() {} });
        assert_eq!(failure(stream.try_send("")), (ErrorKind::PeerSilent, Outcome::Unknown));
        world.until("its messages are let go of", || message.is_unique());
    });
}
