//! What a worker tells the program.

use std::time::Duration;

use super::{BatchId, CallId, ConnectionId, StreamId, SubscriptionId, TopicId};
use crate::{BatchError, DatagramAddress, DeviceEvent, Error, Lag, Metadata};

/// Something that happened on a [`Worker`](crate::Worker). What it borrows is lent until the
/// callback returns; [`Worker::keep`](crate::Worker::keep) keeps a payload.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A connection is up and its data path is proved, whichever side began it.
    #[non_exhaustive]
    Connected {
        /// Which.
        connection: ConnectionId,
    },
    /// A message arrived: whole, once, and in its connection's order.
    #[non_exhaustive]
    Message {
        /// Where from.
        connection: ConnectionId,
        /// Lent until the callback returns.
        payload: &'a [u8],
    },
    /// A connection that refused a message as [`Full`](crate::SendError::Full) would take it now,
    /// or one that refused a call, stream or subscription has seen another end.
    #[non_exhaustive]
    Writable {
        /// Which.
        connection: ConnectionId,
    },
    /// A connection has ended, or could not be made. It comes once, and is the last event for it.
    #[non_exhaustive]
    Closed {
        /// Which.
        connection: ConnectionId,
        /// `None` after a clean close, in which each side got all that the other had accepted.
        error: Option<&'a Error>,
        /// How many of the last messages accepted here may not have reached the peer. A peer that
        /// died may also have left unread some earlier ones, which had reached its device.
        unconfirmed: u64,
    },
    /// A peer calls a method that is [served](crate::Worker::serve). Answer it with
    /// [`reply`](crate::Worker::reply) or [`reject`](crate::Worker::reject), now or later.
    #[non_exhaustive]
    Request {
        /// What to answer.
        call: CallId,
        /// The method's name.
        method: &'a str,
        /// The request.
        payload: &'a [u8],
        /// What came beside it.
        metadata: &'a Metadata,
        /// The time that it had left when it was sent, if it has a limit.
        timeout: Option<Duration>,
    },
    /// A request needs no answer any more: its caller gave up or is gone, or its time ran out.
    #[non_exhaustive]
    Cancelled {
        /// Which.
        call: CallId,
        /// Why.
        error: &'a Error,
    },
    /// A call of this worker's has ended. It comes exactly once for each.
    #[non_exhaustive]
    Reply {
        /// Which.
        call: CallId,
        /// The reply, or why there is none.
        result: Result<&'a [u8], &'a Error>,
    },
    /// A peer opened a stream to a method that is [served](crate::Worker::serve_stream).
    #[non_exhaustive]
    StreamOpened {
        /// Which.
        stream: StreamId,
        /// The method's name.
        method: &'a str,
        /// What came with the opening.
        metadata: &'a Metadata,
        /// The time that the whole stream had left when it was opened, if it has a limit.
        timeout: Option<Duration>,
    },
    /// A stream's next message.
    #[non_exhaustive]
    StreamMessage {
        /// Which.
        stream: StreamId,
        /// The message.
        payload: &'a [u8],
    },
    /// The peer has sent all its messages on a stream. This side may go on writing.
    #[non_exhaustive]
    StreamFinished {
        /// Which.
        stream: StreamId,
    },
    /// A stream that refused a message as [`Full`](crate::SendError::Full) would take it now.
    #[non_exhaustive]
    StreamWritable {
        /// Which.
        stream: StreamId,
    },
    /// A stream has ended. It comes exactly once for each, and is the last event for it.
    #[non_exhaustive]
    StreamClosed {
        /// Which.
        stream: StreamId,
        /// `None` if it ended as its serving side meant it to, with all of that side's messages.
        error: Option<&'a Error>,
    },
    /// The publisher has confirmed a subscription. All that it publishes from now on is delivered
    /// or reported in a [`Gap`](Self::Gap), for as long as the subscription lasts.
    #[non_exhaustive]
    Subscribed {
        /// Which.
        subscription: SubscriptionId,
        /// Random, and new whenever the publisher starts. Counts begin again with it.
        epoch: u64,
        /// How many matching messages had been published before. Compare it with what an earlier
        /// subscription had accounted for, to know how many were missed in between.
        position: u64,
    },
    /// A message on a topic that a subscription matches.
    #[non_exhaustive]
    Publication {
        /// Which subscription.
        subscription: SubscriptionId,
        /// The topic's name.
        topic: &'a str,
        /// Its number on that topic, from 1.
        sequence: u64,
        /// The message.
        payload: &'a [u8],
    },
    /// Messages that a subscription matched will not be delivered.
    #[non_exhaustive]
    Gap {
        /// Which subscription.
        subscription: SubscriptionId,
        /// Their topic, or `None` if they may be of several.
        topic: Option<&'a str>,
        /// How many.
        missing: u64,
    },
    /// A subscription has ended. It comes exactly once for each, and is the last event for it.
    #[non_exhaustive]
    Unsubscribed {
        /// Which.
        subscription: SubscriptionId,
        /// `None` after [`unsubscribe`](crate::Worker::unsubscribe).
        error: Option<&'a Error>,
    },
    /// A topic of this worker's has gained or lost a subscriber.
    #[non_exhaustive]
    Subscribers {
        /// Which.
        topic: TopicId,
        /// How many it has now.
        count: usize,
    },
    /// A topic that refused a message as [`Full`](crate::SendError::Full) would take it now.
    #[non_exhaustive]
    TopicWritable {
        /// Which.
        topic: TopicId,
    },
    /// A subscriber has fallen so far behind that its policy applies. It comes again only after
    /// that subscriber has caught up.
    #[non_exhaustive]
    Lagging {
        /// The subscriber's connection.
        connection: ConnectionId,
        /// What it subscribed to.
        pattern: &'a str,
        /// What it asked to happen.
        lag: Lag,
    },
    /// A subscription to some of this worker's topics has ended against its subscriber's will: it
    /// was evicted, came to match too many topics, or its connection failed. It may lack messages.
    #[non_exhaustive]
    SubscriberLost {
        /// The subscriber's connection.
        connection: ConnectionId,
        /// What it subscribed to.
        pattern: &'a str,
        /// Why.
        error: &'a Error,
    },
    /// A [batch](crate::Worker::transfer) has ended. It comes exactly once for each.
    #[non_exhaustive]
    Transferred {
        /// Which.
        batch: BatchId,
        /// Unless all went well, each entry's result.
        result: Result<(), &'a BatchError>,
    },
    /// All of a peer's batch has been read or written, and it had a [notice](crate::Batch::notice).
    #[non_exhaustive]
    Notice {
        /// Where from.
        connection: ConnectionId,
        /// The notice.
        payload: &'a [u8],
    },
    /// A raw datagram arrived, after [`bind_datagrams`](crate::Worker::bind_datagrams).
    #[non_exhaustive]
    Datagram {
        /// The sender, which a reply can be sent to. Nothing proves that it is genuine.
        from: DatagramAddress,
        /// The group that it was sent to, or `None` if it was sent to this worker alone.
        group: Option<DatagramAddress>,
        /// Lent until the callback returns.
        payload: &'a [u8],
    },
    /// The QP under raw datagrams failed, and their groups have been left. Binding again gives a
    /// new address.
    #[non_exhaustive]
    Unbound {
        /// The address that no longer holds.
        address: DatagramAddress,
        /// Why.
        error: &'a Error,
    },
    /// A device reported something, or is being rebuilt. Connections that it breaks are closed with their own events.
    Device(DeviceEvent),
}
