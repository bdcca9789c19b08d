//! A shared-memory device's port: accepts links for its engines, and tells them of hang-ups.
//!
//! A spinning engine makes no system calls, so all that needs one is noticed here, on the thread
//! that reads the device's events.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use zerocopy::FromBytes;

use super::bell::Bell;
use super::groups::Groups;
use super::inbound::Inbound;
use super::links::ShmLinks;
use super::memory::Shared;
use super::socket::{Hello, Listener, Message, Socket};
use super::windows::MappedUnits;
use crate::device::{Address, DeviceError, Gid, LinkLayer, Result};
use crate::mapping::{Access, Mapping};
use crate::soft::adapter::Claim;
use crate::soft::link::{Endpoint, Fabric, lid_of_gid};
use crate::soft::multicast::{Member, Subscriber};
use crate::{Mailbox, Signal, memfd};

/// Sockets that have yet to say hello. Beyond this the oldest is dropped.
const MAX_UNINTRODUCED: usize = 256;
const ACCEPTS_PER_CALL: usize = 256;
/// Links that an engine has yet to take. Beyond this new ones are refused.
const MAX_NOTICES: usize = 4096;

/// Epoll keys of the port; those below 256 are endpoints with a hung-up link.
const LISTENER: u64 = 256;
const SIGNAL: u64 = 257;
const GROUPS: u64 = 258;
const FIRST_UNINTRODUCED: u64 = 259;

pub(super) enum Notice {
    Accepted(Box<Inbound>),
    HungUp,
}

/// What a descriptor in an engine's epoll set belongs to.
#[derive(Clone, Copy)]
pub(super) enum Watched {
    Outbound(usize),
    Inbound(usize),
}

/// What one engine shares with the port and with its peers.
pub(super) struct Station {
    pub gid: Gid,
    endpoint: Endpoint,
    pub bell: Shared<Bell>,
    pub bell_file: OwnedFd,
    pub send_memory: Arc<Mapping>,
    pub send_file: OwnedFd,
    pub mapped: MappedUnits,
    pub notices: Mailbox<Notice>,
    signal: Signal,
    epoll: OwnedFd,
    port_epoll: Arc<OwnedFd>,
}

impl Station {
    const SIGNAL: u64 = u64::MAX;

    fn open(port: &Port, endpoint: Endpoint, send_memory: usize) -> io::Result<Self> {
        let (bell_file, bell) = Shared::create()?;
        let (send_file, send_memory) = memfd::create(send_memory.max(1), Access::ReadOnly)?;
        let (signal, epoll) = (Signal::new()?, epoll::create(CreateFlags::CLOEXEC)?);
        epoll::add(&epoll, &signal, EventData::new_u64(Self::SIGNAL), EventFlags::IN)?;
        Ok(Self {
            gid: port.gid,
            endpoint,
            bell,
            bell_file,
            send_memory: Arc::new(send_memory),
            send_file,
            mapped: MappedUnits::default(),
            notices: Mailbox::default(),
            signal,
            epoll,
            port_epoll: Arc::clone(&port.epoll),
        })
    }

    pub fn watch(&self, socket: BorrowedFd<'_>, watched: Watched) -> io::Result<()> {
        let key = match watched {
            Watched::Outbound(index) => 2 * index as u64,
            Watched::Inbound(index) => 2 * index as u64 + 1,
        };
        epoll::add(&self.epoll, socket, EventData::new_u64(key), EventFlags::IN)?;
        let hang_up = EventFlags::RDHUP | EventFlags::ONESHOT;
        epoll::add(&self.port_epoll, socket, EventData::new_u64(self.endpoint.0.into()), hang_up)?;
        Ok(())
    }

