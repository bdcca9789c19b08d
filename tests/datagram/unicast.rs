//! Datagrams from one worker to another.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use verbline::{ConnectOptions, ErrorKind, Event, QpKind, SendToError, SharedKey, Transport};

use crate::party::{Arrival, PATIENCE, Party, bound, builder, until};

pub fn a_handler_can_reply_to_a_sender_that_it_has_never_met(transport: Transport) {
    let (mut parties, [client, server]) = bound(transport);
    parties[1].echoes = true;
    parties[0].worker.send_to(server.to_string().parse().unwrap(), b"hello").unwrap();
    until(&mut parties, |parties| !parties[0].datagrams.is_empty());
    let hello = |from| [Arrival { from, group: None, payload: b"hello".into() }];
    assert_eq!(parties[1].datagrams, hello(client));
    assert_eq!(parties[0].datagrams, hello(server));
    assert_eq!(parties[0].worker.bind_datagrams(transport).unwrap(), client);
}

pub fn every_size_up_to_the_limit_arrives_and_one_more_is_refused(transport: Transport) {
    let (mut parties, [_, server]) = bound(transport);
    let most = parties[0].worker.max_datagram_len(transport).unwrap();
    assert!((most + 8).is_power_of_two());
    let bytes: Vec<u8> = (0..2 * most).map(|at| (at % 251) as u8).collect();
    for len in 0..=most {
        parties[0].worker.send_to(server, &bytes[len..2 * len]).unwrap();
        until(&mut parties, |parties| !parties[1].datagrams.is_empty());
        assert_eq!(parties[1].datagrams.pop().unwrap().payload, &bytes[len..2 * len]);
    }
    let refusal = parties[0].worker.send_to(server, &bytes[..=most]).unwrap_err();
    let names_both = |len, limit| (len, limit) == (most + 1, most);
    assert!(matches!(refusal, SendToError::TooLarge { len, limit, .. } if names_both(len, limit)));
    assert_eq!(verbline::Error::from(refusal).kind(), ErrorKind::TooLarge);
}

pub fn a_burst_to_a_new_address_is_bounded_and_what_was_accepted_arrives(transport: Transport) {
    let (mut parties, [_, to]) = bound(transport);
    let sender = &mut parties[0].worker;
    let refusal = (0..=u8::MAX).find_map(|n| Some((n, sender.send_to(to, &[n; 240]).err()?)));
    assert_eq!(refusal, Some((64, SendToError::Full)));
    until(&mut parties, |parties| parties[1].datagrams.len() == 64);
    let mut payloads = parties[1].payloads();
    payloads.sort();
    assert_eq!(payloads, (0..64).map(|n| [n; 240]).collect::<Vec<_>>());
    until(&mut parties, |parties| parties[0].worker.stats().sends_outstanding == 0);
}

/// Connects the first party to the second on UD.
fn connect(parties: &mut [Party]) {
    let address = parties[1].worker.listen("127.0.0.1:0").unwrap();
    parties[0].worker.connect_with(address, ConnectOptions::new().qp(QpKind::Ud)).unwrap();
    until(parties, |parties| parties.iter().all(|party| party.connected.len() == 1));
}

pub fn datagrams_share_the_qp_of_a_ud_connection_and_outlive_it(transport: Transport) {
    let mut parties = [Party::new(transport), Party::new(transport)];
    let server = parties[1].worker.bind_datagrams(transport).unwrap();
    connect(&mut parties);
    parties[0].worker.bind_datagrams(transport).unwrap();
    let connection = parties[0].connected[0];
    for n in 0..100 {
        parties[0].worker.send(connection, &[n; 5000]).unwrap();
        parties[0].worker.send_to(server, &[n]).unwrap();
        let count = usize::from(n) + 1;
        until(&mut parties, |all| all[1].datagrams.len() + all[1].messages.len() == 2 * count);
    }
    assert_eq!(parties[1].messages, (0..100).map(|n| [n; 5000]).collect::<Vec<_>>());
    assert_eq!(parties[1].payloads(), (0..100).map(|n| [n]).collect::<Vec<_>>());
    assert!(parties.iter().all(|party| party.worker.stats().qps == 1));

    parties[0].worker.close(connection);
    until(&mut parties, |all| all.iter().all(|party| party.worker.stats().connections == 0));
    // A new way is found after the control plane has dealt with the close.
    parties[1].echoes = true;
    parties[0].worker.send_to(server, b"still here").unwrap();
    until(&mut parties, |parties| parties[0].payloads() == [b"still here"]);
    assert!(parties.iter().all(|party| party.unbound.is_empty()));
}

