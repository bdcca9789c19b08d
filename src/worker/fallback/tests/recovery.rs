//! What the simulator cannot show of recovery: a second transport, real descriptors, and calls
//! that block.

use verbline_transport::Signal;
use verbline_transport::device::{EventKind, Gid};

use super::*;
use crate::DeviceEventKind::{self, Failed, PortDown, PortUp, RebuildFailed, Rebuilt};
use crate::control::mail::{Mail, PortIndex};

const PATIENCE: Duration = Duration::from_secs(60);

impl Cable {
    fn raise(&self, kind: EventKind, control: &Signal) {
        self.unplugged.store(kind == EventKind::PortError, Ordering::SeqCst);
        *self.event.lock() = Some(AsyncEvent { kind, context: None });
        control.raise();
    }
}

fn control_signal(worker: &Worker) -> Arc<Signal> {
    Arc::clone(&worker.commons().requests.signal)
}

/// Sleeps until the worker has been rebuilt, so that a missing wake-up would show.
fn until_rebuilt(worker: &mut Worker) {
    let mut kinds = Vec::new();
    while kinds.last() != Some(&Rebuilt) {
        let woken = worker.wait(Some(PATIENCE), |_, event| {
            if let Event::Device(event) = event {
                kinds.extend([Failed, Rebuilt].into_iter().find(|&kind| kind == event.kind()));
            }
        });
        assert!(woken, "it was never rebuilt");
    }
    assert_eq!(kinds, [Failed, Rebuilt]);
}

fn until_reported(worker: &mut Worker, kind: DeviceEventKind) {
    let mut reported = false;
    while !reported {
        let woken = worker.wait(Some(PATIENCE), |_, event| {
            reported |= matches!(event, Event::Device(event) if event.kind() == kind);
        });
        assert!(woken, "{kind:?} never came");
    }
}

fn spin_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "never came to pass: {what}");
        std::thread::yield_now();
    }
}

/// Fails the queue of its first port.
fn break_down(worker: &mut Worker) {
    let port = &mut worker.outlets.ports[0];
    port.queue.break_down(DeviceError::failed("poll", "a test said so"));
    port.in_use = true;
}

#[test]
fn a_broken_queue_or_a_lost_device_is_rebuilt_on_a_real_host() {
    for (transport, qp) in [Shm, Rdma, Tcp].into_iter().flat_map(|it| KINDS.map(|qp| (it, qp))) {
        println!("{qp} on {transport}");
        let cable = Arc::default();
        let mut client = node(Worker::builder(), &[transport], Fault::None);
        let mut servers = [cabled(Worker::builder(), &[transport], Fault::None, &cable)];
        assert!(connects(&mut client, &mut servers, qp));
        for _ in 0..2 {
            if transport == Rdma {
                cable.raise(EventKind::DeviceFatal, &control_signal(&servers[0]));
            } else {
                break_down(&mut servers[0]);
            }
            until_rebuilt(&mut servers[0]);
            while client.stats().connections + client.stats().qps > 0 {
                assert!(client.wait(Some(PATIENCE), |_, _| ()));
            }
            // The peer hears of the device over the session, and nothing announces that here.
            let deadline = Instant::now() + PATIENCE;
            while !connects(&mut client, &mut servers, qp) {
                assert!(transport == Rdma && Instant::now() < deadline);
            }
        }
    }
}

fn connects(client: &mut Worker, servers: &mut [Worker], qp: QpKind) -> bool {
    let connection = dial(client, &mut servers[0], qp);
    echo(client, servers, &[connection]).inspect_err(|error| println!("{error}")).is_ok()
}

