//! One engine's end of the simulated network.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::SimCq;
use super::arrival::Arrival;
use super::lane::{Ack, Lane, LaneKey, Numbered};
use super::port::{Port, Sender};
use super::wire::{Body, Frame, Packet, Station};
use crate::device::{AckTimeout, AnyCq, Cq, Mtu, Retries};
use crate::soft::Engine;
use crate::soft::link::{LinkHint, Links, Outgoing, Peer, Refusal, Responder, Service, Slot};
use crate::soft::link::{Tag, Verdict, lid_of_gid};
use crate::soft::operation::{Loan, Operation};

/// Answers to READs belong to no QP. These limits outlast those of the queue's own QPs.
const RESPONSE_RETRIES: Retries = Retries { timeout: AckTimeout(17), count: 7, rnr_count: 7 };

pub(crate) struct SimLinks {
    pub(super) port: Arc<Port>,
    pub(super) station: Station,
    /// What the network has brought since the engine last ran.
    pub(super) arrived: Option<Frame>,
    /// The limits of each QP that has posted.
    pub(super) retries: BTreeMap<Slot, Retries>,
    lanes: BTreeMap<LaneKey, Lane>,
    /// Those of the lanes, so that a poll need not look at each.
    deadlines: BTreeSet<(Duration, LaneKey)>,
    /// Datagrams, and when each will be known to have left the port.
    leaving: VecDeque<(Duration, Tag)>,
    /// Acknowledgements that have arrived, and when each will be acted on.
    acks: VecDeque<(Duration, Ack)>,
    verdicts: Vec<(Tag, Verdict)>,
}

impl SimLinks {
    pub(super) fn new(port: Arc<Port>, station: Station) -> Self {
        let retries = [(Slot::RESPONSES, RESPONSE_RETRIES)].into();
        let (arrived, lanes, deadlines, leaving, acks, verdicts) = Default::default();
        Self { port, station, arrived, retries, lanes, deadlines, leaving, acks, verdicts }
    }

    /// When there will next be something to settle, if nothing arrives.
    pub(super) fn next_due(&self) -> Option<Duration> {
        let departure = self.leaving.front().map(|&(at, _)| at);
        let ack = self.acks.front().map(|&(at, _)| at);
        [self.deadlines.first().map(|&(at, _)| at), departure, ack].into_iter().flatten().min()
    }

    fn elapsed(&self) -> Duration {
        self.port.world.wire.lock().now
    }

    fn transmit(&self, peer: &Peer, body: Body) -> Duration {
        let lost = matches!(&body, Body::Reliable(Numbered { packet, .. })
            if self.port.has_lost_source(Sender::Qp(packet.route.source)));
        let mut wire = self.port.world.wire.lock();
        let to = wire.find(peer.gid).filter(|_| !lost);
        let to = to.map(|port| Station { port, endpoint: peer.endpoint });
        wire.send(Frame { from: self.station, body }, to)
    }

    /// # Safety
    ///
    /// The payload must be readable.
    unsafe fn carry(
        &mut self,
        outgoing: &Outgoing<'_>,
        operation: Option<Operation>,
    ) -> Result<(), Refusal> {
        let Outgoing { peer, route, payload, tag } = *outgoing;
        // SAFETY: the caller says that the payload is readable.
        let payload = unsafe { std::slice::from_raw_parts(payload.start, payload.len as usize) };
        let packet = Packet { route: *route, operation, payload: payload.into() };
        if let Some(tag) = tag.filter(|_| route.service != Service::Ud) {
            let retries = *self.retries.get(&tag.qp).ok_or(Refusal::Unreachable)?;
            let (key, now) = ((tag.qp, *peer), self.elapsed());
            self.lanes.entry(key).or_insert_with(|| Lane::new(key, retries, now));
            let numbered = self.change_lane(key, |lane, _| lane.push(tag, packet));
            let left = self.transmit(peer, Body::Reliable(numbered.expect("the lane is there")));
            self.change_lane(key, |lane, _| lane.note_departure(left));
        } else {
            // No port's own GID spells a LID, so one that does stands for a path without a GID.
            let (source, has_grh) = (self.port.address(), lid_of_gid(peer.gid).0 == 0);
            let left = self.transmit(peer, Body::Datagram { packet, source, has_grh });
            self.leaving.extend(tag.map(|tag| (left + self.port.profile.completion_delay, tag)));
        }
        Ok(())
    }

