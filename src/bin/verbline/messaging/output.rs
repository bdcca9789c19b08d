//! Stdout, written by a thread of its own, so that a slow reader holds up neither the worker nor a
//! signal.
//!
//! Two buffers take turns: one fills while the other is written. So a lone line leaves at once, and
//! a flood leaves in large writes.

use std::io::{self, PipeReader, Read, Stdout, Write};
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Instant;

use rustix::event::PollFlags;
use rustix::io::Errno;

use super::endpoint::{Watch, await_any, readable};
use super::stop::Stop;
use crate::failure::{Failure, Result};
use crate::stdout::write_all;

pub struct Output {
    pub pending: Vec<u8>,
    /// `None` while the thread has it.
    spare: Option<Vec<u8>>,
    to_write: Sender<Vec<u8>>,
    written: Receiver<Result<Vec<u8>, Errno>>,
    /// Has a byte for each buffer in `written`.
    bell: PipeReader,
    stdout: Stdout,
    closed: bool,
}

impl Output {
    pub fn start() -> Result<Self> {
        let cannot = |error| Failure::os("start writing to stdout", error);
        let (bell, mut ringer) = io::pipe().map_err(cannot)?;
        let (to_write, buffers) = mpsc::channel::<Vec<u8>>();
        let (give_back, written) = mpsc::channel();
        let writer = move || {
            for buffer in buffers {
                let outcome = write_all(&buffer).map(|()| buffer);
                if give_back.send(outcome).is_err() || ringer.write_all(&[0]).is_err() {
                    return;
                }
            }
        };
        thread::Builder::new().name("stdout".into()).spawn(writer).map_err(cannot)?;
        let (pending, spare, stdout) = (Vec::new(), Some(Vec::new()), io::stdout());
        Ok(Self { pending, spare, to_write, written, bell, stdout, closed: false })
    }

    /// Whether the reader has gone, having all that it wants.
    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// The end of a write, and the reader's leaving, which no write may come to show.
    pub fn watches(&self) -> [Watch<'_>; 2] {
        [readable(self.bell.as_fd()), Some((self.stdout.as_fd(), PollFlags::empty()))]
    }

    /// Acts on the [`watches`](Self::watches) that are ready, and starts the next write if it can.
    pub fn advance(&mut self, [written, deserted]: [bool; 2]) -> Result<()> {
        self.closed |= deserted;
        if written {
            self.bell.read_exact(&mut [0]).expect("the thread lasts as long as its channels");
            match self.written.recv().expect("a buffer comes before its bell") {
                Ok(buffer) => self.spare = Some(buffer),
                Err(Errno::PIPE | Errno::CONNRESET) => self.closed = true,
                Err(error) => {
                    let remedy = "check where it is redirected";
                    return Err(Failure::new(format!("cannot write to stdout: {error}; {remedy}")));
                }
            }
        }
        if let Some(mut spare) = self.spare.take_if(|_| !self.pending.is_empty()) {
            spare.clear();
            let full = std::mem::replace(&mut self.pending, spare);
            self.to_write.send(full).expect("the thread lasts as long as its channels");
        }
        Ok(())
    }

    /// Waits until all is written or the reader has gone. Returns false if the grace after a signal
    /// runs out first.
    pub fn finish(mut self, stop: &mut Stop) -> Result<bool> {
        self.advance([false; 2])?;
        while self.spare.is_none() && !self.closed {
            let left = stop.deadline().map(|end| end.saturating_duration_since(Instant::now()));
            let [bell, stdout] = self.watches();
            let [written, deserted, _] =
                await_any([bell, stdout, stop.alarm().and_then(readable)], left)?;
            if !written && left.is_some_and(|left| left.is_zero()) {
                return Ok(false);
            }
            self.advance([written, deserted])?;
        }
        Ok(true)
    }
}
