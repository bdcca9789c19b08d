//! Makes the QPs, SRQs and address handles of one queue, on whichever thread can afford to wait.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use super::budget::{Budget, Charge, Plan, SRQ_SLOT_BYTES};
use super::{Destination, QpKind};
use crate::block::Blocks;
use crate::device::{
    AckTimeout, Address, AddressHandle, AhHandle, DeviceError, Domain, EventContext, Factory,
};
use crate::device::{LocalPort, Membership, Memory, Mtu, Path, Psn, Purpose, QKey, QpAttributes};
use crate::device::{QpNumber, QpSpec, QpState, QpType, QueuePair, Receives, Result, Retries};
use crate::device::{RnrTimer, SharedReceiveQueue, SrqNumber, SrqSpec};

/// Each includes the slot kept for the drain marker. Adapters round up to a power of two.
const RC_SEND_DEPTH: u32 = 32;
const SHARED_SEND_DEPTH: u32 = 128;

/// About four seconds in all: heartbeats find a dead peer, so this need only outlast congestion.
/// An empty SRQ is waited for without limit here, and bounded by the caller's stall deadline.
const RETRIES: Retries = Retries { timeout: AckTimeout(17), count: 6, rnr_count: 7 };
/// 160 µs.
const RNR_TIMER: RnrTimer = RnrTimer(8);

/// The key of every UD QP. Multicast groups impose it, and a QP has only one.
pub(super) const QKEY: QKey = QKey::RDMA_CM;

/// What one end of an RC or XRC connection must know about the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpEnd {
    /// Its port.
    pub address: Address,
    /// That port's MTU.
    pub mtu: Mtu,
    /// Its QP.
    pub qp: QpNumber,
    /// The first sequence number that it sends.
    pub psn: Psn,
    /// That port's [`LocalPort::max_reads`].
    pub max_reads: u8,
}

/// Takes a new RC or XRC QP to RTS, connected to `remote`. `psn` is its own first.
pub fn connect(
    qp: &dyn QueuePair,
    qp_type: QpType,
    local: &LocalPort,
    psn: Psn,
    remote: &QpEnd,
) -> Result<()> {
    let (path, mtu) = (local.path_to(&remote.address), local.mtu.min(remote.mtu));
    // Both ends come to the same number, and adapters round any but a power of two differently.
    let reads: u8 = 1 << local.max_reads.min(remote.max_reads).max(1).ilog2();
    // That opens nothing by itself: only an exposure has remote rights.
    let remote_access = Some(qp_type != QpType::XrcSend);
    qp.modify(&QpAttributes { remote_access, ..QpAttributes::init_connected() })?;
    let rtr = QpAttributes::ready_to_receive(qp_type, path, mtu, remote.qp, remote.psn, RNR_TIMER);
    qp.modify(&QpAttributes {
        max_dest_rd_atomic: rtr.max_dest_rd_atomic.and(Some(reads)),
        ..rtr
    })?;
    let rts = QpAttributes::ready_to_send(qp_type, psn, RETRIES);
    qp.modify(&QpAttributes { max_rd_atomic: rts.max_rd_atomic.and(Some(reads)), ..rts })
}

/// The control-plane side of a [`Queue`](super::Queue).
#[derive(Debug)]
pub struct Supplier {
    pub(super) factory: Arc<dyn Factory>,
    pub(super) domain: Arc<dyn Domain>,
    pub(super) port: u8,
    pub(super) pins_memory: bool,
    pub(super) max_transfer_len: u32,
    pub(super) budget: Arc<Budget>,
    pub(super) plan: Plan,
    pub(super) _cq_ring: Charge,
}

impl Supplier {
    /// Makes the blocks that this queue recognises.
    pub fn blocks(&self) -> &Blocks {
        self.budget.blocks()
    }

    /// The longest READ or WRITE.
    pub fn max_transfer_len(&self) -> usize {
        self.max_transfer_len as usize
    }

    /// Makes an empty SRQ for QPs of one kind.
    pub fn create_srq(self: &Arc<Self>, kind: QpKind, context: EventContext) -> Result<Arc<Srq>> {
        let depth = self.plan.depth_of(kind);
        // mlx5 doubles the ring, to have spare slots for on-demand paging.
        let ring = self.budget.charge_ring(2 * depth + 1, SRQ_SLOT_BYTES, "an SRQ")?;
        let inner =
            self.factory.create_srq(&SrqSpec { depth, xrc: kind == QpKind::Xrc, context })?;
        Ok(Arc::new(Srq { inner, kind, supplier: Arc::clone(self), _ring: ring }))
    }

    /// Makes an RC QP that receives through `srq`. It must be [connected](Qp::connect).
    pub fn create_rc_qp(self: &Arc<Self>, srq: &Srq, context: EventContext) -> Result<Arc<Qp>> {
        self.create_qp(QpType::Rc, Some(srq), Destination::Connected, context)
    }

    /// Makes an XRC send QP. It must be [connected](Qp::connect).
    pub fn create_xrc_qp(self: &Arc<Self>, context: EventContext) -> Result<Arc<Qp>> {
        self.create_qp(QpType::XrcSend, None, Destination::Srq(SrqNumber::default()), context)
    }

