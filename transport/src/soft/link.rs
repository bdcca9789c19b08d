//! What the software device needs from whatever carries its packets.

use std::fmt::Debug;
use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::Engine;
use super::adapter::{Claim, Habits, Resource};
use super::device::MTU;
use super::multicast::{Member, Subscriber};
use super::operation::{Loan, Operation};
use crate::device::{Address, Completion, Cq, DeviceInfo, GRH_LEN, Gid, Lid, Mtu, Path, QpNumber};
use crate::device::{Contact, DeviceError, Result, RnrTimer, Span, SrqNumber};
use crate::mapping::Mapping;

/// The longest inline send.
pub(crate) const MAX_INLINE: usize = 56;

/// Where looking for finished sends costs latency, it waits until this many are out,
pub(crate) const BATCH_OF_SENDS: usize = 16;
/// or for this many rounds of an engine's chores, which take longer than a round trip.
pub(crate) const BATCH_PATIENCE: u32 = 32;

/// The longest message.
pub(crate) const MAX_MESSAGE: usize = 512 << 10;

/// A link's first bytes: seven that name its kind, and its version as a digit.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(transparent)]
pub(crate) struct Magic(pub [u8; 8]);

impl Magic {
    /// Whether `bytes` begin with it. The error is `Unsupported` if only the version differs.
    pub fn check(self, bytes: &[u8]) -> io::Result<()> {
        let Self([kind @ .., ours]) = self;
        match bytes.strip_prefix(&kind) {
            Some(&[theirs, ..]) if theirs == ours => Ok(()),
            Some(&[theirs, ..]) => {
                let [theirs, ours] = [theirs, ours].map(u8::escape_ascii);
                let cause = format!(
                    "the peer's link is of version {theirs} and ours of {ours}; upgrade the older"
                );
                Err(io::Error::new(io::ErrorKind::Unsupported, cause))
            }
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

/// Whether descriptors, mappings or a peer's share of them ran out.
pub(crate) fn is_exhaustion(error: &io::Error) -> bool {
    use libc::{EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC, ETOOMANYREFS};
    error.kind() == io::ErrorKind::QuotaExceeded
        || matches!(
            error.raw_os_error(),
            Some(EMFILE | ENFILE | ENOBUFS | ENOMEM | ENOSPC | ETOOMANYREFS)
        )
}

/// Logs why a link could not be opened: as a warning if the user can cure it.
#[cold]
pub(crate) fn report_failure(action: &str, error: io::Error) -> Refusal {
    let refusal = if is_exhaustion(&error) { Refusal::Exhausted } else { Refusal::Unreachable };
    if refusal == Refusal::Exhausted || error.kind() == io::ErrorKind::Unsupported {
        tracing::warn!("{}", DeviceError::os(action, error));
    } else {
        tracing::debug!("{}", DeviceError::os(action, error));
    }
    refusal
}

/// Which of a device's CQs a queue belongs to. It is the top byte of every QP and SRQ number, so
/// that a peer is found from its GID and a queue number alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Endpoint(pub u8);

impl Endpoint {
    /// Where XRC receive QPs are numbered, since they belong to no CQ.
    pub const XRC_DOMAIN: Self = Self(0xfe);

    pub fn of(queue_number: u32) -> Self {
        Self((queue_number >> 16) as u8)
    }

    pub fn number(self, slot: Slot) -> u32 {
        u32::from(self.0) << 16 | u32::from(slot.0)
    }
}

/// A queue's place within its endpoint: the low 16 bits of its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Slot(pub u16);

impl Slot {
    /// No queue's. It tags an engine's answers to READs.
    pub const RESPONSES: Self = Self(u16::MAX);

    pub fn of(queue_number: u32) -> Self {
        Self(queue_number as u16)
    }

    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// A remote engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Peer {
    pub gid: Gid,
    pub endpoint: Endpoint,
}

/// The GID of a software port that has a LID.
pub(crate) fn gid_of_lid(lid: Lid) -> Gid {
    Gid((0xfe80 << 112 | u128::from(lid.0)).to_be_bytes())
}

/// The LID of a software port, or zero if it has none.
pub(crate) fn lid_of_gid(gid: Gid) -> Lid {
    let lid = Lid(u128::from_be_bytes(gid.0) as u16);
    if gid == gid_of_lid(lid) { lid } else { Lid(0) }
}

/// The port that `path` leads to.
pub(crate) fn destination(path: &Path) -> Gid {
    path.gid.unwrap_or_else(|| gid_of_lid(path.lid))
}

/// An InfiniBand global route header.
#[inline]
pub(crate) fn route_header(source: Gid, destination: Gid, payload_len: usize) -> [u8; GRH_LEN] {
    const IP_VERSION_6: u8 = 0x60;
    const NEXT_HEADER_IBA: u8 = 0x1b;
    const HOP_LIMIT: u8 = 64;
    let [len_high, len_low] = (payload_len as u16).to_be_bytes();
    let mut header = [0; GRH_LEN];
    header[..8].copy_from_slice(&[
        IP_VERSION_6,
        0,
        0,
        0,
        len_high,
        len_low,
        NEXT_HEADER_IBA,
        HOP_LIMIT,
    ]);
    header[8..24].copy_from_slice(&source.0);
    header[24..].copy_from_slice(&destination.0);
    header
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    Rc,
    Xrc,
    Ud,
}

/// A packet's transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub service: Service,
    pub source: QpNumber,
    pub destination: QpNumber,
    /// On XRC, the SRQ. On UD, the ticket of a multicast member, or zero.
    pub srq: SrqNumber,
    /// The Q_Key on UD. Otherwise the connection's first PSN, which tells it from an earlier
    /// connection between the same QP numbers; order is the link's business.
    pub key: u32,
}

/// Names a reliable send until its verdict comes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tag {
    pub qp: Slot,
    pub sequence: u32,
}

/// What became of a reliable packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Delivered,
    /// The receive queue is empty; try again after this long.
    NoBuffer(RnrTimer),
    /// The QP has not reached RTR.
    NotReady,
    /// Discarded unseen, because an earlier packet on the link has to be tried again.
    Skipped,
    /// No such peer, QP or connection.
    Unreachable,
    /// Too long for its buffer, or for an XRC SRQ that does not exist.
    Invalid,
    /// No such key, range or right.
    Denied,
    /// The payload lies in a file that the receiver does not have mapped. The next try copies it.
    Unmapped,
    /// The link was never completed, since one side lacked descriptors or mappings.
    Exhausted,
}

