//! A device that is open only to be looked at: every port, whatever its state, and every event.

use std::fs;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use super::abi::*;
use super::context::Adapter;
use super::discovery::{self, DeviceList};
use super::library::Verbs;
use super::owned::{set_nonblocking, text};
use super::port::Port;
use super::xrc::Xrc;
use crate::device::{DeviceError, EventKind, Gid, LocalPort, Result};

/// An open device with no PD, and so with no objects.
#[derive(Debug)]
pub struct Observer {
    adapter: Adapter,
    has_ib_transport: bool,
}

/// What a device says of itself.
pub struct DeviceFacts {
    /// As libibverbs gives them, so GUIDs are in network order.
    pub attributes: ibv_device_attr,
    /// The firmware's version.
    pub firmware: String,
    /// Whether both the device and its provider have XRC.
    pub xrc: bool,
}

/// What a port says of itself.
pub struct PortFacts {
    /// As libibverbs gives them.
    pub attributes: ibv_port_attr,
    /// The filled slots of the GID table.
    pub gids: Vec<GidFacts>,
    /// Every slot of the P_Key table, in host order.
    pub pkeys: Vec<u16>,
    /// What a connection would send from, or why there could be none.
    pub choice: Result<LocalPort>,
}

/// A filled slot of a GID table.
pub struct GidFacts {
    /// The slot.
    pub index: u8,
    /// What it holds.
    pub gid: Gid,
    /// Whether packets from it lack an IP header.
    pub roce_v1: bool,
}

/// Opens each device whose name is `wanted`. The error says why libibverbs lists none at all.
pub fn observe(mut wanted: impl FnMut(&str) -> bool) -> Result<Vec<(String, Result<Observer>)>> {
    let verbs = Verbs::bind()?;
    let list = DeviceList::get(verbs)?;
    let found = list.devices();
    if found.is_empty() {
        return Err(discovery::none_is_listed());
    }
    let opened = found.into_iter().filter(|listed| wanted(&listed.name)).map(|listed| {
        // SAFETY: `list` is still alive.
        let observer = unsafe { Adapter::open(verbs, listed.device) }.and_then(|adapter| {
            set_nonblocking(adapter.event_descriptor())
                .map_err(|error| DeviceError::os(format!("prepare {}", adapter.name), error))?;
            Ok(Observer { adapter, has_ib_transport: listed.has_ib_transport })
        });
        (listed.name, observer)
    });
    Ok(opened.collect())
}

impl Observer {
    /// The device's name.
    pub fn name(&self) -> &str {
        &self.adapter.name
    }

    /// A line from the device's directory in sysfs, which has what libibverbs does not tell.
    pub fn sysfs(&self, file: &str) -> Option<String> {
        let directory = Some(&self.adapter.sysfs).filter(|path| path.is_absolute())?;
        Some(fs::read_to_string(directory.join(file)).ok()?.trim_end().to_owned())
    }

    /// Queries the device.
    pub fn device(&self) -> Result<DeviceFacts> {
        let attributes = self.adapter.attributes()?;
        let xrc = Xrc::offered(&self.adapter, &attributes).is_some();
        Ok(DeviceFacts { firmware: text(&attributes.fw_ver), xrc, attributes })
    }

    /// Queries a port. `gid_index` and `near` steer the choice of GID as they do a connection's.
    pub fn port(
        &self,
        number: u8,
        gid_index: Option<u8>,
        near: Option<IpAddr>,
    ) -> Result<PortFacts> {
        let (adapter, port) = (&self.adapter, Port::new(number, gid_index));
        let attributes = port.attributes(adapter)?;
        let gids = port.gid_table(adapter, &attributes).into_iter();
        let gids = gids.map(|it| GidFacts { index: it.index, gid: it.gid, roce_v1: it.roce_v1 });
        let pkeys = (0..attributes.pkey_tbl_len).map(|index| port.pkey_at(adapter, index));
        let choice = match self.has_ib_transport {
            true => port.describe(adapter, near),
            false => Err(discovery::foreign_transport(&adapter.name)),
        };
        Ok(PortFacts { attributes, gids: gids.collect(), pkeys: pkeys.collect(), choice })
    }

    /// Readable while an event waits.
    pub fn event_descriptor(&self) -> BorrowedFd<'_> {
        self.adapter.event_descriptor()
    }

    /// The next event and the port that it concerns, without waiting.
    pub fn next_event(&self) -> Result<Option<(EventKind, Option<u8>)>> {
        Ok(self.adapter.next_event()?.map(|(event, port)| (event.kind, port)))
    }
}
