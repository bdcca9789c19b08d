//! The device interface over an open port.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::context::Context;
use super::cq::{CqObject, VerbsCq};
use super::domain::VerbsDomain;
use super::factory::VerbsFactory;
use super::gid;
use super::qp::Qp;
use crate::device::{Address, AnyCq, AsyncEvent, Cq, CqSpec, Device, DeviceInfo};
use crate::device::{Domain, EventContext, Factory, LocalPort, QueuePair, Result};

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
        while let Some((event, concerned)) = adapter.next_event()? {
            if concerned.is_some_and(|number| number != port.number) {
                continue;
            }
            // A table may change with no event of its own while its port is down.
            if event.context.is_none() {
                port.forget_gids();
            }
            return Ok(Some(event));
        }
        Ok(None)
    }
}
