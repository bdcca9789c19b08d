//! SIGINT and SIGTERM, as a request to stop that can be both tested and waited for.

use std::io::{self, PipeReader};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{process, thread};

use rustix::event::{PollFd, PollFlags, poll};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::failure::{Failure, Result};

/// How long peers and the reader of stdout have to take what is left, once a command must end.
pub const GRACE: Duration = Duration::from_secs(1);
/// A command that is still there so long after a signal is stuck, as in a write to a full stderr.
const LAST_RESORT: Duration = Duration::from_secs(5);

pub struct Stop {
    requested: Arc<AtomicBool>,
    /// Never read, so it stays readable.
    alarm: PipeReader,
    deadline: Option<Instant>,
}

impl Stop {
    pub fn on_signals() -> Result<Self> {
        Self::install().map_err(|error| Failure::os("handle signals", error))
    }

    fn install() -> io::Result<Self> {
        let requested = Arc::default();
        let (alarm, ringer) = io::pipe()?;
        for signal in [SIGINT, SIGTERM] {
            // Actions run in this order, so whoever is woken finds the flag set.
            signal_hook::flag::register(signal, Arc::clone(&requested))?;
            signal_hook::low_level::pipe::register(signal, ringer.try_clone()?)?;
        }
        let watched = alarm.try_clone()?;
        thread::Builder::new().name("last-resort".into()).spawn(move || {
            while poll(&mut [PollFd::new(&watched, PollFlags::IN)], None).is_err() {}
            thread::sleep(LAST_RESORT);
            process::exit(1);
        })?;
        Ok(Self { requested, alarm, deadline: None })
    }

    pub fn is_requested(&self) -> bool {
        self.requested.load(Ordering::Acquire)
    }

    /// When the grace ends, if a stop has been requested. It starts at the first such answer.
    pub fn deadline(&mut self) -> Option<Instant> {
        self.is_requested().then(|| *self.deadline.get_or_insert_with(|| Instant::now() + GRACE))
    }

    /// Readable from the request on. `None` once the grace has started, so that waits sleep again.
    pub fn alarm(&self) -> Option<BorrowedFd<'_>> {
        self.deadline.is_none().then(|| self.alarm.as_fd())
    }
}
