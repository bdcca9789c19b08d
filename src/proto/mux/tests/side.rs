//! One side of a connection, which does for its mux what a worker would.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use bytes::Bytes;
use verbline_transport::device::Remote;
use zerocopy::FromBytes;
use zerocopy::little_endian::U16;

use crate::proto::mux::{Exposed, Piece, Unread};
use crate::proto::mux::{Key, Ledger, Limits, Mux, Notice, Purpose, Sink, Violation};
use crate::wire::channel::{Alias, ChannelId, NamedHead, Signal, Timeout};
use crate::wire::name::Name;
use crate::wire::packet::{FrameKind, Token};

pub const LIMITS: Limits =
    Limits { longest: 300_000, window: 5000, peer_window: 5000, backlog: 5000 };

pub type Frame = (FrameKind, Vec<u8>);

pub fn name(text: &str) -> Name {
    Name::new(text).unwrap()
}

pub fn signal_frame(id: ChannelId, signal: &Signal) -> Frame {
    (FrameKind::Signal, [&id.head()[..], &postcard::to_stdvec(signal).unwrap()].concat())
}

#[derive(Default)]
pub struct Wire {
    pub frames: VecDeque<Frame>,
    /// How many more it takes for now.
    room: usize,
    pub reads: Vec<Piece>,
    /// How many more READs and exposures it takes.
    pub pins: usize,
}

impl Sink for Wire {
    fn longest(&self) -> usize {
        8244
    }

    fn put(&mut self, kind: FrameKind, head: &[u8], body: &[u8]) -> Option<()> {
        assert!(head.len() + body.len() <= self.longest());
        self.room = self.room.checked_sub(1)?;
        self.frames.push_back((kind, [head, body].concat()));
        Some(())
    }

    fn put_chunk(&mut self, head: &[u8], bytes: &[u8], _least: usize) -> Option<usize> {
        let len = bytes.len().min(self.longest() - head.len());
        self.put(FrameKind::Chunk, head, &bytes[..len]).map(|()| len)
    }

    fn make_room(&mut self, _len: usize) -> Option<()> {
        (self.room > 0).then_some(())
    }

    fn can_read(&self) -> bool {
        true
    }

    fn read(&mut self, piece: Piece) -> Result<(), Unread> {
        self.pins = self.pins.checked_sub(1).ok_or(Unread::Unable)?;
        self.reads.push(piece);
        Ok(())
    }

    fn expose(&mut self, bytes: Bytes) -> Option<Exposed> {
        self.pins = self.pins.checked_sub(1)?;
        let remote = Remote { address: bytes.as_ptr().addr() as u64, ..Remote::default() };
        Some(Exposed { remote, len: bytes.len(), _registration: Box::new(bytes) })
    }
}

pub struct Side {
    pub mux: Mux,
    pub ledger: Ledger,
    pub wire: Wire,
    /// Every channel that the program has known of.
    pub known: Vec<(Key, Purpose)>,
    /// Those of them whose end it has been told of, or has brought about with an answer.
    pub ended: BTreeSet<Key>,
    /// What it has been told, except requests and replies that were lent.
    pub heard: Vec<Notice>,
}

impl Side {
    pub fn new(max_accepted: usize) -> Self {
        let mut ledger = Ledger::new(max_accepted, 2 * LIMITS.longest);
        ledger.methods.extend([(name("call"), Purpose::Call), (name("stream"), Purpose::Stream)]);
        let (known, ended, heard) = Default::default();
        let wire = Wire { pins: usize::MAX, ..Wire::default() };
        Self { mux: Mux::new(Token::new(0, 1), LIMITS), ledger, wire, known, ended, heard }
    }

    pub fn pump(&mut self, room: usize, now: Instant) {
        self.wire.room = room;
        self.mux.stamp(now);
        self.mux.pump(&mut self.wire, now, &mut self.ledger);
        self.report();
    }

    pub fn end(&mut self, key: Key) {
        assert!(self.known.iter().any(|(each, _)| *each == key), "an unknown channel ended");
        assert!(self.ended.insert(key), "a channel ended twice");
    }

    fn check_alive(&self, key: Key) {
        assert!(!self.ended.contains(&key), "something came after the end");
    }

    pub fn report(&mut self) {
        while let Some((key, notice)) = self.ledger.notices.pop_front() {
            match &notice {
                Notice::Request { purpose, .. } => self.known.push((key, *purpose)),
                Notice::Subscribe { lag, .. } => {
                    self.known.push((key, Purpose::Subscription));
                    let confirmed = Signal::Confirmed { epoch: 0, position: 0 };
                    self.mux.confirm(key, *lag, Vec::new(), confirmed);
                }
                Notice::Reply(_) | Notice::Ended(..) => self.end(key),
                Notice::Admitted => self.mux.on_admitted(key, &mut self.ledger),
                Notice::Vacancy => {}
                _ => self.check_alive(key),
            }
            self.heard.push(notice);
        }
    }

    pub fn receive(&mut self, (kind, body): &Frame) -> Result<(), Violation> {
        let (number, rest) = U16::read_from_prefix(body).map_err(|_| "cut")?;
        let (id, mux, ledger) = (ChannelId::from_peer(number), &mut self.mux, &mut self.ledger);
        let named = NamedHead::ref_from_prefix(body).map_err(|_| "cut");
        match kind {
            FrameKind::Call => {
                let (head, payload) = named?;
                let (alias, timeout) = (Alias(head.alias.get()), Timeout(head.number.get()));
                if let Some((key, name)) =
                    mux.accept_call(id, alias, payload.len(), timeout, ledger)?
                {
                    mux.after_request(key, alias, name);
                    self.known.push((key, Purpose::Call));
                }
            }
            FrameKind::Reply => mux.on_reply(id, ledger)?.into_iter().for_each(|key| self.end(key)),
            FrameKind::Item => {
                let wanted = mux.on_item(id, rest.len(), false)?;
                wanted.into_iter().for_each(|(key, _)| self.check_alive(key));
            }
            FrameKind::Publication => {
                let (head, payload) = named?;
                if let Some(key) = mux.subscription(id) {
                    let name = mux.lend_name(Alias(head.alias.get()))?;
                    mux.give_back(Alias(head.alias.get()), name);
                    mux.on_item(id, payload.len(), true)?;
                    self.check_alive(key);
                } else {
                    mux.discard_publication(id, payload.len())?;
                }
            }
            FrameKind::Alias => mux.define_alias(Alias(number.get()), rest)?,
            FrameKind::Chunk => mux.on_chunk(id, rest, ledger)?,
            _ => mux.on_signal(id, rest, ledger)?,
        }
        self.report();
        Ok(())
    }

    /// Ends the connection, and checks that nothing is left of it.
    pub fn finish(&mut self) {
        self.mux.end_all(None, &mut self.ledger);
        self.report();
        let Self { mux, ledger, .. } = self;
        assert_eq!((mux.channels(), mux.request_bytes(), mux.reply_bytes), (0, 0, 0));
        assert_eq!((ledger.accepted, ledger.bytes_held()), (0, 0));
        assert_eq!((mux.chunking, mux.assembling, mux.messages), (None, None, None));
        assert!(mux.awaiting_turn.is_empty());
        assert_eq!(self.ended.len(), self.known.len(), "some channel never ended");
    }
}
