//! Publishing from a `Node`.
//!
//! Every reactor gets every publication, in one order, so that a subscriber sees the same sequence
//! numbers whichever reactor it is connected to. They share the payload.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;

use super::command::{Answer, Command};
use super::shared::Handle;
use super::{Node, Operation};
use crate::proto::lag::ENTRY_COST;
use crate::proto::topic;
use crate::wire::name::Name;
use crate::worker::node::MAX_TOPICS;
use crate::{DatagramAddress, Error, ErrorKind, SendError, Transport};

/// What may be on its way to each reactor.
const IN_TRANSIT_LIMIT: usize = 256 << 10;

/// A topic's place in the order in which they were made.
#[derive(Clone, Copy, Debug)]
pub(super) struct TopicIndex(pub usize);

pub(super) struct Topic {
    group: Option<DatagramAddress>,
    longest: usize,
    sequence: u64,
    pub subscribers: usize,
    /// The number of reactors on which it waits for a subscriber.
    pub held: usize,
}

#[derive(Default)]
pub(super) struct Topics {
    pub all: Vec<Topic>,
    by_name: BTreeMap<Name, TopicIndex>,
    /// Summed over the reactors.
    pub in_transit: usize,
    /// Those that have been joined, with the room in their datagrams.
    groups: Vec<(DatagramAddress, usize)>,
}

/// The means to publish on one topic. Clones share its sequence numbers.
#[derive(Clone)]
pub struct Publisher {
    node: Handle,
    topic: Name,
    index: TopicIndex,
}

impl Node {
    /// The publisher of a topic, which lasts as long as the node. A topic is up to 200 bytes of
    /// parts joined by dots, without spaces, `*` or `>`.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the topic is malformed, and
    /// [`Exhausted`](ErrorKind::Exhausted) if the node has 65,536 of them.
    pub fn publisher(&self, topic: &str) -> Result<Publisher, Error> {
        self.add_topic(topic, None)
    }

    /// Joins a multicast group on every reactor, and returns its address. Each reactor stands
    /// still while it does what [`Worker::join`](crate::Worker::join) does.
    ///
    /// If this is dropped before it is ready, some reactors may have joined. Join again before
    /// using the group.
    ///
    /// # Errors
    ///
    /// As for [`Worker::join`](crate::Worker::join).
    pub fn join(
        &self,
        transport: Transport,
        group: IpAddr,
    ) -> Operation<impl Future<Output = Result<DatagramAddress, Error>> + Send + '_> {
        Operation::new(&self.0, async move {
            let mut joined = Err(Error::shut_down());
            for commands in &self.0.commands {
                let answer = Answer::default();
                commands.request(Command::Join(transport, group, Arc::clone(&answer)));
                joined = Ok(answer.until(Option::take).await?);
            }
            let (joined, groups) = (joined?, &mut self.0.topics.lock().groups);
            groups.extend((!groups.contains(&joined)).then_some(joined));
            Ok(joined.0)
        })
    }

    /// Like [`publisher`](Self::publisher), for a best-effort topic that is sent once to a group
    /// that the node has [joined](Self::join). [`Worker::multicast`](crate::Worker::multicast) has
    /// the limits.
    ///
    /// # Errors
    ///
    /// Also [`InvalidInput`](ErrorKind::InvalidInput) if the node is not in the group, or the topic
    /// exists without it.
    pub fn multicast(&self, topic: &str, group: DatagramAddress) -> Result<Publisher, Error> {
        self.add_topic(topic, Some(group))
    }

    fn add_topic(&self, name: &str, group: Option<DatagramAddress>) -> Result<Publisher, Error> {
        let topic = topic::topic(name).map_err(|why| Error::bad_name("topic", name, why))?;
        let invalid =
            |why| Error::new(ErrorKind::InvalidInput, format!("cannot multicast {name:?}: {why}"));
        let mut topics = self.0.topics.lock();
        let index = match topics.by_name.get(name) {
            Some(index) if group.is_some() && group != topics.all[index.0].group => {
                return Err(invalid("the topic exists without that group"));
            }
            Some(&index) => index,
            None if topics.all.len() == MAX_TOPICS => return Err(Error::too_many_topics()),
            None => {
                let mut longest = self.0.settings.max_message_len;
                if let Some(group) = group {
                    let joined = topics.groups.iter().find(|(each, _)| *each == group);
                    let (_, room) = joined
                        .ok_or_else(|| invalid("the node is not in that group; call `join`"))?;
                    longest = longest.min(room.saturating_sub(name.len()));
                }
                let index = TopicIndex(topics.all.len());
                topics.all.push(Topic { group, longest, sequence: 0, subscribers: 0, held: 0 });
                topics.by_name.insert(topic.clone(), index);
                self.0
                    .commands
                    .iter()
                    .for_each(|it| it.push(Command::AddTopic(topic.clone(), group)));
                index
            }
        };
        Ok(Publisher { node: self.0.clone(), topic, index })
    }
}

