//! A worker's topics and their subscribers. Patterns are matched when either is added, never for a
//! message.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;

use super::calls::Payload;
use super::connection::Connection;
use super::multicast::Group;
use super::{ConnectionId, Event, Handler, TopicId, Worker};
use crate::proto::lag::Entry;
use crate::proto::mux::Key;
use crate::proto::topic;
use crate::wire::channel::{Alias, GroupCode, NamedHead, Signal};
use crate::wire::name::Name;
use crate::wire::packet::FrameKind;
use crate::{Error, ErrorKind, Lag, SendError};

pub(crate) const MAX_TOPICS: usize = 1 << 16;

pub(super) struct Topic {
    pub name: Name,
    /// The last that was published.
    pub sequence: u64,
    /// Those that get it over their connections, each with the alias that it had there last.
    direct: Vec<(Key, Alias)>,
    pub group: Option<Box<Group>>,
    /// The program was refused, and waits to hear of room.
    refused: bool,
    /// The number of subscribers that the program has been told.
    reported: usize,
}

struct Subscriber {
    pattern: Name,
    lag: Lag,
    group: Option<GroupCode>,
}

impl Topic {
    fn subscribers(&self) -> usize {
        self.direct.len() + self.group.as_ref().map_or(0, |group| group.members.len())
    }

    /// Returns whether the subscriber matches.
    fn offer_to(&mut self, key: Key, subscriber: &Subscriber) -> bool {
        let matches = topic::matches(&subscriber.pattern, &self.name);
        match self.group.as_mut().filter(|group| group.address.group_code() == subscriber.group) {
            _ if !matches => {}
            Some(group) => group.members.push(key),
            None => self.direct.push((key, Alias::default())),
        }
        matches
    }
}

pub(super) struct Topics {
    pub epoch: u64,
    pub all: Vec<Topic>,
    by_name: BTreeMap<Name, TopicId>,
    subscribers: BTreeMap<Key, Subscriber>,
    /// Subscribers that are waited for, and are full.
    holders: BTreeSet<Key>,
    refused: Vec<TopicId>,
    /// Topics whose subscribers or room may have changed.
    pub news: VecDeque<TopicId>,
}

impl Topics {
    pub fn new(epoch: u64) -> Self {
        let (all, by_name, subscribers, holders, refused, news) = Default::default();
        Self { epoch, all, by_name, subscribers, holders, refused, news }
    }

    pub fn stop_waiting_for(&mut self, key: Key) {
        if self.holders.remove(&key) {
            self.reconsider_refusals();
        }
    }

    pub fn reconsider_refusals(&mut self) {
        self.news.extend(self.refused.drain(..));
    }

    pub fn remove_subscriber(&mut self, key: Key) {
        self.subscribers.remove(&key);
        for (place, topic) in self.all.iter_mut().enumerate() {
            let before = topic.subscribers();
            topic.direct.retain(|(each, _)| *each != key);
            topic.group.iter_mut().for_each(|group| group.members.retain(|each| *each != key));
            if topic.subscribers() != before {
                self.news.push_back(TopicId(place));
            }
        }
        self.stop_waiting_for(key);
    }
}

impl Worker {
    /// The topic with this name, which is made if it is new and lasts as long as the worker. A name
    /// is up to 200 bytes of parts joined by dots, without spaces, `*` or `>`.
    ///
    /// # Errors
    ///
    /// If the name is malformed, or the worker has 65,536 topics.
    pub fn topic(&mut self, name: &str) -> Result<TopicId, Error> {
        match self.topics.by_name.get(name) {
            Some(&topic) => Ok(topic),
            None => self.add_topic(name, None),
        }
    }

    pub(super) fn find_topic(&self, name: &str) -> Option<(TopicId, &Topic)> {
        self.topics.by_name.get(name).map(|&id| (id, &self.topics.all[id.0]))
    }

