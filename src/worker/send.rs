//! The send path.
//!
//! The first message on a connection after a poll leaves at once. Later ones are packed and wait
//! for the next poll or flush, never for a timer. What finds no credit or buffer waits in the
//! connection's backlog.

use std::time::Instant;

use verbline_transport::copy_short;

use super::connection::{Closing, Connection, Phase};
use super::frames::Frames;
use super::link::{InlinePacket, Link, OpenPacket, Outlet};
use super::port::Port;
use super::spares::Spares;
use super::{ConnectionId, Worker};
use crate::environment::Environment;
use crate::proto::backlog::Unsent;
use crate::proto::mux::Ledger;
use crate::wire::packet::{FrameKind, Token};
use crate::{Error, ErrorKind, SendError};

/// Everything that links send with, apart from the connections so that both can be borrowed.
pub(super) struct Outlets {
    pub ports: Vec<Port>,
    pub spares: Spares,
    pub environment: std::sync::Arc<dyn Environment>,
    pub packing: bool,
    pub inline_packet: InlinePacket,
}

impl Outlets {
    #[inline(always)]
    pub fn of(&mut self, link: &Link) -> Outlet<'_> {
        Outlet {
            queue: &mut self.ports[link.port.0].queue,
            spares: &mut self.spares,
            environment: &*self.environment,
            packing: self.packing,
            inline_packet: &mut self.inline_packet,
        }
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
    /// yet leaves during later polls.
    ///
    /// # Errors
    ///
    /// A message is accepted whole or not at all; [`SendError`] says why not.
    #[inline]
    pub fn send(&mut self, connection: ConnectionId, message: &[u8]) -> Result<(), SendError> {
        if let Some((packet, accepted)) = self.open_packet(connection.0, message.len()) {
            packet.add(FrameKind::Message, message.len(), |body| copy_short(message, body));
            *accepted += 1;
            return Ok(());
        }
        self.send_alone(connection.0, message)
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
    pub fn send_with(
        &mut self,
        connection: ConnectionId,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<(), SendError> {
        let token = connection.0;
        if let Some((packet, accepted)) = self.open_packet(token, len) {
            packet.add(FrameKind::Message, len, fill);
            *accepted += 1;
            return Ok(());
        }
        let Err(fill) = self.send_first(token, len, fill) else { return Ok(()) };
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

    /// The packet being packed, if this message may join it. While there is one, the backlog is
    /// empty and the connection takes messages.
    #[inline(always)]
    fn open_packet(&mut self, token: Token, len: usize) -> Option<(&mut OpenPacket, &mut u64)> {
        let connection = self.connections.get_mut(token)?;
        let packet = connection.link.as_mut()?.open.as_mut()?;
        let allowed =
            len <= connection.max_message_len && connection.listed.due && self.outlets.packing;
        (allowed && packet.fits(len)).then_some((packet, &mut connection.accepted))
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
        let clear = connection.backlog.is_empty() && connection.takes_messages();
        let first = connection.last_prompt_turn != self.turn;
        let Some(link) = connection.link.as_mut().filter(|_| first) else { return Err(fill) };
        let mut outlet = self.outlets.of(link);
        outlet.queue.expect_send();
        if !clear || len > connection.max_message_len {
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
                link.seal(&mut outlet);
                outlet.queue.post_sends();
                self.agenda.follow(
                    connection,
                    &*self.outlets.environment,
                    self.settings.idle_after,
                );
            }
            _ => self.agenda.mark_due(connection),
        }
    }

    /// Gives the connections that were waiting for room on a queue another try, in turn.
    pub(super) fn unblock(&mut self) {
        // The first in line may take all the room, so it must not be first again.
        self.agenda.blocked.rotate_left(1.min(self.agenda.blocked.len()));
        while let Some(token) = self.agenda.blocked.pop_front() {
            if let Some(connection) = self.connections.get_mut(token) {
                connection.listed.blocked = false;
                self.agenda.mark_due(connection);
            } else if token == Token::RAW {
                self.agenda.due.push_back(token);
            }
        }
    }

    pub(super) fn serve_due(&mut self) {
        while let Some(token) = self.agenda.due.pop_front() {
            if let Err(error) = self.serve_connection(token) {
                self.fail(token, error);
            }
        }
        self.outlets.post();
    }

    /// Sends all that a connection has to send and can.
    fn serve_connection(&mut self, token: Token) -> Result<(), Error> {
        let Some(connection) = self.connections.get_mut(token) else {
            self.send_waiting_datagrams();
            return Ok(());
        };
        connection.listed.due = false;
        // The accepting side is silent until it has heard that the other is ready to receive.
        let may_speak = match connection.phase {
            Phase::Connecting => connection.dialling.is_some(),
            Phase::Open => true,
            Phase::Ending(_) => false,
        };
        let mux = connection.mux.as_ref().filter(|mux| mux.needs_serving());
        let now = mux.map(|_| self.outlets.environment.now());
        if let Some(now) = now {
            self.agenda.stamp(connection, now);
        }
        let Some(link) = connection.link.as_ref().filter(|_| may_speak) else { return Ok(()) };
        let outlet = &mut self.outlets.of(link);
        let starved = write_out(connection, outlet, now.map(|now| (now, &mut self.ledger)))?;
        if starved && !std::mem::replace(&mut connection.listed.blocked, true) {
            self.agenda.blocked.push_back(token);
        }
        // At half, so that the program is not woken for each message that leaves.
        let room =
            |len: &mut usize| connection.backlog.admits(*len, self.settings.send_backlog / 2);
        if connection.refused_len.take_if(room).is_some() {
            self.agenda.writable.push_back(token);
        }
        self.agenda.follow(connection, &*self.outlets.environment, self.settings.idle_after);
        Ok(())
    }
}

#[inline]
fn admit(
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

/// Returns whether something is left waiting for room on the queue. `channels` is what they need,
/// if they have anything to send.
fn write_out(
    connection: &mut Connection,
    outlet: &mut Outlet<'_>,
    mut channels: Option<(Instant, &mut Ledger)>,
) -> Result<bool, Error> {
    let Some(link) = &mut connection.link else { return Ok(false) };
    link.starved = false;
    link.retransmit(outlet);
    let mut pump = |link: &mut Link, outlet: &mut Outlet<'_>| {
        if let Some(((now, ledger), mux)) = channels.take().zip(connection.mux.as_mut()) {
            mux.pump(&mut Frames { link, outlet }, now, ledger);
        }
    };
    // Turns change only when there is room, or every other pass could be the fruitless one.
    let (channels_first, packets_sent) = (connection.channels_first, link.packets_sent);
    if channels_first {
        pump(link, outlet);
    }
    while let Some(message) = connection.backlog.front() {
        if message.total_len > connection.max_message_len {
            // It was accepted before the peer's limit was known.
            let refusal =
                SendError::TooLarge { len: message.total_len, limit: connection.max_message_len };
            return Err(Error::new(ErrorKind::InvalidInput, refusal));
        }
        let left = link.write(message, outlet);
        connection.backlog.shorten_front(left);
        if left.is_some() {
            break;
        }
        if outlet.packing {
            link.pack_from(&mut connection.backlog, connection.max_message_len);
        }
    }
    pump(link, outlet);
    if connection.closing == Closing::Queued
        && connection.backlog.is_empty()
        && connection.mux.as_ref().is_none_or(|mux| !mux.holds_close())
        && let Some(packet) = link.packet_for(0, outlet)
    {
        packet.add(FrameKind::Close, 0, |_| ());
        connection.closing = Closing::Written;
    }
    if std::mem::take(&mut connection.returning_credits) && link.packet_for(1, outlet).is_some() {
        let surplus = link.credits.take_surplus();
        if let Some(packet) = &mut link.open {
            packet.add(FrameKind::ReturnCredits, 1, |body| body[0] = surplus);
        }
    }
    link.seal(outlet);
    connection.channels_first ^= link.packets_sent != packets_sent;
    link.grant_credits(outlet);
    link.acknowledge(false, outlet);
    Ok(link.starved)
}
