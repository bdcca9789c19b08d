//! Invited peers that are slow, deaf or wrong.

use std::net::TcpListener;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::*;
use crate::device::{Mtu, RnrTimer, Span};
use crate::soft::link::{LinkHint, MAX_MESSAGE, Outgoing, Refusal, Slot};
use crate::soft::operation::Ticket;
use crate::soft::tcp::batch::{Arrivals, Departures};
use crate::soft::tcp::ledger::MAX_UNANSWERED_BYTES;
use crate::soft::tcp::socket::{at_port, bind_datagrams, mtu_within};
use crate::soft::tcp::stream::MAX_UNWRITTEN_RECEIPTS_LEN;
use crate::soft::tcp::wire::{HEADER_LEN, OperationHeader};

impl Host {
    /// Sends one list, and returns how many of it were taken.
    fn send(&mut self, payloads: &[Vec<u8>]) -> usize {
        let taken = payloads.iter().zip(0..).take_while(|(bytes, sequence)| {
            let (start, len) = (bytes.as_ptr().cast_mut(), bytes.len() as u32);
            let payload = Span { start, len, ..Span::EMPTY };
            let tag = Some(Tag { qp: Slot(0), sequence: *sequence });
            let packet = Outgoing { peer: &PEER, route: &ROUTE, payload, tag };
            // SAFETY: the payloads outlive the announcement below, which is all this link needs.
            let outcome = unsafe { self.links.send(&packet, &mut LinkHint::default()) };
            assert_ne!(outcome, Err(Refusal::Unreachable));
            outcome.is_ok()
        });
        let taken = taken.count();
        self.links.announce();
        taken
    }

    /// The peer's end of a stream that the engine has taken.
    fn adopted_stream(&mut self) -> TcpStream {
        let mut socket = self.invited_stream();
        socket.write_all(&packet(b"first")).unwrap();
        self.until(|host| host.sink.payloads.pop().is_some());
        self.until(|_| socket.read(&mut [0; HEADER_LEN]).is_ok());
        socket
    }

    fn verdicts(&mut self, count: usize) -> Vec<Verdict> {
        self.until(|host| host.verdicts.len() >= count);
        self.verdicts.drain(..).map(|(_, verdict)| verdict).collect()
    }
}

fn receipt(delivered: u32, refusal: Option<Verdict>) -> Vec<u8> {
    Frame::Receipt { delivered, refusal }.encode().as_bytes().to_vec()
}

#[test]
fn frames_arrive_whole_however_the_stream_is_cut() {
    let mut random = fastrand::Rng::with_seed(1);
    let payloads = [0, 1, 23, 24, 5000, MAX_MESSAGE, 3]
        .map(|len| std::iter::repeat_with(|| random.u8(..)).take(len).collect::<Vec<_>>());
    let bytes = payloads.each_ref().map(|payload| packet(payload)).concat();
    let mut host = Host::new();
    let (mut socket, mut rest) = (host.adopted_stream(), &bytes[..]);
    host.until(|host| {
        let longest = if rest.len() + 200 > bytes.len() { 7 } else { 9000 };
        let piece = &rest[..random.usize(1..longest).min(rest.len())];
        rest = &rest[socket.write(piece).unwrap_or(0)..];
        host.sink.payloads.len() == payloads.len()
    });
    assert!(host.sink.payloads == payloads);
}

#[test]
fn a_frame_that_makes_no_sense_ends_the_stream_and_fails_its_sends() {
    let too_long = Frame::Packet { route: ROUTE, round: false, len: MAX_MESSAGE + 1 };
    let transfer = |operation: &[u8]| {
        let frame = Frame::Transfer { route: ROUTE, round: false, len: operation.len() };
        [frame.encode().as_bytes(), operation].concat()
    };
    let (remote, ticket) = (Default::default(), Ticket { sequence: 0, serial: 0 });
    let long_read = OperationHeader::new(Operation::Read { remote, len: u32::MAX, ticket });
    for nonsense in [
        transfer(&[1]),
        transfer(&[0xff; OperationHeader::LEN]),
        transfer(long_read.as_bytes()),
        vec![0xff; HEADER_LEN],
        too_long.encode().as_bytes().to_vec(),
        receipt(2, None),
        receipt(u32::MAX, Some(Verdict::Invalid)),
        receipt(0, Some(Verdict::NoBuffer(RnrTimer(32)))),
    ] {
        let mut host = Host::new();
        let mut socket = host.adopted_stream();
        assert_eq!(host.send(&[vec![1]]), 1);
        socket.write_all(&nonsense).unwrap();
        assert_eq!(host.verdicts(1), [Verdict::Unreachable]);
        host.until(|_| is_closed(&socket));
    }
}

