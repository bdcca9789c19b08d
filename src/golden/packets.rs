//! What crosses a queue pair.

use verbline_transport::device::{Remote, RemoteKey};
use zerocopy::IntoBytes;

use super::{hex, name, pin};
use crate::wire::channel::*;
use crate::wire::control::TransportCode;
use crate::wire::packet::{Flow, Frame, FrameKind, PacketHeader};
use crate::wire::region::{GrantId, Head};
use crate::wire::sequence::{PureAck, Report, SequenceHeader};
use crate::{Access, Descriptor};

#[test]
fn packet_headers() {
    let plain = Flow { credits: 7, ..Flow::default() };
    for (flow, flags) in [
        (plain, "00"),
        (Flow { control: true, ..plain }, "01"),
        (Flow { control_seen: true, ..plain }, "02"),
        (Flow { hungry: true, ..plain }, "04"),
    ] {
        let header = PacketHeader { token: 0x0605_0403_0201.into(), flow };
        let bytes = hex(&format!("010203040506 07 {flags}"));
        assert_eq!(header.encode()[..], bytes);
        assert_eq!(PacketHeader::decode(&bytes), Some((header, &[][..])));
    }
    let later_flags = PacketHeader::decode(&hex("010000000000 07 f8")).unwrap().0;
    assert_eq!(later_flags.flow, plain);
}

#[test]
fn sequence_headers() {
    let report = Report { cumulative: 0x0807_0605, selective: 0xa5, echo: Some(0x201) };
    let data = |urgent| SequenceHeader::data(0x0403_0201, 0x3ff, urgent, report);
    assert_eq!(data(false).as_bytes(), hex("01020304 05060708 a5ff0708"));
    assert_eq!(data(true).as_bytes(), hex("01020304 05060708 a5ff0728"));
    assert_eq!(PureAck::new(report).bytes(), hex("00000000 05060708 a5000418"));
    let long = PureAck::new(Report { selective: 1 << 127 | 0xa5, ..report });
    assert_eq!(long.bytes(), hex("00000000 05060708 a5000458 a5000000000000000000000000000080"));
}

#[test]
fn frames() {
    use FrameKind::*;
    let channel = |kind, bytes| (kind, bytes, Frame::Channel(kind, b"hi"));
    for (kind, bytes, frame) in [
        (Message, "0100 0200 6869", Frame::Message(b"hi")),
        (
            FirstFragment,
            "0200 0500 02010000 68",
            Frame::FirstFragment { total_len: 258, bytes: b"h" },
        ),
        (Fragment, "0300 0200 6869", Frame::Fragment(b"hi")),
        (Close, "0400 0000", Frame::Close),
        (ReturnCredits, "0500 0100 09", Frame::ReturnCredits(9)),
        channel(Call, "0600 0200 6869"),
        channel(Reply, "0700 0200 6869"),
        channel(Item, "0800 0200 6869"),
        channel(Publication, "0900 0200 6869"),
        channel(Chunk, "0a00 0200 6869"),
        channel(Signal, "0b00 0200 6869"),
        channel(Alias, "0c00 0200 6869"),
        (Region, "1000 0200 6869", Frame::Region(b"hi")),
    ] {
        let bytes = hex(bytes);
        assert_eq!(kind.header(bytes.len() - 4), bytes[..4]);
        assert_eq!(Frame::decode(&bytes), Some((frame, &[][..])));
    }
}

#[test]
fn heads_of_channel_frames() {
    let ids = [ChannelId::new(true, 0x102), ChannelId::new(false, 0x102), ChannelId::SLICES];
    assert_eq!(ids.map(ChannelId::head).concat(), hex("0201 0281 ff7f"));
    let call = NamedHead::encode(ids[0], Alias(3), Timeout::NONE.0);
    assert_eq!(call[..], hex("0201 0300 ffffffffffffffff"));
    let multicast = MulticastHead { epoch: 1.into(), sequence: 2.into(), topic_len: 3 };
    assert_eq!(multicast.as_bytes(), hex("0100000000000000 0200000000000000 03"));
}

