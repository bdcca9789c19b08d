//! Multicast groups: a join on the fabric through librdmacm, then an attach to the QP.
//!
//! librdmacm opens the device for itself, so its id never sees our QP. It only holds the
//! membership, and tells us the group's GID, LID and Q_Key.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::SocketAddrAny;

use super::abi::*;
use super::context::Context;
use super::discovery::DESCRIPTORS_TO_LIST;
use super::library::Cm;
use super::owned::{Outcome, Owned, set_nonblocking, take_event, text};
use super::qp::Qp;
use crate::Signal;
use crate::device::{DeviceError, Gid, Lid, LinkLayer, LocalPort, Membership, Path, QKey};
use crate::device::{QpAttributes, QpType, Result};

/// On InfiniBand a join is a request to the subnet administrator.
const JOIN_TIMEOUT: Duration = Duration::from_secs(5);

/// The kernel's own "not supported", which is not meant to reach programs but does.
const ENOTSUPP: i32 = 524;

/// The groups that a QP is attached to.
#[derive(Debug, Default)]
pub(super) struct Attachments(Mutex<Groups>);

/// One detach undoes any number of attaches, on some adapters whatever its LID. So only the last
/// member of a group may detach, and it must do so for each LID that the group has had: a new
/// subnet manager may give it another, and a QP with an attachment left cannot be destroyed.
#[derive(Debug, Default)]
struct Groups {
    members: Vec<Gid>,
    attached: Vec<(Gid, Lid)>,
}

impl Groups {
    fn enter(&mut self, gid: Gid, lid: Lid) {
        self.members.push(gid);
        if !self.attached.contains(&(gid, lid)) {
            self.attached.push((gid, lid));
        }
    }

    /// Returns the LIDs to detach from.
    fn leave(&mut self, gid: Gid) -> Vec<Lid> {
        if let Some(ours) = self.members.iter().position(|&member| member == gid) {
            self.members.swap_remove(ours);
        }
        let is_unused = |(group, _): &mut (Gid, Lid)| !self.members.contains(group);
        self.attached.extract_if(.., is_unused).map(|(_, lid)| lid).collect()
    }
}

#[derive(Debug)]
pub(super) struct Member {
    _subscription: Subscription,
    qp: Arc<Qp>,
    gid: Gid,
    path: Path,
    qkey: QKey,
}

pub(super) fn join(qp: Arc<Qp>, group: IpAddr, local: &LocalPort) -> Result<Member> {
    let group = group.to_canonical();
    let action = format!("join the multicast group {group} on {}", qp.context.info.name);
    check_request(&qp, group, local, &action)?;
    let failed = |error| join_error(&action, error);
    // librdmacm lists and opens the devices for itself, and calls any failure there ENODEV.
    Signal::check_room_for(DESCRIPTORS_TO_LIST).map_err(failed)?;
    let cm = Cm::system()?;
    let pkey = qp.context.port.pkey_at(&qp.context.adapter, QpAttributes::PKEY_INDEX);
    let mut cause = "the port has no IP address of that family; give its network interface one";
    for source in sources(group, local).map_err(failed)? {
        let Some((subscription, joined)) =
            Subscription::open(cm, &qp.context, source, group).map_err(failed)?
        else {
            continue;
        };
        let ibv_ah_attr { grh, dlid, sl, .. } = joined.ah_attr;
        let gid = Gid(grh.dgid.raw);
        if local.address.link_layer == LinkLayer::InfiniBand && is_of_other_partition(gid, pkey) {
            cause = "the port's IP addresses are in other partitions; give one to the IPoIB \
                     interface of P_Key index 0";
            continue;
        }
        {
            let mut groups = qp.attachments.0.lock();
            // SAFETY: the QP is alive, and `Member` keeps it so until it has been detached.
            unsafe { (qp.context.verbs().ibv_attach_mcast)(qp.qp.as_ptr(), &grh.dgid, dlid) }
                .into_result()
                .map_err(failed)?;
            groups.enter(gid, Lid(dlid));
        }
        let source_gid_index = local.gid_index;
        let path = Path { source_gid_index, lid: Lid(dlid), gid: Some(gid), service_level: sl };
        return Ok(Member { _subscription: subscription, qp, gid, path, qkey: QKey(joined.qkey) });
    }
    Err(DeviceError::new(libc::EADDRNOTAVAIL, action, cause))
}

/// An IP group on InfiniBand is in the partition of the interface that joined it, and its GID says
/// which. A QP of another partition can be attached, and would then hear nothing.
fn is_of_other_partition(Gid(group): Gid, pkey: u16) -> bool {
    // IPoIB's marks for IPv4 and IPv6, as Linux alters them for `RDMA_PS_UDP`.
    const IP_SIGNATURES: [u16; 2] = [0x4001, 0x6001];
    const FULL_MEMBER: u16 = 0x8000;
    let word = |at: usize| u16::from_be_bytes([group[at], group[at + 1]]);
    IP_SIGNATURES.contains(&word(2)) && word(4) | FULL_MEMBER != pkey | FULL_MEMBER
}

