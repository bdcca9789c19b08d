//! The timed loops.
//!
//! A run is made of legs, each of which ends with nothing in flight. There is only one unless a
//! progress bar is to be drawn between them.

use std::collections::VecDeque;
use std::thread;
use std::time::Duration;

use hdrhistogram::Histogram;
use verbline::{PollMode, Worker};

use super::args::{Args, Test};
use super::arrival::Arrival;
use super::clock::{Schedule, Stopwatch};
use super::control::{Answer, Control, Plan};
use super::layer::{Buffers, Calls, Layer, Messages, Publications, Settled};
use super::layer::{CLIENT_TOPIC, LISTENER_TOPIC};
use super::link::{Link, no_data};
use super::payload::{Sink, Source};
use super::progress::Progress;
use super::samples::Samples;
use crate::failure::{Failure, Result};

const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1000 * MILLISECOND;
const WARM_UP: u64 = 100 * MILLISECOND;
const LEG_BETWEEN_DRAWS: u64 = 200 * MILLISECOND;
/// A timed sleep may overrun by a millisecond, which would count as latency.
const WAKE_EARLY: u64 = 2 * MILLISECOND;
/// A stream stops to poll and read the clock after this many messages or bytes.
const BURST_MESSAGES: usize = 4096;
const BURST_BYTES: usize = 1 << 20;

pub struct Measurement {
    pub size: usize,
    pub count: u64,
    pub elapsed: Duration,
    /// For bandwidth, how many messages' worth of bytes the listener fetched by RDMA READ.
    pub by_read: Option<u64>,
    /// Each round trip or half of it, as its layer says, in nanoseconds.
    pub latency: Option<Histogram<u64>>,
}

impl Measurement {
    pub fn messages_per_sec(&self) -> f64 {
        self.count as f64 / self.elapsed.as_secs_f64()
    }

    pub fn bytes_per_sec(&self) -> f64 {
        self.messages_per_sec() * self.size as f64
    }
}

/// A run ends at whichever comes first.
#[derive(Clone, Copy)]
struct Limit {
    count: u64,
    nanos: u64,
}

pub fn measure(link: &mut Link, args: &Args, size: usize) -> Result<Measurement> {
    let answer = match (args.test, args.window()) {
        (Test::Latency, _) => Answer::Each,
        (Test::Rpc, _) => Answer::Reply,
        (Test::Pubsub, _) => Answer::Publication,
        (_, Some(window)) => Answer::CountEvery(window.div_ceil(2)),
        (_, None) => Answer::Nothing,
    };
    let plan = Plan { size, verify: args.verify, answer };
    link.tell(&Control::Start(plan))?;
    link.begin_size(size);
    match answer {
        Answer::Reply => measure_on(Calls::new(link.connection()), link, args, plan),
        Answer::Publication => {
            let topic = link.exchange_topics(CLIENT_TOPIC, LISTENER_TOPIC)?;
            measure_on(Publications(topic), link, args, plan)
        }
        _ if args.test == Test::Bandwidth && size >= Buffers::LEAST_SIZE => {
            measure_on(Buffers::new(&link.worker, link.connection(), size)?, link, args, plan)
        }
        _ => measure_on(Messages(link.connection()), link, args, plan),
    }
}

