//! XRC: one send QP that reaches every SRQ of a domain by number.

use verbline_transport::device::*;

use super::end::{DEPTH, End, Qp, Srq, payload};
use super::rig::{HASTY, PATIENT, PSN, Rig, Route, all, bring_up, outcomes, set_state};
use super::states::{accepted, refused};

const RECEIVER: EventContext = EventContext(0xabcd_0000_0000_0002);
const SRQ: EventContext = EventContext(3);

fn unconnected(rig: &Rig) -> (Qp, Qp) {
    assert!(rig.a.device.info().xrc, "the device has no XRC");
    let sender = rig.a.qp(QpType::XrcSend, Receives::None, EventContext(1));
    (sender, rig.b.device.create_xrc_recv_qp(RECEIVER).unwrap())
}

/// A send QP at `a`, connected to a receive QP on the device of `b`.
fn connection(rig: &Rig, retries: Retries) -> (Qp, Qp) {
    let (sender, receiver) = unconnected(rig);
    bring_up(&sender, QpType::XrcSend, Route::new(&rig.a, &rig.b, &receiver), retries);
    bring_up(&receiver, QpType::XrcRecv, Route::new(&rig.b, &rig.a, &sender), retries);
    (sender, receiver)
}

fn numbered_srq(end: &End) -> (Srq, Target) {
    let spec = SrqSpec { depth: DEPTH, xrc: true, context: SRQ };
    let srq = end.factory.create_srq(&spec).unwrap();
    let target = Target::Srq(srq.number().expect("an XRC SRQ has a number"));
    (srq, target)
}

/// Adds a second CQ on the receiving device, as `others[0]`, with an SRQ.
fn second_worker(rig: &mut Rig) -> (Srq, Target) {
    rig.others.push(End::new(rig.b.device.clone(), 256));
    numbered_srq(&rig.others[0])
}

/// The send QP takes no responder attributes and the receive QP no requester's, so RC's masks
/// fail on each.
pub fn each_type_has_masks_of_its_own(rig: &mut Rig) {
    let (sender, receiver) = unconnected(rig);
    let outward = Route::new(&rig.a, &rig.b, &receiver);
    accepted(&sender, QpAttributes::init_connected());
    refused(&sender, outward.ready_to_receive(QpType::Rc));
    accepted(&sender, outward.ready_to_receive(QpType::XrcSend));
    refused(&sender, QpAttributes::ready_to_send(QpType::XrcRecv, PSN, PATIENT));
    accepted(&sender, QpAttributes::ready_to_send(QpType::XrcSend, PSN, PATIENT));

    let back = Route::new(&rig.b, &rig.a, &sender);
    accepted(&receiver, QpAttributes::init_connected());
    refused(&receiver, back.ready_to_receive(QpType::XrcSend));
    accepted(&receiver, back.ready_to_receive(QpType::XrcRecv));
    refused(&receiver, QpAttributes::ready_to_send(QpType::Rc, PSN, PATIENT));
    accepted(&receiver, QpAttributes::ready_to_send(QpType::XrcRecv, PSN, PATIENT));
}

/// A send goes to the SRQ whose number it carries, and the completion names the receive QP.
pub fn a_send_reaches_the_srq_that_it_names(rig: &mut Rig) {
    let (sender, receiver) = connection(rig, PATIENT);
    let srqs = [(); 3].map(|()| numbered_srq(&rig.b));
    for (id, (srq, _)) in (0..).zip(&srqs) {
        rig.b.receive_shared(srq, [id], 5000).unwrap();
    }
    for id in [2, 0, 1] {
        rig.a.send_to(&sender, srqs[id as usize].1, id, 5000);
        let arrived = rig.at_b(1)[0];
        assert_eq!((arrived.wr_id, arrived.qp), (WrId(id), receiver.number()));
        assert_eq!(rig.b.received(&arrived), payload(id, 5000));
    }
    let sent = rig.at_a(3);
    assert_eq!(outcomes(&sent), all([2, 0, 1], Status::SUCCESS));
    assert!(sent.iter().all(|completion| completion.qp == sender.number()));
}

/// An XRC SRQ's events carry its context, although libibverbs does not store it.
pub fn an_event_of_an_srq_carries_its_context(rig: &mut Rig) {
    let (sender, _receiver) = connection(rig, PATIENT);
    let (srq, target) = numbered_srq(&rig.b);
    rig.b.receive_shared(&srq, 0..2, 8).unwrap();
    srq.arm_limit(2).unwrap();
    rig.a.send_to(&sender, target, 0, 8);
    rig.at_b(1);
    rig.await_event(EventKind::SrqLimitReached, SRQ);
}

