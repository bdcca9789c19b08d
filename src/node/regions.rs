//! Regions on a `Node`: its handles ask the reactor that has the connection.

use std::collections::VecDeque;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use bytes::Bytes;

use super::command::{Answer, Work};
use super::peer::Route;
use super::shared::{Handle, Shared};
use super::{Node, Operation, Peer};
use crate::{Access, Batch, BatchError, Error, ErrorKind, Grant, Outcome, Region};

const MOST_UNREAD_NOTICES: usize = 16_384;

pub(super) enum RegionWork {
    Grant { region: Region, range: Range<usize>, access: Access, promise: Promise<Grant> },
    Transfer { batch: Batch, promise: Promise<Result<(), BatchError>> },
}

impl RegionWork {
    pub fn fail(self, error: Error) {
        match self {
            Self::Grant { promise, .. } => promise.keep(Err(error)),
            Self::Transfer { promise, .. } => promise.keep(Err(error)),
        }
    }
}

/// An answer that is given even if its reactor ends first.
pub(super) struct Promise<T>(Option<Answer<T>>);

impl<T> Promise<T> {
    pub fn keep(mut self, result: Result<T, Error>) {
        self.give(|| result);
    }

    fn give(&mut self, result: impl FnOnce() -> Result<T, Error>) {
        if let Some(answer) = self.0.take() {
            answer.update(|answer| *answer = Some(result()));
        }
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        self.give(|| Err(Error::shut_down().with_outcome(Outcome::Unknown)));
    }
}

/// A peer's word that all of one of its [batches](Batch::notice) has been read or written.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Notice {
    /// Its sender.
    pub peer: Peer,
    /// What was given to [`Batch::notice`].
    pub payload: Bytes,
}

#[derive(Default)]
pub(super) struct Notices {
    unread: VecDeque<(Arc<Route>, Bytes)>,
    pub closed: bool,
}

impl Notices {
    /// Returns false if there is no room.
    pub fn push(&mut self, route: &Arc<Route>, payload: &[u8]) -> bool {
        let has_room = self.unread.len() < MOST_UNREAD_NOTICES;
        if has_room {
            self.unread.push_back((Arc::clone(route), Bytes::copy_from_slice(payload)));
        }
        has_room
    }

    fn take(&mut self, shared: &Arc<Shared>) -> Option<Result<Notice, Error>> {
        let Some((route, payload)) = self.unread.pop_front() else {
            return self.closed.then(|| Err(Error::shut_down()));
        };
        Some(Ok(Notice { peer: Peer { node: Handle::guest(shared), route }, payload }))
    }
}

impl Node {
    /// Allocates `len` bytes of zeros. They serve every peer of this node, and can outlive it.
    ///
    /// # Errors
    ///
    /// [`Exhausted`](ErrorKind::Exhausted) if there is not that much memory.
    pub fn region(&self, len: usize) -> Result<Region, Error> {
        Region::new(&self.0.blocks, len)
    }

    /// The next notice from any peer. While 16,384 are unread, a batch that brings another fails
    /// as [`Overloaded`](ErrorKind::Overloaded).
    ///
    /// # Errors
    ///
    /// [`Closed`](ErrorKind::Closed) once the node has been shut down and none is left.
    pub fn notice(&self) -> Operation<impl Future<Output = Result<Notice, Error>> + Send + '_> {
        Operation::new(&self.0, self.0.notices.until(|notices| notices.take(&self.0.shared)))
    }

    /// What [`notice`](Self::notice) would give at once, or `None` if it would wait.
    pub fn try_notice(&self) -> Option<Result<Notice, Error>> {
        self.0.notices.lock().take(&self.0.shared)
    }
}

impl Peer {
    /// Lets this peer read or write a range of `region`, dialling first if need be. The grant ends
    /// with the connection, and is not made again on the next.
    ///
    /// If this is dropped before it is ready, the range may be in use until the reactor notices.
    ///
    /// # Errors
    ///
    /// Why the dial failed, or as for [`Worker::grant`](crate::Worker::grant).
    pub fn grant<R: RangeBounds<usize>>(
        &self,
        region: &Region,
        range: R,
        access: Access,
    ) -> Operation<impl Future<Output = Result<Grant, Error>> + Send + use<'_, R>> {
        let (region, range) = (region.clone(), region.resolve(range));
        Operation::new(
            &self.node,
            self.ask(move |promise| RegionWork::Grant { region, range, access, promise }),
        )
    }

    /// Runs a batch, whose descriptors this peer must have granted on its present connection.
    ///
    /// Once this has been polled, dropping it does not stop the batch, whose local ranges stay in
    /// use until it ends or times out.
    ///
    /// # Errors
    ///
    /// If any entry or the notice fails. [`Worker::transfer`](crate::Worker::transfer) has the
    /// reasons, and what it refuses fails every entry here.
    pub fn transfer(
        &self,
        batch: Batch,
    ) -> Operation<impl Future<Output = Result<(), BatchError>> + Send + '_> {
        let count = batch.entries.len();
        Operation::batch(&self.node, count, async move {
            let answer = if self.is_connected() {
                self.ask(|promise| RegionWork::Transfer { batch, promise }).await
            } else {
                let message = "the peer is not connected, so it has no grants; ask it for new ones";
                Err(Error::new(ErrorKind::Closed, message))
            };
            answer.unwrap_or_else(|error| Err(fail_whole_batch(error, count)))
        })
    }

    async fn ask<T>(&self, work: impl FnOnce(Promise<T>) -> RegionWork) -> Result<T, Error> {
        let answer = Answer::default();
        let work = work(Promise(Some(Arc::clone(&answer))));
        let timeout = match &work {
            RegionWork::Transfer { batch, .. } => batch.timeout,
            RegionWork::Grant { .. } => None,
        };
        self.start(self.route.commands.ticket(), timeout, false, Work::Region(Box::new(work)));
        answer.until(Option::take).await
    }
}

pub(super) fn fail_whole_batch(first: Error, entries: usize) -> BatchError {
    BatchError { entries: vec![Err(first.clone()); entries], first }
}
