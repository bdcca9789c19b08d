//! Adapters to other crates, each behind a feature.

#[cfg(feature = "tokio")]
mod incoming;
#[cfg(feature = "serde")]
mod nesting;
#[cfg(feature = "serde")]
mod serde;
#[cfg(feature = "tokio")]
mod sink;
#[cfg(feature = "tokio")]
mod tokio_worker;

#[cfg(feature = "serde")]
pub use self::serde::TypedCall;
#[cfg(feature = "tokio")]
pub use self::{incoming::Incoming, sink::MessageSink, tokio_worker::TokioWorker};