impl Publisher {
    /// The topic's name.
    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// Sends a message to every subscriber, and returns its sequence number. It waits while a
    /// subscriber that is [waited for](crate::Lag::Wait) lags. The message is stored once, however
    /// many subscribe.
    ///
    /// # Errors
    ///
    /// [`TooLarge`](ErrorKind::TooLarge), or [`Closed`](ErrorKind::Closed) once the node is
    /// shutting down.
    pub fn publish<M: Into<Bytes>>(
        &self,
        message: M,
    ) -> Operation<impl Future<Output = Result<u64, Error>> + Send + use<'_, M>> {
        let message = message.into();
        Operation::new(
            &self.node,
            self.node.topics.until(move |topics| self.offer(topics, &message)),
        )
    }

    /// Like [`publish`](Self::publish), but never waits.
    ///
    /// # Errors
    ///
    /// Also [`Full`](ErrorKind::Full), if a subscriber or a reactor is behind.
    pub fn try_publish(&self, message: impl Into<Bytes>) -> Result<u64, Error> {
        let message = message.into();
        self.offer(&mut self.node.topics.lock(), &message)
            .unwrap_or_else(|| Err(SendError::Full.into()))
    }

    /// How many subscriptions match the topic. A new one is counted a moment after it is in force.
    pub fn subscribers(&self) -> usize {
        self.node.topics.lock().all[self.index.0].subscribers
    }

    /// Waits until at least `count` subscriptions match the topic.
    ///
    /// # Errors
    ///
    /// [`Closed`](ErrorKind::Closed) once the node is shutting down.
    pub fn wait_for_subscribers(
        &self,
        count: usize,
    ) -> Operation<impl Future<Output = Result<(), Error>> + Send + '_> {
        Operation::new(
            &self.node,
            self.node.topics.until(move |topics| {
                let enough = topics.all[self.index.0].subscribers >= count;
                enough.then_some(Ok(())).or_else(|| self.node.check_running().err().map(Err))
            }),
        )
    }

    fn offer(&self, topics: &mut Topics, message: &Bytes) -> Option<Result<u64, Error>> {
        let (topic, reactors) = (&mut topics.all[self.index.0], &self.node.commands);
        let (len, limit) = (message.len(), topic.longest);
        if let Err(error) = self.node.check_running() {
            return Some(Err(error));
        }
        if len > limit {
            return Some(Err(SendError::TooLarge { len, limit }.into()));
        }
        if topic.held > 0 || topics.in_transit >= IN_TRANSIT_LIMIT * reactors.len() {
            return None;
        }
        topic.sequence += 1;
        topics.in_transit += (ENTRY_COST + len) * reactors.len();
        reactors.iter().for_each(|each| each.push(Command::Publish(self.index, message.clone())));
        Some(Ok(topic.sequence))
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher").field("topic", &self.topic).finish_non_exhaustive()
    }
}
