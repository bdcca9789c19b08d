//! Random calls, streams and endings on the simulator, against a model of what may come of them.

use std::collections::BTreeMap;
use std::time::Duration;

use proptest::prelude::*;
use verbline::{CallId, CallOptions, Outcome, StreamId};

use crate::actions::At;
use crate::record::pattern;
use crate::world::{End, Fabric, Member, World};

/// Each `usize` picks one of those that there are.
#[derive(Clone, Debug)]
enum Step {
    Call { end: usize, method: &'static str, len: usize, micros: Option<u64>, metadata: bool },
    Cancel(usize),
    Answer { request: usize, rejects: bool },
    Open { end: usize, micros: Option<u64> },
    OnStream(usize, StreamStep),
    Poll(u32),
    Wait { micros: u64 },
    Freeze(usize),
    Close(usize),
    Abort(usize),
    Dial,
    ReplaceClient,
}

#[derive(Clone, Copy, Debug)]
enum StreamStep {
    Write(usize),
    Finish,
    Release,
    Reject,
    Cancel,
    Pause(bool),
}

fn step() -> impl Strategy<Value = Step> {
    use StreamStep::*;
    let pick = || 0..1000usize;
    let len = || prop_oneof![6 => 8..100usize, 3 => 100..30_000usize, 1 => 250_000..280_000usize];
    let micros = || prop::option::weighted(0.3, 0..500u64);
    let method = prop::sample::select(&["echo", "echo", "hold", "hold", "fail", "panic", "none"]);
    let on_stream = prop_oneof![
        2 => len().prop_map(Write),
        1 => prop::sample::select(&[Finish, Finish, Release, Reject, Cancel, Pause(true), Pause(false)]),
    ];
    prop_oneof![
        30 => (pick(), method, len(), micros(), prop::bool::weighted(0.2)).prop_map(
            |(end, method, len, micros, metadata)| Step::Call { end, method, len, micros, metadata }
        ),
        8 => pick().prop_map(Step::Cancel),
        10 => (pick(), any::<bool>()).prop_map(|(request, rejects)| Step::Answer { request, rejects }),
        6 => (pick(), micros()).prop_map(|(end, micros)| Step::Open { end, micros }),
        30 => (pick(), on_stream).prop_map(|(stream, step)| Step::OnStream(stream, step)),
        20 => (1..20u32).prop_map(Step::Poll),
        10 => (1..300u64).prop_map(|micros| Step::Wait { micros }),
        2 => pick().prop_map(Step::Freeze),
        1 => pick().prop_map(Step::Close),
        1 => pick().prop_map(Step::Abort),
        2 => Just(Step::Dial),
        1 => Just(Step::ReplaceClient),
    ]
}

const SERVER: usize = 0;

struct Model {
    world: World,
    client: usize,
    dialled: Vec<End>,
    /// Each request begins with its place here.
    calls: Vec<(At<CallId>, usize)>,
    /// Each opening carries its place here.
    opened: Vec<At<StreamId>>,
    written: BTreeMap<At<StreamId>, Vec<Vec<u8>>>,
    released: Vec<At<StreamId>>,
}

/// One of the latest few, which are the likeliest to be alive.
fn recent<T: Copy>(all: &[T], pick: usize) -> Option<T> {
    all.iter().rev().nth(pick % all.len().clamp(1, 4)).copied()
}

fn options(micros: Option<u64>) -> CallOptions {
    CallOptions::new().timeout(micros.map_or(Duration::MAX, Duration::from_micros))
}

impl Model {
    fn add(world: &mut World) -> usize {
        world.add(world.fabric.builder().stream_window(20_000).send_backlog(20_000).max_calls(12))
    }

    fn ends(&mut self) -> [Vec<End>; 2] {
        let accepted = self.world.record(SERVER).connected.iter().map(|&id| End(SERVER, id));
        [self.dialled.clone(), accepted.collect()]
    }

    fn end(&mut self, pick: usize) -> Option<End> {
        self.ends()[pick % 2].iter().rev().nth(pick / 2 % 2).copied()
    }

    fn streams(&mut self, member: usize) -> Vec<At<StreamId>> {
        let theirs = self.world.record(member).opened.iter().map(|each| (member, each.id));
        let mut all: Vec<_> = self.opened.iter().copied().filter(|at| at.0 == member).collect();
        all.extend(theirs);
        all.retain(|&stream| self.world.stream(stream).end.is_none());
        all
    }

    /// `None` if there was nothing to do it to, or it was refused.
    fn take(&mut self, step: Step) -> Option<()> {
        let members = [SERVER, self.client];
        match step {
            Step::Call { end, method, len, micros, metadata } => {
                let (End(member, id), request) = (self.end(end)?, pattern(self.calls.len(), len));
                let options =
                    if metadata { options(micros).metadata("k", "v") } else { options(micros) };
                let call = self.world.worker(member).call_with(id, method, &request, &options);
                self.calls.push(((member, call.ok()?), len));
            }
            Step::Cancel(pick) => {
                let ((member, call), _) = recent(&self.calls, pick)?;
                self.world.members[member].worker.as_mut()?.cancel(call);
            }
            Step::Answer { request, rejects } => {
                let member = members[request % 2];
                let held = self.world.record(member).requests.iter().rev().nth(request / 2 % 4)?;
                let (call, payload) = (held.id, held.payload.clone());
                let worker = self.world.worker(member);
                if rejects { worker.reject(call, "no") } else { worker.reply(call, &payload) }
                    .ok()?;
            }
            Step::Open { end, micros } => {
                let End(member, id) = self.end(end)?;
                let options = options(micros).metadata("place", self.opened.len().to_le_bytes());
                let stream = self.world.worker(member).open_with(id, "talk", &options).ok()?;
                self.opened.push((member, stream));
            }
            Step::OnStream(pick, step) => {
                let stream = recent(&self.streams(members[pick % 2]), pick / 2)?;
                self.take_on_stream(stream, step)?;
            }
            Step::Poll(times) => (0..times).for_each(|_| self.world.step()),
            Step::Wait { micros } => self.world.pass(Duration::from_micros(micros)),
            Step::Freeze(pick) => {
                self.world.members[members[pick % 2]].paused = true;
                self.world.pass(Duration::from_micros(pick as u64));
                self.world.members[members[pick % 2]].paused = false;
            }
            Step::Close(pick) => self.end(pick).map(|end| self.world.worker(end.0).close(end.1))?,
            Step::Abort(pick) => self.end(pick).map(|end| self.world.worker(end.0).abort(end.1))?,
            Step::Dial => self.dialled.push(self.world.dial(self.client, SERVER)),
            Step::ReplaceClient => {
                self.world.members[self.client].worker = None;
                self.client = Self::add(&mut self.world);
                self.dialled = [(); 2].map(|()| self.world.dial(self.client, SERVER)).into();
            }
        }
        Some(())
    }

