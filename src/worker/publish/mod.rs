//! Getting a publication to each subscriber of its topic.

mod metrics;
mod topics;

use bytes::Bytes;

pub(crate) use self::topics::MAX_TOPICS;
use self::topics::Topic;
pub(super) use self::topics::Topics;
use super::calls::Payload;
use super::connection::Connection;
use super::{TopicId, Worker};
use crate::SendError;
use crate::proto::lag::Entry;
use crate::proto::mux::Key;
use crate::wire::channel::NamedHead;
use crate::wire::packet::FrameKind;

impl Worker {
    /// Sends `message` to every subscriber of a topic, and returns its sequence number. It never
    /// blocks. If it has to wait for any of them, one copy is kept for all.
    ///
    /// # Errors
    ///
    /// [`SendError::Full`] while a subscriber that is [waited for](crate::Lag::Wait) lags, until
    /// [`Event::TopicWritable`](crate::Event::TopicWritable). Nobody gets a message that is refused.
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

    /// Whether a publisher should wait. If so, `Event::TopicWritable` will follow.
    pub(crate) fn is_held(&mut self, id: TopicId) -> bool {
        let held = self.lacks_room(id);
        if held {
            self.topics.await_room(id);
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
        topic.bytes += message.as_ref().len() as u64;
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
            let (key, shortcut) = &mut direct[place];
            if let Some(Connection { mux: Some(mux), .. }) =
                self.connections.get_mut(key.connection)
            {
                mux.renew(shortcut, *key, name);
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
        let Topic { sequence, direct, .. } = &self.topics.all[id.0];
        let (key, shortcut) = direct[place];
        let token = key.connection;
        if let Some(Connection { mux: Some(mux), .. }) = self.connections.get_mut(token)
            && let Some(alias) = mux.take(shortcut, key)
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
}
