//! The software device over IP: RC and XRC over TCP, UD over UDP.
//!
//! One stream carries both ways between two engines, whatever their QPs, so that a reply and the
//! verdict on its request share a system call. Each engine reads and writes its own sockets when it
//! is polled; the thread that reads the device's events only lets new streams in, and steps in
//! for an engine that is not looking.

mod batch;
mod contact;
mod datagrams;
mod directory;
mod door;
mod held;
mod intake;
mod ledger;
mod links;
mod output;
mod port;
mod socket;
mod station;
mod stream;
mod streams;
#[cfg(all(test, not(loom)))]
mod tests;
mod wire;

use std::num::NonZeroU16;
use std::sync::Arc;

pub(crate) use self::links::TcpLinks;
use self::port::Port;
use super::device::SoftDevice;
use crate::device::{Device, DeviceError, Result};

/// How to open the device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// The TCP port for streams. The first CQ takes datagrams at the UDP port of that number, and
    /// each further CQ at the next. Without it the kernel chooses.
    pub port: Option<NonZeroU16>,
}

/// Opens a device that has no socket yet, and reaches only the peers that it
/// [meets](Device::meet).
pub fn open(options: Options) -> Result<Arc<dyn Device>> {
    let port =
        Port::open(options).map_err(|error| DeviceError::os("open the TCP device", error))?;
    Ok(Arc::new(SoftDevice::new(port)))
}
