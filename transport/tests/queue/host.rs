//! One queue on a device of its own, and a ledger that checks every event as it comes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use verbline_transport::block::WriteLease;
use verbline_transport::device::*;
use verbline_transport::queue::*;
use verbline_transport::soft::sim::Adapter;

/// Few, so that senders meet an empty SRQ now and then.
const BUFFERS_PER_SRQ: u32 = 16;
pub const SHORTEST: usize = 8;

/// A QP, and where on its far side to go.
pub type Way = (QpId, Destination);

/// A message that arrived whole.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub tag: u64,
    pub srq: SrqId,
    pub qp: QpNumber,
    pub source: Option<Source>,
}

pub struct Host {
    pub queue: Queue,
    pub device: Arc<dyn Device>,
    pub adapter: Option<Adapter>,
    pub port: LocalPort,
    /// For RC, for UD, and three for XRC.
    pub srqs: Vec<(SrqId, Arc<Srq>)>,
    /// Until they have been drained.
    pub qps: BTreeMap<QpId, (EventContext, Arc<Qp>)>,
    pub failed: BTreeMap<QpId, Box<str>>,
    pub outstanding: BTreeMap<u64, QpId>,
    pub succeeded: BTreeSet<u64>,
    /// How each READ and WRITE ended, and its sink.
    pub transferred: BTreeMap<u64, (Status, Option<WriteLease>)>,
    pub arrivals: Vec<Arrival>,
    pub breakdown: Option<DeviceError>,
    /// Whether the rig polls it.
    pub polled: bool,
    at_start: Census,
    counter: u64,
}

fn fill(bytes: &mut [u8], tag: u64) {
    bytes.fill(tag as u8);
    bytes[..SHORTEST].copy_from_slice(&tag.to_le_bytes());
}

impl Host {
    pub fn new(device: Arc<dyn Device>, adapter: Option<Adapter>) -> Result<Self> {
        let mut queue = Queue::open(&*device, &Budget::fit(device.info(), 1)?, EventContext(0))?;
        let mut srqs = Vec::new();
        for kind in [QpKind::Rc, QpKind::Ud, QpKind::Xrc, QpKind::Xrc, QpKind::Xrc] {
            let srq = queue.supplier().create_srq(kind, EventContext(0))?;
            let id = queue.add_srq(Arc::clone(&srq));
            // The CQ has room for three full ones.
            queue.grow(id, BUFFERS_PER_SRQ.min(3 * queue.plan().srq_depth / 5))?;
            srqs.push((id, srq));
        }
        Ok(Self {
            at_start: queue.census(),
            port: device.local_port(None)?,
            queue,
            device,
            adapter,
            srqs,
            qps: BTreeMap::new(),
            failed: BTreeMap::new(),
            outstanding: BTreeMap::new(),
            succeeded: BTreeSet::new(),
            transferred: BTreeMap::new(),
            arrivals: Vec::new(),
            breakdown: None,
            polled: true,
            counter: 0,
        })
    }

    pub fn context(&mut self) -> EventContext {
        self.counter += 1;
        EventContext(self.counter)
    }

    pub fn end(&self, qp: QpNumber, psn: Psn) -> QpEnd {
        QpEnd {
            address: self.port.address,
            mtu: self.port.mtu,
            qp,
            psn,
            max_reads: self.port.max_reads,
        }
    }

    pub fn adopt(&mut self, qp: Arc<Qp>, context: EventContext) -> Result<QpId> {
        let id = self.queue.add_qp(Arc::clone(&qp))?;
        self.qps.insert(id, (context, qp));
        Ok(id)
    }

    pub fn add_ud(&mut self) -> Result<QpId> {
        let context = self.context();
        let qp = self.queue.supplier().create_ud_qp(&self.srqs[1].1, &self.port, context)?;
        self.adopt(qp, context)
    }

    pub fn number(&self, qp: QpId) -> QpNumber {
        self.qps[&qp].1.number()
    }

    pub fn datagrams_to(&self, host: &Self, qp: QpId) -> Destination {
        let ah = self.queue.supplier().create_ah(&self.port.path_to(&host.port.address)).unwrap();
        Destination::Datagram(ah, host.number(qp))
    }

    /// Returns the send's tag, which is also how its payload begins, unless the queue refuses it.
    pub fn send(&mut self, qp: QpId, to: &Destination, len: usize) -> Option<u64> {
        let mut buffer = self.queue.reserve(qp)?;
        let tag = self.context().0;
        fill(&mut buffer.bytes_mut()[..len], tag);
        self.queue.send(buffer, len, to, SendTag(tag));
        self.outstanding.insert(tag, qp);
        Some(tag)
    }

