//! READ and WRITE, on RC and on XRC.

use std::ptr::NonNull;

use verbline_transport::device::*;
use verbline_transport::queue::{QpEnd, connect};

use super::end::{DEPTH, End, Qp, Srq, payload};
use super::rig::{PATIENT, PSN, Rig, Route, all, bring_up, outcomes, set_state};
use Direction::{Read, Write};

macro_rules! on_both_kinds {
    ($($test:ident)*) => {
        pub mod rc_transfer {
            $(pub fn $test(rig: &mut super::Rig) { super::$test(rig, super::QpType::Rc) })*
        }
        pub mod xrc_transfer {
            $(pub fn $test(rig: &mut super::Rig) { super::$test(rig, super::QpType::XrcSend) })*
        }
    };
}

on_both_kinds! {
    the_right_bytes_cross_and_the_owner_hears_nothing
    an_empty_transfer_needs_no_key
    more_reads_than_may_be_in_flight_complete_in_order
    a_send_arrives_after_the_writes_before_it
    a_bad_key_range_or_right_fails_both_qps
    a_qp_without_remote_access_refuses
    memory_that_is_registered_again_has_a_new_key
    nothing_changes_once_deregistration_returns
    err_flushes_a_read_and_leaves_its_sink_alone
}

/// A QP at `a`, the one that answers it at `b`, and the SRQ behind that.
struct Way {
    near: Qp,
    far: Qp,
    far_type: QpType,
    srq: Srq,
    target: Target,
}

impl Way {
    fn unconnected(rig: &Rig, kind: QpType) -> Self {
        let (xrc, context) = (kind == QpType::XrcSend, EventContext(1));
        let srq = rig.b.factory.create_srq(&SrqSpec { depth: DEPTH, xrc, context }).unwrap();
        let (near, far, far_type) = if xrc {
            let far = rig.b.device.create_xrc_recv_qp(context).unwrap();
            (rig.a.qp(kind, Receives::None, context), far, QpType::XrcRecv)
        } else {
            (rig.a.rc_qp(), rig.b.qp(kind, Receives::Shared(srq.clone()), context), kind)
        };
        let target = srq.number().map_or(Target::Connected, Target::Srq);
        Self { near, far, far_type, srq, target }
    }

    /// Connected as a queue connects its QPs.
    fn new(rig: &Rig, kind: QpType) -> Self {
        let way = Self::unconnected(rig, kind);
        let end = |End { port, .. }: &End, qp: &Qp| {
            let LocalPort { address, mtu, max_reads, .. } = *port;
            QpEnd { address, mtu, qp: qp.number(), psn: PSN, max_reads }
        };
        connect(&*way.near, kind, &rig.a.port, PSN, &end(&rig.b, &way.far)).unwrap();
        connect(&*way.far, way.far_type, &rig.b.port, PSN, &end(&rig.a, &way.near)).unwrap();
        way
    }

    /// Posts a READ into zeroes or a WRITE of `payload(id, len)`, and returns its local bytes.
    fn post(&self, a: &mut End, id: u64, direction: Direction, len: usize, remote: Remote) -> Span {
        let span = if direction == Read { a.blank(len) } else { a.message(id, len).span };
        let (wr_id, target) = (WrId(id), self.target);
        let request = TransferRequest { wr_id, direction, span, file: None, remote, target };
        // SAFETY: the QP is this end's, and the span is fresh and outlives the CQ.
        unsafe { a.cq.post_transfer(self.near.handle(), &request) }.unwrap();
        span
    }
}

fn register(end: &End, span: Span, rights: Rights) -> Box<dyn Registration> {
    let bytes = NonNull::slice_from_raw_parts(NonNull::new(span.start).unwrap(), span.len as usize);
    let spec = RegionSpec { bytes, rights, file: None, keeps_address: false };
    // SAFETY: an end's memory outlasts each test, which looks at it only between transfers.
    unsafe { end.device.domain().register(&spec) }.unwrap()
}

/// Fails if the byte after them has been written.
fn contents(span: Span) -> Vec<u8> {
    // SAFETY: the span is of an arena, which puts a guard after it, and no device is writing it.
    let bytes = unsafe { std::slice::from_raw_parts(span.start, span.len as usize + 1) };
    let (after, bytes) = bytes.split_last().unwrap();
    assert_eq!(*after, 0, "the device wrote past the end");
    bytes.to_vec()
}

