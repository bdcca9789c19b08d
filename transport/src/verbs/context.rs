//! An open device, and all that its objects have in common.

use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::Access;

use super::abi::*;
use super::inline::InlineLimits;
use super::library::Verbs;
use super::owned::{Outcome, Owned, set_nonblocking, text};
use super::port::Port;
use super::xrc::Xrc;
use crate::device::{DeviceError, DeviceInfo, Result};

/// More READs in flight gain nothing, and each takes room in the adapter for every QP.
const MAX_READS: u32 = 16;

/// A device that is open, with no port chosen yet.
#[derive(Debug)]
pub(super) struct Adapter {
    context: Owned<ibv_context>,
    pub verbs: Verbs,
    pub name: String,
    pub sysfs: PathBuf,
    /// Known once it belongs to a [`Context`].
    pub max_reads: u8,
}

impl Adapter {
    /// # Safety
    ///
    /// `device` must be in a device list of `verbs` that has not been freed.
    pub unsafe fn open(verbs: Verbs, device: *mut ibv_device) -> Result<Self> {
        // SAFETY: the list keeps the device alive, and nothing changes its names.
        let (name, node, sysfs) = unsafe {
            (text(&(*device).name), text(&(*device).dev_name), text(&(*device).ibdev_path))
        };
        // SAFETY: an open context holds a reference of its own to its device.
        let context =
            unsafe { Owned::new(|| (verbs.ibv_open_device)(device), verbs.ibv_close_device) };
        let context = context.map_err(|error| open_error(&name, &node, error))?;
        Ok(Self { context, verbs, name, sysfs: sysfs.into(), max_reads: 0 })
    }

    pub fn as_ptr(&self) -> *mut ibv_context {
        self.context.as_ptr()
    }

    pub fn attributes(&self) -> Result<ibv_device_attr> {
        let mut attr = ibv_device_attr::default();
        // SAFETY: the context is open.
        unsafe { (self.verbs.ibv_query_device)(self.as_ptr(), &mut attr) }
            .into_result()
            .map_err(|error| DeviceError::os(format!("query {}", self.name), error))?;
        Ok(attr)
    }

    pub fn event_descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps this descriptor open for as long as it is open itself.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).async_fd) }
    }

    /// Keeps a forked child from changing, or taking the events of, its parent's objects.
    pub fn refuse_if_inherited(&self) -> Result<()> {
        if self.context.is_inherited() {
            let cause = "it was opened before a fork; open it again in this process";
            return Err(DeviceError::new(libc::EBADF, format!("use {}", self.name), cause));
        }
        Ok(())
    }
}

/// libibverbs tries a second path after a refusal, so its `errno` may hide the cause.
fn open_error(name: &str, node: &str, error: std::io::Error) -> DeviceError {
    let (action, node) = (format!("open {name}"), format!("/dev/infiniband/{node}"));
    let denied = error.kind() == std::io::ErrorKind::PermissionDenied
        || rustix::fs::access(&node, Access::READ_OK | Access::WRITE_OK)
            == Err(rustix::io::Errno::ACCESS);
    if denied {
        let cause = format!(
            "no permission to use {node}; let this user, or its container, read and write it"
        );
        return DeviceError::new(libc::EACCES, action, cause);
    }
    DeviceError::os(action, error)
}

/// One port of a device with its domains: the parent of every other object.
#[derive(Debug)]
pub(super) struct Context {
    xrc: Option<Xrc>,
    pub pd: Owned<ibv_pd>,
    pub adapter: Adapter,
    pub port: Port,
    pub info: DeviceInfo,
    pub inline_limits: InlineLimits,
    cqs_made: AtomicU32,
}

impl Context {
    pub fn new(mut adapter: Adapter, attr: &ibv_device_attr, port: Port) -> Result<Self> {
        let verbs = &adapter.verbs;
        let failed = |error| DeviceError::os(format!("prepare {}", adapter.name), error);
        set_nonblocking(adapter.event_descriptor()).map_err(failed)?;
        // SAFETY: the context is open, and is dropped after the PD here and in `Self`.
        let pd =
            unsafe { Owned::new(|| (verbs.ibv_alloc_pd)(adapter.as_ptr()), verbs.ibv_dealloc_pd) };
        let pd = pd.map_err(failed)?;
        let xrc = Xrc::offered(&adapter, attr);
        let count = |limit: i32| u32::try_from(limit).unwrap_or(0);
        let info = DeviceInfo {
            name: adapter.name.clone(),
            port: port.number,
            max_cq_entries: count(attr.max_cqe),
            max_srq_depth: count(attr.max_srq_wr),
            max_qp_depth: count(attr.max_qp_wr),
            max_transfer_len: port.attributes(&adapter)?.max_msg_sz,
            xrc: xrc.is_some(),
            multicast: attr.max_mcast_grp > 0,
            pins_memory: true,
            page_len: rustix::param::page_size(),
            lockable_bytes: None,
        };
        adapter.max_reads =
            count(attr.max_qp_rd_atom.min(attr.max_qp_init_rd_atom)).min(MAX_READS) as u8;
        let (inline_limits, cqs_made) = Default::default();
        Ok(Self { xrc, pd, adapter, port, info, inline_limits, cqs_made })
    }

    pub fn verbs(&self) -> &Verbs {
        &self.adapter.verbs
    }

    /// The XRC verbs and the domain, which is made on first use.
    pub fn xrc(&self) -> Result<(&Xrc, *mut ibv_xrcd)> {
        let action = || format!("use XRC on {}", self.info.name);
        let xrc = self.xrc.as_ref().ok_or_else(|| {
            DeviceError::unsupported(action(), "the device does not support it; use RC or UD")
        })?;
        // SAFETY: `xrc` was found in this adapter, and is dropped before it.
        let domain = unsafe { xrc.domain(&self.adapter) };
        Ok((xrc, domain.map_err(|error| DeviceError::os(action(), error))?))
    }

    /// The interrupt vector for a new CQ: each in turn, so that cores do not share one.
    pub fn next_vector(&self) -> i32 {
        // SAFETY: the context is open, and this member never changes.
        let vectors = unsafe { (*self.adapter.as_ptr()).num_comp_vectors }.max(1);
        (self.cqs_made.fetch_add(1, Ordering::Relaxed) % vectors.cast_unsigned()).cast_signed()
    }

    /// Refuses a queue size that the device would answer with a bare EINVAL.
    pub fn check_size(&self, queue: &str, size: u32, most: u32) -> Result<()> {
        if size > most {
            let action = format!("create {queue} of {size} entries on {}", self.info.name);
            return Err(DeviceError::invalid(action, format!("the device allows at most {most}")));
        }
        Ok(())
    }
}
