//! Makes the objects of one CQ.

use std::sync::Arc;

use super::abi::ibv_ah;
use super::context::Context;
use super::cq::CqObject;
use super::memory::Region;
use super::owned::Owned;
use super::qp::Qp;
use super::srq::Srq;
use crate::device::{AddressHandle, AhHandle, Factory, Memory, Path, Purpose, QpSpec, QueuePair};
use crate::device::{Result, SharedReceiveQueue, SrqSpec};

#[derive(Debug)]
pub(super) struct VerbsFactory(pub Arc<CqObject>);

impl Factory for VerbsFactory {
    fn create_qp(&self, spec: &QpSpec) -> Result<Arc<dyn QueuePair>> {
        Ok(Arc::new(Qp::create(&self.0, spec)?))
    }

    fn create_srq(&self, spec: &SrqSpec) -> Result<Arc<dyn SharedReceiveQueue>> {
        Ok(Arc::new(Srq::create(&self.0, spec)?))
    }

    fn create_ah(&self, path: &Path) -> Result<Box<dyn AddressHandle>> {
        let context = &self.0.context;
        let (verbs, mut route) = (context.verbs(), context.port.route(path));
        // SAFETY: `Ah` drops the context, and so the PD, after the handle.
        let ah = unsafe {
            Owned::new(
                || (verbs.ibv_create_ah)(context.pd.as_ptr(), &mut route),
                verbs.ibv_destroy_ah,
            )
        };
        let ah = ah.map_err(|error| {
            context.port.route_error(&context.adapter, "create an address handle", path, error)
        })?;
        Ok(Box::new(Ah { ah, _context: context.clone() }))
    }

    fn allocate(&self, len: usize, purpose: Purpose) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Region::allocate(&self.0.context, len, purpose)?))
    }
}

#[derive(Debug)]
struct Ah {
    ah: Owned<ibv_ah>,
    _context: Arc<Context>,
}

impl AddressHandle for Ah {
    fn handle(&self) -> AhHandle {
        AhHandle(self.ah.as_ptr().expose_provenance())
    }
}
