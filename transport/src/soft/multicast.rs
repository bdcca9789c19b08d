//! Multicast on the software device: the sender's engine sends each member a copy.
//!
//! The fabric keeps track of who is in a group. A copy carries its member's ticket instead of the
//! group's address, so packets stay small and none is delivered after its member has left.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::adapter::Claim;
use super::link::{Endpoint, Fabric, LinkHint, Links, Outgoing, Peer, Route};
use super::objects::SoftQp;
use super::shared::Command;
use crate::device::{DeviceError, Gid, Lid, Membership, Path, QKey, QpNumber, QpType, QueuePair};
use crate::device::{Result, Span, SrqNumber};

/// Names one join on its device: 24 bits, and never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Member {
    pub port: Gid,
    pub qp: QpNumber,
    pub ticket: Ticket,
}

/// Hears the whole list of a group's members. It may call back into the fabric only to wake.
pub(crate) struct Subscriber(pub Box<dyn Fn(Vec<Member>) + Send + Sync>);

impl fmt::Debug for Subscriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Subscriber")
    }
}

/// A group as one local member sees it.
pub(super) struct Group {
    address: Gid,
    qp: QpNumber,
    members: Vec<Member>,
}

/// The groups that one engine's QPs have joined.
#[derive(Default)]
pub(super) struct Groups(BTreeMap<Ticket, Group>);

impl Groups {
    pub fn set(&mut self, ticket: Ticket, group: Option<Group>) {
        match group {
            Some(group) => self.0.insert(ticket, group),
            None => self.0.remove(&ticket),
        };
    }

    /// The group that an arrived copy was sent to.
    #[cold]
    pub fn group_of(&self, route: &Route) -> Option<Gid> {
        let group = self.0.get(&Ticket(route.srq.get()))?;
        (group.qp == route.destination).then_some(group.address)
    }

    /// Sends every member a copy, if the sender is one.
    ///
    /// # Safety
    ///
    /// The payload must be readable, and no longer than the MTU.
    #[cold]
    pub unsafe fn fan_out(&self, links: &mut impl Links, to: Gid, route: &Route, payload: Span) {
        let joined = self.0.values().find(|group| group.address == to && group.qp == route.source);
        for member in joined.into_iter().flat_map(|group| &group.members) {
            let peer = &Peer { gid: member.port, endpoint: Endpoint::of(member.qp.get()) };
            let srq = SrqNumber::new(member.ticket.0);
            let route = &Route { destination: member.qp, srq, ..*route };
            let copy = Outgoing { peer, route, payload, tag: None };
            // SAFETY: the caller vouches for the payload, which without a tag is copied at once.
            // A copy that is refused is lost, like any datagram.
            let _ = unsafe { links.send(&copy, &mut LinkHint::default()) };
        }
    }
}

#[derive(Debug)]
pub(super) struct SoftMembership<F: Fabric> {
    qp: Arc<SoftQp<F>>,
    group: Gid,
    ticket: Ticket,
    place: Option<Claim>,
}

impl<F: Fabric> SoftMembership<F> {
    pub fn join(qp: Arc<SoftQp<F>>, group: IpAddr) -> Result<Self> {
        const TICKETS: u32 = (1 << 24) - 1;
        let group = group.to_canonical();
        let action = format!("join {group}");
        if qp.spec.qp_type != QpType::Ud {
            return Err(DeviceError::invalid(action, "only a UD QP can"));
        }
        if !group.is_multicast() {
            return Err(DeviceError::invalid(action, "it is not a multicast address"));
        }
        let context = &qp.home.context;
        context.fabric.permit(&action)?;
        let ticket = Ticket(1 + context.joins.fetch_add(1, Ordering::Relaxed) % TICKETS);
        let (address, number, home) = (Gid::from(group), qp.number(), Arc::clone(&qp.home));
        let subscriber = Subscriber(Box::new(move |mut members| {
            // A QP that has joined twice still gets one copy.
            members.sort_unstable();
            members.dedup_by_key(|member| (member.port, member.qp));
            home.command(Command::SetGroup(ticket, Some(Group { address, qp: number, members })));
        }));
        let member = Member { port: context.state.gid, qp: number, ticket };
        let place = Arc::clone(&context.fabric).join(address, member, subscriber)?;
        Ok(Self { qp, group: address, ticket, place: Some(place) })
    }
}

impl<F: Fabric> Membership for SoftMembership<F> {
    fn path(&self) -> Path {
        const FIRST_MULTICAST_LID: Lid = Lid(0xc000);
        let gid = Some(self.group);
        Path { source_gid_index: 0, lid: FIRST_MULTICAST_LID, gid, service_level: 0 }
    }

    fn qkey(&self) -> QKey {
        QKey::RDMA_CM
    }
}

impl<F: Fabric> Drop for SoftMembership<F> {
    fn drop(&mut self) {
        // First, so that no later list of members brings the group back.
        self.place = None;
        self.qp.home.command(Command::SetGroup(self.ticket, None));
    }
}
