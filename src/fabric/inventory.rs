//! What a survey finds. Every number is in host order.

use std::fmt;
use std::net::Ipv6Addr;

use serde::Serialize;

use super::as_text;
use crate::Transport;

/// A host's devices, and why others are missing.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Inventory {
    /// RDMA devices in the order that Verbline tries them, then `shm` and `tcp`.
    pub devices: Vec<Device>,
    /// Has at least one entry if there is no RDMA device.
    pub problems: Vec<Problem>,
}

/// Why a device, or every RDMA device, is missing. It displays as a cause with its remedy.
#[derive(Clone, Debug, Serialize, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct Problem {
    /// The cause, for programs.
    pub kind: ProblemKind,
    /// The device, if it concerns only one.
    #[serde(rename = "ifname")]
    pub device: Option<String>,
    /// One line for people.
    pub message: String,
}

/// What a [`Problem`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ProblemKind {
    /// libibverbs cannot be loaded.
    NoLibrary,
    /// The kernel has no RDMA device.
    NoDevice,
    /// The kernel has a device that libibverbs does not list, for want of its provider or of its
    /// node in `/dev/infiniband`.
    NotListed,
    /// This user may not open the device's node.
    NoPermission,
    /// Anything else.
    Other,
}

/// An RDMA device, or the software device over one of its links.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Device {
    /// Such as `mlx5_0`, or `shm`.
    #[serde(rename = "ifname")]
    pub name: String,
    /// The transport that uses it.
    #[serde(serialize_with = "as_text")]
    pub transport: Transport,
    /// The firmware's version, if it has any.
    #[serde(rename = "fw")]
    pub firmware: Option<String>,
    /// `None` on the software device.
    pub node_guid: Option<Guid>,
    /// Shared by the devices of one adapter.
    pub sys_image_guid: Option<Guid>,
    /// The maker's IEEE or PCI number.
    pub vendor_id: Option<u32>,
    /// The maker's number for the model.
    pub vendor_part_id: Option<u32>,
    /// The NUMA node that it is attached to, if the host knows.
    pub numa_node: Option<u32>,
    /// The cores nearest to it, as the kernel lists them: `0-15,32-47`.
    pub local_cpus: Option<String>,
    /// Whether it has XRC.
    pub xrc: bool,
    /// Whether it has shared receive queues, which Verbline needs.
    pub srq: bool,
    /// Whether UD QPs can join multicast groups.
    pub multicast: bool,
    /// The most that it can hold.
    pub limits: Limits,
    /// In order of number.
    pub ports: Vec<Port>,
}

/// A device's limits, under their names in libibverbs. `None` is a limit that the software device
/// does not set.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Limits {
    /// QPs.
    pub max_qp: Option<u32>,
    /// Requests in one queue of a QP.
    pub max_qp_wr: u32,
    /// Buffers in one request.
    pub max_sge: Option<u32>,
    /// READs that one QP serves at once.
    pub max_qp_rd_atom: u32,
    /// CQs.
    pub max_cq: Option<u32>,
    /// Entries in one CQ.
    pub max_cqe: u32,
    /// SRQs.
    pub max_srq: Option<u32>,
    /// Receives in one SRQ.
    pub max_srq_wr: u32,
    /// Memory regions.
    pub max_mr: Option<u32>,
    /// Bytes in one memory region.
    pub max_mr_size: Option<u64>,
    /// Protection domains.
    pub max_pd: Option<u32>,
    /// Address handles.
    pub max_ah: Option<u32>,
    /// Multicast groups.
    pub max_mcast_grp: Option<u32>,
}

/// One port of a [`Device`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Port {
    /// Counted from 1.
    #[serde(rename = "port")]
    pub number: u8,
    /// Whether it carries traffic.
    pub state: PortState,
    /// The cable's state as `rdma link` spells it, such as `LINK_UP`, `POLLING` or `DISABLED`.
    pub physical_state: Option<String>,
    /// What it is plugged into.
    pub link_layer: LinkLayer,
    /// Its network interface, on Ethernet.
    pub netdev: Option<String>,
    /// The most payload in one packet now, in bytes.
    pub active_mtu: u32,
    /// The most that it could be.
    pub max_mtu: u32,
    /// The longest message, READ or WRITE, in bytes.
    pub max_msg_sz: u32,
    /// How many lanes the link has.
    pub lanes: Option<u8>,
    /// The nominal speed of all lanes together.
    pub megabits_per_sec: Option<u32>,
    /// Its address in an InfiniBand subnet.
    pub lid: Option<u16>,
    /// The subnet manager's.
    pub sm_lid: Option<u16>,
    /// The filled slots among the first 256, which are all that a route can name. The software
    /// device has none here, since each node draws its own.
    pub gids: Vec<Gid>,
    /// The filled slots.
    pub pkeys: Vec<PKey>,
    /// Whether a node with the survey's settings would open this port for its transport.
    pub chosen: bool,
    /// Why Verbline cannot use it, with the remedy.
    pub unusable: Option<String>,
}

/// An entry of a port's GID table.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Gid {
    /// Its slot, which [`Builder::gid_index`](crate::Builder::gid_index) takes.
    pub index: u8,
    /// On RoCE v2 it is an IP address, with IPv4 mapped.
    pub gid: Ipv6Addr,
    /// How packets from it are wrapped.
    #[serde(rename = "type")]
    pub kind: GidKind,
    /// The network interface that it belongs to, on Ethernet.
    pub netdev: Option<String>,
    /// Whether Verbline would send from it, on this port.
    pub chosen: bool,
}

/// An entry of a port's partition table.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct PKey {
    /// Its slot. Verbline uses slot 0.
    pub index: u16,
    /// The top bit is set for a full member.
    pub pkey: u16,
}

/// An EUI-64. It displays as `5054:00ff:fe00:0001`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Guid(pub u64);

impl fmt::Display for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d] = [48, 32, 16, 0].map(|shift| (self.0 >> shift) as u16);
        write!(f, "{a:04x}:{b:04x}:{c:04x}:{d:04x}")
    }
}

impl Serialize for Guid {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        as_text(self, to)
    }
}

/// Declares enums that display and serialize as the given words.
macro_rules! spelled {
    ($($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $variant:ident = $word:literal,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$each])* #[serde(rename = $word)] $variant,)*
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $word,)* })
            }
        }
    )*};
}

spelled! {
    /// How far a port is from carrying traffic.
    PortState {
        /// It has no link.
        Down = "DOWN",
        /// It has a link, and waits for a subnet manager.
        Init = "INIT",
        /// A subnet manager has nearly configured it.
        Armed = "ARMED",
        /// It carries traffic.
        Active = "ACTIVE",
        /// It was active, and is recovering from a link error.
        ActiveDefer = "ACTIVE_DEFER",
    }

    /// What a port is plugged into.
    LinkLayer {
        /// An InfiniBand fabric.
        InfiniBand = "InfiniBand",
        /// Ethernet, for RoCE or iWARP.
        Ethernet = "Ethernet",
        /// Nothing: it is the software device's.
        Software = "software",
    }

    /// How the packets from a GID are wrapped.
    GidKind {
        /// Not at all.
        InfiniBand = "IB",
        /// In Ethernet frames, which cannot cross a router.
        RoceV1 = "RoCE v1",
        /// In UDP, to port 4791.
        RoceV2 = "RoCE v2",
    }
}
