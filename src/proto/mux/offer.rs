//! The sending side of a rendezvous: exposing parcels slice by slice, for the peer to READ.
//!
//! Slices belong to the connection, not to their channels. A READ that finds its key gone fails the
//! QP, so an exposure stays until it is answered, whatever has become of its channel.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};
use verbline_transport::device::Remote;

use super::channel::Sending;
use super::send::put_signal;
use super::timers::Patience;
use super::{Key, Mux, Sink, Violation};
use crate::wire::channel::{ChannelId, LEAST_SLICE_LEN, MAX_UNANSWERED_SLICES, Signal};

/// Registering this much is brief, and two fit what a locked-memory limit of 8 MiB leaves.
const SLICE_LEN: usize = 1 << 20;

/// Bytes that the peer can READ until this is dropped.
pub(crate) struct Exposed {
    pub remote: Remote,
    pub len: usize,
    pub _registration: Box<dyn Send>,
}

#[derive(Default)]
pub(super) struct Offers {
    /// The channels with bytes still to offer, which take turns.
    pub waiting: VecDeque<Key>,
    /// In the order that they will be answered.
    pub unanswered: VecDeque<(Key, Exposed)>,
    pub patience: Patience,
}

impl Mux {
    fn sending(&mut self, key: Key) -> Option<&mut Sending> {
        self.table.find(key)?.pipe.as_mut()?.outlet.sending.as_mut()
    }

    pub(super) fn on_pull(&mut self, key: Key) {
        if let Some(sending) = self.sending(key).filter(|sending| sending.awaits_leave) {
            (sending.awaits_leave, sending.pulled) = (false, true);
            self.offers.waiting.push_back(key);
            self.make_slices_ready();
        }
    }

    /// `None` if the sink has no room.
    pub(super) fn offer_slices(&mut self, sink: &mut impl Sink) -> Option<()> {
        while self.offers.unanswered.len() < MAX_UNANSWERED_SLICES
            && let Some(&key) = self.offers.waiting.front()
        {
            let alone = self.offers.unanswered.is_empty();
            let Some(sending) = self.sending(key) else {
                self.offers.waiting.pop_front();
                continue;
            };
            // Before the registration, which costs too much to make in vain.
            sink.make_room(ChannelId::SLICES.head().len() + Signal::MAX_SLICE_SIGNAL_LEN)?;
            let unoffered = sending.rest.slice(sending.offered..);
            let least = if alone { LEAST_SLICE_LEN } else { SLICE_LEN };
            match expose_start(&unoffered, least, sink) {
                Some(exposed) => {
                    let slice = Signal::Slice { remote: exposed.remote, len: exposed.len as u32 };
                    put_signal(sink, key.id(), &slice)?;
                    sending.offered += exposed.len;
                    self.offers.waiting.pop_front();
                    self.offers.waiting.extend((exposed.len < unoffered.len()).then_some(key));
                    self.offers.unanswered.push_back((key, exposed));
                }
                None if alone => self.stop_offering(key),
                // The next answer unpins some memory.
                None => break,
            }
        }
        Some(())
    }

    /// What is left goes in chunks, once its slices are answered. If nothing is, an empty one ends
    /// the parcel.
    fn stop_offering(&mut self, key: Key) {
        self.sending(key).into_iter().for_each(|sending| sending.pulled = false);
        self.offers.waiting.retain(|&other| other != key);
        self.make_ready(key.id());
    }

    pub(super) fn on_answer(&mut self, taken: bool) -> Result<(), Violation> {
        let (key, Exposed { len, .. }) =
            self.offers.unanswered.pop_front().ok_or("an answer to no slice")?;
        self.offers.patience.advanced = true;
        self.traffic.bytes_sent += if taken { len as u64 } else { 0 };
        if let Some(sending) = self.sending(key) {
            sending.offered -= len;
            sending.rest.advance(if taken { len } else { 0 });
            if !(taken && sending.pulled) || sending.rest.is_empty() {
                self.stop_offering(key);
            }
        }
        if !self.offers.waiting.is_empty() {
            self.make_slices_ready();
        }
        Ok(())
    }

    pub fn exposed_bytes(&self) -> usize {
        self.offers.unanswered.iter().map(|(_, exposed)| exposed.len).sum()
    }

    /// For the end of the connection, after which no answer can come.
    pub fn take_exposed(&mut self) -> impl Iterator<Item = Exposed> {
        self.offers.unanswered.drain(..).map(|(_, exposed)| exposed)
    }
}

/// Exposes a slice's worth of `bytes`, or as little as `least` if no more can be pinned.
fn expose_start(bytes: &Bytes, least: usize, sink: &mut impl Sink) -> Option<Exposed> {
    let halves = std::iter::successors(Some(SLICE_LEN), |len| Some(len / 2));
    let mut lens = halves.take_while(|&len| len >= least);
    lens.find_map(|len| sink.expose(bytes.slice(..len.min(bytes.len()))))
}
