//! Which of a port's GIDs to send from.
//!
//! Indexes differ between hosts and move when addresses change, so the choice goes by address and
//! type alone. Two hosts that are configured alike then choose alike.

use std::net::IpAddr;

use crate::device::{Address, DeviceError, Gid, LinkLayer, Result};

/// A filled slot of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub index: u8,
    pub gid: Gid,
    /// Whether packets from it lack an IP header, and so cannot cross a router.
    pub roce_v1: bool,
}

/// The entry at `wanted`, or else the best. `near` is a local address that reaches the peer.
/// The error is a cause with its remedy.
pub(crate) fn choose(
    table: &[Entry],
    link_layer: LinkLayer,
    near: Option<IpAddr>,
    wanted: Option<u8>,
) -> Result<Entry, String> {
    let near = near.map(|ip| ip.to_canonical());
    let best = match link_layer {
        LinkLayer::InfiniBand => table.iter().min_by_key(|entry| entry.index),
        LinkLayer::Ethernet => table.iter().min_by_key(|entry| demerits(entry, near)),
    };
    let best = best.ok_or("the port has no GID; give its network interface an IP address")?;
    let Some(index) = wanted else { return Ok(*best) };
    table.iter().copied().find(|entry| entry.index == index).ok_or_else(|| {
        let valid: Vec<_> = table.iter().map(describe).collect();
        format!("GID index {index} is empty; use {}, or leave the index unset", valid.join(" or "))
    })
}

/// What counts against a RoCE entry, the gravest first.
fn demerits(entry: &Entry, near: Option<IpAddr>) -> impl Ord + use<> {
    let ip = entry.gid.to_ip();
    let link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    // The peer's `near` has the same family as ours, so following it keeps the two in step.
    let other_family = near.is_some_and(|near| near.is_ipv4() != ip.is_ipv4());
    (entry.roce_v1, near != Some(ip), link_local, other_family, ip.is_ipv6(), entry.index)
}

fn describe(entry: &Entry) -> String {
    let version = if entry.roce_v1 { ", RoCE v1" } else { "" };
    format!("{} ({}{version})", entry.index, entry.gid.to_ip())
}

