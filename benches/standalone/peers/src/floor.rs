//! What the machine allows between two cores, with no library in the way.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::event::EventfdFlags;

use crate::{End, Plan, Result};

const LINES: usize = 256;

/// Processors fetch cache lines in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Line(AtomicU64);

/// Each message has another line of a ring.
struct Spinning<'a> {
    outgoing: &'a [Line; LINES],
    incoming: &'a [Line; LINES],
}

impl End for Spinning<'_> {
    fn send(&mut self, number: u64) -> Result<()> {
        self.outgoing[place(number)].0.store(number, Ordering::Release);
        Ok(())
    }

    // No pause, which would add to the time.
    fn receive(&mut self, number: u64) -> Result<()> {
        let line = &self.incoming[place(number)];
        while line.0.load(Ordering::Acquire) != number {}
        Ok(())
    }
}

/// Scattered, so that no prefetcher moves a line before its time.
fn place(number: u64) -> usize {
    let turn = number as usize % LINES;
    turn * (turn + 1) / 2 * 73 % LINES
}

pub fn cache_line(plan: Plan) -> Result<f64> {
    let rings = [(); 2].map(|()| std::array::from_fn(|_| Line::default()));
    plan.one_way_nanos(|side| Ok(Spinning { outgoing: &rings[side], incoming: &rings[1 - side] }))
}

/// It sleeps in `read` itself, where a reactor needs a call to wait and another to read.
struct Sleeping<'a> {
    outgoing: &'a OwnedFd,
    incoming: &'a OwnedFd,
}

impl End for Sleeping<'_> {
    fn send(&mut self, number: u64) -> Result<()> {
        Ok(rustix::io::write(self.outgoing, &number.to_ne_bytes()).map(drop)?)
    }

    fn receive(&mut self, _: u64) -> Result<()> {
        Ok(rustix::io::read(self.incoming, &mut [0; 8]).map(drop)?)
    }
}

pub fn eventfd(plan: Plan) -> Result<f64> {
    let open = || rustix::event::eventfd(0, EventfdFlags::CLOEXEC);
    let files = [open()?, open()?];
    plan.one_way_nanos(|side| Ok(Sleeping { outgoing: &files[side], incoming: &files[1 - side] }))
}
