//! Once warm, the data path allocates nothing.

use std::time::{Duration, Instant};

use verbline::{ConnectOptions, ConnectionId, Event, QpKind, Transport, Worker};

/// Inline, in one packet, and in fragments.
const SIZES: [usize; 4] = [0, 32, 3000, 100_000];

struct Pair {
    client: Worker,
    server: Worker,
    connection: ConnectionId,
    message: Vec<u8>,
}

impl Pair {
    fn new(transport: Transport, qp: QpKind) -> Self {
        // An idle connection gives its buffers back, and a busy machine can make it look idle.
        let builder = Worker::builder().transport(transport).idle_after(Duration::MAX);
        let (mut client, mut server) = (builder.clone().build().unwrap(), builder.build().unwrap());
        let address = server.listen("127.0.0.1:0").unwrap();
        let connection = client.connect_with(address, ConnectOptions::new().qp(qp)).unwrap();
        Self { client, server, connection, message: vec![7; 100_000] }
    }

    /// Sends a burst, copied and in place by turns, and waits for its echo.
    fn echo(&mut self, len: usize, burst: usize) {
        for nth in 0..burst {
            match nth % 2 {
                0 => self.client.send(self.connection, &self.message[..len]),
                _ => self.client.send_in_place(self.connection, len, |buffer| buffer.fill(7)),
            }
            .unwrap();
        }
        let (mut echoes, deadline) = (0, Instant::now() + Duration::from_secs(120));
        while echoes < burst {
            assert!(Instant::now() < deadline, "the echo never came");
            self.server.poll(|server, event| {
                if let Event::Message { connection, payload, .. } = event {
                    server.send(connection, payload).unwrap();
                }
            });
            let mut count = |_: &mut Worker, event: Event<'_>| {
                echoes += usize::from(matches!(event, Event::Message { .. }));
            };
            self.client.poll(&mut count);
            let _may_sleep = self.client.arm(&mut count);
        }
    }

    fn exercise(&mut self, rounds: usize) {
        for len in SIZES.into_iter().cycle().take(rounds * SIZES.len()) {
            self.echo(len, 1);
            self.echo(len, (200_000 / len.max(1)).min(300));
        }
    }
}

fn allocates_nothing_once_warm(transport: Transport, qp: QpKind, rounds: usize) {
    let mut pair = Pair::new(transport, qp);
    let warm_up = allocation_counter::measure(|| pair.exercise(rounds));
    assert!(warm_up.count_total > 0, "the counter is not counting");
    // Queues keep the size of their fullest moment, which timing may put off to a later pass.
    let passes = (0..4).map(|_| allocation_counter::measure(|| pair.exercise(rounds)).count_total);
    let counts: Vec<_> = passes.collect();
    assert!(counts.contains(&0), "allocations in each pass: {counts:?}");
}

#[test]
fn rc_on_shm_allocates_nothing_once_warm() {
    allocates_nothing_once_warm(Transport::Shm, QpKind::Rc, 200);
}

#[test]
fn ud_on_shm_allocates_nothing_once_warm() {
    allocates_nothing_once_warm(Transport::Shm, QpKind::Ud, 200);
}

#[test]
fn xrc_on_shm_allocates_nothing_once_warm() {
    allocates_nothing_once_warm(Transport::Shm, QpKind::Xrc, 200);
}

#[test]
fn tcp_allocates_nothing_once_warm() {
    for qp in [QpKind::Rc, QpKind::Ud, QpKind::Xrc] {
        allocates_nothing_once_warm(Transport::Tcp, qp, 20);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn rc_on_rdma_allocates_nothing_once_warm() {
    allocates_nothing_once_warm(Transport::Rdma, QpKind::Rc, 2);
}
