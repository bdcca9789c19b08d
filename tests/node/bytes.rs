//! Streams as bytes, and accepting them one by one.

use std::io::{self, ErrorKind as Io, IoSlice};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use verbline::{ByteStream, Error, ErrorKind as Kind, Listener, Outcome, Peer, QpKind, Stream};

use crate::hosted::{pair, run};
use crate::probes::failure;
use crate::world::{Device, PATIENCE, World};

async fn connect(peer: &Peer, listener: &Listener) -> (ByteStream, ByteStream) {
    let opened = peer.open("bytes").await.unwrap();
    (opened.into(), listener.accept().await.unwrap().1.into())
}

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[track_caller]
fn kinds<T: std::fmt::Debug>(result: io::Result<T>) -> (Io, Kind) {
    let error = result.unwrap_err();
    (error.kind(), error.downcast::<Error>().unwrap().kind())
}

pub fn bytes_cross_both_ways_through_a_small_window_and_each_side_closes_its_half(world: &World) {
    let len = world.scaled(1_000_000, 200_000) as usize;
    let exchange = async |stream: ByteStream, ours, theirs| {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let write = async {
            let (bytes, mut random) = (noise(ours, len), fastrand::Rng::with_seed(ours));
            let mut left = &bytes[..];
            while !left.is_empty() {
                let part = &left[..random.usize(..20_000).min(left.len())];
                let (first, second) = part.split_at(random.usize(..=part.len()));
                let slices = [first, &[], second].map(IoSlice::new);
                left = &left[writer.write_vectored(&slices).await.unwrap()..];
            }
            writer.shutdown().await.unwrap();
            assert_eq!(kinds(writer.write(b"late").await), (Io::BrokenPipe, Kind::Closed));
        };
        let mut read = Vec::new();
        tokio::join!(write, reader.read_to_end(&mut read)).1.unwrap();
        assert!(read == noise(theirs, len));
    };
    run(async {
        // A message may be shorter than a window, too.
        let (server, peer) = pair(world.narrow().max_message_len(3000));
        let listener = server.listener("bytes").unwrap();
        let (near, far) = connect(&peer, &listener).await;
        tokio::join!(exchange(near, 1, 2), exchange(far, 2, 1));

        let (mut near, mut far) = connect(&peer, &listener).await;
        far.shutdown().await.unwrap();
        assert_eq!(near.read(&mut [0]).await.unwrap(), 0);
        near.write_all(b"after\nits end").await.unwrap();
        near.shutdown().await.unwrap();
        let mut lines = far.lines();
        for line in [Some("after"), Some("its end"), None, None] {
            assert_eq!(lines.next_line().await.unwrap().as_deref(), line);
        }
    });
}

pub fn dropping_delivers_what_was_written_and_stops_a_peer_that_sends_on(world: &World) {
    run(async {
        let (server, peer) = pair(world.narrow());
        let listener = server.listener("bytes").unwrap();
        for opener_drops in [true, false] {
            let (near, far) = connect(&peer, &listener).await;
            let (mut leaver, mut stayer) = if opener_drops { (near, far) } else { (far, near) };
            stayer.write_all(b"never read").await.unwrap();
            let leave = async move { leaver.write_all(&noise(3, 50_000)).await.unwrap() };
            let mut read = Vec::new();
            tokio::join!(leave, stayer.read_to_end(&mut read)).1.unwrap();
            assert!(read == noise(3, 50_000));
            let flooded = tokio::io::copy(&mut tokio::io::repeat(0), &mut stayer).await;
            let expected = if opener_drops { Io::ConnectionReset } else { Io::BrokenPipe };
            assert_eq!(kinds(flooded).0, expected);
        }
        drop(connect(&peer, &listener).await);
        assert!(server.shutdown(crate::world::PATIENCE).await.is_empty());
    });
}

pub fn a_dropped_stream_gives_up_on_a_peer_that_never_finishes(world: &World) {
    run(async {
        let (server, peer) = pair(world.builder().stall_timeout(Duration::from_secs(1)));
        let listener = server.listener("bytes").unwrap();
        let (mut near, mut far) = connect(&peer, &listener).await;
        near.write_all(b"last words").await.unwrap();
        drop(near);
        while far.flush().await.is_ok() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let mut read = String::new();
        far.read_to_string(&mut read).await.unwrap();
        assert_eq!(read, "last words");
    });
}

