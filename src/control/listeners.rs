//! The addresses that a node listens on, and which workers take their connections.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use super::Control;
use super::network::{Ends, SocketId};
use crate::wire::control::{Introduction, ListenerKey, Message, WorkerIndex};
use crate::wire::name::Name;
use crate::{Error, ErrorKind};

const ACCEPTS_PER_STEP: usize = 64;
const RETRY_ACCEPT_AFTER: Duration = Duration::from_millis(100);

pub(super) struct Listener {
    pub address: SocketAddr,
    pub key: ListenerKey,
    /// The first is next in turn.
    workers: Vec<WorkerIndex>,
    /// The last accept failed for want of a resource, and no new edge will announce that.
    pub starved: bool,
}

impl Control {
    pub fn listen(
        &mut self,
        worker: WorkerIndex,
        address: SocketAddr,
    ) -> Result<SocketAddr, Error> {
        let guarded = self.settings.key.is_some() || self.settings.no_auth;
        if !guarded && !address.ip().to_canonical().is_loopback() {
            let message = format!(
                "cannot listen on {address}: anyone who can reach it could connect; \
                 set a shared key, or opt out with no-auth"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        if let Some(listener) = self.listeners.values_mut().find(|each| each.address == address) {
            if !listener.workers.contains(&worker) {
                listener.workers.push(worker);
            }
            return Ok(address);
        }
        let id = self.new_socket_id();
        let address = self.network.listen(id, address).map_err(|error| {
            let remedy = match error.kind() {
                io::ErrorKind::AddrInUse => "choose another port, or 0 for any",
                io::ErrorKind::AddrNotAvailable => "use an address of this host",
                io::ErrorKind::PermissionDenied => "use a port above 1023",
                _ => return Error::os(format!("listen on {address}"), error),
            };
            Error::new(
                ErrorKind::InvalidInput,
                format!("cannot listen on {address}: {error}; {remedy}"),
            )
        })?;
        tracing::info!(%address, "listening");
        let key = ListenerKey(self.environment.random());
        self.listeners.insert(id, Listener { address, key, workers: vec![worker], starved: false });
        if self.listeners.len() == 1 {
            self.sessions
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|id| self.introduce(id));
        }
        Ok(address)
    }

    /// Tells the peer of an established session this node's name and address.
    pub(super) fn introduce(&mut self, id: SocketId) {
        if let Some((_, ends)) = self.sessions.get(&id).and_then(|session| session.peer()) {
            self.tell(id, &Message::Introduce(self.introduction(ends)));
        }
    }

    pub(super) fn introduction(&self, ends: Ends) -> Introduction {
        let listening = self.listeners.values().next().map(|Listener { address, .. }| {
            let reached = SocketAddr::new(ends.local.ip().to_canonical(), address.port());
            if address.ip().is_unspecified() { reached } else { *address }.to_string()
        });
        let valid = |text: Option<&String>| Name::new(text?).ok();
        let name = valid(self.settings.name.as_ref());
        let address = valid(self.settings.advertised.as_ref().or(listening.as_ref()));
        Introduction { name, address }
    }

    pub fn stop_listening(&mut self, worker: WorkerIndex) {
        self.listeners.retain(|&id, listener| {
            listener.workers.retain(|&other| other != worker);
            if listener.workers.is_empty() {
                self.network.close(id);
            }
            !listener.workers.is_empty()
        });
    }

    pub(super) fn accept_sessions(&mut self, id: SocketId) {
        for _ in 0..ACCEPTS_PER_STEP {
            let socket = self.new_socket_id();
            let Some(listener) = self.listeners.get_mut(&id) else { return };
            listener.starved = false;
            let key = listener.key;
            match self.network.accept(id, socket) {
                Ok(ends) => self.begin_handshake(socket, ends, key),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    listener.starved = true;
                    let address = listener.address;
                    if self.may_warn() {
                        tracing::warn!(%address, %error, "cannot accept a session");
                    }
                    return self.check_within(RETRY_ACCEPT_AFTER);
                }
            }
        }
        self.ready.insert(id);
    }

    /// The worker that takes a connection, or why none does.
    pub(super) fn assign_worker(
        &mut self,
        session: SocketId,
        key: ListenerKey,
        named: Option<WorkerIndex>,
    ) -> Result<WorkerIndex, String> {
        let listener = self.listeners.values_mut().find(|listener| listener.key == key);
        let listener = listener.ok_or("it no longer listens at that address")?;
        let worker = named.unwrap_or_else(|| {
            listener.workers.rotate_left(1);
            listener.workers[listener.workers.len() - 1]
        });
        let (limit, share) = (self.settings.max_connections, self.settings.connections_per_peer());
        let taken = self.sessions.get(&session).and_then(|session| session.accepted.get(&worker));
        match self.workers.get(usize::from(worker.0)) {
            None => Err(format!("it has no worker {}, only {}", worker.0, self.workers.len())),
            Some(link) if link.stopped => Err(format!("its worker {} has stopped", worker.0)),
            Some(link) if link.connections >= limit => Err(too_many_connections(limit)),
            Some(_) if taken.is_some_and(|&taken| taken >= share) => Err(format!(
                "the worker has its limit of {share} connections from one peer; raise `max_connections_per_peer`"
            )),
            Some(_) => Ok(worker),
        }
    }
}

pub(crate) fn too_many_connections(limit: usize) -> String {
    format!("the worker has its limit of {limit} connections; raise `max_connections`")
}
