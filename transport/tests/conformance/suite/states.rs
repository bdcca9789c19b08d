//! QP states and attribute masks.

use verbline_transport::device::*;

use super::end::{DEPTH, Qp, payload};
use super::rig::{PATIENT, PSN, RNR_TIMER, Rig, Route, all, bring_up, outcomes, set_state};

/// Checks that a change fails with EINVAL and leaves the state as it was.
#[track_caller]
pub fn refused(qp: &Qp, attributes: QpAttributes) {
    let before = qp.state().unwrap();
    let error = qp.modify(&attributes).expect_err("the change was accepted");
    assert_eq!(error.errno(), libc::EINVAL, "{error}");
    assert_eq!(qp.state().unwrap(), before);
}

#[track_caller]
pub fn accepted(qp: &Qp, attributes: QpAttributes) {
    qp.modify(&attributes).unwrap();
    assert_eq!(qp.state().unwrap(), attributes.state);
}

/// Each step from RESET to RTS has required attributes, and lacking any one fails the call.
pub fn a_change_that_lacks_an_attribute_is_refused(rig: &mut Rig) {
    let (qp, peer) = (rig.a.rc_qp(), rig.b.rc_qp());
    let init = QpAttributes::init_connected();
    refused(&qp, QpAttributes { pkey_index: None, ..init });
    refused(&qp, QpAttributes { port: None, ..init });
    refused(&qp, QpAttributes { remote_access: None, ..init });
    accepted(&qp, init);

    let rtr = Route::new(&rig.a, &rig.b, &peer).ready_to_receive(QpType::Rc);
    refused(&qp, QpAttributes { path: None, ..rtr });
    refused(&qp, QpAttributes { path_mtu: None, ..rtr });
    refused(&qp, QpAttributes { dest_qp: None, ..rtr });
    refused(&qp, QpAttributes { rq_psn: None, ..rtr });
    refused(&qp, QpAttributes { max_dest_rd_atomic: None, ..rtr });
    refused(&qp, QpAttributes { min_rnr_timer: None, ..rtr });
    accepted(&qp, rtr);

    let rts = QpAttributes::ready_to_send(QpType::Rc, PSN, PATIENT);
    refused(&qp, QpAttributes { sq_psn: None, ..rts });
    refused(&qp, QpAttributes { timeout: None, ..rts });
    refused(&qp, QpAttributes { retry_count: None, ..rts });
    refused(&qp, QpAttributes { rnr_retry: None, ..rts });
    refused(&qp, QpAttributes { max_rd_atomic: None, ..rts });
    accepted(&qp, rts);
}

/// An attribute that is neither required nor optional fails the call. In RTS the RNR timer can
/// still be changed, but not the timeout or the retry counts.
pub fn a_change_with_a_surplus_attribute_is_refused(rig: &mut Rig) {
    let fresh = rig.a.rc_qp();
    refused(&fresh, QpAttributes { qkey: Some(QKey(1)), ..QpAttributes::init_connected() });
    refused(&fresh, QpAttributes { sq_psn: Some(PSN), ..QpAttributes::init_connected() });

    let (qp, _peer) = rig.rc_pair(PATIENT);
    let rts = QpAttributes::to(QpState::Rts);
    refused(&qp, QpAttributes { timeout: Some(AckTimeout(8)), ..rts });
    refused(&qp, QpAttributes { retry_count: Some(1), ..rts });
    refused(&qp, QpAttributes { pkey_index: Some(0), ..QpAttributes::to(QpState::Error) });
    accepted(&qp, QpAttributes { min_rnr_timer: Some(RNR_TIMER), ..rts });
}

/// A UD QP takes a Q_Key instead of access flags, no path, and nothing but a PSN for RTS.
pub fn a_datagram_qp_has_masks_of_its_own(rig: &mut Rig) {
    let qp = rig.a.qp(QpType::Ud, Receives::Private(DEPTH), EventContext(0));
    refused(&qp, QpAttributes::init_connected());
    accepted(&qp, QpAttributes::init_datagram(QKey(1)));
    refused(&qp, Route::new(&rig.a, &rig.a, &qp).ready_to_receive(QpType::Rc));
    accepted(&qp, QpAttributes::to(QpState::Rtr));
    refused(&qp, QpAttributes::ready_to_send(QpType::Rc, PSN, PATIENT));
    accepted(&qp, QpAttributes::ready_to_send(QpType::Ud, PSN, PATIENT));
}

