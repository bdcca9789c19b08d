//! One thread of a `Node`: a worker, the commands for it, and who waits for each of its events.

mod calls;
#[cfg(feature = "tokio")]
mod hosted;
mod jobs;
mod lines;
mod readers;
mod regions;
mod stop;
mod streams;
mod subscriptions;
mod topics;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::lines::Line;
pub(super) use self::lines::{LONGEST_BACKOFF, SHORTEST_BACKOFF};
use self::streams::OpenStream;
use self::topics::Topics;
use super::Abandoned;
use super::call::CallSlot;
use super::command::{Command, Commands, Ticket};
use super::events::News;
use super::feed::Feed;
use super::regions::Promise;
use super::shared::Shared;
use super::watched::Watched;
use crate::proto::lag::Entry;
use crate::wire::name::Name;
use crate::{BatchError, BatchId, DeviceEvent, DeviceEventKind};
use crate::{CallId, ConnectionId, Event, StreamId, SubscriptionId, Worker};

/// So that busy handles cannot keep a worker from being polled.
const COMMANDS_PER_TURN: usize = 256;
/// A slow subscriber lags and catches up many times a second.
const LAG_WARNING_PERIOD: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    /// A route may dial again.
    Redial(Ticket),
    /// A job has waited on its route for as long as it may.
    Job(Ticket, Ticket),
    Resubscribe(Ticket),
    /// The peer has not answered a flush.
    Flush(StreamId),
    Readers,
    Stop,
}

pub(super) struct Reactor {
    /// First, so that peers have been told when the handles are.
    pub worker: Worker,
    core: Core,
}

/// Apart from the worker, so that its callback can have both.
struct Core {
    shared: Arc<Shared>,
    index: usize,
    commands: Arc<Commands>,
    timers: BTreeSet<(Instant, Timer)>,
    lines: BTreeMap<Ticket, Line>,
    routes: BTreeMap<ConnectionId, Ticket>,
    calls: BTreeMap<CallId, Arc<CallSlot>>,
    /// Requests that handlers have, and the flag that cancels each.
    requests: BTreeMap<CallId, Arc<Watched<bool>>>,
    streams: BTreeMap<StreamId, OpenStream>,
    batches: BTreeMap<BatchId, Promise<Result<(), BatchError>>>,
    subscriptions: BTreeMap<SubscriptionId, Arc<Feed>>,
    /// Subscriptions that wait to be made again.
    interrupted: BTreeMap<Ticket, Arc<Feed>>,
    /// The next publication is likely to be on the same topic.
    last_topic: Option<Name>,
    topics: Topics,
    /// When a lagging subscriber was last logged.
    lag_warning: Option<Instant>,
    stopping: bool,
    stopped: bool,
    watching_readers: bool,
    /// How many the program had taken from the inbox at the last look.
    messages_taken: u64,
    abandoned: Abandoned,
}

impl Reactor {
    pub fn new(mut worker: Worker, shared: &Arc<Shared>, epoch: u64) -> Self {
        worker.serve_any();
        worker.set_epoch(epoch);
        let core = Core {
            shared: Arc::clone(shared),
            index: worker.index(),
            commands: Arc::clone(&shared.commands[worker.index()]),
            timers: BTreeSet::new(),
            lines: BTreeMap::new(),
            routes: BTreeMap::new(),
            calls: BTreeMap::new(),
            requests: BTreeMap::new(),
            streams: BTreeMap::new(),
            batches: BTreeMap::new(),
            subscriptions: BTreeMap::new(),
            interrupted: BTreeMap::new(),
            last_topic: None,
            topics: Topics::default(),
            lag_warning: None,
            stopping: false,
            stopped: false,
            watching_readers: false,
            messages_taken: 0,
            abandoned: Abandoned::default(),
        };
        Self { worker, core }
    }

    pub fn run(mut self) {
        let Self { worker, core } = &mut self;
        let commands = Arc::clone(&core.commands);
        let _serving = Serving::begin(&core.shared);
        while core.tend(worker) {
            let timeout =
                core.timers.first().map(|(at, _)| at.saturating_duration_since(core.now()));
            worker.wait_unless(&*commands, timeout, |worker, event| core.on_event(worker, event));
        }
    }

    /// Returns whether it still runs.
    #[cfg(feature = "sim")]
    pub fn step(&mut self) -> bool {
        let Self { worker, core } = self;
        core.tend(worker) && {
            worker.poll(|worker, event| core.on_event(worker, event));
            core.tend(worker)
        }
    }

    #[cfg(feature = "sim")]
    pub fn next_step(&mut self, now: Instant) -> Option<Instant> {
        let commanded = crate::worker::Interrupt::is_pending(&*self.core.commands).then_some(now);
        let timer = self.core.timers.first().map(|(at, _)| *at);
        [commanded, timer, self.worker.next_poll(now)].into_iter().flatten().min()
    }
}

/// Lets a shutdown tell a reactor that is stuck from one whose teardown is slow.
pub(super) struct Serving(Arc<Shared>);

impl Serving {
    pub fn begin(shared: &Arc<Shared>) -> Self {
        shared.life.update(|life| life.serving += 1);
        Self(Arc::clone(shared))
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.0.life.lock().serving -= 1;
    }
}

impl Core {
    fn now(&self) -> Instant {
        self.shared.environment.now()
    }

