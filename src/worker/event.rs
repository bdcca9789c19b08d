//! What a worker tells the program.

use std::fmt;

use verbline_transport::device::EventKind;

use super::DatagramAddress;
use crate::Error;
use crate::wire::packet::Token;

/// Names a connection to the worker that has it. After [`Event::Closed`] it names nothing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub(super) Token);

impl fmt::Debug for ConnectionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectionId({:x})", self.0.bits())
    }
}

/// Something that happened on a [`Worker`](crate::Worker).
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
    /// A connection that refused a message as [`Full`](crate::SendError::Full) would take it now.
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
    /// A device reported something. Connections that it breaks are closed with their own events.
    Device(DeviceEvent<'a>),
}

/// An asynchronous event from a device, such as a port going down. It displays as one line.
#[derive(Clone, Copy, Debug)]
pub struct DeviceEvent<'a> {
    pub(super) device: &'a str,
    pub(super) kind: EventKind,
}

impl DeviceEvent<'_> {
    /// The device's name.
    pub fn device(&self) -> &str {
        self.device
    }

    /// The event's `ibv_event_type`.
    pub fn code(&self) -> u32 {
        self.kind.code()
    }
}

impl fmt::Display for DeviceEvent<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.device, self.kind)
    }
}
