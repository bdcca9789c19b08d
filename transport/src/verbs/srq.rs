//! Shared receive queues, ordinary and XRC.

use std::any::Any;
use std::sync::Arc;

use super::abi::*;
use super::cq::CqObject;
use super::memory::ring_error;
use super::owned::{Outcome, Owned, user_pointer};
use crate::device::{DeviceError, Result, SharedReceiveQueue, SrqHandle, SrqNumber, SrqSpec};

#[derive(Debug)]
pub(super) struct Srq {
    srq: Owned<ibv_srq>,
    number: Option<SrqNumber>,
    cq: Arc<CqObject>,
}

impl Srq {
    pub fn create(cq: &Arc<CqObject>, spec: &SrqSpec) -> Result<Self> {
        let context = &cq.context;
        context.check_size("an SRQ", spec.depth, context.info.max_srq_depth)?;
        let failed = |error| ring_error(format!("create an SRQ on {}", context.info.name), error);
        let (verbs, pd) = (context.verbs(), context.pd.as_ptr());
        let srq_context = user_pointer(spec.context);
        let attr = ibv_srq_attr { max_wr: spec.depth.max(1), max_sge: 1, srq_limit: 0 };
        if !spec.xrc {
            let mut init = ibv_srq_init_attr { srq_context, attr };
            // SAFETY: `Self` drops the CQ, and so the PD, after the SRQ.
            let srq = unsafe {
                Owned::new(|| (verbs.ibv_create_srq)(pd, &mut init), verbs.ibv_destroy_srq)
            };
            return Ok(Self { srq: srq.map_err(failed)?, number: None, cq: cq.clone() });
        }
        let (xrc, xrcd) = context.xrc()?;
        let mut init = ibv_srq_init_attr_ex {
            srq_context,
            attr,
            comp_mask: IBV_SRQ_INIT_ATTR_TYPE
                | IBV_SRQ_INIT_ATTR_PD
                | IBV_SRQ_INIT_ATTR_XRCD
                | IBV_SRQ_INIT_ATTR_CQ,
            srq_type: IBV_SRQT_XRC,
            pd,
            xrcd,
            cq: cq.cq.as_ptr(),
            ..Default::default()
        };
        // SAFETY: `Self` drops the CQ, and so both domains, after the SRQ.
        let srq = unsafe {
            Owned::new(
                || (xrc.create_srq)(context.adapter.as_ptr(), &mut init),
                verbs.ibv_destroy_srq,
            )
        }
        .map_err(failed)?;
        // libibverbs stores this only for an ordinary SRQ, and events would name no owner.
        // SAFETY: the SRQ is alive. Only its events read this, and it has had no work to fail at.
        unsafe { (*srq.as_ptr()).srq_context = srq_context };
        let mut number = 0;
        // SAFETY: the SRQ is alive, and of the type that has a number.
        unsafe { (xrc.get_srq_num)(srq.as_ptr(), &mut number) }.into_result().map_err(failed)?;
        Ok(Self { srq, number: Some(SrqNumber::new(number)), cq: cq.clone() })
    }

    /// The C object of `srq`, if a QP of `cq` may receive through it.
    pub fn for_qp_of(srq: &dyn SharedReceiveQueue, cq: &Arc<CqObject>) -> Result<*mut ibv_srq> {
        let cause = match (srq as &dyn Any).downcast_ref::<Self>() {
            Some(srq) if srq.number.is_some() => "an XRC SRQ is reached by number, not by a QP",
            Some(srq) if Arc::ptr_eq(&srq.cq, cq) => return Ok(srq.srq.as_ptr()),
            _ => "its SRQ belongs to another device or CQ",
        };
        Err(DeviceError::invalid("create a QP", cause))
    }
}

impl SharedReceiveQueue for Srq {
    fn handle(&self) -> SrqHandle {
        SrqHandle(self.srq.as_ptr().expose_provenance())
    }

    fn number(&self) -> Option<SrqNumber> {
        self.number
    }

    fn arm_limit(&self, limit: u32) -> Result<()> {
        let mut attr = ibv_srq_attr { srq_limit: limit, ..Default::default() };
        let modify = self.cq.context.verbs().ibv_modify_srq;
        // SAFETY: the SRQ is alive.
        unsafe { modify(self.srq.as_ptr(), &mut attr, IBV_SRQ_LIMIT) }
            .into_result()
            .map_err(|error| DeviceError::os(format!("set an SRQ's limit to {limit}"), error))
    }
}
