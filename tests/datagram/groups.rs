//! Multicast.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicU32, Ordering};

use verbline::{ErrorKind, SendToError, Transport};

use crate::party::{Arrival, Party, bound, until};

/// A group that no other test is in, in this process or another.
fn fresh_group() -> IpAddr {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let own = std::process::id() << 2 | NEXT.fetch_add(1, Ordering::Relaxed);
    Ipv4Addr::from_bits(239 << 24 | own).into()
}

/// Sends to the group until all of `hearers` hear it, since news of a join takes time to spread.
/// Then forgets what was heard.
fn until_spread(parties: &mut [Party], group: verbline::DatagramAddress, hearers: &[usize]) {
    until(parties, |parties| {
        if parties[0].worker.stats().sends_outstanding == 0 {
            parties[0].worker.send_to(group, b"probe").unwrap();
        }
        hearers.iter().all(|&each| !parties[each].datagrams.is_empty())
    });
    parties[0].worker.send_to(group, b"end").unwrap();
    until(parties, |all| hearers.iter().all(|&each| all[each].payloads().contains(&&b"end"[..])));
    parties.iter_mut().for_each(|party| party.datagrams.clear());
}

pub fn each_other_member_gets_one_copy_and_can_reply(transport: Transport) {
    let (mut parties, addresses) = bound::<4>(transport);
    let ip = fresh_group();
    let [group, ..] = [1, 2, 2, 0].map(|each| parties[each].worker.join(transport, ip).unwrap());
    assert_eq!(group.ip(), Some(ip));
    assert_eq!(parties[3].worker.send_to(group, b"outsider"), Err(SendToError::NotJoined));
    until_spread(&mut parties, group, &[1, 2]);

    parties[1..].iter_mut().for_each(|party| party.echoes = true);
    for (round, payload) in [b"one", b"two"].into_iter().enumerate() {
        parties[0].worker.send_to(group, payload).unwrap();
        until(&mut parties, |parties| parties[0].datagrams.len() >= 2 * (round + 1));
    }
    let copy = |payload: &[u8]| Arrival {
        from: addresses[0],
        group: Some(group),
        payload: payload.into(),
    };
    for member in [1, 2] {
        assert_eq!(parties[member].datagrams, [copy(b"one"), copy(b"two")]);
        let reply = |each: &&Arrival| each.from == addresses[member] && each.group.is_none();
        assert_eq!(parties[0].datagrams.iter().filter(reply).count(), 2);
    }
    assert_eq!((parties[0].datagrams.len(), parties[3].datagrams.len()), (4, 0));
}

pub fn nothing_comes_after_leaving_until_joining_again(transport: Transport) {
    let (mut parties, [_, leaver, _]) = bound(transport);
    let ip = fresh_group();
    let [group, ..] = parties.each_mut().map(|party| party.worker.join(transport, ip).unwrap());
    until_spread(&mut parties, group, &[1, 2]);

    parties[0].worker.send_to(group, b"before").unwrap();
    parties[1].worker.leave(group);
    parties[0].worker.send_to(group, b"after").unwrap();
    until(&mut parties, |parties| parties[2].datagrams.len() == 2);
    parties[0].worker.send_to(leaver, b"direct").unwrap();
    until(&mut parties, |parties| !parties[1].datagrams.is_empty());
    assert_eq!(parties[1].payloads(), [b"direct"]);
    assert_eq!(parties[1].worker.send_to(group, b"gone"), Err(SendToError::NotJoined));

    parties[1].datagrams.clear();
    assert_eq!(parties[1].worker.join(transport, ip).unwrap(), group);
    until_spread(&mut parties, group, &[1]);
}

pub fn only_a_multicast_address_can_be_joined(transport: Transport) {
    let mut worker = Party::new(transport).worker;
    let error = worker.join(transport, Ipv4Addr::LOCALHOST.into()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains("not a multicast address"), "{error}");
    assert_eq!(worker.max_datagram_len(transport), None);
}
