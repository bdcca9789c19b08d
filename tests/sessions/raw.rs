//! A session's bytes, written from docs/wire-format.md without the library's help.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

pub const HEARTBEAT: &[u8] = &[0];
/// No name and no address.
pub const INTRODUCE: &[u8] = &[9, 0, 0];
pub const WELCOME: u8 = 10;
pub const GOODBYE: u8 = 11;

/// Versions 1 to 1, no features, a node id, a nonce, a timeout of 60 s and no offers.
pub fn greeting(has_key: bool) -> Vec<u8> {
    vec![1, 1, 0, 7, 7, 8, 8, has_key.into(), 0xe0, 0xd4, 3, 0]
}

pub struct Raw {
    pub stream: TcpStream,
    saw_magic: bool,
}

impl Raw {
    pub fn dial(address: SocketAddr) -> Self {
        Self::over(TcpStream::connect(address).unwrap())
    }

    pub fn over(mut stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.write_all(b"VERBLINE").unwrap();
        Self { stream, saw_magic: false }
    }

    /// A session without a key.
    pub fn established(address: SocketAddr) -> Self {
        let mut raw = Self::dial(address);
        raw.send(&greeting(false));
        raw.send(INTRODUCE);
        assert_eq!([(); 2].map(|()| raw.receive().unwrap())[1][0], WELCOME);
        raw.send(HEARTBEAT);
        raw
    }

    pub fn send(&mut self, message: &[u8]) {
        self.stream.write_all(&framed(message)).unwrap();
    }

    /// `None` once the other side has closed.
    pub fn receive(&mut self) -> Option<Vec<u8>> {
        if !std::mem::replace(&mut self.saw_magic, true) {
            assert_eq!(self.read(8)?, b"VERBLINE");
        }
        let len = self.read(2)?;
        self.read(u16::from_le_bytes([len[0], len[1]]).into())
    }

    fn read(&mut self, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        let outcome = self.stream.read_exact(&mut bytes).map_err(|error| error.kind());
        assert_ne!(outcome, Err(std::io::ErrorKind::WouldBlock), "the other side says nothing");
        outcome.ok().map(|()| bytes)
    }
}

pub fn framed(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u16).to_le_bytes(), message].concat()
}

fn hmac(key: &[u8], parts: &[&[u8]]) -> Vec<u8> {
    let mac = Hmac::<Sha256>::new_from_slice(key).unwrap();
    mac.chain_update(parts.concat()).finalize().into_bytes().to_vec()
}

pub fn session_key(secret: &[u8], dialler: &[u8], listener: &[u8]) -> Vec<u8> {
    let len = |greeting: &[u8]| (greeting.len() as u64).to_le_bytes();
    hmac(secret, &[b"verbline session key", &len(dialler), dialler, &len(listener), listener])
}

pub fn tagged(key: &[u8], sender: u8, number: u64, message: &[u8]) -> Vec<u8> {
    [message, &hmac(key, &[&[sender], &number.to_le_bytes(), message])[..16]].concat()
}
