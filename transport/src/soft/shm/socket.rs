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
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix};
use rustix::net::{SocketFlags, SocketType};
use rustix::process::geteuid;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const MAX_FILES: usize = 3;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A link's first message. With it come the ring, the dialler's bell and its send memory. The
/// answer is one byte with the acceptor's bell, and every later message is a wake-up or a block's file.
#[derive(Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Hello {
    pub layout: u32,
    pub endpoint: u32,
    pub source: [u8; 16],
    pub send_memory: u64,
}

impl Hello {
    /// Names the layout of the shared memory and of this message.
    pub const LAYOUT: u32 = u32::from_le_bytes(*b"vbl2");
}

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
    Data(usize, Vec<OwnedFd>),
    NotYet,
    Closed,
}

#[derive(Debug)]
pub(super) struct Socket(OwnedFd);

impl Socket {
    /// Never waits: the kernel queues the connection for the peer to accept.
    pub fn dial(name: impl Display) -> io::Result<Self> {
        let socket = open()?;
        net::connect(&socket, &address(name)?)?;
        Self::of_same_user(socket)
    }

    fn of_same_user(socket: OwnedFd) -> io::Result<Self> {
        if net::sockopt::socket_peercred(&socket)?.uid != geteuid() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok(Self(socket))
    }

    pub fn send(&self, bytes: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(files));
        net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Returns whether the peer's end is readable now, as a full one is too.
    #[cold]
    pub fn wake_peer(&self) -> bool {
        matches!(net::send(&self.0, &[0], SendFlags::NOSIGNAL), Ok(_) | Err(Errno::AGAIN))
    }

    pub fn receive(&self, bytes: &mut [u8]) -> Message {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(bytes)];
        match net::recvmsg(&self.0, buffers, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Err(Errno::AGAIN | Errno::INTR) => Message::NotYet,
            Ok(message) if message.bytes > 0 => {
                let mut files = Vec::new();
                for ancillary in control.drain() {
                    if let RecvAncillaryMessage::ScmRights(rights) = ancillary {
                        files.extend(rights);
                    }
                }
                Message::Data(message.bytes, files)
            }
            Ok(_) | Err(_) => Message::Closed,
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
