//! A program that polls a `Worker`.

mod actions;
mod events;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use verbline::{BatchId, CallId, ConnectionId, DatagramAddress, Grant, QpKind, StreamId};
use verbline::{SubscriptionId, TopicId, Transport, Worker};

pub use self::actions::ACTIONS;
use crate::Deliberate;
use crate::chance::Chance;
use crate::ledger::{CallNumber, FlowNumber, Ledger, MULTICAST, Method, Pair, Place};
use crate::ledger::{PublisherNumber, ReaderNumber, Side, Site, StreamNumber, TOPICS};

/// A connection, with all that must end before it does.
struct Link {
    pair: Pair,
    /// `None` until it is up.
    peer: Option<Place>,
    messages: FlowNumber,
    /// It has refused a message, and owes `Writable`.
    full: bool,
    calls: BTreeMap<CallId, (CallNumber, Option<Grant>)>,
    requests: BTreeSet<CallId>,
    streams: BTreeMap<StreamId, Talk>,
    subscriptions: BTreeMap<SubscriptionId, ReaderNumber>,
    batches: BTreeMap<BatchId, (CallId, CallNumber)>,
}

impl Link {
    fn new(pair: Pair, ledger: &mut Ledger) -> Self {
        let (peer, full, calls, requests, streams, subscriptions, batches) = Default::default();
        let messages = ledger.new_flow(pair);
        Self { pair, peer, messages, full, calls, requests, streams, subscriptions, batches }
    }

    fn channels(&self) -> usize {
        self.calls.len() + self.requests.len() + self.streams.len() + self.batches.len()
    }
}

struct Talk {
    side: Side,
    /// It has refused a message, and owes `StreamWritable`.
    full: bool,
    /// This side has let go, so what the peer writes may be discarded.
    released: bool,
    finished: bool,
    peer_finished: bool,
}

impl Talk {
    fn new(side: Side) -> Self {
        Self { side, full: false, released: false, finished: false, peer_finished: false }
    }
}

/// What the program has put off.
enum Chore {
    Reply(CallId, CallNumber),
    ResumeStream(StreamId),
    ResumeSubscription(SubscriptionId),
    Rejoin,
}

struct Program {
    site: Site,
    links: BTreeMap<ConnectionId, Link>,
    publisher: PublisherNumber,
    topics: [TopicId; TOPICS.len()],
    /// Those that owe `TopicWritable`.
    full_topics: BTreeSet<TopicId>,
    group: DatagramAddress,
    chores: Vec<(Duration, Chore)>,
}

pub struct WorkerProgram {
    pub worker: Worker,
    pub stuck: bool,
    program: Program,
}

impl WorkerProgram {
    pub fn start(mut worker: Worker, site: Site, group: IpAddr, ledger: &mut Ledger) -> Self {
        Method::SERVED.into_iter().for_each(|method| worker.serve(method.name()).unwrap());
        worker.serve_stream(StreamNumber::METHOD).unwrap();
        let group = worker.join(Transport::Rdma, group).unwrap();
        let topics = std::array::from_fn(|topic| match topic {
            MULTICAST => worker.multicast(TOPICS[topic], group).unwrap(),
            _ => worker.topic(TOPICS[topic]).unwrap(),
        });
        worker.listen(site.address()).unwrap();
        let publisher = ledger.new_publisher([Place { site, worker: worker.index() }]);
        let (links, full_topics, chores) = Default::default();
        let program = Program { site, links, publisher, topics, full_topics, group, chores };
        Self { worker, stuck: false, program }
    }

    pub fn poll(&mut self, ledger: &mut Ledger) {
        let Self { worker, program, .. } = self;
        let poll = || worker.poll(|worker, event| program.on_event(worker, event, ledger));
        match catch_unwind(AssertUnwindSafe(poll)) {
            Err(panic) if !panic.is::<Deliberate>() => resume_unwind(panic),
            _ => program.do_chores(worker, ledger),
        }
    }

    pub fn act(&mut self, ledger: &mut Ledger) {
        self.program.act(&mut self.worker, ledger);
    }

