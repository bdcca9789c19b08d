//! Workers whose CQ, SRQ, device, port or address is lost, and comes back.

use std::time::Duration;

use verbline::DeviceEventKind::{self, Failed, PortDown, PortUp, RebuildFailed, Rebuilt};
use verbline::sim::{Fault, Quirk, seeds};
use verbline::{ConnectOptions, DatagramAddress, ErrorKind, Event, QpKind, Transport, Worker};

use crate::world::{End, World};
use crate::{KINDS, fabric};

/// Far less than the four seconds after which a QP gives up.
const PROMPT: Duration = Duration::from_millis(100);
const GROUP: &str = "239.1.1.1";

impl World {
    fn break_at(&mut self, member: usize, fault: Fault) {
        let host = self.hosts[member];
        assert!(self.sim().inject(host, fault));
    }

    fn repair(&mut self, member: usize) {
        let host = self.hosts[member];
        self.sim().repair(host);
    }

    fn reconnect(&mut self, client: usize, server: usize) -> (End, End) {
        let address = self.listen(server);
        let (near, far) = self.connect(client, server, address);
        self.prove(near, far);
        self.prove(far, near);
        (near, far)
    }

    /// Polls one worker, and no other, for a time.
    fn listen_to(&mut self, member: usize, time: Duration, mut hear: impl FnMut(&Event<'_>)) {
        let end = self.elapsed() + time;
        while self.elapsed() < end {
            let member = &mut self.members[member];
            let worker = member.worker.as_mut().unwrap();
            worker.poll(|_, event| {
                hear(&event);
                member.record.note(event);
            });
            self.simulation.as_mut().unwrap().advance([worker]);
        }
    }

    fn device_events(&mut self, member: usize, time: Duration) -> Vec<DeviceEventKind> {
        let mut kinds = Vec::new();
        self.listen_to(member, time, |event| {
            if let Event::Device(event) = event {
                kinds.push(event.kind());
            }
        });
        kinds
    }

    fn refusal(&mut self, client: usize, server: usize) -> String {
        let (address, start) = (self.listen(server), self.elapsed());
        let end = self.dial(client, address);
        let error = self.until_failed(end);
        assert!(self.elapsed() - start < PROMPT, "{error}");
        error.to_string()
    }

    fn join(&mut self, member: usize) -> DatagramAddress {
        self.worker(member).join(Transport::Rdma, GROUP.parse().unwrap()).unwrap()
    }

    fn hears(&mut self, from: usize, to: usize, address: DatagramAddress) -> bool {
        self.worker(from).send_to(address, b"hello").unwrap();
        self.listen_to(from, PROMPT, |_| ());
        let mut heard = false;
        self.listen_to(to, PROMPT, |event| heard |= matches!(event, Event::Datagram { .. }));
        heard
    }
}

#[test]
fn a_failed_cq_srq_or_device_is_rebuilt_within_a_tight_limit_and_nothing_accumulates() {
    for qp in KINDS {
        let mut world = World::new(fabric(qp, &[Quirk::LockedMemory(2 << 20)]));
        let (mut near, mut far) = world.add_pair();
        let mut baseline = None;
        for fault in [Fault::Cq, Fault::Srq, Fault::Device].repeat(2) {
            println!("{qp} with {fault:?}");
            [near, far].into_iter().for_each(|end| world.send(end, &[0; 1 << 20]));
            (0..50).for_each(|_| world.step());
            world.break_at(far.0, fault);
            world.repair(far.0);
            let mut events = world.device_events(far.0, PROMPT);
            // An XRC receive QP fails when a packet finds its SRQ gone.
            events.retain(|&kind| (kind, qp) != (DeviceEventKind::QpFailed, QpKind::Xrc));
            assert_eq!(events, [Failed, Rebuilt]);
            assert_eq!(world.until_failed(far).kind(), ErrorKind::Transport);
            world.until_failed(near);
            [near.0, far.0].into_iter().for_each(|member| world.until_empty(member));
            world.pass(PROMPT);
            let counters = world.counters(far.0);
            assert_eq!(counters.rc_qps + counters.ud_qps + counters.xrc_qps, 0);
            assert_eq!(*baseline.get_or_insert(counters.pinned_bytes), counters.pinned_bytes);
            (near, far) = world.reconnect(near.0, far.0);
        }
    }
}

#[test]
fn a_queue_that_fails_as_soon_as_it_is_rebuilt_is_rebuilt_ever_less_often() {
    for fault in [Fault::Cq, Fault::Device] {
        let mut world = World::new(fabric(QpKind::Rc, &[]));
        let (near, far) = world.add_pair();
        let (mut rebuilds, mut works, end) = (0, true, world.elapsed() + Duration::from_secs(3));
        while world.elapsed() < end {
            if std::mem::take(&mut works) {
                world.break_at(far.0, fault);
                world.repair(far.0);
            }
            let worker = world.members[far.0].worker.as_mut().unwrap();
            world.simulation.as_mut().unwrap().advance([&mut *worker]);
            worker.poll(|_, event| {
                works |= matches!(event, Event::Device(event) if event.kind() == Rebuilt);
            });
            rebuilds += usize::from(works);
        }
        assert!((5..12).contains(&rebuilds), "{rebuilds} with {fault:?}");
        world.until_failed(near);
        world.pass(Duration::from_secs(2));
        world.reconnect(near.0, far.0);
    }
}

#[test]
fn a_shared_qp_that_fails_before_its_worker_holds_it_is_given_to_no_later_connection() {
    let mut world = World::new(fabric(QpKind::Ud, &[Quirk::LostMarkers]));
    let [client, server] = [(); 2].map(|()| world.add(Worker::builder()));
    let address = world.listen(server);
    world.members[server].paused = true;
    world.dial(client, address);
    world.until("the QP is made", |world| world.counters(client).ud_qps == 1);
    world.break_at(client, Fault::Qp);
    world.pass(PROMPT);
    let later = world.dial(client, address);
    world.members[server].paused = false;
    world.until_connected(later);
}

#[test]
fn a_lost_device_is_closed_refuses_with_the_reason_and_is_reopened_when_it_returns() {
    for qp in KINDS {
        let mut world = World::new(fabric(qp, &[]));
        let (near, far) = world.add_pair();
        world.break_at(far.0, Fault::Device);
        assert_eq!(world.device_events(far.0, Duration::from_secs(20)), [Failed, RebuildFailed]);
        assert_eq!(world.counters(far.0), Default::default());
        for (client, server) in [(near.0, far.0), (far.0, near.0)] {
            let why = world.refusal(client, server);
            assert!(why.contains("sim1: the device failed"), "{why}");
        }
        world.repair(far.0);
        assert_eq!(world.device_events(far.0, Duration::from_millis(1100)), [Rebuilt]);
        world.reconnect(near.0, far.0);
    }
}

#[test]
fn a_worker_that_is_not_polled_does_not_keep_its_sibling_from_a_reopened_device() {
    for qp in KINDS {
        let mut world = World::new(fabric(qp, &[]));
        let client = world.add(Worker::builder());
        let [stuck, busy] = world.add_node(Worker::builder(), 2)[..] else { unreachable!() };
        let (old, _) = world.reconnect(client, stuck);
        world.members[stuck].paused = true;
        world.break_at(busy, Fault::Device);
        world.repair(busy);
        world.pass(PROMPT);
        let (near, far) = world.reconnect(client, busy);
        world.members[stuck].paused = false;
        world.until_failed(old);
        world.pass(PROMPT);
        world.reconnect(client, stuck);
        world.prove(near, far);
    }
}

#[test]
fn one_workers_failed_cq_spares_its_siblings_rc_and_ud_and_their_xrc_recovers() {
    for (qp, seed) in KINDS.into_iter().flat_map(|qp| seeds(0..2).map(move |seed| (qp, seed))) {
        let mut world = World::seeded(fabric(qp, &[]), seed);
        let client = world.add(Worker::builder());
        let servers = world.add_node(Worker::builder(), 2);
        let mut pairs = [0, 1].map(|nth| world.reconnect(client, servers[nth]));
        world.break_at(servers[0], Fault::Cq);
        pairs.iter().for_each(|(near, _)| world.try_send(*near, b"in flight").unwrap());
        world.pass(Duration::from_secs(10));
        let ended = pairs.iter().filter(|(near, _)| world.closure(*near).is_some()).count();
        assert!(ended == 1 || (ended, qp) == (2, QpKind::Xrc), "{qp}: {ended}");
        for (near, far) in &mut pairs {
            if world.closure(*near).is_some() {
                (*near, *far) = world.reconnect(client, far.0);
            }
        }
        for (near, far) in pairs {
            world.prove(near, far);
        }
    }
}

#[test]
fn whichever_call_fails_during_a_rebuild_it_is_tried_again() {
    let mut setbacks = 0;
    for successes in 0..8 {
        let mut world = World::new(fabric(QpKind::Rc, &[]));
        let (near, far) = world.add_pair();
        world.break_at(far.0, Fault::Cq);
        world.break_at(far.0, Fault::CallAfter(successes));
        let events = world.device_events(far.0, PROMPT);
        assert_eq!(events.last(), Some(&Rebuilt));
        setbacks += usize::from(events.contains(&RebuildFailed));
        world.break_at(far.0, Fault::CallAfter(u64::MAX));
        world.reconnect(near.0, far.0);
    }
    assert_eq!(setbacks, 2, "one for the CQ, and one for the send pool");
}

#[test]
fn a_call_that_fails_spoils_no_later_dial() {
    for (qp, successes) in KINDS.into_iter().flat_map(|qp| (0..12).map(move |nth| (qp, nth))) {
        println!("{qp} after {successes} calls");
        let mut world = World::new(fabric(qp, &[]));
        let [client, server] = [(); 2].map(|()| world.add(Worker::builder()));
        world.break_at(client, Fault::CallAfter(successes));
        let address = world.listen(server);
        let first = world.dial(client, address);
        world.worker(client).close(first.1);
        world.until_closed(first);
        world.break_at(client, Fault::CallAfter(u64::MAX));
        let second = world.dial(client, address);
        world.until_connected(second);
    }
}

#[test]
fn a_short_flap_refuses_new_connections_with_the_reason_and_costs_old_ones_nothing() {
    for qp in KINDS {
        let mut world = World::new(fabric(qp, &[]));
        let (near, far) = world.add_pair();
        world.break_at(far.0, Fault::PortDown);
        world.send(near, b"through the flap");
        assert_eq!(world.device_events(far.0, PROMPT), [PortDown]);
        for (client, server) in [(near.0, far.0), (far.0, near.0)] {
            let why = world.refusal(client, server);
            assert!(why.contains("sim1: the port is down"), "{why}");
        }
        world.repair(far.0);
        assert_eq!(world.device_events(far.0, PROMPT), [PortUp]);
        assert_eq!(world.until_received(far, 1), [b"through the flap"]);
        world.reconnect(near.0, far.0);
    }
}

#[test]
fn a_session_that_began_while_the_port_was_down_learns_that_it_is_up() {
    // At each point of the handshake, and after it.
    for micros in (0..60).step_by(5) {
        let mut world = World::new(fabric(QpKind::Rc, &[]));
        let [client, server] = [(); 2].map(|()| world.add(Worker::builder()));
        world.break_at(server, Fault::PortDown);
        let address = world.listen(server);
        world.dial(client, address);
        world.pass(Duration::from_micros(micros));
        world.repair(server);
        world.pass(PROMPT);
        world.reconnect(client, server);
    }
}

#[test]
fn a_moved_gid_or_a_new_lid_ends_connections_at_once_and_the_next_ones_work() {
    let cases: [(_, &[_]); 2] = [(Fault::GidMoved, &[]), (Fault::LidChanged, &[Quirk::InfiniBand])];
    for ((fault, quirks), qp) in cases.into_iter().flat_map(|case| KINDS.map(|qp| (case, qp))) {
        let mut world = World::new(fabric(qp, quirks));
        let (mut near, mut far) = world.add_pair();
        for victim in [near.0, far.0] {
            println!("{qp} with {fault:?} at {victim}");
            let start = world.elapsed();
            world.send(near, &[0; 1 << 20]);
            world.send(far, &[0; 1 << 20]);
            world.break_at(victim, fault);
            for end in [near, far] {
                let error = world.until_failed(end);
                assert!(error.to_string().contains("address has changed"), "{error}");
            }
            (near, far) = world.reconnect(near.0, far.0);
            assert!(world.elapsed() - start < PROMPT, "{:?}", world.elapsed() - start);
        }
    }
}

#[test]
fn a_failed_xrc_receive_qp_is_replaced_without_waiting_for_a_send_to_time_out() {
    for seed in seeds(0..6) {
        let mut world = World::seeded(fabric(QpKind::Xrc, &[]), seed);
        let (near, far) = world.add_pair();
        world.break_at(far.0, Fault::Qp);
        world.pass(Duration::from_secs(1));
        assert!(world.closure(near).is_some() && world.closure(far).is_some());
        let address = world.listen(far.0);
        let options = ConnectOptions::new().qp(QpKind::Xrc);
        let again = End(near.0, world.worker(near.0).connect_with(address, options).unwrap());
        world.until_connected(again);
    }
}

#[test]
fn groups_are_joined_again_when_the_fabric_has_forgotten_them() {
    let mut world = World::new(fabric(QpKind::Ud, &[]));
    let [sender, member] = [(); 2].map(|()| world.add(Worker::builder().no_auth()));
    let [group, _] = [sender, member].map(|each| world.join(each));
    for fault in [Fault::Event(13), Fault::Event(17), Fault::PortDown] {
        world.break_at(member, fault);
        world.repair(member);
        world.pass(PROMPT);
        assert!(world.hears(sender, member, group), "{fault:?}");
    }
    world.break_at(member, Fault::Event(17));
    world.break_at(member, Fault::CallAfter(0));
    assert_eq!(world.device_events(member, PROMPT).last(), Some(&RebuildFailed));
    assert!(!world.hears(sender, member, group));
    world.pass(Duration::from_secs(1));
    assert!(world.hears(sender, member, group));
}

#[test]
fn datagrams_are_unbound_with_their_address_and_work_when_bound_again() {
    let mut world = World::new(fabric(QpKind::Ud, &[]));
    let [victim, other] = [(); 2].map(|()| world.add(Worker::builder().no_auth()));
    let group = world.join(other);
    let to = world.worker(other).bind_datagrams(Transport::Rdma).unwrap();
    world.join(victim);
    for fault in [Fault::GidMoved, Fault::Cq, Fault::Device, Fault::GidMoved] {
        world.break_at(victim, fault);
        world.repair(victim);
        let mut unbound = 0;
        world.listen_to(victim, PROMPT, |event| {
            unbound += usize::from(matches!(event, Event::Unbound { .. }));
        });
        assert_eq!(unbound, 1, "{fault:?}");
        world.join(victim);
        assert!(world.hears(victim, other, to) && world.hears(victim, other, group), "{fault:?}");
    }
}

#[test]
fn a_lookup_from_an_old_address_does_not_answer_for_the_new_one() {
    let mut world = World::new(fabric(QpKind::Ud, &[]));
    let [victim, others @ .., last] = [(); 12].map(|()| world.add(Worker::builder().no_auth()));
    world.worker(victim).bind_datagrams(Transport::Rdma).unwrap();
    // One is answered in each step, so the last is still waiting when datagrams are bound again.
    let addresses: Vec<_> = (others.into_iter().chain([last]))
        .map(|each| world.worker(each).bind_datagrams(Transport::Rdma).unwrap())
        .collect();
    addresses.iter().for_each(|&to| world.worker(victim).send_to(to, b"lost").unwrap());
    world.break_at(victim, Fault::GidMoved);
    let mut unbound = false;
    while !unbound {
        world.listen_to(victim, Duration::from_nanos(1), |event| {
            unbound |= matches!(event, Event::Unbound { .. });
        });
    }
    world.worker(victim).bind_datagrams(Transport::Rdma).unwrap();
    assert!(world.hears(victim, last, *addresses.last().unwrap()));
}
