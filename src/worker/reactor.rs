//! One turn of the poll loop.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use verbline_transport::device::Status;
use verbline_transport::queue::{self, SendTag};
use verbline_transport::rarely;

use super::connection::Connections;
use super::packet::Receipt;
use super::regions::PieceTag;
use super::{ConnectionId, Event, Handler, Worker};
use crate::QpKind;
use crate::control::mail::PortIndex;

/// Reading the clock costs several empty polls, so it is read only this often.
pub(super) const POLLS_PER_CLOCK_READ: u32 = 64;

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

    #[inline]
    pub(super) fn as_reactor(&mut self, run: impl FnOnce(&mut Self) -> bool) -> bool {
        assert!(!self.in_handler, "a worker cannot be polled from within its own handler");
        self.in_handler = true;
        let outcome = catch_unwind(AssertUnwindSafe(|| run(self)));
        self.in_handler = false;
        if rarely(self.panic.is_some())
            && let Some(panic) = self.panic.take()
        {
            resume_unwind(panic);
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    #[inline]
    pub(super) fn run_turn(&mut self, handler: &mut impl Handler) -> bool {
        if cfg!(debug_assertions) {
            self.run_turn_compiled_once(handler)
        } else {
            self.run_turn_inlined(handler)
        }
    }

    /// A copy of the receive path for each closure is what makes an optimized build fast, but it
    /// would make a debug build slow to compile.
    #[inline(never)]
    fn run_turn_compiled_once(&mut self, mut handler: &mut dyn Handler) -> bool {
        self.run_turn_inlined(&mut handler)
    }

    #[inline]
    fn run_turn_inlined(&mut self, handler: &mut impl Handler) -> bool {
        self.turn += 1;
        let mut progress = self.inbox.mailbox.has_mail();
        if rarely(progress) {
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
        if rarely(self.polls_until_timers == 0) {
            self.polls_until_timers = POLLS_PER_CLOCK_READ;
            self.run_timers();
        }
        let agenda = &self.agenda;
        let chores = agenda.due.len() | agenda.writable.len() | agenda.ending.len();
        if chores | self.sweeps.len() | self.recovery.events.len() != 0 || self.has_news() {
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
            } else if !queue.has_events() {
                return;
            } else if !self.handle_sent(port) {
                std::hint::cold_path();
                self.handle_notices(port, handler);
            }
        }
    }

    /// Returns whether the next event was a send's success.
    #[inline(never)]
    fn handle_sent(&mut self, port: PortIndex) -> bool {
        let queue = &mut self.outlets.ports[port.0].queue;
        let mut any = false;
        while let Some(tag) = queue.next_sent() {
            any = true;
            on_sent(&mut self.connections, tag, true);
        }
        if any && rarely(!self.agenda.blocked.is_empty()) {
            self.unblock_on(port);
        }
        any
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
                    on_sent(&mut self.connections, tag, succeeded);
                }
                queue::Event::Transferred { tag, status, sink } => {
                    made_room = true;
                    drop(sink);
                    match PieceTag::of(tag) {
                        Some(tag) => self.on_piece_transferred(tag, status == Status::SUCCESS),
                        None => self.on_read(tag, status == Status::SUCCESS),
                    }
                }
                queue::Event::QpFailed { qp, cause } => {
                    if let Some(&serial) = self.outlets.ports[port.0].serials.get(&qp) {
                        self.on_qp_failed(serial, &cause);
                    }
                }
                queue::Event::Drained(qp) => {
                    self.on_drained(port, qp);
                    self.report_lost_datagrams(handler);
                    self.dismantle_failed_queues();
                }
                queue::Event::BrokeDown(cause) => {
                    self.on_broke_down(port, &cause);
                    self.dismantle_failed_queues();
                }
            }
            if made_room && !self.agenda.blocked.is_empty() {
                self.unblock();
            }
        }
    }

    /// Returns whether the handler had anything to hear.
    #[inline(never)]
    fn do_chores(&mut self, handler: &mut impl Handler) -> bool {
        self.serve_due();
        let mut reported = !(self.agenda.writable.is_empty() && self.recovery.events.is_empty());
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
            self.dismantle_failed_queues();
        }
        if !self.sweeps.is_empty() {
            self.finish_sweeps();
        }
        self.serve_due();
        reported
    }
}

#[inline(always)]
fn on_sent(connections: &mut Connections, tag: SendTag, succeeded: bool) {
    let Receipt { connection: token, messages } = Receipt::of(tag);
    let Some(connection) = connections.get_mut(token) else { return };
    let ending = connection.is_ending();
    let mut counts = succeeded;
    if let Some(link) = &mut connection.link {
        link.outstanding -= 1;
        // A shared QP goes on acknowledging after the peer has forgotten the connection.
        counts &= !(rarely(ending) && link.kind == QpKind::Xrc);
    }
    if counts {
        connection.confirmed += u64::from(messages);
    }
}
