//! The way from an XRC send QP to each SRQ that it names.
//!
//! A receive QP may deliver to an SRQ of another process in its domain, but each process is a
//! software device of its own. So the first send to an SRQ asks the receive QP's owner for the
//! domain, and the SRQ's owner whether the SRQ is in it. If they are different contexts, the SRQ's
//! owner makes a stand-in for the receive QP, and the sender a side QP connected to that.

use std::collections::HashMap;
use std::sync::Arc;

use verbline_transport::device::*;

use super::directory::{Question, Receiver, ask};
use super::domain::{DomainKey, QpAddress, StandIn};
use super::{Adapter, Id, State, srq};

#[derive(Default)]
pub struct Lanes {
    /// The receive QP that the program connected to.
    receiver: Option<QpAddress>,
    ready_to_receive: QpAttributes,
    ready_to_send: QpAttributes,
    /// The engine's number for each SRQ that has been found.
    found: HashMap<SrqNumber, SrqNumber>,
    /// Where the receive QP is told to deliver what was not found, so that both QPs fail.
    vanished_srq: SrqNumber,
    side_qps: HashMap<Lid, Arc<dyn QueuePair>>,
}

impl Lanes {
    /// Keeps what a side QP will need from a change that the engine accepted.
    pub fn remember(&mut self, attributes: &QpAttributes) {
        if let (Some(path), Some(number)) = (attributes.path, attributes.dest_qp) {
            self.receiver = Some(QpAddress { lid: path.lid, number });
            self.ready_to_receive = *attributes;
        }
        if attributes.sq_psn.is_some() {
            self.ready_to_send = *attributes;
        }
    }

    pub fn side_qps(&self) -> impl Iterator<Item = &Arc<dyn QueuePair>> {
        self.side_qps.values()
    }

    /// The side QP, if one is needed, and the engine's number for an SRQ.
    pub fn lane(&self, srq: SrqNumber) -> (Option<&Arc<dyn QueuePair>>, SrqNumber) {
        match self.found.get(&srq) {
            Some(number) => (self.side_qps.get(&srq::owner(srq)), *number),
            None => (None, self.vanished_srq),
        }
    }
}

fn path_to(lid: Lid) -> Path {
    Path { source_gid_index: 0, lid, gid: None, service_level: 0 }
}

impl Adapter {
    /// Looks for an SRQ before the first send to it. Not finding it is for the send to report.
    pub(super) fn find_lane(&self, id: Id, srq: SrqNumber) -> Result<()> {
        let Some(receiver) = self.lock().receiver_to_ask(id, srq)? else { return Ok(()) };
        let described: Receiver =
            ask(receiver.lid, &Question::Receiver(receiver.number)).unwrap_or_default();
        self.lock().qp(id).lanes.vanished_srq = described.vanished_srq;
        let Some(domain) = described.domain else { return Ok(()) };
        let owner = srq::owner(srq);
        let Some(number) = ask(owner, &Question::Srq(srq, domain)) else { return Ok(()) };
        let direct =
            owner == receiver.lid || self.lock().qp(id).lanes.side_qps.contains_key(&owner);
        if direct || self.connect_side_qp(id, receiver, owner, domain)? {
            self.lock().qp(id).lanes.found.insert(srq, number);
        }
        Ok(())
    }

    fn connect_side_qp(
        &self,
        id: Id,
        original: QpAddress,
        owner: Lid,
        domain: DomainKey,
    ) -> Result<bool> {
        let side_qp =
            self.change(|state| state.create_engine_qp(id, &state.qps[&id].shape, Receives::None))?;
        let sender = QpAddress { lid: self.port.address.lid, number: side_qp.number() };
        let question = Question::StandIn { original, sender, domain };
        let Some(stand_in) = ask(owner, &question) else { return Ok(false) };
        self.change(|state| {
            let qp = state.qp(id);
            let (path, dest_qp) = (Some(path_to(owner)), Some(stand_in));
            side_qp.modify(&QpAttributes::init_connected())?;
            side_qp.modify(&QpAttributes { path, dest_qp, ..qp.lanes.ready_to_receive })?;
            side_qp
                .modify(&QpAttributes { sq_psn: Some(Psn::new(0)), ..qp.lanes.ready_to_send })?;
            // The QP may have failed while the state was unlocked.
            let usable = qp.engine.state()? == QpState::Rts;
            if usable {
                qp.lanes.side_qps.insert(owner, side_qp);
            }
            Ok(usable)
        })
    }
}

impl State {
    /// `None` if the SRQ has been found already, or the QP would not send anyway.
    fn receiver_to_ask(&self, id: Id, srq: SrqNumber) -> Result<Option<QpAddress>> {
        let qp = &self.qps[&id];
        let needed = !qp.lanes.found.contains_key(&srq) && qp.engine.state()? == QpState::Rts;
        Ok(qp.lanes.receiver.filter(|_| needed))
    }

    pub(super) fn describe_receiver(&self, number: QpNumber) -> Option<Receiver> {
        let domain = self.qp_numbers.get(&number).and_then(|id| self.qps[id].shape.domain);
        let spec = SrqSpec { depth: 1, xrc: true, context: EventContext(0) };
        let vanished_srq = self.factory.create_srq(&spec).ok()?.number()?;
        Some(Receiver { domain: domain.map(|id| self.domains.key(id)), vanished_srq })
    }

    pub(super) fn find_srq(&self, number: SrqNumber, domain: DomainKey) -> Option<SrqNumber> {
        let srq = self.xrc_srq(number)?;
        srq.engine
            .number()
            .filter(|_| srq.xrc.is_some_and(|xrc| self.domains.key(xrc.domain) == domain))
    }

    pub(super) fn stand_in(
        &mut self,
        original: QpAddress,
        sender: QpAddress,
        domain: DomainKey,
    ) -> Option<QpNumber> {
        let qp = self.device.create_xrc_recv_qp(EventContext(0)).ok()?;
        let (path, psn, timer) = (path_to(sender.lid), Psn::new(0), RnrTimer(12));
        let (kind, mtu) = (QpType::XrcRecv, self.port.mtu);
        qp.modify(&QpAttributes { remote_access: Some(true), ..QpAttributes::init_connected() })
            .ok()?;
        qp.modify(&QpAttributes::ready_to_receive(kind, path, mtu, sender.number, psn, timer))
            .ok()?;
        let number = qp.number();
        self.domains.keep(StandIn { original, domain, qp })?;
        Some(number)
    }
}
