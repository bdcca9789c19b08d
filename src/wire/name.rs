//! The names of methods, topics and patterns.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize, Serializer};

/// Short enough for any frame that carries one to fit the smallest packet, and safe to print.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Name(Arc<str>);

impl Name {
    pub const MAX_LEN: usize = 200;

    pub fn new(text: &str) -> Result<Self, &'static str> {
        Self::check(text).map(|()| Self(text.into()))
    }

    pub fn check(text: &str) -> Result<(), &'static str> {
        match text.len() {
            0 => Err("it is empty"),
            len if len > Self::MAX_LEN => Err("it is longer than 200 bytes"),
            _ if text.chars().any(char::is_control) => Err("it has a control character"),
            _ => Ok(()),
        }
    }
}

impl TryFrom<String> for Name {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::new(&text)
    }
}

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self)
    }
}

impl Deref for Name {
    type Target = str;

    #[inline]
    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        self
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
