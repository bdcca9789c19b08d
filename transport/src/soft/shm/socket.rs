//! The Unix socket beside each link: it passes the memory, wakes sleepers and reports death.
//!
//! Its name is abstract, so it vanishes with its process and is visible only within one network
//! namespace. Both ends check that the other belongs to the same user.

use std::fmt::Display;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{ReturnFlags, SocketFlags, SocketType};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix};
use rustix::process::geteuid;

use crate::soft::Credentials;

const MAX_FILES: usize = 3;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The process at a socket's other end. All that are outside our PID namespace count as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Process(pub libc::pid_t);

/// What came with a message, unless there were no descriptors to hold it.
pub(super) type Files = io::Result<Vec<OwnedFd>>;

pub(super) fn full_name(name: impl Display) -> String {
    format!("verbline/{}/{name}", geteuid().as_raw())
}

fn address(name: impl Display) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(full_name(name).as_bytes())?)
}

fn open() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?)
}

#[derive(Debug)]
pub(super) struct Listener(OwnedFd);

impl Listener {
    pub fn bind(name: impl Display) -> io::Result<Self> {
        let socket = open()?;
        net::bind(&socket, &address(name)?)?;
        net::listen(&socket, 4096)?;
        Ok(Self(socket))
    }

    pub fn accept(&self) -> io::Result<Socket> {
        Socket::of_same_user(net::accept_with(&self.0, FLAGS)?)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(super) enum Message {
    /// How many bytes came, and the files that came with them.
    Data(usize, Files),
    NotYet,
    Closed,
}

#[derive(Debug)]
pub(super) struct Socket {
    descriptor: OwnedFd,
    pub process: Process,
}

impl Socket {
    /// Never waits: the kernel queues the connection for the peer to accept.
    pub fn dial(name: impl Display) -> io::Result<Self> {
        let socket = open()?;
        net::connect(&socket, &address(name)?)?;
        Self::of_same_user(socket)
    }

    fn of_same_user(descriptor: OwnedFd) -> io::Result<Self> {
        let peer = Credentials::of_peer(descriptor.as_fd())?;
        if !peer.is_own_user() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok(Self { descriptor, process: Process(peer.pid) })
    }

    pub fn send(&self, bytes: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(files));
        net::sendmsg(self, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Returns whether the peer's end is readable now, as a full one is too.
    #[cold]
    pub fn wake_peer(&self) -> bool {
        matches!(net::send(self, &[0], SendFlags::NOSIGNAL), Ok(_) | Err(Errno::AGAIN))
    }

    pub fn receive(&self, bytes: &mut [u8]) -> Message {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(bytes)];
        match net::recvmsg(self, buffers, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Err(Errno::AGAIN | Errno::INTR) => Message::NotYet,
            Ok(message) if message.bytes > 0 => {
                let mut files = Vec::new();
                for ancillary in control.drain() {
                    if let RecvAncillaryMessage::ScmRights(rights) = ancillary {
                        files.extend(rights);
                    }
                }
                let cut = message.flags.contains(ReturnFlags::CTRUNC) && files.len() < MAX_FILES;
                Message::Data(message.bytes, if cut { Err(Errno::MFILE.into()) } else { Ok(files) })
            }
            Ok(_) | Err(_) => Message::Closed,
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use rustix::process::Uid;

    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn another_user_is_turned_away_at_both_ends() {
        let name = format!("test-of-users/{}", std::process::id());
        let (listener, address) = (Listener::bind(&name).unwrap(), address(&name).unwrap());
        // Credentials belong to a thread.
        let dialled = std::thread::spawn(move || {
            rustix::thread::set_thread_uid(Uid::from_raw(65_534)).unwrap();
            let socket = open().unwrap();
            net::connect(&socket, &address).unwrap();
            Socket::of_same_user(socket)
        });
        for outcome in [dialled.join().unwrap(), listener.accept()] {
            assert_eq!(outcome.unwrap_err().kind(), io::ErrorKind::PermissionDenied);
        }
    }
}
