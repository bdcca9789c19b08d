//! A CQ with its completion channel, and the data path through it.
//!
//! Posting and polling call the provider directly, as the inline functions of the C header do.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Arc;
use std::time::Duration;

use super::abi::*;
use super::chain::{Chain, post_transfer};
use super::context::Context;
use super::memory::ring_error;
use super::owned::{Outcome, Owned, set_nonblocking, take_event, user_pointer};
use crate::device::TransferRequest;
use crate::device::{Completion, CompletionQueue, CqSpec, DeviceError, Lid, PostError, QpHandle};
use crate::device::{QpNumber, RecvRequest, Result, SendRequest, SrqHandle, Status, Target, WrId};
use crate::{rarely, usually};

/// The most completions taken in one call of the provider.
const POLL_BATCH: usize = 64;

/// The C objects, which every QP and SRQ that completes here keeps alive.
#[derive(Debug)]
pub(super) struct CqObject {
    pub cq: Owned<ibv_cq>,
    channel: Channel,
    pub context: Arc<Context>,
}

/// The completion channel of one CQ, and dropped after it.
#[derive(Debug)]
struct Channel(Owned<ibv_comp_channel>);

impl Drop for Channel {
    fn drop(&mut self) {
        // The CQ of a lost device cannot be destroyed, and would keep this descriptor open for good.
        // SAFETY: the channel is alive, and its one CQ will never be used again.
        unsafe { (*self.0.as_ptr()).refcnt = 0 };
    }
}

impl CqObject {
    pub fn create(context: &Arc<Context>, spec: &CqSpec) -> Result<Self> {
        context.check_size("a CQ", spec.entries, context.info.max_cq_entries)?;
        let failed = |error| ring_error(format!("create a CQ on {}", context.info.name), error);
        let (verbs, device) = (context.verbs(), context.adapter.as_ptr());
        // SAFETY: the context is open, and `Self` drops it after the channel.
        let channel = unsafe {
            Owned::new(|| (verbs.ibv_create_comp_channel)(device), verbs.ibv_destroy_comp_channel)
        }
        .map_err(failed)?;
        let (entries, user) = (spec.entries.max(1).cast_signed(), user_pointer(spec.context));
        let vector = context.next_vector();
        // SAFETY: `Self` drops the channel and the context after the CQ.
        let cq = unsafe {
            let create = || (verbs.ibv_create_cq)(device, entries, user, channel.as_ptr(), vector);
            Owned::new(create, verbs.ibv_destroy_cq)
        }
        .map_err(failed)?;
        let object = Self { cq, channel: Channel(channel), context: context.clone() };
        set_nonblocking(object.descriptor()).map_err(failed)?;
        Ok(object)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open for as long as it lives.
        unsafe { BorrowedFd::borrow_raw((*self.channel.0.as_ptr()).fd) }
    }
}

/// The provider's own entry points.
struct DataPath {
    post_send: Post<ibv_qp, ibv_send_wr>,
    post_recv: Post<ibv_qp, ibv_recv_wr>,
    post_srq_recv: Post<ibv_srq, ibv_recv_wr>,
    poll_cq: PollCq,
    req_notify_cq: ReqNotifyCq,
}

impl DataPath {
    fn find(ops: &ibv_context_ops) -> Option<Self> {
        Some(Self {
            post_send: ops.post_send?,
            post_recv: ops.post_recv?,
            post_srq_recv: ops.post_srq_recv?,
            poll_cq: ops.poll_cq?,
            req_notify_cq: ops.req_notify_cq?,
        })
    }
}

pub(crate) struct VerbsCq {
    provider: DataPath,
    sends: Chain<ibv_send_wr>,
    receives: Chain<ibv_recv_wr>,
    polled: Box<[ibv_wc; POLL_BATCH]>,
    /// Whether a poll failed after it had completions to hand over first.
    failure_pending: bool,
    object: Arc<CqObject>,
}

