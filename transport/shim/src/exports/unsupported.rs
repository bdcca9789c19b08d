//! The rest of the exports that take our objects. Each fails with EOPNOTSUPP, in the way that its
//! manual page gives for failing. In the C calling convention they need not declare the arguments
//! that they ignore.

use std::ffi::{c_int, c_void};

use verbline_transport::device::DeviceError;

use super::report;

macro_rules! unsupported {
    ($($type:ty = $failure:expr => $($name:ident)+;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            let action = concat!("call ", stringify!($name));
            report(DeviceError::unsupported(action, "the software device has no such thing"));
            $failure
        }
    )+)*};
}

unsupported! {
    c_int = libc::EOPNOTSUPP => ibv_attach_mcast ibv_detach_mcast ibv_query_ece ibv_set_ece;
    c_int = -libc::EOPNOTSUPP => ibv_resolve_eth_l2_from_gid;
    // IBV_REREG_MR_ERR_INPUT: the old region is still valid.
    c_int = -1 => ibv_rereg_mr;
    // "Not in order" is always a safe answer.
    c_int = 0 => ibv_query_qp_data_in_order;
    *mut c_void = std::ptr::null_mut() =>
        ibv_import_device ibv_import_pd ibv_import_mr ibv_import_dm
        ibv_reg_dmabuf_mr ibv_qp_to_qp_ex;
    () = () => ibv_unimport_pd ibv_unimport_mr ibv_unimport_dm;
}
