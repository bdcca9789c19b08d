//! What a `Node`'s program hears of its devices.

use std::future::pending;
use std::time::Duration;

use verbline::sim::{Fault, Simulation};
use verbline::{DeviceEventKind, Node, NodeEvent};

#[test]
fn a_node_of_several_reactors_reports_each_change_of_its_port_once() {
    let mut simulation = Simulation::new(1);
    let (host, node) = simulation.start_node(Node::builder().workers(3), &[]).unwrap();
    assert!(simulation.inject(host, Fault::PortDown));
    simulation.run(Duration::from_secs(1), pending::<()>());
    simulation.repair(host);
    simulation.run(Duration::from_secs(1), pending::<()>());
    let kinds = std::iter::from_fn(|| node.try_event()).map(|event| match event {
        Ok(NodeEvent::Device(event)) => event.kind(),
        other => panic!("{other:?}"),
    });
    assert_eq!(kinds.collect::<Vec<_>>(), [DeviceEventKind::PortDown, DeviceEventKind::PortUp]);
}
