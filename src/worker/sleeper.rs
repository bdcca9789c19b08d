//! The one descriptor that a worker sleeps on: its CQs, its mail and its timer.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use rustix::time::{timerfd_create, timerfd_settime};

use crate::Transport;
use crate::control::mail::PortIndex;

const SOURCES: usize = 2 + Transport::ALL.len();

#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    Timer,
    Mail,
    Port(PortIndex),
}

impl Source {
    fn index(self) -> usize {
        match self {
            Self::Timer => 0,
            Self::Mail => 1,
            Self::Port(port) => 2 + port.0,
        }
    }
}

/// Which sources were readable.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Ready([bool; SOURCES]);

impl Ready {
    pub fn has(self, source: Source) -> bool {
        self.0[source.index()]
    }
}

pub(super) struct Sleeper {
    epoll: OwnedFd,
    timer: OwnedFd,
    /// When the timer will fire, or has.
    alarm: Option<Instant>,
    /// What ended the last sleep. It is cleared before the next, off the path of the reply.
    woken_by: Option<Ready>,
}

impl Sleeper {
    pub fn new() -> io::Result<Self> {
        let timer = timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
        )?;
        let sleeper = Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            timer,
            alarm: None,
            woken_by: None,
        };
        sleeper.watch(sleeper.timer.as_fd(), Source::Timer)?;
        Ok(sleeper)
    }

    pub fn watch(&self, descriptor: BorrowedFd<'_>, source: Source) -> io::Result<()> {
        Ok(epoll::add(
            &self.epoll,
            descriptor,
            EventData::new_u64(source.index() as u64),
            EventFlags::IN,
        )?)
    }

    /// For the descriptor of a dead device, which would stay readable.
    pub fn forget(&self, descriptor: Option<BorrowedFd<'_>>) {
        if let Some(descriptor) = descriptor {
            let _ = epoll::delete(&self.epoll, descriptor);
        }
    }

    /// Returns when a source is readable, or a signal has come.
    pub fn sleep(&mut self) {
        self.woken_by = Some(self.wait(None));
    }

    /// Whether a sleep would end at once.
    #[cfg(feature = "tokio")]
    pub fn is_ready(&self) -> bool {
        self.wait(Some(&Timespec::default())).0.contains(&true)
    }

    /// The sources that must be cleared before the next sleep. The timer is cleared here.
    pub fn take_ready(&mut self) -> Ready {
        let ready = self.woken_by.take().unwrap_or_else(|| self.wait(Some(&Timespec::default())));
        if ready.has(Source::Timer) {
            let _ = rustix::io::read(&self.timer, &mut [0; 8]);
            self.alarm = None;
        }
        ready
    }

    fn wait(&self, timeout: Option<&Timespec>) -> Ready {
        let mut space = [MaybeUninit::<epoll::Event>::uninit(); SOURCES];
        let mut ready = Ready::default();
        if let Ok((events, _)) = epoll::wait(&self.epoll, &mut space, timeout) {
            events.iter().for_each(|event| ready.0[{ event.data }.u64() as usize] = true);
        }
        ready
    }

    /// Makes the descriptor readable by `deadline`. An earlier alarm is left as it is, since one
    /// needless wake-up costs less than setting the timer before every sleep.
    pub fn wake_by(&mut self, deadline: Instant, now: Instant) {
        if self.alarm.is_none_or(|alarm| deadline < alarm) {
            // Zero would disarm it.
            let wait = deadline.saturating_duration_since(now).max(Duration::from_nanos(1));
            let it_value =
                Timespec { tv_sec: wait.as_secs() as _, tv_nsec: wait.subsec_nanos().into() };
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            let set = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
            self.alarm = set.ok().map(|_| deadline);
        }
    }
}

impl AsFd for Sleeper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