    /// Keeps its deadline listed, and forgets it once nothing on it is unanswered.
    fn change_lane<T>(
        &mut self,
        key: LaneKey,
        change: impl FnOnce(&mut Lane, &mut Vec<(Tag, Verdict)>) -> T,
    ) -> Option<T> {
        let lane = self.lanes.get_mut(&key)?;
        if let Some(at) = lane.deadline() {
            self.deadlines.remove(&(at, key));
        }
        let result = change(lane, &mut self.verdicts);
        if lane.is_over() {
            self.lanes.remove(&key);
        } else {
            self.deadlines.extend(lane.deadline().map(|at| (at, key)));
        }
        Some(result)
    }

    fn acknowledge(&mut self, ack: &Ack, now: Duration) {
        self.change_lane(ack.key(), |lane, verdicts| lane.acknowledge(ack, now, verdicts));
    }

    fn resend_overdue(&mut self, now: Duration) {
        let overdue = self.deadlines.iter().take_while(|&&(at, _)| at <= now);
        for key in overdue.map(|&(_, key)| key).collect::<Vec<_>>() {
            let again = self.change_lane(key, |lane, verdicts| lane.time_out(now, verdicts));
            for numbered in again.into_iter().flatten() {
                self.transmit(&key.1, Body::Reliable(numbered));
            }
        }
    }
}

impl Links for SimLinks {
    const PACES_DATAGRAMS: bool = true;

    fn mtu(&self) -> Mtu {
        self.port.profile.mtu
    }

    unsafe fn send(&mut self, packet: &Outgoing<'_>, _: &mut LinkHint) -> Result<(), Refusal> {
        // SAFETY: the caller says that the payload is readable.
        unsafe { self.carry(packet, None) }
    }

    unsafe fn send_transfer(
        &mut self,
        packet: &Outgoing<'_>,
        operation: Operation,
        _: Option<Loan<'_>>,
        _: &mut LinkHint,
    ) -> Result<(), Refusal> {
        // SAFETY: the caller says that the payload is readable.
        unsafe { self.carry(packet, Some(operation)) }
    }

    fn announce(&mut self) {}

    fn withdraw(&mut self, qp: Slot) {
        self.lanes.retain(|&(slot, _), _| slot != qp);
        self.deadlines.retain(|&(_, (slot, _))| slot != qp);
        self.leaving.retain(|(_, tag)| tag.qp != qp);
        self.verdicts.retain(|(tag, _)| tag.qp != qp);
    }

    fn settle(&mut self, _promptly: bool, verdicts: &mut Vec<(Tag, Verdict)>) {
        let now = self.elapsed();
        while let Some((_, ack)) = self.acks.pop_front_if(|(at, _)| *at <= now) {
            self.acknowledge(&ack, now);
        }
        self.resend_overdue(now);
        verdicts.append(&mut self.verdicts);
        while let Some((_, tag)) = self.leaving.pop_front_if(|(at, _)| *at <= now) {
            verdicts.push((tag, Verdict::Delivered));
        }
    }

    /// Like an adapter, takes what has arrived whether or not the CQ has room.
    fn receive(&mut self, _limit: usize, responder: &mut impl Responder) {
        let Some(Frame { from, body }) = self.arrived.take() else { return };
        let source = self.port.world.wire.lock().address_of(from.port).gid;
        let mut accept = |packet: &Packet, datagram| {
            let garbage = self.port.garbage();
            let arrival = Arrival { packet, source, datagram, garbage };
            let verdict = match packet.operation {
                Some(operation) => responder.accept_transfer(&arrival, operation),
                None => responder.accept(&arrival),
            };
            if let Verdict::NoBuffer(_) = verdict {
                self.port.count(|counters| match datagram {
                    Some(_) => counters.datagrams_without_buffer += 1,
                    None => counters.rnr_naks += 1,
                });
            }
            verdict
        };
        match body {
            Body::Datagram { packet, source, has_grh } => {
                accept(&packet, Some((source, has_grh)));
            }
            Body::Reliable(Numbered { packet, .. })
                if self.port.has_lost_source(Sender::Qp(packet.route.destination)) => {}
            Body::Reliable(numbered) => {
                if let Some(ack) = numbered.arrive(|packet| accept(packet, None)) {
                    let frame = Frame { from: self.station, body: Body::Ack(ack) };
                    self.port.world.wire.lock().send(frame, Some(from));
                }
            }
            Body::Ack(ack) => match self.port.profile.completion_delay {
                Duration::ZERO => self.acknowledge(&ack, self.elapsed()),
                delay => self.acks.push_back((self.elapsed() + delay, ack)),
            },
        }
    }

    /// The network runs every timer, so nothing depends on the owner waking.
    fn prepare_sleep(&mut self) -> Option<Duration> {
        None
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn take_notifications(&mut self) {}

    fn now(&self) -> Instant {
        self.port.world.start + self.elapsed()
    }

    fn erase(engine: Engine<Self>) -> Cq {
        Cq(AnyCq::Sim(SimCq::new(engine)))
    }
}
