//! Serving the connections that are due: their backlogs, channels, closes, credits and ACKs.

use std::time::Instant;

use super::Worker;
use super::connection::{Closing, Connection, Phase};
use super::frames::Frames;
use super::link::{Link, Outlet};
use super::transfers::Reads;
use crate::control::mail::PortIndex;
use crate::proto::mux::Ledger;
use crate::wire::packet::{FrameKind, Token};
use crate::{Error, ErrorKind, SendError};

impl Worker {
    /// Gives the connections that were waiting for room on a queue another try, in turn.
    pub(super) fn unblock(&mut self) {
        self.rotate_blocked();
        self.wake_blocked(self.agenda.blocked.len());
    }

    /// The same, after sends have ended on one port. A long line is served only until that port's
    /// send slots or buffers are spent, or each completion would cost a pass over all who wait.
    /// Those who share one QP never spend them, and do cost that.
    #[inline(never)]
    pub(super) fn unblock_on(&mut self, port: PortIndex) {
        const SHORT: usize = 64;
        if self.agenda.blocked.len() <= SHORT {
            return self.unblock();
        }
        let stopped = (0..self.agenda.blocked.len()).any(|_| {
            self.wake_blocked(1);
            self.write_due();
            // Then more sends are bound to end, and the line moves on from here.
            self.outlets.ports[port.0].queue.is_spent()
        });
        if !stopped {
            self.rotate_blocked();
        }
        self.outlets.post();
    }

    /// The first in line may take all the room, so it must not be first again.
    fn rotate_blocked(&mut self) {
        self.agenda.blocked.rotate_left(1.min(self.agenda.blocked.len()));
    }

    fn wake_blocked(&mut self, count: usize) {
        for _ in 0..count {
            let Some(token) = self.agenda.blocked.pop_front() else { return };
            if let Some(connection) = self.connections.get_mut(token) {
                connection.listed.blocked = false;
                self.agenda.mark_due(connection);
            } else if token == Token::RAW {
                self.agenda.due.push_back(token);
            }
        }
    }

    pub(super) fn serve_due(&mut self) {
        self.write_due();
        self.outlets.post();
    }

    #[inline(always)]
    fn write_due(&mut self) {
        while let Some(token) = self.agenda.due.pop_front() {
            if let Err(error) = self.serve_connection(token) {
                self.fail(token, error);
            }
        }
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
        let (mut outlet, reads) = self.outlets.with_reads(link);
        let channels = now.map(|now| (now, &mut self.ledger, reads));
        let starved = write_out(connection, &mut outlet, channels)?;
        if let Some(message) = connection.backlog.start_long() {
            connection.mux(&self.settings).send_long_message(message);
            self.agenda.mark_due(connection);
        }
        if let Some(regions) = &mut connection.regions {
            regions.announce(token, &mut self.ledger);
        }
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

/// Returns whether something is left waiting for room on the queue. `channels` is what they need,
/// if they have anything to send.
fn write_out(
    connection: &mut Connection,
    outlet: &mut Outlet<'_>,
    mut channels: Option<(Instant, &mut Ledger, &mut Reads)>,
) -> Result<bool, Error> {
    let Some(link) = &mut connection.link else { return Ok(false) };
    link.starved = false;
    link.retransmit(outlet);
    let mut pump = |link: &mut Link, outlet: &mut Outlet<'_>| {
        let packets_sent = link.packets_sent;
        if let Some(((now, ledger, reads), mux)) = channels.take().zip(connection.mux.as_mut()) {
            if let Some(regions) = connection.regions.as_mut().filter(|it| it.goes_first) {
                regions.pump(connection.token, link, outlet);
            }
            mux.pump(&mut Frames { link, outlet, reads }, now, ledger);
        }
        if let Some(regions) = &mut connection.regions {
            regions.pump(connection.token, link, outlet);
            if link.packets_sent != packets_sent {
                let crowded = connection.mux.as_ref().is_some_and(|mux| mux.has_output());
                regions.goes_first = crowded && !regions.goes_first;
            }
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
        if message.is_long() {
            break;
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
        && connection.regions.as_ref().is_none_or(|regions| !regions.holds_close())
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