#[cfg(feature = "sim")]
#[test]
fn a_node_that_was_diverted_to_tcp_goes_back_to_rdma_once_its_stream_has_ended() {
    for (qp, flapping) in KINDS.into_iter().flat_map(|qp| [(qp, 0), (qp, 1)]) {
        let cables = [Arc::<Cable>::default(), Arc::default()];
        let workers =
            cables.each_ref().map(|it| cabled(Worker::builder(), &[Rdma, Tcp], Fault::None, it));
        let control = control_signal(&workers[flapping]);
        let [(server, far), (client, near)] = workers
            .map(|worker| crate::Node::builder().threads.start_stepped(vec![worker]).unwrap());
        let (mut reactors, deadline) = ([far, near], Instant::now() + PATIENCE);
        let mut until = |holds: &mut dyn FnMut() -> bool| {
            while !holds() {
                assert!(Instant::now() < deadline, "{qp}, {flapping}: it never came to pass");
                reactors.iter_mut().for_each(|each| _ = each.step());
                std::thread::yield_now();
            }
        };
        server
            .serve_stream("idle", |_, stream| async move { Ok(stream.recv().await.map(drop)?) })
            .unwrap();
        let topic = server.publisher("news").unwrap();

        cables[flapping].raise(EventKind::PortError, &control);
        let address = server.listen("127.0.0.1:0").unwrap();
        let peer = client.peer_with(address, ConnectOptions::new().qp(qp));
        let (mut subscribing, mut opening) = (peer.subscribe("news"), peer.open("idle"));
        let (mut subscription, mut stream) = (None, None);
        until(&mut || subscribing.try_wait().map(|it| subscription = it.ok()).is_some());
        until(&mut || opening.try_wait().map(|it| stream = it.ok()).is_some());
        let diverted = peer.info().unwrap();
        assert_eq!(diverted.transport, Tcp);
        assert!(diverted.skipped[1].reason.contains("it is down"), "{diverted:?}");

        cables[flapping].raise(EventKind::PortActive, &control);
        let several_ticks = Instant::now() + Duration::from_millis(300);
        until(&mut || Instant::now() > several_ticks);
        assert!(peer.is_connected() && peer.info().unwrap().transport == Tcp);
        drop(stream.unwrap());
        let is_back = || peer.info().is_some_and(|info| info.transport == Rdma);
        until(&mut || is_back() && topic.subscribers() == 1);
        let subscription = subscription.unwrap();
        until(&mut || {
            let _ = topic.try_publish("fast");
            matches!(subscription.try_recv(), Some(Ok(crate::Update::Publication(_))))
        });
    }
}

/// A connection that a node's worker has dialled over TCP, because its port was down.
struct Diverted {
    cable: Arc<Cable>,
    client: Worker,
    servers: [Worker; 1],
    connection: ConnectionId,
}

impl Diverted {
    fn new() -> Self {
        let cable = Arc::<Cable>::default();
        let mut client = cabled(Worker::builder(), &[Rdma, Tcp], Fault::None, &cable);
        let mut servers = [node(Worker::builder(), &[Rdma, Tcp], Fault::None)];
        client.recovery.unattended = true;
        cable.raise(EventKind::PortError, &control_signal(&client));
        until_reported(&mut client, PortDown);
        let connection = dial(&mut client, &mut servers[0], QpKind::Rc);
        echo(&mut client, &mut servers, &[connection]).unwrap();
        Self { cable, client, servers, connection }
    }

    fn stays_when_the_port_is_up(&mut self) {
        self.cable.raise(EventKind::PortActive, &control_signal(&self.client));
        until_reported(&mut self.client, PortUp);
        let several_ticks = Instant::now() + Duration::from_millis(300);
        while Instant::now() < several_ticks {
            self.client.wait(Some(Duration::from_millis(10)), |_, _| ());
        }
        echo(&mut self.client, &mut self.servers, &[self.connection]).unwrap();
    }

    fn until_closed(&mut self) {
        spin_until("it leaves TCP", || {
            self.servers[0].poll(|_, _| ());
            self.client.poll(|_, _| ());
            self.client.info(self.connection).is_none()
        });
    }
}

#[test]
fn a_worker_stays_on_tcp_until_it_has_an_rdma_queue_again() {
    let mut diverted = Diverted::new();
    diverted.cable.refuses_cqs.store(true, Ordering::SeqCst);
    break_down(&mut diverted.client);
    until_reported(&mut diverted.client, RebuildFailed);
    diverted.stays_when_the_port_is_up();
    diverted.cable.refuses_cqs.store(false, Ordering::SeqCst);
    diverted.until_closed();
}

