//! Adapters with the shortest queues that Verbline runs on.

use std::collections::BTreeMap;
use std::time::Duration;

use verbline::sim::{Fault, Quirk, Simulation};
use verbline::{ErrorKind, QpKind, Worker};

use crate::world::{End, Member, World, pattern};
use crate::{KINDS, fabric};

/// That leaves 19 buffers in each SRQ, which is room for one connection's floor.
const LEAST_CQ: u32 = 118;

#[test]
fn an_adapter_whose_queues_are_too_short_is_refused_at_the_start_with_both_figures() {
    for (quirk, why) in [
        (Quirk::MaxCqEntries(64), "its CQs hold 64 entries and Verbline needs 118"),
        (Quirk::MaxCqEntries(LEAST_CQ - 1), "its CQs hold 117 entries and Verbline needs 118"),
        (Quirk::MaxSendDepth(1), "its send queues hold 1 entries and Verbline needs 2"),
    ] {
        let error = Simulation::new(0).start_workers(Worker::builder(), 1, &[quirk]).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unavailable && error.to_string().contains(why),
            "{error}"
        );
    }
}

#[test]
fn two_hundred_peers_that_flush_together_do_not_overrun_the_least_cq() {
    for qp in KINDS {
        let mut world = World::new(fabric(qp, &[Quirk::MaxCqEntries(LEAST_CQ)]));
        let server = world.add(Worker::builder());
        world.fabric = fabric(qp, &[]);
        let (clients, address) =
            ([(); 4].map(|()| world.add(Worker::builder())), world.listen(server));
        let mut links = Vec::new();
        for client in clients.into_iter().cycle().take(200) {
            match world.try_connect(client, server, address) {
                Ok(link) => links.push(link),
                Err(error) => assert!(error.to_string().contains("receive buffers"), "{error}"),
            }
        }
        assert_eq!(links.len(), if qp == QpKind::Xrc { 1 } else { 200 });

        let (ends, message) = (links.iter().flat_map(|&(near, far)| [near, far]), [0; 30_000]);
        ends.clone().for_each(|end| world.send(end, &message));
        world.worker(server).flush();
        world.members[server].paused = true;
        world.pass(Duration::from_micros(100));
        let host = world.hosts[server];
        assert!(world.sim().inject(host, Fault::AllQps));
        world.pass(Duration::from_micros(100));
        world.members[server].paused = false;
        ends.for_each(|end| assert!(world.until_failed(end).to_string().contains("failed")));
        clients.into_iter().chain([server]).for_each(|member| world.until_empty(member));
        assert_eq!(world.counters(server).cq_overruns, 0, "{qp}");
        let (near, far) = world.connect(clients[0], server, address);
        world.prove(near, far);
    }
}

/// The simulated adapter refuses a post to a full send queue, which would end the connection.
#[test]
fn a_short_send_queue_with_late_completions_carries_heavy_traffic_both_ways() {
    const LATE: Quirk = Quirk::LateCompletions(Duration::from_micros(100));
    const ADAPTERS: [&[Quirk]; 2] =
        [&[Quirk::MaxSendDepth(4), LATE], &[Quirk::MaxSendDepth(2), LATE]];
    for (qp, quirks) in KINDS.into_iter().flat_map(|qp| ADAPTERS.map(|quirks| (qp, quirks))) {
        println!("{qp} with {quirks:?}");
        let mut world = World::new(fabric(qp, quirks));
        let [client, server] = [(); 2].map(|()| world.add(Worker::builder().packing(false)));
        let address = world.listen(server);
        let links = [(); 3].map(|()| world.connect(client, server, address));
        let ends = links.map(|(near, far)| [near, far]).concat();
        let len = |nth: usize| if nth == 50 { 600_000 } else { [0, 30, 3000, 20_000][nth % 4] };
        let messages: Vec<_> = (0..100).map(|nth| pattern(nth, len(nth))).collect();
        for message in &messages {
            ends.iter().for_each(|&end| world.send(end, message));
        }
        links.iter().for_each(|&(near, _)| world.worker(client).close(near.1));
        for end in ends {
            let closure = world.until_closed(end);
            assert!(closure.error.is_none(), "{closure:?}");
            assert!(world.received(end) == messages);
        }
        [client, server].into_iter().for_each(|member| world.until_empty(member));
    }
}

