//! Topics that go to a UD multicast group: one datagram, however many subscribe.
//!
//! Nothing is sent again. A subscriber sees a loss from the next sequence number, or from a mark
//! that follows over its connection once the datagrams have had time to arrive.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use verbline_transport::device::QpNumber;
use verbline_transport::queue::Destination;
use zerocopy::{FromBytes, IntoBytes};

use super::datagram_send::transmit;
use super::publish::MAX_TOPICS;
use super::{Event, Handler, SubscriptionId, TopicId, Worker};
use crate::proto::lag::ENTRY_COST;
use crate::proto::mux::Key;
use crate::proto::topic;
use crate::wire::channel::MulticastHead;
use crate::wire::name::Name;
use crate::wire::packet::{Flow, Token};
use crate::{DatagramAddress, Error, ErrorKind};

/// A datagram that is later than this may count as lost.
const MARK_INTERVAL: Duration = Duration::from_millis(25);

/// The multicast side of a topic.
pub(super) struct Group {
    pub address: DatagramAddress,
    pub members: Vec<Key>,
    /// The longest payload that fits a datagram.
    pub longest: usize,
    /// Where several workers publish a topic together, only one sends its datagrams.
    sends: bool,
    /// The sequence number at the last tick, while the topic is on the list for marks.
    ripe: Option<u64>,
}

/// A subscription that takes datagrams.
struct Listener {
    group: DatagramAddress,
    pattern: Name,
    /// Known once it is confirmed.
    epoch: Option<u64>,
    /// The last sequence number on each topic that has been delivered or reported missing.
    accounted: BTreeMap<Name, u64>,
}

impl Listener {
    /// Moves a topic on to `sequence`, and returns by how much, if that is forward.
    fn advance(&mut self, topic: &str, sequence: u64) -> Option<u64> {
        if !self.accounted.contains_key(topic) && self.accounted.len() < MAX_TOPICS {
            self.accounted.insert(Name::new(topic).ok()?, 0);
        }
        let last = self.accounted.get_mut(topic).filter(|last| **last < sequence)?;
        Some(sequence - std::mem::replace(last, sequence))
    }
}

#[derive(Default)]
pub(super) struct Multicast {
    listeners: BTreeMap<Key, Listener>,
    /// Publications that wait for room on the queue, with their sequence numbers.
    waiting: VecDeque<(TopicId, u64, Bytes)>,
    waiting_cost: usize,
    unmarked: Vec<TopicId>,
    next_tick: Option<Instant>,
}

impl Multicast {
    pub fn is_full(&self, limit: usize) -> bool {
        self.waiting_cost > limit
    }

    pub fn listen(&mut self, key: Key, group: DatagramAddress, pattern: Name) {
        let listener = Listener { group, pattern, epoch: None, accounted: BTreeMap::new() };
        self.listeners.insert(key, listener);
    }

    pub fn confirm(&mut self, key: Key, epoch: u64) {
        self.listeners.entry(key).and_modify(|listener| listener.epoch = Some(epoch));
    }

    pub fn forget(&mut self, key: Key) {
        self.listeners.remove(&key);
    }

    /// Returns how many messages the mark shows to be lost. Those before the confirmation only
    /// say where each topic stands.
    pub fn on_mark(&mut self, key: Key, topic: &str, sequence: u64) -> Option<u64> {
        let listener = self.listeners.get_mut(&key)?;
        listener.advance(topic, sequence).filter(|_| listener.epoch.is_some())
    }
}

