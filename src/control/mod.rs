//! A node's control plane: everything that is slow or belongs to no core.
//!
//! It listens, shakes hands, creates and destroys QPs, exchanges heartbeats and reads the devices'
//! async events. No message passes through it. It never blocks, so that it can be stepped by a
//! thread of its own or inline by a simulation.

mod connections;
mod contacts;
pub(crate) mod datagram;
mod events;
mod fallback;
pub(crate) mod inspection;
mod listeners;
pub(crate) mod mail;
pub(crate) mod network;
mod notes;
pub(crate) mod ports;
mod queues;
mod readdress;
mod rebuild;
mod resolve;
mod room;
mod session;
mod sessions;
mod setup;
mod snapshot;
pub(crate) mod survey;
pub(crate) mod tcp;
pub(crate) mod thread;
mod xrc_receivers;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use verbline_transport::device::{Gid, QueuePair};
use verbline_transport::queue::{Event, Queue, Supplier};

use self::connections::Connection;
pub(crate) use self::connections::WORKER_DROPPED;
use self::inspection::journal::Journal;
use self::listeners::Listener;
pub(crate) use self::listeners::too_many_connections;
use self::mail::{Inbox, Mail, PortIndex, Request, Serial, Serials};
use self::network::{Network, SocketId};
use self::notes::Throttle;
use self::ports::Ports;
pub(crate) use self::queues::Lease;
use self::queues::{Place, SharedQp, Sharers, Stock};
use self::rebuild::Outage;
use self::session::Session;
use self::sessions::Route;
use self::survey::{Respondent, Surveys};
use self::xrc_receivers::XrcReceiver;
use crate::environment::Environment;
use crate::settings::Settings;
use crate::wire::control::{NodeId, WorkerIndex};
use crate::{Error, QpKind};

/// Each of these may create or destroy a QP, which takes milliseconds on an adapter, and
/// heartbeats must go out in between.
const SLOW_JOBS_PER_STEP: usize = 16;
const ORPHAN_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// One worker, as the control plane knows it.
struct WorkerLink {
    inbox: Arc<Inbox<Mail>>,
    /// One for each port.
    stocks: Vec<Stock>,
    connections: usize,
    stopped: bool,
    respondent: Respondent,
}

impl WorkerLink {
    fn post(&self, mail: Mail) {
        if !self.stopped {
            self.inbox.post(mail);
        }
    }
}

/// What a node's workers share with its control plane.
pub(crate) struct Commons {
    pub settings: Arc<Settings>,
    pub environment: Arc<dyn Environment>,
    pub serials: Arc<Serials>,
    pub requests: Arc<Inbox<Request>>,
    pub journal: Arc<Journal>,
    pub missed_publications: Arc<AtomicU64>,
}

pub(crate) struct Control {
    settings: Arc<Settings>,
    environment: Arc<dyn Environment>,
    serials: Arc<Serials>,
    inbox: Arc<Inbox<Request>>,
    requests: VecDeque<Request>,
    node: NodeId,
    /// The time of this step, and when timers are next looked at.
    now: Instant,
    next_check: Option<Instant>,

    network: Box<dyn Network>,
    last_socket: SocketId,
    listeners: BTreeMap<SocketId, Listener>,
    sessions: BTreeMap<SocketId, Session>,
    by_node: BTreeMap<NodeId, SocketId>,
    routes: BTreeMap<String, Route>,
    /// Accepted sockets that are still shaking hands, and dialled ones that may yet give way.
    unproven: BTreeSet<SocketId>,
    undecided: BTreeSet<SocketId>,
    /// Sockets to read or accept from, and to write to.
    ready: BTreeSet<SocketId>,
    unwritten: BTreeSet<SocketId>,

    connections: BTreeMap<Serial, Connection>,
    runnable: BTreeSet<Serial>,
    /// The connection of each RC QP.
    rc_owners: BTreeMap<Serial, Serial>,
    shared_qps: BTreeMap<Sharers, SharedQp>,
    lookups: VecDeque<datagram::Lookup>,
    xrc_receivers: BTreeMap<Serial, XrcReceiver>,
    retired_xrc_receivers: Vec<Weak<dyn QueuePair>>,
    workers: Vec<WorkerLink>,
    /// Queues of dropped workers that XRC senders may still write to.
    orphans: Vec<(PortIndex, Queue)>,
    /// What dropped workers have left, and until when it is kept.
    bequests: Vec<(Instant, Box<dyn Send>)>,
    ports: Ports,

