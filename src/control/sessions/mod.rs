//! The life of sessions: dialling, the handshake, one per peer node, heartbeats and loss.

mod admission;
#[cfg(test)]
mod tests;

use std::time::Duration;

use super::Control;
use super::network::{Ends, SocketId};
use super::session::{Session, Stage};
use crate::proto::channel::Side;
use crate::proto::handshake::{Handshake, Opening, Progress, dismissal};
use crate::proto::patience::Patience;
use crate::wire::control::{
    Greeting, Introduction, ListenerKey, Message, NodeId, VERSIONS, Welcome,
};
use crate::{Error, ErrorKind};

/// So that one talkative peer cannot hold up the others' heartbeats.
const MESSAGES_PER_STEP: usize = 32;

/// Anyone can claim to be the peer and never prove it, and a second session does no harm.
const LONGEST_YIELD: Duration = Duration::from_secs(1);

/// Where an address that this node has dialled leads.
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub session: SocketId,
    /// Known once the session is established.
    pub listener: Option<ListenerKey>,
}

impl Control {
    pub(super) fn route_to(&mut self, address: &str) -> Route {
        if let Some(&route) = self.routes.get(address) {
            return route;
        }
        let id = self.new_socket_id();
        self.network.dial(id, address);
        self.add_session(id, Side::Dialler);
        let route = Route { session: id, listener: None };
        self.routes.insert(address.to_owned(), route);
        route
    }

    fn add_session(&mut self, id: SocketId, side: Side) {
        let session = Session::new(side, self.settings.connect_timeout, self.now);
        self.check_within(session.patience.next_look());
        self.sessions.insert(id, session);
        self.ready.insert(id);
    }

    pub(super) fn tell(&mut self, id: SocketId, message: &Message) {
        if let Some(session) = self.sessions.get_mut(&id) {
            session.channel.send(message);
            self.unwritten.insert(id);
        }
    }

    pub(super) fn serve_session(&mut self, id: SocketId) {
        self.unwritten.insert(id);
        for _ in 0..MESSAGES_PER_STEP {
            match self.advance_session(id) {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => return self.end_session(id, &error),
            }
        }
        self.ready.insert(id);
    }

    /// Handles one message or reads some bytes. Returns whether there may be more to do.
    fn advance_session(&mut self, id: SocketId) -> Result<bool, Error> {
        let Some(session) = self.sessions.get_mut(&id) else { return Ok(false) };
        match session.stage {
            Stage::Dialling => {
                let Some(ends) = self.network.dialled(id).transpose()? else { return Ok(false) };
                self.greet(id, ends, None);
                return Ok(true);
            }
            Stage::Shaking(..) => {
                if self.shake(id)? {
                    return Ok(true);
                }
            }
            // The listener says no more until it hears from us; its leaving shows at the deadline.
            Stage::Proven(..) => return Ok(false),
            Stage::Established(_) => {
                if let Some((message, _)) = session.channel.receive()? {
                    session.patience = Patience::new(self.settings.peer_timeout, self.now);
                    return self.obey(id, message).map(|()| true);
                }
            }
        }
        let Some(session) = self.sessions.get_mut(&id) else { return Ok(false) };
        session.read(id, &mut *self.network, self.now)
    }

    fn obey(&mut self, id: SocketId, message: Message) -> Result<(), Error> {
        match message {
            Message::Heartbeat => {}
            Message::Connect(request) => self.on_connect(id, request)?,
            Message::Accept { number, end } => self.on_accept(id, number, end),
            Message::SawClose { number } => self.on_saw_close(id, number),
            Message::Disconnect { number, farewell } => self.on_disconnect(id, number, farewell),
            Message::OpenXrc { pair, transport, sender } => {
                self.on_open_xrc(id, pair, transport, &sender)
            }
            Message::XrcOpened { pair, receiver } => self.on_xrc_opened(id, pair, receiver),
            Message::CloseXrc { pair } => self.on_close_xrc(id, pair),
            Message::Introduce(introduction) => self.on_introduce(id, introduction)?,
            Message::Offers(offers) => self.on_offers(id, offers),
            Message::Welcome(_) => return Err(Error::protocol("a welcome out of turn")),
            Message::Goodbye { cause, reason } => return Err(dismissal(cause, &reason)),
            Message::Invite { transport, invitation } => {
                self.on_invite(id, transport, &invitation)?
            }
        }
        Ok(())
    }

