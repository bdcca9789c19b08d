//! The connections that need a worker's attention, so that a poll never scans the idle ones.
//!
//! A connection is on each list at most once. An entry may outlive its connection, and is then
//! passed over.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::connection::Connection;
use crate::environment::Environment;
use crate::proto::mux::Key;
use crate::wire::packet::Token;

#[derive(Default)]
pub(super) struct Agenda {
    /// They have something to send at the next poll or flush.
    pub due: VecDeque<Token>,
    /// They wait for room on their queue.
    pub blocked: VecDeque<Token>,
    /// They have room again for a message that was refused.
    pub writable: VecDeque<Token>,
    /// They have been busy since the last idle check, or wait for their peer.
    pub watched: VecDeque<Token>,
    /// They have a UD timer running.
    pub timed: VecDeque<Token>,
    /// They have calls or streams with deadlines, none of which is before `next_deadline`.
    pub deadlined: VecDeque<Token>,
    pub next_deadline: Option<Instant>,
    /// The last call that left at once, until its timeout has been started.
    pub lone_call: Option<Key>,
    pub ending: VecDeque<Token>,
    pub next_idle_check: Option<Instant>,
    /// No timer of any kind is due before this.
    pub next_timer: Option<Instant>,
}

impl Agenda {
    /// Makes every list long enough for all connections, so that none allocates later.
    pub fn reserve(&mut self, connections: usize) {
        let Self { due, blocked, writable, watched, timed, deadlined, .. } = self;
        for list in [due, blocked, writable, watched, timed, deadlined] {
            list.reserve(connections.saturating_sub(list.len()));
        }
    }

    #[inline]
    pub fn mark_due(&mut self, connection: &mut Connection) {
        if !std::mem::replace(&mut connection.listed.due, true) {
            self.due.push_back(connection.token);
        }
    }

    /// Call after any traffic on a connection, so that its timers run.
    #[inline(always)]
    pub fn follow(
        &mut self,
        connection: &mut Connection,
        environment: &dyn Environment,
        idle_after: Duration,
    ) {
        if !connection.listed.watched {
            self.watch(connection, environment, idle_after);
        }
        let reliable = connection.link.as_ref().and_then(|link| link.reliable.as_ref());
        if reliable.is_some_and(|reliable| reliable.has_new_deadline()) {
            self.time(connection);
        }
    }

    #[inline(never)]
    fn time(&mut self, connection: &mut Connection) {
        let reliable = connection.link.as_mut().and_then(|link| link.reliable.as_mut());
        if let Some(deadline) = reliable.and_then(|reliable| reliable.take_deadline()) {
            if !std::mem::replace(&mut connection.listed.timed, true) {
                self.timed.push_back(connection.token);
            }
            self.wake_at(deadline);
        }
    }

    /// Starts the timeouts of a connection's new channels.
    #[inline]
    pub fn stamp(&mut self, connection: &mut Connection, now: Instant) {
        if let Some(deadline) = connection.mux.as_mut().and_then(|mux| mux.stamp(now)) {
            self.expect_deadline(connection, deadline);
        }
    }

    #[inline]
    pub fn expect_deadline(&mut self, connection: &mut Connection, deadline: Instant) {
        if !std::mem::replace(&mut connection.listed.deadlined, true) {
            self.deadlined.push_back(connection.token);
        }
        if self.next_deadline.is_none_or(|next| deadline < next) {
            self.next_deadline = Some(deadline);
            self.wake_at(deadline);
        }
    }

    #[cold]
    fn watch(
        &mut self,
        connection: &mut Connection,
        environment: &dyn Environment,
        idle_after: Duration,
    ) {
        connection.listed.watched = true;
        self.watched.push_back(connection.token);
        let check = *self.next_idle_check.get_or_insert_with(|| environment.now() + idle_after);
        self.wake_at(check);
    }

    #[inline]
    pub fn wake_at(&mut self, deadline: Instant) {
        if self.next_timer.is_none_or(|next| deadline < next) {
            self.next_timer = Some(deadline);
        }
    }
}
