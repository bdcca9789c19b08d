//! The peers that a device has met: what lets each in, and where each is found.
//!
//! Engines consult it only to open a stream or to learn a route, never for a packet.

use std::collections::{BTreeMap, HashMap};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;

use super::socket::at_port;
use crate::device::{DeviceError, Entrance, Gid, Invitation, Result, Secret};
use crate::soft::link::{Endpoint, Peer};

/// Each peer under the secret that it was given.
#[derive(Debug, Default)]
pub(super) struct Directory {
    entries: HashMap<Secret, Entry>,
    by_gid: HashMap<Gid, Secret>,
}

#[derive(Debug)]
pub(super) struct Entry {
    /// Only its host counts.
    address: SocketAddr,
    /// From its first invitation: its GID, and the secret that lets us in.
    known_as: Option<(Gid, Secret)>,
    stream_port: Option<u16>,
    datagram_ports: BTreeMap<Endpoint, u16>,
    /// Our own ways in. They are shared with other peers, and close with the last.
    pub listener: Option<Arc<TcpListener>>,
    pub sockets: BTreeMap<Endpoint, Arc<UdpSocket>>,
}

/// Where to send, and what to show there.
#[derive(Clone, Copy, Debug)]
pub(super) struct Way {
    pub address: SocketAddr,
    pub secret: Secret,
}

impl Directory {
    pub fn add(&mut self, given: Secret, address: SocketAddr) {
        let (known_as, stream_port, datagram_ports, listener, sockets) = Default::default();
        let entry = Entry { address, known_as, stream_port, datagram_ports, listener, sockets };
        self.entries.insert(given, entry);
    }

    pub fn remove(&mut self, given: &Secret) {
        if let Some((gid, _)) = self.entries.remove(given).and_then(|entry| entry.known_as) {
            self.by_gid.remove(&gid);
        }
    }

    pub fn entry(&mut self, given: &Secret) -> &mut Entry {
        self.entries.get_mut(given).expect("an entry lives as long as its contact")
    }

    /// Returns whether engines have something to learn.
    pub fn note(&mut self, given: &Secret, invitation: &Invitation) -> Result<bool> {
        let Invitation { gid, secret, entrance } = *invitation;
        let taken = self.by_gid.get(&gid).is_some_and(|holder| holder != given);
        let entry = self.entry(given);
        if taken || entry.known_as.is_some_and(|known| known != (gid, secret)) {
            let cause = "it names another peer, or not the same one as before";
            return Err(DeviceError::invalid("accept an invitation", cause));
        }
        let first = entry.known_as.replace((gid, secret)).is_none();
        match entrance {
            Entrance::None => {}
            Entrance::Streams { port } => entry.stream_port = Some(port),
            Entrance::Datagrams { qp, port } => {
                entry.datagram_ports.insert(Endpoint::of(qp.get()), port);
            }
        }
        let news = first && !entry.sockets.is_empty();
        self.by_gid.insert(gid, *given);
        Ok(news)
    }

    pub fn knows(&self, gid: &Gid) -> bool {
        self.by_gid.contains_key(gid)
    }

    /// Who may open a stream by showing `secret`.
    pub fn guest(&self, secret: &Secret) -> Option<Gid> {
        let entry = self.entries.get(secret).filter(|entry| entry.listener.is_some())?;
        Some(entry.known_as?.0)
    }

    /// Who may send datagrams to an engine, by showing what, and at which of its sockets.
    pub fn datagram_guests(
        &self,
        to: Endpoint,
    ) -> impl Iterator<Item = (Gid, Secret, &Arc<UdpSocket>)> {
        self.entries.iter().filter_map(move |(given, entry)| {
            Some((entry.known_as?.0, *given, entry.sockets.get(&to)?))
        })
    }

    pub fn stream_way(&self, to: &Gid) -> Option<Way> {
        let entry = self.entries.get(self.by_gid.get(to)?)?;
        entry.way(entry.stream_port?)
    }

    /// Also the socket to send from.
    pub fn datagram_way(&self, from: Endpoint, to: &Peer) -> Option<(Way, Arc<UdpSocket>)> {
        let entry = self.entries.get(self.by_gid.get(&to.gid)?)?;
        let way = entry.way(*entry.datagram_ports.get(&to.endpoint)?)?;
        Some((way, Arc::clone(entry.sockets.get(&from)?)))
    }
}

impl Entry {
    /// A peer names only the port, so it cannot aim our traffic at another host.
    fn way(&self, port: u16) -> Option<Way> {
        Some(Way { address: at_port(self.address, port), secret: self.known_as?.1 })
    }
}
