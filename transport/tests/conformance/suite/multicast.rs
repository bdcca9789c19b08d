//! Multicast groups. Only members send, and each test has a group of its own.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU8, Ordering};

use verbline_transport::device::*;
use verbline_transport::queue::Datagram;

use super::end::{DEPTH, End, Qp, payload};
use super::rig::{PATIENT, PSN, Rig, set_state};

const LEN: usize = 100;

/// A group that no test running beside this one uses.
fn fresh_group(end: &End) -> IpAddr {
    static MADE: AtomicU8 = AtomicU8::new(0);
    let [.., high, low] = std::process::id().to_be_bytes();
    let nth = MADE.fetch_add(1, Ordering::Relaxed);
    match end.port.address.gid.to_ip() {
        IpAddr::V4(_) => IpAddr::from([239, nth, high, low]),
        IpAddr::V6(_) => IpAddr::from([0xff0e, 0, 0, 0, 0, nth.into(), high.into(), low.into()]),
    }
}

/// A UD QP with receives numbered from `first`.
fn listening_qp(end: &mut End, first: u64) -> Qp {
    let qp = end.qp(QpType::Ud, Receives::Private(DEPTH), EventContext(0));
    qp.modify(&QpAttributes::init_datagram(QKey::RDMA_CM)).unwrap();
    set_state(&qp, QpState::Rtr);
    qp.modify(&QpAttributes::ready_to_send(QpType::Ud, PSN, PATIENT)).unwrap();
    end.receive(&qp, first..first + 4, GRH_LEN + LEN).unwrap();
    qp
}

fn join(end: &End, qp: &Qp, group: IpAddr) -> Box<dyn Membership> {
    qp.clone().join(group, &end.port).unwrap()
}

/// Sends from `a`, and returns the copies that `a` and `b` get, which must be that many.
#[track_caller]
fn send(rig: &mut Rig, qp: &Qp, to: &dyn Membership, copies: [usize; 2]) -> [Vec<Completion>; 2] {
    const SEND: u64 = 1;
    // A fabric may take a moment to act on a join.
    rig.linger();
    let ah = rig.a.factory.create_ah(&to.path()).unwrap();
    let target = Target::Datagram { ah: ah.handle(), qp: QpNumber::MULTICAST, qkey: to.qkey() };
    rig.a.send_to(qp, target, SEND, LEN);
    let (sent, at_a): (Vec<_>, _) =
        rig.at_a(1 + copies[0]).into_iter().partition(|each| each.wr_id == WrId(SEND));
    assert_eq!(sent[0].status, Status::SUCCESS);
    let at_b = rig.at_b(copies[1]);
    rig.expect_silence();
    [at_a, at_b]
}

/// Every member gets one copy, the sender too, with a GRH from the sender to the group. A QP that
/// has not joined gets none.
pub fn each_member_gets_one_copy_addressed_to_the_group(rig: &mut Rig) {
    let group = fresh_group(&rig.a);
    let a = listening_qp(&mut rig.a, 10);
    let [b, c, _outsider] = [10, 20, 30].map(|first| listening_qp(&mut rig.b, first));
    let members = [join(&rig.a, &a, group), join(&rig.b, &b, group), join(&rig.b, &c, group)];
    let [at_a, mut at_b] = send(rig, &a, &*members[0], [1, 2]);
    at_b.sort_by_key(|completion| completion.wr_id.0);
    for (end, completion, qp) in
        [(&rig.a, at_a[0], &a), (&rig.b, at_b[0], &b), (&rig.b, at_b[1], &c)]
    {
        let datagram = Datagram::new(end.received(&completion), &completion).unwrap();
        assert_eq!(completion.qp, qp.number());
        assert_eq!(datagram.payload(), payload(1, LEN));
        assert_eq!(datagram.destination(), members[0].path().gid);
        assert!(datagram.is_from(&rig.a.port.address, a.number()), "{:?}", datagram.source());
    }
}

/// A QP that has joined twice gets one copy, until it has left as often.
pub fn copies_stop_when_the_last_membership_is_dropped(rig: &mut Rig) {
    let group = fresh_group(&rig.a);
    let (a, b) = (listening_qp(&mut rig.a, 10), listening_qp(&mut rig.b, 10));
    let sender = join(&rig.a, &a, group);
    let (first, second) = (join(&rig.b, &b, group), join(&rig.b, &b, group));
    send(rig, &a, &*sender, [1, 1]);
    drop(first);
    send(rig, &a, &*sender, [1, 1]);
    drop(second);
    send(rig, &a, &*sender, [1, 0]);
}

/// A QP can be in several groups, and gets nothing from those that it is not in.
pub fn groups_are_kept_apart(rig: &mut Rig) {
    let (shared, other) = (fresh_group(&rig.a), fresh_group(&rig.a));
    let (a, b) = (listening_qp(&mut rig.a, 10), listening_qp(&mut rig.b, 10));
    let _member = join(&rig.b, &b, shared);
    let (to_shared, to_other) = (join(&rig.a, &a, shared), join(&rig.a, &a, other));
    send(rig, &a, &*to_other, [1, 0]);
    send(rig, &a, &*to_shared, [1, 1]);
}

/// Only a UD QP can join, and only a multicast address.
pub fn a_connected_qp_or_a_unicast_address_is_refused(rig: &mut Rig) {
    let connected = rig.a.rc_qp().join(fresh_group(&rig.a), &rig.a.port);
    let unicast = listening_qp(&mut rig.a, 10).join(IpAddr::from([127, 0, 0, 1]), &rig.a.port);
    for outcome in [connected, unicast] {
        assert_eq!(outcome.unwrap_err().errno(), libc::EINVAL);
    }
}
