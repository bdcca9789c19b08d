//! Sockets that have come through a listener but not yet said hello.
//!
//! Anyone can get this far, so each costs one descriptor, for a short time.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};

use super::timer::Timer;
use crate::device::DeviceError;

/// A dialler says hello by its next poll, so this is how long its worker may be away.
pub(super) const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPTS_PER_CALL: usize = 64;
const RETRY_ACCEPT_AFTER: Duration = Duration::from_millis(100);

/// Its keys in the port's epoll set are this and all above.
pub(super) const FIRST_KEY: u64 = 1 << 32;
const LISTENERS: u64 = FIRST_KEY;
const TIMER: u64 = FIRST_KEY + 1;

/// An accepted socket of one kind of link.
pub(super) trait Visitor: Sized {
    type Listener;
    /// Those that have it in common are counted together.
    type Origin: Ord;
    /// Beyond this the origin that has the most loses its oldest, so that idle strangers cannot
    /// keep a real peer out.
    const MOST_WAITING: usize;
    /// For a failure's message.
    const ACCEPTING: &str;

    fn accept(listener: &Self::Listener) -> io::Result<Self>;

    fn socket(&self) -> BorrowedFd<'_>;

    fn origin(&self) -> Self::Origin;
}

/// Reads what a visitor has said, and gives it back if there is more to wait for.
pub(super) trait Hear<V>: FnMut(V) -> Option<V> {}

impl<V, F: FnMut(V) -> Option<V>> Hear<V> for F {}

#[derive(Debug)]
pub(super) struct Lobby<V> {
    epoll: Arc<OwnedFd>,
    timer: Timer,
    /// Oldest first, each with its deadline.
    waiting: BTreeMap<u64, (V, Instant)>,
    last_key: u64,
    /// When to accept again, if sockets may be waiting that no new edge will announce.
    retry_at: Option<Instant>,
    /// The last accept failed, and that has been reported.
    failing: bool,
}

impl<V: Visitor> Lobby<V> {
    pub fn new(epoll: Arc<OwnedFd>) -> io::Result<Self> {
        let timer = Timer::new(&epoll, TIMER)?;
        let (waiting, retry_at, failing) = Default::default();
        Ok(Self { epoll, timer, waiting, last_key: TIMER, retry_at, failing })
    }

    pub fn watch(&self, listener: impl AsFd) -> io::Result<()> {
        // Edge-triggered, or running out of descriptors would make the reader of events spin.
        let on_arrival = EventFlags::IN | EventFlags::ET;
        Ok(epoll::add(&self.epoll, listener, EventData::new_u64(LISTENERS), on_arrival)?)
    }

    /// Acts on one ready key.
    pub fn serve(
        &mut self,
        key: u64,
        now: Instant,
        listeners: &[&V::Listener],
        mut hear: impl Hear<V>,
    ) {
        if let Some((visitor, deadline)) = self.take(key) {
            self.keep(key, hear(visitor), deadline);
        }
        if key == LISTENERS || self.retry_at.is_some_and(|due| due <= now) {
            let retries =
                listeners.iter().filter_map(|each| self.accept_from(each, now, &mut hear));
            self.retry_at = retries.min();
        }
        while let Some((&oldest, (_, deadline))) = self.waiting.first_key_value()
            && *deadline <= now
        {
            self.take(oldest);
        }
        let oldest = self.waiting.values().next().map(|(_, deadline)| *deadline);
        let due = oldest.into_iter().chain(self.retry_at).min();
        self.timer.set(due.map(|due| due.saturating_duration_since(now)));
    }

    /// Returns when to come back, unless none is left.
    fn accept_from(
        &mut self,
        listener: &V::Listener,
        now: Instant,
        hear: &mut impl Hear<V>,
    ) -> Option<Instant> {
        use io::ErrorKind::{ConnectionAborted, PermissionDenied, WouldBlock};
        for _ in 0..ACCEPTS_PER_CALL {
            match V::accept(listener) {
                Ok(visitor) => {
                    (self.last_key, self.failing) = (self.last_key + 1, false);
                    self.keep(self.last_key, hear(visitor), now + HELLO_TIMEOUT);
                }
                Err(error) if error.kind() == WouldBlock => return None,
                Err(error) if matches!(error.kind(), ConnectionAborted | PermissionDenied) => {}
                Err(error) => {
                    if !std::mem::replace(&mut self.failing, true) {
                        tracing::warn!("{}", DeviceError::os(V::ACCEPTING, error));
                    }
                    return Some(now + RETRY_ACCEPT_AFTER);
                }
            }
        }
        Some(now)
    }

    fn keep(&mut self, key: u64, visitor: Option<V>, deadline: Instant) {
        let Some(visitor) = visitor else { return };
        let data = EventData::new_u64(key);
        if epoll::add(&self.epoll, visitor.socket(), data, EventFlags::IN).is_ok() {
            self.waiting.insert(key, (visitor, deadline));
        }
        if self.waiting.len() > V::MOST_WAITING {
            self.make_way();
        }
    }

    fn make_way(&mut self) {
        let mut holdings = BTreeMap::new();
        for (&key, (visitor, _)) in &self.waiting {
            holdings.entry(visitor.origin()).or_insert((0, Reverse(key))).0 += 1;
        }
        if let Some((_, Reverse(oldest))) = holdings.into_values().max() {
            self.take(oldest);
        }
    }

    fn take(&mut self, key: u64) -> Option<(V, Instant)> {
        let waiting = self.waiting.remove(&key)?;
        let _ = epoll::delete(&self.epoll, waiting.0.socket());
        Some(waiting)
    }
}
