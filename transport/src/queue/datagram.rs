//! The first 40 bytes of a UD receive.
//!
//! They are always there and always counted, whether or not the device put a header in them, so
//! the payload's offset depends on the QP's type alone. Nothing else needs to know that.

use std::net::{IpAddr, Ipv4Addr};

use crate::device::{Address, Completion, GRH_LEN, Gid, Lid, LinkLayer, QpNumber};

/// RoCE v2 over IPv4 puts its header in the last 20 bytes, after garbage.
const IPV4_HEADER: usize = 20;

/// A datagram as it lies in its receive buffer.
#[derive(Clone, Copy, Debug)]
pub struct Datagram<'a> {
    prefix: &'a [u8; GRH_LEN],
    payload: &'a [u8],
    has_grh: bool,
    source_lid: Lid,
    source_qp: QpNumber,
}

/// Who sent a datagram. A QP number alone does not say: every device hands out the same ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    /// Absent on InfiniBand traffic without a global route header.
    pub gid: Option<Gid>,
    /// Meaningful on InfiniBand only.
    pub lid: Lid,
    /// The sending QP.
    pub qp: QpNumber,
}

impl<'a> Datagram<'a> {
    /// `received` is as much of the buffer as the completion reports. `None` if that is too short.
    #[inline(always)]
    pub fn new(received: &'a [u8], completion: &Completion) -> Option<Self> {
        let (prefix, payload) = received.split_first_chunk()?;
        let Completion { has_grh, source_lid, source_qp, .. } = *completion;
        Some(Self { prefix, payload, has_grh, source_lid, source_qp })
    }

    /// What the sender sent.
    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        self.payload
    }

    /// Who sent it.
    #[inline(always)]
    pub fn source(&self) -> Source {
        let Self { has_grh, source_lid, source_qp, .. } = *self;
        let gid = has_grh.then(|| self.gid_at(8, IPV4_HEADER + 12));
        Source { gid, lid: source_lid, qp: source_qp }
    }

    /// Whether it came from the QP `qp` on the port `address`.
    #[inline(always)]
    pub fn is_from(&self, address: &Address, qp: QpNumber) -> bool {
        let Self { has_grh, source_lid, source_qp, .. } = *self;
        source_qp == qp
            && match has_grh {
                true if self.is_ipv4() => self.source().gid == Some(address.gid),
                true => self.prefix[8..24] == address.gid.0,
                false => address.link_layer == LinkLayer::InfiniBand && source_lid == address.lid,
            }
    }

    /// The port or multicast group that it was sent to, if it has a header to say so.
    pub fn destination(&self) -> Option<Gid> {
        self.has_grh.then(|| self.gid_at(24, IPV4_HEADER + 16))
    }

    fn gid_at(self, offset: usize, ipv4_offset: usize) -> Gid {
        if self.is_ipv4() {
            let octets = std::array::from_fn(|index| self.prefix[ipv4_offset + index]);
            IpAddr::V4(Ipv4Addr::from_octets(octets)).into()
        } else {
            Gid(std::array::from_fn(|index| self.prefix[offset + index]))
        }
    }

    /// The garbage before an IPv4 header may look like IPv6, and an IPv6 source address may look
    /// like the start of an IPv4 header, so a tie is settled by the checksum. Soft-RoCE may leave
    /// that out, but puts zeroes before the header, so there is no tie.
    #[inline(always)]
    fn is_ipv4(&self) -> bool {
        const VERSION_4_WITHOUT_OPTIONS: u8 = 0x45;
        let header = &self.prefix[IPV4_HEADER..];
        header[0] == VERSION_4_WITHOUT_OPTIONS
            && (self.prefix[0] >> 4 != 6 || checksum_holds(header))
    }
}

fn checksum_holds(header: &[u8]) -> bool {
    let words = header.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word)));
    words.sum::<u32>().is_multiple_of(0xffff)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const WITH_GRH: Completion = Completion {
        wr_id: crate::device::WrId(0),
        status: crate::device::Status::SUCCESS,
        qp: QpNumber::new(1),
        len: 0,
        source_qp: QpNumber::new(17),
        source_lid: Lid(9),
        has_grh: true,
    };

    /// From 192.168.0.1 to 192.168.0.199.
    const IPV4: [u8; 20] =
        [0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 0x40, 17, 0xb8, 0x61, 192, 168, 0, 1, 192, 168, 0, 199];

    fn gid(ip: &str) -> Option<Gid> {
        Some(ip.parse::<IpAddr>().unwrap().into())
    }

    proptest! {
        #[test]
        fn an_ipv4_header_is_found_after_any_garbage(mut garbage: [u8; 20], v6: bool) {
            if v6 {
                garbage[0] = 0x60;
            }
            let bytes = [&garbage[..], &IPV4, b"hi"].concat();
            let datagram = Datagram::new(&bytes, &WITH_GRH).unwrap();
            prop_assert_eq!(datagram.source().gid, gid("192.168.0.1"));
            prop_assert_eq!(datagram.destination(), gid("192.168.0.199"));
            prop_assert_eq!(datagram.payload(), b"hi");
        }
    }

    #[test]
    fn an_ipv4_header_after_zeroes_needs_no_checksum() {
        let mut bytes = [[0; 20], IPV4].concat();
        bytes[30..32].fill(0);
        assert_eq!(Datagram::new(&bytes, &WITH_GRH).unwrap().source().gid, gid("192.168.0.1"));
    }

    #[test]
    fn an_ipv6_source_that_resembles_an_ipv4_header_is_still_ipv6() {
        let (source, start) = (gid("2001:db8::4500:1"), [0x60, 0, 0, 0, 0, 2, 17, 64]);
        // The last two read as UDP with no checksum. One is a group of InfiniBand partition 0x11.
        for destination in ["2001:db8::2", "2001:db8:11::2", "ff12:4001:8011::f01:101"].map(gid) {
            let bytes = [&start[..], &source.unwrap().0, &destination.unwrap().0].concat();
            let datagram = Datagram::new(&bytes, &WITH_GRH).unwrap();
            assert_eq!((datagram.source().gid, datagram.destination()), (source, destination));
        }
    }

    #[test]
    fn without_a_header_the_payload_still_starts_at_byte_40_and_the_lid_names_the_source() {
        let completion = Completion { has_grh: false, ..WITH_GRH };
        let bytes = [&[0x60; GRH_LEN][..], b"hi"].concat();
        let datagram = Datagram::new(&bytes, &completion).unwrap();
        assert_eq!(datagram.payload(), b"hi");
        let port = Address {
            link_layer: LinkLayer::InfiniBand,
            lid: Lid(9),
            gid: Gid::default(),
            requires_grh: false,
        };
        assert!(datagram.is_from(&port, QpNumber::new(17)));
        assert!(!datagram.is_from(&Address { lid: Lid(8), ..port }, QpNumber::new(17)));
        assert!(Datagram::new(&bytes[..GRH_LEN - 1], &completion).is_none());
    }
}
