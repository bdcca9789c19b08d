//! Knowing when all that had arrived by some moment has been handled.

use super::Queue;
use crate::device::CompletionQueue;

/// A moment, for asking whether every completion that the CQ held then has been handled.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sweep {
    times_emptied: u64,
    pub(super) completions: u64,
}

impl Queue {
    /// Marks the present moment, for [`has_swept`](Self::has_swept).
    pub fn start_sweep(&mut self) -> Sweep {
        let completions = self.swept.completions + (self.batch_len - self.batch_handled) as u64;
        self.sweeping_until = completions + u64::from(self.supplier.plan.cq_entries());
        Sweep { completions, ..self.swept }
    }

    /// Whether all that was in the CQ at `start` has been returned as events. A busy CQ may never
    /// be seen empty, so taking as many entries as it holds counts too.
    pub fn has_swept(&self, start: Sweep) -> bool {
        let capacity = u64::from(self.supplier.plan.cq_entries());
        let emptied = self.swept.times_emptied > start.times_emptied;
        (emptied && self.batch_handled == self.batch_len)
            || self.swept.completions >= start.completions + capacity
            || self.failure.is_some()
    }

    #[cold]
    pub(super) fn after_short_poll(&mut self) {
        if self.cq.holds_arrivals() {
            // Or a peer could keep a sweep going with packets that complete nothing.
            self.swept.completions += u64::from(self.batch_len == 0);
        } else {
            self.swept.times_emptied += 1;
            self.sweeping_until = 0;
        }
    }
}
