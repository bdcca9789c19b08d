//! One connection's way onto a queue: frames into packets, and packets into sends.

use verbline_transport::device::QpNumber;
use verbline_transport::queue::{Destination, QpId, Queue, SendBuffer};
use verbline_transport::{copy_short, usually};

use super::link_repair::stamp;
use super::packet::{InlinePacket, OpenPacket, Receipt};
use super::spares::{Spares, StoredPacket};
use crate::QpKind;
use crate::control::mail::{Attachment, Origin, PortIndex};
use crate::environment::Environment;
use crate::proto::backlog::{Backlog, Unsent};
use crate::proto::credit::Credits;
use crate::proto::reliable::{Reliable, WINDOW};
use crate::wire::packet::{FRAME_HEADER_LEN, Flow, FrameKind, PACKET_HEADER_LEN, PacketHeader};
use crate::wire::packet::{TOTAL_LEN_LEN, Token};
use crate::wire::sequence::SequenceHeader;

pub(super) const DATAGRAM_HEADERS_LEN: usize = PACKET_HEADER_LEN + size_of::<SequenceHeader>();
/// A fragment begins a new packet rather than make do with less room than this.
const LEAST_FRAGMENT_LEN: usize = 128;

/// What a link sends with.
pub(super) struct Outlet<'a> {
    pub queue: &'a mut Queue,
    pub spares: &'a mut Spares,
    pub environment: &'a dyn Environment,
    pub packing: bool,
    pub inline_packet: &'a mut InlinePacket,
}

pub(super) struct Link {
    pub open: Option<OpenPacket>,
    pub credits: Credits,
    pub port: PortIndex,
    pub qp: QpId,
    pub qp_number: QpNumber,
    pub kind: QpKind,
    pub origin: Origin,
    pub destination: Destination,
    pub token: Token,
    pub peer_token: Token,
    pub headers_len: usize,
    packet_len: usize,
    pub peer_window: usize,
    /// The longest packet that can be sent inline.
    inline_len: usize,
    /// The last packet was full of small messages, so the next probably will be.
    streaming: bool,
    /// UD only.
    pub reliable: Option<Box<Reliable<StoredPacket>>>,
    /// Sends that the queue has accepted and not retired.
    pub outstanding: u32,
    /// The queue had no room for something, so its next completion is worth another try.
    pub starved: bool,
    /// These count packets with frames, and may wrap.
    pub packets_sent: u32,
    pub packets_received: u32,
    /// Of all packets but UD's repairs.
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub credit_stalls: u64,
    /// What `packets_sent` was at the last stall, so that no send need note that one has ended.
    stalled_at: u32,
}

impl Link {
    pub fn new(
        token: Token,
        qp: QpId,
        queue: &Queue,
        credits: Credits,
        attachment: &Attachment,
    ) -> Self {
        let reliable =
            attachment.sequences.map(|(ours, theirs)| Box::new(Reliable::new(ours, theirs)));
        Self {
            open: None,
            credits,
            port: attachment.port,
            qp,
            qp_number: attachment.qp.number(),
            kind: attachment.info.qp,
            origin: attachment.origin,
            destination: attachment.destination.clone(),
            token,
            peer_token: attachment.peer_token,
            headers_len: if reliable.is_some() { DATAGRAM_HEADERS_LEN } else { PACKET_HEADER_LEN },
            packet_len: attachment.max_packet_len,
            peer_window: attachment.peer_window,
            inline_len: queue.max_inline(qp).min(size_of::<InlinePacket>()),
            streaming: false,
            reliable,
            outstanding: 0,
            starved: false,
            packets_sent: 0,
            packets_received: 0,
            bytes_sent: 0,
            bytes_received: 0,
            credit_stalls: 0,
            stalled_at: 0,
        }
    }

    /// Whether a message goes in one frame.
    #[inline]
    pub fn fits_whole(&self, len: usize) -> bool {
        len <= self.longest_body()
    }

    #[inline]
    pub fn longest_body(&self) -> usize {
        self.packet_len - self.headers_len - FRAME_HEADER_LEN
    }