impl Verdict {
    /// Whether the packet will be sent again, so that later ones must not overtake it.
    pub fn rewinds(self) -> bool {
        matches!(self, Self::NoBuffer(_) | Self::NotReady | Self::Unmapped)
    }
}

/// One packet on its way out.
#[derive(Debug)]
pub(crate) struct Outgoing<'a> {
    pub peer: &'a Peer,
    pub route: &'a Route,
    pub payload: Span,
    /// `None` for a datagram that gets no verdict, and whose payload is copied at once.
    pub tag: Option<Tag>,
}

/// Why a link did not take a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Full,
    Unreachable,
    /// The link cannot be opened for want of descriptors or mappings.
    Exhausted,
}

/// The sender's guess at which link leads to a peer. A wrong one only costs a lookup.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LinkHint(pub usize);

/// One packet that has arrived.
pub(crate) trait Incoming {
    fn source(&self) -> Gid;
    fn route(&self) -> &Route;
    fn len(&self) -> usize;

    /// Whether it can be from that port. Only a link that makes its peers prove who they are can
    /// say no.
    #[inline]
    fn may_be_from(&self, _port: Gid) -> bool {
        true
    }

    /// Copies the payload out. False if the sender withdrew it, and the copy is garbage.
    ///
    /// # Safety
    ///
    /// `to` must be writable for [`len`](Self::len) bytes.
    unsafe fn copy_to(&self, to: *mut u8) -> bool;

