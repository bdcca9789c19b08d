//! The handle to another node.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::command::{Answer, Command, Commands, Job, Ticket, Work};
use super::pipe::Pipe;
use super::shared::Handle;
use super::{Node, Operation};
use crate::wire::control::Escaped;
use crate::{ConnectOptions, ConnectionInfo, Error, QpKind};

/// The way to one peer: a connection, or the means to make one again and again.
pub(super) struct Route {
    pub id: Ticket,
    pub commands: Arc<Commands>,
    /// `None` if the peer dialled.
    pub dial: Option<(String, ConnectOptions)>,
    /// Of its latest connection.
    pub info: Mutex<Option<ConnectionInfo>>,
    pub connected: AtomicBool,
    pub calls: AtomicUsize,
    /// Its connection has carried a reply, which shows that dialling it again is no waste.
    pub answered: AtomicBool,
    /// The back-off that it had reached when nothing waited for it any more, and when that was.
    pub rested: Mutex<Option<(Duration, Instant)>>,
    /// What carries its one-way messages.
    pub outbox: Mutex<Option<Arc<Pipe>>>,
    /// Where its tower services reserve their calls.
    #[cfg(feature = "tower")]
    pub gate: std::sync::OnceLock<Arc<super::gate::Gate>>,
}

impl Route {
    pub fn new(commands: &Arc<Commands>, dial: Option<(String, ConnectOptions)>) -> Arc<Self> {
        let (info, connected, calls, answered, rested, outbox) = Default::default();
        let (id, commands) = (commands.ticket(), Arc::clone(commands));
        Arc::new(Self {
            id,
            commands,
            dial,
            info,
            connected,
            calls,
            answered,
            rested,
            outbox,
            #[cfg(feature = "tower")]
            gate: Default::default(),
        })
    }
}

/// An address, with the QP kind, the worker and the name that are wanted there.
type Target = (String, QpKind, Option<usize>, Option<String>);

/// The routes that a node has dialled. Each lasts while it has a handle or a connection.
#[derive(Default)]
pub(super) struct Routes {
    by_target: BTreeMap<Target, Weak<Route>>,
    made: usize,
    purge_at: usize,
}

impl Routes {
    pub fn outboxes(&self) -> Vec<Arc<Pipe>> {
        let routes = self.by_target.values().filter_map(Weak::upgrade);
        routes.filter_map(|route| route.outbox.lock().clone()).collect()
    }
}

/// Another node, for calls, streams, messages and subscriptions. Clones share one connection.
///
/// One from [`Node::peer`] dials when it is first used, and again whenever it is needed after its
/// connection has ended, at intervals that grow from 5 ms to
/// [1 s](crate::Builder::max_redial_interval). What is started meanwhile waits for the next dial
/// and fails with it. Nothing that has been sent is ever sent again.
///
/// One that comes with a request or a message from a peer that dialled is that connection alone.
#[derive(Clone)]
pub struct Peer {
    pub(super) node: Handle,
    pub(super) route: Arc<Route>,
}

impl Node {
    /// The peer at `host:port`. There is no I/O yet, so even a malformed address fails only when
    /// it is used. The same address always leads to the same connection.
    pub fn peer(&self, address: impl fmt::Display) -> Peer {
        self.peer_with(address, ConnectOptions::new())
    }

    /// Like [`peer`](Self::peer), with a choice of QP kind, remote worker and name. Each choice has
    /// a connection of its own.
    pub fn peer_with(&self, address: impl fmt::Display, options: ConnectOptions) -> Peer {
        let qp = options.qp.unwrap_or(self.0.qp);
        let options = options.qp(qp);
        let target = (address.to_string(), qp, options.worker, options.peer_name.clone());
        let mut routes = self.0.routes.lock();
        let route = routes.by_target.get(&target).and_then(Weak::upgrade).unwrap_or_else(|| {
            if routes.by_target.len() >= routes.purge_at {
                routes.by_target.retain(|_, route| route.strong_count() > 0);
                routes.purge_at = 2 * routes.by_target.len() + 1;
            }
            let commands = &self.0.commands[routes.made % self.0.commands.len()];
            let route = Route::new(commands, Some((target.0.clone(), options)));
            routes.by_target.insert(target, Arc::downgrade(&route));
            routes.made += 1;
            route
        });
        Peer { node: self.0.clone(), route }
    }
}

impl Peer {
    /// Who the peer is and what its latest connection uses. `None` until it has had one.
    pub fn info(&self) -> Option<ConnectionInfo> {
        self.route.info.lock().clone()
    }

    /// Whether it has a connection now.
    pub fn is_connected(&self) -> bool {
        self.route.connected.load(Ordering::Acquire)
    }

    /// Dials now unless it is connected, rather than at the first use. A dial that has begun goes
    /// on if this is dropped.
    ///
    /// # Errors
    ///
    /// Why the dial failed: usually [`Unreachable`](crate::ErrorKind::Unreachable),
    /// [`TimedOut`](crate::ErrorKind::TimedOut), [`Refused`](crate::ErrorKind::Refused) or
    /// [`Unauthenticated`](crate::ErrorKind::Unauthenticated), or
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a malformed address.
    pub fn connect(&self) -> Operation<impl Future<Output = Result<(), Error>> + Send + '_> {
        Operation::new(&self.node, async {
            let answer = Answer::default();
            let work = Work::Connect(Arc::clone(&answer));
            self.start(self.route.commands.ticket(), None, false, work);
            answer.until(Option::take).await
        })
    }

    /// [Closes](crate::Worker::close) its connection cleanly, if it has one. The next use, or a
    /// subscription that is still held, dials again.
    pub fn disconnect(&self) {
        self.route.commands.push(Command::Disconnect(self.route.id));
    }

    pub(super) fn start(
        &self,
        ticket: Ticket,
        timeout: Option<Duration>,
        patient: bool,
        work: Work,
    ) {
        if let Err(error) = self.node.check_running() {
            return work.fail(error);
        }
        let job = Job { ticket, route: Arc::clone(&self.route), timeout, patient, work };
        self.route.commands.request(Command::Start(job));
    }
}

/// Peers are equal if they share their connection.
impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.route, &other.route)
    }
}

impl Eq for Peer {}

impl std::hash::Hash for Peer {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.route).hash(state);
    }
}

/// Its name if it has given one, and its address. What the peer chose is escaped.
impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let info = self.info();
        if let Some(name) = info.as_ref().and_then(|info| info.peer_name.as_ref()) {
            write!(f, "{} at ", Escaped(name))?;
        }
        match (&self.route.dial, info) {
            (Some((address, _)), _) => f.write_str(address),
            (None, Some(ConnectionInfo { peer_listening: Some(address), .. })) => {
                write!(f, "{}", Escaped(&address))
            }
            (None, info) => info.map_or(Ok(()), |info| info.peer_address.fmt(f)),
        }
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({self})")
    }
}
