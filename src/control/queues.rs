//! The QPs, SRQs and address handles behind connections: made on first use, shared where the
//! kind allows, and retired with their last user.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use verbline_transport::device::{Address, LocalPort, Path, Psn, QpNumber};
use verbline_transport::queue::{Ah, Qp, QpEnd, Srq, Supplier};

use super::Control;
use super::mail::{Mail, Owner, PortIndex, Serial};
use super::network::SocketId;
use crate::wire::control::{Message, Text, WorkerIndex, XrcPair};
use crate::{Error, ErrorKind, QpKind};

const CLOSED: &str = "its peer closed the shared QP";

/// One worker's queue on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub worker: WorkerIndex,
    pub port: PortIndex,
}

#[derive(Default)]
pub(super) struct Stock {
    /// `None` while the queue is being rebuilt.
    supplier: Option<Arc<Supplier>>,
    /// These last as long as the queue: a send to a vanished XRC SRQ would fail a whole shared QP.
    srqs: [Option<Arc<Srq>>; QpKind::COUNT],
    address_handles: BTreeMap<Path, Weak<Ah>>,
    /// When the queue was rebuilt, and how long to wait if it fails again at once.
    pub rebuilt: Option<(Instant, Duration)>,
}

impl Stock {
    pub fn new(supplier: Arc<Supplier>) -> Self {
        Self { supplier: Some(supplier), ..Self::default() }
    }

    fn supplier(&self) -> Result<&Arc<Supplier>, Error> {
        let away = || Error::new(ErrorKind::Transport, "its queue is being rebuilt; try again");
        self.supplier.as_ref().ok_or_else(away)
    }

    /// Those in use stay as they are, but no new user gets one.
    pub fn forget_address_handles(&mut self) {
        self.address_handles.clear();
    }

    pub fn has_srq(&self, kind: QpKind) -> bool {
        self.srqs[kind as usize].is_some()
    }
}

/// Which connections share a QP: those of one place on UD, and of one peer node too on XRC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Sharers {
    pub place: Place,
    pub xrc_session: Option<SocketId>,
}

pub(super) struct SharedQp {
    pub serial: Serial,
    pub qp: Arc<Qp>,
    users: usize,
    /// The port as it was when the QP was made, and when raw datagrams were bound to it.
    pub local: LocalPort,
    pub datagrams: Option<LocalPort>,
    /// An XRC send QP's first PSN, until the peer has made the other end.
    unconnected: Option<Psn>,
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

pub(super) fn end_of(local: &LocalPort, qp: QpNumber, psn: Psn) -> QpEnd {
    QpEnd { address: local.address, mtu: local.mtu, qp, psn, max_reads: local.max_reads }
}

impl Control {
    pub(super) fn stock(&mut self, Place { worker, port }: Place) -> &mut Stock {
        &mut self.workers[usize::from(worker.0)].stocks[port.0]
    }

    fn srq(&mut self, place: Place, kind: QpKind) -> Result<Arc<Srq>, Error> {
        let stock = self.stock(place);
        if let Some(srq) = &stock.srqs[kind as usize] {
            return Ok(Arc::clone(srq));
        }
        let context = Owner { worker: Some(place.worker), qp: None }.context();
        let srq = stock.supplier()?.create_srq(kind.of_queue(), context).map_err(Error::device)?;
        Ok(Arc::clone(stock.srqs[kind as usize].insert(srq)))
    }

