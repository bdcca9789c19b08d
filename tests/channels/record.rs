//! All that a worker has been told, checked for order as it comes, and the methods that it serves.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use verbline::{Bytes, CallId, ConnectionId, Error, Event, Lag, Metadata, StreamId};
use verbline::{SubscriptionId, TopicId, Worker};

/// `hold` leaves its answer to the test. `grow` replies with as many bytes as it is asked for.
/// `relay` has the caller echo the request before it replies.
pub const METHODS: [&str; 6] = ["echo", "hold", "grow", "relay", "fail", "panic"];

/// What the method `panic` panics with.
pub struct Deliberate;

pub struct Arrival<Id> {
    pub id: Id,
    pub payload: Bytes,
    pub metadata: Metadata,
    pub timeout: Option<Duration>,
}

#[derive(Default)]
pub struct Stream {
    pub messages: Vec<Bytes>,
    pub finished: bool,
    pub writable: bool,
    pub end: Option<Option<Error>>,
}

#[derive(Default)]
pub struct Subscription {
    pub position: Option<u64>,
    pub delivered: u64,
    pub missing: u64,
    /// Each topic's last sequence number, and the losses reported on it since.
    pub topics: BTreeMap<String, (u64, u64)>,
    /// The first thousand, and the last.
    pub payloads: Vec<Bytes>,
    pub end: Option<Option<Error>>,
}

impl Subscription {
    pub fn accounted(&self) -> u64 {
        self.delivered + self.missing
    }

    fn topic(&mut self, name: &str) -> &mut (u64, u64) {
        if !self.topics.contains_key(name) {
            self.topics.insert(name.into(), (0, 0));
        }
        self.topics.get_mut(name).unwrap()
    }

    fn deliver(&mut self, topic: &str, sequence: u64, payload: Bytes) {
        let late = self.position.expect("a publication came before the confirmation") > 0;
        let (last, lost) = std::mem::replace(self.topic(topic), (sequence, 0));
        assert!(sequence == last + lost + 1 || (late && last == 0), "{last}+{lost}, {sequence}");
        self.delivered += 1;
        self.payloads.truncate(1000);
        self.payloads.push(payload);
    }
}

#[derive(Default)]
pub struct Record {
    pub connected: Vec<ConnectionId>,
    pub writable: BTreeSet<ConnectionId>,
    pub closed: BTreeMap<ConnectionId, Option<Error>>,
    pub messages: Vec<Bytes>,
    pub requests: Vec<Arrival<CallId>>,
    pub cancelled: BTreeMap<CallId, Error>,
    pub replies: BTreeMap<CallId, Result<Bytes, Error>>,
    pub opened: Vec<Arrival<StreamId>>,
    pub streams: BTreeMap<StreamId, Stream>,
    pub subscriptions: BTreeMap<SubscriptionId, Subscription>,
    pub lagging: Vec<(ConnectionId, String, Lag)>,
    pub writable_topics: BTreeSet<TopicId>,
    pub subscribers: BTreeMap<TopicId, usize>,
    pub panics: usize,
    relayed: BTreeMap<CallId, CallId>,
}

