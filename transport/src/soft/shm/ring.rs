//! A ring of cache lines with one writer and one reader, who do not trust each other.
//!
//! Every line begins with a header and is rewritten on every lap, so no payload byte ever lies
//! where a header is expected, and one lap bit tells a new record from an old one. Each side
//! keeps its own position and never reads it back from shared memory.

use std::ptr::NonNull;

use super::atomic::{AtomicU64, Ordering, fence};
use super::bell::Class;
use crate::copy::copy_short_raw;

pub(super) const BODY_WORDS: usize = if cfg!(loom) { 1 } else { 7 };
pub(super) const LINES: u64 = if cfg!(loom) { 2 } else { 512 };

const LAP: u64 = 1 << 63;
const WITHDRAWN: u64 = 1 << 62;
/// The header bits that are the user's.
const LABEL: u64 = WITHDRAWN - 1;

pub(super) type Body = [u64; BODY_WORDS];

#[derive(Default)]
#[repr(C, align(64))]
struct Line {
    header: AtomicU64,
    body: [AtomicU64; BODY_WORDS],
}

impl Line {
    #[inline(always)]
    fn publish(&self, label: u64, lap: u64) {
        self.header.store(label | lap, Ordering::Release);
    }
}

/// A line that the reader has given back, found ahead of time. It is valid until its ring is
/// unmapped or its writer writes.
#[derive(Clone, Copy, Debug)]
pub(super) struct FreeLine {
    line: NonNull<Line>,
    lap: u64,
}

// SAFETY: it points to atomics, in memory that belongs to no thread.
unsafe impl Send for FreeLine {}

impl FreeLine {
    /// The reader spins on this line, so taking it from the reader's cache is half of a record's
    /// crossing. Begun a little early, that overlaps with making the record; begun before a
    /// program's own work, it is lost to the reader again and costs double. It takes a real
    /// store: some processors ignore a prefetch of a line that they already share.
    ///
    /// # Safety
    ///
    /// The line must still be valid.
    #[inline(always)]
    pub unsafe fn claim(self) {
        // SAFETY: the caller says that the ring is mapped.
        unsafe { self.line.as_ref() }.body[0].store(0, Ordering::Relaxed);
    }

    /// Publishes a record whose body is `len` bytes from `bytes`.
    ///
    /// # Safety
    ///
    /// The line must still be valid, and the bytes readable and no more than a body.
    #[inline(always)]
    pub unsafe fn fill(self, label: u64, bytes: *const u8, len: usize) {
        // SAFETY: the caller vouches for the ring and the bytes. A body is made of atomics, which
        // may be written through a shared reference, and the reader waits for the header.
        unsafe {
            let line = self.line.as_ref();
            let body: *mut u8 = line.body.as_ptr().cast_mut().cast();
            if len >= 12 {
                // A packet has just been written as 8 bytes, 4 bytes and the rest. A load across
                // those stores would wait for all earlier ones, the claim on this line among them.
                body.cast::<u64>().write(bytes.cast::<u64>().read_unaligned());
                body.add(8).cast::<u32>().write(bytes.add(8).cast::<u32>().read_unaligned());
                copy_short_raw(bytes.add(12), body.add(12), len - 12);
            } else {
                bytes.copy_to_nonoverlapping(body, len);
            }
            line.publish(label, self.lap);
        }
    }
}

/// Aligned to two lines, because processors fetch them in pairs.
#[derive(Default)]
#[repr(C, align(128))]
struct Receipt {
    consumed: AtomicU64,
    /// Counts the entries ever made in `Ring::refusals`, which the writer reads only if it moves.
    refused: AtomicU64,
}

#[derive(Default)]
#[repr(C, align(128))]
struct Dormancy(AtomicU64);

/// The shared memory. All zeroes is an empty ring.
#[repr(C)]
pub(super) struct Ring {
    receipt: Receipt,
    /// Zero while the reader polls the ring, and otherwise one more than its bell class.
    dormancy: Dormancy,
    lines: [Line; LINES as usize],
    /// For each line, the last position refused there and why.
    refusals: [AtomicU64; LINES as usize],
}

