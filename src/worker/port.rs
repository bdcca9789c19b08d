//! A worker's side of one device: its queue, and SRQs that grow with their connections.

use std::collections::BTreeMap;
use std::sync::Arc;

use verbline_transport::device::{DeviceError, QpNumber};
use verbline_transport::queue::{Plan, QpId, Queue, Srq, SrqId};

use crate::control::mail::Serial;
use crate::proto::credit::CreditPool;
use crate::{Error, QpKind};

const LEAST_GROWTH: u32 = 2 * Plan::RECEIVE_SLACK;
/// The most buffers that one SRQ adds for windows beyond their floors.
const MOST_HEADROOM: u32 = 1024;
/// The most buffers that the UD SRQ adds for raw datagrams.
const MOST_FOR_DATAGRAMS: u32 = 256;

pub(super) struct Port {
    pub queue: Queue,
    pub name: String,
    /// Until a connection has used the device, it is not polled.
    pub in_use: bool,
    pub pools: [CreditPool; QpKind::COUNT],
    srqs: [Option<Growth>; QpKind::COUNT],
    pub serials: BTreeMap<QpId, Serial>,
    pub numbers: BTreeMap<QpNumber, Serial>,
}

struct Growth {
    srq: SrqId,
    buffers: u32,
    /// It has further buffers, for raw datagrams, that no credit stands for.
    serves_datagrams: bool,
    /// The last attempt failed, so only a new connection is worth another.
    stopped: bool,
}

impl Port {
    pub fn new(queue: Queue, name: String) -> Self {
        let (pools, srqs, serials, numbers) = Default::default();
        Self { queue, name, in_use: false, pools, srqs, serials, numbers }
    }

    /// See [`Queue::dismantle`]. No connection may hold credits.
    pub fn dismantle(&mut self) -> Option<Queue> {
        let remains = self.queue.dismantle()?;
        (self.in_use, self.pools, self.srqs) = Default::default();
        Some(remains)
    }

    /// Posts buffers for one more connection. If memory is short, RC and UD go on with what
    /// there is and lean on retries. XRC cannot: one empty SRQ would stall a whole shared QP.
    pub fn make_room(&mut self, kind: QpKind, srq: &Arc<Srq>) -> Result<(), Error> {
        if let Some(cause) = self.queue.failure() {
            return Err(Error::device(cause.clone()));
        }
        self.in_use = true;
        self.srqs[kind as usize].get_or_insert_with(|| Growth {
            srq: self.queue.add_srq(Arc::clone(srq)),
            buffers: 0,
            serves_datagrams: false,
            stopped: false,
        });
        while !self.pools[kind as usize].has_room_for_connection() {
            if let Err(error) = self.grow(kind) {
                let can_overcommit =
                    kind != QpKind::Xrc && self.pools[kind as usize].capacity() > 0;
                return if can_overcommit { Ok(()) } else { Err(Error::device(error)) };
            }
        }
        Ok(())
    }

    /// Posts buffers for raw datagrams, which spend no credits.
    pub fn make_room_for_datagrams(&mut self, srq: &Arc<Srq>) -> Result<(), Error> {
        self.make_room(QpKind::Ud, srq)?;
        let count = MOST_FOR_DATAGRAMS.min(self.queue.plan().srq_depth / 4);
        if let Some(growth) = &mut self.srqs[QpKind::Ud as usize]
            && !growth.serves_datagrams
        {
            self.queue.grow(growth.srq, count).map_err(Error::device)?;
            growth.serves_datagrams = true;
        }
        Ok(())
    }

    /// A sender has run out of credits: posts more buffers if that would widen its window.
    #[cold]
    pub fn feed(&mut self, kind: QpKind) {
        let headroom = MOST_HEADROOM.min(self.queue.plan().srq_depth / 4);
        let stopped = self.srqs[kind as usize].as_ref().is_none_or(|growth| growth.stopped);
        if !stopped && self.pools[kind as usize].is_short(headroom) {
            // Windows only stay smaller without them.
            let _ = self.grow(kind);
        }
    }

    fn grow(&mut self, kind: QpKind) -> Result<(), DeviceError> {
        let Some(growth) = &mut self.srqs[kind as usize] else { return Ok(()) };
        let wanted = (growth.buffers / 4).max(LEAST_GROWTH);
        let added = self
            .queue
            .grow(growth.srq, wanted)
            .or_else(|_| self.queue.grow(growth.srq, LEAST_GROWTH));
        growth.stopped = added.is_err();
        growth.buffers += added?;
        let pool = &mut self.pools[kind as usize];
        pool.add_capacity(growth.buffers.saturating_sub(Plan::RECEIVE_SLACK) - pool.capacity());
        Ok(())
    }
}
