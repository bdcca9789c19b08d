//! The fuzz target of the link: a stream that is cut anywhere and sometimes damaged, against a
//! parser written from the specification. Now and then, a hello and a datagram as well.

use std::net::UdpSocket;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use verbline_fuzz::{Input, target};

use super::*;
use crate::soft::fuzz::{self, Offered, Recorder, Sends, ZEROS, verdict_on};
use crate::soft::link::{MAX_MESSAGE, Slot};
use crate::soft::operation::MAX_TRANSFER;
use crate::soft::shares::Share;
use crate::soft::tcp::station::Station;
use crate::soft::tcp::wire::{DatagramHeader, HEADER_LEN};

target!(fuzz_tcp_link, run: tcp_link, seeds: 400, heap: 24 << 20);

const SERVICES: [Service; 2] = [Service::Rc, Service::Xrc];

/// What a stream offers if its receipts are all in order, and whether it is then malformed.
fn model(mut bytes: &[u8]) -> (Vec<Offered>, bool) {
    let (mut offered, mut round) = (Vec::new(), false);
    while let Some((header, rest)) = bytes.split_first_chunk::<HEADER_LEN>() {
        let [_, len, source, destination, srq, key] =
            std::array::from_fn(|index| u32::from_le_bytes(header.as_chunks().0[index]));
        let service = match *header {
            [3, _, 0 | 2..=5, ..] | [3, _, 1, ..32, ..] => {
                bytes = rest;
                continue;
            }
            [1 | 4, ..] if len as usize <= MAX_MESSAGE => Service::Rc,
            [2 | 5, ..] if len as usize <= MAX_MESSAGE => Service::Xrc,
            _ => return (offered, true),
        };
        let Some((mut payload, rest)) = rest.split_at_checked(len as usize) else { break };
        bytes = rest;
        if (header[1] != 0) != round {
            continue;
        }
        let mut operation = None;
        if header[0] >= 4 {
            let Some((words, data)) = payload.split_first_chunk::<32>() else {
                return (offered, true);
            };
            let words = std::array::from_fn(|index| u64::from_le_bytes(words.as_chunks().0[index]));
            (operation, payload) = (Operation::decode(words), data);
            if operation.is_none() || data.len() > MAX_TRANSFER {
                return (offered, true);
            }
        }
        let (source, destination, srq) = (source.into(), destination.into(), srq.into());
        let route = Route { service, source, destination, srq, key };
        offered.push(Offered::new(route, operation, payload));
        round ^= verdict_on(&route).rewinds();
    }
    (offered, false)
}

fn frame(input: &mut Input<'_>, unanswered: usize, long: bool) -> Vec<u8> {
    let (route, round) = (fuzz::route(input, &SERVICES), input.any());
    let payload = match long {
        true => &ZEROS[..input.pick(&[MAX_TRANSFER, MAX_TRANSFER + 1, MAX_MESSAGE])],
        false => input.bytes(40),
    };
    let (frame, body) = match input.within(0..=3) {
        0 if unanswered > 0 => {
            let refusal = [Verdict::NotReady, Verdict::Denied].map(Some);
            let refusal = input.pick(&[None, None, None, refusal[0], refusal[1]]);
            let delivered = input.pick(&[0, 0, 1, unanswered as u32]);
            (Frame::Receipt { delivered, refusal }, Vec::new())
        }
        1 => {
            let body = [&fuzz::operation(input).map(u64::to_le_bytes).concat(), payload].concat();
            (Frame::Transfer { route, round, len: body.len() }, body)
        }
        _ => (Frame::Packet { route, round, len: payload.len() }, payload.to_vec()),
    };
    let mut header = frame.encode().as_bytes().to_vec();
    if input.one_in(32) {
        input.damage(&mut header);
    }
    [header, body].concat()
}

/// How many packets the receipts in a stream answer.
fn answered(mut bytes: &[u8]) -> usize {
    let mut count = 0;
    while let Some(frame) = Frame::decode(bytes).unwrap() {
        if let Frame::Receipt { delivered, refusal } = frame {
            count += delivered as usize + usize::from(refusal.is_some());
        }
        bytes = &bytes[frame.len()..];
    }
    count
}

