//! The fuzz target of packets and frames: two simulated workers use every API, and one forges
//! traffic between its honest operations. A third, which only talks to the victim, must notice
//! nothing.

use std::collections::HashSet;
use std::time::Duration;

use bytes::Bytes;
use verbline_fuzz::{Input, target};
use zerocopy::{FromBytes, IntoBytes};

use super::frame;
use crate::fuzz::plausible;
use crate::sim::Simulation;
use crate::wire::channel::{Alias, ChannelId, NamedHead, Signal};
use crate::wire::packet::{FrameKind, PacketHeader};
use crate::wire::region::{Head, RawDescriptor};
use crate::{
    Access, Batch, BatchId, CallId, CallOptions, ConnectOptions, ConnectionId, Descriptor,
};
use crate::{Event, Grant, Lag, QpKind, Region, StreamId, SubscribeOptions, SubscriptionId};
use crate::{TopicId, Worker};

target!(fuzz_frames, run: frames, seeds: 150, heap: 64 << 20);

const LONGEST: usize = 600_000;
const REGION_LEN: usize = 1 << 16;
const VICTIM: usize = 0;
const FORGER: usize = 1;
const BYSTANDER: usize = 2;

/// Something that must end exactly once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Begun {
    Connection(ConnectionId),
    Call(CallId),
    Stream(StreamId),
    Subscription(SubscriptionId),
    Batch(BatchId),
}

/// What the victim's or the forger's program knows.
struct Program {
    connection: Option<ConnectionId>,
    unended: HashSet<Begun>,
    /// Ended ones stay, since using those must be harmless too.
    history: Vec<Begun>,
    requests: Vec<CallId>,
    topic: TopicId,
    region: Region,
    grants: Vec<Grant>,
}

impl Program {
    fn new(worker: &mut Worker) -> Self {
        worker.serve("call").unwrap();
        worker.serve_stream("stream").unwrap();
        let (topic, region) = (worker.topic("t").unwrap(), worker.region(REGION_LEN).unwrap());
        let (connection, unended, history, requests, grants) = Default::default();
        Self { connection, unended, history, requests, topic, region, grants }
    }

    fn begin(&mut self, begun: Option<Begun>) {
        assert!(begun.is_none_or(|begun| self.unended.insert(begun)), "{begun:?} began twice");
        self.history.extend(begun);
    }

    fn hear(&mut self, event: &Event<'_>) {
        let (subject, ends) = match *event {
            Event::Connected { connection } if self.connection.is_none() => {
                self.connection = Some(connection);
                return self.begin(Some(Begun::Connection(connection)));
            }
            Event::Request { call, metadata, .. } => {
                metadata.iter().for_each(drop);
                return self.requests.push(call);
            }
            Event::StreamOpened { stream, .. } => return self.begin(Some(Begun::Stream(stream))),
            Event::Message { connection, payload } => {
                assert!(payload.len() <= LONGEST);
                (Begun::Connection(connection), false)
            }
            Event::StreamMessage { stream, .. } | Event::StreamFinished { stream } => {
                (Begun::Stream(stream), false)
            }
            Event::Publication { subscription, .. } | Event::Gap { subscription, .. } => {
                (Begun::Subscription(subscription), false)
            }
            Event::Closed { connection, .. } => {
                (self.connection, self.grants) = (None, Vec::new());
                (Begun::Connection(connection), true)
            }
            Event::Reply { call, .. } => (Begun::Call(call), true),
            Event::StreamClosed { stream, .. } => (Begun::Stream(stream), true),
            Event::Unsubscribed { subscription, .. } => (Begun::Subscription(subscription), true),
            Event::Transferred { batch, .. } => (Begun::Batch(batch), true),
            _ => return,
        };
        assert!(self.unended.contains(&subject), "{event:?} came after the end");
        if ends {
            self.unended.remove(&subject);
        }
    }

    fn act(&mut self, worker: &mut Worker, input: &mut Input<'_>, offered: Option<Descriptor>) {
        let Some(connection) = self.connection else { return };
        let begun = match input.within(0..=15) {
            0 => worker.send_bytes(connection, &payload(input)).ok().and(None),
            1 | 2 => {
                let mut options = CallOptions::new().timeout(patience(input));
                if input.one_in(4) {
                    options = options.metadata("k", "v");
                }
                worker
                    .call_with(connection, "call", &payload(input), &options)
                    .ok()
                    .map(Begun::Call)
            }
            3 => worker.open(connection, "stream").ok().map(Begun::Stream),
            4 => {
                let lag = input.pick(&[Lag::Wait, Lag::DropOldest, Lag::KeepLatest, Lag::Evict]);
                let options = SubscribeOptions::new().lag(lag);
                worker.subscribe_with(connection, ">", &options).ok().map(Begun::Subscription)
            }
            5 => worker.publish_bytes(self.topic, &payload(input)).ok().and(None),
            6 | 7 => self.requests.pop().and_then(|call| match input.one_in(4) {
                true => worker.reject(call, "no").ok().and(None),
                false => worker.reply_bytes(call, &payload(input)).ok().and(None),
            }),
            8 => {
                let (start, access) = (input.within(0..=3) << 12, [Access::Read, Access::Write]);
                let range = start..start + 4096;
                self.grants.extend(worker.grant(
                    connection,
                    &self.region,
                    range,
                    input.pick(&access),
                ));
                None
            }
            9 => self.grants.pop().and(None),
            10 | 11 => offered.and_then(|descriptor| {
                let batch = self.batch(input, &descriptor);
                worker.transfer(connection, batch).ok().map(Begun::Batch)
            }),
            _ => return self.use_earlier(worker, input),
        };
        self.begin(begun);
    }