impl Worker {
    /// Like [`topic`](Self::topic), for one that is sent once to a group that the worker has
    /// [joined](Self::join). Subscribers that [name that group](crate::SubscribeOptions::multicast)
    /// get it from there at best effort, and the others over their connections.
    ///
    /// Each message must fit one datagram with the topic's name and 17 bytes more. Anyone on the
    /// fabric can read and forge datagrams.
    ///
    /// # Errors
    ///
    /// As for [`topic`](Self::topic), and [`InvalidInput`](ErrorKind::InvalidInput) if the worker
    /// is not in the group, or the topic exists without it.
    pub fn multicast(&mut self, name: &str, group: DatagramAddress) -> Result<TopicId, Error> {
        let invalid =
            |why| Error::new(ErrorKind::InvalidInput, format!("cannot multicast {name:?}: {why}"));
        if !self.has_joined(group) {
            return Err(invalid("the worker is not in that group; call `join`"));
        }
        match self.find_topic(name) {
            Some((id, topic)) if topic.group.as_ref().is_some_and(|it| it.address == group) => {
                Ok(id)
            }
            Some(_) => Err(invalid("the topic exists without that group")),
            None => self.add_multicast_topic(name, group, true),
        }
    }

    pub(crate) fn add_multicast_topic(
        &mut self,
        name: &str,
        address: DatagramAddress,
        sends: bool,
    ) -> Result<TopicId, Error> {
        let longest = self.longest_multicast(name, address);
        self.add_topic(
            name,
            Some(Group { address, members: Vec::new(), longest, sends, ripe: None }),
        )
    }

    pub(crate) fn longest_multicast(&self, topic: &str, group: DatagramAddress) -> usize {
        let datagram = self.max_datagram_len(group.transport()).unwrap_or(0);
        datagram.saturating_sub(size_of::<MulticastHead>() + topic.len())
    }

    pub(super) fn has_joined(&self, group: DatagramAddress) -> bool {
        self.datagrams.on(group.transport()).is_some_and(|binding| binding.group(group).is_some())
            || self.datagrams.rejoining.awaits(group)
    }

    #[inline(never)]
    pub(super) fn publish_to_group(
        &mut self,
        id: TopicId,
        body: &[u8],
        shared: impl FnOnce() -> Bytes,
    ) {
        let topic = &mut self.topics.all[id.0];
        let Some(group) = &mut topic.group else { return };
        let (sequence, sends) = (topic.sequence, group.sends);
        if group.ripe.is_none() && !group.members.is_empty() {
            group.ripe = Some(sequence - 1);
            self.multicast.unmarked.push(id);
            let now = || self.outlets.environment.now() + MARK_INTERVAL;
            self.agenda.wake_at(*self.multicast.next_tick.get_or_insert_with(now));
        }
        if sends && !(self.multicast.waiting.is_empty() && self.send_to_group(id, sequence, body)) {
            self.multicast.waiting.push_back((id, sequence, shared()));
            self.multicast.waiting_cost += ENTRY_COST + body.len();
            self.await_room_for_datagrams();
        }
    }

    /// Returns false if the queue has no room. If the group has been left, the message is lost.
    fn send_to_group(&mut self, id: TopicId, sequence: u64, payload: &[u8]) -> bool {
        let topic = &self.topics.all[id.0];
        let Some((binding, group)) =
            topic.group.as_deref().and_then(|Group { address, .. }| {
                let binding = self.datagrams.on(address.transport())?;
                Some((binding, binding.group(*address)?))
            })
        else {
            return true;
        };
        let (epoch, topic_len) = (self.topics.epoch.into(), topic.name.len() as u8);
        let head = MulticastHead { epoch, sequence: sequence.into(), topic_len };
        let destination = Destination::Datagram(Arc::clone(&group.handle), QpNumber::MULTICAST);
        let queue = &mut self.outlets.ports[binding.port.0].queue;
        let parts = [head.as_bytes(), topic.name.as_bytes(), payload];
        let marked = Flow { control: true, ..Flow::default() };
        let too_long = parts.iter().map(|part| part.len()).sum::<usize>() > binding.max_len();
        let done = too_long || transmit(queue, binding.qp, &destination, marked, &parts);
        queue.post_sends();
        done
    }

