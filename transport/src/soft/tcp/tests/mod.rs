//! The link against plain sockets on loopback, which play peers that misbehave and strangers.

mod fuzz;
mod layout;
mod peers;
mod strangers;

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::port::Port;
use super::wire::{Frame, Hello};
use super::{Options, TcpLinks};
use crate::device::{Contact, Entrance, Gid, Invitation, Opening, QpNumber, Secret, SrqNumber};
use crate::soft::link::{Endpoint, Fabric, Incoming, Links, Peer, Responder, Route, Service};
use crate::soft::link::{Magic, Tag, Verdict};
use crate::soft::operation::Operation;
use crate::soft::scarcity;

const HOST: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 1));
const PEER: Peer = Peer { gid: Gid([7; 16]), endpoint: Endpoint(1) };
const QP: QpNumber = QpNumber::new(1 << 16);
const ROUTE: Route =
    Route { service: Service::Rc, source: QP, destination: QP, srq: SrqNumber::new(0), key: 5 };

/// Keeps the payloads that it is offered, or refuses them all.
#[derive(Default)]
struct Sink {
    payloads: Vec<Vec<u8>>,
    refusal: Option<Verdict>,
}

impl Responder for Sink {
    fn accept(&mut self, packet: &impl Incoming) -> Verdict {
        assert_eq!(packet.source(), PEER.gid);
        self.refusal.unwrap_or_else(|| {
            let mut payload = vec![0; packet.len()];
            // SAFETY: the vector is as long as the packet.
            unsafe { packet.copy_to(payload.as_mut_ptr()) };
            self.payloads.push(payload);
            Verdict::Delivered
        })
    }

    fn accept_transfer(&mut self, packet: &impl Incoming, _: Operation) -> Verdict {
        self.accept(packet)
    }

    unsafe fn accept_short(&mut self, _: &Gid, _: &Route, _: *const u8, _: usize) -> bool {
        false
    }
}

/// One engine's links, on a port that has met [`PEER`].
struct Host {
    port: Arc<Port>,
    links: TcpLinks,
    contact: Option<Box<dyn Contact>>,
    sink: Sink,
    verdicts: Vec<(Tag, Verdict)>,
}

impl Host {
    fn new() -> Self {
        let port = Arc::new(Port::open(Options::default()).unwrap());
        let (mut links, _) = port.open_endpoint(Endpoint(1), 0).unwrap();
        links.note_qps(true);
        let contact = Arc::clone(&port).meet(HOST, HOST).unwrap();
        let host = Self { port, links, contact, sink: Sink::default(), verdicts: Vec::new() };
        host.contact().accept(&invitation(Entrance::None)).unwrap();
        host
    }

    fn contact(&self) -> &dyn Contact {
        self.contact.as_deref().unwrap()
    }

    fn open(&self, opening: Opening) -> (SocketAddr, Secret) {
        let Invitation { secret, entrance, .. } = self.contact().invite(opening).unwrap();
        let (Entrance::Streams { port } | Entrance::Datagrams { port, .. }) = entrance else {
            panic!("nothing was opened");
        };
        (SocketAddr::new(HOST.ip(), port), secret)
    }

    /// The peer's end of a stream that has said its hello.
    fn invited_stream(&self) -> TcpStream {
        let (address, secret) = self.open(Opening::Connected);
        connect(address, hello(secret).as_bytes())
    }

    fn poll(&mut self) {
        self.port.serve();
        self.links.tend();
        self.links.settle(true, &mut self.verdicts);
        self.links.receive(1024, &mut self.sink);
    }

    #[track_caller]
    fn until(&mut self, mut holds: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !holds(self) {
            assert!(Instant::now() < deadline, "it never came to pass");
            self.poll();
            std::thread::yield_now();
        }
    }
}

fn invitation(entrance: Entrance) -> Invitation {
    Invitation { gid: PEER.gid, secret: Secret([9; 16]), entrance }
}

fn hello(secret: Secret) -> Hello {
    Hello { magic: Hello::MAGIC, secret, from_endpoint: 1, to_endpoint: 1 }
}

fn packet(payload: &[u8]) -> Vec<u8> {
    let header = Frame::Packet { route: ROUTE, round: false, len: payload.len() }.encode();
    [header.as_bytes(), payload].concat()
}

fn connect(address: SocketAddr, first: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.write_all(first).unwrap();
    socket.set_nodelay(true).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket
}

/// Discards whatever has come.
fn is_closed(mut socket: &TcpStream) -> bool {
    match socket.read(&mut [0; 4096]) {
        Ok(len) => len == 0,
        Err(error) => error.kind() != ErrorKind::WouldBlock,
    }
}
