//! The XRC receive QPs that peers' send QPs are connected to. They belong to no worker.

use std::sync::{Arc, Weak};

use verbline_transport::device::{LocalPort, Psn, QpAttributes, QpState, QpType, QueuePair};
use verbline_transport::queue::{self, QpEnd};

use super::Control;
use super::mail::{Hold, Inbox, Mail, Owner, PortIndex, Request, Serial};
use super::network::SocketId;
use super::queues::end_of;
use crate::settings::Settings;
use crate::wire::control::{Message, Text, TransportCode, XrcPair};
use crate::{Error, ErrorKind, QpKind, Transport};

/// One for each of a peer's workers on each transport, twice over for those being replaced.
const MAX_XRC_RECEIVERS: usize = 2 * Settings::MAX_WORKERS * Transport::ALL.len();

/// Each lives on until every worker has been polled, and has mail waiting for those that are not.
const MAX_RETIRED_XRC_RECEIVERS: usize = 4096;

/// Where to find a receive QP that a session holds, and what it was made with.
pub(super) struct XrcReceiver {
    pub session: SocketId,
    pair: XrcPair,
    pub port: PortIndex,
    pub local: LocalPort,
    pub qp: Weak<dyn QueuePair>,
}

impl Control {
    pub(super) fn on_open_xrc(
        &mut self,
        session: SocketId,
        pair: XrcPair,
        transport: TransportCode,
        sender: &QpEnd,
    ) {
        let receiver = self.open_xrc_receiver(session, pair, transport, sender).map_err(Text::new);
        self.tell(session, &Message::XrcOpened { pair, receiver });
    }

    fn open_xrc_receiver(
        &mut self,
        session: SocketId,
        pair: XrcPair,
        transport: TransportCode,
        sender: &QpEnd,
    ) -> Result<QpEnd, Error> {
        let (port, local) = self.port_named(session, transport)?;
        self.retired_xrc_receivers.retain(|qp| qp.strong_count() > 0);
        if self.retired_xrc_receivers.len() >= MAX_RETIRED_XRC_RECEIVERS {
            let message = "too many closed XRC QPs wait for one of its workers to be polled";
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        let receivers = self.sessions.get(&session).map(|session| &session.xrc_receivers);
        if receivers.is_none_or(|all| all.len() >= MAX_XRC_RECEIVERS || all.contains_key(&pair)) {
            return Err(Error::protocol("too many XRC connections"));
        }
        let serial = self.serials.next();
        let context = Owner { worker: None, qp: Some(serial) }.context();
        let qp =
            self.ports.get(port).device()?.create_xrc_recv_qp(context).map_err(Error::device)?;
        let psn = Psn::new(self.environment.first_sequence());
        let connect = || queue::connect(&*qp, QpType::XrcRecv, &local, psn, sender);
        self.resolving(sender.address.gid, connect)?;
        let end = end_of(&local, qp.number(), psn);
        let receiver = XrcReceiver { session, pair, port, local, qp: Arc::downgrade(&qp) };
        self.xrc_receivers.insert(serial, receiver);
        self.sessions
            .entry(session)
            .and_modify(|it| drop(it.xrc_receivers.insert(pair, (port, qp))));
        Ok(end)
    }

    /// Retires receive QPs that no longer work, and tells each sender, which would otherwise
    /// find out only by timing out.
    pub(super) fn withdraw_xrc_receivers(
        &mut self,
        why: &Error,
        mut doomed: impl FnMut(Serial, &XrcReceiver) -> bool,
    ) {
        let doomed = self.xrc_receivers.extract_if(.., |&serial, each| doomed(serial, each));
        for (_, XrcReceiver { session, pair, .. }) in doomed.collect::<Vec<_>>() {
            self.tell(session, &Message::XrcOpened { pair, receiver: Err(Text::new(why)) });
            self.on_close_xrc(session, pair);
        }
    }

    pub(super) fn on_close_xrc(&mut self, session: SocketId, pair: XrcPair) {
        let session = self.sessions.get_mut(&session);
        if let Some((port, qp)) = session.and_then(|session| session.xrc_receivers.remove(&pair)) {
            self.retire_xrc_receiver(port, qp);
        }
    }

    /// A device that receives within its polls refuses what has not been read when the QP stops,
    /// although the sender may have seen it succeed. So the workers read first.
    pub(super) fn retire_xrc_receiver(&mut self, port: PortIndex, qp: Arc<dyn QueuePair>) {
        let retired = Arc::downgrade(&qp);
        self.xrc_receivers.retain(|_, each| !each.qp.ptr_eq(&retired));
        self.retired_xrc_receivers.push(retired);
        let unread = Unread { port, qp, requests: Arc::downgrade(&self.inbox) };
        self.hold_until_swept(port, Arc::new(unread));
    }

    /// It has no queue for a marker, so the last worker to have emptied its CQ destroys it.
    pub(super) fn stop_xrc_receiver(&mut self, port: PortIndex, qp: Arc<dyn QueuePair>) {
        if let Err(error) = qp.modify(&QpAttributes::to(QpState::Error)) {
            tracing::warn!(%error, "cannot stop an XRC receive QP");
        }
        self.hold_until_swept(port, Arc::new(qp));
    }

    fn hold_until_swept(&self, port: PortIndex, hold: Hold) {
        for link in self.workers.iter().filter(|link| link.stocks[port.0].has_srq(QpKind::Xrc)) {
            link.post(Mail::Sweep { port, hold: Arc::clone(&hold) });
        }
    }
}

/// A retired XRC receive QP, which is stopped when the last worker lets go, or is dropped.
struct Unread {
    port: PortIndex,
    qp: Arc<dyn QueuePair>,
    requests: Weak<Inbox<Request>>,
}

impl Drop for Unread {
    fn drop(&mut self) {
        if let Some(requests) = self.requests.upgrade() {
            requests.post(Request::StopXrcReceiver { port: self.port, qp: Arc::clone(&self.qp) });
        }
    }
}
