//! What crosses the TCP session.

use verbline_transport::device::{Address, Gid, Invitation, Lid, LinkLayer, Mtu};
use verbline_transport::queue::QpEnd;

use super::{hex, name, pin};
use crate::proto::channel::{Channel, Side};
use crate::proto::handshake::{Handshake, Opening, Progress};
use crate::wire::control::*;
use crate::{SharedKey, Transport};

const ADDRESS: Address = Address {
    link_layer: LinkLayer::Ethernet,
    lid: Lid(2),
    gid: Gid([3; 16]),
    requires_grh: false,
};
const ADDRESS_BYTES: &str = "01 02 03030303030303030303030303030303 00";

fn greeting(node: u64, has_key: bool, offers: Vec<Offer>) -> Greeting {
    let (node, nonce) = (NodeId([node, 3]), [4, 5]);
    Greeting {
        versions: VERSIONS,
        features: 0,
        node,
        nonce,
        has_key,
        peer_timeout_ms: 5000,
        offers,
    }
}

#[test]
fn greetings_and_offers() {
    let port = Ok(OfferedPort { address: ADDRESS, xrc: true });
    let offers = vec![
        Offer { transport: Transport::Shm.into(), port },
        Offer { transport: Transport::Rdma.into(), port: Err(Text::new("no")) },
    ];
    let bytes = format!("02 01 00 {ADDRESS_BYTES} 01 02 01 026e6f");
    pin(greeting(2, true, offers.clone()), &format!("01 01 00 0203 0405 01 8827 {bytes}"));
    pin(Message::Offers(offers), &format!("0c {bytes}"));
    pin(Versions { oldest: 1, newest: 2 }, "01 02");
    pin(LinkLayer::InfiniBand, "00");
    pin([Mtu::B256, Mtu::B512, Mtu::B1024, Mtu::B2048, Mtu::B4096], "00 01 02 03 04");
}

#[test]
fn messages_about_the_session() {
    let introduction = Introduction { name: Some(name("n")), address: Some(name("h:1")) };
    pin(Message::Heartbeat, "00");
    pin(Message::Introduce(introduction.clone()), "09 01016e 0103683a31");
    let welcome = Welcome { listener: ListenerKey(7), acquainted: true, introduction };
    pin(Message::Welcome(welcome), "0a 07 01 01016e 0103683a31");
    pin(Message::Goodbye { cause: Cause::REFUSED, reason: Text::new("no") }, "0b 01 026e6f");
    pin([Cause::FAULT, Cause::SILENCE], "00 02");
}

#[test]
fn messages_about_connections() {
    let (number, pair, transport) = (ConnectionNumber(300), XrcPair(9), Transport::Tcp.into());
    let qp =
        QpEnd { address: ADDRESS, mtu: Mtu::B4096, qp: 5.into(), psn: 6.into(), max_reads: 200 };
    let qp_bytes = format!("{ADDRESS_BYTES} 04 05 06 c8");
    let ud = Queues::Ud { address: ADDRESS, mtu: Mtu::B1024, qp: 5.into(), first_sequence: 6 };
    for (queues, bytes) in [
        (Queues::Rc(qp), format!("00 {qp_bytes}")),
        (ud, format!("01 {ADDRESS_BYTES} 02 05 06")),
        (Queues::Xrc { sends_on: pair, srq: 10.into() }, "02 09 0a".into()),
    ] {
        let (token, worker) = (5.into(), WorkerIndex(6));
        let end = End { token, worker, max_message_len: 7, max_packet_len: 8, window: 11, queues };
        let (listener, worker) = (ListenerKey(2), Some(WorkerIndex(4)));
        let request = Request { number, listener, worker, transport, end };
        pin(Message::Connect(request), &format!("01 ac02 02 0104 03 05 06 07 08 0b {bytes}"));
        pin(Message::Accept { number, end }, &format!("02 ac02 05 06 07 08 0b {bytes}"));
    }
    pin(Message::SawClose { number }, "03 ac02");
    let farewell = Farewell { path_failed: true, ..Farewell::new("no", 7) };
    pin(Message::Disconnect { number, farewell }, "04 ac02 026e6f 07 01");
    pin(Message::OpenXrc { pair, transport, sender: qp }, &format!("05 09 03 {qp_bytes}"));
    pin(Message::XrcOpened { pair, receiver: Ok(qp) }, &format!("06 09 00 {qp_bytes}"));
    pin(Message::XrcOpened { pair, receiver: Err(Text::new("no")) }, "06 09 01 026e6f");
    pin(Message::CloseXrc { pair }, "07 09");
    // Only a device can make an invitation, so its fields are checked by their names.
    for (entrance, shown) in [
        ("00", "None"),
        ("01 ac02", "Streams { port: 300 }"),
        ("02 05 ac02", "Datagrams { qp: QpNumber(5), port: 300 }"),
    ] {
        let bytes = format!("{} {} {entrance}", "03".repeat(16), "04".repeat(16));
        let invitation: Invitation = postcard::from_bytes(&hex(&bytes)).unwrap();
        assert!(invitation.gid == ADDRESS.gid && format!("{invitation:?}").contains(shown));
        pin(Message::Invite { transport, invitation }, &format!("08 03 {bytes}"));
    }
}

/// All that the dialler and the listener send in a handshake.
fn handshake(key: Option<&SharedKey>) -> [Vec<u8>; 2] {
    let mut sides = [(Side::Dialler, 1), (Side::Listener, 2)].map(|(side, node)| {
        let greeting = greeting(node, key.is_some(), Vec::new());
        let (mut channel, introduction) = (Channel::new(side), Introduction::default());
        (Handshake::begin(&mut channel, Opening { greeting, introduction }), channel)
    });
    let mut sent = [Vec::new(), Vec::new()];
    for from in [0, 1].into_iter().cycle().take(6) {
        let bytes = std::mem::take(&mut sides[from].1.output);
        let (handshake, channel) = &mut sides[1 - from];
        channel.input.extend(&bytes);
        sent[from].extend(bytes);
        let answer = match handshake.advance(channel, key).unwrap() {
            None => continue,
            Some(Progress::Applied(_, introduction)) => Message::Welcome(Welcome {
                listener: ListenerKey(7),
                acquainted: false,
                introduction,
            }),
            Some(Progress::Welcomed(..)) => Message::Heartbeat,
            Some(Progress::Confirmed(_)) => return sent,
        };
        channel.send(&answer);
    }
    panic!("the handshake did not end");
}

#[test]
fn a_handshake_without_a_key() {
    let dialler = "564552424c494e45 0b00 0101000103040500882700 0300 090000 0100 00";
    let listener = "564552424c494e45 0b00 0101000203040500882700 0500 0a07000000";
    assert_eq!(handshake(None), [dialler, listener].map(hex));
}

#[test]
fn a_handshake_with_a_key() {
    let dialler = "564552424c494e45 0b00 0101000103040501882700
        1300 090000 9cbc3598029bc5006b390791f2dccbf8 1100 00 6ce0e1ab172b1fb4e5422d050173de30";
    let listener = "564552424c494e45 0b00 0101000203040501882700
        1500 0a07000000 596a4e774c9fd925c3d9b38065ddc329";
    let key = SharedKey::new("0123456789abcdef").unwrap();
    assert_eq!(handshake(Some(&key)), [dialler, listener].map(hex));
}
