//! The port's one GID and one P_Key, and address handles.

use std::ffi::{c_int, c_uint};

use verbline_transport::device::{DeviceError, GRH_LEN, Result};
use verbline_transport::verbs::abi::*;

use super::{Handle, Out, deliver, or_errno, or_minus_one, or_null};
use crate::adapter::attributes;

const DEFAULT_PKEY: u16 = 0xffff;

pub fn check_index(port: u32, index: u32) -> Result<()> {
    let cause = "there is only port 1, and each of its tables has only entry 0";
    (port == 1 && index == 0).then_some(()).ok_or_else(|| DeviceError::invalid("query", cause))
}

fn gid_entry(context: &Handle<ibv_context>, port: u32, index: u32) -> Result<ibv_gid_entry> {
    check_index(port, index)?;
    let gid = ibv_gid { raw: context.adapter().port.address.gid.0 };
    Ok(ibv_gid_entry { gid, port_num: port, gid_type: IBV_GID_TYPE_IB, ..Default::default() })
}

/// The checks that the two newer GID queries share.
fn check_layout(flags: u32, entry_size: usize) -> Result<()> {
    let known = flags == 0 && entry_size >= size_of::<ibv_gid_entry>();
    known.then_some(()).ok_or_else(|| DeviceError::invalid("query a GID", "unknown flags or size"))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid(
    context: Handle<ibv_context>,
    port: u8,
    index: c_int,
    out: Out<'_, ibv_gid>,
) -> c_int {
    or_minus_one(deliver(
        out,
        gid_entry(&context, port.into(), index as u32).map(|entry| entry.gid),
    ))
}

/// Private to rdma-core, whose `ibv_devinfo` calls it.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_gid_type(
    context: Handle<ibv_context>,
    port: u8,
    index: c_uint,
    out: Out<'_, u32>,
) -> c_int {
    or_minus_one(deliver(out, gid_entry(&context, port.into(), index).map(|entry| entry.gid_type)))
}

#[unsafe(no_mangle)]
extern "C" fn _ibv_query_gid_ex(
    context: Handle<ibv_context>,
    port: u32,
    index: u32,
    out: Out<'_, ibv_gid_entry>,
    flags: u32,
    entry_size: usize,
) -> c_int {
    let entry = check_layout(flags, entry_size).and_then(|()| gid_entry(&context, port, index));
    or_errno(deliver(out, entry))
}

#[unsafe(no_mangle)]
extern "C" fn _ibv_query_gid_table(
    context: Handle<ibv_context>,
    first: Option<Out<'_, ibv_gid_entry>>,
    room: usize,
    flags: u32,
    entry_size: usize,
) -> isize {
    let errno = first
        .filter(|_| room > 0)
        .map_or(libc::EINVAL, |out| _ibv_query_gid_ex(context, 1, 0, out, flags, entry_size));
    if errno == 0 { 1 } else { -errno as isize }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_pkey(
    _: Handle<ibv_context>,
    port: u8,
    index: c_int,
    out: Out<'_, u16>,
) -> c_int {
    or_minus_one(deliver(out, check_index(port.into(), index as u32).map(|()| DEFAULT_PKEY)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_pkey_index(_: Handle<ibv_context>, port: u8, pkey: u16) -> c_int {
    or_minus_one(check_index(port.into(), u32::from(pkey != DEFAULT_PKEY)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: Handle<ibv_pd>, route: &ibv_ah_attr) -> Option<Handle<ibv_ah>> {
    or_null(|| {
        let cause = "it must start from port 1 and GID index 0";
        let path = attributes::path(*route)
            .ok_or_else(|| DeviceError::invalid("create an address handle", cause))?;
        pd.create(&[Some(pd.id())], |state, id| {
            state.create_ah(id, &path)?;
            Ok(ibv_ah { context: pd.context(), pd: pd.as_ptr(), handle: id.0 })
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_ah(ah: Handle<ibv_ah>) -> c_int {
    or_errno(ah.destroy())
}

/// The way back to the sender of a datagram.
fn reply_route(wc: &ibv_wc, grh: Option<&[u8; GRH_LEN]>, port_num: u8) -> ibv_ah_attr {
    let mut route = ibv_ah_attr { dlid: wc.slid, sl: wc.sl, port_num, ..ibv_ah_attr::default() };
    if let Some(grh) = grh.filter(|_| wc.wc_flags & IBV_WC_GRH != 0) {
        route.is_global = 1;
        route.grh.hop_limit = u8::MAX;
        route.grh.dgid.raw.copy_from_slice(&grh[8..24]);
    }
    route
}

#[unsafe(no_mangle)]
extern "C" fn ibv_init_ah_from_wc(
    _: Handle<ibv_context>,
    port: u8,
    wc: &ibv_wc,
    grh: Option<&[u8; GRH_LEN]>,
    out: Out<'_, ibv_ah_attr>,
) -> c_int {
    or_minus_one(deliver(out, check_index(port.into(), 0).map(|()| reply_route(wc, grh, port))))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah_from_wc(
    pd: Handle<ibv_pd>,
    wc: &ibv_wc,
    grh: Option<&[u8; GRH_LEN]>,
    port: u8,
) -> Option<Handle<ibv_ah>> {
    ibv_create_ah(pd, &reply_route(wc, grh, port))
}
