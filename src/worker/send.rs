//! The send path.
//!
//! The first message on a connection after a poll leaves at once. Later ones are packed and wait
//! for the next poll or flush, never for a timer. What finds no credit or buffer waits in the
//! connection's backlog.

use bytes::Bytes;
use verbline_transport::{copy_short, rarely, unusually, usually};

use super::connection::Connection;
use super::link::{Link, Outlet};
use super::packet::InlinePacket;
use super::port::Port;
use super::spares::Spares;
use super::transfers::Reads;
use super::{ConnectionId, Worker};
use crate::SendError;
use crate::environment::Environment;
use crate::proto::backlog::Unsent;
use crate::wire::channel::LEAST_PULLED_LEN;
use crate::wire::packet::{FrameKind, Token};

/// Everything that links send with, apart from the connections so that both can be borrowed.
pub(super) struct Outlets {
    pub ports: Vec<Port>,
    pub spares: Spares,
    pub environment: std::sync::Arc<dyn Environment>,
    pub packing: bool,
    pub inline_packet: InlinePacket,
    pub reads: Reads,
}

impl Outlets {
    #[inline(always)]
    pub fn of(&mut self, link: &Link) -> Outlet<'_> {
        self.with_reads(link).0
    }

    #[inline(always)]
    pub fn with_reads(&mut self, link: &Link) -> (Outlet<'_>, &mut Reads) {
        let outlet = Outlet {
            queue: &mut self.ports[link.port.0].queue,
            spares: &mut self.spares,
            environment: &*self.environment,
            packing: self.packing,
            inline_packet: &mut self.inline_packet,
        };
        (outlet, &mut self.reads)
    }

    #[inline]
    pub fn post(&mut self) {
        self.ports.iter_mut().for_each(|port| port.queue.post_sends());
    }
}

impl Worker {
    /// Sends a copy of `message`. It never blocks, and works before the connection is up.
    ///
    /// The first message on a connection after a poll leaves at once. Later ones may wait for the
    /// next [`poll`](Self::poll) or [`flush`](Self::flush), and whatever the peer has no room for
    /// yet leaves during later polls. So does a message of 512 KiB or more, which
    /// [`send_bytes`](Self::send_bytes) would not copy.
    ///
    /// # Errors
    ///
    /// A message is accepted whole or not at all; [`SendError`] says why not.
    #[inline]
    pub fn send(&mut self, connection: ConnectionId, message: &[u8]) -> Result<(), SendError> {
        let ConnectionId(token) = connection;
        let Some(connection) = self.connections.get_mut(token) else {
            return Err(SendError::Closed);
        };
        if connection.listed.due && self.outlets.packing {
            let len = message.len();
            if let Some(packet) = connection.open_packet(len) {
                packet.add(FrameKind::Message, len, |body| copy_short(message, body));
                connection.accepted += 1;
                return Ok(());
            }
            if join_backlog(connection, message, self.settings.send_backlog) {
                return Ok(());
            }
        }
        self.send_alone(token, message)
    }

