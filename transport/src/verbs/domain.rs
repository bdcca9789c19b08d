//! Registrations of memory that belongs to the caller.

use std::sync::Arc;

use super::abi::*;
use super::context::Context;
use super::memory::register;
use super::owned::Owned;
use crate::device::{
    DeviceError, Domain, LocalKey, RegionSpec, Registration, Remote, RemoteKey, Result, Rights,
};

#[derive(Debug)]
pub(super) struct VerbsDomain(pub Arc<Context>);

impl Domain for VerbsDomain {
    unsafe fn register(&self, spec: &RegionSpec<'_>) -> Result<Box<dyn Registration>> {
        let Rights { local_write, remote_read, remote_write } = spec.rights;
        let flag = |wanted: bool, flag| if wanted { flag } else { 0 };
        let access = flag(local_write || remote_write, IBV_ACCESS_LOCAL_WRITE)
            | flag(remote_read, IBV_ACCESS_REMOTE_READ)
            | flag(remote_write, IBV_ACCESS_REMOTE_WRITE);
        // SAFETY: the caller keeps the bytes mapped, and `Mr` drops the context after the MR.
        let mr = unsafe { register(&self.0, spec.bytes, access) }?;
        let address = spec.bytes.addr().get() as u64;
        Ok(Box::new(Mr { mr, address, context: Arc::clone(&self.0) }))
    }
}

#[derive(Debug)]
struct Mr {
    mr: Owned<ibv_mr>,
    address: u64,
    context: Arc<Context>,
}

impl Registration for Mr {
    fn key(&self) -> LocalKey {
        // SAFETY: the MR is alive, and its keys never change.
        LocalKey(unsafe { (*self.mr.as_ptr()).lkey })
    }

    fn remote(&self) -> Remote {
        // SAFETY: as for `key`.
        Remote { address: self.address, key: RemoteKey(unsafe { (*self.mr.as_ptr()).rkey }) }
    }

    fn deregister(self: Box<Self>) -> Result<()> {
        let Self { mr, context, .. } = *self;
        // EIO too: a failed firmware command gives it, as does a device that is only half removed.
        mr.destroy().map_err(|error| {
            DeviceError::os(format!("deregister memory on {}", context.info.name), error)
        })
    }
}
