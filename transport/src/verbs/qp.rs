//! Queue pairs of all four types.

use std::ffi::c_int;
use std::io;
use std::net::IpAddr;
use std::ptr::null_mut;
use std::sync::Arc;

use super::abi::*;
use super::context::Context;
use super::cq::CqObject;
use super::memory::ring_error;
use super::multicast::{self, Attachments};
use super::owned::{Outcome, Owned, user_pointer};
use super::port::{Port, mtu_code};
use super::srq::Srq;
use super::xrc::Xrc;
use crate::device::{DeviceError, EventContext, LocalPort, Membership, QpAttributes, QpHandle};
use crate::device::{QpNumber, QpSpec, QpState, QpType, QueuePair, Receives, Result};

const STATES: [(u32, QpState); 6] = [
    (IBV_QPS_RESET, QpState::Reset),
    (IBV_QPS_INIT, QpState::Init),
    (IBV_QPS_RTR, QpState::Rtr),
    (IBV_QPS_RTS, QpState::Rts),
    (IBV_QPS_SQE, QpState::SendError),
    (IBV_QPS_ERR, QpState::Error),
];

#[derive(Debug)]
pub(super) struct Qp {
    pub qp: Owned<ibv_qp>,
    pub qp_type: QpType,
    send_depth: u32,
    max_inline: u32,
    pub attachments: Attachments,
    _queues: Option<(Receives, Arc<CqObject>)>,
    pub context: Arc<Context>,
}

impl Qp {
    pub fn create(cq: &Arc<CqObject>, spec: &QpSpec) -> Result<Self> {
        let context = &cq.context;
        let basic = init_attributes(cq, spec)?;
        let xrc = (spec.qp_type == QpType::XrcSend).then(|| context.xrc()).transpose()?;
        let create = |max_send_wr, max_inline_data| {
            let cap = ibv_qp_cap { max_send_wr, max_inline_data, ..basic.cap };
            // SAFETY: `Self` drops the SRQ, the CQ and the context after the QP, and a QP that is
            // made only as a probe is dropped while they are borrowed.
            unsafe { create_raw(context, ibv_qp_init_attr { cap, ..basic }, xrc) }
        };
        let (qp, cap) = context
            .inline_limits
            .create(spec.qp_type, spec.send_depth.max(1), spec.max_inline, create)
            .map_err(|error| creation_error(context, spec.qp_type, error))?;
        Ok(Self {
            qp,
            qp_type: spec.qp_type,
            send_depth: cap.max_send_wr,
            max_inline: cap.max_inline_data,
            attachments: Attachments::default(),
            _queues: Some((spec.receives.clone(), cq.clone())),
            context: context.clone(),
        })
    }

    pub fn create_xrc_recv(context: &Arc<Context>, events: EventContext) -> Result<Self> {
        let init = ibv_qp_init_attr {
            qp_context: user_pointer(events),
            qp_type: IBV_QPT_XRC_RECV,
            ..Default::default()
        };
        // SAFETY: `Self` drops the context, and so the XRC domain, after the QP.
        let (qp, _) = unsafe { create_raw(context, init, Some(context.xrc()?)) }
            .map_err(|error| creation_error(context, QpType::XrcRecv, error))?;
        Ok(Self {
            qp,
            qp_type: QpType::XrcRecv,
            send_depth: 0,
            max_inline: 0,
            attachments: Attachments::default(),
            _queues: None,
            context: context.clone(),
        })
    }

    /// A device answers every wrong attribute with the same EINVAL, so work out which it was.
    fn modify_error(&self, attributes: &QpAttributes, error: io::Error) -> DeviceError {
        if let Ok(from) = self.state()
            && let Err(mistake) = attributes.check(self.qp_type, from)
        {
            return mistake;
        }
        let Context { port, adapter, .. } = &*self.context;
        match &attributes.path {
            Some(path) => port.route_error(adapter, "connect a QP", path, error),
            None => DeviceError::os(format!("move a QP to {:?}", attributes.state), error),
        }
    }
}

