//! Long plain messages. Each travels on a channel of its own, and keeps its place at the front of
//! the backlog until the peer's program has it, so that nothing overtakes it.

use bytes::Bytes;

use super::send::admit;
use super::{ConnectionId, Event, Handler, Worker};
use crate::wire::channel::LEAST_PULLED_LEN;
use crate::wire::packet::Token;
use crate::{Error, SendError};

impl Worker {
    /// Like [`send`](Self::send), but a long message is shared instead of copied. See
    /// [`Buffer`](crate::Buffer).
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send).
    #[inline]
    pub fn send_bytes(
        &mut self,
        connection: ConnectionId,
        message: &Bytes,
    ) -> Result<(), SendError> {
        match message.len() {
            len @ LEAST_PULLED_LEN.. => self.send_long(connection.0, len, || message.clone()),
            _ => self.send(connection, message),
        }
    }

    /// `bytes` is not called if the message is refused.
    #[inline(never)]
    pub(super) fn send_long(
        &mut self,
        token: Token,
        len: usize,
        bytes: impl FnOnce() -> Bytes,
    ) -> Result<(), SendError> {
        let connection = admit(self.connections.get_mut(token), len, self.settings.send_backlog)?;
        connection.backlog.push_long(bytes());
        connection.accepted += 1;
        if let Some(link) = &mut connection.link {
            // Later messages would join an open packet.
            let mut outlet = self.outlets.of(link);
            link.seal(&mut outlet);
        }
        self.agenda.mark_due(connection);
        Ok(())
    }

    /// The connection cannot go on without the message, so the channel's failure is its own.
    pub(super) fn on_long_message_ended(&mut self, token: Token, error: Option<&Error>) {
        let Some(connection) = self.connections.get_mut(token) else { return };
        match error {
            None => {
                connection.confirmed += 1;
                connection.backlog.finish_long();
                self.agenda.mark_due(connection);
            }
            Some(_) if connection.is_ending() => {}
            Some(error) => self.fail(token, error.prefixed("cannot send a long message")),
        }
    }

    pub(super) fn deliver_long(
        &mut self,
        token: Token,
        payload: &[u8],
        handler: &mut impl Handler,
    ) {
        let Some(connection) = self.connections.get_mut(token) else { return };
        if connection.longest_expected().is_none() {
            return self
                .deafen(token, Error::protocol("a message inside another or after the close"));
        }
        connection.delivered += 1;
        handler(self, Event::Message { connection: ConnectionId(token), payload });
    }
}
