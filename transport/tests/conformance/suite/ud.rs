//! Unreliable datagrams. An idle local fabric loses and reorders none, which the tests rely on.

use verbline_transport::device::*;

use super::end::{DEPTH, End, Qp, payload};
use super::rig::{PATIENT, PSN, Rig, all, outcomes, set_state};

const QKEY: QKey = QKey(0x1357_9bdf);

fn ready_qp(end: &End, receives: Receives) -> Qp {
    let qp = end.qp(QpType::Ud, receives, EventContext(0));
    qp.modify(&QpAttributes::init_datagram(QKEY)).unwrap();
    set_state(&qp, QpState::Rtr);
    qp.modify(&QpAttributes::ready_to_send(QpType::Ud, PSN, PATIENT)).unwrap();
    qp
}

/// A UD QP at each end, and the way from `a` to `b`.
struct Pair {
    a: Qp,
    b: Qp,
    ah: Box<dyn AddressHandle>,
}

impl Pair {
    fn new(rig: &Rig) -> Self {
        Self::with(rig, Receives::Private(DEPTH))
    }

    fn with(rig: &Rig, receives: Receives) -> Self {
        // Naming the GID asks for a GRH even where the LID would do.
        let remote = rig.b.port.address;
        let path = Path { gid: Some(remote.gid), ..rig.a.port.path_to(&remote) };
        let ah = rig.a.factory.create_ah(&path).unwrap();
        Self { a: ready_qp(&rig.a, Receives::Private(DEPTH)), b: ready_qp(&rig.b, receives), ah }
    }

    fn target(&self, qp: QpNumber, qkey: QKey) -> Target {
        Target::Datagram { ah: self.ah.handle(), qp, qkey }
    }

    /// Sends, and checks that the sender sees success.
    #[track_caller]
    fn send_to(&self, rig: &mut Rig, target: Target, id: u64, len: usize) {
        rig.a.send_to(&self.a, target, id, len);
        assert_eq!(outcomes(&rig.at_a(1)), all([id], Status::SUCCESS));
    }

    #[track_caller]
    fn send(&self, rig: &mut Rig, id: u64, len: usize) {
        self.send_to(rig, self.target(self.b.number(), QKEY), id, len);
    }

    /// Sends, and checks that this is the next datagram to arrive.
    #[track_caller]
    fn deliver(&self, rig: &mut Rig, id: u64, len: usize) -> Completion {
        self.send(rig, id, len);
        let arrived = rig.at_b(1)[0];
        assert_eq!(rig.b.received(&arrived)[GRH_LEN..], payload(id, len));
        arrived
    }
}

/// The payload starts at byte 40, which the length includes, from an empty datagram to a full MTU.
pub fn the_payload_starts_at_byte_40(rig: &mut Rig) {
    let pair = Pair::new(rig);
    for (id, len) in (0..).zip([0, 1, 100, rig.a.port.mtu.bytes()]) {
        rig.b.receive(&pair.b, [id], GRH_LEN + len).unwrap();
        let arrived = pair.deliver(rig, id, len);
        assert_eq!((arrived.wr_id, arrived.qp), (WrId(id), pair.b.number()));
    }
}

/// The completion names the sender's QP, and on InfiniBand its LID. The GRH holds both GIDs: at
/// bytes 8 and 24, or on RoCE v2 over IPv4 as addresses at bytes 32 and 36.
pub fn the_receiver_learns_who_sent_it(rig: &mut Rig) {
    let pair = Pair::new(rig);
    rig.b.receive(&pair.b, [10], GRH_LEN + 8).unwrap();
    let arrived = pair.deliver(rig, 1, 8);
    let (source, destination) = (rig.a.port.address, rig.b.port.address);
    assert_eq!(arrived.source_qp, pair.a.number());
    if source.link_layer == LinkLayer::InfiniBand {
        assert_eq!(arrived.source_lid, source.lid);
    }
    assert!(arrived.has_grh);
    let grh = rig.b.received(&arrived);
    if source.gid.to_ip().is_ipv4() {
        assert_eq!(grh[20], 0x45);
        assert_eq!(grh[32..40], [&source.gid.0[12..], &destination.gid.0[12..]].concat());
    } else {
        assert_eq!(grh[0] >> 4, 6);
        assert_eq!(grh[8..40], [source.gid.0, destination.gid.0].concat());
    }
}

