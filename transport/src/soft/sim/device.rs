//! One opening of a simulated device: the software device, behind a port that can go down, a GID
//! table that can change, and a life that can end.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::port::{Port, Sender, SimFabric};
use crate::device::{
    Address, AddressHandle, AhHandle, AsyncEvent, Cq, CqSpec, Device, DeviceError,
};
use crate::device::{DeviceInfo, Domain, EventContext, Factory, LocalPort, Membership, Memory};
use crate::device::{Path, Purpose, QKey, QpAttributes, QpHandle, QpNumber, QpSpec, QpState};
use crate::device::{QueuePair, RegionSpec, Registration, Result, SharedReceiveQueue, SrqSpec};
use crate::soft::device::SoftDevice;
use crate::soft::link::destination;

/// Something of the software device's, which works only until the device is lost.
#[derive(Debug)]
struct Mortal<T> {
    inner: T,
    port: Arc<Port>,
    life: u64,
}

impl<T> Mortal<T> {
    fn alive(&self, action: &str) -> Result<&T> {
        match self.port.books.lock().life == self.life && !self.port.is_dead() {
            true => Ok(&self.inner),
            false => Err(DeviceError::failed(action, "the device failed")),
        }
    }

    fn beget<U>(&self, inner: U) -> Mortal<U> {
        Mortal { inner, port: Arc::clone(&self.port), life: self.life }
    }
}

#[derive(Debug)]
pub(super) struct SimDevice {
    soft: Mortal<Arc<SoftDevice<SimFabric>>>,
    domain: Arc<dyn Domain>,
}

impl SimDevice {
    pub fn new(soft: &Arc<SoftDevice<SimFabric>>, port: &Arc<Port>) -> Self {
        let life = port.books.lock().life;
        let soft = Mortal { inner: Arc::clone(soft), port: Arc::clone(port), life };
        Self { domain: Arc::new(soft.beget(soft.inner.domain())), soft }
    }
}

impl Device for SimDevice {
    fn info(&self) -> &DeviceInfo {
        self.soft.inner.info()
    }

    fn local_port(&self, near: Option<IpAddr>) -> Result<LocalPort> {
        let (port, action) = (&self.soft.port, format!("use port 1 of {}", self.info().name));
        let local = self.soft.alive(&action)?.local_port(near)?;
        if port.world.wire.lock().is_down(port.id) {
            return Err(DeviceError::new(libc::ENETDOWN, action, "the port is down"));
        }
        port.choose_gid(local, near, &action)
    }

    fn check_reach(&self, local: &LocalPort, remote: &Address) -> Result<()> {
        self.soft.inner.check_reach(local, remote)
    }

    fn domain(&self) -> Arc<dyn Domain> {
        Arc::clone(&self.domain)
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<(Cq, Arc<dyn Factory>)> {
        let (cq, factory) = self.soft.alive("create a CQ")?.create_cq(spec)?;
        Ok((cq, Arc::new(self.soft.beget(factory))))
    }

    fn create_xrc_recv_qp(&self, context: EventContext) -> Result<Arc<dyn QueuePair>> {
        let qp = self.soft.alive("create an XRC receive QP")?.create_xrc_recv_qp(context)?;
        Ok(Arc::new(SimQp(self.soft.beget(qp))))
    }

    fn event_descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn next_event(&self) -> Result<Option<AsyncEvent>> {
        let current = self.soft.port.books.lock().life == self.soft.life;
        if current { self.soft.inner.next_event() } else { Ok(None) }
    }
}

impl Domain for Mortal<Arc<dyn Domain>> {
    unsafe fn register(&self, spec: &RegionSpec<'_>) -> Result<Box<dyn Registration>> {
        // SAFETY: the caller's promise is the one that this needs.
        unsafe { self.alive("register memory")?.register(spec) }
    }
}

impl Factory for Mortal<Arc<dyn Factory>> {
    fn create_qp(&self, spec: &QpSpec) -> Result<Arc<dyn QueuePair>> {
        Ok(Arc::new(SimQp(self.beget(self.alive("create a QP")?.create_qp(spec)?))))
    }

    fn create_srq(&self, spec: &SrqSpec) -> Result<Arc<dyn SharedReceiveQueue>> {
        self.alive("create an SRQ")?.create_srq(spec)
    }

    fn create_ah(&self, path: &Path) -> Result<Box<dyn AddressHandle>> {
        let action = "create an address handle";
        let ah = self.alive(action)?.create_ah(path)?;
        self.port.bind_source(Sender::Handle(ah.handle().0), path, action)?;
        Ok(Box::new(SimAh(self.beget(ah))))
    }

    fn allocate(&self, len: usize, purpose: Purpose) -> Result<Box<dyn Memory>> {
        self.alive("register memory")?.allocate(len, purpose)
    }
}

#[derive(Debug)]
struct SimQp(Mortal<Arc<dyn QueuePair>>);

impl QueuePair for SimQp {
    fn number(&self) -> QpNumber {
        self.0.inner.number()
    }

    fn handle(&self) -> QpHandle {
        self.0.inner.handle()
    }

    fn send_depth(&self) -> u32 {
        self.0.inner.send_depth()
    }

    fn max_inline(&self) -> u32 {
        self.0.inner.max_inline()
    }

    fn rnr_retries(&self) -> Option<u64> {
        self.0.inner.rnr_retries()
    }

    fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        let action = "modify a QP";
        let qp = self.0.alive(action)?;
        if let Some(path) = &attributes.path {
            let port = &self.0.port;
            let most = port.world.wire.lock().path_mtu(port.id, destination(path));
            if attributes.path_mtu > Some(most) {
                return Err(DeviceError::invalid(action, "its MTU is above that of the path"));
            }
            port.bind_source(Sender::Qp(self.number()), path, action)?;
        }
        qp.modify(attributes)
    }

    fn state(&self) -> Result<QpState> {
        self.0.alive("query a QP")?.state()
    }

    fn join(self: Arc<Self>, group: IpAddr, local: &LocalPort) -> Result<Box<dyn Membership>> {
        let (port, action) = (&self.0.port, format!("join {group}"));
        if port.world.wire.lock().is_down(port.id) {
            return Err(DeviceError::new(libc::ENETDOWN, action, "the port is down"));
        }
        let inner = Arc::clone(self.0.alive(&action)?).join(group, local)?;
        Ok(Box::new(SimMembership { inner, gid_index: local.gid_index }))
    }
}

impl Drop for SimQp {
    fn drop(&mut self) {
        self.0.port.books.lock().sources.remove(&Sender::Qp(self.0.inner.number()));
    }
}

#[derive(Debug)]
struct SimAh(Mortal<Box<dyn AddressHandle>>);

impl AddressHandle for SimAh {
    fn handle(&self) -> AhHandle {
        self.0.inner.handle()
    }
}

impl Drop for SimAh {
    fn drop(&mut self) {
        self.0.port.books.lock().sources.remove(&Sender::Handle(self.0.inner.handle().0));
    }
}

#[derive(Debug)]
struct SimMembership {
    inner: Box<dyn Membership>,
    gid_index: u8,
}

impl Membership for SimMembership {
    fn path(&self) -> Path {
        Path { source_gid_index: self.gid_index, ..self.inner.path() }
    }

    fn qkey(&self) -> QKey {
        self.inner.qkey()
    }
}
