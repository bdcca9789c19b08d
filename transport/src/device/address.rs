//! How ports and queues are named on a fabric.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

macro_rules! number_24 {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        #[serde(from = "u32")]
        pub struct $name(u32);

        impl $name {
            /// Keeps the low 24 bits.
            pub const fn new(value: u32) -> Self {
                Self(value & 0x00ff_ffff)
            }

            /// The number, in host order.
            pub const fn get(self) -> u32 {
                self.0
            }
        }

        impl From<u32> for $name {
            fn from(value: u32) -> Self {
                Self::new(value)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number_24!(
    /// A QP's number: unique on its device for now, and reused later.
    QpNumber
);
number_24!(
    /// The number by which XRC senders address an SRQ.
    SrqNumber
);
number_24!(
    /// A packet sequence number.
    Psn
);

impl QpNumber {
    /// The destination of every multicast send.
    pub const MULTICAST: Self = Self(0x00ff_ffff);
}

/// The key that a datagram must carry for a UD QP to take it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct QKey(pub u32);

impl QKey {
    /// The key that librdmacm gives its multicast groups.
    pub const RDMA_CM: Self = Self(0x0123_4567);
}

/// A port's address within an InfiniBand subnet. Zero where there is none.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Lid(pub u16);

/// A port's global address, in network order. On RoCE v2 it is an IP address.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The IP address that this GID spells, with IPv4 unmapped.
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => Self(ip.to_ipv6_mapped().octets()),
            IpAddr::V6(ip) => Self(ip.octets()),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The most payload in one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each name is its size")]
pub enum Mtu {
    B256,
    B512,
    B1024,
    B2048,
    B4096,
}

impl Mtu {
    /// The size in bytes.
    pub const fn bytes(self) -> usize {
        256 << self as usize
    }
}

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LinkLayer {
    /// InfiniBand: a LID is enough within a subnet.
    InfiniBand,
    /// RoCE, and the software device: only GIDs count.
    Ethernet,
}

/// What a port tells its peers so that they can reach it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Address {
    /// What the port is plugged into.
    pub link_layer: LinkLayer,
    /// Its LID.
    pub lid: Lid,
    /// Exactly the GID that it will send from.
    pub gid: Gid,
    /// Whether even traffic within its InfiniBand subnet needs a global route header, as on
    /// virtual ports that share a LID.
    pub requires_grh: bool,
}

impl Address {
    /// Whether the two have the same InfiniBand subnet prefix.
    pub fn shares_subnet(&self, other: &Self) -> bool {
        self.gid.0[..8] == other.gid.0[..8]
    }
}

/// A local port, with the GID chosen for one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalPort {
    /// What to tell the peer.
    pub address: Address,
    /// Where `address.gid` stands in the port's GID table.
    pub gid_index: u8,
    /// The active MTU.
    pub mtu: Mtu,
    /// The most READs that a QP can have in flight, and can serve at once.
    pub max_reads: u8,
}

impl LocalPort {
    /// The route from here to `remote`.
    pub fn path_to(&self, remote: &Address) -> Path {
        let lid_suffices = self.address.link_layer == LinkLayer::InfiniBand
            && self.address.shares_subnet(remote)
            && !(self.address.requires_grh || remote.requires_grh);
        Path {
            source_gid_index: self.gid_index,
            lid: remote.lid,
            gid: (!lid_suffices).then_some(remote.gid),
            service_level: 0,
        }
    }
}

/// A route to a remote port or a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Path {
    /// The local GID to send from.
    pub source_gid_index: u8,
    /// The destination's LID.
    pub lid: Lid,
    /// The destination's GID, if packets carry a global route header.
    pub gid: Option<Gid>,
    /// The InfiniBand service level.
    pub service_level: u8,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(link_layer: LinkLayer, gid: &str) -> LocalPort {
        let gid = gid.parse::<IpAddr>().unwrap().into();
        let address = Address { link_layer, lid: Lid(7), gid, requires_grh: false };
        LocalPort { address, gid_index: 3, mtu: Mtu::B4096, max_reads: 16 }
    }

    #[test]
    fn only_infiniband_within_a_subnet_goes_without_a_gid() {
        let local = port(LinkLayer::InfiniBand, "fe80::1");
        let neighbour = port(LinkLayer::InfiniBand, "fe80::2").address;
        let distant = port(LinkLayer::InfiniBand, "fec0::2").address;
        assert_eq!(local.path_to(&neighbour).gid, None);
        assert_eq!(local.path_to(&distant).gid, Some(distant.gid));
        let strict =
            LocalPort { address: Address { requires_grh: true, ..local.address }, ..local };
        assert_eq!(local.path_to(&strict.address).gid, Some(strict.address.gid));
        assert_eq!(strict.path_to(&neighbour).gid, Some(neighbour.gid));
        let roce = port(LinkLayer::Ethernet, "192.0.2.1");
        assert_eq!(roce.path_to(&roce.address).gid, Some(roce.address.gid));
    }
}
