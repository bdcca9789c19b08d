//! Following a port whose address comes, goes or changes, here or on a peer.

use super::Control;
use super::network::SocketId;
use super::session::Stage;
use crate::wire::control::Offer;

impl Control {
    /// What a peer says now replaces what its greeting said.
    #[allow(dead_code)]
    pub(super) fn on_offers(&mut self, id: SocketId, offers: Vec<Offer>) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        if let Stage::Established(greeting) = &mut session.stage {
            greeting.offers = offers;
            session.choices.clear();
        }
    }
}
