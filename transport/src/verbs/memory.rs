//! Registered memory, and what to say when no more can be pinned.

use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, fs, io};

use rustix::process::{Resource, getrlimit};

use super::abi::{IBV_ACCESS_LOCAL_WRITE, ibv_mr};
use super::context::Context;
use super::owned::Owned;
use crate::device::{DeviceError, LocalKey, Memory, Purpose, Result};
use crate::mapping::Mapping;

#[derive(Debug)]
pub(super) struct Region {
    mr: Owned<ibv_mr>,
    mapping: Mapping,
    _context: Arc<Context>,
}

impl Region {
    pub fn allocate(context: &Arc<Context>, len: usize, purpose: Purpose) -> Result<Self> {
        let mapping = Mapping::anonymous(len)
            .map_err(|error| DeviceError::os(registering(context, len), error))?;
        let access = match purpose {
            Purpose::Send => 0,
            Purpose::Receive => IBV_ACCESS_LOCAL_WRITE,
        };
        let bytes = NonNull::slice_from_raw_parts(mapping.start(), len);
        // SAFETY: the range is the mapping, which `Self` drops after the MR, as it does the PD.
        let mr = unsafe { register(context, bytes, access) }?;
        Ok(Self { mr, mapping, _context: context.clone() })
    }
}

fn registering(context: &Context, len: usize) -> String {
    format!("register {} on {}", Size(len as u64), context.info.name)
}

/// # Safety
///
/// The bytes and the context must outlive the MR.
pub(super) unsafe fn register(
    context: &Context,
    bytes: NonNull<[u8]>,
    access: u32,
) -> Result<Owned<ibv_mr>> {
    context.adapter.refuse_if_inherited()?;
    let (verbs, start, len) = (context.verbs(), bytes.as_ptr().cast(), bytes.len());
    // SAFETY: the caller keeps the bytes and the PD.
    let mr = unsafe {
        let register = || (verbs.ibv_reg_mr)(context.pd.as_ptr(), start, len, access);
        Owned::new(register, verbs.ibv_dereg_mr)
    };
    let page = rustix::param::page_size();
    let need = (bytes.addr().get() % page + len).next_multiple_of(page) as u64;
    mr.map_err(|error| match Allowance::behind(&error) {
        Some(allowance) if allowance.pinned + need > allowance.limit => {
            DeviceError::exhausted(registering(context, len), allowance.to_string())
        }
        _ => DeviceError::os(registering(context, len), error),
    })
}

impl Memory for Region {
    fn bytes(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.mapping.start(), self.mapping.len())
    }

    fn key(&self) -> LocalKey {
        // SAFETY: the MR is alive, and its key never changes.
        LocalKey(unsafe { (*self.mr.as_ptr()).lkey })
    }
}

/// Explains a failure to make a CQ, QP or SRQ. Adapters pin their rings, at sizes of their own.
pub(super) fn ring_error(action: String, error: io::Error) -> DeviceError {
    match Allowance::behind(&error) {
        Some(allowance) => {
            DeviceError::exhausted(action, format!("there is no room for it, and {allowance}"))
        }
        None => DeviceError::os(action, error),
    }
}

/// How many bytes this process may pin, and has.
struct Allowance {
    limit: u64,
    pinned: u64,
}

impl Allowance {
    /// The allowance, if it is finite and `error` is how the kernel enforces it.
    fn behind(error: &io::Error) -> Option<Self> {
        let limit = getrlimit(Resource::Memlock).current?;
        let enforced = match error.raw_os_error()? {
            libc::ENOMEM => true,
            libc::EPERM => limit == 0,
            _ => false,
        };
        enforced.then(|| Self { limit, pinned: pinned_bytes().unwrap_or(0) })
    }
}

impl fmt::Display for Allowance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (limit, pinned) = (Size(self.limit), Size(self.pinned));
        write!(f, "the locked-memory limit is {limit}, with {pinned} in use; raise `ulimit -l`")
    }
}

fn pinned_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// Bytes, in the largest unit that shows them exactly.
struct Size(u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exact = |&(shift, _): &(u32, &str)| self.0 != 0 && self.0.trailing_zeros() >= shift;
        let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
        let (shift, unit) = units.into_iter().find(exact).unwrap_or((0, "B"));
        write!(f, "{} {unit}", self.0 >> shift)
    }
}
