//! The kernel's answers, whole and damaged; filters; and joining a node's rows to the kernel's.

use std::io;

use proptest::prelude::*;
use serde_json::{Value as Json, json};

use super::ResourceKind::{self, *};
use super::netlink::{attribute, message, read_datagram};
use super::{Filters, Row, join, kernel, row};
use crate::inspect::Snapshot;

const NESTED: u16 = 0x8000;
const DONE: u16 = 3;

fn word(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_ne_bytes())
}

fn table(kind: u16, entries: &[Vec<Vec<u8>>]) -> Vec<u8> {
    let entries = entries.iter().flat_map(|it| attribute((kind + 1) | NESTED, &it.concat()));
    attribute(kind | NESTED, &entries.collect::<Vec<_>>())
}

fn answer(table: Vec<u8>) -> Vec<u8> {
    message(5 << 10, &[word(1, 4), attribute(2, b"mlx5_0\0"), table].concat())
}

/// The rows, and whether the dump has ended.
fn decode(kind: ResourceKind, datagram: &[u8]) -> io::Result<(Vec<Row>, bool)> {
    let mut rows = Vec::new();
    let ended = read_datagram(datagram, &mut |message| {
        let _ = kernel::decode_summary(&message);
        kernel::decode_objects(kind, &message).map(|more| rows.extend(more))
    })?;
    Ok((rows, ended))
}

fn decoded(kind: ResourceKind, kernel_table: u16, entries: &[Vec<Vec<u8>>]) -> Vec<Row> {
    decode(kind, &answer(table(kernel_table, entries))).unwrap().0
}

fn qps() -> Vec<Vec<Vec<u8>>> {
    let driver = [
        attribute(54, b"wqe\0"),
        attribute(55, &[1]),
        word(56, -2i32 as u32),
        attribute(54, b"mode\0"),
        attribute(54, b"fast\0"),
    ];
    let rc = [word(3, 1), word(21, 17), attribute(26, &[2]), attribute(27, &[3]), word(28, 99)];
    let kernels = [word(21, 1), attribute(26, &[0xff]), attribute(29, b"ib_core\0")];
    vec![[&rc[..], &[attribute(52, &driver.concat())]].concat(), kernels.into()]
}

#[test]
fn qps_have_iproute2s_names_and_values() {
    assert_eq!(
        json!(decoded(Qp, 19, &qps())),
        json!([
            {"ifindex": 4, "ifname": "mlx5_0", "port": 1, "lqpn": 17, "type": "RC", "state": "RTS",
             "pid": 99, "drv_wqe": -2, "drv_mode": "fast"},
            {"ifindex": 4, "ifname": "mlx5_0", "lqpn": 1, "type": "DRIVER", "comm": "ib_core"},
        ])
    );
}

fn cm_id() -> Vec<Row> {
    let socket =
        |family: u16, rest: &[u8]| [&family.to_ne_bytes()[..], &[0x1d, 0x2f], rest].concat();
    let six =
        [&[0; 4][..], &"2001:db8::1".parse::<std::net::Ipv6Addr>().unwrap().octets()].concat();
    let addresses = [attribute(33, &socket(2, &[192, 0, 2, 1])), attribute(34, &socket(10, &six))];
    decoded(CmId, 30, &[[&addresses[..], &[word(32, 0x106)]].concat()])
}

#[test]
fn addresses_keys_and_lists_of_qps_are_spelled_as_iproute2_spells_them() {
    let id = json!(cm_id()[0]);
    assert_eq!([&id["src-addr"], &id["dst-addr"]], ["192.0.2.1:7471", "2001:db8::1:7471"]);
    assert_eq!(json!(decoded(Mr, 40, &[vec![word(43, 0x2f4)]]))[0]["lkey"], "2f4");
    let attached = table(19, &[vec![word(91, 5), word(92, 7)], vec![word(21, 9)]]);
    let srqs = json!(decoded(Srq, 88, &[vec![attached], vec![table(19, &[])]]));
    assert_eq!([&srqs[0]["lqpn"], &srqs[1]["lqpn"]], [&json!(["5-7", "9"]), &Json::Null]);
}

