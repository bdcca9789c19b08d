//! Send queues.
//!
//! The engine signals every send, and they leave the queue here in the order posted. That keeps
//! the order when a request fails before it reaches the engine, or travels on a side QP.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbline_transport::device::*;
use verbline_transport::verbs::abi::*;

use super::cq::Entry;
use super::memory::{gather_unchecked, total_len};
use super::{Adapter, Id, MAX_MESSAGE, State};

const ACTION: &str = "post a send";
/// An engine `wr_id` holds the QP's id below this many bits of the send's position.
const POSITION_MASK: u64 = (1 << 31) - 1;

/// Where the program wants a send to go.
#[derive(Clone, Copy)]
pub enum Destination {
    Connected,
    Srq(SrqNumber),
    Datagram { ah: Id, qp: QpNumber, qkey: QKey },
}

pub struct Request<'a> {
    pub wr_id: u64,
    pub list: &'a [ibv_sge],
    pub destination: Destination,
    pub signalled: bool,
    pub inline: bool,
    pub fenced: bool,
    /// `None` for a send.
    pub transfer: Option<(Direction, Remote)>,
}

impl Request<'_> {
    fn completion_opcode(&self) -> u32 {
        match self.transfer {
            None => IBV_WC_SEND,
            Some((Direction::Read, _)) => IBV_WC_RDMA_READ,
            Some((Direction::Write, _)) => IBV_WC_RDMA_WRITE,
        }
    }
}

struct Send {
    wr_id: u64,
    signalled: bool,
    opcode: u32,
    /// Where the bytes of a READ go.
    sink: Vec<ibv_sge>,
    posted_at: Instant,
    outcome: Option<Status>,
    // The engine uses these two until it reports the outcome.
    bytes: Vec<u8>,
    ah: Option<Arc<dyn AddressHandle>>,
}

#[derive(Default)]
pub struct SendQueue {
    pending: VecDeque<Send>,
    /// How many sends have left `pending`.
    finished: u64,
    /// How many have given their slot back.
    freed: u64,
    /// Whether one of `pending` failed here, so that nothing after it may be sent.
    stopped: bool,
}

impl SendQueue {
    fn posted(&self) -> u64 {
        self.finished + self.pending.len() as u64
    }

    pub fn free_up_to(&mut self, count: u64) {
        self.freed = self.freed.max(count);
    }

    /// Makes flushes of the failures that are being held back, as ERR does of a send under way.
    pub fn stop_retrying(&mut self) {
        for send in &mut self.pending {
            if send.outcome == Some(Status::RETRY_EXCEEDED) {
                send.outcome = Some(Status::FLUSHED);
            }
        }
    }

    /// When the oldest send may report that nobody answered. The engine knows at once that a peer
    /// is gone, but programs that exit with sends under way rely on hardware taking its retries.
    fn held_until(&self, patience: Duration) -> Option<Instant> {
        let unanswered = |send: &&Send| send.outcome == Some(Status::RETRY_EXCEEDED);
        let due = self.pending.front().filter(unanswered)?.posted_at + patience;
        (Instant::now() < due).then_some(due)
    }

    pub fn discard(&mut self) {
        *self = Self { finished: self.posted(), freed: self.posted(), ..Self::default() };
    }
}

impl Adapter {
    /// # Safety
    ///
    /// The entries of an inline request must be readable.
    pub unsafe fn post_send(&self, id: Id, request: &Request<'_>) -> Result<()> {
        if let Destination::Srq(srq) = request.destination {
            self.find_lane(id, srq)?;
        }
        // SAFETY: the caller's promise.
        self.change(|state| unsafe { state.post_send(id, request) })
    }
}

impl State {
    /// # Safety
    ///
    /// As for [`Adapter::post_send`].
    unsafe fn post_send(&mut self, id: Id, request: &Request<'_>) -> Result<()> {
        let pd = self.admit(id, request)?;
        let qp = &self.qps[&id];
        let opcode = request.completion_opcode();
        let bytes = if qp.sends.stopped {
            Err(Status::FLUSHED)
        } else if total_len(request.list) > MAX_MESSAGE {
            Err(Status::LOCAL_LENGTH)
        } else if opcode == IBV_WC_RDMA_READ {
            let allowed = self.regions.allow(pd, request.list, true);
            allowed.then(|| vec![0; total_len(request.list)]).ok_or(Status::LOCAL_PROTECTION)
        } else if request.inline {
            // SAFETY: the caller's promise.
            Ok(unsafe { gather_unchecked(request.list) })
        } else {
            self.regions.gather(pd, request.list).ok_or(Status::LOCAL_PROTECTION)
        };
        let mut send = Send {
            wr_id: request.wr_id,
            signalled: request.signalled || qp.shape.signal_all,
            opcode,
            sink: if opcode == IBV_WC_RDMA_READ { request.list.to_vec() } else { Vec::new() },
            posted_at: Instant::now(),
            outcome: bytes.as_ref().err().copied(),
            bytes: bytes.unwrap_or_default(),
            ah: None,
        };
        if send.outcome.is_none() {
            self.hand_to_engine(id, request, &mut send)?;
        }
        let sends = &mut self.qp(id).sends;
        sends.stopped |= send.outcome.is_some();
        sends.pending.push_back(send);
        self.finish_sends(id);
        Ok(())
    }

