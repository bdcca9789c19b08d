//! The bytes of protocol version 1, as docs/wire-format.md gives them. Changing one breaks peers
//! that run an earlier release.

mod packets;
mod sessions;

use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::wire::name::Name;

/// Pairs of hexadecimal digits, with spaces between fields.
fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace([' ', '\n'], "");
    let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

#[track_caller]
fn pin<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T, bytes: &str) {
    assert_eq!(postcard::to_stdvec(&value).unwrap(), hex(bytes), "{value:?}");
    assert_eq!(postcard::from_bytes(&hex(bytes)), Ok(value));
}

fn name(text: &str) -> Name {
    Name::new(text).unwrap()
}
