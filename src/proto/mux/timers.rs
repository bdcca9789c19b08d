//! Deadlines, and channels that have stalled.

use std::time::{Duration, Instant};

use super::channel::{Inlet, Pipe};
use super::{Ledger, Mux};
use crate::proto::earlier;
use crate::wire::channel::{EAGER_LEN, Status, Timeout};
use crate::{Error, ErrorKind, Lag};

/// How long the slices in one direction have gone without progress.
#[derive(Default)]
pub(super) struct Patience {
    pub advanced: bool,
    stalled_for: Duration,
}

impl Patience {
    fn check(&mut self, waits: bool, interval: Duration) -> Duration {
        let stalled = waits & !std::mem::take(&mut self.advanced);
        self.stalled_for = if stalled { self.stalled_for + interval } else { Duration::ZERO };
        self.stalled_for
    }
}

impl Mux {
    /// Has the next [`stamp`](Self::stamp) start a channel's timeout. False if it has ended.
    #[inline(always)]
    pub fn start_timeout(&mut self, key: super::Key) -> bool {
        let open = self.table.find(key).is_some();
        if open {
            self.unstamped.push(key.id());
        }
        open
    }

    /// Starts the timeouts of new channels, and returns when the next may end. Doing this after
    /// their requests have left keeps the clock off their path, and can only make them longer.
    #[inline]
    pub fn stamp(&mut self, now: Instant) -> Option<Instant> {
        // Neighbours mostly have the same timeout.
        let (mut timeout, mut deadline) = (Timeout::NONE, None);
        for &id in &self.unstamped {
            let channel = self.table.get_mut(id).filter(|channel| channel.deadline.is_none());
            let Some(channel) = channel else { continue };
            if channel.timeout != timeout {
                timeout = channel.timeout;
                deadline = timeout.get().and_then(|timeout| now.checked_add(timeout));
                self.earliest = earlier(self.earliest, deadline);
            }
            channel.deadline = deadline;
        }
        self.unstamped.clear();
        self.earliest
    }

    /// Ends what is past its deadline, and returns when the next may be.
    pub fn expire(&mut self, now: Instant, ledger: &mut Ledger) -> Option<Instant> {
        if self.earliest.take_if(|earliest| *earliest <= now).is_none() {
            return self.earliest;
        }
        for id in self.table.ids() {
            let Some(channel) = self.table.get(id) else { continue };
            if channel.deadline.is_none_or(|deadline| deadline > now) {
                self.earliest = earlier(self.earliest, channel.deadline);
                continue;
            }
            let error = Error::timed_out(channel.timeout.get().unwrap_or_default());
            self.abort(id, Status::TimedOut, Some(error), ledger);
        }
        self.earliest
    }

    /// Like [`check_stalls`](Self::check_stalls), and to be called before it. A slice cannot be
    /// taken back, so one that has stalled is an error for the whole connection.
    pub fn check_slices(&mut self, interval: Duration, limit: Duration) -> Result<bool, Error> {
        if std::mem::take(&mut self.pulls.brought_data) {
            // Parcels take turns, so the progress of one is that of all.
            for id in self.table.ids() {
                if let Some(pipe) = self.table.get_mut(id).and_then(|each| each.pipe.as_mut()) {
                    pipe.advanced |=
                        pipe.inlet.receiving.as_ref().is_some_and(|it| it.next_slice.is_some());
                }
            }
        }
        let offers = self.offers.patience.check(!self.offers.unanswered.is_empty(), interval);
        if offers.max(self.pulls.patience.check(!self.pulls.is_empty(), interval)) > limit {
            let message = format!(
                "a long transfer has made no progress for {limit:?}; poll the peer's worker, or raise `stall_timeout`"
            );
            return Err(Error::new(ErrorKind::Stalled, message));
        }
        Ok(self.has_slices())
    }

    /// Ends the channels that have waited `limit` for the peer, given that the last check was
    /// `interval` ago. Returns whether any still waits.
    pub fn check_stalls(
        &mut self,
        interval: Duration,
        limit: Duration,
        ledger: &mut Ledger,
    ) -> bool {
        let (mut any, parcels_advanced) = (false, std::mem::take(&mut self.parcels_advanced));
        for id in self.table.ids() {
            let Some(pipe) = self.table.get_mut(id).and_then(|each| each.pipe.as_mut()) else {
                continue;
            };
            let unfinished = is_unfinished(&pipe.inlet);
            pipe.advanced |= unfinished && parcels_advanced;
            let waits = unfinished || awaits_peer(pipe, self.limits.peer_window);
            let stalled = waits & !std::mem::take(&mut pipe.advanced);
            pipe.stalled_for = if stalled { pipe.stalled_for + interval } else { Duration::ZERO };
            let queued = pipe.inlet.awaits_budget();
            any |= waits | queued;
            if pipe.stalled_for <= limit {
                // The sender would otherwise take a queue that moves for a stall.
                let turnover = *ledger.turnover(id);
                if queued && std::mem::replace(&mut pipe.inlet.turnover_seen, turnover) != turnover
                {
                    pipe.inlet.owes_alive = true;
                    self.make_ready(id);
                }
                continue;
            }
            pipe.stalled_for = Duration::ZERO;
            if pipe.outlet.feed.is_some() {
                self.evict(id, ledger);
            } else {
                let message = format!(
                    "the peer has taken or sent none of it for {limit:?}; see that it reads, or raise `stall_timeout`"
                );
                self.abort(
                    id,
                    Status::Stalled,
                    Some(Error::new(ErrorKind::Stalled, message)),
                    ledger,
                );
            }
        }
        any
    }
}

/// Whether the peer has begun a request or a short parcel, and needs no leave to go on.
fn is_unfinished(inlet: &Inlet) -> bool {
    match &inlet.receiving {
        Some(parcel) => parcel.len <= EAGER_LEN && parcel.bytes.is_some(),
        None => inlet.heading.is_some(),
    }
}

/// What waits only for its turn, or for room on the link, is left to the connection's own check.
fn awaits_peer(Pipe { outlet, inlet, .. }: &Pipe, window: usize) -> bool {
    let blocked = match &outlet.sending {
        Some(sending) => sending.awaits_leave,
        None => outlet.uncredited >= window,
    };
    if let Some(feed) = &outlet.feed {
        // Any other subscriber holds nobody up.
        return blocked && feed.queue.lag == Lag::Wait && feed.lagging;
    }
    let needs_credit = outlet.queue.front().is_some_and(|next| next.item_len().is_some());
    (blocked && (needs_credit || outlet.sending.is_some()))
        || (outlet.awaits_end && outlet.is_empty())
        || (inlet.claim.is_some() && inlet.receiving.as_ref().is_some_and(|it| it.bytes.is_some()))
}
