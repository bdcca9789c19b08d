//! Polling, and the three ways to wait.

use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use verbline_transport::queue::{self, SendTag};

use super::link::Receipt;
use super::sleeper::Source;
use super::{ConnectionId, Event, Handler, Worker};
use crate::control::mail::PortIndex;
use crate::{PollMode, QpKind};

/// Reading the clock costs several empty polls, so it is read only this often.
const POLLS_PER_CLOCK_READ: u32 = 64;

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
    /// Does whatever can be done without waiting, and passes each event to `handler`, which may
    /// use the worker to send, connect and close. Returns whether anything happened.
    ///
    /// Nothing arrives, and no backlog, close or timeout makes progress, unless the worker is
    /// polled.
    ///
    /// # Panics
    ///
    /// If it is called from within a handler. A panic in `handler` passes through, and aborts the
    /// connection whose message it was handling, or fails just the call whose request it was
    /// handling. The worker remains usable.
    #[inline]
    pub fn poll(&mut self, mut handler: impl FnMut(&mut Self, Event<'_>)) -> bool {
        self.as_reactor(|worker| worker.run_turn(&mut handler))
    }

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
    pub fn arm(&mut self, mut handler: impl FnMut(&mut Self, Event<'_>)) -> bool {
        self.as_reactor(|worker| {
            worker.arm_sources();
            !worker.run_turn(&mut handler) && worker.set_alarm(None)
        })
    }

    #[inline]
    fn as_reactor(&mut self, run: impl FnOnce(&mut Self) -> bool) -> bool {
        assert!(!self.in_handler, "a worker cannot be polled from within its own handler");
        self.in_handler = true;
        let outcome = catch_unwind(AssertUnwindSafe(|| run(self)));
        self.in_handler = false;
        if let Some(panic) = self.panic.take() {
            resume_unwind(panic);
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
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

    #[inline]
    fn run_turn(&mut self, handler: &mut impl Handler) -> bool {
        self.turn += 1;
        let mut progress = self.inbox.mailbox.has_mail();
        if progress {
            self.read_mail();
        }
        if !self.agenda.due.is_empty() {
            self.serve_due();
        }
        for port in (0..self.outlets.ports.len()).map(PortIndex) {
            let home = &mut self.outlets.ports[port.0];
            if home.in_use && home.queue.poll() {
                progress = true;
                self.handle_completions(port, handler);
            }
        }
        self.polls_until_timers -= 1;
        if self.polls_until_timers == 0 {
            self.polls_until_timers = POLLS_PER_CLOCK_READ;
            self.run_timers();
        }
        let agenda = &self.agenda;
        let chores = agenda.due.len() | agenda.writable.len() | agenda.ending.len();
        if chores | self.sweeps.len() | self.device_events.len() != 0 || self.has_news() {
            progress |= self.do_chores(handler);
        }
        // A message sent after the poll is a first one again.
        self.turn += 1;
        progress
    }

    #[inline(always)]
    fn handle_completions(&mut self, port: PortIndex, handler: &mut impl Handler) {
        loop {
            let queue = &mut self.outlets.ports[port.0].queue;
            if let Some(received) = queue.next_received() {
                self.on_received(port, received, handler);
            } else if queue.has_events() {
                self.handle_notices(port, handler);
            } else {
                return;
            }
        }
    }

    /// Whatever the queue has to say besides messages.
    #[inline(never)]
    fn handle_notices(&mut self, port: PortIndex, handler: &mut impl Handler) {
        let mut made_room = false;
        while let Some(event) = self.outlets.ports[port.0].queue.next_notice() {
            match event {
                queue::Event::Received(_) => unreachable!("a notice is never a message"),
                queue::Event::Sent { tag, succeeded } => {
                    made_room = true;
                    self.on_sent(port, tag, succeeded);
                }
                queue::Event::Transferred { .. } => made_room = true,
                queue::Event::QpFailed { qp, cause } => {
                    if let Some(&serial) = self.outlets.ports[port.0].serials.get(&qp) {
                        self.on_qp_failed(serial, &cause);
                    }
                }
                queue::Event::Drained(qp) => {
                    self.on_drained(port, qp);
                    self.report_lost_datagrams(handler);
                }
                queue::Event::BrokeDown(cause) => self.on_broke_down(port, &cause),
            }
            if made_room && !self.agenda.blocked.is_empty() {
                self.unblock();
            }
        }
    }

    #[inline]
    fn on_sent(&mut self, port: PortIndex, tag: SendTag, succeeded: bool) {
        let Receipt { connection: token, messages } = Receipt::of(tag);
        let Some(connection) = self.connections.get_mut(token) else { return };
        let ending = connection.is_ending();
        let mut counts = succeeded;
        // A connection that has fallen back may still have sends on the port that it left.
        if let Some(link) = connection.link.as_mut().filter(|link| link.port == port) {
            link.outstanding -= 1;
            // A shared QP goes on acknowledging after the peer has forgotten the connection.
            counts &= !(ending && link.kind == QpKind::Xrc);
        }
        if counts {
            connection.confirmed += u64::from(messages);
        }
    }

    /// Returns whether the handler had anything to hear.
    #[inline(never)]
    fn do_chores(&mut self, handler: &mut impl Handler) -> bool {
        self.serve_due();
        let mut reported = !(self.agenda.writable.is_empty() && self.device_events.is_empty());
        self.report_device_events(handler);
        reported |= self.has_news();
        self.report_notices(handler);
        // Counted first, since the handler may fill a connection and flush it empty again.
        for _ in 0..self.agenda.writable.len() {
            let Some(token) = self.agenda.writable.pop_front() else { break };
            if self.connections.get(token).is_some_and(|each| each.takes_messages()) {
                handler(self, Event::Writable { connection: ConnectionId(token) });
            }
        }
        if !self.agenda.ending.is_empty() {
            reported |= self.finish_endings(handler);
        }
        if !self.sweeps.is_empty() {
            self.finish_sweeps();
        }
        self.serve_due();
        reported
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
