//! One CQ of the software device, with every queue that completes on it.

mod completions;
mod lanes;
mod primed;
mod queues;
mod requester;
mod responder;
mod responses;
#[cfg(feature = "sim")]
mod simulated;
mod transfers;

use std::any::Any;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use self::completions::Completions;
use self::lanes::Lanes;
use self::primed::Primed;
use self::queues::{Qp, Srq, Table};
use self::responder::Receiver;
use self::responses::Responses;
use self::transfers::Reads;
use super::device::Home;
use super::link::{Endpoint, Fabric, Links, Slot, Tag, Verdict};
use super::multicast::Groups;
use super::shared::{Command, DeviceState, QpStatus};
use crate::Mailbox;
use crate::device::{Completion, CompletionQueue, CqSpec, DeviceError, PostError, QpAttributes};
use crate::device::{QpHandle, QpNumber, QpState, RecvRequest, Result, SendRequest, SrqHandle};
use crate::device::{Status, TransferRequest};

/// The shorter an empty poll, the sooner it notices an arrival.
const POLLS_PER_CHORES: u32 = 16;

pub(crate) struct Engine<L> {
    links: L,
    queues: Queues,
    /// QPs with sends that no link has taken yet.
    stalled: Vec<Slot>,
    lanes: Lanes,
    reads: Reads,
    primed: Option<Primed>,
    /// A QP whose finished datagrams wait to be reported, and for how many chores they have.
    unreported: Option<(Slot, u32)>,
    verdicts: Vec<(Tag, Verdict)>,
    settle_promptly: bool,
    polls_until_chores: u32,
    _home: Arc<dyn Any + Send + Sync>,
}

/// Everything that an arriving packet can touch.
struct Queues {
    device: Arc<DeviceState>,
    endpoint: Endpoint,
    commands: Arc<Mailbox<Command>>,
    qps: Table<Qp>,
    srqs: Table<Srq>,
    /// A cache of the device's table, which is behind a lock.
    xrc_recv_qps: Table<Arc<QpStatus>>,
    groups: Groups,
    completions: Completions,
    responses: Responses,
    aftermath: Vec<Aftermath>,
}

/// What an arriving packet leaves to be done once its link lets go.
#[derive(Clone, Copy)]
enum Aftermath {
    Broken(Slot),
    ReadEnded(Slot, Status),
    /// A peer's READ or WRITE came.
    Transferred,
}

impl<L: Links> Engine<L> {
    pub(super) fn new<F: Fabric>(links: L, home: &Arc<Home<F>>, spec: &CqSpec) -> Self {
        let device = &home.context.state;
        let queues = Queues {
            device: Arc::clone(device),
            endpoint: home.endpoint,
            commands: Arc::clone(&home.commands),
            qps: Table::default(),
            srqs: Table::default(),
            xrc_recv_qps: Table::default(),
            groups: Groups::default(),
            completions: Completions::new(spec, Arc::clone(device)),
            responses: Responses::default(),
            aftermath: Vec::new(),
        };
        Self {
            links,
            queues,
            stalled: Vec::with_capacity(64),
            lanes: Lanes::default(),
            reads: Reads::default(),
            primed: None,
            unreported: None,
            verdicts: Vec::with_capacity(1024),
            settle_promptly: false,
            polls_until_chores: 1,
            _home: Arc::clone(home) as _,
        }
    }

    #[inline]
    fn obey_commands(&mut self) {
        if self.queues.commands.has_mail() {
            self.carry_out_commands();
        }
    }

    /// All of a poll but receiving.
    #[inline(never)]
    fn do_chores(&mut self) {
        self.links.tend();
        let promptly = std::mem::take(&mut self.settle_promptly);
        self.settle(promptly);
        self.complete_if_due(promptly);
        if L::WAITS_FOR_POLLS && self.lanes.is_time_to_look(promptly) {
            self.free_blocked_lanes();
        }
        if self.reads.any() {
            self.time_out_reads();
        }
        // After all that settles: no wake-up announces room that a link has already seen.
        if !self.stalled.is_empty() {
            self.resume_stalled();
        }
        if self.queues.responses.any_waiting() || !self.queues.aftermath.is_empty() {
            self.handle_aftermath();
        }
        let is_held_up = !self.stalled.is_empty() || self.queues.responses.any_waiting();
        let can_wait = L::WAITS_FOR_POLLS && !L::MAKES_SYSTEM_CALLS && !is_held_up;
        self.polls_until_chores = if can_wait { POLLS_PER_CHORES } else { 1 };
    }

    #[inline(never)]
    fn handle_aftermath(&mut self) {
        if self.queues.responses.any_waiting() {
            self.respond();
        }
        while let Some(aftermath) = self.queues.aftermath.pop() {
            match aftermath {
                Aftermath::Broken(slot) => self.fail(slot),
                Aftermath::ReadEnded(slot, status) => self.finish_read(slot, status),
                Aftermath::Transferred => {}
            }
            // Beside a long copy chores cost nothing, and counting polls would put them off.
            self.expedite();
        }
    }

