//! Memory that is revoked, and peers that stop, while transfers are on their way.

use std::sync::Barrier;
use std::time::Duration;

use bytes::Bytes;
use verbline_transport::device::*;
use verbline_transport::queue::*;
use verbline_transport::soft::sim::{Model, Profile};

use crate::host::SHORTEST;
use crate::rig::Rig;
use crate::transfers::{Origin, content, on_every_way};

const LEN: usize = 64 << 10;

#[test]
fn a_write_that_is_on_its_way_changes_nothing_once_revoked_and_fails_both_qps() {
    on_every_way(|rig, way| {
        let [a, b] = &mut rig.hosts;
        let exposure = b.queue.supplier().expose_for_writing(b.sink(LEN)).unwrap();
        let tag = a.write(way, content(a, Origin::Shareable, LEN, 1), exposure.remote()).unwrap();
        a.send(way.0, &way.1, SHORTEST).unwrap();
        let lease = exposure.revoke().unwrap();
        assert_eq!(rig.outcome(tag).0, Status::REMOTE_ACCESS);
        match rig.xrc_receivers.first() {
            Some(receiver) => assert_eq!(receiver.state().unwrap(), QpState::Error),
            None => rig.until("the owner's QP to fail", |[_, b]| !b.failed.is_empty()),
        }
        assert!(rig.hosts[0].failed[&way.0].contains("refused access"));
        assert!(lease.iter().all(|&byte| byte == 0) && rig.hosts[1].arrivals.is_empty());
    });
}

#[test]
fn no_byte_changes_after_a_revocation_on_another_thread() {
    let mut rig = Rig::new(None);
    for _ in 0..20 {
        let way = rig.way(QpKind::Rc);
        let b = &rig.hosts[1];
        let exposure = b.queue.supplier().expose_for_writing(b.sink(LEN)).unwrap();
        let (remote, under_way) = (exposure.remote(), Barrier::new(2));
        let source = Bytes::from(vec![0xff; LEN]);
        let lease = std::thread::scope(|scope| {
            let revoker = scope.spawn(|| {
                under_way.wait();
                let mut lease = exposure.revoke().unwrap();
                lease.fill(0);
                lease
            });
            let first = rig.hosts[0].write(&way, source.clone(), remote).unwrap();
            let status = rig.outcome(first).0;
            under_way.wait();
            assert_eq!(status, Status::SUCCESS);
            rig.until("the revocation", |[a, _]| {
                while a.write(&way, source.clone(), remote).is_ok() {}
                a.failed.contains_key(&way.0)
            });
            revoker.join().unwrap()
        });
        rig.finish();
        assert!(*lease == [0; LEN]);
    }
}

#[test]
fn a_paused_reader_copies_nothing_from_a_block_that_was_revoked_meanwhile() {
    // Heap bytes are copied by their owner, before the revocation. That shows which were not.
    for (origin, expected) in
        [(Origin::Shareable, Status::REMOTE_ACCESS), (Origin::Heap, Status::SUCCESS)]
    {
        let mut rig = Rig::new(None);
        let way = rig.way(QpKind::Rc);
        let [a, b] = &mut rig.hosts;
        let exposure = b.queue.supplier().expose_for_reading(content(b, origin, LEN, 2)).unwrap();
        let tag = a.read(&way, a.sink(LEN), exposure.remote()).unwrap();
        // It comes after the READ, which is answered in the poll that takes it.
        a.send(way.0, &way.1, SHORTEST).unwrap();
        a.queue.post_sends();
        a.polled = false;
        rig.until("the READ to be answered", |[_, b]| !b.arrivals.is_empty());
        let source = exposure.revoke().unwrap();
        rig.hosts[0].polled = true;
        let (status, sink) = rig.outcome(tag);
        assert_eq!(status, expected);
        assert!(*sink.unwrap() == *if status == Status::SUCCESS { &*source } else { &[0; LEN] });
        rig.finish();
    }
}

#[test]
fn reads_that_wait_for_room_fail_once_their_memory_is_revoked() {
    let mut rig = Rig::new(None);
    let way = rig.way(QpKind::Rc);
    let [a, b] = &mut rig.hosts;
    let len = a.queue.max_transfer_len();
    let exposure = b.queue.supplier().expose_for_reading(content(b, Origin::Heap, len, 3)).unwrap();
    let tags = [(); 8].map(|()| a.read(&way, a.sink(len), exposure.remote()).unwrap());
    a.send(way.0, &way.1, SHORTEST).unwrap();
    a.queue.post_sends();
    a.polled = false;
    rig.until("the READs to be accepted", |[_, b]| !b.arrivals.is_empty());
    drop(exposure);
    rig.hosts[0].polled = true;
    let statuses = tags.map(|tag| rig.outcome(tag).0);
    assert!(statuses[0] == Status::SUCCESS && statuses.contains(&Status::REMOTE_ACCESS));
    assert_ne!(statuses[7], Status::SUCCESS);
    rig.finish();
}

