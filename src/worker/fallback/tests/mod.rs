//! Nodes on `auto`, with a software device standing in for an RDMA adapter that may not work.

mod recovery;
mod shortage;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use verbline_transport::device::{self, Address, AsyncEvent, Contact, Cq, CqSpec, Device};
use verbline_transport::device::{DeviceError, DeviceInfo, EventContext, Factory, LocalPort};
use verbline_transport::soft::shm;

use crate::Transport::{Rdma, Shm, Tcp};
use crate::control::ports::open_device;
use crate::control::thread::ControlThread;
use crate::environment::System;
use crate::worker::node::Parts;
use crate::{Builder, ConnectOptions, ConnectionId, ConnectionInfo, Error, ErrorKind, Event};
use crate::{QpKind, Transport, Worker};

const KINDS: [QpKind; 3] = [QpKind::Rc, QpKind::Ud, QpKind::Xrc];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    None,
    /// It sends, but nothing reaches the address that it gives out.
    Deaf,
    /// It fails while a connection is being set up.
    Broken,
}

/// What a test can do to an adapter while it runs.
#[derive(Debug, Default)]
struct Cable {
    unplugged: AtomicBool,
    refuses_cqs: AtomicBool,
    event: Mutex<Option<AsyncEvent>>,
}

#[derive(Debug)]
struct Adapter(Arc<dyn Device>, Fault, Arc<Cable>);

impl Device for Adapter {
    fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    fn local_port(&self, near: Option<IpAddr>) -> device::Result<LocalPort> {
        if self.2.unplugged.load(Ordering::SeqCst) {
            let down = rustix::io::Errno::NETDOWN.raw_os_error();
            return Err(DeviceError::new(down, "use the port", "it is down"));
        }
        let mut port = self.0.local_port(near)?;
        port.address.gid.0[15] ^= u8::from(self.1 == Fault::Deaf);
        Ok(port)
    }

    fn check_reach(&self, _: &LocalPort, _: &Address) -> device::Result<()> {
        Ok(())
    }

    fn meet(&self, _: SocketAddr, _: SocketAddr) -> device::Result<Option<Box<dyn Contact>>> {
        match self.1 {
            Fault::Broken => Err(DeviceError::failed("reach the peer", "no route")),
            Fault::None | Fault::Deaf => Ok(None),
        }
    }

    fn domain(&self) -> Arc<dyn device::Domain> {
        self.0.domain()
    }

    fn create_cq(&self, spec: &CqSpec) -> device::Result<(Cq, Arc<dyn Factory>)> {
        if self.2.refuses_cqs.load(Ordering::SeqCst) {
            return Err(DeviceError::exhausted("create a CQ", "there is no room for it"));
        }
        self.0.create_cq(spec)
    }

    fn create_xrc_recv_qp(&self, at: EventContext) -> device::Result<Arc<dyn device::QueuePair>> {
        self.0.create_xrc_recv_qp(at)
    }

    fn event_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.0.event_descriptor()
    }

    fn next_event(&self) -> device::Result<Option<AsyncEvent>> {
        self.2.event.lock().take().map_or_else(|| self.0.next_event(), |event| Ok(Some(event)))
    }
}

/// A node whose host has only these transports.
fn node(builder: Builder, transports: &[Transport], fault: Fault) -> Worker {
    cabled(builder, transports, fault, &Arc::default())
}

fn cabled(builder: Builder, transports: &[Transport], fault: Fault, cable: &Arc<Cable>) -> Worker {
    let (transports, cable) = (transports.to_vec(), Arc::clone(cable));
    let open = move |transport, settings: &_| match transport {
        _ if !transports.contains(&transport) => {
            Err(DeviceError::unsupported("use it", "there is none"))
        }
        Rdma => Ok(Arc::new(Adapter(shm::open().unwrap(), fault, Arc::clone(&cable))) as _),
        _ => open_device(transport, settings),
    };
    let parts = Parts::open(builder.settings, 1, Arc::new(System), open).unwrap();
    let workers = parts.into_workers(|commons, ports| {
        ControlThread::start(commons, ports).map(|(control, thread)| (control, Some(thread)))
    });
    workers.unwrap().remove(0)
}

/// Sends on each connection at once, and waits for the echoes.
fn echo(client: &mut Worker, servers: &mut [Worker], over: &[ConnectionId]) -> Result<(), Error> {
    let messages = [vec![1; 8], vec![2; 100_000]];
    for &connection in over {
        messages.iter().for_each(|message| client.send(connection, message).unwrap());
    }
    let (mut echoes, mut failure) = (vec![Vec::new(); over.len()], None);
    let deadline = Instant::now() + Duration::from_secs(60);
    while failure.is_none() && echoes.iter().any(|got| got.len() < messages.len()) {
        assert!(Instant::now() < deadline, "the echoes never came");
        for server in &mut *servers {
            server.poll(|server, event| {
                if let Event::Message { connection, payload, .. } = event {
                    server.send(connection, payload).unwrap();
                }
            });
        }
        client.wait(Some(Duration::from_millis(1)), |_, event| match event {
            Event::Message { connection, payload, .. } => {
                let place = over.iter().position(|&each| each == connection).unwrap();
                echoes[place].push(payload.to_vec());
            }
            Event::Closed { error, .. } => failure = error.cloned(),
            _ => {}
        });
    }
    assert!(failure.is_some() || echoes.iter().all(|got| *got == messages));
    failure.map_or(Ok(()), Err)
}

