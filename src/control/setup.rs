//! Setting a connection up over a session.
//!
//! ```text
//! connecting side                         accepting side
//!   lease a QP and an SRQ
//!   Connect (token, queues)  ->             lease a QP and an SRQ, connect the QP
//!                                           its worker attaches, and so has buffers ready
//!   connect the QP           <-  Accept (token, queues)
//!   its worker attaches and sends the first packet, which proves the path
//! ```

use verbline_transport::device::{LocalPort, Psn};
use verbline_transport::queue::{BUFFER_LEN, Destination, QpEnd};

use super::Control;
use super::connections::{Connection, Role, Stage};
use super::mail::{Attachment, Mail, Origin, PortIndex, Serial};
use super::network::SocketId;
use super::queues::Place;
use crate::settings::Settings;
use crate::wire::control::{ConnectionNumber, End, Message, Queues, Request};
use crate::wire::control::{TransportCode, WorkerIndex, XrcPair};
use crate::wire::packet::Token;
use crate::{ConnectionInfo, Error, ErrorKind, NodeId, QpKind, Transport};

/// Smaller buffers than this leave no room for a frame.
const LEAST_PACKET_LEN: usize = 256;

impl Control {
    /// Runs one step of a set-up, with the connection out of the table so that the step can use
    /// the rest of the control plane.
    fn with_connection(
        &mut self,
        serial: Serial,
        step: impl FnOnce(&mut Self, &mut Connection) -> Result<(), Error>,
    ) {
        let Some(mut connection) = self.connections.remove(&serial) else { return };
        let outcome = step(self, &mut connection);
        self.connections.insert(serial, connection);
        if let Err(error) = outcome {
            self.fail_connection(serial, &error);
        }
    }

    pub(super) fn advance_connection(&mut self, serial: Serial) {
        self.with_connection(serial, |control, connection| {
            if connection.stage == Stage::AwaitingSession {
                control.choose_port(connection)?;
            }
            if connection.stage == Stage::AwaitingQp && control.has_qp(serial, connection)? {
                control.propose(serial, connection)?;
            }
            Ok(())
        });
    }

    fn choose_port(&mut self, connection: &mut Connection) -> Result<(), Error> {
        let Role::Connecting { address, .. } = &connection.role else { return Ok(()) };
        let route = self.route_to(address);
        connection.session = route.session;
        let Some(session) = self.sessions.get_mut(&route.session) else { return Ok(()) };
        let (Some((peer, ends)), Some(_)) = (session.peer(), route.listener) else { return Ok(()) };
        let mut choice = match session.choices.get(&connection.kind) {
            Some(choice) => choice.clone(),
            None => self.ports.choose(&peer.offers, ends.local.ip(), connection.kind)?,
        };
        session.choices.insert(connection.kind, choice.clone());
        // The session may have chosen afresh. But both tries have one token, so on one shared QP
        // the first's packets would pass for the second's.
        if let Some((_, why)) = connection.tried.as_ref().filter(|(port, _)| *port == choice.port) {
            let tried = self.ports.pass_over(&mut choice, why).ok_or_else(|| why.clone())?;
            self.note_fallback(route.session, tried, why);
        }
        (connection.port, connection.skipped) = (choice.port, choice.skipped);
        connection.has_fallback = choice.fallback.is_some();
        (connection.listener, connection.stage) = (route.listener, Stage::AwaitingQp);
        self.check_peer_name(connection)
    }

    /// The port for a transport that the peer has named, as it would reach that peer.
    pub(super) fn port_named(
        &mut self,
        session: SocketId,
        transport: TransportCode,
    ) -> Result<(PortIndex, LocalPort), Error> {
        let port = self.ports.find(transport);
        let port = port.ok_or_else(|| Error::protocol("a transport that was not offered"))?;
        Ok((port, self.port_towards(session, port)?))
    }

