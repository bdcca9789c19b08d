//! The end of a connection that uses grants: its batches take turns, a piece at a time.
//!
//! A batch can end before its pieces do. They then keep their place in the window, and a device
//! keeps their memory, until they too have ended.

use std::collections::{BTreeMap, VecDeque};

use bytes::Buf;
use verbline_transport::block::WriteLease;
use verbline_transport::queue::Refusal;

use super::progress::{Cargo, Piece, Progress, Stretch};
use super::wire::{PieceTag, Wire};
use crate::proto::grants::Revoked;
use crate::proto::mux::Violation;
use crate::wire::packet::Token;
use crate::wire::region::{Head, LONGEST_PIECE, MOST_IN_FLIGHT};
use crate::{Error, ErrorKind, Outcome};

/// Another piece starts while less is in flight. This much can be ahead of a short call.
const WINDOW_BYTES: usize = 2 * LONGEST_PIECE;

/// Numbers a connection's batches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Serial(pub u64);

/// Whose a piece is.
#[derive(Clone, Copy)]
struct Ticket {
    batch: Serial,
    part: usize,
    len: usize,
}

/// What a request in frames waits for.
enum Awaited {
    /// The sink goes as soon as its batch has ended, since no device has it.
    Data {
        sink: Option<WriteLease>,
        filled: usize,
    },
    Confirmation,
    Receipt,
}

#[derive(Default)]
pub(super) struct Holder {
    pub revoked: Revoked,
    pub running: BTreeMap<Serial, Progress>,
    /// They wait to be reported.
    pub ended: VecDeque<(Serial, Progress)>,
    last_started: Serial,
    last_served: Serial,
    /// A piece that has found no room, or not for all of it.
    stuck: Option<(Ticket, Piece)>,
    posted: [Option<Ticket>; MOST_IN_FLIGHT],
    asked: VecDeque<(Ticket, Awaited)>,
}

pub(super) fn revoked() -> Error {
    Error::new(ErrorKind::Revoked, "the peer has revoked the descriptor; ask for a new one")
}

impl Holder {
    pub fn start(&mut self, progress: Progress) -> Serial {
        self.last_started.0 += 1;
        match progress.is_over() {
            true => self.ended.push_back((self.last_started, progress)),
            false => drop(self.running.insert(self.last_started, progress)),
        }
        self.last_started
    }

    pub fn batches(&self) -> usize {
        self.running.len() + self.ended.len()
    }

    fn in_flight(&self) -> impl Iterator<Item = &Ticket> {
        self.posted.iter().flatten().chain(self.asked.iter().map(|(ticket, _)| ticket))
    }

    pub fn is_busy(&self) -> bool {
        !self.running.is_empty() || self.in_flight().next().is_some()
    }

    /// READs and WRITEs that have outlived their batches.
    pub fn abandoned(&self) -> usize {
        self.posted.iter().flatten().filter(|it| !self.running.contains_key(&it.batch)).count()
    }

    /// `None` if the link has no room for the rest.
    pub fn pump(&mut self, connection: Token, wire: &mut Wire<'_, '_>) -> Option<()> {
        let longest = LONGEST_PIECE.min(wire.outlet.queue.max_transfer_len());
        while let Some((ticket, piece)) = self.stuck.take().or_else(|| self.next_piece(longest)) {
            let stuck = match piece {
                Piece::Bytes(stretch) if self.revoked.contains(stretch.descriptor.grant()) => {
                    self.settle(ticket, Err(revoked()));
                    None
                }
                Piece::Bytes(stretch) => {
                    self.issue(connection, ticket, stretch, wire).map(Piece::Bytes)
                }
                Piece::Notice(notice) => match wire.put(Head::Notice, &notice) {
                    Some(()) => self.ask(ticket, Awaited::Receipt),
                    None => Some(Piece::Notice(notice)),
                },
            };
            if let Some(piece) = stuck {
                self.stuck = Some((ticket, piece));
                return None;
            }
        }
        Some(())
    }

    fn next_piece(&mut self, longest: usize) -> Option<(Ticket, Piece)> {
        let bytes: usize = self.in_flight().map(|ticket| ticket.len).sum();
        if bytes >= WINDOW_BYTES || self.in_flight().count() == MOST_IN_FLIGHT {
            return None;
        }
        let turn = Serial(self.last_served.0 + 1);
        let mut in_turn = self.running.range(turn..).chain(self.running.range(..turn));
        let (&batch, _) = in_turn.find(|(_, progress)| progress.has_piece())?;
        self.last_served = batch;
        let (part, piece) = self.running.get_mut(&batch)?.take_piece(longest)?;
        let len = if let Piece::Bytes(stretch) = &piece { stretch.cargo.len() } else { 0 };
        Some((Ticket { batch, part, len }, piece))
    }

