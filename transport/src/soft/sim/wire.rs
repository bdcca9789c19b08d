//! The clock, and one switch with a port for each device.
//!
//! A frame queues at its source, crosses to the switch, and queues again for its destination.
//! Only datagrams are lost, repeated or reordered, as on a fabric with link-level flow control;
//! a partition stops frames of every kind.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::lane::{Ack, Numbered};
use crate::device::{Address, Gid, Lid, Mtu};
use crate::soft::link::{Endpoint, Route, gid_of_lid};
use crate::soft::operation::Operation;

/// What RoCE v2 over IPv4 adds to each packet, with Ethernet's preamble and gap.
const OVERHEAD_BYTES: usize = 82;
/// An acknowledgement passes a queue longer than this, since an adapter sends those first.
const LONGEST_ACK_WAIT: Duration = Duration::from_millis(50);
const UNICAST_LIDS: usize = 0xbfff;
/// How many of the frames that partitions stop are kept for each port.
const MAX_STRAGGLERS: usize = 256;

/// How the network behaves. The default is 25 Gb/s with a 10 µs round trip, losing nothing but
/// what overflows a 1 MiB switch buffer.
#[derive(Clone, Copy, Debug)]
pub struct Model {
    /// The delay one way, beside the time spent on the wire and in queues.
    pub latency: Duration,
    /// The most that is added to it at random. This reorders nothing.
    pub jitter: Duration,
    /// The speed of every port.
    pub bits_per_second: u64,
    /// The bytes that may wait for one port before datagrams are dropped.
    pub switch_buffer: usize,
    /// The share of datagrams that are lost.
    pub loss: f64,
    /// The share that arrive twice.
    pub duplication: f64,
    /// The share that are held back, for up to `reordering_delay`.
    pub reordering: f64,
    /// The longest that a datagram is held back.
    pub reordering_delay: Duration,
}

impl Default for Model {
    fn default() -> Self {
        Self {
            latency: Duration::from_micros(5),
            jitter: Duration::ZERO,
            bits_per_second: 25_000_000_000,
            switch_buffer: 1 << 20,
            loss: 0.0,
            duplication: 0.0,
            reordering: 0.0,
            reordering_delay: Duration::from_micros(50),
        }
    }
}

impl Model {
    fn time_for(&self, bytes: usize) -> Duration {
        let nanos = bytes as u128 * 8_000_000_000 / u128::from(self.bits_per_second.max(1));
        Duration::from_nanos(u64::try_from(nanos).unwrap_or(u64::MAX))
    }
}

/// What the network has carried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Packets and acknowledgements that arrived.
    pub delivered: u64,
    /// Datagrams lost at random.
    pub lost: u64,
    /// Datagrams that found the switch's buffer full.
    pub overflowed: u64,
    /// A digest of when and where everything arrived, and of how it began.
    pub trace: u64,
}

/// A port's place on the switch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PortId(pub u16);

impl PortId {
    pub fn lid(self) -> Lid {
        Lid(self.0 + 1)
    }
}

/// One engine on the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Station {
    pub port: PortId,
    pub endpoint: Endpoint,
}

#[derive(Clone, Debug)]
pub(super) struct Packet {
    pub route: Route,
    /// `None` for a send.
    pub operation: Option<Operation>,
    pub payload: Arc<[u8]>,
}

#[derive(Clone, Debug)]
pub(super) enum Body {
    Datagram { packet: Packet, source: Address, has_grh: bool },
    Reliable(Numbered),
    Ack(Ack),
}

#[derive(Clone, Debug)]
pub(super) struct Frame {
    pub from: Station,
    pub body: Body,
}

impl Frame {
    fn payload(&self) -> &[u8] {
        match &self.body {
            Body::Datagram { packet, .. } | Body::Reliable(Numbered { packet, .. }) => {
                &packet.payload
            }
            Body::Ack(_) => &[],
        }
    }

    fn wire_bytes(&self, mtu: Mtu) -> usize {
        let len = self.payload().len();
        len + OVERHEAD_BYTES * len.div_ceil(mtu.bytes()).max(1)
    }
}

#[derive(Debug)]
enum Step {
    ReachSwitch(Frame),
    Arrive(Frame),
    Wake,
}

#[derive(Debug)]
struct Cable {
    address: Address,
    mtu: Mtu,
    down: bool,
    sending_until: Duration,
    receiving_until: Duration,
    last_at_switch: Duration,
    /// The latest frames that partitions have kept from it.
    stragglers: VecDeque<(Station, Frame)>,
}

