//! Starting a set-up again on the next transport, when the chosen one turns out not to work.
//!
//! The session remembers it, so only the first connections to a peer wait to find out.

use super::Control;
use super::connections::{Role, Stage};
use super::mail::{Mail, Serial};
use crate::wire::control::Farewell;
use crate::{ConnectOptions, Error};

impl Control {
    /// Acts on a failure of the path, and returns whether that has dealt with it. Once a worker
    /// has the connection, only that worker knows whether it is too late.
    pub(super) fn try_fall_back(&mut self, serial: Serial, why: &Error) -> bool {
        let Some(connection) = self.connections.get(&serial).filter(|each| each.has_fallback)
        else {
            return false;
        };
        match connection.stage {
            Stage::AwaitingQp | Stage::AwaitingAccept => {
                self.fall_back(serial, serial, why);
                return true;
            }
            Stage::Attached => {
                self.mail(connection.worker, Mail::PathFailed { serial, error: why.clone() });
            }
            _ => {}
        }
        false
    }

    /// Ends the set-up `old` and starts `new` in its place.
    pub(super) fn fall_back(&mut self, old: Serial, new: Serial, why: &Error) {
        let Some(connection) = self.connections.get(&old) else { return };
        let Role::Connecting { address, token, worker } = &connection.role else { return };
        let session = self.sessions.get_mut(&connection.session);
        if let Some(choice) = session.and_then(|session| session.choices.get_mut(&connection.kind))
            && choice.port == connection.port
            && let Some(tried) = self.ports.pass_over(choice, why)
        {
            self.note_fallback(connection.session, tried, why);
        }
        let options = ConnectOptions {
            qp: Some(connection.kind),
            worker: *worker,
            peer_name: connection.peer_name.clone(),
        };
        let (owner, token, address) = (connection.worker, *token, address.clone());
        let tried = Some((connection.port, why.clone()));
        self.say_farewell(old, Farewell::new(why, 0));
        self.remove_connection(old);
        self.connect(new, owner, token, address, &options);
        self.connections.entry(new).and_modify(|connection| connection.tried = tried);
    }
}
