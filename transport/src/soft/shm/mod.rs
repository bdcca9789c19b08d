//! The software device over shared memory, between processes of one user on one host.
//!
//! A link carries one engine's packets to one other engine, whatever QPs they belong to. A short
//! payload crosses inside its ring record, in one cache line. A longer one is read by the
//! receiver straight from the sender's send memory, which it has mapped read-only. So is
//! the data of a READ or WRITE, from the block that holds it, if that is shareable.

mod bell;
mod door;
mod groups;
mod handshake;
mod inbound;
mod links;
#[cfg(all(test, loom))]
mod loom_model;
mod memory;
mod outbound;
mod pace;
mod port;
mod record;
mod ring;
mod socket;
#[cfg(all(test, not(loom)))]
mod tests;
mod windows;

use std::io;
use std::sync::Arc;
#[cfg(not(all(test, loom)))]
use std::sync::atomic;

#[cfg(all(test, loom))]
use loom::sync::atomic;

pub(crate) use self::links::ShmLinks;
use self::port::Port;
use super::device::SoftDevice;
use super::link::gid_of_lid;
use crate::device::{Device, DeviceError, Gid, Lid, Result};

const ACTION: &str = "open the shared-memory device";

/// Opens a device with a random GID, which no other device will ever have had.
pub fn open() -> Result<Arc<dyn Device>> {
    const UNIQUE_LOCAL_PREFIX: u8 = 0xfd;
    let mut gid = Gid([UNIQUE_LOCAL_PREFIX; 16]);
    let port = crate::fill_random(&mut gid.0[1..]).and_then(|()| Port::open(gid));
    Ok(Arc::new(SoftDevice::new(port.map_err(|error| DeviceError::os(ACTION, error))?)))
}

/// Opens a device that holds a free unicast LID, and can be reached by that alone.
pub fn open_with_lid() -> Result<Arc<dyn Device>> {
    const UNICAST_LIDS: u32 = 0xbfff;
    // Starting from the process id keeps a dead process's LID out of use for a while.
    for attempt in 0..UNICAST_LIDS {
        let lid = Lid((1 + (std::process::id() + attempt) % UNICAST_LIDS) as u16);
        match Port::open(gid_of_lid(lid)) {
            Ok(port) => return Ok(Arc::new(SoftDevice::new(port))),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            Err(error) => return Err(DeviceError::os(ACTION, error)),
        }
    }
    Err(DeviceError::exhausted(ACTION, "every LID is taken"))
}