#[test]
fn a_peer_that_reads_nothing_fills_its_stream_and_later_gets_every_byte() {
    let mut host = Host::new();
    let mut socket = host.adopted_stream();
    rustix::net::sockopt::set_socket_recv_buffer_size(&socket, 64 << 10).unwrap();
    let list: Vec<_> = (0..40).map(|n| vec![n; [8000, 9, 30_000][n as usize % 3]]).collect();
    let (mut expected, mut count) = (Vec::new(), 0);
    while let taken @ 1.. = host.send(&list) {
        expected.extend(list[..taken].iter().flat_map(|payload| packet(payload)));
        count += taken;
        assert!(expected.len() < 2 * MAX_UNANSWERED_BYTES, "it is never full");
    }
    let mut got = Vec::new();
    host.until(|_| socket.read_to_end(&mut got).is_ok() || got.len() >= expected.len());
    assert!(got == expected);
    socket.write_all(&receipt(count as u32, None)).unwrap();
    assert_eq!(host.verdicts(count), vec![Verdict::Delivered; count]);
    assert_eq!(host.send(&list), list.len());
}

#[test]
fn a_peer_that_sends_for_ever_and_reads_no_receipt_is_cut_off() {
    let mut host = Host::new();
    let mut socket = host.adopted_stream();
    host.sink.refusal = Some(Verdict::Unreachable);
    let (flood, mut at) = (packet(b"").repeat(1024), 0);
    let mut flood_until_cut_off = || {
        host.until(|_| match socket.write(&flood[at..]) {
            Ok(len) => {
                at = (at + len) % flood.len();
                false
            }
            Err(error) => error.kind() != ErrorKind::WouldBlock,
        });
    };
    let held = verbline_fuzz::heap_held_by(&mut flood_until_cut_off);
    assert!(held < 4 * MAX_UNWRITTEN_RECEIPTS_LEN as u64, "it held {held} bytes");
}

#[test]
fn a_peer_gets_only_its_share_of_streams_and_another_when_one_ends() {
    let mut host = Host::new();
    host.port.shares.lock().most = 3;
    let (address, secret) = host.open(Opening::Connected);
    let dial = |from_endpoint| {
        let hello = Hello { from_endpoint, ..hello(secret) };
        connect(address, &[hello.as_bytes(), &packet(&[from_endpoint])].concat())
    };
    let within = [1, 2, 3].map(dial);
    host.until(|host| host.sink.payloads.len() == 3);
    let beyond = dial(4);
    host.until(|_| is_closed(&beyond));
    assert!(host.sink.payloads.len() == 3 && !within.iter().any(is_closed));

    within[0].shutdown(std::net::Shutdown::Write).unwrap();
    host.until(|_| is_closed(&within[0]));
    let _another = dial(5);
    host.until(|host| host.sink.payloads.last() == Some(&vec![5]));
}

#[test]
fn a_receipt_leaves_even_if_the_engine_is_never_polled_again() {
    let mut host = Host::new();
    let mut socket = host.adopted_stream();
    socket.write_all(&packet(b"last")).unwrap();
    host.until(|host| !host.sink.payloads.is_empty());
    let (mut answer, start) = ([0; HEADER_LEN], Instant::now());
    while socket.read(&mut answer).is_err() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never came");
        let mut port = [PollFd::from_borrowed_fd(host.port.descriptor().unwrap(), PollFlags::IN)];
        poll(&mut port, Some(&Timespec { tv_sec: 0, tv_nsec: 10_000_000 })).unwrap();
        host.port.serve();
    }
    assert_eq!(answer[..], receipt(1, None));

    host.send(&[b"reply".to_vec()]);
    let mut rest = Vec::new();
    host.until(|_| socket.read_to_end(&mut rest).is_ok() || !rest.is_empty());
    assert_eq!(rest, packet(b"reply"), "the receipt must not come twice");
}

