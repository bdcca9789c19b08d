//! Two muxes under random operations, with and without frames that neither would send.

use std::time::{Duration, Instant};

use bytes::Bytes;
use proptest::prelude::*;
use proptest::sample::select;

use super::side::{Frame, Side, name, signal_frame};
use crate::Metadata;
use crate::proto::lag::Entry;
use crate::proto::mux::{Purpose, Violation};
use crate::wire::channel::{Alias, ChannelId, LagCode, NamedHead, Opening, Role, Signal};
use crate::wire::channel::{Status, Timeout};
use crate::wire::packet::FrameKind;

#[derive(Clone, Debug)]
enum Step {
    Open {
        opening: Opening,
        len: usize,
        metadata: bool,
    },
    /// On one of the latest channels that the program knows of.
    Act(usize, Action),
    Pump(usize),
    Receive(usize),
    Exchange,
    Tick,
    PauseMessages(bool),
    Forge(Frame),
    /// Changes a byte near the start of the next frame to arrive.
    Garble(usize, u8),
}

#[derive(Clone, Copy, Debug)]
enum Action {
    /// A reply, an item or a publication, whichever the channel takes.
    Send(usize),
    Reject,
    Refuse,
    Cancel,
    Finish,
    Release,
    Sync,
    Pause(bool),
}

fn len() -> impl Strategy<Value = usize> + Clone {
    select(&[0, 0, 1, 1, 32, 2000, 2000, 9000, 9000, 256 << 10, 300_000, 300_000, 300_001])
}

fn opening() -> impl Strategy<Value = Opening> {
    let timeout = || select(&[Timeout::NONE, Timeout::NONE, Timeout(0), Timeout(2_000_000_000)]);
    let method = |usual| select(vec![usual, usual, usual, "other"]).prop_map(name);
    let lag = select(&[LagCode::Wait, LagCode::DropOldest, LagCode::KeepLatest, LagCode::Evict]);
    prop_oneof![
        3 => (method("call"), timeout()).prop_map(|(method, timeout)| Opening::Call { method, timeout }),
        3 => (method("stream"), timeout()).prop_map(|(method, timeout)| Opening::Stream { method, timeout }),
        1 => Just(Opening::Messages),
        2 => lag.prop_map(|lag| Opening::Subscription { pattern: name(">"), lag, group: None }),
    ]
}

fn honest_step() -> impl Strategy<Value = Step> {
    use Action::*;
    let action = prop_oneof![
        len().prop_map(Send),
        select(&[Reject, Refuse, Cancel, Finish, Finish, Release, Sync, Pause(true), Pause(false)]),
    ];
    prop_oneof![
        6 => (opening(), len(), any::<bool>())
            .prop_map(|(opening, len, metadata)| Step::Open { opening, len, metadata }),
        20 => (0..4usize, action).prop_map(|(pick, action)| Step::Act(pick, action)),
        6 => (1..50usize).prop_map(Step::Pump),
        6 => (1..50usize).prop_map(Step::Receive),
        6 => Just(Step::Exchange),
        1 => Just(Step::Tick),
        1 => any::<bool>().prop_map(Step::PauseMessages),
    ]
}

fn forged_signal() -> impl Strategy<Value = Signal> {
    let status = || select(&[Status::Done, Status::Failed, Status::Evicted { missing: u64::MAX }]);
    let publication = Role::Publication { topic: name("t"), sequence: 0 };
    let role = prop_oneof![
        5 => select(vec![Role::Metadata, Role::Request, Role::Reply, Role::Item, publication]),
        1 => status().prop_map(Role::Failure),
    ];
    prop_oneof![
        2 => opening().prop_map(Signal::Open),
        4 => (role, len()).prop_map(|(role, len)| Signal::Begin { role, len: len as u32 }),
        1 => status().prop_map(Signal::End),
        4 => select(vec![
            Signal::Proceed,
            Signal::Credit(1),
            Signal::Credit(u64::MAX),
            Signal::Finish,
            Signal::Cancel,
            Signal::Sync(1),
            Signal::Synced(1),
            Signal::Confirmed { epoch: 0, position: u64::MAX },
            Signal::Gap { topic: None, missing: u64::MAX },
            Signal::Mark { topic: name("t"), sequence: u64::MAX },
            Signal::Alive,
            Signal::Open(Opening::LongMessage),
            Signal::Begin { role: Role::LongMessage, len: 0 },
            Signal::Pull,
            Signal::Slice { remote: Default::default(), len: 100_000 },
            Signal::Answer { taken: true },
            Signal::Answer { taken: false },
        ]),
    ]
}

