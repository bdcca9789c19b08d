//! Protection domains and memory regions.

use std::ffi::{c_int, c_void};

use verbline_transport::device::DeviceError;
use verbline_transport::verbs::abi::*;

use super::{Handle, or_errno, or_null};

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: Handle<ibv_context>) -> Option<Handle<ibv_pd>> {
    or_null(|| context.create(&[], |_, id| Ok(ibv_pd { context: context.as_ptr(), handle: id.0 })))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(pd: Handle<ibv_pd>) -> c_int {
    or_errno(pd.destroy())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr(
    pd: Handle<ibv_pd>,
    addr: *mut c_void,
    length: usize,
    access: u32,
) -> Option<Handle<ibv_mr>> {
    let start = addr.expose_provenance() as u64;
    let addresses = start..start.wrapping_add(length as u64);
    or_null(|| {
        pd.create(&[Some(pd.id())], |state, id| {
            // SAFETY: the program keeps memory mapped, with the rights it claims, while registered.
            let rkey = unsafe { state.register(id, pd.id(), addresses, access) }?.0;
            let (context, key) = (pd.context(), id.0);
            Ok(ibv_mr { context, pd: pd.as_ptr(), addr, length, handle: key, lkey: key, rkey })
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova(
    pd: Handle<ibv_pd>,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> Option<Handle<ibv_mr>> {
    if iova != addr.addr() as u64 {
        let cause = "a region is addressed only by its virtual address";
        return or_null(|| Err(DeviceError::unsupported("register memory", cause)));
    }
    ibv_reg_mr(pd, addr, length, access)
}

/// What the macro `ibv_reg_mr` calls when its flags are not constant.
#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova2(
    pd: Handle<ibv_pd>,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> Option<Handle<ibv_mr>> {
    ibv_reg_mr_iova(pd, addr, length, iova, access)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dereg_mr(mr: Handle<ibv_mr>) -> c_int {
    or_errno(mr.destroy())
}