impl VerbsCq {
    pub(super) fn new(object: Arc<CqObject>) -> Result<Self> {
        let adapter = &object.context.adapter;
        // SAFETY: the context is open, and its table never changes.
        let provider = DataPath::find(unsafe { &(*adapter.as_ptr()).ops }).ok_or_else(|| {
            let action = format!("create a CQ on {}", adapter.name);
            DeviceError::unsupported(action, "its provider cannot post and poll")
        })?;
        Ok(Self {
            provider,
            sends: Chain::new(),
            receives: Chain::new(),
            polled: Box::new([ibv_wc::default(); POLL_BATCH]),
            failure_pending: false,
            object,
        })
    }

    /// `out` is no longer than [`POLL_BATCH`].
    #[inline(always)]
    fn poll_once(&mut self, out: &mut [Completion]) -> Result<usize> {
        if self.failure_pending {
            return Err(self.poll_error());
        }
        let (cq, room) = (self.object.cq.as_ptr(), out.len().min(POLL_BATCH) as c_int);
        // SAFETY: the CQ is alive, and `polled` has that much room.
        let count = unsafe { (self.provider.poll_cq)(cq, room, self.polled.as_mut_ptr()) };
        let Some(filled) = out.get_mut(..count as usize) else { return Err(self.poll_error()) };
        for (slot, entry) in filled.iter_mut().zip(&*self.polled) {
            *slot = completion(entry);
        }
        Ok(filled.len())
    }

    #[cold]
    fn poll_many(&mut self, out: &mut [Completion]) -> Result<usize> {
        let mut filled = 0;
        for batch in out.chunks_mut(POLL_BATCH) {
            match self.poll_once(batch) {
                Ok(count) if count == batch.len() => filled += count,
                Ok(count) => return Ok(filled + count),
                Err(error) if filled == 0 => return Err(error),
                Err(_) => {
                    self.failure_pending = true;
                    break;
                }
            }
        }
        Ok(filled)
    }

    #[cold]
    fn poll_error(&mut self) -> DeviceError {
        self.failure_pending = false;
        let action = format!("poll a CQ of {}", self.object.context.info.name);
        DeviceError::new(libc::EIO, action, "it holds an entry that the provider cannot decode")
    }
}

impl CompletionQueue for VerbsCq {
    #[inline(always)]
    unsafe fn post_send(&mut self, qp: QpHandle, list: &[SendRequest]) -> Result<(), PostError> {
        let qp = with_exposed_provenance_mut::<ibv_qp>(qp.0);
        // SAFETY: the caller keeps the QP alive, and its type never changes.
        let qp_type = unsafe { (*qp).qp_type };
        // A provider reads the target that the QP's type implies, even one left by an older post.
        let suitable = list.iter().take_while(|send| sender_type(&send.target) == qp_type).count();
        // SAFETY: the caller answers for the QP, the address handles and the spans.
        unsafe { self.sends.post(self.provider.post_send, qp, &list[..suitable]) }?;
        if rarely(suitable < list.len()) {
            let cause = DeviceError::invalid("post a send", "its target is for another type of QP");
            return Err(PostError { posted: suitable, cause });
        }
        Ok(())
    }

    unsafe fn post_transfer(&mut self, qp: QpHandle, request: &TransferRequest<'_>) -> Result<()> {
        let qp = with_exposed_provenance_mut::<ibv_qp>(qp.0);
        // SAFETY: the caller keeps the QP alive, and its type never changes.
        let qp_type = unsafe { (*qp).qp_type };
        if qp_type == IBV_QPT_UD || qp_type != sender_type(&request.target) {
            let cause = "it takes an RC or XRC QP, and a target to suit";
            return Err(DeviceError::invalid("post a transfer", cause));
        }
        // SAFETY: the caller answers for the QP and the span.
        unsafe { post_transfer(self.provider.post_send, qp, request) }
    }

