//! A seeded discrete-event network: connections over chains of links, on a virtual clock.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use zerocopy::{FromBytes, IntoBytes};

use super::super::{Arrival, Reliable};
use crate::wire::sequence::SequenceHeader;

const PACKET_BYTES: u32 = 4096;
const ACK_BYTES: u32 = 96;

/// One byte at 25 Gb/s.
const PICOS_PER_BYTE: u64 = 320;

pub(super) fn wire_time(bytes: u32) -> Duration {
    Duration::from_nanos(u64::from(bytes) * PICOS_PER_BYTE / 1000)
}

/// SplitMix64.
pub(super) struct Random(pub(super) u64);

impl Random {
    /// Uniform in `0.0..1.0`.
    pub(super) fn unit(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((z ^ z >> 31) >> 11) as f64 / (1u64 << 53) as f64
    }
}

/// One direction of a 25 Gb/s link, behind a drop-tail buffer.
#[derive(Clone, Copy, Default)]
pub(super) struct Link {
    pub(super) delay: Duration,
    pub(super) buffer_bytes: Option<u32>,
    pub(super) loss: f64,
    pub(super) duplication: f64,
    /// The chance of up to four times the delay on top.
    pub(super) reordering: f64,
}

/// Sends the numbers from zero to `quota`, and checks that its peer's arrive in order.
pub(super) struct Endpoint {
    pub(super) reliable: Reliable<u64>,
    pub(super) quota: u64,
    pub(super) credit: usize,
    pub(super) delivered: u64,
    pub(super) acked: u64,
    /// It does not poll before this.
    pub(super) asleep_until: Duration,
    sent: u64,
    route: Vec<usize>,
    wakeup: Option<Duration>,
}

#[derive(Clone)]
struct Datagram {
    from: usize,
    hop: usize,
    bytes: Vec<u8>,
    size: u32,
}

enum Event {
    Hop(Datagram),
    Wake(usize),
}

pub(super) struct Network {
    /// Connection `i` joins endpoints `2 * i` and `2 * i + 1`.
    pub(super) endpoints: Vec<Endpoint>,
    pub(super) now: Duration,
    seed: u64,
    random: Random,
    epoch: Instant,
    /// Each link, and when it has sent all that it holds.
    links: Vec<(Link, Duration)>,
    events: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
}

impl Network {
    pub(super) fn new(seed: u64) -> Self {
        Self {
            endpoints: Vec::new(),
            now: Duration::ZERO,
            seed,
            random: Random(seed),
            epoch: Instant::now(),
            links: Vec::new(),
            events: BTreeMap::new(),
            scheduled: 0,
        }
    }

    /// One connection, over `link` each way.
    pub(super) fn pair(seed: u64, link: Link, quotas: [u64; 2]) -> Self {
        let mut network = Self::new(seed);
        let routes = [vec![network.add_link(link)], vec![network.add_link(link)]];
        network.connect(routes, quotas);
        network
    }

    pub(super) fn add_link(&mut self, link: Link) -> usize {
        self.links.push((link, Duration::ZERO));
        self.links.len() - 1
    }

    /// Both directions start just short of the wrap.
    pub(super) fn connect(&mut self, routes: [Vec<usize>; 2], quotas: [u64; 2]) {
        let first = [(); 2].map(|()| u32::MAX - (self.random.unit() * 100.0) as u32);
        for (side, route) in routes.into_iter().enumerate() {
            self.schedule(self.now, Event::Wake(self.endpoints.len()));
            self.endpoints.push(Endpoint {
                reliable: Reliable::new(first[side], first[side ^ 1]),
                quota: quotas[side],
                credit: 64,
                delivered: 0,
                acked: 0,
                asleep_until: Duration::ZERO,
                sent: 0,
                route,
                wakeup: None,
            });
        }
    }

    /// Runs until `limit`, or until nothing more can happen.
    pub(super) fn run_until(&mut self, limit: Duration) {
        while let Some(entry) = self.events.first_entry().filter(|entry| entry.key().0 <= limit) {
            let ((at, _), event) = entry.remove_entry();
            self.now = at;
            match event {
                Event::Hop(datagram) => self.forward(datagram),
                Event::Wake(id) => self.wake(id),
            }
        }
    }

