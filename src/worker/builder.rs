//! Settings, and starting a node with them.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

use super::Worker;
use super::node::Parts;
use crate::admission::Hook;
use crate::control::ports::open_device;
use crate::control::thread::ControlThread;
use crate::environment::System;
use crate::settings::{Settings, Variable};
use crate::{Applicant, Error, PollMode, SharedKey, Transport};

/// Settings for a node: its workers, and the one sleeping thread that sets up their connections.
///
/// [`Worker::builder`] gives one that [builds](Self::build) workers. `T` is only there to tell it
/// from a [`NodeBuilder`](crate::NodeBuilder), which has these settings too.
///
/// Any timeout may be [`Duration::MAX`], to turn it off.
///
/// When the node starts, an operator's [`VERBLINE_*` variables](Self::environment) override what
/// was set here, and then all settings are checked together.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder<T = ()> {
    pub(crate) settings: Settings,
    pub(crate) threads: T,
}

impl<T> Builder<T> {
    /// Reads the `VERBLINE_*` variables from these names and values, in place of the process's
    /// environment. With none, the program's settings stand.
    ///
    /// A variable beats the method that it stands for, in whichever order they are called, but it
    /// can neither replace nor lift a [key](Self::key). A bad value or a likely misspelt name stops
    /// the node from starting. A simulated node reads no variables.
    ///
    /// ```
    /// use verbline::{PollMode, Worker};
    ///
    /// let builder = Worker::builder().poll_mode(PollMode::Busy);
    /// let worker = builder.clone().environment([("VERBLINE_POLL", "event")]).build()?;
    /// assert_eq!(worker.poll_mode(), PollMode::Event);
    ///
    /// let all_but_one = std::env::vars_os().filter(|(name, _)| name != "VERBLINE_POLL");
    /// assert_eq!(builder.environment(all_but_one).build()?.poll_mode(), PollMode::Busy);
    /// # Ok::<(), verbline::Error>(())
    /// ```
    pub fn environment(
        mut self,
        variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Self {
        self.settings.variables = Some(Variable::among(variables));
        self
    }

    /// What peers see as [`peer_name`](crate::ConnectionInfo::peer_name): up to 200 bytes.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = Some(name.into());
        self
    }

    /// The `host:port` that peers see as [`peer_listening`](crate::ConnectionInfo::peer_listening),
    /// where the one that is bound would not reach this node.
    pub fn advertise(mut self, address: impl std::fmt::Display) -> Self {
        self.settings.advertised = Some(address.to_string());
        self
    }

    /// Uses this transport or fails. By default each connection takes the best one that reaches
    /// its peer: shared memory, then RDMA, then TCP.
    pub fn transport(mut self, transport: Transport) -> Self {
        self.settings.transport = Some(transport);
        self
    }

    /// How [`Worker::wait`] waits. The default is [`PollMode::Adaptive`].
    pub fn poll_mode(mut self, mode: PollMode) -> Self {
        self.settings.poll_mode = mode;
        self
    }

    /// The RDMA device, such as `mlx5_0`. The default is the first with an active port.
    pub fn device(mut self, name: impl Into<String>) -> Self {
        self.settings.verbs.device = Some(name.into());
        self
    }

    /// The RDMA device's port, from 1. The default is the first active one.
    pub fn device_port(mut self, port: u8) -> Self {
        self.settings.verbs.port = Some(port);
        self
    }

    /// The entry in the port's GID table. By default it is chosen by address and type.
    pub fn gid_index(mut self, index: u8) -> Self {
        self.settings.verbs.gid_index = Some(index);
        self
    }

    /// The port that the TCP transport's data arrives at, for a firewall to let through. UD uses the
    /// UDP port of that number plus the worker's index. The default, 0, leaves it to the kernel.
    pub fn data_port(mut self, port: u16) -> Self {
        self.settings.tcp.port = port.try_into().ok();
        self
    }

    /// Talks only to peers that hold this key, whichever side connects.
    pub fn key(mut self, key: SharedKey) -> Self {
        self.settings.key = Some(key);
        self
    }

    /// Allows listening off loopback without a key, so that anyone who can reach the address can
    /// connect. A key, if one is set, is still required. Without a key it also allows
    /// [raw datagrams](Worker::bind_datagrams) on RDMA.
    pub fn no_auth(mut self) -> Self {
        self.settings.no_auth = true;
        self
    }

    /// Lets `hook` accept or refuse each peer that wants to connect to this node, after the key has
    /// been checked. The peer fails as [`Refused`](crate::ErrorKind::Refused), and is told the
    /// first 400 characters of the reason. A panic refuses too.
    ///
    /// It is asked whenever a peer dials, and before a peer that this node dialled may connect
    /// back. It is not asked for each connection, nor about this node's own dials.
    ///
    /// It runs on the control thread, so it must be quick and must not use or drop this node.
    /// Messages flow while it runs, but set-ups and heartbeats wait: if it takes most of a peer's
    /// [timeout](Self::peer_timeout), that peer gives this node up.
    ///
    /// ```
    /// let builder = verbline::Node::builder().admit(|peer| match peer.name.as_deref() {
    ///     Some("billing" | "audit") => Ok(()),
    ///     _ => Err("only billing and audit may connect".into()),
    /// });
    /// ```
    pub fn admit(
        mut self,
        hook: impl Fn(&Applicant) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.settings.admit = Some(Hook(Arc::new(hook)));
        self
    }

