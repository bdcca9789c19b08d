//! A queue's objects one by one, for those who look into it. Nothing here is for a hot path.

use super::{QpId, QpKind, Queue};
use crate::device::{LocalKey, Purpose, SrqNumber};

/// How far a QP is from leaving its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// It takes sends.
    Active,
    /// It does not, and its drain has not begun.
    Failed,
    /// Its drain marker has yet to return.
    AwaitingMarker,
    /// It may still take SRQ buffers.
    AwaitingLastWqe,
    /// The CQ is being polled dry.
    Sweeping,
}

/// One QP.
#[derive(Clone, Copy, Debug)]
pub struct QpSurvey {
    /// How far it is from leaving.
    pub progress: Progress,
    /// Its sends that are reserved or outstanding.
    pub slots_in_use: usize,
    /// The most that may be.
    pub slots: usize,
}

/// One SRQ.
#[derive(Clone, Copy, Debug)]
pub struct SrqSurvey {
    /// The QPs that it is for.
    pub kind: QpKind,
    /// What XRC senders address it by.
    pub number: Option<SrqNumber>,
    /// Its buffers.
    pub buffers: usize,
    /// Those of them that are in it, or have a completion waiting.
    pub posted: usize,
}

impl Queue {
    /// `None` once it has been drained.
    pub fn survey_qp(&self, QpId(key): QpId) -> Option<QpSurvey> {
        self.senders.get(key).map(|sender| QpSurvey {
            progress: sender.phase.progress(),
            slots_in_use: sender.slots as usize,
            slots: sender.max_slots as usize,
        })
    }

    /// All its SRQs.
    pub fn survey_srqs(&self) -> impl Iterator<Item = SrqSurvey> {
        self.receivers.owners().map(|receiver| SrqSurvey {
            kind: receiver.srq.kind,
            number: receiver.srq.number(),
            buffers: receiver.pool.len() as usize,
            posted: receiver.posted(),
        })
    }

    /// The purpose, key and length of each registration of its pools.
    pub fn registrations(&self) -> impl Iterator<Item = (Purpose, LocalKey, usize)> {
        let receive_pools = self.receivers.owners().map(|receiver| &receiver.pool);
        [&self.send_pool].into_iter().chain(receive_pools).flat_map(|pool| pool.registrations())
    }
}
