//! One core's CQ on one device, and everything that shares it, behind a safe interface.
//!
//! The CQ cannot overrun, whatever the number of QPs: it has an entry for every receive that can
//! be posted, for a budget that every send draws on, and for a fixed number of drain markers.

mod budget;
mod context;
mod datagram;
mod drain;
mod exposure;
mod failure;
mod gone;
mod pin;
mod pool;
mod receive;
mod retire;
mod send;
mod supplier;
mod survey;
mod sweep;
mod transfer;

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::budget::CQ_ENTRY_BYTES;
pub use self::budget::{Budget, LEAST_PER_WORKER, LEAST_WITH_HEADROOM, Plan, lockable_bytes};
use self::context::{Context, ContextTable, Key, Kind};
pub use self::datagram::{Datagram, Source};
pub use self::exposure::Exposure;
pub use self::failure::QpFailure;
pub(crate) use self::gone::Gone;
pub(crate) use self::pin::Pinned;
use self::pool::{BufferIndex, Pool};
use self::receive::Receiver;
pub use self::receive::{Received, SrqId};
pub use self::send::{Destination, QpId, SendBuffer, SendTag};
use self::send::{List, Sender};
pub use self::supplier::{Ah, Qp, QpEnd, Srq, Supplier, connect};
pub use self::survey::{Progress, QpSurvey, SrqSurvey};
pub use self::sweep::Sweep;
pub use self::transfer::{Refusal, Refused};
use crate::block::WriteLease;
use crate::device::{Completion, CompletionQueue, Cq, CqSpec, Device, DeviceError, EventContext};
use crate::device::{Purpose, QpAttributes, QpState, Result, Status};
use crate::{rarely, usually};

/// The longest send on RC and XRC: 8 KiB of payload and room for headers. Not being a power of
/// two also keeps the buffers' first lines from competing for one cache set.
pub const BUFFER_LEN: usize = 8192 + 64;

const POLL_BATCH: usize = 16;
const DRAIN_MARKERS: u32 = 32;

/// The three ways to reach a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum QpKind {
    /// A QP for each connection.
    Rc,
    /// One QP for all peers.
    Ud,
    /// A send QP for each peer node.
    Xrc,
}

impl QpKind {
    /// Every kind, each at the index `kind as usize`.
    pub const ALL: [Self; 3] = [Self::Rc, Self::Ud, Self::Xrc];
}

/// What polling finds.
#[derive(Debug)]
pub enum Event {
    /// A message arrived.
    Received(Received),
    /// A send is over. One that did not succeed may or may not have arrived.
    Sent {
        /// As given to [`Queue::send`].
        tag: SendTag,
        /// On RC and XRC, that the peer's device has it; on UD, only that it left.
        succeeded: bool,
    },
    /// A READ or WRITE is over. One that did not succeed may have moved some, all or none of its
    /// bytes, and its QP has failed.
    Transferred {
        /// As given to [`Queue::read`] or [`Queue::write`].
        tag: SendTag,
        /// How it ended.
        status: Status,
        /// A READ's, whatever the status.
        sink: Option<WriteLease>,
    },
    /// A QP takes no more sends, and must be [drained](Queue::drain).
    QpFailed {
        /// Which.
        qp: QpId,
        /// Why.
        cause: QpFailure,
    },
    /// A QP has left the queue, and may be destroyed.
    Drained(QpId),
    /// The queue is unusable, and every QP must be drained before it is
    /// [dismantled](Queue::dismantle).
    BrokeDown(DeviceError),
}

/// What has happened on a queue so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Lists of sends handed to the device.
    pub posts: u64,
    /// Completions whose `wr_id` named no live request.
    pub stale_completions: u64,
    /// Sends that were retired without success.
    pub flushed_sends: u64,
    /// Receives that completed with an error.
    pub failed_receives: u64,
    /// Sends that found no receive buffer, if the device says.
    pub rnr_retries: u64,
    /// Drains that ended with a reset.
    pub drains_cut_short: u64,
    /// READs that were posted.
    pub reads: u64,
    /// The bytes that they asked for.
    pub read_bytes: u64,
    /// WRITEs that were posted.
    pub writes: u64,
    /// The bytes that they carried.
    pub written_bytes: u64,
}

