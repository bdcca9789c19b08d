//! CQs and completion channels.

use std::ffi::{c_int, c_void};
use std::ptr;

use verbline_transport::device::DeviceError;
use verbline_transport::verbs::abi::*;

use super::{Handle, Out, or_errno, or_minus_one, or_null, report};

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(
    context: Handle<ibv_context>,
) -> Option<Handle<ibv_comp_channel>> {
    or_null(|| {
        context.create(&[], |state, id| {
            let fd = state.create_channel(id)?;
            Ok(ibv_comp_channel { context: context.as_ptr(), fd, refcnt: 0 })
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_comp_channel(channel: Handle<ibv_comp_channel>) -> c_int {
    or_errno(channel.destroy())
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_cq(
    context: Handle<ibv_context>,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> Option<Handle<ibv_cq>> {
    or_null(|| {
        if vector != 0 {
            return Err(DeviceError::invalid("create a CQ", "the only completion vector is 0"));
        }
        // SAFETY: the channel is null or one that the program holds.
        let channel_id = unsafe { context.sibling(channel) }?;
        context.create(&[channel_id], |state, id| {
            state.create_cq(id, cqe, channel_id)?;
            let context = context.as_ptr();
            Ok(ibv_cq { context, channel, cq_context, handle: id.0, cqe, ..ibv_cq::default() })
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_resize_cq(cq: Handle<ibv_cq>, cqe: c_int) -> c_int {
    let mut state = cq.adapter().lock();
    // SAFETY: the CQ is alive, and the lock keeps other resizes out.
    or_errno(state.resize_cq(cq.id(), cqe).map(|()| unsafe { (*cq.as_ptr()).cqe = cqe }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_cq(cq: Handle<ibv_cq>) -> c_int {
    or_errno(cq.destroy())
}

pub extern "C" fn poll_cq(cq: Handle<ibv_cq>, room: c_int, out: *mut ibv_wc) -> c_int {
    let mut state = cq.adapter().lock();
    let mut count = 0;
    while count < room {
        match state.poll_cq(cq.id()) {
            // SAFETY: the program's array has room for that many.
            Ok(Some(wc)) => unsafe { out.add(count as usize).write(wc) },
            Ok(None) => break,
            Err(error) => return -report(error),
        }
        count += 1;
    }
    drop(state);
    if count == 0 {
        // A program that spins here is waiting for the progress threads, which need a core too.
        std::thread::yield_now();
    }
    count
}

pub extern "C" fn req_notify_cq(cq: Handle<ibv_cq>, solicited_only: c_int) -> c_int {
    if solicited_only != 0 {
        return report(DeviceError::unsupported("arm a CQ", "sends carry no solicited flag"));
    }
    cq.adapter().lock().arm_cq(cq.id());
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_cq_event(
    channel: Handle<ibv_comp_channel>,
    cq_out: Out<'_, *mut ibv_cq>,
    context_out: Out<'_, *mut c_void>,
) -> c_int {
    or_minus_one(channel.adapter().next_notification(channel.id()).map(|address| {
        let cq = *cq_out.write(ptr::with_exposed_provenance_mut(address));
        // SAFETY: the CQ lives until this event is acknowledged.
        context_out.write(unsafe { (*cq).cq_context });
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(cq: Handle<ibv_cq>, count: u32) {
    cq.acknowledge(count);
}
