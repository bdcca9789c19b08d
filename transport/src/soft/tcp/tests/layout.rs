//! The bytes that docs/tcp.md specifies. Changing one takes a new version.

use super::*;
use crate::device::{Remote, RemoteKey, RnrTimer};
use crate::soft::operation::Ticket;
use crate::soft::tcp::wire::{DatagramHeader, OperationHeader};

const NUMBERED: Route = Route {
    service: Service::Rc,
    source: QpNumber::new(0x01_0203),
    destination: QpNumber::new(0x04_0506),
    srq: SrqNumber::new(7),
    key: 8,
};

#[track_caller]
fn assert_bytes(frame: Frame, start: [u8; 8], rest: [u8; 16]) {
    let bytes = [&start[..], &rest].concat();
    assert_eq!(frame.encode().as_bytes(), bytes);
    assert_eq!(Frame::decode(&bytes), Ok(Some(frame)));
}

#[test]
fn a_hello_and_a_datagram_are_laid_out_as_documented() {
    let secret = Secret(*b"0123456789abcdef");
    let hello = Hello { from_endpoint: 2, to_endpoint: 3, ..hello(secret) };
    assert_eq!(hello.as_bytes(), b"VERBTCP10123456789abcdef\x02\x03");
    let datagram = DatagramHeader::new(secret, &NUMBERED);
    assert_eq!(datagram.as_bytes(), b"0123456789abcdef\x03\x02\x01\0\x06\x05\x04\0\x08\0\0\0");
}

#[test]
fn frames_are_laid_out_as_documented() {
    let numbers = [3, 2, 1, 0, 6, 5, 4, 0, 7, 0, 0, 0, 8, 0, 0, 0];
    for (service, packet, transfer) in [(Service::Rc, 1, 4), (Service::Xrc, 2, 5)] {
        let (route, len) = (Route { service, ..NUMBERED }, 0x0102);
        let start = |kind, round| [kind, round, 0, 0, 2, 1, 0, 0];
        assert_bytes(Frame::Packet { route, round: true, len }, start(packet, 1), numbers);
        assert_bytes(Frame::Transfer { route, round: false, len }, start(transfer, 0), numbers);
    }
    use Verdict::*;
    let refusals = [NoBuffer(RnrTimer(9)), NotReady, Unreachable, Invalid, Denied].map(Some);
    for (refusal, code) in [None].into_iter().chain(refusals).zip(0..) {
        let start = [3, 0, code, if code == 1 { 9 } else { 0 }, 6, 0, 0, 0];
        assert_bytes(Frame::Receipt { delivered: 6, refusal }, start, [0; 16]);
    }
}

#[test]
fn operations_are_laid_out_as_documented() {
    let (remote, ticket) =
        (Remote { address: 5, key: RemoteKey(6) }, Ticket { sequence: 8, serial: 9 });
    for (operation, fields) in [
        (Operation::Write(remote), [1, 0, 5, 0, 6, 0, 0, 0]),
        (Operation::Read { remote, len: 7, ticket }, [2, 0, 5, 0, 6, 7, 8, 9]),
        (Operation::Response(ticket), [3, 0, 0, 0, 0, 0, 8, 9]),
        (Operation::Denial(ticket), [4, 0, 0, 0, 0, 0, 8, 9]),
    ] {
        let bytes = fields.map(u32::to_le_bytes).concat();
        assert_eq!(OperationHeader::new(operation).as_bytes(), bytes);
        assert_eq!(OperationHeader::split(&bytes), Ok((operation, &[][..])));
    }
}
