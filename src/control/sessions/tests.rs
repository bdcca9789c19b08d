//! A node whose host was frozen: its clock leaps, and nothing has arrived meanwhile.

use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{io, thread};

use verbline_transport::Signal;

use crate::control::network::{Network, SocketId};
use crate::control::ports::open_device;
use crate::control::session::{Session, Stage};
use crate::control::tcp::TcpNetwork;
use crate::control::thread::ControlThread;
use crate::environment::{Environment, System};
use crate::proto::channel::Side;
use crate::wire::control::Greeting;
use crate::worker::node::Parts;
use crate::{ErrorKind, Event, Worker};

#[derive(Default)]
struct Clock {
    thawed: AtomicBool,
}

impl Environment for Clock {
    fn now(&self) -> Instant {
        Instant::now() + Duration::from_secs(3600 * u64::from(self.thawed.load(Ordering::SeqCst)))
    }

    fn random(&self) -> u64 {
        System.random()
    }
}

/// So that no heartbeat comes while a test runs.
fn patient() -> crate::Builder {
    Worker::builder().peer_timeout(Duration::from_secs(600))
}

fn worker_on(clock: &Arc<Clock>) -> Worker {
    let parts = Parts::open(patient().settings, 1, clock.clone(), open_device).unwrap();
    let workers = parts.into_workers(|commons, ports| {
        ControlThread::start(commons, ports).map(|(control, thread)| (control, Some(thread)))
    });
    workers.unwrap().remove(0)
}

/// The error that ends a connection, or `None` if one comes up first.
fn next_news(client: &mut Worker, server: &mut Worker) -> Option<ErrorKind> {
    let (mut news, deadline) = (Vec::new(), Instant::now() + Duration::from_secs(60));
    while news.is_empty() {
        assert!(Instant::now() < deadline, "nothing happened");
        server.poll(|_, _| ());
        client.wait(Some(Duration::from_millis(1)), |_, event| match event {
            Event::Connected { .. } => news.push(None),
            Event::Closed { error, .. } => news.push(error.map(crate::Error::kind)),
            _ => {}
        });
    }
    news[0]
}

#[test]
fn it_does_not_take_its_own_absence_for_its_peers_silence() {
    let clock = Arc::default();
    let (mut client, mut server) = (worker_on(&clock), patient().build().unwrap());
    let address = server.listen("127.0.0.1:0").unwrap();
    for _ in 0..2 {
        client.connect(address).unwrap();
        assert_eq!(next_news(&mut client, &mut server), None);
        clock.thawed.store(true, Ordering::SeqCst);
    }
}

#[test]
fn it_takes_a_reset_for_its_peers_verdict_only_if_it_was_away() {
    for (away, expected) in [(false, ErrorKind::PeerLost), (true, ErrorKind::PresumedDead)] {
        let clock = Arc::default();
        let (mut client, mut server) = (worker_on(&clock), patient().build().unwrap());
        let relay = TcpListener::bind("127.0.0.1:0").unwrap();
        client.connect(relay.local_addr().unwrap()).unwrap();
        let near = Arc::new(relay.accept().unwrap().0);
        let far = Arc::new(TcpStream::connect(server.listen("127.0.0.1:0").unwrap()).unwrap());
        let copiers = [(&near, &far), (&far, &near)].map(|(from, to)| {
            let (from, to) = (Arc::clone(from), Arc::clone(to));
            thread::spawn(move || io::copy(&mut &*from, &mut &*to))
        });
        assert_eq!(next_news(&mut client, &mut server), None);

        [&near, &far].iter().for_each(|end| end.shutdown(std::net::Shutdown::Read).unwrap());
        copiers.into_iter().for_each(|copier| _ = copier.join().unwrap());
        clock.thawed.store(away, Ordering::SeqCst);
        rustix::net::sockopt::set_socket_linger(&*near, Some(Duration::ZERO)).unwrap();
        drop(near);
        assert_eq!(next_news(&mut client, &mut server), Some(expected));
    }
}

#[test]
fn a_reset_means_the_same_when_a_write_finds_it_first() {
    let mut poll = mio::Poll::new().unwrap();
    let wake = Arc::new(Signal::new().unwrap());
    let mut network = TcpNetwork::new(poll.registry().try_clone().unwrap(), wake);
    let (listener, socket) = (SocketId(1), SocketId(2));
    let mut await_event = |wanted: fn(&mio::event::Event) -> bool| {
        let mut events = mio::Events::with_capacity(4);
        while !events.iter().any(wanted) {
            poll.poll(&mut events, Some(Duration::from_secs(60))).unwrap();
            assert!(!events.is_empty(), "nothing happened");
        }
    };
    let address = network.listen(listener, ([127, 0, 0, 1], 0).into()).unwrap();
    let peer = TcpStream::connect(address).unwrap();
    await_event(mio::event::Event::is_readable);
    let start = Instant::now();
    let mut session = Session::new(Side::Listener, Duration::from_secs(5), start);
    session.ends = Some(network.accept(listener, socket).unwrap());
    session.stage = Stage::Established(Greeting::sample());
    rustix::net::sockopt::set_socket_linger(&peer, Some(Duration::ZERO)).unwrap();
    drop(peer);
    await_event(mio::event::Event::is_error);

    let thaw = start + Duration::from_secs(3600);
    session.send_heartbeat(thaw);
    session.write(socket, &mut network).unwrap();
    let error = session.read(socket, &mut network, thaw).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PresumedDead);
}