    #[cold]
    fn carry_out_commands(&mut self) {
        self.primed = None;
        // Sends that were delivered before a QP is failed must not be reported as flushed.
        self.settle(true);
        self.complete_if_due(true);
        for command in self.queues.commands.take() {
            match command {
                Command::CreateQp(slot, new) => {
                    let number = QpNumber::new(self.queues.endpoint.number(slot));
                    self.queues.qps.insert(slot, Qp::new(number, new));
                }
                Command::ModifyQp(slot, attributes) => self.modify(slot, &attributes),
                Command::DestroyQp(slot) => {
                    self.forget_work(slot);
                    self.queues.qps.remove(slot);
                }
                Command::CreateSrq { slot, depth, xrc, context } => {
                    self.queues.srqs.insert(slot, Srq::new(depth, xrc, context));
                }
                Command::ArmSrqLimit(slot, limit) => {
                    if let Some(srq) = self.queues.srqs.get_mut(slot) {
                        srq.limit = limit;
                    }
                }
                Command::DestroySrq(slot) => self.queues.srqs.remove(slot),
                Command::SetGroup(ticket, group) => self.queues.groups.set(ticket, group),
            }
        }
        self.links.note_qps(!self.queues.qps.is_empty());
    }

    fn modify(&mut self, slot: Slot, attributes: &QpAttributes) {
        match attributes.state {
            QpState::Error => return self.fail(slot),
            QpState::Reset => self.forget_work(slot),
            _ => {}
        }
        if let Some(qp) = self.queues.qps.get_mut(slot) {
            qp.apply(attributes);
        }
    }

    /// Destroying or resetting a QP ends its requests without completions.
    fn forget_work(&mut self, slot: Slot) {
        self.links.withdraw(slot);
        self.stalled.retain(|&stalled| stalled != slot);
        self.lanes.forget(slot);
        self.reads.forget(slot);
        self.queues.aftermath.retain(|each| !matches!(*each, Aftermath::Broken(qp) if qp == slot));
        self.queues.completions.disown(slot, QpNumber::new(self.queues.endpoint.number(slot)));
    }
}

impl<L: Links> CompletionQueue for Engine<L> {
    #[inline(always)]
    unsafe fn post_send(&mut self, qp: QpHandle, list: &[SendRequest]) -> Result<(), PostError> {
        self.obey_commands();
        let slot = Slot(qp.0 as u16);
        // SAFETY: the caller's promise is the one that these need.
        unsafe {
            match list {
                [request] if L::WAITS_FOR_POLLS && self.send_primed(slot, request) => Ok(()),
                // A copy, so that a lone request need not be put in memory for the short way.
                &[request] => self.enqueue(slot, &[request]),
                _ => self.enqueue(slot, list),
            }
        }
    }

    unsafe fn post_transfer(&mut self, qp: QpHandle, request: &TransferRequest<'_>) -> Result<()> {
        self.obey_commands();
        // SAFETY: the caller's promise is the one that this needs.
        unsafe { self.enqueue_transfer(Slot(qp.0 as u16), request) }
    }

    unsafe fn post_recv(&mut self, qp: QpHandle, list: &[RecvRequest]) -> Result<(), PostError> {
        self.obey_commands();
        let Some(qp) = self.queues.qps.get_mut(Slot(qp.0 as u16)) else {
            return Err(no_such_queue());
        };
        let outcome = qp.post_receives(list);
        if qp.state == QpState::Error {
            qp.flush_receives(&mut self.queues.completions);
        }
        outcome
    }

    #[inline]
    unsafe fn post_srq_recv(
        &mut self,
        srq: SrqHandle,
        list: &[RecvRequest],
    ) -> Result<(), PostError> {
        self.obey_commands();
        let srq = self.queues.srqs.get_mut(Slot(srq.0 as u16)).ok_or_else(no_such_queue)?;
        srq.post(list)
    }

    #[inline(always)]
    fn poll(&mut self, out: &mut [Completion]) -> Result<usize> {
        self.obey_commands();
        if !L::WAITS_FOR_POLLS {
            let room = out.len().saturating_sub(self.queues.completions.len());
            self.links.receive(room, &mut Receiver::new(&mut self.queues, &mut [], 0));
            self.handle_aftermath();
        }
        self.polls_until_chores -= 1;
        if self.polls_until_chores == 0 {
            self.do_chores();
        }
        let taken = self.queues.completions.take(out, &mut self.queues.qps)?;
        if !L::WAITS_FOR_POLLS {
            return Ok(taken);
        }
        // Last, so that nothing stands between an arrival and its poller.
        let len = out.len();
        let mut receiver = Receiver::new(&mut self.queues, out, taken);
        self.links.receive(len - taken, &mut receiver);
        let filled = receiver.filled;
        if !self.queues.aftermath.is_empty() {
            self.handle_aftermath();
        }
        Ok(filled)
    }

    #[inline]
    fn expedite(&mut self) {
        (self.settle_promptly, self.polls_until_chores) = (true, 1);
    }

    fn posts_are_costly(&self) -> bool {
        L::MAKES_SYSTEM_CALLS
    }

    #[inline(always)]
    fn expect_send(&self) {
        self.links.expect_send();
    }

    fn holds_arrivals(&mut self) -> bool {
        self.links.holds_arrivals()
    }

    fn arm(&mut self) -> Result<()> {
        self.expedite();
        Ok(())
    }

    fn prepare_sleep(&mut self) -> Option<Duration> {
        self.expedite();
        let has_completions = self.queues.completions.len() > 0 || self.unreported.is_some();
        if has_completions || self.queues.commands.has_mail() {
            return Some(Duration::ZERO);
        }
        [self.links.prepare_sleep(), self.next_retry(), self.next_look()]
            .into_iter()
            .flatten()
            .min()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.links.descriptor()
    }

    fn take_notifications(&mut self) -> Result<()> {
        self.links.take_notifications();
        self.expedite();
        Ok(())
    }
}

#[cold]
fn no_such_queue() -> PostError {
    PostError { posted: 0, cause: DeviceError::invalid("post", "the queue is not of this CQ") }
}