/// Returns whether the engine's end is open.
fn drain(mut socket: &UnixStream, into: &mut Vec<u8>) -> bool {
    socket.read_to_end(into).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

fn stream(input: &mut Input<'_>) {
    let _no_children = scarcity::no_children();
    let port = Port::open(Options::default()).unwrap();
    let station = Arc::new(Station::open(&port, Endpoint(1)).unwrap());
    port.directory.lock().add(Secret([1; 16]), HOST);
    port.directory.lock().note(&Secret([1; 16]), &invitation(Entrance::None)).unwrap();
    // Unlike loopback TCP, a pair has each byte there at once, and leaves no port behind.
    let (mut socket, theirs) = UnixStream::pair().unwrap();
    [&socket, &theirs].iter().for_each(|end| end.set_nonblocking(true).unwrap());
    station.accepted.push((PEER, OwnedFd::from(theirs).into(), Share::default()));
    let mut links = TcpLinks::new(station);
    links.note_qps(true);
    links.tend();

    let (mut recorder, mut sends) = (Recorder::default(), Sends::default());
    let (mut bytes, mut written, mut heard, mut has_sent) = (Vec::new(), 0, Vec::new(), false);
    while input.has_more() {
        match input.within(0..=15) {
            0..5 => {
                let long = bytes.len() < MAX_MESSAGE && input.one_in(32);
                bytes.extend(frame(input, sends.awaited.len(), long));
            }
            5..9 => {
                let most = if input.any() { input.within(1..=50) } else { usize::MAX };
                let piece = &bytes[written..][..most.min(bytes.len() - written)];
                written += socket.write(piece).unwrap_or(0);
            }
            9..12 => links.receive(input.pick(&[1, 2, 16]), &mut recorder),
            12 => drop(sends.settle(&mut links, true)),
            13 if heard.len() < 1 << 20 && sends.awaited.len() < 8 => {
                let route = fuzz::route(input, &SERVICES);
                sends.send(input, &mut links, &PEER, &route);
                has_sent = true;
            }
            14 if input.one_in(4) => sends.withdraw(&mut links, Slot(input.within(0..=1))),
            _ => _ = drain(&socket, &mut heard),
        }
    }

    let (mut open, mut settled) = (true, false);
    while open && !settled {
        let (all_written, heard_before) = (written == bytes.len(), heard.len());
        written += socket.write(&bytes[written..]).unwrap_or(0);
        (0..3).for_each(|_| links.receive(usize::MAX, &mut recorder));
        sends.settle(&mut links, true);
        links.prepare_sleep();
        open = drain(&socket, &mut heard);
        settled = all_written && heard.len() == heard_before;
    }
    let (offered, malformed) = model(&bytes);
    assert!(offered.starts_with(&recorder.0), "{:?} is not {offered:?}", recorder.0);
    if open {
        assert!(!malformed && offered.len() == recorder.0.len());
        assert_eq!(answered(&heard), offered.len());
    } else {
        // The model does not judge receipts, which also come of damage.
        let has_receipts = has_sent || bytes.contains(&3);
        assert!(malformed || has_receipts, "a good stream was ended");
    }
    drop(socket);
    links.receive(1, &mut recorder);
    sends.settle(&mut links, true);
    assert!(sends.awaited.is_empty(), "a send outlived its stream");
}

/// Changes one bit, if there is a byte at the place that it picks and returns.
fn flip(input: &mut Input<'_>, bytes: &mut [u8]) -> usize {
    let place = input.within(0..=bytes.len());
    bytes.iter_mut().skip(place).take(1).for_each(|byte| *byte ^= 1 << input.within(0..=7));
    place
}

fn entrances(input: &mut Input<'_>) {
    let mut host = Host::new();
    let (address, secret) = host.open(Opening::Datagrams(QP));
    let header = DatagramHeader::new(secret, &ROUTE);
    let mut forged = [header.as_bytes(), input.bytes(8)].concat();
    let has_secret = flip(input, &mut forged) >= size_of::<Secret>();
    forged.truncate(input.within(0..=64));
    let sender = UdpSocket::bind((HOST.ip(), 0)).unwrap();
    for bytes in [&forged, &[header.as_bytes(), b"the last one"].concat()] {
        sender.send_to(bytes, address).unwrap();
    }
    host.until(|host| host.sink.payloads.pop_if(|last| last == b"the last one").is_some());
    let payload = forged.get(size_of_val(&header)..).filter(|_| has_secret);
    assert_eq!(host.sink.payloads.pop().as_deref(), payload);

    let (address, secret) = host.open(Opening::Connected);
    let mut bytes = hello(secret).as_bytes().to_vec();
    // Only the dialler's own endpoint may be anything.
    let is_good = matches!(flip(input, &mut bytes), 24 | 26);
    bytes.extend(packet(b"hi"));
    let (first, rest) = bytes.split_at(input.within(0..=25));
    let mut socket = connect(address, first);
    rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO)).unwrap();
    host.poll();
    socket.write_all(rest).unwrap();
    host.until(|host| !host.sink.payloads.is_empty() || is_closed(&socket));
    assert_eq!(host.sink.payloads == [b"hi"], is_good);
}

fn tcp_link(input: &mut Input<'_>) {
    if input.one_in(16) { entrances(input) } else { stream(input) }
}