    /// The bytes that precede a datagram which was sent to `destination`.
    #[inline]
    fn header(&self, destination: Gid) -> [u8; GRH_LEN] {
        route_header(self.source(), destination, self.len())
    }

    /// The last word on the fields that differ between adapters.
    #[inline]
    fn amend(&self, _completion: &mut Completion) {}
}

/// The engine's receiving half, as a link sees it.
pub(crate) trait Responder {
    fn accept(&mut self, packet: &impl Incoming) -> Verdict;

    fn accept_transfer(&mut self, packet: &impl Incoming, operation: Operation) -> Verdict;

    /// A shorter way to deliver a short packet to an SRQ when nothing is amiss. If it returns
    /// false it has done nothing, and the packet must go to [`accept`](Self::accept).
    ///
    /// # Safety
    ///
    /// [`MAX_INLINE`] bytes must be readable at `payload`, and `len` no more than that.
    unsafe fn accept_short(
        &mut self,
        source: &Gid,
        route: &Route,
        payload: *const u8,
        len: usize,
    ) -> bool;
}

/// All of one engine's links.
///
/// Reliable packets to one peer arrive in order. After a verdict that
/// [rewinds](Verdict::rewinds), every later one sent before [`settle`](Self::settle) reports it
/// is [skipped](Verdict::Skipped), so a retry is never overtaken.
pub(crate) trait Links: Send + Sized + 'static {
    /// Whether a datagram to one QP has a tag too, and is "delivered" once it has left the port.
    const PACES_DATAGRAMS: bool = false;

    /// Whether a verdict comes only once the receiving engine is polled. Such a link has copied
    /// every XRC payload by the next announcement, and delivers it even if it is withdrawn or the
    /// links are dropped, because the engine may complete it without a verdict.
    const WAITS_FOR_POLLS: bool = false;

    /// Whether each poll and each announcement is a system call, beside which chores cost nothing.
    const MAKES_SYSTEM_CALLS: bool = false;

    #[inline]
    fn mtu(&self) -> Mtu {
        MTU
    }

    /// Takes a packet, opening the link to its peer if need be. Never waits for the peer.
    ///
    /// # Safety
    ///
    /// The payload must be readable, and at most [`MAX_MESSAGE`] long. If it has a tag and is
    /// longer than [`MAX_INLINE`] it must stay unchanged until its verdict or withdrawal.
    unsafe fn send(&mut self, packet: &Outgoing<'_>, hint: &mut LinkHint) -> Result<(), Refusal>;

    /// Takes a packet of a READ or WRITE, in order with those of [`send`](Self::send). It has a
    /// tag, and is never completed without a verdict.
    ///
    /// # Safety
    ///
    /// The payload must be at most [`MAX_TRANSFER`](super::operation::MAX_TRANSFER) long, and
    /// readable and unchanged until the next [`announce`](Self::announce). With a loan, it must
    /// stay unchanged until its verdict or withdrawal, or until the stamp is gone.
    unsafe fn send_transfer(
        &mut self,
        packet: &Outgoing<'_>,
        operation: Operation,
        loan: Option<Loan<'_>>,
        hint: &mut LinkHint,
    ) -> Result<(), Refusal>;

    /// See [`CompletionQueue::expect_send`](crate::device::CompletionQueue::expect_send).
    fn expect_send(&self) {}

    /// Gets ready for another short packet like the last, if its link and route are in place.
    fn prime(&mut self, _hint: LinkHint, _peer: &Peer, _route: &Route) {}

    /// Puts such a packet on its way. Returns false, having done nothing, if it is not ready.
    ///
    /// # Safety
    ///
    /// The payload must be readable and at most [`MAX_INLINE`] long. After true, the next call must
    /// be [`count_primed`](Self::count_primed).
    unsafe fn send_primed(&mut self, _payload: Span) -> bool {
        false
    }

    /// Accounts for that packet, announces it, and gets ready for another.
    fn count_primed(&mut self, _tag: Option<Tag>, _service: Service) {}

    /// Ends a burst of sends: makes sure that their receivers will notice them.
    fn announce(&mut self);

    /// Takes back every unanswered packet of a QP. None gets a verdict, and their payloads may be
    /// overwritten at once. Some may have been delivered, but never one after a lost one.
    fn withdraw(&mut self, qp: Slot);

    /// Appends verdicts, in sending order for each peer. Unless `promptly`, a link may put off
    /// looking for them.
    fn settle(&mut self, promptly: bool, verdicts: &mut Vec<(Tag, Verdict)>);

    /// Housekeeping, which goes with each [`settle`](Self::settle) of a poll.
    fn tend(&mut self) {}

    /// Hears whether the engine has any QP, whenever that may have changed.
    fn note_qps(&mut self, _any: bool) {}

    /// Offers `responder` up to about `limit` arrived packets, fairly among peers.
    fn receive(&mut self, limit: usize, responder: &mut impl Responder);

    /// Whether packets wait that a `receive` with room to spare has left.
    fn holds_arrivals(&mut self) -> bool {
        false
    }

    /// Has peers make the descriptor readable from now on, and returns how soon to poll anyway.
    fn prepare_sleep(&mut self) -> Option<Duration>;

    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    fn take_notifications(&mut self);

    fn now(&self) -> Instant;

    /// Hides the link's type from the layers above.
    fn erase(engine: Engine<Self>) -> Cq;
}