    fn has_qp(&mut self, serial: Serial, connection: &mut Connection) -> Result<bool, Error> {
        let Connection { worker, port, kind, session, .. } = *connection;
        if connection.lease.is_none() {
            if self.is_being_rebuilt(Place { worker, port })? {
                return Ok(false);
            }
            self.check_room_for(connection)?;
            let local = self.port_towards(session, port)?;
            let lease = self.lease(Place { worker, port }, kind, session, local)?;
            self.rc_owners.extend((kind == QpKind::Rc).then_some((lease.qp_serial, serial)));
            connection.lease = Some(lease);
        }
        connection.lease.as_ref().map_or(Ok(false), |lease| self.is_ready(lease))
    }

    /// Puts a connection whose QP is ready to whoever has to agree to it next.
    fn propose(&mut self, serial: Serial, connection: &mut Connection) -> Result<(), Error> {
        let (token, worker) = match &connection.role {
            Role::Connecting { token, worker, .. } => (*token, *worker),
            &Role::Accepting(peer) => {
                self.attach(serial, connection, &peer)?;
                connection.stage = Stage::Attaching;
                return Ok(());
            }
        };
        let listener = connection.listener.ok_or_else(session_ended)?;
        let end = self.own_end(connection, token)?;
        self.invite(connection)?;
        let session = self.sessions.get_mut(&connection.session).ok_or_else(session_ended)?;
        // Not from its own serial, since a second try must not get the answers to the first.
        let number = ConnectionNumber(2 * self.serials.next().0 + session.channel.side() as u64);
        session.connections.insert(number, serial);
        (connection.number, connection.stage) = (Some(number), Stage::AwaitingAccept);
        let worker = worker.map(|index| WorkerIndex(index.try_into().unwrap_or(u16::MAX)));
        let transport = self.ports.get(connection.port).transport.into();
        let request = Request { number, listener, worker, transport, end };
        self.tell(connection.session, &Message::Connect(request));
        Ok(())
    }

    fn own_end(&self, connection: &Connection, token: Token) -> Result<End, Error> {
        let lease = connection.lease.as_ref().ok_or_else(session_ended)?;
        let queues = match (connection.kind, lease.srq.number()) {
            (QpKind::Xrc, Some(srq)) => Queues::Xrc { sends_on: XrcPair(lease.qp_serial.0), srq },
            (QpKind::Ud, _) => Queues::Ud {
                address: lease.local.address,
                mtu: lease.local.mtu,
                qp: lease.qp.number(),
                first_sequence: lease.first_sequence,
            },
            _ => Queues::Rc(lease.end()),
        };
        Ok(End {
            token,
            worker: connection.worker,
            max_message_len: self.settings.max_message_len as u32,
            max_packet_len: BUFFER_LEN as u16,
            window: self.settings.stream_window as u32,
            queues,
        })
    }

