//! What stands in for a failed queue's parts while they are destroyed and made again.
//!
//! The old must go before the new is made: the locked-memory limit may not hold both, and a
//! driver may wait for a lost device to be closed.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use super::pool::Pool;
use super::{BUFFER_LEN, Queue, Supplier};
use crate::device::{AddressHandle, AnyCq, Completion, CompletionQueue, Cq, DeviceError, Domain};
use crate::device::{Factory, Memory, Path, PostError, Purpose, QpHandle, QpSpec, QueuePair};
use crate::device::{RecvRequest, RegionSpec, Registration, Result, SendRequest};
use crate::device::{SharedReceiveQueue, SrqHandle, SrqSpec, TransferRequest};

impl Queue {
    /// Takes the CQ, SRQs and buffers out of a queue that has broken down, for another thread to
    /// drop. What is left refuses everything. `None` until every QP has been drained, since the
    /// device may use the buffers until then, and every event has been taken.
    pub fn dismantle(&mut self) -> Option<Self> {
        let cause = self.failure.clone().filter(|_| self.qp_count == 0 && !self.has_events())?;
        let (gone, old) = (Gone(cause.clone()), &self.supplier);
        let supplier = Supplier {
            factory: Arc::new(gone.clone()),
            domain: Arc::new(gone.clone()),
            budget: Arc::clone(&old.budget),
            _cq_ring: old.budget.charge(0, "nothing").ok()?,
            ..**old
        };
        let pool = Pool::new(Purpose::Send, BUFFER_LEN);
        let mut husk = Self::assemble(Cq(AnyCq::Gone(gone)), supplier, pool, Vec::new());
        (husk.failure, husk.counters) = (Some(cause), self.counters);
        Some(std::mem::replace(self, husk))
    }

    /// Gives way to a new queue, which takes over its counters.
    pub fn replace_with(&mut self, mut successor: Self) {
        successor.counters = self.counters;
        *self = successor;
    }

    /// Why it has broken down, if it has.
    pub fn failure(&self) -> Option<&DeviceError> {
        self.failure.as_ref()
    }
}

/// Answers every call with the failure.
#[derive(Clone, Debug)]
pub(crate) struct Gone(DeviceError);

impl Gone {
    #[cold]
    fn refuse<T>(&self) -> Result<T> {
        Err(self.0.clone())
    }

    fn refuse_list(&self) -> Result<(), PostError> {
        self.refuse().map_err(|cause| PostError { posted: 0, cause })
    }
}

impl Factory for Gone {
    fn create_qp(&self, _: &QpSpec) -> Result<Arc<dyn QueuePair>> {
        self.refuse()
    }

    fn create_srq(&self, _: &SrqSpec) -> Result<Arc<dyn SharedReceiveQueue>> {
        self.refuse()
    }

    fn create_ah(&self, _: &Path) -> Result<Box<dyn AddressHandle>> {
        self.refuse()
    }

    fn allocate(&self, _: usize, _: Purpose) -> Result<Box<dyn Memory>> {
        self.refuse()
    }
}

impl Domain for Gone {
    unsafe fn register(&self, _: &RegionSpec<'_>) -> Result<Box<dyn Registration>> {
        self.refuse()
    }
}

impl CompletionQueue for Gone {
    unsafe fn post_send(&mut self, _: QpHandle, _: &[SendRequest]) -> Result<(), PostError> {
        self.refuse_list()
    }

    unsafe fn post_transfer(&mut self, _: QpHandle, _: &TransferRequest<'_>) -> Result<()> {
        self.refuse()
    }

    unsafe fn post_recv(&mut self, _: QpHandle, _: &[RecvRequest]) -> Result<(), PostError> {
        self.refuse_list()
    }

    unsafe fn post_srq_recv(&mut self, _: SrqHandle, _: &[RecvRequest]) -> Result<(), PostError> {
        self.refuse_list()
    }

    fn poll(&mut self, _: &mut [Completion]) -> Result<usize> {
        Ok(0)
    }

    fn arm(&mut self) -> Result<()> {
        Ok(())
    }

    fn prepare_sleep(&mut self) -> Option<Duration> {
        None
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn take_notifications(&mut self) -> Result<()> {
        Ok(())
    }
}
