//! What stands in for the network adapter behind one opened context.
//!
//! Each context is a software device of its own, with its own LID and a single engine CQ. A
//! thread polls that CQ, as hardware works while its program does not, and sorts the completions
//! into the program's CQs.
//!
//! Requests reach the engine only with buffers that the adapter owns. Bytes are copied from and to the
//! program's memory after a check of the key and the bounds, so a program that deregisters a
//! buffer too early gets an error, not a stray write. Peers' READs and WRITEs go straight
//! to the program's memory, under the engine's own keys.

pub mod attributes;
mod cq;
mod directory;
mod domain;
mod events;
mod lanes;
mod memory;
mod progress;
pub mod qp;
mod receive;
pub mod send;
mod srq;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};
use verbline_transport::device::*;
use verbline_transport::soft;

use events::{Events, Mailbox};
use progress::{Doorbell, Threads};

/// The longest message that the engine carries.
pub const MAX_MESSAGE: usize = 512 << 10;
/// The most scatter/gather entries in one request.
pub const MAX_SGE: u32 = 16;

/// Names one object of a context. It is never reused, and is also a region's local key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(pub u32);

impl Id {
    fn context(self) -> EventContext {
        EventContext(self.0.into())
    }
}

impl From<EventContext> for Id {
    fn from(context: EventContext) -> Self {
        Self(context.0 as u32)
    }
}

pub struct Adapter {
    pub device: Arc<dyn Device>,
    pub port: LocalPort,
    state: Mutex<State>,
    acknowledged: Condvar,
    doorbell: Doorbell,
    threads: Threads,
}

/// Every object of a context.
pub struct State {
    // Dropped before the buffers that its requests point to.
    engine: Cq,
    factory: Arc<dyn Factory>,
    device: Arc<dyn Device>,
    port: LocalPort,
    last_id: u32,
    /// The objects that each object needs, which cannot be destroyed before it.
    parents: HashMap<Id, Vec<Id>>,
    regions: memory::Regions,
    cqs: HashMap<Id, cq::CompletionQueue>,
    channels: HashMap<Id, Mailbox<()>>,
    qps: HashMap<Id, qp::Qp>,
    qp_numbers: HashMap<QpNumber, Id>,
    /// QPs whose oldest send has failed and is not to be reported before this time.
    held_failures: HashMap<Id, Instant>,
    srqs: HashMap<Id, srq::Srq>,
    address_handles: HashMap<Id, Arc<dyn AddressHandle>>,
    domains: domain::Domains,
    receives: receive::Receives,
    events: Events,
}

impl Adapter {
    pub fn open() -> Result<Arc<Self>> {
        let device = soft::shm::open_with_lid()?;
        let port = device.local_port(None)?;
        let adapter = Arc::new(Self {
            state: Mutex::new(State::new(device.clone(), port)?),
            acknowledged: Condvar::new(),
            doorbell: Doorbell::new()?,
            threads: Threads::new()?,
            device,
            port,
        });
        let started = adapter.start_progress().and_then(|()| adapter.start_directory());
        started.inspect_err(|_| adapter.close())?;
        Ok(adapter)
    }

    /// Stops the threads, which hold references of their own.
    pub fn close(&self) {
        self.threads.stop();
    }

    /// For what gives the engine nothing to do.
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// For what the engine has to act on.
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let outcome = change(&mut self.lock());
        self.doorbell.ring();
        outcome
    }

    /// Destroys an object of any kind. As in libibverbs, it then waits, without a deadline, until
    /// exactly the events that were fetched for the object have been acknowledged.
    pub fn destroy(&self, id: Id) -> Result<()> {
        self.change(|state| state.destroy(id))?;
        let mut state = self.lock();
        self.acknowledged.wait_while(&mut state, |state| !state.events.is_settled(id));
        state.events.forget(id);
        Ok(())
    }

    pub fn acknowledge(&self, id: Id, count: u32) {
        self.lock().events.acknowledge(id, count);
        self.acknowledged.notify_all();
    }
}

impl State {
    fn new(device: Arc<dyn Device>, port: LocalPort) -> Result<Self> {
        let entries = device.info().max_cq_entries;
        let spec = CqSpec { entries, send_memory: 0, context: EventContext(0) };
        let (engine, factory) = device.create_cq(&spec)?;
        Ok(Self {
            engine,
            factory,
            device,
            port,
            last_id: 0,
            parents: HashMap::new(),
            regions: memory::Regions::default(),
            cqs: HashMap::new(),
            channels: HashMap::new(),
            qps: HashMap::new(),
            qp_numbers: HashMap::new(),
            held_failures: HashMap::new(),
            srqs: HashMap::new(),
            address_handles: HashMap::new(),
            domains: domain::Domains::default(),
            receives: receive::Receives::default(),
            events: Events::new()?,
        })
    }

    /// Makes an object that needs `parents`.
    pub fn create<T>(
        &mut self,
        parents: &[Option<Id>],
        make: impl FnOnce(&mut Self, Id) -> Result<T>,
    ) -> Result<(Id, T)> {
        let exhausted = || DeviceError::exhausted("make an object", "the context has no ids left");
        self.last_id = self.last_id.checked_add(1).ok_or_else(exhausted)?;
        let id = Id(self.last_id);
        let made = make(self, id)?;
        self.parents.insert(id, parents.iter().flatten().copied().collect());
        Ok((id, made))
    }

    pub fn create_ah(&mut self, id: Id, path: &Path) -> Result<()> {
        self.address_handles.insert(id, self.factory.create_ah(path)?.into());
        Ok(())
    }

    fn destroy(&mut self, id: Id) -> Result<()> {
        let is_leaf = self.qps.contains_key(&id) || self.address_handles.contains_key(&id);
        if !is_leaf && self.parents.values().any(|parents| parents.contains(&id)) {
            let cause = "other objects still use it; destroy those first";
            return Err(DeviceError::new(libc::EBUSY, "destroy an object", cause));
        }
        self.parents.remove(&id);
        self.destroy_qp(id);
        self.destroy_srq(id);
        self.destroy_cq(id);
        self.channels.remove(&id);
        self.regions.remove(id);
        self.address_handles.remove(&id);
        self.domains.close(id);
        self.events.discard(id);
        Ok(())
    }
}
