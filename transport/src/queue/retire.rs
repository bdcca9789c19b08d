//! Ending sends. Each is retired exactly once, in order for its QP, by its own completion or a
//! later one.

use super::context::{Context, INDEX_MASK, Key, Kind};
use super::send::{Cargo, Outstanding, SendTag};
use super::{Event, QpFailure, Queue};
use crate::device::Status;
use crate::{rarely, unusually};

impl Queue {
    /// The next event, if it is a send's success. This keeps the usual case out of the queue of
    /// events.
    #[inline(always)]
    pub fn next_sent(&mut self) -> Option<SendTag> {
        let completion = self.next_completion()?;
        let Context { owner, index, .. } = Context::decode_as(Kind::Send, completion.wr_id)?;
        if rarely(completion.status != Status::SUCCESS) {
            return None;
        }
        let sender = self.senders.get_mut(owner)?;
        let later = (index.wrapping_sub(sender.oldest) & INDEX_MASK) as usize;
        if rarely(later >= sender.outstanding.len()) {
            return None;
        }
        let is_send = |oldest: &mut Outstanding| !matches!(oldest.cargo, Cargo::Transfer);
        let Some(Outstanding { tag, cargo, .. }) = sender.outstanding.pop_front_if(is_send) else {
            return unusually(None);
        };
        sender.oldest = sender.oldest.wrapping_add(1);
        sender.slots -= 1;
        self.free_slots += 1;
        if let Cargo::Buffer(index) = cargo {
            sender.buffers -= 1;
            self.free_buffer(index);
        }
        // Otherwise the completion stays, for the rest of its list.
        if later == 0 {
            self.pass_completion();
        }
        Some(tag)
    }

    pub(super) fn complete_send(&mut self, Context { owner, index, .. }: Context, status: Status) {
        let finished = self.senders.get(owner).and_then(|sender| {
            let position = (index.wrapping_sub(sender.oldest) & INDEX_MASK) as usize;
            (position < sender.outstanding.len()).then_some(position + 1)
        });
        let Some(count) = finished else {
            self.counters.stale_completions += 1;
            return;
        };
        if status != Status::SUCCESS {
            self.fail_qp(owner, || QpFailure::Completed(status));
        }
        // After a failure the silent ones before it count as failed too: a device need not
        // report each unsignalled send that it flushes.
        self.retire(owner, count, status);
    }

    /// Ends a QP's oldest `count` sends, which the device must have finished with. `status` is
    /// that of the last.
    pub(super) fn retire(&mut self, owner: Key, count: usize, status: Status) {
        let succeeded = status == Status::SUCCESS;
        for later in (0..count).rev() {
            let Some(sender) = self.senders.get_mut(owner) else { return };
            let Some(Outstanding { tag, cargo, .. }) = sender.outstanding.pop_front() else {
                return;
            };
            sender.oldest = sender.oldest.wrapping_add(1);
            sender.slots -= 1;
            self.free_slots += 1;
            match cargo {
                Cargo::Nothing => {}
                Cargo::Buffer(index) => {
                    sender.buffers -= 1;
                    self.free_buffer(index);
                }
                Cargo::Transfer => {
                    let status = if succeeded || later == 0 { status } else { Status::FLUSHED };
                    let held = sender.transfers.pop_front();
                    self.events.extend(held.map(|held| held.finish(tag, status)));
                    continue;
                }
            }
            self.counters.flushed_sends += u64::from(!succeeded);
            self.events.push_back(Event::Sent { tag, succeeded });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::{Completion, EventContext, WrId};
    use crate::queue::Budget;
    use crate::queue::context::ContextTable;

    /// No sound device returns these, so the test puts them into the batch.
    #[test]
    fn a_completion_of_any_kind_that_names_no_live_request_is_counted_and_dropped() {
        let device = crate::soft::shm::open().unwrap();
        let budget = Budget::fit(device.info(), 1).unwrap();
        let mut queue = Queue::open(&*device, &budget, EventContext(0)).unwrap();
        let owner = ContextTable::default().insert(()).unwrap();
        let orphans = [Kind::Send, Kind::Receive, Kind::Marker]
            .map(|kind| Context { kind, owner, index: 0 }.encode());
        for wr_id in orphans.into_iter().chain([WrId(0)]) {
            queue.batch[queue.batch_len] = Completion { wr_id, ..Completion::default() };
            queue.batch_len += 1;
        }
        assert!(queue.next_event().is_none());
        assert_eq!(queue.counters().stale_completions, 4);
    }
}
