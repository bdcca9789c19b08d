//! The software device: queue pairs without an RDMA card.
//!
//! Each CQ is an engine that does, when it is polled, what an adapter does by itself. All verbs
//! behaviour lives in that engine; a link only carries packets and verdicts between two engines.

mod adapter;
mod device;
mod engine;
mod grants;
mod link;
mod multicast;
mod objects;
mod operation;
mod shared;
pub mod shm;
#[cfg(feature = "sim")]
pub mod sim;
pub mod tcp;

pub(crate) use engine::Engine;