    /// Like [`send`](Self::send), but `fill` writes the `len` bytes straight into the buffer that
    /// the device reads, if the message fits in one packet and can leave now.
    ///
    /// `fill` must write every byte: the buffer holds earlier messages, to any peer. It is not
    /// called if the message is refused.
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send).
    #[inline]
    pub fn send_in_place(
        &mut self,
        connection: ConnectionId,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), SendError> {
        let token = connection.0;
        if let Some(connection) = self.connections.get_mut(token)
            && connection.listed.due
            && self.outlets.packing
            && let Some(packet) = connection.open_packet(len)
        {
            packet.add(FrameKind::Message, len, fill);
            connection.accepted += 1;
            return Ok(());
        }
        let Err(fill) = self.send_first(token, len, fill) else { return Ok(()) };
        if len >= LEAST_PULLED_LEN {
            return self.send_long(token, len, || {
                let mut message = vec![0; len];
                fill(&mut message);
                message.into()
            });
        }
        let connection = admit(self.connections.get_mut(token), len, self.settings.send_backlog)?;
        let link = connection.link.as_mut().filter(|link| link.fits_whole(len));
        let packet = link.filter(|_| connection.backlog.is_empty()).and_then(|link| {
            let mut outlet = self.outlets.of(link);
            link.packet_for(len, &mut outlet)
        });
        if let Some(packet) = packet {
            // If `fill` panics, the next poll must still find the packet.
            if !std::mem::replace(&mut connection.listed.due, true) {
                self.agenda.due.push_back(token);
            }
            packet.add(FrameKind::Message, len, fill);
            self.accept(token);
            return Ok(());
        }
        let mut scratch = std::mem::take(&mut self.scratch);
        scratch.resize(scratch.len().max(len), 0);
        fill(&mut scratch[..len]);
        let outcome = self.send_unpacked(token, &scratch[..len]);
        self.scratch = scratch;
        outcome
    }

    /// Hands every waiting message to the device, as far as credits and buffers allow, without
    /// blocking. [`unconfirmed`](Self::unconfirmed) tells when the peer's side has them.
    pub fn flush(&mut self) {
        self.turn += 1;
        self.serve_due();
        self.outlets.ports.iter_mut().for_each(|port| port.queue.expedite());
    }

    /// How many messages the connection has accepted that the peer's side is not yet known to
    /// have. It falls as the worker is polled. `None` once the connection is gone.
    pub fn unconfirmed(&self, connection: ConnectionId) -> Option<u64> {
        self.connections.get(connection.0).map(Connection::unconfirmed)
    }

    #[inline(never)]
    fn send_alone(&mut self, token: Token, message: &[u8]) -> Result<(), SendError> {
        let first = self.send_first(
            token,
            message.len(),
            #[inline(always)]
            |body| copy_short(message, body),
        );
        first.or_else(|_| self.send_unpacked(token, message))
    }

    /// Posts a short message if it is the first since the last poll, or else gives `fill` back.
    #[inline(always)]
    fn send_first<F: FnOnce(&mut [u8])>(
        &mut self,
        token: Token,
        len: usize,
        fill: F,
    ) -> Result<(), F> {
        let Some(connection) = self.connections.get_mut(token) else { return Err(fill) };
        let clear = usually(connection.backlog.is_empty()) && connection.takes_messages();
        let first = usually(connection.last_prompt_turn != self.turn);
        let Some(link) = connection.link.as_mut().filter(|_| first) else {
            return unusually(Err(fill));
        };
        let mut outlet = self.outlets.of(link);
        outlet.queue.expect_send();
        if !clear || rarely(len > connection.max_message_len) {
            return Err(fill);
        }
        match link.reliable.is_some() {
            true => link.send_inline::<true, _>(FrameKind::Message, len, fill, &mut outlet)?,
            false => link.send_inline::<false, _>(FrameKind::Message, len, fill, &mut outlet)?,
        }
        connection.accepted += 1;
        connection.last_prompt_turn = self.turn;
        self.agenda.follow(connection, &*self.outlets.environment, self.settings.idle_after);
        Ok(())
    }

    #[inline(never)]
    fn send_unpacked(&mut self, token: Token, message: &[u8]) -> Result<(), SendError> {
        let len = message.len();
        if len >= LEAST_PULLED_LEN {
            return self.send_long(token, len, || Bytes::copy_from_slice(message));
        }
        let connection = admit(self.connections.get_mut(token), len, self.settings.send_backlog)?;
        let left = match &mut connection.link {
            Some(link) if connection.backlog.is_empty() => {
                let mut outlet = self.outlets.of(link);
                link.write(Unsent::whole(message), &mut outlet)
            }
            _ => Some(len),
        };
        if let Some(left) = left {
            connection.backlog.push(Unsent { total_len: len, rest: &message[len - left..] });
        }
        self.accept(token);
        Ok(())
    }

    /// Counts a message that has been written or queued, and sees to its leaving.
    #[inline]
    fn accept(&mut self, token: Token) {
        let Some(connection) = self.connections.get_mut(token) else { return };
        connection.accepted += 1;
        self.see_off(token);
    }

    /// Sends what has been written now if it is the first since the last poll, or else at the next.
    #[inline]
    pub(super) fn see_off(&mut self, token: Token) {
        let Some(connection) = self.connections.get_mut(token) else { return };
        let first = std::mem::replace(&mut connection.last_prompt_turn, self.turn) != self.turn;
        match &mut connection.link {
            Some(link) if first && connection.backlog.is_empty() => {
                let mut outlet = self.outlets.of(link);
                link.dispatch(&mut outlet);
                self.agenda.follow(
                    connection,
                    &*self.outlets.environment,
                    self.settings.idle_after,
                );
            }
            _ => self.agenda.mark_due(connection),
        }
    }
}

/// Queues a short message behind others, if there are any and it is allowed.
#[inline(never)]
fn join_backlog(connection: &mut Connection, message: &[u8], limit: usize) -> bool {
    let joined = message.len() <= connection.max_message_len.min(LEAST_PULLED_LEN - 1)
        && connection.takes_messages()
        && connection.backlog.try_append(message, limit);
    connection.accepted += u64::from(joined);
    joined
}

#[inline]
pub(super) fn admit(
    connection: Option<&mut Connection>,
    len: usize,
    backlog_limit: usize,
) -> Result<&mut Connection, SendError> {
    let connection = connection.filter(|each| each.takes_messages()).ok_or(SendError::Closed)?;
    if len > connection.max_message_len {
        return Err(SendError::TooLarge { len, limit: connection.max_message_len });
    }
    if !connection.backlog.admits(len, backlog_limit) {
        connection.refused_len = connection.refused_len.max(Some(len));
        return Err(SendError::Full);
    }
    Ok(connection)
}
