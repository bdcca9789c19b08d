//! Each way that a connection cannot be made has one line with its cause and its remedy.

use std::io::Write;
use std::net::TcpListener;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use verbline::{Builder, ErrorKind, Event, Worker};

use crate::{next_outcome, worker};

#[test]
fn a_refused_connection_names_the_address_and_counts_what_was_not_sent() {
    // Bound, so that nobody else can take the port, but not listening.
    let socket =
        socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
    rustix::net::bind(&socket, &"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap()).unwrap();
    let address = TcpListener::from(socket.try_clone().unwrap()).local_addr().unwrap();
    let mut client = worker();
    let connection = client.connect(address).unwrap();
    (0..3).for_each(|_| client.send(connection, b"early").unwrap());
    let mut report = None;
    while report.is_none() {
        let woken = client.wait(Some(Duration::from_secs(60)), |_, event| {
            if let Event::Closed { error, unconfirmed, .. } = event {
                report = Some((error.unwrap().to_string(), unconfirmed));
            }
        });
        assert!(woken);
    }
    let remedy = "start a listener there, or check the address";
    let line = format!("cannot connect to {address}: the connection was refused; {remedy}");
    assert_eq!(report, Some((line, 3)));
}

#[test]
fn a_port_that_is_silent_or_speaks_another_protocol_is_told_apart() {
    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client = worker();
    client.connect(other.local_addr().unwrap()).unwrap();
    let (mut accepted, _) = other.accept().unwrap();
    accepted.write_all(b"SSH-2.0\r\n").unwrap();
    let error = next_outcome(&mut client, &mut []).unwrap_err();
    assert!(error.to_string().ends_with("is not Verbline; check the port"), "{error}");

    let mut client = Worker::builder().connect_timeout(Duration::from_millis(50)).build().unwrap();
    client.connect(other.local_addr().unwrap()).unwrap();
    let error = next_outcome(&mut client, &mut []).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert!(error.to_string().contains("no answer in 50ms"), "{error}");
}

#[test]
fn a_listener_that_is_never_polled_is_named_as_the_cause() {
    let mut server = worker();
    let address = server.listen("127.0.0.1:0").unwrap();
    let mut client = Worker::builder().connect_timeout(Duration::from_secs(2)).build().unwrap();
    client.connect(address).unwrap();
    let error = next_outcome(&mut client, &mut []).unwrap_err();
    assert!(error.to_string().ends_with("it must be polled"), "{error}");
}

#[test]
fn a_host_name_is_looked_up_and_a_restarted_listener_is_found_again() {
    let (mut client, mut port) = (worker(), 0);
    for _ in 0..3 {
        let mut server = worker();
        port = server.listen(format!("localhost:{port}")).unwrap().port();
        client.connect(format!("localhost:{port}")).unwrap();
        next_outcome(&mut client, &mut [&mut server]).unwrap();
        drop(server);
        next_outcome(&mut client, &mut []).unwrap_err();
    }
}

#[test]
fn malformed_addresses_and_settings_are_refused_by_name() {
    for address in ["", "7471", "host", "host:", ":1", "host:99999", "::1:7471", "a b:1", "a\n:1"] {
        let error = worker().connect(address).unwrap_err();
        assert!(error.to_string().starts_with(&format!("{address:?} is not an address; write")));
    }
    let refusal = |builder: Builder, workers| builder.build_many(workers).unwrap_err().to_string();
    assert!(refusal(Worker::builder(), 0).starts_with("the number of workers is 0"));
    assert!(refusal(Worker::builder().max_message_len(0), 1).starts_with("`max_message_len` is 0"));
    assert!(
        refusal(Worker::builder().peer_timeout(Duration::ZERO), 1).starts_with("`peer_timeout`")
    );
    assert!(worker().pin(100_000).unwrap_err().to_string().contains("choose from ["));
}

#[test]
fn a_taken_port_is_refused_with_a_remedy() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let error = worker().listen(taken.local_addr().unwrap()).unwrap_err();
    assert!(error.to_string().ends_with("choose another port, or 0 for any"), "{error}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn auto_falls_back_to_rdma_and_says_why_while_a_named_transport_does_not() {
    use verbline::Transport::{Rdma, Shm};
    let mut server = Worker::builder().transport(Rdma).build().unwrap();
    let address = server.listen("127.0.0.1:0").unwrap();
    let mut client = worker();
    let connection = client.connect(address).unwrap();
    next_outcome(&mut client, &mut [&mut server]).unwrap();
    let info = client.info(connection).unwrap();
    assert_eq!(info.transport, Rdma);
    let skipped: Vec<_> = info.skipped.iter().map(|it| (it.transport, &*it.reason)).collect();
    assert_eq!(skipped, [(Shm, "the peer is set to another transport")]);

    let mut client = Worker::builder().transport(Shm).build().unwrap();
    client.connect(address).unwrap();
    assert_eq!(
        next_outcome(&mut client, &mut [&mut server]).unwrap_err().kind(),
        ErrorKind::Unavailable
    );
}
