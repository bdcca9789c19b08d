//! The device that drives libibverbs: InfiniBand and RoCE adapters, and Soft-RoCE.
//!
//! libibverbs may be called from any thread, and its objects must be destroyed children first.
//! So each object here is one `Owned` pointer followed by references to its parents, and
//! Rust's order of dropping fields does the rest.

#[doc(hidden)]
pub mod abi;
mod chain;
mod context;
mod cq;
mod device;
mod discovery;
mod domain;
mod event;
mod factory;
pub(crate) mod gid;
mod inline;
mod library;
mod memory;
mod multicast;
mod observer;
mod owned;
mod port;
mod qp;
mod srq;
#[cfg(test)]
mod tests;
mod xrc;

use std::sync::Arc;

pub(crate) use cq::VerbsCq;
pub use discovery::kernel_devices;
pub use library::fork_status;
pub use observer::{DeviceFacts, GidFacts, Observer, PortFacts, observe};

use crate::device::{Device, DeviceError, Result};

/// Which port to open, and which of its addresses to use.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The device's name, such as `mlx5_0`. By default, the first with a usable port.
    pub device: Option<String>,
    /// The port, counted from 1. By default, the first that is active.
    pub port: Option<u8>,
    /// The entry of the port's GID table to send from. By default, chosen for each peer.
    pub gid_index: Option<u8>,
}

/// Opens one port of an InfiniBand or RoCE device.
///
/// The environment variable `VERBLINE_LIBIBVERBS` names a library to use in place of the system's.
pub fn open(options: &Options) -> Result<Arc<dyn Device>> {
    if usize::BITS < u64::BITS {
        // An event's context travels in a pointer.
        return Err(DeviceError::unsupported("use RDMA", "it needs a 64-bit build"));
    }
    library::require_locks()?;
    let context = discovery::open(library::Verbs::bind()?, options)?;
    Ok(Arc::new(device::VerbsDevice::new(Arc::new(context))))
}