    fn take_on_stream(&mut self, at: At<StreamId>, step: StreamStep) -> Option<()> {
        let (worker, stream) = (self.world.worker(at.0), at.1);
        match step {
            StreamStep::Write(len) => {
                let written = self.written.entry(at).or_default();
                let message = pattern(written.len(), len);
                worker.write(stream, &message).ok()?;
                written.push(message);
            }
            StreamStep::Finish => worker.finish(stream),
            StreamStep::Release => {
                worker.release(stream);
                self.released.push(at);
            }
            StreamStep::Reject => worker.reject_stream(stream, "no").ok()?,
            StreamStep::Cancel => worker.cancel_stream(stream),
            StreamStep::Pause(paused) => worker.pause_stream(stream, paused),
        }
        Some(())
    }

    /// Lets every channel end by itself, and only then closes the connections.
    fn wind_down(&mut self) {
        let deadline = self.world.elapsed() + Duration::from_secs(20);
        let members = [SERVER, self.client];
        while members.iter().any(|&member| self.world.stats(member).channels > 0) {
            assert!(self.world.elapsed() < deadline, "some channel never ends");
            for member in members {
                for (_, stream) in self.streams(member) {
                    self.world.worker(member).pause_stream(stream, false);
                    self.world.worker(member).finish(stream);
                }
                let Member { worker, record, .. } = &mut self.world.members[member];
                for request in &record.requests {
                    _ = worker.as_mut().unwrap().reply(request.id, &request.payload);
                }
            }
            self.world.pass(Duration::from_micros(200));
        }
        self.world.until_quiet();
        self.dialled.iter().for_each(|end| self.world.worker(end.0).close(end.1));
        self.world.until_empty();
    }

    fn check_calls(&self) {
        let mut runs = vec![0; self.calls.len()];
        for request in self.world.members.iter().flat_map(|member| &member.record.requests) {
            let place = usize::from_le_bytes(*request.payload.first_chunk().unwrap());
            assert!(request.payload == pattern(place, self.calls[place].1));
            runs[place] += 1;
        }
        for (place, &((member, call), len)) in self.calls.iter().enumerate() {
            let member = &self.world.members[member];
            let allowed = match member.record.replies.get(&call) {
                Some(Ok(reply)) if *reply == pattern(place, len) => 1..=1,
                Some(Err(error)) => match error.outcome() {
                    Outcome::NotSent | Outcome::Refused => 0..=0,
                    Outcome::Failed => 1..=1,
                    _ => 0..=1,
                },
                None if member.worker.is_none() => 0..=1,
                _ => panic!("call {place} never ended, or got another's reply"),
            };
            assert!(allowed.contains(&runs[place]), "call {place} ran {} times", runs[place]);
        }
    }

    fn check_streams(&mut self) {
        let mut served = BTreeMap::new();
        for (index, member) in self.world.members.iter().enumerate() {
            for opening in &member.record.opened {
                let place = opening.metadata.get("place").unwrap().try_into().unwrap();
                let opener = self.opened[usize::from_le_bytes(place)];
                assert!(served.insert(opener, (index, opening.id)).is_none(), "opened twice");
            }
        }
        for &stream in self.opened.iter().chain(served.values()) {
            let dropped = self.world.members[stream.0].worker.is_none();
            assert!(dropped || self.world.stream(stream).end.is_some(), "a stream never ended");
        }
        for (opener, server) in served {
            for (from, to) in [(opener, server), (server, opener)] {
                let (written, read) =
                    (self.written.entry(from).or_default(), self.world.stream(to));
                let done =
                    to == opener && matches!(read.end, Some(None)) && !self.released.contains(&to);
                let count = if read.finished || done { written.len() } else { read.messages.len() };
                assert!(read.messages == written[..count]);
            }
        }
    }
}

pub fn each_call_ends_once_no_handler_runs_twice_and_all_is_given_back(fabric: Fabric) {
    let steps = prop::collection::vec(step(), 1..200);
    proptest!(crate::cases(150), |(seed: u64, spoilt: bool, steps in steps)| {
        let mut world = World::seeded(fabric, seed);
        world.spoil_datagrams(if spoilt { 0.05 } else { 0.0 });
        let [_, client] = [(); 2].map(|()| Model::add(&mut world));
        let dialled = [(); 2].map(|()| world.connect(client, SERVER).0).into();
        let (calls, opened, written, released) = Default::default();
        let mut model = Model { world, client, dialled, calls, opened, written, released };
        steps.into_iter().for_each(|step| _ = model.take(step));
        model.wind_down();
        model.check_calls();
        model.check_streams();
    });
}
