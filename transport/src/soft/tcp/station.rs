//! What one engine shares with the port: its epoll set, and the port's news for it.

use std::io;
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::directory::Directory;
use super::held::Sweeper;
use super::port::Port;
use crate::soft::link::{Endpoint, Peer};
use crate::soft::shares::Share;
use crate::{Mailbox, Signal};

pub(super) const READY_BATCH: usize = 64;

/// A socket in an engine's epoll set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Watched {
    Stream(usize),
    Datagrams(usize),
}

impl Watched {
    fn data(self) -> EventData {
        EventData::new_u64(match self {
            Self::Stream(index) => 2 * index as u64,
            Self::Datagrams(index) => 2 * index as u64 + 1,
        })
    }

    fn of(key: u64) -> Self {
        let index = key as usize / 2;
        if key.is_multiple_of(2) { Self::Stream(index) } else { Self::Datagrams(index) }
    }
}

/// Something that the engine can check for at the cost of a load.
#[derive(Default)]
pub(super) struct Flag(AtomicBool);

impl Flag {
    pub fn set(&self) {
        self.0.store(true, Ordering::Release);
    }

    #[inline]
    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn take(&self) -> bool {
        self.is_set() && self.0.swap(false, Ordering::Acquire)
    }
}

pub(super) struct Station {
    pub endpoint: Endpoint,
    pub directory: Arc<Mutex<Directory>>,
    pub sweeper: Arc<Sweeper>,
    pub accepted: Mailbox<(Peer, TcpStream, Share)>,
    /// A peer has left the directory, or may now send datagrams here.
    pub directory_changed: Flag,
    /// A socket became ready while the port was watching.
    pub stirred: Flag,
    pub signal: Signal,
    epoll: OwnedFd,
    port_epoll: Arc<OwnedFd>,
}

impl Station {
    const SIGNAL: u64 = u64::MAX;

    pub fn open(port: &Port, endpoint: Endpoint) -> io::Result<Self> {
        let (signal, epoll) = (Signal::new()?, epoll::create(CreateFlags::CLOEXEC)?);
        epoll::add(&epoll, &signal, EventData::new_u64(Self::SIGNAL), EventFlags::IN)?;
        Ok(Self {
            endpoint,
            directory: Arc::clone(&port.directory),
            sweeper: Arc::clone(&port.sweeper),
            accepted: Mailbox::default(),
            directory_changed: Flag(AtomicBool::new(true)),
            stirred: Flag::default(),
            signal,
            epoll,
            port_epoll: Arc::clone(&port.epoll),
        })
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.accepted.has_mail() || self.directory_changed.is_set()
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub fn watch(&self, socket: impl AsFd, watched: Watched) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, socket, watched.data(), EventFlags::IN)?)
    }

    /// Whether room to write makes the socket ready too.
    pub fn watch_room(&self, socket: impl AsFd, watched: Watched, wanted: bool) -> io::Result<()> {
        let room = if wanted { EventFlags::OUT } else { EventFlags::empty() };
        Ok(epoll::modify(&self.epoll, socket, watched.data(), EventFlags::IN | room)?)
    }

    /// Closing the socket would do, were it not for copies that others may hold.
    pub fn unwatch(&self, socket: impl AsFd) {
        let _ = epoll::delete(&self.epoll, socket);
    }

    #[inline]
    pub fn for_each_ready(&self, mut on_ready: impl FnMut(Watched)) {
        for_each_key(&self.epoll, |key| match key {
            // What it announces is looked for by every poll, and again before sleeping.
            Self::SIGNAL => self.signal.clear(),
            _ => on_ready(Watched::of(key)),
        });
    }

    /// Has the port set [`stirred`](Self::stirred) when a socket is ready, once.
    pub fn hand_over(&self) -> io::Result<()> {
        self.signal.clear();
        let (key, once) = (self.endpoint.0.into(), EventFlags::IN | EventFlags::ONESHOT);
        Ok(epoll::add(&self.port_epoll, &self.epoll, EventData::new_u64(key), once)?)
    }

    pub fn take_back(&self) {
        let _ = epoll::delete(&self.port_epoll, &self.epoll);
    }
}

/// Takes one batch of ready keys without waiting, and returns how many.
#[inline]
pub(super) fn for_each_key(epoll: &OwnedFd, mut on_ready: impl FnMut(u64)) -> usize {
    let mut space = [MaybeUninit::<epoll::Event>::uninit(); READY_BATCH];
    let Ok((ready, _)) = epoll::wait(epoll, &mut space, Some(&Timespec::default())) else {
        return 0;
    };
    ready.iter().for_each(|event| on_ready({ event.data }.u64()));
    ready.len()
}
