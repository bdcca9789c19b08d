//! Walking the program's lists of work requests.

use std::ffi::c_int;

use verbline_transport::device::{DeviceError, Direction, QKey, QpNumber, Remote, RemoteKey};
use verbline_transport::device::{Result, SrqNumber};
use verbline_transport::verbs::abi::*;

use super::{Handle, Out, report};
use crate::adapter::send::{Destination, Request};

/// Posts each request of a list in turn, and names the first that is refused.
fn walk<Wr>(
    mut next: *mut Wr,
    bad: Out<'_, *mut Wr>,
    mut post: impl FnMut(&Wr) -> Result<*mut Wr>,
) -> c_int {
    // SAFETY: the program's list ends in null, and is left alone during the call.
    while let Some(request) = unsafe { next.as_ref() } {
        match post(request) {
            Ok(following) => next = following,
            Err(error) => {
                bad.write(next);
                return report(error);
            }
        }
    }
    0
}

/// # Safety
///
/// `first` must point to `count` entries, if that is positive.
unsafe fn entries<'a>(first: *const ibv_sge, count: c_int) -> Result<&'a [ibv_sge]> {
    match count {
        ..0 => Err(DeviceError::invalid("post a request", "num_sge is negative")),
        0 => Ok(&[]),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { std::slice::from_raw_parts(first, count as usize) }),
    }
}

/// For a QP or an SRQ.
pub extern "C" fn post_receives<Queue>(
    queue: Handle<Queue>,
    first: *mut ibv_recv_wr,
    bad: Out<'_, *mut ibv_recv_wr>,
) -> c_int {
    queue.adapter().change(|state| {
        walk(first, bad, |request| {
            // SAFETY: the request describes its own array.
            let list = unsafe { entries(request.sg_list, request.num_sge) }?;
            state.post_receive(queue.id(), request.wr_id, list).map(|()| request.next)
        })
    })
}

fn destination(qp: &Handle<ibv_qp>, request: &ibv_send_wr) -> Result<Destination> {
    // SAFETY: the QP is alive, and its type never changes.
    Ok(match unsafe { (*qp.as_ptr()).qp_type } {
        IBV_QPT_XRC_SEND => Destination::Srq(SrqNumber::new(request.remote_srqn)),
        IBV_QPT_UD => {
            // SAFETY: a send on a UD QP uses this member, and the program holds the handle.
            let (ud, ah) = unsafe { (request.wr.ud, qp.sibling(request.wr.ud.ah)?) };
            let ah = ah.ok_or_else(|| DeviceError::invalid("post a datagram", "its AH is null"))?;
            Destination::Datagram {
                ah,
                qp: QpNumber::new(ud.remote_qpn),
                qkey: QKey(ud.remote_qkey),
            }
        }
        _ => Destination::Connected,
    })
}

/// `None` for a send.
fn transfer(request: &ibv_send_wr) -> Result<Option<(Direction, Remote)>> {
    let direction = match request.opcode {
        IBV_WR_SEND => return Ok(None),
        IBV_WR_RDMA_READ => Direction::Read,
        IBV_WR_RDMA_WRITE => Direction::Write,
        _ => {
            let cause = "the only opcodes are SEND, READ and WRITE";
            return Err(DeviceError::unsupported("post a request", cause));
        }
    };
    // SAFETY: these opcodes use this member.
    let rdma = unsafe { request.wr.rdma };
    Ok(Some((direction, Remote { address: rdma.remote_addr, key: RemoteKey(rdma.rkey) })))
}

pub extern "C" fn post_send(
    qp: Handle<ibv_qp>,
    first: *mut ibv_send_wr,
    bad: Out<'_, *mut ibv_send_wr>,
) -> c_int {
    walk(first, bad, |given| {
        let transfer = transfer(given)?;
        // SAFETY: the QP is alive, and its type never changes.
        if transfer.is_some() && unsafe { (*qp.as_ptr()).qp_type } == IBV_QPT_UD {
            return Err(DeviceError::invalid("post a request", "UD has no READ or WRITE"));
        }
        let request = Request {
            transfer,
            fenced: given.send_flags & IBV_SEND_FENCE != 0,
            wr_id: given.wr_id,
            // SAFETY: the request describes its own array.
            list: unsafe { entries(given.sg_list, given.num_sge) }?,
            destination: destination(&qp, given)?,
            signalled: given.send_flags & IBV_SEND_SIGNALED != 0,
            inline: given.send_flags & IBV_SEND_INLINE != 0,
        };
        // SAFETY: the program keeps inline data readable during the call.
        unsafe { qp.adapter().post_send(qp.id(), &request) }.map(|()| given.next)
    })
}
