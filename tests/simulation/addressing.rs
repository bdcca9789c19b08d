//! GID tables in which the first entry is the wrong one.

use verbline::sim::Quirk::{self, GidIndex, Ipv6};
use verbline::{Builder, Error, ErrorKind, QpKind, Worker};

use crate::world::World;
use crate::{KINDS, fabric};

const IPV4: [&[Quirk]; 2] = [&[GidIndex(7)], &[GidIndex(11)]];
const IPV6: [&[Quirk]; 2] = [&[Ipv6, GidIndex(7)], &[Ipv6, GidIndex(11)]];

/// Connects the first host to the second. If that works, so must traffic.
fn attempt(qp: QpKind, hosts: [&'static [Quirk]; 2], indexes: [Option<u8>; 2]) -> Option<Error> {
    let mut world = World::new(fabric(qp, &[]));
    let [client, server] = [0, 1].map(|side| {
        world.fabric = fabric(qp, hosts[side]);
        world.add(indexes[side].into_iter().fold(Worker::builder(), Builder::gid_index))
    });
    let address = world.listen(server);
    match world.try_connect(client, server, address) {
        Ok((near, far)) => {
            world.prove(near, far);
            world.prove(far, near);
            None
        }
        Err(error) => {
            assert!(world.record(client).connected.is_empty(), "it was reported as connected");
            [client, server].into_iter().for_each(|member| world.until_empty(member));
            Some(error)
        }
    }
}

#[test]
fn each_side_finds_its_own_index_behind_holes_and_roce_v1_or_is_told_it() {
    for (qp, hosts) in KINDS.into_iter().flat_map(|qp| [(qp, IPV4), (qp, IPV6)]) {
        for indexes in [[None; 2], [Some(7), Some(11)]] {
            let error = attempt(qp, hosts, indexes);
            assert!(error.is_none(), "{qp} with {hosts:?} and {indexes:?}: {error:?}");
        }
    }
}

#[test]
fn an_index_that_suits_only_the_other_side_is_answered_with_the_valid_ones() {
    for qp in KINDS {
        let error = attempt(qp, IPV4, [Some(7); 2]).unwrap();
        let text = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{text}");
        assert!(text.contains("GID index 7 is empty") && text.contains("11 (10.0.0.2)"), "{text}");
    }
}

#[test]
fn a_gid_that_carries_nothing_fails_the_connect_and_the_error_has_both() {
    let ipv4 = ["::ffff:10.0.0.1", "::ffff:10.0.0.2"];
    for qp in KINDS {
        for (hosts, indexes, gids) in [
            (IPV4, [Some(6), None], ipv4),
            (IPV4, [None, Some(10)], ipv4),
            (IPV6, [Some(1), None], ["fe80::1:0:0:1", "fd00::2"]),
            ([IPV4[0], IPV6[1]], [None; 2], [ipv4[0], "fd00::2"]),
        ] {
            let text = attempt(qp, hosts, indexes).unwrap().to_string();
            assert!(gids.iter().all(|gid| text.contains(gid)), "{qp} with {indexes:?}: {text}");
        }
    }
}
