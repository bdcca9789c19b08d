//! The control plane's sockets on a real host.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry, Token};
use rustix::process::{Resource, getrlimit};
use verbline_transport::{Mailbox, Signal};

use super::network::{Ends, Network, SocketId};
use crate::{Error, ErrorKind};

/// Name lookup blocks, so each one has a thread while it lasts.
const MAX_LOOKUPS: usize = 64;
/// With mio's 128, most of a cluster that dials at once would wait a second to try again.
const LISTEN_BACKLOG: i32 = 4096;

type Lookup = io::Result<Vec<SocketAddr>>;

enum Socket {
    Listener(TcpListener),
    /// The name, while it waits for a thread.
    LookingUp(Option<String>),
    /// With the addresses that are still to be tried, last first.
    Dialling(TcpStream, Vec<SocketAddr>),
    Failed(Error),
    Connected(TcpStream),
}

pub(crate) struct TcpNetwork {
    registry: Registry,
    sockets: BTreeMap<SocketId, Socket>,
    ready: Vec<SocketId>,
    lookups: usize,
    looked_up: Arc<Mailbox<(SocketId, Lookup)>>,
    wake: Arc<Signal>,
}

impl TcpNetwork {
    /// `wake` is raised when [`take_ready`](Network::take_ready) has something new.
    pub fn new(registry: Registry, wake: Arc<Signal>) -> Self {
        let (sockets, ready, looked_up) = Default::default();
        Self { registry, sockets, ready, lookups: 0, looked_up, wake }
    }

    fn watch(&self, id: SocketId, stream: &mut TcpStream) -> io::Result<()> {
        self.registry.register(stream, Token(id.0), Interest::READABLE | Interest::WRITABLE)
    }

    fn look_up(&mut self, id: SocketId, name: String) -> Socket {
        if self.lookups == MAX_LOOKUPS {
            return Socket::LookingUp(Some(name));
        }
        let (results, wake) = (Arc::clone(&self.looked_up), Arc::clone(&self.wake));
        let thread = std::thread::Builder::new().name("verbline-lookup".into()).spawn(move || {
            results.push((id, name.to_socket_addrs().map(Iterator::collect)));
            wake.raise();
        });
        self.lookups += usize::from(thread.is_ok());
        match thread {
            Ok(_) => Socket::LookingUp(None),
            Err(error) => Socket::Failed(Error::no_thread("start a name lookup", error)),
        }
    }

    fn finish_lookup(&mut self, id: SocketId, lookup: Lookup) {
        self.lookups -= 1;
        if self.sockets.contains_key(&id) {
            let socket = match lookup {
                Ok(mut addresses) => {
                    addresses.reverse();
                    self.try_next(id, addresses, io::ErrorKind::AddrNotAvailable.into())
                }
                Err(error) => {
                    let message = format!("{error}; check the host name");
                    Socket::Failed(Error::new(ErrorKind::Unreachable, message))
                }
            };
            self.replace(id, socket);
        }
        let waiting = self.sockets.iter_mut().find_map(|(&id, socket)| match socket {
            Socket::LookingUp(name) => Some((id, name.take()?)),
            _ => None,
        });
        if let Some((id, name)) = waiting {
            let socket = self.look_up(id, name);
            self.replace(id, socket);
        }
    }

    fn replace(&mut self, id: SocketId, socket: Socket) {
        self.sockets.insert(id, socket);
        self.ready.push(id);
        self.wake.raise();
    }

    fn try_next(&self, id: SocketId, mut untried: Vec<SocketAddr>, mut error: io::Error) -> Socket {
        while let Some(address) = untried.pop() {
            let started = TcpStream::connect(address)
                .and_then(|mut stream| self.watch(id, &mut stream).map(|()| stream));
            match started {
                Ok(stream) => return Socket::Dialling(stream, untried),
                Err(latest) => error = latest,
            }
        }
        Socket::Failed(explain(error))
    }

    fn stream(&mut self, id: SocketId) -> io::Result<&mut TcpStream> {
        match self.sockets.get_mut(&id) {
            Some(Socket::Connected(stream)) => Ok(stream),
            _ => Err(io::ErrorKind::NotConnected.into()),
        }
    }
}

pub(crate) fn explain(error: io::Error) -> Error {
    let message = match error.kind() {
        io::ErrorKind::ConnectionRefused => {
            "the connection was refused; start a listener there, or check the address".into()
        }
        io::ErrorKind::ConnectionReset
        | io::ErrorKind::ConnectionAborted
        | io::ErrorKind::BrokenPipe => format!("the other side left during the handshake: {error}"),
        io::ErrorKind::TimedOut
        | io::ErrorKind::HostUnreachable
        | io::ErrorKind::NetworkUnreachable
        | io::ErrorKind::AddrNotAvailable => {
            format!("{error}; check the address and the route to it")
        }
        _ => return Error::os("open a socket", error),
    };
    Error::new(ErrorKind::Unreachable, message)
}

