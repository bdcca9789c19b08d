//! How RC QPs and CQs fail, and what comes back when they do.

use verbline_transport::device::*;

use super::end::{CQ_CONTEXT, End, Qp, payload};
use super::rig::{HASTY, PATIENT, PSN, Rig, Route, all, bring_up, outcomes, set_state};

/// In ERR every outstanding send is flushed in order, signalled or not, and names its QP.
pub fn err_flushes_unsignalled_sends_in_order(rig: &mut Rig) {
    let (a, _b) = rig.rc_pair(PATIENT);
    (1..=3).for_each(|id| rig.a.send_unsignalled(&a, id, 8));
    rig.a.send(&a, 4, 8);
    set_state(&a, QpState::Error);
    let flushed = rig.at_a(4);
    assert_eq!(outcomes(&flushed), all(1..=4, Status::FLUSHED));
    assert!(flushed.iter().all(|completion| completion.qp == a.number()));
    rig.expect_silence();
}

/// Unsignalled sends that were acknowledged stay silent when the QP fails later.
pub fn err_does_not_flush_what_was_acknowledged(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(PATIENT);
    rig.b.receive(&b, [10, 11], 8).unwrap();
    rig.a.send_unsignalled(&a, 1, 8);
    rig.a.send(&a, 2, 8);
    rig.a.send(&a, 3, 8);
    assert_eq!(outcomes(&rig.at_a(1)), all([2], Status::SUCCESS));
    set_state(&a, QpState::Error);
    assert_eq!(outcomes(&rig.at_a(1)), all([3], Status::FLUSHED));
}

/// In ERR the QP's own receives are flushed in order. Its peer is told nothing.
pub fn err_flushes_private_receives_in_order(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(PATIENT);
    rig.b.receive(&b, 10..15, 8).unwrap();
    set_state(&b, QpState::Error);
    let flushed = rig.at_b(5);
    assert_eq!(outcomes(&flushed), all(10..15, Status::FLUSHED));
    assert!(flushed.iter().all(|completion| completion.qp == b.number()));
    rig.expect_silence();
    assert_eq!(a.state().unwrap(), QpState::Rts);
}

/// A send posted in ERR is accepted, never sent, and flushed after everything older.
pub fn a_marker_posted_after_err_returns_last(rig: &mut Rig) {
    let (a, _b) = rig.rc_pair(PATIENT);
    (1..=3).for_each(|id| rig.a.send_unsignalled(&a, id, 8));
    set_state(&a, QpState::Error);
    let marker = SendRequest { span: Span::EMPTY, ..rig.a.message(4, 0) };
    rig.a.post(&a, &[marker]).unwrap();
    assert_eq!(outcomes(&rig.at_a(4)), all(1..=4, Status::FLUSHED));
    rig.expect_silence();
}

/// A receive posted in ERR is flushed: at once on hardware, and on Soft-RoCE when ERR is set
/// again.
pub fn a_receive_posted_after_err_is_flushed(rig: &mut Rig) {
    let (_a, b) = rig.rc_pair(PATIENT);
    set_state(&b, QpState::Error);
    rig.b.receive(&b, [10], 8).unwrap();
    set_state(&b, QpState::Error);
    assert_eq!(outcomes(&rig.at_b(1)), all([10], Status::FLUSHED));
}

/// Destroying a QP completes none of its outstanding requests.
pub fn destroying_a_qp_flushes_nothing(rig: &mut Rig) {
    let (a, _b) = rig.rc_pair(PATIENT);
    rig.a.receive(&a, [10], 8).unwrap();
    rig.a.send(&a, 1, 8);
    drop(a);
    rig.expect_silence();
}

/// Packets that reach a QP before RTR are dropped, and a retry delivers them once it is ready.
pub fn a_send_is_retried_until_the_receiver_reaches_rtr(rig: &mut Rig) {
    let (a, b) = (rig.a.rc_qp(), rig.b.rc_qp());
    let slow = Retries { timeout: AckTimeout(17), ..PATIENT };
    bring_up(&a, QpType::Rc, Route::new(&rig.a, &rig.b, &b), slow);
    b.modify(&QpAttributes::init_connected()).unwrap();
    rig.b.receive(&b, [10, 11], 64).unwrap();
    (1..=2).for_each(|id| rig.a.send(&a, id, 64));
    rig.expect_silence();

    b.modify(&Route::new(&rig.b, &rig.a, &a).ready_to_receive(QpType::Rc)).unwrap();
    for (completion, id) in rig.at_b(2).iter().zip(1..) {
        assert_eq!(rig.b.received(completion), payload(id, 64));
    }
    assert_eq!(outcomes(&rig.at_a(2)), all([1, 2], Status::SUCCESS));
}

/// Sends twice, and checks that the first send runs out of retries and takes the QP with it.
#[track_caller]
fn expect_retries_to_run_out(rig: &mut Rig, a: &Qp) {
    let list = [SendRequest { signalled: false, ..rig.a.message(1, 8) }, rig.a.message(2, 8)];
    rig.a.post(a, &list).unwrap();
    assert_eq!(outcomes(&rig.at_a(2)), [(1, Status::RETRY_EXCEEDED), (2, Status::FLUSHED)]);
    rig.await_state(a, QpState::Error);
}

