//! The three ways to wait: spinning, sleeping, and in the program's own event loop.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use super::reactor::POLLS_PER_CLOCK_READ;
use super::sleeper::Source;
use super::{Event, Handler, Worker};
use crate::PollMode;
use crate::control::mail::PortIndex;

/// Work from other threads that ends a wait.
pub(crate) trait Interrupt {
    fn is_pending(&self) -> bool;

    /// Calls `sleep` unless work is pending, and sees that new work raises the worker's signal.
    fn doze(&self, sleep: impl FnOnce());
}

impl Interrupt for () {
    #[inline(always)]
    fn is_pending(&self) -> bool {
        false
    }

    fn doze(&self, sleep: impl FnOnce()) {
        sleep();
    }
}

impl Worker {
    /// Polls until something happens, and returns false if `timeout` passes first. In between it
    /// spins or sleeps, as its [`PollMode`] says.
    ///
    /// What happened may be internal, so that `handler` is not called. Call it in a loop.
    ///
    /// # Panics
    ///
    /// As for [`poll`](Self::poll).
    #[inline]
    pub fn wait(
        &mut self,
        timeout: Option<Duration>,
        handler: impl FnMut(&mut Self, Event<'_>),
    ) -> bool {
        self.wait_unless(&(), timeout, handler)
    }

    #[inline]
    pub(crate) fn wait_unless(
        &mut self,
        interrupt: &impl Interrupt,
        timeout: Option<Duration>,
        mut handler: impl FnMut(&mut Self, Event<'_>),
    ) -> bool {
        self.as_reactor(|worker| {
            let mut limit = Limit { timeout, start: None };
            worker.spin(interrupt, &mut limit, &mut handler)
                || worker.sleep(interrupt, &mut limit, &mut handler)
        })
    }

    /// Prepares for the caller's own event loop to sleep on the worker's
    /// [descriptor](#impl-AsFd-for-Worker). It polls once more, as sleeping safely requires.
    ///
    /// If it returns true, the descriptor will become readable when the worker next needs polling,
    /// timers included. If false, there is work: poll, and arm again. Arm again after any other
    /// use of the worker, too.
    ///
    /// # Panics
    ///
    /// As for [`poll`](Self::poll).
    #[must_use = "sleeping after false may miss a wake-up"]
    pub fn arm(&mut self, handler: impl FnMut(&mut Self, Event<'_>)) -> bool {
        self.arm_until(None, handler)
    }

    pub(crate) fn arm_until(
        &mut self,
        deadline: Option<Instant>,
        mut handler: impl FnMut(&mut Self, Event<'_>),
    ) -> bool {
        self.as_reactor(|worker| {
            worker.arm_sources();
            !worker.run_turn(&mut handler) && worker.set_alarm(deadline)
        })
    }

    /// Returns whether anything happened.
    #[inline]
    fn spin(
        &mut self,
        interrupt: &impl Interrupt,
        limit: &mut Limit,
        handler: &mut impl Handler,
    ) -> bool {
        let mode = self.settings.poll_mode;
        let mut polls = 0u32;
        loop {
            if self.run_turn(handler) || interrupt.is_pending() {
                // Work that was there at once says nothing about whether spinning pays.
                if polls > 0 {
                    self.spin_budget.paid_off();
                }
                return true;
            }
            polls = polls.wrapping_add(1);
            if mode == PollMode::Event || limit.timeout == Some(Duration::ZERO) {
                return false;
            }
            if polls.is_multiple_of(POLLS_PER_CLOCK_READ) {
                let spun = limit.elapsed(self.now_for_waiting());
                if limit.timeout.is_some_and(|timeout| spun >= timeout) {
                    return false;
                }
                if mode == PollMode::Adaptive && spun >= self.spin_budget.get() {
                    self.spin_budget.ran_out();
                    return false;
                }
            }
        }
    }

    /// Returns whether anything happened.
    fn sleep(
        &mut self,
        interrupt: &impl Interrupt,
        limit: &mut Limit,
        handler: &mut impl Handler,
    ) -> bool {
        loop {
            let mut deadline = None;
            if let Some(timeout) = limit.timeout {
                let now = self.outlets.environment.now();
                let left = timeout.saturating_sub(limit.elapsed(now));
                if left.is_zero() {
                    return false;
                }
                deadline = now.checked_add(left);
            }
            self.arm_sources();
            if self.run_turn(handler) {
                return true;
            }
            if self.set_alarm(deadline) {
                interrupt.doze(|| self.sleeper.sleep());
            }
            if interrupt.is_pending() || self.run_turn(handler) {
                return true;
            }
        }
    }

    /// Clears old notifications and asks for new ones. A poll must follow, because a CQ
    /// announces only what is added after it was armed.
    fn arm_sources(&mut self) {
        let ready = self.sleeper.take_ready();
        if ready.has(Source::Mail) {
            self.inbox.signal.clear();
        }
        self.send_delayed_acks();
        for (index, port) in self.outlets.ports.iter_mut().enumerate() {
            if ready.has(Source::Port(PortIndex(index))) {
                port.queue.take_notifications();
            }
            if port.in_use {
                port.queue.arm();
            }
        }
    }

    /// The last step before sleeping. Returns false if the worker must be polled at once.
    fn set_alarm(&mut self, also_by: Option<Instant>) -> bool {
        let now = self.now_for_waiting();
        let deadline = [self.next_deadline(now), also_by].into_iter().flatten().min();
        match deadline {
            Some(deadline) if deadline <= now => return false,
            Some(deadline) => self.sleeper.wake_by(deadline, now),
            None => {}
        }
        true
    }

    /// When the worker must next be polled even if no notification or mail comes. That poll will
    /// look at the clock.
    fn next_deadline(&mut self, now: Instant) -> Option<Instant> {
        self.time_lone_call();
        self.polls_until_timers = 1;
        if !(self.agenda.due.is_empty()
            && self.agenda.writable.is_empty()
            && !self.has_news()
            && self.sweeps.is_empty())
            || self.endings_need_polling()
        {
            return Some(now);
        }
        let ports = self.outlets.ports.iter_mut().filter(|port| port.in_use);
        let retries = ports.filter_map(|port| Some(now + port.queue.prepare_sleep()?));
        retries.chain(self.agenda.next_timer).min()
    }

    /// When a simulation must next poll it, if no packet or mail comes first.
    #[cfg(feature = "sim")]
    pub(crate) fn next_poll(&mut self, now: Instant) -> Option<Instant> {
        let deadline = self.next_deadline(now);
        if self.inbox.mailbox.has_mail() { Some(now) } else { deadline }
    }

    /// The time, for a wait, which would never end on a clock that only its caller can move.
    fn now_for_waiting(&self) -> Instant {
        assert!(self.node.thread.is_some(), "a simulated worker cannot wait; step its simulation");
        self.outlets.environment.now()
    }
}

/// What it takes to wait as a task, which spins by yielding.
#[cfg(feature = "tokio")]
impl Worker {
    /// How long to spin before sleeping.
    pub(crate) fn spin_limit(&self) -> Duration {
        match self.settings.poll_mode {
            PollMode::Adaptive => self.spin_budget.get(),
            PollMode::Busy => Duration::MAX,
            PollMode::Event => Duration::ZERO,
        }
    }

    pub(crate) fn end_spin(&mut self, paid_off: bool) {
        if paid_off { self.spin_budget.paid_off() } else { self.spin_budget.ran_out() }
    }

    pub(crate) fn run_timers_at_next_poll(&mut self) {
        self.polls_until_timers = 1;
    }

    pub(crate) fn descriptor_is_readable(&self) -> bool {
        self.sleeper.is_ready()
    }
}

/// Readable when the worker needs polling, once it has been [armed](Worker::arm).
impl AsFd for Worker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.sleeper.as_fd()
    }
}

/// A wait's timeout. It starts at the first reading of the clock, so a short wait takes none.
struct Limit {
    timeout: Option<Duration>,
    start: Option<Instant>,
}

impl Limit {
    fn elapsed(&mut self, now: Instant) -> Duration {
        now - *self.start.get_or_insert(now)
    }
}

#[cfg(test)]
mod tests;