#[inline(never)]
fn measure_on(layer: impl Layer, link: &mut Link, args: &Args, plan: Plan) -> Result<Measurement> {
    link.expect(&Control::Ready)?;

    let limit = match (args.count, args.rate) {
        (Some(count), _) => Limit { count, nanos: u64::MAX },
        // Messages that a stall delayed are still sent, unless the schedule is hopeless.
        (None, Some(per_sec)) => Limit { count: per_sec, nanos: 10 * SECOND },
        (None, None) => Limit { count: u64::MAX, nanos: SECOND },
    };
    let mut run = Run::new(layer, plan, args.window(), link.worker.poll_mode());
    run.leg(link, Limit { nanos: WARM_UP, ..limit })?;
    let read_before = bytes_read(link, args)?;
    run.restart(args.rate.map(|per_sec| Schedule { per_sec }));

    let progress = Progress::new(plan.size);
    let leg = if progress.is_visible() { LEG_BETWEEN_DRAWS } else { u64::MAX };
    while run.count() < limit.count && run.watch.elapsed() < limit.nanos {
        let nanos = run.watch.elapsed().saturating_add(leg).min(limit.nanos);
        run.leg(link, Limit { nanos, ..limit })?;
        let by_time = run.watch.elapsed() as f64 / limit.nanos as f64;
        progress.show(by_time.max(run.count() as f64 / limit.count as f64));
    }
    let read = bytes_read(link, args)?.zip(read_before).map(|(all, old)| all.saturating_sub(old));
    Ok(Measurement {
        by_read: read.map(|bytes| bytes / plan.size.max(1) as u64),
        size: plan.size,
        count: run.count(),
        elapsed: Duration::from_nanos(run.watch.elapsed().max(1)),
        latency: plan.answer.is_for_each().then(|| run.latency.into_histogram()),
    })
}

fn bytes_read(link: &mut Link, args: &Args) -> Result<Option<u64>> {
    if args.test != Test::Bandwidth {
        return Ok(None);
    }
    link.tell(&Control::CountReadBytes)?;
    match link.answer()? {
        Control::ReadBytes(bytes) => Ok(Some(bytes)),
        other => Err(other.out_of_turn()),
    }
}

struct Run<L> {
    plan: Plan,
    window: u64,
    poll: PollMode,
    schedule: Option<Schedule>,
    source: Source<L>,
    sink: Sink,
    /// How many messages the warm-up sent.
    first: u64,
    watch: Stopwatch,
    /// When each unanswered message left, or should have.
    departures: VecDeque<u64>,
    latency: Samples,
}

impl<L: Layer> Run<L> {
    fn new(layer: L, plan: Plan, window: Option<u64>, poll: PollMode) -> Self {
        Self {
            plan,
            window: window.unwrap_or(u64::MAX),
            poll,
            schedule: None,
            source: Source::new(layer, plan),
            sink: Sink::new(plan),
            first: 0,
            watch: Stopwatch::new(),
            departures: VecDeque::with_capacity(window.unwrap_or(0) as usize + 1),
            latency: Samples::new(),
        }
    }

    fn restart(&mut self, schedule: Option<Schedule>) {
        self.schedule = schedule;
        self.first = self.source.sent;
        self.watch = Stopwatch::new();
        self.latency.clear();
    }

    fn count(&self) -> u64 {
        self.source.sent - self.first
    }

    fn leg(&mut self, link: &mut Link, limit: Limit) -> Result<()> {
        let end = self.first.saturating_add(limit.count);
        self.watch.resume();
        if self.plan.answer.is_for_each() {
            self.ping_pong(link, end, limit.nanos)?;
            self.watch.pause();
            self.confirm(link)
        } else {
            self.stream(link, end, limit.nanos)?;
            self.confirm(link)?;
            self.watch.pause();
            Ok(())
        }
    }

    fn confirm(&self, link: &mut Link) -> Result<()> {
        link.tell(&Control::Confirm(self.source.sent))?;
        link.expect(&Control::Confirmed)
    }

    fn stream(&mut self, link: &mut Link, end: u64, until: u64) -> Result<()> {
        let burst = (BURST_BYTES / self.plan.size.max(1)).clamp(1, BURST_MESSAGES) as u64;
        let mut now = self.watch.now();
        loop {
            let room = link.peer_received().saturating_add(self.window);
            let target = end.min(room).min(self.due(now)).min(self.source.sent + burst);
            let taken = self.source.send_until(&mut link.worker, target)?;
            now = self.watch.now();
            if self.source.sent == end || now >= until {
                return Ok(());
            }
            if !taken || self.source.sent >= room {
                link.wait(no_data)?;
            } else {
                pass_time(link, self.time_to_next(now), self.poll, no_data)?;
            }
        }
    }