    #[inline]
    unsafe fn post_recv(&mut self, qp: QpHandle, list: &[RecvRequest]) -> Result<(), PostError> {
        let qp = with_exposed_provenance_mut(qp.0);
        // SAFETY: the caller answers for the QP and the spans.
        unsafe { self.receives.post(self.provider.post_recv, qp, list) }
    }

    #[inline]
    unsafe fn post_srq_recv(
        &mut self,
        srq: SrqHandle,
        list: &[RecvRequest],
    ) -> Result<(), PostError> {
        let srq = with_exposed_provenance_mut(srq.0);
        // SAFETY: the caller answers for the SRQ and the spans.
        unsafe { self.receives.post(self.provider.post_srq_recv, srq, list) }
    }

    #[inline(always)]
    fn poll(&mut self, out: &mut [Completion]) -> Result<usize> {
        if usually(out.len() <= POLL_BATCH) { self.poll_once(out) } else { self.poll_many(out) }
    }

    fn arm(&mut self) -> Result<()> {
        // SAFETY: the CQ is alive.
        unsafe { (self.provider.req_notify_cq)(self.object.cq.as_ptr(), 0) }
            .into_result()
            .map_err(|error| DeviceError::os("arm a CQ", error))
    }

    fn prepare_sleep(&mut self) -> Option<Duration> {
        None
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.object.descriptor())
    }

    fn take_notifications(&mut self) -> Result<()> {
        let (verbs, channel) = (self.object.context.verbs(), self.object.channel.0.as_ptr());
        let (mut cq, mut user) = (null_mut(), null_mut());
        // Never by reading the descriptor: mlx5 counts events here, and arms by that count.
        // SAFETY: the channel is alive.
        while take_event(|| unsafe { (verbs.ibv_get_cq_event)(channel, &mut cq, &mut user) })
            .map_err(|error| DeviceError::os("read a CQ's notifications", error))?
        {
            // SAFETY: the channel has this one CQ, and one event of it was just fetched.
            unsafe { (verbs.ibv_ack_cq_events)(self.object.cq.as_ptr(), 1) };
        }
        Ok(())
    }
}

#[inline]
fn sender_type(target: &Target) -> u32 {
    match target {
        Target::Connected => IBV_QPT_RC,
        Target::Srq(_) => IBV_QPT_XRC_SEND,
        Target::Datagram { .. } => IBV_QPT_UD,
    }
}

#[inline]
fn completion(entry: &ibv_wc) -> Completion {
    Completion {
        wr_id: WrId(entry.wr_id),
        status: Status(entry.status),
        qp: QpNumber::new(entry.qp_num),
        len: entry.byte_len,
        source_qp: QpNumber::new(entry.src_qp),
        source_lid: Lid(entry.slid),
        has_grh: entry.wc_flags & IBV_WC_GRH != 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn named_statuses_have_the_values_of_the_c_header() {
        for (status, code) in [
            (Status::SUCCESS, IBV_WC_SUCCESS),
            (Status::LOCAL_LENGTH, IBV_WC_LOC_LEN_ERR),
            (Status::LOCAL_QP_OPERATION, IBV_WC_LOC_QP_OP_ERR),
            (Status::LOCAL_PROTECTION, IBV_WC_LOC_PROT_ERR),
            (Status::FLUSHED, IBV_WC_WR_FLUSH_ERR),
            (Status::REMOTE_INVALID_REQUEST, IBV_WC_REM_INV_REQ_ERR),
            (Status::REMOTE_ACCESS, IBV_WC_REM_ACCESS_ERR),
            (Status::REMOTE_OPERATION, IBV_WC_REM_OP_ERR),
            (Status::RETRY_EXCEEDED, IBV_WC_RETRY_EXC_ERR),
            (Status::RNR_RETRY_EXCEEDED, IBV_WC_RNR_RETRY_EXC_ERR),
            (Status::FATAL, IBV_WC_FATAL_ERR),
        ] {
            assert_eq!(status, Status(code));
        }
    }
}
