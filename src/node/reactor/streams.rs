//! Moving messages between a worker's streams and their pipes, and into the node's inbox.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{Core, Timer};
use crate::node::Stream;
use crate::node::operation::contain;
use crate::node::pipe::{Farewell, Outgoing, Pipe, PipeState};
use crate::node::request::Share;
use crate::node::serve::Service;
use crate::proto::lag::ENTRY_COST;
use crate::wire::channel::Status;
use crate::{ConnectionId, Error, ErrorKind, Metadata, Outcome, SendError, StreamId, Worker};

/// Each new connection brings a window of its own. Beyond this and one of the longest messages,
/// their senders are cut off.
const INBOX_CEILING: usize = 1 << 30;

pub(super) struct OpenStream {
    pub pipe: Arc<Pipe>,
    pub one_way: bool,
    flush_deadline: Option<Instant>,
}

impl Core {
    pub(super) fn track_stream(
        &mut self,
        worker: &mut Worker,
        id: StreamId,
        pipe: &Arc<Pipe>,
        one_way: bool,
    ) {
        let longest = worker.info(id.connection()).map_or(0, |info| info.max_message_len);
        pipe.state.update(|state| (state.id, state.longest) = (Some(id), longest));
        self.streams
            .insert(id, OpenStream { pipe: Arc::clone(pipe), one_way, flush_deadline: None });
        self.attend(worker, pipe);
    }

    pub(super) fn on_stream_opened(
        &mut self,
        worker: &mut Worker,
        id: StreamId,
        method: &str,
        metadata: &Metadata,
        timeout: Option<Duration>,
    ) {
        let admitted = self.admit(id.connection(), method, Bytes::new(), metadata, timeout);
        let begun = admitted.and_then(|(service, request)| {
            match &service {
                Service::Listener(door) if !door.has_room() => return Err(Status::Overloaded),
                Service::Listener(_) | Service::Stream(_) => {}
                _ => return Err(Status::UnknownMethod),
            }
            let share = Share::take(&self.shared, 0).ok_or(Status::Overloaded)?;
            let pipe = Pipe::new(&request.peer.route, &self.shared.settings);
            self.track_stream(worker, id, &pipe, false);
            let stream = Stream::new(pipe, request.peer.clone(), false);
            contain(|| match service {
                Service::Stream(begin) => self.shared.tasks.spawn(begin(request, stream, share)),
                Service::Listener(door) => door.admit(request, stream, share),
                _ => unreachable!("it takes no streams"),
            });
            Ok(())
        });
        if let Err(status) = begun {
            worker.refuse_stream(id, status, method);
        }
    }

    /// Does whatever a pipe's handles have asked for, as far as there is room.
    pub(super) fn attend(&mut self, worker: &mut Worker, pipe: &Pipe) {
        let (id, flushing) = pipe.state.update(|state| {
            state.attended = false;
            if let Some(id) = state.id {
                pump(worker, id, state, pipe.window);
            }
            (state.id, state.synced < state.sync_asked)
        });
        let Some(id) = id else { return drop(self.withdraw(pipe.route, pipe.ticket)) };
        if flushing
            && let Some(stream) = self.streams.get_mut(&id).filter(|it| it.flush_deadline.is_none())
        {
            let deadline = self.shared.environment.now() + self.shared.settings.stall_timeout;
            stream.flush_deadline = Some(deadline);
            self.timers.insert((deadline, Timer::Flush(id)));
        }
    }

    /// Either room or an answer to a flush, and so a sign that the peer is not stalled.
    pub(super) fn on_stream_writable(&mut self, worker: &mut Worker, id: StreamId) {
        let Some(stream) = self.streams.get_mut(&id) else { return };
        if let Some(deadline) = stream.flush_deadline.take() {
            self.timers.remove(&(deadline, Timer::Flush(id)));
        }
        let pipe = Arc::clone(&stream.pipe);
        let mut state = pipe.state.lock();
        state.synced = worker.synced(id).min(state.sync_asked).max(state.synced);
        drop(state);
        self.attend(worker, &pipe);
    }

    pub(super) fn give_up_flush(&mut self, worker: &mut Worker, id: StreamId) {
        let Some(stream) = self.streams.get(&id) else { return };
        let message = format!(
            "the peer has not taken them in {:?}; see that it receives, or raise `stall_timeout`",
            self.shared.settings.stall_timeout
        );
        stream.pipe.end(Err(Error::new(ErrorKind::Stalled, message)));
        worker.cancel_stream(id);
    }