#[test]
fn a_worker_stays_on_tcp_while_its_peer_which_cannot_dial_is_subscribed() {
    let mut diverted = Diverted::new();
    let Diverted { client, servers: [server], .. } = &mut diverted;
    let accepted = crate::worker::ConnectionId(server.connections.iter().next().unwrap().token);
    let (subscription, mut confirmed) = (server.subscribe(accepted, "news").unwrap(), false);
    spin_until("it is subscribed", || {
        client.poll(|_, _| ());
        server.poll(|_, event| confirmed |= matches!(event, Event::Subscribed { .. }));
        confirmed
    });
    diverted.stays_when_the_port_is_up();
    diverted.servers[0].unsubscribe(subscription);
    diverted.until_closed();
}

#[test]
fn a_sweep_that_was_meant_for_the_old_queue_does_not_keep_the_worker_awake() {
    let mut worker = node(Worker::builder(), &[Shm], Fault::None);
    let control = Arc::clone(&worker.node.control);
    let busy = control.lock();
    break_down(&mut worker);
    worker.poll(|_, _| ());
    worker.inbox.post(Mail::Sweep { port: PortIndex(0), hold: Arc::new(()) });
    drop(busy);
    spin_until("the new queue is mailed", || worker.inbox.mailbox.waiting() == 2);
    worker.read_mail();
    // In use at once, as when a connection comes in the same mail.
    worker.bind_datagrams(Shm).unwrap();
    spin_until("it can sleep", || worker.arm(|_, _| ()));
}

#[test]
fn a_second_try_avoids_the_port_of_the_first_and_is_not_charged_with_its_sends() {
    for qp in KINDS {
        let cable = Arc::<Cable>::default();
        let mut client = cabled(Worker::builder(), &[Rdma, Tcp], Fault::None, &cable);
        let mut servers = [node(Worker::builder(), &[Rdma, Tcp], Fault::None)];
        let connection = dial(&mut client, &mut servers[0], qp);
        // The client takes no completion, like one whose device is slow to flush.
        let mut until_sent = |client: &mut Worker| {
            spin_until("the first packet is posted", || {
                servers[0].poll(|_, _| ());
                client.read_mail();
                client.serve_due();
                let link = client.connections.get(connection.0).unwrap().link.as_ref();
                link.is_some_and(|link| link.outstanding > 0)
            });
        };
        until_sent(&mut client);
        // The session chooses afresh, and so would take RDMA again.
        cable.raise(EventKind::PortActive, &control_signal(&client));
        spin_until("the event is read", || cable.event.lock().is_none());
        assert!(client.fall_back(connection.0, &Error::new(ErrorKind::Transport, "it moved")));
        until_sent(&mut client);
        assert_eq!(client.info(connection).unwrap().transport, Tcp);
        echo(&mut client, &mut servers, &[connection]).unwrap();
        spin_until("every send is retired", || {
            [&mut client, &mut servers[0]].into_iter().for_each(|each| _ = each.poll(|_, _| ()));
            client.stats().sends_outstanding == 0
        });
        let link = client.connections.get(connection.0).unwrap().link.as_ref();
        assert_eq!(link.unwrap().outstanding, 0, "{qp}");
    }
}

#[test]
fn a_row_of_addresses_that_do_not_answer_starves_no_heartbeat() {
    let builder = || Worker::builder().peer_timeout(Duration::from_secs(3));
    let mut client = node(builder(), &[Shm], Fault::None);
    let mut servers = [node(builder(), &[Shm], Fault::None)];
    let connection = dial(&mut client, &mut servers[0], QpKind::Rc);
    echo(&mut client, &mut servers, &[connection]).unwrap();

    let mut control = client.node.control.lock();
    for host in 0..40 {
        let wait_for_arp = || {
            std::thread::sleep(Duration::from_millis(100));
            Err::<(), _>(DeviceError::failed("reach it", "nobody answers"))
        };
        control.resolving(Gid([host; 16]), wait_for_arp).unwrap_err();
    }
    let again = control.resolving(Gid([39; 16]), || Ok(())).unwrap_err();
    assert!(again.to_string().contains("nobody answers"), "{again}");
    drop(control);
    echo(&mut client, &mut servers, &[connection]).unwrap();
}