#[test]
fn all_to_all_with_more_peers_than_receive_buffers_starves_nobody_who_was_admitted() {
    const NODES: usize = 21;
    // Ten windows of two packets at least, since none shares a packet.
    let messages: Vec<_> = (0..20).map(|nth| pattern(nth, 100)).collect();
    for qp in KINDS {
        let mut world = World::new(fabric(qp, &[Quirk::MaxCqEntries(LEAST_CQ)]));
        let members = [(); NODES].map(|()| world.add(Worker::builder().packing(false)));
        let addresses = members.map(|member| world.listen(member));
        let mut links: Vec<(End, End)> = Vec::new();
        // Each node sends to half of the others and only hears from the rest.
        for (from, ahead) in (0..NODES).flat_map(|from| (1..=NODES / 2).map(move |by| (from, by))) {
            let to = (from + ahead) % NODES;
            match world.try_connect(from, to, addresses[to]) {
                Ok(link) => links.push(link),
                Err(error) => assert!(error.to_string().contains("receive buffers"), "{error}"),
            }
        }
        assert!(world.stats(0).receive_buffers < NODES - 1);
        assert_eq!(links.len(), NODES / 2 * if qp == QpKind::Xrc { 1 } else { NODES });
        for message in &messages {
            links.iter().for_each(|&(near, _)| world.send(near, message));
        }
        for (_, far) in links {
            assert!(world.until_received(far, messages.len()) == messages, "{qp}");
        }
    }
}

/// A connection between two hosts whose SRQs can promise four buffers each.
fn four_deep(qp: QpKind) -> (World, End, End) {
    let mut world = World::new(fabric(qp, &[Quirk::MaxCqEntries(LEAST_CQ + 4)]));
    let (near, far) = world.add_pair();
    for End(member, _) in [near, far] {
        assert_eq!(world.stats(member).receive_buffers, 4 + 16);
        world.worker(member).serve("echo").unwrap();
    }
    (world, near, far)
}

fn assert_never_dry(world: &World, ends: [End; 2]) {
    for end in ends {
        assert!(world.closure(end).is_none(), "{:?}", world.closure(end));
        assert!(world.counters(end.0).rnr_naks == 0 && world.stats(end.0).credits_granted <= 4);
    }
}

#[test]
fn a_thousand_calls_to_a_sleeper_that_promises_four_buffers_meet_no_rnr() {
    for qp in KINDS {
        let (mut world, near, far) = four_deep(qp);
        world.members[far.0].paused = true;
        let call = |nth| world.worker(near.0).call(near.1, "echo", &pattern(nth, 1000)).unwrap();
        let calls: Vec<_> = (0..1000).map(call).collect();
        world.pass(Duration::from_secs(2));
        world.members[far.0].paused = false;
        world.until("every call ends", |world| {
            for (call, request) in std::mem::take(&mut world.members[far.0].record.requests) {
                world.worker(far.0).reply(call, &request).unwrap();
            }
            world.record(near.0).replies.len() == calls.len()
        });
        for (nth, call) in calls.iter().enumerate() {
            assert!(*world.record(near.0).replies[call].as_ref().unwrap() == pattern(nth, 1000));
        }
        assert_never_dry(&world, [near, far]);
    }
}

#[test]
fn floods_whose_handlers_call_back_and_a_close_all_get_through_four_buffers() {
    // A handler tells the two kinds of request apart by their length.
    const CALLING_BACK: usize = 100_000;
    let request = pattern(0, CALLING_BACK);
    for qp in KINDS {
        let (mut world, near, far) = four_deep(qp);
        let (mut firsts, mut awaiting) = (Vec::new(), BTreeMap::new());
        for End(member, connection) in [near, far].repeat(10) {
            firsts.push((member, world.worker(member).call(connection, "echo", &request).unwrap()));
        }
        let (member, cancelled) = firsts.remove(0);
        world.step();
        world.worker(member).cancel(cancelled);
        world.until("every call ends", |world| {
            for End(member, connection) in [near, far] {
                let Member { worker: Some(worker), record, .. } = &mut world.members[member] else {
                    unreachable!()
                };
                for (call, body) in std::mem::take(&mut record.requests) {
                    if body.len() == CALLING_BACK {
                        let second = worker.call(connection, "echo", &body[1..]).unwrap();
                        awaiting.insert((member, second), call);
                    } else {
                        worker.reply(call, &body).unwrap();
                    }
                }
                awaiting.retain(|&(at, second), first| {
                    let reply = record.replies.get(&second).filter(|_| at == member);
                    reply.map(|reply| worker.reply(*first, reply.as_ref().unwrap())).is_none()
                });
            }
            firsts.iter().all(|(member, call)| world.record(*member).replies.contains_key(call))
        });
        for (member, call) in firsts {
            assert!(world.record(member).replies[&call].as_ref().unwrap()[..] == request[1..]);
        }
        assert!(world.record(member).replies[&cancelled].is_err());
        assert_never_dry(&world, [near, far]);
        world.worker(near.0).close(near.1);
        assert!(world.until_closed(far).error.is_none());
    }
}
