//! Hosts that the lab cannot be.

use super::*;
use crate::fabric::Gid;

/// A RoCE adapter with one port, which a node would open unless `change` makes it unusable.
fn adapter(name: &str, change: impl FnOnce(&mut Port)) -> Device {
    let mut device = Survey::new().run().devices.pop().expect("there is a software device");
    (device.name, device.transport) = (name.into(), Transport::Rdma);
    let (port, gid) = (&mut device.ports[0], "::ffff:192.0.2.1".parse().unwrap());
    port.gids = vec![Gid { index: 3, gid, kind: GidKind::RoceV2, netdev: None, chosen: true }];
    port.link_layer = LinkLayer::Ethernet;
    change(port);
    port.chosen = port.unusable.is_none();
    device
}

fn unusable(state: PortState) -> impl FnOnce(&mut Port) {
    move |port| (port.state, port.unusable) = (state, Some("a cause; a remedy".into()))
}

/// All that did not pass.
fn verdicts(settings: &Settings, devices: Vec<Device>) -> Vec<String> {
    let in_kernel: Vec<_> = devices.iter().map(|device| device.name.clone()).collect();
    let mut findings = Vec::new();
    judge(settings, &Inventory { devices, problems: Vec::new() }, &in_kernel, &mut findings);
    findings.retain(|finding| finding.severity > Severity::Ok);
    assert!(findings.iter().all(|finding| finding.remedy.is_some()), "{findings:?}");
    findings.iter().map(|finding| format!("{} {}", finding.severity, finding.name)).collect()
}

#[test]
fn a_port_that_is_down_is_a_fault_only_if_no_other_works() {
    let (settings, down) = (Settings::default(), adapter("mlx5_0", unusable(PortState::Down)));
    assert_eq!(verdicts(&settings, vec![down.clone()]), ["fault port-down"]);
    assert_eq!(verdicts(&settings, vec![down, adapter("mlx5_1", |_| ())]), ["note port-down"]);
}

#[test]
fn each_way_for_a_port_to_be_wrong_has_its_own_name() {
    let verdict = |device| verdicts(&Settings::default(), vec![device]).join(", ");
    assert_eq!(verdict(adapter("a", unusable(PortState::Init))), "fault no-subnet-manager");
    assert_eq!(verdict(adapter("a", unusable(PortState::Active))), "note unsupported");
    assert_eq!(verdict(adapter("a", |it| it.gids[0].kind = GidKind::RoceV1)), "warning roce-v1");
    let link_local = |port: &mut Port| port.gids[0].gid = "fe80::1".parse().unwrap();
    assert_eq!(verdict(adapter("a", link_local)), "warning link-local-gid");
    let mut bare = adapter("a", unusable(PortState::Active));
    bare.ports[0].gids.clear();
    assert_eq!(verdict(bare), "fault no-gid");
}

#[test]
fn what_is_named_must_exist() {
    let named = |verbs| Settings { verbs, ..Settings::default() };
    let mut device = adapter("mlx5_0", |_| ());
    device.ports[0].chosen = false;
    for verbs in [
        verbs::Options { device: Some("mlx5_1".into()), ..Default::default() },
        verbs::Options { port: Some(2), ..Default::default() },
    ] {
        assert_eq!(verdicts(&named(verbs), vec![device.clone()]), ["fault no-such-device"]);
    }
    let settings = named(verbs::Options { gid_index: Some(7), ..Default::default() });
    let device = adapter("mlx5_0", unusable(PortState::Active));
    assert_eq!(verdicts(&settings, vec![device]), ["fault bad-gid-index"]);
}

#[test]
fn a_device_that_is_not_listed_gets_the_one_remedy_that_applies() {
    let [provider, node] = [true, false].map(|has_nodes| {
        unlisted(&Check::new("device"), &"none is listed; try everything", has_nodes)
    });
    assert_eq!([provider.name, node.name], ["no-provider", "no-device-node"]);
    assert_eq!(provider.seen, "none is listed");
    assert!(provider.remedy.unwrap().contains("ibverbs-providers"));
    assert!(node.remedy.unwrap().contains("ib_uverbs"));
}