    fn batch(&self, input: &mut Input<'_>, descriptor: &Descriptor) -> Batch {
        let start = REGION_LEN / 2 + (input.within(0..=3) << 13);
        let (range, offset) = (start..start + input.pick(&[0, 8, 4096]), input.pick(&[0, 0, 4000]));
        let batch = match descriptor.access() {
            Access::Read => Batch::new().read(&self.region, range, descriptor, offset),
            Access::Write => Batch::new().write(&self.region, range, descriptor, offset),
        };
        if input.any() { batch.notice("done") } else { batch }
    }

    fn use_earlier(&self, worker: &mut Worker, input: &mut Input<'_>) {
        match (
            input.pick(&self.history[self.history.len().saturating_sub(4)..]),
            input.within(0..=7),
        ) {
            (Begun::Connection(connection), 0) => worker.close(connection),
            (Begun::Call(call), 0..4) => worker.cancel(call),
            (Begun::Stream(stream), 0) => worker.cancel_stream(stream),
            (Begun::Stream(stream), 1) => worker.finish(stream),
            (Begun::Stream(stream), 2) => worker.release(stream),
            (Begun::Stream(stream), 3) => worker.pause_stream(stream, input.any()),
            (Begun::Stream(stream), _) => _ = worker.write_bytes(stream, &payload(input)),
            (Begun::Subscription(each), 0) => worker.unsubscribe(each),
            (Begun::Subscription(each), _) => worker.pause_subscription(each, input.any()),
            _ => {}
        }
    }
}

fn payload(input: &mut Input<'_>) -> Bytes {
    static ZEROS: [u8; LONGEST] = [0; _];
    let lens: &[_] = if input.one_in(16) { &[300_000, LONGEST] } else { &[0, 32, 2000, 9000] };
    Bytes::from_static(&ZEROS[..input.pick(lens)])
}

fn patience(input: &mut Input<'_>) -> Duration {
    Duration::from_micros(input.pick(&[5_000_000, 5_000_000, 20]))
}

fn forged_frame(input: &mut Input<'_>, victims: &[Grant]) -> Vec<u8> {
    let slot = input.pick(&[0, 0, 0, 1, 1, 2, 3, 4095, 4096, 0x7fff]);
    let channel = ChannelId::new(input.any(), slot);
    let (kind, head) = match input.within(0..=11) {
        0..4 => {
            let signal = plausible::<Signal>(input).unwrap_or(Signal::Alive);
            let body = [&channel.head()[..], &postcard::to_stdvec(&signal).unwrap()].concat();
            return frame(FrameKind::Signal as u16, &body);
        }
        4 | 5 => {
            let mut head = plausible::<Head>(input).unwrap_or(Head::Data);
            if let Head::Put { grant, .. } | Head::Get { grant, .. } | Head::Confirm(grant) =
                &mut head
                && let Some(real) = victims.last()
            {
                *grant = input.pick(&[real.descriptor().grant(), *grant]);
            }
            (FrameKind::Region as u16, head.encode(&mut [0; _]).to_vec())
        }
        6 | 7 => {
            let (alias, number) =
                (Alias(input.near(&[0, 1023]) as u16), input.near(&[1, u64::MAX]));
            let kind = input.pick(&[FrameKind::Call, FrameKind::Publication]);
            (kind as u16, NamedHead::encode(channel, alias, number).to_vec())
        }
        8 | 9 => {
            let kind = input.pick(&[FrameKind::Reply, FrameKind::Item, FrameKind::Chunk]);
            (kind as u16, channel.head().to_vec())
        }
        10 => {
            let total_len = input.near(&[1, 900, LONGEST as u64, u32::MAX.into()]) as u32;
            (FrameKind::FirstFragment as u16, total_len.to_le_bytes().to_vec())
        }
        _ => (input.within(0..=17), Vec::new()),
    };
    let rest = if input.one_in(4) { &[7; 900] } else { input.bytes(12) };
    frame(kind, &[&head, rest].concat())
}

struct World {
    workers: [Worker; 3],
    programs: [Program; 2],
    /// The bystander's connection at the victim, and at the bystander.
    aside: [Option<ConnectionId>; 2],
    sent_aside: u32,
    echoed: u32,
    simulation: Simulation,
}

