//! What transfers and exposures pin, on a simulated adapter with the usual 8 MiB to lock.

use verbline_transport::device::*;
use verbline_transport::queue::*;
use verbline_transport::soft::sim::Profile;

use crate::host::Host;
use crate::rig::Rig;
use crate::transfers::{Origin, content};

const MIB: usize = 1 << 20;

fn rig() -> Rig {
    Rig::new(Some(Profile { lockable_bytes: 8 * MIB, ..Profile::default() }))
}

fn pinned(host: &Host) -> usize {
    host.adapter.as_ref().unwrap().counters().pinned_bytes
}

#[test]
fn a_block_is_registered_once_if_it_can_be_afforded_and_other_memory_for_each_transfer() {
    let mut rig = rig();
    let way = rig.way(QpKind::Rc);
    let [a, b] = &rig.hosts;
    let exposure = b.queue.supplier().expose_for_writing(b.sink(100)).unwrap();
    let before = pinned(a);
    let page = a.adapter.as_ref().unwrap().device().info().page_len;
    for (origin, len, kept) in [
        (Origin::Private, MIB, MIB + page),
        (Origin::Shareable, MIB, MIB + page),
        (Origin::Private, 3 * MIB, 0),
        (Origin::Heap, MIB, 0),
    ] {
        let source = content(&rig.hosts[0], origin, len, 1);
        for start in [0, 5000, len - 100] {
            let a = &mut rig.hosts[0];
            let tag = a.write(&way, source.slice(start..start + 100), exposure.remote()).unwrap();
            assert!((before + 1..=before + kept.max(2 * page)).contains(&pinned(a)));
            assert_eq!(rig.outcome(tag).0, Status::SUCCESS);
            assert_eq!(pinned(&rig.hosts[0]), before + kept, "{origin:?} {len}");
        }
        drop(source);
        assert_eq!(pinned(&rig.hosts[0]), before);
    }
    rig.finish();
}

#[test]
fn full_pools_leave_room_for_a_mebibyte_each_way_and_more_is_refused_with_the_remedy() {
    let mut rig = rig();
    let way = rig.way(QpKind::Rc);
    let [a, b] = &mut rig.hosts;
    for (srq, _) in a.srqs.clone() {
        while a.queue.grow(srq, 1).is_ok_and(|added| added > 0) {}
    }
    assert!(pinned(a) > 5 * MIB);
    let source = content(b, Origin::Heap, MIB, 2);
    let theirs = b.queue.supplier().expose_for_reading(source.clone()).unwrap();
    let ours = a.queue.supplier().expose_for_reading(content(a, Origin::Private, MIB, 3)).unwrap();
    let (mut sink, len) = (a.sink(MIB), a.queue.max_transfer_len());
    let read = |start| a.read(&way, sink.split_to(len), theirs.remote().at(start as u64)).unwrap();
    let tags: Vec<_> = (0..MIB).step_by(len).map(read).collect();

    let Refused { memory, reason } = a.read(&way, a.sink(len), theirs.remote()).unwrap_err();
    assert!(matches!(&reason, Refusal::CannotPin(cause) if cause.is_exhausted()), "{reason}");
    let Refused { memory, reason } = a.queue.supplier().expose_for_writing(memory).unwrap_err();
    let said = reason.to_string();
    assert!(["256 KiB", "8192 KiB", "ulimit -l"].iter().all(|part| said.contains(part)), "{said}");

    for (tag, expected) in tags.into_iter().zip(source.chunks(len)) {
        assert!(*rig.outcome(tag).1.unwrap() == *expected);
    }
    drop(ours);
    let tag = rig.hosts[0].read(&way, memory, theirs.remote()).unwrap();
    assert_eq!(rig.outcome(tag).0, Status::SUCCESS);
}
