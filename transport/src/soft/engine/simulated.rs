//! What a simulated adapter needs to see of its engine, and to do to it.

use std::time::Duration;

use super::Engine;
use super::queues::Qp;
use crate::device::{EventContext, QpState, Retries};
use crate::soft::link::{Links, Slot};

/// A QP's send side.
#[derive(Clone, Copy)]
pub(crate) struct SendQueue {
    pub depth: u32,
    pub retries: Retries,
    pub failed: bool,
}

impl<L: Links> Engine<L> {
    pub(crate) fn links(&mut self) -> &mut L {
        &mut self.links
    }

    pub(crate) fn context(&self) -> EventContext {
        self.queues.completions.context
    }

    pub(crate) fn send_queue(&mut self, slot: Slot) -> Option<SendQueue> {
        self.obey_commands();
        let qp = self.queues.qps.get(slot)?;
        let failed = qp.state == QpState::Error;
        Some(SendQueue { depth: qp.send_depth, retries: qp.retries, failed })
    }

    /// How soon a send is due to be tried again.
    pub(crate) fn retry_due(&self) -> Option<Duration> {
        self.next_retry()
    }

    pub(crate) fn has_completions(&self) -> bool {
        self.queues.completions.len() > 0
    }

    pub(crate) fn break_qp(&mut self, context: EventContext) {
        self.obey_commands();
        self.break_where(|qp| qp.status.context == context);
    }

    /// The SRQ's QPs fail, and XRC senders no longer find it.
    pub(crate) fn break_srq(&mut self, context: EventContext) {
        self.obey_commands();
        for slot in self.queues.srqs.slots_where(|srq| srq.context == context) {
            if let Some(srq) = self.queues.srqs.get_mut(slot) {
                srq.xrc = false;
            }
            self.break_where(|qp| qp.srq == Some(slot));
        }
    }

    fn break_where(&mut self, doomed: impl Fn(&Qp) -> bool) {
        for slot in self.queues.qps.slots_where(doomed) {
            self.fail(slot);
        }
    }
}
