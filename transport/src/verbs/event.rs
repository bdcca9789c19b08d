//! Taking async events from an open device.

use std::ffi::c_int;

use super::abi::*;
use super::context::Adapter;
use super::owned::take_event;
use crate::device::{AsyncEvent, DeviceError, EventContext, EventKind, Result};

impl Adapter {
    /// The next event, already acknowledged, and the port's number if it concerns a port.
    pub fn next_event(&self) -> Result<Option<(AsyncEvent, Option<u8>)>> {
        self.refuse_if_inherited()?;
        let failed = |error| DeviceError::os(format!("read the events of {}", self.name), error);
        let mut raw = ibv_async_event::default();
        // SAFETY: the context is open.
        let take = || unsafe { (self.verbs.ibv_get_async_event)(self.as_ptr(), &mut raw) };
        if !take_event(take).map_err(failed)? {
            return Ok(None);
        }
        // SAFETY: the event was just fetched. Destroying its object, on any thread, blocks until
        // the acknowledgement, which comes exactly once and after the last read.
        unsafe {
            let event = decode(&raw);
            (self.verbs.ibv_ack_async_event)(&mut raw);
            Ok(Some(event))
        }
    }
}

/// # Safety
///
/// The object that `raw` names must be alive.
unsafe fn decode(raw: &ibv_async_event) -> (AsyncEvent, Option<u8>) {
    use EventKind::*;
    let kind = EventKind::from_code(raw.event_type);
    let mut port = None;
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
                port = u8::try_from((&raw const raw.element).cast::<c_int>().read()).ok();
                None
            }
            DeviceFatal | WorkQueueFatal | SpeedChange | Unknown(_) => None,
        }
    };
    let context = pointer.map(|pointer| EventContext(pointer.addr() as u64));
    (AsyncEvent { kind, context }, port)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verbs::owned::user_pointer;

    fn decoded<T>(event_type: u32, object: &mut T) -> Option<(EventKind, Option<u64>)> {
        let raw = ibv_async_event { element: (&raw mut *object).cast(), event_type };
        // SAFETY: each caller passes the type of object that its event names.
        let (event, port) = unsafe { decode(&raw) };
        port.is_none().then_some((event.kind, event.context.map(|context| context.0)))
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
    fn a_port_event_names_its_port() {
        let heard = |port: c_int| {
            let mut raw = ibv_async_event { event_type: IBV_EVENT_PORT_ERR, ..Default::default() };
            // SAFETY: a port event holds its number at the start of the union, and no object.
            unsafe {
                (&raw mut raw.element).cast::<c_int>().write(port);
                decode(&raw)
            }
        };
        let down = AsyncEvent { kind: EventKind::PortError, context: None };
        assert_eq!([heard(1), heard(2)], [(down, Some(1)), (down, Some(2))]);
    }
}
