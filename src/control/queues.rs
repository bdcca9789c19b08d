//! The QPs, SRQs and address handles behind connections: made on first use, shared where the
//! kind allows, and retired with their last user.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use verbline_transport::device::QueuePair;
use verbline_transport::device::{LocalPort, Path, Psn, QpAttributes, QpNumber, QpState, QpType};
use verbline_transport::queue::{self, Ah, Qp, QpEnd, Srq, Supplier};

use super::Control;
use super::mail::{Hold, Inbox, Mail, Owner, PortIndex, Request, Serial};
use super::network::SocketId;
use crate::settings::Settings;
use crate::wire::control::{Message, Text, TransportCode, WorkerIndex, XrcPair};
use crate::{Error, ErrorKind, QpKind, Transport};

/// One for each of a peer's workers on each transport, twice over for those being replaced.
const MAX_XRC_RECEIVERS: usize = 2 * Settings::MAX_WORKERS * Transport::ALL.len();

/// Each lives on until every worker has been polled, and has mail waiting for those that are not.
const MAX_RETIRED_XRC_RECEIVERS: usize = 4096;

/// One worker's queue on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub worker: WorkerIndex,
    pub port: PortIndex,
}

pub(super) struct Stock {
    supplier: Arc<Supplier>,
    /// These last as long as the node: a send to a vanished XRC SRQ would fail a whole shared QP.
    srqs: [Option<Arc<Srq>>; QpKind::COUNT],
    address_handles: BTreeMap<Path, Weak<Ah>>,
}

impl Stock {
    pub fn new(supplier: Arc<Supplier>) -> Self {
        Self { supplier, srqs: Default::default(), address_handles: BTreeMap::new() }
    }

    pub fn has_srq(&self, kind: QpKind) -> bool {
        self.srqs[kind as usize].is_some()
    }
}

/// Which connections share a QP: those of one place on UD, and of one peer node too on XRC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Sharers {
    place: Place,
    xrc_session: Option<SocketId>,
}

pub(super) struct SharedQp {
    pub serial: Serial,
    qp: Arc<Qp>,
    users: usize,
    /// An XRC send QP's own end, until the peer has made the other.
    unconnected: Option<(LocalPort, Psn)>,
}

/// A connection's hold on its QP and SRQ.
pub(crate) struct Lease {
    pub qp_serial: Serial,
    pub qp: Arc<Qp>,
    pub srq: Arc<Srq>,
    pub local: LocalPort,
    /// RC's first PSN, or UD's first sequence number.
    pub first_sequence: u32,
    sharers: Option<Sharers>,
}

impl Lease {
    pub fn end(&self) -> QpEnd {
        end_of(&self.local, self.qp.number(), Psn::new(self.first_sequence))
    }
}

fn end_of(local: &LocalPort, qp: QpNumber, psn: Psn) -> QpEnd {
    QpEnd { address: local.address, mtu: local.mtu, qp, psn, max_reads: local.max_reads }
}

impl Control {
    fn stock(&mut self, Place { worker, port }: Place) -> &mut Stock {
        &mut self.workers[usize::from(worker.0)].stocks[port.0]
    }

    fn srq(&mut self, place: Place, kind: QpKind) -> Result<Arc<Srq>, Error> {
        let stock = self.stock(place);
        if let Some(srq) = &stock.srqs[kind as usize] {
            return Ok(Arc::clone(srq));
        }
        let context = Owner { worker: Some(place.worker), qp: None }.context();
        let srq = stock.supplier.create_srq(kind.of_queue(), context).map_err(Error::device)?;
        Ok(Arc::clone(stock.srqs[kind as usize].insert(srq)))
    }

    pub(super) fn address_handle(&mut self, place: Place, path: Path) -> Result<Arc<Ah>, Error> {
        let Stock { supplier, address_handles, .. } = self.stock(place);
        if let Some(ah) = address_handles.get(&path).and_then(Weak::upgrade) {
            return Ok(ah);
        }
        let ah = supplier.create_ah(&path).map_err(Error::device)?;
        address_handles.retain(|_, ah| ah.strong_count() > 0);
        address_handles.insert(path, Arc::downgrade(&ah));
        Ok(ah)
    }

