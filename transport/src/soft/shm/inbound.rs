//! The reading end of one link: one peer engine's packets to this engine.
//!
//! The peer can write the ring at any time, so each record is copied out once and then checked,
//! and payloads are only ever copied, never borrowed.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use super::atomic::{Ordering, fence};
use super::bell::{Bell, Class};
use super::memory::{self, SPILL_LEN, Shared};
use super::record::{self, Kind, Label, ROUTES};
use super::ring::{Body, Corrupt, Reader, Record, Ring};
use super::socket::{Hello, Message, Socket};
use crate::device::Gid;
use crate::mapping::{Access, Mapping};
use crate::soft::link::{Incoming, MAX_MESSAGE, Responder, Route, Service, Verdict};

/// The most address space that one peer's send memory may take.
const MAX_SEND_MEMORY: u64 = 1 << 28;

pub(super) struct Inbound {
    source: Gid,
    pub socket: Socket,
    ring: Shared<Ring>,
    peer_bell: Shared<Bell>,
    peer_memory: Mapping,
    reader: Reader,
    routes: [Option<Route>; ROUTES],
    round: bool,
    /// The peer may be asleep, waiting for verdicts that it has been given.
    owes_wake_up: bool,
    pub idle_polls: u32,
    pub dormant: bool,
    /// The peer has gone. What it wrote first is still delivered.
    pub closed: bool,
}

impl Inbound {
    pub fn accept(socket: Socket, hello: &Hello, files: &[OwnedFd]) -> io::Result<Self> {
        let ([ring, bell, send_memory], ..=MAX_SEND_MEMORY) = (files, hello.send_memory) else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let len = hello.send_memory as usize;
        Ok(Self {
            source: Gid(hello.source),
            socket,
            ring: Shared::adopt(ring.as_fd())?,
            peer_bell: Shared::adopt(bell.as_fd())?,
            peer_memory: memory::adopt(send_memory.as_fd(), len, Access::ReadOnly)?,
            reader: Reader::default(),
            routes: [None; ROUTES],
            round: false,
            owes_wake_up: false,
            idle_polls: 0,
            dormant: false,
            closed: false,
        })
    }

    #[inline]
    pub fn has_record(&self) -> bool {
        self.reader.has_record(&self.ring)
    }

    /// Consumes up to `limit` records and returns how many.
    #[inline]
    pub fn receive(&mut self, limit: usize, to: &mut impl Responder) -> Result<usize, Corrupt> {
        self.pay_wake_up();
        let mut count = 0;
        while count < limit
            && let Some(record) = self.reader.peek(&self.ring)
        {
            self.dispatch(&record, to)?;
            self.reader.advance();
            count += 1;
        }
        if count > 0 {
            self.reader.acknowledge(&self.ring);
        }
        Ok(count)
    }

    /// Put off until the next poll, so that its fence does not delay a reply.
    #[inline]
    pub fn pay_wake_up(&mut self) {
        if std::mem::take(&mut self.owes_wake_up) {
            fence(Ordering::SeqCst);
            self.peer_bell.ring(None, || self.socket.wake_peer());
        }
    }

    #[inline]
    fn dispatch(&mut self, record: &Record, to: &mut impl Responder) -> Result<(), Corrupt> {
        let label = Label::decode(record.label);
        let len = label.len as usize;
        let (area, area_len) = match label.kind {
            Kind::Inline => (record.body.as_ptr().cast(), size_of::<Body>()),
            Kind::Spilled => (self.ring.tail().as_ptr().cast_const(), SPILL_LEN),
            Kind::Lent => (self.peer_memory.start().as_ptr().cast_const(), self.peer_memory.len()),
            Kind::Route => {
                self.routes[label.route] = Some(record::decode_route(&record.body)?);
                return Ok(());
            }
        };
        let offset = if label.kind == Kind::Inline { 0 } else { record.body[0] as usize };
        if len > MAX_MESSAGE || offset.checked_add(len).is_none_or(|end| end > area_len) {
            return Err(Corrupt);
        }
        let route = self.routes[label.route].as_ref().ok_or(Corrupt)?;
        let reliable = route.service != Service::Ud;
        self.owes_wake_up |= reliable;
        if record.withdrawn || (reliable && label.round != self.round) {
            return Ok(());
        }
        let payload = area.wrapping_add(offset);
        let verdict = to.accept(&Arrival { link: self, route, kind: label.kind, payload, len });
        if reliable && verdict != Verdict::Delivered {
            self.reader.refuse(&self.ring, record::encode_refusal(verdict));
            self.round ^= verdict.rewinds();
        }
        Ok(())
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

    pub fn read_socket(&mut self) {
        self.closed |= matches!(self.socket.receive(&mut [0]), Message::Closed);
    }
}

struct Arrival<'a> {
    link: &'a Inbound,
    route: &'a Route,
    kind: Kind,
    /// Checked to be readable for `len` bytes.
    payload: *const u8,
    len: usize,
}

impl Incoming for Arrival<'_> {
    #[inline]
    fn source(&self) -> Gid {
        self.link.source
    }

    #[inline]
    fn route(&self) -> &Route {
        self.route
    }

    #[inline]
    fn len(&self) -> usize {
        self.len
    }

    #[inline]
    unsafe fn copy_to(&self, to: *mut u8) -> bool {
        // SAFETY: `dispatch` checked the source against memory that cannot shrink, and the caller
        // vouches for the destination. A peer that writes meanwhile only garbles its own bytes.
        unsafe { self.payload.copy_to_nonoverlapping(to, self.len) };
        self.kind != Kind::Lent || self.link.reader.still_stands(&self.link.ring)
    }
}
