//! Who is at the other end of a Unix socket.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::{fs, io};

use rustix::process::geteuid;

use crate::user_namespace;

/// A process, as it was when it connected or began to listen.
#[derive(Clone, Copy, Debug)]
pub struct Credentials {
    /// Its effective user.
    uid: u32,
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

    /// Whether it is known to run as this thread's effective user.
    pub fn is_own_user(self) -> bool {
        let is_this_process = self.pid.unsigned_abs() == std::process::id();
        self.uid == geteuid().as_raw() && (is_this_process || !may_be_anyone(self.uid))
    }
}

/// The kernel gives one id to all the users that this user namespace does not map.
fn may_be_anyone(uid: u32) -> bool {
    const USUAL_OVERFLOW_UID: u32 = 65_534;
    let overflow = fs::read_to_string("/proc/sys/kernel/overflowuid").ok();
    let overflow = overflow.and_then(|text| text.trim().parse().ok());
    uid == overflow.unwrap_or(USUAL_OVERFLOW_UID) && user_namespace::is_first() != Some(true)
}
