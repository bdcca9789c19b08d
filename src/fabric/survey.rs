//! Taking stock of the host's devices.

use std::net::IpAddr;
use std::sync::Arc;

use rustix::io::Errno;
use verbline_transport::device::{self, DeviceError};
use verbline_transport::soft;
use verbline_transport::verbs::{self, DeviceFacts, Observer, PortFacts, abi};

use super::{Device, Gid, GidKind, Guid, Inventory, Limits, LinkLayer, PKey, Port, PortState};
use super::{Problem, ProblemKind};
use crate::Transport;

/// Lists every device. Its settings decide only which port and GIDs are marked as chosen, and do
/// so as the [`Builder`](crate::Builder)'s of the same names.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    wanted: verbs::Options,
    near: Option<IpAddr>,
}

impl Survey {
    /// Marks what a node with no settings would choose, for no peer in particular.
    pub fn new() -> Self {
        Self::default()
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
            Ok(port(number, observer.port(number, self.wanted.gid_index, self.near)?, &sysfs))
        });
        let ports = ports.collect::<Result<_, DeviceError>>()?;
        // A host without NUMA has -1 there.
        let numa_node = sysfs("device/numa_node").and_then(|node| node.parse().ok());
        let local_cpus = sysfs("device/local_cpulist");
        Ok(Device { ports, numa_node, local_cpus, ..adapter(observer.name(), facts) })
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

fn adapter(name: &str, DeviceFacts { attributes: attr, firmware, xrc }: DeviceFacts) -> Device {
    let count = |limit: i32| u32::try_from(limit).unwrap_or(0);
    Device {
        name: name.to_owned(),
        transport: Transport::Rdma,
        firmware: Some(firmware).filter(|version| !version.is_empty()),
        node_guid: Some(Guid(u64::from_be(attr.node_guid))),
        sys_image_guid: Some(Guid(u64::from_be(attr.sys_image_guid))),
        vendor_id: Some(attr.vendor_id),
        vendor_part_id: Some(attr.vendor_part_id),
        numa_node: None,
        local_cpus: None,
        xrc,
        srq: attr.max_srq > 0,
        multicast: attr.max_mcast_grp > 0,
        limits: Limits {
            max_qp: Some(count(attr.max_qp)),
            max_qp_wr: count(attr.max_qp_wr),
            max_sge: Some(count(attr.max_sge)),
            max_qp_rd_atom: count(attr.max_qp_rd_atom),
            max_cq: Some(count(attr.max_cq)),
            max_cqe: count(attr.max_cqe),
            max_srq: Some(count(attr.max_srq)),
            max_srq_wr: count(attr.max_srq_wr),
            max_mr: Some(count(attr.max_mr)),
            max_mr_size: Some(attr.max_mr_size),
            max_pd: Some(count(attr.max_pd)),
            max_ah: Some(count(attr.max_ah)),
            max_mcast_grp: Some(count(attr.max_mcast_grp)),
        },
        ports: Vec::new(),
    }
}

fn port(number: u8, facts: PortFacts, sysfs: &dyn Fn(&str) -> Option<String>) -> Port {
    const PHYSICAL_STATES: &str =
        "SLEEP POLLING DISABLED TRAINING LINK_UP LINK_ERROR_RECOVER PHY_TEST";
    let PortFacts { attributes: attr, gids, pkeys, choice } = facts;
    let sysfs = |file: &str| sysfs(&format!("ports/{number}/{file}"));
    let ethernet = attr.link_layer == abi::IBV_LINK_LAYER_ETHERNET;
    let gids = gids.into_iter().map(|entry| Gid {
        index: entry.index,
        gid: entry.gid.0.into(),
        kind: match (ethernet, entry.roce_v1) {
            (false, _) => GidKind::InfiniBand,
            (true, true) => GidKind::RoceV1,
            (true, false) => GidKind::RoceV2,
        },
        netdev: sysfs(&format!("gid_attrs/ndevs/{}", entry.index)),
        chosen: choice.as_ref().is_ok_and(|local| local.gid_index == entry.index),
    });
    let gids: Vec<_> = gids.collect();
    let pkeys = (0..).zip(pkeys).map(|(index, pkey)| PKey { index, pkey });
    let mtu = |code: u32| if (1..=5).contains(&code) { 128 << code } else { 0 };
    let physical_state = usize::from(attr.phys_state).checked_sub(1);
    let physical_state = physical_state.and_then(|index| PHYSICAL_STATES.split(' ').nth(index));
    let lanes = by_bit(attr.active_width, &[1, 4, 8, 12, 2]);
    // The newest speeds do not fit the byte that libibverbs has for them.
    let rate = sysfs("rate").and_then(|rate| rate.split(' ').next()?.parse::<f64>().ok());
    let lane_speeds = [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    let product = || Some(u32::from(lanes?) * by_bit(attr.active_speed, &lane_speeds)?);
    Port {
        number,
        state: match attr.state {
            abi::IBV_PORT_INIT => PortState::Init,
            abi::IBV_PORT_ARMED => PortState::Armed,
            abi::IBV_PORT_ACTIVE => PortState::Active,
            abi::IBV_PORT_ACTIVE_DEFER => PortState::ActiveDefer,
            _ => PortState::Down,
        },
        physical_state: physical_state.map(str::to_owned),
        link_layer: if ethernet { LinkLayer::Ethernet } else { LinkLayer::InfiniBand },
        netdev: gids.iter().find_map(|gid| gid.netdev.clone()),
        active_mtu: mtu(attr.active_mtu),
        max_mtu: mtu(attr.max_mtu),
        max_msg_sz: attr.max_msg_sz,
        lanes,
        megabits_per_sec: rate.map(|gigabits| (gigabits * 1e3) as u32).or_else(product),
        lid: (!ethernet).then_some(attr.lid),
        sm_lid: (!ethernet).then_some(attr.sm_lid),
        gids,
        // The top bit is only the kind of membership.
        pkeys: pkeys.filter(|entry| entry.pkey & 0x7fff != 0).collect(),
        chosen: false,
        unusable: choice.err().map(|error| error.to_string()),
    }
}

/// What a code with one bit set stands for.
fn by_bit<T: Copy>(code: u8, meanings: &[T]) -> Option<T> {
    meanings.get(code.trailing_zeros() as usize).copied().filter(|_| code.is_power_of_two())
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
