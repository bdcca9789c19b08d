//! The software device: queue pairs without an RDMA card.
//!
//! Each CQ is an engine that does, when it is polled, what an adapter does by itself. All verbs
//! behaviour lives in that engine; a link only carries packets and verdicts between two engines.

mod adapter;
mod credentials;
mod device;
mod engine;
#[cfg(all(test, not(loom)))]
mod fuzz;
mod grants;
mod link;
mod lobby;
mod multicast;
mod objects;
mod operation;
#[cfg(all(test, not(loom)))]
mod scarcity;
mod shared;
mod shares;
pub mod shm;
#[cfg(feature = "sim")]
pub mod sim;
pub mod tcp;
mod timer;

pub use credentials::Credentials;
pub(crate) use engine::Engine;

/// What a simulated adapter pins in. It is not the host's page, so that a seed replays anywhere.
const PAGE_LEN: usize = 4096;
