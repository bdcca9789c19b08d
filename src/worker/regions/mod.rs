//! Regions on a worker: granting them, and moving bytes to and from those of peers.

mod events;
mod grant;
mod holder;
mod owner;
mod progress;
#[cfg(all(test, feature = "sim"))]
mod tests;
mod wire;

use std::collections::BTreeSet;
use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::time::Instant;

pub use self::grant::Grant;
use self::grant::{Hold, Memory};
use self::holder::{Holder, Serial, revoked};
use self::owner::Owner;
use self::progress::Progress;
pub(super) use self::wire::PieceTag;
use self::wire::Wire;
use super::connection::Phase;
use super::link::{Link, Outlet};
use super::{ConnectionId, Worker};
use crate::proto::mux::{Key, Ledger, Notice};
use crate::wire::packet::Token;
use crate::wire::region::{LONGEST_NOTICE, MOST_GRANTS};
use crate::{Access, Batch, Descriptor, Error, ErrorKind, QpKind, Region, Stats};

/// The unfinished batches on one connection.
const MOST_BATCHES: usize = 1024;

/// Names a [`Batch`] to the worker that runs it. It is never given to another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BatchId(Token, Serial);

impl BatchId {
    /// The connection that it is on.
    pub fn connection(self) -> ConnectionId {
        ConnectionId(self.0)
    }
}

impl fmt::Debug for BatchId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BatchId({:x}/{})", self.0.bits(), self.1.0)
    }
}

/// What a worker has for regions, beside its connections.
#[derive(Default)]
pub(super) struct Batches {
    deadlines: BTreeSet<(Instant, BatchId)>,
    /// The callback had no room for the notice that it was given.
    notice_refused: bool,
}

/// A connection's grants and batches. It is made for the first of either.
#[derive(Default)]
pub(super) struct Regions {
    owner: Owner,
    holder: Holder,
    /// The worker will report the batches that have ended.
    announced: bool,
    /// Channels took all the room last time.
    pub goes_first: bool,
}

impl Regions {
    /// Whether credits or room on the queue may let it do more.
    #[inline(never)]
    pub fn needs_serving(&self) -> bool {
        self.owner.has_output() || self.holds_close()
    }

    /// Whether a peer that does nothing is stalling it. One that is `gagged` cannot answer.
    pub fn awaits_peer(&self, gagged: bool) -> bool {
        self.owner.has_output() || (self.holder.is_busy() && !gagged)
    }

    pub fn holds_close(&self) -> bool {
        !self.holder.running.is_empty()
    }

    #[inline(never)]
    pub fn pump(&mut self, connection: Token, link: &mut Link, outlet: &mut Outlet<'_>) {
        let wire = &mut Wire { link, outlet };
        self.owner.pump(wire);
        self.holder.pump(connection, wire);
    }

    /// Has the worker report the batches that have ended.
    #[inline(never)]
    pub fn announce(&mut self, connection: Token, ledger: &mut Ledger) {
        if !self.holder.ended.is_empty() && !std::mem::replace(&mut self.announced, true) {
            ledger.notices.push_back((Key::of_connection(connection), Notice::BatchesEnded));
        }
    }

    pub fn revoke_all(&mut self) {
        self.owner.grants = Default::default();
    }

    pub fn count(&self, stats: &mut Stats) {
        stats.grants += self.owner.grants.len();
        stats.batches += self.holder.batches();
        stats.abandoned_transfers += self.holder.abandoned();
    }
}

fn not_open() -> Error {
    Error::new(ErrorKind::Closed, "the connection is not up, or is closing; use one that is open")
}

impl Worker {
    /// Allocates `len` bytes of zeros. They serve every worker and connection of this node, and
    /// can outlive it.
    ///
    /// # Errors
    ///
    /// [`Exhausted`](ErrorKind::Exhausted) if there is not that much memory.
    pub fn region(&self, len: usize) -> Result<Region, Error> {
        Region::new(self.blocks(), len)
    }

