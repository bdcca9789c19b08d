//! A packet as a simulated adapter presents it, with garbage wherever verbs promise nothing.

use std::net::IpAddr;

use super::wire::Packet;
use crate::device::{Address, Completion, GRH_LEN, Gid, Lid, LinkLayer, QpNumber};
use crate::soft::link::{Incoming, Route, route_header};

const UDP: u8 = 17;

/// What undefined bytes hold: random bits, or zero on a tidy adapter.
#[derive(Clone, Copy)]
pub(super) struct Garbage(pub u64);

impl Garbage {
    /// Spoils all but the fields that every completion has.
    pub fn spoil(self, completion: &mut Completion) {
        completion.len = (self.0 >> 32) as u32;
        self.spoil_source(completion);
    }

    fn spoil_source(self, completion: &mut Completion) {
        // Never zero, which is how a successful send is told from a receive.
        completion.source_qp = QpNumber::new(self.0 as u32 | 1);
        completion.source_lid = self.lid();
        completion.has_grh = self.0 >> 63 == 1;
    }

    fn lid(self) -> Lid {
        Lid((self.0 >> 24) as u16)
    }

    /// Half of the time it begins like an IPv6 header.
    fn header(self) -> [u8; GRH_LEN] {
        let mut bytes = std::array::from_fn(|at| self.0.rotate_left(7 * at as u32) as u8);
        if self.0 & 2 != 0 {
            bytes[0] = 0x60;
        }
        bytes
    }
}

pub(super) struct Arrival<'a> {
    pub packet: &'a Packet,
    pub source: Gid,
    /// For a datagram: its sender, and whether it came with a global route header.
    pub datagram: Option<(Address, bool)>,
    pub garbage: Garbage,
}

impl Incoming for Arrival<'_> {
    fn source(&self) -> Gid {
        self.source
    }

    fn route(&self) -> &Route {
        &self.packet.route
    }

    fn len(&self) -> usize {
        self.packet.payload.len()
    }

    unsafe fn copy_to(&self, to: *mut u8) -> bool {
        // SAFETY: the caller vouches for the destination, and the payload is the link's own copy.
        unsafe { self.packet.payload.as_ptr().copy_to_nonoverlapping(to, self.len()) };
        true
    }

    fn header(&self, destination: Gid) -> [u8; GRH_LEN] {
        let mut header = self.garbage.header();
        let Some((source, true)) = self.datagram else { return header };
        if let (IpAddr::V4(from), IpAddr::V4(to)) = (source.gid.to_ip(), destination.to_ip()) {
            header[20..].copy_from_slice(&ipv4_header(from.octets(), to.octets(), self.len()));
            return header;
        }
        header = route_header(source.gid, destination, self.len());
        if source.link_layer == LinkLayer::Ethernet {
            header[6] = UDP;
        }
        header
    }

    fn amend(&self, completion: &mut Completion) {
        let Some((source, has_grh)) = self.datagram else {
            return self.garbage.spoil_source(completion);
        };
        completion.has_grh = has_grh;
        completion.source_lid = match source.link_layer {
            LinkLayer::InfiniBand => source.lid,
            LinkLayer::Ethernet => self.garbage.lid(),
        };
    }
}

fn ipv4_header(from: [u8; 4], to: [u8; 4], payload_len: usize) -> [u8; 20] {
    /// IP, UDP, the two transport headers and the trailing CRC.
    const FRAMING: usize = 20 + 8 + 12 + 8 + 4;
    let [len_high, len_low] = ((FRAMING + payload_len) as u16).to_be_bytes();
    let mut header = [0; 20];
    header[..10].copy_from_slice(&[0x45, 0, len_high, len_low, 0, 0, 0x40, 0, 64, UDP]);
    header[12..16].copy_from_slice(&from);
    header[16..].copy_from_slice(&to);
    let words = header.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word)));
    let checksum = !((words.sum::<u32>() % 0xffff) as u16);
    header[10..12].copy_from_slice(&checksum.to_be_bytes());
    header
}
