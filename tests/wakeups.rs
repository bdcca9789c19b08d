//! A sleeping worker is woken by everything that it waits for, and by nothing else.
//!
//! Every periodic timer is off, so that none can hide a missed wake-up.

use std::hint::spin_loop;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use verbline::{
    ConnectOptions, ConnectionId, Event, PollMode, QpKind, SendError, Transport, Worker,
};

/// A wait that lasts this long has missed its wake-up.
const MISSED: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
enum Reactor {
    BuiltIn(PollMode),
    /// The program's own loop, on the worker's descriptor.
    Descriptor,
}

impl Reactor {
    fn worker(self, transport: Transport) -> Worker {
        let mode = if let Self::BuiltIn(mode) = self { mode } else { PollMode::Event };
        let builder = Worker::builder().transport(transport).poll_mode(mode);
        builder.idle_after(Duration::MAX).peer_timeout(Duration::MAX).build().unwrap()
    }

    fn wait(self, worker: &mut Worker, mut handler: impl FnMut(&mut Worker, Event<'_>)) {
        let started = Instant::now();
        match self {
            Self::BuiltIn(_) => _ = worker.wait(Some(MISSED), handler),
            Self::Descriptor if worker.poll(&mut handler) || !worker.arm(&mut handler) => {}
            Self::Descriptor => _ = is_readable_within(worker, MISSED),
        }
        assert!(started.elapsed() < MISSED, "{self:?} missed a wake-up");
    }
}

fn is_readable_within(worker: &Worker, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).unwrap();
    poll(&mut [PollFd::new(worker, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

/// Mostly around the time that it takes to fall asleep, now and then past the longest spin.
fn pause(random: &mut fastrand::Rng) {
    let longest = if random.u8(..16) == 0 { 80_000 } else { 6_000 };
    let until = Instant::now() + Duration::from_nanos(random.u64(..longest));
    while Instant::now() < until {
        spin_loop();
    }
}

/// Runs `client` against a server that calls `on_message`, then closes cleanly.
fn with_server(
    (reactor, transport, qp): (Reactor, Transport, QpKind),
    mut on_message: impl FnMut(&mut Worker, ConnectionId, &[u8]) + Send,
    client: impl FnOnce(&mut Worker, ConnectionId),
) {
    let until_closed = |worker: &mut Worker, on_message: &mut dyn FnMut(&mut Worker, _, &[u8])| {
        let mut closed = false;
        while !closed {
            reactor.wait(worker, |worker, event| match event {
                Event::Message { connection, payload, .. } => {
                    on_message(worker, connection, payload)
                }
                Event::Closed { error, .. } => closed = error.is_none_or(|error| panic!("{error}")),
                _ => {}
            });
        }
    };
    let (mut near, mut far) = (reactor.worker(transport), reactor.worker(transport));
    let address = far.listen("127.0.0.1:0").unwrap();
    thread::scope(|scope| {
        scope.spawn(|| until_closed(&mut far, &mut on_message));
        let connection = near.connect_with(address, ConnectOptions::new().qp(qp)).unwrap();
        client(&mut near, connection);
        near.close(connection);
        until_closed(&mut near, &mut |_, _, _| ());
    });
}

fn ping_pong(reactor: Reactor, transport: Transport, qp: QpKind, count: u32) {
    let seed =
        std::env::var("VERBLINE_SEED").map_or(fastrand::u64(..), |seed| seed.parse().unwrap());
    println!("the gaps replay with VERBLINE_SEED={seed}");
    let mut near_gaps = fastrand::Rng::with_seed(seed);
    let mut far_gaps = near_gaps.fork();
    let echo = |worker: &mut Worker, connection, payload: &[u8]| {
        pause(&mut far_gaps);
        worker.send(connection, payload).unwrap();
    };
    with_server((reactor, transport, qp), echo, |worker, connection| {
        for ping in (0..count).map(u32::to_le_bytes) {
            pause(&mut near_gaps);
            worker.send(connection, &ping).unwrap();
            let mut answered = false;
            while !answered {
                reactor.wait(worker, |_, event| {
                    if let Event::Message { payload, .. } = event {
                        assert_eq!(payload, ping);
                        answered = true;
                    }
                });
            }
        }
    });
}

#[test]
fn an_event_worker_misses_no_wake_up_in_100_000_ping_pongs() {
    ping_pong(Reactor::BuiltIn(PollMode::Event), Transport::Shm, QpKind::Rc, 100_000);
}

#[test]
fn an_adaptive_worker_misses_no_wake_up_in_100_000_ping_pongs() {
    ping_pong(Reactor::BuiltIn(PollMode::Adaptive), Transport::Shm, QpKind::Rc, 100_000);
}

#[test]
fn a_program_that_sleeps_on_the_descriptor_misses_no_wake_up() {
    for qp in [QpKind::Rc, QpKind::Ud, QpKind::Xrc] {
        ping_pong(Reactor::Descriptor, Transport::Shm, qp, 10_000);
    }
}

#[test]
fn sleepers_on_tcp_miss_no_wake_up() {
    let built_in = [PollMode::Event, PollMode::Adaptive].map(Reactor::BuiltIn);
    for reactor in built_in.into_iter().chain([Reactor::Descriptor]) {
        for qp in [QpKind::Rc, QpKind::Ud, QpKind::Xrc] {
            ping_pong(reactor, Transport::Tcp, qp, 2000);
        }
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn sleepers_on_rdma_miss_no_wake_up() {
    for reactor in [Reactor::BuiltIn(PollMode::Event), Reactor::Descriptor] {
        ping_pong(reactor, Transport::Rdma, QpKind::Rc, 1000);
    }
}

#[test]
fn returning_credits_and_completions_wake_a_blocked_sender() {
    let (reactor, message) = (Reactor::BuiltIn(PollMode::Event), vec![1; 300_000]);
    let kinds = [QpKind::Rc, QpKind::Ud, QpKind::Xrc].into_iter();
    for (transport, qp) in kinds.flat_map(|qp| [(Transport::Shm, qp), (Transport::Tcp, qp)]) {
        let mut received = 0;
        with_server(
            (reactor, transport, qp),
            |_, _, _| received += 1,
            |worker, connection| {
                for _ in 0..300 {
                    while worker.send(connection, &message) == Err(SendError::Full) {
                        reactor.wait(worker, |_, _| ());
                    }
                }
                while worker.unconfirmed(connection) != Some(0) {
                    reactor.wait(worker, |_, _| ());
                }
            },
        );
        assert_eq!(received, 300);
    }
}

#[test]
fn a_worker_with_an_idle_connection_and_default_timers_stays_asleep() {
    stays_asleep(Transport::Shm);
}

#[test]
fn a_worker_with_an_idle_tcp_connection_stays_asleep() {
    stays_asleep(Transport::Tcp);
}

fn stays_asleep(transport: Transport) {
    let builder = Worker::builder().transport(transport);
    let [mut near, mut far] = [builder.clone(), builder].map(|each| each.build().unwrap());
    let connection = near.connect(far.listen("127.0.0.1:0").unwrap()).unwrap();
    near.send(connection, &vec![0; 1 << 20]).unwrap();
    let deadline = Instant::now() + MISSED;
    // Longer than the idle check's interval and than the heartbeat's.
    let quiet = Timespec { tv_sec: 1, tv_nsec: 200_000_000 };
    loop {
        assert!(Instant::now() < deadline, "something keeps waking them");
        if near.arm(|_, _| ()) & far.arm(|_, _| ()) {
            let mut descriptors = [&near, &far].map(|worker| PollFd::new(worker, PollFlags::IN));
            if poll(&mut descriptors, Some(&quiet)).unwrap() == 0
                && near.unconfirmed(connection) == Some(0)
            {
                break;
            }
        }
    }
}