#[test]
fn a_send_does_not_arrive_after_a_write_that_was_flushed() {
    for kind in [QpKind::Rc, QpKind::Xrc] {
        let mut rig = Rig::new(None);
        let (way, other) = (rig.way(kind), rig.way(kind));
        let [a, b] = &mut rig.hosts;
        let exposure = b.queue.supplier().expose_for_writing(b.sink(LEN)).unwrap();
        let tag = a.write(&way, content(a, Origin::Shareable, LEN, 4), exposure.remote()).unwrap();
        a.send(way.0, &way.1, SHORTEST).unwrap();
        let later = a.send(other.0, &other.1, SHORTEST).unwrap();
        b.polled = false;
        rig.drain(0, way.0);
        assert_eq!(rig.outcome(tag).0, Status::FLUSHED);
        rig.hosts[1].polled = true;
        rig.until("an arrival", |[_, b]| !b.arrivals.is_empty());
        assert_eq!(rig.hosts[1].arrivals[0].tag, later);
        assert!(*exposure.revoke().unwrap() == [0; LEN]);
        rig.finish();
    }
}

#[test]
fn a_broken_queue_takes_a_write_back_before_it_releases_the_source() {
    let mut rig = Rig::new(None);
    let way = rig.way(QpKind::Rc);
    let [a, b] = &mut rig.hosts;
    let exposure = b.queue.supplier().expose_for_writing(b.sink(LEN)).unwrap();
    let block = a.queue.supplier().blocks().shareable(LEN).unwrap();
    let tag = a.write(&way, block.read(0..LEN).unwrap().into_bytes(), exposure.remote()).unwrap();
    b.polled = false;
    a.queue.break_down(DeviceError::new(libc::EIO, "go on", "the test says so"));
    assert_eq!(rig.outcome(tag).0, Status::FLUSHED);
    block.write(0..LEN).unwrap().fill(0xff);
    rig.hosts[1].polled = true;
    (0..100).for_each(|_| rig.step());
    assert!(*exposure.revoke().unwrap() == [0; LEN]);
}

#[test]
fn a_read_whose_data_is_cut_off_keeps_its_sink_until_it_ends_one_way_or_the_other() {
    let (short, long) = (Duration::from_secs(2), Duration::from_secs(10));
    for (length, expected) in [(short, Status::SUCCESS), (long, Status::RETRY_EXCEEDED)] {
        let mut rig = Rig::new(Some(Profile::default()));
        let way = rig.way(QpKind::Rc);
        let [a, b] = &mut rig.hosts;
        let source = content(b, Origin::Heap, LEN, 5);
        let exposure = b.queue.supplier().expose_for_reading(source.clone()).unwrap();
        let network = rig.network.as_ref().unwrap();
        // The request and its acknowledgement cross within a millisecond, and the data does not.
        network.set_model(Model { bits_per_second: 100_000_000, ..Model::default() });
        let sink = a.sink(LEN);
        let block = sink.block().clone();
        let tag = a.read(&way, sink, exposure.remote()).unwrap();
        network.advance_to(network.now() + Duration::from_millis(1));
        let [a, b] = rig.hosts.each_ref().map(|host| host.adapter.clone().unwrap());
        network.set_partition(&a, &b, true);
        network.advance_to(network.now() + length);
        assert!(block.read(0..1).is_err());
        network.set_partition(&a, &b, false);
        let (status, sink) = rig.outcome(tag);
        assert_eq!((status, *sink.unwrap() == *source), (expected, expected == Status::SUCCESS));
        rig.finish();
    }
}

#[test]
fn a_read_fails_if_its_owner_goes_between_accepting_and_answering_it() {
    let mut rig = Rig::new(None);
    let way = rig.way(QpKind::Rc);
    let [a, b] = &mut rig.hosts;
    let len = a.queue.max_transfer_len();
    let exposure = b.queue.supplier().expose_for_reading(content(b, Origin::Heap, len, 6)).unwrap();
    // More than the link has room to answer.
    let tags = [(); 8].map(|()| a.read(&way, a.sink(len), exposure.remote()).unwrap());
    a.send(way.0, &way.1, SHORTEST).unwrap();
    a.queue.post_sends();
    a.polled = false;
    rig.until("the READs to be accepted", |[_, b]| !b.arrivals.is_empty());
    let [_, mut stranger] = Rig::new(None).hosts;
    std::mem::swap(&mut rig.hosts[1], &mut stranger);
    drop(stranger);
    rig.hosts[0].polled = true;
    assert!(tags.map(|tag| rig.outcome(tag).0).contains(&Status::RETRY_EXCEEDED));
    rig.finish();
}