/// Fails if no packet can pass between the two addresses.
pub(super) fn check_reach(local: &Address, remote: &Address) -> Result<()> {
    let family = |address: &Address| if address.gid.to_ip().is_ipv4() { "IPv4" } else { "IPv6" };
    let cause = if local.link_layer != remote.link_layer {
        format!(
            "this port is on {:?} and the peer's on {:?}; choose devices on one fabric",
            local.link_layer, remote.link_layer
        )
    } else if local.link_layer == LinkLayer::Ethernet && family(local) != family(remote) {
        format!(
            "this GID is {} and the peer's {}; set GID indexes of one family",
            family(local),
            family(remote)
        )
    } else if local.link_layer == LinkLayer::InfiniBand && !local.shares_subnet(remote) {
        "the ports are in different subnets, and routers are not supported; choose ports in one"
            .into()
    } else {
        return Ok(());
    };
    let action = format!("reach GID {} from GID {}", remote.gid, local.gid);
    Err(DeviceError::new(libc::ENETUNREACH, action, cause))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Lid;
    use LinkLayer::{Ethernet, InfiniBand};

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    fn v2(index: u8, address: &str) -> Entry {
        Entry { index, gid: ip(address).into(), roce_v1: false }
    }

    fn v1(index: u8, address: &str) -> Entry {
        Entry { roce_v1: true, ..v2(index, address) }
    }

    /// As an mlx5 port fills it, after some addresses have come and gone.
    fn table_with_holes() -> Vec<Entry> {
        let addresses = [(0, "fe80::1"), (2, "2001:db8::1"), (6, "192.0.2.1"), (10, "10.0.0.1")];
        addresses.into_iter().flat_map(|(index, ip)| [v1(index, ip), v2(index + 1, ip)]).collect()
    }

    fn chosen(table: &[Entry], near: Option<&str>) -> u8 {
        choose(table, Ethernet, near.map(ip), None).unwrap().index
    }

    #[test]
    fn preference_falls_from_ipv4_through_global_and_link_local_ipv6_to_roce_v1() {
        let mut table = table_with_holes();
        let mut order = Vec::new();
        while !table.is_empty() {
            let index = chosen(&table, None);
            table.retain(|entry| entry.index != index);
            order.push(index);
        }
        assert_eq!(order, [7, 11, 3, 1, 6, 10, 2, 0]);
    }

    #[test]
    fn the_address_that_reaches_the_peer_wins_however_it_is_spelled() {
        let table = table_with_holes();
        assert_eq!(chosen(&table, Some("10.0.0.1")), 11);
        assert_eq!(chosen(&table, Some("::ffff:10.0.0.1")), 11);
        assert_eq!(chosen(&table, Some("2001:db8::1")), 3);
        assert_eq!(chosen(&table, Some("fe80::1")), 1);
    }

    #[test]
    fn an_address_of_another_interface_lends_only_its_family() {
        let table = table_with_holes();
        assert_eq!(chosen(&table, Some("2001:db8:9::9")), 3);
        assert_eq!(chosen(&table, Some("127.0.0.1")), 7);
        assert_eq!(chosen(&[v2(0, "fe80::1"), v2(1, "192.0.2.1")], Some("::1")), 1);
        assert_eq!(chosen(&[v2(0, "fe80::1"), v2(4, "2001:db8::1")], Some("192.0.2.1")), 4);
    }

    #[test]
    fn a_host_with_only_ipv6_uses_its_global_roce_v2_entry() {
        let table = [v1(0, "fe80::1"), v2(1, "fe80::1"), v1(4, "fd00::1"), v2(5, "fd00::1")];
        for near in [None, Some("fd00::1"), Some("::1"), Some("127.0.0.1")] {
            assert_eq!(chosen(&table, near), 5, "near {near:?}");
        }
        assert_eq!(chosen(&table[..2], None), 1);
    }

    #[test]
    fn infiniband_uses_the_ports_own_gid_and_not_an_alias() {
        let table = [v2(0, "fe80::2:c903:1:1"), v2(1, "fec0::5")];
        assert_eq!(choose(&table, InfiniBand, Some(ip("fec0::5")), None).unwrap().index, 0);
    }

    #[test]
    fn a_given_index_overrides_every_preference() {
        let entry = choose(&table_with_holes(), Ethernet, Some(ip("10.0.0.1")), Some(0));
        assert_eq!(entry, Ok(v1(0, "fe80::1")));
    }

    #[test]
    fn a_wrong_index_is_answered_with_the_valid_ones() {
        let table = [v1(0, "fe80::1"), v2(3, "192.0.2.1")];
        assert_eq!(
            choose(&table, Ethernet, None, Some(2)).unwrap_err(),
            "GID index 2 is empty; use 0 (fe80::1, RoCE v1) or 3 (192.0.2.1), or leave the index \
             unset"
        );
    }

    #[test]
    fn an_empty_table_asks_for_an_ip_address() {
        assert!(choose(&[], Ethernet, None, Some(1)).unwrap_err().ends_with("an IP address"));
    }

    #[test]
    fn another_link_layer_or_family_is_out_of_reach_and_both_gids_are_shown() {
        let at = |link_layer, gid| Address {
            link_layer,
            lid: Lid(0),
            gid: ip(gid).into(),
            requires_grh: false,
        };
        let local = at(Ethernet, "192.0.2.1");
        check_reach(&local, &at(Ethernet, "198.51.100.7")).unwrap();
        assert_eq!(
            check_reach(&local, &at(Ethernet, "fe80::2")).unwrap_err().to_string(),
            "cannot reach GID fe80::2 from GID ::ffff:192.0.2.1: this GID is IPv4 and the peer's \
             IPv6; set GID indexes of one family"
        );
        let error = check_reach(&at(InfiniBand, "fe80::1"), &at(Ethernet, "fe80::2")).unwrap_err();
        assert!(error.to_string().contains("on InfiniBand and the peer's on Ethernet"), "{error}");
    }
}
