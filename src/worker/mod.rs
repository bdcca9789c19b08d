//! One core's reactor: drives the protocol over the transport.

mod accounts;
mod agenda;
mod attach;
mod buffer;
mod builder;
mod calls;
mod channels;
mod close;
mod connection;
mod datagram;
mod datagram_groups;
mod datagram_routes;
mod datagram_send;
mod event;
mod fallback;
mod frames;
#[cfg(test)]
mod hostile;
mod ids;
#[cfg(test)]
mod intruder_tests;
mod link;
mod link_repair;
mod long;
mod multicast;
pub(crate) mod node;
mod notices;
mod packet;
mod pipeline;
mod port;
mod publish;
mod reactor;
mod receive;
mod recovery;
mod regions;
mod send;
mod serve;
mod sleeper;
mod spares;
mod spin;
mod stats;
mod strays;
mod streams;
mod subscribe;
mod survey;
mod timers;
mod transfers;
mod wait;

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use core_affinity::CoreId;
use verbline_transport::queue::Sweep;

use self::accounts::Accounts;
use self::agenda::Agenda;
use self::attach::HeldQp;
pub use self::builder::Builder;
use self::connection::{Connection, Connections};
use self::datagram::Datagrams;
pub use self::event::Event;
pub use self::ids::{CallId, ConnectionId, StreamId, SubscriptionId, TopicId};
use self::multicast::Multicast;
use self::node::Node;
use self::packet::InlinePacket;
use self::port::Port;
use self::publish::Topics;
use self::recovery::Recovery;
use self::regions::Batches;
pub use self::regions::{BatchId, Grant};
use self::send::Outlets;
use self::sleeper::{Sleeper, Source};
use self::spares::Spares;
use self::spin::SpinBudget;
use self::transfers::{Lingering, Reads};
pub(crate) use self::wait::Interrupt;
use crate::control::WORKER_DROPPED;
use crate::control::mail::{Hold, Inbox, Mail, PortIndex, Request, Serial};
use crate::inspect::EventKind;
use crate::proto::mux::Ledger;
use crate::settings::{Settings, checked_address};
use crate::wire::control::WorkerIndex;
use crate::wire::packet::Token;
use crate::{ConnectOptions, ConnectionInfo, Error, ErrorKind, NodeId};

/// What long messages may take while they arrive: the longest, and room beside it for three more
/// within these bounds.
fn reassembly_budget(longest: usize) -> usize {
    const LEAST_IN_ALL: usize = 64 << 20;
    const MOST_BESIDE: usize = 256 << 20;
    longest.saturating_add(longest.saturating_mul(3).min(MOST_BESIDE)).max(LEAST_IN_ALL)
}

