//! A simulated port's GID table, from which the verbs device's own code chooses.

use std::net::IpAddr;

use super::port::Port;
use crate::device::{Address, DeviceError, Gid, LinkLayer, LocalPort, Result};
use crate::verbs::gid::{self, Entry};

impl Port {
    /// What stands ahead of the usable entry, as on mlx5. The switch routes nothing from these.
    pub fn unusable_gids(&self) -> Vec<Entry> {
        let (Address { link_layer, gid, .. }, usable) = (self.address(), self.profile.gid_index);
        if link_layer != LinkLayer::Ethernet || usable < 3 {
            return Vec::new();
        }
        let link_local = Gid((0xfe80 << 112 | 1 << 48 | u128::from(self.id.lid().0)).to_be_bytes());
        [(0, link_local, true), (1, link_local, false), (usable - 1, gid, true)]
            .map(|(index, gid, roce_v1)| Entry { index, gid, roce_v1 })
            .into()
    }

    pub fn choose_gid(
        &self,
        mut local: LocalPort,
        near: Option<IpAddr>,
        action: &str,
    ) -> Result<LocalPort> {
        let (mut table, Address { link_layer, gid, .. }) = (self.unusable_gids(), local.address);
        let books = self.books.lock();
        table.push(Entry { index: books.gid_index, gid, roce_v1: false });
        let chosen = gid::choose(&table, link_layer, near, books.wanted_gid_index)
            .map_err(|cause| DeviceError::new(libc::ENODATA, action, cause))?;
        (local.gid_index, local.address.gid) = (chosen.index, chosen.gid);
        Ok(local)
    }
}
