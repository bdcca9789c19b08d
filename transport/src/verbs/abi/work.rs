//! Work requests and completions.

use std::ffi::c_int;

use super::ibv_ah;

structures! {
    struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }

    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        wr: send_wr_remote,
        remote_srqn as "qp_type.xrc.remote_srqn": u32,
        _bind_mw as "bind_mw": [u64; 6],
    }

    union send_wr_remote as "MEMBER_TYPE(struct ibv_send_wr, wr)" {
        rdma: send_wr_rdma,
        _atomic as "atomic": [u64; 4],
        ud: send_wr_ud,
    }

    struct send_wr_rdma as "MEMBER_TYPE(struct ibv_send_wr, wr.rdma)" {
        remote_addr: u64,
        rkey: u32,
    }

    struct send_wr_ud as "MEMBER_TYPE(struct ibv_send_wr, wr.ud)" {
        ah: *mut ibv_ah,
        remote_qpn: u32,
        remote_qkey: u32,
    }

    struct ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }
}
