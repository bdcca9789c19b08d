//! The software device's control plane: the device, and the factory of each CQ.

use std::any::Any;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use parking_lot::Mutex;

use super::Engine;
use super::adapter::{Claim, Resource};
use super::grants::SoftDomain;
use super::link::{Endpoint, Fabric, Links, Slot, destination};
use super::objects::{SoftAh, SoftMemory, SoftQp, SoftSrq, XrcRecvQp};
use super::operation::MAX_TRANSFER;
use super::shared::{Command, DeviceState, NewQp, Numbers, QpStatus};
use crate::Mailbox;
use crate::device::{Address, AddressHandle, AsyncEvent, Contact, Cq, CqSpec, Device, DeviceError};
use crate::device::{
    DeviceInfo, Domain, EventContext, Factory, LocalPort, Memory, Mtu, Path, Purpose,
};
use crate::device::{QpSpec, QpType, QueuePair, Receives, Result, SharedReceiveQueue, SrqSpec};
use crate::mapping::Mapping;

pub(super) const MTU: Mtu = Mtu::B4096;
/// An engine takes more, so this only keeps the far end from choosing less.
pub(super) const MAX_READS: u8 = 16;
const MAX_CQ_ENTRIES: u32 = 1 << 20;
const MAX_SRQ_DEPTH: u32 = 1 << 17;
const MAX_QP_DEPTH: u32 = 1 << 14;
/// Endpoint 0 is left out because QP numbers 0 and 1 are special on a real fabric.
const MAX_ENDPOINTS: u32 = Endpoint::XRC_DOMAIN.0 as u32 - 1;

/// What all of a device's objects keep alive.
#[derive(Debug)]
pub(super) struct Context<F> {
    pub fabric: Arc<F>,
    pub state: Arc<DeviceState>,
    pub xrc_slots: Mutex<Numbers>,
    pub joins: AtomicU32,
    info: DeviceInfo,
    endpoints: Mutex<Numbers>,
}

#[derive(Debug)]
pub(super) struct SoftDevice<F> {
    pub context: Arc<Context<F>>,
    domain: Arc<SoftDomain<F>>,
}

impl<F: Fabric> SoftDevice<F> {
    pub fn new(fabric: F) -> Self {
        let info = fabric.describe(DeviceInfo {
            name: fabric.name().to_owned(),
            port: 1,
            max_cq_entries: MAX_CQ_ENTRIES,
            max_srq_depth: MAX_SRQ_DEPTH,
            max_qp_depth: MAX_QP_DEPTH,
            max_transfer_len: MAX_TRANSFER as u32,
            xrc: true,
            multicast: true,
            pins_memory: false,
            page_len: super::PAGE_LEN,
            lockable_bytes: None,
        });
        let fabric = Arc::new(fabric);
        let announcer = Arc::clone(&fabric);
        let state = DeviceState::new(fabric.address().gid, fabric.habits(), move || {
            announcer.wake_device()
        });
        let domain = SoftDomain { fabric: Arc::clone(&fabric), grants: Arc::clone(&state.grants) };
        let context = Context {
            fabric,
            state: Arc::new(state),
            xrc_slots: Mutex::default(),
            joins: AtomicU32::new(0),
            info,
            endpoints: Mutex::default(),
        };
        Self { context: Arc::new(context), domain: Arc::new(domain) }
    }
}

impl<F: Fabric> Device for SoftDevice<F> {
    fn info(&self) -> &DeviceInfo {
        &self.context.info
    }

    fn local_port(&self, _near: Option<IpAddr>) -> Result<LocalPort> {
        let address = self.context.fabric.address();
        Ok(LocalPort {
            address,
            gid_index: 0,
            mtu: self.context.state.habits.mtu,
            max_reads: MAX_READS,
        })
    }

    fn check_reach(&self, _local: &LocalPort, remote: &Address) -> Result<()> {
        self.context.fabric.check_reach(remote)
    }