fn ends_of(stream: &TcpStream) -> io::Result<Ends> {
    if let Some(error) = stream.take_error()? {
        return Err(error);
    }
    let canonical = |mut address: SocketAddr| {
        address.set_ip(address.ip().to_canonical());
        address
    };
    let peer = canonical(stream.peer_addr()?);
    stream.set_nodelay(true)?;
    Ok(Ends { local: canonical(stream.local_addr()?), peer })
}

impl Network for TcpNetwork {
    fn listen(&mut self, id: SocketId, address: SocketAddr) -> io::Result<SocketAddr> {
        let mut listener = TcpListener::bind(address)?;
        rustix::net::listen(&listener, LISTEN_BACKLOG)?;
        self.registry.register(&mut listener, Token(id.0), Interest::READABLE)?;
        let bound = listener.local_addr()?;
        self.sockets.insert(id, Socket::Listener(listener));
        Ok(bound)
    }

    fn accept(&mut self, listener: SocketId, id: SocketId) -> io::Result<Ends> {
        let Some(Socket::Listener(listener)) = self.sockets.get(&listener) else {
            return Err(io::ErrorKind::WouldBlock.into());
        };
        let (mut stream, _) = listener.accept()?;
        let ends = ends_of(&stream).map_err(|_| io::ErrorKind::ConnectionAborted)?;
        self.watch(id, &mut stream)?;
        self.sockets.insert(id, Socket::Connected(stream));
        Ok(ends)
    }

    fn dial(&mut self, id: SocketId, address: &str) {
        let socket = match address.parse() {
            Ok(address) => self.try_next(id, vec![address], io::ErrorKind::Other.into()),
            Err(_) => self.look_up(id, address.to_owned()),
        };
        self.replace(id, socket);
    }

    fn dialled(&mut self, id: SocketId) -> Option<Result<Ends, Error>> {
        let (socket, ends) = match self.sockets.remove(&id)? {
            Socket::Dialling(stream, untried) => match ends_of(&stream) {
                Ok(ends) => (Socket::Connected(stream), Some(ends)),
                Err(error) if error.kind() == io::ErrorKind::NotConnected => {
                    (Socket::Dialling(stream, untried), None)
                }
                Err(error) => (self.try_next(id, untried, error), None),
            },
            other => (other, None),
        };
        if let Socket::Failed(error) = socket {
            return Some(Err(error));
        }
        self.sockets.insert(id, socket);
        ends.map(Ok)
    }

    fn read(&mut self, id: SocketId, into: &mut [u8]) -> io::Result<usize> {
        self.stream(id)?.read(into)
    }

    fn write(&mut self, id: SocketId, bytes: &[u8]) -> io::Result<usize> {
        self.stream(id)?.write(bytes)
    }

    fn close(&mut self, id: SocketId) {
        // Closing alone would not do it while a forked child holds a copy of the descriptor.
        let _ = match self.sockets.remove(&id) {
            Some(Socket::Listener(mut listener)) => {
                let _ = rustix::net::shutdown(&listener, rustix::net::Shutdown::Read);
                self.registry.deregister(&mut listener)
            }
            Some(Socket::Connected(mut stream) | Socket::Dialling(mut stream, _)) => {
                let _ = stream.shutdown(std::net::Shutdown::Write);
                self.registry.deregister(&mut stream)
            }
            _ => Ok(()),
        };
    }

    fn most_sockets(&self) -> usize {
        let limit = getrlimit(Resource::Nofile).current;
        limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
    }

    fn take_ready(&mut self) -> Vec<SocketId> {
        for (id, lookup) in self.looked_up.take() {
            self.finish_lookup(id, lookup);
        }
        std::mem::take(&mut self.ready)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn network() -> TcpNetwork {
        let (poll, wake) = (mio::Poll::new().unwrap(), Arc::new(Signal::new().unwrap()));
        TcpNetwork::new(poll.registry().try_clone().unwrap(), wake)
    }

    #[test]
    fn a_burst_of_diallers_is_queued_while_the_control_thread_is_busy() {
        let mut network = network();
        let address = network.listen(SocketId(1), ([127, 0, 0, 1], 0).into()).unwrap();
        let kernel_limit = std::fs::read_to_string("/proc/sys/net/core/somaxconn").unwrap();
        for _ in 0..kernel_limit.trim().parse::<usize>().unwrap().min(300) {
            std::net::TcpStream::connect_timeout(&address, Duration::from_secs(60)).unwrap();
        }
    }

    #[test]
    fn an_address_is_free_at_once_although_a_child_has_a_copy_of_its_listener() {
        let mut network = network();
        let address = network.listen(SocketId(1), ([127, 0, 0, 2], 0).into()).unwrap();
        let Socket::Listener(listener) = &network.sockets[&SocketId(1)] else { unreachable!() };
        let _copy = rustix::io::fcntl_dupfd_cloexec(listener, 0).unwrap();
        network.close(SocketId(1));
        assert_eq!(network.listen(SocketId(2), address).unwrap(), address);
    }
}
