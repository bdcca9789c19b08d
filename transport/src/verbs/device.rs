//! The device interface over an open port, and its async events.

use std::ffi::c_int;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::abi::*;
use super::context::Context;
use super::cq::{CqObject, VerbsCq};
use super::domain::VerbsDomain;
use super::factory::VerbsFactory;
use super::gid;
use super::owned::take_event;
use super::qp::Qp;
use crate::device::{Address, AnyCq, AsyncEvent, Cq, CqSpec, Device, DeviceError, DeviceInfo};
use crate::device::{Domain, EventContext, EventKind, Factory, LocalPort, QueuePair, Result};

#[derive(Debug)]
pub(super) struct VerbsDevice(Arc<Context>, Arc<VerbsDomain>);

impl VerbsDevice {
    pub fn new(context: Arc<Context>) -> Self {
        Self(Arc::clone(&context), Arc::new(VerbsDomain(context)))
    }
}

impl Device for VerbsDevice {
    fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    fn local_port(&self, near: Option<IpAddr>) -> Result<LocalPort> {
        self.0.port.describe(&self.0.adapter, near)
    }

    fn check_reach(&self, local: &LocalPort, remote: &Address) -> Result<()> {
        gid::check_reach(&local.address, remote)
    }

    fn domain(&self) -> Arc<dyn Domain> {
        Arc::clone(&self.1) as _
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<(Cq, Arc<dyn Factory>)> {
        let object = Arc::new(CqObject::create(&self.0, spec)?);
        let cq = VerbsCq::new(object.clone())?;
        Ok((Cq(AnyCq::Verbs(cq)), Arc::new(VerbsFactory(object))))
    }

    fn create_xrc_recv_qp(&self, context: EventContext) -> Result<Arc<dyn QueuePair>> {
        Ok(Arc::new(Qp::create_xrc_recv(&self.0, context)?))
    }

    fn event_descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.adapter.event_descriptor())
    }

    fn next_event(&self) -> Result<Option<AsyncEvent>> {
        let Context { adapter, port, .. } = &*self.0;
        adapter.refuse_if_inherited()?;
        let failed = |error| DeviceError::os(format!("read the events of {}", adapter.name), error);
        let mut raw = ibv_async_event::default();
        // SAFETY: the context is open.
        while take_event(|| unsafe {
            (adapter.verbs.ibv_get_async_event)(adapter.as_ptr(), &mut raw)
        })
        .map_err(failed)?
        {
            // SAFETY: the event was just fetched. Destroying its object, on any thread, blocks
            // until the acknowledgement, which comes exactly once and after the last read.
            let event = unsafe {
                let event = decode(&raw, port.number);
                (adapter.verbs.ibv_ack_async_event)(&mut raw);
                event
            };
            let Some(event) = event else { continue };
            // A table may change with no event of its own while its port is down.
            if event.context.is_none() {
                port.forget_gids();
            }
            return Ok(Some(event));
        }
        Ok(None)
    }
}

/// `None` if the event concerns another port of the device.
///
/// # Safety
///
/// The object that `raw` names must be alive.
unsafe fn decode(raw: &ibv_async_event, our_port: u8) -> Option<AsyncEvent> {
    use EventKind::*;
    let kind = EventKind::from_code(raw.event_type);
    // SAFETY: the kind says which member of the union is set. User pointers never change.
    let pointer = unsafe {
        match kind {
            CqError => Some((*raw.element.cast::<ibv_cq>()).cq_context),
            SrqError | SrqLimitReached => Some((*raw.element.cast::<ibv_srq>()).srq_context),
            QpFatal
            | QpRequestError
            | QpAccessError
            | CommunicationEstablished
            | SendQueueDrained
            | PathMigrated
            | PathMigrationError
            | LastWqeReached => Some((*raw.element.cast::<ibv_qp>()).qp_context),
            PortActive | PortError | LidChange | PkeyChange | SubnetManagerChange
            | ClientReregister | GidChange => {
                if (&raw const raw.element).cast::<c_int>().read() != c_int::from(our_port) {
                    return None;
                }
                None
            }
            DeviceFatal | WorkQueueFatal | SpeedChange | Unknown(_) => None,
        }
    };
    Some(AsyncEvent { kind, context: pointer.map(|pointer| EventContext(pointer.addr() as u64)) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verbs::owned::user_pointer;

    fn decoded<T>(event_type: u32, object: &mut T) -> Option<(EventKind, Option<u64>)> {
        let raw = ibv_async_event { element: (&raw mut *object).cast(), event_type };
        // SAFETY: each caller passes the type of object that its event names.
        let event = unsafe { decode(&raw, 1) }?;
        Some((event.kind, event.context.map(|context| context.0)))
    }

    #[test]
    fn an_event_carries_the_context_of_its_own_kind_of_object() {
        let pointer = |value| user_pointer(EventContext(value));
        let mut cq = ibv_cq { cq_context: pointer(1), ..Default::default() };
        let mut srq = ibv_srq { srq_context: pointer(2), ..Default::default() };
        let mut qp = ibv_qp { qp_context: pointer(u64::MAX), ..Default::default() };
        assert_eq!(decoded(IBV_EVENT_CQ_ERR, &mut cq), Some((EventKind::CqError, Some(1))));
        assert_eq!(decoded(IBV_EVENT_SRQ_ERR, &mut srq), Some((EventKind::SrqError, Some(2))));
        assert_eq!(
            decoded(IBV_EVENT_QP_LAST_WQE_REACHED, &mut qp),
            Some((EventKind::LastWqeReached, Some(u64::MAX)))
        );
        assert_eq!(decoded(99, &mut ()), Some((EventKind::Unknown(99), None)));
    }

    #[test]
    fn events_of_another_port_are_dropped() {
        let heard = |port: c_int| {
            let mut raw = ibv_async_event { event_type: IBV_EVENT_PORT_ERR, ..Default::default() };
            // SAFETY: a port event holds its number at the start of the union, and no object.
            unsafe {
                (&raw mut raw.element).cast::<c_int>().write(port);
                decode(&raw, 1)
            }
        };
        assert_eq!(heard(1), Some(AsyncEvent { kind: EventKind::PortError, context: None }));
        assert_eq!(heard(2), None);
    }
}