fn check_request(qp: &Qp, group: IpAddr, local: &LocalPort, action: &str) -> Result<()> {
    let gid = local.address.gid;
    if qp.qp_type != QpType::Ud {
        Err(DeviceError::invalid(action, "only a UD QP can"))
    } else if !group.is_multicast() {
        Err(DeviceError::invalid(action, "it is not a multicast address"))
    } else if !qp.context.info.multicast {
        Err(DeviceError::unsupported(action, "the device has no multicast"))
    } else if local.address.link_layer == LinkLayer::Ethernet
        && gid.to_ip().is_ipv4() != group.is_ipv4()
    {
        let cause = format!("GID {gid} is of the other IP family; use a group or GID to match");
        Err(DeviceError::invalid(action, cause))
    } else {
        Ok(())
    }
}

fn join_error(action: &str, error: io::Error) -> DeviceError {
    match error.raw_os_error() {
        Some(ENOTSUPP) => {
            DeviceError::unsupported(action, "Linux joins only IPv4 groups on RoCE v2; use one")
        }
        Some(errno @ (libc::ENOENT | libc::ENODEV)) => {
            let cause = "/dev/infiniband/rdma_cm is missing; load the module rdma_ucm";
            DeviceError::new(errno, action, cause)
        }
        _ => DeviceError::os(action, error),
    }
}

impl Membership for Member {
    fn path(&self) -> Path {
        self.path
    }

    fn qkey(&self) -> QKey {
        self.qkey
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if self.qp.qp.is_inherited() {
            return;
        }
        let mut groups = self.qp.attachments.0.lock();
        let detach = self.qp.context.verbs().ibv_detach_mcast;
        let gid = ibv_gid { raw: self.gid.0 };
        for lid in groups.leave(self.gid) {
            // SAFETY: the QP is alive.
            if let Err(error) = unsafe { detach(self.qp.qp.as_ptr(), &gid, lid.0) }.into_result() {
                tracing::warn!(%error, "cannot detach a QP from the multicast group {}", self.gid);
            }
        }
    }
}

/// The host's addresses that may lead librdmacm to the port. A RoCE GID is one itself, whereas
/// an InfiniBand port has whichever were given to its IPoIB interface.
fn sources(group: IpAddr, local: &LocalPort) -> io::Result<Vec<SocketAddr>> {
    let mut addresses = interface_addresses()?;
    addresses.retain(|address| match local.address.link_layer {
        LinkLayer::Ethernet => address.ip() == local.address.gid.to_ip(),
        LinkLayer::InfiniBand => {
            address.is_ipv4() == group.is_ipv4() && !address.ip().is_loopback()
        }
    });
    Ok(addresses)
}

/// As socket addresses, which carry the interface that a link-local address needs.
fn interface_addresses() -> io::Result<Vec<SocketAddr>> {
    let mut list = null_mut();
    // SAFETY: the one argument is a place for the list.
    unsafe { libc::getifaddrs(&mut list) }.into_result()?;
    let mut addresses = Vec::new();
    // SAFETY: entries live until the list is freed, and an address is as long as its family says.
    unsafe {
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let len = match entry.ifa_addr.as_ref().map(|address| address.sa_family.into()) {
                Some(libc::AF_INET) => size_of::<libc::sockaddr_in>(),
                Some(libc::AF_INET6) => size_of::<libc::sockaddr_in6>(),
                _ => continue,
            };
            let address = SocketAddrAny::read(entry.ifa_addr.cast(), len as u32);
            addresses.extend(SocketAddr::try_from(address));
        }
        libc::freeifaddrs(list);
    }
    Ok(addresses)
}

/// A port's membership of a group on the fabric.
#[derive(Debug)]
struct Subscription {
    cm: Cm,
    /// Set once there is a join to undo.
    group: Option<SocketAddrAny>,
    id: Owned<rdma_cm_id>,
    channel: Owned<rdma_event_channel, ()>,
}

impl Subscription {
    /// `None` if `source` is not an address of the context's port.
    fn open(
        cm: Cm,
        context: &Context,
        source: SocketAddr,
        group: IpAddr,
    ) -> io::Result<Option<(Self, rdma_ud_param)>> {
        let mut subscription = Self::unbound(cm)?;
        if subscription.bind(source)?.as_ref() != Some(&context.info.name) {
            return Ok(None);
        }
        let mut group = SocketAddrAny::from(SocketAddr::new(group, 0));
        let id = subscription.id.as_ptr();
        // SAFETY: the id is alive and bound, and the library copies the address.
        unsafe { (cm.rdma_join_multicast)(id, group.as_mut_ptr().cast(), null_mut()) }
            .into_result()?;
        subscription.group = Some(group);
        let joined = subscription.await_join()?;
        Ok((joined.ah_attr.port_num == context.port.number).then_some((subscription, joined)))
    }

