//! The control plane's record of each connection, from the request to the news of its end.

use super::Control;
use super::mail::{Mail, PortIndex, Serial};
use super::network::SocketId;
use super::queues::{Lease, Place};
use crate::inspect::Peer;
use crate::proto::patience::Patience;
use crate::wire::control::ListenerKey;
use crate::wire::control::{
    ConnectionNumber, End, Farewell, Message, Queues, Request, WorkerIndex,
};
use crate::wire::packet::Token;
use crate::{ConnectOptions, Error, ErrorKind, QpKind, SkippedTransport};

pub(crate) const WORKER_DROPPED: &str = "its worker was dropped";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    AwaitingSession,
    AwaitingQp,
    AwaitingAccept,
    /// With the accepting side's worker.
    Attaching,
    Attached,
    /// Only the worker's word that it has let go is missing.
    Ended,
}

pub(super) enum Role {
    Connecting { address: String, token: Token, worker: Option<usize> },
    Accepting(End),
}

pub(super) struct Connection {
    pub stage: Stage,
    pub role: Role,
    pub kind: QpKind,
    pub worker: WorkerIndex,
    pub session: SocketId,
    /// Who the peer was, once the session has ended: its QP's last events come after that.
    pub departed: Option<Box<Peer>>,
    /// Set once the peer knows of it.
    pub number: Option<ConnectionNumber>,
    /// On the connecting side, once the session is established.
    pub listener: Option<ListenerKey>,
    /// What the connecting side insists on.
    pub peer_name: Option<String>,
    pub port: PortIndex,
    pub skipped: Vec<SkippedTransport>,
    pub has_fallback: bool,
    /// The port of its first try, and why that failed.
    pub tried: Option<(PortIndex, Error)>,
    pub lease: Option<Lease>,
    /// Whether each side has seen the other's close.
    saw_close: bool,
    peer_saw_close: bool,
    /// For the set-up.
    patience: Patience,
}

impl Control {
    pub(super) fn connect(
        &mut self,
        serial: Serial,
        worker: WorkerIndex,
        token: Token,
        address: String,
        options: &ConnectOptions,
    ) {
        let session = self.route_to(&address).session;
        let role = Role::Connecting { address, token, worker: options.worker };
        let qp = self.settings.qp_for(options);
        let connection = self.add_connection(serial, role, qp, worker, session);
        connection.peer_name.clone_from(&options.peer_name);
    }

    /// Once the connection's session is established, and before the peer hears of it.
    pub(super) fn check_peer_name(&mut self, connection: &Connection) -> Result<(), Error> {
        let session = self.sessions.get(&connection.session);
        let name = session.and_then(|session| session.introduction.name.as_deref());
        let (Some(wanted), Role::Connecting { address, .. }) =
            (&connection.peer_name, &connection.role)
        else {
            return Ok(());
        };
        let found = match name {
            Some(name) if name == wanted => return Ok(()),
            Some(name) => format!("is named {name:?}"),
            None => "has no name".to_owned(),
        };
        // The right node may take the address while this one lives on.
        self.routes.remove(address);
        let message = format!("the node there {found}, not {wanted:?}; check the address");
        Err(Error::new(ErrorKind::WrongPeer, message))
    }

    pub(super) fn on_connect(&mut self, id: SocketId, request: Request) -> Result<(), Error> {
        let Request { number, listener, worker, transport, end } = request;
        let Some(session) = self.sessions.get(&id) else { return Ok(()) };
        let theirs = number.0 % 2 == session.channel.side().opposite() as u64;
        if !theirs || session.connections.contains_key(&number) {
            return Err(Error::protocol("a connection number is not the peer's to use"));
        }
        let Some(node) = session.peer().map(|(peer, _)| peer.node) else { return Ok(()) };
        let place = self.admit(id, node).and_then(|()| {
            let worker = self.assign_worker(id, listener, worker)?;
            let port = self.ports.find(transport).ok_or("it does not have that transport")?;
            Ok(Place { worker, port })
        });
        let Place { worker, port } = match place {
            Ok(place) => place,
            Err(why) => {
                self.note_refusal("a connection", self.peer_of(id), &why);
                let farewell = Farewell::new(why, 0);
                self.tell(id, &Message::Disconnect { number, farewell });
                return Ok(());
            }
        };
        let kind = match end.queues {
            Queues::Rc(_) => QpKind::Rc,
            Queues::Ud { .. } => QpKind::Ud,
            Queues::Xrc { .. } => QpKind::Xrc,
        };
        let serial = self.serials.next();
        let connection = self.add_connection(serial, Role::Accepting(end), kind, worker, id);
        (connection.stage, connection.number, connection.port) =
            (Stage::AwaitingQp, Some(number), port);
        if let Some(session) = self.sessions.get_mut(&id) {
            session.connections.insert(number, serial);
            *session.accepted.entry(worker).or_default() += 1;
        }
        Ok(())
    }

