//! One-way messages on a `Node`: a pipe to each peer, and one inbox for all.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use bytes::Bytes;

use super::command::{Command, Work};
use super::peer::Route;
use super::pipe::{Outgoing, Pipe, PipeState};
use super::shared::{Handle, Shared};
use super::{Node, Operation, Peer};
use crate::proto::lag::ENTRY_COST;
use crate::{ConnectionId, Error, ErrorKind, Outcome, SendError};

/// Senders are paused while this much waits for the program.
const INBOX_LIMIT: usize = 4 << 20;

/// A one-way message from a peer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Message {
    /// Its sender.
    pub peer: Peer,
    /// What it says.
    pub payload: Bytes,
}

#[derive(Default)]
pub(super) struct Inbox {
    messages: VecDeque<(Arc<Route>, Bytes)>,
    pub cost: usize,
    pub taken: u64,
    /// Connections, each with its reactor.
    paused: BTreeSet<(usize, ConnectionId)>,
    pub closed: bool,
}

impl Inbox {
    /// Returns whether the sender must now be paused.
    pub fn push(&mut self, from: (usize, ConnectionId), route: Arc<Route>, payload: Bytes) -> bool {
        self.cost += ENTRY_COST + payload.len();
        self.messages.push_back((route, payload));
        self.cost >= INBOX_LIMIT && self.paused.insert(from)
    }

    pub fn paused_on(&self, reactor: usize) -> impl Iterator<Item = ConnectionId> {
        self.paused.iter().filter(move |(each, _)| *each == reactor).map(|(_, id)| *id)
    }

    pub fn forget(&mut self, from: (usize, ConnectionId)) {
        self.paused.remove(&from);
    }

    fn take(&mut self, shared: &Arc<Shared>) -> Option<Result<Message, Error>> {
        let Some((route, payload)) = self.messages.pop_front() else {
            return self.closed.then(|| Err(Error::shut_down()));
        };
        self.taken += 1;
        self.cost -= ENTRY_COST + payload.len();
        while self.cost <= INBOX_LIMIT / 2
            && let Some((reactor, connection)) = self.paused.pop_first()
        {
            shared.commands[reactor].push(Command::ResumeMessages(connection));
        }
        Some(Ok(Message { peer: Peer { node: Handle::guest(shared), route }, payload }))
    }
}

impl Node {
    /// The next one-way message from any peer. While 4 MiB of them wait, senders wait too.
    ///
    /// # Errors
    ///
    /// [`Closed`](ErrorKind::Closed) once the node has been shut down and none is left.
    pub fn recv(&self) -> Operation<impl Future<Output = Result<Message, Error>> + Send + '_> {
        Operation::new(&self.0, self.0.inbox.until(|inbox| inbox.take(&self.0.shared)))
    }

    /// What [`recv`](Self::recv) would give at once, or `None` if it would wait.
    pub fn try_recv(&self) -> Option<Result<Message, Error>> {
        self.0.inbox.lock().take(&self.0.shared)
    }
}

impl PipeState {
    /// How many one-way messages the peer is not known to have.
    fn unconfirmed(&self) -> u64 {
        let delivered = matches!(self.ended, Some(Ok(()))) && self.outgoing_cost == 0;
        if delivered { 0 } else { self.accepted - self.synced }
    }

    /// What is unconfirmed, the first time that a shutdown asks.
    pub fn write_off(&mut self) -> u64 {
        if std::mem::replace(&mut self.written_off, true) { 0 } else { self.unconfirmed() }
    }

    /// Why one-way messages may be lost, once their pipe has ended.
    fn loss(&self) -> Option<Error> {
        let cause = self.ended.clone().filter(|_| self.unconfirmed() > 0)?.err();
        let cause =
            cause.unwrap_or_else(|| Error::new(ErrorKind::Closed, "the connection was closed"));
        let lost = format!("up to {} earlier messages may be lost", self.unconfirmed());
        Some(cause.prefixed(lost).with_outcome(Outcome::Unknown))
    }
}

