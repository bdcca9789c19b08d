//! The link against peers that are played by hand, on one thread.

mod fuzz;
mod layout;
mod peers;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;

use parking_lot::RwLockReadGuard;
use zerocopy::IntoBytes;

use super::ShmLinks;
use super::bell::{Bell, Class, Sleep, SleepNumber};
use super::handshake::{Answer, Hello, MAGIC};
use super::memory::Shared;
use super::port::Port;
use super::record::{self, Kind, Label};
use super::ring::{Body, Ring, Writer};
use super::socket::{Listener, Message, Socket};
use crate::device::{Gid, QpNumber, Span, SrqNumber};
use crate::mapping::{Access, Mapping};
use crate::memfd;
use crate::soft::fuzz::{Recorder, Sends};
use crate::soft::link::{Endpoint, Fabric, LinkHint, Links, Outgoing, Peer, Route, Service};
use crate::soft::link::{Slot, Tag, Verdict};
use crate::soft::scarcity;

const SEND_MEMORY_LEN: usize = 8192;
const QP: QpNumber = QpNumber::new(1 << 16);
const ROUTE: Route =
    Route { service: Service::Rc, source: QP, destination: QP, srq: SrqNumber::new(0), key: 0 };

fn random_gid() -> Gid {
    let mut gid = Gid::default();
    crate::fill_random(&mut gid.0).unwrap();
    gid
}

/// One engine's links.
struct Host {
    gid: Gid,
    port: Port,
    links: ShmLinks,
    recorder: Recorder,
    sends: Sends,
    _no_children: RwLockReadGuard<'static, ()>,
}

impl Host {
    fn new() -> Self {
        let (gid, _no_children) = (random_gid(), scarcity::no_children());
        let port = Port::open(gid).unwrap();
        let (links, _) = port.open_endpoint(Endpoint(1), SEND_MEMORY_LEN).unwrap();
        Self {
            gid,
            port,
            links,
            recorder: Recorder::default(),
            sends: Sends::default(),
            _no_children,
        }
    }

    fn poll(&mut self, limit: usize) -> Vec<Verdict> {
        self.port.serve();
        self.links.take_notifications();
        self.links.tend();
        self.links.receive(limit, &mut self.recorder);
        self.sends.settle(&mut self.links, true)
    }

    fn send(&mut self, peer: &Peer, route: &Route, bytes: &'static [u8]) {
        let (start, len) = (bytes.as_ptr().cast_mut(), bytes.len() as u32);
        let tag = Some(Tag { qp: Slot(0), sequence: 0 });
        let packet = Outgoing { peer, route, payload: Span { start, len, ..Span::EMPTY }, tag };
        // SAFETY: the payload is static.
        unsafe { self.links.send(&packet, &mut LinkHint::default()) }.unwrap();
        self.links.announce();
        self.sends.awaited.extend(tag);
    }
}

/// A peer's end of a link to a host.
struct Dialler {
    socket: Socket,
    ring: Shared<Ring>,
    writer: Writer,
    memory: Mapping,
    files: [OwnedFd; 3],
}

impl Dialler {
    fn knock(host: &Host) -> Self {
        let ((ring_file, ring), (sleep_file, _)) =
            (Shared::create().unwrap(), Shared::<Sleep>::create().unwrap());
        let (memory_file, memory) = memfd::create(SEND_MEMORY_LEN, Access::ReadOnly).unwrap();
        let (socket, files) =
            (Socket::dial(host.gid).unwrap(), [ring_file, sleep_file, memory_file]);
        Self { socket, ring, writer: Writer::default(), memory, files }
    }

    /// Returns the answer.
    fn say(&self, host: &mut Host, hello: &[u8]) -> (Vec<u8>, Vec<OwnedFd>) {
        self.socket.send(hello, &self.files.each_ref().map(AsFd::as_fd)).unwrap();
        host.poll(1);
        receive(&self.socket)
    }

    fn write(&mut self, kind: Kind, len: u32, body: &Body) {
        let label = Label { kind, route: 0, round: false, len };
        self.writer.write(&self.ring, label.encode(), body);
    }
}

fn hello() -> Hello {
    let send_memory = (SEND_MEMORY_LEN as u64).into();
    Hello { magic: MAGIC, send_memory, source: [7; 16], endpoint: 1 }
}

#[track_caller]
fn receive(socket: &Socket) -> (Vec<u8>, Vec<OwnedFd>) {
    let mut bytes = [0; 64];
    let Message::Data(len, files) = socket.receive(&mut bytes) else { panic!("nothing came") };
    (bytes[..len].to_vec(), files.unwrap())
}

/// Discards whatever has come.
fn is_closed(socket: &Socket) -> bool {
    loop {
        match socket.receive(&mut [0; 64]) {
            Message::Data(..) => {}
            last => return matches!(last, Message::Closed),
        }
    }
}

/// A peer that a host can dial.
fn listen() -> (Peer, Listener) {
    let gid = random_gid();
    (Peer { gid, endpoint: Endpoint(2) }, Listener::bind(gid).unwrap())
}

/// A ring as a peer that knows no structure sees it.
fn words(ring: &Ring) -> &[AtomicU64] {
    // SAFETY: these rings are mappings, so their padding is memory like the rest, and atomics
    // allow any access.
    unsafe { std::slice::from_raw_parts(std::ptr::from_ref(ring).cast(), size_of::<Ring>() / 8) }
}
