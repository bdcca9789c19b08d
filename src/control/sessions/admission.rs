//! Who gets a handshake and a session: the limits, and the program's hook.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use crate::control::network::{Ends, SocketId};
use crate::control::{Control, mail};
use crate::proto::channel::Side;
use crate::wire::control::{ListenerKey, NodeId};
use crate::{Applicant, Error, ErrorKind};

/// Accepted sockets that are not yet sessions. Beyond this an old one makes way, so that idle
/// strangers cannot keep a real peer out.
const MAX_HANDSHAKES: usize = 512;
/// Many round trips on any network.
const IDLE_HANDSHAKE: Duration = Duration::from_secs(1);

impl Control {
    pub(in crate::control) fn begin_handshake(
        &mut self,
        id: SocketId,
        ends: Ends,
        listener: ListenerKey,
    ) {
        if self.unproven.len() >= MAX_HANDSHAKES
            && let Some(greediest) = self.oldest_handshake_of_busiest_host()
        {
            self.end_session(greediest, &too_many_handshakes());
        }
        self.unproven.insert(id);
        self.add_session(id, Side::Listener);
        self.greet(id, ends, Some(listener));
    }

    /// However fast one host knocks, it displaces only itself.
    fn oldest_handshake_of_busiest_host(&self) -> Option<SocketId> {
        let mut hosts = BTreeMap::new();
        for &id in &self.unproven {
            let host = self.sessions.get(&id).and_then(|it| it.ends).map(|ends| ends.peer.ip());
            hosts.entry(host).or_insert((0, Reverse(id))).0 += 1;
        }
        hosts.into_values().max().map(|(_, Reverse(id))| id)
    }

    /// When descriptors have run out, since strangers may be holding them.
    pub(in crate::control) fn end_idle_handshakes(&mut self) {
        for id in self.unproven.clone() {
            // It has had no heartbeat yet, so that is when it began.
            if self
                .sessions
                .get(&id)
                .is_some_and(|it| self.now - it.last_heartbeat > IDLE_HANDSHAKE)
            {
                self.end_session(id, &too_many_handshakes());
            }
        }
    }

    pub(super) fn check_room_for_peer(&self) -> Result<(), Error> {
        let limit = self.settings.max_peers;
        let established = self.sessions.values().filter(|session| session.peer().is_some());
        let accepted = established.filter(|session| session.channel.side() == Side::Listener);
        if self.sessions.len() <= limit || accepted.count() < limit {
            return Ok(());
        }
        let message = format!("the node has its limit of {limit} peers; raise `max_peers`");
        Err(Error::new(ErrorKind::Refused, message))
    }

    /// Whether the peer of a session may connect to this node, or why not. A yes is remembered.
    pub(in crate::control) fn admit(&mut self, id: SocketId, node: NodeId) -> Result<(), String> {
        if let Some(hook) = &self.settings.admit
            && let Some(session) = self.sessions.get_mut(&id).filter(|it| !it.admitted)
            && let Some(ends) = session.ends
        {
            let name = session.introduction.name.as_deref().map(str::to_owned);
            hook.ask(&Applicant { address: ends.peer, name, node: mail::NodeId(node.0) })?;
            session.admitted = true;
        }
        Ok(())
    }
}

fn too_many_handshakes() -> Error {
    Error::new(ErrorKind::Exhausted, "too many handshakes are under way; try again")
}
