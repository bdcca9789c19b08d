//! A simulated device's port, and its books: what exists, what is pinned and what will fail.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::Profile;
use super::arrival::Garbage;
use super::links::SimLinks;
use super::network::World;
use super::wire::{PortId, Station};
use crate::device::{Address, DeviceError, DeviceInfo, EventContext, Gid, LinkLayer, QpType};
use crate::device::{Path, QpNumber, Receives, Result};
use crate::mapping::Mapping;
use crate::soft::adapter::{Claim, Habits, Resource};
use crate::soft::link::{Endpoint, Fabric};
use crate::soft::multicast::{Member, Subscriber};

/// What a device holds now, and what has gone wrong on it so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// RC QPs.
    pub rc_qps: usize,
    /// UD QPs.
    pub ud_qps: usize,
    /// XRC send QPs.
    pub xrc_send_qps: usize,
    /// XRC receive QPs.
    pub xrc_recv_qps: usize,
    /// SRQs of both kinds.
    pub srqs: usize,
    /// CQs.
    pub cqs: usize,
    /// Bytes that count against the locked-memory limit.
    pub pinned_bytes: usize,
    /// Reliable packets that found no receive buffer here.
    pub rnr_naks: u64,
    /// Datagrams that found none.
    pub datagrams_without_buffer: u64,
    /// CQs that overran.
    pub cq_overruns: u64,
    /// Calls that could have been made to fail.
    pub calls: u64,
}

/// Something that an async event can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Element {
    Cq,
    Qp(QpType),
    Srq,
}

/// Something that names the GID which it sends from by its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Sender {
    Qp(QpNumber),
    Handle(usize),
}

#[derive(Debug, Default)]
pub(super) struct Books {
    /// How often the device has been opened after it was lost.
    pub life: u64,
    /// It is lost, and cannot be opened yet.
    pub absent: bool,
    /// Where the port's GID stands in its table.
    pub gid_index: u8,
    /// The index that the program insists on.
    pub wanted_gid_index: Option<u8>,
    /// Whether the GID that each was made with is unusable, or has moved since.
    pub sources: BTreeMap<Sender, bool>,
    pub counters: Counters,
    /// The value of `counters.calls` at which one fails.
    pub failing_call: Option<u64>,
    /// By the call that made them.
    pub elements: BTreeMap<u64, (Element, EventContext)>,
}

#[derive(Debug)]
pub(super) struct Port {
    pub world: Arc<World>,
    pub id: PortId,
    pub profile: Profile,
    pub books: Mutex<Books>,
    pub dead: AtomicBool,
    name: String,
}

impl Port {
    pub fn new(world: Arc<World>, profile: Profile) -> Self {
        let id = world.wire.lock().plug_in(|lid| profile.addressing.address(lid), profile.mtu);
        let name = format!("sim{}", id.0);
        let books = Mutex::new(Books { gid_index: profile.gid_index, ..Books::default() });
        Self { world, id, profile, books, dead: false.into(), name }
    }

    pub fn address(&self) -> Address {
        self.world.wire.lock().address_of(self.id)
    }

    /// Fails if the path names an empty slot of the GID table.
    pub fn bind_source(&self, sender: Sender, path: &Path, action: &str) -> Result<()> {
        let unusable = self.unusable_gids().iter().any(|it| it.index == path.source_gid_index);
        let mut books = self.books.lock();
        if path.gid.is_some() {
            if path.source_gid_index != books.gid_index && !unusable {
                let cause = format!("GID index {} is empty", path.source_gid_index);
                return Err(DeviceError::new(libc::ENODATA, action, cause));
            }
            books.sources.insert(sender, unusable);
        }
        Ok(())
    }

    pub fn has_lost_source(&self, sender: Sender) -> bool {
        self.books.lock().sources.get(&sender) == Some(&true)
    }

    pub fn is_dead(&self) -> bool {
        self.dead.load(Ordering::Relaxed)
    }

    pub fn count(&self, change: impl FnOnce(&mut Counters)) {
        change(&mut self.books.lock().counters);
    }

    pub fn garbage(&self) -> Garbage {
        Garbage(if self.profile.garbage { self.world.wire.lock().rng.u64(..) } else { 0 })
    }

    pub fn permit(&self, action: &str) -> Result<()> {
        let mut books = self.books.lock();
        books.counters.calls += 1;
        if self.is_dead() {
            Err(DeviceError::new(libc::EIO, action, "the device failed"))
        } else if books.failing_call == Some(books.counters.calls) {
            Err(DeviceError::new(libc::EIO, action, "the simulation made this call fail"))
        } else {
            Ok(())
        }
    }
}

/// What making a resource is called, what it is to events, and what mlx5 would pin for it.
fn appraise(resource: Resource<'_>) -> (&'static str, Option<(Element, EventContext)>, usize) {
    let ring =
        |entries: u32, entry_bytes: usize| entries.next_power_of_two() as usize * entry_bytes;
    match resource {
        Resource::Cq(cq) => {
            ("create a CQ", Some((Element::Cq, cq.context)), ring(cq.entries + 1, 64))
        }
        Resource::Qp(qp) => {
            let receives =
                if let Receives::Private(depth) = qp.receives { ring(depth, 16) } else { 0 };
            let element = (Element::Qp(qp.qp_type), qp.context);
            ("create a QP", Some(element), ring(qp.send_depth, 256) + receives)
        }
        Resource::XrcRecvQp(context) => {
            ("create an XRC receive QP", Some((Element::Qp(QpType::XrcRecv), context)), 0)
        }
        Resource::Srq(srq) => {
            ("create an SRQ", Some((Element::Srq, srq.context)), ring(2 * srq.depth + 1, 32))
        }
        Resource::Memory(len) => ("register memory", None, len),
    }
}