/// No step can be skipped, RESET cannot go to ERR, and ERR leads only to ERR or RESET.
pub fn illegal_transitions_are_refused(rig: &mut Rig) {
    let (qp, peer) = (rig.a.rc_qp(), rig.b.rc_qp());
    let rtr = Route::new(&rig.a, &rig.b, &peer).ready_to_receive(QpType::Rc);
    let rts = QpAttributes::ready_to_send(QpType::Rc, PSN, PATIENT);
    assert_eq!(qp.state().unwrap(), QpState::Reset);
    refused(&qp, QpAttributes::to(QpState::Error));
    refused(&qp, rtr);
    accepted(&qp, QpAttributes::init_connected());
    refused(&qp, rts);
    accepted(&qp, QpAttributes::to(QpState::Error));
    for onward in [QpAttributes::init_connected(), rtr, rts] {
        refused(&qp, onward);
    }
    accepted(&qp, QpAttributes::to(QpState::Error));
    accepted(&qp, QpAttributes::to(QpState::Reset));
}

/// A send before RTS fails: with ENOMEM on mlx5 and EINVAL on Soft-RoCE.
pub fn a_send_before_rts_is_refused(rig: &mut Rig) {
    let qp = rig.a.rc_qp();
    accepted(&qp, QpAttributes::init_connected());
    let request = rig.a.message(1, 8);
    let error = rig.a.post(&qp, &[request]).unwrap_err();
    assert!([libc::EINVAL, libc::ENOMEM].contains(&error.cause.errno()), "{error}");
}

/// Receives can be posted from INIT on, and are filled from RTR on.
pub fn a_receive_posted_in_init_is_filled_in_rtr(rig: &mut Rig) {
    let (a, b) = (rig.a.rc_qp(), rig.b.rc_qp());
    accepted(&b, QpAttributes::init_connected());
    rig.b.receive(&b, [7], 64).unwrap();
    accepted(&b, Route::new(&rig.b, &rig.a, &a).ready_to_receive(QpType::Rc));
    bring_up(&a, QpType::Rc, Route::new(&rig.a, &rig.b, &b), PATIENT);
    rig.a.send(&a, 1, 64);
    let arrived = rig.at_b(1);
    assert_eq!(rig.b.received(&arrived[0]), payload(1, 64));
    assert_eq!(outcomes(&rig.at_a(1)), all([1], Status::SUCCESS));
}

/// RESET discards outstanding requests without completions, and the QP can be connected anew.
pub fn reset_discards_requests_and_the_qp_works_again(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(PATIENT);
    rig.b.receive(&b, [10, 11], 64).unwrap();
    rig.a.send(&a, 1, 8);
    rig.at_a(1);
    rig.at_b(1);
    set_state(&a, QpState::Reset);
    set_state(&b, QpState::Reset);
    rig.expect_silence();

    rig.connect(&a, &b, PATIENT);
    rig.b.receive(&b, [12], 64).unwrap();
    rig.a.send(&a, 2, 8);
    assert_eq!(outcomes(&rig.at_b(1)), all([12], Status::SUCCESS));
    assert_eq!(outcomes(&rig.at_a(1)), all([2], Status::SUCCESS));
}

/// A failed QP can be reset and connected anew at once, and its old failure stays behind.
pub fn a_failed_qp_works_again_after_reset(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(PATIENT);
    for qp in [&a, &b] {
        set_state(qp, QpState::Error);
        set_state(qp, QpState::Reset);
    }
    rig.connect(&a, &b, PATIENT);
    rig.b.receive(&b, [10], 8).unwrap();
    rig.a.send(&a, 1, 8);
    assert_eq!(outcomes(&rig.at_a(1)), all([1], Status::SUCCESS));
    assert_eq!([a.state().unwrap(), b.state().unwrap()], [QpState::Rts; 2]);
}

/// A queue beyond the device's stated limits is not made.
pub fn queues_beyond_the_stated_limits_are_refused(rig: &mut Rig) {
    let info = rig.a.device.info();
    let context = EventContext(0);
    let entries = info.max_cq_entries.saturating_add(1);
    assert!(rig.a.device.create_cq(&CqSpec { entries, send_memory: 0, context }).is_err());
    let depth = info.max_srq_depth.saturating_add(1);
    assert!(rig.a.factory.create_srq(&SrqSpec { depth, xrc: false, context }).is_err());
    let send_depth = info.max_qp_depth.saturating_add(1);
    let receives = Receives::Private(1);
    let spec = QpSpec { qp_type: QpType::Rc, send_depth, receives, max_inline: 0, context };
    assert!(rig.a.factory.create_qp(&spec).is_err());
}
