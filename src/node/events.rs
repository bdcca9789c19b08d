//! What a node tells a program that wants to know about its peers and devices.

use std::collections::VecDeque;
use std::sync::Arc;

use super::peer::Route;
use super::shared::{Handle, Shared};
use super::{Node, Operation, Peer};
use crate::{DeviceEvent, Error, Lag};

const MOST_KEPT: usize = 1024;

/// Something that happened on a [`Node`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum NodeEvent {
    /// A connection is up, whichever side dialled.
    #[non_exhaustive]
    Connected {
        /// To whom.
        peer: Peer,
        /// Whether this handle's previous connection led to another
        /// [life](crate::ConnectionInfo::peer_node), which has taken its state with it. It is
        /// false for a peer that was only silent, and for a first connection. A peer that dials
        /// this node has a new handle each time.
        restarted: bool,
    },
    /// A connection that was up has ended.
    #[non_exhaustive]
    Disconnected {
        /// To whom.
        peer: Peer,
        /// `None` after a clean close.
        error: Option<Error>,
    },
    /// A subscriber has fallen so far behind that its policy applies here. A subscribing `Node`
    /// that drops the oldest or keeps the latest does so in its own queue, so it is named only if
    /// its reactor or the link is behind.
    #[non_exhaustive]
    Lagging {
        /// The subscriber.
        peer: Peer,
        /// What it subscribed to.
        pattern: String,
        /// What it asked to happen.
        lag: Lag,
    },
    /// A subscriber was evicted, came to match too many topics, or lost its connection while it
    /// matched any. It may lack messages that were published.
    #[non_exhaustive]
    SubscriberLost {
        /// The subscriber.
        peer: Peer,
        /// What it subscribed to.
        pattern: String,
        /// Why.
        error: Error,
    },
    /// A device reported something, or has been rebuilt. Connections that it breaks have events of
    /// their own.
    Device(DeviceEvent),
    /// Events were dropped, because 1,024 were waiting.
    #[non_exhaustive]
    Missed {
        /// How many.
        count: u64,
    },
}

/// An event without its peer, which would keep the node's memory alive.
pub(super) enum News {
    Connected { restarted: bool },
    Disconnected(Option<Error>),
    Lagging(String, Lag),
    SubscriberLost(String, Error),
}

enum Waiting {
    Peer(Arc<Route>, News),
    Device(DeviceEvent),
}

#[derive(Default)]
pub(super) struct Events {
    waiting: VecDeque<Waiting>,
    missed: u64,
    pub closed: bool,
}

impl Events {
    pub fn push(&mut self, route: &Arc<Route>, news: News) {
        self.keep(Waiting::Peer(Arc::clone(route), news));
    }

    pub fn push_device_event(&mut self, event: DeviceEvent) {
        self.keep(Waiting::Device(event));
    }

    fn keep(&mut self, event: Waiting) {
        if self.waiting.len() == MOST_KEPT {
            self.waiting.pop_front();
            self.missed += 1;
        }
        self.waiting.push_back(event);
    }

    fn take(&mut self, shared: &Arc<Shared>) -> Option<Result<NodeEvent, Error>> {
        if self.missed > 0 {
            return Some(Ok(NodeEvent::Missed { count: std::mem::take(&mut self.missed) }));
        }
        let (route, news) = match self.waiting.pop_front() {
            Some(Waiting::Peer(route, news)) => (route, news),
            Some(Waiting::Device(event)) => return Some(Ok(NodeEvent::Device(event))),
            None => return self.closed.then(|| Err(Error::shut_down())),
        };
        let peer = Peer { node: Handle::guest(shared), route };
        Some(Ok(match news {
            News::Connected { restarted } => NodeEvent::Connected { peer, restarted },
            News::Disconnected(error) => NodeEvent::Disconnected { peer, error },
            News::Lagging(pattern, lag) => NodeEvent::Lagging { peer, pattern, lag },
            News::SubscriberLost(pattern, error) => {
                NodeEvent::SubscriberLost { peer, pattern, error }
            }
        }))
    }
}

impl Node {
    /// The next event. Nothing depends on their being read.
    ///
    /// # Errors
    ///
    /// [`Closed`](crate::ErrorKind::Closed) once the node has been shut down and none is left.
    pub fn event(&self) -> Operation<impl Future<Output = Result<NodeEvent, Error>> + Send + '_> {
        Operation::new(&self.0, self.0.events.until(|events| events.take(&self.0.shared)))
    }

    /// What [`event`](Self::event) would give at once, or `None` if it would wait.
    pub fn try_event(&self) -> Option<Result<NodeEvent, Error>> {
        self.0.events.lock().take(&self.0.shared)
    }
}