    outages: BTreeMap<Place, Outage>,
    /// Sessions whose peers have yet to hear that the ports have changed.
    uninformed: BTreeSet<SocketId>,
    /// Connections whose workers have been told of a better transport.
    outranked: BTreeSet<Serial>,
    /// Addresses that were waited for in vain, and until when they are not tried.
    silent: BTreeMap<Gid, (Instant, Error)>,

    journal: Arc<Journal>,
    missed_publications: Arc<AtomicU64>,
    throttle: Throttle,
    surveys: Surveys,
}

impl Control {
    pub fn new(commons: &Commons, ports: Ports, network: Box<dyn Network>) -> Self {
        let environment = Arc::clone(&commons.environment);
        Self {
            settings: Arc::clone(&commons.settings),
            serials: Arc::clone(&commons.serials),
            inbox: Arc::clone(&commons.requests),
            requests: VecDeque::new(),
            node: NodeId([environment.random(), environment.random()]),
            now: environment.now(),
            next_check: None,
            environment,
            network,
            last_socket: SocketId(0),
            listeners: BTreeMap::new(),
            sessions: BTreeMap::new(),
            by_node: BTreeMap::new(),
            routes: BTreeMap::new(),
            unproven: BTreeSet::new(),
            undecided: BTreeSet::new(),
            ready: BTreeSet::new(),
            unwritten: BTreeSet::new(),
            connections: BTreeMap::new(),
            runnable: BTreeSet::new(),
            rc_owners: BTreeMap::new(),
            shared_qps: BTreeMap::new(),
            lookups: VecDeque::new(),
            retired_xrc_receivers: Vec::new(),
            workers: Vec::new(),
            orphans: Vec::new(),
            bequests: Vec::new(),
            ports,
            xrc_receivers: BTreeMap::new(),
            outages: BTreeMap::new(),
            uninformed: BTreeSet::new(),
            outranked: BTreeSet::new(),
            silent: BTreeMap::new(),
            journal: Arc::clone(&commons.journal),
            missed_publications: Arc::clone(&commons.missed_publications),
            throttle: Throttle::default(),
            surveys: Surveys::default(),
        }
    }

    pub fn node(&self) -> crate::NodeId {
        crate::NodeId(self.node.0)
    }

    /// Adds the next worker, with the supplier of its queue on each port.
    pub fn add_worker(
        &mut self,
        inbox: Arc<Inbox<Mail>>,
        suppliers: impl Iterator<Item = Arc<Supplier>>,
    ) {
        let stocks = suppliers.map(Stock::new).collect();
        let worker = WorkerIndex(self.workers.len() as u16);
        let (connections, stopped, respondent) = Default::default();
        self.workers.push(WorkerLink { inbox, stocks, connections, stopped, respondent });
        self.report_lost_devices(worker);
    }

    /// Ends a dropped worker's connections and takes over its queues, one for each port.
    pub fn remove_worker(&mut self, worker: WorkerIndex, queues: impl Iterator<Item = Queue>) {
        self.now = self.environment.now();
        let link = &mut self.workers[usize::from(worker.0)];
        link.stopped = true;
        drop(link.inbox.mailbox.take());
        let reachable_by_xrc = (0..)
            .map(PortIndex)
            .zip(queues)
            .filter(|(port, _)| link.stocks[port.0].has_srq(QpKind::Xrc));
        self.orphans.extend(reachable_by_xrc);
        // What it said before it went comes first: a clean close must not turn into an abort.
        self.obey_workers(usize::MAX);
        self.stop_listening(worker);
        self.abandon_connections_of(worker);
        self.write_sessions();
        self.check_within(Duration::ZERO);
        self.inbox.signal.raise();
    }