    /// Opens a read-only local socket, for the same user only, through which `verbline res` and
    /// `watch --pid` see this node. The default is off.
    pub fn inspect(mut self, on: bool) -> Self {
        self.settings.inspect = on;
        self
    }

    /// Whether messages sent between two polls may share a packet. The default is on.
    pub fn packing(mut self, on: bool) -> Self {
        self.settings.packing = on;
        self
    }

    /// The longest message, sent or received. The default is 1 GiB.
    pub fn max_message_len(mut self, bytes: usize) -> Self {
        self.settings.max_message_len = bytes;
        self
    }

    /// How much may wait on one connection, stream or subscriber for the peer to take it. An empty
    /// backlog takes one message of any length. The default is 256 KiB.
    pub fn send_backlog(mut self, bytes: usize) -> Self {
        self.settings.send_backlog = bytes;
        self
    }

    /// How much a peer may send on one stream or subscription ahead of the program's reading. An
    /// empty window takes one message of any length. The default is 256 KiB.
    pub fn stream_window(mut self, bytes: usize) -> Self {
        self.settings.stream_window = bytes;
        self
    }

    /// The most calls, streams and subscriptions that peers may have open on each worker. More
    /// are refused as [`Overloaded`](crate::ErrorKind::Overloaded). The default is 16,384.
    pub fn max_calls(mut self, count: usize) -> Self {
        self.settings.max_calls = count;
        self
    }

    /// The timeout of a call, or of a subscription's confirmation, that is given none of its own.
    /// The default is 30 s.
    pub fn call_timeout(mut self, timeout: Duration) -> Self {
        self.settings.call_timeout = timeout;
        self
    }

    /// The most connections on each worker. The default is 16,384.
    pub fn max_connections(mut self, count: usize) -> Self {
        self.settings.max_connections = count;
        self
    }

    /// The most connections that one peer node may make to each worker. The default is three
    /// quarters of [`max_connections`](Self::max_connections), rounded up.
    pub fn max_connections_per_peer(mut self, count: usize) -> Self {
        self.settings.max_connections_per_peer = Some(count);
        self
    }

    /// The most peer nodes that may have dialled this one. Each counts until it ends or falls
    /// silent, with or without connections. The default is 16,384.
    pub fn max_peers(mut self, count: usize) -> Self {
        self.settings.max_peers = count;
        self
    }

    /// How long the handshake may take, and then the proof of the data path. The default is 10 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.connect_timeout = timeout;
        self
    }

    /// How long a peer node may go without a heartbeat before it counts as
    /// [silent](crate::ErrorKind::PeerSilent). Heartbeats do not depend on polling, and time for
    /// which this process stood still is not counted. The default is 5 s.
    pub fn peer_timeout(mut self, timeout: Duration) -> Self {
        self.settings.peer_timeout = timeout;
        self
    }

    /// How long a live peer may take nothing that waits for it, or leave a message or a close
    /// unfinished, before that connection, stream or subscription is ended. The default is 60 s.
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.settings.stall_timeout = timeout;
        self
    }

    /// How long a connection must be quiet to give back its spare credits and buffers. Stalls are
    /// looked for at the same interval. The default is 100 ms.
    pub fn idle_after(mut self, quiet: Duration) -> Self {
        self.settings.idle_after = quiet;
        self
    }
}

impl Builder {
    /// Starts a node of one worker.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a bad setting or variable,
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if a transport or device that was named
    /// cannot be used, and [`Exhausted`](crate::ErrorKind::Exhausted) if memory, descriptors or
    /// threads run out.
    pub fn build(self) -> Result<Worker, Error> {
        Ok(self.build_many(1)?.remove(0))
    }

    /// Starts a node of up to 250 workers, one for each thread that will poll. They share its
    /// devices, its memory budget and its sessions. The node ends with its last worker.
    ///
    /// # Errors
    ///
    /// As for [`build`](Self::build).
    pub fn build_many(self, count: usize) -> Result<Vec<Worker>, Error> {
        let parts = Parts::open(self.settings.overridden()?, count, Arc::new(System), open_device)?;
        parts.into_workers(|commons, ports| {
            ControlThread::start(commons, ports).map(|(control, thread)| (control, Some(thread)))
        })
    }
}

impl Worker {
    /// How it waits: as its builder said, unless `VERBLINE_POLL` overrode that.
    pub fn poll_mode(&self) -> PollMode {
        self.settings.poll_mode
    }

    /// Whether it [packs](Builder::packing): as its builder said, unless `VERBLINE_PACKING`
    /// overrode that.
    pub fn packing(&self) -> bool {
        self.settings.packing
    }
}
