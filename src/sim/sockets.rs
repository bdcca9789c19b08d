//! The stream sockets of a simulation, on which nodes shake hands and exchange heartbeats.
//!
//! All nodes share one space of addresses, and an address belongs to whoever listens on it. Like
//! TCP, a stream loses nothing: what a partition stops arrives when it heals.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, Read};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Host;
use crate::control::network::{Ends, Network, SocketId};
use crate::{Error, ErrorKind};

const FIRST_EPHEMERAL_PORT: u16 = 32_768;

/// One end of a stream. The dialler's is even, and the other is the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct EndId(u64);

impl EndId {
    fn other(self) -> Self {
        Self(self.0 ^ 1)
    }
}

struct End {
    host: Host,
    peer_host: Host,
    ends: Ends,
    /// `None` until it has been accepted.
    socket: Option<SocketId>,
    /// `None` until the dial has been answered.
    welcome: Option<bool>,
    received: VecDeque<u8>,
    peer_closed: bool,
}

enum Socket {
    Listener(SocketAddr, VecDeque<EndId>),
    Stream(EndId),
    Failed(Error),
}

enum Content {
    Dial(Ends),
    Answer { welcome: bool },
    Bytes(Vec<u8>),
    Close,
}

struct Segment {
    due: Instant,
    from: Host,
    to: Host,
    end: EndId,
    content: Content,
}

pub(super) struct Internet {
    now: Instant,
    pub latency: Duration,
    sockets: BTreeMap<(Host, SocketId), Socket>,
    ends: BTreeMap<EndId, End>,
    streams: u64,
    ready: BTreeMap<Host, Vec<SocketId>>,
    /// In order of sending, which no later change of latency upsets.
    under_way: VecDeque<Segment>,
    held: Vec<Segment>,
    partitions: BTreeSet<(Host, Host)>,
}

impl Internet {
    pub fn new(now: Instant, latency: Duration) -> Self {
        let (sockets, ends, streams, ready, under_way, held, partitions) = Default::default();
        Self { now, latency, sockets, ends, streams, ready, under_way, held, partitions }
    }

    pub fn set_partition(&mut self, a: Host, b: Host, parted: bool) {
        if parted {
            self.partitions.insert((a.min(b), a.max(b)));
        } else {
            self.partitions.remove(&(a.min(b), a.max(b)));
            self.held.drain(..).rev().for_each(|segment| self.under_way.push_front(segment));
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        let ready = (!self.ready.is_empty()).then_some(self.now);
        ready.or(self.under_way.front().map(|segment| segment.due))
    }

    pub fn advance_to(&mut self, now: Instant) {
        self.now = now;
        while let Some(segment) = self.under_way.pop_front_if(|segment| segment.due <= now) {
            let Segment { from, to, .. } = segment;
            if self.partitions.contains(&(from.min(to), from.max(to))) {
                self.held.push(segment);
            } else {
                self.deliver(segment);
            }
        }
    }

    fn send(&mut self, from: Host, to: Host, end: EndId, content: Content) {
        self.under_way.push_back(Segment { due: self.now + self.latency, from, to, end, content });
    }

    fn deliver(&mut self, Segment { from, to, end: id, content, .. }: Segment) {
        if let Content::Dial(ends) = content {
            let welcome = self.take_call(from, to, id, ends);
            return self.send(to, from, id.other(), Content::Answer { welcome });
        }
        let Some(end) = self.ends.get_mut(&id) else { return };
        match content {
            Content::Answer { welcome } => end.welcome = Some(welcome),
            Content::Bytes(bytes) => end.received.extend(bytes),
            Content::Close | Content::Dial(_) => end.peer_closed = true,
        }
        self.ready.entry(to).or_default().extend(end.socket);
    }

    fn take_call(&mut self, from: Host, to: Host, id: EndId, ends: Ends) -> bool {
        let Some(key) = self.listener_at(ends.local).filter(|&(host, _)| host == to) else {
            return false;
        };
        if let Some(Socket::Listener(_, backlog)) = self.sockets.get_mut(&key) {
            backlog.push_back(id);
        }
        self.add_end(id, to, from, ends).welcome = Some(true);
        self.ready.entry(to).or_default().push(key.1);
        true
    }

    fn add_end(&mut self, id: EndId, host: Host, peer_host: Host, ends: Ends) -> &mut End {
        let (socket, welcome, received, peer_closed) = Default::default();
        let end = End { host, peer_host, ends, socket, welcome, received, peer_closed };
        self.ends.entry(id).or_insert(end)
    }

    fn listener_at(&self, address: SocketAddr) -> Option<(Host, SocketId)> {
        let overlaps = |bound: &SocketAddr| {
            let any_ip = bound.ip().is_unspecified() || address.ip().is_unspecified();
            bound.port() == address.port() && (any_ip || bound.ip() == address.ip())
        };
        let mut sockets = self.sockets.iter();
        let found =
            sockets.find(|(_, socket)| matches!(socket, Socket::Listener(at, _) if overlaps(at)));
        found.map(|(&key, _)| key)
    }

    fn start_dial(&mut self, host: Host, id: SocketId, address: &str) -> Result<EndId, Error> {
        let peer = address.replace("localhost", "127.0.0.1").parse().map_err(|_| {
            Error::new(ErrorKind::Unreachable, "a simulation looks up no names; give an IP address")
        })?;
        let (peer_host, _) = self.listener_at(peer).ok_or_else(refused)?;
        self.streams += 1;
        let ip = Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() + host.0 as u32);
        let local = SocketAddr::from((ip, FIRST_EPHEMERAL_PORT | self.streams as u16));
        let end = EndId(2 * self.streams);
        self.add_end(end, host, peer_host, Ends { local, peer }).socket = Some(id);
        self.send(host, peer_host, end.other(), Content::Dial(Ends { local: peer, peer: local }));
        Ok(end)
    }

