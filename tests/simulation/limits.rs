//! Hosts that have less than the usual.

use std::net::SocketAddr;
use std::time::Duration;

use verbline::sim::{Quirk, Simulation};
use verbline::{ErrorKind, QpKind, Worker};

use crate::world::{End, World, pattern};
use crate::{KINDS, fabric};

const EIGHT_MIB: usize = 8 << 20;

/// A client of the usual kind, and a server with these quirks.
fn unequal(qp: QpKind, quirks: &'static [Quirk]) -> (World, usize, usize, SocketAddr) {
    let mut world = World::new(fabric(qp, quirks));
    let server = world.add(Worker::builder());
    world.fabric = fabric(qp, &[]);
    let (client, address) = (world.add(Worker::builder()), world.listen(server));
    (world, client, server, address)
}

/// Sends on all at once while the server is stuck, and checks that everything arrives after.
fn burst(world: &mut World, links: &[(End, End)]) {
    let (messages, server) = ([0, 1, 2, 3].map(|seed| pattern(seed, 8000)), links[0].1.0);
    world.members[server].paused = true;
    for &(near, _) in links {
        messages.iter().for_each(|message| world.try_send(near, message).unwrap());
    }
    world.pass(Duration::from_millis(5));
    world.members[server].paused = false;
    for &(_, far) in links {
        assert!(world.until_received(far, messages.len()) == messages);
    }
    assert!(world.counters(server).pinned_bytes <= EIGHT_MIB);
}

#[test]
fn under_8_mib_of_locked_memory_rc_overcommits_its_buffers_and_keeps_working() {
    let (mut world, client, server, address) =
        unequal(QpKind::Rc, &[Quirk::LockedMemory(EIGHT_MIB)]);
    let links: Vec<_> = (0..300).map(|_| world.connect(client, server, address)).collect();
    let stats = world.stats(server);
    assert!(stats.credits_granted > stats.receive_buffers, "{stats:?}");
    burst(&mut world, &links);
    assert!(world.counters(server).rnr_naks > 0);
}

#[test]
fn under_8_mib_of_locked_memory_a_new_peer_is_refused_clearly_and_the_others_are_unharmed() {
    for qp in [QpKind::Xrc, QpKind::Rc] {
        let (mut world, client, server, address) = unequal(qp, &[Quirk::LockedMemory(EIGHT_MIB)]);
        let mut links = Vec::new();
        let refusal = loop {
            assert!(links.len() < 1024, "{qp}: nobody was refused");
            match world.try_connect(client, server, address) {
                Ok(link) => links.push(link),
                Err(error) => break error,
            }
        };
        println!("{qp}: after {} connections, {refusal}", links.len());
        let text = refusal.to_string();
        let explained = ["cannot pin ", " KiB for ", "limit is 8192 KiB", "raise `ulimit -l`"];
        assert!(links.len() >= 100 && explained.iter().all(|part| text.contains(part)), "{text}");
        assert_eq!(refusal.kind(), ErrorKind::Refused);
        burst(&mut world, &links);
        assert!(qp == QpKind::Rc || world.counters(server).rnr_naks == 0);
    }
}

#[test]
fn under_8_mib_of_locked_memory_ud_takes_more_peers_than_it_has_buffers_for() {
    let (mut world, client, server, address) =
        unequal(QpKind::Ud, &[Quirk::LockedMemory(EIGHT_MIB)]);
    let links: Vec<_> = (0..300).map(|_| world.connect(client, server, address)).collect();
    let stats = world.stats(server);
    assert!(stats.credits_granted > stats.receive_buffers, "{stats:?}");
    burst(&mut world, &links);
}