    /// Returns what has to wait.
    fn issue(
        &mut self,
        connection: Token,
        ticket: Ticket,
        stretch: Stretch,
        wire: &mut Wire<'_, '_>,
    ) -> Option<Stretch> {
        let Some(remote) = stretch.descriptor.remote() else {
            return self.issue_in_frames(ticket, stretch, wire);
        };
        let place = self.posted.iter().position(Option::is_none).expect("the window has room");
        let tag = PieceTag { connection, place: place as u8 };
        let error = match wire.post(stretch.cargo, remote.at(stretch.offset), tag) {
            Ok(()) => {
                self.posted[place] = Some(ticket);
                self.begin(ticket);
                return None;
            }
            // A piece that ends may unpin enough.
            Err((_, Refusal::CannotPin(cause))) if self.posted.iter().all(Option::is_none) => cause,
            Err((_, Refusal::Invalid(cause))) => cause,
            Err((cargo, refusal)) => {
                wire.link.starved |= matches!(refusal, Refusal::NoRoom);
                return Some(Stretch { cargo, ..stretch });
            }
        };
        self.settle(ticket, Err(Error::device(error)));
        None
    }

    fn issue_in_frames(
        &mut self,
        ticket: Ticket,
        Stretch { mut cargo, descriptor, mut offset }: Stretch,
        wire: &mut Wire<'_, '_>,
    ) -> Option<Stretch> {
        let grant = descriptor.grant();
        while let Cargo::Source(source) = &mut cargo
            && !source.is_empty()
            && let Some(sent) = wire.put_some(Head::Put { grant, offset }, source)
        {
            source.advance(sent);
            offset += sent as u64;
            self.begin(ticket);
        }
        let request = match &cargo {
            Cargo::Sink(sink) => Some(Head::Get { grant, offset, len: sink.len() as u32 }),
            Cargo::Source(source) => source.is_empty().then_some(Head::Confirm(grant)),
        };
        match (request.and_then(|head| wire.put(head, &[])), cargo) {
            (None, cargo) => Some(Stretch { cargo, descriptor, offset }),
            (_, Cargo::Sink(sink)) => {
                self.ask(ticket, Awaited::Data { sink: Some(sink), filled: 0 })
            }
            (_, Cargo::Source(_)) => self.ask(ticket, Awaited::Confirmation),
        }
    }

    /// Leaves nothing that has to wait.
    fn ask<T>(&mut self, ticket: Ticket, awaited: Awaited) -> Option<T> {
        self.asked.push_back((ticket, awaited));
        self.begin(ticket);
        None
    }

    fn begin(&mut self, ticket: Ticket) {
        self.running.entry(ticket.batch).and_modify(|progress| progress.begin(ticket.part));
    }

    fn settle(&mut self, ticket: Ticket, result: Result<(), Error>) {
        let Some(progress) = self.running.get_mut(&ticket.batch) else { return };
        progress.settle(ticket.part, result);
        if progress.is_over() {
            self.ended.extend(self.running.remove_entry(&ticket.batch));
        }
    }

    /// A failure ends the connection, which explains it better and settles the batch.
    pub fn on_transferred(&mut self, place: u8, succeeded: bool) {
        if let Some(ticket) = self.posted[usize::from(place)].take().filter(|_| succeeded) {
            self.settle(ticket, Ok(()));
        }
    }

    pub fn on_data(&mut self, bytes: &[u8]) -> Result<(), Violation> {
        match self.asked.front_mut() {
            Some((ticket, Awaited::Data { sink, filled }))
                if bytes.len() <= ticket.len - *filled =>
            {
                if let Some(sink) = sink {
                    sink[*filled..][..bytes.len()].copy_from_slice(bytes);
                }
                *filled += bytes.len();
                Ok(())
            }
            _ => Err("bytes of a region that nobody asked for"),
        }
    }

    pub fn on_done(&mut self, succeeded: bool) -> Result<(), Violation> {
        let (ticket, awaited) = self.asked.pop_front().ok_or("an answer to no request")?;
        let result = match awaited {
            Awaited::Data { filled, .. } if succeeded && filled < ticket.len => {
                return Err("a read of a region that is cut short");
            }
            _ if succeeded => Ok(()),
            Awaited::Data { .. } | Awaited::Confirmation => Err(revoked()),
            Awaited::Receipt => {
                let message = "the peer has too many unread notices; have it read them";
                Err(Error::new(ErrorKind::Overloaded, message).with_outcome(Outcome::Refused))
            }
        };
        self.settle(ticket, result);
        Ok(())
    }

    /// Ends a batch now, and lets go of all its memory that no device has.
    pub fn cut_short(&mut self, batch: Serial, error: &Error) {
        let Some(mut progress) = self.running.remove(&batch) else { return };
        progress.cut_short(error);
        self.ended.push_back((batch, progress));
        self.stuck.take_if(|(ticket, _)| ticket.batch == batch);
        for (_, awaited) in self.asked.iter_mut().filter(|(ticket, _)| ticket.batch == batch) {
            if let Awaited::Data { sink, .. } = awaited {
                *sink = None;
            }
        }
    }
}