fn needs_xrc(resource: Resource<'_>) -> bool {
    match resource {
        Resource::Qp(qp) => qp.qp_type == QpType::XrcSend,
        Resource::Srq(srq) => srq.xrc,
        Resource::XrcRecvQp(_) => true,
        Resource::Cq(_) | Resource::Memory(_) => false,
    }
}

#[derive(Debug)]
struct Entry {
    port: Arc<Port>,
    call: u64,
    pinned: usize,
}

impl Drop for Entry {
    fn drop(&mut self) {
        let mut books = self.port.books.lock();
        books.elements.remove(&self.call);
        books.counters.pinned_bytes -= self.pinned;
    }
}

#[derive(Debug)]
pub(super) struct SimFabric(pub Arc<Port>);

impl Fabric for SimFabric {
    type Links = SimLinks;

    fn name(&self) -> &str {
        &self.0.name
    }

    fn address(&self) -> Address {
        self.0.address()
    }

    fn check_reach(&self, remote: &Address) -> Result<()> {
        let form = |address: &Address| (address.link_layer, address.gid.to_ip().is_ipv4());
        if form(remote) != form(&self.address()) {
            let action = format!("reach {} from {}", remote.gid, self.address().gid);
            return Err(DeviceError::new(
                libc::EHOSTUNREACH,
                action,
                "they are on different fabrics",
            ));
        }
        Ok(())
    }

    fn open_endpoint(
        &self,
        endpoint: Endpoint,
        _: usize,
    ) -> Result<(SimLinks, Option<Arc<Mapping>>)> {
        Ok((SimLinks::new(Arc::clone(&self.0), Station { port: self.0.id, endpoint }), None))
    }

    fn wake_endpoint(&self, endpoint: Endpoint) {
        self.0.world.wire.lock().wake(Station { port: self.0.id, endpoint });
    }

    fn wake_device(&self) {}

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn serve(&self) {}

    fn join(self: Arc<Self>, group: Gid, member: Member, subscriber: Subscriber) -> Result<Claim> {
        let Address { link_layer, gid, .. } = self.address();
        if link_layer == LinkLayer::Ethernet && gid.to_ip().is_ipv4() != group.to_ip().is_ipv4() {
            let cause = format!("GID {gid} is of the other IP family; use a group to match");
            return Err(DeviceError::invalid(format!("join {}", group.to_ip()), cause));
        }
        Ok(self.0.world.join(group, member, subscriber))
    }

    fn describe(&self, most: DeviceInfo) -> DeviceInfo {
        let Profile { max_cq_entries, xrc, lockable_bytes, .. } = self.0.profile;
        let lockable_bytes = Some(lockable_bytes);
        let max_qp_depth = most.max_qp_depth.min(self.0.profile.max_send_depth);
        DeviceInfo { max_cq_entries, max_qp_depth, xrc, pins_memory: true, lockable_bytes, ..most }
    }

    fn habits(&self) -> Habits {
        let profile = &self.0.profile;
        Habits {
            mtu: profile.mtu,
            max_inline: profile.max_inline,
            purges_completions: profile.purges_completions,
            reports_unsignalled_flushes: profile.reports_unsignalled_flushes,
            last_wqe_events: profile.last_wqe_events,
        }
    }

    /// The same in every run, since keys travel in messages and a seed must replay those.
    fn secret(&self) -> std::io::Result<u128> {
        Ok(self.0.id.0.into())
    }

    fn permit(&self, action: &str) -> Result<()> {
        self.0.permit(action)
    }

    fn claim(&self, resource: Resource<'_>) -> Result<Claim> {
        let (port, (action, element, bytes)) = (&self.0, appraise(resource));
        if needs_xrc(resource) && !port.profile.xrc {
            return Err(DeviceError::unsupported(action, format!("{} has no XRC", port.name)));
        }
        if matches!(resource, Resource::Qp(qp) if qp.send_depth > port.profile.max_send_depth) {
            return Err(DeviceError::invalid(action, "its send queue is too deep"));
        }
        port.permit(action)?;
        let pinned = bytes.next_multiple_of(crate::soft::PAGE_LEN);
        let (mut books, limit) = (port.books.lock(), port.profile.lockable_bytes);
        if pinned > limit - books.counters.pinned_bytes {
            let cause =
                format!("the locked-memory limit is {} KiB; raise `ulimit -l`", limit >> 10);
            return Err(DeviceError::exhausted(action, cause));
        }
        let call = books.counters.calls;
        books.counters.pinned_bytes += pinned;
        books.elements.extend(element.map(|element| (call, element)));
        Ok(Box::new(Entry { port: Arc::clone(port), call, pinned }))
    }
}
