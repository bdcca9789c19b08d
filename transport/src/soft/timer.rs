//! A timer in a port's epoll set.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use rustix::time::{timerfd_create, timerfd_settime};

#[derive(Debug)]
pub(super) struct Timer(OwnedFd);

impl Timer {
    pub fn new(epoll: &OwnedFd, key: u64) -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
        epoll::add(epoll, &timer, EventData::new_u64(key), EventFlags::IN)?;
        Ok(Self(timer))
    }

    /// Makes it quiet until `wait` has passed, or for good.
    pub fn set(&self, wait: Option<Duration>) {
        // Zero disarms it.
        let wait = wait.map_or(Duration::ZERO, |wait| wait.max(Duration::from_nanos(1)));
        let it_value = Timespec::try_from(wait).unwrap_or_default();
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        let _ = timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once);
    }
}
