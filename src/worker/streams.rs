//! Ordered two-way streams of messages.

use std::fmt;

use bytes::Bytes;

use super::calls::{Payload, method_name};
use super::{CallId, ConnectionId, StreamId, Worker};
use crate::proto::mux::Purpose;
use crate::wire::channel::{Opening, Status, Timeout};
use crate::wire::packet::FrameKind;
use crate::{CallOptions, Error, Metadata, SendError};

impl Worker {
    /// Takes streams to `method` from every peer, as
    /// [`Event::StreamOpened`](crate::Event::StreamOpened).
    ///
    /// # Errors
    ///
    /// As for [`serve`](Self::serve).
    pub fn serve_stream(&mut self, method: &str) -> Result<(), Error> {
        self.add_method(method, Purpose::Stream)
    }

    /// Opens a stream to a method of the peer. It can be written to at once, and ends in exactly
    /// one [`Event::StreamClosed`](crate::Event::StreamClosed).
    ///
    /// # Errors
    ///
    /// As for [`call`](Self::call).
    pub fn open(&mut self, connection: ConnectionId, method: &str) -> Result<StreamId, SendError> {
        self.open_with(connection, method, &CallOptions::new())
    }

    /// Like [`open`](Self::open), with metadata or a timeout for the whole stream.
    ///
    /// # Errors
    ///
    /// As for [`call`](Self::call).
    pub fn open_with(
        &mut self,
        connection: ConnectionId,
        method: &str,
        options: &CallOptions,
    ) -> Result<StreamId, SendError> {
        let timeout = options.timeout.map_or(Timeout::NONE, Timeout::new);
        let opening = Opening::Stream { method: method_name(method)?, timeout };
        self.with_open_mux(connection.0, |mux| {
            mux.open(opening, timeout, &options.metadata, Bytes::new()).map(StreamId)
        })
    }

    /// Sends a copy of `message` on a stream. It never blocks.
    ///
    /// # Errors
    ///
    /// [`SendError::Full`] while the stream's backlog is, until
    /// [`Event::StreamWritable`](crate::Event::StreamWritable). [`SendError::Closed`] once this
    /// side has finished it, or it has ended.
    pub fn write(&mut self, stream: StreamId, message: &[u8]) -> Result<(), SendError> {
        self.write_item(stream, message)
    }

    /// Like [`write`](Self::write), but a message that has to wait is shared instead of copied.
    ///
    /// # Errors
    ///
    /// As for [`write`](Self::write).
    pub fn write_bytes(&mut self, stream: StreamId, message: &Bytes) -> Result<(), SendError> {
        self.write_item(stream, message)
    }

    #[inline(always)]
    pub(crate) fn write_item(
        &mut self,
        StreamId(key): StreamId,
        message: impl Payload,
    ) -> Result<(), SendError> {
        let (token, body) = (key.connection, message.as_ref());
        if self.mux(token).is_some_and(|mux| mux.prepare_item(key))
            && self.write_frame(token, FrameKind::Item, key.id().head(), body)
            && let Some(mux) = self.mux(token)
        {
            mux.commit_item(key.id(), body.len());
            return Ok(());
        }
        self.with_open_mux(token, |mux| mux.write(key, body.len(), || message.share()))
    }

    /// Tells the peer that this side has no more messages. The stream closes once both have.
    pub fn finish(&mut self, StreamId(key): StreamId) {
        self.with_mux(key.connection, |mux, ledger| mux.finish(key, ledger));
    }

    /// [Finishes](Self::finish) a stream and discards whatever else comes on it. What has been
    /// written is still delivered. On the serving side, that closes the stream without an error.
    pub fn release(&mut self, StreamId(key): StreamId) {
        self.with_mux(key.connection, |mux, ledger| mux.release(key, ledger));
    }

    /// Fails a stream that the peer opened, as [`reject`](Self::reject) fails a call, once what
    /// has been written is delivered.
    ///
    /// # Errors
    ///
    /// [`SendError::Closed`] if it has ended or been released, or was opened by this side.
    pub fn reject_stream(
        &mut self,
        stream: StreamId,
        reason: impl fmt::Display,
    ) -> Result<(), SendError> {
        self.reject(CallId(stream.0), reason)
    }

    /// Ends a stream at once, from either side. Messages that are on their way may be lost.
    pub fn cancel_stream(&mut self, stream: StreamId) {
        self.cancel(CallId(stream.0));
    }

    /// Stops or resumes granting the peer room on a stream, and on no other. Up to a
    /// [window](crate::Builder::stream_window) of messages may still arrive.
    ///
    /// Pausing it again tells the peer that its messages are still being read, which restarts the
    /// peer's [stall timeout](crate::Builder::stall_timeout).
    pub fn pause_stream(&mut self, StreamId(key): StreamId, paused: bool) {
        self.with_mux(key.connection, |mux, _| mux.pause(key, paused));
    }

    /// Restarts the peer's stall timeout, whether or not it is paused.
    pub(crate) fn vouch_for_stream(&mut self, StreamId(key): StreamId) {
        self.with_mux(key.connection, |mux, _| mux.vouch(key));
    }

    pub(crate) fn refuse_stream(&mut self, stream: StreamId, status: Status, method: &str) {
        self.refuse(CallId(stream.0), status, method);
    }

    /// A stream whose messages arrive as plain ones, yet wait under a window of their own.
    pub(crate) fn open_messages(
        &mut self,
        connection: ConnectionId,
    ) -> Result<StreamId, SendError> {
        self.with_open_mux(connection.0, |mux| {
            mux.open(Opening::Messages, Timeout::NONE, &Metadata::new(), Bytes::new()).map(StreamId)
        })
    }

    /// [`synced`](Self::synced) becomes `number` when the peer has all that has been written, and
    /// the stream is then reported as writable.
    pub(crate) fn sync(&mut self, StreamId(key): StreamId, number: u64) {
        self.with_mux(key.connection, |mux, _| mux.sync(key, number));
    }

    /// From now on, a peer that neither reads nor ends the stream counts as stalled.
    pub(crate) fn await_end(&mut self, StreamId(key): StreamId) {
        if let Some(connection) = self.connections.get_mut(key.connection) {
            connection.mux(&self.settings).await_end(key);
            // Serving it starts the checks for stalls.
            self.agenda.mark_due(connection);
        }
    }

    pub(crate) fn synced(&mut self, StreamId(key): StreamId) -> u64 {
        self.mux(key.connection).map_or(0, |mux| mux.synced(key))
    }

    /// Stops or resumes a connection's one-way messages. Plain ones have no window of their own,
    /// so if the peer has sent any, all that it sends stops with them.
    pub(crate) fn pause_messages(&mut self, ConnectionId(token): ConnectionId, paused: bool) {
        let Some(connection) = self.connections.get_mut(token) else { return };
        let mux = connection.mux(&self.settings);
        mux.pause_messages(paused);
        let plain = !mux.carries_messages() || connection.delivered > 0;
        connection.hold(paused && plain);
        self.agenda.mark_due(connection);
    }
}
