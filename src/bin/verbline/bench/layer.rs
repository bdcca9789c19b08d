//! What the measured messages travel as. The timed loops are compiled once for each layer.

use std::collections::VecDeque;

use verbline::{Bytes, CallId, ConnectionId, SendError, TopicId, Worker};

use super::arrival::{Arrival, Message, Publication, Reply};
use super::payload::fill;
use crate::failure::{Failure, Result};

pub const METHOD: &str = "echo";
pub const CLIENT_TOPIC: &str = "bench.ping";
pub const LISTENER_TOPIC: &str = "bench.pong";

pub trait Layer {
    /// How the peer's measured messages come.
    type Arrival: Arrival;

    /// The time to report for a round trip.
    #[inline(always)]
    fn sample(round_trip_nanos: u64) -> u64 {
        round_trip_nanos.div_ceil(2)
    }

    fn send(&mut self, worker: &mut Worker, number: u64, payload: &[u8]) -> Result<(), SendError>;

    /// Sends the bytes that the receiver can verify.
    fn send_numbered(
        &mut self,
        worker: &mut Worker,
        number: u64,
        buffer: &mut [u8],
    ) -> Result<(), SendError> {
        fill(number, buffer);
        self.send(worker, number, buffer)
    }

    /// Which message is answered, when `answered` others have been.
    #[inline(always)]
    fn settle(&mut self, _: Self::Arrival, answered: u64) -> Result<Settled> {
        Ok(Settled { number: answered, overtaken: 0 })
    }
}

pub struct Settled {
    pub number: u64,
    /// How many earlier messages are still unanswered.
    pub overtaken: usize,
}

pub struct Messages(pub ConnectionId);

impl Layer for Messages {
    type Arrival = Message;

    #[inline(always)]
    fn send(&mut self, worker: &mut Worker, _: u64, payload: &[u8]) -> Result<(), SendError> {
        worker.send(self.0, payload)
    }

    /// Takes turns between the two ways to send, so that both are verified.
    fn send_numbered(
        &mut self,
        worker: &mut Worker,
        number: u64,
        buffer: &mut [u8],
    ) -> Result<(), SendError> {
        if number.is_multiple_of(2) {
            worker.send_in_place(self.0, buffer.len(), |space| fill(number, space))
        } else {
            fill(number, buffer);
            worker.send(self.0, buffer)
        }
    }
}

/// Long messages, from the library's own memory.
pub struct Buffers {
    connection: ConnectionId,
    message: Bytes,
    /// Which one it holds.
    number: u64,
}

impl Buffers {
    /// Shorter messages are copied into packets wherever they lie.
    pub const LEAST_SIZE: usize = 256 << 10;

    pub fn new(worker: &Worker, connection: ConnectionId, size: usize) -> Result<Self> {
        let mut buffer = worker.buffer(size)?;
        fill(0, &mut buffer);
        Ok(Self { connection, message: buffer.into(), number: 0 })
    }
}

impl Layer for Buffers {
    type Arrival = Message;

    fn send(&mut self, worker: &mut Worker, _: u64, _: &[u8]) -> Result<(), SendError> {
        worker.send_bytes(self.connection, &self.message)
    }

    /// The last buffer may still be on its way, so each message gets its own.
    fn send_numbered(
        &mut self,
        worker: &mut Worker,
        number: u64,
        spare: &mut [u8],
    ) -> Result<(), SendError> {
        if number != self.number {
            let Ok(mut buffer) = worker.buffer(spare.len()) else {
                return Messages(self.connection).send_numbered(worker, number, spare);
            };
            fill(number, &mut buffer);
            (self.message, self.number) = (buffer.into(), number);
        }
        worker.send_bytes(self.connection, &self.message)
    }
}

pub struct Publications(pub TopicId);

impl Layer for Publications {
    type Arrival = Publication;

    #[inline(always)]
    fn send(&mut self, worker: &mut Worker, _: u64, payload: &[u8]) -> Result<(), SendError> {
        worker.publish(self.0, payload).map(drop)
    }
}

pub struct Calls {
    connection: ConnectionId,
    /// With each its message's number, oldest first.
    in_flight: VecDeque<(CallId, u64)>,
}

impl Calls {
    /// The most that the library lets a connection have in flight.
    pub const MAX_WINDOW: u64 = 4096;

    pub fn new(connection: ConnectionId) -> Self {
        Self { connection, in_flight: VecDeque::with_capacity(Self::MAX_WINDOW as usize) }
    }

    #[cold]
    fn settle_out_of_order(&mut self, call: CallId) -> Result<Settled> {
        let place = self.in_flight.iter().position(|&(each, _)| each == call);
        let settled = place.and_then(|overtaken| {
            self.in_flight.remove(overtaken).map(|(_, number)| Settled { number, overtaken })
        });
        settled.ok_or_else(|| Failure::new("a reply came for a call that is not in flight"))
    }
}

impl Layer for Calls {
    type Arrival = Reply;

    #[inline(always)]
    fn sample(round_trip_nanos: u64) -> u64 {
        round_trip_nanos
    }

    #[inline(always)]
    fn send(&mut self, worker: &mut Worker, number: u64, payload: &[u8]) -> Result<(), SendError> {
        let call = worker.call(self.connection, METHOD, payload)?;
        self.in_flight.push_back((call, number));
        Ok(())
    }

    #[inline(always)]
    fn settle(&mut self, Reply(call): Reply, _: u64) -> Result<Settled> {
        match self.in_flight.pop_front_if(|(oldest, _)| *oldest == call) {
            Some((_, number)) => Ok(Settled { number, overtaken: 0 }),
            None => self.settle_out_of_order(call),
        }
    }
}
