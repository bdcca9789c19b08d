//! What a peer can and cannot make a mux hold.

use std::time::{Duration, Instant};

use super::side::{Side, name, signal_frame};
use crate::proto::mux::{Notice, REQUEST_WINDOWS};
use crate::wire::channel::{ChannelId, Opening, Role, Signal, Status, Timeout};
use crate::wire::packet::FrameKind;

fn open(side: &mut Side, slot: usize, opening: Opening) -> ChannelId {
    let id = ChannelId::new(true, slot);
    side.receive(&signal_frame(id, &Signal::Open(opening))).unwrap();
    id
}

#[test]
fn requests_that_follow_all_their_openings_are_held_to_the_window_too() {
    const LEN: usize = 200_000;
    let mut side = Side::new(100);
    let call = Opening::Call { method: name("call"), timeout: Timeout::NONE };
    for id in (0..100).map(|slot| open(&mut side, slot, call.clone())).collect::<Vec<_>>() {
        let begin = Signal::Begin { role: Role::Request, len: LEN as u32 };
        side.receive(&signal_frame(id, &begin)).unwrap();
        side.receive(&(FrameKind::Chunk, [&id.head()[..], &[0; LEN]].concat())).unwrap();
    }
    assert_eq!(side.known.len(), 2 * REQUEST_WINDOWS[0] / LEN + 1);
    side.pump(usize::MAX, Instant::now());
    let refusal = signal_frame(ChannelId::new(false, 99), &Signal::End(Status::Overloaded));
    assert_eq!(side.wire.frames.back(), Some(&refusal));
    side.finish();
}

#[test]
fn an_item_beyond_the_window_is_a_violation() {
    let mut side = Side::new(1);
    let id = open(&mut side, 0, Opening::Messages);
    let item = (FrameKind::Item, [&id.head()[..], &[0; 2500]].concat());
    assert_eq!([(); 3].map(|()| side.receive(&item).is_ok()), [true, true, false]);
}

#[test]
fn one_way_messages_that_cross_a_close_are_still_taken() {
    let mut side = Side::new(1);
    side.mux.closing = true;
    let id = open(&mut side, 0, Opening::Messages);
    side.receive(&signal_frame(id, &Signal::Begin { role: Role::Item, len: 0 })).unwrap();
    assert!(matches!(side.heard[..], [Notice::Item(..)]));
}

#[test]
fn an_opening_or_a_parcel_that_is_never_completed_stalls() {
    const SECOND: Duration = Duration::from_secs(1);
    let mut side = Side::new(2);
    let call = Opening::Call { method: name("call"), timeout: Timeout::NONE };
    let [_, begun] = [0, 1].map(|slot| open(&mut side, slot, call.clone()));
    side.receive(&signal_frame(begun, &Signal::Begin { role: Role::Request, len: 50_000 }))
        .unwrap();
    // Parcels take turns, so neither stalls while one advances.
    for _ in 0..5 {
        side.receive(&(FrameKind::Chunk, [&begun.head()[..], &[0; 5000]].concat())).unwrap();
        assert!(side.mux.check_stalls(SECOND, SECOND, &mut side.ledger));
        side.pump(usize::MAX, Instant::now());
        assert_eq!(side.ledger.accepted, 2);
    }
    (0..2).for_each(|_| _ = side.mux.check_stalls(SECOND, SECOND, &mut side.ledger));
    side.pump(usize::MAX, Instant::now());
    assert_eq!(side.ledger.accepted, 0);
    side.finish();
}