    /// Makes a call on a new connection.
    pub fn greet(&mut self, to: Place, qp: QpKind, ledger: &mut Ledger) -> CallNumber {
        let connection = self.program.dial(&mut self.worker, to.site, Some(to.worker), qp, ledger);
        let request = ledger.request(self.program.links[&connection].pair, Method::Now, None);
        let number = request.number;
        self.program.call(&mut self.worker, connection, request, None, ledger);
        number
    }

    pub fn close_all(&mut self) {
        self.program.links.keys().for_each(|&connection| self.worker.close(connection));
    }

    /// Something that it still waits for.
    pub fn unfinished(&self) -> Option<String> {
        let Program { site, links, full_topics, .. } = &self.program;
        let busy = links.iter().find(|(_, link)| link.full || link.channels() > 0);
        let busy = busy.map(|(id, Link { full, calls, requests, streams, batches, .. })| {
            let open = (calls.keys(), requests, streams.keys(), batches.keys());
            format!("{id:?} of {site:?} is full ({full}) or has {open:?}")
        });
        busy.or_else(|| full_topics.first().map(|topic| format!("{topic:?} of {site:?} is full")))
    }

    pub fn connections(&self) -> usize {
        self.program.links.len()
    }

    pub fn crash(self, ledger: &mut Ledger) {
        drop(self.worker);
        for link in self.program.links.into_values() {
            for (number, grant) in link.calls.into_values() {
                ledger.abandon_call(number);
                grant.into_iter().for_each(|grant| ledger.take_back(number, grant));
            }
            link.subscriptions.into_values().for_each(|it| ledger.end_subscription(it, None));
        }
    }
}

impl Program {
    fn link(&mut self, connection: ConnectionId) -> &mut Link {
        self.links.get_mut(&connection).expect("an event came for a connection that is not open")
    }

    fn talk(&mut self, stream: StreamId) -> &mut Talk {
        let streams = &mut self.link(stream.connection()).streams;
        streams.get_mut(&stream).expect("an event came for a stream that is not open")
    }

    fn reader(&mut self, subscription: SubscriptionId) -> ReaderNumber {
        let subscriptions = &self.link(subscription.connection()).subscriptions;
        *subscriptions.get(&subscription).expect("an event came after a subscription's end")
    }

    fn put_off(&mut self, chore: Chore, ledger: &mut Ledger) {
        self.chores.push((ledger.clock.now() + ledger.rng.moment(), chore));
    }

    fn do_chores(&mut self, worker: &mut Worker, ledger: &mut Ledger) {
        let now = ledger.clock.now();
        let due: Vec<_> = self.chores.extract_if(.., |(due, _)| *due <= now).collect();
        for (_, chore) in due {
            match chore {
                Chore::Reply(call, number) => self.answer(worker, call, Some(number), ledger),
                Chore::ResumeStream(stream) => worker.pause_stream(stream, false),
                Chore::ResumeSubscription(id) => worker.pause_subscription(id, false),
                Chore::Rejoin => {
                    if worker.join(Transport::Rdma, self.group.ip().unwrap()).is_err() {
                        self.put_off(Chore::Rejoin, ledger);
                    }
                }
            }
        }
        if ledger.winding_down {
            for (&stream, talk) in self.links.values_mut().flat_map(|link| &mut link.streams) {
                if !talk.full && !std::mem::replace(&mut talk.finished, true) {
                    worker.finish(stream);
                }
            }
        }
    }

    /// Replies, or without a number rejects. If that fails, `Cancelled` has come or is owed.
    fn answer(
        &mut self,
        worker: &mut Worker,
        call: CallId,
        number: Option<CallNumber>,
        ledger: &mut Ledger,
    ) {
        let answered = match number.map(|number| ledger.reply(number)) {
            Some(reply) if ledger.rng.bool() => worker.reply(call, &reply),
            Some(reply) => worker.reply_bytes(call, &reply),
            None => worker.reject(call, "no"),
        };
        if answered.is_ok() {
            let wanted = self.link(call.connection()).requests.remove(&call);
            assert!(wanted, "{call:?} took an answer after it was cancelled");
        }
    }
}