    /// Lets the peer on one connection read or write a range of `region`. Send it the grant's
    /// [descriptor](Grant::descriptor).
    ///
    /// # Errors
    ///
    /// - As for [`Region::read`] or [`Region::write`].
    /// - [`Closed`](ErrorKind::Closed) before [`Event::Connected`](crate::Event::Connected), and
    ///   once the connection is closing.
    /// - [`Exhausted`](ErrorKind::Exhausted) if the connection has 4,096 grants. One that has been
    ///   revoked counts until the next poll.
    pub fn grant(
        &mut self,
        connection: ConnectionId,
        region: &Region,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Result<Grant, Error> {
        let (token, range) = (connection.0, region.resolve(range));
        let link = self.open_link(token)?;
        let (ends, len) = ([token, link.peer_token], range.len());
        let mut memory = Memory::lease(region, range, access)?;
        if link.kind != QpKind::Ud {
            memory = memory.expose(self.outlets.ports[link.port.0].queue.supplier());
        }
        let remote = memory.remote();
        let (hold, workers_hold) = Hold::pair(memory);
        let id = self.regions(token).and_then(|it| it.owner.grants.insert(workers_hold));
        let id = id.ok_or_else(|| {
            let message = format!("the connection has {MOST_GRANTS} grants; revoke some first");
            Error::new(ErrorKind::Exhausted, message)
        })?;
        let descriptor = Descriptor::new(ends, id, access, len, remote);
        Ok(Grant { hold, descriptor, connection: token, worker: Arc::downgrade(&self.inbox) })
    }

    /// Starts a batch, which ends in exactly one [`Event::Transferred`](crate::Event::Transferred).
    /// Its local ranges are in use until then. A [close](Self::close) waits for it.
    ///
    /// An entry fails there, with nothing posted, if its local range cannot be borrowed or its
    /// descriptor is too short, for the other direction, for another connection, or known to have
    /// been revoked.
    ///
    /// # Errors
    ///
    /// [`Closed`](ErrorKind::Closed) unless the connection is open, [`Full`](ErrorKind::Full) while
    /// it has 1,024 batches, and [`TooLarge`](ErrorKind::TooLarge) for a notice above 200 bytes.
    /// No event follows.
    pub fn transfer(&mut self, connection: ConnectionId, batch: Batch) -> Result<BatchId, Error> {
        let token = connection.0;
        let ends = [self.open_link(token)?.peer_token, token];
        if let Some(len) =
            batch.notice.as_ref().map(|it| it.len()).filter(|&it| it > LONGEST_NOTICE)
        {
            let message = format!("a notice of {len} bytes exceeds {LONGEST_NOTICE}; shorten it");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        let timeout = batch.timeout.unwrap_or(self.settings.call_timeout);
        let now = self.outlets.environment.now();
        let holder = &mut self.regions(token).ok_or_else(not_open)?.holder;
        if holder.batches() >= MOST_BATCHES {
            let message = format!("the connection has {MOST_BATCHES} batches; let some end first");
            return Err(Error::new(ErrorKind::Full, message));
        }
        let progress = Progress::new(batch, timeout, now, |entry| {
            entry.descriptor.check(ends, entry.access, entry.offset, entry.range.len())?;
            if holder.revoked.contains(entry.descriptor.grant()) { Err(revoked()) } else { Ok(()) }
        });
        let deadline = progress.deadline;
        let id = BatchId(token, holder.start(progress));
        if let Some(deadline) = deadline {
            self.batches.deadlines.insert((deadline, id));
            self.agenda.wake_at(deadline);
        }
        self.attend_regions(token);
        self.serve_due();
        Ok(id)
    }

    fn open_link(&self, token: Token) -> Result<&Link, Error> {
        let connection = self.connections.get(token);
        let open = connection.filter(|it| matches!(it.phase, Phase::Open) && it.takes_messages());
        open.and_then(|connection| connection.link.as_ref()).ok_or_else(not_open)
    }

    fn regions(&mut self, token: Token) -> Option<&mut Regions> {
        Some(self.connections.get_mut(token)?.regions.get_or_insert_default())
    }

    /// Call after a change, which may have ended a batch or left something to send.
    fn attend_regions(&mut self, token: Token) {
        let Some(connection) = self.connections.get_mut(token) else { return };
        if let Some(regions) = &mut connection.regions {
            regions.announce(token, &mut self.ledger);
            self.agenda.mark_due(connection);
        }
    }
}
