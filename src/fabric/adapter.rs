//! Turns libibverbs' codes and byte orders into plain values.

use verbline_transport::verbs::{DeviceFacts, PortFacts, abi};

use super::{Device, Gid, GidKind, Guid, Limits, LinkLayer, PKey, Port, PortState};
use crate::Transport;

pub(super) fn device(
    name: &str,
    DeviceFacts { attributes: attr, firmware, xrc }: DeviceFacts,
) -> Device {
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

pub(super) fn port(number: u8, facts: PortFacts, sysfs: &dyn Fn(&str) -> Option<String>) -> Port {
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

#[cfg(test)]
mod tests {
    use verbline_transport::device::{self, DeviceError};
    use verbline_transport::verbs::GidFacts;

    use super::*;

    fn infiniband(rate: Option<&str>) -> Port {
        let attributes = abi::ibv_port_attr {
            state: abi::IBV_PORT_INIT,
            active_mtu: abi::IBV_MTU_2048,
            max_mtu: abi::IBV_MTU_4096,
            active_width: 2,
            active_speed: 64,
            phys_state: 5,
            lid: 0x102,
            link_layer: abi::IBV_LINK_LAYER_INFINIBAND,
            ..Default::default()
        };
        let gids = vec![GidFacts { index: 0, gid: device::Gid([0xfe; 16]), roce_v1: false }];
        let choice = Err(DeviceError::invalid("use it", "no manager"));
        let facts = PortFacts { attributes, gids, pkeys: vec![0xffff, 0, 0x8000, 0x0012], choice };
        port(2, facts, &|file| rate.filter(|_| file == "ports/2/rate").map(str::to_owned))
    }

    #[test]
    fn an_infiniband_port_that_waits_for_its_manager_is_described_in_full() {
        assert_eq!(
            serde_json::to_value(infiniband(None)).unwrap(),
            serde_json::json!({
                "port": 2, "state": "INIT", "physical_state": "LINK_UP", "link_layer": "InfiniBand",
                "netdev": null, "active_mtu": 2048, "max_mtu": 4096, "max_msg_sz": 0, "lanes": 4,
                "megabits_per_sec": 200_000, "lid": 0x102, "sm_lid": 0,
                "gids": [{
                    "index": 0, "gid": "fefe:fefe:fefe:fefe:fefe:fefe:fefe:fefe", "type": "IB",
                    "netdev": null, "chosen": false,
                }],
                "pkeys": [{ "index": 0, "pkey": 0xffff }, { "index": 3, "pkey": 0x12 }],
                "chosen": false, "unusable": "cannot use it: no manager",
            })
        );
    }

    #[test]
    fn the_kernels_rate_beats_the_code_that_cannot_hold_it() {
        assert_eq!(infiniband(Some("800 Gb/sec (4X XDR)")).megabits_per_sec, Some(800_000));
    }

    #[test]
    fn a_guid_reads_in_the_order_of_its_bytes() {
        let node_guid = u64::from_ne_bytes([0, 2, 0xc9, 3, 0, 0x0a, 0xbc, 0xde]);
        let attributes = abi::ibv_device_attr { node_guid, ..Default::default() };
        let found =
            device("mlx5_0", DeviceFacts { attributes, firmware: String::new(), xrc: true });
        assert_eq!(found.node_guid.unwrap().to_string(), "0002:c903:000a:bcde");
    }
}
