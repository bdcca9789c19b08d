//! Nothing waits for a timer or for other traffic. Every periodic timer is off, to hide no miss.

use std::thread;
use std::time::{Duration, Instant};

use verbline::{Builder, CallOptions, ErrorKind, Lag, PollMode, Worker};

use crate::record::{Record, pattern};
use crate::world::{Fabric, Member, PATIENCE, World};

fn timerless(fabric: Fabric) -> Builder {
    let never = Duration::MAX;
    fabric.builder().idle_after(never).peer_timeout(never).call_timeout(never)
}

pub fn a_lone_call_reply_item_or_publication_leaves_without_a_poll(fabric: Fabric) {
    let (mut world, near, far) = World::pair_with(fabric, timerless(fabric), timerless(fabric));
    let (ours, theirs) = world.open(near, far);
    let (topic, subscription) = (world.topic(near.0, "t"), world.subscribe(far, "t", Lag::Wait));
    // The first of each defines a name, and the second takes the direct path.
    for round in 1..=2 {
        let (call, held) = world.hold(far, near, &CallOptions::new());
        for kind in 0..4 {
            world.prove(near);
            world.members[near.0].paused = true;
            match kind {
                0 => _ = world.hold(near, far, &CallOptions::new()),
                1 => {
                    world.worker(near.0).reply(held, b"").unwrap();
                    world.reply_to(call).unwrap();
                }
                2 => {
                    world.write(ours, b"");
                    world.until_read(theirs, round);
                }
                _ => {
                    world.publish(topic, b"");
                    world.until_accounted(subscription, round as u64);
                }
            }
            world.members[near.0].paused = false;
            world.worker(near.0).flush();
            world.until("its buffer is back", |world| world.stats(near.0).sends_outstanding == 0);
        }
    }
}

#[track_caller]
fn sleep_until(member: &mut Member, mut holds: impl FnMut(&mut Worker, &mut Record) -> bool) {
    let (worker, record) = (member.worker.as_mut().unwrap(), &mut member.record);
    while !holds(worker, record) {
        let start = Instant::now();
        worker.wait(Some(PATIENCE), |worker, event| record.note(worker, event));
        assert!(start.elapsed() < PATIENCE, "a wake-up was missed");
    }
}

/// Around the time that it takes to fall asleep.
fn dawdle(random: &mut fastrand::Rng) {
    let end = Instant::now() + Duration::from_nanos(random.u64(..60_000));
    while Instant::now() < end {
        std::hint::spin_loop();
    }
}

pub fn replies_credits_deadlines_and_endings_all_wake_a_sleeper(fabric: Fabric) {
    for (mode, clean) in [(PollMode::Event, true), (PollMode::Adaptive, false)] {
        let builder = timerless(fabric).poll_mode(mode).stream_window(1).send_backlog(0);
        let (mut world, near, far) = World::pair_with(fabric, builder.clone(), builder);
        let ((_, stream), _) = world.open(near, far);
        let (_, topic) = world.topic(near.0, "t");
        let subscription = world.subscribe(far, "t", Lag::Wait);
        let rounds = fabric.scaled(1000, 50);
        let [mut client, mut server] = [0, 0].map(|place| world.members.remove(place));
        let server = thread::spawn(move || {
            sleep_until(&mut server, |_, record| record.closed.contains_key(&far.1));
            server
        });
        let mut random = fastrand::Rng::with_seed(0);
        for round in 0..rounds {
            let message = pattern(round, if round % 100 == 0 { 300_000 } else { 32 });
            dawdle(&mut random);
            let call = client.worker.as_mut().unwrap().call(near.1, "echo", &message).unwrap();
            sleep_until(&mut client, |_, record| record.replies.remove(&call).is_some());
            dawdle(&mut random);
            sleep_until(&mut client, |worker, _| worker.write(stream, &message).is_ok());
            sleep_until(&mut client, |worker, _| worker.publish(topic, &message).is_ok());
        }
        let brief = CallOptions::new().timeout(Duration::from_millis(20));
        let call = client.worker.as_mut().unwrap().call_with(near.1, "hold", b"", &brief).unwrap();
        sleep_until(&mut client, |_, record| record.replies.contains_key(&call));
        assert_eq!(client.record.replies[&call].as_ref().unwrap_err().kind(), ErrorKind::TimedOut);
        if clean {
            client.worker.as_mut().unwrap().close(near.1);
            sleep_until(&mut client, |_, record| record.closed.contains_key(&near.1));
        }
        drop(client);
        let record = server.join().unwrap().record;
        assert_eq!(record.closed[&far.1].is_none(), clean);
        assert!(!clean || record.subscriptions[&subscription.1].delivered == rounds as u64);
    }
}