    /// Joins our queues to the peer's, and hands the connection to its worker.
    fn attach(
        &mut self,
        serial: Serial,
        connection: &mut Connection,
        peer: &End,
    ) -> Result<(), Error> {
        let Connection { worker, port, kind, .. } = *connection;
        let lease = connection.lease.as_ref().ok_or_else(session_ended)?;
        self.is_ready(lease)?;
        let session = self.sessions.get(&connection.session).ok_or_else(session_ended)?;
        let (greeting, ends) = session.peer().ok_or_else(session_ended)?;
        let transport = self.ports.get(port).transport;
        let peer_address = match peer.queues {
            Queues::Rc(end) => Some(end.address),
            Queues::Ud { address, .. } => Some(address),
            Queues::Xrc { .. } => {
                let offer = greeting.offers.iter().find(|it| it.transport == transport.into());
                offer.and_then(|offer| Some(offer.port.as_ref().ok()?.address))
            }
        };
        let gids = peer_address.map(|peer| [lease.local.address.gid, peer.gid]);
        let mtus = match peer.queues {
            Queues::Rc(QpEnd { mtu, .. }) | Queues::Ud { mtu, .. } => Some([lease.local.mtu, mtu]),
            Queues::Xrc { .. } => None,
        };
        let info = ConnectionInfo {
            transport,
            mtus: mtus.filter(|_| transport == Transport::Rdma),
            gids: gids.filter(|_| transport == Transport::Rdma),
            qp: kind,
            peer_address: ends.peer,
            peer_node: NodeId(greeting.node.0),
            peer_name: session.introduction.name.as_deref().map(str::to_owned),
            peer_listening: session.introduction.address.as_deref().map(str::to_owned),
            peer_worker: peer.worker.0.into(),
            max_message_len: self.settings.max_message_len.min(peer.max_message_len as usize),
            skipped: std::mem::take(&mut connection.skipped),
        };
        let (mut max_packet_len, mut sequences) =
            (BUFFER_LEN.min(peer.max_packet_len.into()), None);
        let (destination, origin) = match (kind, peer.queues) {
            _ if max_packet_len < LEAST_PACKET_LEN => return Err(Error::protocol("tiny buffers")),
            (QpKind::Rc, Queues::Rc(end)) => {
                let psn = Psn::new(lease.first_sequence);
                self.resolving(end.address.gid, || lease.qp.connect(&lease.local, psn, &end))?;
                (Destination::Connected, Origin::Through(lease.qp.number()))
            }
            (QpKind::Xrc, Queues::Xrc { sends_on, srq }) => {
                let receiver = session.xrc_receivers.get(&sends_on).filter(|(at, _)| *at == port);
                let gone =
                    || Error::new(ErrorKind::Transport, "the XRC pair is not open; try again");
                let (_, receiver) = receiver.ok_or_else(gone)?;
                (Destination::Srq(srq), Origin::Through(receiver.number()))
            }
            (QpKind::Ud, Queues::Ud { address, mtu, qp, first_sequence }) => {
                max_packet_len = max_packet_len.min(mtu.min(lease.local.mtu).bytes());
                sequences = Some((lease.first_sequence, first_sequence));
                let ah = self.address_handle(Place { worker, port }, &lease.local, &address)?;
                (Destination::Datagram(ah, qp), Origin::From(address, qp))
            }
            _ => return Err(Error::protocol("an answer for another kind of QP")),
        };
        let attachment = Attachment {
            serial,
            dialled: matches!(connection.role, Role::Connecting { .. }),
            has_fallback: connection.has_fallback,
            port,
            srq: lease.srq.clone(),
            qp_serial: lease.qp_serial,
            qp: lease.qp.clone(),
            destination,
            origin,
            peer_token: peer.token,
            max_packet_len,
            peer_window: Settings::LEAST_WINDOW.max(peer.window as usize),
            sequences,
            info,
        };
        self.mail(worker, Mail::Attach(Box::new(attachment)));
        Ok(())
    }

    pub(super) fn on_attached(&mut self, serial: Serial, token: Token) {
        self.with_connection(serial, |control, connection| {
            if let (Stage::Attaching, Some(number)) = (connection.stage, connection.number) {
                let end = control.own_end(connection, token)?;
                control.invite(connection)?;
                control.tell(connection.session, &Message::Accept { number, end });
                connection.stage = Stage::Attached;
            }
            Ok(())
        });
    }

    pub(super) fn on_accept(&mut self, session: SocketId, number: ConnectionNumber, peer: End) {
        let Some(serial) = self.serial_of(session, number) else { return };
        self.with_connection(serial, |control, connection| {
            if connection.stage != Stage::AwaitingAccept {
                return Err(Error::protocol("an answer that was not asked for"));
            }
            control.attach(serial, connection, &peer)?;
            connection.stage = Stage::Attached;
            Ok(())
        });
    }
}

pub(super) fn session_ended() -> Error {
    Error::new(ErrorKind::PeerLost, "the session with the peer ended during the set-up; try again")
}