/// A receive completes on its SRQ's own CQ, in the order sent to that SRQ. The sends complete in
/// the order posted, whichever SRQ they went to.
pub fn receives_complete_in_order_on_the_cq_of_their_srq(rig: &mut Rig) {
    let (sender, _receiver) = connection(rig, PATIENT);
    let ((even, to_even), (odd, to_odd)) = (numbered_srq(&rig.b), second_worker(rig));
    let len = |id: u64| [8, 9000, 300][id as usize % 3];
    rig.b.receive_shared(&even, 0..12, 9000).unwrap();
    rig.others[0].receive_shared(&odd, 0..12, 9000).unwrap();
    (0..24).for_each(|id| rig.a.send_to(&sender, [to_even, to_odd][id as usize % 2], id, len(id)));
    assert_eq!(outcomes(&rig.at_a(24)), all(0..24, Status::SUCCESS));
    rig.until("every receive", |rig| {
        rig.b.completions.len() == 12 && rig.others[0].completions.len() == 12
    });
    for (first, end) in [(0, &rig.b), (1, &rig.others[0])] {
        for (completion, id) in end.completions.iter().zip((first..).step_by(2)) {
            assert!(end.received(completion) == payload(id, len(id)), "message {id}");
        }
    }
}

/// Every receive QP of a domain delivers to the same SRQ, and the completion says which did.
pub fn several_connections_feed_one_srq(rig: &mut Rig) {
    let (srq, target) = numbered_srq(&rig.b);
    let connections = [(); 3].map(|()| connection(rig, PATIENT));
    rig.b.receive_shared(&srq, 0..3, 8).unwrap();
    (0..).zip(&connections).for_each(|(id, (sender, _))| rig.a.send_to(sender, target, id, 8));
    let arrived = rig.at_b(3);
    for (id, (_, receiver)) in (0..).zip(&connections) {
        let own = arrived.iter().find(|completion| completion.qp == receiver.number());
        assert_eq!(rig.b.received(own.unwrap()), payload(id, 8));
    }
}

/// A send to an SRQ that is gone fails both QPs: the sender with an invalid request, the receiver
/// with QP_ACCESS_ERR. Later sends are flushed, whichever SRQ they name.
pub fn a_vanished_srq_fails_both_qps(rig: &mut Rig) {
    let (sender, receiver) = connection(rig, PATIENT);
    let ((alive, to_alive), (doomed, to_doomed)) = (numbered_srq(&rig.b), second_worker(rig));
    rig.b.receive_shared(&alive, [10], 8).unwrap();
    rig.others[0].receive_shared(&doomed, [11], 8).unwrap();
    rig.a.send_to(&sender, to_doomed, 1, 8);
    assert_eq!(outcomes(&rig.at_a(1)), all([1], Status::SUCCESS));
    rig.until("the receive", |rig| rig.others[0].completions.len() == 1);

    drop(doomed);
    rig.a.send_to(&sender, to_doomed, 2, 8);
    assert_eq!(outcomes(&rig.at_a(1)), all([2], Status::REMOTE_INVALID_REQUEST));
    rig.await_event(EventKind::QpAccessError, RECEIVER);
    rig.await_state(&sender, QpState::Error);
    rig.await_state(&receiver, QpState::Error);
    rig.a.send_to(&sender, to_alive, 3, 8);
    assert_eq!(outcomes(&rig.at_a(1)), all([3], Status::FLUSHED));
    rig.expect_silence();
}

/// It makes no difference that the SRQ was gone before the connection first named it.
pub fn an_srq_that_was_never_reached_fails_both_qps_too(rig: &mut Rig) {
    let (sender, receiver) = connection(rig, PATIENT);
    let (_, target) = numbered_srq(&rig.b);
    rig.a.send_to(&sender, target, 1, 8);
    assert_eq!(outcomes(&rig.at_a(1)), all([1], Status::REMOTE_INVALID_REQUEST));
    rig.await_event(EventKind::QpAccessError, RECEIVER);
    rig.await_state(&receiver, QpState::Error);
}

/// An empty SRQ makes the sender wait. A later send to another SRQ waits behind it on hardware
/// and may be delivered first by the software device, but it never completes first.
pub fn an_empty_srq_holds_back_later_completions(rig: &mut Rig) {
    let (sender, _receiver) = connection(rig, PATIENT);
    let ((empty, to_empty), (ready, to_ready)) = (numbered_srq(&rig.b), second_worker(rig));
    rig.others[0].receive_shared(&ready, [11], 8).unwrap();
    rig.a.send_to(&sender, to_empty, 1, 8);
    rig.a.send_to(&sender, to_ready, 2, 8);
    rig.expect_silence();
    rig.b.receive_shared(&empty, [10], 8).unwrap();
    assert_eq!(outcomes(&rig.at_a(2)), all([1, 2], Status::SUCCESS));
    assert_eq!(outcomes(&rig.at_b(1)), all([10], Status::SUCCESS));
    rig.until("the other receive", |rig| !rig.others[0].completions.is_empty());
    assert_eq!(outcomes(&rig.others[0].completions), all([11], Status::SUCCESS));
}

