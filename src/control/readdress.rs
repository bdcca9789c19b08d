//! Following a port whose address comes, goes or changes, here or on a peer.

use std::collections::BTreeMap;

use verbline_transport::device::{Device, EventKind, LocalPort};

use super::Control;
use super::connections::{Role, Stage};
use super::mail::{Mail, PortIndex};
use super::network::SocketId;
use super::queues::Place;
use super::session;
use crate::wire::control::{Message, Offer};
use crate::{Error, ErrorKind};

const ADDRESS_GONE: &str = "the port's address has changed or gone";

impl Control {
    pub(super) fn on_port_event(&mut self, port: PortIndex, kind: EventKind) {
        let Ok(device) = self.ports.get(port).device().cloned() else { return };
        let usual = device.local_port(None);
        let is_down = usual.as_ref().is_err_and(|error| error.is_port_down());
        let usual = usual.ok();
        let moved = std::mem::replace(&mut self.ports.open[port.0].usual, usual) != usual;
        self.silent.clear();
        // First, so that a peer which loses a connection makes the next with this in mind.
        if moved || kind == EventKind::PortActive {
            self.announce_ports();
        }
        // Its QPs may outlast a short break, and it is looked at again when it comes up.
        if !is_down {
            self.end_what_is_stale(port, &*device, usual);
        }
    }

    fn end_what_is_stale(
        &mut self,
        port: PortIndex,
        device: &dyn Device,
        usual: Option<LocalPort>,
    ) {
        let mut present = BTreeMap::new();
        // A path names its source by an index, so the same GID in another place is of no use.
        let mut is_stale = |local: &LocalPort| {
            let gid = local.address.gid;
            let look_up = || device.local_port(Some(gid.to_ip())).ok();
            *present.entry(gid).or_insert_with(look_up) != Some(*local)
        };
        let name = &device.info().name;
        let why = Error::new(ErrorKind::Transport, format!("on {name}, {ADDRESS_GONE}"));
        let live = self.connections.iter().filter(|(_, it)| it.stage != Stage::Ended);
        let stale = live.filter(|(_, each)| {
            each.port == port && each.lease.as_ref().is_some_and(|lease| is_stale(&lease.local))
        });
        for serial in stale.map(|(&serial, _)| serial).collect::<Vec<_>>() {
            self.fail_connection(serial, &why);
        }
        self.retire_shared_qps(ADDRESS_GONE, |place, shared| {
            let bound_elsewhere = shared.datagrams.is_some_and(|bound| Some(bound) != usual);
            place.port == port && (bound_elsewhere || is_stale(&shared.local))
        });
        self.withdraw_xrc_receivers(&why, |_, each| each.port == port && is_stale(&each.local));
        self.workers.iter_mut().for_each(|link| link.stocks[port.0].forget_address_handles());
    }

    /// Tells every peer what the ports are now, and chooses among them afresh.
    pub(super) fn announce_ports(&mut self) {
        self.uninformed.extend(self.sessions.keys());
        self.inform_peers();
    }

    /// A session that is still shaking hands is told as soon as it is established.
    pub(super) fn inform_peers(&mut self) {
        for id in std::mem::take(&mut self.uninformed) {
            let Some(session) = self.sessions.get(&id) else { continue };
            let Some((_, ends)) = session.peer() else {
                self.uninformed.insert(id);
                continue;
            };
            self.tell(id, &Message::Offers(self.ports.offers(ends.local.ip())));
            self.choose_afresh(id);
        }
    }

    /// What a peer says now replaces what its greeting said.
    pub(super) fn on_offers(&mut self, id: SocketId, offers: Vec<Offer>) {
        let stage = self.sessions.get_mut(&id).map(|session| &mut session.stage);
        if let Some(session::Stage::Established(greeting)) = stage {
            greeting.offers = offers;
            self.choose_afresh(id);
        }
    }

    /// Also tells the workers, once, of each connection that a better transport could now carry.
    fn choose_afresh(&mut self, id: SocketId) {
        self.sessions.entry(id).and_modify(|session| session.choices.clear());
        let Some(session) = self.sessions.get(&id) else { return };
        let Some((peer, ends)) = session.peer() else { return };
        self.outranked.retain(|serial| self.connections.contains_key(serial));
        let mut best = BTreeMap::new();
        for &serial in session.connections.values() {
            let dialled = |it: &&super::Connection| matches!(it.role, Role::Connecting { .. });
            let Some(connection) = self.connections.get(&serial).filter(dialled) else { continue };
            let choose = || self.ports.choose(&peer.offers, ends.local.ip(), connection.kind).ok();
            let choice = best.entry(connection.kind).or_insert_with(choose);
            // A worker without a queue there is told when it has been rebuilt.
            let has_queue =
                |port| !self.outages.contains_key(&Place { worker: connection.worker, port });
            if choice.as_ref().is_some_and(|it| it.port < connection.port && has_queue(it.port))
                && self.outranked.insert(serial)
            {
                self.mail(connection.worker, Mail::Outranked { serial });
            }
        }
    }
}
