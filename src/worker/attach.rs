//! Acting on the control plane's mail: taking on connections and QPs.

use std::sync::Arc;
use std::time::Duration;

use verbline_transport::queue::{Qp, QpFailure, QpId};

use super::Worker;
use super::connection::{Awaits, Cause, Phase};
use super::link::Link;
use crate::control::mail::{Attachment, Mail, PortIndex, Request, Serial};
use crate::control::too_many_connections;
use crate::proto::credit::Credits;
use crate::wire::control::Farewell;
use crate::wire::packet::Token;
use crate::{DeviceEventKind, Error, ErrorKind, QpKind};

/// How long a device may take to flush a QP before the QP is reset instead.
pub(super) const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// A QP that is on one of this worker's queues.
pub(super) struct HeldQp {
    port: PortIndex,
    pub id: QpId,
    pub handle: Arc<Qp>,
    /// The one connection on an RC QP.
    pub owner: Option<Token>,
    draining: bool,
}

impl Worker {
    #[cold]
    pub(super) fn read_mail(&mut self) {
        for mail in self.inbox.mailbox.take() {
            match mail {
                Mail::Attach(attachment) => self.on_attach(attachment),
                Mail::Revoked { token, grant } => self.on_revoked(token, grant),
                Mail::Closed { serial } => self.on_peer_verdict(serial, Cause::Closed, None),
                Mail::Disconnected { serial, error, delivered } => {
                    self.on_peer_verdict(serial, Cause::Failed(error), delivered);
                }
                Mail::PathFailed { serial, error } => {
                    if let Some(&token) = self.tokens.get(&serial) {
                        self.fall_back(token, &error);
                    }
                }
                Mail::Retire { qp, handle, cause } => {
                    self.request(Request::Dispose(Box::new(handle)));
                    self.on_qp_failed(qp, &QpFailure::other(cause));
                }
                Mail::Rebuilt { port, name, queue } => self.on_rebuilt(port, name, *queue),
                Mail::RebuildFailed { port, error } => {
                    self.report(port, DeviceEventKind::RebuildFailed, error)
                }
                Mail::Outranked { serial } => self.on_outranked(serial),
                Mail::Sweep { port, hold } => {
                    self.sweeps.push((port, self.outlets.ports[port.0].queue.start_sweep(), hold));
                }
                Mail::Resolved { lookup, handle } => self.on_resolved(lookup, handle),
                Mail::Survey(question) => self.answer_survey(question),
                Mail::Device { port, event } => self.on_device_event(port, event),
            }
        }
    }

    fn on_attach(&mut self, attachment: Box<Attachment>) {
        let serial = attachment.serial;
        let token = match self.tokens.get(&serial) {
            Some(&token) => Some(token).filter(|&token| !self.is_ending(token)),
            None if attachment.dialled => None,
            None => self.admit_inbound(serial),
        };
        if let Some(token) = token {
            match self.attach(token, &attachment) {
                Ok(()) if attachment.dialled => {}
                Ok(()) => self.request(Request::Attached { serial, token }),
                Err(error) => self.fail(token, error),
            }
        }
        self.request(Request::Dispose(attachment));
    }

    fn is_ending(&self, token: Token) -> bool {
        self.connections.get(token).is_none_or(|connection| connection.is_ending())
    }

    fn admit_inbound(&mut self, serial: Serial) -> Option<Token> {
        let added = self.add_connection(serial).map(|connection| connection.token);
        if let Err(error) = &added {
            self.request(Request::Disconnect { serial, farewell: Farewell::new(error, 0) });
            self.request(Request::Detached { serial });
        }
        added.ok()
    }

    pub(super) fn add_connection(
        &mut self,
        serial: Serial,
    ) -> Result<&mut super::Connection, Error> {
        let limit = self.settings.max_connections;
        if self.connections.len() >= limit {
            return Err(Error::new(ErrorKind::Exhausted, too_many_connections(limit)));
        }
        self.agenda.reserve(self.connections.len() + 1);
        let random = self.outlets.environment.random();
        let connection = self.connections.insert(serial, self.settings.max_message_len, random);
        self.tokens.insert(serial, connection.token);
        Ok(connection)
    }

