//! Adapters to other crates, each behind a feature. What is public here is public at the root.

#[cfg(feature = "tokio")]
mod incoming;
#[cfg(feature = "serde")]
mod nesting;
#[cfg(feature = "serde")]
pub(crate) mod serde;
#[cfg(feature = "tokio")]
mod sink;
#[cfg(feature = "tokio")]
mod tokio_worker;

#[cfg(feature = "serde")]
pub use self::serde::TypedCall;
#[cfg(feature = "tokio")]
pub use self::{incoming::Incoming, sink::MessageSink, tokio_worker::TokioWorker};
#[cfg(feature = "tokio")]
pub use crate::node::ByteStream;
#[cfg(feature = "tower")]
pub use crate::node::Method;
