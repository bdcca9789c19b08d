//! What this process holds.

use std::alloc::System;
use std::fs;

use cap::Cap;

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

/// The resources that must come back exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Census {
    pub threads: usize,
    pub descriptors: usize,
    pub shared_mappings: usize,
    /// In the library's own mappings, shared or not. Only they are kept from a forked child, which
    /// tells them from the allocator's.
    pub mapped_kib: usize,
}

impl Census {
    pub fn take() -> Self {
        let entries = |path| fs::read_dir(path).unwrap().count();
        let (threads, descriptors) = (entries("/proc/self/task"), entries("/proc/self/fd"));
        let mut census = Self { threads, descriptors, shared_mappings: 0, mapped_kib: 0 };
        let mut size = 0;
        for line in fs::read_to_string("/proc/self/smaps").unwrap().lines() {
            if let Some(rest) = line.strip_prefix("Size:") {
                size = first_number(rest);
            } else if line.starts_with("VmFlags:") {
                census.shared_mappings += usize::from(line.contains(" ms"));
                census.mapped_kib += if line.contains(" dc") { size } else { 0 };
            }
        }
        census
    }
}

/// Bytes that have been allocated and not freed.
pub fn live_heap() -> usize {
    HEAP.allocated()
}

/// A line of `/proc/self/status`, such as `VmRSS`.
pub fn status_kib(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    first_number(
        status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap(),
    )
}

fn first_number(text: &str) -> usize {
    text.split_whitespace().next().unwrap().parse().unwrap()
}