    fn meet(&self, near: SocketAddr, peer: SocketAddr) -> Result<Option<Box<dyn Contact>>> {
        Arc::clone(&self.context.fabric).meet(near, peer)
    }

    fn domain(&self) -> Arc<dyn Domain> {
        Arc::clone(&self.domain) as _
    }

    fn create_cq(&self, spec: &CqSpec) -> Result<(Cq, Arc<dyn Factory>)> {
        check_size("a CQ", spec.entries, self.info().max_cq_entries)?;
        let claim = self.context.fabric.claim(Resource::Cq(*spec))?;
        let index = self.context.endpoints.lock().take(MAX_ENDPOINTS).ok_or_else(|| {
            DeviceError::exhausted("create a CQ", format!("a device has {MAX_ENDPOINTS} at most"))
        })?;
        let home = Arc::new(Home {
            context: Arc::clone(&self.context),
            endpoint: Endpoint(index as u8 + 1),
            commands: Arc::default(),
            qp_slots: Mutex::default(),
            srq_slots: Mutex::default(),
            _claim: claim,
        });
        let (links, lendable) =
            self.context.fabric.open_endpoint(home.endpoint, spec.send_memory)?;
        let engine = Engine::new(links, &home, spec);
        let factory = SoftFactory { home, lendable, lent: Mutex::new(0) };
        Ok((Links::erase(engine), Arc::new(factory)))
    }

    fn create_xrc_recv_qp(&self, context: EventContext) -> Result<Arc<dyn QueuePair>> {
        let _claim = self.context.fabric.claim(Resource::XrcRecvQp(context))?;
        let slot = take_slot(&self.context.xrc_slots, "an XRC receive QP")?;
        let status = Arc::new(QpStatus::new(context));
        self.context.state.xrc_recv_qps.lock().insert(slot, Arc::clone(&status));
        Ok(Arc::new(XrcRecvQp { context: Arc::clone(&self.context), slot, status, _claim }))
    }

    fn event_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.context.fabric.descriptor()
    }

    fn next_event(&self) -> Result<Option<AsyncEvent>> {
        Ok(self.context.state.next_event().or_else(|| {
            self.context.fabric.serve();
            self.context.state.next_event()
        }))
    }
}

/// One CQ as its objects see it. Its endpoint is free again once the engine and they are gone.
pub(super) struct Home<F> {
    pub context: Arc<Context<F>>,
    pub endpoint: Endpoint,
    pub commands: Arc<Mailbox<Command>>,
    pub qp_slots: Mutex<Numbers>,
    pub srq_slots: Mutex<Numbers>,
    _claim: Claim,
}

impl<F: Fabric> Home<F> {
    pub fn command(&self, command: Command) {
        self.commands.push(command);
        self.context.fabric.wake_endpoint(self.endpoint);
    }
}

impl<F> std::fmt::Debug for Home<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.endpoint.fmt(f)
    }
}

impl<F> Drop for Home<F> {
    fn drop(&mut self) {
        self.context.endpoints.lock().give_back(u32::from(self.endpoint.0) - 1);
    }
}

#[derive(Debug)]
struct SoftFactory<F> {
    home: Arc<Home<F>>,
    /// Memory that peers can read sends from, and how much of it has been handed out.
    lendable: Option<Arc<Mapping>>,
    lent: Mutex<usize>,
}

impl<F: Fabric> SoftFactory<F> {
    fn own_srq(&self, srq: &dyn SharedReceiveQueue) -> Result<Slot> {
        match (srq as &dyn Any).downcast_ref::<SoftSrq<F>>() {
            Some(srq) if Arc::ptr_eq(&srq.home, &self.home) && !srq.xrc => Ok(srq.slot),
            _ => Err(DeviceError::invalid("create a QP", "it needs an ordinary SRQ of its own CQ")),
        }
    }
}

