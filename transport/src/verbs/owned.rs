//! Ownership of one C object, and the ways in which the C libraries report failure.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::{any, fmt, process};

use crate::device::EventContext;

type Destroy<T, R> = unsafe extern "C" fn(*mut T) -> R;

/// A C object that is destroyed on drop, but only by the process that made it: a forked child
/// shares its parent's kernel objects, and would destroy those.
pub(super) struct Owned<T, R: Outcome = c_int> {
    object: NonNull<T>,
    destroy: Destroy<T, R>,
    process: u32,
}

// SAFETY: libibverbs and librdmacm lock inside their calls, so any thread may use an object. The
// one switch that turns those locks off makes `verbs::open` fail.
unsafe impl<T, R: Outcome> Send for Owned<T, R> {}
// SAFETY: as for `Send`.
unsafe impl<T, R: Outcome> Sync for Owned<T, R> {}

impl<T, R: Outcome> Owned<T, R> {
    /// Runs a call that returns a new object, or null with the reason in `errno`.
    ///
    /// # Safety
    ///
    /// `destroy` must suit the object, and the result must be dropped before the object's parents.
    pub unsafe fn new(create: impl FnOnce() -> *mut T, destroy: Destroy<T, R>) -> io::Result<Self> {
        Ok(Self { object: non_null(create)?, destroy, process: process::id() })
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }

    /// Whether this process is a forked child of the object's owner.
    pub fn is_inherited(&self) -> bool {
        self.process != process::id()
    }

    /// As a drop does, but says if the object may still exist.
    pub fn destroy(self) -> io::Result<()> {
        // SAFETY: it is never dropped, so this is its last use.
        unsafe { ManuallyDrop::new(self).call_destroy() }
    }

    /// # Safety
    ///
    /// The object must not be used afterwards.
    unsafe fn call_destroy(&self) -> io::Result<()> {
        if self.is_inherited() {
            return Ok(());
        }
        // SAFETY: `new` was promised the right function and living parents.
        unsafe { (self.destroy)(self.as_ptr()) }.into_result()
    }
}

impl<T, R: Outcome> Drop for Owned<T, R> {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        match unsafe { self.call_destroy() } {
            Ok(()) => {}
            // Every object of a removed device fails so, and the kernel has destroyed them itself.
            Err(error) if error.raw_os_error() == Some(libc::EIO) => {
                tracing::debug!(%error, "cannot destroy {self:?}");
            }
            Err(error) => tracing::warn!(%error, "cannot destroy {self:?}"),
        }
    }
}

impl<T, R: Outcome> fmt::Debug for Owned<T, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = any::type_name::<T>().rsplit("::").next().unwrap_or_default();
        write!(f, "{name} at {:p}", self.object)
    }
}

/// What a C function returns.
pub(super) trait Outcome {
    fn into_result(self) -> io::Result<()>;
}

impl Outcome for () {
    fn into_result(self) -> io::Result<()> {
        Ok(())
    }
}

/// Calls fail with an error number, in some providers negated, or with -1 and `errno`.
impl Outcome for c_int {
    #[inline]
    fn into_result(self) -> io::Result<()> {
        match self {
            0 => Ok(()),
            -1 => Err(last_error()),
            errno => Err(io::Error::from_raw_os_error(errno.saturating_abs())),
        }
    }
}

/// Runs a call that fails by returning null.
pub(super) fn non_null<T>(call: impl FnOnce() -> *mut T) -> io::Result<NonNull<T>> {
    // SAFETY: the location is this thread's own `errno`.
    unsafe { *libc::__errno_location() = 0 };
    NonNull::new(call()).ok_or_else(last_error)
}

/// Some providers refuse an argument without setting `errno`.
fn last_error() -> io::Error {
    let errno = io::Error::last_os_error().raw_os_error().filter(|&errno| errno != 0);
    io::Error::from_raw_os_error(errno.unwrap_or(libc::EINVAL))
}

/// Runs a call that takes one event from a non-blocking descriptor, and says if there was one.
pub(super) fn take_event(mut call: impl FnMut() -> c_int) -> io::Result<bool> {
    loop {
        return match call().into_result() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            taken => taken.map(|()| true),
        };
    }
}

pub(super) fn set_nonblocking(descriptor: BorrowedFd<'_>) -> io::Result<()> {
    let flags = rustix::fs::fcntl_getfl(descriptor)?;
    Ok(rustix::fs::fcntl_setfl(descriptor, flags | rustix::fs::OFlags::NONBLOCK)?)
}

/// The text in a fixed-size C array.
pub(super) fn text(array: &[c_char]) -> String {
    let bytes: Vec<u8> = array.iter().map(|c| c.to_ne_bytes()[0]).take_while(|&b| b != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The user pointer of a QP, SRQ or CQ. Nothing ever follows it.
pub(super) fn user_pointer(context: EventContext) -> *mut c_void {
    std::ptr::without_provenance_mut(context.0 as usize)
}