/// With fewer than seven RNR retries an empty SRQ fails the send QP, and only that.
pub fn an_empty_srq_exhausts_finite_retries(rig: &mut Rig) {
    let (sender, receiver) = connection(rig, Retries { rnr_count: 2, ..PATIENT });
    let (_srq, target) = numbered_srq(&rig.b);
    rig.a.send_to(&sender, target, 1, 8);
    assert_eq!(outcomes(&rig.at_a(1)), all([1], Status::RNR_RETRY_EXCEEDED));
    rig.await_state(&sender, QpState::Error);
    assert_eq!(receiver.state().unwrap(), QpState::Rts);
}

/// Without its receive QP a sender runs out of retries, although the SRQ lives and keeps its
/// buffers.
pub fn a_destroyed_receive_qp_exhausts_the_retries(rig: &mut Rig) {
    let (sender, receiver) = connection(rig, HASTY);
    let (srq, target) = numbered_srq(&rig.b);
    rig.b.receive_shared(&srq, [10], 8).unwrap();
    drop(receiver);
    rig.a.send_to(&sender, target, 1, 8);
    assert_eq!(outcomes(&rig.at_a(1)), all([1], Status::RETRY_EXCEEDED));
    rig.expect_silence();
}

/// In ERR a send QP flushes its sends in the order posted, across SRQs, and then the marker.
pub fn err_flushes_the_sends_to_every_srq_in_order(rig: &mut Rig) {
    let (sender, _receiver) = connection(rig, PATIENT);
    let srqs = [numbered_srq(&rig.b), second_worker(rig)];
    let list = [0, 1, 2, 3].map(|id| SendRequest {
        target: srqs[id as usize % 2].1,
        signalled: false,
        ..rig.a.message(id, 8)
    });
    rig.a.post(&sender, &list).unwrap();
    set_state(&sender, QpState::Error);
    rig.a.send_to(&sender, srqs[0].1, 4, 0);
    assert_eq!(outcomes(&rig.at_a(5)), all(0..5, Status::FLUSHED));
}

/// A send completes whether or not its receiver is polled, and from then on it is the receiver's.
pub fn a_completed_send_arrives_whatever_becomes_of_its_sender(rig: &mut Rig) {
    let endings: [fn(&mut Rig, Qp); 3] = [
        |rig, sender| {
            set_state(&sender, QpState::Error);
            rig.a.poll().unwrap();
        },
        |rig, sender| {
            drop(sender);
            rig.a.poll().unwrap();
        },
        |rig, sender| {
            drop(sender);
            rig.a = End::new(rig.a.device.clone(), 16);
        },
    ];
    let (srq, target) = numbered_srq(&rig.b);
    for end_sender in endings {
        let (sender, _receiver) = connection(rig, PATIENT);
        rig.b.receive_shared(&srq, 0..2, 5000).unwrap();
        rig.b.polled = false;
        rig.a.send_to(&sender, target, 1, 8);
        rig.a.send_to(&sender, target, 2, 5000);
        assert_eq!(outcomes(&rig.at_a(2)), all([1, 2], Status::SUCCESS));
        end_sender(rig, sender);
        rig.b.polled = true;
        let arrived = rig.at_b(2);
        assert_eq!(rig.b.received(&arrived[0]), payload(1, 8));
        assert_eq!(rig.b.received(&arrived[1]), payload(2, 5000));
    }
}

/// An SRQ takes as many messages as it has buffers without being polled, and the QP goes on
/// serving other SRQs. These are more than a shared-memory link holds.
pub fn a_long_backlog_for_an_unpolled_cq_holds_up_no_other(rig: &mut Rig) {
    const ROUNDS: u64 = 24;
    const BURST: u64 = 25;
    const BACKLOG: u64 = ROUNDS * BURST;
    let (sender, _receiver) = connection(rig, PATIENT);
    let spec = SrqSpec { depth: BACKLOG as u32, xrc: true, context: SRQ };
    let idle = rig.b.factory.create_srq(&spec).unwrap();
    let to_idle = Target::Srq(idle.number().unwrap());
    let (busy, to_busy) = second_worker(rig);
    rig.b.receive_shared(&idle, 0..BACKLOG, 8).unwrap();
    rig.others[0].receive_shared(&busy, 0..ROUNDS, 8).unwrap();
    rig.b.polled = false;
    for round in 0..ROUNDS {
        let burst = round * BURST..(round + 1) * BURST;
        burst.clone().for_each(|id| rig.a.send_to(&sender, to_idle, id, 8));
        rig.a.send_to(&sender, to_busy, BACKLOG, 8);
        rig.until("the other receive", |rig| rig.others[0].completions.len() as u64 > round);
        let sent = rig.at_a(BURST as usize + 1);
        assert_eq!(outcomes(&sent), all(burst.chain([BACKLOG]), Status::SUCCESS));
    }
    rig.b.polled = true;
    for (completion, id) in rig.at_b(BACKLOG as usize).iter().zip(0..) {
        assert_eq!(rig.b.received(completion), payload(id, 8), "message {id}");
    }
    rig.expect_silence();
}
