//! Many UDP datagrams in one system call.
//!
//! A run of datagrams of one length to one peer also crosses the kernel as a single message, by
//! its segmentation and receive offloads. On the network they are ordinary datagrams.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::ops::Range;
use std::os::fd::AsRawFd;

use libc::{SOL_UDP, UDP_GRO, UDP_SEGMENT, c_int, cmsghdr, iovec, mmsghdr};
use rustix::net::{SendFlags, SocketAddrAny, sendto};

use super::wire::DatagramHeader;
use crate::device::Mtu;

const BATCH_LEN: usize = 16;
const MAX_DATAGRAM_LEN: usize = size_of::<DatagramHeader>() + Mtu::B4096.bytes();
/// A run must fit in one IP packet, headers included.
const MAX_RUN_LEN: usize = 65_000;
const SLOT_LEN: usize = 1 << 16;

/// Has the kernel deliver runs whole, which Linux can since 5.0.
pub(super) fn accept_runs(socket: &UdpSocket) -> io::Result<()> {
    let (on, len): (c_int, _) = (1, size_of::<c_int>() as libc::socklen_t);
    // SAFETY: the value is an integer of that length, and outlives the call.
    let outcome = unsafe {
        libc::setsockopt(socket.as_raw_fd(), SOL_UDP, UDP_GRO, (&raw const on).cast(), len)
    };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Datagrams of one length, except that the last may be shorter.
#[derive(Clone, Default)]
struct Run {
    bytes: Range<usize>,
    each_len: usize,
}

impl Run {
    fn take(&mut self) -> Option<Range<usize>> {
        let len = self.each_len.min(self.bytes.len());
        self.bytes.start += len;
        (len > 0).then(|| self.bytes.start - len..self.bytes.start)
    }
}

/// A control message whose data is the length of a run's datagrams.
#[repr(C)]
struct Control {
    header: cmsghdr,
    data: [u8; size_of::<c_int>()],
}

/// The arguments of one call. It points into itself, so it must not move once filled in.
struct Call {
    messages: [mmsghdr; BATCH_LEN],
    pieces: [iovec; BATCH_LEN],
    controls: [Control; BATCH_LEN],
}

impl Call {
    fn new() -> Self {
        // SAFETY: it holds only numbers and raw pointers, for which zero is valid.
        unsafe { std::mem::zeroed() }
    }

    fn slots(&mut self) -> impl Iterator<Item = (&mut mmsghdr, &mut iovec, &mut Control)> {
        let all = self.messages.iter_mut().zip(&mut self.pieces).zip(&mut self.controls);
        all.map(|((message, piece), control)| (message, piece, control))
    }
}

fn point(message: &mut mmsghdr, piece: &mut iovec, start: *mut u8, len: usize) {
    *piece = iovec { iov_base: start.cast(), iov_len: len };
    (message.msg_hdr.msg_iov, message.msg_hdr.msg_iovlen) = (piece, 1);
}

fn attach(message: &mut mmsghdr, control: &mut Control) {
    message.msg_hdr.msg_control = std::ptr::from_mut(control).cast();
    message.msg_hdr.msg_controllen = size_of::<Control>() as _;
}

/// Datagrams that will leave through one socket.
#[derive(Default)]
pub(super) struct Departures {
    bytes: Vec<u8>,
    runs: Vec<(SocketAddrAny, Run)>,
    count: usize,
}

impl Departures {
    pub fn is_full(&self) -> bool {
        self.count == BATCH_LEN
    }

    pub fn push(&mut self, to: SocketAddr, header: &[u8], payload: &[u8]) {
        let (to, start, len) = (to.into(), self.bytes.len(), header.len() + payload.len());
        self.bytes.extend_from_slice(header);
        self.bytes.extend_from_slice(payload);
        self.count += 1;
        match self.runs.last_mut() {
            Some((last_to, Run { bytes, each_len }))
                if *last_to == to
                    && len <= *each_len
                    && bytes.len().is_multiple_of(*each_len)
                    && bytes.len() + len <= MAX_RUN_LEN =>
            {
                bytes.end += len;
            }
            _ => self.runs.push((to, Run { bytes: start..start + len, each_len: len })),
        }
    }

    /// A datagram that the kernel refuses is lost, and the others still go.
    pub fn send(&mut self, socket: &UdpSocket) {
        let mut call = Call::new();
        for ((message, piece, control), (to, run)) in call.slots().zip(&self.runs) {
            let bytes = &self.bytes[run.bytes.clone()];
            point(message, piece, bytes.as_ptr().cast_mut(), bytes.len());
            message.msg_hdr.msg_name = to.as_ptr().cast_mut().cast();
            message.msg_hdr.msg_namelen = to.addr_len();
            if bytes.len() > run.each_len {
                (control.header.cmsg_level, control.header.cmsg_type) = (SOL_UDP, UDP_SEGMENT);
                control.header.cmsg_len = (size_of::<cmsghdr>() + size_of::<u16>()) as _;
                control.data[..2].copy_from_slice(&(run.each_len as u16).to_ne_bytes());
                attach(message, control);
            }
        }
        let mut done = 0;
        while let rest @ [_, ..] = &mut call.messages[done..self.runs.len()] {
            let (descriptor, count) = (socket.as_raw_fd(), rest.len() as _);
            // SAFETY: each message points into `call` and `self`, which outlive it, and the kernel
            // only reads what they point to.
            let sent = unsafe { libc::sendmmsg(descriptor, rest.as_mut_ptr(), count, 0) };
            if sent < 1 {
                self.send_singly(socket, done);
            }
            done += sent.max(1) as usize;
        }
        self.bytes.clear();
        self.runs.clear();
        self.count = 0;
    }

    /// Not every route takes runs.
    #[cold]
    fn send_singly(&mut self, socket: &UdpSocket, index: usize) {
        let (to, run) = &mut self.runs[index];
        while let Some(datagram) = run.take() {
            let _ = sendto(socket, &self.bytes[datagram], SendFlags::empty(), to);
        }
    }
}

/// Datagrams that have been read and not yet taken.
#[derive(Default)]
pub(super) struct Arrivals {
    /// Empty until the first read.
    slots: Vec<u8>,
    runs: [Run; BATCH_LEN],
    untaken: Range<usize>,
}

impl Arrivals {
    pub fn is_empty(&self) -> bool {
        self.untaken.is_empty()
    }

    /// Reads a batch. Any that were not taken are lost.
    pub fn fill(&mut self, socket: &UdpSocket) {
        if self.slots.is_empty() {
            self.slots = vec![0; BATCH_LEN * SLOT_LEN];
        }
        let mut call = Call::new();
        for ((message, piece, control), slot) in call.slots().zip(self.slots.chunks_mut(SLOT_LEN)) {
            point(message, piece, slot.as_mut_ptr(), SLOT_LEN);
            attach(message, control);
        }
        let (descriptor, messages) = (socket.as_raw_fd(), call.messages.as_mut_ptr());
        // SAFETY: each message points into `call` and to a slot of its own, which outlive it.
        let count = unsafe {
            libc::recvmmsg(descriptor, messages, BATCH_LEN as _, 0, std::ptr::null_mut())
        };
        self.untaken = 0..count.max(0) as usize;
        for (index, (message, _, control)) in self.untaken.clone().zip(call.slots()) {
            let (start, len) = (index * SLOT_LEN, message.msg_len as usize);
            let each_len = match (control.header.cmsg_level, control.header.cmsg_type) {
                (SOL_UDP, UDP_GRO) => c_int::from_ne_bytes(control.data) as usize,
                _ => len,
            };
            let fits = each_len <= MAX_DATAGRAM_LEN && message.msg_hdr.msg_flags == 0;
            self.runs[index] = Run { bytes: start..start + if fits { len } else { 0 }, each_len };
        }
    }

    pub fn take(&mut self) -> Option<&[u8]> {
        while !self.untaken.is_empty() {
            match self.runs[self.untaken.start].take() {
                Some(datagram) => return Some(&self.slots[datagram]),
                None => self.untaken.start += 1,
            }
        }
        None
    }
}
