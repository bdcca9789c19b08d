//! A node's share of lockable memory, and how a queue's parts are sized to fit it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::{BUFFER_LEN, DRAIN_MARKERS, POLL_BATCH, QpKind};
use crate::block::Blocks;
use crate::device::{DeviceError, DeviceInfo, QpType, Result};
use crate::user_namespace;

/// What a worker gets when nothing limits it.
const AMPLE_PER_WORKER: usize = 256 << 20;
/// The least that one worker's queue runs in.
pub const LEAST_PER_WORKER: usize = 768 << 10;

/// What pools leave for transfers: a 1 MiB exposure and a 1 MiB sink, on any page boundaries.
const HEADROOM: usize = (2 << 20) + (128 << 10);
/// Under a lower limit than this, pools need it all.
pub const LEAST_WITH_HEADROOM: usize = 8 << 20;

/// What mlx5 pins for each entry of each kind of ring, before rounding up to a power of two.
pub(super) const CQ_ENTRY_BYTES: usize = 64;
pub(super) const SRQ_SLOT_BYTES: usize = 32;

/// XRC refuses a connection that it has no buffers for, so its SRQ may be as deep as mlx5 allows.
const DEEPEST_XRC_SRQ: u32 = 32_767;

/// A share below this is spent on more connections rather than on longer inline sends.
const TIGHT_PER_WORKER: usize = 64 << 20;

/// How much a send may carry inline, and what mlx5 then pins for each slot.
#[derive(Clone, Copy, Debug)]
pub(super) struct SendSlot {
    pub inline: u32,
    pub pinned: usize,
}

/// The pinned bytes that all of a node's pools, rings and transfers on one device may take.
#[derive(Debug)]
pub struct Budget {
    /// `None` if the device pins nothing or the process may pin anything.
    limit: Option<usize>,
    used: AtomicUsize,
    /// The part of that which blocks keep for as long as they live.
    lasting: AtomicUsize,
    pins_memory: bool,
    pub(super) page_len: usize,
    workers: usize,
    blocks: Blocks,
}

impl Budget {
    /// A budget for `workers` queues on a device, within the locked-memory limit if it binds.
    pub fn fit(device: &DeviceInfo, workers: usize) -> Result<Arc<Self>> {
        Self::fit_sharing(device, workers, Blocks::default())
    }

    /// Like [`fit`](Self::fit), for a node whose devices all recognise the same blocks.
    pub fn fit_sharing(device: &DeviceInfo, workers: usize, blocks: Blocks) -> Result<Arc<Self>> {
        let limit = || device.lockable_bytes.or_else(lockable_bytes);
        Self::new(device, device.pins_memory.then(limit).flatten(), workers, blocks)
    }

    /// A budget under a given limit.
    pub fn with_limit(
        device: &DeviceInfo,
        limit: Option<usize>,
        workers: usize,
    ) -> Result<Arc<Self>> {
        Self::new(device, limit, workers, Blocks::default())
    }

    fn new(
        device: &DeviceInfo,
        limit: Option<usize>,
        workers: usize,
        blocks: Blocks,
    ) -> Result<Arc<Self>> {
        let needed = LEAST_PER_WORKER * workers;
        if let Some(limit) = limit.filter(|&limit| limit < needed) {
            let action = format!("pin the {} that Verbline needs on {}", kib(needed), device.name);
            return Err(shortage(action, limit));
        }
        let DeviceInfo { pins_memory, page_len, .. } = *device;
        let (used, lasting) = Default::default();
        Ok(Arc::new(Self { limit, used, lasting, pins_memory, page_len, workers, blocks }))
    }

    /// Makes the blocks that its queues recognise.
    pub fn blocks(&self) -> &Blocks {
        &self.blocks
    }

    /// The most bytes that may be in use, if there is a limit.
    pub fn limit(&self) -> Option<usize> {
        self.limit
    }

    pub(super) fn headroom(&self) -> usize {
        let limit = self.limit.filter(|&limit| limit >= LEAST_WITH_HEADROOM);
        limit.map_or(0, |limit| HEADROOM.min(limit - LEAST_PER_WORKER * self.workers))
    }