    /// Does what can be done now, given the sockets that may be ready. Returns when it must be
    /// called again if nothing else happens: no socket, device event or request.
    pub fn step(&mut self, ready: impl IntoIterator<Item = SocketId>) -> Option<Instant> {
        self.now = self.environment.now();
        self.read_device_events();
        self.obey_workers(SLOW_JOBS_PER_STEP);
        self.ready.extend(ready.into_iter().chain(self.network.take_ready()));
        for id in std::mem::take(&mut self.ready) {
            if self.listeners.contains_key(&id) {
                self.accept_sessions(id);
            } else {
                self.serve_session(id);
            }
        }
        self.inform_peers();
        for _ in 0..SLOW_JOBS_PER_STEP {
            let Some(serial) = self.runnable.pop_first() else { break };
            self.advance_connection(serial);
        }
        if self.next_check.take_if(|due| *due <= self.now).is_some() {
            self.check_timers();
        }
        self.write_sessions();
        self.answer_one_lookup();
        self.advance_surveys();
        let busy = !(self.ready.is_empty() && self.runnable.is_empty() && self.requests.is_empty());
        if busy || !self.lookups.is_empty() { Some(self.now) } else { self.next_check }
    }

    fn obey_workers(&mut self, limit: usize) {
        self.requests.extend(self.inbox.mailbox.take());
        for _ in 0..limit {
            let Some(request) = self.requests.pop_front() else { break };
            match request {
                Request::Connect { serial, worker, token, address, options } => {
                    self.connect(serial, worker, token, address, &options);
                }
                Request::Attached { serial, token } => self.on_attached(serial, token),
                Request::SawClose { serial } => self.saw_close(serial),
                Request::Disconnect { serial, farewell } => self.disconnect(serial, farewell),
                Request::FallBack { old, new, why } => self.fall_back(old, new, &why),
                Request::Detached { serial } => self.remove_connection(serial),
                Request::QpFailed { qp } => self.on_qp_failed(qp),
                Request::QueueFailed { worker, port, why } => {
                    self.on_queue_failed(Place { worker, port }, &why);
                }
                Request::Rebuild { worker, port, remains } => {
                    self.on_dismantled(Place { worker, port }, remains);
                }
                Request::StopXrcReceiver { port, qp } => self.stop_xrc_receiver(port, qp),
                Request::Resolve(lookup) => self.lookups.push_back(lookup),
                Request::Release(lease) => self.release(lease),
                Request::Survey(asker) => self.on_survey(asker),
                Request::Report { worker, question, report } => {
                    self.on_report(worker, question, *report)
                }
                Request::Dispose(garbage) => drop(garbage),
                Request::DisposeAt(end, bequest) => {
                    self.bequests.push((end, bequest));
                    self.check_within(end.saturating_duration_since(self.now));
                }
            }
        }
    }

    fn check_timers(&mut self) {
        self.check_outages();
        self.check_connections();
        self.check_sessions();
        self.check_throttle();
        self.ready
            .extend(self.listeners.iter().filter(|(_, each)| each.starved).map(|(&id, _)| id));
        for (_, queue) in &mut self.orphans {
            discard_arrivals(queue);
        }
        self.bequests.retain(|(end, _)| *end > self.now);
        if let Some(end) = self.bequests.iter().map(|(end, _)| *end).min() {
            self.check_within(end - self.now);
        }
        let reachable = || self.sessions.values().any(|session| !session.xrc_receivers.is_empty());
        if !self.orphans.is_empty() && reachable() {
            self.check_within(ORPHAN_POLL_INTERVAL);
        }
    }

    fn check_within(&mut self, wait: Duration) {
        let due = self.now + wait;
        self.next_check = Some(self.next_check.map_or(due, |next| next.min(due)));
    }

    fn mail(&self, worker: WorkerIndex, mail: Mail) {
        self.workers[usize::from(worker.0)].post(mail);
    }

    fn new_socket_id(&mut self) -> SocketId {
        self.last_socket.0 += 1;
        self.last_socket
    }
}

/// Keeps a dropped worker's SRQs supplied, so that a late packet for it cannot stall or fail the
/// XRC QP that its sender shares with this node's other workers.
fn discard_arrivals(queue: &mut Queue) {
    const MAX_BATCHES: usize = 256;
    for _ in 0..MAX_BATCHES {
        if !queue.poll() {
            break;
        }
        while let Some(event) = queue.next_event() {
            if let Event::Received(received) = event {
                queue.release(received);
            }
        }
    }
    queue.prepare_sleep();
}