    fn on_introduce(&mut self, id: SocketId, introduction: Introduction) -> Result<(), Error> {
        let Some(session) = self.sessions.get_mut(&id) else { return Ok(()) };
        // It was admitted, and is insisted on, by that name.
        if introduction.name != session.introduction.name {
            return Err(Error::protocol("it changed its name"));
        }
        session.introduction = introduction;
        Ok(())
    }

    fn greeting(&self, ends: Ends) -> Greeting {
        Greeting {
            versions: VERSIONS,
            features: 0,
            node: self.node,
            nonce: [self.environment.random(), self.environment.random()],
            has_key: self.settings.key.is_some(),
            peer_timeout_ms: self.settings.peer_timeout.as_millis() as u64,
            offers: self.ports.offers(ends.local.ip()),
        }
    }

    fn greet(&mut self, id: SocketId, ends: Ends, listener: Option<ListenerKey>) {
        let ours = Opening { greeting: self.greeting(ends), introduction: self.introduction(ends) };
        if let Some(session) = self.sessions.get_mut(&id) {
            session.ends = Some(ends);
            session.stage = Stage::Shaking(Handshake::begin(&mut session.channel, ours), listener);
        }
    }

    /// Returns whether the handshake has come a step further.
    fn shake(&mut self, id: SocketId) -> Result<bool, Error> {
        let Some(session) = self.sessions.get_mut(&id) else { return Ok(false) };
        let (Stage::Shaking(handshake, listener), Some(ends)) = (&mut session.stage, session.ends)
        else {
            return Ok(false);
        };
        let listener = listener.unwrap_or(ListenerKey(0));
        match handshake.advance(&mut session.channel, self.settings.key.as_ref())? {
            None => return Ok(false),
            Some(Progress::Applied(peer, introduction)) => {
                session.introduction = introduction;
                let acquainted = self.by_node.contains_key(&peer.node);
                // A peer that has a session already will give this one up.
                if !acquainted {
                    self.check_room_for_peer()?;
                }
                self.admit(id, peer.node).map_err(|why| Error::new(ErrorKind::Refused, why))?;
                let introduction = self.introduction(ends);
                self.tell(id, &Message::Welcome(Welcome { listener, acquainted, introduction }));
            }
            Some(Progress::Welcomed(peer, welcome)) => {
                let node = peer.node;
                session.introduction = welcome.introduction.clone();
                session.stage = Stage::Proven(Box::new((peer, welcome)), self.now + LONGEST_YIELD);
                self.undecided.insert(id);
                self.decide_sessions_with(node);
            }
            Some(Progress::Confirmed(peer)) => {
                let node = peer.node;
                self.check_room_for_peer()?;
                self.establish(id, peer);
                self.decide_sessions_with(node);
            }
        }
        Ok(true)
    }

