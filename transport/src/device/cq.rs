//! The CQ of any device, so that no type above this one has a device parameter.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::{Completion, CompletionQueue, PostError, QpHandle, RecvRequest, Result};
use super::{SendRequest, SrqHandle, TransferRequest};
use crate::soft::Engine;
use crate::soft::shm::ShmLinks;
use crate::soft::tcp::TcpLinks;

/// The CQ of any device. Each call costs one well-predicted branch.
pub struct Cq(pub(crate) AnyCq);

#[repr(u8)]
pub(crate) enum AnyCq {
    Verbs(crate::verbs::VerbsCq),
    Shm(Box<Engine<ShmLinks>>),
    Tcp(Box<Engine<TcpLinks>>),
    #[cfg(feature = "sim")]
    Sim(crate::soft::sim::SimCq),
    Gone(crate::queue::Gone),
}

macro_rules! dispatch {
    ($any:expr, $cq:ident => $call:expr) => {
        match $any {
            AnyCq::Verbs($cq) => $call,
            AnyCq::Shm($cq) => $call,
            AnyCq::Tcp($cq) => $call,
            #[cfg(feature = "sim")]
            AnyCq::Sim($cq) => $call,
            AnyCq::Gone($cq) => $call,
        }
    };
}

/// Keeps code off the paths of shared memory and adapters, where a call would show. TCP has a
/// system call to hide one behind.
#[inline(never)]
fn apart<T>(run: impl FnOnce() -> T) -> T {
    run()
}

impl Cq {
    /// Whether a peer's core copies straight from the buffers of sends.
    #[inline(always)]
    pub(crate) fn lends_buffers(&self) -> bool {
        matches!(self.0, AnyCq::Shm(_))
    }
}

impl CompletionQueue for Cq {
    #[inline(always)]
    unsafe fn post_send(&mut self, qp: QpHandle, list: &[SendRequest]) -> Result<(), PostError> {
        // SAFETY: the caller's promise is the one that the device needs.
        unsafe {
            match (&mut self.0, list) {
                (AnyCq::Shm(cq), _) => cq.post_send(qp, list),
                (AnyCq::Verbs(cq), &[only]) => cq.post_send(qp, &[only]),
                // A copy, so that a lone request need not be put in memory for the arms above.
                (any, &[only]) => apart(move || dispatch!(any, cq => cq.post_send(qp, &[only]))),
                (any, _) => apart(|| dispatch!(any, cq => cq.post_send(qp, list))),
            }
        }
    }

    unsafe fn post_transfer(&mut self, qp: QpHandle, request: &TransferRequest<'_>) -> Result<()> {
        // SAFETY: the caller's promise is the one that the device needs.
        unsafe { dispatch!(&mut self.0, cq => cq.post_transfer(qp, request)) }
    }

    #[inline]
    unsafe fn post_recv(&mut self, qp: QpHandle, list: &[RecvRequest]) -> Result<(), PostError> {
        // SAFETY: the caller's promise is the one that the device needs.
        unsafe { dispatch!(&mut self.0, cq => cq.post_recv(qp, list)) }
    }

    #[inline]
    unsafe fn post_srq_recv(
        &mut self,
        srq: SrqHandle,
        list: &[RecvRequest],
    ) -> Result<(), PostError> {
        // SAFETY: the caller's promise is the one that the device needs.
        unsafe { dispatch!(&mut self.0, cq => cq.post_srq_recv(srq, list)) }
    }

    #[inline(always)]
    fn poll(&mut self, out: &mut [Completion]) -> Result<usize> {
        match &mut self.0 {
            AnyCq::Shm(cq) => cq.poll(out),
            AnyCq::Verbs(cq) => cq.poll(out),
            any => apart(|| dispatch!(any, cq => cq.poll(out))),
        }
    }

    #[inline]
    fn expedite(&mut self) {
        dispatch!(&mut self.0, cq => cq.expedite());
    }

    fn posts_are_costly(&self) -> bool {
        dispatch!(&self.0, cq => cq.posts_are_costly())
    }

    #[inline(always)]
    fn expect_send(&self) {
        dispatch!(&self.0, cq => cq.expect_send());
    }

    fn holds_arrivals(&mut self) -> bool {
        dispatch!(&mut self.0, cq => cq.holds_arrivals())
    }

    fn arm(&mut self) -> Result<()> {
        dispatch!(&mut self.0, cq => cq.arm())
    }

    fn prepare_sleep(&mut self) -> Option<Duration> {
        dispatch!(&mut self.0, cq => cq.prepare_sleep())
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        dispatch!(&self.0, cq => cq.descriptor())
    }

    fn take_notifications(&mut self) -> Result<()> {
        dispatch!(&mut self.0, cq => cq.take_notifications())
    }
}
