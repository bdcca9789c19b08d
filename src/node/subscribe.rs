//! Making a subscription from a `Node`.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_lite::future::Boxed;

use super::command::Work;
use super::feed::Feed;
use super::operation::poll_once;
use super::{Peer, Subscription};
use crate::proto::topic;
use crate::wire::name::Name;
use crate::{DatagramAddress, Error, Lag, SubscribeOptions};

/// The future of a [`Subscription`]. It is ready once the publisher has confirmed, so that all it
/// publishes afterwards is delivered or reported missing. Its choices count until it is first
/// awaited or waited for, and dropping it unsubscribes.
#[must_use = "it does nothing until it is awaited or waited for"]
pub struct Subscribe {
    peer: Peer,
    pattern: Result<Name, Error>,
    options: SubscribeOptions,
    patient: bool,
    started: Option<Boxed<Result<Subscription, Error>>>,
}

impl Peer {
    /// Subscribes to the peer's topics that match `pattern`, now and later. In a pattern `*`
    /// stands for one part between dots, and a final `>` for one or more.
    ///
    /// # Errors
    ///
    /// It fails as [`InvalidInput`](crate::ErrorKind::InvalidInput) for a malformed pattern or a
    /// group that has not been joined, [`Overloaded`](crate::ErrorKind::Overloaded) if the
    /// publisher turns it away, [`TimedOut`](crate::ErrorKind::TimedOut), or with the reason why
    /// the [dial](Self::connect) failed.
    pub fn subscribe(&self, pattern: &str) -> Subscribe {
        let pattern =
            topic::pattern(pattern).map_err(|why| Error::bad_name("pattern", pattern, why));
        let options = SubscribeOptions::new();
        Subscribe { peer: self.clone(), pattern, options, patient: false, started: None }
    }
}

impl Subscribe {
    /// What happens when it falls behind. By default the publisher waits.
    pub fn lag(mut self, lag: Lag) -> Self {
        self.options.lag = lag;
        self
    }

    /// Takes the topics that the publisher [sends to this group](crate::Node::multicast) from
    /// there, at best effort. The node must have [joined](crate::Node::join) it. Datagrams cannot
    /// be held up, so if it falls behind it drops the oldest, unless it keeps the latest.
    pub fn multicast(mut self, group: DatagramAddress) -> Self {
        self.options.group = Some(group);
        self
    }

    /// How long the confirmation may take, dialling included, in place of the
    /// [default](crate::Builder::call_timeout).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// Goes on waiting when a dial fails, until the peer is there or the time is up.
    pub fn wait_for_peer(mut self) -> Self {
        self.patient = true;
        self
    }

    /// Blocks the calling thread until the publisher has confirmed.
    ///
    /// # Errors
    ///
    /// As for [`Peer::subscribe`], and [`InvalidInput`](crate::ErrorKind::InvalidInput) where
    /// [blocking is refused](crate::Operation::wait).
    ///
    /// # Panics
    ///
    /// In an inline or deferred handler, where blocking would stop the reactor.
    pub fn wait(self) -> Result<Subscription, Error> {
        self.peer.node.home.wait(self.started.is_some(), self)
    }

    /// Begins to subscribe, and returns the result if that is there. It never blocks.
    ///
    /// # Panics
    ///
    /// If it has returned the result before.
    pub fn try_wait(&mut self) -> Option<Result<Subscription, Error>> {
        poll_once(self)
    }
}

impl Future for Subscribe {
    type Output = Result<Subscription, Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { peer, pattern, options, patient, started } = self.get_mut();
        let begin = || -> Boxed<Self::Output> {
            let (peer, pattern, options, patient) =
                (peer.clone(), pattern.clone(), options.clone(), *patient);
            Box::pin(async move {
                let timeout = options.timeout.unwrap_or(peer.node.settings.call_timeout);
                let feed = Feed::new(&peer, pattern?, options);
                peer.start(feed.ticket, Some(timeout), patient, Work::Subscribe(Arc::clone(&feed)));
                let subscription = Subscription::new(Arc::clone(&feed), peer);
                feed.confirmed().await.map(|()| subscription)
            })
        };
        started.get_or_insert_with(begin).as_mut().poll(context)
    }
}

impl fmt::Debug for Subscribe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscribe").field("peer", &self.peer).finish_non_exhaustive()
    }
}
