//! Ordinary shared receive queues. No test depends on which buffer a message takes.

use std::collections::BTreeSet;

use verbline_transport::device::*;

use super::end::{DEPTH, Qp, Srq, payload};
use super::rig::{PATIENT, Rig, all, outcomes, set_state};

const SRQ_CONTEXT: EventContext = EventContext(0xfeed_0000_0000_0001);

/// A connected pair whose `b` end receives through `srq`.
fn pair_on(rig: &Rig, srq: &Srq, context: EventContext) -> (Qp, Qp) {
    let (a, b) = (rig.a.rc_qp(), rig.b.qp(QpType::Rc, Receives::Shared(srq.clone()), context));
    rig.connect(&a, &b, PATIENT);
    (a, b)
}

/// Each buffer is used once, by whichever QP needs it, and the completion names that QP. Order
/// holds within each QP.
pub fn qps_share_the_buffers_and_completions_name_the_qp(rig: &mut Rig) {
    let srq = rig.b.srq(SRQ_CONTEXT);
    assert_eq!(srq.number(), None);
    let pairs = [0, 1, 2].map(|index| pair_on(rig, &srq, EventContext(index)));
    rig.b.receive_shared(&srq, 0..12, 6000).unwrap();
    (0..12).for_each(|id| rig.a.send(&pairs[id as usize % 3].0, id, 6000));
    let arrived = rig.at_b(12);
    let used: BTreeSet<_> = arrived.iter().map(|completion| completion.wr_id.0).collect();
    assert_eq!(used, (0..12).collect());
    for (first, (_, b)) in (0..).zip(&pairs) {
        let own = arrived.iter().filter(|completion| completion.qp == b.number());
        let messages: Vec<_> = own.map(|completion| rig.b.received(completion)).collect();
        assert!(messages == [0, 3, 6, 9].map(|step| payload(first + step, 6000)), "QP {first}");
    }
}

/// An SRQ holds at least what was asked for, rounded up at most to the next power of two, and
/// then gives ENOMEM.
pub fn a_full_srq_refuses_the_next_buffer(rig: &mut Rig) {
    let srq = rig.b.srq(SRQ_CONTEXT);
    let error = rig.b.receive_shared(&srq, 0..=2 * u64::from(DEPTH), 8).unwrap_err();
    assert!(error.posted >= DEPTH as usize, "only {} were posted", error.posted);
    assert_eq!(error.cause.errno(), libc::ENOMEM);
}

/// An empty SRQ makes the sender wait, as an empty private queue does.
pub fn an_empty_srq_makes_the_sender_wait(rig: &mut Rig) {
    let srq = rig.b.srq(SRQ_CONTEXT);
    let (a, _b) = pair_on(rig, &srq, EventContext(1));
    rig.a.send(&a, 1, 8);
    rig.expect_silence();
    rig.b.receive_shared(&srq, [10], 8).unwrap();
    assert_eq!(outcomes(&rig.at_b(1)), all([10], Status::SUCCESS));
    assert_eq!(outcomes(&rig.at_a(1)), all([1], Status::SUCCESS));
}

/// A QP's failure flushes none of the receives that wait in its SRQ: another QP can use them all.
pub fn a_failed_qp_leaves_the_buffers_to_the_others(rig: &mut Rig) {
    let srq = rig.b.srq(SRQ_CONTEXT);
    let (_peer, failed) = pair_on(rig, &srq, EventContext(1));
    let (a, _b) = pair_on(rig, &srq, EventContext(2));
    rig.b.receive_shared(&srq, 10..13, 8).unwrap();
    set_state(&failed, QpState::Error);
    rig.await_event(EventKind::LastWqeReached, EventContext(1));
    drop(failed);
    rig.expect_silence();

    (0..3).for_each(|id| rig.a.send(&a, id, 8));
    let mut arrived = rig.at_b(3);
    arrived.sort_by_key(|completion| completion.wr_id.0);
    assert_eq!(outcomes(&arrived), all(10..13, Status::SUCCESS));
}

/// A QP on an SRQ that is set to ERR raises LAST_WQE_REACHED with all 64 bits of its context:
/// once on hardware, and possibly again on Soft-RoCE. A QP with a queue of its own does not.
pub fn err_raises_last_wqe_reached_with_the_context(rig: &mut Rig) {
    let srq = rig.b.srq(SRQ_CONTEXT);
    let context = EventContext(0x8765_4321_0fed_cba9);
    let (private, shared) = pair_on(rig, &srq, context);
    let _bystanders = pair_on(rig, &srq, EventContext(2));
    set_state(&private, QpState::Error);
    set_state(&shared, QpState::Error);
    rig.await_event(EventKind::LastWqeReached, context);
    rig.linger();
    let mut raised = rig.events.iter().filter(|event| event.kind == EventKind::LastWqeReached);
    assert!(raised.all(|event| event.context == Some(context)), "{:?}", rig.events);
}

/// A QP that fails by itself raises LAST_WQE_REACHED too, and returns only the buffer it took.
pub fn a_qp_that_fails_by_itself_raises_last_wqe_reached(rig: &mut Rig) {
    let srq = rig.b.srq(SRQ_CONTEXT);
    let (a, b) = pair_on(rig, &srq, EventContext(1));
    rig.b.receive_shared(&srq, 10..13, 8).unwrap();
    rig.a.send(&a, 1, 9);
    rig.await_event(EventKind::LastWqeReached, EventContext(1));
    let taken = rig.at_b(1)[0];
    assert!([Status::LOCAL_LENGTH, Status::LOCAL_QP_OPERATION].contains(&taken.status));
    assert_eq!(taken.qp, b.number());
    rig.b.buffer(&taken);
    assert_ne!(rig.at_a(1)[0].status, Status::SUCCESS);
    rig.expect_silence();
}

/// The limit raises one event when fewer receives than that remain, and then has to be armed
/// again.
pub fn the_limit_fires_once_when_it_is_crossed(rig: &mut Rig) {
    let srq = rig.b.srq(SRQ_CONTEXT);
    let (a, _b) = pair_on(rig, &srq, EventContext(1));
    let consume = |rig: &mut Rig, count: usize, events: usize| {
        (0..count).for_each(|_| rig.a.send(&a, 0, 8));
        rig.at_b(count);
        let raised = |rig: &Rig| rig.count_events(EventKind::SrqLimitReached, SRQ_CONTEXT);
        rig.until("the limit event", |rig| raised(rig) >= events);
        rig.linger();
        assert_eq!(raised(rig), events);
    };
    rig.b.receive_shared(&srq, 0..8, 8).unwrap();
    srq.arm_limit(4).unwrap();
    consume(rig, 4, 0);
    consume(rig, 1, 1);
    consume(rig, 1, 1);
    srq.arm_limit(2).unwrap();
    consume(rig, 1, 2);
}
