//! Long payloads and regions, with a peer that is paused or killed in the middle.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::future::zip;
use verbline::{Access, Batch, Bytes, CallOptions, ConnectionId, Descriptor};
use verbline::{ErrorKind, Event, Outcome, Stats, Worker};

use crate::process::Process;
use crate::world::{PATIENCE, World};
use crate::{on_every_path, peer, scaled};

const MARKER: u8 = 0xee;

#[test]
fn pages_come_back_from_a_stopped_writer_that_is_then_resumed_or_killed() {
    on_every_path(|world| {
        let node = world.start(world.builder());
        let pages = node.region(64 << 10).unwrap();
        let (mut writer, mut address) = peer::start(world);
        for round in 0..scaled(24) {
            let peer = node.peer(&address);
            let grant = world.wait(peer.grant(&pages, .., Access::Write)).unwrap();
            let stream = world.wait(peer.open("scribble")).unwrap();
            world.wait(stream.send(grant.descriptor().to_bytes())).unwrap();
            assert_eq!(world.wait(stream.recv()).unwrap().unwrap(), "begun");
            writer.stop();

            drop(grant);
            let mut returned = pages.write(..).unwrap();
            assert_eq!(returned[0], 1);
            returned.fill(MARKER);
            if round % 2 == 0 {
                writer.resume()
            } else {
                writer.kill()
            }
            world.wait(stream.recv()).unwrap_err();
            // The race may have failed the connection, though this end may not know yet.
            peer.disconnect();
            world.until("it has ended", || !peer.is_connected());
            assert!(returned.iter().all(|&byte| byte == MARKER), "round {round}");
            if round % 2 == 1 {
                (writer, address) = peer::start(world);
            }
        }
    });
}

#[test]
fn a_grant_waits_for_the_next_connection_while_one_is_closing() {
    on_every_path(|world| {
        let (node, (process, address)) = (world.start(world.builder()), peer::start(world));
        let (peer, page) = (node.peer(address), node.region(8).unwrap());
        world.prove(&peer);
        process.stop();
        peer.disconnect();
        let resume = async {
            // Commands are obeyed in order.
            peer.connect().await.unwrap();
            process.resume();
        };
        let (grant, ()) = world.wait(zip(peer.grant(&page, .., Access::Read), resume));
        world.prove(&peer);
        assert!(grant.unwrap().is_live());
    });
}

#[test]
fn a_batch_whose_owner_is_killed_fails_and_gives_its_pages_back() {
    on_every_path(|world| {
        let (node, (mut owner, address)) = (world.start(world.builder()), peer::start(world));
        let peer = node.peer(address);
        let stream = world.wait(peer.open("lend")).unwrap();
        let lent = Descriptor::from_bytes(&world.wait(stream.recv()).unwrap().unwrap()).unwrap();
        let reads = |count| {
            let sinks: Vec<_> = (0..count).map(|_| node.region(lent.len()).unwrap()).collect();
            (sinks.iter().fold(Batch::new(), |all, sink| all.read(sink, .., &lent, 0)), sinks)
        };
        let ((long, sinks), (short, _)) = (reads(1000), reads(1));
        // Batches take turns, so the short one ends with the long one under way.
        let (long, ()) = world.wait(zip(peer.transfer(long), async {
            peer.transfer(short).await.unwrap();
            owner.kill();
        }));
        let failed = long.unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::PeerLost, "{failed}");
        world.until("the pages are back", || sinks.iter().all(|sink| sink.write(..).is_ok()));
    });
}

/// A worker that the test polls, so that a transfer moves only while the test watches.
fn connected(world: &World) -> (Process, Worker, ConnectionId) {
    let ((process, address), mut worker) = (peer::start(world), world.worker(&[]));
    let connection = worker.connect_with(address, world.options()).unwrap();
    world.drive(&mut worker, |_, _| (), |worker| worker.info(connection).map(drop));
    (process, worker, connection)
}

