//! The little that a C program would write around the verbs. Objects are left to the process.

use std::ffi::{c_int, c_void};
use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use verbline_shim as _;
use verbline_transport::verbs::abi::*;

// SAFETY: these are the C signatures. The tests pass only live objects, so that calls need no
// `unsafe` each.
unsafe extern "C" {
    safe fn ibv_get_device_list(count: *mut c_int) -> &'static [*mut ibv_device; 2];
    safe fn ibv_open_device(device: *mut ibv_device) -> &'static ibv_context;
    safe fn ibv_query_port(context: &ibv_context, port: u8, out: &mut ibv_port_attr) -> c_int;
    pub safe fn ibv_alloc_pd(context: &ibv_context) -> *mut ibv_pd;
    pub safe fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int;
    safe fn ibv_reg_mr(pd: *mut ibv_pd, start: *mut u8, len: usize, access: u32) -> *mut ibv_mr;
    pub safe fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int;
    pub safe fn ibv_create_cq(
        context: &ibv_context,
        entries: c_int,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        vector: c_int,
    ) -> *mut ibv_cq;
    pub safe fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int;
    pub safe fn ibv_create_comp_channel(context: &ibv_context) -> *mut ibv_comp_channel;
    pub safe fn ibv_get_cq_event(
        channel: *mut ibv_comp_channel,
        cq: &mut *mut ibv_cq,
        cq_context: &mut *mut c_void,
    ) -> c_int;
    pub safe fn ibv_ack_cq_events(cq: *mut ibv_cq, count: u32);
    safe fn ibv_modify_qp(qp: *mut ibv_qp, attributes: &ibv_qp_attr, mask: c_int) -> c_int;
    safe fn ibv_query_qp(
        qp: *mut ibv_qp,
        out: &mut ibv_qp_attr,
        mask: c_int,
        made_with: &mut ibv_qp_init_attr,
    ) -> c_int;
    pub safe fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int;
    pub safe fn ibv_attach_mcast(qp: *mut ibv_qp, group: &ibv_gid, lid: u16) -> c_int;
}

/// A copy of one of the shim's objects.
pub fn read<T: Copy>(object: *mut T) -> T {
    assert!(!object.is_null(), "{}", std::io::Error::last_os_error());
    // SAFETY: the tests read no object that they have destroyed.
    unsafe { *object }
}

/// Calls an entry of a context's tables.
macro_rules! call {
    ($entry:expr, $($argument:expr),*) => {{
        let function = $entry.unwrap();
        // SAFETY: the arguments are live objects and local structures, as the entry requires.
        unsafe { function($($argument),*) }
    }};
}

pub struct Buffer {
    pub mr: *mut ibv_mr,
    start: *mut u8,
    key: u32,
    len: usize,
}

impl Buffer {
    pub fn new(pd: *mut ibv_pd, contents: &[u8], access: u32) -> Self {
        let (start, len) = (contents.to_vec().leak().as_mut_ptr(), contents.len());
        let mr = ibv_reg_mr(pd, start, len, access);
        Self { mr, start, key: read(mr).lkey, len }
    }

    pub fn entry(&self, offset: u64, length: u32) -> ibv_sge {
        ibv_sge { addr: self.start.expose_provenance() as u64 + offset, length, lkey: self.key }
    }

    pub fn contents(&self) -> Vec<u8> {
        // SAFETY: the bytes were leaked, and the tests look only once their receives have ended.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }.to_vec()
    }
}

/// A context with a PD and a CQ.
pub struct Program {
    pub context: &'static ibv_context,
    table: verbs_context,
    lid: u16,
    pub pd: *mut ibv_pd,
    pub cq: *mut ibv_cq,
}

impl Program {
    pub fn new() -> Self {
        let context = ibv_open_device(ibv_get_device_list(null_mut())[0]);
        let mut port = ibv_port_attr::default();
        assert_eq!(ibv_query_port(context, 1, &mut port), 0);
        let pd = ibv_alloc_pd(context);
        let table =
            read(pd).context.wrapping_byte_sub(std::mem::offset_of!(verbs_context, context));
        let cq = ibv_create_cq(context, 16, null_mut(), null_mut(), 0);
        Self { context, table: read(table.cast()), lid: port.lid, pd, cq }
    }

    pub fn buffer(&self, contents: &[u8]) -> Buffer {
        Buffer::new(self.pd, contents, IBV_ACCESS_LOCAL_WRITE)
    }

    pub fn domain(&self, fd: RawFd, oflags: c_int) -> Result<*mut ibv_xrcd, c_int> {
        let comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        let mut attributes = ibv_xrcd_init_attr { comp_mask, fd, oflags };
        let domain = call!(self.table.open_xrcd, read(self.pd).context, &mut attributes);
        let errno = std::io::Error::last_os_error().raw_os_error().unwrap();
        if domain.is_null() { Err(errno) } else { Ok(domain) }
    }

    pub fn close_domain(&self, domain: *mut ibv_xrcd) -> c_int {
        call!(self.table.close_xrcd, domain)
    }