    /// Posts a short frame at once, in a packet of its own, if nothing is in the way. Otherwise
    /// it gives `fill` back. This is the path that latency depends on, so it is compiled apart for
    /// links with and without `UD` reliability.
    #[inline(always)]
    pub fn send_inline<const UD: bool, F: FnOnce(&mut [u8])>(
        &mut self,
        kind: FrameKind,
        len: usize,
        fill: F,
        outlet: &mut Outlet<'_>,
    ) -> Result<(), F> {
        let (credits, reliable) = (&mut self.credits, self.reliable.as_ref().filter(|_| UD));
        let body = FRAME_HEADER_LEN + if UD { DATAGRAM_HEADERS_LEN } else { PACKET_HEADER_LEN };
        let clear = usually(self.open.is_none())
            && usually(body + len <= self.inline_len)
            && usually(credits.can_send());
        if !clear || reliable.is_some_and(|reliable| !reliable.can_send()) {
            return Err(fill);
        }
        let messages = u16::from(kind == FrameKind::Message);
        let tag = Receipt { connection: self.token, messages: if UD { 0 } else { messages } }.tag();
        let mut fill = Some(fill);
        let packet = &mut outlet.inline_packet.0[..body + len];
        outlet.queue.send_inline(
            self.qp,
            &self.destination,
            tag,
            #[inline(always)]
            || {
                if let Some(fill) = fill.take() {
                    fill(&mut packet[body..]);
                }
                packet[body - FRAME_HEADER_LEN..body].copy_from_slice(&kind.header(len));
                let header = PacketHeader { token: self.peer_token, flow: credits.spend() };
                packet[..PACKET_HEADER_LEN].copy_from_slice(&header.encode());
                if let Some(reliable) = reliable {
                    stamp(packet, &reliable.next_header());
                }
                packet
            },
        );
        if let Some(fill) = fill {
            return Err(fill);
        }
        if let Some(reliable) = self.reliable.as_mut().filter(|_| UD) {
            reliable.send(outlet.spares.store(&outlet.inline_packet.0[..body + len], messages));
            reliable.sent_at(|| outlet.environment.now());
        }
        self.outstanding += 1;
        self.bytes_sent += (body + len) as u64;
        self.packets_sent = self.packets_sent.wrapping_add(1);
        Ok(())
    }

    /// A packet with room for a frame, unless that has to wait for a credit or for the queue.
    #[inline]
    pub fn packet_for(
        &mut self,
        body_len: usize,
        outlet: &mut Outlet<'_>,
    ) -> Option<&mut OpenPacket> {
        // Without packing, one that was opened to make room is still for the first frame.
        let takes_more = |open: &OpenPacket| outlet.packing || open.len == self.headers_len;
        if self.open.as_ref().is_some_and(|open| !(takes_more(open) && open.fits(body_len))) {
            self.seal(outlet);
        }
        if self.open.is_none() {
            if !self.credits.can_send() {
                let last = std::mem::replace(&mut self.stalled_at, self.packets_sent);
                self.credit_stalls += u64::from(last != self.packets_sent);
            } else if self.reliable.as_ref().is_none_or(|reliable| reliable.can_send()) {
                self.open = self.begin_packet(outlet);
            }
        }
        self.open.as_mut()
    }

    #[inline]
    fn begin_packet(&mut self, outlet: &mut Outlet<'_>) -> Option<OpenPacket> {
        let mut buffer = self.reserve(outlet)?;
        if std::mem::take(&mut self.streaming) {
            // On shared memory the peer has these lines cached. Small messages would wait for them
            // one at a time, where this loop asks for many at once.
            buffer.bytes_mut()[..self.packet_len].iter_mut().step_by(64).for_each(|byte| *byte = 0);
        }
        Some(OpenPacket {
            buffer,
            len: self.headers_len,
            capacity: self.packet_len,
            messages: 0,
            calls: 0,
        })
    }

    #[inline]
    pub fn reserve(&mut self, outlet: &mut Outlet<'_>) -> Option<SendBuffer> {
        let buffer = outlet.queue.reserve(self.qp);
        self.starved |= buffer.is_none();
        buffer
    }

    /// Moves whole messages from the backlog to the open packet for as long as they fit.
    #[inline]
    pub fn pack_from(&mut self, backlog: &mut Backlog, longest: usize) {
        let Some(packet) = &mut self.open else { return };
        backlog.take_while(|message| {
            let fits = message.len() <= longest && packet.fits(message.len());
            if fits {
                packet.add(FrameKind::Message, message.len(), |body| copy_short(message, body));
            }
            fits
        });
    }

