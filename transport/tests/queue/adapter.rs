//! Situations that only a simulated adapter can be put in.

use std::time::Duration;

use verbline_transport::device::*;
use verbline_transport::queue::*;
use verbline_transport::soft::sim::{Counters, Network, Profile};

use crate::host::{Host, SHORTEST};
use crate::rig::Rig;

fn strict() -> Rig {
    Rig::new(Some(Profile::default()))
}

#[test]
fn a_drain_is_cut_short_only_if_its_marker_or_its_event_is_missing() {
    let usual = Profile::default();
    for (profile, cut_short) in [
        (usual, 0),
        (Profile { last_wqe_events: 3, ..usual }, 0),
        (Profile { reports_unsignalled_flushes: false, ..usual }, 0),
        (Profile { last_wqe_events: 0, ..usual }, 40),
        (Profile { loses_markers: true, ..usual }, 40),
    ] {
        let mut rig = Rig::new(Some(profile));
        for _ in 0..40 {
            let [qp, _] = rig.rc_pair().unwrap();
            rig.hosts[0].fill_up(qp, SHORTEST);
        }
        rig.finish();
        assert_eq!(rig.hosts[0].queue.counters().drains_cut_short, cut_short, "{profile:?}");
    }
}

#[test]
fn a_drain_whose_deadline_passes_unpolled_loses_no_receive_buffer() {
    let mut rig = strict();
    let [a, b] = rig.rc_pair().unwrap();
    rig.hosts[1].polled = false;
    rig.hosts[0].fill_up(a, SHORTEST);
    rig.until("an empty SRQ", |[a, _]| a.succeeded.len() == 16);
    rig.drain(1, b);
    let network = rig.network.as_ref().unwrap();
    network.advance_to(network.now() + Duration::from_secs(1));
    rig.finish();
    assert_eq!(rig.hosts[1].arrivals.len(), 16);
}

#[test]
fn a_partition_is_outlasted_if_short_and_fails_the_qp_if_long() {
    for (length, survives) in [(Duration::from_secs(2), true), (Duration::from_secs(5), false)] {
        let mut rig = strict();
        let [qp, _] = rig.rc_pair().unwrap();
        let [a, b] = rig.hosts.each_ref().map(|host| host.adapter.clone().unwrap());
        let tags = rig.hosts[0].fill_up(qp, 1000);
        let network = rig.network.as_ref().unwrap();
        network.set_partition(&a, &b, true);
        network.advance_to(network.now() + length);
        network.set_partition(&a, &b, false);
        rig.until("the sends to end", |[a, _]| a.outstanding.is_empty());
        assert_eq!(rig.hosts[0].succeeded.len(), if survives { tags.len() } else { 0 });
        let cause = rig.hosts[0].failed.get(&qp).map(|cause| cause.to_string());
        assert_eq!(cause, (!survives).then(|| Status::RETRY_EXCEEDED.to_string()));
        rig.finish();
        assert_eq!(rig.hosts[1].arrivals.len(), rig.hosts[0].succeeded.len());
    }
}

#[test]
fn every_send_ends_when_the_cq_an_srq_or_the_device_fails() {
    for kind in [EventKind::CqError, EventKind::SrqError, EventKind::DeviceFatal] {
        let mut rig = strict();
        for _ in 0..3 {
            let [qp, _] = rig.rc_pair().unwrap();
            rig.hosts[0].fill_up(qp, 1000);
        }
        assert!(rig.hosts[0].adapter.as_ref().unwrap().inject(kind));
        rig.until("the drains", |[a, _]| a.qps.is_empty());
        let census = rig.hosts[0].queue.census();
        assert_eq!((census.send_buffers_in_use, census.send_slots_in_use), (0, 0), "{kind}");
        assert!(rig.hosts[0].breakdown.is_some());
    }
}

#[test]
fn a_call_that_fails_at_any_point_leaves_nothing_on_the_device() {
    for successes in 0.. {
        let mut rig = strict();
        let adapter = rig.network.as_ref().unwrap().open(Profile::default());
        adapter.fail_call_after(successes);
        let outcome = Host::new(adapter.device(), None).and_then(|host| {
            rig.hosts[0] = host;
            let (qps, _xrc) = (rig.rc_pair()?, rig.xrc_pair(0)?);
            rig.hosts[0].add_ud()?;
            for (host, qp) in rig.hosts.iter_mut().zip(qps) {
                host.fill_up(qp, 1000);
            }
            rig.until("the sends to end", |[a, _]| a.outstanding.is_empty());
            let deadline = rig.drain_deadline();
            rig.hosts[0].drain_all(deadline);
            rig.until("the drains", |[a, _]| a.qps.is_empty());
            assert_eq!(rig.hosts[0].queue.census().send_slots_in_use, 0);
            Ok(())
        });
        if let Err(error) = outcome {
            assert!(error.to_string().ends_with("the simulation made this call fail"), "{error}");
        }
        drop(rig);
        let left = adapter.counters();
        let Counters { calls, rnr_naks, .. } = left;
        assert_eq!(left, Counters { calls, rnr_naks, ..Counters::default() }, "call {successes}");
        if calls <= successes {
            assert!(successes > 50);
            break;
        }
    }
}

#[test]
fn the_budget_counts_what_the_adapter_pins_and_refuses_first() {
    let network = Network::new(0);
    let adapter = network.open(Profile { lockable_bytes: 1 << 20, ..Profile::default() });
    let device = adapter.device();
    let budget = Budget::fit(device.info(), 1).unwrap();
    let mut queue = Queue::open(&*device, &budget, EventContext(0)).unwrap();
    let srq = queue.supplier().create_srq(QpKind::Rc, EventContext(1)).unwrap();
    let id = queue.add_srq(srq.clone());
    queue.grow(id, u32::MAX).unwrap();
    let mut qps = Vec::new();
    let refusal = loop {
        assert_eq!(budget.used(), adapter.counters().pinned_bytes);
        match queue.supplier().create_rc_qp(&srq, EventContext(2)) {
            Ok(qp) => qps.push(qp),
            Err(error) => break error.to_string(),
        }
    };
    assert!(refusal.starts_with("cannot pin 8 KiB for a QP"), "{refusal}");
    assert!(qps.len() > 16);
}

#[test]
fn a_cq_that_is_too_small_overruns_without_being_polled() {
    let network = Network::new(0);
    let adapter = network.open(Profile::default());
    let device = adapter.device();
    let spec = CqSpec { entries: 2, send_memory: 0, context: EventContext(7) };
    let (mut cq, factory) = device.create_cq(&spec).unwrap();
    let (receives, context) = (Receives::Private(3), EventContext(0));
    let spec = QpSpec { qp_type: QpType::Rc, send_depth: 1, receives, max_inline: 0, context };
    let qp = factory.create_qp(&spec).unwrap();
    qp.modify(&QpAttributes::init_connected()).unwrap();
    let list = [RecvRequest { wr_id: WrId(0), span: Span::EMPTY }; 3];
    // SAFETY: the QP is alive and of this CQ, and the spans are empty.
    unsafe { cq.post_recv(qp.handle(), &list) }.unwrap();
    qp.modify(&QpAttributes::to(QpState::Error)).unwrap();
    network.advance_to(network.now());
    let expected = AsyncEvent { kind: EventKind::CqError, context: Some(EventContext(7)) };
    assert_eq!(device.next_event().unwrap(), Some(expected));
    assert_eq!(adapter.counters().cq_overruns, 1);
    assert!(cq.poll(&mut [Completion::default()]).is_err());
}
