//! Who gets a handshake and a session: the limits, and the program's hook.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::control::Control;
use crate::control::network::{Ends, SocketId};
use crate::proto::channel::Side;
use crate::proto::handshake::CROWDED;
use crate::wire::control::{ListenerKey, NodeId};
use crate::{Applicant, Error, ErrorKind};

/// Accepted sockets that are not yet sessions. Beyond this an old one makes way, so that idle
/// strangers cannot keep a real peer out.
const MAX_HANDSHAKES: usize = 512;

impl Control {
    pub(in crate::control) fn begin_handshake(
        &mut self,
        id: SocketId,
        ends: Ends,
        listener: ListenerKey,
    ) {
        // A real peer needs descriptors for its links too, so strangers must leave most of them.
        let limit = MAX_HANDSHAKES.min(self.network.most_sockets() / 4);
        if self.unproven.len() >= limit
            && let Some(greediest) = self.oldest_handshake_of_busiest_host()
        {
            self.end_session(greediest, &Error::new(ErrorKind::Exhausted, CROWDED));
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
            hook.ask(&Applicant { address: ends.peer, name, node: crate::NodeId(node.0) })?;
            session.admitted = true;
        }
        Ok(())
    }
}
