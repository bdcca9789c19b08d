//! How far one batch has come. It holds its local memory, and gives that out piece by piece.

use std::time::{Duration, Instant};

use bytes::Bytes;
use verbline_transport::block::WriteLease;

use crate::region::Entry;
use crate::{Access, Batch, BatchError, Descriptor, Error, Outcome};

/// Local memory.
pub(super) enum Cargo {
    Sink(WriteLease),
    Source(Bytes),
}

impl Cargo {
    fn lease(entry: &Entry) -> Result<Self, Error> {
        let range = entry.range.clone();
        Ok(match entry.access {
            Access::Read => Self::Sink(entry.region.lease_to_write(range)?),
            Access::Write => Self::Source(entry.region.lease_to_read(range)?.into_bytes()),
        })
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Sink(sink) => sink.len(),
            Self::Source(source) => source.len(),
        }
    }

    fn split_to(&mut self, len: usize) -> Self {
        match self {
            Self::Sink(sink) => Self::Sink(sink.split_to(len)),
            Self::Source(source) => Self::Source(source.split_to(len)),
        }
    }
}

/// Local memory, and where in the peer's it goes or comes from.
pub(super) struct Stretch {
    pub cargo: Cargo,
    pub descriptor: Descriptor,
    pub offset: u64,
}

pub(super) enum Piece {
    Bytes(Stretch),
    Notice(Bytes),
}

/// An entry or, last of all, the notice.
#[derive(Default)]
struct Part {
    /// What has not been given out.
    rest: Option<Piece>,
    /// Pieces that have, and are not settled.
    unsettled: usize,
    begun: bool,
    error: Option<Error>,
}

pub(super) struct Progress {
    parts: Vec<Part>,
    entries: usize,
    /// The first part that has a rest.
    next: usize,
    unsettled: usize,
    failure: Option<Error>,
    pub timeout: Duration,
    pub deadline: Option<Instant>,
}

impl Progress {
    /// Fails the entries that `check` refuses or whose memory is in use.
    pub fn new(
        batch: Batch,
        timeout: Duration,
        now: Instant,
        check: impl Fn(&Entry) -> Result<(), Error>,
    ) -> Self {
        let part = |entry: &Entry| match check(entry).and_then(|()| Cargo::lease(entry)) {
            Ok(cargo) if cargo.len() == 0 => Part::default(),
            Ok(cargo) => {
                let (descriptor, offset) = (entry.descriptor, entry.offset as u64);
                let rest = Some(Piece::Bytes(Stretch { cargo, descriptor, offset }));
                Part { rest, ..Part::default() }
            }
            Err(error) => Part { error: Some(error), ..Part::default() },
        };
        let mut parts: Vec<_> = batch.entries.iter().map(part).collect();
        let failure = parts.iter().find_map(|part| part.error.clone());
        parts.push(Part { rest: batch.notice.map(Piece::Notice), ..Part::default() });
        let (entries, deadline) = (batch.entries.len(), now.checked_add(timeout));
        let mut progress =
            Self { parts, entries, next: 0, unsettled: 0, failure, timeout, deadline };
        progress.skip_spent();
        progress
    }

    fn skip_spent(&mut self) {
        self.next += self.parts[self.next..].iter().take_while(|part| part.rest.is_none()).count();
    }

    pub fn has_piece(&self) -> bool {
        let notice_is_due = self.unsettled == 0 && self.failure.is_none();
        self.next < self.entries || (self.next == self.entries && notice_is_due)
    }

    pub fn is_over(&self) -> bool {
        self.unsettled == 0 && !self.has_piece()
    }

    /// The next piece and the index of its part. Each must be [settled](Self::settle).
    pub fn take_piece(&mut self, longest: usize) -> Option<(usize, Piece)> {
        let index = self.has_piece().then_some(self.next)?;
        let part = &mut self.parts[index];
        let piece = match &mut part.rest {
            Some(Piece::Bytes(rest)) if rest.cargo.len() > longest => {
                let front = Stretch { cargo: rest.cargo.split_to(longest), ..*rest };
                rest.offset += longest as u64;
                Piece::Bytes(front)
            }
            rest => rest.take()?,
        };
        part.unsettled += 1;
        self.unsettled += 1;
        self.skip_spent();
        Some((index, piece))
    }

    /// Something of this part has left.
    pub fn begin(&mut self, part: usize) {
        self.parts[part].begun = true;
    }

    pub fn settle(&mut self, part: usize, result: Result<(), Error>) {
        self.parts[part].unsettled -= 1;
        self.unsettled -= 1;
        if let Err(error) = result {
            self.fail(part, &error);
            self.skip_spent();
        }
    }

    fn fail(&mut self, part: usize, error: &Error) {
        let part = &mut self.parts[part];
        let outcome = match error.outcome() {
            Outcome::Refused => Outcome::Refused,
            _ if part.begun => Outcome::Unknown,
            _ => Outcome::NotSent,
        };
        part.rest = None;
        let error = part.error.get_or_insert_with(|| error.clone().with_outcome(outcome));
        self.failure.get_or_insert_with(|| error.clone());
    }

    /// Fails all that is unfinished.
    pub fn cut_short(&mut self, error: &Error) {
        for index in 0..self.parts.len() {
            if self.parts[index].rest.is_some() || self.parts[index].unsettled > 0 {
                self.fail(index, error);
            }
        }
    }

    pub fn into_result(self) -> Result<(), BatchError> {
        let Some(first) = self.failure else { return Ok(()) };
        let entries = self.parts.into_iter().take(self.entries);
        Err(BatchError { first, entries: entries.map(|it| it.error.map_or(Ok(()), Err)).collect() })
    }
}
