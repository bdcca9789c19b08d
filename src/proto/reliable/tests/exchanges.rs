//! Short exchanges between two ends, a packet at a time.

use std::cell::Cell;
use std::time::{Duration, Instant};

use zerocopy::FromBytes;

use super::super::receiver::ACK_DELAY;
use super::super::rtt::MAX_TIMEOUT;
use super::super::{Arrival, Reliable};
use crate::wire::sequence::SequenceHeader;

type Packet = (SequenceHeader, u32);

struct Pair {
    ends: [Reliable<u32>; 2],
    now: Instant,
    clock_reads: Cell<u32>,
}

impl Pair {
    fn new() -> Self {
        let ends = [Reliable::new(u32::MAX, 7), Reliable::new(7, u32::MAX)];
        Self { ends, now: Instant::now(), clock_reads: Cell::new(0) }
    }

    fn clock(reads: &Cell<u32>, now: Instant) -> impl FnOnce() -> Instant {
        move || {
            reads.update(|reads| reads + 1);
            now
        }
    }

    fn send(&mut self, from: usize, value: u32) -> Packet {
        let header = self.ends[from].send(value).0;
        self.ends[from].sent_at(Self::clock(&self.clock_reads, self.now));
        (header, value)
    }

    fn receive(&mut self, to: usize, (header, value): Packet) -> Arrival {
        let clock = Self::clock(&self.clock_reads, self.now);
        let arrival = self.ends[to].take_in(&header, &[], clock, drop);
        if arrival == Arrival::Early {
            self.ends[to].hold(&header, value);
        }
        arrival
    }

    fn acknowledge(&mut self, from: usize) {
        let ack = self.ends[from].take_ack();
        let (header, rest) = SequenceHeader::read_from_prefix(ack.bytes()).unwrap();
        assert_eq!(self.ends[from ^ 1].take_in(&header, rest, || self.now, drop), Arrival::AckOnly);
    }

    fn repeat(&mut self, from: usize) -> Option<Packet> {
        self.ends[from].due_retransmission(self.now).map(|(header, value)| (header, *value))
    }

    /// Follows an end's deadlines until it has work, and returns how long that took.
    fn wait(&mut self, end: usize) -> Duration {
        let (start, end) = (self.now, &mut self.ends[end]);
        while !end.ack_due() && !end.retransmission_due() {
            self.now = self.now.max(end.deadline().unwrap());
            end.on_timeout(self.now);
        }
        self.now - start
    }
}

#[test]
fn ping_pong_needs_no_pure_ack_and_seldom_reads_the_clock() {
    let mut pair = Pair::new();
    for turn in 0..10_000 {
        let (from, to) = (turn % 2, 1 - turn % 2);
        let packet = pair.send(from, 0);
        pair.now += Duration::from_nanos(150);
        assert_eq!(pair.receive(to, packet), Arrival::InOrder);
        for end in &mut pair.ends {
            end.on_timeout(pair.now);
            assert!(!end.ack_due() && !end.retransmission_due(), "turn {turn}");
        }
    }
    assert!(pair.clock_reads.get() < 700, "{:?}", pair.clock_reads);
}

#[test]
fn lone_packet_is_acknowledged_soon_and_then_both_ends_rest() {
    let mut pair = Pair::new();
    for idle_micros in [0, 0, 10, 49, 240, 1_000_000] {
        pair.now += Duration::from_micros(idle_micros);
        let packet = pair.send(0, 0);
        assert_eq!(pair.receive(1, packet), Arrival::InOrder);
        assert!(pair.ends[1].ack_pending());
        assert!((ACK_DELAY..=ACK_DELAY * 2).contains(&pair.wait(1)));
        pair.ends[0].on_timeout(pair.now);
        assert!(!pair.ends[0].retransmission_due());
        pair.acknowledge(1);
        assert!(pair.ends.iter().all(|end| end.deadline().is_none() && !end.ack_pending()));
    }
}

#[test]
fn overtaken_packet_alone_is_repeated_without_a_timeout_and_with_a_fresh_ack() {
    let mut pair = Pair::new();
    let packets: Vec<_> = (0..14).map(|value| pair.send(0, value)).collect();
    for &packet in &packets[1..] {
        assert_eq!(pair.receive(1, packet), Arrival::Early);
    }
    let reply = pair.send(1, 0);
    assert!(pair.ends[1].ack_due(), "the reply has no room for the whole selective ACK");
    assert_eq!(pair.receive(0, reply), Arrival::InOrder);
    pair.acknowledge(1);

    let repeat = pair.repeat(0).unwrap();
    assert_eq!(repeat.1, 0);
    assert!(pair.repeat(0).is_none());
    assert_eq!(pair.receive(1, repeat), Arrival::InOrder);
    assert_eq!(pair.ends[1].in_flight(), 0);
    pair.acknowledge(1);
    assert_eq!(pair.ends[0].in_flight(), 0, "held packets count before they are taken");
    assert!(std::iter::from_fn(|| pair.ends[1].next_held()).eq(1..14));
}

#[test]
fn one_probe_uncovers_a_lost_tail() {
    let mut pair = Pair::new();
    for value in 0..6 {
        pair.send(0, value);
    }
    let timeout = pair.wait(0);
    let mut waited = Duration::ZERO;
    for value in 0..6 {
        waited += pair.wait(0);
        let repeat = pair.repeat(0).unwrap();
        assert_eq!((repeat.1, pair.receive(1, repeat)), (value, Arrival::InOrder));
        pair.acknowledge(1);
    }
    assert!(waited < timeout / 4, "{waited:?}");
}

#[test]
fn early_packet_that_was_not_held_is_sent_again() {
    let mut pair = Pair::new();
    let [first, second] = [0, 1].map(|value| pair.send(0, value));
    assert_eq!(pair.ends[1].take_in(&second.0, &[], || pair.now, drop), Arrival::Early);
    assert_eq!(pair.receive(1, first), Arrival::InOrder);
    pair.acknowledge(1);
    pair.wait(0);
    assert_eq!(pair.repeat(0).unwrap().1, 1);
}

#[test]
fn probes_back_off_to_a_cap_and_stay_due_until_taken() {
    let mut pair = Pair::new();
    pair.send(0, 0);
    let mut expected = pair.wait(0);
    for _ in 0..300 {
        pair.now += Duration::from_secs(1);
        pair.ends[0].on_timeout(pair.now);
        assert!(pair.repeat(0).is_some() && pair.repeat(0).is_none());
        expected = (expected * 2).min(MAX_TIMEOUT);
        assert_eq!(pair.wait(0), expected);
    }
    assert_eq!(pair.ends[0].retransmissions(), 300);
}

#[test]
fn teardown_returns_unacknowledged_and_held_packets() {
    let mut pair = Pair::new();
    let packets = [10, 11, 12].map(|value| pair.send(1, value));
    pair.send(0, 1);
    assert_eq!(pair.receive(0, packets[2]), Arrival::Early);
    assert_eq!(pair.receive(0, packets[2]), Arrival::Duplicate);
    let [end, _] = pair.ends;
    let (unacknowledged, held) = end.into_packets();
    assert!(unacknowledged.eq([1]) && held.eq([12]));
}

#[test]
fn idle_connection_is_small() {
    assert!(size_of::<Reliable<Vec<u8>>>() <= 384);
}
