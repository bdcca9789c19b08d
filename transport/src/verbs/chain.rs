//! Work requests that are linked once and refilled for every post.

use std::ffi::c_int;
use std::ptr::{NonNull, null_mut};

use super::abi::*;
use super::owned::Outcome;
use crate::device::{DeviceError, Direction, PostError, RecvRequest, SendRequest, Span};
use crate::device::{Target, TransferRequest};

/// The most requests in one call of the provider. A longer list takes several calls.
const LINKS: usize = 64;

/// A C work request with one scatter/gather entry.
pub(super) trait WorkRequest: Default {
    type Request;
    const ACTION: &str;
    /// Whether requests are live when a post fails without blaming one of them. Soft-RoCE does
    /// that to sends after it has queued them, and to receives before it has looked at them.
    const LIVE_IF_UNBLAMED: bool;

    fn linked(next: *mut Self, sge: *mut ibv_sge) -> Self;
    fn next(&mut self) -> &mut *mut Self;
    fn fill(&mut self, sge: &mut ibv_sge, request: &Self::Request);
}

/// Returns the number of entries. Some adapters take an entry of length 0 to mean 2 GiB.
#[inline]
fn fill_entry(sge: &mut ibv_sge, span: &Span) -> c_int {
    let addr = span.start.expose_provenance() as u64;
    *sge = ibv_sge { addr, length: span.len, lkey: span.key.0 };
    c_int::from(span.len != 0)
}

impl WorkRequest for ibv_send_wr {
    type Request = SendRequest;
    const ACTION: &str = "post a send";
    const LIVE_IF_UNBLAMED: bool = true;

    fn linked(next: *mut Self, sg_list: *mut ibv_sge) -> Self {
        Self { next, sg_list, opcode: IBV_WR_SEND, ..Self::default() }
    }

    #[inline]
    fn next(&mut self) -> &mut *mut Self {
        &mut self.next
    }

    #[inline]
    fn fill(&mut self, sge: &mut ibv_sge, request: &SendRequest) {
        self.wr_id = request.wr_id.0;
        self.num_sge = fill_entry(sge, &request.span);
        self.send_flags = (u32::from(request.signalled) * IBV_SEND_SIGNALED)
            | (u32::from(request.inline) * IBV_SEND_INLINE);
        match request.target {
            Target::Connected => {}
            Target::Srq(number) => self.remote_srqn = number.get(),
            Target::Datagram { ah, qp, qkey } => {
                let ah = std::ptr::with_exposed_provenance_mut(ah.0);
                self.wr.ud = send_wr_ud { ah, remote_qpn: qp.get(), remote_qkey: qkey.0 };
            }
        }
    }
}

impl WorkRequest for ibv_recv_wr {
    type Request = RecvRequest;
    const ACTION: &str = "post a receive";
    const LIVE_IF_UNBLAMED: bool = false;

    fn linked(next: *mut Self, sg_list: *mut ibv_sge) -> Self {
        Self { next, sg_list, ..Self::default() }
    }

    #[inline]
    fn next(&mut self) -> &mut *mut Self {
        &mut self.next
    }

    #[inline]
    fn fill(&mut self, sge: &mut ibv_sge, request: &RecvRequest) {
        self.wr_id = request.wr_id.0;
        self.num_sge = fill_entry(sge, &request.span);
    }
}

#[repr(C)]
#[derive(Default)]
struct Link<W> {
    wr: W,
    sge: ibv_sge,
}

/// Links that point at each other, which is why they are not in a `Box`.
pub(super) struct Chain<W>(NonNull<[Link<W>; LINKS]>);

// SAFETY: between posts, the only pointers in the links that will be followed lead to the links.
unsafe impl<W> Send for Chain<W> {}

impl<W: WorkRequest> Chain<W> {
    pub fn new() -> Self {
        let links = Box::new(std::array::from_fn(|_| Link::default()));
        let chain = Self(NonNull::from(Box::leak(links)));
        for index in 0..LINKS {
            let link = chain.link(index);
            // SAFETY: the link is in bounds. The last one's successor is not, but every post
            // cuts the chain before that.
            unsafe { (*link).wr = W::linked(chain.link(index + 1).cast(), &raw mut (*link).sge) };
        }
        chain
    }

    #[inline]
    fn link(&self, index: usize) -> *mut Link<W> {
        self.0.as_ptr().cast::<Link<W>>().wrapping_add(index)
    }

    /// # Safety
    ///
    /// `post` must be the function of the living `queue`, and the requests valid for it.
    #[inline(always)]
    pub unsafe fn post<Q>(
        &mut self,
        post: Post<Q, W>,
        queue: *mut Q,
        list: &[W::Request],
    ) -> Result<(), PostError> {
        for (batches_posted, batch) in list.chunks(LINKS).enumerate() {
            let mut blamed = null_mut();
            // SAFETY: a batch has from 1 to `LINKS` requests, and `&mut self` makes the links
            // ours. The provider keeps no pointer to them.
            let status = unsafe {
                for (index, request) in batch.iter().enumerate() {
                    let Link { wr, sge } = &mut *self.link(index);
                    wr.fill(sge, request);
                }
                let last = self.link(batch.len() - 1);
                *(*last).wr.next() = null_mut();
                let status = post(queue, self.link(0).cast(), &mut blamed);
                *(*last).wr.next() = self.link(batch.len()).cast();
                status
            };
            if status != 0 {
                let posted = batches_posted * LINKS + self.live(blamed, batch.len());
                return Err(PostError { posted, cause: refusal(W::ACTION, status) });
            }
        }
        Ok(())
    }

