//! Filling subscriptions' queues, and making them again after their connections end.

use std::sync::Arc;
use std::time::Duration;

use super::{Core, Timer};
use crate::node::Update;
use crate::node::command::{Job, Ticket, Work};
use crate::node::feed::{Feed, FeedState};
use crate::{ConnectionId, Error, ErrorKind, SendError, SubscribeOptions, SubscriptionId, Worker};

/// So that a publisher that ends each subscription as soon as it has confirmed it causes no spin.
const FIRST_RETRY_AFTER: Duration = Duration::from_millis(2);
/// A publisher that is connected, yet did not confirm, is not asked again at once.
const RETRY_AFTER: Duration = Duration::from_millis(100);

impl Core {
    pub(super) fn subscribe(
        &mut self,
        worker: &mut Worker,
        connection: ConnectionId,
        feed: &Arc<Feed>,
        timeout: Option<Duration>,
    ) -> Result<(), SendError> {
        // One that is being made again waits for a connection for ever, but not for an answer.
        let timeout = timeout.filter(|_| feed.state.lock().epoch.is_none());
        let options = SubscribeOptions { timeout, ..feed.options.clone() };
        let id = worker.subscribe_with(connection, &feed.pattern, &options)?;
        feed.state.lock().id = Some(id);
        self.subscriptions.insert(id, Arc::clone(feed));
        Ok(())
    }

    pub(super) fn change_feed(
        &mut self,
        worker: &mut Worker,
        id: SubscriptionId,
        change: impl FnOnce(&mut FeedState),
    ) {
        let Some(feed) = self.subscriptions.get(&id) else { return };
        let pause = feed.state.update(|state| {
            change(state);
            state.is_full() && !std::mem::replace(&mut state.paused, true)
        });
        if pause {
            worker.pause_subscription(id, true);
            self.watch_readers();
        }
    }

    /// It has been dropped, or has room again.
    pub(super) fn attend_feed(&mut self, worker: &mut Worker, feed: &Feed) {
        let state = feed.state.lock();
        let (id, ended, paused) = (state.id, state.ended.is_some(), state.paused);
        drop(state);
        match id {
            Some(id) if ended => worker.unsubscribe(id),
            Some(id) => worker.pause_subscription(id, paused),
            None if ended => {
                self.interrupted.remove(&feed.ticket);
                self.withdraw(feed.route.id, feed.ticket);
            }
            None => self.resubscribe(worker, feed.ticket),
        }
    }

    pub(super) fn on_unsubscribed(&mut self, id: SubscriptionId, error: Option<&Error>) {
        let Some(feed) = self.subscriptions.remove(&id) else { return };
        let error = error.cloned().unwrap_or_else(Error::shut_down);
        let lasting = feed.route.dial.is_some() && error.kind() != ErrorKind::Evicted;
        let delay = feed.state.update(|state| {
            state.id = None;
            if !lasting || state.epoch.is_none() || state.ended.is_some() {
                state.ended.get_or_insert(error);
                None
            } else if std::mem::take(&mut state.in_force) {
                state.note(Update::Interrupted(error));
                Some(FIRST_RETRY_AFTER)
            } else {
                Some(RETRY_AFTER)
            }
        });
        if let Some(delay) = delay {
            self.timers.insert((self.now() + delay, Timer::Resubscribe(feed.ticket)));
            self.interrupted.insert(feed.ticket, feed);
        }
    }

    /// Not while its queue is full, since each new subscription brings a new window.
    pub(super) fn resubscribe(&mut self, worker: &mut Worker, ticket: Ticket) {
        if self.interrupted.get(&ticket).is_some_and(|feed| !feed.state.lock().paused)
            && let Some(feed) = self.interrupted.remove(&ticket)
        {
            let (route, timeout) = (Arc::clone(&feed.route), Some(Duration::MAX));
            self.start(
                worker,
                Job { ticket, route, timeout, patient: true, work: Work::Subscribe(feed) },
            );
        }
    }
}
