//! Headers that no honest peer would write.

use std::time::{Duration, Instant};

use proptest::collection::vec;
use proptest::prelude::*;
use zerocopy::FromBytes;

use super::super::{Arrival, Reliable, WINDOW};
use crate::wire::sequence::{Report, SequenceHeader};

const FIRST: u32 = u32::MAX - 20;

#[derive(Clone, Debug)]
enum Step {
    /// Sequence and ACK are relative to the live windows, which random numbers would never hit.
    Receive {
        sequence: i32,
        ack: i32,
        control: u32,
        rest: Vec<u8>,
    },
    Send(usize),
    Deliver,
    Repeat,
    Wait(Duration),
}

fn step() -> impl Strategy<Value = Step> {
    let distance = || prop_oneof![4 => -2..6, 2 => -140..140, 1 => any::<i32>()];
    let control = prop_oneof![any::<u32>(), any::<u32>().prop_map(|bits| bits & 0xf03c_ff03)];
    let bitmap = (any::<u128>(), 0..128u32)
        .prop_map(|(bits, cut)| u128::unbounded_shr(bits, cut).to_le_bytes().into());
    let rest = prop_oneof![3 => bitmap, 1 => vec(any::<u8>(), 0..20)];
    prop_oneof![
        8 => (distance(), distance(), control, rest)
            .prop_map(|(sequence, ack, control, rest)| Step::Receive { sequence, ack, control, rest }),
        2 => (1..WINDOW).prop_map(Step::Send),
        1 => Just(Step::Deliver),
        1 => Just(Step::Repeat),
        1 => (0..3000u64).prop_map(|micros| Step::Wait(Duration::from_micros(micros))),
    ]
}

/// Each packet is its own sequence number.
fn survive(steps: Vec<Step>) {
    let mut end = Reliable::new(FIRST, FIRST);
    let (mut sent, mut acked, mut delivered, mut now) = (FIRST, FIRST, FIRST, Instant::now());
    let count = |next: &mut u32, packet: u32| {
        assert_eq!(packet, *next);
        *next = next.wrapping_add(1);
    };
    for step in steps {
        match step {
            Step::Receive { sequence, ack, control, rest } => {
                let sequence = delivered.wrapping_add_signed(sequence);
                let words = [sequence, acked.wrapping_add_signed(ack), control];
                let bytes = words.map(u32::to_le_bytes);
                let header = SequenceHeader::read_from_bytes(bytes.as_flattened()).unwrap();
                match end.take_in(&header, &rest, || now, |packet| count(&mut acked, packet)) {
                    Arrival::InOrder => count(&mut delivered, sequence),
                    Arrival::Early => end.hold(&header, sequence),
                    Arrival::Duplicate | Arrival::AckOnly | Arrival::Invalid => {}
                }
            }
            Step::Send(packets) => {
                for _ in 0..packets.min(WINDOW - end.in_flight()) {
                    assert_eq!(end.send(sent).0.sequence(), sent);
                    sent = sent.wrapping_add(1);
                }
                end.sent_at(|| now);
            }
            Step::Deliver => {
                std::iter::from_fn(|| end.next_held()).for_each(|held| count(&mut delivered, held));
            }
            Step::Repeat => {
                while let Some((header, packet)) = end.due_retransmission(now) {
                    assert_eq!(header.sequence(), *packet);
                }
            }
            Step::Wait(span) => {
                now += span;
                end.on_timeout(now);
                assert!(end.deadline().is_none_or(|deadline| deadline > now));
            }
        }
        assert_eq!(end.in_flight(), sent.wrapping_sub(acked) as usize);
        let will_retry = end.deadline().is_some() || end.retransmission_due();
        assert!(if end.in_flight() == 0 { end.can_send() } else { will_retry });
    }
    assert!(end.into_packets().1.all(|held| held.wrapping_sub(delivered) < WINDOW as u32));
}

proptest! {
    #[test]
    fn hostile_headers_cannot_break_order_bounds_or_retries(steps in vec(step(), 1..300)) {
        survive(steps);
    }
}

#[test]
fn impossible_header_is_refused_and_changes_nothing() {
    let mut end = Reliable::new(0, 0);
    end.send(());
    end.send(());
    for (sequence, cumulative, selective) in [(0, 3, 0), (0, 0, 2), (0, 1, 1), (128, 1, 0)] {
        let report = Report { cumulative, selective, echo: Some(0) };
        let header = SequenceHeader::data(sequence, 1, true, report);
        assert_eq!(end.take_in(&header, &[], Instant::now, drop), Arrival::Invalid);
        assert!(end.in_flight() == 2 && !end.ack_pending());
    }
}