    /// For whole pages that a block keeps. Together those get a quarter of the limit, so that
    /// idle blocks cannot keep out new connections.
    pub(super) fn charge_lasting(self: &Arc<Self>, bytes: usize) -> Option<Charge> {
        let most = self.limit.map_or(usize::MAX, |limit| limit / 4);
        let mut charge = self.take(bytes, self.headroom()).ok()?;
        charge.lasting = true;
        (self.lasting.fetch_add(bytes, Ordering::Relaxed) + bytes <= most).then_some(charge)
    }

    /// The bytes in use.
    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    /// Those of them that are really pinned.
    pub fn pinned(&self) -> usize {
        if self.pins_memory { self.used() } else { 0 }
    }

    pub(super) fn charge(self: &Arc<Self>, bytes: usize, what: &str) -> Result<Charge> {
        self.charge_sparing(bytes, 0, what)
    }

    pub(super) fn charge_sparing(
        self: &Arc<Self>,
        bytes: usize,
        spared: usize,
        what: &str,
    ) -> Result<Charge> {
        let bytes = bytes.next_multiple_of(self.page_len);
        self.take(bytes, spared).map_err(|used| {
            let mut action =
                format!("pin {} for {what} beside the {} in use", kib(bytes), kib(used));
            if spared > 0 {
                action += &format!(" and the {} kept for transfers", kib(spared));
            }
            shortage(action, self.limit.unwrap_or(usize::MAX))
        })
    }

    /// Fails with the bytes in use.
    fn take(self: &Arc<Self>, bytes: usize, spared: usize) -> Result<Charge, usize> {
        let most = self.limit.map_or(usize::MAX, |limit| limit - spared);
        let add = |used: usize| used.checked_add(bytes).filter(|&total| total <= most);
        self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add)?;
        Ok(Charge { budget: Arc::clone(self), bytes, lasting: false })
    }

    pub(super) fn charge_ring(
        self: &Arc<Self>,
        entries: u32,
        entry_bytes: usize,
        what: &str,
    ) -> Result<Charge> {
        self.charge(entries.next_power_of_two() as usize * entry_bytes, what)
    }

    /// Why an SRQ of this depth cannot have `wanted` more buffers.
    pub(super) fn full_srq(&self, depth: u32, wanted: u32) -> DeviceError {
        match self.limit.filter(|limit| limit / self.workers / BUFFER_LEN / 2 == depth as usize) {
            Some(limit) => {
                let [more, held] = [wanted, depth].map(|count| kib(count as usize * BUFFER_LEN));
                shortage(format!("pin {more} for receive buffers beside an SRQ's {held}"), limit)
            }
            None => {
                let cause = format!("it has the {depth} that it can hold; use RC or UD");
                DeviceError::exhausted("add receive buffers to an SRQ", cause)
            }
        }
    }

    /// Sizes one worker's queue.
    pub(super) fn plan(&self, device: &DeviceInfo) -> Plan {
        let share = self.limit.map_or(AMPLE_PER_WORKER, |limit| limit / self.workers);
        let buffers = (share / BUFFER_LEN).min(1 << 24) as u32;
        // An eighth for sending and at most half for one SRQ leaves room for rings and the
        // other SRQs, none of which is filled until it is needed.
        let send_buffers = (buffers / 8).clamp(8, 256);
        let send_budget = (8 * send_buffers).min(device.max_cq_entries / 4);
        let cq_room = device.max_cq_entries.saturating_sub(send_budget + DRAIN_MARKERS);
        let most = if device.pins_memory { (buffers / 2).min(8192) } else { 1 << 16 };
        let srq_depth = most.min(device.max_srq_depth).min(cq_room / QpKind::ALL.len() as u32);
        let xrc_depth = (self.limit.map_or(u32::MAX, |_| buffers / 2))
            .min(if device.xrc { DEEPEST_XRC_SRQ } else { 0 })
            .min(device.max_srq_depth)
            .min(cq_room - 2 * srq_depth)
            .max(srq_depth);
        let (max_send_depth, is_tight) = (device.max_qp_depth, share < TIGHT_PER_WORKER);
        Plan { send_buffers, send_budget, srq_depth, xrc_depth, max_send_depth, is_tight }
    }
}

