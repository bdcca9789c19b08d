//! The receive path: from a completed receive to the program's callback.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;

use verbline_transport::queue::Received;
use verbline_transport::{rarely, unusually, usually};
use zerocopy::FromBytes;

use super::connection::{Closing, Connection, Connections, Phase};
use super::link::DATAGRAM_HEADERS_LEN;
use super::port::Port;
use super::send::Outlets;
use super::{ConnectionId, Event, Handler, Worker};
use crate::control::mail::{Origin, PortIndex};
use crate::proto::credit::Overdrawn;
use crate::proto::mux::Violation;
use crate::proto::reliable::Arrival;
use crate::wire::channel::MAX_FRAGMENTED_LEN;
use crate::wire::packet::{Flow, Frame, FrameKind, PACKET_HEADER_LEN, PacketHeader, Token};
use crate::wire::sequence::{Report, SequenceHeader};
use crate::{Error, ErrorKind, QpKind};

pub(super) const MALFORMED: Violation = "a malformed frame";

impl Worker {
    #[inline(always)]
    pub(super) fn on_received(
        &mut self,
        port: PortIndex,
        received: Received,
        handler: &mut impl Handler,
    ) {
        let Some((connection, head, rest)) = authenticate(&mut self.connections, port, &received)
        else {
            return self.on_stray(port, received, handler);
        };
        let (token, flow) = (connection.token, PacketHeader::of(*head).flow);
        let (header, frames) = match received.kind() == QpKind::Ud.of_queue() {
            true => match take_in_order(connection, rest) {
                Some((header, frames)) => (Some(header), frames),
                None => return self.on_irregular_datagram(port, token, flow, received, handler),
            },
            false => (None, rest),
        };
        let admitted = count_packet(connection, &mut self.outlets.ports, flow, frames);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let messages = self.deliver(admitted?, frames, handler)?;
            if let Some(header) = header {
                self.take_report(token, &header.plain_report());
            }
            self.after_arrival(token, messages);
            Ok(())
        }));
        self.outlets.ports[port.0].queue.release(received);
        if !matches!(outcome, Ok(Ok(()))) {
            self.on_undelivered(token, outcome);
        }
    }

    #[cold]
    fn on_stray(&mut self, port: PortIndex, received: Received, handler: &mut impl Handler) {
        self.blame_stray(port, &received);
        self.on_unconnected(port, received, handler);
    }

    #[inline(never)]
    fn on_irregular_datagram(
        &mut self,
        port: PortIndex,
        token: Token,
        flow: Flow,
        received: Received,
        handler: &mut impl Handler,
    ) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            self.on_datagram(token, flow, received.payload(), handler)
        }));
        self.outlets.ports[port.0].queue.release(received);
        match outcome {
            Ok(Ok(())) => self.after_arrival(token, 0),
            _ => self.on_undelivered(token, outcome),
        }
    }

    #[cold]
    fn on_undelivered(&mut self, token: Token, outcome: thread::Result<Result<(), Violation>>) {
        match outcome {
            Ok(Ok(())) => {}
            Ok(Err(violation)) => self.deafen(token, Error::protocol(violation)),
            Err(panic) => {
                let lost = "the callback panicked, and the rest of its packet was not delivered";
                self.deafen(token, Error::new(ErrorKind::Aborted, lost));
                resume_unwind(panic);
            }
        }
    }

    #[cold]
    pub(super) fn deafen(&mut self, token: Token, error: Error) {
        if let Some(connection) = self.connections.get_mut(token) {
            connection.deaf = true;
        }
        self.fail(token, error);
    }

    /// Puts a UD packet through reliability, and delivers whatever is then in order.
    fn on_datagram(
        &mut self,
        token: Token,
        flow: Flow,
        datagram: &[u8],
        handler: &mut impl Handler,
    ) -> Result<(), Violation> {
        let Some(connection) = self.connections.get_mut(token) else { return Ok(()) };
        let reliable = connection.link.as_mut().and_then(|link| link.reliable.as_mut());
        let reliable = reliable.ok_or("a datagram on a connected QP")?;
        let after_header = PacketHeader::decode(datagram).map_or(&[][..], |(_, rest)| rest);
        let (header, frames) =
            SequenceHeader::read_from_prefix(after_header).map_err(|_| "a cut datagram")?;
        let environment = &self.outlets.environment;
        let Some((arrival, report)) = reliable.receive(&header, frames, || environment.now())
        else {
            self.stray_packets += 1;
            return Ok(());
        };
        match arrival {
            Arrival::InOrder => self.deliver_in_order(token, flow, frames, handler)?,
            Arrival::Early => reliable.hold(&header, self.outlets.spares.store(datagram, 0)),
            Arrival::Duplicate | Arrival::AckOnly | Arrival::Invalid => {}
        }
        self.take_report(token, &report);
        while let Some(connection) = self.connections.get_mut(token)
            && let Some(held) =
                connection.link.as_mut().and_then(|link| link.reliable.as_mut()?.next_held())
        {
            let flow = PacketHeader::decode(&held.bytes).ok_or("a cut datagram")?.0.flow;
            self.deliver_in_order(token, flow, &held.bytes[DATAGRAM_HEADERS_LEN..], handler)?;
            self.outlets.spares.recycle(held);
        }
        Ok(())
    }

    /// After the delivery, so that a reply does not wait for it.
    #[inline(always)]
    fn take_report(&mut self, token: Token, report: &Report) {
        if let Some(Connection { link: Some(link), confirmed, .. }) =
            self.connections.get_mut(token)
            && let Some(reliable) = &mut link.reliable
        {
            let Outlets { spares, environment, .. } = &mut self.outlets;
            reliable.acknowledge(
                report,
                || environment.now(),
                |acknowledged| {
                    *confirmed += u64::from(acknowledged.messages);
                    spares.recycle(acknowledged);
                },
            );
        }
    }

    #[inline(never)]
    fn deliver_in_order(
        &mut self,
        token: Token,
        flow: Flow,
        frames: &[u8],
        handler: &mut impl Handler,
    ) -> Result<(), Violation> {
        let Some(connection) = self.connections.get_mut(token) else { return Ok(()) };
        let admitted = count_packet(connection, &mut self.outlets.ports, flow, frames)?;
        let messages = self.deliver(admitted, frames, handler)?;
        if let Some(connection) = self.connections.get_mut(token) {
            connection.delivered += messages;
        }
        Ok(())
    }

    /// Gives the program the frames of a connection's next packet. Returns how many were whole
    /// messages, which have yet to be counted as delivered.
    #[inline(always)]
    fn deliver(
        &mut self,
        Admitted { token, first, mut too_long }: Admitted,
        mut frames: &[u8],
        handler: &mut impl Handler,
    ) -> Result<u64, Violation> {
        if first {
            self.report_connected(token, handler);
        }
        let (connection, mut messages) = (ConnectionId(token), 0);
        while !frames.is_empty() {
            match Frame::decode_as(FrameKind::Message, frames) {
                Some((payload, rest)) if usually(payload.len() < too_long) => {
                    (messages, frames) = (messages + 1, rest);
                    handler(self, Event::Message { connection, payload });
                }
                _ if Frame::is_of_channel(frames) => {
                    frames = self.on_channel_frames(token, frames, handler)?;
                }
                _ => (frames, too_long) = self.on_rare_frame(token, frames, handler)?,
            }
        }
        Ok(messages)
    }

    #[cold]
    fn report_connected(&mut self, token: Token, handler: &mut impl Handler) {
        self.note_connected(token);
        let Some(connection) = self.connections.get_mut(token) else { return };
        if !connection.is_ending() {
            connection.phase = Phase::Open;
        }
        (connection.dialling, connection.known) = (None, true);
        connection.watch = Default::default();
        self.agenda.mark_due(connection);
        handler(self, Event::Connected { connection: ConnectionId(token) });
    }

    /// Any frame but a channel's, or a whole message in its place. Returns the frames after it,
    /// and the least length that is then too long for a message.
    #[cold]
    #[inline(never)]
    fn on_rare_frame<'a>(
        &mut self,
        token: Token,
        frames: &'a [u8],
        handler: &mut impl Handler,
    ) -> Result<(&'a [u8], usize), Violation> {
        let (frame, rest) = Frame::decode(frames).ok_or(MALFORMED)?;
        let Some(connection) = self.connections.get_mut(token) else { return Ok((rest, 0)) };
        let longest = connection.longest_expected();
        match frame {
            Frame::FirstFragment { total_len, bytes }
                if Some(total_len as usize) <= longest.min(Some(MAX_FRAGMENTED_LEN)) =>
            {
                connection.reassembly.begin(total_len as usize);
                self.on_fragment(token, bytes, handler)?;
            }
            Frame::Fragment(bytes) => self.on_fragment(token, bytes, handler)?,
            Frame::Region(body) => self.on_region_frame(token, body, handler)?,
            Frame::Close if longest.is_some() => self.on_peer_close(token),
            Frame::ReturnCredits(credits) => {
                if let Some(link) = &mut connection.link {
                    let pool = &mut self.outlets.ports[link.port.0].pools[link.kind as usize];
                    link.credits
                        .take_back(credits, pool)
                        .map_err(|Overdrawn| "it returned credits that it lacks")?;
                }
            }
            Frame::Message(_) | Frame::FirstFragment { .. } | Frame::Close | Frame::Channel(..) => {
                return Err("a message that is too long, inside another or after the close");
            }
        }
        Ok((rest, self.connections.get(token).map_or(0, too_long)))
    }

    fn on_fragment(
        &mut self,
        token: Token,
        bytes: &[u8],
        handler: &mut impl Handler,
    ) -> Result<(), Violation> {
        let Some(connection) = self.connections.get_mut(token) else { return Ok(()) };
        if let Some(message) = connection.reassembly.add(bytes)? {
            connection.delivered += 1;
            handler(self, Event::Message { connection: ConnectionId(token), payload: &message });
            if let Some(connection) = self.connections.get_mut(token) {
                connection.reassembly.reuse(message);
            }
        }
        Ok(())
    }

    /// A packet may have brought credits or an ACK, and may call for some.
    #[inline(always)]
    fn after_arrival(&mut self, token: Token, messages: u64) {
        let Some(connection) = self.connections.get_mut(token) else { return };
        connection.delivered += messages;
        let Some(link) = &connection.link else { return };
        if rarely(connection.closing == Closing::Queued)
            || rarely(!connection.backlog.is_empty())
            || connection.mux.as_ref().is_some_and(|mux| mux.needs_serving())
            || connection.regions.as_ref().is_some_and(|regions| regions.needs_serving())
            || link.credits.control_due()
            || link.reliable.as_ref().is_some_and(|ud| ud.ack_due() || ud.retransmission_due())
        {
            self.agenda.mark_due(connection);
        }
        self.agenda.follow(connection, &*self.outlets.environment, self.settings.idle_after);
    }
}

