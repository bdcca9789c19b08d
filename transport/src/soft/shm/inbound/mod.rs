//! The reading end of one link: one peer engine's packets to this engine.
//!
//! The peer can write the ring at any time, so each record is copied out once and then checked,
//! and payloads are only ever copied, never borrowed.

mod transfer;

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use zerocopy::FromBytes;

use super::atomic::{Ordering, fence};
use super::bell::{Class, Sleep, SleepNumber};
use super::handshake::Hello;
use super::memory::{SPILL_LEN, Shared};
use super::record::{self, Kind, Label, ROUTES};
use super::ring::{Body, Corrupt, Reader, Ring};
use super::socket::{Message, Socket};
use super::windows::{MappedUnits, Offer, Windows};
use crate::device::Gid;
use crate::mapping::{Access, Mapping};
use crate::memfd;
use crate::soft::link::{Incoming, MAX_INLINE, MAX_MESSAGE, Responder, Route, Service, Verdict};
use crate::soft::shares::Share;

/// The most address space that one peer's send memory may take.
const MAX_SEND_MEMORY: u64 = 1 << 28;

/// What a hello brings.
pub(super) struct Dialler {
    source: Gid,
    ring: Shared<Ring>,
    sleep: Shared<Sleep>,
    memory: Mapping,
    share: Share,
}

impl Dialler {
    pub fn map(hello: &Hello, files: &[OwnedFd], share: Share) -> io::Result<Self> {
        let ([ring, sleep, memory], len @ 1..=MAX_SEND_MEMORY) = (files, hello.send_memory.get())
        else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        Ok(Self {
            source: Gid(hello.source),
            ring: Shared::adopt(ring.as_fd())?,
            sleep: Shared::adopt(sleep.as_fd())?,
            memory: memfd::adopt(memory.as_fd(), len as usize, Access::ReadOnly)?,
            share,
        })
    }
}

pub(super) struct Inbound {
    pub source: Gid,
    pub socket: Socket,
    ring: Shared<Ring>,
    peer_sleep: Shared<Sleep>,
    pub ended_sleep: SleepNumber,
    peer_memory: Mapping,
    pub windows: Windows,
    /// The last record took a long copy, after which its poller and other links get their turn.
    copied_bulk: bool,
    reader: Reader,
    routes: [Option<Route>; ROUTES],
    round: bool,
    /// The peer may be asleep, waiting for verdicts that it has been given.
    owes_wake_up: bool,
    pub idle_polls: u64,
    pub dormant: bool,
    /// The peer has gone. What it wrote first is still delivered.
    pub closed: bool,
    _share: Share,
}

impl Inbound {
    pub fn new(socket: Socket, dialler: Dialler, mapped: MappedUnits) -> Self {
        Self {
            source: dialler.source,
            socket,
            ring: dialler.ring,
            peer_sleep: dialler.sleep,
            ended_sleep: SleepNumber::default(),
            peer_memory: dialler.memory,
            windows: Windows::new(mapped),
            copied_bulk: false,
            reader: Reader::default(),
            routes: [None; ROUTES],
            round: false,
            owes_wake_up: false,
            idle_polls: 0,
            dormant: false,
            closed: false,
            _share: dialler.share,
        }
    }

    #[inline]
    pub fn has_record(&self) -> bool {
        self.reader.has_record(&self.ring)
    }

    /// Consumes up to `limit` records, which is at least one, and returns how many.
    #[inline(always)]
    pub fn receive(&mut self, limit: usize, to: &mut impl Responder) -> Result<usize, Corrupt> {
        self.pay_wake_up();
        if !self.consume(to)? {
            return Ok(0);
        }
        // After a pause the next line is probably empty, and in the writer's cache. Fetching it
        // would delay this record.
        let count = if self.idle_polls > 0 || limit == 1 {
            1
        } else {
            1 + self.receive_more(limit - 1, to)?
        };
        self.reader.acknowledge(&self.ring);
        Ok(count)
    }

    #[inline(never)]
    fn receive_more(&mut self, limit: usize, to: &mut impl Responder) -> Result<usize, Corrupt> {
        for count in 0..limit {
            if std::mem::take(&mut self.copied_bulk) || !self.consume(to)? {
                return Ok(count);
            }
        }
        Ok(limit)
    }

    /// Put off until the next poll, so that its fence does not delay a reply.
    #[inline(always)]
    pub fn pay_wake_up(&mut self) {
        if self.owes_wake_up {
            fence(Ordering::SeqCst);
            self.pay_wake_up_after_fence();
        }
    }