    /// Makes the checks of a provider's post function, with mlx5's codes, and returns the PD.
    fn admit(&self, id: Id, request: &Request<'_>) -> Result<Id> {
        let qp = &self.qps[&id];
        let cap = qp.shape.cap;
        let pd = qp.shape.pd.ok_or_else(|| DeviceError::invalid(ACTION, "the QP cannot send"))?;
        if request.fenced && qp.sends.pending.iter().any(|send| send.opcode == IBV_WC_RDMA_READ) {
            return Err(DeviceError::unsupported(ACTION, "there is no fence; await the READ"));
        }
        let cause = if matches!(qp.engine.state()?, QpState::Reset | QpState::Init | QpState::Rtr) {
            "the QP has not reached RTS"
        } else if qp.sends.posted() - qp.sends.freed >= cap.max_send_wr.into() {
            "the send queue is full; only polling a send's completion frees slots"
        } else if request.list.len() > cap.max_send_sge as usize {
            "it has more SGEs than the QP was made for"
        } else if request.inline && total_len(request.list) > cap.max_inline_data as usize {
            "it has more inline data than the QP was made for"
        } else {
            return Ok(pd);
        };
        Err(DeviceError::exhausted(ACTION, cause))
    }

    fn hand_to_engine(&mut self, id: Id, request: &Request<'_>, send: &mut Send) -> Result<()> {
        let qp = &self.qps[&id];
        let (carrier, target) = match request.destination {
            Destination::Connected => (&qp.engine, Target::Connected),
            Destination::Srq(srq) => {
                let (side_qp, number) = qp.lanes.lane(srq);
                (side_qp.unwrap_or(&qp.engine), Target::Srq(number))
            }
            Destination::Datagram { ah, qp: peer, qkey } => {
                let ah = send.ah.insert(self.address_handles[&ah].clone()).handle();
                (&qp.engine, Target::Datagram { ah, qp: peer, qkey })
            }
        };
        let wr_id = WrId((qp.sends.posted() & POSITION_MASK) << 32 | u64::from(id.0));
        let (start, len) = (send.bytes.as_mut_ptr(), send.bytes.len() as u32);
        let span = Span { start, len, key: LocalKey(0) };
        if let Some((direction, remote)) = request.transfer {
            let request = TransferRequest { wr_id, direction, span, file: None, remote, target };
            // SAFETY: as below. The engine keeps nothing of a request that it refuses.
            return unsafe { self.engine.post_transfer(carrier.handle(), &request) };
        }
        let request = SendRequest { wr_id, span, target, signalled: true, inline: false };
        // SAFETY: the QP is the engine's, and the caller keeps `send`, with the bytes and the
        // address handle, in the send queue until it completes or the QP has been reset.
        unsafe { self.engine.post_send(carrier.handle(), &[request]) }.map_err(|error| error.cause)
    }

    pub(super) fn complete_send(&mut self, completion: &Completion) {
        let (position, id) = (completion.wr_id.0 >> 32, Id(completion.wr_id.0 as u32));
        let Some(qp) = self.qps.get_mut(&id) else { return };
        let index = position.wrapping_sub(qp.sends.finished) & POSITION_MASK;
        if let Some(send) = qp.sends.pending.get_mut(index as usize) {
            let placed = |pd| self.regions.scatter(pd, &send.sink, &send.bytes);
            let lost =
                completion.status == Status::SUCCESS && qp.shape.pd.and_then(placed).is_none();
            send.outcome = Some(if lost { Status::LOCAL_PROTECTION } else { completion.status });
            self.finish_sends(id);
        }
    }

    /// Reports the held failures that are due, and returns how soon the next one is.
    pub(super) fn release_failures(&mut self) -> Option<Duration> {
        let now = Instant::now();
        let due: Vec<_> = self.held_failures.extract_if(|_, due| *due <= now).collect();
        due.into_iter().for_each(|(id, _)| self.finish_sends(id));
        self.held_failures.values().min().map(|due| due.saturating_duration_since(now))
    }

    /// Reports the sends at the head of the queue whose outcome is known.
    pub(super) fn finish_sends(&mut self, id: Id) {
        while let Some(qp) = self.qps.get_mut(&id) {
            if let Some(due) = qp.sends.held_until(qp.patience()) {
                self.held_failures.insert(id, due);
                return;
            }
            let known = qp.sends.pending.pop_front_if(|send| send.outcome.is_some());
            let Some(Send { wr_id, signalled, opcode, outcome: Some(status), .. }) = known else {
                return;
            };
            qp.sends.finished += 1;
            // The engine has dealt with its own QP, but knows nothing of these two cases.
            if status != Status::SUCCESS && (qp.sends.stopped || qp.shape.qp_type != QpType::Ud) {
                qp.force(QpState::Error);
            }
            if let (true, Some(cq)) = (signalled || status != Status::SUCCESS, qp.shape.send_cq) {
                let qp_num = qp.engine.number().get();
                let wc = ibv_wc { wr_id, status: status.0, opcode, qp_num, ..ibv_wc::default() };
                let retires = Some((id, qp.sends.finished));
                self.add_entry(cq, Entry { wc, retires });
            }
        }
    }
}
