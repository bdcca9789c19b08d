//! Which user namespace this process is in.

/// Whether it is the first, which maps every id to itself. `None` if `/proc` cannot tell.
pub(crate) fn is_first() -> Option<bool> {
    let map = std::fs::read_to_string("/proc/self/uid_map").ok()?;
    Some(map.split_whitespace().eq(["0", "0", "4294967295"]))
}