/// The packet's connection, header and the rest, if it came the way that connection's must.
#[inline(always)]
fn authenticate<'c, 'p>(
    connections: &'c mut Connections,
    port: PortIndex,
    received: &'p Received,
) -> Option<(&'c mut Connection, &'p [u8; PACKET_HEADER_LEN], &'p [u8])> {
    let Some((head, rest)) = received.payload().split_first_chunk() else { return unusually(None) };
    let connection = connections.get_mut(PacketHeader::of(*head).token)?;
    let (Some(link), false) = (&connection.link, connection.deaf) else { return unusually(None) };
    let genuine = usually(link.port == port)
        && usually(link.kind.of_queue() == received.kind())
        && usually(match link.origin {
            Origin::Through(qp) => received.qp() == qp,
            Origin::From(ref address, qp) => received.datagram()?.is_from(address, qp),
        });
    genuine.then_some((connection, head, rest))
}

/// A datagram's header and frames, if it is the next and needs no more than delivering.
#[inline(always)]
fn take_in_order<'p>(
    connection: &mut Connection,
    rest: &'p [u8],
) -> Option<(&'p SequenceHeader, &'p [u8])> {
    let (header, frames) = SequenceHeader::ref_from_prefix(rest).ok()?;
    connection.link.as_mut()?.reliable.as_mut()?.receive_plain(header).then_some((header, frames))
}

