//! Both ends of a session, with someone on the wire who cuts, changes, replays and reflects.

use verbline_fuzz::{Input, target};

use super::plausible;
use crate::proto::channel::{Channel, Side};
use crate::proto::handshake::{Handshake, Opening, Progress};
use crate::wire::control::{Greeting, Introduction, ListenerKey, Message, VERSIONS, Welcome};
use crate::{Error, SharedKey};

target!(fuzz_handshake, run: handshake, seeds: 4000, heap: 1 << 20);

/// All that one end says in its handshake.
#[derive(Clone, Debug, PartialEq)]
struct Claims(Greeting, Introduction);

struct End {
    channel: Channel,
    handshake: Handshake,
    key: Option<SharedKey>,
    claims: Claims,
    peer: Option<Claims>,
    established: bool,
    failed: bool,
    sent: Vec<Message>,
    heard: Vec<Message>,
}

impl End {
    fn new(side: Side, claims: Claims, secret: Option<u8>) -> Self {
        let key = secret.map(|secret| SharedKey::new([secret; 32]).unwrap());
        let (mut channel, Claims(greeting, introduction)) = (Channel::new(side), claims.clone());
        let handshake = Handshake::begin(&mut channel, Opening { greeting, introduction });
        let (peer, established, failed, sent, heard) = Default::default();
        Self { channel, handshake, key, claims, peer, established, failed, sent, heard }
    }

    fn take(&mut self, bytes: &[u8]) {
        if self.failed {
            return;
        }
        self.channel.input.extend(bytes);
        if let Err(error) = self.read() {
            assert!(!error.to_string().contains(char::is_control), "{error}");
            self.failed = true;
        }
    }

    fn read(&mut self) -> Result<(), Error> {
        let Self { channel, handshake, key, claims, peer, established, heard, .. } = self;
        while !*established {
            match handshake.advance(channel, key.as_ref())? {
                None => return Ok(()),
                Some(Progress::Applied(greeting, introduction)) => {
                    assert_eq!(peer.replace(Claims(greeting, introduction)), None);
                    let (listener, introduction) = (ListenerKey(1), claims.1.clone());
                    let welcome = Welcome { listener, acquainted: false, introduction };
                    channel.send(&Message::Welcome(welcome));
                }
                Some(Progress::Welcomed(greeting, welcome)) => {
                    (*peer, *established) = (Some(Claims(greeting, welcome.introduction)), true);
                    channel.send(&Message::Heartbeat);
                }
                Some(Progress::Confirmed(greeting)) => {
                    assert_eq!(peer.as_ref().map(|claims| &claims.0), Some(&greeting));
                    *established = true;
                }
            }
        }
        while let Some((message, _)) = channel.receive::<Message>()? {
            let again = postcard::to_stdvec(&message).unwrap();
            assert_eq!(postcard::from_bytes(&again).as_ref(), Ok(&message));
            heard.push(message);
        }
        Ok(())
    }
}

/// Moves up to `most` bytes that one end has written to the other, and returns them.
fn carry(ends: &mut [End; 2], from: usize, most: usize) -> Vec<u8> {
    let output = &mut ends[from].channel.output;
    let bytes: Vec<_> = output.drain(..most.min(output.len())).collect();
    ends[1 - from].take(&bytes);
    bytes
}

fn handshake(input: &mut Input<'_>) {
    let (one, other) = (Some(1), Some(2));
    let secrets = input.pick(&[
        [one; 2],
        [one; 2],
        [None; 2],
        [None; 2],
        [one, other],
        [one, None],
        [None, one],
    ]);
    let lies = input.one_in(8);
    let mut end = |side, secret: Option<u8>| {
        let mut greeting = plausible::<Greeting>(input)?;
        greeting.offers.truncate(4);
        if !lies {
            (greeting.versions, greeting.has_key) = (VERSIONS, secret.is_some());
        }
        Some(End::new(side, Claims(greeting, plausible(input).unwrap_or_default()), secret))
    };
    let (Some(dialler), Some(listener)) =
        (end(Side::Dialler, secrets[0]), end(Side::Listener, secrets[1]))
    else {
        return;
    };

    let (mut ends, mut overheard) = ([dialler, listener], vec![Vec::new()]);
    let meddles = input.any::<bool>();
    for _ in 0..input.within(0..=60) {
        let side = input.within(0..=1);
        let End { channel, established, sent, .. } = &mut ends[side];
        match input.within(0..=if meddles { 18 } else { 15 }) {
            0..8 => overheard.push(carry(&mut ends, side, usize::MAX)),
            8..11 => overheard.push(carry(&mut ends, side, input.within(1..=40))),
            11..16 => {
                if let Some(message) = (*established || lies).then(|| plausible(input)).flatten() {
                    channel.send(&message);
                    sent.push(message);
                }
            }
            16 => input.damage(&mut channel.output),
            17 => channel.output.extend(input.pick(&overheard)),
            _ => {
                let body = input.bytes(64);
                channel.output.extend((body.len() as u16).to_le_bytes().iter().chain(body));
            }
        }
    }
    (0..6).for_each(|turn| drop(carry(&mut ends, turn % 2, usize::MAX)));

    for (end, other) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
        assert!(end.peer.is_none() || end.key.is_none() || secrets[0] == secrets[1]);
        if end.key.is_some() && !lies {
            assert!(other.sent.starts_with(&end.heard), "a message was forged");
            assert!(end.peer.as_ref().is_none_or(|claims| *claims == other.claims));
        }
        if !lies && !meddles {
            assert_eq!(end.established, secrets[0] == secrets[1]);
            assert_eq!(end.heard, other.sent);
        }
    }
}
