//! Choosing TCP, and what it cannot do.

use std::net::TcpListener;

use verbline::Transport::{Rdma, Shm, Tcp};
use verbline::{ConnectOptions, ErrorKind, QpKind, Worker};

use crate::{next_outcome, worker};

fn on_tcp() -> Worker {
    Worker::builder().transport(Tcp).build().unwrap()
}

#[test]
fn auto_comes_down_to_tcp_and_says_why_while_a_named_transport_does_not() {
    let mut server = on_tcp();
    let address = server.listen("127.0.0.1:0").unwrap();
    let mut client = worker();
    let connection = client.connect(address).unwrap();
    next_outcome(&mut client, &mut [&mut server]).unwrap();
    let info = client.info(connection).unwrap();
    assert_eq!(info.transport, Tcp);
    let first = &info.skipped[0];
    assert_eq!((first.transport, &*first.reason), (Shm, "the peer is set to another transport"));
    assert_eq!((info.skipped.len(), info.skipped[1].transport), (2, Rdma));

    let mut client = Worker::builder().transport(Shm).build().unwrap();
    client.connect(address).unwrap();
    let error = next_outcome(&mut client, &mut [&mut server]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
}

#[test]
fn every_qp_kind_connects_over_ipv6() {
    let (mut client, mut server) = (on_tcp(), on_tcp());
    let address = server.listen("[::1]:0").unwrap();
    for qp in [QpKind::Rc, QpKind::Ud, QpKind::Xrc] {
        client.connect_with(address, ConnectOptions::new().qp(qp)).unwrap();
        next_outcome(&mut client, &mut [&mut server]).unwrap();
    }
}

#[test]
fn a_data_port_that_is_taken_refuses_the_connection_with_a_remedy() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let (mut client, mut server) = (on_tcp(), Worker::builder().data_port(port).build().unwrap());
    client.connect(server.listen("127.0.0.1:0").unwrap()).unwrap();
    let error = next_outcome(&mut client, &mut [&mut server]).unwrap_err();
    assert!(error.to_string().ends_with("set another data port, or none"), "{error}");
}

#[test]
fn raw_datagrams_and_multicast_are_refused_by_name() {
    let mut worker = Worker::builder().no_auth().build().unwrap();
    for outcome in [worker.bind_datagrams(Tcp), worker.join(Tcp, [239, 1, 1, 1].into())] {
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(
            error.to_string().contains("TCP has no raw datagrams or multicast; use"),
            "{error}"
        );
    }
}
