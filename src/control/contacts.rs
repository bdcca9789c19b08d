//! Introducing a session's peer to a device that lets in only those it has invited.
//!
//! An invitation holds a secret, so it travels only over an established session, just ahead of
//! the request or answer that needs it.

use std::collections::btree_map::Entry;

use verbline_transport::device::{Contact, Invitation, LocalPort, Opening};

use super::Control;
use super::connections::{Connection, Role};
use super::mail::PortIndex;
use super::network::SocketId;
use super::setup::session_ended;
use crate::wire::control::{Message, TransportCode};
use crate::{Error, QpKind};

impl Control {
    /// Made on first use, and dropped with the session. `None` if the device needs none.
    fn contact(&mut self, id: SocketId, port: PortIndex) -> Result<Option<&dyn Contact>, Error> {
        let session = self.sessions.get_mut(&id).ok_or_else(session_ended)?;
        let ends = session.ends.ok_or_else(session_ended)?;
        let contact = match session.contacts.entry(port) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let device = self.ports.get(port).device()?;
                unknown.insert(device.meet(ends.local, ends.peer).map_err(Error::device)?)
            }
        };
        Ok(contact.as_deref())
    }

    /// A port as the session's peer is to know it.
    pub(super) fn port_towards(
        &mut self,
        session: SocketId,
        port: PortIndex,
    ) -> Result<LocalPort, Error> {
        if let Some(contact) = self.contact(session, port)? {
            return Ok(contact.local_port());
        }
        let ends = self.sessions.get(&session).and_then(|session| session.ends);
        self.ports.local_port(port, ends.ok_or_else(session_ended)?.local.ip())
    }

    /// Opens what the peer must reach for this connection, and tells it how.
    pub(super) fn invite(&mut self, connection: &Connection) -> Result<(), Error> {
        let Connection { session, port, .. } = *connection;
        let Some(contact) = self.contact(session, port)? else { return Ok(()) };
        let lease = connection.lease.as_ref().ok_or_else(session_ended)?;
        let opening = match (connection.kind, &connection.role) {
            (QpKind::Ud, _) => Opening::Datagrams(lease.qp.number()),
            (_, Role::Accepting(_)) => Opening::Connected,
            // The accepting side is silent until it has our first packet.
            (_, Role::Connecting { .. }) => Opening::None,
        };
        let invitation = contact.invite(opening).map_err(Error::device)?;
        let transport = self.ports.get(port).transport.into();
        self.tell(session, &Message::Invite { transport, invitation });
        Ok(())
    }

    pub(super) fn on_invite(
        &mut self,
        session: SocketId,
        transport: TransportCode,
        invitation: &Invitation,
    ) -> Result<(), Error> {
        let unwanted = || Error::protocol("an invitation on a transport that takes none");
        let port = self.ports.find(transport).ok_or_else(unwanted)?;
        match self.contact(session, port) {
            Ok(contact) => {
                contact.ok_or_else(unwanted)?.accept(invitation).map_err(Error::protocol)
            }
            Err(error) => {
                // It need not cost the session: the connection that it was for fails by itself.
                if self.may_warn() {
                    tracing::warn!(peer = self.peer_of(session).map(display), %error, "cannot take an invitation");
                }
                Ok(())
            }
        }
    }
}