fn hostile_step() -> impl Strategy<Value = Step> {
    use FrameKind::{Call, Chunk, Item, Publication, Reply};
    let id = || {
        let slot = select(&[0, 0, 0, 1, 1, 2, 3, 4095, 4096]);
        (any::<bool>(), slot).prop_map(|(ours, slot)| ChannelId::new(ours, slot))
    };
    let kind =
        || select(&[Call, Reply, Item, Publication, Chunk, FrameKind::Signal, FrameKind::Alias]);
    let shaped = (kind(), id(), 0..2u16, select(&[2, 3, 12, 34, 2002])).prop_map(
        |(kind, id, alias, len)| {
            let mut body = NamedHead::encode(id, Alias(alias), u64::MAX - 1).to_vec();
            body.resize(len, b'x');
            (kind, body)
        },
    );
    prop_oneof![
        30 => honest_step(),
        6 => (id(), forged_signal()).prop_map(|(id, signal)| Step::Forge(signal_frame(id, &signal))),
        3 => shaped.prop_map(Step::Forge),
        1 => (kind(), prop::collection::vec(any::<u8>(), 0..20)).prop_map(Step::Forge),
        1 => (0..8usize, any::<u8>()).prop_map(|(place, byte)| Step::Garble(place, byte)),
    ]
}

fn zeros(len: usize) -> Bytes {
    static ZEROS: [u8; 300_001] = [0; _];
    Bytes::from_static(&ZEROS[..len])
}

fn act(side: &mut Side, pick: usize, action: Action) {
    let Some(&(key, purpose)) = side.known.iter().rev().nth(pick) else { return };
    let Side { mux, ledger, .. } = side;
    let (served, alive) = (!key.id().is_ours(), !side.ended.contains(&key));
    let answered = match (action, purpose) {
        (Action::Send(len), Purpose::Call) => {
            _ = mux.reply(key, len, || zeros(len), ledger);
            served && alive
        }
        (Action::Reject, Purpose::Call | Purpose::Stream) => {
            mux.reject(key, "no", ledger).is_ok() && purpose == Purpose::Call
        }
        (Action::Refuse, Purpose::Call) if served => {
            mux.refuse(key, Status::UnknownMethod, "call", ledger);
            alive
        }
        (action, _) => {
            match (action, purpose) {
                (Action::Send(len), Purpose::Subscription) => {
                    let entry =
                        Entry::Publication { topic: name("t"), sequence: 1, payload: zeros(len) };
                    mux.offer(key, entry, ledger);
                }
                (Action::Send(len), _) => _ = mux.write(key, len, || zeros(len)),
                (Action::Cancel, _) => mux.cancel(key, ledger),
                (Action::Finish, _) => mux.finish(key, ledger),
                (Action::Release, Purpose::Stream) => mux.release(key, ledger),
                (Action::Sync, Purpose::Messages) => mux.sync(key, 1),
                (Action::Pause(paused), _) => mux.pause(key, paused),
                _ => {}
            }
            false
        }
    };
    if answered {
        side.end(key);
    }
}

fn receive(side: &mut Side, peer: &mut Side, most: usize) -> Result<(), Violation> {
    let count = most.min(peer.wire.frames.len());
    peer.wire.frames.drain(..count).try_for_each(|frame| side.receive(&frame))
}