    fn end_of(&mut self, host: Host, socket: SocketId) -> io::Result<(EndId, &mut End)> {
        let Some(&Socket::Stream(id)) = self.sockets.get(&(host, socket)) else {
            return Err(io::ErrorKind::NotConnected.into());
        };
        Ok((id, self.ends.get_mut(&id).ok_or(io::ErrorKind::NotConnected)?))
    }

    fn close(&mut self, host: Host, socket: SocketId) {
        let ids = match self.sockets.remove(&(host, socket)) {
            Some(Socket::Listener(_, backlog)) => backlog,
            Some(Socket::Stream(id)) => [id].into(),
            Some(Socket::Failed(_)) | None => return,
        };
        for id in ids {
            if let Some(end) = self.ends.remove(&id) {
                self.send(end.host, end.peer_host, id.other(), Content::Close);
            }
        }
    }
}

fn refused() -> Error {
    crate::control::tcp::explain(io::ErrorKind::ConnectionRefused.into())
}

/// One node's sockets, which close with it.
pub(super) struct Sockets {
    pub internet: Arc<Mutex<Internet>>,
    pub host: Host,
}

impl Network for Sockets {
    fn listen(&mut self, id: SocketId, mut address: SocketAddr) -> io::Result<SocketAddr> {
        let mut internet = self.internet.lock();
        let ip = address.ip();
        let mut ports = match address.port() {
            0 => FIRST_EPHEMERAL_PORT..=u16::MAX,
            port => port..=port,
        };
        let free = ports.find(|&port| internet.listener_at((ip, port).into()).is_none());
        address.set_port(free.ok_or(io::ErrorKind::AddrInUse)?);
        internet.sockets.insert((self.host, id), Socket::Listener(address, VecDeque::new()));
        Ok(address)
    }

    fn accept(&mut self, listener: SocketId, id: SocketId) -> io::Result<Ends> {
        let mut internet = self.internet.lock();
        let waiting = match internet.sockets.get_mut(&(self.host, listener)) {
            Some(Socket::Listener(_, backlog)) => backlog.pop_front(),
            _ => None,
        };
        let stream = Socket::Stream(waiting.ok_or(io::ErrorKind::WouldBlock)?);
        internet.sockets.insert((self.host, id), stream);
        internet.ready.entry(self.host).or_default().push(id);
        let (_, end) = internet.end_of(self.host, id)?;
        end.socket = Some(id);
        Ok(end.ends)
    }

    fn dial(&mut self, id: SocketId, address: &str) {
        let mut internet = self.internet.lock();
        let socket =
            internet.start_dial(self.host, id, address).map_or_else(Socket::Failed, Socket::Stream);
        internet.sockets.insert((self.host, id), socket);
        internet.ready.entry(self.host).or_default().push(id);
    }

    fn dialled(&mut self, id: SocketId) -> Option<Result<Ends, Error>> {
        let mut internet = self.internet.lock();
        if let Socket::Failed(error) = internet.sockets.get(&(self.host, id))? {
            return Some(Err(error.clone()));
        }
        let (_, end) = internet.end_of(self.host, id).ok()?;
        Some(if end.welcome? { Ok(end.ends) } else { Err(refused()) })
    }

    fn read(&mut self, id: SocketId, into: &mut [u8]) -> io::Result<usize> {
        let mut internet = self.internet.lock();
        let (_, end) = internet.end_of(self.host, id)?;
        if end.received.is_empty() && !end.peer_closed {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        end.received.make_contiguous();
        end.received.read(into)
    }

    fn write(&mut self, id: SocketId, bytes: &[u8]) -> io::Result<usize> {
        let mut internet = self.internet.lock();
        let (id, &mut End { peer_host, .. }) = internet.end_of(self.host, id)?;
        internet.send(self.host, peer_host, id.other(), Content::Bytes(bytes.to_vec()));
        Ok(bytes.len())
    }

    fn close(&mut self, id: SocketId) {
        self.internet.lock().close(self.host, id);
    }

    fn take_ready(&mut self) -> Vec<SocketId> {
        self.internet.lock().ready.remove(&self.host).unwrap_or_default()
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        let mut internet = self.internet.lock();
        let own = internet.sockets.keys().filter(|(host, _)| *host == self.host);
        for (host, socket) in own.copied().collect::<Vec<_>>() {
            internet.close(host, socket);
        }
        internet.ready.remove(&self.host);
    }
}