#[cfg(test)]
impl Default for Ring {
    fn default() -> Self {
        Self {
            receipt: Receipt::default(),
            dormancy: Dormancy::default(),
            lines: std::array::from_fn(|_| Line::default()),
            refusals: std::array::from_fn(|_| AtomicU64::default()),
        }
    }
}

/// A record's place in all that the ring has ever carried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position(u64);

impl Position {
    /// Scattered, so that no prefetcher of the reader's takes a line that the writer has claimed.
    /// The triangular numbers visit every index, and so do their odd multiples.
    #[inline]
    fn index(self) -> usize {
        let place = self.0 % LINES;
        (place * (place + 1) / 2 * 73 % LINES) as usize
    }

    #[inline]
    fn lap(self) -> u64 {
        if (self.0 / LINES).is_multiple_of(2) { LAP } else { 0 }
    }
}

/// The peer wrote something that no correct one would.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Corrupt;

#[derive(Debug, Default)]
pub(super) struct Writer {
    next: Position,
    consumed: Position,
    refused: u64,
}

impl Writer {
    /// How many records fit, as of the last [`refresh`](Self::refresh).
    #[inline]
    pub fn room(&self) -> u64 {
        LINES - (self.next.0 - self.consumed.0)
    }

    /// Every record before this had been consumed at the last refresh.
    #[inline]
    pub fn consumed(&self) -> Position {
        self.consumed
    }

    /// Publishes a record, for which there must be room.
    #[inline(always)]
    pub fn write(&mut self, ring: &Ring, label: u64, body: &Body) -> Position {
        debug_assert!(self.room() > 0 && label <= LABEL);
        let line = &ring.lines[self.next.index()];
        for (word, &value) in line.body.iter().zip(body) {
            word.store(value, Ordering::Relaxed);
        }
        line.publish(label, self.next.lap());
        self.advance()
    }

    /// The line of the next record, for which there must be room. Once it has been filled, call
    /// [`advance`](Self::advance).
    #[inline(always)]
    pub fn next_line(&self, ring: &Ring) -> FreeLine {
        debug_assert!(self.room() > 0);
        FreeLine { line: NonNull::from(&ring.lines[self.next.index()]), lap: self.next.lap() }
    }

    #[inline(always)]
    pub fn advance(&mut self) -> Position {
        self.next.0 += 1;
        Position(self.next.0 - 1)
    }

    /// After writing: whether the reader has stopped polling, and the class to ring if so.
    #[inline]
    pub fn dormant_reader(ring: &Ring) -> Option<Class> {
        fence(Ordering::SeqCst);
        ring.dormancy.0.load(Ordering::Relaxed).checked_sub(1).map(Class::of)
    }

    /// Marks a record so that whatever it points to may be overwritten from now on.
    pub fn withdraw(&self, ring: &Ring, position: Position) {
        // A consumed record's line may already hold a newer one.
        if position >= self.consumed {
            ring.lines[position.index()].header.fetch_or(WITHDRAWN, Ordering::Release);
            fence(Ordering::Release);
        }
    }

    /// Whether [`refresh`](Self::refresh) would learn anything.
    pub fn has_news(&self, ring: &Ring) -> bool {
        ring.receipt.consumed.load(Ordering::Relaxed) != self.consumed.0
    }

    /// Learns how far the reader has come, and reports each record that it refused on the way.
    #[inline]
    pub fn refresh(
        &mut self,
        ring: &Ring,
        mut on_refusal: impl FnMut(Position, u8),
    ) -> Result<(), Corrupt> {
        let consumed = Position(ring.receipt.consumed.load(Ordering::Acquire));
        if consumed < self.consumed || consumed > self.next {
            return Err(Corrupt);
        }
        if ring.receipt.refused.load(Ordering::Relaxed) != self.refused {
            for position in (self.consumed.0..consumed.0).map(Position) {
                let entry = ring.refusals[position.index()].load(Ordering::Relaxed);
                if entry >> 8 == position.0 + 1 {
                    self.refused += 1;
                    on_refusal(position, entry as u8);
                }
            }
        }
        self.consumed = consumed;
        Ok(())
    }
}