    fn ping_pong(&mut self, link: &mut Link, mut end: u64, until: u64) -> Result<()> {
        while self.sink.received < end {
            let room = end.min(self.sink.received + self.window);
            // The usual case: `answered` has already sent the next message.
            if self.source.sent >= room {
                link.wait(|worker, answer, payload| {
                    self.answered(worker, answer, payload, &mut end, until)
                })?;
                continue;
            }
            let now = self.watch.now();
            let taken = self.source.send_until(&mut link.worker, room.min(self.due(now)))?;
            self.note_departures(now);
            if now >= until {
                end = self.source.sent;
            }
            let (gap, poll) = (self.time_to_next(now), self.poll);
            let early = taken && self.source.sent < room.min(end);
            if early {
                let on_answer = |worker: &mut Worker, answer, payload: &[u8]| {
                    self.answered(worker, answer, payload, &mut end, until)
                };
                pass_time(link, gap, poll, on_answer)?;
            } else if self.sink.received < end {
                link.wait(|worker, answer, payload| {
                    self.answered(worker, answer, payload, &mut end, until)
                })?;
            }
        }
        Ok(())
    }

    /// The next message leaves before the clock is read and the sample recorded, so both happen
    /// while it travels. The one reading ends this round trip and starts the next.
    #[inline(always)]
    fn answered(
        &mut self,
        worker: &mut Worker,
        answer: L::Arrival,
        payload: &[u8],
        end: &mut u64,
        until: u64,
    ) -> Result<()> {
        let Settled { number, overtaken } = self.source.layer.settle(answer, self.sink.received)?;
        self.sink.take_numbered(number, payload)?;
        let wants_next = self.schedule.is_none() && self.source.sent < *end;
        let sent_next = wants_next && self.source.send_one(worker)?;
        let now = self.watch.now();
        let departure = match overtaken {
            0 => self.departures.pop_front(),
            _ => self.departures.remove(overtaken),
        };
        let Some(departure) = departure else {
            return Err(Failure::new("the peer answered more messages than were sent"));
        };
        if sent_next {
            self.departures.push_back(now);
        }
        self.latency.record(L::sample(now.saturating_sub(departure)));
        if now >= until {
            *end = self.source.sent;
        }
        Ok(())
    }

    /// On a schedule a message is timed from when it was due, so a stall counts against every
    /// message that it held back.
    fn note_departures(&mut self, now: u64) {
        for number in self.sink.received + self.departures.len() as u64..self.source.sent {
            let due = self.schedule.map(|schedule| schedule.due(number - self.first));
            self.departures.push_back(due.unwrap_or(now));
        }
    }

    /// How many messages may have been sent by now, the warm-up's included.
    fn due(&self, now: u64) -> u64 {
        self.schedule.map_or(u64::MAX, |schedule| self.first + schedule.count_due(now))
    }

    fn time_to_next(&self, now: u64) -> u64 {
        self.schedule.map_or(0, |schedule| schedule.due(self.count()).saturating_sub(now))
    }
}

/// Handles events for no longer than `nanos`.
fn pass_time<A: Arrival>(
    link: &mut Link,
    nanos: u64,
    poll: PollMode,
    on_data: impl FnMut(&mut Worker, A, &[u8]) -> Result<()>,
) -> Result<()> {
    if nanos > WAKE_EARLY {
        return link.wait_for(Duration::from_nanos(nanos - WAKE_EARLY), on_data).map(drop);
    }
    link.poll(on_data)?;
    if nanos > 0 && poll != PollMode::Busy {
        // The peer may be waiting for this core.
        thread::yield_now();
    }
    Ok(())
}
