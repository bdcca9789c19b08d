//! A TCP device's port: lets invited streams through to their engines, and watches the sockets of
//! engines that have no use for them at present.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::Options;
use super::contact::{DatagramSockets, TcpContact};
use super::directory::Directory;
use super::door::Door;
use super::held::Sweeper;
use super::links::TcpLinks;
use super::station::{READY_BATCH, Station, for_each_key};
use super::wire::Hello;
use crate::Signal;
use crate::device::{Address, Contact, DeviceError, DeviceInfo, Gid, Lid, LinkLayer, Result};
use crate::mapping::Mapping;
use crate::soft::adapter::Claim;
use crate::soft::link::{Endpoint, Fabric, Peer, report_failure};
use crate::soft::lobby;
use crate::soft::multicast::{Member, Subscriber};
use crate::soft::shares::Shares;

/// Streams that an engine has yet to take. Beyond this new ones are refused.
const MAX_ACCEPTED: usize = 4096;
/// To all of a device's engines: enough for two nodes of 128 workers each.
const MAX_STREAMS_PER_PEER: usize = 1 << 14;
/// The epoll keys below this are endpoints whose sockets the port watches.
const SIGNAL: u64 = 256;
const SWEEPER: u64 = 257;

#[derive(Debug)]
pub(super) struct Port {
    pub options: Options,
    pub directory: Arc<Mutex<Directory>>,
    pub door: Mutex<Door>,
    pub datagram_sockets: Mutex<DatagramSockets>,
    pub shares: Mutex<Shares<Gid>>,
    pub sweeper: Arc<Sweeper>,
    pub epoll: Arc<OwnedFd>,
    gid: Gid,
    signal: Signal,
    stations: Mutex<BTreeMap<Endpoint, Weak<Station>>>,
}

pub(super) fn random_gid() -> io::Result<Gid> {
    const UNIQUE_LOCAL_PREFIX: u8 = 0xfd;
    let mut gid = Gid([UNIQUE_LOCAL_PREFIX; 16]);
    crate::fill_random(&mut gid.0[1..]).map(|()| gid)
}

pub(super) fn address_of(gid: Gid) -> Address {
    Address { link_layer: LinkLayer::Ethernet, lid: Lid(0), gid, requires_grh: false }
}

impl Port {
    pub fn open(options: Options) -> io::Result<Self> {
        let (signal, epoll) = (Signal::new()?, Arc::new(epoll::create(CreateFlags::CLOEXEC)?));
        epoll::add(&epoll, &signal, EventData::new_u64(SIGNAL), EventFlags::IN)?;
        let (door, gid) = (Mutex::new(Door::new(Arc::clone(&epoll))?), random_gid()?);
        let sweeper = Arc::new(Sweeper::new(&epoll, SWEEPER)?);
        let (directory, datagram_sockets, stations) = Default::default();
        Ok(Self {
            options,
            directory,
            door,
            datagram_sockets,
            shares: Mutex::new(Shares::new(MAX_STREAMS_PER_PEER)),
            sweeper,
            epoll,
            gid,
            signal,
            stations,
        })
    }

    /// Has these engines look at the directory again.
    pub fn announce_change(&self, endpoints: impl IntoIterator<Item = Endpoint>) {
        for station in endpoints.into_iter().filter_map(|endpoint| self.station(endpoint)) {
            station.directory_changed.set();
            station.signal.raise();
        }
    }

    fn station(&self, endpoint: Endpoint) -> Option<Arc<Station>> {
        self.stations.lock().get(&endpoint)?.upgrade()
    }

    fn admit(&self, socket: TcpStream, hello: Hello) {
        let guest = self.directory.lock().guest(&hello.secret);
        let Some(gid) = guest else {
            return tracing::debug!(from = ?socket.peer_addr(), "refused an uninvited stream");
        };
        if let Err(error) = self.pass_on(gid, socket, hello) {
            report_failure("accept a data stream", error);
        }
    }

    fn pass_on(&self, gid: Gid, socket: TcpStream, hello: Hello) -> io::Result<()> {
        Hello::MAGIC.check(&hello.magic.0)?;
        let station = self.station(Endpoint(hello.to_endpoint));
        let station = station.filter(|station| station.accepted.waiting() < MAX_ACCEPTED);
        let station = station.ok_or(io::ErrorKind::ConnectionRefused)?;
        let share = self.shares.lock().take(gid).ok_or_else(|| {
            io::Error::new(io::ErrorKind::QuotaExceeded, "its peer has all that one may have")
        })?;
        socket.set_nodelay(true)?;
        let peer = Peer { gid, endpoint: Endpoint(hello.from_endpoint) };
        station.accepted.push((peer, socket, share));
        station.signal.raise();
        Ok(())
    }
}

impl Fabric for Port {
    type Links = TcpLinks;

    fn name(&self) -> &str {
        "tcp"
    }

    fn address(&self) -> Address {
        address_of(self.gid)
    }

    /// Whoever has a session with us is a host that we can reach.
    fn check_reach(&self, _remote: &Address) -> Result<()> {
        Ok(())
    }

    fn meet(
        self: Arc<Self>,
        near: SocketAddr,
        peer: SocketAddr,
    ) -> Result<Option<Box<dyn Contact>>> {
        match TcpContact::new(self, near, peer) {
            Ok(contact) => Ok(Some(Box::new(contact))),
            Err(error) => Err(DeviceError::os(format!("find the route to {}", peer.ip()), error)),
        }
    }

    fn open_endpoint(
        &self,
        endpoint: Endpoint,
        _send_memory: usize,
    ) -> Result<(TcpLinks, Option<Arc<Mapping>>)> {
        let station = Station::open(self, endpoint);
        let station = Arc::new(station.map_err(|e| DeviceError::os("create a CQ on TCP", e))?);
        self.stations.lock().insert(endpoint, Arc::downgrade(&station));
        Ok((TcpLinks::new(station), None))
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

    /// One batch only, so that strangers who never stop knocking cannot hold the caller.
    fn serve(&self) {
        let served = for_each_key(&self.epoll, |key| match key {
            lobby::FIRST_KEY.. => {
                let mut admit = |socket, hello| self.admit(socket, hello);
                self.door.lock().serve(key, Instant::now(), &mut admit);
            }
            SIGNAL => self.signal.clear(),
            SWEEPER => self.sweeper.sweep(),
            _ => self.station(Endpoint(key as u8)).iter().for_each(|each| each.stirred.set()),
        });
        if served == READY_BATCH {
            self.signal.raise();
        }
    }

    fn join(self: Arc<Self>, group: Gid, _: Member, _: Subscriber) -> Result<Claim> {
        let cause = "the TCP transport has no multicast; use RDMA or shared memory";
        Err(DeviceError::unsupported(format!("join {}", group.to_ip()), cause))
    }

    fn describe(&self, most: DeviceInfo) -> DeviceInfo {
        DeviceInfo { multicast: false, ..most }
    }
}
