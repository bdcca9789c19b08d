//! Past a limit the refusal names it, and the other peers go on.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{Resource, getrlimit, setrlimit};
use verbline::{ErrorKind, Node, Peer, SharedKey, Worker};

use crate::raw::{self, Raw};
use crate::{next_outcome, worker};

/// More than may be shaking hands.
const CROWD: usize = 600;

fn assert_refused(outcome: Result<(), verbline::Error>, ending: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
    assert!(error.to_string().ends_with(ending), "{error}");
}

#[test]
fn a_peer_too_many_is_refused_until_another_leaves() {
    let server = Node::builder().max_peers(2).listen("127.0.0.1:0").start().unwrap();
    server.serve("echo", |request| async move { Ok(request.into_body()) }).unwrap();
    let address = server.local_addr().unwrap();
    let _stranger = TcpStream::connect(address).unwrap();
    let nodes = [(); 3].map(|()| Node::builder().start().unwrap());
    let [first, second, third] = nodes.map(|node| (node.peer(address), node));
    let call = |(peer, _): &(Peer, Node)| peer.call("echo", "").wait().map(drop);
    call(&first).and(call(&second)).unwrap();
    assert_refused(call(&third), "its limit of 2 peers; raise `max_peers`");
    call(&first).unwrap();
    first.1.peer(format!("localhost:{}", address.port())).connect().wait().unwrap();
    drop(second);
    crate::eventually("there is room again", || call(&third).is_ok());
}

#[test]
fn one_peer_cannot_take_all_of_a_workers_connections() {
    let mut server = Worker::builder().max_connections(4).build().unwrap();
    let address = server.listen("127.0.0.1:0").unwrap();
    let mut connect = |client: &mut Worker| {
        let connection = client.connect(address).unwrap();
        next_outcome(client, &mut [&mut server]).map(|()| connection)
    };
    let (mut greedy, mut other) = (worker(), worker());
    let [held, ..] = [(); 3].map(|()| connect(&mut greedy).unwrap());
    let remedy = "3 connections from one peer; raise `max_connections_per_peer`";
    assert_refused(connect(&mut greedy).map(drop), remedy);
    connect(&mut other).unwrap();
    greedy.abort(held);
    next_outcome(&mut greedy, &mut []).unwrap_err();
    crate::eventually("its share is free again", || connect(&mut greedy).is_ok());
}

/// A stranger on another loopback address, who starts a greeting and never ends it.
fn loiterer(address: SocketAddr) -> TcpStream {
    let socket =
        socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
    rustix::net::bind(&socket, &SocketAddr::from(([127, 0, 0, 2], 0))).unwrap();
    rustix::net::connect(&socket, &address).unwrap();
    let mut stream = TcpStream::from(socket);
    stream.write_all(b"VERBLINE\x00\x10\x01").unwrap();
    stream
}

#[test]
fn a_crowd_of_slow_strangers_displaces_only_its_own_handshakes() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
    let mut server = Worker::builder().connect_timeout(10 * crate::PATIENCE).build().unwrap();
    let address = server.listen("127.0.0.1:0").unwrap();
    let mut distant = Raw::dial(address);
    distant.send(&raw::greeting(false));
    distant.receive().unwrap();

    let mut crowd: Vec<_> = (0..CROWD).map(|_| loiterer(address)).collect();
    let mut client = worker();
    client.connect(address).unwrap();
    next_outcome(&mut client, &mut [&mut server]).unwrap();
    distant.send(raw::INTRODUCE);
    assert_eq!(distant.receive().unwrap()[0], raw::WELCOME);
    for displaced in &mut crowd[..CROWD - 512] {
        displaced.set_read_timeout(Some(crate::PATIENCE)).unwrap();
        let mut heard = Vec::new();
        let end = displaced.read_to_end(&mut heard).map_err(|error| error.kind());
        assert_ne!(end, Err(std::io::ErrorKind::WouldBlock));
        let greeting_len = usize::from(u16::from_le_bytes([heard[8], heard[9]]));
        assert_eq!(heard[10 + greeting_len..], [0, 0]);
    }
}

#[test]
fn a_dialler_whose_handshake_is_displaced_is_told_why() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client = Worker::builder().key(SharedKey::new([1; 16]).unwrap()).build().unwrap();
    client.connect(listener.local_addr().unwrap()).unwrap();
    let mut server = Raw::over(listener.accept().unwrap().0);
    server.send(&raw::greeting(true));
    server.send(&[]);
    assert_refused(next_outcome(&mut client, &mut []), "handshakes are under way; try again");
}

#[test]
fn strangers_cannot_take_the_descriptors_that_a_real_peer_needs() {
    let server = crate::liveness::Peer::start_with(|| {
        let mut limit = getrlimit(Resource::Nofile);
        limit.current = Some(128);
        setrlimit(Resource::Nofile, limit).unwrap();
        Worker::builder().connect_timeout(10 * crate::PATIENCE).build().unwrap()
    });
    let _crowd: Vec<_> = (0..150).map(|_| loiterer(server.address)).collect();
    let mut client = Worker::builder().connect_timeout(crate::PATIENCE).build().unwrap();
    client.connect(server.address).unwrap();
    next_outcome(&mut client, &mut []).unwrap();
}
