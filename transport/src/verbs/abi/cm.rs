//! As much of librdmacm as joining a multicast group takes.

use std::ffi::{c_int, c_void};

use super::{ibv_ah_attr, ibv_context};

structures! {
    struct rdma_event_channel {
        fd: c_int,
    }

    /// Only the first member: the library allocates the whole.
    struct rdma_cm_id {
        verbs: *mut ibv_context,
    }

    struct rdma_ud_param {
        private_data: *const c_void,
        private_data_len: u8,
        ah_attr: ibv_ah_attr,
        qp_num: u32,
        qkey: u32,
    }

    struct rdma_cm_event {
        id: *mut rdma_cm_id,
        listen_id: *mut rdma_cm_id,
        event: u32,
        status: c_int,
        ud as "param.ud": rdma_ud_param,
    }
}