    fn add_connection(
        &mut self,
        serial: Serial,
        role: Role,
        kind: QpKind,
        worker: WorkerIndex,
        session: SocketId,
    ) -> &mut Connection {
        self.workers[usize::from(worker.0)].connections += 1;
        self.runnable.insert(serial);
        let patience = Patience::new(self.settings.connect_timeout, self.now);
        self.check_within(patience.next_look());
        self.connections.entry(serial).or_insert(Connection {
            stage: Stage::AwaitingSession,
            role,
            kind,
            worker,
            session,
            departed: None,
            number: None,
            listener: None,
            peer_name: None,
            port: PortIndex(0),
            skipped: Vec::new(),
            has_fallback: false,
            tried: None,
            lease: None,
            saw_close: false,
            peer_saw_close: false,
            patience,
        })
    }

    pub(super) fn serial_of(&self, session: SocketId, number: ConnectionNumber) -> Option<Serial> {
        self.sessions.get(&session)?.connections.get(&number).copied()
    }

    fn select(&self, wanted: impl Fn(&Connection) -> bool) -> Vec<Serial> {
        let all = self.connections.iter();
        all.filter(|(_, connection)| wanted(connection)).map(|(&serial, _)| serial).collect()
    }

    pub(super) fn wake_connections_awaiting_session(&mut self, session: SocketId) {
        let waiting =
            self.select(|each| each.session == session && each.stage == Stage::AwaitingSession);
        self.runnable.extend(waiting);
    }

    pub(super) fn wake_connections_awaiting_qp(
        &mut self,
        session: SocketId,
        qp: Serial,
        outcome: Result<(), Error>,
    ) {
        let leases =
            |each: &Connection| each.lease.as_ref().is_some_and(|lease| lease.qp_serial == qp);
        let waiting = self.select(|each| each.session == session && leases(each));
        match outcome {
            Ok(()) => self.runnable.extend(waiting),
            Err(error) => {
                for serial in waiting {
                    if !self.try_fall_back(serial, &error) {
                        self.fail_connection(serial, &error);
                    }
                }
                self.on_qp_failed(qp);
            }
        }
    }

    pub(super) fn check_connections(&mut self) {
        let timeout = self.settings.connect_timeout;
        for serial in self.select(|each| !matches!(each.stage, Stage::Attached | Stage::Ended)) {
            let Some(connection) = self.connections.get_mut(&serial) else { continue };
            if !connection.patience.has_run_out(self.now) {
                let next = connection.patience.next_look();
                self.check_within(next);
                continue;
            }
            let message = match connection.stage {
                Stage::AwaitingSession => {
                    format!("no answer in {timeout:?}; check the address and any firewall")
                }
                _ => {
                    format!("the accepting worker did not answer in {timeout:?}; it must be polled")
                }
            };
            self.fail_connection(serial, &Error::new(ErrorKind::Unreachable, message));
        }
    }

    pub(super) fn fail_connections_of(
        &mut self,
        session: SocketId,
        peer: Option<Peer>,
        error: &Error,
    ) {
        for serial in self.select(|each| each.session == session) {
            if let Some(connection) = self.connections.get_mut(&serial) {
                connection.departed = peer.clone().map(Box::new);
            }
            self.fail_connection(serial, error);
        }
    }

    pub(super) fn fail_connection(&mut self, serial: Serial, error: &Error) {
        let path_failed = error.kind() == ErrorKind::Transport;
        if path_failed && self.try_fall_back(serial, error) {
            return;
        }
        self.say_farewell(serial, Farewell { path_failed, ..Farewell::new(error, 0) });
        self.end_connection(
            serial,
            Mail::Disconnected { serial, error: error.clone(), delivered: None },
        );
    }

