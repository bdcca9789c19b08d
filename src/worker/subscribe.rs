//! Subscribing to a peer's topics.

use bytes::Bytes;

use super::{CallId, ConnectionId, SubscriptionId, Worker};
use crate::proto::topic;
use crate::wire::channel::{Opening, Timeout};
use crate::{Metadata, SendError, SubscribeOptions};

impl Worker {
    /// Subscribes to the peer's topics that match `pattern`, now and later. In a pattern `*`
    /// stands for one part between dots, and a final `>` for one or more.
    ///
    /// [`Event::Subscribed`](crate::Event::Subscribed) says when it is in force. It ends in exactly
    /// one [`Event::Unsubscribed`](crate::Event::Unsubscribed), with its connection at the latest.
    ///
    /// # Errors
    ///
    /// [`SendError::InvalidName`] if the pattern is malformed, and as for [`call`](Self::call).
    pub fn subscribe(
        &mut self,
        connection: ConnectionId,
        pattern: &str,
    ) -> Result<SubscriptionId, SendError> {
        self.subscribe_with(connection, pattern, &SubscribeOptions::new())
    }

    /// Like [`subscribe`](Self::subscribe), with a policy for lagging, a timeout or multicast.
    ///
    /// # Errors
    ///
    /// As for [`subscribe`](Self::subscribe), and [`SendError::NotJoined`] if the worker is not in
    /// the group.
    pub fn subscribe_with(
        &mut self,
        connection: ConnectionId,
        pattern: &str,
        options: &SubscribeOptions,
    ) -> Result<SubscriptionId, SendError> {
        let pattern = topic::pattern(pattern).map_err(|why| SendError::InvalidName { why })?;
        if options.group.is_some_and(|group| !self.has_joined(group)) {
            return Err(SendError::NotJoined);
        }
        let group = options.group.and_then(|group| group.group_code());
        let opening =
            Opening::Subscription { pattern: pattern.clone(), lag: options.lag.into(), group };
        let timeout = Timeout::new(options.timeout.unwrap_or(self.settings.call_timeout));
        let key = self.with_open_mux(connection.0, |mux| {
            mux.open(opening, timeout, &Metadata::new(), Bytes::new())
        })?;
        if let Some(group) = options.group {
            self.multicast.listen(key, group, pattern);
        }
        Ok(SubscriptionId(key))
    }

    /// Ends a subscription. Nothing more is delivered from it.
    pub fn unsubscribe(&mut self, SubscriptionId(key): SubscriptionId) {
        self.multicast.forget(key);
        self.cancel(CallId(key));
    }

    /// Stops or resumes granting the publisher room on a subscription, which then lags. Up to a
    /// [window](crate::Builder::stream_window) of messages may still arrive, and all that are
    /// multicast. Pausing it again does as it does [for a stream](Self::pause_stream).
    pub fn pause_subscription(&mut self, SubscriptionId(key): SubscriptionId, paused: bool) {
        self.with_mux(key.connection, |mux, _| mux.pause(key, paused));
    }
}
