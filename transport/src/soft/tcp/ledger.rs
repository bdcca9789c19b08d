//! The packets that a stream has sent, from their sending until the engine has their verdicts.
//!
//! A rewind takes effect only when the engine is told of it. Until then packets go out in the old
//! round, which the receiver discards, so none can overtake the one that will be tried again.

use std::collections::VecDeque;

use super::wire::Corrupt;
use crate::soft::link::{Slot, Tag, Verdict};

/// These also bound the copies that an engine keeps for an XRC receiver that does not answer.
pub(super) const MAX_UNANSWERED_BYTES: usize = 4 << 20;
pub(super) const MAX_UNANSWERED: usize = 4096;

struct Entry {
    /// `None` once withdrawn. The entry stays because its verdict may still rewind the stream.
    tag: Option<Tag>,
    len: u32,
    verdict: Verdict,
}

#[derive(Default)]
pub(super) struct Ledger {
    entries: VecDeque<Entry>,
    bytes: usize,
    /// How many of the entries have their verdict.
    answered: usize,
    /// The last of those rewinds.
    rewound: bool,
    pub round: bool,
}

impl Ledger {
    #[inline]
    pub fn has_room(&self) -> bool {
        self.entries.len() < MAX_UNANSWERED && self.bytes < MAX_UNANSWERED_BYTES
    }

    #[inline]
    pub fn record(&mut self, tag: Option<Tag>, len: u32) {
        self.bytes += len as usize;
        self.entries.push_back(Entry { tag, len, verdict: Verdict::Delivered });
    }

    pub fn withdraw(&mut self, qp: Slot) {
        for entry in &mut self.entries {
            entry.tag.take_if(|tag| tag.qp == qp);
        }
    }

    #[inline]
    pub fn note_receipt(
        &mut self,
        delivered: u32,
        refusal: Option<Verdict>,
    ) -> Result<(), Corrupt> {
        let count = u64::from(delivered) + u64::from(refusal.is_some());
        if self.rewound || count > (self.entries.len() - self.answered) as u64 {
            return Err(Corrupt);
        }
        self.answered += count as usize;
        if let Some(verdict) = refusal {
            self.entries[self.answered - 1].verdict = verdict;
            self.rewound = verdict.rewinds();
        }
        Ok(())
    }

    #[inline]
    pub fn has_verdicts(&self) -> bool {
        self.answered > 0
    }

    #[inline]
    pub fn settle(&mut self, verdicts: &mut Vec<(Tag, Verdict)>) {
        for entry in self.entries.drain(..std::mem::take(&mut self.answered)) {
            self.bytes -= entry.len as usize;
            verdicts.extend(entry.tag.map(|tag| (tag, entry.verdict)));
        }
        if std::mem::take(&mut self.rewound) {
            self.round = !self.round;
            self.abandon(Verdict::Skipped, verdicts);
        }
    }

    /// Gives one verdict to all that [`settle`](Self::settle) has left.
    #[cold]
    pub fn abandon(&mut self, verdict: Verdict, verdicts: &mut Vec<(Tag, Verdict)>) {
        verdicts.extend(self.entries.drain(..).filter_map(|entry| Some((entry.tag?, verdict))));
        self.bytes = 0;
    }
}