    pub(super) fn on_disconnect(
        &mut self,
        session: SocketId,
        number: ConnectionNumber,
        farewell: Farewell,
    ) {
        let Some(serial) = self.serial_of(session, number) else { return };
        let Farewell { reason, delivered, path_failed } = farewell;
        let why = || Error::new(ErrorKind::Transport, format!("on the peer, {reason}"));
        if path_failed && self.try_fall_back(serial, &why()) {
            return;
        }
        let Some(connection) = self.connections.get(&serial) else { return };
        let error = match (&connection.role, connection.stage) {
            (Role::Connecting { address, .. }, Stage::AwaitingAccept) => {
                // Another process may have the address by now.
                self.routes.remove(address);
                Error::new(ErrorKind::Refused, format!("the peer refused: {reason}"))
            }
            _ if path_failed => why(),
            _ => Error::new(ErrorKind::Aborted, format!("the peer ended the connection: {reason}")),
        };
        self.forget_number(serial);
        self.end_connection(
            serial,
            Mail::Disconnected { serial, error, delivered: Some(delivered) },
        );
    }

    pub(super) fn saw_close(&mut self, serial: Serial) {
        let Some(connection) = self.connections.get_mut(&serial) else { return };
        connection.saw_close = true;
        if let (session, Some(number)) = (connection.session, connection.number) {
            self.tell(session, &Message::SawClose { number });
        }
        self.end_if_closed(serial);
    }

    pub(super) fn on_saw_close(&mut self, session: SocketId, number: ConnectionNumber) {
        let Some(serial) = self.serial_of(session, number) else { return };
        self.connections.entry(serial).and_modify(|connection| connection.peer_saw_close = true);
        self.end_if_closed(serial);
    }

    fn end_if_closed(&mut self, serial: Serial) {
        if self.connections.get(&serial).is_some_and(|each| each.saw_close && each.peer_saw_close) {
            // The program may exit the moment it hears, and the peer must not take that for a crash.
            self.write_sessions();
            self.forget_number(serial);
            self.end_connection(serial, Mail::Closed { serial });
        }
    }

    fn forget_number(&mut self, serial: Serial) -> Option<(SocketId, ConnectionNumber)> {
        let connection = self.connections.get_mut(&serial)?;
        let number = connection.number.take()?;
        self.sessions.get_mut(&connection.session)?.connections.remove(&number);
        Some((connection.session, number))
    }

    pub(super) fn say_farewell(&mut self, serial: Serial, farewell: Farewell) {
        if let Some((session, number)) = self.forget_number(serial) {
            self.tell(session, &Message::Disconnect { number, farewell });
        }
    }

    /// The worker is ending a connection. It still hears what the peer has to say about it.
    pub(super) fn disconnect(&mut self, serial: Serial, farewell: Farewell) {
        let Some(connection) = self.connections.get_mut(&serial) else { return };
        if connection.stage != Stage::Ended {
            connection.stage = Stage::Attached;
        }
        if let (session, Some(number)) = (connection.session, connection.number) {
            self.tell(session, &Message::Disconnect { number, farewell });
        }
    }

    fn end_connection(&mut self, serial: Serial, news: Mail) {
        let Some(connection) = self.connections.get_mut(&serial) else { return };
        match (std::mem::replace(&mut connection.stage, Stage::Ended), &connection.role) {
            (Stage::Ended, _) => {}
            (Stage::AwaitingQp, Role::Accepting(_)) => self.remove_connection(serial),
            _ => {
                let worker = connection.worker;
                self.mail(worker, news);
            }
        }
    }

    pub(super) fn remove_connection(&mut self, serial: Serial) {
        self.forget_number(serial);
        let Some(connection) = self.connections.remove(&serial) else { return };
        // Peers can ask and withdraw faster than set-ups are run.
        self.runnable.remove(&serial);
        self.workers[usize::from(connection.worker.0)].connections -= 1;
        if let (Role::Accepting(_), Some(session)) =
            (&connection.role, self.sessions.get_mut(&connection.session))
        {
            session.accepted.entry(connection.worker).and_modify(|count| *count -= 1);
        }
        if let Some(lease) = connection.lease {
            self.rc_owners.remove(&lease.qp_serial);
            self.release(lease);
        }
    }

    pub(super) fn abandon_connections_of(&mut self, worker: WorkerIndex) {
        for serial in self.select(|each| each.worker == worker) {
            self.say_farewell(serial, Farewell::new(WORKER_DROPPED, 0));
            self.remove_connection(serial);
        }
    }
}