    pub(super) fn on_item(&mut self, worker: &mut Worker, id: StreamId, payload: &[u8]) {
        let Some(OpenStream { pipe, .. }) = self.streams.get(&id) else { return };
        let message = worker.keep(payload);
        let full = pipe.state.update(|state| {
            if let Some(Farewell::HangUp { discarded }) = &mut state.farewell {
                *discarded += ENTRY_COST + message.len();
                if *discarded > pipe.window {
                    worker.cancel_stream(id);
                }
            }
            // Nobody will read it, and pausing could keep the peer from reading our last words.
            if state.is_deserted() {
                state.truncated |=
                    state.let_go || matches!(state.farewell, Some(Farewell::HangUp { .. }));
                return false;
            }
            state.incoming_cost += ENTRY_COST + message.len();
            state.incoming.push_back(message);
            state.incoming_cost >= pipe.window && !std::mem::replace(&mut state.paused, true)
        });
        if full {
            worker.pause_stream(id, true);
            self.watch_readers();
        }
    }

    pub(super) fn on_stream_finished(&mut self, worker: &mut Worker, id: StreamId) {
        let Some(pipe) = self.streams.get(&id).map(|it| Arc::clone(&it.pipe)) else { return };
        pipe.state.lock().peer_finished = true;
        if pipe.state.lock().has_unread_tail() {
            self.watch_readers();
        }
        self.attend(worker, &pipe);
    }

    pub(super) fn on_stream_closed(&mut self, id: StreamId, error: Option<&Error>) {
        let Some(stream) = self.streams.remove(&id) else { return };
        if let Some(deadline) = stream.flush_deadline {
            self.timers.remove(&(deadline, Timer::Flush(id)));
        }
        stream.pipe.end(error.cloned().map_or(Ok(()), Err));
        if stream.one_way {
            self.write_off(&stream.pipe);
        }
    }

    pub(super) fn on_message(
        &mut self,
        worker: &mut Worker,
        connection: ConnectionId,
        payload: &[u8],
    ) {
        let Some(route) = self.route(connection).cloned() else { return };
        let ceiling = self.shared.settings.max_message_len.saturating_add(INBOX_CEILING);
        let payload = worker.keep(payload);
        let pause = self.shared.inbox.update(|inbox| {
            (inbox.cost < ceiling).then(|| inbox.push((self.index, connection), route, payload))
        });
        match pause {
            Some(true) => {
                worker.pause_messages(connection, true);
                self.watch_readers();
            }
            Some(false) => {}
            None => worker.drop_with_messages(connection),
        }
    }
}

fn pump(worker: &mut Worker, id: StreamId, state: &mut PipeState, window: usize) {
    if matches!(state.farewell, Some(Farewell::Cancel)) {
        return worker.cancel_stream(id);
    }
    if state.paused && (state.incoming_cost <= window / 2 || state.is_deserted()) {
        state.paused = false;
        worker.pause_stream(id, false);
    }
    while let Some(next) = state.outgoing.front() {
        match next {
            Outgoing::Message(message) => match worker.write_item(id, message) {
                Ok(()) => state.outgoing_cost -= ENTRY_COST + message.len(),
                // An event follows either: room, or the end.
                Err(SendError::Full | SendError::Closed) => return state.attended = true,
                Err(error) => {
                    state.ended = Some(Err(Error::from(error).with_outcome(Outcome::Unknown)));
                    return worker.cancel_stream(id);
                }
            },
            Outgoing::Sync(count) => worker.sync(id, *count),
            Outgoing::Finish => worker.finish(id),
        }
        state.outgoing.pop_front();
    }
    match &state.farewell {
        // It may have ended already.
        Some(Farewell::Reject(reason)) => drop(worker.reject_stream(id, reason)),
        Some(Farewell::Release) => worker.release(id),
        None if state.concluded && state.finished && state.peer_finished => worker.release(id),
        // No handle is left to give up on a peer that never finishes.
        Some(Farewell::HangUp { .. }) => worker.await_end(id),
        Some(Farewell::Cancel) | None => {}
    }
}