    /// Obeys commands and timers. Returns whether the reactor goes on.
    fn tend(&mut self, worker: &mut Worker) -> bool {
        for _ in 0..COMMANDS_PER_TURN {
            let Some(command) = self.commands.pop() else { break };
            self.obey(worker, command);
        }
        self.report_published();
        let now = self.timers.first().map(|_| self.now());
        while let Some(&(at, timer)) = self.timers.first().filter(|(at, _)| Some(*at) <= now) {
            self.timers.remove(&(at, timer));
            match timer {
                Timer::Redial(route) => self.redial(worker, route),
                Timer::Job(route, job) => self.time_out(route, job),
                Timer::Resubscribe(ticket) => self.resubscribe(worker, ticket),
                Timer::Flush(stream) => self.give_up_flush(worker, stream),
                Timer::Readers => self.vouch_for_readers(worker),
                Timer::Stop => self.stopped = true,
            }
        }
        !self.commands.is_closed() && (!self.stopping || (self.wind_down(worker) && !self.stopped))
    }

    fn obey(&mut self, worker: &mut Worker, command: Command) {
        match command {
            Command::Start(job) => self.start(worker, job),
            Command::Cancel(slot) => self.cancel(worker, &slot),
            Command::Answer(call, answer) => self.answer(worker, call, answer),
            Command::Attend(pipe) => self.attend(worker, &pipe),
            Command::AttendFeed(feed) => self.attend_feed(worker, &feed),
            Command::ResumeMessages(connection) => worker.pause_messages(connection, false),
            Command::Disconnect(route) => self.disconnect(worker, route),
            Command::AddTopic(name, group) => self.add_topic(worker, &name, group),
            Command::Publish(topic, message) => self.publish(worker, topic, &message),
            Command::Join(transport, group, answer) => self.join(worker, transport, group, &answer),
            Command::Stop(deadline) => self.stop(worker, deadline),
        }
    }

    #[inline(never)]
    fn on_event(&mut self, worker: &mut Worker, event: Event<'_>) {
        match event {
            Event::Connected { connection } => self.on_connected(worker, connection),
            Event::Writable { connection } => self.on_writable(worker, connection),
            Event::Closed { connection, error, .. } => self.on_closed(connection, error),
            Event::Message { connection, payload } => self.on_message(worker, connection, payload),
            Event::Request { call, method, payload, metadata, timeout } => {
                self.on_request(worker, call, method, payload, metadata, timeout);
            }
            Event::Cancelled { call, .. } => self.on_cancelled(call),
            Event::Reply { call, result } => self.on_reply(worker, call, result),
            Event::StreamOpened { stream, method, metadata, timeout } => {
                self.on_stream_opened(worker, stream, method, metadata, timeout);
            }
            Event::StreamMessage { stream, payload } => self.on_item(worker, stream, payload),
            Event::StreamFinished { stream } => self.on_stream_finished(worker, stream),
            Event::StreamWritable { stream } => self.on_stream_writable(worker, stream),
            Event::StreamClosed { stream, error } => self.on_stream_closed(stream, error),
            Event::Subscribed { subscription, epoch, position } => {
                self.change_feed(worker, subscription, |feed| feed.confirm(epoch, position));
            }
            Event::Publication { subscription, topic, sequence, payload } => {
                let Some(topic) = self.topic_name(topic) else { return };
                let entry = Entry::Publication { topic, sequence, payload: worker.keep(payload) };
                self.change_feed(worker, subscription, |feed| feed.push(entry));
            }
            Event::Gap { subscription, topic, missing } => {
                let entry = Entry::Gap { topic: topic.and_then(|it| self.topic_name(it)), missing };
                self.change_feed(worker, subscription, |feed| feed.push(entry));
            }
            Event::Unsubscribed { subscription, error } => {
                self.on_unsubscribed(subscription, error)
            }
            Event::Subscribers { topic, count } => self.on_subscribers(topic, count),
            Event::TopicWritable { topic } => self.on_topic_writable(topic),
            Event::Lagging { connection, pattern, lag } => {
                if let Some(peer) = self.peer(connection) {
                    let now = self.now();
                    if self.lag_warning.is_none_or(|last| now >= last + LAG_WARNING_PERIOD) {
                        self.lag_warning = Some(now);
                        tracing::warn!(%peer, pattern, ?lag, "a subscriber is lagging");
                    }
                    let news = News::Lagging(pattern.to_owned(), lag);
                    self.shared.events.update(|events| events.push(&peer.route, news));
                }
            }
            Event::SubscriberLost { connection, pattern, error } => {
                if let Some(route) = self.route(connection) {
                    let news = News::SubscriberLost(pattern.to_owned(), error.clone());
                    self.shared.events.update(|events| events.push(route, news));
                }
            }
            Event::Transferred { batch, result } => self.on_transferred(batch, result),
            Event::Notice { connection, payload } => self.on_notice(worker, connection, payload),
            Event::Unbound { .. } => self.rejoin(worker),
            Event::Device(event) => self.on_device_event(worker, event),
            Event::Datagram { .. } => {}
        }
    }

    #[cold]
    fn on_device_event(&mut self, worker: &mut Worker, event: DeviceEvent) {
        use DeviceEventKind::{AddressChanged, PortUp, Rebuilt};
        // Joining cannot succeed while the device is away.
        if matches!(event.kind(), PortUp | AddressChanged | Rebuilt) {
            self.rejoin(worker);
        }
        // Every reactor hears of what concerns them all.
        if event.worker().is_some() || self.index == 0 {
            self.shared.events.update(|events| events.push_device_event(event));
        }
    }

    fn topic_name(&mut self, topic: &str) -> Option<Name> {
        if self.last_topic.as_deref() != Some(topic) {
            self.last_topic = Name::new(topic).ok();
        }
        self.last_topic.clone()
    }
}
