//! What tests do in a world, each waiting for as long as it takes.

use verbline::{Bytes, CallId, CallOptions, Error, ErrorKind, Lag, Outcome, SendError};
use verbline::{StreamId, SubscribeOptions, SubscriptionId, TopicId};

use crate::record::{Stream, Subscription};
use crate::world::{End, World};

/// An id, with the member that it belongs to.
pub type At<Id> = (usize, Id);

pub fn verdict(error: &Error) -> (ErrorKind, Outcome) {
    (error.kind(), error.outcome())
}

fn unless_full<T>(outcome: Result<T, SendError>) -> Option<T> {
    (!matches!(outcome, Err(SendError::Full))).then(|| outcome.unwrap())
}

impl World {
    #[track_caller]
    pub fn call(&mut self, end: End, method: &str, request: &[u8]) -> At<CallId> {
        self.call_with(end, method, request, &CallOptions::new())
    }

    #[track_caller]
    pub fn call_with(
        &mut self,
        End(member, connection): End,
        method: &str,
        request: &[u8],
        options: &CallOptions,
    ) -> At<CallId> {
        let call = self.until_some("the call is accepted", |world| {
            unless_full(world.worker(member).call_with(connection, method, request, options))
        });
        (member, call)
    }

    #[track_caller]
    pub fn reply_to(&mut self, (member, call): At<CallId>) -> Result<Bytes, Error> {
        self.until_some("the call ends", |world| world.record(member).replies.get(&call).cloned())
    }

    #[track_caller]
    pub fn ask(&mut self, end: End, method: &str, request: &[u8]) -> Result<Bytes, Error> {
        let call = self.call(end, method, request);
        self.reply_to(call)
    }

    /// A round trip, which what was sent before has had time to overtake.
    #[track_caller]
    pub fn prove(&mut self, end: End) {
        assert_eq!(self.ask(end, "echo", b"proof").unwrap(), b"proof"[..]);
    }

    /// Makes a call that `far` leaves unanswered, and returns each side's id for it.
    #[track_caller]
    pub fn hold(&mut self, near: End, far: End, options: &CallOptions) -> (At<CallId>, CallId) {
        let before = self.record(far.0).requests.len();
        let call = self.call_with(near, "hold", b"held", options);
        let held = self.until_some("the request arrives", |world| {
            Some(world.record(far.0).requests.get(before)?.id)
        });
        (call, held)
    }

    #[track_caller]
    pub fn until_cancelled(&mut self, member: usize, call: CallId) -> Error {
        self.until_some("it is cancelled", |world| {
            world.record(member).cancelled.get(&call).cloned()
        })
    }

    /// Returns the opening side, then the serving one.
    #[track_caller]
    pub fn open(&mut self, near: End, far: End) -> (At<StreamId>, At<StreamId>) {
        let before = self.record(far.0).opened.len();
        let ours = self.worker(near.0).open(near.1, "talk").unwrap();
        let theirs = self.until_some("the stream opens", |world| {
            Some(world.record(far.0).opened.get(before)?.id)
        });
        ((near.0, ours), (far.0, theirs))
    }

    pub fn stream(&mut self, (member, stream): At<StreamId>) -> &mut Stream {
        self.record(member).streams.entry(stream).or_default()
    }

    #[track_caller]
    pub fn write(&mut self, (member, stream): At<StreamId>, message: &[u8]) {
        self.until_some("the message is accepted", |world| {
            unless_full(world.worker(member).write(stream, message))
        });
    }

    /// Writes without polling until the stream is full, and returns how many times.
    pub fn fill(&mut self, (member, stream): At<StreamId>, message: &[u8]) -> usize {
        std::iter::from_fn(|| unless_full(self.worker(member).write(stream, message))).count()
    }

    #[track_caller]
    pub fn until_read(&mut self, stream: At<StreamId>, count: usize) -> &[Bytes] {
        self.until("the messages arrive", |world| {
            let Stream { messages, end, .. } = world.stream(stream);
            assert!(messages.len() >= count || end.is_none(), "{end:?}");
            messages.len() >= count
        });
        &self.stream(stream).messages
    }

    #[track_caller]
    pub fn end_of(&mut self, stream: At<StreamId>) -> Option<Error> {
        self.until_some("the stream ends", |world| world.stream(stream).end.clone())
    }

    #[track_caller]
    pub fn subscribe(&mut self, end: End, pattern: &str, lag: Lag) -> At<SubscriptionId> {
        self.subscribe_with(end, pattern, &SubscribeOptions::new().lag(lag))
    }

    #[track_caller]
    pub fn subscribe_with(
        &mut self,
        End(member, connection): End,
        pattern: &str,
        options: &SubscribeOptions,
    ) -> At<SubscriptionId> {
        let id =
            (member, self.worker(member).subscribe_with(connection, pattern, options).unwrap());
        self.until("it is confirmed", |world| world.subscription(id).position.is_some());
        id
    }

    pub fn subscription(&mut self, (member, id): At<SubscriptionId>) -> &mut Subscription {
        self.record(member).subscriptions.entry(id).or_default()
    }

    pub fn pause_subscription(&mut self, (member, id): At<SubscriptionId>, paused: bool) {
        self.worker(member).pause_subscription(id, paused);
    }

    pub fn topic(&mut self, member: usize, name: &str) -> At<TopicId> {
        (member, self.worker(member).topic(name).unwrap())
    }

    /// If it is refused, it tries again only once it has been told to.
    #[track_caller]
    pub fn publish(&mut self, (member, topic): At<TopicId>, message: &[u8]) -> u64 {
        loop {
            if let Some(sequence) = unless_full(self.worker(member).publish(topic, message)) {
                return sequence;
            }
            self.until("it is writable", |world| {
                world.record(member).writable_topics.remove(&topic)
            });
        }
    }

    /// Waits until exactly `count` messages have been delivered or reported missing.
    #[track_caller]
    pub fn until_accounted(&mut self, id: At<SubscriptionId>, count: u64) -> &Subscription {
        self.until("all are accounted for", |world| {
            let subscription = world.subscription(id);
            subscription.accounted() >= count || subscription.end.is_some()
        });
        let subscription = self.subscription(id);
        assert_eq!(subscription.accounted(), count, "{:?}", subscription.end);
        subscription
    }

    #[track_caller]
    pub fn until_unsubscribed(&mut self, id: At<SubscriptionId>) -> Option<Error> {
        self.until_some("the subscription ends", |world| world.subscription(id).end.clone())
    }
}
