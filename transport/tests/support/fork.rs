//! A real `fork`, for the tests of `verbline`, which have no `unsafe` of their own.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::process::Pid;

unsafe extern "C" {
    fn fork() -> i32;
    safe fn _exit(status: i32) -> !;
}

/// The child gives its copy of `inherited` to `run` and exits, with 1 if that panics.
pub fn in_a_fork<T>(inherited: T, run: impl FnOnce(T)) -> (T, Pid) {
    // SAFETY: the allocator stays usable in the child, which never returns to the caller. Another
    // thread's lock can only make it wait.
    match unsafe { fork() } {
        0 => _exit(catch_unwind(AssertUnwindSafe(|| run(inherited))).is_err().into()),
        child @ 1.. => (inherited, Pid::from_raw(child).unwrap()),
        _ => panic!("cannot fork: {}", std::io::Error::last_os_error()),
    }
}