/// The sizes of one worker's queue.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// Buffers in the send pool.
    pub send_buffers: u32,
    /// Sends that may be outstanding on all QPs together, signalled or not.
    pub send_budget: u32,
    /// The most receives in the SRQs of RC and UD.
    pub srq_depth: u32,
    xrc_depth: u32,
    pub(super) max_send_depth: u32,
    is_tight: bool,
}

impl Plan {
    /// Receives that may be out of the SRQ, being read, and so must not be promised to peers.
    pub const RECEIVE_SLACK: u32 = POLL_BATCH as u32;

    /// Fails unless each SRQ can promise `receives` buffers, and each QP has room for a send
    /// beside its drain marker.
    pub fn check(&self, device: &DeviceInfo, receives: u32) -> Result<()> {
        let receives = receives + Self::RECEIVE_SLACK;
        // Sends take a quarter of a small CQ.
        let others = QpKind::ALL.len() as u32 * receives + DRAIN_MARKERS;
        let (what, most, least) = if device.max_qp_depth < 2 {
            ("send queues", device.max_qp_depth, 2)
        } else if device.max_srq_depth < receives {
            ("SRQs", device.max_srq_depth, receives)
        } else if self.srq_depth < receives {
            ("CQs", device.max_cq_entries, others + (others - 1) / 3)
        } else {
            return Ok(());
        };
        let cause = format!(
            "its {what} hold {most} entries and Verbline needs {least}; choose another device"
        );
        Err(DeviceError::unsupported(format!("use {}", device.name), cause))
    }

    /// mlx5's headers take 68 bytes of a slot on UD, 196 on RC and 212 on XRC. One byte more than
    /// fits doubles the ring.
    pub(super) fn send_slot(&self, qp_type: QpType) -> SendSlot {
        let (inline, pinned) = match qp_type {
            QpType::Ud => (188, 256),
            _ if !self.is_tight => (188, 512),
            QpType::Rc => (60, 256),
            QpType::XrcSend | QpType::XrcRecv => (44, 256),
        };
        SendSlot { inline, pinned }
    }

    /// The most receives in the SRQ of one kind of QP.
    pub fn depth_of(&self, kind: QpKind) -> u32 {
        if kind == QpKind::Xrc { self.xrc_depth } else { self.srq_depth }
    }

    pub(super) fn receive_room(&self) -> u32 {
        QpKind::ALL.into_iter().map(|kind| self.depth_of(kind)).sum()
    }

    /// Room for everything that could complete at once, however many QPs there are.
    pub fn cq_entries(&self) -> u32 {
        self.receive_room() + self.send_budget + DRAIN_MARKERS
    }
}

/// Part of a budget, given back on drop.
#[derive(Debug)]
pub(super) struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
    lasting: bool,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Ordering::Relaxed);
        if self.lasting {
            self.budget.lasting.fetch_sub(self.bytes, Ordering::Relaxed);
        }
    }
}

/// The locked-memory limit, if it binds this process.
pub fn lockable_bytes() -> Option<usize> {
    // The capability counts only in the first user namespace.
    let is_contained = || user_namespace::is_first() == Some(false);
    let exempt = capabilities(None)
        .is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK) && !is_contained());
    let limit = getrlimit(Resource::Memlock).current.filter(|_| !exempt)?;
    usize::try_from(limit).ok()
}

fn kib(bytes: usize) -> String {
    format!("{} KiB", bytes.div_ceil(1024))
}

