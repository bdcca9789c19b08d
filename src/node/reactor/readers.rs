//! Telling peers that a reader which they wait for is still reading.
//!
//! A pause lasts until half the queue has been read, and a peer that has finished may wait for the
//! stream's end. Either can take a slow reader longer than the peer's stall timeout, which a sign of
//! life restarts.

use std::time::Duration;

use super::{Core, Timer};
use crate::Worker;

const LONGEST_INTERVAL: Duration = Duration::from_secs(1);

impl Core {
    /// Call when something has been paused, or a peer has finished.
    pub(super) fn watch_readers(&mut self) {
        if !std::mem::replace(&mut self.watching_readers, true) {
            let interval = LONGEST_INTERVAL.min(self.shared.settings.stall_timeout / 4);
            self.timers.insert((self.now() + interval, Timer::Readers));
        }
    }

    pub(super) fn vouch_for_readers(&mut self, worker: &mut Worker) {
        let mut any_awaited = false;
        let mut is_reading = |awaited: bool, read: &mut bool| {
            any_awaited |= awaited;
            std::mem::take(read) && awaited
        };
        for (&id, stream) in &self.streams {
            let state = &mut *stream.pipe.state.lock();
            if is_reading(state.paused || state.has_unread_tail(), &mut state.read) {
                worker.vouch_for_stream(id);
            }
        }
        for (&id, feed) in &self.subscriptions {
            let state = &mut *feed.state.lock();
            if is_reading(state.paused, &mut state.read) {
                worker.pause_subscription(id, true);
            }
        }
        let inbox = self.shared.inbox.lock();
        let read = std::mem::replace(&mut self.messages_taken, inbox.taken) != inbox.taken;
        for connection in inbox.paused_on(self.index) {
            if is_reading(true, &mut { read }) {
                worker.pause_messages(connection, true);
            }
        }
        drop(inbox);
        self.watching_readers = false;
        if any_awaited {
            self.watch_readers();
        }
    }
}