/// Neither consumes a receive or completes at the owner.
fn the_right_bytes_cross_and_the_owner_hears_nothing(rig: &mut Rig, kind: QpType) {
    let way = Way::new(rig, kind);
    let (mtu, longest) = (rig.a.port.mtu.bytes(), rig.a.device.info().max_transfer_len as usize);
    for len in [1, 56, 57, mtu - 1, mtu, mtu + 1, (64 << 10) + 1, longest.min(256 << 10)] {
        let (source, sink) = (rig.b.message(7, len + 3).span, rig.b.blank(len + 3));
        let readable = register(&rig.b, source, Rights::READABLE);
        let writable = register(&rig.b, sink, Rights::WRITABLE);
        let read = way.post(&mut rig.a, 1, Read, len, readable.remote().at(3));
        way.post(&mut rig.a, 2, Write, len, writable.remote().at(3));
        assert_eq!(outcomes(&rig.at_a(2)), all([1, 2], Status::SUCCESS), "{len}");
        assert!(contents(read) == payload(7, len + 3)[3..], "a READ of {len}");
        assert!(contents(sink) == [vec![0; 3], payload(2, len)].concat(), "a WRITE of {len}");
    }
    rig.expect_silence();
}

/// With no bytes there is nothing to check a key against.
fn an_empty_transfer_needs_no_key(rig: &mut Rig, kind: QpType) {
    let way = Way::new(rig, kind);
    way.post(&mut rig.a, 1, Read, 0, Remote::default());
    way.post(&mut rig.a, 2, Write, 0, Remote::default());
    assert_eq!(outcomes(&rig.at_a(2)), all([1, 2], Status::SUCCESS));
}

/// Those beyond `max_rd_atomic` wait in the send queue.
fn more_reads_than_may_be_in_flight_complete_in_order(rig: &mut Rig, kind: QpType) {
    let (way, source) = (Way::new(rig, kind), rig.b.message(7, 6000).span);
    let (readable, ids) = (register(&rig.b, source, Rights::READABLE), 0..u64::from(DEPTH));
    let read = |id| way.post(&mut rig.a, id, Read, 5000, readable.remote().at(id));
    let sinks: Vec<_> = ids.clone().map(read).collect();
    assert_eq!(outcomes(&rig.at_a(sinks.len())), all(ids, Status::SUCCESS));
    for (offset, sink) in sinks.into_iter().enumerate() {
        assert!(contents(sink) == payload(7, 6000)[offset..][..5000], "READ {offset}");
    }
}

/// On one QP, a receive completion means that earlier WRITEs have been placed.
fn a_send_arrives_after_the_writes_before_it(rig: &mut Rig, kind: QpType) {
    const LEN: usize = 100_000;
    let (way, sink) = (Way::new(rig, kind), rig.b.blank(4 * LEN));
    let writable = register(&rig.b, sink, Rights::WRITABLE);
    rig.b.receive_shared(&way.srq, [9], 64).unwrap();
    for id in 0..4 {
        way.post(&mut rig.a, id, Write, LEN, writable.remote().at(id * LEN as u64));
    }
    rig.a.send_to(&way.near, way.target, 4, 8);
    assert_eq!(outcomes(&rig.at_b(1)), all([9], Status::SUCCESS));
    assert!(contents(sink) == [0, 1, 2, 3].map(|id| payload(id, LEN)).concat());
    assert_eq!(outcomes(&rig.at_a(5)), all(0..5, Status::SUCCESS));
}

/// The sender gets a remote access error, and no byte moves.
fn a_bad_key_range_or_right_fails_both_qps(rig: &mut Rig, kind: QpType) {
    const LEN: usize = 100;
    for (direction, rights, other_rights) in
        [(Read, Rights::READABLE, Rights::WRITABLE), (Write, Rights::WRITABLE, Rights::READABLE)]
    {
        let memory = rig.b.blank(LEN);
        let [open, other, revoked] =
            [rights, other_rights, rights].map(|rights| register(&rig.b, memory, rights));
        let (good, gone) = (open.remote(), revoked.remote());
        drop(revoked);
        for (fault, remote) in [
            ("a wrong key", Remote { key: RemoteKey(good.key.0 ^ 0x5a), ..good }),
            ("a byte too many", good.at(1)),
            ("a byte too early", Remote { address: good.address - 1, ..good }),
            ("an address that wraps", Remote { address: u64::MAX - 9, ..good }),
            ("the other right", other.remote()),
            ("a deregistered key", gone),
            (
                "the key of a pool",
                Remote { address: memory.start as u64, key: RemoteKey(memory.key.0) },
            ),
        ] {
            println!("{direction:?} with {fault}");
            let way = Way::new(rig, kind);
            way.post(&mut rig.a, 1, direction, LEN, remote);
            assert_eq!(outcomes(&rig.at_a(1)), all([1], Status::REMOTE_ACCESS));
            rig.await_state(&way.near, QpState::Error);
            rig.await_state(&way.far, QpState::Error);
            assert_eq!(contents(memory), [0; LEN]);
        }
    }
}