#[test]
fn what_a_newer_kernel_adds_is_passed_over() {
    let odd = vec![attribute(999, b"new"), attribute(21, &[1, 2, 3]), attribute(27, &[77])];
    let datagram = [message(1, &[]), answer(table(19, &[odd])), message(DONE, &[0; 4])].concat();
    let (rows, ended) = decode(Qp, &datagram).unwrap();
    assert_eq!(json!(rows), json!([{"ifindex": 4, "ifname": "mlx5_0", "state": "UNKNOWN"}]));
    assert!(ended);
}

#[test]
fn a_dump_that_fails_midway_is_an_error_and_not_a_short_list() {
    for last in [2, DONE] {
        let datagram = [answer(table(19, &qps())), message(last, &(-22i32).to_ne_bytes())].concat();
        assert_eq!(decode(Qp, &datagram).unwrap_err().raw_os_error(), Some(22));
    }
}

#[test]
fn a_message_cut_anywhere_or_with_an_impossible_length_is_refused() {
    let whole = answer(table(19, &qps()));
    for len in 1..whole.len() {
        assert!(decode(Qp, &whole[..len]).is_err(), "cut at {len}");
    }
    // The message's, the first attribute's, the table's and its first entry's.
    for at in [0, 16, 36, 40] {
        for len in [0u16, 3, u16::MAX] {
            let mut damaged = whole.clone();
            damaged[at..at + 2].copy_from_slice(&len.to_ne_bytes());
            assert!(decode(Qp, &damaged).is_err(), "{len} at {at}");
        }
    }
}

proptest! {
    #[test]
    fn no_damage_makes_decoding_panic(
        kind in prop::sample::select(ResourceKind::ALL),
        kernel_table in prop::sample::select(&[15u16, 19, 30, 35, 40, 46, 86, 88][..]),
        extra in prop::collection::vec((0u16..96, prop::collection::vec(any::<u8>(), 0..30)), 0..20),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..3),
    ) {
        let extra = extra.iter().map(|(kind, value)| attribute(*kind, value)).collect();
        let mut datagram = answer(table(kernel_table, &[qps(), vec![extra]].concat()));
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut datagram) = *byte);
        if let Ok((rows, _)) = decode(kind, &datagram) {
            prop_assert!(serde_json::to_string(&rows).is_ok());
        }
    }
}

fn filtered(kind: ResourceKind, rows: &[Row], words: &str) -> Vec<Row> {
    let mut filters = Filters::default();
    for filter in words.split(' ').collect::<Vec<_>>().chunks(2) {
        filters.add(Some(kind), filter[0], filter[1]).unwrap();
    }
    filters.apply(kind, rows.to_vec())
}

#[test]
fn a_row_passes_if_it_has_a_wanted_value_for_every_filter() {
    let mut rows = decoded(Qp, 19, &qps());
    rows[0].set("process", 90u8);
    for (words, expected) in [
        ("lqpn 1-17", &[17, 1][..]),
        ("lqpn 2-16,18", &[]),
        ("lqpn 0x11,5", &[17]),
        ("type ud,rc state RTS", &[17]),
        ("type rc lqpn 1", &[]),
        ("pid 0-98,100", &[17]),
        ("pid 99", &[17]),
        ("pid 0", &[]),
        ("link mlx5_0", &[17, 1]),
        ("link mlx5_0/1", &[17]),
        ("link mlx5_0/-", &[1]),
        ("link mlx5_0/2", &[]),
        ("dev mlx5_1", &[]),
    ] {
        let left = filtered(Qp, &rows, words);
        assert!(left.iter().filter_map(|it| it.number("lqpn")).eq(expected.to_vec()), "{words}");
    }
    let passes = |words| filtered(CmId, &cm_id(), words).len();
    assert_eq!(passes("src-addr 192.0.2.1 dst-addr 2001:DB8:0::1 src-port 7000-8000"), 1);
    assert_eq!(passes("src-addr 192.0.2.10") + passes("dst-port 7470"), 0);
}

