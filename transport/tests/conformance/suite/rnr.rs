//! Sending to a receiver that has no buffer.

use verbline_transport::device::*;

use super::end::payload;
use super::rig::{PATIENT, Rig, all, outcomes};

/// With fewer than seven RNR retries the send fails and takes the sender to ERR. The receiver
/// stays in RTS, and never gets the message.
pub fn finite_retries_fail_only_the_sender(rig: &mut Rig) {
    for rnr_count in [0, 3] {
        let (a, b) = rig.rc_pair(Retries { rnr_count, ..PATIENT });
        let list = [rig.a.message(1, 8), rig.a.message(2, 8)];
        rig.a.post(&a, &list).unwrap();
        let expected = [(1, Status::RNR_RETRY_EXCEEDED), (2, Status::FLUSHED)];
        assert_eq!(outcomes(&rig.at_a(2)), expected);
        rig.await_state(&a, QpState::Error);
        rig.linger();
        rig.b.receive(&b, [10], 8).unwrap();
        rig.expect_silence();
        assert_eq!(b.state().unwrap(), QpState::Rts);
    }
}

/// Seven RNR retries means for ever. Each message is delivered once, in order, as buffers come.
pub fn infinite_retries_deliver_as_buffers_come(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(PATIENT);
    let sizes = [8, 10_000, 100];
    (0..).zip(sizes).for_each(|(id, len)| rig.a.send(&a, id, len));
    for (id, len) in (0..).zip(sizes) {
        rig.expect_silence();
        rig.b.receive(&b, [id], len).unwrap();
        let arrived = rig.at_b(1);
        assert_eq!(rig.b.received(&arrived[0]), payload(id, len));
        assert_eq!(outcomes(&rig.at_a(1)), all([id], Status::SUCCESS));
    }
}

/// A QP that waits for a buffer does not hold up another between the same two CQs.
pub fn a_waiting_qp_does_not_hold_up_its_neighbour(rig: &mut Rig) {
    let (stalled, starved) = rig.rc_pair(PATIENT);
    let (a, b) = rig.rc_pair(PATIENT);
    (100..108).for_each(|id| rig.a.send(&stalled, id, 20_000));
    for id in 0..20 {
        rig.b.receive(&b, [id], 20_000).unwrap();
        rig.a.send(&a, id, 20_000);
        assert_eq!(outcomes(&rig.at_b(1)), all([id], Status::SUCCESS));
        assert_eq!(outcomes(&rig.at_a(1)), all([id], Status::SUCCESS));
    }
    rig.b.receive(&starved, 100..108, 20_000).unwrap();
    for (completion, id) in rig.at_b(8).iter().zip(100..) {
        assert!(rig.b.received(completion) == payload(id, 20_000), "message {id}");
    }
    assert_eq!(outcomes(&rig.at_a(8)), all(100..108, Status::SUCCESS));
}