/// A software device's port.
pub(crate) trait Fabric: Debug + Send + Sync + 'static {
    type Links: Links;

    fn name(&self) -> &str;

    fn address(&self) -> Address;

    fn check_reach(&self, remote: &Address) -> Result<()>;

    /// See [`Device::meet`](crate::device::Device::meet).
    fn meet(
        self: Arc<Self>,
        _near: SocketAddr,
        _peer: SocketAddr,
    ) -> Result<Option<Box<dyn Contact>>> {
        Ok(None)
    }

    /// Opens an engine's links. If peers can read sends in place, also returns the
    /// `send_memory` bytes that they can read them from.
    fn open_endpoint(
        &self,
        endpoint: Endpoint,
        send_memory: usize,
    ) -> Result<(Self::Links, Option<Arc<Mapping>>)>;

    /// Makes that engine's descriptor readable.
    fn wake_endpoint(&self, endpoint: Endpoint);

    /// Makes [`descriptor`](Self::descriptor) readable until the next [`serve`](Self::serve).
    fn wake_device(&self);

    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Does the work that belongs to no engine, without blocking.
    fn serve(&self);

    /// Enters a group until the claim is dropped. The subscriber hears who is in it before this
    /// returns, and after each change.
    fn join(self: Arc<Self>, group: Gid, member: Member, subscriber: Subscriber) -> Result<Claim>;

    /// What the device says of itself, given the most that an engine can do.
    fn describe(&self, most: DeviceInfo) -> DeviceInfo {
        most
    }

    fn habits(&self) -> Habits {
        Habits::default()
    }

    /// What the device's remote keys are made from.
    fn secret(&self) -> io::Result<u128> {
        let mut bytes = [0; 16];
        crate::fill_random(&mut bytes).map(|()| u128::from_ne_bytes(bytes))
    }

    /// Asked before a call that makes nothing.
    fn permit(&self, _action: &str) -> Result<()> {
        Ok(())
    }

    /// Asked before anything is made, which then holds the claim for as long as it lives.
    fn claim(&self, _resource: Resource) -> Result<Claim> {
        Ok(Box::new(()))
    }
}
