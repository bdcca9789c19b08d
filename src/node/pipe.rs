//! What a stream's handles and its reactor share. A peer's one-way messages use one too.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;

use super::command::{Command, Commands, Ticket};
use super::peer::Route;
use super::watched::Watched;
use crate::proto::lag::ENTRY_COST;
use crate::settings::Settings;
use crate::{Error, ErrorKind, SendError, StreamId};

pub(super) struct Pipe {
    pub route: Ticket,
    pub ticket: Ticket,
    commands: Arc<Commands>,
    pub backlog: usize,
    pub window: usize,
    pub state: Watched<PipeState>,
}

pub(super) enum Outgoing {
    Message(Bytes),
    /// Asks the peer to confirm this many.
    Sync(u64),
    Finish,
}

/// How a stream ends when the program lets go of it.
pub(super) enum Farewell {
    Cancel,
    /// These follow what has been sent.
    Release,
    Reject(String),
    /// The opener's: it waits for the peer to finish, and cancels one that stalls or sends on.
    #[cfg_attr(not(feature = "tokio"), expect(dead_code))]
    HangUp {
        discarded: usize,
    },
}

#[derive(Default)]
pub(super) struct PipeState {
    /// Set once the worker has it.
    pub id: Option<StreamId>,
    pub longest: usize,
    /// The reactor has been asked to look, or will look when there is room.
    pub attended: bool,
    pub ended: Option<Result<(), Error>>,
    pub farewell: Option<Farewell>,

    pub outgoing: VecDeque<Outgoing>,
    pub outgoing_cost: usize,
    pub finished: bool,
    /// On the serving side: nothing can fail it any more, so it may end once both have finished.
    pub concluded: bool,
    /// It is to be released as soon as it is concluded.
    pub let_go: bool,
    /// Counts of messages.
    pub accepted: u64,
    pub sync_asked: u64,
    pub synced: u64,
    /// A shutdown has counted what is unconfirmed.
    pub written_off: bool,

    pub incoming: VecDeque<Bytes>,
    pub incoming_cost: usize,
    pub paused: bool,
    /// A message has been taken since the reactor last looked.
    pub read: bool,
    pub peer_finished: bool,
    /// Something came after it was deserted, which a clone must not take for the end.
    pub truncated: bool,
}

impl PipeState {
    /// Whether nobody will read any more of it.
    pub fn is_deserted(&self) -> bool {
        self.farewell.is_some() || self.let_go
    }

    pub fn has_unread_tail(&self) -> bool {
        self.peer_finished && !self.incoming.is_empty()
    }

    /// `None` until the worker has all that was accepted, or never will.
    #[cfg(feature = "tokio")]
    pub fn flushed(&self) -> Option<Result<(), Error>> {
        match &self.ended {
            Some(Err(error)) => Some(Err(error.clone())),
            Some(Ok(())) if self.outgoing_cost > 0 => Some(Err(unwanted())),
            _ => self.outgoing.is_empty().then_some(Ok(())),
        }
    }
}

fn unwanted() -> Error {
    Error::new(ErrorKind::Closed, "the peer has ended the stream, and wants no more")
}

impl Pipe {
    pub fn new(route: &Route, settings: &Settings) -> Arc<Self> {
        Arc::new(Self {
            route: route.id,
            ticket: route.commands.ticket(),
            commands: Arc::clone(&route.commands),
            backlog: settings.send_backlog,
            window: settings.stream_window,
            state: Watched::new(PipeState {
                longest: settings.max_message_len,
                ..Default::default()
            }),
        })
    }

    pub fn end(&self, outcome: Result<(), Error>) {
        let unsent = self.state.update(|state| {
            state.ended.get_or_insert(outcome);
            std::mem::take(&mut state.outgoing)
        });
        // A handle may be kept long after its stream has ended.
        drop(unsent);
    }

    pub async fn failed(&self) {
        self.state.until(|state| matches!(state.ended, Some(Err(_))).then_some(())).await;
    }