    pub(super) fn add_topic(&mut self, name: &str, group: Option<Group>) -> Result<TopicId, Error> {
        let name = topic::topic(name).map_err(|why| Error::bad_name("topic", name, why))?;
        let Topics { all, by_name, subscribers, .. } = &mut self.topics;
        if all.len() == MAX_TOPICS {
            return Err(Error::too_many_topics());
        }
        let (id, group) = (TopicId(all.len()), group.map(Box::new));
        by_name.insert(name.clone(), id);
        let topic = all.push_mut(Topic {
            name,
            sequence: 0,
            direct: Vec::new(),
            group,
            refused: false,
            reported: 0,
        });
        subscribers.iter().for_each(|(&key, subscriber)| _ = topic.offer_to(key, subscriber));
        topic.reported = topic.subscribers();
        Ok(id)
    }

    /// How many subscriptions match a topic.
    pub fn subscribers(&self, topic: TopicId) -> usize {
        self.topics.all.get(topic.0).map_or(0, Topic::subscribers)
    }

    /// Sends `message` to every subscriber of a topic, and returns its sequence number. It never
    /// blocks. If it has to wait for any of them, one copy is kept for all.
    ///
    /// # Errors
    ///
    /// [`SendError::Full`] while a subscriber that is [waited for](Lag::Wait) lags, until
    /// [`Event::TopicWritable`]. Nobody gets a message that is refused.
    pub fn publish(&mut self, topic: TopicId, message: &[u8]) -> Result<u64, SendError> {
        self.publish_unless_held(topic, message)
    }

    /// Like [`publish`](Self::publish), but a message that has to wait is shared instead of copied.
    ///
    /// # Errors
    ///
    /// As for [`publish`](Self::publish).
    pub fn publish_bytes(&mut self, topic: TopicId, message: &Bytes) -> Result<u64, SendError> {
        self.publish_unless_held(topic, message)
    }

    #[inline(always)]
    fn publish_unless_held(
        &mut self,
        topic: TopicId,
        message: impl Payload,
    ) -> Result<u64, SendError> {
        let group = self.topics.all.get(topic.0).ok_or(SendError::Closed)?.group.as_ref();
        let (len, limit) = (message.as_ref().len(), self.settings.max_message_len);
        let limit = group.map_or(limit, |group| group.longest.min(limit));
        if len > limit {
            return Err(SendError::TooLarge { len, limit });
        }
        if (group.is_some() || !self.topics.holders.is_empty()) && self.is_held(topic) {
            return Err(SendError::Full);
        }
        Ok(self.distribute(topic, message))
    }

    /// Whether a publisher should wait. If so, [`Event::TopicWritable`] will follow.
    pub(crate) fn is_held(&mut self, id: TopicId) -> bool {
        let held = self.lacks_room(id);
        if held && !std::mem::replace(&mut self.topics.all[id.0].refused, true) {
            self.topics.refused.push(id);
        }
        held
    }

    fn lacks_room(&self, id: TopicId) -> bool {
        let Topics { all, holders, .. } = &self.topics;
        (all[id.0].group.is_some() && self.multicast.is_full(self.settings.send_backlog))
            || (!holders.is_empty()
                && all[id.0].direct.iter().any(|(key, _)| holders.contains(key)))
    }

    /// Publishes whether or not the topic is held.
    #[inline(always)]
    pub(crate) fn distribute(&mut self, id: TopicId, message: impl Payload) -> u64 {
        let topic = &mut self.topics.all[id.0];
        topic.sequence += 1;
        let (sequence, count) = (topic.sequence, topic.direct.len());
        let has_group = topic.group.is_some();
        // Outside the loop, whose preparation would delay the first.
        let done = usize::from(count > 0 && self.write_publication(id, 0, message.as_ref()));
        if done < count || has_group {
            self.distribute_from(done, id, message);
        }
        sequence
    }