    /// Writes as much of a message as can go now, and returns how many bytes are left, if any.
    #[inline]
    pub fn write(&mut self, message: Unsent<'_>, outlet: &mut Outlet<'_>) -> Option<usize> {
        let len = message.rest.len();
        if !(message.is_whole() && self.fits_whole(len)) {
            return self.write_fragments(message, outlet);
        }
        let Some(packet) = self.packet_for(len, outlet) else { return Some(len) };
        packet.add(FrameKind::Message, len, |body| copy_short(message.rest, body));
        None
    }

    fn write_fragments(
        &mut self,
        mut message: Unsent<'_>,
        outlet: &mut Outlet<'_>,
    ) -> Option<usize> {
        let total_len = (message.total_len as u32).to_le_bytes();
        while !message.rest.is_empty() {
            let (kind, prefix) = match message.is_whole() {
                true => (FrameKind::FirstFragment, &total_len[..TOTAL_LEN_LEN]),
                false => (FrameKind::Fragment, &[][..]),
            };
            let Some(packet) = self.packet_for(LEAST_FRAGMENT_LEN, outlet) else {
                return Some(message.rest.len());
            };
            let room = packet.room() - prefix.len();
            let (bytes, rest) = message.rest.split_at(room.min(message.rest.len()));
            packet.add(kind, prefix.len() + bytes.len(), |body| {
                body[..prefix.len()].copy_from_slice(prefix);
                body[prefix.len()..].copy_from_slice(bytes);
            });
            packet.messages += u16::from(rest.is_empty());
            message.rest = rest;
        }
        None
    }

    /// Hands the open packet, if there is one, to the queue.
    #[inline]
    pub fn seal(&mut self, outlet: &mut Outlet<'_>) {
        if let Some(packet) = self.open.take() {
            let flow = self.credits.spend();
            self.streaming = packet.messages >= 16 && packet.len > packet.capacity / 2;
            self.packets_sent = self.packets_sent.wrapping_add(1);
            self.transmit(packet, flow, outlet);
        }
    }

    /// Posts the open packet, if there is one, now.
    #[inline(always)]
    pub fn dispatch(&mut self, outlet: &mut Outlet<'_>) {
        let len = self.open.as_ref().map_or(0, |packet| packet.len);
        self.seal(outlet);
        outlet.queue.post_sends();
        outlet.queue.expect_buffered_send(len);
    }

    /// Sends a control packet if the peer is running out of credits.
    pub fn grant_credits(&mut self, outlet: &mut Outlet<'_>) {
        if self.credits.control_due()
            && self.reliable.as_ref().is_none_or(|reliable| reliable.in_flight() < WINDOW)
            && let Some(packet) = self.begin_packet(outlet)
        {
            let flow = self.credits.control();
            self.transmit(packet, flow, outlet);
        }
    }

    #[inline]
    fn transmit(&mut self, packet: OpenPacket, flow: Flow, outlet: &mut Outlet<'_>) {
        let OpenPacket { mut buffer, len, mut messages, .. } = packet;
        self.bytes_sent += len as u64;
        let bytes = &mut buffer.bytes_mut()[..len];
        bytes[..PACKET_HEADER_LEN]
            .copy_from_slice(&PacketHeader { token: self.peer_token, flow }.encode());
        if let Some(reliable) = &mut self.reliable {
            // On UD it is the peer's ACK that confirms them, not the completion.
            let (header, _) =
                reliable.send(outlet.spares.store(bytes, std::mem::take(&mut messages)));
            stamp(bytes, &header);
            reliable.sent_at(|| outlet.environment.now());
        }
        self.submit(buffer, len, messages, outlet);
    }

    #[inline]
    pub fn submit(
        &mut self,
        buffer: SendBuffer,
        len: usize,
        messages: u16,
        outlet: &mut Outlet<'_>,
    ) {
        self.outstanding += 1;
        let tag = Receipt { connection: self.token, messages }.tag();
        outlet.queue.send(buffer, len, &self.destination, tag);
    }

    /// Drops the open packet unsent.
    pub fn discard_open_packet(&mut self, queue: &mut Queue) {
        if let Some(packet) = self.open.take() {
            queue.cancel(packet.buffer);
        }
    }
}
