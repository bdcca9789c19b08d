//! A packet that is right in all but where it comes from.

use std::time::{Duration, Instant};

use super::link::Link;
use crate::{ConnectOptions, ConnectionId, Event, QpKind, Transport, Worker};

/// Polls until `done` holds for the workers and the messages that have come meanwhile.
fn poll_until(
    workers: &mut [Worker; 3],
    done: impl Fn(&[Worker; 3], &[Vec<u8>]) -> bool,
) -> Vec<Vec<u8>> {
    let (mut messages, deadline) = (Vec::new(), Instant::now() + Duration::from_secs(60));
    while !done(workers, &messages) {
        assert!(Instant::now() < deadline, "it never came to pass");
        for worker in &mut *workers {
            worker.poll(|_, event| match event {
                Event::Message { payload, .. } => messages.push(payload.to_vec()),
                Event::Closed { error, .. } => panic!("{error:?}"),
                _ => {}
            });
        }
        std::thread::yield_now();
    }
    messages
}

fn link(worker: &mut Worker, connection: ConnectionId) -> &mut Link {
    worker.connections.get_mut(connection.0).unwrap().link.as_mut().unwrap()
}

fn an_admitted_peer_cannot_enter_anothers_connection(transport: Transport, kinds: &[QpKind]) {
    for &qp in kinds {
        let mut workers = [(); 3].map(|()| Worker::builder().transport(transport).build().unwrap());
        let address = workers[0].listen("127.0.0.1:0").unwrap();
        let [owned, other] = [1, 2].map(|client| {
            let options = ConnectOptions::new().qp(qp);
            let connection = workers[client].connect_with(address, options).unwrap();
            workers[client].send(connection, b"hello").unwrap();
            connection
        });
        poll_until(&mut workers, |all, messages| {
            messages.len() == 2 && all[1].unconfirmed(owned) == Some(0)
        });

        // It has the token and, on UD, the very sequence number that is expected next.
        let [_, owner, intruder] = &mut workers;
        let (genuine, forged) = (link(owner, owned), link(intruder, other));
        forged.peer_token = genuine.peer_token;
        std::mem::swap(&mut forged.reliable, &mut genuine.reliable);
        intruder.send(other, b"forged").unwrap();
        let heard = poll_until(&mut workers, |all, messages| {
            all[0].stats().stray_packets > 0 || !messages.is_empty()
        });
        assert!(heard.is_empty(), "{qp} on {transport} let it in");
    }
}

#[test]
fn no_connection_takes_a_packet_from_another_peer() {
    for transport in [Transport::Shm, Transport::Tcp] {
        let kinds = [QpKind::Rc, QpKind::Ud, QpKind::Xrc];
        an_admitted_peer_cannot_enter_anothers_connection(transport, &kinds);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn no_connection_takes_a_packet_from_another_peer_on_rdma() {
    an_admitted_peer_cannot_enter_anothers_connection(Transport::Rdma, &[QpKind::Rc, QpKind::Ud]);
}
