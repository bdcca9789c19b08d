//! The choices that a program makes about a node.

mod text;
mod variables;

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use verbline_transport::soft::tcp;
use verbline_transport::verbs;

pub(crate) use self::variables::Variable;
use crate::admission::Hook;
use crate::wire::name::Name;
use crate::{ConnectOptions, Error, ErrorKind, QpKind, SharedKey, Transport};

/// How [`Worker::wait`](crate::Worker::wait) waits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PollMode {
    /// Spins for up to 50 µs, less if spinning has not been paying off, and then sleeps.
    #[default]
    Adaptive,
    /// Spins. Give the worker a core of its own, with [`Worker::pin`](crate::Worker::pin).
    Busy,
    /// Sleeps whenever there is nothing to do.
    Event,
}

impl fmt::Display for PollMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Adaptive => "adaptive",
            Self::Busy => "busy",
            Self::Event => "event",
        })
    }
}

/// A node's settings. [`Builder`](crate::Builder) documents each.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// Those to read in place of the process's.
    pub variables: Option<Vec<Variable>>,
    pub transport: Option<Transport>,
    /// The operator's choice, for connections that are made without options.
    pub qp: Option<QpKind>,
    pub verbs: verbs::Options,
    pub tcp: tcp::Options,
    pub poll_mode: PollMode,
    pub key: Option<SharedKey>,
    pub no_auth: bool,
    pub admit: Option<Hook>,
    pub inspect: bool,
    pub packing: bool,
    pub max_message_len: usize,
    pub send_backlog: usize,
    pub stream_window: usize,
    pub max_peers: usize,
    pub max_connections: usize,
    pub max_connections_per_peer: Option<usize>,
    pub max_calls: usize,
    pub call_timeout: Duration,
    pub name: Option<String>,
    pub advertised: Option<String>,
    pub connect_timeout: Duration,
    pub peer_timeout: Duration,
    pub stall_timeout: Duration,
    pub idle_after: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            variables: None,
            transport: None,
            qp: None,
            verbs: verbs::Options::default(),
            tcp: tcp::Options::default(),
            poll_mode: PollMode::default(),
            key: None,
            no_auth: false,
            admit: None,
            inspect: false,
            packing: true,
            max_message_len: 1 << 30,
            send_backlog: 256 << 10,
            stream_window: 256 << 10,
            max_peers: 16_384,
            max_connections: 16_384,
            max_connections_per_peer: None,
            max_calls: 16_384,
            call_timeout: Duration::from_secs(30),
            name: None,
            advertised: None,
            connect_timeout: Duration::from_secs(10),
            peer_timeout: Duration::from_secs(5),
            stall_timeout: Duration::from_secs(60),
            idle_after: Duration::from_millis(100),
        }
    }
}

impl Settings {
    pub const MAX_CONNECTIONS: usize = 1 << 20;
    const MAX_MESSAGE_LEN: usize = u32::MAX as usize;
    const MAX_CALLS: usize = u32::MAX as usize;
    const MAX_WINDOW: usize = 1 << 30;
    pub const LEAST_WINDOW: usize = 2;
    pub const MAX_WORKERS: usize = 250;
    const SHORTEST_WAIT: Duration = Duration::from_millis(1);
    /// As good as for ever, yet safe to add to any instant.
    pub const LONGEST_WAIT: Duration = Duration::from_secs(10 * 365 * 86_400);

    pub fn qp_for(&self, options: &ConnectOptions) -> QpKind {
        options.qp.or(self.qp).unwrap_or_default()
    }

    pub fn validated(mut self, workers: usize) -> Result<Self, Error> {
        let invalid = |message| Err(Error::new(ErrorKind::InvalidInput, message));
        for (name, value, most) in [
            ("the number of workers", workers, Self::MAX_WORKERS),
            ("`max_message_len`", self.max_message_len, Self::MAX_MESSAGE_LEN),
            ("`max_connections`", self.max_connections, Self::MAX_CONNECTIONS),
            ("`max_connections_per_peer`", self.connections_per_peer(), Self::MAX_CONNECTIONS),
            ("`max_peers`", self.max_peers, Self::MAX_CONNECTIONS),
            ("`max_calls`", self.max_calls, Self::MAX_CALLS),
            ("`stream_window`", self.stream_window, Self::MAX_WINDOW),
        ] {
            if !(1..=most).contains(&value) {
                return invalid(format!("{name} is {value}; it must be from 1 to {most}"));
            }
        }
        for (name, wait) in [
            ("connect_timeout", &mut self.connect_timeout),
            ("peer_timeout", &mut self.peer_timeout),
            ("stall_timeout", &mut self.stall_timeout),
            ("idle_after", &mut self.idle_after),
        ] {
            if *wait < Self::SHORTEST_WAIT {
                return invalid(format!("`{name}` is {wait:?}; it must be at least 1 ms"));
            }
            *wait = Self::LONGEST_WAIT.min(*wait);
        }
        // Half of it must be worth a credit.
        self.stream_window = self.stream_window.max(Self::LEAST_WINDOW);
        if let Some(name) = &self.name {
            Name::check(name).map_err(|why| Error::bad_name("name for a node", name, why))?;
        }
        if let Some(address) = &self.advertised {
            Name::check(address).map_err(|why| Error::bad_name("address", address, why))?;
            checked_address(address)?;
        }
        if let Some(only) = self.transport.filter(|&only| only != Transport::Rdma)
            && self.names_rdma_hardware()
        {
            return invalid(format!(
                "an RDMA device, port or GID index is named, but the transport is {only}; leave out one or the other"
            ));
        }
        Ok(self)
    }

    pub fn connections_per_peer(&self) -> usize {
        self.max_connections_per_peer.unwrap_or(self.max_connections - self.max_connections / 4)
    }

    pub fn names_rdma_hardware(&self) -> bool {
        let verbs::Options { device, port, gid_index } = &self.verbs;
        device.is_some() || port.is_some() || gid_index.is_some()
    }
}

pub(crate) fn checked_address(address: impl fmt::Display) -> Result<String, Error> {
    let address = address.to_string();
    let named = address.rsplit_once(':').is_some_and(|(host, port)| {
        let plain = |c: char| !(c == ':' || c.is_whitespace() || c.is_control());
        !host.is_empty() && host.chars().all(plain) && port.parse::<u16>().is_ok()
    });
    if named || address.parse::<SocketAddr>().is_ok() {
        return Ok(address);
    }
    let message = format!("{address:?} is not an address; write host:port, or [::1]:port for IPv6");
    Err(Error::new(ErrorKind::InvalidInput, message))
}