    fn attach(&mut self, token: Token, attachment: &Attachment) -> Result<(), Error> {
        let kind = attachment.info.qp;
        if let Some(connection) = self.connections.get_mut(token) {
            connection.has_fallback = attachment.has_fallback;
        }
        self.outlets.ports[attachment.port.0].make_room(kind, &attachment.srq)?;
        let owner = (kind == QpKind::Rc).then_some(token);
        let qp = self.hold_qp(attachment.port, attachment.qp_serial, &attachment.qp, owner)?;
        let Some(connection) = self.connections.get_mut(token) else { return Ok(()) };
        let credits =
            Credits::open(&mut self.outlets.ports[attachment.port.0].pools[kind as usize]);
        connection.link = Some(Link::new(
            token,
            qp,
            &self.outlets.ports[attachment.port.0].queue,
            credits,
            attachment,
        ));
        connection.max_message_len = attachment.info.max_message_len;
        if let Some(mux) = &mut connection.mux {
            mux.limits.longest = connection.max_message_len;
            mux.limits.peer_window = attachment.peer_window;
        }
        connection.info = Some(Box::new(attachment.info.clone()));
        self.agenda.mark_due(connection);
        self.agenda.follow(connection, &*self.outlets.environment, self.settings.idle_after);
        Ok(())
    }

    /// Puts a QP on its queue, unless it is there already.
    pub(super) fn hold_qp(
        &mut self,
        port: PortIndex,
        serial: Serial,
        handle: &Arc<Qp>,
        owner: Option<Token>,
    ) -> Result<QpId, Error> {
        match self.qps.get(&serial) {
            Some(held) if held.draining => {
                Err(Error::new(ErrorKind::Transport, "the shared QP failed; try again"))
            }
            Some(held) => Ok(held.id),
            None => {
                let home = &mut self.outlets.ports[port.0];
                let id = home.queue.add_qp(Arc::clone(handle)).map_err(Error::device)?;
                home.serials.insert(id, serial);
                home.numbers.insert(handle.number(), serial);
                self.qps.insert(
                    serial,
                    HeldQp { port, id, handle: Arc::clone(handle), owner, draining: false },
                );
                Ok(id)
            }
        }
    }

    pub(super) fn drain_qp(&mut self, serial: Serial) {
        let Some(held) = self.qps.get_mut(&serial) else { return };
        held.draining = true;
        let deadline = self.outlets.environment.now() + DRAIN_TIMEOUT;
        self.outlets.ports[held.port.0].queue.drain(held.id, deadline);
        self.agenda.wake_at(deadline);
    }

    /// Ends the connections on a QP, and only those.
    #[cold]
    pub(super) fn on_qp_failed(&mut self, serial: Serial, cause: &QpFailure) {
        let Some(&HeldQp { port, id, owner, draining: false, .. }) = self.qps.get(&serial) else {
            return;
        };
        let users = match owner {
            Some(owner) => vec![owner],
            None => {
                self.request(Request::QpFailed { qp: serial });
                let uses = |link: &Link| link.port == port && link.qp == id;
                let users =
                    self.connections.iter().filter(|each| each.link.as_ref().is_some_and(uses));
                users.map(|connection| connection.token).collect()
            }
        };
        let device = &self.outlets.ports[port.0].name;
        let kind = if cause.is_exhausted() { ErrorKind::Exhausted } else { ErrorKind::Transport };
        let error = Error::new(kind, format!("the QP on {device} failed: {cause}"));
        users.into_iter().for_each(|token| self.fail_unexplained(token, error.clone()));
        self.lose_datagrams(serial, &error);
        self.drain_qp(serial);
    }

    #[cold]
    pub(super) fn on_drained(&mut self, port: PortIndex, id: QpId) {
        let serial = self.outlets.ports[port.0].serials.remove(&id);
        let Some(held) = serial.and_then(|serial| self.qps.remove(&serial)) else { return };
        self.outlets.ports[port.0].numbers.remove(&held.handle.number());
        if let Some(connection) = held.owner.and_then(|owner| self.connections.get_mut(owner))
            && let Phase::Ending(ending) = &mut connection.phase
        {
            ending.awaits = Awaits::Nothing;
        }
        self.request(Request::Dispose(Box::new(held.handle)));
    }

    /// Lets go of the XRC receive QPs whose completions have all been handled.
    #[cold]
    pub(super) fn finish_sweeps(&mut self) {
        let ports = &self.outlets.ports;
        let swept = self.sweeps.extract_if(.., |(port, sweep, _)| {
            !ports[port.0].in_use || ports[port.0].queue.has_swept(*sweep)
        });
        for (.., hold) in swept {
            self.node.commons.requests.post(Request::Dispose(Box::new(hold)));
        }
    }
}
