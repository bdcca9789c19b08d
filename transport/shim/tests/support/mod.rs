//! What the test programs share.

use std::path::PathBuf;

/// The shim, which cargo builds beside the test programs.
pub fn shim() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libverbline_shim.so")
}
