//! A reactor's copy of its node's topics, and what it tells the publishers.

use std::collections::BTreeMap;
use std::net::IpAddr;

use bytes::Bytes;

use super::Core;
use crate::node::command::Answer;
use crate::node::publisher::TopicIndex;
use crate::proto::lag::ENTRY_COST;
use crate::{DatagramAddress, TopicId, Transport, Worker};

struct Topic {
    id: TopicId,
    subscribers: usize,
    held: bool,
}

#[derive(Default)]
pub(super) struct Topics {
    all: Vec<Topic>,
    indices: BTreeMap<TopicId, TopicIndex>,
    /// The cost of what has been published since the publishers were last told.
    published: usize,
    groups: Vec<(Transport, IpAddr)>,
}

impl Core {
    pub(super) fn add_topic(
        &mut self,
        worker: &mut Worker,
        name: &str,
        group: Option<DatagramAddress>,
    ) {
        let id = match group {
            Some(group) => worker.add_multicast_topic(name, group, self.index == 0),
            None => worker.topic(name),
        };
        let id = id.expect("the node has checked the name and the count");
        self.topics.indices.insert(id, TopicIndex(self.topics.all.len()));
        self.topics.all.push(Topic { id, subscribers: 0, held: false });
        self.on_subscribers(id, worker.subscribers(id));
    }

    /// It is never refused. What is in transit when a subscriber fills up is all that overshoots.
    pub(super) fn publish(&mut self, worker: &mut Worker, index: TopicIndex, message: &Bytes) {
        let topic = &mut self.topics.all[index.0];
        worker.distribute(topic.id, message);
        self.topics.published += ENTRY_COST + message.len();
        if !topic.held && worker.is_held(topic.id) {
            topic.held = true;
            self.shared.topics.lock().all[index.0].held += 1;
        }
    }

    pub(super) fn report_published(&mut self) {
        let cost = std::mem::take(&mut self.topics.published);
        if cost > 0 {
            self.shared.topics.update(|topics| topics.in_transit -= cost);
        }
    }

    pub(super) fn on_topic_writable(&mut self, id: TopicId) {
        if let Some(&TopicIndex(index)) = self.topics.indices.get(&id)
            && std::mem::take(&mut self.topics.all[index].held)
        {
            self.shared.topics.update(|topics| topics.all[index].held -= 1);
        }
    }

    pub(super) fn on_subscribers(&mut self, id: TopicId, count: usize) {
        let Some(&TopicIndex(index)) = self.topics.indices.get(&id) else { return };
        let before = std::mem::replace(&mut self.topics.all[index].subscribers, count);
        self.shared.topics.update(|topics| {
            let total = &mut topics.all[index].subscribers;
            *total = *total + count - before;
        });
    }

    pub(super) fn join(
        &mut self,
        worker: &mut Worker,
        transport: Transport,
        group: IpAddr,
        answer: &Answer<(DatagramAddress, usize)>,
    ) {
        let joined = worker.join(transport, group);
        if joined.is_ok() && !self.topics.groups.contains(&(transport, group)) {
            self.topics.groups.push((transport, group));
        }
        let joined = joined.map(|group| (group, worker.longest_multicast("", group)));
        answer.update(|answer| *answer = Some(joined));
    }

    /// A failed QP has left its groups. Subscribers see what that costs as gaps.
    pub(super) fn rejoin(&mut self, worker: &mut Worker) {
        for &(transport, group) in &self.topics.groups {
            if let Err(error) = worker.join(transport, group) {
                tracing::warn!(%error, %group, "cannot join a multicast group again");
            }
        }
    }
}
