//! Making, changing and querying QPs.

use std::ffi::c_int;
use std::ptr::null_mut;

use verbline_transport::device::{DeviceError, QpType, Result};
use verbline_transport::verbs::abi::*;

use super::{Handle, Out, or_errno, or_null};
use crate::adapter::qp::Shape;

const ACTION: &str = "create a QP";

fn qp_type(code: u32) -> Result<QpType> {
    match code {
        IBV_QPT_RC => Ok(QpType::Rc),
        IBV_QPT_UD => Ok(QpType::Ud),
        IBV_QPT_XRC_SEND => Ok(QpType::XrcSend),
        IBV_QPT_XRC_RECV => Ok(QpType::XrcRecv),
        _ => Err(DeviceError::unsupported(ACTION, "the types are RC, UD and the two of XRC")),
    }
}

/// `owner` is any object of the context. Writes back the caps that were granted.
fn create<C>(
    owner: &Handle<C>,
    given: &mut ibv_qp_init_attr,
    pd: *mut ibv_pd,
    domain: *mut ibv_xrcd,
) -> Result<Handle<ibv_qp>> {
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, .. } = *given;
    // SAFETY: each pointer is null or an object that the program holds.
    let shape = unsafe {
        Shape {
            qp_type: qp_type(given.qp_type)?,
            cap: given.cap,
            signal_all: given.sq_sig_all != 0,
            pd: owner.sibling(pd)?,
            domain: owner.sibling(domain)?,
            send_cq: owner.sibling(send_cq)?,
            recv_cq: owner.sibling(recv_cq)?,
            srq: owner.sibling(srq)?,
        }
    };
    let shape = shape.normalized()?;
    given.cap = shape.cap;
    owner.create(&shape.parents(), |state, id| {
        let qp_num = state.create_qp(id, shape)?.get();
        let numbers = ibv_qp { handle: id.0, qp_num, qp_type: given.qp_type, ..ibv_qp::default() };
        Ok(ibv_qp { context: owner.context(), qp_context, pd, send_cq, recv_cq, srq, ..numbers })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_qp(
    pd: Handle<ibv_pd>,
    given: &mut ibv_qp_init_attr,
) -> Option<Handle<ibv_qp>> {
    or_null(|| create(&pd, given, pd.as_ptr(), null_mut()))
}

pub extern "C" fn create_qp_ex(
    context: Handle<ibv_context>,
    given: &mut ibv_qp_init_attr_ex,
) -> Option<Handle<ibv_qp>> {
    or_null(|| {
        let mask = given.comp_mask;
        if mask & !(IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD) != 0 {
            return Err(DeviceError::unsupported(ACTION, "the only extensions are PD and XRCD"));
        }
        let pd = if mask & IBV_QP_INIT_ATTR_PD != 0 { given.pd } else { null_mut() };
        let domain = if mask & IBV_QP_INIT_ATTR_XRCD != 0 { given.xrcd } else { null_mut() };
        // SAFETY: the extended structure begins with the members of the plain one.
        let plain = unsafe { &mut *std::ptr::from_mut(given).cast() };
        create(&context, plain, pd, domain)
    })
}

/// Keeps the cache of the last modify or query that `ibv_qp.state` is.
fn cache_state(qp: &Handle<ibv_qp>, state: u32) {
    let _turn = qp.adapter().lock();
    // SAFETY: the QP is alive, and the lock keeps our other writers out.
    unsafe { (*qp.as_ptr()).state = state };
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(qp: Handle<ibv_qp>, given: &ibv_qp_attr, mask: c_int) -> c_int {
    let outcome = qp.adapter().change(|state| state.modify_qp(qp.id(), given, mask));
    if outcome.is_ok() && mask & IBV_QP_STATE != 0 {
        cache_state(&qp, given.qp_state);
    }
    or_errno(outcome)
}

/// Fills in every attribute, whatever the mask asks for.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp(
    qp: Handle<ibv_qp>,
    out: Out<'_, ibv_qp_attr>,
    _mask: c_int,
    made_with: Out<'_, ibv_qp_init_attr>,
) -> c_int {
    let found = qp.adapter().lock().query_qp(qp.id());
    or_errno(found.map(|(attributes, Shape { cap, signal_all, .. })| {
        cache_state(&qp, out.write(attributes).qp_state);
        // SAFETY: the QP is alive, and these members never change. The rest, of which another
        // thread may be writing `state`, are not read.
        let (qp_context, send_cq, recv_cq, srq, qp_type) = unsafe {
            let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = *qp.as_ptr();
            (qp_context, send_cq, recv_cq, srq, qp_type)
        };
        let sq_sig_all = signal_all.into();
        made_with.write(ibv_qp_init_attr {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
        });
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_qp(qp: Handle<ibv_qp>) -> c_int {
    or_errno(qp.destroy())
}