fn shortage(action: String, limit: usize) -> DeviceError {
    let cause = format!("the locked-memory limit is {}; raise `ulimit -l`", kib(limit));
    DeviceError::exhausted(action, cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn adapter() -> DeviceInfo {
        DeviceInfo {
            name: "mlx5_0".into(),
            port: 1,
            max_cq_entries: 32767,
            max_srq_depth: 32767,
            max_qp_depth: 32768,
            max_transfer_len: 1 << 30,
            xrc: true,
            multicast: true,
            pins_memory: true,
            page_len: 4096,
            lockable_bytes: None,
        }
    }

    #[test]
    fn too_little_lockable_memory_names_the_need_the_limit_and_the_remedy() {
        let error = Budget::with_limit(&adapter(), Some(64 << 10), 1).unwrap_err();
        assert_eq!(
            error.to_string(),
            "cannot pin the 768 KiB that Verbline needs on mlx5_0: \
             the locked-memory limit is 64 KiB; raise `ulimit -l`"
        );
    }

    #[test]
    fn every_plan_fits_its_limit_and_the_largest_cq() {
        for (limit, workers) in [(LEAST_PER_WORKER, 1), (8 << 20, 1), (8 << 20, 10), (1 << 40, 4)] {
            let plan =
                Budget::with_limit(&adapter(), Some(limit), workers).unwrap().plan(&adapter());
            let buffers = (plan.send_buffers + plan.depth_of(QpKind::Xrc)) as usize * BUFFER_LEN;
            let cq = plan.cq_entries().next_power_of_two() as usize * CQ_ENTRY_BYTES;
            assert!((buffers + cq) * workers < limit, "{plan:?}");
            assert!(plan.cq_entries() <= adapter().max_cq_entries, "{plan:?}");
            assert!(plan.srq_depth >= 2 * Plan::RECEIVE_SLACK, "{plan:?}");
        }
    }

    #[test]
    fn without_a_limit_an_xrc_srq_has_three_buffers_for_each_of_ten_thousand_connections() {
        let device = DeviceInfo { max_cq_entries: 1 << 22, ..adapter() };
        let plan = Budget::with_limit(&device, None, 1).unwrap().plan(&device);
        assert!(plan.depth_of(QpKind::Xrc) >= 30_000 + Plan::RECEIVE_SLACK, "{plan:?}");
        assert!(plan.cq_entries() < 1 << 16, "{plan:?}");
    }

    #[test]
    fn the_least_limit_holds_a_connection_whatever_the_page_size() {
        for page_len in [4 << 10, 16 << 10, 64 << 10] {
            let device = DeviceInfo { page_len, ..adapter() };
            let budget = Budget::with_limit(&device, Some(LEAST_PER_WORKER), 1).unwrap();
            let plan = budget.plan(&device);
            let buffers = |count: u32| budget.charge(count as usize * BUFFER_LEN, "buffers");
            let _charges = [
                budget.charge_ring(plan.cq_entries() + 1, CQ_ENTRY_BYTES, "a CQ"),
                budget.charge_ring(2 * plan.srq_depth + 1, SRQ_SLOT_BYTES, "an SRQ"),
                budget.charge_ring(128, plan.send_slot(QpType::XrcSend).pinned, "a QP"),
                buffers(plan.send_buffers),
                buffers(2 * Plan::RECEIVE_SLACK),
            ]
            .map(Result::unwrap);
            assert!(budget.used().is_multiple_of(page_len));
        }
    }

    #[test]
    fn a_send_slot_is_charged_what_mlx5_pins_for_its_inline_size() {
        // The segments are control, then an address or a memory window's, then on XRC the SRQ's.
        let headers = [(QpType::Ud, 16 + 48), (QpType::Rc, 16 + 176), (QpType::XrcSend, 32 + 176)];
        for limit in [Some(8 << 20), None] {
            let plan = Budget::with_limit(&adapter(), limit, 1).unwrap().plan(&adapter());
            for (qp_type, header) in headers {
                let SendSlot { inline, pinned } = plan.send_slot(qp_type);
                let request = header + size_of::<u32>() + inline as usize;
                assert_eq!(request.next_power_of_two(), pinned, "{qp_type:?} under {limit:?}");
            }
        }
    }

    #[test]
    fn a_dropped_charge_makes_room_again() {
        let budget = Budget::with_limit(&adapter(), Some(1 << 20), 1).unwrap();
        let first = budget.charge(1 << 20, "buffers").unwrap();
        assert!(budget.charge(1, "a QP").unwrap_err().is_exhausted());
        drop(first);
        assert!(budget.charge(1, "a QP").is_ok());
    }
}
