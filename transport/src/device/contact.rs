//! Introductions, for a device whose peers cannot be found from an address alone.
//!
//! On an IP network anyone can reach an open port. So such a device opens none until it is asked
//! to on behalf of one peer, and then lets in only those who show a secret that it has given out.

use std::fmt::{self, Debug};

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Gid, LocalPort, QpNumber, Result};

/// A device's dealings with one peer. Dropping it cuts the peer off, and closes whatever was open
/// for that peer alone.
pub trait Contact: Debug + Send + Sync {
    /// The port as this peer knows it. No other peer is told its GID.
    fn local_port(&self) -> LocalPort;

    /// Opens a way in, unless it is open. The invitation must reach only this peer.
    fn invite(&self, opening: Opening) -> Result<Invitation>;

    /// Takes the peer's invitation. Nothing passes either way before the first.
    fn accept(&self, invitation: &Invitation) -> Result<()>;
}

/// What a peer is to be able to reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    /// Nothing: this side sends first, and the peer's RC and XRC packets come back the same way.
    None,
    /// Every RC and XRC QP.
    Connected,
    /// This UD QP, and the others of its CQ.
    Datagrams(QpNumber),
}

/// How to reach the device that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invitation {
    /// What paths to that device must name.
    pub gid: Gid,
    pub(crate) secret: Secret,
    pub(crate) entrance: Entrance,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Entrance {
    None,
    Streams { port: u16 },
    Datagrams { qp: QpNumber, port: u16 },
}

/// Look it up by a keyed hash, so that the time taken says nothing about a near miss.
#[derive(
    Clone,
    Copy,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(transparent)]
pub(crate) struct Secret(pub [u8; 16]);

impl Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