    /// There must have been a full fence since its last record.
    #[inline(always)]
    pub fn pay_wake_up_after_fence(&mut self) {
        if std::mem::take(&mut self.owes_wake_up) {
            self.peer_sleep.interrupt(&mut self.ended_sleep, || self.socket.wake_peer());
        }
    }

    /// Returns whether there was a record.
    #[inline(always)]
    fn consume(&mut self, to: &mut impl Responder) -> Result<bool, Corrupt> {
        let Some((label, body)) = self.reader.glance(&self.ring) else { return Ok(false) };
        if let Some(label) = label.map(Label::decode)
            && let len @ ..=MAX_INLINE = label.len as usize
            && (label.kind, label.round) == (Kind::Inline, self.round)
            && let Some(route) = &self.routes[label.route]
            // SAFETY: a body is `MAX_INLINE` bytes of a ring that stays mapped. A peer that
            // writes it meanwhile only garbles its own payload.
            && unsafe { to.accept_short(&self.source, route, body, len) }
        {
            self.owes_wake_up |= route.service != Service::Ud;
        } else {
            std::hint::cold_path();
            self.dispatch(to)?;
        }
        self.reader.advance();
        Ok(true)
    }

    #[inline(never)]
    fn dispatch(&mut self, to: &mut impl Responder) -> Result<(), Corrupt> {
        let record = self.reader.peek(&self.ring).ok_or(Corrupt)?;
        let label = Label::decode(record.label);
        let len = label.len as usize;
        if label.kind == Kind::Route {
            self.routes[label.route] = Some(record::decode_route(&record.body)?);
            return Ok(());
        }
        let route = self.routes[label.route].as_ref().ok_or(Corrupt)?;
        let reliable = route.service != Service::Ud;
        self.owes_wake_up |= reliable;
        if record.withdrawn || (reliable && label.round != self.round) {
            return Ok(());
        }
        let verdict = if label.kind == Kind::Transfer {
            self.take_transfer(&{ *route }, &record.body, len, to)?
        } else {
            to.accept(&self.locate(route, label, &record.body)?)
        };
        if reliable && verdict != Verdict::Delivered {
            self.reader.refuse(&self.ring, record::encode_refusal(verdict));
            self.round ^= verdict.rewinds();
        }
        Ok(())
    }

    #[inline(always)]
    fn locate<'a>(
        &'a self,
        route: &'a Route,
        label: Label,
        body: &'a Body,
    ) -> Result<Arrival<'a>, Corrupt> {
        let len = label.len as usize;
        let offset = if label.kind == Kind::Inline { 0 } else { body[0] as usize };
        let (area, area_len) = match label.kind {
            Kind::Spilled => (self.ring.tail().as_ptr().cast_const(), SPILL_LEN),
            Kind::Lent => (self.peer_memory.start().as_ptr().cast_const(), self.peer_memory.len()),
            _ => (body.as_ptr().cast(), size_of::<Body>()),
        };
        if len > MAX_MESSAGE || offset.checked_add(len).is_none_or(|end| end > area_len) {
            return Err(Corrupt);
        }
        Ok(Arrival { link: self, route, payload: area.wrapping_add(offset), len })
    }

    pub fn go_dormant(&mut self, class: Class) -> bool {
        self.dormant = self.reader.go_dormant(&self.ring, class);
        self.dormant
    }

    pub fn resume_polling(&mut self) {
        Reader::resume_polling(&self.ring);
        self.dormant = false;
        self.idle_polls = 0;
    }

    /// Takes one message, and returns whether there was any.
    pub fn read_socket(&mut self) -> bool {
        let mut bytes = [0; size_of::<Offer>()];
        let message = self.socket.receive(&mut bytes);
        self.closed |= matches!(message, Message::Closed);
        let Message::Data(len, files) = message else { return false };
        if let (Ok(offer), Ok([file])) = (Offer::read_from_bytes(&bytes[..len]), files.as_deref()) {
            self.windows.adopt(&offer, file.as_fd());
        }
        true
    }
}

struct Arrival<'a> {
    link: &'a Inbound,
    route: &'a Route,
    /// Checked to be readable for `len` bytes.
    payload: *const u8,
    len: usize,
}

impl Incoming for Arrival<'_> {
    fn source(&self) -> Gid {
        self.link.source
    }

    fn route(&self) -> &Route {
        self.route
    }

    fn len(&self) -> usize {
        self.len
    }

    unsafe fn copy_to(&self, to: *mut u8) -> bool {
        // SAFETY: the source was checked against memory that cannot shrink, and the caller
        // vouches for the destination. A peer that writes meanwhile only garbles its own bytes.
        unsafe { self.payload.copy_to_nonoverlapping(to, self.len) };
        self.link.reader.still_stands(&self.link.ring)
    }
}
