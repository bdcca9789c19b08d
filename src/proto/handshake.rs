//! How two nodes come to trust a session.
//!
//! ```text
//! dialler                      listener
//!   Greeting (nonce)  ->
//!                       <-  Greeting (nonce)
//!   Introduce         ->
//!                       <-  Welcome or Goodbye
//!   Heartbeat         ->
//! ```
//!
//! The session key is derived from the shared key and both greetings, so each side's second message
//! proves that it holds the key now and saw the same parameters. The dialler proves first, so a
//! stranger who dials gets nothing to test guesses against. The listener always answers a greeting,
//! so that the dialler can tell its user exactly why the two do not fit.

use serde::Deserialize;

use super::channel::{Channel, Side};
use crate::wire::control::{Cause, Greeting, Introduction, Message, Text, Versions, Welcome};
use crate::{Error, ErrorKind, SharedKey};

/// A message that is only a tag of zeros. It tells a dialler that its proof failed, and no more.
const BLANK_TAG: [u8; 18] = [16, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// A message of no bytes. It has no tag, since it goes to a dialler that is not proven.
const NO_ROOM: [u8; 2] = [0, 0];
pub(crate) const CROWDED: &str = "too many handshakes are under way; try again";

pub(crate) enum Handshake {
    Opened(Box<Opening>),
    /// The peer has said who it is.
    Greeted(Greeting),
    /// On the listener: the dialler has yet to say that it keeps the session.
    Unconfirmed(Greeting),
}

/// What this side says of itself.
pub(crate) struct Opening {
    pub greeting: Greeting,
    pub introduction: Introduction,
}

/// What a handshake has learnt of the peer.
#[derive(Debug)]
pub(crate) enum Progress {
    /// On the listener: the dialler is proven, and waits for a welcome or a goodbye.
    Applied(Greeting, Introduction),
    /// On the dialler, which sends a heartbeat if it wants to keep the session.
    Welcomed(Greeting, Welcome),
    /// On the listener: that heartbeat has come.
    Confirmed(Greeting),
}

impl Handshake {
    pub fn begin(channel: &mut Channel, ours: Opening) -> Self {
        if channel.side() == Side::Dialler {
            channel.send(&ours.greeting);
        }
        Self::Opened(Box::new(ours))
    }

    /// Who the peer says it is.
    pub fn claimed_peer(&self) -> Option<&Greeting> {
        match self {
            Self::Greeted(peer) | Self::Unconfirmed(peer) => Some(peer),
            Self::Opened(_) => None,
        }
    }

    /// On the listener: tells a dialler that is not proven that its handshake has to make way.
    pub fn turn_away(&self, channel: &mut Channel) {
        if let Self::Opened(ours) = self {
            channel.send(&ours.greeting);
        }
        channel.output.extend(NO_ROOM);
    }

    /// Reads what it can, and stops at whatever the caller has to act on.
    pub fn advance(
        &mut self,
        channel: &mut Channel,
        key: Option<&SharedKey>,
    ) -> Result<Option<Progress>, Error> {
        let side = channel.side();
        if let Self::Opened(ours) = self {
            let Some(peer) = exchange_greetings(channel, ours, key)? else { return Ok(None) };
            *self = Self::Greeted(peer);
        }
        if side == Side::Dialler && channel.input.starts_with(&NO_ROOM) {
            return Err(dismissal(Cause::REFUSED, &Text::new(CROWDED)));
        }
        let received = channel.receive().inspect_err(|error| {
            if side == Side::Listener && error.kind() == ErrorKind::Unauthenticated {
                channel.output.extend(BLANK_TAG);
            }
        });
        let Some((message, _)) = received? else { return Ok(None) };
        Ok(Some(match (&*self, side, message) {
            (Self::Greeted(peer), Side::Listener, Message::Introduce(introduction)) => {
                let applied = Progress::Applied(peer.clone(), introduction);
                *self = Self::Unconfirmed(peer.clone());
                applied
            }
            (Self::Greeted(peer), Side::Dialler, Message::Welcome(welcome)) => {
                Progress::Welcomed(peer.clone(), welcome)
            }
            (Self::Unconfirmed(peer), _, Message::Heartbeat) => Progress::Confirmed(peer.clone()),
            (.., Message::Goodbye { cause, reason }) => return Err(dismissal(cause, &reason)),
            _ => return Err(Error::protocol("a message out of turn in the handshake")),
        }))
    }
}

/// What a peer's goodbye means to this side.
pub(crate) fn dismissal(cause: Cause, reason: &Text) -> Error {
    match cause {
        Cause::REFUSED => Error::new(ErrorKind::Refused, format!("the peer refused: {reason}")),
        Cause::SILENCE => Error::presumed_dead(),
        _ => Error::new(ErrorKind::Aborted, format!("the peer ended the session: {reason}")),
    }
}

fn exchange_greetings(
    channel: &mut Channel,
    ours: &Opening,
    key: Option<&SharedKey>,
) -> Result<Option<Greeting>, Error> {
    // The rest is read only once it is known to be in a version of ours.
    let Some((versions, heard)) = channel.receive::<Versions>()? else { return Ok(None) };
    let side = channel.side();
    let sent = match side {
        Side::Dialler => postcard::to_stdvec(&ours.greeting).expect("a greeting is plain data"),
        Side::Listener => channel.send(&ours.greeting),
    };
    check_versions(ours.greeting.versions, versions)?;
    let peer = Greeting::deserialize(&mut postcard::Deserializer::from_bytes(&heard))
        .map_err(|error| Error::protocol(format_args!("an unreadable greeting ({error})")))?;
    check_keys(side, key.is_some(), peer.has_key)?;
    if let Some(key) = key {
        let transcript = if side == Side::Dialler { [&sent, &heard] } else { [&heard, &sent] };
        channel.use_key(key.secret(), transcript.map(Vec::as_slice));
    }
    if side == Side::Dialler {
        channel.send(&Message::Introduce(ours.introduction.clone()));
    }
    Ok(Some(peer))
}

fn check_versions(ours: Versions, peer: Versions) -> Result<(), Error> {
    if ours.oldest.max(peer.oldest) <= ours.newest.min(peer.newest) {
        return Ok(());
    }
    let message = format!(
        "the peer speaks protocol versions {} to {} and this side {} to {}; upgrade the older",
        peer.oldest, peer.newest, ours.oldest, ours.newest
    );
    Err(Error::new(ErrorKind::Refused, message))
}

fn check_keys(side: Side, we_have_one: bool, peer_has_one: bool) -> Result<(), Error> {
    let other = if side == Side::Dialler { "listener" } else { "dialler" };
    let problem = match (we_have_one, peer_has_one) {
        (false, false) | (true, true) => return Ok(()),
        (false, true) => format!("the {other} requires a shared key and this side has none"),
        (true, false) => format!("this side requires a shared key and the {other} has none"),
    };
    Err(Error::new(ErrorKind::Unauthenticated, format!("{problem}; give both sides the same one")))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the listener makes of a dialler, with `meddle` applied to the greeting on its way, and
    /// all that it answered to the proof.
    fn apply(secrets: [u8; 2], meddle: impl FnOnce(&mut [u8])) -> (Result<(), ErrorKind>, Vec<u8>) {
        let keys = secrets.map(|secret| SharedKey::new([secret; 16]).unwrap());
        let [(mut dialler, mut near), (mut listener, mut far)] = [Side::Dialler, Side::Listener]
            .map(|side| {
                let greeting = Greeting { has_key: true, peer_timeout_ms: 5, ..Greeting::sample() };
                let mut channel = Channel::new(side);
                let opening = Opening { greeting, introduction: Introduction::default() };
                (Handshake::begin(&mut channel, opening), channel)
            });
        meddle(&mut near.output);
        far.input.append(&mut near.output);
        assert!(listener.advance(&mut far, Some(&keys[1])).unwrap().is_none());
        near.input.append(&mut far.output);
        assert!(dialler.advance(&mut near, Some(&keys[0])).unwrap().is_none());
        assert!(near.input.is_empty(), "the listener says no more than its greeting");
        far.input.append(&mut near.output);
        let progress = listener.advance(&mut far, Some(&keys[1])).map_err(|error| error.kind());
        (progress.map(|it| assert!(matches!(it, Some(Progress::Applied(..))))), far.output)
    }

    #[test]
    fn a_dialler_with_another_key_gets_nothing_that_depends_on_ours() {
        assert_eq!(apply([1, 1], |_| ()), (Ok(()), Vec::new()));
        assert_eq!(apply([1, 2], |_| ()), (Err(ErrorKind::Unauthenticated), BLANK_TAG.to_vec()));
    }

    #[test]
    fn a_parameter_changed_on_the_way_fails_the_proof() {
        let lengthen_timeout = |bytes: &mut [u8]| bytes[bytes.len() - 2] = 99;
        assert_eq!(apply([1, 1], lengthen_timeout).0, Err(ErrorKind::Unauthenticated));
    }
}
