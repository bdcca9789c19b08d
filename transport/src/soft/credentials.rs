//! Who is at the other end of a Unix socket.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

/// A process, as it was when it connected or began to listen.
#[derive(Clone, Copy, Debug)]
pub struct Credentials {
    /// Its effective user.
    pub uid: u32,
    /// 0 if it is outside this PID namespace.
    pub pid: i32,
}

impl Credentials {
    /// Asks the kernel.
    pub fn of_peer(socket: BorrowedFd<'_>) -> io::Result<Self> {
        // Not through rustix, whose type cannot hold a process id of 0.
        let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
        let (socket, mut len) = (socket.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
        let place = (&raw mut peer).cast();
        // SAFETY: the kernel writes at most `len` bytes, and any are a valid `ucred`.
        match unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut len)
        } {
            0 => Ok(Self { uid: peer.uid, pid: peer.pid }),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
