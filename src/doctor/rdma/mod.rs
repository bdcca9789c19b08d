//! The RDMA stack, from the library to the port that a node would open.

use std::fmt::Display;
use std::fs;

use verbline_transport::verbs;

use super::finding::{Check, Finding, Severity};
use crate::Transport;
use crate::fabric::{Device, GidKind, Inventory, LinkLayer, Port, PortState};
use crate::fabric::{Problem, ProblemKind, Survey};
use crate::settings::Settings;

/// What RoCE v2's headers add to a packet, rounded up.
const ROCE_HEADERS: u32 = 104;

/// Returns the device that a node would open.
pub(super) fn check(settings: &Settings, findings: &mut Vec<Finding>) -> Option<Device> {
    let verbs::Options { device, port, gid_index } = settings.verbs.clone();
    let mut survey = device.into_iter().fold(Survey::new(), Survey::device);
    survey = port.into_iter().fold(survey, Survey::port);
    survey = gid_index.into_iter().fold(survey, Survey::gid_index);
    judge(settings, &survey.run(), &verbs::kernel_devices(), findings)
}

fn judge(
    settings: &Settings,
    inventory: &Inventory,
    in_kernel: &[String],
    findings: &mut Vec<Finding>,
) -> Option<Device> {
    let wanted = &settings.verbs;
    let is_wanted = |name: &String| wanted.device.as_ref().is_none_or(|only| only == name);
    let adapters = || inventory.devices.iter().filter(|it| it.transport == Transport::Rdma);
    let chosen = adapters().find(|it| it.ports.iter().any(|port| port.chosen));
    let insisted = settings.transport.is_some() || settings.names_rdma_hardware();
    // Hosts often have ports to spare, and a host with no adapter has nothing to mend.
    let gravest = match chosen.is_none() && (insisted || !in_kernel.is_empty()) {
        true => Severity::Fault,
        false => Severity::Note,
    };

    let mut found = Vec::new();
    let lacks_library = inventory.problems.iter().any(|it| it.kind == ProblemKind::NoLibrary);
    if !lacks_library {
        found.push(Check::new("library").passed("libibverbs is loaded"));
    }
    let concerns_us = |problem: &&Problem| {
        let software = |name: &str| Transport::ALL.iter().any(|it| it.to_string() == name);
        problem.device.as_ref().is_none_or(|name| is_wanted(name) && !software(name))
    };
    found.extend(inventory.problems.iter().filter(concerns_us).map(explain));
    if lacks_library && in_kernel.is_empty() {
        found.push(Check::new("device").note("no-device", "the kernel has no RDMA device either"));
    }
    for device in adapters().filter(|it| is_wanted(&it.name)) {
        found.push(Check::of("device", &device.name).passed("this user can open it"));
        for port in device.ports.iter().filter(|it| wanted.port.is_none_or(|n| n == it.number)) {
            let subject = format!("{}:{}", device.name, port.number);
            found.push(state(&subject, port, wanted.gid_index, insisted));
            if port.chosen {
                found.extend(gid(&subject, port));
                found.push(mtu(&subject, port));
            }
        }
    }
    if chosen.is_none() && found.iter().all(|it| it.severity == Severity::Ok) {
        let ports = adapters().flat_map(|device| {
            device.ports.iter().map(|port| format!("{}:{}", device.name, port.number))
        });
        let remedy = format!("use {}", ports.collect::<Vec<_>>().join(" or "));
        let seen = "the device or port that is named does not exist";
        found.push(Check::new("device").fault("no-such-device", seen, remedy));
    }
    findings.extend(found.into_iter().map(|finding| match finding.severity {
        Severity::Fault => finding.at_most(gravest),
        _ => finding,
    }));
    chosen.cloned()
}