/// Where a queue's resources are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Census {
    /// QPs, draining ones too.
    pub qps: usize,
    /// Send buffers that are reserved or with the device.
    pub send_buffers_in_use: usize,
    /// Sends that are reserved or outstanding, and markers that are.
    pub send_slots_in_use: usize,
    /// READs and WRITEs whose memory is with the device.
    pub transfers: usize,
    /// Receive buffers that exist.
    pub receive_buffers: usize,
    /// Those of them that are in an SRQ, or have a completion waiting.
    pub receives_posted: usize,
}

/// One core's CQ on one device, with its QPs, SRQs and buffers.
pub struct Queue {
    // First, so that a software device has stopped before its buffers are freed.
    cq: Cq,
    batch: [Completion; POLL_BATCH],
    batch_len: usize,
    batch_handled: usize,
    /// Bounded by the send budget and the number of QPs.
    events: VecDeque<Event>,
    swept: Sweep,
    /// Some sweep may be under way until `swept` has counted this many completions.
    sweeping_until: u64,

    senders: ContextTable<Sender>,
    qp_count: usize,
    list: List,
    free_slots: usize,
    free_buffers: Vec<BufferIndex>,
    send_pool: Pool,

    receivers: ContextTable<Receiver>,
    /// At least the number of released buffers that have not been posted again.
    unposted_receives: usize,

    /// QPs that are draining, or failing.
    draining: Vec<Key>,
    free_markers: u32,

    failure: Option<DeviceError>,
    counters: Counters,
    supplier: Arc<Supplier>,
}

impl Queue {
    /// Makes a CQ and a send pool that fit this worker's share of `budget`.
    pub fn open(device: &dyn Device, budget: &Arc<Budget>, context: EventContext) -> Result<Self> {
        let plan = budget.plan(device.info());
        let entries = plan.cq_entries();
        let cq_ring = budget.charge_ring(entries + 1, CQ_ENTRY_BYTES, "a CQ")?;
        let send_memory = plan.send_buffers as usize * BUFFER_LEN;
        let (cq, factory) = device.create_cq(&CqSpec { entries, send_memory, context })?;
        let supplier = Supplier {
            factory,
            domain: device.domain(),
            port: device.info().port,
            pins_memory: device.info().pins_memory,
            max_transfer_len: device.info().max_transfer_len,
            budget: Arc::clone(budget),
            plan,
            _cq_ring: cq_ring,
        };
        let mut send_pool = Pool::new(Purpose::Send, BUFFER_LEN);
        let free_buffers = send_pool.grow(plan.send_buffers, &supplier)?.rev().collect();
        Ok(Self::assemble(cq, supplier, send_pool, free_buffers))
    }

    fn assemble(
        cq: Cq,
        supplier: Supplier,
        send_pool: Pool,
        free_buffers: Vec<BufferIndex>,
    ) -> Self {
        let (list, plan) = (List::new(cq.posts_are_costly()), supplier.plan);
        Self {
            cq,
            batch: [Completion::default(); POLL_BATCH],
            batch_len: 0,
            batch_handled: 0,
            events: VecDeque::with_capacity(plan.send_budget.min(256) as usize),
            swept: Sweep::default(),
            sweeping_until: 0,
            senders: ContextTable::default(),
            qp_count: 0,
            list,
            free_slots: plan.send_budget as usize,
            free_buffers,
            send_pool,
            receivers: ContextTable::default(),
            unposted_receives: 0,
            draining: Vec::new(),
            free_markers: DRAIN_MARKERS,
            failure: None,
            counters: Counters::default(),
            supplier: Arc::new(supplier),
        }
    }

    /// Makes this queue's QPs and SRQs, from any thread.
    pub fn supplier(&self) -> &Arc<Supplier> {
        &self.supplier
    }