/// A time, and a number that orders what is due at the same time.
type Turn = (Duration, u64);

#[derive(Debug)]
pub(super) struct Wire {
    pub now: Duration,
    pub rng: Rng,
    pub model: Model,
    pub traffic: Traffic,
    agenda: BTreeMap<Turn, (Station, Step)>,
    turns: u64,
    alarms: BTreeMap<Station, Turn>,
    cables: Vec<Cable>,
    partitions: BTreeSet<(PortId, PortId)>,
    /// LIDs that ports were given later, counting down from the last.
    moved_lids: BTreeMap<Lid, PortId>,
}

impl Wire {
    pub fn new(seed: u64) -> Self {
        let (now, model, traffic, agenda, turns, alarms, cables, partitions) = Default::default();
        let rng = Rng::with_seed(seed);
        Self {
            now,
            rng,
            model,
            traffic,
            agenda,
            turns,
            alarms,
            cables,
            partitions,
            moved_lids: BTreeMap::new(),
        }
    }

    pub fn plug_in(&mut self, address: impl FnOnce(Lid) -> Address, mtu: Mtu) -> PortId {
        assert!(
            self.cables.len() + self.moved_lids.len() < UNICAST_LIDS,
            "the simulated switch has no port left"
        );
        let port = PortId(self.cables.len() as u16);
        let (address, [sending_until, receiving_until, last_at_switch]) =
            (address(port.lid()), [self.now; 3]);
        self.cables.push(Cable {
            address,
            mtu,
            down: false,
            sending_until,
            receiving_until,
            last_at_switch,
            stragglers: VecDeque::new(),
        });
        port
    }

    /// The port with this GID, or on InfiniBand with the LID that it stands for.
    pub fn find(&self, gid: Gid) -> Option<PortId> {
        let lid = Lid(u128::from_be_bytes(gid.0) as u16);
        let port = self.moved_lids.get(&lid).copied().or(lid.0.checked_sub(1).map(PortId))?;
        let address = self.cables.get(usize::from(port.0))?.address;
        (gid == address.gid || gid == gid_of_lid(address.lid)).then_some(port)
    }

    pub fn address_of(&self, port: PortId) -> Address {
        self.cables[usize::from(port.0)].address
    }

    pub fn path_mtu(&self, from: PortId, to: Gid) -> Mtu {
        let mtu = |port: PortId| self.cables[usize::from(port.0)].mtu;
        mtu(from).min(mtu(self.find(to).unwrap_or(from)))
    }

    pub fn change_lid(&mut self, port: PortId) {
        let lid = UNICAST_LIDS - self.moved_lids.len();
        assert!(lid > self.cables.len(), "the simulated subnet has no LID left");
        self.moved_lids.insert(Lid(lid as u16), port);
        self.cables[usize::from(port.0)].address.lid = Lid(lid as u16);
    }

    pub fn is_down(&self, port: PortId) -> bool {
        self.cables[usize::from(port.0)].down
    }

    /// Returns whether that is a change.
    pub fn set_down(&mut self, port: PortId, down: bool) -> bool {
        std::mem::replace(&mut self.cables[usize::from(port.0)].down, down) != down
    }

    pub fn set_partition(&mut self, a: PortId, b: PortId, parted: bool) {
        for pair in [(a, b), (b, a)] {
            let _ =
                if parted { self.partitions.insert(pair) } else { self.partitions.remove(&pair) };
        }
    }

    /// Returns whether there were any.
    pub fn release_stragglers(&mut self, port: PortId) -> bool {
        let stragglers = std::mem::take(&mut self.cables[usize::from(port.0)].stragglers);
        let any = !stragglers.is_empty();
        for (to, mut frame) in stragglers {
            if let Body::Reliable(numbered) = &mut frame.body {
                numbered.straggles = true;
            }
            self.schedule(self.now, to, Step::ReachSwitch(frame));
        }
        any
    }

    /// Returns when the frame will have left its port, even if it is for nobody.
    pub fn send(&mut self, frame: Frame, to: Option<Station>) -> Duration {
        let delay = self.model.latency + self.up_to(self.model.jitter);
        let cable = &mut self.cables[usize::from(frame.from.port.0)];
        let (left, at_switch);
        if matches!(frame.body, Body::Ack(_)) && cable.sending_until > self.now + LONGEST_ACK_WAIT {
            (left, at_switch) = (self.now, self.now + delay);
        } else {
            let crossing = self.model.time_for(frame.wire_bytes(cable.mtu));
            left = cable.sending_until.max(self.now) + crossing;
            at_switch = cable.last_at_switch.max(left + delay);
            (cable.sending_until, cable.last_at_switch) = (left, at_switch);
        }
        if let Some(to) = to {
            self.schedule(at_switch, to, Step::ReachSwitch(frame));
        }
        left
    }

