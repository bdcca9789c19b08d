//! READ and WRITE through the queue: their data, their order and their room.

use std::net::{Ipv4Addr, SocketAddr};

use bytes::Bytes;
use verbline_transport::device::*;
use verbline_transport::queue::*;
use verbline_transport::soft::sim::Profile;
use verbline_transport::soft::tcp;

use crate::host::{Host, SHORTEST, Way};
use crate::rig::Rig;

#[derive(Clone, Copy, Debug)]
pub enum Origin {
    Heap,
    Private,
    Shareable,
}

/// Bytes that differ with the seed and along their length, and start off a page boundary.
pub fn content(host: &Host, origin: Origin, len: usize, seed: u64) -> Bytes {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    let blocks = host.queue.supplier().blocks();
    let block = match origin {
        Origin::Heap => return bytes.into(),
        Origin::Private => blocks.private(len + 3),
        Origin::Shareable => blocks.shareable(len + 3),
    };
    let mut lease = block.unwrap().write(3..len + 3).unwrap();
    lease.copy_from_slice(&bytes);
    lease.freeze().into_bytes()
}

/// Runs a test on RC and XRC, over shared memory and on a simulated adapter.
pub fn on_every_way(test: impl Fn(&mut Rig, &Way)) {
    for profile in [None, Some(Profile::default())] {
        for kind in [QpKind::Rc, QpKind::Xrc] {
            println!("{kind:?}, simulated: {}", profile.is_some());
            let mut rig = Rig::new(profile);
            let way = rig.way(kind);
            test(&mut rig, &way);
            rig.finish();
        }
    }
}

#[test]
fn the_right_bytes_cross_at_every_length_from_every_kind_of_memory() {
    on_every_way(|rig, way| {
        let longest = rig.hosts[0].queue.max_transfer_len();
        let lens = [0, 1, 56, 57, 4096, 4097, (16 << 10) - 1, 16 << 10, longest - 1, longest];
        for origin in [Origin::Heap, Origin::Private, Origin::Shareable] {
            for len in lens {
                let [a, b] = &mut rig.hosts;
                let (out, back) = (content(a, origin, len, 1), content(b, origin, len, 2));
                let readable = b.queue.supplier().expose_for_reading(back.clone()).unwrap();
                let writable = b.queue.supplier().expose_for_writing(b.sink(len + 2)).unwrap();
                let read = a.read(way, a.sink(len), readable.remote()).unwrap();
                let write = a.write(way, out.clone(), writable.remote().at(1)).unwrap();
                let (status, sink) = rig.outcome(read);
                assert!(status == Status::SUCCESS && *sink.unwrap() == *back, "{origin:?} {len}");
                assert!(matches!(rig.outcome(write), (Status::SUCCESS, None)));
                assert!(
                    *writable.revoke().unwrap() == [&[0], &*out, &[0]].concat(),
                    "{origin:?} {len}"
                );
            }
        }
        let Counters { reads, read_bytes, writes, written_bytes, .. } =
            rig.hosts[0].queue.counters();
        let total = 3 * lens.iter().sum::<usize>() as u64;
        assert_eq!((reads, read_bytes, writes, written_bytes), (30, total, 30, total));
    });
}

#[test]
fn a_send_arrives_only_after_the_writes_before_it_even_when_both_are_retried() {
    on_every_way(|rig, way| {
        const PIECES: usize = 6;
        let len = rig.hosts[0].queue.max_transfer_len();
        for origin in [Origin::Heap, Origin::Shareable] {
            let [a, b] = &mut rig.hosts;
            let data = content(a, origin, PIECES * len, 3);
            let exposure = b.queue.supplier().expose_for_writing(b.sink(data.len())).unwrap();
            // More than the SRQ holds.
            (0..20).for_each(|_| assert!(a.send(way.0, &way.1, SHORTEST).is_some()));
            for start in (0..data.len()).step_by(len) {
                let piece = data.slice(start..start + len);
                a.write(way, piece, exposure.remote().at(start as u64)).unwrap();
            }
            let notice = a.send(way.0, &way.1, SHORTEST).unwrap();
            rig.until("the notice", |[_, b]| b.arrivals.iter().any(|each| each.tag == notice));
            assert!(*exposure.revoke().unwrap() == *data);
            rig.until("the completions", |[a, _]| a.outstanding.is_empty());
        }
    });
}

#[test]
fn reads_from_more_blocks_than_a_peer_keeps_mapped_all_succeed() {
    const LEN: usize = 16 << 10;
    let mut rig = Rig::new(None);
    let way = rig.way(QpKind::Xrc);
    let nothing = rig.hosts[0].sink(0);
    let opener = rig.hosts[0].read(&way, nothing, Remote::default());
    assert_eq!(rig.outcome(opener.unwrap()).0, Status::SUCCESS);
    let [a, b] = &mut rig.hosts;
    let sources: Vec<_> = (0..100).map(|seed| content(b, Origin::Shareable, LEN, seed)).collect();
    let expose = |bytes: &Bytes| b.queue.supplier().expose_for_reading(bytes.clone()).unwrap();
    let exposures: Vec<_> = sources.iter().map(expose).collect();
    let tags: Vec<_> =
        exposures.iter().map(|each| a.read(&way, a.sink(LEN), each.remote()).unwrap()).collect();
    // The owner offers every file before the reader looks, so the first are unmapped unused.
    rig.hosts[0].polled = false;
    for _ in 0..200 {
        rig.step();
        rig.hosts[0].queue.take_notifications();
    }
    rig.hosts[0].polled = true;
    for (tag, source) in tags.into_iter().zip(&sources) {
        let (status, sink) = rig.outcome(tag);
        assert!(status == Status::SUCCESS && *sink.unwrap() == **source);
    }
    rig.finish();
}