/// Shows when the library has let go of a payload.
struct Lent(Arc<Bytes>);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Starts a call with a long request or a long reply, and returns the request.
fn snapshot(
    worker: &mut Worker,
    connection: ConnectionId,
    len: usize,
    outward: bool,
) -> Arc<Bytes> {
    let (method, request) = match outward {
        true => ("consume", worker.buffer(len).unwrap().into()),
        false => ("produce", Bytes::from(len.to_string())),
    };
    let request = Arc::new(request);
    let lent = Bytes::from_owner(Lent(Arc::clone(&request)));
    worker.call_bytes(connection, method, &lent, &CallOptions::new().timeout(PATIENCE)).unwrap();
    request
}

#[test]
fn a_long_payload_whose_peer_is_killed_fails_and_gives_its_memory_back() {
    on_every_path(|world| {
        for outward in [true, false] {
            let (mut process, mut worker, connection) = connected(world);
            let (before, failure) = (worker.stats().posts, Cell::new(None));
            let request = snapshot(&mut worker, connection, 256 << 20, outward);
            let watch = |_: &mut Worker, event: Event<'_>| {
                if let Event::Reply { result, .. } = event {
                    let error = result.map(drop).unwrap_err();
                    assert_eq!(failure.replace(Some((error.kind(), error.outcome()))), None);
                }
            };
            world.drive(&mut worker, watch, |it| (it.stats().posts > before + 8).then_some(()));
            process.kill();
            let (kind, outcome) = world.drive(&mut worker, watch, |_| failure.get());
            assert_eq!(kind, ErrorKind::PeerLost);
            assert!(outward || outcome == Outcome::Unknown);
            let held = |stats: Stats| {
                let bytes = stats.transfer_bytes + stats.channel_bytes;
                bytes + stats.qps + stats.sends_outstanding + stats.send_buffers_in_use
            };
            world.drive(&mut worker, watch, |worker| (held(worker.stats()) == 0).then_some(()));
            world.drive(&mut worker, watch, |_| (Arc::strong_count(&request) == 1).then_some(()));
        }
    });
}

/// The worker's posts measure how far the snapshot has come, whichever way it goes.
#[test]
fn no_heartbeat_waits_for_more_than_a_few_mebibytes_of_a_snapshot() {
    const MOST_AHEAD: usize = 8 << 20;
    let len = scaled(64 << 20);
    for ((device, qp), outward) in crate::PATHS.into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        let world = World::new(device, qp);
        let (_process, mut worker, connection) = connected(&world);
        let (beats, arrived) = (RefCell::new(Vec::new()), Cell::new(false));
        let beat = |worker: &mut Worker| {
            beats.borrow_mut().push((worker.stats().posts, Instant::now()));
            worker.call(connection, "echo", b"beat").unwrap();
        };
        snapshot(&mut worker, connection, len, outward);
        beat(&mut worker);
        let answer = |worker: &mut Worker, event: Event<'_>| {
            if let Event::Reply { result, .. } = event {
                let reply = result.unwrap();
                if reply != b"beat" {
                    assert!(reply.len() == len || reply == len.to_string().as_bytes());
                    arrived.set(true);
                }
                beat(worker);
            }
        };
        world.drive(&mut worker, answer, |_| arrived.get().then_some(()));

        let beats = beats.into_inner();
        // Each heartbeat is a post too.
        let waits = || {
            beats
                .windows(2)
                .map(|two| ((two[1].0 - two[0].0).saturating_sub(1), two[1].1 - two[0].1))
        };
        let (all, most) =
            waits().fold((0, 0), |(all, most), (posts, _)| (all + posts, posts.max(most)));
        // A post that shares a heartbeat's goes uncounted, but none moves more than a mebibyte.
        let all = all.max(len as u64 >> 20);
        let (ahead, longest) = (len * most as usize / all as usize, waits().map(|it| it.1).max());
        let longest = longest.unwrap_or(Duration::ZERO);
        eprintln!(
            "{device:?} {qp}, outward {outward}: {} beats, {ahead} bytes, {longest:?}",
            beats.len()
        );
        assert!(ahead <= MOST_AHEAD);
    }
}
