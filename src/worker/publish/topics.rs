//! A worker's topics and their subscribers. Patterns are matched when either is added, never for a
//! message.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Bound;

use crate::proto::mux::{Key, Shortcut};
use crate::proto::topic;
use crate::wire::channel::{GroupCode, Signal};
use crate::wire::name::Name;
use crate::wire::packet::Token;
use crate::worker::multicast::Group;
use crate::worker::{ConnectionId, Event, Handler, TopicId, Worker};
use crate::{Error, ErrorKind, Lag};

pub(crate) const MAX_TOPICS: usize = 1 << 16;
/// Pairs of a subscription and a topic that it matches, for one connection. Each takes memory, and
/// a peer could otherwise have a quarter of a billion.
const MAX_MATCHES: usize = 1 << 20;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Turn(u64);

pub(in crate::worker) struct Topic {
    pub name: Name,
    /// The last that was published.
    pub sequence: u64,
    pub(super) bytes: u64,
    /// Those that get it over their connections.
    pub(super) direct: Vec<(Key, Shortcut)>,
    pub group: Option<Box<Group>>,
    /// Its turn to hear of room, if the program was refused.
    refused: Option<Turn>,
    /// The number of subscribers that the program has been told.
    reported: usize,
    /// It is among the news.
    listed: bool,
}

struct Subscriber {
    pattern: Name,
    lag: Lag,
    group: Option<GroupCode>,
    topics: Vec<TopicId>,
}

impl Topic {
    pub(super) fn subscribers(&self) -> usize {
        self.direct.len() + self.group.as_ref().map_or(0, |group| group.members.len())
    }

    /// Returns whether the subscriber gets it through its group.
    fn add(&mut self, key: Key, through: Option<GroupCode>) -> bool {
        let group = self.group.as_mut().filter(|group| group.address.group_code() == through);
        let Some(group) = group else {
            self.direct.push((key, Shortcut::default()));
            return false;
        };
        group.members.push(key);
        true
    }
}

#[derive(Default)]
pub(in crate::worker) struct Topics {
    pub epoch: u64,
    pub all: Vec<Topic>,
    by_name: BTreeMap<Name, TopicId>,
    subscribers: BTreeMap<Key, Subscriber>,
    /// For each connection that has any.
    matches: BTreeMap<Token, usize>,
    /// Subscribers that are waited for, and are full.
    pub(super) holders: BTreeSet<Key>,
    /// The longest wait comes first, so that a topic which takes all the room starves no other.
    refused: BTreeMap<Turn, TopicId>,
    last_turn: Turn,
    /// Subscriptions that a new topic has made too wide, until the program is told.
    shed: VecDeque<(Token, Name)>,
    /// Topics whose subscribers or room may have changed.
    pub news: VecDeque<TopicId>,
}

impl Topics {
    pub fn new(epoch: u64) -> Self {
        Self { epoch, ..Self::default() }
    }

    fn announce(&mut self, id: TopicId) {
        if !std::mem::replace(&mut self.all[id.0].listed, true) {
            self.news.push_back(id);
        }
    }

    pub fn stop_waiting_for(&mut self, key: Key) {
        if self.holders.remove(&key) {
            self.reconsider_refusals();
        }
    }

    pub(super) fn await_room(&mut self, id: TopicId) {
        if self.all[id.0].refused.is_none() {
            self.last_turn.0 += 1;
            self.all[id.0].refused = Some(self.last_turn);
            self.refused.insert(self.last_turn, id);
        }
    }

    pub fn reconsider_refusals(&mut self) {
        let refused = std::mem::take(&mut self.refused);
        refused.values().for_each(|&id| self.announce(id));
        self.refused = refused;
    }

    /// Looks only at the names that begin as the pattern does.
    fn matching(&self, pattern: &str) -> Vec<TopicId> {
        let Some(wildcard) = pattern.find(['*', '>']) else {
            return self.by_name.get(pattern).copied().into_iter().collect();
        };
        let prefix = &pattern[..wildcard];
        self.by_name
            .range::<str, _>((Bound::Included(prefix), Bound::Unbounded))
            .take_while(|(name, _)| name.starts_with(prefix))
            .filter_map(|(name, &id)| topic::matches(pattern, name).then_some(id))
            .collect()
    }

    fn remove_subscriber(&mut self, key: Key) -> Option<Subscriber> {
        let subscriber = self.subscribers.remove(&key)?;
        let left = self.matches.remove(&key.connection).unwrap_or(0) - subscriber.topics.len();
        self.matches.extend((left > 0).then_some((key.connection, left)));
        for &id in &subscriber.topics {
            let topic = &mut self.all[id.0];
            topic.direct.retain(|(each, _)| *each != key);
            topic.group.iter_mut().for_each(|group| group.members.retain(|each| *each != key));
            self.announce(id);
        }
        self.stop_waiting_for(key);
        Some(subscriber)
    }
}

/// Counts further matches of a connection's, unless they are too many.
fn count_matches(matches: &mut BTreeMap<Token, usize>, connection: Token, more: usize) -> bool {
    let count = matches.get(&connection).unwrap_or(&0) + more;
    if (1..=MAX_MATCHES).contains(&count) {
        matches.insert(connection, count);
    }
    count <= MAX_MATCHES
}

fn too_wide() -> String {
    format!(
        "this connection's subscriptions match more than {MAX_MATCHES} topics in all; use fewer or narrower patterns"
    )
}

impl Worker {
    /// The topic with this name, which is made if it is new and lasts as long as the worker. A name
    /// is up to 200 bytes of parts joined by dots, without spaces, `*` or `>`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the name is malformed, and
    /// [`Exhausted`](ErrorKind::Exhausted) if the worker has 65,536 topics.
    pub fn topic(&mut self, name: &str) -> Result<TopicId, Error> {
        match self.topics.by_name.get(name) {
            Some(&topic) => Ok(topic),
            None => self.add_topic(name, None),
        }
    }