#[test]
fn a_dropped_stream_waits_for_a_reader_that_is_slow_but_alive() {
    const PARTS: u8 = 80;
    let world = World::new(Device::Shm, QpKind::Rc);
    run(async {
        let stall_timeout = Duration::from_secs(2);
        let (server, peer) = pair(world.builder().stream_window(4096).stall_timeout(stall_timeout));
        let listener = server.listener("bytes").unwrap();
        let (mut near, mut far) = connect(&peer, &listener).await;
        for part in 0..PARTS {
            near.write_all(&[part; 400]).await.unwrap();
        }
        drop(near);
        let mut read = [0; 400];
        for part in 0..PARTS {
            tokio::time::sleep(2 * stall_timeout / PARTS.into()).await;
            far.read_exact(&mut read).await.unwrap();
            assert_eq!(read, [part; 400]);
        }
        assert_eq!(far.read(&mut read).await.unwrap(), 0);
    });
}

#[test]
fn a_dropped_stream_waits_for_a_handler_that_is_slow_to_read_its_tail() {
    const PARTS: u8 = 40;
    let world = World::new(Device::Shm, QpKind::Rc);
    let stall_timeout = Duration::from_secs(2);
    let server = world.builder().start().unwrap();
    let (report, reported) = std::sync::mpsc::channel();
    let read_slowly = move |_, stream: Stream| {
        let report = report.clone();
        async move {
            let mut parts = Vec::new();
            while let Some(part) = stream.recv().await? {
                parts.extend_from_slice(&part);
                std::thread::sleep(2 * stall_timeout / PARTS.into());
            }
            // It is not cancelled before it next waits.
            futures_lite::future::yield_now().await;
            Ok(report.send(parts)?)
        }
    };
    server.serve_stream("slow", read_slowly).unwrap();
    let client = world.builder().stall_timeout(stall_timeout).start().unwrap();
    let stream = client.peer(server.listen("127.0.0.1:0").unwrap()).open("slow").wait().unwrap();
    (0..PARTS).for_each(|part| stream.send(vec![part]).wait().unwrap());
    drop(ByteStream::from(stream));
    assert_eq!(reported.recv_timeout(PATIENCE), Ok((0..PARTS).collect()));
}

pub fn a_clone_of_dropped_bytes_does_not_take_discarded_messages_for_the_end(world: &World) {
    run(async {
        let (server, peer) = pair(world.builder());
        let listener = server.listener("bytes").unwrap();
        let near = peer.open("bytes").await.unwrap();
        let (_, far) = listener.accept().await.unwrap();
        drop(ByteStream::from(near.clone()));
        assert_eq!(far.recv().await.unwrap(), None);
        far.send("too late").await.unwrap();
        far.finish();
        assert_eq!(near.recv().await.unwrap_err().kind(), Kind::Closed);
    });
}

pub fn a_handler_that_drops_its_bytes_and_works_on_holds_up_no_sender(world: &World) {
    run(async {
        let (server, peer) = pair(world.narrow());
        let desert = |_, stream: Stream| {
            drop(ByteStream::from(stream));
            std::future::pending()
        };
        server.serve_stream("deserted", desert).unwrap();
        let mut near = ByteStream::from(peer.open("deserted").await.unwrap());
        near.write_all(&noise(4, 100_000)).await.unwrap();
    });
}