    /// Takes one batch of completions from the CQ, unless the last is still being handled.
    /// Returns whether [`next_event`](Self::next_event) has anything to do.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        if rarely(!self.draining.is_empty()) {
            self.advance_drains();
        }
        if usually(self.batch_handled == self.batch_len) && usually(self.failure.is_none()) {
            let room = self.make_receive_room();
            match self.cq.poll(&mut self.batch[..room]) {
                Ok(len) => {
                    (self.batch_handled, self.batch_len) = (0, len);
                    if self.swept.completions < self.sweeping_until && len < room {
                        self.after_short_poll();
                    }
                }
                Err(cause) => self.break_down(cause),
            }
        }
        self.has_events()
    }

    /// The next thing that the last poll found.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        while self.has_events() {
            if let Some(event) =
                self.next_received().map(Event::Received).or_else(|| self.next_notice())
            {
                return Some(event);
            }
        }
        None
    }

    /// The next event, if it is a message. This keeps a message's path short.
    #[inline(always)]
    pub fn next_received(&mut self) -> Option<Received> {
        let completion = self.next_completion()?;
        let context = Context::decode_as(Kind::Receive, completion.wr_id)?;
        let Completion { wr_id, status, qp, len, source_qp, source_lid, has_grh } = *completion;
        self.pass_completion();
        let completion = Completion { wr_id, status, qp, len, source_qp, source_lid, has_grh };
        self.complete_receive(context, completion)
    }

    /// The next event, unless it is a message.
    pub fn next_notice(&mut self) -> Option<Event> {
        if let Some(&Completion { wr_id, status, .. }) = self.next_completion() {
            let context = Context::decode(wr_id);
            if context.is_some_and(|context| context.kind == Kind::Receive) {
                return None;
            }
            self.pass_completion();
            match context {
                Some(context @ Context { kind: Kind::Send, .. }) => {
                    self.complete_send(context, status);
                }
                Some(Context { owner, .. }) => self.complete_marker(owner),
                None => self.counters.stale_completions += 1,
            }
        }
        self.events.pop_front()
    }

    /// `None` while events of earlier ones wait.
    #[inline(always)]
    fn next_completion(&self) -> Option<&Completion> {
        let ready = self.batch_handled < self.batch_len && usually(self.events.is_empty());
        ready.then(|| &self.batch[self.batch_handled % POLL_BATCH])
    }

    #[inline(always)]
    fn pass_completion(&mut self) {
        self.batch_handled += 1;
        self.swept.completions += 1;
    }

    /// Whether anything is left of what the last poll found.
    #[inline(always)]
    pub fn has_events(&self) -> bool {
        self.batch_handled < self.batch_len || !self.events.is_empty()
    }

    /// See [`CompletionQueue::expect_send`].
    #[inline(always)]
    pub fn expect_send(&self) {
        self.cq.expect_send();
    }

    /// See [`CompletionQueue::expedite`].
    pub fn expedite(&mut self) {
        self.cq.expedite();
    }

    /// Asks for a notification. Poll once more before sleeping.
    pub fn arm(&mut self) {
        self.post_receives();
        if let Err(cause) = self.cq.arm() {
            self.break_down(cause);
        }
    }

    /// The last call before sleeping. Returns how soon to poll even without a notification.
    pub fn prepare_sleep(&mut self) -> Option<Duration> {
        if !self.events.is_empty() || self.drains_need_polling() {
            return Some(Duration::ZERO);
        }
        self.failure.is_none().then(|| self.cq.prepare_sleep()).flatten()
    }

    /// Readable after a notification.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.cq.descriptor()
    }

    /// Consumes notifications, so that the descriptor is quiet again.
    pub fn take_notifications(&mut self) {
        if let Err(cause) = self.cq.take_notifications() {
            self.break_down(cause);
        }
    }

    /// Its sizes.
    pub fn plan(&self) -> Plan {
        self.supplier.plan
    }

    /// What its node may pin on the device.
    pub fn budget(&self) -> &Budget {
        &self.supplier.budget
    }

    /// The number of the device's port.
    pub fn port(&self) -> u8 {
        self.supplier.port
    }

    /// What has happened so far.
    pub fn counters(&self) -> Counters {
        let recent: u64 = self.senders.owners().filter_map(|each| each.qp.rnr_retries()).sum();
        Counters { rnr_retries: self.counters.rnr_retries + recent, ..self.counters }
    }

    /// Counts where every buffer and slot is.
    pub fn census(&self) -> Census {
        let markers = (DRAIN_MARKERS - self.free_markers) as usize;
        Census {
            qps: self.qp_count,
            send_buffers_in_use: self.send_pool.len() as usize - self.free_buffers.len(),
            send_slots_in_use: self.plan().send_budget as usize - self.free_slots + markers,
            transfers: self.senders.owners().map(|each| each.transfers.len()).sum(),
            receive_buffers: self.receivers.owners().map(|each| each.pool.len() as usize).sum(),
            receives_posted: self.receivers.owners().map(Receiver::posted).sum(),
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // Other threads may still hold these QPs, and none may use a CQ that nobody polls.
        for sender in self.senders.owners() {
            let _ = sender.qp.inner.modify(&QpAttributes::to(QpState::Reset));
        }
    }
}
