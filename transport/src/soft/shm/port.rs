//! A shared-memory device's port: accepts links for its engines, and tells them of hang-ups.
//!
//! A spinning engine makes no system calls, so all that needs one is noticed here, on the thread
//! that reads the device's events.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use zerocopy::IntoBytes;

use super::bell::{Bell, Sleep};
use super::door::Door;
use super::groups::Groups;
use super::handshake::{Answer, Hello};
use super::inbound::{Dialler, Inbound};
use super::links::ShmLinks;
use super::memory::Shared;
use super::socket::{Files, Process, Socket};
use super::windows::MappedUnits;
use crate::device::{Address, DeviceError, Gid, LinkLayer, Result};
use crate::mapping::{Access, Mapping};
use crate::soft::adapter::Claim;
use crate::soft::link::{Endpoint, Fabric, lid_of_gid, report_failure};
use crate::soft::lobby;
use crate::soft::multicast::{Member, Subscriber};
use crate::soft::shares::Shares;
use crate::{Mailbox, Signal, memfd};

/// To all of a device's engines. Each takes three of the 65,530 mappings that Linux allows.
const MAX_LINKS_PER_PROCESS: usize = 8192;
/// Links that an engine has yet to take. Beyond this new ones are refused.
const MAX_NOTICES: usize = 4096;

/// Epoll keys of the port; those below 256 are endpoints with a hung-up link.
const SIGNAL: u64 = 256;
const GROUPS: u64 = 257;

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
    pub endpoint: Endpoint,
    pub bell: Shared<Bell>,
    bell_file: OwnedFd,
    pub sleep: Shared<Sleep>,
    pub sleep_file: OwnedFd,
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
        let ((bell_file, bell), (sleep_file, sleep)) = (Shared::create()?, Shared::create()?);
        let (send_file, send_memory) = memfd::create(send_memory.max(1), Access::ReadOnly)?;
        let (signal, epoll) = (Signal::new()?, epoll::create(CreateFlags::CLOEXEC)?);
        epoll::add(&epoll, &signal, EventData::new_u64(Self::SIGNAL), EventFlags::IN)?;
        Ok(Self {
            gid: port.gid,
            endpoint,
            bell,
            bell_file,
            sleep,
            sleep_file,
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
    for _ in 0..1024 {
        if !for_each_in_batch(epoll, &mut on_ready) {
            return;
        }
    }
}

/// Returns whether more may be ready.
fn for_each_in_batch(epoll: &OwnedFd, mut on_ready: impl FnMut(u64)) -> bool {
    const BATCH: usize = 64;
    let mut space = [MaybeUninit::<epoll::Event>::uninit(); BATCH];
    let Ok((ready, _)) = epoll::wait(epoll, &mut space, Some(&Timespec::default())) else {
        return false;
    };
    ready.iter().for_each(|event| on_ready({ event.data }.u64()));
    ready.len() == BATCH
}

#[derive(Debug)]
pub(super) struct Port {
    gid: Gid,
    pub door: Mutex<Door>,
    pub shares: Mutex<Shares<Process>>,
    signal: Signal,
    epoll: Arc<OwnedFd>,
    stations: Mutex<BTreeMap<Endpoint, Weak<Station>>>,
    groups: Arc<Groups>,
}

impl Port {
    pub fn open(gid: Gid) -> io::Result<Self> {
        let (signal, epoll) = (Signal::new()?, Arc::new(epoll::create(CreateFlags::CLOEXEC)?));
        epoll::add(&epoll, &signal, EventData::new_u64(SIGNAL), EventFlags::IN)?;
        let door = Mutex::new(Door::open(gid, Arc::clone(&epoll))?);
        let shares = Mutex::new(Shares::new(MAX_LINKS_PER_PROCESS));
        let (stations, groups) = Default::default();
        Ok(Self { gid, door, shares, signal, epoll, stations, groups })
    }

    pub fn station(&self, endpoint: Endpoint) -> Option<Arc<Station>> {
        self.stations.lock().get(&endpoint)?.upgrade()
    }

    fn admit(&self, socket: Socket, hello: &[u8], files: Files) {
        let refuse = |socket: &Socket, error| {
            let _ = socket.send(Answer::refusal(&error).as_bytes(), &[]);
            report_failure("accept a shared-memory link", error);
        };
        let (station, dialler) = match self.examine(socket.process, hello, files) {
            Ok(examined) => examined,
            Err(error) => return refuse(&socket, error),
        };
        // Before the engine gets the link: the dialler rings no bell until it has this answer,
        // and relies on the engine's first look coming later. If the dialler has gone already,
        // what it wrote is still delivered.
        let files = [station.bell_file.as_fd(), station.sleep_file.as_fd()];
        match socket.send(Answer::WELCOME.as_bytes(), &files) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => refuse(&socket, error),
            _ => {
                let link = Inbound::new(socket, dialler, station.mapped.clone());
                station.notify(Notice::Accepted(Box::new(link)));
            }
        }
    }

    fn examine(
        &self,
        from: Process,
        hello: &[u8],
        files: Files,
    ) -> io::Result<(Arc<Station>, Dialler)> {
        let hello = Hello::decode(hello)?;
        let station = self.station(Endpoint(hello.endpoint));
        let station = station.filter(|station| station.notices.waiting() < MAX_NOTICES);
        let station = station.ok_or(io::ErrorKind::ConnectionRefused)?;
        let share = self.shares.lock().take(from).ok_or_else(|| {
            let cause = format!("process {} has all the links that one may have", from.0);
            io::Error::new(io::ErrorKind::QuotaExceeded, cause)
        })?;
        Ok((station, Dialler::map(&hello, &files?, share)?))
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
                "it is on another host, in another network namespace or run by another user, or has ended",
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

    /// One batch only, so that strangers who never stop knocking cannot hold the caller.
    fn serve(&self) {
        let more = for_each_in_batch(&self.epoll, |key| match key {
            ..SIGNAL => {
                if let Some(station) = self.station(Endpoint(key as u8)) {
                    station.notify(Notice::HungUp);
                }
                // A member that is killed says no goodbye.
                self.groups.refresh();
            }
            SIGNAL => self.signal.clear(),
            GROUPS => self.groups.answer_knocks(),
            lobby::FIRST_KEY.. => {
                let mut admit = |socket, hello: &[u8], files| self.admit(socket, hello, files);
                self.door.lock().serve(key, Instant::now(), &mut admit);
            }
            _ => {}
        });
        if more {
            self.signal.raise();
        }
    }
}
