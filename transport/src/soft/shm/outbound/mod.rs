//! The writing end of one link: this engine's packets to one peer engine.

mod transfer;

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;

use zerocopy::IntoBytes;

use super::bell::{Bell, Sleep, SleepNumber};
use super::handshake::{Answer, Hello, MAGIC};
use super::memory::{SPILL_LEN, Shared};
use super::port::Station;
use super::record::{self, Kind, Label, ROUTES};
use super::ring::{Body, FreeLine, LINES, Position, Ring, Writer};
use super::socket::{Files, Message, Socket};
use super::windows::Offered;
use crate::device::Span;
use crate::mapping::Mapping;
use crate::soft::link::{BATCH_OF_SENDS, BATCH_PATIENCE, report_failure};
use crate::soft::link::{MAX_INLINE, Outgoing, Peer, Refusal, Route, Service, Slot, Tag, Verdict};

/// Beyond this much the spill area is checked for being empty, so that its start is reused.
const SPILL_WARM_LEN: usize = 64 << 10;

#[cfg(not(loom))]
const _: () = assert!(MAX_INLINE == size_of::<Body>());

struct Unanswered {
    position: Position,
    /// `None` once withdrawn. The entry stays because its verdict may still rewind the link.
    tag: Option<Tag>,
    verdict: Verdict,
    /// An XRC send is not taken out of the ring: it may have completed already, and it points to
    /// none of the poster's memory.
    stands: bool,
}

pub(super) struct Outbound {
    pub peer: Peer,
    pub socket: Socket,
    ring: Shared<Ring>,
    /// They come with the peer's answer to our hello.
    peer_words: Option<(Shared<Bell>, Shared<Sleep>)>,
    pub ended_sleep: SleepNumber,
    writer: Writer,
    routes: [Option<Route>; ROUTES],
    pub round: bool,
    unanswered: VecDeque<Unanswered>,
    /// The record and the offset of each payload in the spill area, oldest first.
    spilled: VecDeque<(Position, usize)>,
    spill_end: usize,
    offered: Offered,
    /// The newest record of a READ or WRITE, until it is answered.
    last_transfer: Option<Position>,
    settles_since_send: u32,
    /// A reliable packet found no room.
    starved: bool,
    pub broken: bool,
    /// What a broken link says of the packets that it leaves unanswered.
    last_verdict: Verdict,
    /// Whether it is in the list of links that await verdicts.
    pub listed: bool,
}

impl Outbound {
    pub fn dial(peer: Peer, station: &Station) -> io::Result<Self> {
        let socket = Socket::dial(peer.gid)?;
        let (ring_file, ring) = Shared::create()?;
        let hello = Hello {
            magic: MAGIC,
            endpoint: peer.endpoint.0,
            source: station.gid.0,
            send_memory: (station.send_memory.len() as u64).into(),
        };
        let files = [ring_file.as_fd(), station.sleep_file.as_fd(), station.send_file.as_fd()];
        socket.send(hello.as_bytes(), &files)?;
        Ok(Self {
            peer,
            socket,
            ring,
            peer_words: None,
            ended_sleep: SleepNumber::default(),
            writer: Writer::default(),
            routes: [None; ROUTES],
            round: false,
            unanswered: VecDeque::with_capacity(2 * BATCH_OF_SENDS + 64),
            spilled: VecDeque::new(),
            spill_end: 0,
            offered: Offered::default(),
            last_transfer: None,
            settles_since_send: 0,
            starved: false,
            broken: false,
            last_verdict: Verdict::Unreachable,
            listed: false,
        })
    }

