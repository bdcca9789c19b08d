//! The verbs-shaped interface that every device implements.
//!
//! Creating and changing objects is slow and may happen on any thread, so it goes through trait
//! objects, each of which keeps its parents alive. Posting and polling happen on the one thread
//! that owns the [`CompletionQueue`], and are statically dispatched.

mod address;
mod attributes;
mod contact;
mod cq;
mod error;
mod event;
mod remote;
mod work;

use std::any::Any;
use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

pub use address::{Address, Gid, Lid, LinkLayer, LocalPort, Mtu, Path};
pub use address::{Psn, QKey, QpNumber, SrqNumber};
pub use attributes::{AckTimeout, QpAttributes, QpState, QpType, Retries, RnrTimer};
pub use contact::{Contact, Invitation, Opening};
pub(crate) use contact::{Entrance, Secret};
pub(crate) use cq::AnyCq;
pub use cq::Cq;
pub use error::{DeviceError, PostError, Result};
pub use event::{AsyncEvent, EventContext, EventKind};
pub use remote::{Direction, Domain, RegionSpec, Registration, Remote, RemoteKey};
pub use remote::{Rights, TransferRequest};
pub use work::{AhHandle, Completion, LocalKey, QpHandle, RecvRequest, SendRequest, Span};
pub use work::{GRH_LEN, SrqHandle, Status, Target, WrId};

/// What a device can do. Code above the devices asks this, never which device it has.
#[derive(Clone, Debug)]
pub struct DeviceInfo {
    /// A name for people, such as `mlx5_0`.
    pub name: String,
    /// Which of its ports is open, from 1.
    pub port: u8,
    /// The most entries in one CQ.
    pub max_cq_entries: u32,
    /// The most receives in one SRQ.
    pub max_srq_depth: u32,
    /// The most requests in one queue of a QP.
    pub max_qp_depth: u32,
    /// The longest READ or WRITE.
    pub max_transfer_len: u32,
    /// Whether XRC QPs and SRQs can be made.
    pub xrc: bool,
    /// Whether UD QPs can join multicast groups.
    pub multicast: bool,
    /// Whether buffers and rings count against the locked-memory limit.
    pub pins_memory: bool,
    /// The unit in which they count.
    pub page_len: usize,
    /// A locked-memory limit that stands in for the process's own, as on a simulated host.
    pub lockable_bytes: Option<usize>,
}

/// One open port of a device, with its protection domain and its private XRC domain.
pub trait Device: Debug + Send + Sync {
    /// What this device can do.
    fn info(&self) -> &DeviceInfo;

    /// The port's present address. `near` is a local IP address known to reach the peer, and
    /// steers the choice of GID.
    fn local_port(&self, near: Option<IpAddr>) -> Result<LocalPort>;

    /// Fails, saying why, if `remote` is certainly out of reach. Never waits for the peer.
    fn check_reach(&self, local: &LocalPort, remote: &Address) -> Result<()>;

    /// Begins dealings with the host at `peer`, which the local address `near` is known to reach.
    /// `None` if the device finds its peers from their addresses alone.
    fn meet(&self, _near: SocketAddr, _peer: SocketAddr) -> Result<Option<Box<dyn Contact>>> {
        Ok(None)
    }

    /// Registers memory for this device. Every call returns the same one.
    fn domain(&self) -> Arc<dyn Domain>;

    /// Makes a CQ, and the factory for everything that completes on it.
    fn create_cq(&self, spec: &CqSpec) -> Result<(Cq, Arc<dyn Factory>)>;

    /// Makes the receiving end of an XRC connection, which can deliver to every XRC SRQ of this
    /// device and belongs to no CQ.
    fn create_xrc_recv_qp(&self, context: EventContext) -> Result<Arc<dyn QueuePair>>;

    /// Readable when [`next_event`](Self::next_event) has work. A simulated device has none.
    fn event_descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Takes one async event, already acknowledged, without blocking. Call it until it returns
    /// `None` whenever the descriptor is readable: a device also does its housekeeping here.
    fn next_event(&self) -> Result<Option<AsyncEvent>>;
}

