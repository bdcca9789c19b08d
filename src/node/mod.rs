//! Workers on threads of their own, behind handles that any thread or runtime can use.
//!
//! A handle and its reactor share one small state for each call, stream or subscription. The handle
//! changes it and sends a command; the reactor changes it and wakes whoever waits.

mod buffer;
mod builder;
#[cfg(feature = "tokio")]
mod byte_stream;
mod call;
mod command;
mod events;
mod feed;
#[cfg(feature = "tower")]
mod gate;
#[cfg(feature = "tokio")]
mod hosted;
mod listener;
mod messages;
mod meter;
mod operation;
#[cfg(feature = "tokio")]
mod pacer;
mod peer;
mod pipe;
mod publisher;
mod reactor;
mod regions;
mod request;
mod serve;
mod shared;
mod shutdown;
#[cfg(feature = "sim")]
mod stepped;
mod stream;
mod subscribe;
mod subscription;
mod tasks;
#[cfg(feature = "tower")]
mod tower;
mod watched;

use std::fmt;
use std::net::SocketAddr;

pub use self::builder::NodeBuilder;
#[cfg(feature = "tokio")]
pub use self::byte_stream::ByteStream;
pub use self::call::Call;
pub use self::events::NodeEvent;
pub use self::listener::Listener;
pub use self::messages::Message;
pub use self::operation::Operation;
#[cfg(feature = "tokio")]
pub(crate) use self::pacer::Pacer;
pub use self::peer::Peer;
pub use self::publisher::Publisher;
pub use self::regions::Notice;
pub use self::request::{Request, Responder};
pub use self::serve::HandlerError;
use self::shared::Handle;
pub use self::shutdown::Abandoned;
#[cfg(feature = "sim")]
pub(crate) use self::stepped::Stepped;
pub use self::stream::{Open, Stream};
pub use self::subscribe::Subscribe;
pub use self::subscription::{Gap, Publication, Subscription, Update};
pub use self::tasks::Task;
#[cfg(feature = "tower")]
pub use self::tower::Method;
use crate::metrics::Metrics;
use crate::{Error, NodeId};

/// Reactor threads behind one address, and the handle to them. Clones name the same node.
///
/// Its futures are `Send` and need no particular runtime, and each can block instead.
///
/// The node runs until [`shutdown`](Self::shutdown), or until it has been dropped along with every
/// peer, publisher, listener, stream and subscription that the program made with it. That last drop
/// blocks for a shutdown with a timeout of one second. A handler that holds a clone of its own node
/// keeps it alive.
#[derive(Clone)]
pub struct Node(Handle);

impl Node {
    /// The default settings, to change and then [start](NodeBuilder::start).
    pub fn builder() -> NodeBuilder {
        NodeBuilder::default()
    }

    /// What peers see as [`peer_node`](crate::ConnectionInfo::peer_node).
    pub fn id(&self) -> NodeId {
        self.0.id
    }

    /// Accepts connections at `address` too, spread over the reactors, and returns the address
    /// that was bound. Listening after the methods are [served](Self::serve) means that no early
    /// caller finds one missing.
    ///
    /// # Errors
    ///
    /// As for [`Worker::listen`](crate::Worker::listen), and [`Closed`](crate::ErrorKind::Closed)
    /// once the node is shutting down.
    pub fn listen(&self, address: impl fmt::Display) -> Result<SocketAddr, Error> {
        // Held throughout, so that a shutdown cannot stop the listening before it has begun.
        let mut addresses = self.0.addresses.lock();
        self.0.check_running()?;
        let bound = self.0.listening.start(&address.to_string())?;
        addresses.push(bound);
        Ok(bound)
    }

    /// The first address that it listens on, with the port that was chosen for port 0.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.0.addresses.lock().first().copied()
    }

    /// Asks every reactor for its counters. One that is busy for 500 ms is reported as not
    /// [responsive](crate::metrics::WorkerMetrics::responsive), with what it said last.
    ///
    /// # Errors
    ///
    /// [`Closed`](crate::ErrorKind::Closed) once the node has been shut down.
    pub fn metrics(
        &self,
    ) -> Operation<impl Future<Output = Result<Metrics, Error>> + Send + use<>> {
        Operation::new(&self.0, self.0.meter.clone().read())
    }
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut node = f.debug_struct("Node");
        node.field("id", &self.id()).field("address", &self.local_addr()).finish_non_exhaustive()
    }
}