fn dial(client: &mut Worker, server: &mut Worker, qp: QpKind) -> ConnectionId {
    let address = server.listen("127.0.0.1:0").unwrap();
    client.connect_with(address, ConnectOptions::new().qp(qp)).unwrap()
}

fn skipped(info: &ConnectionInfo) -> Vec<Transport> {
    info.skipped.iter().map(|it| it.transport).collect()
}

/// On UD a dead path shows only as silence, for half of this.
fn impatient() -> Builder {
    Worker::builder().connect_timeout(Duration::from_secs(2))
}

#[test]
fn one_worker_talks_shm_rdma_and_tcp_to_three_peers_at_once() {
    let host = |transports| node(Worker::builder(), transports, Fault::None);
    for qp in KINDS {
        let mut hub = host(&[Shm, Rdma, Tcp]);
        let mut peers = [host(&[Shm, Rdma, Tcp]), host(&[Rdma, Tcp]), host(&[Tcp])];
        let connections = peers.each_mut().map(|peer| dial(&mut hub, peer, qp));
        echo(&mut hub, &mut peers, &connections).unwrap();
        let infos = connections.map(|connection| hub.info(connection).unwrap());
        assert_eq!(infos.map(|info| info.transport), [Shm, Rdma, Tcp]);
        assert_eq!(infos.map(skipped), [vec![], vec![Shm], vec![Shm, Rdma]]);
        assert_eq!(infos[2].skipped[1].reason, "on the peer, cannot use it: there is none");
    }
}

fn falls_back(client_fault: Fault, server_fault: Fault) {
    for qp in KINDS {
        let mut client = node(impatient(), &[Rdma, Tcp], client_fault);
        let mut servers = [node(impatient(), &[Rdma, Tcp], server_fault)];
        // Two that find out together, and then one that is told by the session.
        for count in [2, 1] {
            let over: Vec<_> = (0..count).map(|_| dial(&mut client, &mut servers[0], qp)).collect();
            echo(&mut client, &mut servers, &over).unwrap();
            for info in over.iter().map(|&connection| client.info(connection).unwrap()) {
                assert_eq!((info.transport, skipped(info)), (Tcp, vec![Shm, Rdma]), "{qp}");
                assert!(
                    info.skipped[1].reason.starts_with("it was tried and failed: "),
                    "{info:?}"
                );
            }
        }
        let (qps, deadline) = (if qp == QpKind::Rc { 3 } else { 1 }, Instant::now());
        while [&client, &servers[0]].map(|end| (end.stats().connections, end.stats().qps))
            != [(3, qps); 2]
        {
            assert!(deadline.elapsed() < Duration::from_secs(60), "the first try left something");
            servers[0].poll(|_, _| ());
            client.wait(Some(Duration::from_millis(1)), |_, event| panic!("{event:?}"));
        }
    }
}

#[test]
fn auto_falls_back_with_its_backlog_when_rdma_does_not_reach_the_peer() {
    falls_back(Fault::None, Fault::Deaf);
}

#[test]
fn a_watcher_is_told_of_a_fallback_and_with_which_peer() {
    let mut client = node(impatient().inspect(true), &[Rdma, Tcp], Fault::Broken);
    let mut servers = [node(impatient().name("far"), &[Rdma, Tcp], Fault::None)];
    let mut watch = crate::inspect::watch(std::process::id()).unwrap();
    let connection = dial(&mut client, &mut servers[0], QpKind::Rc);
    echo(&mut client, &mut servers, &[connection]).unwrap();
    let mut events = std::iter::from_fn(|| watch.next(Some(Duration::from_secs(60))).unwrap());
    let event = events.find(|event| event.kind == crate::inspect::EventKind::Fallback).unwrap();
    assert!(event.message.starts_with("rdma does not work; using tcp: "), "{event}");
    assert!(event.to_string().contains("peer far (127.0.0.1:"), "{event}");
}

#[test]
fn auto_falls_back_when_rdma_works_one_way_only() {
    falls_back(Fault::Deaf, Fault::None);
}

#[test]
fn auto_falls_back_when_either_adapter_fails_during_the_set_up() {
    falls_back(Fault::Broken, Fault::None);
    falls_back(Fault::None, Fault::Broken);
}

#[test]
fn rdma_that_was_named_or_is_all_that_the_peer_has_fails_instead() {
    let cases: [(_, &[_]); 2] =
        [(impatient().transport(Rdma), &[Rdma, Tcp]), (impatient(), &[Rdma])];
    for (builder, at_server) in cases {
        let mut client = node(builder, &[Rdma, Tcp], Fault::None);
        let mut servers = [node(impatient(), at_server, Fault::Deaf)];
        let connection = dial(&mut client, &mut servers[0], QpKind::Rc);
        let error = echo(&mut client, &mut servers, &[connection]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Transport, "{error}");
    }
}
