//! How two nodes come to trust a session.
//!
//! ```text
//! dialler                      listener
//!   Greeting (nonce)  ->
//!                       <-  Welcome (nonce), then a heartbeat
//!   a heartbeat       ->
//! ```
//!
//! The session key is derived from the shared key and both first messages, so each side's first
//! heartbeat proves that it holds the key now and saw the same parameters. The listener always
//! answers, so that the dialler can tell its user exactly why the two do not fit.

use super::channel::{Channel, Side};
use crate::wire::control::{Greeting, Message, Welcome};
use crate::{Error, ErrorKind, SharedKey};

pub(crate) enum Handshake {
    Listening,
    Greeted {
        ours: Greeting,
        sent: Vec<u8>,
    },
    /// The peer has said who it is, and has yet to prove it.
    Introduced(Box<Acquaintance>),
}

/// What a handshake learns.
#[derive(Clone, Debug)]
pub(crate) struct Acquaintance {
    pub peer: Greeting,
    pub welcome: Welcome,
}

impl Handshake {
    pub fn dial(channel: &mut Channel, ours: Greeting) -> Self {
        let sent = channel.send(&ours);
        Self::Greeted { ours, sent }
    }

    /// Who the peer says it is.
    pub fn claimed_peer(&self) -> Option<&Greeting> {
        match self {
            Self::Introduced(acquaintance) => Some(&acquaintance.peer),
            Self::Listening | Self::Greeted { .. } => None,
        }
    }

    /// Reads what it can, and returns the peer once it is proven. A dialler that wants to keep the
    /// session then sends a heartbeat. `welcome` is called on a listener only.
    pub fn advance(
        &mut self,
        channel: &mut Channel,
        key: Option<&SharedKey>,
        welcome: impl FnOnce(&Greeting) -> Welcome,
    ) -> Result<Option<Acquaintance>, Error> {
        match self {
            Self::Listening => {
                let Some((peer, heard)) = channel.receive::<Greeting>()? else { return Ok(None) };
                let welcome = welcome(&peer);
                let sent = channel.send(&welcome);
                agree(channel, &welcome.greeting, &peer, key, [&heard, &sent])?;
                channel.send(&Message::Heartbeat);
                *self = Self::Introduced(Box::new(Acquaintance { peer, welcome }));
            }
            Self::Greeted { ours, sent } => {
                let Some((welcome, heard)) = channel.receive::<Welcome>()? else { return Ok(None) };
                agree(channel, ours, &welcome.greeting, key, [sent, &heard])?;
                let peer = welcome.greeting.clone();
                *self = Self::Introduced(Box::new(Acquaintance { peer, welcome }));
            }
            Self::Introduced(_) => {}
        }
        match (channel.receive()?, self) {
            (None, _) => Ok(None),
            (Some((Message::Heartbeat, _)), Self::Introduced(known)) => Ok(Some((**known).clone())),
            _ => Err(Error::protocol("a request before the handshake ended")),
        }
    }
}

fn agree(
    channel: &mut Channel,
    ours: &Greeting,
    peer: &Greeting,
    key: Option<&SharedKey>,
    transcript: [&[u8]; 2],
) -> Result<(), Error> {
    if ours.oldest_version.max(peer.oldest_version) > ours.newest_version.min(peer.newest_version) {
        let message = format!(
            "the peer speaks protocol versions {} to {} and this side {} to {}; upgrade the older",
            peer.oldest_version, peer.newest_version, ours.oldest_version, ours.newest_version
        );
        return Err(Error::new(ErrorKind::Refused, message));
    }
    let other = if channel.side() == Side::Dialler { "listener" } else { "dialler" };
    let problem = match (key, peer.has_key) {
        (None, false) => return Ok(()),
        (Some(key), true) => {
            channel.use_key(key.secret(), transcript);
            return Ok(());
        }
        (None, true) => format!("the {other} requires a shared key and this side has none"),
        (Some(_), false) => format!("this side requires a shared key and the {other} has none"),
    };
    Err(Error::new(ErrorKind::Unauthenticated, format!("{problem}; give both sides the same one")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::control::{ListenerKey, NodeId};

    fn greeting(versions: [u16; 2], has_key: bool) -> Greeting {
        Greeting {
            oldest_version: versions[0],
            newest_version: versions[1],
            features: 0,
            node: NodeId([1, 2]),
            nonce: [3, 4],
            has_key,
            peer_timeout_ms: 5,
            offers: Vec::new(),
        }
    }

    /// What the dialler makes of a listener, with `meddle` applied to the greeting on its way.
    fn dial(
        secrets: [Option<u8>; 2],
        listener_versions: [u16; 2],
        meddle: impl FnOnce(&mut [u8]),
    ) -> Result<bool, ErrorKind> {
        let keys = secrets.map(|secret| Some(SharedKey::new([secret?; 16]).unwrap()));
        let (mut ours, mut theirs) = (Channel::new(Side::Dialler), Channel::new(Side::Listener));
        let mut dialler = Handshake::dial(&mut ours, greeting([1, 1], keys[0].is_some()));
        meddle(&mut ours.output);
        theirs.input.append(&mut ours.output);
        let greeting = greeting(listener_versions, keys[1].is_some());
        let welcome =
            |_: &Greeting| Welcome { greeting, listener: ListenerKey(7), acquainted: false };
        let admitted = Handshake::Listening.advance(&mut theirs, keys[1].as_ref(), welcome);
        assert!(!matches!(admitted, Ok(Some(_))), "the listener must wait for the proof");
        ours.input.append(&mut theirs.output);
        let outcome = dialler.advance(&mut ours, keys[0].as_ref(), |_| unreachable!());
        outcome.map(|peer| peer.is_some()).map_err(|error| error.kind())
    }

    #[test]
    fn only_equal_keys_or_none_at_all_make_a_session() {
        assert_eq!(dial([None, None], [1, 1], |_| ()), Ok(true));
        assert_eq!(dial([Some(1), Some(1)], [1, 1], |_| ()), Ok(true));
        for secrets in [[Some(1), Some(2)], [Some(1), None], [None, Some(1)]] {
            assert_eq!(dial(secrets, [1, 1], |_| ()), Err(ErrorKind::Unauthenticated));
        }
    }

    #[test]
    fn a_parameter_changed_on_the_way_fails_the_proof() {
        let lengthen_timeout = |bytes: &mut [u8]| bytes[bytes.len() - 2] = 99;
        assert_eq!(dial([Some(1); 2], [1, 1], lengthen_timeout), Err(ErrorKind::Unauthenticated));
    }

    #[test]
    fn a_newer_peer_is_accepted_while_it_still_speaks_our_version() {
        assert_eq!(dial([None; 2], [1, 9], |_| ()), Ok(true));
        assert_eq!(dial([None; 2], [2, 9], |_| ()), Err(ErrorKind::Refused));
    }
}
