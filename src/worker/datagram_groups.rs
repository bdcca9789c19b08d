//! A binding's places in multicast groups, and taking them again when the fabric has forgotten.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbline_transport::device::{Gid, Membership, QKey};
use verbline_transport::queue::{Ah, Supplier};

use super::Worker;
use crate::control::Lease;
use crate::control::mail::PortIndex;
use crate::{DatagramAddress, DeviceEventKind, Error, ErrorKind};

const REJOIN_PAUSE: Duration = Duration::from_secs(1);
/// A join that fails can block the worker for seconds, which must not become most of its time.
const PAUSE_PER_WAIT: u32 = 10;

#[derive(Default)]
pub(super) struct Rejoining {
    /// Groups that went with their binding.
    lost: Vec<(PortIndex, DatagramAddress, IpAddr)>,
    due: Option<Instant>,
    /// The last try failed, and the program has been told.
    failing: bool,
}

impl Rejoining {
    pub fn awaits(&self, group: DatagramAddress) -> bool {
        self.lost.iter().any(|(_, address, _)| *address == group)
    }
}

pub(super) struct Group {
    pub address: DatagramAddress,
    pub gid: Option<Gid>,
    pub handle: Arc<Ah>,
    ip: IpAddr,
    /// `None` while it waits to be joined again.
    membership: Option<Box<dyn Membership>>,
}

impl Group {
    pub fn join(
        address: DatagramAddress,
        ip: IpAddr,
        lease: &Lease,
        supplier: &Arc<Supplier>,
    ) -> Result<Self, Error> {
        let membership = lease.qp.join(ip, &lease.local).map_err(Error::device)?;
        if membership.qkey() != QKey::RDMA_CM {
            let message =
                format!("cannot join {ip}: it exists with a foreign Q_Key; use another group");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let path = membership.path();
        let handle = supplier.create_ah(&path).map_err(Error::device)?;
        Ok(Self { address, gid: path.gid, handle, ip, membership: Some(membership) })
    }
}

impl Worker {
    /// Leaves first, since leaving afterwards would detach the QP that both joins share.
    pub(super) fn renew_groups(&mut self, port: PortIndex) {
        for binding in self.datagrams.iter_mut().filter(|each| each.port == port) {
            binding.groups.iter_mut().for_each(|group| group.membership = None);
        }
        self.rejoin_within(Duration::ZERO);
    }

    /// A worker that a node runs stays in its groups, even when the binding is lost.
    pub(super) fn remember_groups(&mut self, port: PortIndex, groups: &[Group]) {
        if self.recovery.unattended {
            let lost = &mut self.datagrams.rejoining.lost;
            lost.retain(|(_, address, _)| groups.iter().all(|each| each.address != *address));
            lost.extend(groups.iter().map(|each| (port, each.address, each.ip)));
            self.rejoin_within(REJOIN_PAUSE);
        }
    }

    pub(super) fn rejoin_within(&mut self, wait: Duration) {
        self.datagrams.rejoining.due = Some(self.outlets.environment.now() + wait);
        self.tick_within(wait);
    }

    pub(super) fn rejoin_groups(&mut self, now: Instant) {
        if self.datagrams.rejoining.due.take_if(|due| *due <= now).is_some() {
            let failure = self.try_rejoining().err();
            let known = std::mem::replace(&mut self.datagrams.rejoining.failing, failure.is_some());
            if let Some((port, error)) = failure {
                if !known {
                    self.report(port, DeviceEventKind::RebuildFailed, error);
                }
                let blocked_for = self.outlets.environment.now() - now;
                self.rejoin_within(REJOIN_PAUSE + PAUSE_PER_WAIT * blocked_for);
            }
        } else if let Some(due) = self.datagrams.rejoining.due {
            self.tick_within(due - now);
        }
    }

    /// Tries every group, so that one which cannot be joined keeps no other out.
    fn try_rejoining(&mut self) -> Result<(), (PortIndex, Error)> {
        let mut outcome = Ok(());
        for binding in self.datagrams.iter_mut() {
            let supplier = self.outlets.ports[binding.port.0].queue.supplier();
            for group in binding.groups.iter_mut().filter(|each| each.membership.is_none()) {
                match Group::join(group.address, group.ip, &binding.lease, supplier) {
                    Ok(joined) => *group = joined,
                    Err(error) => outcome = Err((binding.port, error)),
                }
            }
        }
        for (port, address, ip) in std::mem::take(&mut self.datagrams.rejoining.lost) {
            if let Err(error) = self.join(address.transport(), ip) {
                self.datagrams.rejoining.lost.push((port, address, ip));
                outcome = Err((port, error));
            }
        }
        outcome
    }
}
