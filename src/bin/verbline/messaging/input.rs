//! Stdin, a chunk at a time, so that the worker and signals get their turn in between.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;

use super::endpoint::{MAX_MESSAGE_LEN, await_any, readable};
use super::stop::Stop;
use crate::failure::{Failure, Result};
use crate::units;

const CHUNK: usize = 64 << 10;
/// Input that goes on for longer without a newline is hardly lines.
const MAX_LINE_LEN: usize = 64 << 20;

/// All of stdin, or `None` if a signal comes first.
pub fn read_all(stop: &Stop) -> Result<Option<Vec<u8>>> {
    let (stdin, mut bytes) = (io::stdin(), Vec::new());
    while !stop.is_requested() {
        let [ready, _] =
            await_any([readable(stdin.as_fd()), stop.alarm().and_then(readable)], None)?;
        if ready && !read_chunk(stdin.as_fd(), &mut bytes)? {
            return Ok(Some(bytes));
        }
        if bytes.len() > MAX_MESSAGE_LEN {
            return Err(too_long("the input", MAX_MESSAGE_LEN, "send it in several calls"));
        }
    }
    Ok(None)
}

/// Splits input at newlines. It holds at most one chunk more than the longest line.
#[derive(Default)]
pub struct Lines {
    buffer: Vec<u8>,
    /// Where the next line begins.
    start: usize,
    /// That line has no newline before this, so a long one is not searched again for each chunk.
    searched: usize,
    taken: u64,
    ended: bool,
}

impl Lines {
    /// Call it when `input` is readable and [`peek`](Self::peek) has nothing.
    pub fn read(&mut self, input: BorrowedFd<'_>) -> Result<()> {
        self.buffer.drain(..self.start);
        self.searched -= std::mem::take(&mut self.start);
        self.ended = !read_chunk(input, &mut self.buffer)?;
        if self.ended && !self.buffer.is_empty() {
            self.buffer.push(b'\n');
        }
        Ok(())
    }

    /// The next line, without its newline, if all of it has been read.
    pub fn peek(&mut self) -> Result<Option<&[u8]>> {
        let newline = memchr::memchr(b'\n', &self.buffer[self.searched..]);
        self.searched = newline.map_or(self.buffer.len(), |offset| self.searched + offset);
        let line = &self.buffer[self.start..self.searched];
        if line.len() > MAX_LINE_LEN {
            return Err(too_long(
                &format!("line {}", self.taken + 1),
                MAX_LINE_LEN,
                "split it into shorter lines",
            ));
        }
        Ok(newline.map(|_| line))
    }

    /// Passes the line that `peek` gave.
    pub fn advance(&mut self) {
        self.searched += 1;
        self.start = self.searched;
        self.taken += 1;
    }

    pub fn is_exhausted(&self) -> bool {
        self.ended && self.start == self.buffer.len()
    }
}

/// Returns false at the end of the input.
fn read_chunk(input: BorrowedFd<'_>, buffer: &mut Vec<u8>) -> Result<bool> {
    let len = buffer.len();
    buffer.resize(len + CHUNK, 0);
    let outcome = rustix::io::read(input, &mut buffer[len..]);
    buffer.truncate(len + outcome.unwrap_or(0));
    match outcome {
        Ok(count) => Ok(count > 0),
        Err(Errno::INTR | Errno::AGAIN) => Ok(true),
        Err(error) => {
            Err(Failure::new(format!("cannot read stdin: {error}; give it a file or a pipe")))
        }
    }
}

fn too_long(what: &str, limit: usize, remedy: &str) -> Failure {
    let limit = units::bytes(limit);
    Failure::new(format!("{what} is longer than {limit}, the most that is taken; {remedy}"))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn lines_do_not_depend_on_how_the_input_is_cut(
            text in prop::collection::vec(prop::sample::select(&b"\n\r\0\xff"[..]), 0..40),
            piece_len in 1..8usize,
        ) {
            let (reader, writer) = io::pipe().unwrap();
            let (mut writer, mut pieces) = (Some(writer), text.chunks(piece_len));
            let (mut lines, mut found) = (Lines::default(), Vec::new());
            while !lines.is_exhausted() {
                match pieces.next() {
                    Some(piece) => writer.as_mut().unwrap().write_all(piece).unwrap(),
                    None => writer = None,
                }
                lines.read(reader.as_fd()).unwrap();
                while let Some(line) = lines.peek().unwrap() {
                    found.push(line.to_vec());
                    lines.advance();
                }
            }
            let expected: Vec<_> = io::BufRead::split(&text[..], b'\n').flatten().collect();
            prop_assert_eq!(found, expected);
        }
    }
}
