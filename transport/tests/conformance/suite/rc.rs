//! Posting and delivery on healthy RC QPs.

use verbline_transport::device::*;

use super::end::{DEPTH, payload};
use super::rig::{PATIENT, Rig, Route, all, bring_up, outcomes};

/// Messages of any size arrive whole, in order, in the receives as they were posted. Each
/// completion names its local QP, and a receive's gives the length.
pub fn messages_arrive_whole_and_in_order(rig: &mut Rig) {
    let sizes = [1, 31, 32, 56, 57, 64, 1023, 4095, 4096, 4097, 65_536, 3, 300_000, 8];
    let (a, b) = rig.rc_pair(PATIENT);
    for (id, len) in (0..).zip(sizes) {
        rig.b.receive(&b, [id], len + id as usize % 2).unwrap();
        rig.a.send(&a, id, len);
    }
    let expected = all(0..sizes.len() as u64, Status::SUCCESS);
    let arrived = rig.at_b(sizes.len());
    assert_eq!(outcomes(&arrived), expected);
    for (completion, len) in arrived.iter().zip(sizes) {
        assert_eq!(completion.qp, b.number());
        assert!(rig.b.received(completion) == payload(completion.wr_id.0, len), "{len} bytes");
    }
    let sent = rig.at_a(sizes.len());
    assert_eq!(outcomes(&sent), expected);
    assert!(sent.iter().all(|completion| completion.qp == a.number()));
}

/// Both directions work at once, and slots are reused once their completions have been polled.
pub fn traffic_flows_both_ways_for_many_queue_lengths(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(PATIENT);
    const RECEIVE: u64 = 1 << 63;
    for round in 0..12 {
        let ids = round * 32..(round + 1) * 32;
        for (end, qp) in [(&mut rig.a, &a), (&mut rig.b, &b)] {
            end.receive(qp, ids.clone().map(|id| id | RECEIVE), 700).unwrap();
            ids.clone().for_each(|id| end.send(qp, id, 700));
        }
        for (completions, end) in [rig.at_a(64), rig.at_b(64)].iter().zip([&rig.a, &rig.b]) {
            let (arrived, sent): (Vec<Completion>, Vec<_>) =
                completions.iter().partition(|completion| completion.wr_id.0 >= RECEIVE);
            assert_eq!(outcomes(&sent), all(ids.clone(), Status::SUCCESS));
            for (completion, id) in arrived.iter().zip(ids.clone()) {
                assert_eq!(completion.wr_id, WrId(id | RECEIVE));
                assert_eq!(end.received(completion), payload(id, 700));
            }
        }
    }
}

/// Two QPs that share a CQ can be connected to each other.
pub fn qps_of_one_cq_can_talk_to_each_other(rig: &mut Rig) {
    let (from, to) = (rig.a.rc_qp(), rig.a.rc_qp());
    bring_up(&from, QpType::Rc, Route::new(&rig.a, &rig.a, &to), PATIENT);
    bring_up(&to, QpType::Rc, Route::new(&rig.a, &rig.a, &from), PATIENT);
    rig.a.receive(&to, [2], 100).unwrap();
    rig.a.send(&from, 1, 100);
    let mut both = rig.at_a(2);
    both.sort_by_key(|completion| completion.wr_id.0);
    assert_eq!(outcomes(&both), all([1, 2], Status::SUCCESS));
    assert_eq!(rig.a.received(&both[1]), payload(1, 100));
}

/// A send with no bytes consumes a receive, which may have none either.
pub fn an_empty_send_consumes_a_receive(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(PATIENT);
    rig.b.receive(&b, [10], 16).unwrap();
    rig.b.receive(&b, [11], 0).unwrap();
    let empty = [1, 2].map(|id| SendRequest { span: Span::EMPTY, ..rig.a.message(id, 0) });
    rig.a.post(&a, &empty).unwrap();
    let arrived = rig.at_b(2);
    assert_eq!(outcomes(&arrived), all([10, 11], Status::SUCCESS));
    assert_eq!([arrived[0].len, arrived[1].len], [0, 0]);
    assert_eq!(outcomes(&rig.at_a(2)), all([1, 2], Status::SUCCESS));
}

