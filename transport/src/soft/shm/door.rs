//! The listener, and the hello of each socket that comes through it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use super::handshake::Hello;
use super::socket::{Files, Listener, Message, Process, Socket};
use crate::device::Gid;
use crate::soft::lobby::{Lobby, Visitor};

pub(super) const MAX_UNINTRODUCED: usize = 256;

impl Visitor for Socket {
    type Listener = Listener;
    type Origin = Process;
    const MOST_WAITING: usize = MAX_UNINTRODUCED;
    const ACCEPTING: &str = "accept a shared-memory link";

    fn accept(listener: &Listener) -> io::Result<Self> {
        listener.accept()
    }

    fn socket(&self) -> BorrowedFd<'_> {
        self.as_fd()
    }

    fn origin(&self) -> Process {
        self.process
    }
}

#[derive(Debug)]
pub(super) struct Door {
    listener: Listener,
    lobby: Lobby<Socket>,
}

impl Door {
    pub fn open(gid: Gid, epoll: Arc<OwnedFd>) -> io::Result<Self> {
        let (listener, lobby) = (Listener::bind(gid)?, Lobby::new(epoll)?);
        lobby.watch(&listener)?;
        Ok(Self { listener, lobby })
    }

    /// Acts on one ready key, and passes on each socket with its first message.
    pub fn serve(&mut self, key: u64, now: Instant, admit: &mut impl FnMut(Socket, &[u8], Files)) {
        self.lobby.serve(key, now, &[&self.listener], |socket: Socket| {
            // One more, so that a longer message is not taken for a hello.
            let mut bytes = [0; size_of::<Hello>() + 1];
            match socket.receive(&mut bytes) {
                Message::Data(len, files) => admit(socket, &bytes[..len], files),
                Message::NotYet => return Some(socket),
                Message::Closed => {}
            }
            None
        });
    }
}