impl<F: Fabric> Factory for SoftFactory<F> {
    fn create_qp(&self, spec: &QpSpec) -> Result<Arc<dyn QueuePair>> {
        let (receive_depth, srq) = match (&spec.receives, spec.qp_type) {
            (Receives::None, QpType::XrcSend | QpType::Rc | QpType::Ud) => (0, None),
            (Receives::Private(depth), QpType::Rc | QpType::Ud) => (*depth, None),
            (Receives::Shared(srq), QpType::Rc | QpType::Ud) => (0, Some(self.own_srq(&**srq)?)),
            (_, qp_type) => {
                let cause = format!("a CQ cannot have a {qp_type:?} QP with such receives");
                return Err(DeviceError::invalid("create a QP", cause));
            }
        };
        check_size("a QP", spec.send_depth.max(receive_depth), MAX_QP_DEPTH)?;
        let _claim = self.home.context.fabric.claim(Resource::Qp(spec))?;
        let slot = take_slot(&self.home.qp_slots, "a QP")?;
        let status = Arc::new(QpStatus::new(spec.context));
        let (qp_type, send_depth) = (spec.qp_type, spec.send_depth);
        let new = NewQp { qp_type, send_depth, receive_depth, srq, status: Arc::clone(&status) };
        self.home.commands.push(Command::CreateQp(slot, new));
        Ok(Arc::new(SoftQp {
            home: Arc::clone(&self.home),
            slot,
            spec: spec.clone(),
            status,
            _claim,
        }))
    }

    fn create_srq(&self, spec: &SrqSpec) -> Result<Arc<dyn SharedReceiveQueue>> {
        let SrqSpec { depth, xrc, context } = *spec;
        check_size("an SRQ", depth, MAX_SRQ_DEPTH)?;
        let _claim = self.home.context.fabric.claim(Resource::Srq(*spec))?;
        let slot = take_slot(&self.home.srq_slots, "an SRQ")?;
        self.home.commands.push(Command::CreateSrq { slot, depth, xrc, context });
        Ok(Arc::new(SoftSrq { home: Arc::clone(&self.home), slot, xrc, _claim }))
    }

    fn create_ah(&self, path: &Path) -> Result<Box<dyn AddressHandle>> {
        self.home.context.fabric.permit("create an address handle")?;
        Ok(Box::new(SoftAh(destination(path))))
    }

    fn allocate(&self, len: usize, purpose: Purpose) -> Result<Box<dyn Memory>> {
        let _claim = self.home.context.fabric.claim(Resource::Memory(len))?;
        if let (Purpose::Send, Some(lendable)) = (purpose, &self.lendable) {
            let mut lent = self.lent.lock();
            if lendable.len().saturating_sub(*lent) >= len {
                let range = *lent..*lent + len;
                *lent = range.end.next_multiple_of(rustix::param::page_size());
                return Ok(Box::new(SoftMemory { mapping: Arc::clone(lendable), range, _claim }));
            }
        }
        let mapping = Mapping::anonymous(len)
            .map_err(|error| DeviceError::os(format!("allocate {len} bytes"), error))?;
        Ok(Box::new(SoftMemory { mapping: Arc::new(mapping), range: 0..len, _claim }))
    }
}

fn check_size(what: &str, size: u32, limit: u32) -> Result<()> {
    if size > limit {
        let action = format!("create {what} of {size} entries");
        return Err(DeviceError::invalid(action, format!("the limit is {limit}")));
    }
    Ok(())
}

fn take_slot(slots: &Mutex<Numbers>, what: &str) -> Result<Slot> {
    const SLOTS: u32 = Slot::RESPONSES.0 as u32;
    let slot = slots.lock().take(SLOTS).map(Slot::of);
    slot.ok_or_else(|| {
        DeviceError::exhausted(format!("create {what}"), format!("all {SLOTS} are in use"))
    })
}