/// A private copy of one line.
#[derive(Debug)]
pub(super) struct Record {
    pub label: u64,
    pub body: Body,
    pub withdrawn: bool,
}

#[derive(Debug, Default)]
pub(super) struct Reader {
    next: Position,
    /// Of `next`.
    index: usize,
    refused: u64,
}

impl Reader {
    #[inline(always)]
    fn header(&self, ring: &Ring) -> Option<u64> {
        let header = ring.lines[self.index % LINES as usize].header.load(Ordering::Acquire);
        (header & LAP == self.next.lap()).then_some(header)
    }

    #[inline]
    pub fn has_record(&self, ring: &Ring) -> bool {
        self.header(ring).is_some()
    }

    /// The next record, which stays the next until [`advance`](Self::advance).
    #[inline(always)]
    pub fn peek(&self, ring: &Ring) -> Option<Record> {
        let header = self.header(ring)?;
        let line = &ring.lines[self.index % LINES as usize];
        let body = std::array::from_fn(|index| line.body[index].load(Ordering::Relaxed));
        Some(Record { label: header & LABEL, body, withdrawn: header & WITHDRAWN != 0 })
    }

    /// The next record's label, unless it is withdrawn, and where its body lies in shared memory.
    #[inline(always)]
    pub fn glance(&self, ring: &Ring) -> Option<(Option<u64>, *const u8)> {
        let header = self.header(ring)?;
        let body = ring.lines[self.index % LINES as usize].body.as_ptr().cast();
        Some(((header & WITHDRAWN == 0).then_some(header & LABEL), body))
    }

    /// After copying what the next record points to: whether the copy can be trusted.
    #[inline]
    pub fn still_stands(&self, ring: &Ring) -> bool {
        fence(Ordering::Acquire);
        self.header(ring).is_some_and(|header| header & WITHDRAWN == 0)
    }

    /// Tells the writer why the next record was not taken.
    #[cold]
    pub fn refuse(&mut self, ring: &Ring, reason: u8) {
        let entry = (self.next.0 + 1) << 8 | u64::from(reason);
        ring.refusals[self.index % LINES as usize].store(entry, Ordering::Relaxed);
        self.refused += 1;
        ring.receipt.refused.store(self.refused, Ordering::Relaxed);
    }

    #[inline]
    pub fn advance(&mut self) {
        self.next.0 += 1;
        self.index = self.next.index();
    }

    /// Gives the consumed lines back to the writer.
    #[inline]
    pub fn acknowledge(&self, ring: &Ring) {
        ring.receipt.consumed.store(self.next.0, Ordering::Release);
    }

    /// Asks the writer to ring from now on. Returns false, undone, if a record slipped in.
    pub fn go_dormant(&self, ring: &Ring, class: Class) -> bool {
        ring.dormancy.0.store(class.index() as u64 + 1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let idle = !self.has_record(ring);
        if !idle {
            Self::resume_polling(ring);
        }
        idle
    }

    pub fn resume_polling(ring: &Ring) {
        ring.dormancy.0.store(0, Ordering::Relaxed);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn bodies_full_of_valid_headers_are_never_read_as_records() {
        let (ring, mut writer, mut reader) =
            (Ring::default(), Writer::default(), Reader::default());
        for label in 0..3 * LINES {
            writer.write(&ring, label, &[LAP * (label % 2); BODY_WORDS]);
            assert_eq!(reader.peek(&ring).map(|record| record.label), Some(label));
            reader.advance();
            assert!(!reader.has_record(&ring));
            reader.acknowledge(&ring);
            writer.refresh(&ring, |_, _| panic!("nothing was refused")).unwrap();
        }
    }

    #[test]
    fn a_receipt_for_unwritten_records_is_corrupt() {
        let (ring, mut writer) = (Ring::default(), Writer::default());
        writer.write(&ring, 0, &Body::default());
        ring.receipt.consumed.store(2, Ordering::Relaxed);
        assert_eq!(writer.refresh(&ring, |_, _| ()), Err(Corrupt));
    }
}