    /// Has an engine run before the clock moves.
    pub fn wake(&mut self, station: Station) {
        self.schedule(self.now, station, Step::Wake);
    }

    /// Replaces the time at which an engine next runs by itself.
    pub fn set_alarm(&mut self, station: Station, at: Option<Duration>) {
        if let Some(turn) = self.alarms.remove(&station) {
            self.agenda.remove(&turn);
        }
        if let Some(at) = at {
            let turn = self.schedule(at.max(self.now), station, Step::Wake);
            self.alarms.insert(station, turn);
        }
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.agenda.first_key_value().map(|(turn, _)| turn.0)
    }

    /// Moves the clock to the next engine that must run by `limit`, or else to `limit`.
    pub fn next_run(&mut self, limit: Duration) -> Option<(Station, Option<Frame>)> {
        while let Some(entry) = self.agenda.first_entry().filter(|entry| entry.key().0 <= limit) {
            self.now = entry.key().0;
            match entry.remove() {
                (to, Step::ReachSwitch(frame)) => self.forward(frame, to),
                (to, Step::Wake) => return Some((to, None)),
                (to, Step::Arrive(frame)) => {
                    self.record(&frame, to);
                    return Some((to, Some(frame)));
                }
            }
        }
        self.now = self.now.max(limit);
        None
    }

    fn forward(&mut self, frame: Frame, to: Station) {
        if self.is_down(frame.from.port) || self.is_down(to.port) {
            return;
        }
        if self.partitions.contains(&(frame.from.port, to.port)) {
            let stragglers = &mut self.cables[usize::from(to.port.0)].stragglers;
            stragglers.drain(..stragglers.len().saturating_sub(MAX_STRAGGLERS - 1));
            return stragglers.push_back((to, frame));
        }
        if !matches!(frame.body, Body::Datagram { .. }) {
            let at = self.occupy(&frame, to);
            self.schedule(at, to, Step::Arrive(frame));
        } else if self.chance(self.model.loss) {
            self.traffic.lost += 1;
        } else {
            if self.chance(self.model.duplication) {
                self.forward_datagram(frame.clone(), to);
            }
            self.forward_datagram(frame, to);
        }
    }

    fn forward_datagram(&mut self, frame: Frame, to: Station) {
        let cable = &self.cables[usize::from(to.port.0)];
        let backlog = cable.receiving_until.saturating_sub(self.now);
        if backlog > self.model.time_for(self.model.switch_buffer) {
            self.traffic.overflowed += 1;
        } else if frame.payload().len() <= cable.mtu.bytes() {
            let mut at = self.occupy(&frame, to);
            if self.chance(self.model.reordering) {
                at += self.up_to(self.model.reordering_delay);
            }
            self.schedule(at, to, Step::Arrive(frame));
        }
    }

    /// Queues a frame for its destination's cable, and returns when it will have crossed.
    fn occupy(&mut self, frame: &Frame, to: Station) -> Duration {
        let cable = &mut self.cables[usize::from(to.port.0)];
        let crossing = self.model.time_for(frame.wire_bytes(cable.mtu));
        cable.receiving_until = cable.receiving_until.max(self.now) + crossing;
        cable.receiving_until
    }

    fn record(&mut self, frame: &Frame, to: Station) {
        const FNV_PRIME: u64 = 0x0100_0000_01b3;
        let payload = frame.payload();
        let ports = [frame.from.port, to.port].map(|port| u64::from(port.0));
        let start = payload.iter().take(32).map(|&byte| u64::from(byte));
        let words = [self.now.as_nanos() as u64, payload.len() as u64].into_iter().chain(ports);
        let mix = |trace: u64, word: u64| (trace ^ word).wrapping_mul(FNV_PRIME);
        self.traffic.trace = words.chain(start).fold(self.traffic.trace, mix);
        self.traffic.delivered += 1;
    }

    fn schedule(&mut self, at: Duration, station: Station, step: Step) -> Turn {
        self.turns += 1;
        self.agenda.insert((at, self.turns), (station, step));
        (at, self.turns)
    }

    fn chance(&mut self, share: f64) -> bool {
        share > 0.0 && self.rng.f64() < share
    }

    fn up_to(&mut self, most: Duration) -> Duration {
        Duration::from_nanos(self.rng.u64(..=most.as_nanos() as u64))
    }
}