pub fn a_worker_that_has_not_bound_cannot_send(transport: Transport) {
    let (_parties, [to]) = bound(transport);
    let mut worker = Party::new(transport).worker;
    assert_eq!(worker.send_to(to, b"early"), Err(SendToError::NotBound));
    assert_eq!((worker.max_datagram_len(transport), worker.stats().qps), (None, 0));
}

pub fn sending_to_a_worker_that_is_gone_harms_nothing(transport: Transport) {
    let (_, [gone]) = bound(transport);
    let (mut parties, [_, server]) = bound(transport);
    let mut attempts = 0;
    until(&mut parties, |parties| {
        let outcome = parties[0].worker.send_to(gone, b"anyone?");
        attempts += usize::from(matches!(outcome, Ok(()) | Err(SendToError::Unreachable)));
        attempts == 500
    });
    until(&mut parties, |parties| parties[0].worker.send_to(server, b"you").is_ok());
    until(&mut parties, |parties| parties[1].payloads() == [b"you"]);
    until(&mut parties, |parties| parties[0].worker.stats().sends_outstanding == 0);
    assert!(parties[0].unbound.is_empty());
}

pub fn a_panicking_handler_costs_no_buffer(transport: Transport) {
    let (mut parties, [own]) = bound(transport);
    let worker = &mut parties[0].worker;
    worker.send_to(own, b"boom").unwrap();
    let panics = |_: &mut _, event: Event<'_>| assert!(!matches!(event, Event::Datagram { .. }));
    let outcome = catch_unwind(AssertUnwindSafe(|| while worker.wait(Some(PATIENCE), panics) {}));
    assert!(outcome.is_err());
    worker.send_to(own, b"next").unwrap();
    until(&mut parties, |parties| {
        let stats = parties[0].worker.stats();
        parties[0].payloads() == [b"next"] && stats.receives_posted == stats.receive_buffers
    });
}

#[test]
fn a_transport_that_the_node_lacks_is_an_error() {
    let error = Party::new(Transport::Shm).worker.bind_datagrams(Transport::Rdma).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("set to another transport"), "{error}");
}

fn key() -> SharedKey {
    SharedKey::new([7; 32]).unwrap()
}

#[test]
fn shared_memory_needs_no_opt_out_even_with_a_key() {
    let mut worker = builder(Transport::Shm).key(key()).build().unwrap();
    assert_eq!(worker.bind_datagrams(Transport::Shm).unwrap().transport(), Transport::Shm);
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_datagrams_are_refused_with_a_key_or_without_an_opt_out() {
    let plain = || builder(Transport::Rdma);
    for builder in [plain(), plain().key(key()), plain().key(key()).no_auth()] {
        let mut worker = builder.build().unwrap();
        let error = worker.bind_datagrams(Transport::Rdma).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains("no-auth"), "{error}");
        assert_eq!(worker.stats().qps, 0);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn rdma_in_the_lab_a_qp_that_fails_with_its_link_is_reported_and_can_be_bound_again() {
    let set_link = |state| {
        assert!(Command::new("ip").args(["link", "set", "eth0", state]).status().unwrap().success())
    };
    let (mut parties, [old]) = bound(Transport::Rdma);
    let group = parties[0].worker.join(Transport::Rdma, [239, 1, 1, 1].into()).unwrap();
    set_link("down");
    set_link("up");
    until(&mut parties, |parties| !parties[0].unbound.is_empty());
    assert_eq!(parties[0].unbound[0].0, old);
    assert_eq!(parties[0].worker.send_to(old, b"late"), Err(SendToError::NotBound));

    until(&mut parties, |parties| parties[0].worker.bind_datagrams(Transport::Rdma).is_ok());
    let new = parties[0].worker.bind_datagrams(Transport::Rdma).unwrap();
    assert_eq!(parties[0].worker.send_to(group, b"left"), Err(SendToError::NotJoined));
    parties[0].worker.send_to(new, b"again").unwrap();
    until(&mut parties, |parties| parties[0].payloads() == [b"again"]);
}

#[test]
fn a_dropped_node_on_shared_memory_is_reported_as_unreachable() {
    let (mut parties, _) = bound::<1>(Transport::Shm);
    let (_, [gone]) = bound(Transport::Shm);
    until(&mut parties, |parties| {
        parties[0].worker.send_to(gone, b"anyone?") == Err(SendToError::Unreachable)
    });
}
