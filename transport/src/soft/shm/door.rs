//! The listener, and the sockets that have come through it but not yet said hello.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};

use super::handshake::Hello;
use super::socket::{Files, Listener, Message, Process, Socket};
use crate::device::{DeviceError, Gid};
use crate::soft::timer::Timer;

/// Beyond this the process that has the most loses its oldest.
pub(super) const MAX_UNINTRODUCED: usize = 256;
/// A dialler says hello straight after it connects.
pub(super) const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPTS_PER_CALL: usize = 256;
const RETRY_ACCEPT_AFTER: Duration = Duration::from_millis(100);

/// The door's keys in the port's epoll set are this and all above.
pub(super) const FIRST_KEY: u64 = 1 << 32;
const LISTENER: u64 = FIRST_KEY;
const TIMER: u64 = FIRST_KEY + 1;

/// Takes a socket with its first message.
pub(super) trait Admit: FnMut(Socket, &[u8], Files) {}

impl<F: FnMut(Socket, &[u8], Files)> Admit for F {}

#[derive(Debug)]
struct Unintroduced {
    socket: Socket,
    deadline: Instant,
}

#[derive(Debug)]
pub(super) struct Door {
    epoll: Arc<OwnedFd>,
    listener: Listener,
    timer: Timer,
    /// Oldest first.
    unintroduced: BTreeMap<u64, Unintroduced>,
    last_key: u64,
    /// When to accept again, if sockets may be waiting that no new edge will announce.
    retry_at: Option<Instant>,
    /// The last accept failed, and that has been reported.
    failing: bool,
}

impl Door {
    pub fn open(gid: Gid, epoll: Arc<OwnedFd>) -> io::Result<Self> {
        let (listener, timer) = (Listener::bind(gid)?, Timer::new(&epoll, TIMER)?);
        // Edge-triggered, or running out of descriptors would make the reader of events spin.
        let on_arrival = EventFlags::IN | EventFlags::ET;
        epoll::add(&epoll, &listener, EventData::new_u64(LISTENER), on_arrival)?;
        let (unintroduced, retry_at, failing) = Default::default();
        Ok(Self { epoll, listener, timer, unintroduced, last_key: TIMER, retry_at, failing })
    }

    /// Acts on one ready key.
    pub fn serve(&mut self, key: u64, now: Instant, admit: &mut impl Admit) {
        if let Some(waiting) = self.take(key) {
            self.hear(key, waiting, admit);
        }
        if key == LISTENER || self.retry_at.is_some_and(|due| due <= now) {
            self.retry_at = self.accept_some(now, admit);
        }
        while let Some((&oldest, waiting)) = self.unintroduced.first_key_value()
            && waiting.deadline <= now
        {
            self.take(oldest);
        }
        let oldest = self.unintroduced.values().next().map(|waiting| waiting.deadline);
        let due = oldest.into_iter().chain(self.retry_at).min();
        self.timer.set(due.map(|due| due.saturating_duration_since(now)));
    }

    /// Anyone on the host can knock, so only so many are let in at a time. Returns when to come
    /// back, unless none is left.
    fn accept_some(&mut self, now: Instant, admit: &mut impl Admit) -> Option<Instant> {
        for _ in 0..ACCEPTS_PER_CALL {
            match self.listener.accept() {
                Ok(socket) => {
                    (self.last_key, self.failing) = (self.last_key + 1, false);
                    let waiting = Unintroduced { socket, deadline: now + HELLO_TIMEOUT };
                    self.hear(self.last_key, waiting, admit);
                }
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return None,
                Err(error) => {
                    if !std::mem::replace(&mut self.failing, true) {
                        tracing::warn!("{}", DeviceError::os("accept a shared-memory link", error));
                    }
                    return Some(now + RETRY_ACCEPT_AFTER);
                }
            }
        }
        Some(now)
    }

    fn hear(&mut self, key: u64, waiting: Unintroduced, admit: &mut impl Admit) {
        // One more, so that a longer message is not taken for a hello.
        let mut bytes = [0; size_of::<Hello>() + 1];
        match waiting.socket.receive(&mut bytes) {
            Message::Data(len, files) => admit(waiting.socket, &bytes[..len], files),
            Message::NotYet => {
                let data = EventData::new_u64(key);
                if epoll::add(&self.epoll, &waiting.socket, data, EventFlags::IN).is_ok() {
                    self.unintroduced.insert(key, waiting);
                }
                if self.unintroduced.len() > MAX_UNINTRODUCED {
                    self.make_way();
                }
            }
            Message::Closed => {}
        }
    }

    fn make_way(&mut self) {
        let mut holdings = BTreeMap::<Process, (usize, u64)>::new();
        for (&key, waiting) in &self.unintroduced {
            holdings.entry(waiting.socket.process).or_insert((0, key)).0 += 1;
        }
        if let Some((_, oldest)) = holdings.into_values().max() {
            self.take(oldest);
        }
    }

    fn take(&mut self, key: u64) -> Option<Unintroduced> {
        let waiting = self.unintroduced.remove(&key)?;
        let _ = epoll::delete(&self.epoll, &waiting.socket);
        Some(waiting)
    }
}