impl Peer {
    /// Sends a one-way message, once there is a connection and room for it. Messages to one peer
    /// arrive in order, at its [`Node::recv`] or as its worker's
    /// [`Event::Message`](crate::Event::Message). Only [`flush`](Self::flush) says that they have.
    ///
    /// Dropping this before it is ready does not send the message, but a dial that has begun goes
    /// on.
    ///
    /// # Errors
    ///
    /// [`TooLarge`](ErrorKind::TooLarge), or why the [dial](Self::connect) failed. If a connection
    /// has failed with messages that were not flushed, the next send or flush says so, with the
    /// outcome [`Unknown`](Outcome::Unknown). A send that fails has not sent its own message.
    pub fn send<M: Into<Bytes>>(
        &self,
        message: M,
    ) -> Operation<impl Future<Output = Result<(), Error>> + Send + use<'_, M>> {
        let mut message = message.into();
        Operation::new(&self.node, async move {
            loop {
                let pipe = self.outbox()?;
                let sent = pipe.state.until(|state| match &state.ended {
                    // It was never open, so trying again would not help.
                    Some(Err(error)) if state.accepted == 0 => {
                        Some(Some(Err(error.clone().with_outcome(Outcome::NotSent))))
                    }
                    Some(_) => Some(None),
                    None => state.id.and_then(|_| self.offer(&pipe, state, &mut message)).map(Some),
                });
                if let Some(outcome) = sent.await {
                    return outcome;
                }
            }
        })
    }

    /// Like [`send`](Self::send), but never waits, not even for a connection.
    ///
    /// # Errors
    ///
    /// Also [`Full`](ErrorKind::Full), if there is no room now.
    pub fn try_send(&self, message: impl Into<Bytes>) -> Result<(), Error> {
        let (pipe, mut message) = (self.outbox()?, message.into());
        let offered = self.offer(&pipe, &mut pipe.state.lock(), &mut message);
        offered.unwrap_or_else(|| Err(SendError::Full.into()))
    }

    /// Waits until the peer's node has every message that has been [sent](Self::send) to it.
    ///
    /// Dropping this stops only the wait. A loss is then reported by the next send or flush.
    ///
    /// # Errors
    ///
    /// If some may be lost, because the connection failed or the peer
    /// [stalled](crate::Builder::stall_timeout).
    pub fn flush(&self) -> Operation<impl Future<Output = Result<(), Error>> + Send + '_> {
        Operation::after_sending(&self.node, async {
            let Some(pipe) = self.route.outbox.lock().clone() else { return Ok(()) };
            let mut wanted = None;
            let flushed = pipe.state.until(|state| {
                let wanted = *wanted.get_or_insert(state.accepted);
                if state.synced >= wanted || state.ended.is_some() {
                    return Some(state.loss().filter(|_| state.synced < wanted));
                }
                if state.sync_asked < wanted {
                    state.sync_asked = wanted;
                    pipe.enqueue(state, Outgoing::Sync(wanted));
                }
                None
            });
            let Some(loss) = flushed.await else { return Ok(()) };
            self.route.outbox.lock().take_if(|current| Arc::ptr_eq(current, &pipe));
            Err(loss)
        })
    }

    fn offer(
        &self,
        pipe: &Arc<Pipe>,
        state: &mut PipeState,
        message: &mut Bytes,
    ) -> Option<Result<(), Error>> {
        self.node.check_running().err().map(Err).or_else(|| pipe.offer(state, message))
    }

    /// The pipe for new messages. One that has ended is replaced, after its loss has been reported.
    fn outbox(&self) -> Result<Arc<Pipe>, Error> {
        let mut outbox = self.route.outbox.lock();
        if let Some(pipe) = outbox.as_ref().filter(|pipe| pipe.state.lock().ended.is_none()) {
            return Ok(Arc::clone(pipe));
        }
        if let Some(loss) = outbox.take().and_then(|pipe| pipe.state.lock().loss()) {
            return Err(loss);
        }
        let pipe = Arc::clone(outbox.insert(Pipe::new(&self.route, &self.node.settings)));
        drop(outbox);
        self.start(pipe.ticket, None, false, Work::Messages(Arc::clone(&pipe)));
        Ok(pipe)
    }
}
