//! The lines of JSON that cross a node's socket.
//!
//! Each node has an abstract socket of its own, so nothing is left when its process dies. A client
//! sends one request and gets one answer. After the answer to `watch`, each line is an event.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use serde::{Deserialize, Serialize};
use verbline_transport::soft::Credentials;

use super::NodeSnapshot;

/// It changes only when a reader that ignores what it does not know would be misled.
pub(crate) const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    pub version: u32,
    pub request: Wish,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Wish {
    Snapshot,
    Watch,
    #[serde(other)]
    Unknown,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Answer<S = NodeSnapshot> {
    pub version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<S>,
}

pub(crate) fn line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}

pub(crate) fn new_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?)
}

/// The process at the other end, if it is this user's. It is 0 if it is in another PID namespace.
pub(crate) fn own_peer(socket: impl AsFd) -> Option<u32> {
    let peer = Credentials::of_peer(socket.as_fd()).ok()?;
    peer.is_own_user().then_some(peer.pid.unsigned_abs())
}
