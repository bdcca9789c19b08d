//! One port of an open device: its state, its addresses, and routes from it.

use std::net::IpAddr;
use std::{fs, io};

use parking_lot::Mutex;

use super::abi::*;
use super::context::Adapter;
use super::gid::{self, Entry};
use super::owned::Outcome;
use crate::device::{Address, DeviceError, Gid, Lid, LinkLayer, LocalPort, Mtu, Path, Result};

/// Enough for any routed fabric.
const HOP_LIMIT: u8 = 64;

const MTUS: [(u32, Mtu); 5] = [
    (IBV_MTU_256, Mtu::B256),
    (IBV_MTU_512, Mtu::B512),
    (IBV_MTU_1024, Mtu::B1024),
    (IBV_MTU_2048, Mtu::B2048),
    (IBV_MTU_4096, Mtu::B4096),
];

pub(super) fn mtu_code(mtu: Mtu) -> u32 {
    MTUS[mtu as usize].0
}

#[derive(Debug)]
pub(super) struct Port {
    pub number: u8,
    wanted_gid_index: Option<u8>,
    /// The table as last read. Reading takes a system call per slot, too slow for each connection.
    gids: Mutex<Vec<Entry>>,
}

impl Port {
    pub fn new(number: u8, wanted_gid_index: Option<u8>) -> Self {
        Self { number, wanted_gid_index, gids: Mutex::default() }
    }

    fn action(&self, adapter: &Adapter) -> String {
        format!("use port {} of {}", self.number, adapter.name)
    }

    pub fn attributes(&self, adapter: &Adapter) -> Result<ibv_port_attr> {
        let mut attr = ibv_port_attr::default();
        // SAFETY: the context is open, and `attr` is as long as what this export fills.
        unsafe { (adapter.verbs.ibv_query_port)(adapter.as_ptr(), self.number, &mut attr) }
            .into_result()
            .map_err(|error| DeviceError::os(self.action(adapter), error))?;
        Ok(attr)
    }

    /// The port as it is now, which must be active.
    pub fn describe(&self, adapter: &Adapter, near: Option<IpAddr>) -> Result<LocalPort> {
        let (attr, action) = (self.attributes(adapter)?, || self.action(adapter));
        if let Some(cause) = inactivity(attr.state) {
            return Err(DeviceError::new(libc::ENETDOWN, action(), cause));
        }
        let (_, mtu) =
            MTUS.into_iter().find(|&(code, _)| code == attr.active_mtu).ok_or_else(|| {
                DeviceError::unsupported(
                    action(),
                    format!("MTU code {} is unknown", attr.active_mtu),
                )
            })?;
        let link_layer = link_layer(&attr);
        let lid = Lid(if link_layer == LinkLayer::InfiniBand { attr.lid } else { 0 });
        let entry = self
            .choose_gid(adapter, &attr, near)
            .map_err(|cause| DeviceError::new(libc::EADDRNOTAVAIL, action(), cause))?;
        Ok(LocalPort {
            address: Address {
                link_layer,
                lid,
                gid: entry.gid,
                requires_grh: attr.flags & IBV_QPF_GRH_REQUIRED != 0,
            },
            gid_index: entry.index,
            mtu,
            max_reads: adapter.max_reads,
        })
    }

    /// Makes the next choice of GID read the table again.
    pub fn forget_gids(&self) {
        self.gids.lock().clear();
    }

    fn choose_gid(
        &self,
        adapter: &Adapter,
        attr: &ibv_port_attr,
        near: Option<IpAddr>,
    ) -> Result<Entry, String> {
        let (mut table, link_layer) = (self.gids.lock(), link_layer(attr));
        if let Ok(entry) = gid::choose(&table, link_layer, near, self.wanted_gid_index)
            && self.gid_at(adapter, entry.index) == Some(entry.gid)
        {
            return Ok(entry);
        }
        *table = self.gid_table(adapter, attr);
        gid::choose(&table, link_layer, near, self.wanted_gid_index)
    }

    pub fn gid_table(&self, adapter: &Adapter, attr: &ibv_port_attr) -> Vec<Entry> {
        let link_layer = link_layer(attr);
        // A route names its source by one byte, so later slots are of no use.
        (0..=u8::MAX)
            .take_while(|&index| i32::from(index) < attr.gid_tbl_len)
            .filter_map(|index| {
                let gid = self.gid_at(adapter, index)?;
                let roce_v1 = link_layer == LinkLayer::Ethernet && self.is_v1(adapter, index);
                Some(Entry { index, gid, roce_v1 })
            })
            .collect()
    }

    fn gid_at(&self, adapter: &Adapter, index: u8) -> Option<Gid> {
        let mut gid = ibv_gid::default();
        // SAFETY: the context is open, and the library checks the index.
        let status = unsafe {
            (adapter.verbs.ibv_query_gid)(adapter.as_ptr(), self.number, index.into(), &mut gid)
        };
        // An empty slot reads as zeroes, on InfiniBand behind the subnet's prefix.
        (status == 0 && gid.raw[8..] != [0; 8]).then_some(Gid(gid.raw))
    }