fn explain(problem: &Problem) -> Finding {
    let check = problem.device.as_ref().map_or(Check::new("device"), |it| Check::of("device", it));
    let (check, name) = match problem.kind {
        ProblemKind::NoLibrary => (Check::new("library"), "no-library"),
        ProblemKind::NoDevice => (check, "no-device"),
        ProblemKind::NotListed => return unlisted(&check, problem, has_device_nodes()),
        ProblemKind::NoPermission => (check, "no-permission"),
        ProblemKind::Other => (check, "device-failed"),
    };
    check.failed(name, problem, "see `dmesg` for the driver's side of it")
}

/// The problem's own remedy covers both causes, and the device nodes tell which it is.
fn unlisted(check: &Check, problem: &dyn Display, has_nodes: bool) -> Finding {
    let (name, remedy) = match has_nodes {
        true => ("no-provider", "install the adapter's provider (on Debian, ibverbs-providers)"),
        false => (
            "no-device-node",
            "/dev/infiniband has no uverbs node: load the module ib_uverbs, or pass that \
             directory to the container",
        ),
    };
    Finding { remedy: Some(remedy.into()), ..check.failed(name, problem, remedy) }
}

fn has_device_nodes() -> bool {
    let mut nodes = fs::read_dir("/dev/infiniband").into_iter().flatten().flatten();
    nodes.any(|node| node.file_name().as_encoded_bytes().starts_with(b"uverbs"))
}

fn state(subject: &str, port: &Port, gid_index: Option<u8>, insisted: bool) -> Finding {
    let check = Check::of("port", subject);
    let Some(why) = &port.unusable else {
        let netdev = port.netdev.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        let unused = if port.chosen { "" } else { ", and used only if it is named" };
        return check.passed(format_args!("active on {}{netdev}{unused}", port.link_layer));
    };
    let lacks_entry = |index| port.gids.iter().all(|gid| gid.index != index);
    let (check, name) = match port.state {
        PortState::Down | PortState::ActiveDefer => (check, "port-down"),
        PortState::Init | PortState::Armed => (check, "no-subnet-manager"),
        PortState::Active if port.gids.is_empty() => (Check::of("gid", subject), "no-gid"),
        PortState::Active if gid_index.is_some_and(lacks_entry) => {
            (Check::of("gid", subject), "bad-gid-index")
        }
        // iWARP or EFA: nothing is broken, but it is of no use to us.
        PortState::Active => {
            let gravest = if insisted { Severity::Fault } else { Severity::Note };
            return check.failed("unsupported", why, "use another device").at_most(gravest);
        }
    };
    check.failed(name, why, "see `verbline devices`")
}

fn gid(subject: &str, port: &Port) -> Option<Finding> {
    let (check, gid) = (Check::of("gid", subject), port.gids.iter().find(|gid| gid.chosen)?);
    let seen = format!("index {} is {}, {}", gid.index, gid.gid, gid.kind);
    Some(match gid.kind {
        GidKind::RoceV1 => check.warning(
            "roce-v1",
            format_args!("{seen}, which reaches no RoCE v2 peer and crosses no router"),
            "choose a RoCE v2 entry from `verbline devices`, or leave the GID index unset",
        ),
        GidKind::RoceV2 if gid.gid.is_unicast_link_local() => check.warning(
            "link-local-gid",
            format_args!("{seen}, which reaches no IPv4 peer and crosses no router"),
            "give the port's interface an IP address, and leave the GID index unset",
        ),
        GidKind::RoceV2 | GidKind::InfiniBand => check.passed(seen),
    })
}

fn mtu(subject: &str, port: &Port) -> Finding {
    let (check, Port { active_mtu, max_mtu, .. }) = (Check::of("mtu", subject), port);
    if active_mtu >= max_mtu {
        return check.passed(format_args!("{active_mtu}, the most that the port can do"));
    }
    let remedy = match port.link_layer {
        LinkLayer::Ethernet => format!(
            "for more bandwidth, give its interface and every switch an MTU of {} or more",
            max_mtu + ROCE_HEADERS
        ),
        _ => "for more bandwidth, raise the MTU in the subnet manager".into(),
    };
    let seen = format!("{active_mtu}, where the port could do {max_mtu}");
    check.warning("small-mtu", seen, remedy).at_most(Severity::Note)
}

#[cfg(test)]
mod tests;
