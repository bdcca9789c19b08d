//! The listeners, and the hello of each socket that comes through them.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::socket;
use super::wire::Hello;
use crate::soft::lobby::{Lobby, Visitor};

pub(super) const MAX_UNINTRODUCED: usize = 128;

#[derive(Debug)]
struct Unintroduced {
    socket: TcpStream,
    /// `None` if it has gone already.
    host: Option<IpAddr>,
    hello: [u8; size_of::<Hello>()],
    heard: usize,
}

impl Visitor for Unintroduced {
    type Listener = TcpListener;
    type Origin = Option<IpAddr>;
    const MOST_WAITING: usize = MAX_UNINTRODUCED;
    const ACCEPTING: &str = "accept a data stream";

    fn accept(listener: &TcpListener) -> io::Result<Self> {
        let socket = socket::accept(listener)?;
        let host = socket.peer_addr().ok().map(|address| address.ip());
        Ok(Self { socket, host, hello: [0; _], heard: 0 })
    }

    fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn origin(&self) -> Option<IpAddr> {
        self.host
    }
}

#[derive(Debug)]
pub(super) struct Door {
    listeners: BTreeMap<SocketAddr, Weak<TcpListener>>,
    lobby: Lobby<Unintroduced>,
}

impl Door {
    pub fn new(epoll: Arc<OwnedFd>) -> io::Result<Self> {
        Ok(Self { listeners: BTreeMap::new(), lobby: Lobby::new(epoll)? })
    }

    /// Listens at `address` for as long as anyone holds what this returns.
    pub fn listener(&mut self, address: SocketAddr) -> io::Result<Arc<TcpListener>> {
        if let Some(listener) = self.listeners.get(&address).and_then(Weak::upgrade) {
            return Ok(listener);
        }
        let listener = Arc::new(socket::listen(address)?);
        self.lobby.watch(&listener)?;
        self.listeners.retain(|_, listener| listener.strong_count() > 0);
        self.listeners.insert(address, Arc::downgrade(&listener));
        Ok(listener)
    }

    /// Acts on one ready key, and passes on each socket that has said all of a hello.
    pub fn serve(&mut self, key: u64, now: Instant, admit: &mut impl FnMut(TcpStream, Hello)) {
        let open: Vec<_> = self.listeners.values().filter_map(Weak::upgrade).collect();
        let listeners: Vec<_> = open.iter().map(|listener| &**listener).collect();
        self.lobby.serve(key, now, &listeners, |mut waiting: Unintroduced| {
            // No further than the hello, since what follows is the engine's.
            match waiting.socket.read(&mut waiting.hello[waiting.heard..]) {
                Ok(len @ 1..) => waiting.heard += len,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => return None,
            }
            if waiting.heard < waiting.hello.len() {
                return Some(waiting);
            }
            admit(waiting.socket, zerocopy::transmute!(waiting.hello));
            None
        });
    }
}
