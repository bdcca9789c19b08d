//! One peer's standing with the device, and the sockets that are opened for it.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, Weak};

use super::port::{Port, address_of, random_gid};
use super::socket;
use crate::device::{Contact, DeviceError, Entrance, Invitation, LocalPort, Opening};
use crate::device::{Result, Secret};
use crate::soft::device::MAX_READS;
use crate::soft::link::Endpoint;

/// Each engine's UDP socket at each local address.
pub(super) type DatagramSockets = BTreeMap<(Endpoint, SocketAddr), Weak<UdpSocket>>;

#[derive(Debug)]
pub(super) struct TcpContact {
    port: Arc<Port>,
    /// The local address that is known to reach the peer, and the only one that is opened to it.
    near: SocketAddr,
    local: LocalPort,
    secret: Secret,
}

impl TcpContact {
    pub fn new(port: Arc<Port>, near: SocketAddr, peer: SocketAddr) -> io::Result<Self> {
        let (near, peer) = (socket::canonical(near), socket::canonical(peer));
        let mut secret = Secret([0; _]);
        crate::fill_random(&mut secret.0)?;
        let (address, mtu) = (address_of(random_gid()?), socket::path_mtu(near, peer)?);
        port.directory.lock().add(secret, peer);
        Ok(Self {
            port,
            near,
            local: LocalPort { address, gid_index: 0, mtu, max_reads: MAX_READS },
            secret,
        })
    }

    fn open_to_streams(&self) -> Result<u16> {
        let address = socket::at_port(self.near, self.port.options.port.map_or(0, u16::from));
        let refusal = |error| refusal("TCP", address, error);
        let listener = self.port.door.lock().listener(address).map_err(refusal)?;
        let bound = listener.local_addr().map_err(refusal)?;
        self.port.directory.lock().entry(&self.secret).listener = Some(listener);
        Ok(bound.port())
    }

    fn open_to_datagrams(&self, endpoint: Endpoint) -> Result<u16> {
        let offset = u16::from(endpoint.0.saturating_sub(1));
        let port = self.port.options.port.map_or(Some(0), |first| first.get().checked_add(offset));
        let port = port.ok_or_else(|| {
            DeviceError::invalid("open a UDP port", "it is beyond 65535; set a lower data port")
        })?;
        let address = socket::at_port(self.near, port);
        let refusal = |error| refusal("UDP", address, error);
        let socket = self.datagram_socket(endpoint, address).map_err(refusal)?;
        let bound = socket.local_addr().map_err(refusal)?;
        let old = self.port.directory.lock().entry(&self.secret).sockets.insert(endpoint, socket);
        if old.is_none() {
            self.port.announce_change([endpoint]);
        }
        Ok(bound.port())
    }

    fn datagram_socket(
        &self,
        endpoint: Endpoint,
        address: SocketAddr,
    ) -> io::Result<Arc<UdpSocket>> {
        let mut sockets = self.port.datagram_sockets.lock();
        if let Some(socket) = sockets.get(&(endpoint, address)).and_then(Weak::upgrade) {
            return Ok(socket);
        }
        let socket = Arc::new(socket::bind_datagrams(address)?);
        sockets.retain(|_, socket| socket.strong_count() > 0);
        sockets.insert((endpoint, address), Arc::downgrade(&socket));
        Ok(socket)
    }
}

impl Contact for TcpContact {
    fn local_port(&self) -> LocalPort {
        self.local
    }

    fn invite(&self, opening: Opening) -> Result<Invitation> {
        let entrance = match opening {
            Opening::None => Entrance::None,
            Opening::Connected => Entrance::Streams { port: self.open_to_streams()? },
            Opening::Datagrams(qp) => {
                Entrance::Datagrams { qp, port: self.open_to_datagrams(Endpoint::of(qp.get()))? }
            }
        };
        Ok(Invitation { gid: self.local.address.gid, secret: self.secret, entrance })
    }

    fn accept(&self, invitation: &Invitation) -> Result<()> {
        let mut directory = self.port.directory.lock();
        if directory.note(&self.secret, invitation)? {
            let concerned: Vec<_> = directory.entry(&self.secret).sockets.keys().copied().collect();
            drop(directory);
            self.port.announce_change(concerned);
        }
        Ok(())
    }
}

impl Drop for TcpContact {
    fn drop(&mut self) {
        self.port.directory.lock().remove(&self.secret);
        self.port.announce_change((0..=u8::MAX).map(Endpoint));
    }
}

fn refusal(protocol: &str, address: SocketAddr, error: io::Error) -> DeviceError {
    let action = format!("open the {protocol} data port {address}");
    let remedy = match error.kind() {
        io::ErrorKind::AddrInUse => "set another data port, or none",
        io::ErrorKind::PermissionDenied => "set a data port above 1023",
        _ => return DeviceError::os(action, error),
    };
    DeviceError::invalid(action, format!("{error}; {remedy}"))
}