    /// Makes a UD QP, ready to send, that receives through `srq`.
    pub fn create_ud_qp(
        self: &Arc<Self>,
        srq: &Srq,
        local: &LocalPort,
        context: EventContext,
    ) -> Result<Arc<Qp>> {
        // Providers dereference a marker's address handle although nothing will be sent.
        let ah = self.create_ah(&local.path_to(&local.address))?;
        let marker = Destination::Datagram(ah, QpNumber::default());
        let qp = self.create_qp(QpType::Ud, Some(srq), marker, context)?;
        qp.inner.modify(&QpAttributes::init_datagram(QKEY))?;
        qp.inner.modify(&QpAttributes::to(QpState::Rtr))?;
        qp.inner.modify(&QpAttributes::ready_to_send(QpType::Ud, Psn::default(), RETRIES))?;
        Ok(qp)
    }

    fn create_qp(
        self: &Arc<Self>,
        qp_type: QpType,
        srq: Option<&Srq>,
        marker: Destination,
        context: EventContext,
    ) -> Result<Arc<Qp>> {
        if srq.is_some_and(|srq| (srq.kind == QpKind::Ud) != (qp_type == QpType::Ud)) {
            return Err(DeviceError::invalid("create a QP", "its SRQ is for another kind of QP"));
        }
        let send_depth = if qp_type == QpType::Rc { RC_SEND_DEPTH } else { SHARED_SEND_DEPTH };
        let send_depth = send_depth.min(self.plan.max_send_depth);
        let slot = self.plan.send_slot(qp_type);
        let ring = self.budget.charge_ring(send_depth, slot.pinned, "a QP")?;
        let receives = srq.map_or(Receives::None, |srq| Receives::Shared(Arc::clone(&srq.inner)));
        let spec = QpSpec { qp_type, send_depth, receives, max_inline: slot.inline, context };
        let inner = self.factory.create_qp(&spec)?;
        let supplier = Arc::clone(self);
        Ok(Arc::new(Qp {
            inner,
            qp_type,
            send_depth,
            marker,
            remote: OnceLock::new(),
            supplier,
            _ring: ring,
        }))
    }

    /// Resolves a path for datagrams.
    pub fn create_ah(self: &Arc<Self>, path: &Path) -> Result<Arc<Ah>> {
        let inner = self.factory.create_ah(path)?;
        Ok(Arc::new(Ah { handle: inner.handle(), _inner: inner, supplier: Arc::clone(self) }))
    }

    pub(super) fn allocate(
        &self,
        len: usize,
        purpose: Purpose,
        is_first: bool,
    ) -> Result<(Box<dyn Memory>, Charge)> {
        // A pool can do without growing, and then leaves room for transfers.
        let spared = if is_first { 0 } else { self.budget.headroom() };
        let charge = self.budget.charge_sparing(len, spared, "buffers")?;
        Ok((self.factory.allocate(len, purpose)?, charge))
    }
}

/// A QP made for one queue. Whoever drops the last reference pays for destroying it.
#[derive(Debug)]
pub struct Qp {
    pub(super) inner: Arc<dyn QueuePair>,
    pub(super) qp_type: QpType,
    pub(super) send_depth: u32,
    /// Where its drain marker is addressed.
    pub(super) marker: Destination,
    remote: OnceLock<QpNumber>,
    pub(super) supplier: Arc<Supplier>,
    _ring: Charge,
}

impl Qp {
    /// Its number on the device.
    pub fn number(&self) -> QpNumber {
        self.inner.number()
    }

    /// Its type.
    pub fn qp_type(&self) -> QpType {
        self.qp_type
    }

    /// The QP that it has been connected to.
    pub fn remote(&self) -> Option<QpNumber> {
        self.remote.get().copied()
    }

    /// See [`QueuePair::rnr_retries`].
    pub fn rnr_retries(&self) -> Option<u64> {
        self.inner.rnr_retries()
    }

    /// Whether the device has moved it to the error state, or cannot say.
    pub fn has_failed(&self) -> bool {
        matches!(self.inner.state(), Ok(QpState::Error) | Err(_))
    }

    /// See [`connect`].
    pub fn connect(&self, local: &LocalPort, psn: Psn, remote: &QpEnd) -> Result<()> {
        connect(&*self.inner, self.qp_type, local, psn, remote)?;
        self.remote.get_or_init(|| remote.qp);
        Ok(())
    }

    /// Joins a UD QP to a multicast group. May block briefly.
    pub fn join(&self, group: IpAddr, local: &LocalPort) -> Result<Box<dyn Membership>> {
        Arc::clone(&self.inner).join(group, local)
    }
}

/// An SRQ made for one queue.
#[derive(Debug)]
pub struct Srq {
    pub(super) inner: Arc<dyn SharedReceiveQueue>,
    pub(super) kind: QpKind,
    pub(super) supplier: Arc<Supplier>,
    _ring: Charge,
}

impl Srq {
    /// The number that XRC senders address it by, if it is for XRC.
    pub fn number(&self) -> Option<SrqNumber> {
        self.inner.number()
    }
}

/// An address handle made for one queue. Each send holds it until it is retired.
#[derive(Debug)]
pub struct Ah {
    pub(super) handle: AhHandle,
    _inner: Box<dyn AddressHandle>,
    pub(super) supplier: Arc<Supplier>,
}