    pub(super) fn address_handle(
        &mut self,
        place: Place,
        local: &LocalPort,
        remote: &Address,
    ) -> Result<Arc<Ah>, Error> {
        let (stock, path) = (self.stock(place), local.path_to(remote));
        if let Some(ah) = stock.address_handles.get(&path).and_then(Weak::upgrade) {
            return Ok(ah);
        }
        let supplier = Arc::clone(stock.supplier()?);
        let ah = self.resolving(remote.gid, || supplier.create_ah(&path))?;
        let address_handles = &mut self.stock(place).address_handles;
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
        let first_sequence = self.environment.first_sequence();
        let xrc_session = (kind == QpKind::Xrc).then_some(session);
        let sharers = (kind != QpKind::Rc).then_some(Sharers { place, xrc_session });
        if let Some(shared) = sharers.and_then(|sharers| self.shared_qps.get_mut(&sharers)) {
            shared.users += 1;
            let (qp_serial, qp) = (shared.serial, Arc::clone(&shared.qp));
            return Ok(Lease { qp_serial, qp, srq, local, first_sequence, sharers });
        }
        let serial = self.serials.next();
        let context = Owner { worker: Some(place.worker), qp: Some(serial) }.context();
        let supplier = self.stock(place).supplier()?;
        let created = match kind {
            QpKind::Rc => supplier.create_rc_qp(&srq, context),
            QpKind::Ud => supplier.create_ud_qp(&srq, &local, context),
            QpKind::Xrc => supplier.create_xrc_qp(context),
        };
        let qp = created.map_err(Error::device)?;
        let lease = Lease { qp_serial: serial, qp, srq, local, first_sequence, sharers };
        if let Some(sharers) = sharers {
            let unconnected = xrc_session.map(|_| lease.end().psn);
            let shared = SharedQp {
                serial,
                qp: Arc::clone(&lease.qp),
                users: 1,
                local,
                datagrams: None,
                unconnected,
            };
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
                self.retire_shared_qp(sharers, CLOSED);
            }
        }
    }

    /// Raw datagrams keep the address that they were bound with, so their QP lasts as long as it.
    pub(super) fn note_datagrams(&mut self, lease: &Lease) {
        if let Some(shared) = lease.sharers.and_then(|sharers| self.shared_qps.get_mut(&sharers)) {
            shared.datagrams = Some(lease.local);
        }
    }

    pub(super) fn on_qp_failed(&mut self, qp: Serial) {
        self.retire_shared_qps(CLOSED, |_, shared| shared.serial == qp);
    }

    pub(super) fn retire_shared_qps_at(&mut self, place: Place) {
        self.retire_shared_qps("its queue failed", |at, _| at == place);
    }

    pub(super) fn retire_shared_qps(
        &mut self,
        cause: &str,
        mut doomed: impl FnMut(Place, &SharedQp) -> bool,
    ) {
        let all = self.shared_qps.iter().filter(|(sharers, shared)| doomed(sharers.place, shared));
        for sharers in all.map(|(&sharers, _)| sharers).collect::<Vec<_>>() {
            self.retire_shared_qp(sharers, cause);
        }
    }

    pub(super) fn retire_xrc_senders_of(&mut self, session: SocketId) {
        let all = self.shared_qps.keys().copied();
        for sharers in all.filter(|each| each.xrc_session == Some(session)).collect::<Vec<_>>() {
            self.retire_shared_qp(sharers, CLOSED);
        }
    }

    fn retire_shared_qp(&mut self, sharers: Sharers, cause: &str) {
        let Some(SharedQp { serial, qp, .. }) = self.shared_qps.remove(&sharers) else { return };
        let cause = cause.to_owned();
        self.mail(sharers.place.worker, Mail::Retire { qp: serial, handle: qp, cause });
        if let Some(session) = sharers.xrc_session {
            self.tell(session, &Message::CloseXrc { pair: XrcPair(serial.0) });
        }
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
        let Some((&sharers, shared)) = asked else { return };
        let Some(psn) = shared.unconnected.take() else {
            if let Err(why) = receiver {
                self.retire_shared_qp(sharers, &format!("on the peer, {why}"));
            }
            return;
        };
        let (qp, local) = (Arc::clone(&shared.qp), shared.local);
        let outcome = match receiver {
            Ok(end) => self.resolving(end.address.gid, || qp.connect(&local, psn, &end)),
            Err(why) => Err(Error::new(ErrorKind::Refused, format!("the peer refused: {why}"))),
        };
        self.wake_connections_awaiting_qp(session, serial, outcome);
    }
}
