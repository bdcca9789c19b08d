//! A subscription on a `Node`, which outlasts its connections.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use super::command::{Command, Ticket};
use super::peer::Route;
use super::watched::Watched;
use super::{Operation, Peer};
use crate::proto::lag::{Entry, LagQueue};
use crate::wire::name::Name;
use crate::{Error, Lag, SubscribeOptions, SubscriptionId};

/// A peer that comes and goes more often than this while nobody reads is reported less often.
const MOST_NOTES: usize = 64;

/// What a [`Subscription`] has to say.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Update {
    /// A message on a topic that it matches.
    Message(Publication),
    /// Messages that it matched will not be delivered.
    Gap(Gap),
    /// Its connection has ended, and it is being made again. The error is of the kind
    /// [`Closed`](crate::ErrorKind::Closed) if that was a clean close.
    Interrupted(Error),
    /// It is in force again with the same publisher. A gap follows if anything was missed.
    Resumed,
    /// It is in force again, but the publisher has started anew, and so have sequence numbers. How
    /// much was missed from the old one is unknown. A gap follows if the new one has published.
    Restarted,
}

/// A message on a topic.
#[derive(Clone, Debug)]
pub struct Publication {
    topic: Name,
    sequence: u64,
    payload: Bytes,
}

impl Publication {
    /// The topic's name.
    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// Its number on that topic, from 1.
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// What it says.
    pub fn payload(&self) -> &Bytes {
        &self.payload
    }

    /// The payload, without a copy.
    pub fn into_payload(self) -> Bytes {
        self.payload
    }
}

/// Messages that a subscription has missed.
#[derive(Clone, Debug)]
pub struct Gap {
    topic: Option<Name>,
    missing: u64,
}

impl Gap {
    /// Their topic, or `None` if they may be of several.
    pub fn topic(&self) -> Option<&str> {
        self.topic.as_deref()
    }

    /// How many.
    pub fn missing(&self) -> u64 {
        self.missing
    }
}

/// What a subscription's handles and its reactor share.
pub(super) struct Feed {
    pub route: Arc<Route>,
    pub ticket: Ticket,
    pub pattern: Name,
    pub options: SubscribeOptions,
    pub state: Watched<FeedState>,
}

pub(super) struct FeedState {
    /// Set while the worker has it.
    pub id: Option<SubscriptionId>,
    /// Whether the publisher has confirmed that one.
    pub in_force: bool,
    /// Its queue is full, and the reactor waits to hear of room.
    pub paused: bool,
    pub ended: Option<Error>,
    pub queue: LagQueue,
    /// Each is due when the queue has reached its fence.
    notes: VecDeque<(u64, Update)>,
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
        let state = Watched::new(FeedState {
            id: None,
            in_force: false,
            paused: false,
            ended: None,
            queue: LagQueue::new(lag, peer.node.settings.stream_window),
            notes: VecDeque::new(),
            epoch: None,
            position: 0,
            repeats: 0,
        });
        let (route, ticket) = (Arc::clone(&peer.route), peer.route.commands.ticket());
        Arc::new(Self { route, ticket, pattern, options, state })
    }

    pub fn end(&self, error: Error) {
        self.state.update(|state| _ = state.ended.get_or_insert(error));
    }

    pub async fn confirmed(&self) -> Result<(), Error> {
        self.state.until(|state| state.epoch.map(|_| Ok(())).or(state.ended.clone().map(Err))).await
    }

    fn take(self: &Arc<Self>, state: &mut FeedState) -> Option<Result<Update, Error>> {
        if let Some((_, note)) =
            state.notes.pop_front_if(|(fence, _)| state.queue.has_reached(*fence))
        {
            return Some(Ok(note));
        }
        let Some(entry) = state.queue.pop() else { return state.ended.clone().map(Err) };
        if state.queue.is_half_empty() && std::mem::take(&mut state.paused) {
            self.route.commands.push(Command::AttendFeed(Arc::clone(self)));
        }
        Some(Ok(match entry {
            Entry::Gap { topic, missing } => Update::Gap(Gap { topic, missing }),
            Entry::Publication { topic, sequence, payload } => {
                Update::Message(Publication { topic, sequence, payload })
            }
        }))
    }
}

impl FeedState {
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
        matches!(self.queue.lag, Lag::Wait | Lag::Evict) && self.queue.is_full()
    }

    pub fn note(&mut self, note: Update) {
        if self.notes.len() == MOST_NOTES {
            // A restart says the most, so it goes last.
            let minor = self.notes.iter().position(|(_, note)| !matches!(note, Update::Restarted));
            self.notes.remove(minor.unwrap_or(0));
        }
        self.notes.push_back((self.queue.fence(), note));
    }
}

/// The messages on a peer's topics that match a pattern, each topic's in order. Every one that is
/// published while it lasts is delivered or counted in a [`Gap`].
///
/// It is made again by itself when its connection is, and says so. Clones take from the same queue,
/// and dropping the last one unsubscribes.
#[derive(Clone)]
pub struct Subscription(Arc<Holder>);

struct Holder {
    feed: Arc<Feed>,
    peer: Peer,
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.feed.end(Error::shut_down());
        self.feed.route.commands.push(Command::AttendFeed(Arc::clone(&self.feed)));
    }
}

impl Subscription {
    pub(super) fn new(feed: Arc<Feed>, peer: Peer) -> Self {
        Self(Arc::new(Holder { feed, peer }))
    }

    /// The publisher.
    pub fn peer(&self) -> &Peer {
        &self.0.peer
    }

    /// The next message, gap or change in its connection.
    ///
    /// # Errors
    ///
    /// When it has ended for good, after all that came before: it was
    /// [evicted](crate::ErrorKind::Evicted), its node was shut down, or its connection was one that
    /// only the peer can dial.
    pub fn recv(&self) -> Operation<impl Future<Output = Result<Update, Error>> + Send + '_> {
        let feed = &self.0.feed;
        Operation::new(feed.state.until(|state| feed.take(state)))
    }

    /// What [`recv`](Self::recv) would give at once, or `None` if it would wait.
    pub fn try_recv(&self) -> Option<Result<Update, Error>> {
        self.0.feed.take(&mut self.0.feed.state.lock())
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut subscription = f.debug_struct("Subscription");
        subscription.field("peer", self.peer()).field("pattern", &self.0.feed.pattern);
        subscription.finish_non_exhaustive()
    }
}
