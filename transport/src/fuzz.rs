//! The fuzz target of the GRH. Those of the links are beside them.

use std::net::IpAddr;

use verbline_fuzz::{Input, target};

use crate::device::{Address, Completion, GRH_LEN, Gid, Lid, LinkLayer, QpNumber};
use crate::queue::Datagram;

target!(fuzz_grh, run: grh, seeds: 20_000, heap: 4096);

/// Writes a header as an adapter would, over garbage. Returns its source and its destination.
fn write_header(input: &mut Input<'_>, prefix: &mut [u8]) -> [Gid; 2] {
    if input.any() {
        prefix[0] = 0x60 | prefix[0] & 0xf;
        // The last bytes of the source lie where an IPv4 header would begin.
        prefix[20] = input.pick(&[prefix[20], 0x45]);
        return [8, 24].map(|at| Gid(prefix[at..at + 16].try_into().unwrap()));
    }
    prefix[0] = input.pick(&[prefix[0], 0x60]);
    let (before, header) = prefix.split_at_mut(20);
    (header[0], header[9], header[10], header[11]) = (0x45, 17, 0, 0);
    if input.any() {
        let checksum = !ones_complement_sum(header);
        header[10..12].copy_from_slice(&checksum.to_be_bytes());
    } else {
        // Soft-RoCE, which alone leaves the checksum out.
        before.fill(0);
    }
    [12, 16].map(|at| IpAddr::from(<[u8; 4]>::try_from(&header[at..at + 4]).unwrap()).into())
}

fn ones_complement_sum(header: &[u8]) -> u16 {
    header.as_chunks().0.iter().fold(0, |sum: u16, &word| {
        let (sum, carried) = sum.overflowing_add(u16::from_be_bytes(word));
        sum + u16::from(carried)
    })
}

/// Forty bytes can be a good header of both kinds, and nothing tells which was meant.
fn is_ambiguous(prefix: &[u8]) -> bool {
    let header = &prefix[20..GRH_LEN];
    prefix[0] >> 4 == 6 && header[0] == 0x45 && ones_complement_sum(header) == u16::MAX
}

fn grh(input: &mut Input<'_>) {
    let (source_qp, source_lid) = (QpNumber::new(input.any()), Lid(input.any()));
    let has_grh = !input.one_in(4);
    let completion = Completion { source_qp, source_lid, has_grh, ..Completion::default() };
    let mut bytes: Vec<u8> = (0..GRH_LEN).map(|_| input.any()).collect();
    let mut written = Some(write_header(input, &mut bytes));
    let is_ipv4 = written.is_some_and(|[source, _]| source.0 != bytes[8..24]);
    written.take_if(|_| !is_ipv4 && is_ambiguous(&bytes));
    bytes.extend(input.bytes(16));
    while input.one_in(3) {
        input.damage(&mut bytes);
        written = None;
    }

    let Some(datagram) = Datagram::new(&bytes, &completion) else {
        return assert!(bytes.len() < GRH_LEN);
    };
    assert_eq!(datagram.payload(), &bytes[GRH_LEN..]);
    let (source, destination) = (datagram.source(), datagram.destination());
    assert_eq!((source.qp, source.lid), (source_qp, source_lid));
    assert_eq!([source.gid.is_some(), destination.is_some()], [has_grh; 2]);
    if let Some(written) = written.filter(|_| has_grh) {
        assert_eq!([source.gid, destination], written.map(Some));
    }

    let mut gid = source.gid.unwrap_or_default();
    gid.0[input.within(0..=15)] ^= input.pick(&[0, 0, 1, 0x80]);
    let link_layer = input.pick(&[LinkLayer::Ethernet, LinkLayer::InfiniBand]);
    let lid = Lid(source_lid.0 ^ input.within(0..=1));
    let qp = QpNumber::new(source_qp.get() ^ input.pick(&[0, 0, 1]));
    let same_port = match source.gid {
        Some(source) => source == gid,
        None => link_layer == LinkLayer::InfiniBand && lid == source_lid,
    };
    let address = Address { link_layer, lid, gid, requires_grh: false };
    assert_eq!(datagram.is_from(&address, qp), same_port && qp == source_qp);
}
