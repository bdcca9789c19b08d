//! A subscription on a `Node`, which outlasts its connections.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use super::command::Command;
use super::feed::Feed;
use super::{Operation, Peer};
use crate::Error;
use crate::wire::name::Name;

/// What a [`Subscription`] has to say.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Update {
    /// A message on a topic that it matches.
    Publication(Publication),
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
    pub(super) topic: Name,
    pub(super) sequence: u64,
    pub(super) payload: Bytes,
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
    pub(super) topic: Option<Name>,
    pub(super) missing: u64,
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
        if !self.peer.node.is_inherited() {
            self.feed.end(Error::shut_down());
            self.feed.route.commands.push(Command::AttendFeed(Arc::clone(&self.feed)));
        }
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
        Operation::new(&self.0.peer.node, feed.state.until(|state| feed.take(state)))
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
