//! Making calls and answering them.

use std::fmt;

use bytes::Bytes;

use super::{CallId, ConnectionId, Worker};
use crate::proto::mux::{Key, Purpose};
use crate::wire::channel::{NamedHead, Opening, Status, Timeout};
use crate::wire::name::Name;
use crate::wire::packet::{FrameKind, Token};
use crate::{CallOptions, Error, Metadata, SendError};

/// A call that has left at once may be answered before its timeout is worth reading the clock for.
const POLLS_UNTIL_TIMED: u32 = 16;

/// Bytes that are copied only if they have to wait and are not shared already.
pub(crate) trait Payload: AsRef<[u8]> + Copy {
    fn share(self) -> Bytes;
}

impl Payload for &[u8] {
    fn share(self) -> Bytes {
        Bytes::copy_from_slice(self)
    }
}

impl Payload for &Bytes {
    fn share(self) -> Bytes {
        self.clone()
    }
}

pub(super) fn method_name(method: &str) -> Result<Name, SendError> {
    Name::new(method).map_err(|why| SendError::InvalidName { why })
}

impl Worker {
    /// Takes calls to `method` from every peer, as [`Event::Request`](crate::Event::Request).
    /// Calls to other methods are refused without an event.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the name is empty, longer than 200
    /// bytes, has a control character or is already served.
    pub fn serve(&mut self, method: &str) -> Result<(), Error> {
        self.add_method(method, Purpose::Call)
    }

    pub(super) fn add_method(&mut self, method: &str, purpose: Purpose) -> Result<(), Error> {
        let name = Name::new(method).map_err(|why| Error::bad_name("method", method, why))?;
        if self.ledger.methods.contains_key(method) {
            return Err(Error::already_served(method));
        }
        self.ledger.methods.insert(name, purpose);
        Ok(())
    }

    /// Calls a method of the peer, whichever side connected. It never blocks, works before the
    /// connection is up, and ends in exactly one [`Event::Reply`](crate::Event::Reply).
    ///
    /// Calls leave as [messages](Self::send) do, but may overtake one another, and a burst of them
    /// may leave in batches before the next poll.
    ///
    /// # Errors
    ///
    /// [`SendError::Full`] if the connection has 4,096 calls, streams and subscriptions of this
    /// side's, or too many bytes of unanswered requests. No event follows an error.
    #[inline]
    pub fn call(
        &mut self,
        connection: ConnectionId,
        method: &str,
        request: &[u8],
    ) -> Result<CallId, SendError> {
        static USUAL: CallOptions = CallOptions::new();
        self.call_with(connection, method, request, &USUAL)
    }

    /// Like [`call`](Self::call), with a timeout or metadata.
    ///
    /// # Errors
    ///
    /// As for [`call`](Self::call).
    #[inline]
    pub fn call_with(
        &mut self,
        connection: ConnectionId,
        method: &str,
        request: &[u8],
        options: &CallOptions,
    ) -> Result<CallId, SendError> {
        self.start_call(connection, method, request, options)
    }

    /// Like [`call_with`](Self::call_with), but a request that has to wait is shared instead of
    /// copied.
    ///
    /// # Errors
    ///
    /// As for [`call`](Self::call).
    pub fn call_bytes(
        &mut self,
        connection: ConnectionId,
        method: &str,
        request: &Bytes,
        options: &CallOptions,
    ) -> Result<CallId, SendError> {
        self.start_call(connection, method, request, options)
    }

    #[inline(always)]
    pub(crate) fn start_call(
        &mut self,
        ConnectionId(token): ConnectionId,
        method: &str,
        request: impl Payload,
        options: &CallOptions,
    ) -> Result<CallId, SendError> {
        let timeout = Timeout::new(options.timeout.unwrap_or(self.settings.call_timeout));
        if options.metadata.is_empty()
            && let Some(call) = self.pack_call(token, method, request.as_ref(), timeout)
        {
            return Ok(call);
        }
        self.start_call_alone(token, method, request, timeout, &options.metadata)
    }

    #[inline(never)]
    fn start_call_alone(
        &mut self,
        token: Token,
        method: &str,
        request: impl Payload,
        timeout: Timeout,
        metadata: &Metadata,
    ) -> Result<CallId, SendError> {
        let body = request.as_ref();
        if metadata.is_empty()
            && let Some((id, alias)) =
                self.mux(token).and_then(|it| it.prepare_call(method, body.len()))
            && self.write_frame(
                token,
                FrameKind::Call,
                NamedHead::encode(id, alias, timeout.0),
                body,
            )
            && let Some(connection) = self.connections.get_mut(token)
        {
            let key = connection.mux(&self.settings).commit_call(id, body.len(), timeout);
            if connection.listed.due {
                // Calls that wait for the next poll share one reading of the clock there.
                connection.mux(&self.settings).start_timeout(key);
            } else {
                self.time_lone_call();
                self.agenda.lone_call = Some(key);
                self.polls_until_timers = self.polls_until_timers.min(POLLS_UNTIL_TIMED);
            }
            return Ok(CallId(key));
        }
        self.queue_call(token, method, request, timeout, metadata)
    }