    /// Returns whether none is left.
    pub(super) fn send_waiting_publications(&mut self) -> bool {
        let was_full = self.multicast.is_full(self.settings.send_backlog);
        while let Some((id, sequence, payload)) = self.multicast.waiting.pop_front() {
            if !self.send_to_group(id, sequence, &payload) {
                self.multicast.waiting.push_front((id, sequence, payload));
                break;
            }
            self.multicast.waiting_cost -= ENTRY_COST + payload.len();
        }
        if was_full {
            self.topics.reconsider_refusals();
        }
        self.multicast.waiting.is_empty()
    }

    /// Marks what had been published a tick ago.
    pub(super) fn run_multicast_timer(&mut self, now: Instant) {
        if self.multicast.next_tick.take_if(|tick| *tick <= now).is_some() {
            for id in std::mem::take(&mut self.multicast.unmarked) {
                let unsent = self.multicast.waiting.iter().find(|(each, ..)| *each == id);
                let topic = &mut self.topics.all[id.0];
                let sent = unsent.map_or(topic.sequence, |(_, sequence, _)| sequence - 1);
                let Some(group) = &mut topic.group else { continue };
                let Some(ripe) = group.ripe.take() else { continue };
                if ripe < topic.sequence {
                    group.ripe = Some(sent);
                    self.multicast.unmarked.push(id);
                }
                self.mark(id, ripe, |_| true);
            }
            let ticking = !self.multicast.unmarked.is_empty();
            self.multicast.next_tick = ticking.then(|| now + MARK_INTERVAL);
        }
        self.multicast.next_tick.into_iter().for_each(|tick| self.agenda.wake_at(tick));
    }

    /// A connection that closes cannot wait for the next tick.
    pub(super) fn mark_multicast_for(&mut self, token: Token) {
        for id in self.multicast.unmarked.clone() {
            self.mark(id, self.topics.all[id.0].sequence, |member| member.connection == token);
        }
    }

    fn mark(&mut self, id: TopicId, sequence: u64, wanted: impl Fn(&&Key) -> bool) {
        let topic = &self.topics.all[id.0];
        for &key in topic.group.iter().flat_map(|group| &group.members).filter(wanted) {
            if let Some(connection) = self.connections.get_mut(key.connection) {
                connection.mux(&self.settings).mark(key, &topic.name, sequence);
                self.agenda.mark_due(connection);
            }
        }
    }

    pub(super) fn on_multicast(
        &mut self,
        group: DatagramAddress,
        datagram: &[u8],
        handler: &mut impl Handler,
    ) {
        let Some((head, topic, payload)) = decode(datagram) else { return self.stray_packets += 1 };
        let (epoch, sequence) = (head.epoch.get(), head.sequence.get());
        let mut after = std::ops::Bound::Unbounded;
        // By key, since the handler may subscribe and unsubscribe.
        while let Some((&key, listener)) =
            self.multicast.listeners.range_mut((after, std::ops::Bound::Unbounded)).next()
        {
            after = std::ops::Bound::Excluded(key);
            let wanted = (listener.group, listener.epoch) == (group, Some(epoch))
                && topic::matches(&listener.pattern, topic);
            let Some(step) = wanted.then(|| listener.advance(topic, sequence)).flatten() else {
                continue;
            };
            let subscription = SubscriptionId(key);
            if step > 1 {
                self.report_gap(key, Some(topic), step - 1, handler);
            }
            if self.multicast.listeners.contains_key(&key) {
                handler(self, Event::Publication { subscription, topic, sequence, payload });
            }
        }
    }
}

fn decode(datagram: &[u8]) -> Option<(&MulticastHead, &str, &[u8])> {
    let (head, rest) = MulticastHead::ref_from_prefix(datagram).ok()?;
    let (topic, payload) = rest.split_at_checked(head.topic_len.into())?;
    Some((head, str::from_utf8(topic).ok()?, payload))
}
