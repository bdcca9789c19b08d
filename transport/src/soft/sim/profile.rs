//! Which adapter a simulated device imitates.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use crate::device::{Address, Gid, Lid, LinkLayer, Mtu};

/// How a port is addressed, which decides what precedes a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addressing {
    /// By LID. Unless the sender names a GID, the 40 bytes are garbage.
    InfiniBand,
    /// RoCE v2: 20 bytes of garbage, then an IPv4 header.
    RoceIpv4,
    /// RoCE v2: an IPv6 header.
    RoceIpv6,
}

impl Addressing {
    /// The address of the port that holds `lid`, which every form ends with.
    pub(super) fn address(self, lid: Lid) -> Address {
        let with_prefix = |prefix: u128| Gid((prefix | u128::from(lid.0)).to_be_bytes());
        let ethernet = |gid| Address {
            link_layer: LinkLayer::Ethernet,
            lid: Lid(0),
            gid,
            requires_grh: false,
        };
        match self {
            Self::InfiniBand => {
                let gid = with_prefix(0xfe80 << 112 | 0x0200 << 48);
                Address { link_layer: LinkLayer::InfiniBand, lid, gid, requires_grh: false }
            }
            Self::RoceIpv4 => {
                ethernet(IpAddr::V4(Ipv4Addr::from_bits(10 << 24 | u32::from(lid.0))).into())
            }
            Self::RoceIpv6 => ethernet(with_prefix(0xfd00 << 112)),
        }
    }
}

/// What a device can do, and its side of each point on which real ones differ.
///
/// The default is a working adapter at its least forgiving.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// How its port is addressed.
    pub addressing: Addressing,
    /// Where a RoCE port's usable GID stands. From 3 up, unusable ones and holes come before it.
    pub gid_index: u8,
    /// Its port's MTU.
    pub mtu: Mtu,
    /// The most entries in a CQ.
    pub max_cq_entries: u32,
    /// The most slots in a send queue.
    pub max_send_depth: u32,
    /// How long after a send is over it learns of that.
    pub completion_delay: Duration,
    /// The longest inline send.
    pub max_inline: u32,
    /// Whether it has XRC.
    pub xrc: bool,
    /// Its host's locked-memory limit, which buffers and mlx5-sized rings count against.
    pub lockable_bytes: usize,
    /// Whether undefined completion fields and header bytes hold garbage, or zeroes.
    pub garbage: bool,
    /// Whether destroying or resetting a QP deletes its unpolled completions, or leaves them.
    pub purges_completions: bool,
    /// Whether an unsignalled send gets a completion when it is flushed.
    pub reports_unsignalled_flushes: bool,
    /// Whether a send posted to a failed QP, as a drain marker is, never completes.
    pub loses_markers: bool,
    /// How many times a failed QP says that it will take no more SRQ buffers; it may be zero.
    pub last_wqe_events: u8,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            addressing: Addressing::RoceIpv4,
            gid_index: 0,
            mtu: Mtu::B4096,
            max_cq_entries: 1 << 20,
            max_send_depth: 1 << 14,
            completion_delay: Duration::ZERO,
            max_inline: 96,
            xrc: true,
            lockable_bytes: 1 << 30,
            garbage: true,
            purges_completions: true,
            reports_unsignalled_flushes: true,
            loses_markers: false,
            last_wqe_events: 1,
        }
    }
}
