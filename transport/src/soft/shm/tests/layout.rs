//! The bytes that docs/shm.md specifies. Changing one takes a new version.

use std::sync::atomic::Ordering::Relaxed;

use super::*;
use crate::block::StampValue;
use crate::device::{Remote, RemoteKey, RnrTimer};
use crate::soft::operation::{Operation, Ticket};
use crate::soft::shm::record::Place;

fn words_at<const N: usize>(ring: &Ring, offset: usize) -> [u64; N] {
    std::array::from_fn(|index| words(ring)[offset / 8 + index].load(Relaxed))
}

#[test]
fn a_dialler_writes_its_hello_and_its_records_as_documented() {
    let (mut host, (peer, listener)) = (Host::new(), listen());
    let (source, destination) = (QpNumber::new(0x1_0003), QpNumber::new(0x2_0004));
    let route =
        Route { service: Service::Xrc, source, destination, srq: SrqNumber::new(1), key: 9 };
    host.send(&peer, &route, b"hi");
    host.send(&peer, &route, &[0xaa; 57]);
    host.send(&peer, &route, &[0xbb; 57]);

    let (hello, files) = receive(&listener.accept().unwrap());
    assert_eq!(hello, [&b"VERBSHM1\0\x20\0\0\0\0\0\0"[..], &host.gid.0, &[2]].concat());
    let sizes: Vec<_> = files.iter().map(|file| rustix::fs::fstat(file).unwrap().st_size).collect();
    assert_eq!(sizes, [37_120 + (1 << 20), 8, 8192]);
    let ring = Shared::<Ring>::adopt(files[0].as_fd()).unwrap();
    let line = |index: usize| 256 + 64 * index;
    assert_eq!(words_at(&ring, line(0)), [0x8000_0313_0000_0002, 1, 0x1_0003, 0x2_0004, 1, 9]);
    assert_eq!(
        words_at(&ring, line(73)),
        [0x8000_0013_0000_0002, u64::from_ne_bytes(*b"hi\0\0\0\0\0\0")]
    );
    assert_eq!(words_at(&ring, line(219)), [0x8000_0113_0000_0039, 0]);
    assert_eq!(words_at(&ring, line(438)), [0x8000_0113_0000_0039, 64]);
    let mut spilled = [0; 2];
    rustix::io::pread(&files[0], &mut spilled, 37_120 + 63).unwrap();
    assert_eq!(spilled, [0, 0xbb]);
}

#[test]
fn an_acceptor_writes_its_answer_and_its_receipts_as_documented() {
    let mut host = Host::new();
    let mut dialler = Dialler::knock(&host);
    let (answer, files) = dialler.say(&mut host, hello().as_bytes());
    assert_eq!((&answer[..], files.len()), (&b"VERBSHM1\0"[..], 2));
    dialler.write(Kind::Route, 0, &record::encode_route(&Route { key: 1, ..ROUTE }));
    dialler.write(Kind::Inline, 0, &Body::default());
    (0..2).for_each(|_| drop(host.poll(8)));
    assert_eq!(words_at(&dialler.ring, 0), [2, 1]);
    assert_eq!(words_at(&dialler.ring, 33_024 + 8 * 73), [0x203]);
    words(&dialler.ring)[128 / 8].store(6, Relaxed);
    assert_eq!(Writer::dormant_reader(&dialler.ring), Some(Class::of(5)));
}

#[test]
fn transfers_and_refusals_keep_their_codes() {
    let label = |kind| Label { kind, route: 0, round: true, len: 0 }.encode() >> 40;
    assert_eq!([Kind::Lent, Kind::Transfer].map(label), [0b1010, 0b1100]);
    let remote = Remote { address: 5, key: RemoteKey(6) };
    let read = Operation::Read { remote, len: 7, ticket: Ticket { sequence: 8, serial: 9 } };
    let place = Place::Block { id: 10, offset: 11, stamp: Some(StampValue(12)) };
    assert_eq!(
        record::encode_transfer(read, place),
        [2, 5, 7 << 32 | 6, 9 << 32 | 8, 1 << 63 | 11, 10, 12]
    );
    use Verdict::*;
    let refusals = [NoBuffer(RnrTimer(31)), NotReady, Invalid, Unreachable, Denied, Unmapped];
    assert_eq!(refusals.map(record::encode_refusal), [31, 32, 33, 34, 35, 36]);
    assert_eq!([31, 32, 33, 34, 35, 36].map(record::decode_refusal), refusals);
}
