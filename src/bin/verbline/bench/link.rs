//! The measured connection, as either side sees it.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use verbline::{ConnectOptions, ConnectionId, Event, SendError, TopicId, Worker};

use super::arrival::{Arrival, Message};
use super::control::Control;
use super::inbox::{Inbox, track};
use crate::failure::{Failure, Result};

/// How long the peer may do nothing. An emulated CPU on a lossy link stays well within it.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// How long a side that has finished stays to see the connection closed.
const LINGER: Duration = Duration::from_secs(5);

pub struct Link {
    pub worker: Worker,
    inbox: Inbox,
}

impl Link {
    pub fn connect(mut worker: Worker, address: &str, options: ConnectOptions) -> Result<Self> {
        let connection = worker.connect_with(address, options)?;
        Ok(Self { worker, inbox: Inbox::new(connection, HashSet::new()) })
    }

    /// Waits for a client, which is whoever speaks first.
    pub fn accept(mut worker: Worker, timeout: Duration) -> Result<Self> {
        let deadline = Instant::now() + timeout;
        let mut silent = HashSet::new();
        let mut client: Option<Inbox> = None;
        loop {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return Err(Failure::new(format!("no client came within {timeout:?}")));
            };
            worker.wait(Some(left), |worker, event| {
                if let (None, Event::Message { connection, .. }) = (&client, &event) {
                    silent.remove(connection);
                    client = Some(Inbox::new(*connection, std::mem::take(&mut silent)));
                }
                match &mut client {
                    Some(inbox) => inbox.note(worker, event),
                    None => track(&mut silent, &event),
                }
            });
            if let Some(inbox) = client {
                return Ok(Self { worker, inbox });
            }
        }
    }

    pub fn connection(&self) -> ConnectionId {
        self.inbox.connection
    }

    /// How many connections this worker has beside the measured one.
    pub fn other_connections(&self) -> u64 {
        self.inbox.others.len() as u64
    }

    /// The peer's latest `Control::Received`.
    pub fn peer_received(&self) -> u64 {
        self.inbox.peer_received
    }

    pub fn begin_size(&mut self, size: usize) {
        self.inbox.measured_size = size;
        self.inbox.peer_received = 0;
    }

    /// Returns this side's topic once each side is subscribed to the other's.
    pub fn exchange_topics(&mut self, ours: &str, theirs: &str) -> Result<TopicId> {
        let topic = self.worker.topic(ours)?;
        if !self.inbox.subscribed {
            self.worker.subscribe(self.inbox.connection, theirs).map_err(Failure::new)?;
        }
        while !self.inbox.subscribed || self.worker.subscribers(topic) == 0 {
            self.wait(no_data)?;
        }
        Ok(topic)
    }

    /// Handles what has come, without waiting.
    #[inline(always)]
    pub fn poll<A: Arrival>(
        &mut self,
        mut on_data: impl FnMut(&mut Worker, A, &[u8]) -> Result<()>,
    ) -> Result<()> {
        self.worker.poll(|worker, event| self.inbox.handle(worker, event, &mut on_data));
        self.inbox.check()
    }

    /// Waits for an event, and says whether one came in time.
    #[inline(always)]
    pub fn wait_for<A: Arrival>(
        &mut self,
        timeout: Duration,
        mut on_data: impl FnMut(&mut Worker, A, &[u8]) -> Result<()>,
    ) -> Result<bool> {
        self.inbox.check()?;
        let inbox = &mut self.inbox;
        let woken = self
            .worker
            .wait(Some(timeout), |worker, event| inbox.handle(worker, event, &mut on_data));
        inbox.check().map(|()| woken)
    }

    /// Waits for an event that the peer owes.
    #[inline(always)]
    pub fn wait<A: Arrival>(
        &mut self,
        on_data: impl FnMut(&mut Worker, A, &[u8]) -> Result<()>,
    ) -> Result<()> {
        match self.wait_for(PATIENCE, on_data)? {
            true => Ok(()),
            false => Err(Failure::new(format!("the peer has done nothing for {PATIENCE:?}"))),
        }
    }

    #[inline(always)]
    pub fn take_control(&mut self) -> Option<Control> {
        self.inbox.control.take()
    }

    /// False if the connection has no room for it now; an event follows.
    pub fn try_tell(&mut self, control: &Control) -> Result<bool> {
        match self.worker.send(self.inbox.connection, &control.encode(self.inbox.measured_size)) {
            Ok(()) => Ok(true),
            Err(SendError::Full | SendError::Closed) => Ok(false),
            Err(error) => Err(Failure::new(error)),
        }
    }

    /// Sends a control message at a time when no measured one is due.
    pub fn tell(&mut self, control: &Control) -> Result<()> {
        while !self.try_tell(control)? {
            self.wait(no_data)?;
        }
        Ok(())
    }

    /// Waits for the answer to what the peer was last told.
    pub fn answer(&mut self) -> Result<Control> {
        loop {
            match self.take_control() {
                Some(answer) => return Ok(answer),
                None => self.wait(no_data)?,
            }
        }
    }

    pub fn expect(&mut self, expected: &Control) -> Result<()> {
        let answer = self.answer()?;
        if answer == *expected { Ok(()) } else { Err(answer.out_of_turn()) }
    }

    /// Tells the peer why the run ends, if it can still be told.
    pub fn give_up(&mut self, failure: &Failure) {
        let _ = self.try_tell(&Control::failed(failure));
        self.close();
    }

    /// Lets what was sent arrive. The run's outcome is settled, so errors no longer matter.
    pub fn close(&mut self) {
        self.worker.close(self.inbox.connection);
        let deadline = Instant::now() + LINGER;
        while !self.inbox.closed
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            let _ = self.wait_for(left, no_data);
        }
    }
}

/// The callback for times when the peer has no reason to send a measured message.
pub fn no_data(_: &mut Worker, _: Message, _: &[u8]) -> Result<()> {
    Err(Failure::new("the peer sent a message that was not asked for"))
}