    /// An XRC SRQ with one receive posted, and its number.
    pub fn xrc_srq(&self, xrcd: *mut ibv_xrcd, mut entry: ibv_sge) -> u32 {
        let mut attributes = ibv_srq_init_attr_ex {
            attr: ibv_srq_attr { max_wr: 4, max_sge: 1, srq_limit: 0 },
            comp_mask: IBV_SRQ_INIT_ATTR_TYPE
                | IBV_SRQ_INIT_ATTR_PD
                | IBV_SRQ_INIT_ATTR_XRCD
                | IBV_SRQ_INIT_ATTR_CQ,
            srq_type: IBV_SRQT_XRC,
            pd: self.pd,
            xrcd,
            cq: self.cq,
            ..Default::default()
        };
        let srq = call!(self.table.create_srq_ex, read(self.pd).context, &mut attributes);
        let mut request = ibv_recv_wr { sg_list: &mut entry, num_sge: 1, ..Default::default() };
        assert_eq!(call!(self.context.ops.post_srq_recv, srq, &mut request, &mut null_mut()), 0);
        let mut number = 0;
        assert_eq!(call!(self.table.get_srq_num, srq, &mut number), 0);
        number
    }

    /// A QP with four slots and two SGEs each way. Only an XRC receive QP uses `xrcd`.
    pub fn qp(&self, qp_type: u32, xrcd: *mut ibv_xrcd) -> *mut ibv_qp {
        let (max_send_wr, max_recv_wr, max_send_sge, max_recv_sge) = (4, 4, 2, 2);
        let mut attributes = ibv_qp_init_attr_ex {
            send_cq: self.cq,
            recv_cq: self.cq,
            cap: ibv_qp_cap {
                max_send_wr,
                max_recv_wr,
                max_send_sge,
                max_recv_sge,
                max_inline_data: 0,
            },
            qp_type,
            comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD,
            pd: self.pd,
            xrcd,
            ..Default::default()
        };
        call!(self.table.create_qp_ex, read(self.pd).context, &mut attributes)
    }

    pub fn receive(&self, qp: *mut ibv_qp, list: &mut [ibv_sge]) {
        let (sg_list, num_sge) = (list.as_mut_ptr(), list.len() as c_int);
        let mut request = ibv_recv_wr { sg_list, num_sge, ..Default::default() };
        assert_eq!(call!(self.context.ops.post_recv, qp, &mut request, &mut null_mut()), 0);
    }

    pub fn post(&self, qp: *mut ibv_qp, request: ibv_send_wr, list: &mut [ibv_sge]) -> c_int {
        let (sg_list, num_sge) = (list.as_mut_ptr(), list.len() as c_int);
        let mut request = ibv_send_wr { sg_list, num_sge, ..request };
        call!(self.context.ops.post_send, qp, &mut request, &mut null_mut())
    }

    pub fn arm(&self) {
        assert_eq!(call!(self.context.ops.req_notify_cq, self.cq, 0), 0);
    }

    pub fn completion(&self) -> ibv_wc {
        let (start, mut wc) = (Instant::now(), ibv_wc::default());
        while call!(self.context.ops.poll_cq, self.cq, 1, &mut wc) != 1 {
            assert!(start.elapsed() < Duration::from_secs(30), "no completion came");
        }
        wc
    }

    /// Takes `qp`, of any program, to RTS with `peer`, of this one, as its destination.
    pub fn admit(&self, qp: *mut ibv_qp, peer: *mut ibv_qp) {
        let (responder, requester) = match read(qp).qp_type {
            IBV_QPT_XRC_SEND => (0, !0),
            IBV_QPT_XRC_RECV => (!0, 0),
            _ => (!0, !0),
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let retries = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
        for (qp_state, mask) in [
            (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
            (IBV_QPS_RTR, path | responder & (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)),
            (IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | requester & retries),
        ] {
            let attributes = ibv_qp_attr {
                qp_state,
                port_num: 1,
                ah_attr: ibv_ah_attr { dlid: self.lid, port_num: 1, ..Default::default() },
                path_mtu: IBV_MTU_1024,
                dest_qp_num: read(peer).qp_num,
                min_rnr_timer: 12,
                timeout: 14,
                rnr_retry: 7,
                ..Default::default()
            };
            assert_eq!(ibv_modify_qp(qp, &attributes, IBV_QP_STATE | mask), 0);
        }
    }
}

pub fn state(qp: *mut ibv_qp) -> u32 {
    let mut attributes = ibv_qp_attr::default();
    assert_eq!(ibv_query_qp(qp, &mut attributes, IBV_QP_STATE, &mut Default::default()), 0);
    attributes.qp_state
}

/// A signalled SEND.
pub fn send(wr_id: u64) -> ibv_send_wr {
    ibv_send_wr { wr_id, opcode: IBV_WR_SEND, send_flags: IBV_SEND_SIGNALED, ..Default::default() }
}