    fn schedule(&mut self, at: Duration, event: Event) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), event);
    }

    fn forward(&mut self, mut datagram: Datagram) {
        let Some(&link) = self.endpoints[datagram.from].route.get(datagram.hop) else {
            return self.arrive(datagram);
        };
        let (link, busy_until) = &mut self.links[link];
        let leaves = self.now.max(*busy_until) + wire_time(datagram.size);
        if link.buffer_bytes.is_some_and(|bytes| leaves - self.now > wire_time(bytes)) {
            return;
        }
        *busy_until = leaves;
        datagram.hop += 1;
        let link = *link;
        for _ in 0..1 + u8::from(self.random.unit() < link.duplication) {
            // Without some jitter, senders lock into phase with a full buffer as no real ones do.
            let mut at = leaves + link.delay + wire_time(ACK_BYTES).mul_f64(self.random.unit());
            if self.random.unit() < link.reordering {
                at += link.delay.mul_f64(4.0 * self.random.unit());
            }
            if self.random.unit() >= link.loss {
                self.schedule(at, Event::Hop(datagram.clone()));
            }
        }
    }

    fn arrive(&mut self, datagram: Datagram) {
        let (id, seed, now) = (datagram.from ^ 1, self.seed, self.epoch + self.now);
        let Endpoint { reliable, delivered, acked, asleep_until, .. } = &mut self.endpoints[id];
        if self.now < *asleep_until {
            let at = *asleep_until;
            return self.schedule(at, Event::Hop(datagram));
        }
        let count = |next: &mut u64, packet| {
            assert_eq!(packet, *next, "out of order with seed {seed}; a rerun replays it");
            *next += 1;
        };
        let (header, rest) = SequenceHeader::read_from_prefix(&datagram.bytes).unwrap();
        let payload = || u64::read_from_bytes(rest).unwrap();
        match reliable.take_in(&header, rest, || now, |packet| count(acked, packet)) {
            Arrival::InOrder => count(delivered, payload()),
            Arrival::Early => reliable.hold(&header, payload()),
            Arrival::Duplicate | Arrival::AckOnly => {}
            Arrival::Invalid => {
                panic!("honest packet refused with seed {seed}; a rerun replays it")
            }
        }
        while let Some(packet) = reliable.next_held() {
            count(delivered, packet);
        }
        self.flush(id);
    }

    fn wake(&mut self, id: usize) {
        let endpoint = &mut self.endpoints[id];
        if self.now < endpoint.asleep_until {
            let at = endpoint.asleep_until;
            return self.schedule(at, Event::Wake(id));
        }
        endpoint.wakeup.take_if(|at| *at <= self.now);
        endpoint.reliable.on_timeout(self.epoch + self.now);
        self.flush(id);
    }

    fn flush(&mut self, id: usize) {
        while let Some((bytes, size)) = self.endpoints[id].transmit(self.epoch + self.now) {
            self.forward(Datagram { from: id, hop: 0, bytes, size });
        }
        let endpoint = &mut self.endpoints[id];
        let Some(deadline) = endpoint.reliable.deadline() else { return };
        let at = self.now.max(deadline - self.epoch);
        if endpoint.wakeup.is_none_or(|wakeup| at < wakeup) {
            endpoint.wakeup = Some(at);
            self.schedule(at, Event::Wake(id));
        }
    }
}

impl Endpoint {
    /// The next datagram, and the size that it stands for.
    fn transmit(&mut self, now: Instant) -> Option<(Vec<u8>, u32)> {
        let encode = |(header, packet): (SequenceHeader, &mut u64)| {
            ([header.as_bytes(), packet.as_bytes()].concat(), PACKET_BYTES)
        };
        let reliable = &mut self.reliable;
        if let Some(repeat) = reliable.due_retransmission(now) {
            return Some(encode(repeat));
        }
        if self.sent < self.quota && reliable.in_flight() < self.credit && reliable.can_send() {
            let datagram = encode(reliable.send(self.sent));
            reliable.sent_at(|| now);
            self.sent += 1;
            return Some(datagram);
        }
        reliable.ack_due().then(|| (reliable.take_ack().bytes().to_vec(), ACK_BYTES))
    }
}
