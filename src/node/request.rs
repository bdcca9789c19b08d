//! What a handler is given.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::command::{Command, Commands};
use super::shared::Shared;
use super::watched::Watched;
use super::{Operation, Peer};
use crate::wire::name::Name;
use crate::{CallId, Metadata};

/// Requests in hand may take this much beside one of the longest.
const LOAD_LIMIT: usize = 1 << 30;

/// A peer's call, or the opening of its stream.
#[derive(Debug)]
pub struct Request {
    pub(super) method: Name,
    pub(super) body: Bytes,
    pub(super) metadata: Metadata,
    pub(super) deadline: Option<Instant>,
    pub(super) peer: Peer,
}

impl Request {
    /// The method's name.
    pub fn method(&self) -> &str {
        &self.method
    }

    /// What the caller sent. A stream's is empty.
    pub fn body(&self) -> &Bytes {
        &self.body
    }

    /// The body, without a copy.
    pub fn into_body(self) -> Bytes {
        self.body
    }

    /// What came beside the body.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The caller, which can be [identified](Peer::info) and called back.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// How much longer the caller waits, if it has a limit. Pass it on to further calls.
    pub fn remaining(&self) -> Option<Duration> {
        Some(self.deadline?.saturating_duration_since(self.peer.node.environment.now()))
    }
}

/// The handlers that have begun and not let go. A cancelled call leaves its worker at once, so
/// without this a peer could pile up handlers that are slow to notice.
#[derive(Default)]
pub(super) struct Load {
    handlers: AtomicUsize,
    bytes: AtomicUsize,
}

/// One handler's part of the load.
pub(super) struct Share(Arc<Shared>, usize);

impl Share {
    pub fn take(shared: &Arc<Shared>, len: usize) -> Option<Self> {
        let Shared { load, settings, commands, .. } = &**shared;
        let handlers = load.handlers.fetch_add(1, Ordering::Relaxed);
        let bytes = load.bytes.fetch_add(len, Ordering::Relaxed);
        let fits = handlers < settings.max_calls.saturating_mul(commands.len())
            && bytes < settings.max_message_len.saturating_add(LOAD_LIMIT);
        Some(Self(Arc::clone(shared), len)).filter(|_| fits)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.load.handlers.fetch_sub(1, Ordering::Relaxed);
        self.0.load.bytes.fetch_sub(self.1, Ordering::Relaxed);
    }
}

/// The means to answer one call, from any thread and at any time. Dropping it fails the call.
#[must_use = "dropping it fails the call"]
pub struct Responder {
    pub(super) call: CallId,
    pub(super) commands: Arc<Commands>,
    pub(super) cancelled: Arc<Watched<bool>>,
    /// `None` once it has answered.
    pub(super) share: Option<Share>,
}

impl Responder {
    /// Sends the reply, unless the call has been cancelled. It never blocks.
    pub fn reply(mut self, reply: impl Into<Bytes>) {
        self.answer(Ok(reply.into()));
    }

    /// Fails the call. The caller's error is of the kind [`Remote`](crate::ErrorKind::Remote),
    /// and has the first 4 KiB of `reason`.
    pub fn reject(mut self, reason: impl fmt::Display) {
        self.answer(Err(reason.to_string()));
    }

    /// Whether the caller has given up or is gone, or the time has run out.
    pub fn is_cancelled(&self) -> bool {
        *self.cancelled.lock()
    }

    /// Waits until the call [is cancelled](Self::is_cancelled).
    pub fn cancelled(&self) -> Operation<impl Future<Output = ()> + Send + '_> {
        let home = self.share.as_ref().map(|share| share.0.home).unwrap_or_default();
        Operation::infallible(home, self.cancelled.until(|cancelled| cancelled.then_some(())))
    }

    pub(super) fn answer(&mut self, answer: Result<Bytes, String>) {
        if self.share.take().is_some() {
            self.commands.push(Command::Answer(self.call, answer));
        }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if self.share.as_ref().is_some_and(|share| !share.0.is_inherited()) {
            let reason = if std::thread::panicking() { PANICKED } else { DROPPED };
            self.answer(Err(reason.into()));
        }
    }
}

/// A panic's message may hold anything, so it stays on this side.
pub(super) const PANICKED: &str = "it panicked";
pub(super) const DROPPED: &str = "it was dropped before it had answered";

impl fmt::Debug for Responder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Responder").field("call", &self.call).finish_non_exhaustive()
    }
}