#[test]
fn signals() {
    let (method, timeout, topic) = (name("m"), Timeout(300), name("t"));
    pin(Signal::Open(Opening::Call { method: method.clone(), timeout }), "00 00 016d ac02");
    pin(Signal::Open(Opening::Stream { method, timeout }), "00 01 016d ac02");
    pin(Signal::Open(Opening::Messages), "00 02");
    let v6 = format!("01 02 01 {}", "ff".repeat(16));
    for (group, bytes) in [
        (None, "00"),
        (Some((TransportCode(2), [239, 1, 2, 3].into())), "01 02 00 ef010203"),
        (Some((TransportCode(2), [0xff_u8; 16].into())), &v6),
    ] {
        let opening = Opening::Subscription { pattern: name("p"), lag: LagCode::Evict, group };
        pin(Signal::Open(opening), &format!("00 03 0170 03 {bytes}"));
    }
    pin([LagCode::Wait, LagCode::DropOldest, LagCode::KeepLatest], "00 01 02");
    pin(Signal::Open(Opening::LongMessage), "00 04");
    for (role, bytes) in [
        (Role::Metadata, "00"),
        (Role::Request, "01"),
        (Role::Reply, "02"),
        (Role::Item, "03"),
        (Role::Publication { topic: topic.clone(), sequence: 9 }, "04 0174 09"),
        (Role::Failure(Status::Failed), "05 01"),
        (Role::LongMessage, "06"),
    ] {
        pin(Signal::Begin { role, len: 300 }, &format!("01 {bytes} ac02"));
    }
    pin([Signal::Proceed, Signal::Credit(300), Signal::Finish, Signal::Cancel], "02 03ac02 04 05");
    pin(Signal::End(Status::Evicted { missing: 7 }), "06 09 07");
    pin([Signal::Sync(1), Signal::Synced(2)], "0701 0802");
    pin(Signal::Confirmed { epoch: 1, position: 2 }, "09 01 02");
    pin(Signal::Gap { topic: Some(topic.clone()), missing: 2 }, "0a 010174 02");
    pin(Signal::Mark { topic, sequence: 2 }, "0b 0174 02");
    pin([Signal::Alive, Signal::Pull], "0c 0d");
    pin(Signal::Slice { remote: Remote { address: 1, key: RemoteKey(2) }, len: 3 }, "0e 01 02 03");
    pin(Signal::Answer { taken: true }, "0f 01");
}

#[test]
fn statuses() {
    use Status::*;
    pin([Done, Failed, Cancelled, TimedOut, UnknownMethod], "00 01 02 03 04");
    pin([Overloaded, Closing, TooLarge, Stalled], "05 06 07 08");
}

#[test]
fn region_heads_and_descriptors() {
    let grant = GrantId { slot: 1, generation: 2 };
    pin(Head::Revoked(grant), "00 01 02");
    pin(Head::Put { grant, offset: 3 }, "01 01 02 03");
    pin(Head::Confirm(grant), "02 01 02");
    pin(Head::Get { grant, offset: 3, len: 4 }, "03 01 02 03 04");
    pin([Head::Notice, Head::Data, Head::Done { succeeded: true }], "04 05 0601");

    let remote = Some(Remote { address: 6, key: RemoteKey(7) });
    let descriptor = Descriptor::new([3.into(), 4.into()], grant, Access::Write, 5, remote);
    let bytes = hex("01 03 0100 07000000 0200000000000000 0300000000000000 0400000000000000
        0600000000000000 0500000000000000 2d3cbd82336bd943");
    assert_eq!(descriptor.to_bytes(), bytes);
    assert_eq!(Descriptor::from_bytes(&bytes).unwrap(), descriptor);
}