/// Inline data needs no key and is copied during the post, even if it cannot be delivered yet.
pub fn inline_data_is_copied_during_the_post(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(PATIENT);
    let len = a.max_inline();
    assert!(len > 0, "the device takes nothing inline");
    let mut bytes = payload(1, len as usize);
    let span = Span { start: bytes.as_mut_ptr(), len, key: LocalKey(0) };
    let request = SendRequest { span, inline: true, ..rig.a.message(1, 0) };
    rig.a.post(&a, &[request]).unwrap();
    bytes.fill(0);
    rig.expect_silence();
    rig.b.receive(&b, [10], len as usize).unwrap();
    let arrived = rig.at_b(1);
    assert_eq!(rig.b.received(&arrived[0]), payload(1, len as usize));
    assert_eq!(outcomes(&rig.at_a(1)), all([1], Status::SUCCESS));
}

/// A successful send completes only if it was signalled.
pub fn only_signalled_sends_complete(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(PATIENT);
    rig.b.receive(&b, 0..10, 8).unwrap();
    let list: Vec<_> =
        (0..10).map(|id| SendRequest { signalled: id % 4 == 3, ..rig.a.message(id, 8) }).collect();
    rig.a.post(&a, &list).unwrap();
    assert_eq!(outcomes(&rig.at_b(10)), all(0..10, Status::SUCCESS));
    assert_eq!(outcomes(&rig.at_a(2)), all([3, 7], Status::SUCCESS));
    rig.expect_silence();
}

/// Polling a send's completion frees the slots of all the unsignalled sends before it.
pub fn one_completion_frees_every_earlier_slot(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(PATIENT);
    let last = u64::from(DEPTH) - 1;
    for _ in 0..8 {
        rig.b.receive(&b, 0..=last, 8).unwrap();
        (0..last).for_each(|id| rig.a.send_unsignalled(&a, id, 8));
        rig.a.send(&a, last, 8);
        assert_eq!(outcomes(&rig.at_a(1)), all([last], Status::SUCCESS));
        assert_eq!(outcomes(&rig.at_b(DEPTH as usize)), all(0..=last, Status::SUCCESS));
    }
}

/// A list stops at its first bad request: those before it are live, and the rest never complete.
/// Too much inline data gives ENOMEM on mlx4 and mlx5, and EINVAL on Soft-RoCE.
pub fn a_list_stops_at_its_first_bad_request(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(PATIENT);
    rig.b.receive(&b, 10..15, 2048).unwrap();
    let bad = SendRequest { inline: true, ..rig.a.message(3, a.max_inline() as usize + 1) };
    let list = [rig.a.message(1, 8), rig.a.message(2, 8), bad, rig.a.message(4, 8)];
    let error = rig.a.post(&a, &list).unwrap_err();
    assert_eq!(error.posted, 2);
    assert!([libc::EINVAL, libc::ENOMEM].contains(&error.cause.errno()), "{error}");

    rig.a.send(&a, 5, 8);
    assert_eq!(outcomes(&rig.at_a(3)), all([1, 2, 5], Status::SUCCESS));
    for (completion, id) in rig.at_b(3).iter().zip([1, 2, 5]) {
        assert_eq!(rig.b.received(completion), payload(id, 8));
    }
}

/// A send queue holds as many requests as the QP says, and then gives ENOMEM without failing.
pub fn a_full_send_queue_refuses_the_next_request(rig: &mut Rig) {
    let (a, b) = rig.rc_pair(PATIENT);
    let depth = a.send_depth();
    assert!(depth >= DEPTH);
    let list: Vec<_> = (0..=u64::from(depth)).map(|id| rig.a.message(id, 8)).collect();
    let error = rig.a.post(&a, &list).unwrap_err();
    assert_eq!((error.posted, error.cause.errno()), (depth as usize, libc::ENOMEM));

    rig.b.receive(&b, [10], 8).unwrap();
    assert_eq!(outcomes(&rig.at_b(1)), all([10], Status::SUCCESS));
    assert_eq!(a.state().unwrap(), QpState::Rts);
}

/// A receive queue holds at least what was asked for, rounded up at most to the next power of
/// two, and then gives ENOMEM.
pub fn a_full_receive_queue_refuses_the_next_buffer(rig: &mut Rig) {
    let (_a, b) = rig.rc_pair(PATIENT);
    let error = rig.b.receive(&b, 0..=2 * u64::from(DEPTH), 8).unwrap_err();
    assert!(error.posted >= DEPTH as usize, "only {} were posted", error.posted);
    assert_eq!(error.cause.errno(), libc::ENOMEM);
}