    fn establish(&mut self, id: SocketId, peer: Greeting) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        // A node that dials itself must go on using the dialling end.
        if peer.node != self.node || session.channel.side() == Side::Dialler {
            self.by_node.entry(peer.node).or_insert(id);
        }
        session.stage = Stage::Established(peer);
        session.patience = Patience::new(self.settings.peer_timeout, self.now);
        session.last_heartbeat = self.now;
        let interval = session.heartbeat_interval().unwrap_or_default();
        let next = interval.min(session.patience.next_look());
        self.unproven.remove(&id);
        self.check_within(next);
        tracing::debug!(peer = self.peer_of(id).map(display), "session established");
    }

    /// Keeps one session for each peer node, even when both sides dial at once.
    ///
    /// Only a dialler gives a session up, and only before confirming it, so no session that is
    /// in use is lost. Of two that cross, the one that is confirmed already or was dialled by
    /// the lower node id stays.
    fn decide_sessions_with(&mut self, node: NodeId) {
        for id in self.undecided.clone() {
            let Some(Session { stage: Stage::Proven(known, until), .. }) = self.sessions.get(&id)
            else {
                continue;
            };
            let (peer, welcome) = (**known).clone();
            let patience = until.saturating_duration_since(self.now);
            let yields = node != self.node
                && !patience.is_zero()
                && (welcome.acquainted || self.node > node);
            let kept = match self.by_node.get(&node) {
                _ if peer.node != node => continue,
                Some(&existing) => existing,
                None if yields && self.is_being_dialled_by(node) => {
                    self.check_within(patience);
                    continue;
                }
                None => id,
            };
            self.undecided.remove(&id);
            for route in self.routes.values_mut().filter(|route| route.session == id) {
                *route = Route { session: kept, listener: Some(welcome.listener) };
            }
            if kept == id {
                self.establish(id, peer);
                self.tell(id, &Message::Heartbeat);
                self.introduce(id);
                self.ready.insert(id);
            } else {
                self.sessions.remove(&id);
                self.network.close(id);
            }
            self.wake_connections_awaiting_session(id);
        }
    }

    fn is_being_dialled_by(&self, node: NodeId) -> bool {
        let mut unproven = self.unproven.iter().filter_map(|id| self.sessions.get(id));
        unproven.any(|session| session.claimed_node() == Some(node))
    }

    /// Sends due heartbeats and ends silent sessions.
    pub(super) fn check_sessions(&mut self) {
        let undecided = self.undecided.iter().filter_map(|id| self.sessions.get(id));
        for node in undecided.filter_map(Session::claimed_node).collect::<Vec<_>>() {
            self.decide_sessions_with(node);
        }
        for id in self.sessions.keys().copied().collect::<Vec<_>>() {
            let now = self.now;
            if self.sessions.get_mut(&id).is_some_and(|it| it.patience.has_run_out(now)) {
                // A sign of life may have come since the sockets were last polled.
                self.serve_session(id);
            }
            let Some(session) = self.sessions.get_mut(&id) else { continue };
            if session.patience.has_run_out(now) {
                let error =
                    session.timed_out(self.settings.connect_timeout, self.settings.peer_timeout);
                self.end_session(id, &error);
                continue;
            }
            let mut next = session.patience.next_look();
            if let Some(interval) = session.heartbeat_interval() {
                // A little early, so that many sessions come to share one wake-up.
                if now - session.last_heartbeat >= interval / 2 {
                    session.send_heartbeat(now);
                    self.unwritten.insert(id);
                }
                next = next.min(session.last_heartbeat + interval - now);
            }
            self.check_within(next);
        }
    }

    pub(super) fn write_sessions(&mut self) {
        while let Some(id) = self.unwritten.pop_first() {
            if let Some(session) = self.sessions.get_mut(&id)
                && let Err(error) = session.write(id, &mut *self.network)
            {
                self.end_session(id, &error);
            }
        }
    }

    pub(super) fn end_session(&mut self, id: SocketId, error: &Error) {
        let established = self.peer_of(id);
        let Some(mut session) = self.sessions.remove(&id) else { return };
        let peer = established.clone().or_else(|| session.stranger());
        match (session.channel.side(), error.kind()) {
            // No connection exists that could report it.
            (Side::Listener, ErrorKind::Refused | ErrorKind::Unauthenticated) => {
                self.note_refusal("a peer", peer, error);
            }
            (_, ErrorKind::PeerSilent | ErrorKind::PresumedDead | ErrorKind::Protocol)
                if session.peer().is_some() && self.may_warn() =>
            {
                tracing::warn!(peer = peer.map(display), %error, "lost a peer");
            }
            _ => tracing::debug!(peer = peer.map(display), %error, "session ended"),
        }
        session.say_goodbye(error);
        let _ = session.write(id, &mut *self.network);
        self.network.close(id);
        self.unproven.remove(&id);
        self.undecided.remove(&id);
        self.routes.retain(|_, route| route.session != id);
        self.by_node.retain(|_, session| *session != id);
        self.fail_connections_of(id, established, error);
        self.retire_xrc_senders_of(id);
        let claimed = session.claimed_node();
        for (port, qp) in session.xrc_receivers.into_values() {
            self.retire_xrc_receiver(port, qp);
        }
        if let Some(node) = claimed {
            self.decide_sessions_with(node);
        }
    }
}