/// One QP reaches any other through the same address handle, and one on an SRQ gets the same
/// 40 bytes first.
pub fn one_qp_reaches_many_with_or_without_an_srq(rig: &mut Rig) {
    let srq = rig.b.srq(EventContext(0));
    let pair = Pair::with(rig, Receives::Shared(srq.clone()));
    let other = ready_qp(&rig.b, Receives::Private(DEPTH));
    rig.b.receive_shared(&srq, [10], GRH_LEN + 8).unwrap();
    rig.b.receive(&other, [11], GRH_LEN + 8).unwrap();
    pair.send_to(rig, pair.target(other.number(), QKEY), 1, 8);
    assert_eq!(outcomes(&rig.at_b(1)), all([11], Status::SUCCESS));
    assert_eq!(pair.deliver(rig, 2, 8).wr_id, WrId(10));
}

/// A datagram with the wrong Q_Key, or for a QP that is gone, is dropped without using a buffer,
/// and its sender sees success.
pub fn a_wrong_qkey_or_qp_number_drops_the_datagram_silently(rig: &mut Rig) {
    let pair = Pair::new(rig);
    let gone = ready_qp(&rig.b, Receives::Private(DEPTH)).number();
    rig.b.receive(&pair.b, [10], GRH_LEN + 8).unwrap();
    pair.send_to(rig, pair.target(pair.b.number(), QKey(QKEY.0 ^ 0x0100_0000)), 1, 8);
    pair.send_to(rig, pair.target(gone, QKEY), 2, 8);
    pair.deliver(rig, 3, 8);
}

/// A datagram that finds no receive is dropped, not kept for the next one.
pub fn a_datagram_that_finds_no_receive_is_dropped(rig: &mut Rig) {
    let pair = Pair::new(rig);
    let witness = ready_qp(&rig.b, Receives::Private(DEPTH));
    rig.b.receive(&witness, [9], GRH_LEN + 8).unwrap();
    pair.send(rig, 1, 8);
    pair.send_to(rig, pair.target(witness.number(), QKEY), 2, 8);
    assert_eq!(outcomes(&rig.at_b(1)), all([9], Status::SUCCESS));
    rig.expect_silence();
    rig.b.receive(&pair.b, [10], GRH_LEN + 8).unwrap();
    pair.deliver(rig, 3, 8);
}

/// A datagram beyond the MTU is never delivered. Hardware reports a length error to the sender;
/// Soft-RoCE reports success.
pub fn a_datagram_beyond_the_mtu_is_not_delivered(rig: &mut Rig) {
    let pair = Pair::new(rig);
    let len = rig.a.port.mtu.bytes() + 1;
    rig.b.receive(&pair.b, [10], GRH_LEN + len).unwrap();
    rig.a.send_to(&pair.a, pair.target(pair.b.number(), QKEY), 1, len);
    let status = rig.at_a(1)[0].status;
    assert!([Status::LOCAL_LENGTH, Status::SUCCESS].contains(&status), "{status:?}");
    rig.expect_silence();
}

/// A buffer that fits the payload but not the 40 bytes gets nothing. Hardware completes it with a
/// length error; Soft-RoCE drops the datagram and keeps the buffer for the next.
pub fn a_buffer_without_room_for_the_grh_gets_nothing(rig: &mut Rig) {
    let pair = Pair::new(rig);
    rig.b.receive(&pair.b, [10], GRH_LEN + 99).unwrap();
    pair.send(rig, 1, 100);
    pair.send(rig, 2, 8);
    let first = rig.at_b(1)[0];
    rig.b.buffer(&first);
    if first.status != Status::LOCAL_LENGTH {
        assert_eq!(rig.b.received(&first)[GRH_LEN..], payload(2, 8));
    }
}

/// In ERR a UD QP flushes its receives, and a marker with a real address handle, like any other.
pub fn err_flushes_receives_and_the_marker(rig: &mut Rig) {
    let pair = Pair::new(rig);
    rig.b.receive(&pair.b, [20], GRH_LEN).unwrap();
    rig.a.receive(&pair.a, [10, 11], GRH_LEN).unwrap();
    set_state(&pair.a, QpState::Error);
    assert_eq!(outcomes(&rig.at_a(2)), all([10, 11], Status::FLUSHED));
    rig.a.send_to(&pair.a, pair.target(pair.b.number(), QKEY), 1, 0);
    assert_eq!(outcomes(&rig.at_a(1)), all([1], Status::FLUSHED));
    rig.expect_silence();
}
