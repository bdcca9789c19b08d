//! The functions that C programs call, directly or through a context's tables.
//!
//! Their contract is that of the libibverbs manual. A pointer that it requires to be valid is a
//! reference here, and a pointer to one of our objects is a [`Handle`]. Every export of libibverbs
//! that takes such an object is defined, because the real library would crash on ours.

mod address;
mod cq;
mod device;
mod handle;
mod memory;
mod post;
mod qp;
mod srq;
mod unsupported;

use std::ffi::c_int;
use std::io::Write;
use std::mem::MaybeUninit;

use verbline_transport::device::{DeviceError, Result};

use handle::Handle;

/// Where a call puts one of its results.
type Out<'a, T> = &'a mut MaybeUninit<T>;

/// Sets `errno` and returns it. C has no room for the reason, so that is printed on request.
fn report(error: DeviceError) -> c_int {
    let routine = matches!(error.errno(), libc::EAGAIN | libc::EINTR);
    if !routine && std::env::var_os("VERBLINE_SHIM_VERBOSE").is_some() {
        let _ = writeln!(std::io::stderr(), "verbline-shim: {error}");
    }
    // SAFETY: it points to this thread's `errno`.
    unsafe { *libc::__errno_location() = error.errno() };
    error.errno()
}

/// For the calls that return the error number.
fn or_errno(outcome: Result<()>) -> c_int {
    outcome.map_or_else(report, |()| 0)
}

/// For the calls that return -1 and set `errno`.
fn or_minus_one(outcome: Result<()>) -> c_int {
    -c_int::from(or_errno(outcome) != 0)
}

/// For the calls that return null and set `errno`.
fn or_null<T>(make: impl FnOnce() -> Result<T>) -> Option<T> {
    make().map_err(report).ok()
}

/// Puts a result where the caller asked for it.
fn deliver<T>(out: Out<'_, T>, outcome: Result<T>) -> Result<()> {
    outcome.map(|value| _ = out.write(value))
}
