//! The same through `Node`'s futures.

use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Instant;

use futures_lite::future::zip;
use verbline::sim::Simulation;
use verbline::{Access, Batch, Descriptor, ErrorKind, Node, NodeEvent, Peer};

use crate::world::{Fabric, PATIENCE, PIECE, pattern};

fn start(fabric: Fabric) -> Node {
    fabric.configure(Node::builder()).qp(fabric.qp).listen("127.0.0.1:0").start().unwrap()
}

/// An owner and a holder, each with its way to the other.
fn pair(fabric: Fabric) -> [(Node, Peer); 2] {
    let (owner, holder) = (start(fabric), start(fabric));
    let to_holder = owner.peer(holder.local_addr().unwrap());
    to_holder.connect().wait_timeout(PATIENCE).unwrap();
    let event = holder.event().wait_timeout(PATIENCE).unwrap();
    let NodeEvent::Connected { peer: to_owner, .. } = event else { panic!("{event:?}") };
    [(owner, to_holder), (holder, to_owner)]
}

fn polled<F: Future>(future: F, polls: usize) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    let mut context = Context::from_waker(Waker::noop());
    let _ = (0..polls).any(|_| future.as_mut().poll(&mut context).is_ready());
    future
}

#[track_caller]
fn until(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "never came to pass: {what}");
        std::thread::yield_now();
    }
}

pub fn a_peer_writes_pages_that_a_call_names_and_sends_a_notice(fabric: Fabric) {
    let (client, server) = (start(fabric), start(fabric));
    let bytes = pattern(1, 2 * PIECE + 1);
    let cache = server.region(bytes.len()).unwrap();
    cache.write(..).unwrap().copy_from_slice(&bytes);
    let fetch = move |request: verbline::Request| {
        let cache = cache.clone();
        async move {
            let pages = Descriptor::from_bytes(request.body())?;
            request.peer().transfer(Batch::new().write(&cache, .., &pages, 0).notice("7")).await?;
            Ok("")
        }
    };
    server.serve("fetch", fetch).unwrap();

    let peer = client.peer(server.local_addr().unwrap());
    let unconnected = peer.transfer(Batch::new()).wait().unwrap_err();
    assert_eq!(unconnected.error().kind(), ErrorKind::Closed);
    let pages = client.region(bytes.len()).unwrap();
    let grant = peer.grant(&pages, .., Access::Write).wait_timeout(PATIENCE).unwrap();
    peer.call("fetch", grant.descriptor().to_bytes()).wait().unwrap();
    let notice = client.notice().wait_timeout(PATIENCE).unwrap();
    assert_eq!((&notice.peer, &notice.payload[..]), (&peer, &b"7"[..]));
    assert!(client.try_notice().is_none());
    assert_eq!(pages.read(..).unwrap_err().kind(), ErrorKind::InUse);
    grant.revoke().unwrap();
    assert!(*pages.read(..).unwrap() == bytes);
}

pub fn dropped_and_forgotten_futures_give_their_ranges_back(fabric: Fabric) {
    let [(owner, to_holder), (holder, to_owner)] = pair(fabric);
    let (remote, spare) = (owner.region(PIECE).unwrap(), owner.region(8).unwrap());
    remote.write(..).unwrap().fill(7);
    let grant = to_holder.grant(&remote, .., Access::Read).wait().unwrap();
    for (polls, forget) in [(0, false), (1, false), (9, false), (0, true), (1, true), (9, true)] {
        let sink = holder.region(PIECE).unwrap();
        let read = Batch::new().read(&sink, .., &grant.descriptor(), 0);
        let future = polled(to_owner.transfer(read.clone().notice("")), polls);
        if forget {
            std::mem::forget(future)
        } else {
            drop(future)
        }
        if polls > 0 {
            owner.notice().wait_timeout(PATIENCE).unwrap();
        }
        assert_eq!(sink.read(..).unwrap()[PIECE - 1], if polls > 0 { 7 } else { 0 });
        sink.write(..).unwrap().fill(1);
        to_owner.transfer(read).wait().unwrap();
        assert!(*sink.read(..).unwrap() == [7; PIECE]);

        drop(polled(to_holder.grant(&spare, .., Access::Write), polls));
        // Commands are obeyed in order.
        to_holder.connect().wait().unwrap();
        assert!(spare.write(..).is_ok());
    }
    std::mem::forget(grant);
    to_holder.disconnect();
    until("the end revokes a forgotten grant", || remote.write(..).is_ok());
}

pub fn a_shutdown_ends_grants_batches_and_the_wait_for_notices(fabric: Fabric) {
    let [(owner, to_holder), (holder, to_owner)] = pair(fabric);
    let (remote, source) = (owner.region(PIECE).unwrap(), holder.region(PIECE).unwrap());
    let grant = to_holder.grant(&remote, .., Access::Write).wait().unwrap();
    let write = |batch: Batch, _| batch.write(&source, .., &grant.descriptor(), 0);
    let endless = polled(to_owner.transfer((0..100_000).fold(Batch::new(), write)), 1);
    to_owner.connect().wait().unwrap();
    assert_eq!(holder.shutdown(std::time::Duration::ZERO).wait().batches, 1);

    let error = futures_lite::future::block_on(endless).unwrap_err();
    assert_eq!((error.error().kind(), error.entries().len()), (ErrorKind::Closed, 100_000));
    assert_eq!(holder.notice().wait().unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(holder.try_notice().unwrap().unwrap_err().kind(), ErrorKind::Closed);
    until("both ranges are back", || remote.write(..).is_ok() && source.write(..).is_ok());
}

pub fn notices_beyond_those_that_a_node_keeps_are_refused(fabric: Fabric) {
    let mut simulation = Simulation::new(0);
    let builder = fabric.configure(Node::builder()).listen("127.0.0.1:0");
    let [owner, holder] = [(); 2].map(|()| simulation.start_node(builder.clone(), &[]).unwrap().1);
    let peer = holder.peer(owner.local_addr().unwrap());
    let notify = || peer.transfer(Batch::new().notice("unread"));
    let script = async {
        peer.connect().await.unwrap();
        for _ in 0..16_384 / 2 {
            assert!(matches!(zip(notify(), notify()).await, (Ok(()), Ok(()))));
        }
        assert_eq!(notify().await.unwrap_err().error().kind(), ErrorKind::Overloaded);
        owner.notice().await.unwrap();
        notify().await.unwrap();
    };
    simulation.run(PATIENCE, script).unwrap();
}
