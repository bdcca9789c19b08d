//! The kinds of event that carry a measured message. A timed loop names the one that it expects by
//! its callback's type, so it tests for no other.

use verbline::{CallId, ConnectionId, Event};

pub trait Arrival: Sized {
    /// The payload too, if the event is of this kind and on that connection.
    fn of<'a>(event: &Event<'a>, connection: ConnectionId) -> Option<(Self, &'a [u8])>;
}

pub struct Message;
pub struct Publication;
pub struct Request(pub CallId);
pub struct Reply(pub CallId);

impl Arrival for Message {
    #[inline(always)]
    fn of<'a>(event: &Event<'a>, measured: ConnectionId) -> Option<(Self, &'a [u8])> {
        match *event {
            Event::Message { connection, payload, .. } if connection == measured => {
                Some((Self, payload))
            }
            _ => None,
        }
    }
}

impl Arrival for Publication {
    /// The worker has no subscription on any other connection.
    #[inline(always)]
    fn of<'a>(event: &Event<'a>, _: ConnectionId) -> Option<(Self, &'a [u8])> {
        match *event {
            Event::Publication { payload, .. } => Some((Self, payload)),
            _ => None,
        }
    }
}

impl Arrival for Request {
    #[inline(always)]
    fn of<'a>(event: &Event<'a>, measured: ConnectionId) -> Option<(Self, &'a [u8])> {
        match *event {
            Event::Request { call, payload, .. } if call.connection() == measured => {
                Some((Self(call), payload))
            }
            _ => None,
        }
    }
}

impl Arrival for Reply {
    /// The worker makes no call on any other connection.
    #[inline(always)]
    fn of<'a>(event: &Event<'a>, _: ConnectionId) -> Option<(Self, &'a [u8])> {
        match *event {
            Event::Reply { call, result: Ok(payload), .. } => Some((Self(call), payload)),
            _ => None,
        }
    }
}