/// A packet whose credit is settled, and what delivering it needs to know.
struct Admitted {
    token: Token,
    first: bool,
    too_long: usize,
}

/// The least length that a whole message may not have now.
#[inline(always)]
fn too_long(connection: &Connection) -> usize {
    connection.longest_expected().map_or(0, |longest| longest + 1)
}

#[inline(always)]
fn count_packet(
    connection: &mut Connection,
    ports: &mut [Port],
    flow: Flow,
    frames: &[u8],
) -> Result<Admitted, Violation> {
    let Some(link) = &mut connection.link else {
        return unusually(Err("a packet before the set-up"));
    };
    if rarely(flow.control) && !frames.is_empty() {
        return Err("frames in a control packet");
    }
    let port = &mut ports[link.port.0];
    if let Err(Overdrawn) = link.credits.receive(flow, &mut port.pools[link.kind as usize]) {
        return unusually(Err("a packet without a credit"));
    }
    link.packets_received = link.packets_received.wrapping_add((!flow.control).into());
    link.bytes_received += (link.headers_len + frames.len()) as u64;
    if rarely(flow.hungry) {
        port.feed(link.kind);
    }
    let (first, too_long) = (connection.awaits_first_packet(), too_long(connection));
    Ok(Admitted { token: connection.token, first, too_long })
}