/// The size of a CQ and of what it will send from.
#[derive(Clone, Copy, Debug)]
pub struct CqSpec {
    /// The least number of entries it must hold.
    pub entries: u32,
    /// The total of all [`Purpose::Send`] memory that its factory will be asked for.
    pub send_memory: usize,
    /// Returned with its async events.
    pub context: EventContext,
}

/// Makes the objects of one CQ, from any thread.
pub trait Factory: Debug + Send + Sync {
    /// Makes a QP in the RESET state. The type must not be [`QpType::XrcRecv`].
    fn create_qp(&self, spec: &QpSpec) -> Result<Arc<dyn QueuePair>>;

    /// Makes an SRQ.
    fn create_srq(&self, spec: &SrqSpec) -> Result<Arc<dyn SharedReceiveQueue>>;

    /// Makes the handle that a UD send needs to reach `path`.
    fn create_ah(&self, path: &Path) -> Result<Box<dyn AddressHandle>>;

    /// Allocates zeroed, page-aligned memory and registers it with no remote rights.
    fn allocate(&self, len: usize, purpose: Purpose) -> Result<Box<dyn Memory>>;
}

/// What a QP is made of.
#[derive(Clone, Debug)]
pub struct QpSpec {
    /// Its type.
    pub qp_type: QpType,
    /// The least number of sends that it must hold.
    pub send_depth: u32,
    /// Where its receives come from.
    pub receives: Receives,
    /// The inline size wanted. The device settles for less if it must: see
    /// [`QueuePair::max_inline`].
    pub max_inline: u32,
    /// Returned with its async events.
    pub context: EventContext,
}

/// Where a QP takes receive buffers from.
#[derive(Clone, Debug)]
pub enum Receives {
    /// Nowhere: an XRC send QP.
    None,
    /// A queue of its own, at least this deep.
    Private(u32),
    /// An ordinary SRQ from the same factory.
    Shared(Arc<dyn SharedReceiveQueue>),
}

/// What an SRQ is made of.
#[derive(Clone, Copy, Debug)]
pub struct SrqSpec {
    /// The least number of receives that it must hold.
    pub depth: u32,
    /// Whether it lives in the XRC domain and is addressed by number.
    pub xrc: bool,
    /// Returned with its async events.
    pub context: EventContext,
}

/// What registered memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The device only reads it.
    Send,
    /// The device may also write it.
    Receive,
}

/// A queue pair, destroyed when its last reference goes.
pub trait QueuePair: Debug + Send + Sync {
    /// The number that peers address it by.
    fn number(&self) -> QpNumber;
    /// Names it in posts.
    fn handle(&self) -> QpHandle;
    /// How many sends it really holds.
    fn send_depth(&self) -> u32;
    /// The longest payload that it takes inline.
    fn max_inline(&self) -> u32;
    /// Changes its state, or fails and changes nothing. Never waits for the peer.
    fn modify(&self, attributes: &QpAttributes) -> Result<()>;
    /// Its true state, which an error may have changed.
    fn state(&self) -> Result<QpState>;
    /// How often a send has found no receive buffer, if the device says.
    fn rnr_retries(&self) -> Option<u64> {
        None
    }
    /// Joins a multicast group on the fabric and attaches this UD QP to it. May block briefly.
    fn join(self: Arc<Self>, group: IpAddr, local: &LocalPort) -> Result<Box<dyn Membership>>;
}

/// A shared receive queue, destroyed when its last reference goes.
pub trait SharedReceiveQueue: Any + Debug + Send + Sync {
    /// Names it in posts.
    fn handle(&self) -> SrqHandle;
    /// The number that XRC senders address it by. An ordinary SRQ has none.
    fn number(&self) -> Option<SrqNumber>;
    /// Asks for one [`EventKind::SrqLimitReached`] when fewer than `limit` receives remain.
    fn arm_limit(&self, limit: u32) -> Result<()>;
}