    /// Closing the socket would do, were it not for copies that a forked child may hold.
    pub fn unwatch(&self, socket: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.epoll, socket);
        let _ = epoll::delete(&self.port_epoll, socket);
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    pub fn for_each_ready(&self, mut on_ready: impl FnMut(Watched)) {
        for_each_ready(&self.epoll, |key| match key {
            Self::SIGNAL => self.signal.clear(),
            _ if key % 2 == 0 => on_ready(Watched::Outbound(key as usize / 2)),
            _ => on_ready(Watched::Inbound(key as usize / 2)),
        });
    }

    fn notify(&self, notice: Notice) {
        self.notices.push(notice);
        self.signal.raise();
    }
}

/// Gives up after a while, so that a peer that never stops talking cannot hold the caller.
fn for_each_ready(epoll: &OwnedFd, mut on_ready: impl FnMut(u64)) {
    const BATCH: usize = 64;
    for _ in 0..1024 {
        let mut space = [MaybeUninit::<epoll::Event>::uninit(); BATCH];
        let Ok((ready, _)) = epoll::wait(epoll, &mut space, Some(&Timespec::default())) else {
            return;
        };
        ready.iter().for_each(|event| on_ready({ event.data }.u64()));
        if ready.len() < BATCH {
            return;
        }
    }
}

#[derive(Debug)]
pub(super) struct Port {
    gid: Gid,
    listener: Listener,
    /// Sockets may be waiting that no new edge will announce.
    knocked: AtomicBool,
    signal: Signal,
    epoll: Arc<OwnedFd>,
    stations: Mutex<BTreeMap<Endpoint, Weak<Station>>>,
    unintroduced: Mutex<BTreeMap<u64, Socket>>,
    groups: Arc<Groups>,
}

impl Port {
    pub fn open(gid: Gid) -> io::Result<Self> {
        let (listener, signal) = (Listener::bind(gid)?, Signal::new()?);
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        // Edge-triggered, or running out of descriptors would make the reader of events spin.
        let on_arrival = EventFlags::IN | EventFlags::ET;
        epoll::add(&epoll, &listener, EventData::new_u64(LISTENER), on_arrival)?;
        epoll::add(&epoll, &signal, EventData::new_u64(SIGNAL), EventFlags::IN)?;
        let (knocked, stations, unintroduced, groups) = Default::default();
        Ok(Self {
            gid,
            listener,
            knocked,
            signal,
            epoll: Arc::new(epoll),
            stations,
            unintroduced,
            groups,
        })
    }

    fn station(&self, endpoint: Endpoint) -> Option<Arc<Station>> {
        self.stations.lock().get(&endpoint)?.upgrade()
    }

    /// Anyone on the host can knock, so only so many are let in at a time.
    fn accept_some(&self) {
        for _ in 0..ACCEPTS_PER_CALL {
            match self.listener.accept() {
                Ok(socket) => self.introduce(socket),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // Out of descriptors, most likely. The next call tries again.
                Err(_) => return self.knocked.store(true, Ordering::Relaxed),
            }
        }
        self.knocked.store(true, Ordering::Relaxed);
        self.signal.raise();
    }

    fn introduce(&self, socket: Socket) {
        let mut bytes = [0; size_of::<Hello>()];
        match socket.receive(&mut bytes) {
            Message::Data(len, files) => {
                if let Err(error) = self.admit(socket, &bytes[..len], &files) {
                    tracing::debug!(%error, "refused a shared-memory link");
                }
            }
            Message::NotYet => self.await_hello(socket),
            Message::Closed => {}
        }
    }

    fn await_hello(&self, socket: Socket) {
        let mut waiting = self.unintroduced.lock();
        let key = waiting.last_key_value().map_or(FIRST_UNINTRODUCED, |(key, _)| key + 1);
        if epoll::add(&self.epoll, &socket, EventData::new_u64(key), EventFlags::IN).is_ok() {
            waiting.insert(key, socket);
        }
        if waiting.len() > MAX_UNINTRODUCED {
            waiting.pop_first();
        }
    }

