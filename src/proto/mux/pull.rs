//! The receiving side of a rendezvous: READing the peer's slices piece by piece, and answering each
//! in order once no READ can touch it any more.

use std::collections::VecDeque;

use verbline_transport::block::WriteLease;
use verbline_transport::device::Remote;

use super::channel::{Receiving, Store};
use super::landing::Landing;
use super::send::put_signal;
use super::timers::Patience;
use super::{Key, Ledger, Mux, Sink, Violation};
use crate::wire::channel::{ChannelId, LEAST_SLICE_LEN, MAX_UNANSWERED_SLICES, Signal};

/// Other packets wait behind a connection's READs, so those are short and few.
pub(crate) const PIECE_LEN: usize = 256 << 10;
const MOST_READS: usize = 2;
const UNEXPECTED: Violation = "a slice that was not asked for";

/// Counts a connection's slices, from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SliceNumber(u64);

/// One READ.
pub(crate) struct Piece {
    pub sink: WriteLease,
    pub remote: Remote,
    /// For [`Mux::on_read`].
    pub slice: SliceNumber,
    /// To be held until the READ has ended.
    pub landing: Landing,
}

/// Why a READ was not posted.
pub(crate) enum Unread {
    NoRoom,
    /// Most often, no more memory can be pinned.
    Unable,
}

struct Slice {
    key: Key,
    number: SliceNumber,
    remote: Remote,
    /// Its place in the parcel.
    start: usize,
    len: usize,
    /// How much has been asked for, or needs no asking.
    posted: usize,
    reads: usize,
    failed: bool,
}

#[derive(Default)]
pub(super) struct Pulls {
    slices: VecDeque<Slice>,
    next: SliceNumber,
    pub patience: Patience,
    /// A READ has ended since the last check.
    pub brought_data: bool,
}

impl Pulls {
    pub fn is_empty(&self) -> bool {
        self.slices.is_empty()
    }

    fn reads(&self) -> usize {
        self.slices.iter().map(|slice| slice.reads).sum()
    }
}

impl Mux {
    fn receiving(&mut self, key: Key) -> Option<&mut Receiving> {
        self.table.find(key)?.pipe.as_mut()?.inlet.receiving.as_mut()
    }

    pub(super) fn on_slice(
        &mut self,
        id: ChannelId,
        remote: Remote,
        len: usize,
    ) -> Result<(), Violation> {
        if self.pulls.slices.len() >= MAX_UNANSWERED_SLICES {
            return Err("too many slices at once");
        }
        let (key, mut start) = (self.table.key(id), 0);
        if let Some(channel) = self.arriving(id)? {
            let parcel = channel.pipe().inlet.receiving.as_mut().ok_or(UNEXPECTED)?;
            start = parcel.next_slice.ok_or(UNEXPECTED)?;
            let unoffered = parcel.len - start;
            if !(unoffered.clamp(1, LEAST_SLICE_LEN)..=unoffered).contains(&len) {
                return Err("a slice that is too short or runs past its message");
            }
            parcel.next_slice = Some(start + len);
            parcel.offered += len;
        }
        let number = self.pulls.next;
        self.pulls.next.0 += 1;
        let slice = Slice { key, number, remote, start, len, posted: 0, reads: 0, failed: false };
        self.pulls.slices.push_back(slice);
        self.make_slices_ready();
        Ok(())
    }

    pub fn on_read(&mut self, number: SliceNumber, succeeded: bool) {
        if let Some(slice) = self.pulls.slices.iter_mut().find(|slice| slice.number == number) {
            slice.reads -= 1;
            slice.failed |= !succeeded;
            (self.pulls.patience.advanced, self.pulls.brought_data) = (true, true);
            self.make_slices_ready();
        }
    }

    /// `None` if the sink has no room.
    pub(super) fn read_slices(&mut self, sink: &mut impl Sink) -> Option<()> {
        for place in 0..self.pulls.slices.len() {
            let parcel = self.receiving(self.pulls.slices[place].key);
            let landing = parcel
                .filter(|parcel| !parcel.declined)
                .and_then(|parcel| parcel.bytes.as_ref().and_then(Store::landing).cloned());
            loop {
                let (reads, slice) = (self.pulls.reads(), &mut self.pulls.slices[place]);
                let Some(landing) = landing.clone().filter(|_| !slice.failed) else {
                    slice.posted = slice.len;
                    break;
                };
                let len = PIECE_LEN.min(slice.len - slice.posted);
                if len == 0 || reads >= MOST_READS {
                    break;
                }
                let (start, remote) =
                    (slice.start + slice.posted, slice.remote.at(slice.posted as u64));
                let outcome = landing.lease(start..start + len).map_or(Err(Unread::Unable), |to| {
                    sink.read(Piece { sink: to, remote, slice: slice.number, landing })
                });
                match outcome {
                    Ok(()) => (slice.posted, slice.reads) = (slice.posted + len, slice.reads + 1),
                    Err(Unread::NoRoom) => return None,
                    // The end of those unpins some memory.
                    Err(Unread::Unable) if reads > 0 => return Some(()),
                    Err(Unread::Unable) => slice.failed = true,
                }
            }
        }
        Some(())
    }

    /// `None` if the sink has no room.
    pub(super) fn answer_slices(
        &mut self,
        sink: &mut impl Sink,
        ledger: &mut Ledger,
    ) -> Option<()> {
        while let Some(&Slice { key, len, failed, .. }) =
            self.pulls.slices.front().filter(|slice| slice.posted == slice.len && slice.reads == 0)
        {
            let parcel = self.receiving(key);
            // Chunks resume where the first slice was declined, so later ones must be too.
            let taken = !failed && parcel.as_ref().is_some_and(|parcel| !parcel.declined);
            put_signal(sink, ChannelId::SLICES, &Signal::Answer { taken })?;
            if let Some(parcel) = parcel {
                parcel.offered -= len;
                parcel.missing -= if taken { len } else { 0 };
                parcel.declined |= !taken;
                *ledger.turnover(key.id()) += u64::from(taken && parcel.bytes.is_some());
            }
            self.traffic.bytes_received += if taken { len as u64 } else { 0 };
            self.pulls.slices.pop_front();
            self.pulls.patience.advanced = true;
        }
        Some(())
    }
}