    #[inline(always)]
    pub(super) fn time_lone_call(&mut self) {
        if let Some(key) = self.agenda.lone_call.take()
            && let Some(connection) = self.connections.get_mut(key.connection)
            && connection.mux(&self.settings).start_timeout(key)
        {
            self.agenda.stamp(connection, self.outlets.environment.now());
        }
    }

    #[inline(never)]
    fn queue_call(
        &mut self,
        token: Token,
        method: &str,
        request: impl Payload,
        timeout: Timeout,
        metadata: &Metadata,
    ) -> Result<CallId, SendError> {
        self.with_open_mux(token, |mux| {
            mux.admit(request.as_ref().len())?;
            let opening = Opening::Call { method: method_name(method)?, timeout };
            mux.open(opening, timeout, metadata, request.share()).map(CallId)
        })
    }

    /// Gives up on a call. Its [`Reply`](crate::Event::Reply) is an error unless it has been
    /// reported already, and the peer's program is told if it has the request.
    pub fn cancel(&mut self, CallId(key): CallId) {
        self.with_mux(key.connection, |mux, ledger| mux.cancel(key, ledger));
    }

    /// Answers a request. A reply is never refused for want of room: a peer that does not take
    /// its replies has its further calls refused instead.
    ///
    /// # Errors
    ///
    /// [`SendError::Closed`] if the call has been answered or cancelled. [`SendError::TooLarge`]
    /// also fails the call.
    #[inline]
    pub fn reply(&mut self, call: CallId, reply: &[u8]) -> Result<(), SendError> {
        self.answer(call, reply)
    }

    /// Like [`reply`](Self::reply), but a reply that has to wait is shared instead of copied.
    ///
    /// # Errors
    ///
    /// As for [`reply`](Self::reply).
    pub fn reply_bytes(&mut self, call: CallId, reply: &Bytes) -> Result<(), SendError> {
        self.answer(call, reply)
    }

    #[inline(always)]
    pub(crate) fn answer(
        &mut self,
        CallId(key): CallId,
        reply: impl Payload,
    ) -> Result<(), SendError> {
        if self.pack_reply(key, reply.as_ref()) { Ok(()) } else { self.answer_alone(key, reply) }
    }

    #[inline(never)]
    fn answer_alone(&mut self, key: Key, reply: impl Payload) -> Result<(), SendError> {
        let (token, body) = (key.connection, reply.as_ref());
        if self.mux(token).is_some_and(|mux| mux.prepare_reply(key))
            && self.write_frame(token, FrameKind::Reply, key.id().head(), body)
            && let Some(connection) = self.connections.get_mut(token)
        {
            connection.mux(&self.settings).commit_reply(key.id(), &mut self.ledger);
            return Ok(());
        }
        self.queue_reply(CallId(key), reply)
    }

    #[inline(never)]
    fn queue_reply(&mut self, CallId(key): CallId, reply: impl Payload) -> Result<(), SendError> {
        let len = reply.as_ref().len();
        self.with_mux(key.connection, |mux, ledger| mux.reply(key, len, || reply.share(), ledger))
            .unwrap_or(Err(SendError::Closed))
    }

    /// Fails a request. The caller's error is of the kind [`Remote`](crate::ErrorKind::Remote),
    /// and has the first 4 KiB of `reason`.
    ///
    /// # Errors
    ///
    /// [`SendError::Closed`] if the call has been answered or cancelled.
    pub fn reject(
        &mut self,
        CallId(key): CallId,
        reason: impl fmt::Display,
    ) -> Result<(), SendError> {
        let reason = reason.to_string();
        self.with_mux(key.connection, |mux, ledger| mux.reject(key, &reason, ledger))
            .unwrap_or(Err(SendError::Closed))
    }

    /// Turns a request away that no handler has seen.
    pub(crate) fn refuse(&mut self, CallId(key): CallId, status: Status, method: &str) {
        self.with_mux(key.connection, |mux, ledger| mux.refuse(key, status, method, ledger));
    }

    /// Bytes that outlive the callback that was lent `payload`. They hold no receive buffer: a
    /// payload that came in one packet is copied, and one of 1 MiB or more is not.
    pub fn keep(&self, payload: &[u8]) -> Bytes {
        match std::ptr::eq(payload, &*self.lent) {
            true => self.lent.clone(),
            false => Bytes::copy_from_slice(payload),
        }
    }
}