/// A resolved destination for UD sends. It must outlive every send that uses it.
pub trait AddressHandle: Debug + Send + Sync {
    /// Names it in posts.
    fn handle(&self) -> AhHandle;
}

/// A UD QP's place in a multicast group. Dropping it detaches the QP and leaves the group.
pub trait Membership: Debug + Send + Sync {
    /// The path to the group; send to [`QpNumber::MULTICAST`] on it.
    fn path(&self) -> Path;
    /// The Q_Key that the group's datagrams carry.
    fn qkey(&self) -> QKey;
}

/// Registered memory, deregistered and then freed on drop.
pub trait Memory: Debug + Send + Sync {
    /// All of it.
    fn bytes(&self) -> NonNull<[u8]>;
    /// The key that requests must carry to use it.
    fn key(&self) -> LocalKey;
}

/// The data path of one core: a CQ, and posting to everything that completes on it.
///
/// To sleep: [`arm`](Self::arm), [`poll`](Self::poll) once more, and if that finds nothing, wait
/// on the [`descriptor`](Self::descriptor) for at most [`prepare_sleep`](Self::prepare_sleep).
/// After waking call [`take_notifications`](Self::take_notifications).
pub trait CompletionQueue: Send {
    /// Posts a list of sends, stopping at the first that is refused.
    ///
    /// # Safety
    ///
    /// `qp` and every address handle must be alive and come from this CQ's factory. Each span
    /// must be readable: during the call if inline, and otherwise, unchanged, until the request
    /// is retired, its QP is reset or this CQ is dropped along with the memory's registration.
    unsafe fn post_send(&mut self, qp: QpHandle, list: &[SendRequest]) -> Result<(), PostError>;

    /// Posts a READ or WRITE, in order with the QP's sends. One that is refused may still be live.
    ///
    /// # Safety
    ///
    /// As for [`post_send`](Self::post_send). The span of a READ belongs to the device, and must
    /// stay writable, for as long as that of a WRITE must stay unchanged.
    unsafe fn post_transfer(&mut self, qp: QpHandle, request: &TransferRequest<'_>) -> Result<()>;

    /// Posts a list of receives to a QP's own queue.
    ///
    /// # Safety
    ///
    /// `qp` must be alive and come from this CQ's factory. Each span belongs to the device, and
    /// must stay writable, until its completion is polled or the QP is destroyed.
    unsafe fn post_recv(&mut self, qp: QpHandle, list: &[RecvRequest]) -> Result<(), PostError>;

    /// Posts a list of receives to an SRQ.
    ///
    /// # Safety
    ///
    /// As for [`post_recv`](Self::post_recv), with `srq` in place of the QP.
    unsafe fn post_srq_recv(
        &mut self,
        srq: SrqHandle,
        list: &[RecvRequest],
    ) -> Result<(), PostError>;

    /// Fills the front of `out` and returns how many. Fewer than `out.len()` means that the CQ
    /// was emptied.
    fn poll(&mut self, out: &mut [Completion]) -> Result<usize>;

    /// Whether each post is a system call, so that long lists pay better than prompt ones.
    fn posts_are_costly(&self) -> bool {
        false
    }

    /// A hint that a send is likely within tens of nanoseconds.
    fn expect_send(&self) {}

    /// Has the next poll report every finished send. A device may otherwise put that off for
    /// some polls, where looking costs latency.
    fn expedite(&mut self) {}

    /// Whether packets have arrived that the last poll left, although it had room for them. Only
    /// a device that receives within its polls can have any.
    fn holds_arrivals(&mut self) -> bool {
        false
    }

    /// Asks for one notification of completions added from now on.
    fn arm(&mut self) -> Result<()>;

    /// The last call before sleeping. Returns how soon the CQ needs polling even if its
    /// descriptor stays quiet; a software device runs its retry timers that way.
    fn prepare_sleep(&mut self) -> Option<Duration>;

    /// Readable after a notification, sometimes spuriously. A simulated device has none.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Consumes and acknowledges pending notifications without blocking.
    fn take_notifications(&mut self) -> Result<()>;
}
