//! Taking a connection off a transport that has failed to bring its first packet.
//!
//! Credits come with that packet, so no message has left yet. The connection keeps its id and its
//! backlog, and takes a new serial, so that news of the old attempt no longer finds it.

#[cfg(test)]
mod tests;

use super::Worker;
use super::connection::Phase;
use super::packet::Receipt;
use crate::control::mail::Request;
use crate::wire::packet::Token;
use crate::{Error, QpKind};

/// For when the last resort brings no packet either.
pub(super) const DATA_PORT_ADVICE: &str = "set a data port and let it through any firewall";

impl Worker {
    /// Returns false, having done nothing, if it is too late or there is nothing else to try.
    #[cold]
    pub(super) fn fall_back(&mut self, token: Token, why: &Error) -> bool {
        let connection = self.connections.get_mut(token);
        let Some(connection) =
            connection.filter(|each| each.has_fallback && matches!(each.phase, Phase::Connecting))
        else {
            return false;
        };
        let new = self.node.commons.serials.next();
        let old = std::mem::replace(&mut connection.serial, new);
        (connection.has_fallback, connection.info, connection.watch) = Default::default();
        self.tokens.remove(&old);
        self.tokens.insert(new, token);
        if let Some(mut link) = connection.link.take() {
            let port = &mut self.outlets.ports[link.port.0];
            link.discard_open_packet(&mut port.queue);
            port.queue.post_sends();
            // They may be retired after the next try has begun.
            let nobodys = Receipt { connection: Token::RAW, messages: 0 }.tag();
            port.queue.retag(link.qp, |tag| Receipt::of(tag).connection == token, nobodys);
            link.credits.close(&mut port.pools[link.kind as usize]);
            if let Some(&qp) = port.serials.get(&link.qp).filter(|_| link.kind == QpKind::Rc) {
                self.qps.entry(qp).and_modify(|held| held.owner = None);
                self.drain_qp(qp);
            }
        }
        self.request(Request::FallBack { old, new, why: why.clone() });
        true
    }
}