    #[inline(never)]
    fn distribute_from(&mut self, first: usize, id: TopicId, message: impl Payload) {
        let (body, mut shared) = (message.as_ref(), None);
        for place in first..self.topics.all[id.0].direct.len() {
            let Topic { name, direct, .. } = &mut self.topics.all[id.0];
            let (key, alias) = &mut direct[place];
            if let Some(Connection { mux: Some(mux), .. }) = self.connections.get(key.connection) {
                mux.update_alias(name, alias);
            }
            if !self.write_publication(id, place, body) {
                let payload = shared.get_or_insert_with(|| message.share()).clone();
                self.queue_publication(self.topics.all[id.0].direct[place].0, id, payload);
            }
        }
        if self.topics.all[id.0].group.is_some() {
            self.publish_to_group(id, body, || shared.unwrap_or_else(|| message.share()));
        }
    }

    /// Writes the topic's latest message for the subscriber in this place now, or returns false.
    #[inline(always)]
    fn write_publication(&mut self, id: TopicId, place: usize, body: &[u8]) -> bool {
        let Topic { name, sequence, direct, .. } = &self.topics.all[id.0];
        let (key, alias) = direct[place];
        let token = key.connection;
        if let Some(Connection { mux: Some(mux), .. }) = self.connections.get_mut(token)
            && mux.prepare_publication(key, name, alias)
            && let head = NamedHead::encode(key.id(), alias, *sequence)
            && self.write_frame(token, FrameKind::Publication, head, body)
            && let Some(mux) = self.mux(token)
        {
            mux.commit_item(key.id(), body.len());
            return true;
        }
        false
    }

    #[inline(never)]
    fn queue_publication(&mut self, key: Key, id: TopicId, payload: Bytes) {
        let Topic { name, sequence, .. } = &self.topics.all[id.0];
        let entry = Entry::Publication { topic: name.clone(), sequence: *sequence, payload };
        let holds = self
            .with_mux(key.connection, |mux, ledger| !mux.closing && mux.offer(key, entry, ledger));
        if holds == Some(true) {
            self.topics.holders.insert(key);
        }
    }

    /// Workers that publish the same messages in the same order share an epoch.
    pub(crate) fn set_epoch(&mut self, epoch: u64) {
        self.topics.epoch = epoch;
    }

    pub(super) fn add_subscriber(
        &mut self,
        key: Key,
        pattern: Name,
        lag: Lag,
        group: Option<GroupCode>,
    ) {
        let subscriber = Subscriber { pattern, lag, group };
        let (mut position, mut marks) = (0u64, Vec::new());
        for (place, topic) in self.topics.all.iter_mut().enumerate() {
            if topic.offer_to(key, &subscriber) {
                position += topic.sequence;
                self.topics.news.push_back(TopicId(place));
                if topic.group.as_ref().is_some_and(|group| group.members.last() == Some(&key)) {
                    marks.push((topic.name.clone(), topic.sequence));
                }
            }
        }
        self.topics.subscribers.insert(key, subscriber);
        let confirmed = Signal::Confirmed { epoch: self.topics.epoch, position };
        self.with_mux(key.connection, |mux, _| mux.confirm(key, lag, marks, confirmed));
    }

    pub(super) fn report_lagging(&mut self, key: Key, handler: &mut impl Handler) {
        if let Some(Subscriber { pattern, lag, .. }) = self.topics.subscribers.get(&key) {
            let (connection, pattern, lag) = (ConnectionId(key.connection), pattern.clone(), *lag);
            handler(self, Event::Lagging { connection, pattern: &pattern, lag });
        }
    }

    pub(super) fn report_topics(&mut self, handler: &mut impl Handler) {
        for _ in 0..self.topics.news.len() {
            let Some(id) = self.topics.news.pop_front() else { break };
            let lacks_room = self.lacks_room(id);
            let topic = &mut self.topics.all[id.0];
            let count = topic.subscribers();
            let changed = std::mem::replace(&mut topic.reported, count) != count;
            let writable = topic.refused && !lacks_room;
            topic.refused &= lacks_room;
            self.topics.refused.retain(|each| *each != id);
            self.topics.refused.extend(topic.refused.then_some(id));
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
