//! Verbline's devices and per-core queues, and all of its `unsafe` code.
//!
//! This package is internal and has no stable interface: depend on `verbline` instead.

pub mod block;
mod copy;
pub mod device;
#[cfg(all(test, not(loom)))]
mod fuzz;
mod hint;
mod mailbox;
mod mapping;
mod memfd;
mod origin;
pub mod queue;
mod random;
mod signal;
pub mod soft;
mod user_namespace;
pub mod verbs;

pub use copy::copy_short;
pub use hint::{rarely, unusually, usually};
pub use mailbox::Mailbox;
pub use origin::Origin;
pub use random::fill_random;
pub use signal::Signal;