    /// Returns the READ's tag.
    pub fn read(
        &mut self,
        (qp, from): &Way,
        sink: WriteLease,
        remote: Remote,
    ) -> Result<u64, Refused<WriteLease>> {
        let tag = self.context().0;
        self.queue.read(*qp, from, sink, remote, SendTag(tag))?;
        self.outstanding.insert(tag, *qp);
        Ok(tag)
    }

    /// Returns the WRITE's tag.
    pub fn write(
        &mut self,
        (qp, to): &Way,
        source: Bytes,
        remote: Remote,
    ) -> Result<u64, Refused<Bytes>> {
        let tag = self.context().0;
        self.queue.write(*qp, to, source, remote, SendTag(tag))?;
        self.outstanding.insert(tag, *qp);
        Ok(tag)
    }

    /// All of a new private block.
    pub fn sink(&self, len: usize) -> WriteLease {
        self.queue.supplier().blocks().private(len).unwrap().write(0..len).unwrap()
    }

    /// Sends until the queue refuses, and returns the tags.
    pub fn fill_up(&mut self, qp: QpId, len: usize) -> Vec<u64> {
        std::iter::from_fn(|| self.send(qp, &Destination::Connected, len)).collect()
    }

    pub fn step(&mut self, now: Instant, drain_deadline: Instant) {
        while let Some(event) = self.device.next_event().unwrap() {
            self.route(event);
        }
        if self.polled {
            self.queue.post_sends();
            self.queue.expire(now);
            self.queue.expedite();
            self.queue.poll();
            while let Some(event) = self.queue.next_event() {
                self.record(event, drain_deadline);
            }
        }
    }

    fn route(&mut self, AsyncEvent { kind, context }: AsyncEvent) {
        let owner = self.qps.iter().find(|(_, each)| Some(each.0) == context).map(|(&id, _)| id);
        match (kind, owner) {
            (EventKind::LastWqeReached, Some(qp)) => self.queue.last_wqe_reached(qp),
            (EventKind::CqError | EventKind::SrqError | EventKind::DeviceFatal, _) => {
                self.queue.break_down(DeviceError::new(libc::EIO, "go on", kind.to_string()));
            }
            _ => {}
        }
    }

    fn record(&mut self, event: Event, drain_deadline: Instant) {
        match event {
            Event::Received(received) => {
                let payload = received.payload();
                let tag = u64::from_le_bytes(*payload.first_chunk().unwrap());
                assert!(
                    payload[SHORTEST..].iter().all(|&byte| byte == tag as u8),
                    "{tag} is garbled"
                );
                let source = received.datagram().map(|datagram| datagram.source());
                self.arrivals.push(Arrival { tag, srq: received.srq(), qp: received.qp(), source });
                self.queue.release(received);
            }
            Event::Sent { tag: SendTag(tag), succeeded } => {
                assert!(self.outstanding.remove(&tag).is_some(), "send {tag} ended twice");
                self.succeeded.extend(succeeded.then_some(tag));
            }
            Event::Transferred { tag: SendTag(tag), status, sink } => {
                assert!(self.outstanding.remove(&tag).is_some(), "transfer {tag} ended twice");
                self.transferred.insert(tag, (status, sink));
            }
            Event::QpFailed { qp, cause } => {
                assert!(self.qps.contains_key(&qp), "a drained QP failed");
                assert!(
                    self.failed.insert(qp, cause.to_string().into()).is_none(),
                    "a QP failed twice"
                );
                self.queue.drain(qp, drain_deadline);
            }
            Event::Drained(qp) => {
                assert!(self.qps.remove(&qp).is_some(), "a QP was drained twice");
                assert!(
                    self.outstanding.values().all(|&owner| owner != qp),
                    "a send outlived its QP"
                );
            }
            Event::BrokeDown(cause) => {
                assert!(self.breakdown.replace(cause).is_none(), "it broke down twice");
                self.drain_all(drain_deadline);
            }
        }
    }

    pub fn drain_all(&mut self, deadline: Instant) {
        for &qp in self.qps.keys() {
            self.queue.drain(qp, deadline);
        }
    }

    /// Checks, once every QP has been drained, that nothing was lost or went astray.
    #[track_caller]
    pub fn audit(&mut self) {
        self.queue.post_receives();
        assert!(self.breakdown.is_none(), "{:?}", self.breakdown);
        assert_eq!(self.queue.census(), self.at_start);
        assert_eq!(self.queue.counters().stale_completions, 0);
        if let Some(counters) = self.adapter.as_ref().map(Adapter::counters) {
            assert_eq!((counters.rc_qps, counters.ud_qps, counters.xrc_send_qps), (0, 0, 0));
            assert_eq!(counters.cq_overruns, 0);
        }
    }
}