/// The program's callback.
trait Handler: FnMut(&mut Worker, Event<'_>) {}

impl<F: FnMut(&mut Worker, Event<'_>)> Handler for F {}

/// One core's reactor: a CQ on each device, and the connections that share it.
///
/// One thread at a time owns a worker and [polls](Self::poll) it; it can be moved to another.
/// Only [`wait`](Self::wait) waits for a peer.
///
/// Dropping a worker aborts its connections. To deliver everything first, [`close`](Self::close)
/// them and poll until each is [`Closed`](Event::Closed).
pub struct Worker {
    connections: Connections,
    outlets: Outlets,
    agenda: Agenda,
    settings: Settings,
    inbox: Arc<Inbox<Mail>>,
    /// Advances at each poll and flush.
    turn: u64,
    polls_until_timers: u32,
    last_clock_read: Option<Instant>,
    in_handler: bool,
    spin_budget: SpinBudget,
    sleeper: Sleeper,
    ledger: Ledger,
    topics: Topics,
    multicast: Multicast,
    /// A request's callback panicked. That passes through when the poll is done.
    panic: Option<Box<dyn Any + Send>>,
    /// The payload that the callback has, if it can be kept without a copy.
    lent: Bytes,

    /// For a message written in place that cannot go straight into a packet.
    scratch: Vec<u8>,
    lingering: Lingering,
    tokens: BTreeMap<Serial, Token>,
    qps: BTreeMap<Serial, HeldQp>,
    /// Retired XRC receive QPs, each held until the CQ has been emptied.
    sweeps: Vec<(PortIndex, Sweep, Hold)>,
    recovery: Recovery,
    datagrams: Datagrams,
    batches: Batches,
    accounts: Accounts,
    stray_packets: u64,
    past_retransmissions: u64,

    index: WorkerIndex,
    node: Arc<Node>,
}

impl Worker {
    /// The default settings, to change and then [build](Builder::build).
    pub fn builder() -> Builder {
        Builder::default()
    }

    fn new(node: Arc<Node>, index: WorkerIndex, ports: Vec<Port>) -> Result<Self, Error> {
        let inbox = Inbox::new()?;
        let sleeper = Sleeper::new().and_then(|sleeper| {
            sleeper.watch(inbox.signal.as_fd(), Source::Mail)?;
            for (index, port) in ports.iter().enumerate() {
                if let Some(descriptor) = port.queue.descriptor() {
                    sleeper.watch(descriptor, Source::Port(PortIndex(index)))?;
                }
            }
            Ok(sleeper)
        });
        let sleeper = sleeper.map_err(|error| Error::os("create a worker's epoll set", error))?;
        let suppliers = ports.iter().map(|port| Arc::clone(port.queue.supplier()));
        node.control.lock().add_worker(Arc::clone(&inbox), suppliers);
        let settings = Settings::clone(&node.commons.settings);
        let environment = Arc::clone(&node.commons.environment);
        Ok(Self {
            ledger: Ledger::new(settings.max_calls, reassembly_budget(settings.max_message_len)),
            topics: Topics::new(environment.random()),
            multicast: Multicast::default(),
            panic: None,
            lent: Bytes::new(),
            connections: Connections::default(),
            outlets: Outlets {
                ports,
                spares: Spares::default(),
                environment,
                packing: settings.packing,
                inline_packet: InlinePacket([0; _]),
                reads: Reads::default(),
            },
            agenda: Agenda::default(),
            settings,
            inbox,
            turn: 0,
            polls_until_timers: 1,
            last_clock_read: None,
            in_handler: false,
            spin_budget: SpinBudget::default(),
            sleeper,
            scratch: Vec::new(),
            lingering: Lingering::default(),
            tokens: BTreeMap::new(),
            qps: BTreeMap::new(),
            sweeps: Vec::new(),
            recovery: Recovery::default(),
            datagrams: Datagrams::default(),
            batches: Batches::default(),
            accounts: Accounts::default(),
            stray_packets: 0,
            past_retransmissions: 0,
            index,
            node,
        })
    }

    /// Its place among the workers of [`Builder::build_many`], from 0.
    pub fn index(&self) -> usize {
        self.index.0.into()
    }

    /// What peers see as [`peer_node`](ConnectionInfo::peer_node).
    pub fn node_id(&self) -> NodeId {
        self.node.id
    }

    /// Pins the calling thread, which should be the one that polls this worker, to one core.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the thread may not run there.
    pub fn pin(&mut self, core: usize) -> Result<(), Error> {
        const CORES_IN_A_SET: usize = 1024;
        if core < CORES_IN_A_SET && core_affinity::set_for_current(CoreId { id: core }) {
            return Ok(());
        }
        let allowed = core_affinity::get_core_ids().unwrap_or_default();
        let allowed: Vec<_> = allowed.iter().map(|core| core.id).collect();
        let message =
            format!("cannot pin to core {core}: it is not available; choose from {allowed:?}");
        Err(Error::new(ErrorKind::InvalidInput, message))
    }

    /// Accepts connections at `address` until the worker is dropped, and returns the address that
    /// was bound. Workers of one node that listen at the same address take connections in turn.
    ///
    /// A host name is looked up on the calling thread.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the address is malformed, unknown, taken or not
    /// this host's, or is off loopback and the node has neither a [key](Builder::key) nor [opted
    /// out](Builder::no_auth).
    pub fn listen(&mut self, address: impl fmt::Display) -> Result<SocketAddr, Error> {
        self.node.listen(self.index, address)
    }

    /// Starts a connection to `host:port`, on RC unless `VERBLINE_QP` says otherwise, and returns at
    /// once. It ends in [`Event::Connected`], or in [`Event::Closed`] with the reason. Messages may
    /// be sent before.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the address is malformed, and
    /// [`Exhausted`](ErrorKind::Exhausted) if the worker has its [limit](Builder::max_connections).
    /// No event follows.
    pub fn connect(&mut self, address: impl fmt::Display) -> Result<ConnectionId, Error> {
        self.connect_with(address, ConnectOptions::new())
    }

    /// Like [`connect`](Self::connect), with a choice of QP kind, remote worker and name.
    ///
    /// # Errors
    ///
    /// As for [`connect`](Self::connect).
    pub fn connect_with(
        &mut self,
        address: impl fmt::Display,
        options: ConnectOptions,
    ) -> Result<ConnectionId, Error> {
        let address = checked_address(address)?;
        let serial = self.node.commons.serials.next();
        let connection = self.add_connection(serial)?;
        (connection.dialling, connection.known) = (Some(address.clone()), true);
        let token = connection.token;
        self.request(Request::Connect { serial, worker: self.index, token, address, options });
        Ok(ConnectionId(token))
    }

    /// What a connection uses. `None` until it is set up, and from its `Closed` event on.
    pub fn info(&self, connection: ConnectionId) -> Option<&ConnectionInfo> {
        self.connections.get(connection.0)?.info.as_deref()
    }

    fn request(&self, request: Request) {
        self.node.commons.requests.post(request);
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut worker = f.debug_struct("Worker");
        worker.field("index", &self.index()).field("connections", &self.connections.len());
        worker.finish_non_exhaustive()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let is_inherited = self.node.process != std::process::id();
        for connection in self.connections.iter().filter(|_| !is_inherited) {
            self.note(connection, EventKind::Closed, &WORKER_DROPPED);
        }
        let mut ports = std::mem::take(&mut self.outlets.ports);
        if is_inherited {
            // In a forked child these are the parent's, and destroying them would cut it off.
            let queues =
                (ports, std::mem::take(&mut self.connections), std::mem::take(&mut self.qps));
            let shared = (std::mem::take(&mut self.sweeps), self.inbox.clone(), self.node.clone());
            std::mem::forget(std::mem::take(&mut self.datagrams));
            let transfers = (
                std::mem::take(&mut self.lingering),
                std::mem::take(&mut self.outlets.reads),
                std::mem::take(&mut self.ledger.landings),
            );
            return std::mem::forget((queues, shared, transfers));
        }
        self.release_datagrams();
        for link in self.connections.iter_mut().filter_map(|connection| connection.link.as_mut()) {
            link.discard_open_packet(&mut ports[link.port.0].queue);
        }
        for connection in self.connections.iter().filter(|connection| !connection.is_ending()) {
            self.request(connection.farewell(WORKER_DROPPED));
        }
        // A queue that outlives its worker must stop acknowledging what nobody will read.
        let now = self.outlets.environment.now();
        self.bequeath_exposures(now);
        for port in &mut ports {
            port.serials.keys().for_each(|&qp| port.queue.drain(qp, now));
            port.queue.expire(now);
        }
        self.node
            .control
            .lock()
            .remove_worker(self.index, ports.into_iter().map(|port| port.queue));
    }
}