    /// The first farewell stands.
    pub fn say(self: &Arc<Self>, farewell: Farewell) {
        let mut state = self.state.lock();
        if state.farewell.is_none() && state.ended.is_none() {
            (state.farewell, state.finished, state.attended) = (Some(farewell), true, false);
            self.remind(&mut state);
        }
    }

    pub fn enqueue(self: &Arc<Self>, state: &mut PipeState, outgoing: Outgoing) {
        state.outgoing.push_back(outgoing);
        self.remind(state);
    }

    fn remind(self: &Arc<Self>, state: &mut PipeState) {
        // Until it is open the reactor has its job, and looks when it starts that.
        let open = state.id.is_some() || state.farewell.is_some();
        if open && !std::mem::replace(&mut state.attended, true) {
            self.commands.push(Command::Attend(Arc::clone(self)));
        }
    }

    /// `None` if there is no room now. The message is taken only if it is accepted.
    pub fn offer(
        self: &Arc<Self>,
        state: &mut PipeState,
        message: &mut Bytes,
    ) -> Option<Result<(), Error>> {
        let admitted = self.admits(state, message.len())?;
        Some(admitted.map(|()| self.accept(state, std::mem::take(message))))
    }

    /// `None` if there is no room now.
    pub fn admits(&self, state: &PipeState, len: usize) -> Option<Result<(), Error>> {
        let limit = state.longest;
        Some(match &state.ended {
            Some(Err(error)) => Err(error.clone()),
            _ if state.finished => {
                Err(Error::new(ErrorKind::Closed, "this side has finished the stream"))
            }
            Some(Ok(())) => Err(unwanted()),
            None if len > limit => Err(SendError::TooLarge { len, limit }.into()),
            None if state.outgoing_cost > 0 && state.outgoing_cost >= self.backlog => return None,
            None => Ok(()),
        })
    }

    pub fn accept(self: &Arc<Self>, state: &mut PipeState, message: Bytes) {
        state.outgoing_cost += ENTRY_COST + message.len();
        state.accepted += 1;
        self.enqueue(state, Outgoing::Message(message));
    }

    pub fn conclude(self: &Arc<Self>) {
        let mut state = self.state.lock();
        state.concluded = true;
        self.remind(&mut state);
        if state.let_go {
            drop(state);
            self.say(Farewell::Release);
        }
    }

    /// Ends the serving side well, but not while a handler may yet fail it.
    #[cfg(feature = "tokio")]
    pub fn let_go(self: &Arc<Self>) {
        let mut state = self.state.lock();
        (state.let_go, state.attended) = (true, false);
        self.remind(&mut state);
        if state.concluded {
            drop(state);
            self.say(Farewell::Release);
        }
    }

    pub fn finish(self: &Arc<Self>) {
        // Waking nobody the second time lets a task that waits on the pipe repeat this.
        if self.state.lock().finished {
            return;
        }
        self.state.update(|state| {
            if !std::mem::replace(&mut state.finished, true) && state.ended.is_none() {
                self.enqueue(state, Outgoing::Finish);
            }
        });
    }

    /// `None` if nothing is there now.
    pub fn take(self: &Arc<Self>, state: &mut PipeState) -> Option<Result<Option<Bytes>, Error>> {
        let Some(message) = state.incoming.pop_front() else {
            if state.truncated {
                let message = "messages were discarded after this side dropped its `ByteStream`; keep that while reading";
                return Some(Err(Error::new(ErrorKind::Closed, message)));
            }
            let ended = state.ended.clone().filter(|_| !state.peer_finished);
            return ended.or(state.peer_finished.then_some(Ok(()))).map(|end| end.map(|()| None));
        };
        let before = state.incoming_cost;
        state.read = true;
        state.incoming_cost -= ENTRY_COST + message.len();
        if state.paused && before > self.window / 2 && state.incoming_cost <= self.window / 2 {
            // The reactor may be waiting for room to write, and not otherwise look.
            state.attended = false;
            self.remind(state);
        }
        Some(Ok(Some(message)))
    }
}