    /// In host order. Zero, as for an empty slot, if it cannot be read.
    pub fn pkey_at(&self, adapter: &Adapter, index: u16) -> u16 {
        let (query, mut pkey) = (adapter.verbs.ibv_query_pkey, 0);
        // SAFETY: the context is open, and the library checks the port and the index.
        unsafe { query(adapter.as_ptr(), self.number, index.into(), &mut pkey) };
        u16::from_be(pkey)
    }

    /// Asks sysfs, since only recent releases of libibverbs can tell a GID's type.
    fn is_v1(&self, adapter: &Adapter, index: u8) -> bool {
        let file = format!("ports/{}/gid_attrs/types/{index}", self.number);
        let file = adapter.sysfs.join(file);
        fs::read_to_string(file).is_ok_and(|name| name.trim_end().ends_with("v1"))
    }

    /// Explains the failure of a call that had to resolve `path`.
    pub fn route_error(
        &self,
        adapter: &Adapter,
        action: &str,
        path: &Path,
        error: io::Error,
    ) -> DeviceError {
        explain_route(action, self.gid_at(adapter, path.source_gid_index), path, error)
    }

    /// `path` as a QP or an address handle takes it.
    pub fn route(&self, path: &Path) -> ibv_ah_attr {
        let grh = path.gid.map(|gid| ibv_global_route {
            dgid: ibv_gid { raw: gid.0 },
            sgid_index: path.source_gid_index,
            hop_limit: HOP_LIMIT,
            ..Default::default()
        });
        ibv_ah_attr {
            grh: grh.unwrap_or_default(),
            is_global: grh.is_some().into(),
            dlid: path.lid.0,
            sl: path.service_level,
            port_num: self.number,
            ..Default::default()
        }
    }
}

fn link_layer(attr: &ibv_port_attr) -> LinkLayer {
    match attr.link_layer {
        IBV_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
        _ => LinkLayer::InfiniBand,
    }
}

/// Why a port in this state carries no traffic, and the remedy.
fn inactivity(state: u32) -> Option<&'static str> {
    match state {
        IBV_PORT_ACTIVE => None,
        IBV_PORT_INIT | IBV_PORT_ARMED => {
            Some("no subnet manager has configured the port; start one, such as opensm")
        }
        _ => Some("the port is down; check its cable and bring its network interface up"),
    }
}

fn explain_route(action: &str, source: Option<Gid>, path: &Path, error: io::Error) -> DeviceError {
    let source = match (source, path.source_gid_index) {
        (Some(gid), index) => format!("GID {gid} (index {index})"),
        (None, index) => format!("GID index {index}"),
    };
    let action = match path.gid {
        Some(gid) => format!("{action} from {source} to GID {gid}"),
        None => format!("{action} to LID {}", path.lid.0),
    };
    match error.raw_os_error() {
        Some(errno @ (libc::ETIMEDOUT | libc::ENETUNREACH | libc::EHOSTUNREACH)) => {
            let cause = "that address does not answer; check that both GIDs are on one network";
            DeviceError::new(errno, action, cause)
        }
        Some(errno @ libc::ENODATA) => {
            DeviceError::new(errno, action, "that index is now empty; connect again")
        }
        _ => DeviceError::os(action, error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_is_global_exactly_when_its_path_has_a_gid() {
        let port = Port::new(2, None);
        let path = Path { source_gid_index: 3, lid: Lid(9), gid: None, service_level: 1 };
        let local = port.route(&path);
        assert_eq!((local.is_global, local.dlid, local.sl, local.port_num), (0, 9, 1, 2));
        let global = port.route(&Path { gid: Some(Gid([7; 16])), ..path });
        assert_eq!((global.is_global, global.grh.sgid_index), (1, 3));
        assert_eq!((global.grh.dgid.raw, global.grh.hop_limit), ([7; 16], 64));
    }

    #[test]
    fn a_path_that_cannot_be_resolved_is_reported_with_both_gids() {
        let gid = |ip: [u8; 4]| Some(Gid::from(IpAddr::from(ip)));
        let path =
            Path { source_gid_index: 7, lid: Lid(0), gid: gid([192, 0, 2, 2]), service_level: 0 };
        let timed_out = io::Error::from_raw_os_error(libc::ETIMEDOUT);
        assert_eq!(
            explain_route("connect a QP", gid([192, 0, 2, 1]), &path, timed_out).to_string(),
            "cannot connect a QP from GID ::ffff:192.0.2.1 (index 7) to GID ::ffff:192.0.2.2: that \
             address does not answer; check that both GIDs are on one network"
        );
    }

    #[test]
    fn a_port_that_waits_for_a_subnet_manager_is_told_from_one_that_is_down() {
        assert!(inactivity(IBV_PORT_INIT).unwrap().contains("subnet manager"));
        assert!(inactivity(IBV_PORT_DOWN).unwrap().contains("cable"));
    }
}
