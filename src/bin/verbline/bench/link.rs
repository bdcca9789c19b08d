//! The measured connection, as either side sees it: measured messages go to a callback, control
//! messages wait their turn, and anything that ends the run becomes a `Failure`.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use verbline::{ConnectOptions, ConnectionId, Event, SendError, Worker};

use super::control::Control;
use crate::failure::{Failure, Result};

/// How long the peer may do nothing. An emulated CPU on a lossy link stays well within it.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// How long a side that has finished stays to see the connection closed.
const LINGER: Duration = Duration::from_secs(5);

pub struct Link {
    pub worker: Worker,
    inbox: Inbox,
}

struct Inbox {
    connection: ConnectionId,
    /// A message of any other length is a control message.
    measured_size: usize,
    control: Option<Control>,
    peer_received: u64,
    others: HashSet<ConnectionId>,
    closed: bool,
    failure: Option<Failure>,
}

impl Link {
    pub fn connect(mut worker: Worker, address: &str, options: ConnectOptions) -> Result<Self> {
        let connection = worker.connect_with(address, options)?;
        Ok(Self { worker, inbox: Inbox::new(connection) })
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
                    let others = std::mem::take(&mut silent);
                    client = Some(Inbox { others, ..Inbox::new(*connection) });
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

    /// Handles what has come, without waiting.
    #[inline(always)]
    pub fn poll(
        &mut self,
        mut on_data: impl FnMut(&mut Worker, &[u8]) -> Result<()>,
    ) -> Result<()> {
        self.worker.poll(|worker, event| self.inbox.handle(worker, event, &mut on_data));
        self.inbox.check()
    }

    /// Waits for an event, and says whether one came in time.
    #[inline(always)]
    pub fn wait_for(
        &mut self,
        timeout: Duration,
        mut on_data: impl FnMut(&mut Worker, &[u8]) -> Result<()>,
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
    pub fn wait(&mut self, on_data: impl FnMut(&mut Worker, &[u8]) -> Result<()>) -> Result<()> {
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
            let _ = self.wait_for(left, |_, _| Ok(()));
        }
    }
}

/// The callback for times when the peer has no reason to send a measured message.
pub fn no_data(_: &mut Worker, _: &[u8]) -> Result<()> {
    Err(Failure::new("the peer sent a message that was not asked for"))
}

impl Inbox {
    fn new(connection: ConnectionId) -> Self {
        Self {
            connection,
            measured_size: usize::MAX,
            control: None,
            peer_received: 0,
            others: HashSet::new(),
            closed: false,
            failure: None,
        }
    }

    #[inline(always)]
    fn handle(
        &mut self,
        worker: &mut Worker,
        event: Event<'_>,
        on_data: &mut impl FnMut(&mut Worker, &[u8]) -> Result<()>,
    ) {
        match event {
            Event::Message { connection, payload, .. }
                if connection == self.connection && payload.len() == self.measured_size =>
            {
                if let Err(failure) = on_data(worker, payload) {
                    self.fail(failure);
                }
            }
            event => self.note(worker, event),
        }
    }

    #[cold]
    fn note(&mut self, worker: &mut Worker, event: Event<'_>) {
        match event {
            Event::Message { connection, payload, .. } if connection == self.connection => {
                if let Err(failure) = self.file(payload) {
                    self.fail(failure);
                }
            }
            // A second client would disturb the first one's measurement.
            Event::Message { connection, .. } => worker.abort(connection),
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
    fn check(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }
}

fn track(open: &mut HashSet<ConnectionId>, event: &Event<'_>) {
    match event {
        Event::Connected { connection, .. } => open.insert(*connection),
        Event::Closed { connection, .. } => open.remove(connection),
        _ => false,
    };
}
