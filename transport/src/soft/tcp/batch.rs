//! Many UDP datagrams in one system call.

use std::net::{SocketAddr, UdpSocket};
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::net::SocketAddrAny;

use super::wire::DatagramHeader;
use crate::device::Mtu;

const BATCH_LEN: usize = 16;
const MAX_DATAGRAM_LEN: usize = size_of::<DatagramHeader>() + Mtu::B4096.bytes();

/// Datagrams that will leave through one socket.
#[derive(Default)]
pub(super) struct Departures {
    bytes: Vec<u8>,
    datagrams: Vec<(SocketAddrAny, Range<usize>)>,
}

impl Departures {
    pub fn is_full(&self) -> bool {
        self.datagrams.len() == BATCH_LEN
    }

    pub fn push(&mut self, to: SocketAddr, header: &[u8], payload: &[u8]) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(header);
        self.bytes.extend_from_slice(payload);
        self.datagrams.push((to.into(), start..self.bytes.len()));
    }

    /// A datagram that the kernel refuses is lost, and the others still go.
    pub fn send(&mut self, socket: &UdpSocket) {
        let (mut pieces, mut messages) = blank_messages();
        let slots = pieces.iter_mut().zip(&mut messages);
        for ((piece, message), (to, range)) in slots.zip(&self.datagrams) {
            point(message, piece, &mut self.bytes[range.clone()]);
            message.msg_hdr.msg_name = to.as_ptr().cast_mut().cast();
            message.msg_hdr.msg_namelen = to.addr_len();
        }
        let mut rest = &mut messages[..self.datagrams.len()];
        while !rest.is_empty() {
            // SAFETY: each message points to one piece, and to an address and bytes of `self`,
            // all of which outlive the call.
            let sent = unsafe {
                libc::sendmmsg(socket.as_raw_fd(), rest.as_mut_ptr(), rest.len() as _, 0)
            };
            rest = &mut rest[sent.max(1) as usize..];
        }
        self.bytes.clear();
        self.datagrams.clear();
    }
}

/// Datagrams that have been read and not yet taken.
#[derive(Default)]
pub(super) struct Arrivals {
    /// Empty until the first read.
    slots: Vec<[u8; MAX_DATAGRAM_LEN]>,
    lens: [usize; BATCH_LEN],
    untaken: Range<usize>,
}

impl Arrivals {
    pub fn is_empty(&self) -> bool {
        self.untaken.is_empty()
    }

    /// Reads a batch. Any that were not taken are lost, and one that is too long comes out empty.
    pub fn fill(&mut self, socket: &UdpSocket) {
        self.slots.resize_with(BATCH_LEN, || [0; _]);
        let (mut pieces, mut messages) = blank_messages();
        for ((piece, message), slot) in pieces.iter_mut().zip(&mut messages).zip(&mut self.slots) {
            point(message, piece, slot);
        }
        let (socket, forever) = (socket.as_raw_fd(), std::ptr::null_mut());
        // SAFETY: each message points to one piece, and that to a slot of its own, all of which
        // outlive the call.
        let count =
            unsafe { libc::recvmmsg(socket, messages.as_mut_ptr(), BATCH_LEN as _, 0, forever) };
        self.untaken = 0..count.max(0) as usize;
        for (len, message) in self.lens.iter_mut().zip(&messages[self.untaken.clone()]) {
            let whole = message.msg_hdr.msg_flags & libc::MSG_TRUNC == 0;
            *len = if whole { message.msg_len as usize } else { 0 };
        }
    }

    pub fn take(&mut self) -> Option<&[u8]> {
        self.untaken.next().map(|index| &self.slots[index][..self.lens[index]])
    }
}

fn blank_messages() -> ([libc::iovec; BATCH_LEN], [libc::mmsghdr; BATCH_LEN]) {
    // SAFETY: both hold only numbers and raw pointers, for which zero is valid.
    unsafe { std::mem::zeroed() }
}

fn point(message: &mut libc::mmsghdr, piece: &mut libc::iovec, bytes: &mut [u8]) {
    *piece = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    (message.msg_hdr.msg_iov, message.msg_hdr.msg_iovlen) = (piece, 1);
}
