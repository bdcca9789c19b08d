//! The host's devices, their events and the kernel's queues.
//!
//! All of it only reads, and needs no node. The types serialize to what `verbline devices`,
//! `verbline watch` and `verbline res` print with `--json`.
//!
//! ```
//! let inventory = verbline::fabric::Survey::new().run();
//! for device in &inventory.devices {
//!     println!("{} over {}, XRC: {}", device.name, device.transport, device.xrc);
//! }
//! for problem in &inventory.problems {
//!     println!("{problem}");
//! }
//! ```

mod adapter;
mod inventory;
mod resources;
mod survey;
mod watch;

pub use inventory::{Device, Gid, GidKind, Guid, Inventory, Limits, LinkLayer, PKey, Port};
pub use inventory::{PortState, Problem, ProblemKind};
pub use resources::{Listing, ResourceKind, Resources, Row, Value};
pub use survey::Survey;
pub use watch::Watcher;

fn as_text<S: serde::Serializer>(it: &impl std::fmt::Display, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(it)
}
