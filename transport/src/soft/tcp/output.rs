//! The bytes that a stream has yet to write.
//!
//! Long payloads are lent, and go to the kernel from where they lie. What the kernel does not take
//! at the next write is copied, so no loan outlasts that write.

use std::io::{self, IoSlice};
use std::net::TcpStream;

use rustix::io::Errno;
use rustix::net::{self, SendAncillaryBuffer, SendFlags};

use crate::device::Span;

/// Copying less than this is cheaper than another entry in the kernel's gather list.
const LEAST_LOAN_LEN: usize = 1024;
const MAX_LOANS: usize = 32;
/// What a burst has needed beyond this is freed once it is written.
const KEPT_CAPACITY: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Output {
    bytes: Vec<u8>,
    written: usize,
    /// Each with the place in `bytes` that it comes before.
    loans: Vec<(usize, Span)>,
}

impl Output {
    /// Not counting loans.
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len() - self.written
    }

    #[inline]
    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    /// # Safety
    ///
    /// The payload must stay readable and unchanged until the next [`write`](Self::write) or
    /// [`clear`](Self::clear).
    #[inline]
    pub unsafe fn lend(&mut self, payload: Span) {
        if payload.len as usize >= LEAST_LOAN_LEN && self.loans.len() < MAX_LOANS {
            self.loans.push((self.bytes.len(), payload));
        } else {
            // SAFETY: the caller says that it is readable.
            self.push(unsafe { std::slice::from_raw_parts(payload.start, payload.len as usize) });
        }
    }

    pub fn clear(&mut self) {
        self.loans.clear();
        self.bytes.clear();
        self.bytes.shrink_to(KEPT_CAPACITY);
        self.written = 0;
    }

    /// Writes what one system call takes, and returns how much that was.
    #[inline]
    pub fn write(&mut self, socket: &TcpStream) -> io::Result<usize> {
        if !self.loans.is_empty() {
            return self.write_with_loans(socket);
        }
        let taken =
            unless_full(net::send(socket, &self.bytes[self.written..], SendFlags::NOSIGNAL))?;
        self.advance(taken);
        Ok(taken)
    }

    fn write_with_loans(&mut self, socket: &TcpStream) -> io::Result<usize> {
        let mut pieces = [IoSlice::new(&[]); 2 * MAX_LOANS + 1];
        let mut from = self.written;
        for (pair, &(place, Span { start, len, .. })) in pieces.chunks_mut(2).zip(&self.loans) {
            pair[0] = IoSlice::new(&self.bytes[from..place]);
            // SAFETY: whoever lent it keeps it readable and unchanged until this call ends.
            pair[1] = IoSlice::new(unsafe { std::slice::from_raw_parts(start, len as usize) });
            from = place;
        }
        let last = 2 * self.loans.len();
        pieces[last] = IoSlice::new(&self.bytes[from..]);
        let mut pieces = &mut pieces[..=last];
        let outcome =
            net::sendmsg(socket, pieces, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL);
        let taken = unless_full(outcome).inspect_err(|_| self.loans.clear())?;
        // The first piece stays where it is, since it may be a long backlog.
        let from_first = taken.min(pieces[0].len());
        pieces = &mut pieces[1..];
        IoSlice::advance_slices(&mut pieces, taken - from_first);
        let mut rest = Vec::with_capacity(pieces.iter().map(|piece| piece.len()).sum());
        pieces.iter().for_each(|piece| rest.extend_from_slice(piece));
        self.bytes.truncate(self.loans[0].0);
        self.bytes.append(&mut rest);
        self.loans.clear();
        self.advance(from_first);
        Ok(taken)
    }

    #[inline]
    fn advance(&mut self, taken: usize) {
        self.written += taken;
        if self.len() == 0 {
            self.clear();
        } else if self.written > self.len() {
            self.bytes.drain(..std::mem::take(&mut self.written));
        }
    }
}

#[inline]
fn unless_full(outcome: Result<usize, Errno>) -> Result<usize, Errno> {
    outcome.or_else(|error| if error == Errno::AGAIN { Ok(0) } else { Err(error) })
}
