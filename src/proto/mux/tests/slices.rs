//! Rendezvous with a peer that lies, or a device that refuses.

use std::time::{Duration, Instant};

use bytes::Bytes;
use verbline_transport::device::Remote;

use super::side::{Side, name, signal_frame};
use crate::proto::mux::{Ledger, Notice, Piece, Violation};
use crate::wire::channel::{ChannelId, Opening, Role, Signal, Timeout};
use crate::wire::packet::FrameKind;
use crate::{ErrorKind, Metadata};

const MIB: usize = 1 << 20;
const LEN: usize = 2 * MIB + 5;

/// Its budget holds one of the longest.
fn side() -> Side {
    let mut side = Side::new(100);
    side.mux.limits.longest = LEN;
    side.ledger = Ledger::new(100, LEN);
    side.ledger.takes_any_method = true;
    side
}

fn call() -> Opening {
    Opening::Call { method: name("call"), timeout: Timeout::NONE }
}

fn begin(side: &mut Side, slot: usize, len: usize) -> Result<ChannelId, Violation> {
    let id = ChannelId::new(true, slot);
    side.receive(&signal_frame(id, &Signal::Open(call())))?;
    side.receive(&signal_frame(id, &Signal::Begin { role: Role::Request, len: len as u32 }))?;
    side.pump(usize::MAX, Instant::now());
    Ok(id)
}

fn offer(side: &mut Side, id: ChannelId, len: usize) -> Result<(), Violation> {
    side.receive(&signal_frame(id, &Signal::Slice { remote: Remote::default(), len: len as u32 }))
}

#[test]
fn claimed_lengths_take_no_memory_beyond_the_budget() {
    let mut side = side();
    let ids: Vec<_> = (0..50).map(|slot| begin(&mut side, slot, LEN).unwrap()).collect();
    assert_eq!(side.ledger.landings.bytes_held(), LEN);
    assert!(offer(&mut side, ids[1], MIB).is_err(), "a slice came before its turn");
    assert!(begin(&mut side, 50, LEN + 1).is_err());
    side.finish();
}

#[test]
fn slices_that_are_empty_trickling_too_long_or_too_many_are_violations() {
    let mut side = side();
    let id = begin(&mut side, 0, LEN).unwrap();
    for len in [0, 1, LEN + 1, u32::MAX as usize] {
        assert!(offer(&mut side, id, len).is_err(), "{len}");
    }
    assert_eq!([MIB, MIB, 5].map(|len| offer(&mut side, id, len).is_ok()), [true, true, false]);
    let chunk = (FrameKind::Chunk, id.head().to_vec());
    assert!(side.receive(&chunk).is_err(), "a chunk came while slices were unanswered");
    assert!(side.receive(&signal_frame(id, &Signal::Answer { taken: true })).is_err());
    side.finish();
}

#[test]
fn a_slice_on_a_dead_channel_is_answered_without_a_read() {
    let mut side = side();
    offer(&mut side, ChannelId::new(true, 7), MIB).unwrap();
    side.pump(usize::MAX, Instant::now());
    let answer = signal_frame(ChannelId::SLICES, &Signal::Answer { taken: false });
    assert_eq!((side.wire.frames.pop_front(), side.wire.reads.len()), (Some(answer), 0));
}

#[test]
fn a_read_that_never_ends_is_a_stall() {
    let mut side = side();
    let id = begin(&mut side, 0, LEN).unwrap();
    offer(&mut side, id, MIB).unwrap();
    side.pump(usize::MAX, Instant::now());
    let mut check = || side.mux.check_slices(Duration::from_secs(1), Duration::from_secs(1));
    assert!(check().unwrap());
    assert_eq!(check().unwrap_err().kind(), ErrorKind::Stalled);
}

#[test]
fn a_parcel_arrives_whole_wherever_either_side_stops_being_able_to_pin() {
    let message: Bytes = (0..LEN).map(|at| (at % 251) as u8).collect();
    let few = (0..3).map(|exposures| (exposures, usize::MAX));
    for (exposures, reads) in few.chain((0..10).map(|reads| (usize::MAX, reads))) {
        let ([mut sender, mut receiver], now) = ([side(), side()], Instant::now());
        (sender.wire.pins, receiver.wire.pins) = (exposures, reads);
        sender.mux.open(call(), Timeout::NONE, &Metadata::new(), message.clone()).unwrap();
        for _ in 0..50 {
            sender.pump(usize::MAX, now);
            sender.wire.frames.drain(..).for_each(|frame| receiver.receive(&frame).unwrap());
            receiver.pump(usize::MAX, now);
            for Piece { mut sink, remote, slice, .. } in std::mem::take(&mut receiver.wire.reads) {
                let start = remote.address as usize - message.as_ptr().addr();
                let source = &message[start..start + sink.len()];
                sink.copy_from_slice(source);
                drop(sink);
                receiver.mux.on_read(slice, true);
            }
            receiver.wire.frames.drain(..).for_each(|frame| sender.receive(&frame).unwrap());
        }
        let whole =
            matches!(&receiver.heard[..], [Notice::Request { body, .. }] if *body == message);
        assert!(whole, "after {exposures} exposures or {reads} READs");
        assert_eq!(sender.mux.exposed_bytes(), 0);
    }
}