/// Under steady traffic every read has one, and a teardown waits until nothing is held.
#[test]
fn a_receipt_that_has_been_read_is_no_held_arrival() {
    let mut host = Host::new();
    let mut socket = host.adopted_stream();
    assert_eq!(host.send(&[vec![1]]), 1);
    socket.write_all(&[receipt(1, None), packet(b"reply")].concat()).unwrap();
    host.until(|host| !host.sink.payloads.is_empty());
    assert!(host.verdicts.is_empty() && !host.links.holds_arrivals());
}

#[test]
fn a_peer_that_dials_again_loses_its_first_stream() {
    let mut host = Host::new();
    let [first, second] = [(); 2].map(|()| host.adopted_stream());
    host.until(|_| is_closed(&first));
    assert!(!is_closed(&second));
}

#[test]
fn a_port_that_turns_the_dial_down_fails_the_sends() {
    let mut host = Host::new();
    // Bound, so that nobody else can take the port, but not listening.
    let socket =
        socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
    rustix::net::bind(&socket, &SocketAddr::new(HOST.ip(), 0)).unwrap();
    let socket = TcpListener::from(socket);
    let port = socket.local_addr().unwrap().port();
    host.contact().accept(&invitation(Entrance::Streams { port })).unwrap();
    assert_eq!(host.send(&[vec![1], vec![2; 5000]]), 2);
    assert_eq!(host.verdicts(2), [Verdict::Unreachable; 2]);
}

#[test]
fn an_engine_without_qps_reads_its_sockets_only_when_the_port_says_so() {
    let mut host = Host::new();
    let mut socket = host.adopted_stream();
    host.links.note_qps(false);
    host.poll();
    socket.write_all(&packet(b"late")).unwrap();
    (0..1000).for_each(|_| host.links.receive(16, &mut host.sink));
    assert!(host.sink.payloads.is_empty());
    host.until(|host| host.sink.payloads == [b"late"]);
}

#[test]
fn datagrams_keep_their_bounds_and_their_order_in_runs() {
    let [from, first, second] = [(); 3].map(|()| bind_datagrams(at_port(HOST, 0)).unwrap());
    let lens = [100, 100, 40, 100, 200, 200, 200, 1, 1, 4124, 4124, 4124, 4123, 4124, 9, 9];
    let (mut departures, mut expected) = (Departures::default(), [Vec::new(), Vec::new()]);
    for (len, nth) in lens.into_iter().zip(0..) {
        let to = usize::from(nth % 6 == 5);
        departures.push([&first, &second][to].local_addr().unwrap(), &[nth], &vec![nth; len - 1]);
        expected[to].push(vec![nth; len]);
    }
    departures.send(&from);
    for (socket, expected) in [first, second].iter().zip(expected) {
        let (mut arrivals, mut got) = (Arrivals::default(), Vec::new());
        Host::new().until(|_| {
            arrivals.fill(socket);
            got.extend(std::iter::from_fn(|| arrivals.take().map(<[u8]>::to_vec)));
            got.len() >= expected.len()
        });
        assert!(got == expected);
    }
}

#[test]
fn datagrams_fit_the_packets_of_common_networks() {
    let fitted = [1280, 1500, 9000, 65_535].map(mtu_within);
    assert_eq!(fitted, [Mtu::B1024, Mtu::B1024, Mtu::B4096, Mtu::B4096]);
}

#[test]
fn a_process_without_descriptors_says_so_and_recovers() {
    scarcity::alone(|| {
        let mut host = Host::new();
        let listener = TcpListener::bind((HOST.ip(), 0)).unwrap();
        let port = listener.local_addr().unwrap().port();
        host.contact().accept(&invitation(Entrance::Streams { port })).unwrap();
        let hint = &mut LinkHint::default();
        let packet = Outgoing { peer: &PEER, route: &ROUTE, payload: Span::EMPTY, tag: None };
        // SAFETY: the payload is empty.
        let sent = scarcity::with_free_descriptors(0, || unsafe { host.links.send(&packet, hint) });
        assert_eq!(sent, Err(Refusal::Exhausted));

        host.invited_stream().write_all(&super::packet(b"patient")).unwrap();
        scarcity::starve_accepts(host.port.descriptor().unwrap(), || host.port.serve());
        host.until(|host| host.sink.payloads == [b"patient"]);
    });
}
