//! Streams in one direction and in both.

use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::zip;
use parking_lot::Mutex;
use verbline::{ErrorKind as Kind, Node, Outcome, Peer, Stream};

use crate::probes::{Stuck, failure, number_of, numbered};
use crate::world::World;

/// Opens a stream whose serving end the test holds too.
pub fn both_ends(world: &World, server: &Node, peer: &Peer, method: &str) -> (Stream, Stream) {
    let slot = Arc::new(Mutex::new(None));
    let filled = Arc::clone(&slot);
    let hand_over = move |_, stream| {
        *filled.lock() = Some(stream);
        async { Ok(()) }
    };
    server.serve_stream(method, hand_over).unwrap();
    let near = world.wait(peer.open(method)).unwrap();
    (near, world.until_some("the handler has it", || slot.lock().take()))
}

/// Sends numbered messages until a round trip makes no more room. Returns how many.
pub fn fill(world: &World, stream: &Stream) -> u64 {
    let mut sent = 0;
    loop {
        let before = sent;
        while stream.try_send(numbered(sent, 100)).is_ok() {
            sent += 1;
            assert!(sent < 1000, "nothing holds the writer up");
        }
        (0..3).for_each(|_| world.prove(stream.peer()));
        if sent == before && sent > 60 {
            return sent;
        }
    }
}

pub fn a_client_streams_and_gets_one_answer_after_its_half_close(world: &World) {
    let (server, peer) = world.pair(world.narrow());
    let sum = |request: verbline::Request, stream: Stream| async move {
        let mut total = number_of(request.metadata().get("from").unwrap());
        while let Some(message) = stream.recv().await? {
            total += number_of(&message);
        }
        Ok(stream.send(numbered(total, 8)).await?)
    };
    server.serve_stream("sum", sum).unwrap();
    world.wait(async {
        let stream = peer.open("sum").metadata("from", numbered(7, 8)).await.unwrap();
        for number in 1..=500 {
            stream.send(numbered(number, 100)).await.unwrap();
        }
        stream.finish();
        assert_eq!(failure(stream.send("more").await), (Kind::Closed, Outcome::NotSent));
        assert_eq!(number_of(&stream.recv().await.unwrap().unwrap()), 7 + 500 * 501 / 2);
        assert_eq!(stream.recv().await.unwrap(), None);
        stream.close().await.unwrap();
    });
}

pub fn a_server_streams_and_its_error_comes_after_all_that_it_sent(world: &World) {
    let (server, peer) = world.pair(world.narrow());
    let count = |request: verbline::Request, stream: Stream| async move {
        for number in 0..300 {
            stream.send(numbered(number, 100)).await?;
        }
        request.metadata().get("fail").map_or(Ok(()), |_| Err("disk full".into()))
    };
    server.serve_stream("count", count).unwrap();
    for (open, fails) in
        [(peer.open("count"), false), (peer.open("count").metadata("fail", ""), true)]
    {
        let stream = world.wait(open).unwrap();
        for number in 0..300 {
            assert_eq!(world.wait(stream.recv()).unwrap(), Some(numbered(number, 100)));
        }
        let end = world.wait(stream.recv()).map_err(|error| error.to_string());
        assert_eq!(end, if fails { Err("the handler failed: disk full".into()) } else { Ok(None) });
        assert_eq!(world.wait(stream.close()).is_err(), fails);
    }
}

pub fn both_directions_flow_at_once_with_messages_longer_than_the_window(world: &World) {
    let (server, peer) = world.pair(world.narrow());
    let echo = |_, stream: Stream| async move {
        while let Some(message) = stream.recv().await? {
            stream.send(message).await?;
        }
        Ok(())
    };
    server.serve_stream("mirror", echo).unwrap();
    let stream = world.wait(peer.open("mirror")).unwrap();
    let message = |nth: u64| numbered(nth, [0, 8, 1000, 5000, 70_000][nth as usize % 5]);
    let count = world.scaled(200, 25);
    let write = async {
        for nth in 0..count {
            stream.send(message(nth)).await.unwrap();
        }
        stream.finish();
    };
    let read = async {
        for nth in 0..count {
            assert!(stream.recv().await.unwrap() == Some(message(nth)), "{nth}");
        }
    };
    world.wait(zip(write, read));
    assert_eq!(world.wait(stream.recv()).unwrap(), None);
    world.wait(stream.close()).unwrap();
}

pub fn a_server_that_has_finished_still_receives(world: &World) {
    let (server, peer) = world.pair(world.builder());
    let (near, far) = both_ends(world, &server, &peer, "stream");
    far.finish();
    assert_eq!(world.wait(near.recv()).unwrap(), None);
    world.wait(near.send("after")).unwrap();
    world.wait(near.close()).unwrap();
    assert_eq!(world.wait(far.recv()).unwrap().unwrap(), "after");
    assert_eq!(world.wait(far.recv()).unwrap(), None);
}

pub fn a_reader_that_falls_behind_holds_up_its_own_writer_alone(world: &World) {
    let (server, peer) = world.pair(world.narrow());
    let (near, far) = both_ends(world, &server, &peer, "slow");
    let (other_near, other_far) = both_ends(world, &server, &peer, "brisk");
    let sent = fill(world, &near);
    for nth in 0..200 {
        world.wait(other_near.send(numbered(nth, 100))).unwrap();
        assert_eq!(world.wait(other_far.recv()).unwrap(), Some(numbered(nth, 100)));
    }
    let read = async {
        for nth in 0..=sent {
            assert_eq!(far.recv().await.unwrap(), Some(numbered(nth, 100)));
        }
    };
    world.wait(zip(near.send(numbered(sent, 100)), read)).0.unwrap();
}

pub fn dropping_cancelling_or_outlasting_a_stream_drops_its_handler(world: &World) {
    let (server, peer) = world.pair(world.builder());
    let stuck = Stuck::serve(&server);
    let [dropped, cancelled] = [(); 2].map(|()| world.wait(peer.open("stuck stream")).unwrap());
    world.until("both have begun", || stuck.begun() == 2);
    drop(dropped);
    world.until("one is dropped", || stuck.dropped() == 1);
    cancelled.clone().cancel();
    assert_eq!(failure(world.wait(cancelled.recv())), (Kind::Cancelled, Outcome::Unknown));
    world.until("the other is dropped", || stuck.dropped() == 2);

    let timed = world.wait(peer.open("stuck stream").timeout(Duration::from_millis(50))).unwrap();
    assert_eq!(failure(world.wait(timed.recv())), (Kind::TimedOut, Outcome::Unknown));
    world.until("all are dropped", || stuck.dropped() == stuck.begun());

    let unknown = world.wait(peer.open("echo")).unwrap();
    assert_eq!(failure(world.wait(unknown.recv())), (Kind::UnknownMethod, Outcome::Refused));
}

pub fn a_handler_that_fails_after_both_sides_have_finished_still_fails_its_stream(world: &World) {
    let (server, peer) = world.pair(world.builder());
    let commit = |request: verbline::Request, stream: Stream| async move {
        stream.finish();
        while stream.recv().await?.is_some() {}
        // A round trip, so that both halves have crossed before the failure.
        let _ = request.peer().call("none", "").await;
        Err("the commit failed".into())
    };
    server.serve_stream("commit", commit).unwrap();
    let stream = world.wait(peer.open("commit")).unwrap();
    assert_eq!(failure(world.wait(stream.close())), (Kind::Remote, Outcome::Failed));
}