impl World {
    fn step(&mut self) {
        let Self { workers, programs, aside, echoed, simulation, .. } = self;
        simulation.step(workers, |index, worker, event| match (index, &event) {
            (VICTIM, &Event::Connected { connection }) if aside[0].is_none() => {
                aside[0] = Some(connection);
            }
            (VICTIM, &Event::Message { connection, payload }) if aside[0] == Some(connection) => {
                worker.send(connection, payload).unwrap();
            }
            (BYSTANDER, Event::Message { payload, .. }) => {
                assert_eq!(*payload, echoed.to_le_bytes());
                *echoed += 1;
            }
            (BYSTANDER, Event::Connected { .. }) => {}
            (BYSTANDER, _) => panic!("the bystander saw {event:?}"),
            _ => programs[index].hear(&event),
        });
    }

    #[track_caller]
    fn until(&mut self, holds: impl Fn(&Self) -> bool) {
        let deadline = self.simulation.elapsed() + Duration::from_secs(30);
        while !holds(self) {
            let stats = || self.workers.each_ref().map(Worker::stats);
            assert!(self.simulation.elapsed() < deadline, "it never came to pass: {:?}", stats());
            self.step();
        }
    }

    fn echo_aside(&mut self) {
        let message = self.sent_aside.to_le_bytes();
        self.workers[BYSTANDER].send(self.aside[1].unwrap(), &message).unwrap();
        self.sent_aside += 1;
    }

    fn forge(&mut self, input: &mut Input<'_>) {
        let Some(connection) = self.programs[FORGER].connection else { return };
        let forger = &mut self.workers[FORGER];
        let mut frames = forged_frame(input, &self.programs[VICTIM].grants);
        if input.one_in(8) {
            input.damage(&mut frames);
        }
        match input.within(0..=15) {
            0..13 => forger.forge_frames(connection, &frames),
            13 | 14 => {
                let flow = PacketHeader::of(input.any()).flow;
                forger.forge_packet(connection, flow, &[input.bytes(12), &frames].concat())
            }
            _ => forger.forge_send(connection, input.bytes(32)),
        };
    }

    /// A descriptor from the other side, which the forger may have tampered with.
    fn offer_to(&self, side: usize, input: &mut Input<'_>) -> Option<Descriptor> {
        let bytes = self.programs[1 - side].grants.last()?.descriptor().to_bytes();
        let mut raw = RawDescriptor::read_from_bytes(&bytes).unwrap();
        match input.within(0..=11) {
            0 => raw.address = input.near(&[raw.address.get(), u64::MAX]).into(),
            1 => raw.len = input.near(&[u64::MAX]).into(),
            2 => raw.flags = input.within(0..=3),
            3 => raw.generation = input.near(&[0, u64::MAX]).into(),
            _ => {}
        }
        Descriptor::from_bytes(raw.sealed().as_bytes()).ok()
    }

    fn part(&mut self) {
        if let Some(connection) = self.programs[FORGER].connection {
            self.workers[FORGER].abort(connection);
        }
        self.until(|world| world.programs.iter().all(|program| program.unended.is_empty()));
    }
}

fn frames(input: &mut Input<'_>) {
    let mut simulation = Simulation::new(input.within(0..=3));
    let builder = || Worker::builder().max_message_len(LONGEST).stream_window(5000).max_calls(6);
    let mut workers =
        [(); 3].map(|()| simulation.start_workers(builder(), 1, &[]).unwrap().1.remove(0));
    let address = workers[VICTIM].listen("127.0.0.1:0").unwrap();
    let kind = input.pick(&[QpKind::Rc, QpKind::Ud, QpKind::Xrc]);
    let dial = |worker: &mut Worker| worker.connect_with(address, ConnectOptions::new().qp(kind));
    let aside = [None, Some(dial(&mut workers[BYSTANDER]).unwrap())];
    let programs = [VICTIM, FORGER].map(|side| Program::new(&mut workers[side]));
    let mut world = World { workers, programs, aside, sent_aside: 0, echoed: 0, simulation };
    world.until(|world| world.aside[0].is_some());

    // Most forgeries end the connection, so one input has several.
    for _ in 0..8 {
        dial(&mut world.workers[FORGER]).unwrap();
        let is_up = |world: &World| world.programs.iter().all(|each| each.connection.is_some());
        world.until(is_up);
        while input.has_more() && is_up(&world) {
            match input.within(0..=15) {
                choice @ 0..8 => {
                    let (side, offered) = (choice % 2, world.offer_to(choice % 2, input));
                    world.programs[side].act(&mut world.workers[side], input, offered);
                }
                8..13 => (0..input.within(1..=12)).for_each(|_| world.step()),
                13 => world.echo_aside(),
                _ => world.forge(input),
            }
        }
        (0..12).for_each(|_| world.step());
        world.part();
        if !input.has_more() {
            break;
        }
    }

    world.echo_aside();
    world.until(|world| {
        let stats = world.workers[VICTIM].stats();
        let held = [stats.channels, stats.channel_bytes, stats.transfer_bytes, stats.grants];
        (world.echoed, stats.connections, held) == (world.sent_aside, 1, [0; 4])
            && [stats.batches, stats.send_buffers_in_use, stats.sends_outstanding] == [0; 3]
    });
}