#[test]
fn an_owner_that_is_asked_for_more_than_it_keeps_track_of_has_the_rest_wait() {
    let mut rig = Rig::new(None);
    let ways = [(); 4].map(|()| rig.way(QpKind::Xrc));
    let [a, b] = &mut rig.hosts;
    let source = content(b, Origin::Heap, 100, 4);
    let exposure = b.queue.supplier().expose_for_reading(source.clone()).unwrap();
    for way in ways.iter().cycle().take(400) {
        a.read(way, a.sink(100), exposure.remote()).unwrap();
    }
    a.polled = false;
    (0..100).for_each(|_| rig.step());
    rig.hosts[0].polled = true;
    rig.until("the READs", |[a, _]| a.transferred.len() == 400);
    for (status, sink) in rig.hosts[0].transferred.values() {
        assert!(*status == Status::SUCCESS && **sink.as_ref().unwrap() == *source);
    }
    rig.finish();
}

#[test]
fn on_tcp_a_peer_that_knows_the_numbers_of_anothers_connection_cannot_enter_it() {
    const LEN: usize = 100;
    let hosts = [(); 2].map(|()| Host::new(tcp::open(Default::default()).unwrap(), None).unwrap());
    let mut rig = Rig { hosts, network: None, xrc_receivers: Vec::new() };
    let near = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), 1);
    let contacts = rig.hosts.each_ref().map(|host| host.device.meet(near, near).unwrap().unwrap());
    for (host, guest) in [(0, 1), (1, 0)] {
        contacts[guest].accept(&contacts[host].invite(Opening::Connected).unwrap()).unwrap();
    }
    let (itself, another) = (contacts[0].local_port(), rig.hosts[0].port);
    rig.hosts[1].port = contacts[1].local_port();
    for kind in [QpKind::Rc, QpKind::Xrc] {
        for (connected_to, enters) in [(itself, true), (another, false)] {
            rig.hosts[0].port = connected_to;
            let (for_send, for_write) = (rig.way(kind), rig.way(kind));
            let [a, b] = &mut rig.hosts;
            let exposure = b.queue.supplier().expose_for_writing(b.sink(LEN)).unwrap();
            let sent = a.send(for_send.0, &for_send.1, SHORTEST).unwrap();
            let written = a.write(&for_write, vec![1; LEN].into(), exposure.remote()).unwrap();
            assert_eq!(rig.outcome(written).0 == Status::SUCCESS, enters);
            rig.until("the send's fate", |[a, b]| {
                a.failed.contains_key(&for_send.0) || b.arrivals.iter().any(|each| each.tag == sent)
            });
            assert_eq!(rig.hosts[0].failed.contains_key(&for_send.0), !enters);
            assert!(*exposure.revoke().unwrap() == [u8::from(enters); LEN]);
        }
    }
    rig.finish();
}

#[test]
fn what_can_never_be_posted_is_refused_and_harms_nothing() {
    on_every_way(|rig, way| {
        let a = &mut rig.hosts[0];
        let too_long = a.queue.max_transfer_len() + 1;
        let ud = a.add_ud().unwrap();
        let datagrams = a.datagrams_to(a, ud);
        for (way, len) in [(way, too_long), (&(ud, datagrams.clone()), 1), (&(way.0, datagrams), 1)]
        {
            let Refused { memory, reason } =
                a.read(way, a.sink(len), Remote::default()).unwrap_err();
            assert!(matches!(reason, Refusal::Invalid(_)) && memory.len() == len, "{reason}");
        }
        let empty = a.write(way, Bytes::new(), Remote::default()).unwrap();
        assert_eq!(rig.outcome(empty).0, Status::SUCCESS);
    });
}

pub fn a_qp_gets_its_share_and_a_drain_ends_each_transfer_once(profile: Option<Profile>) {
    let mut rig = Rig::new(profile);
    let way = rig.way(QpKind::Rc);
    let [a, b] = &mut rig.hosts;
    let exposure = b.queue.supplier().expose_for_reading(content(b, Origin::Heap, 8, 5)).unwrap();
    let block = a.queue.supplier().blocks().private(8 * 1000).unwrap();
    let mut sinks = block.write(0..block.len()).unwrap();
    let refused = loop {
        if let Err(refused) = a.read(&way, sinks.split_to(8), exposure.remote()) {
            break refused;
        }
    };
    assert!(matches!(refused.reason, Refusal::NoRoom), "{}", refused.reason);
    assert!(a.send(way.0, &way.1, SHORTEST).is_none(), "sends have a share of their own");
    let posted = a.queue.census().transfers;
    drop(sinks);
    rig.drain(0, way.0);
    let late = rig.hosts[0].read(&way, refused.memory, exposure.remote());
    assert!(matches!(late.unwrap_err().reason, Refusal::QpFailed));
    assert!(block.read(0..1).is_err(), "a sink came back before its flush");
    rig.finish();
    let ended = std::mem::take(&mut rig.hosts[0].transferred);
    assert!(ended.values().all(|(status, sink)| *status == Status::FLUSHED && sink.is_some()));
    assert_eq!(ended.len(), posted);
    drop(ended);
    assert!(block.write(0..block.len()).is_ok());
}
