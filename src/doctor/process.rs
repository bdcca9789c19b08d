//! What this process is allowed: locked memory, forking and cores.

use std::ops::RangeInclusive;

use verbline_transport::queue::{LEAST_PER_WORKER, LEAST_WITH_HEADROOM, lockable_bytes};
use verbline_transport::verbs::{self, abi};

use super::finding::{Check, Finding, Severity};
use crate::fabric::Device;

pub(super) fn memlock(has_rdma: bool) -> Finding {
    const REMEDY: &str = "raise `ulimit -l` to 8192 or more: `memlock` in limits.conf, \
                          `LimitMEMLOCK` for a systemd unit, `--ulimit memlock` for a container";
    let check = Check::new("memlock");
    let Some(limit) = lockable_bytes() else { return check.passed("there is no limit") };
    let seen = format!("the locked-memory limit is {} KiB", limit >> 10);
    let finding = if limit < LEAST_PER_WORKER {
        let seen = format!("{seen}, and a worker needs {} KiB for RDMA", LEAST_PER_WORKER >> 10);
        check.fault("memlock-too-low", seen, REMEDY)
    } else if limit < LEAST_WITH_HEADROOM {
        let seen = format!("{seen}, which leaves RDMA little for connections and long payloads");
        check.warning("memlock-tight", seen, REMEDY)
    } else {
        check.passed(format_args!("{seen}, enough for {} workers", limit / LEAST_PER_WORKER))
    };
    // The software device pins nothing.
    if has_rdma { finding } else { finding.at_most(Severity::Note) }
}

pub(super) fn fork() -> Finding {
    let check = Check::new("fork");
    match verbs::fork_status() {
        Some(abi::IBV_FORK_UNNEEDED) => check.passed("the kernel keeps pinned pages safe"),
        Some(abi::IBV_FORK_ENABLED) => check.passed("libibverbs keeps pinned pages from children"),
        Some(_) => check.warning(
            "fork-unsafe",
            "memory was registered before Verbline started, so a fork can corrupt transfers",
            "set RDMAV_FORK_SAFE=1",
        ),
        None => check.note("not-tested", "this libibverbs cannot tell"),
    }
}

fn allowed_cores() -> Vec<usize> {
    core_affinity::get_core_ids().unwrap_or_default().iter().map(|core| core.id).collect()
}

pub(super) fn cores() -> Finding {
    let allowed = allowed_cores().len();
    // Less than that under a control group's quota.
    judge_cores(allowed, std::thread::available_parallelism().map_or(allowed, usize::from))
}

fn judge_cores(allowed: usize, paid_for: usize) -> Finding {
    let check = Check::new("cores");
    if paid_for < allowed {
        check.warning(
            "cpu-quota",
            format_args!("it may run on {allowed} cores, but has a CPU quota of {paid_for}"),
            "lift the quota, or keep fewer workers spinning than it pays for",
        )
    } else if allowed == 1 {
        let seen = "it may run on only one core, which a spinning worker would keep from the rest";
        check.warning("one-core", seen, "allow more cores, or do not poll in the busy mode")
    } else {
        check.passed(format_args!("it may run on {allowed}"))
    }
}

pub(super) fn numa(device: &Device) -> Finding {
    let check = Check::of("numa", &device.name);
    match (device.numa_node, &device.local_cpus) {
        (Some(node), Some(list)) => judge_placement(&check, node, list, &allowed_cores()),
        _ => check.passed("it belongs to no NUMA node"),
    }
}

fn judge_placement(check: &Check, node: u32, list: &str, allowed: &[usize]) -> Finding {
    let local: Vec<_> = list.split(',').filter_map(range).collect();
    let near = allowed.iter().filter(|core| local.iter().any(|it| it.contains(core))).count();
    let seen = format!("it is on node {node}, with {near} of the {} allowed cores", allowed.len());
    let remedy = format!("for the lowest latency, pin workers to cores among {list}");
    match near {
        // A node without cores has none to recommend.
        _ if near == allowed.len() || local.is_empty() => check.passed(seen),
        0 => check.warning("far-cores", seen, remedy),
        _ => check.warning("mixed-cores", seen, remedy).at_most(Severity::Note),
    }
}

fn range(text: &str) -> Option<RangeInclusive<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_held_against_those_of_the_devices_node() {
        let name = |list, cores| judge_placement(&Check::new("numa"), 1, list, cores).name;
        assert_eq!(name("8-15,24", &[8, 15, 24]), "ok");
        assert_eq!(name("8-15,24", &[7, 8]), "mixed-cores");
        assert_eq!(name("8-15,24", &[7, 16, 25]), "far-cores");
        assert_eq!(name("", &[0]), "ok");
    }

    #[test]
    fn a_quota_is_told_from_an_affinity() {
        let names = [(8, 8), (8, 1), (1, 1)].map(|(allowed, paid)| judge_cores(allowed, paid).name);
        assert_eq!(names, ["ok", "cpu-quota", "one-core"]);
    }
}
