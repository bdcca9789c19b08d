//! The secret that admits a peer.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use crate::{Error, ErrorKind};

const MIN_LEN: usize = 16;
const MAX_LEN: usize = 4096;

/// A secret that both ends of a connection must hold. It authenticates; it does not encrypt.
///
/// Make it random. Whoever sees a handshake, or is dialled, can test guesses at it offline.
#[derive(Clone)]
pub struct SharedKey(Arc<[u8]>);

impl SharedKey {
    /// Uses these bytes as they are.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if there are fewer than 16 or more than 4,096.
    pub fn new(secret: impl AsRef<[u8]>) -> Result<Self, Error> {
        Self::checked(secret.as_ref(), "the key")
    }

    /// Reads a key file, leaving out a byte-order mark and line endings at the end, so that a key
    /// means the same whichever editor saved it.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the file cannot be read, or [`new`](Self::new)
    /// would refuse what is left.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        let name = format!("the key file {:?}", path.as_ref());
        let mut content = Vec::new();
        File::open(path)
            .and_then(|file| file.take(2 * MAX_LEN as u64).read_to_end(&mut content))
            .map_err(|error| {
            Error::new(ErrorKind::InvalidInput, format!("cannot read {name}: {error}"))
        })?;
        Self::checked(without_editor_marks(&content), &name)
    }

    fn checked(secret: &[u8], name: &str) -> Result<Self, Error> {
        let problem = match secret.len() {
            0 => "is empty".into(),
            len @ ..MIN_LEN => format!("has only {len} bytes"),
            MIN_LEN..=MAX_LEN => return Ok(Self(secret.into())),
            _ => "is too long".into(),
        };
        let remedy =
            format!("use {MIN_LEN} to {MAX_LEN} bytes, such as `openssl rand -hex 32` prints");
        Err(Error::new(ErrorKind::InvalidInput, format!("{name} {problem}; {remedy}")))
    }

    pub(crate) fn secret(&self) -> &[u8] {
        &self.0
    }
}

fn without_editor_marks(content: &[u8]) -> &[u8] {
    let mut secret = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content);
    while let [rest @ .., b'\r' | b'\n'] = secret {
        secret = rest;
    }
    secret
}

impl fmt::Debug for SharedKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SharedKey(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_file_means_the_same_however_it_was_saved() {
        for saved in ["secret", "secret\n", "secret\r\n", "\u{feff}secret\r\n\r\n"] {
            assert_eq!(without_editor_marks(saved.as_bytes()), b"secret");
        }
    }

    #[test]
    fn an_empty_or_endless_key_file_is_refused_by_name() {
        let message = |path| SharedKey::from_file(path).unwrap_err().to_string();
        assert!(message("/dev/null").starts_with(r#"the key file "/dev/null" is empty; use 16"#));
        assert!(message("/dev/zero").starts_with(r#"the key file "/dev/zero" is too long"#));
    }

    #[test]
    fn a_key_is_not_printed() {
        assert_eq!(format!("{:?}", SharedKey::new([b'x'; 16]).unwrap()), "SharedKey(..)");
    }
}
