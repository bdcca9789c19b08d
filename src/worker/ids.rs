//! How a program names things to its worker.

use std::fmt;

use crate::proto::mux::Key;
use crate::wire::packet::Token;

/// Names a connection to the worker that has it. After [`Event::Closed`](crate::Event::Closed) it
/// names nothing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub(super) Token);

impl fmt::Debug for ConnectionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectionId({:x})", self.0.bits())
    }
}

/// Names a topic to the worker that publishes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicId(pub(super) usize);

macro_rules! channel_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        /// Once that has ended it names nothing, and is never given to another.
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub(super) Key);

        impl $name {
            /// The connection that it is on. [`Worker::info`](crate::Worker::info) says who is
            /// at the other end.
            #[inline]
            pub fn connection(self) -> ConnectionId {
                ConnectionId(self.0.connection)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let (connection, id) = (self.0.connection.bits(), self.0.id().0);
                write!(f, "{}({connection:x}/{id:x}/{})", stringify!($name), self.0.generation())
            }
        }
    };
}

channel_id!(
    /// Names a call, made or received, to its worker.
    CallId
);
channel_id!(
    /// Names a stream, opened by either side, to its worker.
    StreamId
);
channel_id!(
    /// Names a subscription to the worker that made it.
    SubscriptionId
);
