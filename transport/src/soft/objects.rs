//! Handles to the software device's queues and memory.

use std::net::IpAddr;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::adapter::Claim;
use super::device::{Context, Home};
use super::link::{Endpoint, Fabric, Slot};
use super::multicast::SoftMembership;
use super::shared::{Command, QpStatus};
use crate::device::{AddressHandle, AhHandle, DeviceError, Gid, LocalKey, LocalPort, Membership};
use crate::device::{Memory, QpAttributes, QpHandle, QpNumber, QpSpec, QpState, QpType, QueuePair};
use crate::device::{Result, SharedReceiveQueue, SrqHandle, SrqNumber};
use crate::mapping::Mapping;

#[derive(Debug)]
pub(super) struct SoftQp<F: Fabric> {
    pub home: Arc<Home<F>>,
    pub slot: Slot,
    /// Also keeps the QP's SRQ alive.
    pub spec: QpSpec,
    pub status: Arc<QpStatus>,
    pub _claim: Claim,
}

impl<F: Fabric> QueuePair for SoftQp<F> {
    fn number(&self) -> QpNumber {
        QpNumber::new(self.home.endpoint.number(self.slot))
    }

    fn handle(&self) -> QpHandle {
        QpHandle(self.slot.index())
    }

    fn send_depth(&self) -> u32 {
        self.spec.send_depth
    }

    fn max_inline(&self) -> u32 {
        self.home.context.state.habits.max_inline
    }

    fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        self.home.context.fabric.permit("modify a QP")?;
        attributes.check(self.spec.qp_type, self.status.state())?;
        if attributes.state == QpState::Reset {
            self.status.reset_requested();
        }
        self.status.apply(attributes);
        self.home.command(Command::ModifyQp(self.slot, *attributes));
        Ok(())
    }

    fn state(&self) -> Result<QpState> {
        Ok(self.status.state())
    }

    fn rnr_retries(&self) -> Option<u64> {
        Some(self.status.rnr_retries.load(Ordering::Relaxed))
    }

    fn join(self: Arc<Self>, group: IpAddr, _local: &LocalPort) -> Result<Box<dyn Membership>> {
        Ok(Box::new(SoftMembership::join(self, group)?))
    }
}

impl<F: Fabric> Drop for SoftQp<F> {
    fn drop(&mut self) {
        // In this order, so that the slot's next owner is created after this one is destroyed.
        self.home.command(Command::DestroyQp(self.slot));
        self.home.qp_slots.lock().give_back(self.slot.0.into());
    }
}

#[derive(Debug)]
pub(super) struct XrcRecvQp<F> {
    pub context: Arc<Context<F>>,
    pub slot: Slot,
    pub status: Arc<QpStatus>,
    pub _claim: Claim,
}

impl<F: Fabric> QueuePair for XrcRecvQp<F> {
    fn number(&self) -> QpNumber {
        QpNumber::new(Endpoint::XRC_DOMAIN.number(self.slot))
    }

    fn handle(&self) -> QpHandle {
        QpHandle(usize::MAX)
    }

    fn send_depth(&self) -> u32 {
        0
    }

    fn max_inline(&self) -> u32 {
        0
    }

    fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        self.context.fabric.permit("modify a QP")?;
        attributes.check(QpType::XrcRecv, self.status.state())?;
        self.status.apply(attributes);
        Ok(())
    }

    fn state(&self) -> Result<QpState> {
        Ok(self.status.state())
    }

    fn join(self: Arc<Self>, group: IpAddr, _local: &LocalPort) -> Result<Box<dyn Membership>> {
        Err(DeviceError::invalid(format!("join {group}"), "only a UD QP can"))
    }
}

impl<F> Drop for XrcRecvQp<F> {
    fn drop(&mut self) {
        self.context.state.xrc_recv_qps.lock().remove(&self.slot);
        self.status.mark_destroyed();
        self.context.xrc_slots.lock().give_back(self.slot.0.into());
    }
}

#[derive(Debug)]
pub(super) struct SoftSrq<F: Fabric> {
    pub home: Arc<Home<F>>,
    pub slot: Slot,
    pub xrc: bool,
    pub _claim: Claim,
}

impl<F: Fabric> SharedReceiveQueue for SoftSrq<F> {
    fn handle(&self) -> SrqHandle {
        SrqHandle(self.slot.index())
    }

    fn number(&self) -> Option<SrqNumber> {
        self.xrc.then(|| SrqNumber::new(self.home.endpoint.number(self.slot)))
    }

    fn arm_limit(&self, limit: u32) -> Result<()> {
        self.home.command(Command::ArmSrqLimit(self.slot, limit));
        Ok(())
    }
}

impl<F: Fabric> Drop for SoftSrq<F> {
    fn drop(&mut self) {
        self.home.command(Command::DestroySrq(self.slot));
        self.home.srq_slots.lock().give_back(self.slot.0.into());
    }
}

/// Always boxed, since its handle is its address.
#[derive(Debug)]
pub(super) struct SoftAh(pub Gid);

impl SoftAh {
    /// # Safety
    ///
    /// `handle` must be that of a live `SoftAh`.
    pub unsafe fn destination(handle: AhHandle) -> Gid {
        // SAFETY: the caller promises that the box whose address this is still exists.
        unsafe { (*std::ptr::with_exposed_provenance::<Self>(handle.0)).0 }
    }
}

impl AddressHandle for SoftAh {
    fn handle(&self) -> AhHandle {
        AhHandle(std::ptr::from_ref(self).expose_provenance())
    }
}

#[derive(Debug)]
pub(super) struct SoftMemory {
    pub mapping: Arc<Mapping>,
    pub range: Range<usize>,
    pub _claim: Claim,
}

impl Memory for SoftMemory {
    fn bytes(&self) -> NonNull<[u8]> {
        // SAFETY: the factory made `range` within the mapping.
        let start = unsafe { self.mapping.start().add(self.range.start) };
        NonNull::slice_from_raw_parts(start, self.range.len())
    }

    fn key(&self) -> LocalKey {
        LocalKey(0)
    }
}
