//! Acting on the channels' notices, and turning them into events.

use bytes::Bytes;

use super::channels::item;
use super::{CallId, ConnectionId, Event, Handler, StreamId, SubscriptionId, Worker};
use crate::Error;
use crate::proto::lag::Entry;
use crate::proto::mux::{Key, Notice, Purpose};

impl Worker {
    #[inline(always)]
    pub(super) fn has_news(&self) -> bool {
        self.ledger.notices.len() | self.topics.news.len() != 0
    }

    /// Only those that are there now, since a handler may cause one with each that it hears.
    #[inline(never)]
    pub(super) fn report_notices(&mut self, handler: &mut impl Handler) {
        for _ in 0..self.ledger.notices.len() {
            let Some((key, notice)) = self.ledger.notices.pop_front() else { break };
            self.on_notice(key, notice, handler);
            self.lent = Bytes::new();
        }
        self.report_topics(handler);
    }

    fn on_notice(&mut self, key: Key, notice: Notice, handler: &mut impl Handler) {
        let (call, stream, subscription) = (CallId(key), StreamId(key), SubscriptionId(key));
        match notice {
            Notice::Request { purpose, method, metadata, body, timeout } => {
                let (method, metadata, timeout) = (&*method, &metadata, timeout.get());
                let event = match purpose {
                    Purpose::Call => Event::Request {
                        call,
                        method,
                        payload: self.lend(&body),
                        metadata,
                        timeout,
                    },
                    _ => Event::StreamOpened { stream, method, metadata, timeout },
                };
                self.hand_over_request(key, event, handler);
            }
            Notice::Reply(body) => {
                let result = Ok(self.lend(&body));
                handler(self, Event::Reply { call, result });
            }
            Notice::Item(Purpose::LongMessage, body) => {
                let payload = self.lend(&body);
                self.deliver_long(key.connection, payload, handler);
            }
            Notice::Item(purpose, body) => {
                let payload = self.lend(&body);
                handler(self, item(key, purpose, payload));
            }
            Notice::Entry(Entry::Publication { topic, sequence, payload }) => {
                let payload = self.lend(&payload);
                handler(
                    self,
                    Event::Publication { subscription, topic: &topic, sequence, payload },
                );
            }
            Notice::Entry(Entry::Gap { topic, missing }) => {
                self.report_gap(key, topic.as_deref(), missing, handler);
            }
            Notice::Finished => handler(self, Event::StreamFinished { stream }),
            Notice::Writable => handler(self, Event::StreamWritable { stream }),
            Notice::BatchesEnded => self.report_batches(key.connection, handler),
            Notice::Vacancy => {
                if self.connections.get(key.connection).is_some_and(|each| each.takes_messages()) {
                    handler(self, Event::Writable { connection: ConnectionId(key.connection) });
                }
            }
            Notice::Subscribe { pattern, lag, group } => {
                self.add_subscriber(key, pattern, lag, group)
            }
            Notice::Confirmed { epoch, position } => {
                self.multicast.confirm(key, epoch);
                handler(self, Event::Subscribed { subscription, epoch, position });
            }
            Notice::Mark { topic, sequence } => {
                if let Some(missing) = self.multicast.on_mark(key, &topic, sequence) {
                    self.report_gap(key, Some(&topic), missing, handler);
                }
            }
            Notice::Lagging => self.report_lagging(key, handler),
            Notice::CaughtUp => self.topics.stop_waiting_for(key),
            Notice::Admitted => {
                self.with_mux(key.connection, |mux, ledger| mux.on_admitted(key, ledger));
            }
            Notice::Ended(purpose, error) => self.on_ended(key, purpose, error.as_ref(), handler),
        }
    }

    #[cold]
    pub(super) fn report_gap(
        &mut self,
        key: Key,
        topic: Option<&str>,
        missing: u64,
        handler: &mut impl Handler,
    ) {
        if let Some(mux) = self.mux(key.connection) {
            mux.traffic.gaps = mux.traffic.gaps.saturating_add(missing);
        }
        handler(self, Event::Gap { subscription: SubscriptionId(key), topic, missing });
    }

    fn on_ended(
        &mut self,
        key: Key,
        purpose: Purpose,
        error: Option<&Error>,
        handler: &mut impl Handler,
    ) {
        let event = match (purpose, key.id().is_ours(), error) {
            (Purpose::Call, true, Some(error)) => {
                Event::Reply { call: CallId(key), result: Err(error) }
            }
            (Purpose::Call, false, Some(error)) => Event::Cancelled { call: CallId(key), error },
            (Purpose::Call, _, None) => return,
            (Purpose::LongMessage, ..) => return self.on_long_message_ended(key.connection, error),
            (Purpose::Stream | Purpose::Messages, ..) => {
                Event::StreamClosed { stream: StreamId(key), error }
            }
            (Purpose::Subscription, true, _) => {
                self.multicast.forget(key);
                Event::Unsubscribed { subscription: SubscriptionId(key), error }
            }
            (Purpose::Subscription, false, _) => return self.end_subscriber(key, error, handler),
        };
        handler(self, event);
    }

    fn lend<'a>(&mut self, payload: &'a Bytes) -> &'a [u8] {
        self.lent = payload.clone();
        payload
    }
}
