//! Finding, opening and querying the one device, and its async events.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use verbline_transport::device::{EventKind, Result};
use verbline_transport::verbs::abi::*;

use super::address::check_index;
use super::{Handle, Out, cq, deliver, or_errno, or_minus_one, or_null, post, qp, srq};
use crate::adapter::{Adapter, MAX_SGE};

const NAME: &CStr = c"verbline0";
/// A locally administered EUI-64.
const GUID: u64 = u64::from_ne_bytes(*b"\x02verblin");
/// What is reported for objects that only memory limits.
const MANY: c_int = 1 << 16;

fn c_text<const N: usize>(text: &[u8]) -> [c_char; N] {
    std::array::from_fn(|at| text.get(at).map_or(0, |byte| *byte as c_char))
}

/// Devices outlive their list, so the one structure is made once and never freed.
fn device() -> *mut ibv_device {
    static ADDRESS: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
        Box::into_raw(Box::new(ibv_device {
            node_type: IBV_NODE_CA,
            transport_type: IBV_TRANSPORT_IB,
            name: c_text(NAME.to_bytes()),
            dev_name: c_text(NAME.to_bytes()),
            ..ibv_device::default()
        }))
        .expose_provenance()
    });
    ptr::with_exposed_provenance_mut(*ADDRESS)
}

type DeviceList = Box<[*mut ibv_device; 2]>;

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_list(count: Option<Out<'_, c_int>>) -> DeviceList {
    if let Some(count) = count {
        count.write(1);
    }
    Box::new([device(), ptr::null_mut()])
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(list: Option<DeviceList>) {
    drop(list);
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(device: &ibv_device) -> *const c_char {
    device.name.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_guid(_: &ibv_device) -> u64 {
    GUID
}

/// -1 says that the kernel has no index for it.
#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_index(_: &ibv_device) -> c_int {
    -1
}

/// Nothing is pinned, so a fork cannot disturb the parent. The child has no adapter threads.
#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> c_int {
    IBV_FORK_UNNEEDED
}

/// The functions that `verbs.h` calls inline. For the entries that are null, and those beyond
/// `sz`, it reports EOPNOTSUPP or falls back to an export by itself.
fn tables(context: ibv_context) -> verbs_context {
    macro_rules! entry {
        ($function:path) => {
            // SAFETY: the function differs from the entry's type only in taking references and
            // handles for pointers, which are passed alike.
            unsafe { std::mem::transmute::<*const (), Option<_>>($function as *const ()) }
        };
    }
    let ops = ibv_context_ops {
        poll_cq: entry!(cq::poll_cq),
        req_notify_cq: entry!(cq::req_notify_cq),
        post_send: entry!(post::post_send),
        post_recv: entry!(post::post_receives::<ibv_qp>),
        post_srq_recv: entry!(post::post_receives::<ibv_srq>),
        ..ibv_context_ops::default()
    };
    verbs_context {
        create_qp_ex: entry!(qp::create_qp_ex),
        get_srq_num: entry!(srq::get_srq_num),
        create_srq_ex: entry!(srq::create_srq_ex),
        open_xrcd: entry!(srq::open_xrcd),
        close_xrcd: entry!(srq::close_xrcd),
        sz: size_of::<verbs_context>(),
        context: ibv_context { ops, abi_compat: VERBS_ABI_IS_EXTENDED, ..context },
        ..verbs_context::default()
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_open_device(device: *mut ibv_device) -> Option<Handle<ibv_context>> {
    let adapter = or_null(Adapter::open)?;
    let async_fd = adapter.lock().async_descriptor();
    let context =
        ibv_context { device, cmd_fd: -1, async_fd, num_comp_vectors: 1, ..Default::default() };
    Some(Handle::open(adapter, tables(context)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_close_device(context: Handle<ibv_context>) -> c_int {
    context.close();
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_device(
    context: Handle<ibv_context>,
    out: Out<'_, ibv_device_attr>,
) -> c_int {
    let info = context.adapter().device.info();
    out.write(ibv_device_attr {
        fw_ver: c_text(env!("CARGO_PKG_VERSION").as_bytes()),
        node_guid: GUID,
        sys_image_guid: GUID,
        max_mr_size: u64::MAX,
        page_size_cap: rustix::param::page_size() as u64,
        device_cap_flags: IBV_DEVICE_XRC | IBV_DEVICE_RC_RNR_NAK_GEN,
        max_qp_wr: info.max_qp_depth as c_int,
        max_cqe: info.max_cq_entries as c_int,
        max_srq_wr: info.max_srq_depth as c_int,
        max_sge: MAX_SGE as c_int,
        max_srq_sge: MAX_SGE as c_int,
        max_qp: MANY,
        max_cq: MANY,
        max_mr: MANY,
        max_pd: MANY,
        max_ah: MANY,
        max_srq: MANY,
        max_sge_rd: MAX_SGE as c_int,
        max_qp_rd_atom: context.adapter().port.max_reads.into(),
        max_qp_init_rd_atom: context.adapter().port.max_reads.into(),
        max_pkeys: 1,
        phys_port_cnt: 1,
        ..ibv_device_attr::default()
    });
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_port(
    context: Handle<ibv_context>,
    port: u8,
    out: *mut ibv_port_attr,
) -> c_int {
    const LINK_UP: u8 = 5;
    let attributes = ibv_port_attr {
        state: IBV_PORT_ACTIVE,
        max_mtu: IBV_MTU_4096,
        active_mtu: IBV_MTU_256 + context.adapter().port.mtu as u32,
        gid_tbl_len: 1,
        max_msg_sz: context.adapter().device.info().max_transfer_len,
        pkey_tbl_len: 1,
        lid: context.adapter().port.address.lid.0,
        // The codes for one lane, 1X and 2.5 Gb/s: the least that can be said.
        max_vl_num: 1,
        active_width: 1,
        active_speed: 1,
        phys_state: LINK_UP,
        link_layer: IBV_LINK_LAYER_INFINIBAND,
        ..ibv_port_attr::default()
    };
    let oldest_size = std::mem::offset_of!(ibv_port_attr, port_cap_flags2);
    or_errno(check_index(port.into(), 0).map(|()| {
        // SAFETY: the caller's structure is at least as long as that of the oldest header.
        unsafe { out.cast::<u8>().copy_from((&raw const attributes).cast(), oldest_size) }
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_async_event(
    context: Handle<ibv_context>,
    out: Out<'_, ibv_async_event>,
) -> c_int {
    let event: Result<_> = context.adapter().next_async_event().map(|(address, kind)| {
        // Without an object, the element is the port's number.
        let element = ptr::with_exposed_provenance_mut(address.unwrap_or(1));
        ibv_async_event { element, event_type: kind.code() }
    });
    or_minus_one(deliver(out, event))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    fn acknowledge<C>(element: *mut c_void) {
        // SAFETY: an object lives until its events are acknowledged, and the event's type says
        // what kind it is.
        if let Some(object) = unsafe { Handle::<C>::from_raw(element.cast()) } {
            object.acknowledge(1);
        }
    }
    use EventKind::*;
    match EventKind::from_code(event.event_type) {
        CqError => acknowledge::<ibv_cq>(event.element),
        SrqError | SrqLimitReached => acknowledge::<ibv_srq>(event.element),
        QpFatal
        | QpRequestError
        | QpAccessError
        | CommunicationEstablished
        | SendQueueDrained
        | PathMigrated
        | PathMigrationError
        | LastWqeReached => acknowledge::<ibv_qp>(event.element),
        _ => {}
    }
}
