//! The entries of a software CQ.
//!
//! As on an adapter, a full CQ pushes back on nobody: it is ruined. And a send's slot is freed
//! only when its completion, or a later one of that QP, has been polled.

use std::collections::VecDeque;
use std::sync::Arc;

use super::queues::{Qp, Table};
use crate::device::{Completion, CqSpec, DeviceError, EventContext, EventKind, Result};
use crate::device::{QpNumber, Status};
use crate::soft::link::{Slot, Tag};
use crate::soft::shared::DeviceState;

pub(super) struct Completions {
    /// Each with the send that polling it retires.
    entries: VecDeque<(Completion, Option<Tag>)>,
    capacity: usize,
    overrun: bool,
    pub context: EventContext,
    device: Arc<DeviceState>,
}

impl Completions {
    pub fn new(spec: &CqSpec, device: Arc<DeviceState>) -> Self {
        let capacity = spec.entries as usize;
        let entries = VecDeque::with_capacity(capacity.min(2048));
        Self { entries, capacity, overrun: false, context: spec.context, device }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub fn push(&mut self, completion: Completion, retires: Option<Tag>) {
        if self.entries.len() < self.capacity {
            self.entries.push_back((completion, retires));
        } else if !std::mem::replace(&mut self.overrun, true) {
            self.device.raise(EventKind::CqError, Some(self.context));
        }
    }

    /// Whether an unsignalled send that ends with this failure gets an entry.
    #[cold]
    pub fn reports_unsignalled(&self, failure: Status) -> bool {
        failure != Status::FLUSHED || self.device.habits.reports_unsignalled_flushes
    }

    /// A QP's entries may outlive it, but must not free slots of the next QP in its place.
    pub fn disown(&mut self, qp: Slot, number: QpNumber) {
        if self.device.habits.purges_completions {
            self.entries.retain(|(completion, _)| completion.qp != number);
        }
        for (_, retires) in &mut self.entries {
            retires.take_if(|tag| tag.qp == qp);
        }
    }

    #[inline(always)]
    pub fn take(&mut self, out: &mut [Completion], qps: &mut Table<Qp>) -> Result<usize> {
        if self.entries.is_empty() && !self.overrun { Ok(0) } else { self.take_some(out, qps) }
    }

    fn take_some(&mut self, out: &mut [Completion], qps: &mut Table<Qp>) -> Result<usize> {
        if self.overrun {
            return Err(DeviceError::new(libc::EOVERFLOW, "poll a CQ", "it has overrun"));
        }
        let mut count = 0;
        while count < out.len()
            && let Some((completion, retires)) = self.entries.pop_front()
        {
            out[count] = completion;
            count += 1;
            if let Some(tag) = retires
                && let Some(qp) = qps.get_mut(tag.qp)
            {
                qp.first_held = tag.sequence.wrapping_add(1);
            }
        }
        Ok(count)
    }
}
