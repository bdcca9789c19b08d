//! The listeners, and the sockets that have come through them but not yet said who they are.
//!
//! Anyone can get this far, so each costs one descriptor and a hello's bytes, for a short time.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use super::socket;
use super::wire::Hello;
use crate::device::DeviceError;
use crate::soft::timer::Timer;

/// Beyond this the oldest makes way, so that idle strangers cannot keep a real peer out.
pub(super) const MAX_UNINTRODUCED: usize = 128;
/// A dialler says hello at its next poll, so this is how long its worker may be away.
pub(super) const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPTS_PER_CALL: usize = 64;
const RETRY_ACCEPT_AFTER: Duration = Duration::from_millis(100);

/// The door's keys in the port's epoll set are this and all above.
pub(super) const FIRST_KEY: u64 = 1 << 32;
const LISTENERS: u64 = FIRST_KEY;
const TIMER: u64 = FIRST_KEY + 1;

#[derive(Debug)]
struct Unintroduced {
    socket: TcpStream,
    hello: [u8; size_of::<Hello>()],
    heard: usize,
    deadline: Instant,
}

#[derive(Debug)]
pub(super) struct Door {
    epoll: Arc<OwnedFd>,
    timer: Timer,
    listeners: BTreeMap<SocketAddr, Weak<TcpListener>>,
    /// Oldest first.
    unintroduced: BTreeMap<u64, Unintroduced>,
    last_key: u64,
    /// When to accept again, if sockets may be waiting that no new edge will announce.
    retry_at: Option<Instant>,
    /// The last accept failed, and that has been reported.
    failing: bool,
}

impl Door {
    pub fn new(epoll: Arc<OwnedFd>) -> io::Result<Self> {
        let timer = Timer::new(&epoll, TIMER)?;
        let (listeners, unintroduced, retry_at, failing) = Default::default();
        Ok(Self { epoll, timer, listeners, unintroduced, last_key: TIMER, retry_at, failing })
    }

    /// Listens at `address` for as long as anyone holds what this returns.
    pub fn listener(&mut self, address: SocketAddr) -> io::Result<Arc<TcpListener>> {
        if let Some(listener) = self.listeners.get(&address).and_then(Weak::upgrade) {
            return Ok(listener);
        }
        let listener = Arc::new(socket::listen(address)?);
        // Edge-triggered, or running out of descriptors would make the reader of events spin.
        let on_arrival = EventFlags::IN | EventFlags::ET;
        epoll::add(&self.epoll, &listener, EventData::new_u64(LISTENERS), on_arrival)?;
        self.listeners.retain(|_, listener| listener.strong_count() > 0);
        self.listeners.insert(address, Arc::downgrade(&listener));
        Ok(listener)
    }

    /// Acts on one ready key, and passes on each socket that has said all of a hello.
    pub fn serve(&mut self, key: u64, now: Instant, admit: &mut impl FnMut(TcpStream, Hello)) {
        if let Some(waiting) = self.take(key) {
            self.hear(key, waiting, admit);
        }
        if key == LISTENERS || self.retry_at.is_some_and(|due| due <= now) {
            self.accept_some(now, admit);
        }
        while let Some((&oldest, waiting)) = self.unintroduced.first_key_value()
            && (waiting.deadline <= now || self.unintroduced.len() > MAX_UNINTRODUCED)
        {
            self.take(oldest);
        }
        self.set_timer(now);
    }

    fn accept_some(&mut self, now: Instant, admit: &mut impl FnMut(TcpStream, Hello)) {
        self.retry_at = None;
        for listener in self.listeners.values().filter_map(Weak::upgrade).collect::<Vec<_>>() {
            let retry_at = self.accept_from(&listener, now, admit);
            self.retry_at = self.retry_at.into_iter().chain(retry_at).min();
        }
    }

    /// Returns when to come back, unless none is left.
    fn accept_from(
        &mut self,
        listener: &TcpListener,
        now: Instant,
        admit: &mut impl FnMut(TcpStream, Hello),
    ) -> Option<Instant> {
        for _ in 0..ACCEPTS_PER_CALL {
            match socket::accept(listener) {
                Ok(socket) => {
                    (self.last_key, self.failing) = (self.last_key + 1, false);
                    let deadline = now + HELLO_TIMEOUT;
                    let waiting = Unintroduced { socket, hello: [0; _], heard: 0, deadline };
                    self.hear(self.last_key, waiting, admit);
                }
                Err(Errno::AGAIN) => return None,
                Err(Errno::CONNABORTED) => {}
                Err(error) => {
                    if !std::mem::replace(&mut self.failing, true) {
                        tracing::warn!("{}", DeviceError::os("accept a data stream", error));
                    }
                    return Some(now + RETRY_ACCEPT_AFTER);
                }
            }
        }
        Some(now)
    }

    /// Reads no further than the hello, since what follows is the engine's.
    fn hear(
        &mut self,
        key: u64,
        mut waiting: Unintroduced,
        admit: &mut impl FnMut(TcpStream, Hello),
    ) {
        match waiting.socket.read(&mut waiting.hello[waiting.heard..]) {
            Ok(len @ 1..) => waiting.heard += len,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => return,
        }
        if waiting.heard == waiting.hello.len() {
            return admit(waiting.socket, zerocopy::transmute!(waiting.hello));
        }
        let data = EventData::new_u64(key);
        if epoll::add(&self.epoll, &waiting.socket, data, EventFlags::IN).is_ok() {
            self.unintroduced.insert(key, waiting);
        }
    }

    fn take(&mut self, key: u64) -> Option<Unintroduced> {
        let waiting = self.unintroduced.remove(&key)?;
        let _ = epoll::delete(&self.epoll, &waiting.socket);
        Some(waiting)
    }

    fn set_timer(&self, now: Instant) {
        let oldest = self.unintroduced.values().next().map(|waiting| waiting.deadline);
        let due = oldest.into_iter().chain(self.retry_at).min();
        self.timer.set(due.map(|due| due.saturating_duration_since(now)));
    }
}