    /// Finds or makes the queues for one connection over `session`.
    pub(super) fn lease(
        &mut self,
        place: Place,
        kind: QpKind,
        session: SocketId,
        local: LocalPort,
    ) -> Result<Lease, Error> {
        let srq = self.srq(place, kind)?;
        let first_sequence = self.environment.random() as u32;
        let xrc_session = (kind == QpKind::Xrc).then_some(session);
        let sharers = (kind != QpKind::Rc).then_some(Sharers { place, xrc_session });
        if let Some(shared) = sharers.and_then(|sharers| self.shared_qps.get_mut(&sharers)) {
            shared.users += 1;
            let (qp_serial, qp) = (shared.serial, Arc::clone(&shared.qp));
            return Ok(Lease { qp_serial, qp, srq, local, first_sequence, sharers });
        }
        let serial = self.serials.next();
        let context = Owner { worker: Some(place.worker), qp: Some(serial) }.context();
        let supplier = &self.stock(place).supplier;
        let created = match kind {
            QpKind::Rc => supplier.create_rc_qp(&srq, context),
            QpKind::Ud => supplier.create_ud_qp(&srq, &local, context),
            QpKind::Xrc => supplier.create_xrc_qp(context),
        };
        let qp = created.map_err(Error::device)?;
        let lease = Lease { qp_serial: serial, qp, srq, local, first_sequence, sharers };
        if let Some(sharers) = sharers {
            let unconnected = xrc_session.map(|_| (local, lease.end().psn));
            let shared = SharedQp { serial, qp: Arc::clone(&lease.qp), users: 1, unconnected };
            self.shared_qps.insert(sharers, shared);
        }
        if kind == QpKind::Xrc {
            let transport = self.ports.get(place.port).transport.into();
            let (pair, sender) = (XrcPair(serial.0), lease.end());
            self.tell(session, &Message::OpenXrc { pair, transport, sender });
        }
        Ok(lease)
    }

    /// Whether the lease's QP can be used yet.
    pub(super) fn is_ready(&self, lease: &Lease) -> Result<bool, Error> {
        match lease.sharers.map(|sharers| self.shared_qps.get(&sharers)) {
            None => Ok(true),
            Some(Some(shared)) if shared.serial == lease.qp_serial => {
                Ok(shared.unconnected.is_none())
            }
            Some(_) => Err(Error::new(ErrorKind::Transport, "the shared QP failed; try again")),
        }
    }

    pub(super) fn release(&mut self, lease: Lease) {
        let Some(sharers) = lease.sharers else { return };
        if let Some(shared) = self.shared_qps.get_mut(&sharers)
            && shared.serial == lease.qp_serial
        {
            shared.users -= 1;
            if shared.users == 0 {
                self.retire_shared_qp(sharers);
            }
        }
    }

    pub(super) fn on_qp_failed(&mut self, qp: Serial) {
        let failed = self.shared_qps.iter().find(|(_, shared)| shared.serial == qp);
        if let Some((&sharers, _)) = failed {
            self.retire_shared_qp(sharers);
        }
    }

    pub(super) fn retire_xrc_senders_of(&mut self, session: SocketId) {
        let all = self.shared_qps.keys().copied();
        for sharers in all.filter(|each| each.xrc_session == Some(session)).collect::<Vec<_>>() {
            self.retire_shared_qp(sharers);
        }
    }

    fn retire_shared_qp(&mut self, sharers: Sharers) {
        let Some(SharedQp { serial, qp, .. }) = self.shared_qps.remove(&sharers) else { return };
        self.mail(sharers.place.worker, Mail::Retire { qp: serial, handle: qp });
        if let Some(session) = sharers.xrc_session {
            self.tell(session, &Message::CloseXrc { pair: XrcPair(serial.0) });
        }
    }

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
        let receivers = self.sessions.get_mut(&session).map(|session| &mut session.xrc_receivers);
        let receivers = receivers
            .filter(|receivers| {
                receivers.len() < MAX_XRC_RECEIVERS && !receivers.contains_key(&pair)
            })
            .ok_or_else(|| Error::protocol("too many XRC connections"))?;
        let context = Owner { worker: None, qp: Some(self.serials.next()) }.context();
        let qp = self.ports.get(port).device.create_xrc_recv_qp(context).map_err(Error::device)?;
        let psn = Psn::new(self.environment.random() as u32);
        queue::connect(&*qp, QpType::XrcRecv, &local, psn, sender).map_err(Error::device)?;
        let end = end_of(&local, qp.number(), psn);
        receivers.insert(pair, (port, qp));
        Ok(end)
    }

    pub(super) fn on_xrc_opened(
        &mut self,
        session: SocketId,
        pair: XrcPair,
        receiver: Result<QpEnd, Text>,
    ) {
        let serial = Serial(pair.0);
        let asked = self.shared_qps.iter_mut().find(|(sharers, shared)| {
            sharers.xrc_session == Some(session) && shared.serial == serial
        });
        let Some((_, shared)) = asked else { return };
        let Some((local, psn)) = shared.unconnected.take() else { return };
        let outcome = match receiver {
            Ok(receiver) => shared.qp.connect(&local, psn, &receiver).map_err(Error::device),
            Err(why) => Err(Error::new(ErrorKind::Refused, format!("the peer refused: {why}"))),
        };
        self.wake_connections_awaiting_qp(session, serial, outcome);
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
        self.retired_xrc_receivers.push(Arc::downgrade(&qp));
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
