//! What a `Node`'s program hears of its devices.

use std::future::pending;
use std::time::Duration;

use verbline::sim::{Fault, Simulation};
use verbline::{DeviceEventKind, ErrorKind, Node, NodeEvent};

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

#[test]
fn a_failed_qp_is_a_failure_of_the_transport_on_both_sides() {
    let mut simulation = Simulation::new(1);
    let [(host, server), (_, client)] =
        [(); 2].map(|()| simulation.start_node(Node::builder().no_auth(), &[]).unwrap());
    let peer = client.peer(server.listen("127.0.0.1:7471").unwrap());
    simulation.run(Duration::from_secs(1), peer.connect()).unwrap().unwrap();
    simulation.run(Duration::from_secs(1), pending::<()>());
    assert!(simulation.inject(host, Fault::AllQps));
    simulation.run(Duration::from_secs(1), pending::<()>());
    for node in [&server, &client] {
        let kind = crate::next_event(node, |event| match event {
            NodeEvent::Disconnected { error, .. } => error.map(|error| error.kind()),
            _ => None,
        });
        assert_eq!(kind, ErrorKind::Transport);
    }
}