/// A receiver that stays in INIT uses up the sender's retries, and none of its own buffers.
pub fn a_receiver_that_never_reaches_rtr_exhausts_the_retries(rig: &mut Rig) {
    let (a, b) = (rig.a.rc_qp(), rig.b.rc_qp());
    bring_up(&a, QpType::Rc, Route::new(&rig.a, &rig.b, &b), HASTY);
    b.modify(&QpAttributes::init_connected()).unwrap();
    rig.b.receive(&b, [10], 8).unwrap();
    expect_retries_to_run_out(rig, &a);
    rig.expect_silence();
}

/// A QP does not notice that its peer is gone until it sends. Then the oldest send carries the
/// cause, even if unsignalled, and the rest are flushed.
pub fn a_destroyed_peer_is_noticed_only_by_sending(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(HASTY);
    drop(b);
    rig.expect_silence();
    assert_eq!(a.state().unwrap(), QpState::Rts);
    expect_retries_to_run_out(rig, &a);
}

/// A QP in ERR answers nothing, so to its peer it is as good as gone.
pub fn a_peer_in_err_exhausts_the_retries(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(HASTY);
    set_state(&b, QpState::Error);
    expect_retries_to_run_out(rig, &a);
}

/// Packets from beyond the expected PSN are never delivered, and the sender runs out of retries.
pub fn a_sender_ahead_of_the_expected_psn_delivers_nothing(rig: &mut Rig) {
    let (a, b) = (rig.a.rc_qp(), rig.b.rc_qp());
    bring_up(&b, QpType::Rc, Route::new(&rig.b, &rig.a, &a), HASTY);
    a.modify(&QpAttributes::init_connected()).unwrap();
    a.modify(&Route::new(&rig.a, &rig.b, &b).ready_to_receive(QpType::Rc)).unwrap();
    let ahead = Psn::new(PSN.get() + 1000);
    a.modify(&QpAttributes::ready_to_send(QpType::Rc, ahead, HASTY)).unwrap();
    rig.b.receive(&b, [10, 11], 8).unwrap();
    expect_retries_to_run_out(rig, &a);
    rig.expect_silence();
}

/// A message longer than its buffer fails both QPs and writes nothing past the buffer. Hardware
/// reports a length error and an invalid request; Soft-RoCE an operation error at both ends.
pub fn an_oversized_message_fails_both_qps(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(PATIENT);
    rig.b.receive(&b, [10, 11], 100).unwrap();
    let list = [rig.a.message(1, 101), rig.a.message(2, 8)];
    rig.a.post(&a, &list).unwrap();
    let (sent, arrived) = (rig.at_a(2), rig.at_b(2));
    let variants = [
        (Status::REMOTE_INVALID_REQUEST, Status::LOCAL_LENGTH),
        (Status::REMOTE_OPERATION, Status::LOCAL_QP_OPERATION),
    ];
    let (at_sender, at_receiver) = (sent[0].status, arrived[0].status);
    assert!(variants.contains(&(at_sender, at_receiver)), "{at_sender:?}, {at_receiver:?}");
    assert_eq!(outcomes(&sent), [(1, at_sender), (2, Status::FLUSHED)]);
    assert_eq!(outcomes(&arrived), [(10, at_receiver), (11, Status::FLUSHED)]);
    rig.b.buffer(&arrived[0]);
    rig.await_state(&a, QpState::Error);
    rig.await_state(&b, QpState::Error);
}

/// A QP's failure leaves the others on both CQs working.
pub fn a_failed_qp_does_not_disturb_its_neighbours(rig: &mut Rig) {
    let (doomed, peer) = rig.rc_pair(HASTY);
    let (a, b) = rig.rc_pair(PATIENT);
    drop(peer);
    expect_retries_to_run_out(rig, &doomed);
    rig.b.receive(&b, [10], 8).unwrap();
    rig.a.send(&a, 3, 8);
    assert_eq!(outcomes(&rig.at_b(1)), all([10], Status::SUCCESS));
    assert_eq!(outcomes(&rig.at_a(1)), all([3], Status::SUCCESS));
}

/// A CQ that overruns raises CQ_ERR with its context. A device that makes its completions only
/// as they are polled cannot overrun, and must then deliver every one.
pub fn cq_overrun_is_never_silent(rig: &mut Rig) {
    rig.a = End::new(rig.a.device.clone(), 4);
    rig.a.polled = false;
    let (a, _b) = rig.rc_pair(PATIENT);
    (0..30).for_each(|id| rig.a.send(&a, id, 8));
    set_state(&a, QpState::Error);
    rig.linger();
    rig.until("CQ_ERR or every completion", |rig| {
        // Polling a ruined CQ may fail.
        let complete = rig.a.poll().is_ok() && rig.a.completions.len() == 30;
        complete || rig.count_events(EventKind::CqError, CQ_CONTEXT) > 0
    });
}