    /// One line for the packet, and perhaps one for its route.
    #[inline(always)]
    fn find_room(&mut self, packet: &Outgoing<'_>) -> Result<(), Refusal> {
        if self.writer.room() < 2 {
            self.refresh();
            if self.writer.room() < 2 {
                return Err(self.starve(packet.tag));
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Links::send`](crate::soft::link::Links::send).
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        packet: &Outgoing<'_>,
        lendable: &Mapping,
    ) -> Result<(), Refusal> {
        self.find_room(packet)?;
        let Span { start, len, .. } = packet.payload;
        let route = record::route_index(packet.route);
        let label = Label { kind: Kind::Inline, route, round: self.round, len };
        if self.routes[route].as_ref() != Some(packet.route) {
            self.define_route(label, *packet.route);
        }
        let position = if len as usize <= MAX_INLINE {
            // SAFETY: the line was just found, and the payload is readable and fits in a body.
            unsafe { self.writer.next_line(&self.ring).fill(label.encode(), start, len as usize) };
            self.writer.advance()
        } else {
            // SAFETY: the caller says that the payload is readable.
            let written =
                unsafe { self.write_long(label, packet.payload, packet.route.service, lendable) };
            written.ok_or_else(|| self.starve(packet.tag))?
        };
        self.expect_verdict(position, packet.tag, packet.route.service);
        Ok(())
    }

    /// Accounts for a packet in the line that [`prime`](Self::prime) found, and finds the next.
    #[inline(always)]
    pub fn count_primed(&mut self, tag: Option<Tag>, service: Service) -> Option<FreeLine> {
        let position = self.writer.advance();
        self.expect_verdict(position, tag, service);
        (self.writer.room() >= 2 && !self.broken).then(|| self.writer.next_line(&self.ring))
    }

    #[inline(always)]
    fn expect_verdict(&mut self, position: Position, tag: Option<Tag>, service: Service) {
        if tag.is_some() {
            let (verdict, stands) = (Verdict::Delivered, service == Service::Xrc);
            self.unanswered.push_back(Unanswered { position, tag, verdict, stands });
            self.settles_since_send = 0;
        }
    }

    /// Publishes a record that says where the peer can read a long payload.
    ///
    /// # Safety
    ///
    /// The payload must be readable.
    #[inline(never)]
    unsafe fn write_long(
        &mut self,
        label: Label,
        payload: Span,
        service: Service,
        lendable: &Mapping,
    ) -> Option<Position> {
        let len = payload.len as usize;
        // A shared QP's sends may complete before the peer has read them, so only RC lends.
        let (kind, offset) = match offset_in(lendable, payload).filter(|_| service == Service::Rc) {
            Some(offset) => (Kind::Lent, offset),
            None => (Kind::Spilled, self.reserve_spill(len, 0)?),
        };
        if kind == Kind::Spilled {
            // SAFETY: the payload is readable, and the reservation lies within the spill area.
            unsafe { payload.start.copy_to(self.ring.tail().add(offset).as_ptr(), len) };
        }
        let mut body = Body::default();
        body[0] = offset as u64;
        let position = self.writer.write(&self.ring, Label { kind, ..label }.encode(), &body);
        if kind == Kind::Spilled {
            self.spilled.push_back((position, offset));
        }
        Some(position)
    }

    /// The line and the label, but for its length, of another short packet on the route just used.
    #[inline(always)]
    pub fn prime(&self, route: &Route) -> Option<(FreeLine, u64)> {
        let label = Label {
            kind: Kind::Inline,
            route: record::route_index(route),
            round: self.round,
            len: 0,
        };
        (self.writer.room() >= 2
            && !self.broken
            && self.routes[label.route].as_ref() == Some(route))
        .then(|| (self.writer.next_line(&self.ring), label.encode()))
    }

    #[cold]
    fn starve(&mut self, tag: Option<Tag>) -> Refusal {
        self.starved |= tag.is_some();
        Refusal::Full
    }

    #[cold]
    fn define_route(&mut self, label: Label, route: Route) {
        let label = Label { kind: Kind::Route, ..label };
        self.writer.write(&self.ring, label.encode(), &record::encode_route(&route));
        self.routes[label.route] = Some(route);
    }

    fn reserve_spill(&mut self, len: usize, spared: usize) -> Option<usize> {
        let len = len.next_multiple_of(64);
        if self.spill_end + len > SPILL_WARM_LEN || self.find_spill(len + spared).is_none() {
            self.refresh();
        }
        let offset = self.find_spill(len + spared)?;
        self.spill_end = offset + len;
        Some(offset)
    }

    fn find_spill(&self, len: usize) -> Option<usize> {
        let Some(&(_, oldest)) = self.spilled.front() else {
            return (len <= SPILL_LEN).then_some(0);
        };
        if self.spill_end <= oldest {
            (self.spill_end + len <= oldest).then_some(self.spill_end)
        } else if self.spill_end + len <= SPILL_LEN {
            Some(self.spill_end)
        } else {
            (len <= oldest).then_some(0)
        }
    }

    /// Makes sure that the peer will notice what was written, and returns whether it was woken.
    #[inline(always)]
    pub fn announce(&mut self) -> bool {
        let dormant = Writer::dormant_reader(&self.ring);
        if self.peer_words.is_none() {
            // If the answer has not come, the peer has yet to take its first look at the ring.
            self.read_socket();
        }
        let Some((bell, sleep)) = &self.peer_words else { return false };
        if let Some(class) = dormant {
            bell.ring(class);
        }
        sleep.interrupt(&mut self.ended_sleep, || self.socket.wake_peer())
    }

    #[cold]
    pub fn read_socket(&mut self) {
        let mut bytes = [0; size_of::<Answer>()];
        match self.socket.receive(&mut bytes) {
            Message::Data(len, files) if self.peer_words.is_none() && !self.broken => {
                if let Err(error) = self.take_answer(&bytes[..len], files) {
                    self.broken = true;
                    if report_failure("open a shared-memory link", error) == Refusal::Exhausted {
                        self.last_verdict = Verdict::Exhausted;
                    }
                }
            }
            Message::Data(..) | Message::NotYet => {}
            Message::Closed => self.broken = true,
        }
    }

    fn take_answer(&mut self, answer: &[u8], files: Files) -> io::Result<()> {
        Answer::check(answer)?;
        let [bell, sleep] = &files?[..] else { return Err(io::ErrorKind::InvalidData.into()) };
        self.peer_words = Some((Shared::adopt(bell.as_fd())?, Shared::adopt(sleep.as_fd())?));
        Ok(())
    }

    /// From the newest back, so that the reader cannot find one standing after a withdrawn one.
    /// An XRC send that follows a transfer goes with it, and cannot have completed before it.
    pub fn withdraw(&mut self, qp: Slot) {
        let falls = |entry: &Unanswered| !entry.stands && entry.tag.is_some_and(|tag| tag.qp == qp);
        let first = self.unanswered.iter().position(falls).unwrap_or(usize::MAX);
        for (place, entry) in self.unanswered.iter_mut().enumerate().rev() {
            if entry.tag.take_if(|tag| tag.qp == qp).is_some() && place >= first {
                self.writer.withdraw(&self.ring, entry.position);
            }
        }
    }

    fn refresh(&mut self) {
        let unanswered = &mut self.unanswered;
        let outcome = self.writer.refresh(&self.ring, |position, reason| {
            if let Ok(index) = unanswered.binary_search_by_key(&position, |entry| entry.position) {
                unanswered[index].verdict = record::decode_refusal(reason);
            }
        });
        self.broken |= outcome.is_err();
        let consumed = self.writer.consumed();
        while self.spilled.pop_front_if(|(position, _)| *position < consumed).is_some() {}
    }

    /// Reading the receipt takes its cache line from the reader, who then stalls on its next
    /// acknowledgement, so it is read in batches.
    #[inline]
    pub fn settle(&mut self, promptly: bool, verdicts: &mut Vec<(Tag, Verdict)>) {
        self.settles_since_send += 1;
        let due =
            self.unanswered.len() >= BATCH_OF_SENDS || self.settles_since_send >= BATCH_PATIENCE;
        if promptly || due || self.starved || self.broken || self.last_transfer.is_some() {
            self.collect(verdicts);
        }
    }

    fn collect(&mut self, verdicts: &mut Vec<(Tag, Verdict)>) {
        self.settles_since_send = 0;
        self.starved = false;
        self.refresh();
        let consumed = self.writer.consumed();
        self.last_transfer.take_if(|position| *position < consumed);
        while let Some(entry) = self.unanswered.pop_front_if(|entry| entry.position < consumed) {
            verdicts.extend(entry.tag.map(|tag| (tag, entry.verdict)));
            if entry.verdict.rewinds() {
                if entry.verdict == Verdict::Unmapped {
                    self.offered.note_refusal();
                }
                self.round = !self.round;
                self.abandon(Verdict::Skipped, verdicts);
            }
        }
        if self.broken {
            self.abandon(self.last_verdict, verdicts);
        }
    }

    #[cold]
    fn abandon(&mut self, verdict: Verdict, verdicts: &mut Vec<(Tag, Verdict)>) {
        verdicts.extend(self.unanswered.iter().filter_map(|entry| Some((entry.tag?, verdict))));
        while let Some(tag) = self.unanswered.iter().find_map(|entry| entry.tag) {
            self.withdraw(tag.qp);
        }
        self.unanswered.clear();
    }

    #[inline]
    pub fn awaits_anything(&self) -> bool {
        !self.unanswered.is_empty() || self.starved || self.broken
    }

    /// Whether a prompt [`settle`](Self::settle) would do anything.
    pub fn has_news(&self) -> bool {
        let answered = |entry: &Unanswered| entry.position < self.writer.consumed();
        self.broken
            || self.writer.has_news(&self.ring)
            || self.unanswered.front().is_some_and(answered)
    }

    /// Whether a packet waits for room that no wake-up will announce: the reader wakes a writer
    /// only for reliable packets.
    pub fn needs_polling(&self) -> bool {
        self.starved && self.unanswered.is_empty() && self.writer.room() < LINES
    }
}

#[inline]
fn offset_in(memory: &Mapping, span: Span) -> Option<usize> {
    let offset = span.start.addr().checked_sub(memory.start().addr().get())?;
    (offset + span.len as usize <= memory.len()).then_some(offset)
}
