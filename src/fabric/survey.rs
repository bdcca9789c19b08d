//! Taking stock of the host's devices.

use std::net::IpAddr;
use std::sync::Arc;

use rustix::io::Errno;
use verbline_transport::device::{self, DeviceError};
use verbline_transport::soft;
use verbline_transport::verbs::{self, Observer};

use super::{Device, Inventory, Limits, LinkLayer, Port, PortState};
use super::{Problem, ProblemKind, adapter};
use crate::{Builder, Error, Transport};

/// Lists every device. Its settings decide only which port and GIDs are marked as chosen, and do
/// so as the [`Builder`]'s of the same names.
#[derive(Clone, Debug, Default)]
#[must_use = "it does nothing until it is run"]
pub struct Survey {
    wanted: verbs::Options,
    near: Option<IpAddr>,
}

impl Survey {
    /// Marks what a node with no settings would choose, for no peer in particular.
    pub fn new() -> Self {
        Self::default()
    }

    /// Marks what a node from this builder would choose, given the `VERBLINE_*` variables.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if one of those has a bad value.
    pub fn of<T>(builder: &Builder<T>) -> Result<Self, Error> {
        Ok(Self { wanted: builder.settings.clone().overridden()?.verbs, near: None })
    }

    /// Chooses a port of this RDMA device.
    pub fn device(mut self, name: impl Into<String>) -> Self {
        self.wanted.device = Some(name.into());
        self
    }

    /// Chooses this port, counted from 1.
    pub fn port(mut self, number: u8) -> Self {
        self.wanted.port = Some(number);
        self
    }

    /// Chooses this entry of each GID table.
    pub fn gid_index(mut self, index: u8) -> Self {
        self.wanted.gid_index = Some(index);
        self
    }

    /// Chooses GIDs for a peer that this host reaches from its own address `local`.
    pub fn near(mut self, local: IpAddr) -> Self {
        self.near = Some(local);
        self
    }

    /// Opens each device, queries it and closes it. It cannot fail: what goes wrong is among the
    /// inventory's problems.
    pub fn run(&self) -> Inventory {
        let mut inventory = Inventory::default();
        match verbs::observe(|_| true) {
            Ok(opened) => {
                for (name, observer) in opened {
                    inventory.add(&name, observer.and_then(|it| self.adapter(&it)));
                }
            }
            Err(error) => inventory.problems.push(Problem::new(None, &error)),
        }
        self.choose_port(&mut inventory.devices);
        inventory.add("shm", software(Transport::Shm, soft::shm::open()));
        inventory.add("tcp", software(Transport::Tcp, soft::tcp::open(Default::default())));
        inventory
    }

    fn choose_port(&self, devices: &mut [Device]) {
        let verbs::Options { device, port, .. } = &self.wanted;
        let named = devices.iter_mut().filter(|it| device.as_ref().is_none_or(|n| *n == it.name));
        let mut usable = named.flat_map(|it| &mut it.ports).filter(|it| it.unusable.is_none());
        if let Some(first) = usable.find(|it| port.is_none_or(|number| number == it.number)) {
            first.chosen = true;
        }
    }

    fn adapter(&self, observer: &Observer) -> Result<Device, DeviceError> {
        let facts = observer.device()?;
        let sysfs = |file: &str| observer.sysfs(file);
        let ports = (1..=facts.attributes.phys_port_cnt).map(|number| {
            Ok(adapter::port(
                number,
                observer.port(number, self.wanted.gid_index, self.near)?,
                &sysfs,
            ))
        });
        let ports = ports.collect::<Result<_, DeviceError>>()?;
        // A host without NUMA has -1 there.
        let numa_node = sysfs("device/numa_node").and_then(|node| node.parse().ok());
        let local_cpus = sysfs("device/local_cpulist");
        Ok(Device { ports, numa_node, local_cpus, ..adapter::device(observer.name(), facts) })
    }
}

impl Inventory {
    fn add(&mut self, name: &str, device: Result<Device, DeviceError>) {
        match device {
            Ok(device) => self.devices.push(device),
            Err(error) => self.problems.push(Problem::new(Some(name), &error)),
        }
    }
}

impl Problem {
    fn new(device: Option<&str>, error: &DeviceError) -> Self {
        let kind = match (Errno::from_raw_os_error(error.errno()), device) {
            (Errno::LIBACC, _) => ProblemKind::NoLibrary,
            (Errno::ACCESS | Errno::PERM, _) => ProblemKind::NoPermission,
            (Errno::NODEV, None) if verbs::kernel_devices().is_empty() => ProblemKind::NoDevice,
            (Errno::NODEV, None) => ProblemKind::NotListed,
            _ => ProblemKind::Other,
        };
        Self { kind, device: device.map(str::to_owned), message: error.to_string() }
    }
}

fn software(
    transport: Transport,
    opened: Result<Arc<dyn device::Device>, DeviceError>,
) -> Result<Device, DeviceError> {
    let opened = opened?;
    let (info, local) = (opened.info(), opened.local_port(None)?);
    let mtu = local.mtu.bytes() as u32;
    let port = Port {
        number: 1,
        state: PortState::Active,
        physical_state: None,
        link_layer: LinkLayer::Software,
        netdev: None,
        active_mtu: mtu,
        max_mtu: mtu,
        max_msg_sz: info.max_transfer_len,
        lanes: None,
        megabits_per_sec: None,
        lid: None,
        sm_lid: None,
        gids: Vec::new(),
        pkeys: Vec::new(),
        chosen: true,
        unusable: None,
    };
    Ok(Device {
        name: info.name.clone(),
        transport,
        firmware: None,
        node_guid: None,
        sys_image_guid: None,
        vendor_id: None,
        vendor_part_id: None,
        numa_node: None,
        local_cpus: None,
        xrc: info.xrc,
        srq: info.max_srq_depth > 0,
        multicast: info.multicast,
        limits: Limits {
            max_qp_wr: info.max_qp_depth,
            max_qp_rd_atom: local.max_reads.into(),
            max_cqe: info.max_cq_entries,
            max_srq_wr: info.max_srq_depth,
            ..Limits::default()
        },
        ports: vec![port],
    })
}
