//! Opening sockets, none of which blocks.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::batch::accept_runs;
use super::wire::DatagramHeader;
use crate::device::Mtu;

/// About as long as an adapter retries.
const DIAL_TIMEOUT: Duration = Duration::from_secs(4);
const LISTEN_BACKLOG: i32 = 4096;
/// The kernel grants no more than `net.core.rmem_max` and `wmem_max`.
const DATAGRAM_BUFFER_LEN: usize = 4 << 20;
const IPV6_AND_UDP_HEADERS_LEN: usize = 48;

/// Turns an IPv4 address that a dual-stack socket reports back into one.
pub(super) fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

/// Keeps the scope of a link-local address.
pub(super) fn at_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

pub(super) fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    net::listen(&listener, LISTEN_BACKLOG)?;
    Ok(listener)
}

pub(super) fn accept(listener: &TcpListener) -> Result<TcpStream, Errno> {
    net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK).map(TcpStream::from)
}

/// Starts to connect. The socket fails if that takes too long, until [`end_dial`].
pub(super) fn dial(address: SocketAddr) -> io::Result<TcpStream> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = TcpStream::from(net::socket_with(family, SocketType::STREAM, flags, None)?);
    socket.set_nodelay(true)?;
    sockopt::set_tcp_user_timeout(&socket, DIAL_TIMEOUT.as_millis() as u32)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}

/// The timeout would also end a stream whose peer is alive and merely not reading.
pub(super) fn end_dial(socket: &TcpStream) {
    let _ = sockopt::set_tcp_user_timeout(socket, 0);
}

pub(super) fn bind_datagrams(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind(address)?;
    socket.set_nonblocking(true)?;
    sockopt::set_socket_recv_buffer_size(&socket, DATAGRAM_BUFFER_LEN)?;
    sockopt::set_socket_send_buffer_size(&socket, DATAGRAM_BUFFER_LEN)?;
    accept_runs(&socket)?;
    Ok(socket)
}

/// The largest MTU whose datagrams the route to `peer` carries unfragmented. It sends nothing.
pub(super) fn path_mtu(local: SocketAddr, peer: SocketAddr) -> io::Result<Mtu> {
    let socket = UdpSocket::bind(at_port(local, 0))?;
    socket.connect(peer)?;
    let mtu = if peer.is_ipv4() { sockopt::ip_mtu(&socket) } else { sockopt::ipv6_mtu(&socket) };
    Ok(mtu_within(mtu? as usize))
}

pub(super) fn mtu_within(packet_len: usize) -> Mtu {
    let room = packet_len.saturating_sub(IPV6_AND_UDP_HEADERS_LEN + size_of::<DatagramHeader>());
    let larger = [Mtu::B4096, Mtu::B2048, Mtu::B1024, Mtu::B512];
    larger.into_iter().find(|mtu| mtu.bytes() <= room).unwrap_or(Mtu::B256)
}