/// A good key is not enough. Soft-RoCE calls the request invalid.
fn a_qp_without_remote_access_refuses(rig: &mut Rig, kind: QpType) {
    let (way, sink) = (Way::unconnected(rig, kind), rig.b.blank(8));
    bring_up(&way.near, kind, Route::new(&rig.a, &rig.b, &way.far), PATIENT);
    bring_up(&way.far, way.far_type, Route::new(&rig.b, &rig.a, &way.near), PATIENT);
    let writable = register(&rig.b, sink, Rights::WRITABLE);
    way.post(&mut rig.a, 1, Write, 8, writable.remote());
    let status = rig.at_a(1)[0].status;
    assert!([Status::REMOTE_ACCESS, Status::REMOTE_INVALID_REQUEST].contains(&status), "{status}");
    assert_eq!(contents(sink), [0; 8]);
}

/// The new key shows the new contents, and the old one nothing.
fn memory_that_is_registered_again_has_a_new_key(rig: &mut Rig, kind: QpType) {
    let (way, memory) = (Way::new(rig, kind), rig.b.blank(64));
    let generations = [1, 2].map(|id| {
        // SAFETY: the span is 64 bytes of an arena, and no peer has rights to it now.
        unsafe { memory.start.copy_from_nonoverlapping(payload(id, 64).as_ptr(), 64) };
        let readable = register(&rig.b, memory, Rights::READABLE);
        let sink = way.post(&mut rig.a, id, Read, 64, readable.remote());
        assert_eq!(outcomes(&rig.at_a(1)), all([id], Status::SUCCESS));
        assert_eq!(contents(sink), payload(id, 64));
        readable.remote()
    });
    let _current = register(&rig.b, memory, Rights::READABLE);
    let sink = way.post(&mut rig.a, 3, Read, 64, generations[0]);
    assert_eq!(outcomes(&rig.at_a(1)), all([3], Status::REMOTE_ACCESS));
    assert_eq!(contents(sink), [0; 64]);
}

/// WRITEs that race it land before it returns, or fail.
fn nothing_changes_once_deregistration_returns(rig: &mut Rig, kind: QpType) {
    const LEN: usize = 50_000;
    let (way, sink) = (Way::new(rig, kind), rig.b.blank(LEN));
    let writable = register(&rig.b, sink, Rights::WRITABLE);
    let remote = writable.remote();
    way.post(&mut rig.a, 0, Write, LEN, remote);
    assert_eq!(outcomes(&rig.at_a(1)), all([0], Status::SUCCESS));
    for id in 1..=12 {
        way.post(&mut rig.a, id, Write, LEN, remote);
    }
    drop(writable);
    let on_return = contents(sink);
    way.post(&mut rig.a, 13, Write, LEN, remote);
    let failure = rig.at_a(13).into_iter().find(|each| each.status != Status::SUCCESS);
    assert_eq!(failure.map(|each| each.status), Some(Status::REMOTE_ACCESS));
    assert!(contents(sink) == on_return);
}

/// A READ whose peer is not ready is outstanding until the flush, and is never tried after it.
fn err_flushes_a_read_and_leaves_its_sink_alone(rig: &mut Rig, kind: QpType) {
    let (way, source) = (Way::unconnected(rig, kind), rig.b.message(7, 64).span);
    let for_long = Retries { timeout: AckTimeout(20), ..PATIENT };
    bring_up(&way.near, kind, Route::new(&rig.a, &rig.b, &way.far), for_long);
    let init = QpAttributes { remote_access: Some(true), ..QpAttributes::init_connected() };
    way.far.modify(&init).unwrap();
    let readable = register(&rig.b, source, Rights::READABLE);
    let sink = way.post(&mut rig.a, 1, Read, 64, readable.remote());
    rig.expect_silence();
    set_state(&way.near, QpState::Error);
    assert_eq!(outcomes(&rig.at_a(1)), all([1], Status::FLUSHED));
    way.far.modify(&Route::new(&rig.b, &rig.a, &way.near).ready_to_receive(way.far_type)).unwrap();
    rig.expect_silence();
    assert_eq!(contents(sink), [0; 64]);
}
