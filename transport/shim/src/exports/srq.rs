//! SRQs and XRC domains.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use verbline_transport::device::{DeviceError, Result};
use verbline_transport::verbs::abi::*;

use super::{Handle, Out, deliver, or_errno, or_null, report};
use crate::adapter::Id;

pub extern "C" fn open_xrcd(
    context: Handle<ibv_context>,
    given: &ibv_xrcd_init_attr,
) -> Option<Handle<ibv_xrcd>> {
    or_null(|| {
        if given.comp_mask != IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS {
            return Err(DeviceError::invalid("open an XRC domain", "it takes FD and OFLAGS"));
        }
        context.create(&[], |state, id| {
            state.open_domain(id, given.fd, given.oflags)?;
            Ok(ibv_xrcd { context: context.as_ptr() })
        })
    })
}

pub extern "C" fn close_xrcd(domain: Handle<ibv_xrcd>) -> c_int {
    or_errno(domain.destroy())
}

fn create(
    pd: &Handle<ibv_pd>,
    srq_context: *mut c_void,
    attributes: ibv_srq_attr,
    domain_and_cq: Option<(Id, Id)>,
) -> Result<Handle<ibv_srq>> {
    let (domain, cq) = domain_and_cq.unzip();
    pd.create(&[Some(pd.id()), domain, cq], |state, id| {
        state.create_srq(id, pd.id(), attributes, domain_and_cq)?;
        let (context, pd) = (pd.context(), pd.as_ptr());
        Ok(ibv_srq { context, srq_context, pd, handle: id.0, ..ibv_srq::default() })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_srq(
    pd: Handle<ibv_pd>,
    given: &ibv_srq_init_attr,
) -> Option<Handle<ibv_srq>> {
    or_null(|| create(&pd, given.srq_context, given.attr, None))
}

pub extern "C" fn create_srq_ex(
    _: Handle<ibv_context>,
    given: &ibv_srq_init_attr_ex,
) -> Option<Handle<ibv_srq>> {
    const ACTION: &str = "create an SRQ";
    let has = |bit| given.comp_mask & bit != 0;
    let missing = || DeviceError::invalid(ACTION, "it needs a PD, and for XRC a domain and a CQ");
    or_null(|| {
        // SAFETY: a member that the mask names is null or an object that the program holds.
        let pd = has(IBV_SRQ_INIT_ATTR_PD).then(|| unsafe { Handle::from_raw(given.pd) });
        let pd = pd.flatten().ok_or_else(missing)?;
        let domain_and_cq = match has(IBV_SRQ_INIT_ATTR_TYPE).then_some(given.srq_type) {
            None | Some(IBV_SRQT_BASIC) => None,
            Some(IBV_SRQT_XRC) if has(IBV_SRQ_INIT_ATTR_XRCD) && has(IBV_SRQ_INIT_ATTR_CQ) => {
                // SAFETY: as for the PD.
                let (domain, cq) = unsafe { (pd.sibling(given.xrcd)?, pd.sibling(given.cq)?) };
                Some(domain.zip(cq).ok_or_else(missing)?)
            }
            Some(IBV_SRQT_XRC) => return Err(missing()),
            Some(_) => return Err(DeviceError::unsupported(ACTION, "there is no tag matching")),
        };
        // rdma-core drops an XRC SRQ's user pointer, so a program must not count on it here.
        let srq_context = if domain_and_cq.is_some() { null_mut() } else { given.srq_context };
        create(&pd, srq_context, given.attr, domain_and_cq)
    })
}

pub extern "C" fn get_srq_num(srq: Handle<ibv_srq>, out: Out<'_, u32>) -> c_int {
    or_errno(deliver(out, srq.adapter().lock().srq_number(srq.id()).map(|number| number.get())))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_srq(srq: Handle<ibv_srq>, given: &ibv_srq_attr, mask: c_int) -> c_int {
    match mask {
        0 => 0,
        IBV_SRQ_LIMIT => {
            or_errno(srq.adapter().change(|state| state.arm_srq(srq.id(), given.srq_limit)))
        }
        _ => report(DeviceError::unsupported("modify an SRQ", "only its limit can change")),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_srq(srq: Handle<ibv_srq>, out: Out<'_, ibv_srq_attr>) -> c_int {
    out.write(srq.adapter().lock().query_srq(srq.id()));
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_srq(srq: Handle<ibv_srq>) -> c_int {
    or_errno(srq.destroy())
}