impl Record {
    pub fn note(&mut self, worker: &mut Worker, event: Event<'_>) {
        match event {
            Event::Connected { connection, .. } => self.connected.push(connection),
            Event::Message { payload, .. } => self.messages.push(worker.keep(payload)),
            Event::Writable { connection, .. } => {
                self.check_open(connection);
                self.writable.insert(connection);
            }
            Event::Closed { connection, error, .. } => {
                self.check_open(connection);
                self.closed.insert(connection, error.cloned());
            }
            Event::Request { call, method, payload, metadata, timeout, .. } => {
                self.check_open(call.connection());
                let (kept, metadata) = (worker.keep(payload), metadata.clone());
                self.requests.push(Arrival { id: call, payload: kept, metadata, timeout });
                self.handle(worker, call, method, payload);
            }
            Event::Cancelled { call, error, .. } => {
                self.check_open(call.connection());
                assert!(self.cancelled.insert(call, error.clone()).is_none(), "cancelled twice");
            }
            Event::Reply { call, result, .. } => {
                self.check_open(call.connection());
                if let Some(first) = self.relayed.remove(&call) {
                    _ = match result {
                        Ok(reply) => worker.reply(first, reply),
                        Err(error) => worker.reject(first, error),
                    };
                }
                let result = result.map(|reply| worker.keep(reply)).map_err(Error::clone);
                assert!(self.replies.insert(call, result).is_none(), "a call ended twice");
            }
            Event::StreamOpened { stream, metadata, timeout, .. } => {
                let (payload, metadata) = (Bytes::new(), metadata.clone());
                self.stream(stream);
                self.opened.push(Arrival { id: stream, payload, metadata, timeout });
            }
            Event::StreamMessage { stream, payload, .. } => {
                let stream = self.stream(stream);
                assert!(!stream.finished, "a message came after the finish");
                stream.messages.push(worker.keep(payload));
            }
            Event::StreamFinished { stream, .. } => {
                assert!(!std::mem::replace(&mut self.stream(stream).finished, true));
            }
            Event::StreamWritable { stream, .. } => self.stream(stream).writable = true,
            Event::StreamClosed { stream, error, .. } => {
                self.stream(stream).end = Some(error.cloned());
            }
            Event::Subscribed { subscription, position, .. } => {
                assert!(self.subscription(subscription).position.replace(position).is_none());
            }
            Event::Publication { subscription, topic, sequence, payload, .. } => {
                self.subscription(subscription).deliver(topic, sequence, worker.keep(payload));
            }
            Event::Gap { subscription, topic, missing, .. } => {
                assert!(missing > 0);
                let subscription = self.subscription(subscription);
                subscription.missing += missing;
                topic.into_iter().for_each(|topic| subscription.topic(topic).1 += missing);
            }
            Event::Unsubscribed { subscription, error, .. } => {
                self.subscription(subscription).end = Some(error.cloned());
            }
            Event::Lagging { connection, pattern, lag, .. } => {
                self.check_open(connection);
                self.lagging.push((connection, pattern.into(), lag));
            }
            Event::TopicWritable { topic, .. } => _ = self.writable_topics.insert(topic),
            Event::Subscribers { topic, count, .. } => _ = self.subscribers.insert(topic, count),
            _ => {}
        }
    }

    /// An answer can fail, if it is too large or its call has just ended. The caller sees that.
    fn handle(&mut self, worker: &mut Worker, call: CallId, method: &str, request: &[u8]) {
        _ = match method {
            "hold" => Ok(()),
            "grow" => {
                let len = usize::from_le_bytes(request.try_into().unwrap());
                worker.reply(call, &pattern(len, len))
            }
            "relay" => match worker.call(call.connection(), "echo", request) {
                Ok(second) => return self.relayed.extend([(second, call)]),
                Err(error) => worker.reject(call, error),
            },
            "fail" => worker.reject(call, String::from_utf8_lossy(request)),
            "panic" => std::panic::resume_unwind(Box::new(Deliberate)),
            _ => worker.reply(call, request),
        };
    }

    fn check_open(&self, connection: ConnectionId) {
        assert!(!self.closed.contains_key(&connection), "an event came after the close");
    }

    fn stream(&mut self, id: StreamId) -> &mut Stream {
        self.check_open(id.connection());
        let stream = self.streams.entry(id).or_default();
        assert!(stream.end.is_none(), "an event came after the stream's end");
        stream
    }

    fn subscription(&mut self, id: SubscriptionId) -> &mut Subscription {
        self.check_open(id.connection());
        let subscription = self.subscriptions.entry(id).or_default();
        assert!(subscription.end.is_none(), "an event came after the subscription's end");
        subscription
    }
}

/// Bytes that differ with `seed` and along their length. The first eight are `seed`.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    // Of a prime length, so that no chunk can stand in for another.
    let noise =
        (0..len.min(1021)).map(|at| ((seed * 8 + at).wrapping_mul(0x9e37_79b9) >> 13) as u8);
    let mut bytes = noise.collect::<Vec<_>>().repeat(len.div_ceil(1021));
    bytes.truncate(len);
    bytes.iter_mut().zip(seed.to_le_bytes()).for_each(|(byte, of_seed)| *byte = of_seed);
    bytes
}
