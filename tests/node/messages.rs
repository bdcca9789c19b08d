//! One-way messages.

use std::time::Duration;

use futures_lite::future::zip;
use verbline::{ErrorKind as Kind, Outcome, Peer};

use crate::probes::{failure, numbered};
use crate::world::{PATIENCE, World};

const LEN: usize = 32 << 10;
/// What fills an inbox, and the most that windows and backlogs add.
const FILLING: std::ops::Range<u64> = 128..200;
/// What a handle holds when it refuses more. The rest of the way holds more or less, by timing.
const BACKLOG: u64 = 8;

/// Sends until a round trip makes no more room. Returns how many.
fn fill_inbox(world: &World, peer: &Peer) -> u64 {
    let mut sent = 0;
    loop {
        let before = sent;
        let refusal = loop {
            match peer.try_send(numbered(sent, LEN)) {
                Ok(()) => sent += 1,
                Err(error) => break error,
            }
            assert!(sent < FILLING.end, "nothing holds the sender up");
        };
        assert_eq!(refusal.kind(), Kind::Full, "after {sent}: {refusal}");
        (0..20).for_each(|_| world.prove(peer));
        if sent == before && sent >= FILLING.start + BACKLOG {
            return sent;
        }
    }
}

pub fn messages_arrive_in_order_and_can_be_answered(world: &World) {
    let server = world.server(world.builder().max_message_len(100_000));
    let client = world.start(world.builder());
    let peer = client.peer(server.local_addr().unwrap());
    let message = |nth: u64| numbered(nth, [8, 0, 5000, 100_000][nth as usize % 4]);
    (0..40).for_each(|nth| world.wait(peer.send(message(nth))).unwrap());
    assert_eq!(
        failure(world.wait(peer.send(vec![0; 100_001]))),
        (Kind::TooLarge, Outcome::NotSent)
    );
    world.wait(peer.flush()).unwrap();
    for nth in 0..40 {
        let arrived = server.try_recv().expect("a flush means that it is there").unwrap();
        assert!(arrived.payload == message(nth), "{nth}");
        world.wait(arrived.peer.send(numbered(nth, 8))).unwrap();
    }
    for nth in 0..40 {
        let answer = world.wait(client.recv()).unwrap();
        assert_eq!((&answer.peer, answer.payload), (&peer, numbered(nth, 8)));
    }
}

pub fn a_lone_message_is_flushed_and_let_go_with_no_timer_or_further_traffic(world: &World) {
    let (server, peer) = world.pair(crate::wakeups::without_timers(world));
    for len in [8, 5000, 300_000] {
        let message = numbered(1, len);
        world.wait(peer.send(message.clone())).unwrap();
        world.wait(peer.flush()).unwrap();
        world.until("its buffer is the program's again", || message.is_unique());
        assert!(server.try_recv().unwrap().unwrap().payload == message);
    }
}

pub fn a_full_inbox_holds_up_its_senders_and_no_call_and_loses_nothing(world: &World) {
    let (server, peer) = world.pair(world.builder());
    let sent = fill_inbox(world, &peer);
    let write = async {
        for nth in sent..sent + 20 {
            peer.send(numbered(nth, LEN)).await.unwrap();
        }
        peer.flush().await.unwrap();
    };
    let read = async {
        for nth in 0..sent + 20 {
            assert!(server.recv().await.unwrap().payload == numbered(nth, LEN), "{nth}");
        }
    };
    world.wait(zip(write, read));
}

pub fn messages_that_a_failed_connection_may_have_lost_are_reported_once(world: &World) {
    let (mut server, peer) = world.pair(world.builder());
    let address = server.local_addr().unwrap();
    for by_flush in [true, false] {
        fill_inbox(world, &peer);
        world.stop(&server);
        world.until("the client knows", || !peer.is_connected());
        server = world.server_at(world.builder(), address);

        let told =
            if by_flush { world.wait(peer.flush()) } else { world.wait(peer.send("not sent")) };
        let error = told.unwrap_err();
        assert_eq!(error.outcome(), Outcome::Unknown);
        assert!(error.to_string().contains("earlier messages may be lost"), "{error}");
        world.wait(peer.send("fresh")).unwrap();
        world.wait(peer.flush()).unwrap();
        assert_eq!(server.try_recv().unwrap().unwrap().payload, "fresh");
        assert!(server.try_recv().is_none());
    }
}

pub fn a_flush_to_a_peer_that_never_receives_ends_as_stalled(world: &World) {
    let server = world.server(world.builder());
    let stall = Duration::from_millis(500);
    let peer = world.client(world.builder().stall_timeout(stall), &server);
    let stalled = world.wait(async {
        for nth in 0..FILLING.end {
            peer.send(numbered(nth, LEN)).await?;
        }
        peer.flush().await
    });
    assert_eq!(failure(stalled), (Kind::Stalled, Outcome::Unknown));
}

pub fn a_shutdown_counts_messages_whose_loss_nobody_was_told(world: &World) {
    let (client, nobody) = (world.start(world.builder()), world.vacant_address());
    let (early, late) = (client.peer(nobody), client.peer(world.vacant_address()));
    assert_eq!(failure(world.wait(early.send("refused"))), (Kind::Unreachable, Outcome::NotSent));
    world.until("one is accepted", || early.try_send("lost before the shutdown").is_ok());
    assert_eq!(failure(world.wait(early.connect())).0, Kind::Unreachable);
    world.until("one is accepted", || late.try_send("lost during it").is_ok());
    assert_eq!(world.wait(client.shutdown(PATIENCE)).to_string(), "2 messages");
}