pub fn only_a_finish_reads_as_the_end_and_every_other_end_is_an_error(world: &World) {
    run(async {
        let (server, peer) = pair(world.builder());
        let fail = |_, stream: Stream| async move {
            for message in ["", "some", ""] {
                stream.send(message).await?;
            }
            Err("no more".into())
        };
        server.serve_stream("fail", fail).unwrap();
        let (mut failed, mut read) = (ByteStream::from(peer.open("fail").await.unwrap()), vec![]);
        assert_eq!(kinds(failed.read_to_end(&mut read).await), (Io::ConnectionReset, Kind::Remote));
        assert_eq!(read, b"some");
        assert_eq!(kinds(failed.flush().await).1, Kind::Remote);

        let fail_as_bytes = |_, stream: Stream| async move {
            ByteStream::from(stream).write_all(b"half").await?;
            Err("the disk is gone".into())
        };
        server.serve_stream("half", fail_as_bytes).unwrap();
        let (mut half, mut read) = (ByteStream::from(peer.open("half").await.unwrap()), vec![]);
        assert_eq!(kinds(half.read_to_end(&mut read).await).1, Kind::Remote);
        assert_eq!(read, b"half");

        let mut unknown = ByteStream::from(peer.open("unknown").await.unwrap());
        assert_eq!(kinds(unknown.read_u8().await), (Io::ConnectionRefused, Kind::UnknownMethod));

        let listener = server.listener("bytes").unwrap();
        let timed = peer.open("bytes").timeout(Duration::from_millis(20)).await.unwrap();
        assert_eq!(kinds(ByteStream::from(timed).read_u8().await), (Io::TimedOut, Kind::TimedOut));
        drop(listener);

        let listener = server.listener("last").unwrap();
        let mut cut = ByteStream::from(peer.open("last").await.unwrap());
        let _far = listener.accept().await.unwrap();
        server.shutdown(Duration::ZERO).await;
        assert_eq!(kinds(cut.read_u8().await).0, Io::ConnectionReset);
        assert_eq!(kinds(cut.write(b"x").await).0, Io::ConnectionReset);
        assert_eq!(kinds(cut.shutdown().await).0, Io::ConnectionReset);
        assert_eq!(failure(listener.accept().await).0, Kind::Closed);
    });
}

pub fn a_writer_waits_for_its_reader_and_so_does_its_flush(world: &World) {
    run(async {
        let (server, peer) = pair(world.narrow());
        let (mut near, mut far) = connect(&peer, &server.listener("bytes").unwrap()).await;
        let round_trips = async || {
            for _ in 0..10 {
                peer.call("echo", "").await.unwrap();
            }
        };
        let mut written = 0;
        loop {
            tokio::select! {
                biased;
                len = near.write(&[7; 100_000]) => written += len.unwrap(),
                () = round_trips() => break,
            }
            assert!(written <= 8 * 4096, "{written} bytes were taken and none was read");
        }
        tokio::select! {
            biased;
            _ = near.flush() => panic!("it was flushed with no room"),
            () = round_trips() => {}
        }
        let mut read = vec![0; written];
        let (flushed, filled) = tokio::join!(near.flush(), far.read_exact(&mut read));
        flushed.and(filled).unwrap();
        assert!(read.iter().all(|byte| *byte == 7));
    });
}

pub fn a_listener_has_a_limit_and_frees_its_method(world: &World) {
    run(async {
        let (server, peer) = pair(world.builder());
        let listener = server.listener("bytes").unwrap();
        assert_eq!(failure(server.listener("bytes")).0, Kind::InvalidInput);
        assert_eq!(failure(peer.call("bytes", "").await).0, Kind::UnknownMethod);
        let mut opened = Vec::new();
        for nth in 0..=1024 {
            opened.push(peer.open("bytes").metadata("nth", nth.to_string()).await.unwrap());
        }
        assert_eq!(failure(opened[1024].recv().await), (Kind::Overloaded, Outcome::Refused));
        let (request, accepted) = listener.accept().await.unwrap();
        assert_eq!(request.metadata().get("nth"), Some(&b"0"[..]));

        drop(listener);
        assert_eq!(failure(opened[1].recv().await).0, Kind::Remote);
        accepted.send("it goes on").await.unwrap();
        assert_eq!(opened[0].recv().await.unwrap().unwrap(), "it goes on");
        accepted.finish();
        opened[0].close().await.unwrap();
        let late = peer.open("bytes").await.unwrap();
        assert_eq!(failure(late.recv().await).0, Kind::UnknownMethod);
        server.listener("bytes").unwrap();
    });
}
