//! Adapters to other crates, each behind a feature. What is public here is public at the root.

#[cfg(feature = "serde")]
mod nesting;
#[cfg(feature = "serde")]
pub(crate) mod serde;

#[cfg(feature = "serde")]
pub use self::serde::TypedCall;
#[cfg(feature = "tokio")]
pub use crate::node::{ByteStream, Listener};
