//! What workers and the control plane tell each other.
//!
//! Neither waits for the other. The mail is bounded because nearly all of it concerns one step in
//! the life of one connection, and a connection counts against its worker's limit until the
//! worker has answered for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use verbline_transport::device::{Address, AsyncEvent, EventContext, QpNumber, QueuePair};
use verbline_transport::queue::{Ah, Destination, Qp, Queue, Srq};
use verbline_transport::{Mailbox, Signal};

use super::Lease;
use super::datagram::Lookup;
use super::inspection::asking::Asker;
use super::survey::{Question, Report};
use crate::wire::control::{Farewell, WorkerIndex};
use crate::wire::packet::Token;
use crate::wire::region::GrantId;
use crate::{ConnectOptions, ConnectionInfo, Error};

/// Names a connection or a QP within its node, and is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Serial(pub u64);

#[derive(Debug, Default)]
pub(crate) struct Serials(AtomicU64);

impl Serials {
    pub fn next(&self) -> Serial {
        Serial(1 + self.0.fetch_add(1, Ordering::Relaxed))
    }
}

/// Which of a node's open devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PortIndex(pub usize);

/// Whom an async event concerns. It travels in the object's event context.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner {
    /// `None` for an XRC receive QP.
    pub worker: Option<WorkerIndex>,
    /// `None` for a CQ or an SRQ.
    pub qp: Option<Serial>,
}

impl Owner {
    const WORKER_SHIFT: u32 = 48;

    pub fn context(self) -> EventContext {
        let worker = self.worker.map_or(0, |worker| u64::from(worker.0) + 1);
        EventContext(worker << Self::WORKER_SHIFT | self.qp.map_or(0, |serial| serial.0))
    }

    pub fn of(EventContext(bits): EventContext) -> Self {
        let worker = ((bits >> Self::WORKER_SHIFT) as u16).checked_sub(1).map(WorkerIndex);
        let serial = bits % (1 << Self::WORKER_SHIFT);
        Self { worker, qp: (serial != 0).then_some(Serial(serial)) }
    }
}

/// A mailbox whose reader may be asleep.
pub(crate) struct Inbox<T> {
    pub mailbox: Mailbox<T>,
    pub signal: Arc<Signal>,
}

impl<T> Inbox<T> {
    pub fn new() -> Result<Arc<Self>, Error> {
        let signal = Signal::new().map_err(|error| Error::os("create an eventfd", error))?;
        Ok(Arc::new(Self { mailbox: Mailbox::default(), signal: Arc::new(signal) }))
    }

    pub fn post(&self, item: T) {
        self.mailbox.push(item);
        self.signal.raise();
    }
}

/// From a worker.
pub(crate) enum Request {
    Connect {
        serial: Serial,
        worker: WorkerIndex,
        token: Token,
        address: String,
        options: ConnectOptions,
    },
    /// The worker has taken a connection that a peer asked for.
    Attached { serial: Serial, token: Token },
    /// The peer's close has arrived, after all its messages.
    SawClose { serial: Serial },
    /// The connection has failed: tell the peer.
    Disconnect { serial: Serial, farewell: Farewell },
    /// The worker has taken a connection off its transport, and renamed it for another try.
    FallBack { old: Serial, new: Serial, why: Error },
    /// The worker has forgotten the connection.
    Detached { serial: Serial },
    /// A shared QP has failed, and must not be given to new connections.
    QpFailed { qp: Serial },
    /// The worker's queue has broken down, and it is ending the connections there.
    QueueFailed { worker: WorkerIndex, port: PortIndex, why: Error },
    /// They have ended: destroy this, and make another.
    Rebuild { worker: WorkerIndex, port: PortIndex, remains: Box<Queue> },
    /// Every worker has read what this retired XRC receive QP had taken.
    StopXrcReceiver { port: PortIndex, qp: Arc<dyn QueuePair> },
    /// Raw datagrams wait for an address handle.
    Resolve(Lookup),
    /// Raw datagrams no longer use the UD QP.
    Release(Lease),
    /// From any thread: ask the workers how they are doing.
    Survey(Asker),
    /// The answer to [`Mail::Survey`].
    Report { worker: WorkerIndex, question: Question, report: Box<Report> },
    /// Destroying a QP can take milliseconds, so workers hand their last reference over.
    Dispose(Box<dyn Send>),
    /// For what must outlive its worker until then.
    DisposeAt(std::time::Instant, Box<dyn Send>),
}

/// Keeps something as it is until the last copy is dropped.
pub(crate) type Hold = Arc<dyn Send + Sync>;

/// To a worker.
pub(crate) enum Mail {
    Attach(Box<Attachment>),
    /// From the program: it has taken back a grant's memory.
    Revoked {
        token: Token,
        grant: GrantId,
    },
    /// Both sides have seen the other's close.
    Closed {
        serial: Serial,
    },
    /// The peer or the control plane has ended a connection. A peer says how much it delivered.
    Disconnected {
        serial: Serial,
        error: Error,
        delivered: Option<u64>,
    },
    /// The peer found the connection's transport not to work. `Disconnected` follows.
    PathFailed {
        serial: Serial,
        error: Error,
    },
    /// Drain this shared QP: it has no users left, or is of no use to them.
    Retire {
        qp: Serial,
        handle: Arc<Qp>,
        cause: String,
    },
    /// The answer to [`Request::Rebuild`], with the device's name.
    Rebuilt {
        port: PortIndex,
        name: String,
        queue: Box<Queue>,
    },
    /// That answer will be late.
    RebuildFailed {
        port: PortIndex,
        error: Error,
    },
    /// A better transport than this dialled connection's now reaches its peer.
    Outranked {
        serial: Serial,
    },
    /// Dispose of this hold on an XRC receive QP once all that has arrived has been handled.
    Sweep {
        port: PortIndex,
        hold: Hold,
    },
    /// The answer to [`Request::Resolve`]: no handle if the port cannot be reached.
    Resolved {
        lookup: Lookup,
        handle: Option<Arc<Ah>>,
    },
    Survey(Question),
    Device {
        port: PortIndex,
        event: AsyncEvent,
    },
}

/// All that a worker needs to run a connection.
pub(crate) struct Attachment {
    pub serial: Serial,
    /// Whether the worker asked for it.
    pub dialled: bool,
    /// Whether another transport is to be tried if this one brings no packet.
    pub has_fallback: bool,
    pub port: PortIndex,
    pub srq: Arc<Srq>,
    pub qp_serial: Serial,
    pub qp: Arc<Qp>,
    pub destination: Destination,
    pub origin: Origin,
    pub peer_token: Token,
    pub max_packet_len: usize,
    pub peer_window: usize,
    /// On UD, our first sequence number and the peer's.
    pub sequences: Option<(u32, u32)>,
    pub info: ConnectionInfo,
}

/// Where a connection's packets must come from. A token alone does not let a packet in.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Origin {
    /// RC and XRC: through this local QP.
    Through(QpNumber),
    /// UD: from this QP on that port.
    From(Address, QpNumber),
}