impl QueuePair for Qp {
    fn number(&self) -> QpNumber {
        // SAFETY: the QP is alive, and its number never changes.
        QpNumber::new(unsafe { (*self.qp.as_ptr()).qp_num })
    }

    fn handle(&self) -> QpHandle {
        QpHandle(self.qp.as_ptr().expose_provenance())
    }

    fn send_depth(&self) -> u32 {
        self.send_depth
    }

    fn max_inline(&self) -> u32 {
        self.max_inline
    }

    fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        self.context.adapter.refuse_if_inherited()?;
        let (mut attr, mask) = encode(attributes, &self.context.port);
        // SAFETY: the QP is alive.
        unsafe { (self.context.verbs().ibv_modify_qp)(self.qp.as_ptr(), &mut attr, mask) }
            .into_result()
            .map_err(|error| self.modify_error(attributes, error))
    }

    fn state(&self) -> Result<QpState> {
        let (mut attr, mut init) = (ibv_qp_attr::default(), ibv_qp_init_attr::default());
        let query = self.context.verbs().ibv_query_qp;
        // SAFETY: the QP is alive.
        unsafe { query(self.qp.as_ptr(), &mut attr, IBV_QP_STATE, &mut init) }
            .into_result()
            .map_err(|error| DeviceError::os("query a QP", error))?;
        let known = STATES.into_iter().find(|&(code, _)| code == attr.qp_state);
        known.map(|(_, state)| state).ok_or_else(|| {
            DeviceError::invalid("query a QP", format!("state {} is unknown", attr.qp_state))
        })
    }

    fn join(self: Arc<Self>, group: IpAddr, local: &LocalPort) -> Result<Box<dyn Membership>> {
        Ok(Box::new(multicast::join(self, group, local)?))
    }
}

/// All but the send depth and the inline size.
fn init_attributes(cq: &Arc<CqObject>, spec: &QpSpec) -> Result<ibv_qp_init_attr> {
    let refuse = |cause| Err(DeviceError::invalid("create a QP", cause));
    let (qp_type, recv_cq) = match (spec.qp_type, &spec.receives) {
        (QpType::Rc, _) => (IBV_QPT_RC, cq.cq.as_ptr()),
        (QpType::Ud, _) => (IBV_QPT_UD, cq.cq.as_ptr()),
        (QpType::XrcSend, Receives::None) => (IBV_QPT_XRC_SEND, null_mut()),
        (QpType::XrcSend, _) => return refuse("an XRC send QP cannot receive"),
        (QpType::XrcRecv, _) => return refuse("an XRC receive QP belongs to no CQ"),
    };
    let (srq, max_recv_wr) = match &spec.receives {
        Receives::None => (null_mut(), 0),
        Receives::Private(depth) => (null_mut(), *depth),
        Receives::Shared(srq) => (Srq::for_qp_of(&**srq, cq)?, 0),
    };
    let context = &cq.context;
    context.check_size("a send queue", spec.send_depth, context.info.max_qp_depth)?;
    context.check_size("a receive queue", max_recv_wr, context.info.max_qp_depth)?;
    let max_recv_sge = u32::from(max_recv_wr > 0);
    Ok(ibv_qp_init_attr {
        qp_context: user_pointer(spec.context),
        send_cq: cq.cq.as_ptr(),
        recv_cq,
        srq,
        cap: ibv_qp_cap { max_recv_wr, max_recv_sge, max_send_sge: 1, ..Default::default() },
        qp_type,
        sq_sig_all: 0,
    })
}