    fn unbound(cm: Cm) -> io::Result<Self> {
        // SAFETY: `Self` drops the channel after the id. A failure leaves the id null.
        let (id, channel) = unsafe {
            let channel =
                Owned::new(|| (cm.rdma_create_event_channel)(), cm.rdma_destroy_event_channel)?;
            let create = || {
                let mut id = null_mut();
                (cm.rdma_create_id)(channel.as_ptr(), &mut id, null_mut(), RDMA_PS_UDP);
                id
            };
            (Owned::new(create, cm.rdma_destroy_id)?, channel)
        };
        let subscription = Self { cm, group: None, id, channel };
        set_nonblocking(subscription.descriptor())?;
        Ok(subscription)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open for as long as it lives.
        unsafe { BorrowedFd::borrow_raw((*self.channel.as_ptr()).fd) }
    }

    /// Returns the name of the RDMA device that has `source`, if one does.
    fn bind(&self, source: SocketAddr) -> io::Result<Option<String>> {
        let (id, mut source) = (self.id.as_ptr(), SocketAddrAny::from(source));
        // SAFETY: the id is alive, and the library copies the address.
        match unsafe { (self.cm.rdma_bind_addr)(id, source.as_mut_ptr().cast()) }.into_result() {
            Err(error)
                if matches!(error.raw_os_error(), Some(libc::ENODEV | libc::EADDRNOTAVAIL)) =>
            {
                return Ok(None);
            }
            bound => bound?,
        }
        // SAFETY: a bound id keeps its context, if it has one, and that its device.
        Ok(unsafe {
            let context = (*id).verbs;
            (!context.is_null()).then(|| text(&(*(*context).device).name))
        })
    }

    fn await_join(&self) -> io::Result<rdma_ud_param> {
        let deadline = Instant::now() + JOIN_TIMEOUT;
        let mut raw = null_mut();
        // SAFETY: the channel is alive.
        while !take_event(|| unsafe {
            (self.cm.rdma_get_cm_event)(self.channel.as_ptr(), &mut raw)
        })? {
            let left = deadline.checked_duration_since(Instant::now());
            let left =
                left.and_then(|left| left.try_into().ok()).ok_or(rustix::io::Errno::TIMEDOUT)?;
            match poll(&mut [PollFd::new(&self.descriptor(), PollFlags::IN)], Some(&left)) {
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        // SAFETY: the event was just fetched, and is copied before the acknowledgement frees it.
        let event = unsafe {
            let event = raw.read();
            (self.cm.rdma_ack_cm_event)(raw);
            event
        };
        match (event.event, event.status) {
            (RDMA_CM_EVENT_MULTICAST_JOIN, 0) => Ok(event.ud),
            (other, 0) => Err(io::Error::other(format!("librdmacm answered with event {other}"))),
            (_, status) => Err(io::Error::from_raw_os_error(status.saturating_abs())),
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if let Some(group) = self.group.as_mut().filter(|_| !self.id.is_inherited()) {
            // SAFETY: the id is alive. If this fails, destroying the id leaves the group anyway.
            unsafe { (self.cm.rdma_leave_multicast)(self.id.as_ptr(), group.as_mut_ptr().cast()) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ip_group_suits_only_a_qp_of_its_own_partition() {
        let foreign = |group: &str, pkey| {
            is_of_other_partition(group.parse::<IpAddr>().unwrap().into(), pkey)
        };
        assert!(!foreign("ff12:4001:ffff::f01:101", 0xffff));
        assert!(!foreign("ff12:4001:8012::f01:101", 0x0012));
        assert!(foreign("ff12:4001:8012::f01:101", 0xffff));
        assert!(foreign("ff12:6001:ffff::5", 0x8012));
        assert!(!foreign("ff12:a01b:fe80::5", 0xffff));
    }

    #[test]
    fn a_group_that_is_joined_again_under_another_lid_is_left_once_under_both() {
        let (mut groups, [moved, other]) = (Groups::default(), [1, 2].map(|byte| Gid([byte; 16])));
        for (gid, lid) in [(moved, 1), (other, 2), (moved, 1), (moved, 3)] {
            groups.enter(gid, Lid(lid));
        }
        assert_eq!([groups.leave(moved), groups.leave(moved)], [[], []]);
        assert_eq!(groups.leave(moved), [Lid(1), Lid(3)]);
        assert_eq!(groups.leave(other), [Lid(2)]);
    }
}
