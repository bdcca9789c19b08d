//! The publisher's side of a subscription.

use std::collections::BTreeMap;

use super::channel::{Feed, Outgoing, Outlet};
use super::{Key, Ledger, Mux, Notice};
use crate::proto::lag::{Entry, LagQueue};
use crate::wire::channel::{Alias, ChannelId, Role, Signal, Status};
use crate::wire::name::Name;
use crate::{Error, ErrorKind, Lag};

/// Remembers that a topic's messages could go straight into a subscriber's packets, which saves
/// finding that out for each.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shortcut {
    alias: Alias,
    /// It holds until the mux has more [`obstacles`](Mux::obstacles) than this.
    obstacles: u64,
}

impl Mux {
    /// Puts a subscription in force. `marks` are where its multicast topics stand.
    pub fn confirm(&mut self, key: Key, lag: Lag, marks: Vec<(Name, u64)>, confirmed: Signal) {
        let queue = LagQueue::new(lag, self.limits.backlog);
        let Some(channel) = self.table.find(key).filter(|channel| channel.known) else { return };
        let outlet = &mut channel.pipe().outlet;
        outlet.feed = Some(Box::new(Feed { queue, marks: BTreeMap::new(), lagging: false }));
        let marks = marks.into_iter().map(|(topic, sequence)| Signal::Mark { topic, sequence });
        marks.chain([confirmed]).for_each(|signal| outlet.push(Outgoing::Signal(signal)));
        self.make_ready(key.id());
    }

    /// The alias under which a publication may be written straight into a packet, if it may.
    #[inline(always)]
    pub fn take(&mut self, shortcut: Shortcut, key: Key) -> Option<Alias> {
        let holds = shortcut.obstacles == self.obstacles;
        debug_assert!(!holds || self.prepare_item(key), "an obstacle went uncounted");
        holds.then_some(shortcut.alias)
    }

    /// Makes a shortcut hold again, if the way is clear and the topic has an alias.
    #[inline]
    pub fn renew(&mut self, shortcut: &mut Shortcut, key: Key, topic: &Name) {
        if shortcut.obstacles != self.obstacles
            && self.prepare_item(key)
            && self.aliases.find(topic, &mut shortcut.alias).is_some()
        {
            shortcut.obstacles = self.obstacles;
        }
    }

    fn feed(&mut self, key: Key) -> Option<&mut Feed> {
        self.table.find(key)?.pipe.as_mut()?.outlet.feed.as_deref_mut()
    }

    /// Queues a publication under the subscriber's policy. Returns whether the publisher must now
    /// wait for it.
    pub fn offer(&mut self, key: Key, mut entry: Entry, ledger: &mut Ledger) -> bool {
        if let Entry::Publication { topic, payload, .. } = &entry
            && payload.len() > self.limits.longest
        {
            entry = Entry::Gap { topic: Some(topic.clone()), missing: 1 };
        }
        let Some(feed) = self.feed(key) else { return false };
        let evicted =
            feed.queue.lag == Lag::Evict && feed.queue.is_full() && !feed.queue.is_empty();
        feed.queue.push(entry);
        let holds = feed.queue.lag == Lag::Wait && feed.queue.is_full();
        let lagging = evicted || holds || feed.queue.has_losses();
        if lagging && !std::mem::replace(&mut feed.lagging, true) {
            ledger.tell(key, Notice::Lagging);
        }
        if evicted {
            self.evict(key.id(), ledger);
        }
        self.make_ready(key.id());
        holds
    }

    pub fn mark(&mut self, key: Key, topic: &Name, sequence: u64) {
        if let Some(feed) = self.feed(key) {
            feed.marks.insert(topic.clone(), sequence);
            self.make_ready(key.id());
        }
    }

    pub(super) fn evict(&mut self, id: ChannelId, ledger: &mut Ledger) {
        let Some(channel) = self.table.get_mut(id) else { return };
        let outlet = &mut channel.pipe().outlet;
        let queued = outlet.queue.iter().map(|outgoing| match outgoing {
            Outgoing::Parcel(..) => 1,
            Outgoing::Signal(Signal::Gap { missing, .. }) => *missing,
            Outgoing::Signal(_) => 0,
        });
        let mut missing = queued.sum::<u64>() + u64::from(outlet.sending.is_some());
        while let Some(entry) = outlet.feed.as_mut().and_then(|feed| feed.queue.pop()) {
            missing += entry.count();
        }
        self.traffic.dropped_publications += missing;
        let error = Error::new(ErrorKind::Evicted, "the subscriber fell too far behind");
        self.abort(id, Status::Evicted { missing }, Some(error), ledger);
    }
}

impl Outlet {
    /// Moves the feed's next entry to an empty queue. Until then its policy applies.
    pub(super) fn refill(&mut self, key: Key, window: usize, ledger: &mut Ledger) {
        let Some(feed) = self.feed.as_mut().filter(|_| self.queue.is_empty()) else { return };
        let next = match feed.marks.pop_first() {
            Some((topic, sequence)) => Outgoing::Signal(Signal::Mark { topic, sequence }),
            None if self.uncredited >= window => return,
            None => match feed.queue.pop() {
                Some(Entry::Publication { topic, sequence, payload }) => {
                    Outgoing::Parcel(Role::Publication { topic, sequence }, payload)
                }
                Some(Entry::Gap { topic, missing }) => {
                    Outgoing::Signal(Signal::Gap { topic, missing })
                }
                None => return,
            },
        };
        let caught_up = match feed.queue.lag {
            Lag::Wait => feed.queue.is_half_empty(),
            _ => feed.queue.is_empty(),
        };
        if caught_up && std::mem::take(&mut feed.lagging) {
            ledger.tell(key, Notice::CaughtUp);
        }
        self.push(next);
    }
}
