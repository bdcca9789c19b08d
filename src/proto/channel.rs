//! A session's byte stream, cut into messages and, under a key, authenticated.
//!
//! Each direction begins with the magic. A message is a 16-bit little-endian length and that many
//! bytes, of which the last 16 are a tag once a key is in use. The tag covers the direction, the
//! message's number and its bytes, so none can be changed, replayed, reflected or left out.

use hmac::{Hmac, KeyInit, Mac};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::Sha256;

use crate::wire::control::MAGIC;
use crate::{Error, ErrorKind};

const LENGTH_LEN: usize = 2;
const TAG_LEN: usize = 16;
const MAX_MESSAGE_LEN: usize = 8192;

/// Which end of the session this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Dialler = 0,
    Listener = 1,
}

impl Side {
    pub fn opposite(self) -> Self {
        if self == Self::Dialler { Self::Listener } else { Self::Dialler }
    }
}

pub(crate) struct Channel {
    side: Side,
    key: Option<Vec<u8>>,
    sent: u64,
    received: u64,
    saw_magic: bool,
    /// Bytes from the socket that are not yet a whole message.
    pub input: Vec<u8>,
    /// Bytes for the socket.
    pub output: Vec<u8>,
}

impl Channel {
    pub fn new(side: Side) -> Self {
        let output = MAGIC.to_vec();
        Self { side, key: None, sent: 0, received: 0, saw_magic: false, input: Vec::new(), output }
    }

    pub fn side(&self) -> Side {
        self.side
    }

    /// Tags all messages from now on, with a key that depends on `secret` and `transcript`.
    pub fn use_key(&mut self, secret: &[u8], transcript: [&[u8]; 2]) {
        let mut derivation = mac(secret).chain_update(b"verbline session key");
        for message in transcript {
            derivation.update(&(message.len() as u64).to_le_bytes());
            derivation.update(message);
        }
        self.key = Some(derivation.finalize().into_bytes().to_vec());
    }

    /// Queues a message, and returns its bytes.
    pub fn send(&mut self, message: &impl Serialize) -> Vec<u8> {
        let body = postcard::to_stdvec(message).expect("control messages are plain data");
        let tag = self.tag(self.side, self.sent, &body).map(|tag| tag.finalize().into_bytes());
        let tag = tag.as_ref().map_or(&[][..], |tag| &tag[..TAG_LEN]);
        self.output.extend(((body.len() + tag.len()) as u16).to_le_bytes());
        self.output.extend(body.iter().chain(tag));
        self.sent += 1;
        body
    }

    /// Takes the next whole message from the input, with its bytes.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<(T, Vec<u8>)>, Error> {
        let Some(mut body) = self.next_frame()? else { return Ok(None) };
        if self.key.is_some() {
            let tag = body.split_off(body.len().saturating_sub(TAG_LEN));
            let expected = self.tag(self.side.opposite(), self.received, &body);
            if tag.len() != TAG_LEN
                || expected.is_none_or(|e| e.verify_truncated_left(&tag).is_err())
            {
                let message =
                    "the peer's key is not the same as ours; give both sides the same one";
                return Err(Error::new(ErrorKind::Unauthenticated, message));
            }
        }
        self.received += 1;
        let (message, _later_fields) = postcard::take_from_bytes(&body)
            .map_err(|error| Error::protocol(format_args!("an unreadable message ({error})")))?;
        Ok(Some((message, body)))
    }

    fn next_frame(&mut self) -> Result<Option<Vec<u8>>, Error> {
        if !self.saw_magic {
            if !self.input.iter().zip(MAGIC).all(|(got, expected)| got == expected) {
                let message = "what answers there is not Verbline; check the port";
                return Err(Error::new(ErrorKind::Protocol, message));
            }
            if self.input.len() < MAGIC.len() {
                return Ok(None);
            }
            self.input.drain(..MAGIC.len());
            self.saw_magic = true;
        }
        let Some((&length, rest)) = self.input.split_first_chunk() else { return Ok(None) };
        let len = usize::from(u16::from_le_bytes(length));
        if len > MAX_MESSAGE_LEN {
            return Err(Error::protocol(format_args!("a control message of {len} bytes")));
        }
        let frame = rest.get(..len).map(<[u8]>::to_vec);
        if frame.is_some() {
            self.input.drain(..LENGTH_LEN + len);
        }
        Ok(frame)
    }

    fn tag(&self, sender: Side, number: u64, body: &[u8]) -> Option<Hmac<Sha256>> {
        let tag = mac(self.key.as_ref()?).chain_update([sender as u8]);
        Some(tag.chain_update(number.to_le_bytes()).chain_update(body))
    }
}

fn mac(key: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(key).expect("HMAC takes a key of any length")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keyed(side: Side) -> Channel {
        let mut channel = Channel::new(side);
        channel.use_key(b"secret", [b"hello", b"welcome"]);
        channel
    }

    fn read_all(mut channel: Channel, bytes: &[u8]) -> Result<Vec<u32>, ErrorKind> {
        let mut messages = Vec::new();
        for &byte in bytes {
            channel.input.push(byte);
            messages.extend(channel.receive::<u32>().map_err(|e| e.kind())?.map(|(n, _)| n));
        }
        Ok(messages)
    }

    #[test]
    fn a_changed_replayed_or_reflected_message_is_refused() {
        let mut sender = keyed(Side::Dialler);
        sender.send(&1u32);
        let first = sender.output.clone();
        sender.send(&2u32);
        assert_eq!(read_all(keyed(Side::Listener), &sender.output), Ok(vec![1, 2]));

        let mut changed = first.clone();
        changed[MAGIC.len() + LENGTH_LEN] = 3;
        let replayed = [&first[..], &first[MAGIC.len()..]].concat();
        for (side, bytes) in
            [(Side::Listener, changed), (Side::Listener, replayed), (Side::Dialler, first)]
        {
            assert_eq!(read_all(keyed(side), &bytes), Err(ErrorKind::Unauthenticated));
        }
    }

    #[test]
    fn a_stranger_is_known_by_its_first_byte() {
        assert_eq!(read_all(Channel::new(Side::Dialler), b"H"), Err(ErrorKind::Protocol));
    }
}
