//! Calls and replies that travel in batches.
//!
//! If all that a caller has in flight shared a packet, the two sides would take turns to be idle.
//! So a caller posts a packet once it holds half of them, and a batch's replies leave together as
//! soon as the last has been made. Where a post is a system call, the larger packet pays better.

use verbline_transport::{unusually, usually};

use super::frames::fill;
use super::{CallId, Worker};
use crate::proto::mux::Key;
use crate::wire::channel::{NamedHead, Timeout};
use crate::wire::packet::{FRAME_HEADER_LEN, Frame, FrameKind, Token};

/// Fewer calls than this are not worth a packet while more are being made.
pub(super) const LEAST_BATCH: usize = 8;
/// What that many take at least, and more than a lone call of one cache line.
pub(super) const LEAST_BATCH_LEN: usize = LEAST_BATCH * 2 * FRAME_HEADER_LEN;

impl Worker {
    /// Adds a call to the packet that is being packed, if there is one and nothing is in the way.
    #[inline(always)]
    pub(super) fn pack_call(
        &mut self,
        token: Token,
        method: &str,
        request: &[u8],
        timeout: Timeout,
    ) -> Option<CallId> {
        let connection = self.connections.get_mut(token)?;
        let packet = connection.link.as_mut()?.open.as_mut()?;
        let len = NamedHead::LEN + request.len();
        let fits =
            usually(request.len() <= connection.max_message_len) && usually(packet.fits(len));
        let mux = match &mut connection.mux {
            Some(mux) if fits && connection.listed.due && self.outlets.packing => mux,
            _ => return unusually(None),
        };
        let (id, alias) = mux.prepare_call(method, request.len())?;
        packet.add(FrameKind::Call, len, fill(&NamedHead::encode(id, alias, timeout.0), request));
        let key = mux.commit_timed_call(id, request.len(), timeout);
        packet.calls += 1;
        if 2 * packet.calls >= mux.channels() && packet.calls >= LEAST_BATCH {
            self.send_batch(token);
        }
        Some(CallId(key))
    }

    /// Like [`pack_call`](Self::pack_call), for a reply. Returns whether it did.
    #[inline(always)]
    pub(super) fn pack_reply(&mut self, key: Key, reply: &[u8]) -> bool {
        let Some(connection) = self.connections.get_mut(key.connection) else { return false };
        let Some(packet) = connection.link.as_mut().and_then(|link| link.open.as_mut()) else {
            return false;
        };
        let head = key.id().head();
        let len = head.len() + reply.len();
        let fits = usually(reply.len() <= connection.max_message_len) && usually(packet.fits(len));
        let mux = match &mut connection.mux {
            Some(mux) if fits && connection.listed.due && self.outlets.packing => mux,
            _ => return unusually(false),
        };
        if !usually(mux.prepare_reply(key)) {
            return false;
        }
        packet.add(FrameKind::Reply, len, fill(&head, reply));
        mux.commit_reply(key.id(), &mut self.ledger);
        true
    }

    /// If `frames` begins with a batch, has the answer to its first wait for the others. Sent alone
    /// it would break every batch in two, again at each round.
    #[inline(never)]
    pub(super) fn hold_first_send(&mut self, token: Token, frames: &[u8]) {
        let first = Frame::decode_as(FrameKind::Call, frames)
            .or_else(|| Frame::decode_as(FrameKind::Reply, frames));
        if let Some((body, rest)) = first
            && rest.len() >= (LEAST_BATCH - 1) * (FRAME_HEADER_LEN + body.len())
            && let Some(connection) = self.connections.get_mut(token)
        {
            connection.last_prompt_turn = self.turn;
        }
    }

    #[inline(never)]
    pub(super) fn send_batch(&mut self, token: Token) {
        let link = self.connections.get_mut(token).and_then(|connection| connection.link.as_mut());
        // With its last credit, a packet must stay open for what follows.
        if let Some(link) = link.filter(|link| link.credits.can_send_two()) {
            let mut outlet = self.outlets.of(link);
            if !outlet.queue.posts_are_costly() {
                link.dispatch(&mut outlet);
            }
        }
    }
}
