//! The program's CQs and completion channels.

use std::collections::VecDeque;
use std::os::fd::RawFd;

use verbline_transport::device::{DeviceError, EventKind, Result};
use verbline_transport::verbs::abi::ibv_wc;

use super::events::Mailbox;
use super::{Id, State};

pub struct Entry {
    pub wc: ibv_wc,
    /// For a send: its QP, and how many of that QP's sends are over once this is polled.
    pub retires: Option<(Id, u64)>,
}

pub struct CompletionQueue {
    entries: VecDeque<Entry>,
    capacity: usize,
    channel: Option<Id>,
    armed: bool,
    overrun: bool,
}

impl State {
    pub fn create_channel(&mut self, id: Id) -> Result<RawFd> {
        Ok(self.channels.entry(id).insert_entry(Mailbox::new()?).get().descriptor())
    }

    pub fn create_cq(&mut self, id: Id, entries: i32, channel: Option<Id>) -> Result<()> {
        let capacity = self.cq_capacity(entries)?;
        let entries = VecDeque::new();
        let cq = CompletionQueue { entries, capacity, channel, armed: false, overrun: false };
        self.cqs.insert(id, cq);
        Ok(())
    }

    pub fn resize_cq(&mut self, id: Id, entries: i32) -> Result<()> {
        let capacity = self.cq_capacity(entries)?;
        let cq = self.cq(id);
        if capacity < cq.entries.len() {
            return Err(DeviceError::invalid("shrink a CQ", "it holds more entries than that"));
        }
        cq.capacity = capacity;
        Ok(())
    }

    fn cq_capacity(&self, entries: i32) -> Result<usize> {
        let most = self.device.info().max_cq_entries;
        match u32::try_from(entries) {
            Ok(entries) if (1..=most).contains(&entries) => Ok(entries as usize),
            _ => {
                let action = format!("size a CQ for {entries} entries");
                Err(DeviceError::invalid(action, format!("the range is 1 to {most}")))
            }
        }
    }

    fn cq(&mut self, id: Id) -> &mut CompletionQueue {
        self.cqs.get_mut(&id).expect("a CQ outlives its C structure and all that completes on it")
    }

    pub(super) fn destroy_cq(&mut self, id: Id) {
        if let Some(channel) = self.cqs.remove(&id).and_then(|cq| cq.channel) {
            self.channels.entry(channel).and_modify(|mailbox| mailbox.discard(id));
        }
    }

    pub fn arm_cq(&mut self, id: Id) {
        self.cq(id).armed = true;
    }

    /// Takes the oldest entry. As on mlx5, only this frees the slots of a send queue.
    pub fn poll_cq(&mut self, id: Id) -> Result<Option<ibv_wc>> {
        let cq = self.cq(id);
        if cq.overrun {
            return Err(DeviceError::new(libc::EOVERFLOW, "poll a CQ", "it has overrun"));
        }
        let Some(entry) = cq.entries.pop_front() else { return Ok(None) };
        if let Some((qp, count)) = entry.retires {
            self.qps.entry(qp).and_modify(|qp| qp.sends.free_up_to(count));
        }
        Ok(Some(entry.wc))
    }

    /// Adds an entry. A full CQ is ruined by it, as on hardware.
    pub(super) fn add_entry(&mut self, id: Id, entry: Entry) {
        let cq = self.cq(id);
        if cq.entries.len() == cq.capacity {
            if !std::mem::replace(&mut cq.overrun, true) {
                self.events.raise(id, EventKind::CqError);
            }
            return;
        }
        cq.entries.push_back(entry);
        if let (true, Some(channel)) = (std::mem::take(&mut cq.armed), cq.channel) {
            self.channels.entry(channel).and_modify(|mailbox| mailbox.push(Some(id), ()));
        }
    }
}