fn exchange(side: &mut Side, peer: &mut Side, now: Instant) -> Result<(), Violation> {
    side.pump(usize::MAX, now);
    receive(peer, side, usize::MAX)?;
    peer.pump(usize::MAX, now);
    receive(side, peer, usize::MAX)
}

fn take([side, peer]: [&mut Side; 2], step: Step, now: &mut Instant) -> Result<(), Violation> {
    const SECOND: Duration = Duration::from_secs(1);
    match step {
        Step::Open { opening, len, metadata: with_metadata } => {
            let (purpose, mut metadata) = (Purpose::of(&opening), Metadata::new());
            let mut timeout = Timeout::NONE;
            if let Opening::Call { timeout: own, .. } | Opening::Stream { timeout: own, .. } =
                opening
            {
                timeout = own;
                with_metadata.then(|| metadata.push("k", "v"));
            }
            let request = zeros(if purpose == Purpose::Call { len } else { 0 });
            let key = side.mux.open(opening, timeout, &metadata, request);
            side.known.extend(key.map(|key| (key, purpose)));
        }
        Step::Act(pick, action) => act(side, pick, action),
        Step::Pump(room) => side.pump(room, *now),
        Step::Receive(most) => receive(side, peer, most)?,
        Step::Exchange => exchange(side, peer, *now)?,
        Step::Tick => {
            *now += SECOND;
            side.mux.expire(*now, &mut side.ledger);
            side.mux.check_stalls(SECOND, SECOND, &mut side.ledger);
        }
        Step::PauseMessages(paused) => side.mux.pause_messages(paused),
        Step::Forge(frame) => side.receive(&frame)?,
        Step::Garble(place, byte) => {
            let next = peer.wire.frames.front_mut();
            next.and_then(|(_, body)| body.get_mut(place)).into_iter().for_each(|it| *it = byte);
        }
    }
    side.report();
    Ok(())
}

fn run(steps: Vec<(bool, Step)>, mut judge: impl FnMut(Violation)) -> ([Side; 2], Instant) {
    let ([mut a, mut b], mut now) = ([(); 2].map(|()| Side::new(6)), Instant::now());
    for (first, step) in steps {
        let sides = if first { [&mut a, &mut b] } else { [&mut b, &mut a] };
        take(sides, step, &mut now).unwrap_or_else(&mut judge);
    }
    ([a, b], now)
}

proptest! {
    #[test]
    fn honest_sides_break_no_rule_and_leave_nothing_waiting(
        steps in prop::collection::vec((any::<bool>(), honest_step()), 0..250),
    ) {
        let ([mut a, mut b], now) = run(steps, |violation| panic!("{violation}"));
        // A long parcel takes two rounds, and may have to wait for another.
        for _ in 0..200 {
            for side in [&mut a, &mut b] {
                side.mux.pause_messages(false);
                for pick in 0..side.known.len() {
                    let (key, purpose) = side.known[side.known.len() - 1 - pick];
                    if !side.ended.contains(&key) {
                        act(side, pick, Action::Pause(false));
                        act(side, pick, if purpose == Purpose::Call { Action::Send(0) } else { Action::Finish });
                    }
                }
            }
            exchange(&mut a, &mut b, now).unwrap();
            if !(a.mux.holds_close() || b.mux.holds_close()) {
                break;
            }
        }
        prop_assert!(!a.mux.holds_close() && !b.mux.holds_close());
        [a, b].iter_mut().for_each(Side::finish);
    }

    /// A worker would end the connection at the first violation. Going on reaches more states.
    #[test]
    fn no_frame_causes_a_panic_or_a_leak(
        steps in prop::collection::vec((any::<bool>(), hostile_step()), 0..250),
    ) {
        run(steps, drop).0.iter_mut().for_each(Side::finish);
    }
}