    pub(in crate::worker) fn find_topic(&self, name: &str) -> Option<(TopicId, &Topic)> {
        self.topics.by_name.get(name).map(|&id| (id, &self.topics.all[id.0]))
    }

    pub(in crate::worker) fn add_topic(
        &mut self,
        name: &str,
        group: Option<Group>,
    ) -> Result<TopicId, Error> {
        let name = topic::topic(name).map_err(|why| Error::bad_name("topic", name, why))?;
        let Topics { all, by_name, subscribers, .. } = &mut self.topics;
        if all.len() == MAX_TOPICS {
            return Err(Error::too_many_topics());
        }
        let matching = subscribers.iter().filter(|(_, it)| topic::matches(&it.pattern, &name));
        let matching: Vec<_> = matching.map(|(&key, _)| key).collect();
        let (id, group) = (TopicId(all.len()), group.map(Box::new));
        by_name.insert(name.clone(), id);
        let (sequence, bytes, direct, refused, reported, listed) = Default::default();
        all.push(Topic { name, sequence, bytes, direct, group, refused, reported, listed });
        for key in matching {
            let Topics { all, subscribers, matches, .. } = &mut self.topics;
            if !count_matches(matches, key.connection, 1) {
                let ended = self.topics.remove_subscriber(key);
                self.topics.shed.extend(ended.map(|ended| (key.connection, ended.pattern)));
                self.topics.announce(id);
                self.end_too_wide(key);
            } else if let Some(subscriber) = subscribers.get_mut(&key) {
                subscriber.topics.push(id);
                all[id.0].add(key, subscriber.group);
            }
        }
        self.topics.all[id.0].reported = self.subscribers(id);
        Ok(id)
    }

    /// How many subscriptions match a topic.
    pub fn subscribers(&self, topic: TopicId) -> usize {
        self.topics.all.get(topic.0).map_or(0, Topic::subscribers)
    }

    /// Workers that publish the same messages in the same order share an epoch.
    pub(crate) fn set_epoch(&mut self, epoch: u64) {
        self.topics.epoch = epoch;
    }

    pub(in crate::worker) fn add_subscriber(
        &mut self,
        key: Key,
        pattern: Name,
        lag: Lag,
        group: Option<GroupCode>,
    ) {
        let topics = self.topics.matching(&pattern);
        if !count_matches(&mut self.topics.matches, key.connection, topics.len()) {
            return self.end_too_wide(key);
        }
        let (mut position, mut marks) = (0u64, Vec::new());
        for &id in &topics {
            let topic = &mut self.topics.all[id.0];
            position += topic.sequence;
            if topic.add(key, group) {
                marks.push((topic.name.clone(), topic.sequence));
            }
            self.topics.announce(id);
        }
        self.topics.subscribers.insert(key, Subscriber { pattern, lag, group, topics });
        let confirmed = Signal::Confirmed { epoch: self.topics.epoch, position };
        self.with_mux(key.connection, |mux, _| mux.confirm(key, lag, marks, confirmed));
    }

    fn end_too_wide(&mut self, key: Key) {
        self.with_mux(key.connection, |mux, ledger| mux.shed(key, &too_wide(), ledger));
    }

    pub(in crate::worker) fn report_lagging(&mut self, key: Key, handler: &mut impl Handler) {
        if let Some(Subscriber { pattern, lag, .. }) = self.topics.subscribers.get(&key) {
            let (connection, pattern, lag) = (ConnectionId(key.connection), pattern.clone(), *lag);
            handler(self, Event::Lagging { connection, pattern: &pattern, lag });
        }
    }

    pub(in crate::worker) fn end_subscriber(
        &mut self,
        key: Key,
        error: Option<&Error>,
        handler: &mut impl Handler,
    ) {
        // One that matched no topic lacks nothing.
        let ended = self.topics.remove_subscriber(key).filter(|ended| !ended.topics.is_empty());
        let unasked =
            |error: &&Error| !matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Closed);
        if let (Some(Subscriber { pattern, .. }), Some(error)) = (ended, error.filter(unasked)) {
            let connection = ConnectionId(key.connection);
            handler(self, Event::SubscriberLost { connection, pattern: &pattern, error });
        }
    }

    pub(in crate::worker) fn report_topics(&mut self, handler: &mut impl Handler) {
        while let Some((token, pattern)) = self.topics.shed.pop_front() {
            let (connection, pattern) = (ConnectionId(token), &*pattern);
            let error = &Error::new(ErrorKind::Overloaded, too_wide());
            handler(self, Event::SubscriberLost { connection, pattern, error });
        }
        for _ in 0..self.topics.news.len() {
            let Some(id) = self.topics.news.pop_front() else { break };
            let lacks_room = self.lacks_room(id);
            let topic = &mut self.topics.all[id.0];
            topic.listed = false;
            let count = topic.subscribers();
            let changed = std::mem::replace(&mut topic.reported, count) != count;
            let turn = topic.refused.take_if(|_| !lacks_room);
            let writable = turn.and_then(|turn| self.topics.refused.remove(&turn)).is_some();
            if changed {
                handler(self, Event::Subscribers { topic: id, count });
            }
            if writable {
                handler(self, Event::TopicWritable { topic: id });
            }
        }
    }
}

impl Error {
    pub(crate) fn too_many_topics() -> Self {
        let message = format!("there are {MAX_TOPICS} topics already; put more in each");
        Self::new(ErrorKind::Exhausted, message)
    }
}
