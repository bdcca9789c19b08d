//! Sorts a worker's events: measured messages go to a callback, control messages wait their turn,
//! and anything that ends the run becomes a `Failure`.

use std::collections::HashSet;

use verbline::{ConnectionId, ErrorKind, Event, Worker};

use super::arrival::Arrival;
use super::control::Control;
use crate::failure::{Failure, Result};

pub struct Inbox {
    pub connection: ConnectionId,
    /// A plain message of any other length is a control message.
    pub measured_size: usize,
    pub control: Option<Control>,
    pub peer_received: u64,
    pub others: HashSet<ConnectionId>,
    pub subscribed: bool,
    pub closed: bool,
    failure: Option<Failure>,
}

impl Inbox {
    pub fn new(connection: ConnectionId, others: HashSet<ConnectionId>) -> Self {
        Self {
            connection,
            measured_size: usize::MAX,
            control: None,
            peer_received: 0,
            others,
            subscribed: false,
            closed: false,
            failure: None,
        }
    }

    #[inline(always)]
    pub fn handle<A: Arrival>(
        &mut self,
        worker: &mut Worker,
        event: Event<'_>,
        on_data: &mut impl FnMut(&mut Worker, A, &[u8]) -> Result<()>,
    ) {
        match A::of(&event, self.connection) {
            Some((arrival, payload)) if payload.len() == self.measured_size => {
                if let Err(failure) = on_data(worker, arrival, payload) {
                    self.fail(failure);
                }
            }
            _ => self.note(worker, event),
        }
    }

    #[cold]
    pub fn note(&mut self, worker: &mut Worker, event: Event<'_>) {
        match event {
            Event::Message { connection, payload, .. } if connection == self.connection => {
                if let Err(failure) = self.file(payload) {
                    self.fail(failure);
                }
            }
            // A second client would disturb the first one's measurement.
            Event::Message { connection, .. } => worker.abort(connection),
            Event::Request { call, .. } if call.connection() != self.connection => {
                worker.abort(call.connection());
            }
            Event::Request { payload, .. }
            | Event::Reply { result: Ok(payload), .. }
            | Event::Publication { payload, .. } => {
                let len = payload.len();
                self.fail(Failure::new(format!(
                    "the peer sent {len} bytes that were not asked for"
                )));
            }
            Event::Reply { result: Err(error), .. } => self.fail(Failure::new(error)),
            Event::Subscribed { .. } => self.subscribed = true,
            Event::Gap { missing, .. } => {
                self.fail(Failure::new(format!("{missing} publications were lost")));
            }
            // If it ends with its connection, that is judged next.
            Event::Unsubscribed { error: Some(error), .. }
                if error.kind() != ErrorKind::Closed && self.control != Some(Control::Goodbye) =>
            {
                self.fail(Failure::new(error));
            }
            Event::Connected { connection, .. } if connection == self.connection => {}
            Event::Closed { connection, error, .. } if connection == self.connection => {
                self.closed = true;
                if self.control != Some(Control::Goodbye) {
                    let early = || Failure::new("the peer closed the connection before the end");
                    self.fail(error.map_or_else(early, Failure::new));
                }
            }
            event => track(&mut self.others, &event),
        }
    }

    fn file(&mut self, message: &[u8]) -> Result<()> {
        match Control::decode(message)? {
            Control::Received(count) => self.peer_received = count,
            Control::Failed(why) => return Err(Failure::new(format!("the peer failed: {why}"))),
            control if self.control.is_some() => return Err(control.out_of_turn()),
            control => self.control = Some(control),
        }
        Ok(())
    }

    /// The first failure is the cause, and later ones are its effects.
    #[cold]
    fn fail(&mut self, failure: Failure) {
        self.failure.get_or_insert(failure);
    }

    #[inline(always)]
    pub fn check(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }
}

pub fn track(open: &mut HashSet<ConnectionId>, event: &Event<'_>) {
    match event {
        Event::Connected { connection, .. } => open.insert(*connection),
        Event::Closed { connection, .. } => open.remove(connection),
        _ => false,
    };
}
