//! Two hosts, the connections between them, and a clock that is real or virtual.

use std::sync::Arc;
use std::time::{Duration, Instant};

use verbline_transport::block::WriteLease;
use verbline_transport::device::*;
use verbline_transport::queue::*;
use verbline_transport::soft::shm;
use verbline_transport::soft::sim::{self, Model, Network, Profile};

use crate::host::{Host, Way};

const DEADLINE: Duration = Duration::from_secs(30);

pub struct Rig {
    pub hosts: [Host; 2],
    /// `None` on shared memory.
    pub network: Option<Network>,
    /// The far ends of [`way`](Self::way)s on XRC.
    pub xrc_receivers: Vec<Arc<dyn QueuePair>>,
}

impl Rig {
    /// On shared memory if there is no profile.
    pub fn new(profile: Option<Profile>) -> Self {
        Self::seeded(profile, sim::seeds(0..1).next().unwrap())
    }

    pub fn seeded(profile: Option<Profile>, seed: u64) -> Self {
        let network = profile.map(|_| Network::new(seed));
        let host = || {
            let adapter = network.as_ref().zip(profile).map(|(network, profile)| {
                network.set_model(Model { jitter: Duration::from_micros(3), ..Model::default() });
                network.open(profile)
            });
            let device = adapter.as_ref().map_or_else(shm::open, |adapter| Ok(adapter.device()))?;
            Host::new(device, adapter)
        };
        Self { hosts: [host().unwrap(), host().unwrap()], network, xrc_receivers: Vec::new() }
    }

    pub fn now(&self) -> Instant {
        self.network.as_ref().map_or_else(Instant::now, Network::now)
    }

    pub fn drain_deadline(&self) -> Instant {
        self.now() + if self.network.is_some() { Duration::from_micros(200) } else { DEADLINE }
    }

    pub fn step(&mut self) {
        let (now, deadline) = (self.now(), self.drain_deadline());
        self.hosts.iter_mut().for_each(|host| host.step(now, deadline));
        let busy = self
            .hosts
            .iter_mut()
            .filter(|host| host.polled)
            .any(|host| host.queue.prepare_sleep() == Some(Duration::ZERO));
        if let Some(network) = &self.network {
            let drains = self.hosts.iter().filter_map(|host| host.queue.next_deadline());
            let soon = now + Duration::from_micros(if busy { 1 } else { 10_000 });
            network.advance_to(drains.chain(network.next_due()).fold(soon, Instant::min));
        }
    }

    #[track_caller]
    pub fn until(&mut self, what: &str, mut holds: impl FnMut(&mut [Host; 2]) -> bool) {
        let deadline = self.now() + DEADLINE;
        while !holds(&mut self.hosts) {
            assert!(self.now() < deadline, "gave up waiting for {what}");
            self.step();
        }
    }

    fn fresh_psn(&mut self) -> Psn {
        Psn::new(self.hosts[0].context().0 as u32)
    }

    /// Connects an RC QP of each host.
    pub fn rc_pair(&mut self) -> Result<[QpId; 2]> {
        let psn = self.fresh_psn();
        let make = |host: &mut Host| {
            let context = host.context();
            Ok((host.queue.supplier().create_rc_qp(&host.srqs[0].1, context)?, context))
        };
        let [a, b] = &mut self.hosts;
        let ((at_a, a_context), (at_b, b_context)) = (make(a)?, make(b)?);
        at_a.connect(&a.port, psn, &b.end(at_b.number(), psn))?;
        at_b.connect(&b.port, psn, &a.end(at_a.number(), psn))?;
        Ok([a.adopt(at_a, a_context)?, b.adopt(at_b, b_context)?])
    }

    /// Connects an XRC send QP of one host to a receive QP of the other.
    pub fn xrc_pair(&mut self, from: usize) -> Result<(QpId, Arc<dyn QueuePair>)> {
        let psn = self.fresh_psn();
        let [a, b] = self.hosts.get_disjoint_mut([from, 1 - from]).unwrap();
        let context = a.context();
        let sender = a.queue.supplier().create_xrc_qp(context)?;
        let receiver = b.device.create_xrc_recv_qp(EventContext(0))?;
        sender.connect(&a.port, psn, &b.end(receiver.number(), psn))?;
        connect(&*receiver, QpType::XrcRecv, &b.port, psn, &a.end(sender.number(), psn))?;
        Ok((a.adopt(sender, context)?, receiver))
    }

    /// A new way from the first host to the second.
    pub fn way(&mut self, kind: QpKind) -> Way {
        if kind == QpKind::Rc {
            return (self.rc_pair().unwrap()[0], Destination::Connected);
        }
        let (qp, receiver) = self.xrc_pair(0).unwrap();
        self.xrc_receivers.push(receiver);
        (qp, Destination::Srq(self.hosts[1].srqs[2].1.number().unwrap()))
    }

    /// Waits for a transfer of the first host to end.
    #[track_caller]
    pub fn outcome(&mut self, tag: u64) -> (Status, Option<WriteLease>) {
        self.until("a transfer", |[a, _]| a.transferred.contains_key(&tag));
        self.hosts[0].transferred.remove(&tag).unwrap()
    }

    pub fn drain(&mut self, host: usize, qp: QpId) {
        let deadline = self.drain_deadline();
        self.hosts[host].queue.drain(qp, deadline);
    }

    /// Drains every QP, and checks that both queues are as they were at the start.
    #[track_caller]
    pub fn finish(&mut self) {
        let deadline = self.drain_deadline();
        for host in &mut self.hosts {
            host.polled = true;
            host.drain_all(deadline);
        }
        self.until("the drains", |hosts| hosts.iter().all(|host| host.qps.is_empty()));
        self.hosts.iter_mut().for_each(Host::audit);
    }
}
