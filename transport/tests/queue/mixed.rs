//! RC QPs on an SRQ, a UD QP, XRC send QPs and three XRC SRQs on one CQ, all busy and failing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use verbline_transport::device::*;
use verbline_transport::queue::*;
use verbline_transport::soft::sim::{Profile, seeds};

use crate::host::SHORTEST;
use crate::rig::Rig;

const ROUNDS: usize = 3000;

/// One way of one connection.
struct Flow {
    from: usize,
    qp: QpId,
    kind: QpKind,
    /// With the SRQ that each leads to.
    destinations: Vec<(Destination, SrqId)>,
    receiving_qp: QpNumber,
    xrc_receiver: Option<Arc<dyn QueuePair>>,
}

/// Where a message must arrive, if it does.
struct Expected {
    qp: QpId,
    kind: QpKind,
    srq: SrqId,
    receiving_qp: QpNumber,
}

struct Storm {
    rig: Rig,
    rng: Rng,
    flows: Vec<Flow>,
    /// By sending host and tag.
    expected: [BTreeMap<u64, Expected>; 2],
}

impl Storm {
    fn connect(&mut self, kind: QpKind) {
        let rig = &mut self.rig;
        let qps = match kind {
            QpKind::Rc => Some(rig.rc_pair().unwrap()),
            QpKind::Ud => Some(rig.hosts.each_mut().map(|host| host.add_ud().unwrap())),
            QpKind::Xrc => None,
        };
        for (from, to) in [(0, 1), (1, 0)] {
            let (qp, receiving_qp, xrc_receiver) = match qps {
                Some(qps) => (qps[from], rig.hosts[to].number(qps[to]), None),
                None => {
                    let (qp, receiver) = rig.xrc_pair(from).unwrap();
                    (qp, receiver.number(), Some(receiver))
                }
            };
            let (sender, receiver) = (&rig.hosts[from], &rig.hosts[to]);
            let destinations = match (kind, qps) {
                (QpKind::Ud, Some(qps)) => {
                    vec![(sender.datagrams_to(receiver, qps[to]), receiver.srqs[1].0)]
                }
                (QpKind::Rc, _) => vec![(Destination::Connected, receiver.srqs[0].0)],
                _ => {
                    let numbered = |(id, srq): &(SrqId, Arc<Srq>)| {
                        Some((Destination::Srq(srq.number()?), *id))
                    };
                    receiver.srqs.iter().filter_map(numbered).collect()
                }
            };
            self.flows.push(Flow { from, qp, kind, destinations, receiving_qp, xrc_receiver });
        }
    }

    fn send_burst(&mut self) {
        let Flow { from, qp, kind, receiving_qp, ref destinations, .. } =
            self.flows[self.rng.usize(..self.flows.len())];
        let host = &mut self.rig.hosts[from];
        let longest = if kind == QpKind::Ud { host.port.mtu.bytes() } else { BUFFER_LEN };
        for _ in 0..self.rng.usize(1..8) {
            let (to, srq) = &destinations[self.rng.usize(..destinations.len())];
            let len = self.rng.choice([SHORTEST, 56, 57, 96, 97, longest]).unwrap();
            let tag = host.send(qp, to, len);
            self.expected[from]
                .extend(tag.map(|tag| (tag, Expected { qp, kind, srq: *srq, receiving_qp })));
        }
    }

    /// Breaks one flow in one of several ways, and connects another of its kind.
    fn sabotage(&mut self) {
        let index = self.rng.usize(..self.flows.len());
        let Flow { from, qp, kind, .. } = self.flows[index];
        let host = &mut self.rig.hosts[from];
        match (self.rng.u8(..4), &self.flows[index].xrc_receiver, &host.adapter) {
            (0, Some(receiver), _) => receiver.modify(&QpAttributes::to(QpState::Error)).unwrap(),
            (1, Some(_), _) => {
                host.send(qp, &Destination::Srq(SrqNumber::new(0x01_7777)), SHORTEST);
            }
            (2, _, Some(adapter)) if host.qps.contains_key(&qp) => {
                adapter.inject_on(EventKind::QpFatal, Some(host.qps[&qp].0));
            }
            _ => self.rig.drain(from, qp),
        }
        self.flows.retain(|flow| self.rig.hosts[flow.from].qps.contains_key(&flow.qp));
        self.connect(kind);
        if self.flows.len() > 16 {
            for Flow { from, qp, .. } in self.flows.drain(..2) {
                self.rig.drain(from, qp);
            }
        }
    }

    /// Each arrival is where it was sent, once and in order; each acknowledged send arrived.
    fn check(&self, from: usize) {
        let (sender, receiver) = (&self.rig.hosts[from], &self.rig.hosts[1 - from]);
        let (mut seen, mut latest) = (BTreeSet::new(), BTreeMap::new());
        for arrival in &receiver.arrivals {
            let expected = &self.expected[from][&arrival.tag];
            assert_eq!((arrival.srq, arrival.qp), (expected.srq, expected.receiving_qp));
            assert!(seen.insert(arrival.tag), "{arrival:?} came twice");
            let srq = receiver.srqs.iter().position(|each| each.0 == arrival.srq);
            let before = latest.insert((expected.qp, srq), arrival.tag);
            assert!(before < Some(arrival.tag), "{arrival:?} was overtaken");
        }
        for kind in QpKind::ALL {
            let arrived = seen.iter().filter(|tag| self.expected[from][tag].kind == kind);
            assert!(arrived.count() > 0, "no {kind:?} message arrived");
        }
        let reliable = |tag: &&u64| match self.expected[from][tag].kind {
            QpKind::Rc => true,
            // On shared memory it completes unread if this thread is held up for 10 ms.
            QpKind::Xrc => sender.adapter.is_some(),
            QpKind::Ud => false,
        };
        let lost = sender.succeeded.difference(&seen).find(reliable);
        assert_eq!(lost, None, "an acknowledged message never arrived");
        assert!(sender.queue.counters().flushed_sends > 0 && !sender.failed.is_empty());
    }
}

struct NameSeed(u64);

impl Drop for NameSeed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("to replay: VERBLINE_SEED={} cargo test --workspace --test queue", self.0);
        }
    }
}

pub fn every_completion_reaches_its_owner_among_errors_and_teardowns(profile: Option<Profile>) {
    for seed in seeds(0..5) {
        let _on_failure = profile.is_none().then(|| NameSeed(seed));
        let (rig, rng) = (Rig::seeded(profile, seed), Rng::with_seed(seed));
        let mut storm = Storm { rig, rng, flows: Vec::new(), expected: Default::default() };
        for kind in [QpKind::Rc, QpKind::Rc, QpKind::Rc, QpKind::Xrc, QpKind::Xrc, QpKind::Ud] {
            storm.connect(kind);
        }
        for _ in 0..ROUNDS {
            match storm.rng.u8(..100) {
                0..2 => storm.sabotage(),
                2..5 => storm.rig.hosts[storm.rng.usize(..2)].polled = false,
                5..20 => storm.rig.hosts[storm.rng.usize(..2)].polled = true,
                20..45 => storm.send_burst(),
                _ => {}
            }
            for _ in 0..4 {
                storm.rig.step();
            }
        }
        storm.rig.finish();
        (0..2).for_each(|from| storm.check(from));
    }
}
