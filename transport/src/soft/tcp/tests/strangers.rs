//! What is open, and what those who were not invited can do with it.

use std::net::{TcpListener, UdpSocket};
use std::num::NonZeroU16;

use super::*;
use crate::soft::lobby::{FIRST_KEY, HELLO_TIMEOUT};
use crate::soft::multicast::{Member, Subscriber, Ticket};
use crate::soft::tcp::door::MAX_UNINTRODUCED;
use crate::soft::tcp::wire::DatagramHeader;

#[test]
fn a_wrong_secret_magic_or_version_closes_the_stream_and_delivers_nothing() {
    let mut host = Host::new();
    let (address, secret) = host.open(Opening::Connected);
    let mut near_miss = secret;
    near_miss.0[15] ^= 1;
    let with_magic = |magic: &[u8; 8]| Hello { magic: Magic(*magic), ..hello(secret) };
    for hello in [hello(near_miss), with_magic(b"GET / HT"), with_magic(b"VERBTCP2")] {
        let stranger = connect(address, &[hello.as_bytes(), &packet(b"forged")].concat());
        host.until(|_| is_closed(&stranger));
    }
    let _guest = connect(address, &[hello(secret).as_bytes(), &packet(b"real")].concat());
    host.until(|host| !host.sink.payloads.is_empty());
    assert_eq!(host.sink.payloads, [b"real"]);
}

#[test]
fn silent_strangers_make_way_for_a_guest_and_are_dropped_at_their_deadline() {
    let mut host = Host::new();
    let (address, _) = host.open(Opening::Connected);
    let strangers: Vec<_> = (0..MAX_UNINTRODUCED + 10).map(|_| connect(address, b"VE")).collect();
    let closed = || strangers.iter().filter(|stranger| is_closed(stranger)).count();
    host.until(|_| closed() >= 10);
    let mut guest = host.invited_stream();
    guest.write_all(&packet(b"real")).unwrap();
    host.until(|host| host.sink.payloads == [b"real"]);

    let later = Instant::now() + HELLO_TIMEOUT;
    host.port.door.lock().serve(FIRST_KEY, later, &mut |_, _| panic!("none has said hello"));
    host.until(|_| closed() == strangers.len());
    assert!(!is_closed(&guest));
}

#[test]
fn a_datagram_that_is_cut_too_long_or_without_the_secret_is_dropped() {
    let mut host = Host::new();
    let (address, secret) = host.open(Opening::Datagrams(QP));
    let datagram =
        |secret, payload: &[u8]| [DatagramHeader::new(secret, &ROUTE).as_bytes(), payload].concat();
    let sender = UdpSocket::bind((HOST.ip(), 0)).unwrap();
    for bytes in [
        Vec::new(),
        secret.0.to_vec(),
        datagram(Secret([0; 16]), b"forged"),
        datagram(secret, &[1; 4097]),
        datagram(secret, b"real"),
    ] {
        sender.send_to(&bytes, address).unwrap();
    }
    host.until(|host| !host.sink.payloads.is_empty());
    assert_eq!(host.sink.payloads, [b"real"]);
}

#[test]
fn dropping_the_contact_ends_its_streams_and_closes_its_ports() {
    let mut host = Host::new();
    let [(streams, _), (datagrams, _)] =
        [Opening::Connected, Opening::Datagrams(QP)].map(|opening| host.open(opening));
    let mut guest = host.invited_stream();
    guest.write_all(&packet(b"real")).unwrap();
    host.until(|host| host.sink.payloads == [b"real"]);
    assert!(TcpListener::bind(streams).is_err() && UdpSocket::bind(datagrams).is_err());

    host.contact = None;
    host.until(|_| is_closed(&guest));
    host.until(|_| TcpListener::bind(streams).is_ok() && UdpSocket::bind(datagrams).is_ok());
}

#[test]
fn a_secret_dies_with_its_contact_although_the_port_stays_open_for_another() {
    let mut host = Host::new();
    let other = Arc::clone(&host.port).meet(HOST, HOST).unwrap().unwrap();
    other.invite(Opening::Connected).unwrap();
    let (address, secret) = host.open(Opening::Connected);
    host.contact = None;
    let late = connect(address, &[hello(secret).as_bytes(), &packet(b"late")].concat());
    host.until(|_| is_closed(&late));
    assert!(host.sink.payloads.is_empty());
}

#[test]
fn a_peer_cannot_take_the_name_of_another_or_change_its_own() {
    let host = Host::new();
    let other = Arc::clone(&host.port).meet(HOST, HOST).unwrap().unwrap();
    assert!(other.accept(&invitation(Entrance::None)).is_err());
    let renamed = Invitation { gid: Gid([8; 16]), ..invitation(Entrance::None) };
    assert!(host.contact().accept(&renamed).is_err());
    other.accept(&renamed).unwrap();
}

#[test]
fn a_data_port_that_is_taken_is_refused_with_a_remedy() {
    let taken = TcpListener::bind((HOST.ip(), 0)).unwrap();
    let address = taken.local_addr().unwrap();
    let port = Arc::new(Port::open(Options { port: NonZeroU16::new(address.port()) }).unwrap());
    let error = port.meet(HOST, HOST).unwrap().unwrap().invite(Opening::Connected).unwrap_err();
    let error = error.to_string();
    assert!(error.starts_with(&format!("cannot open the TCP data port {address}: ")), "{error}");
    assert!(error.ends_with("; set another data port, or none"), "{error}");
}

#[test]
fn multicast_is_refused_by_name() {
    let member = Member { port: PEER.gid, qp: QP, ticket: Ticket(1) };
    let group = Gid::from(std::net::IpAddr::from([239, 1, 2, 3]));
    let error = Host::new().port.join(group, member, Subscriber(Box::new(drop))).unwrap_err();
    assert!(error.is_unsupported());
    assert_eq!(
        error.to_string(),
        "cannot join 239.1.2.3: the TCP transport has no multicast; use RDMA or shared memory"
    );
}