#[test]
fn a_filter_cuts_down_an_srqs_list_of_qps() {
    let srqs = [Row::default().with("lqpn", row::ranges([9, 5, 6, 7, 8, 20])), Row::default()];
    assert_eq!(json!(filtered(Srq, &srqs, "lqpn 20,7-8,1-6,6")), json!([{"lqpn": ["5-8", "20"]}]));
    assert_eq!(filtered(Srq, &srqs, "lqpn 10-19"), []);
}

#[test]
fn a_filter_that_could_match_nothing_is_refused() {
    for (name, values) in
        [("lqpn", "7-5"), ("lqpn", "5,"), ("lqpn", "x"), ("type", ""), ("cqn", "1")]
    {
        let error = Filters::default().add(Some(Qp), name, values).unwrap_err();
        assert!(error.to_string().contains(name), "{error}");
    }
}

/// Process 7 has the nodes `a` and `b`, of two workers each, and `b` opened the device first.
fn joined(kind: ResourceKind, cqs_made_by: &str) -> Vec<(Option<String>, Option<u64>)> {
    let node = |name, lqpn: u32| {
        let of = |worker| json!({"device": "rxe0", "worker": worker, "mrlen": 4096});
        json!({
            "metrics": {"node": name}, "contexts": [{"device": "rxe0"}],
            "cqs": [of(0), of(1)], "mrs": [of(0), of(1)],
            "qps": [{"device": "rxe0", "lqpn": lqpn, "worker": 1}],
            "srqs": [of(0), {"device": "rxe0", "worker": 1, "lqpn": [lqpn]}],
        })
    };
    let snapshot = json!({"process": {"pid": 7}, "nodes": [node("a", 17), node("b", 18)]});
    let snapshot: Snapshot = serde_json::from_value(snapshot).unwrap();
    let of = |pdn: u64| Row::default().with("pdn", pdn).with("process", 7u8);
    let cq = |cqn: u8, ctxn: u8| Row::default().with("cqn", cqn).with("ctxn", ctxn);
    let mut objects = |kind| {
        Ok(match kind {
            Qp => {
                vec![of(2).with("lqpn", 17u8), of(1).with("lqpn", 18u8), of(3).with("lqpn", 19u8)]
            }
            Pd => [1, 2, 3].map(|pdn| of(pdn).with("ctxn", pdn + 10)).into(),
            Cq => [cq(9, 12), cq(8, 12), cq(7, 13)].map(|it| it.with("comm", cqs_made_by)).into(),
            Srq => vec![of(1).with("lqpn", row::ranges([18])), of(1)],
            _ => vec![of(1).with("mrlen", 4096u32); 2],
        })
    };
    let rows =
        join::device(kind, &Row::default().with("ifname", "rxe0"), &[snapshot], &mut objects);
    let owner = |row: &Row| (row.text("node").map(str::to_owned), row.number("worker"));
    rows.unwrap().iter().map(owner).collect()
}

#[test]
fn each_object_is_given_to_its_own_node_and_worker() {
    let (of, foreign) = (|node: &str, worker| (Some(node.to_owned()), worker), || (None, None));
    assert_eq!(joined(Qp, ""), [of("a", Some(1)), of("b", Some(1)), foreign()]);
    assert_eq!(joined(Pd, ""), [of("b", None), of("a", None), foreign()]);
    assert_eq!(joined(Cq, "main"), [of("a", Some(1)), of("a", Some(0)), foreign()]);
    assert_eq!(joined(Srq, ""), [of("b", Some(1)), of("b", Some(0))]);
}

#[test]
fn an_object_whose_worker_is_in_doubt_is_given_to_none() {
    assert_eq!(joined(Cq, "verbline-contro"), vec![(None, None); 3]);
    assert_eq!(joined(Mr, ""), vec![(None, None); 2]);
}