/// Returns the QP and the sizes that it really got. `xrc` is for the two XRC types.
///
/// # Safety
///
/// `context`, and the queues in `init`, must outlive the QP.
unsafe fn create_raw(
    context: &Context,
    mut init: ibv_qp_init_attr,
    xrc: Option<(&Xrc, *mut ibv_xrcd)>,
) -> io::Result<(Owned<ibv_qp>, ibv_qp_cap)> {
    let (verbs, pd) = (context.verbs(), context.pd.as_ptr());
    let Some((xrc, xrcd)) = xrc else {
        // SAFETY: the caller keeps the parents alive.
        let qp =
            unsafe { Owned::new(|| (verbs.ibv_create_qp)(pd, &mut init), verbs.ibv_destroy_qp) };
        return Ok((qp?, init.cap));
    };
    let ibv_qp_init_attr { qp_context, send_cq, cap, qp_type, .. } = init;
    let mut init = ibv_qp_init_attr_ex { qp_context, send_cq, cap, qp_type, ..Default::default() };
    match qp_type {
        IBV_QPT_XRC_RECV => (init.comp_mask, init.xrcd) = (IBV_QP_INIT_ATTR_XRCD, xrcd),
        _ => (init.comp_mask, init.pd) = (IBV_QP_INIT_ATTR_PD, pd),
    }
    // SAFETY: the caller keeps the parents alive.
    let qp = unsafe {
        Owned::new(|| (xrc.create_qp)(context.adapter.as_ptr(), &mut init), verbs.ibv_destroy_qp)
    };
    Ok((qp?, init.cap))
}

fn creation_error(context: &Context, qp_type: QpType, error: io::Error) -> DeviceError {
    ring_error(format!("create a QP of type {qp_type:?} on {}", context.info.name), error)
}

/// The arguments of `ibv_modify_qp`.
fn encode(from: &QpAttributes, port: &Port) -> (ibv_qp_attr, c_int) {
    fn set<T>(member: &mut T, value: Option<T>, bit: c_int) -> c_int {
        value.map_or(0, |value| {
            *member = value;
            bit
        })
    }
    let rights = |remote| u32::from(remote) * (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
    let mut to = ibv_qp_attr { qp_state: STATES[from.state as usize].0, ..Default::default() };
    let mask = IBV_QP_STATE
        | set(&mut to.pkey_index, from.pkey_index, IBV_QP_PKEY_INDEX)
        | set(&mut to.port_num, from.port.map(|()| port.number), IBV_QP_PORT)
        | set(&mut to.qp_access_flags, from.remote_access.map(rights), IBV_QP_ACCESS_FLAGS)
        | set(&mut to.qkey, from.qkey.map(|qkey| qkey.0), IBV_QP_QKEY)
        | set(&mut to.ah_attr, from.path.map(|path| port.route(&path)), IBV_QP_AV)
        | set(&mut to.path_mtu, from.path_mtu.map(mtu_code), IBV_QP_PATH_MTU)
        | set(&mut to.dest_qp_num, from.dest_qp.map(QpNumber::get), IBV_QP_DEST_QPN)
        | set(&mut to.rq_psn, from.rq_psn.map(|psn| psn.get()), IBV_QP_RQ_PSN)
        | set(&mut to.max_dest_rd_atomic, from.max_dest_rd_atomic, IBV_QP_MAX_DEST_RD_ATOMIC)
        | set(&mut to.min_rnr_timer, from.min_rnr_timer.map(|code| code.0), IBV_QP_MIN_RNR_TIMER)
        | set(&mut to.sq_psn, from.sq_psn.map(|psn| psn.get()), IBV_QP_SQ_PSN)
        | set(&mut to.timeout, from.timeout.map(|code| code.0), IBV_QP_TIMEOUT)
        | set(&mut to.retry_cnt, from.retry_count, IBV_QP_RETRY_CNT)
        | set(&mut to.rnr_retry, from.rnr_retry, IBV_QP_RNR_RETRY)
        | set(&mut to.max_rd_atomic, from.max_rd_atomic, IBV_QP_MAX_QP_RD_ATOMIC);
    (to, mask)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_state_is_encoded_as_the_code_that_decodes_to_it() {
        for (code, state) in STATES {
            let (attr, mask) = encode(&QpAttributes::to(state), &Port::new(1, None));
            assert_eq!((attr.qp_state, mask), (code, IBV_QP_STATE));
        }
    }
}