    fn admit(&self, socket: Socket, hello: &[u8], files: &[OwnedFd]) -> io::Result<()> {
        let hello =
            Hello::read_from_bytes(hello).ok().filter(|hello| hello.layout == Hello::LAYOUT);
        let hello = hello.ok_or(io::ErrorKind::InvalidData)?;
        let station = u8::try_from(hello.endpoint).ok().and_then(|n| self.station(Endpoint(n)));
        let station = station.filter(|station| station.notices.waiting() < MAX_NOTICES);
        let station = station.ok_or(io::ErrorKind::ConnectionRefused)?;
        let link = Inbound::accept(socket, &hello, files, station.mapped.clone())?;
        // Before the engine gets the link: the dialler rings no bell until it has this answer,
        // and relies on the engine's first look coming later. If the dialler has gone already,
        // what it wrote is still delivered.
        match link.socket.send(&[0], &[station.bell_file.as_fd()]) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => return Err(error),
            _ => station.notify(Notice::Accepted(Box::new(link))),
        }
        Ok(())
    }
}

impl Fabric for Port {
    type Links = ShmLinks;

    fn name(&self) -> &str {
        "shm"
    }

    fn address(&self) -> Address {
        Address {
            link_layer: LinkLayer::Ethernet,
            lid: lid_of_gid(self.gid),
            gid: self.gid,
            requires_grh: false,
        }
    }

    fn check_reach(&self, remote: &Address) -> Result<()> {
        const ACTION: &str = "share memory with the peer";
        Socket::dial(remote.gid).map(drop).map_err(|error| match error.kind() {
            io::ErrorKind::ConnectionRefused | io::ErrorKind::PermissionDenied => DeviceError::new(
                libc::EHOSTUNREACH,
                ACTION,
                "it is on another host, in another network namespace or run by another user",
            ),
            _ => DeviceError::os(ACTION, error),
        })
    }

    fn open_endpoint(
        &self,
        endpoint: Endpoint,
        send_memory: usize,
    ) -> Result<(ShmLinks, Option<Arc<Mapping>>)> {
        let station = Station::open(self, endpoint, send_memory)
            .map_err(|error| DeviceError::os("create a CQ on shared memory", error))?;
        let (lendable, station) = (Arc::clone(&station.send_memory), Arc::new(station));
        self.stations.lock().insert(endpoint, Arc::downgrade(&station));
        Ok((ShmLinks::new(station), Some(lendable)))
    }

    fn wake_endpoint(&self, endpoint: Endpoint) {
        if let Some(station) = self.station(endpoint) {
            station.signal.raise();
        }
    }

    fn wake_device(&self) {
        self.signal.raise();
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn join(self: Arc<Self>, group: Gid, member: Member, subscriber: Subscriber) -> Result<Claim> {
        let on_knock = EventFlags::IN | EventFlags::ET;
        let watch = |door: BorrowedFd<'_>| {
            Ok(epoll::add(&self.epoll, door, EventData::new_u64(GROUPS), on_knock)?)
        };
        let joined = self.groups.join(group, member, subscriber, watch);
        joined.map_err(|error| DeviceError::os(format!("join {}", group.to_ip()), error))
    }

    fn serve(&self) {
        for_each_ready(&self.epoll, |key| match key {
            ..LISTENER => {
                if let Some(station) = self.station(Endpoint(key as u8)) {
                    station.notify(Notice::HungUp);
                }
                // A member that is killed says no goodbye.
                self.groups.refresh();
            }
            LISTENER => self.knocked.store(true, Ordering::Relaxed),
            SIGNAL => self.signal.clear(),
            GROUPS => self.groups.answer_knocks(),
            _ => {
                let socket = self.unintroduced.lock().remove(&key);
                if let Some(socket) = socket {
                    let _ = epoll::delete(&self.epoll, &socket);
                    self.introduce(socket);
                }
            }
        });
        if self.knocked.swap(false, Ordering::Relaxed) {
            self.accept_some();
        }
    }
}