#[test]
fn as_many_workers_as_8_mib_of_locked_memory_admits_can_all_connect() {
    const LIMIT: &[Quirk] = &[Quirk::LockedMemory(EIGHT_MIB)];
    let error =
        Simulation::new(0).start_workers(Worker::builder(), 11, LIMIT).unwrap_err().to_string();
    assert!(error.contains("8448 KiB") && error.contains("limit is 8192 KiB"), "{error}");
    for (qp, count) in KINDS.into_iter().flat_map(|qp| [(qp, 4), (qp, 8), (qp, 10)]) {
        println!("{qp} on {count} workers");
        let mut world = World::new(fabric(qp, LIMIT));
        let [clients, servers] = [(); 2].map(|()| world.add_node(Worker::builder(), count));
        for (client, server) in clients.into_iter().zip(servers) {
            let address = world.listen(server);
            let (near, far) = world.connect(client, server, address);
            world.prove(near, far);
        }
    }
}

#[test]
fn too_little_locked_memory_to_start_names_the_limit_and_the_remedy() {
    let quirks = [Quirk::LockedMemory(64 << 10)];
    let error = Simulation::new(0).start_workers(Worker::builder(), 1, &quirks).unwrap_err();
    assert!(error.to_string().contains("limit is 64 KiB; raise `ulimit -l`"), "{error}");
}

#[test]
fn xrc_without_the_hardware_for_it_says_which_side_lacks_it_and_rc_still_works() {
    let (mut world, able, unable, to_unable) = unequal(QpKind::Xrc, &[Quirk::NoXrc]);
    let to_able = world.listen(able);
    for (from, address, blamed) in
        [(able, to_unable, "the peer's device"), (unable, to_able, "sim0")]
    {
        let end = world.dial(from, address);
        let error = world.until_failed(end);
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(
            error.to_string().contains(&format!("{blamed} has no XRC; use RC or UD")),
            "{error}"
        );
    }
    world.fabric.qp = QpKind::Rc;
    let (near, far) = world.connect(able, unable, to_unable);
    world.prove(near, far);
}

#[test]
fn hosts_that_differ_in_mtu_and_inline_limit_exchange_every_size_near_a_threshold() {
    // The inline limits, and whatever headers leave of one packet or two.
    let edges = [1024, 2048, 4096, 8256].into_iter().flat_map(|packet| packet - 60..=packet + 1);
    let messages: Vec<_> = (0..=200).chain(edges).map(|len| pattern(len, len)).collect();
    for (qp, lesser_dials) in KINDS.into_iter().flat_map(|qp| [(qp, false), (qp, true)]) {
        let (mut world, usual, lesser, to_lesser) =
            unequal(qp, &[Quirk::SmallMtu, Quirk::NoInline]);
        let to_usual = world.listen(usual);
        let (near, far) = match lesser_dials {
            true => world.connect(lesser, usual, to_usual),
            false => world.connect(usual, lesser, to_lesser),
        };
        // One at a time, so that each is alone in its packet.
        for (sent, message) in messages.iter().enumerate() {
            [near, far].into_iter().for_each(|end| world.send(end, message));
            for end in [near, far] {
                assert!(world.until_received(end, sent + 1)[sent] == *message, "{qp}");
            }
        }
    }
}

#[test]
fn every_quirk_carries_traffic_and_survives_a_teardown_under_load() {
    const QUIRKS: &[Quirk] = &[
        Quirk::InfiniBand,
        Quirk::Ipv6,
        Quirk::NoInline,
        Quirk::MaxCqEntries(256),
        Quirk::LockedMemory(1 << 20),
        Quirk::KeptCompletions,
        Quirk::SilentFlush,
        Quirk::LostMarkers,
        Quirk::LastWqeEvents(0),
        Quirk::LastWqeEvents(3),
    ];
    for (qp, quirk) in KINDS.into_iter().flat_map(|qp| QUIRKS.chunks(1).map(move |one| (qp, one))) {
        println!("{qp} with {quirk:?}");
        let mut world = World::new(fabric(qp, quirk));
        let (near, far) = world.add_pair();
        world.prove(near, far);
        world.prove(far, near);
        [near, far].into_iter().for_each(|end| world.send(end, &[0; 1 << 20]));
        (0..50).for_each(|_| world.step());
        world.worker(near.0).abort(near.1);
        for end in [near, far] {
            assert_eq!(world.until_failed(end).kind(), ErrorKind::Aborted);
            world.until_empty(end.0);
            assert_eq!(world.counters(end.0).cq_overruns, 0);
        }
    }
}