    #[cold]
    fn live(&self, blamed: *mut W, batch_len: usize) -> usize {
        let unblamed = if W::LIVE_IF_UNBLAMED { batch_len } else { 0 };
        (0..batch_len).find(|&index| self.link(index).cast() == blamed).unwrap_or(unblamed)
    }
}

impl<W> Drop for Chain<W> {
    fn drop(&mut self) {
        // SAFETY: `new` leaked this box, and nothing else frees it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// Posts a READ or WRITE by itself, which leaves the chain's links as sends.
///
/// # Safety
///
/// `post` must be the function of the living `qp`, and the request valid for it.
pub(super) unsafe fn post_transfer(
    post: Post<ibv_qp, ibv_send_wr>,
    qp: *mut ibv_qp,
    request: &TransferRequest<'_>,
) -> Result<(), DeviceError> {
    let TransferRequest { wr_id, direction, span, remote, target, .. } = *request;
    let (mut wr, mut sge) = (ibv_send_wr::default(), ibv_sge::default());
    wr.fill(&mut sge, &SendRequest { wr_id, span, target, signalled: true, inline: false });
    wr.sg_list = &raw mut sge;
    wr.wr.rdma = send_wr_rdma { remote_addr: remote.address, rkey: remote.key.0 };
    wr.opcode = match direction {
        Direction::Read => IBV_WR_RDMA_READ,
        Direction::Write => IBV_WR_RDMA_WRITE,
    };
    // SAFETY: the caller answers for the QP and the span, and the provider keeps no pointer.
    match unsafe { post(qp, &mut wr, &mut null_mut()) } {
        0 => Ok(()),
        status => Err(refusal("post a transfer", status)),
    }
}

#[cold]
fn refusal(action: &str, status: c_int) -> DeviceError {
    match status.into_result().err().and_then(|error| error.raw_os_error()) {
        Some(libc::ENOMEM) => {
            DeviceError::exhausted(action, "the queue is full, or the request too large for it")
        }
        errno => {
            DeviceError::os(action, std::io::Error::from_raw_os_error(errno.unwrap_or(libc::EIO)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::{LocalKey, SrqNumber, WrId};

    /// A provider's send queue that records each request's id, entry count, flags and SRQ.
    struct Recorder {
        room: usize,
        blames: bool,
        taken: Vec<(u64, c_int, u32, u32)>,
    }

    unsafe extern "C" fn record(
        queue: *mut Recorder,
        mut wr: *mut ibv_send_wr,
        blamed: *mut *mut ibv_send_wr,
    ) -> c_int {
        // SAFETY: a chain passes the queue that it was given, and a terminated list.
        unsafe {
            let queue = &mut *queue;
            while let Some(request) = wr.as_ref() {
                if queue.taken.len() == queue.room {
                    *blamed = wr;
                    return libc::ENOMEM;
                }
                assert_eq!(u64::from((*request.sg_list).length), request.wr_id);
                let ibv_send_wr { wr_id, num_sge, send_flags, remote_srqn, .. } = *request;
                queue.taken.push((wr_id, num_sge, send_flags, remote_srqn));
                wr = request.next;
            }
            if queue.blames { 0 } else { libc::EINVAL }
        }
    }

    fn post(chain: &mut Chain<ibv_send_wr>, queue: &mut Recorder, len: u32) -> Option<usize> {
        let request = |index: u32| SendRequest {
            wr_id: WrId(index.into()),
            span: Span { len: index, key: LocalKey(1), ..Span::EMPTY },
            target: Target::Srq(SrqNumber::new(index)),
            signalled: index + 1 == len,
            inline: false,
        };
        let list: Vec<_> = (0..len).map(request).collect();
        // SAFETY: the recorder reads no payload.
        unsafe { chain.post(record, queue, &list) }.err().map(|error| error.posted)
    }

    #[test]
    fn a_list_of_any_length_arrives_whole_whatever_was_posted_before() {
        let mut chain = Chain::new();
        for len in [1, 200, 0, 63, 64, 65, 2, 128] {
            let mut queue = Recorder { room: usize::MAX, blames: true, taken: Vec::new() };
            assert_eq!(post(&mut chain, &mut queue, len), None);
            let expected = (0..len).map(|index| {
                let flags = if index + 1 == len { IBV_SEND_SIGNALED } else { 0 };
                (u64::from(index), c_int::from(index != 0), flags, index)
            });
            assert_eq!(queue.taken, expected.collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_refused_list_reports_exactly_the_requests_that_are_live() {
        let mut chain = Chain::new();
        for room in [0, 1, 63, 64, 65, 149] {
            let mut queue = Recorder { room, blames: true, taken: Vec::new() };
            assert_eq!(post(&mut chain, &mut queue, 150), Some(room));
        }
        let mut failed_doorbell = Recorder { room: usize::MAX, blames: false, taken: Vec::new() };
        assert_eq!(post(&mut chain, &mut failed_doorbell, 150), Some(failed_doorbell.taken.len()));
    }
}
