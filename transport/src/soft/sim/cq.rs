//! A simulated CQ: an engine that its owner and the network take turns to run.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::links::SimLinks;
use super::port::{Port, Sender};
use super::wire::{Frame, Station};
use crate::device::{AddressHandle, Gid, Result, SendRequest, Span, SrqHandle, Status};
use crate::device::{Completion, CompletionQueue, DeviceError, PostError, QpHandle, RecvRequest};
use crate::device::{Target, TransferRequest};
use crate::soft::Engine;
use crate::soft::link::Slot;
use crate::soft::objects::SoftAh;

const ACTION: &str = "post a send";

/// Stands in for an address handle whose source GID has moved.
static NOWHERE: SoftAh = SoftAh(Gid([0; 16]));

pub(super) struct Core {
    pub engine: Engine<SimLinks>,
    /// The CQ has stopped for good, and only an async event says so.
    pub halted: bool,
    overrun: bool,
    /// Each QP's latest inline payloads: as many as it can have outstanding.
    inlined: BTreeMap<Slot, VecDeque<Vec<u8>>>,
}

/// Empty once the CQ is dropped, so that the network cannot write to buffers after that.
pub(super) type SharedCore = Mutex<Option<Core>>;

impl Core {
    /// Does all that is due, and asks to be run when more will be.
    pub fn run(&mut self, frame: Option<Frame>) {
        let port = Arc::clone(&self.engine.links().port);
        if self.halted || self.overrun || port.is_dead() {
            return;
        }
        self.engine.links().arrived = frame;
        if self.engine.poll(&mut []).is_err() {
            self.overrun = true;
            port.count(|counters| counters.cq_overruns += 1);
        }
        let retry = self.engine.retry_due();
        let links = self.engine.links();
        let mut wire = port.world.wire.lock();
        let due = links.next_due().into_iter().chain(retry.map(|wait| wire.now + wait)).min();
        wire.set_alarm(links.station, due);
    }

    /// Returns the QP's depth, or `None` if what is posted to it vanishes.
    fn prepare_post(&mut self, slot: Slot) -> Result<Option<u32>> {
        let queue = self.engine.send_queue(slot);
        let queue =
            queue.ok_or_else(|| DeviceError::invalid(ACTION, "the QP is not of this CQ"))?;
        let links = self.engine.links();
        links.port.permit(ACTION)?;
        links.retries.insert(slot, queue.retries);
        let vanishes = self.halted || (queue.failed && links.port.profile.loses_markers);
        Ok((!vanishes).then_some(queue.depth))
    }

    /// # Safety
    ///
    /// As for [`CompletionQueue::post_send`].
    unsafe fn post_one(&mut self, qp: QpHandle, mut request: SendRequest) -> Result<()> {
        let slot = Slot(qp.0 as u16);
        let Some(depth) = self.prepare_post(slot)? else { return Ok(()) };
        if let Target::Datagram { ah, .. } = &mut request.target
            && self.engine.links().port.has_lost_source(Sender::Handle(ah.0))
        {
            *ah = NOWHERE.handle();
        }
        let mut copy = None;
        if std::mem::take(&mut request.inline) {
            let Span { start, len, .. } = request.span;
            if len > self.engine.links().port.profile.max_inline {
                return Err(DeviceError::exhausted(ACTION, "it is too long to be inline"));
            }
            // SAFETY: the caller says that the span is readable during the call.
            let bytes = unsafe { std::slice::from_raw_parts(start, len as usize) };
            request.span.start = copy.insert(bytes.to_vec()).as_mut_ptr();
        }
        // SAFETY: the caller vouches for all but the copy, which is kept until a whole queue's
        // worth of later sends have been accepted, and so until it has been retired.
        unsafe { self.engine.post_send(qp, &[request]) }.map_err(|error| error.cause)?;
        let kept = self.inlined.entry(slot).or_default();
        kept.extend(copy);
        kept.drain(..kept.len().saturating_sub(depth as usize));
        Ok(())
    }
}

pub(crate) struct SimCq {
    core: Arc<SharedCore>,
    port: Arc<Port>,
    station: Station,
}

impl SimCq {
    pub(super) fn new(mut engine: Engine<SimLinks>) -> Self {
        let (port, station) = (Arc::clone(&engine.links().port), engine.links().station);
        let core = Core { engine, halted: false, overrun: false, inlined: BTreeMap::new() };
        let core = Arc::new(Mutex::new(Some(core)));
        port.world.cores.lock().insert(station, Arc::clone(&core));
        Self { core, port, station }
    }

    fn with_core<T>(&self, action: impl FnOnce(&mut Core) -> T) -> T {
        action(self.core.lock().as_mut().expect("the core lives until the CQ is dropped"))
    }

    fn post_receives(
        &self,
        post: impl FnOnce(&mut Engine<SimLinks>) -> Result<(), PostError>,
    ) -> Result<(), PostError> {
        self.port.permit("post a receive").map_err(|cause| PostError { posted: 0, cause })?;
        self.with_core(|core| post(&mut core.engine))
    }
}

impl CompletionQueue for SimCq {
    unsafe fn post_send(&mut self, qp: QpHandle, list: &[SendRequest]) -> Result<(), PostError> {
        self.with_core(|core| {
            let outcome = list.iter().enumerate().try_for_each(|(posted, &request)| {
                // SAFETY: the caller's promise is the one that this needs.
                unsafe { core.post_one(qp, request) }.map_err(|cause| PostError { posted, cause })
            });
            core.run(None);
            outcome
        })
    }

    unsafe fn post_transfer(&mut self, qp: QpHandle, request: &TransferRequest<'_>) -> Result<()> {
        self.with_core(|core| {
            if core.prepare_post(Slot(qp.0 as u16))?.is_some() {
                // SAFETY: the caller's promise is the one that the engine needs.
                unsafe { core.engine.post_transfer(qp, request) }?;
                core.run(None);
            }
            Ok(())
        })
    }

    unsafe fn post_recv(&mut self, qp: QpHandle, list: &[RecvRequest]) -> Result<(), PostError> {
        // SAFETY: the caller's promise is the one that the engine needs.
        self.post_receives(|engine| unsafe { engine.post_recv(qp, list) })
    }

    unsafe fn post_srq_recv(
        &mut self,
        srq: SrqHandle,
        list: &[RecvRequest],
    ) -> Result<(), PostError> {
        // SAFETY: the caller's promise is the one that the engine needs.
        self.post_receives(|engine| unsafe { engine.post_srq_recv(srq, list) })
    }

    fn poll(&mut self, out: &mut [Completion]) -> Result<usize> {
        let count = self.with_core(|core| {
            if core.halted || self.port.is_dead() || !core.engine.has_completions() {
                return Ok(0);
            }
            core.engine.poll(out)
        })?;
        for completion in &mut out[..count] {
            let is_send = completion.source_qp.get() == 0;
            if is_send || completion.status != Status::SUCCESS {
                self.port.garbage().spoil(completion);
            }
        }
        Ok(count)
    }

    fn arm(&mut self) -> Result<()> {
        Ok(())
    }

    fn prepare_sleep(&mut self) -> Option<Duration> {
        let ready = self.with_core(|core| !core.halted && core.engine.has_completions());
        (ready && !self.port.is_dead()).then_some(Duration::ZERO)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn take_notifications(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Drop for SimCq {
    fn drop(&mut self) {
        self.port.world.cores.lock().remove(&self.station);
        self.port.world.wire.lock().set_alarm(self.station, None);
        self.core.lock().take();
    }
}
