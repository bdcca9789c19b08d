//! A subscription's queue, and its count of what has been published, across connections.

use std::sync::Arc;

use super::command::{Command, Ticket};
use super::meter::Meter;
use super::peer::Route;
use super::watched::Watched;
use super::{Gap, Peer, Publication, Update};
use crate::proto::lag::{Entry, Item, NotedQueue};
use crate::wire::name::Name;
use crate::{Error, Lag, SubscribeOptions, SubscriptionId};

/// A peer that comes and goes more often than this while nobody reads is reported less often.
const MOST_NOTES: usize = 64;

/// What a subscription's handles and its reactor share.
pub(super) struct Feed {
    pub route: Arc<Route>,
    pub ticket: Ticket,
    pub pattern: Name,
    pub options: SubscribeOptions,
    pub state: Watched<FeedState>,
    meter: Meter,
}

pub(super) struct FeedState {
    /// Set while the worker has it.
    pub id: Option<SubscriptionId>,
    /// Whether the publisher has confirmed that one.
    pub in_force: bool,
    /// Its queue is full, and the reactor waits to hear of room.
    pub paused: bool,
    /// An entry has been taken since the reactor last looked.
    pub read: bool,
    pub ended: Option<Error>,
    queue: NotedQueue<Update>,
    /// The publisher's, from the first confirmation on.
    pub epoch: Option<u64>,
    /// How many of its matching messages are accounted for.
    position: u64,
    /// How many of those will come again, from a reactor of the publisher's that is behind.
    repeats: u64,
}

impl Feed {
    pub fn new(peer: &Peer, pattern: Name, options: SubscribeOptions) -> Arc<Self> {
        let lag = match (options.lag, options.group) {
            (Lag::Wait | Lag::Evict, Some(_)) => Lag::DropOldest,
            (lag, _) => lag,
        };
        let state = Watched::new(FeedState::new(lag, peer.node.settings.stream_window));
        let (route, ticket) = (Arc::clone(&peer.route), peer.route.commands.ticket());
        Arc::new(Self { route, ticket, pattern, options, state, meter: peer.node.meter.clone() })
    }

    pub fn end(&self, error: Error) {
        self.state.update(|state| _ = state.ended.get_or_insert(error));
    }

    pub async fn confirmed(&self) -> Result<(), Error> {
        self.state.until(|state| state.epoch.map(|_| Ok(())).or(state.ended.clone().map(Err))).await
    }

    pub fn take(self: &Arc<Self>, state: &mut FeedState) -> Option<Result<Update, Error>> {
        let entry = match state.queue.pop() {
            Some(Item::Entry(entry)) => entry,
            Some(Item::Note(note)) => return Some(Ok(note)),
            None => return state.ended.clone().map(Err),
        };
        state.read = true;
        if state.queue.is_half_empty() && std::mem::take(&mut state.paused) {
            self.route.commands.push(Command::AttendFeed(Arc::clone(self)));
        }
        Some(Ok(match entry {
            Entry::Gap { topic, missing } => {
                self.meter.count_gap(missing);
                Update::Gap(Gap { topic, missing })
            }
            Entry::Publication { topic, sequence, payload } => {
                Update::Publication(Publication { topic, sequence, payload })
            }
        }))
    }
}

impl FeedState {
    fn new(lag: Lag, window: usize) -> Self {
        Self {
            id: None,
            in_force: false,
            paused: false,
            read: false,
            ended: None,
            queue: NotedQueue::new(lag, window),
            epoch: None,
            position: 0,
            repeats: 0,
        }
    }

    pub fn confirm(&mut self, epoch: u64, position: u64) {
        (self.in_force, self.repeats) = (true, 0);
        match self.epoch.replace(epoch) {
            None => self.position = position,
            Some(old) if old == epoch => self.note(Update::Resumed),
            Some(_) => {
                self.note(Update::Restarted);
                self.position = 0;
            }
        }
        if position > self.position {
            self.push(Entry::Gap { topic: None, missing: position - self.position });
        }
        self.repeats = self.position.saturating_sub(position);
    }

    pub fn push(&mut self, mut entry: Entry) {
        let repeated = self.repeats.min(entry.count());
        self.repeats -= repeated;
        if repeated == entry.count() {
            return;
        }
        if let Entry::Gap { missing, .. } = &mut entry {
            *missing -= repeated;
        }
        self.position = self.position.saturating_add(entry.count());
        self.queue.push(entry);
    }

    /// Whether it holds all that it may, and drops nothing by itself.
    pub fn is_full(&self) -> bool {
        self.queue.is_full()
    }

    pub fn note(&mut self, note: Update) {
        if self.queue.notes().len() == MOST_NOTES {
            // A restart says the most, so it goes last.
            let minor = self.queue.notes().position(|note| !matches!(note, Update::Restarted));
            self.queue.remove_note(minor.unwrap_or(0));
        }
        self.queue.push_note(note);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(sequence: u64) -> Entry {
        Entry::Publication { topic: Name::new("t").unwrap(), sequence, payload: "".into() }
    }

    fn gap(missing: u64) -> Entry {
        Entry::Gap { topic: None, missing }
    }

    #[test]
    fn what_a_reactor_that_is_behind_sends_again_is_not_counted_twice() {
        let mut feed = FeedState::new(Lag::Wait, 1000);
        feed.confirm(7, 10);
        (11..=14).for_each(|sequence| feed.push(message(sequence)));
        feed.confirm(7, 9);
        feed.push(message(10));
        feed.confirm(7, 11);
        [message(12), gap(4), message(17)].into_iter().for_each(|entry| feed.push(entry));
        feed.confirm(7, 20);
        let entries = std::iter::from_fn(|| feed.queue.pop()).filter_map(|item| match item {
            Item::Entry(entry) => Some(entry),
            Item::Note(_) => None,
        });
        let read: Vec<_> = entries.skip(3).collect();
        assert_eq!(read, [message(14), gap(2), message(17), gap(3)]);
    }
}
