//! `Node`s, whose peers and subscriptions must come back from every fault with no help.

use std::future::pending;
use std::time::Duration;

use verbline::sim::{Counters, Fault, Host, Quirk, Simulation, seeds};
use verbline::{ConnectOptions, Node, Peer, Publisher, QpKind, Subscription, Transport, Update};

use crate::KINDS;

const PATIENCE: Duration = Duration::from_secs(60);

struct Pair {
    simulation: Simulation,
    hosts: [Host; 2],
    peer: Peer,
    feeds: [(Publisher, Subscription); 2],
    _nodes: [Node; 2],
}

impl Pair {
    fn new(qp: QpKind, quirks: &[Quirk]) -> Self {
        let mut simulation = Simulation::new(seeds(0..1).next().unwrap());
        let builders = [Node::builder().listen("127.0.0.1:7471").workers(2), Node::builder()];
        let [(there, server), (here, client)] =
            builders.map(|builder| simulation.start_node(builder.no_auth(), quirks).unwrap());
        server.serve("echo", |request| async move { Ok(request.into_body()) }).unwrap();
        let peer = client.peer_with("127.0.0.1:7471", ConnectOptions::new().qp(qp));
        let [group, _] = [&server, &client].map(|node| {
            let join = node.join(Transport::Rdma, "239.1.1.1".parse().unwrap());
            simulation.run(PATIENCE, join).unwrap().unwrap()
        });
        let feeds = [
            (server.publisher("plain"), peer.subscribe("plain")),
            (server.multicast("wide", group), peer.subscribe("wide").multicast(group)),
        ];
        let feeds = feeds.map(|(topic, subscribe)| {
            (topic.unwrap(), simulation.run(PATIENCE, subscribe).unwrap().unwrap())
        });
        Self { simulation, hosts: [there, here], peer, feeds, _nodes: [server, client] }
    }

    fn pass(&mut self, seconds: u64) {
        self.simulation.run(Duration::from_secs(seconds), pending::<()>());
    }

    /// The subscriptions come first, so that it is not the call that dials.
    fn prove(&mut self) -> [Counters; 2] {
        for (topic, subscription) in &self.feeds {
            while subscription.try_recv().is_some() {}
            topic.try_publish("news").unwrap();
            let update = self.simulation.run(PATIENCE, subscription.recv()).unwrap().unwrap();
            assert!(matches!(update, Update::Publication(_)), "{}: {update:?}", topic.topic());
        }
        // Long enough for the receive pools to grow as far as they will.
        let request = vec![7; 100_000];
        let reply = self.simulation.run(PATIENCE, self.peer.call("echo", request.clone())).unwrap();
        assert!(reply.unwrap() == request);
        self.hosts.map(|host| self.simulation.counters(host))
    }
}

/// Each case is a list of faults that strike together, and last for longer than a QP's retries.
fn recovers(quirks: &[Quirk], cases: &[&[Fault]]) {
    for qp in KINDS {
        let mut pair = Pair::new(qp, quirks);
        let qps = |counters: Counters| counters.rc_qps + counters.ud_qps + counters.xrc_qps;
        let baseline = pair.prove();
        for (host, faults) in
            cases.iter().flat_map(|&case| pair.hosts.map(|host| (host, case))).collect::<Vec<_>>()
        {
            println!("{qp} with {faults:?} at {host:?}");
            faults.iter().for_each(|&fault| assert!(pair.simulation.inject(host, fault)));
            let _unsure = pair.peer.call("echo", "meanwhile").start();
            pair.pass(6);
            pair.simulation.repair(host);
            pair.pass(6);
            let now = pair.prove();
            assert_eq!(now[1].pinned_bytes, baseline[1].pinned_bytes);
            assert_eq!(qps(now[1]), qps(baseline[1]));
            // The server's other worker may have the connection now, and keeps its buffers.
            assert!(qps(now[0]) <= qps(baseline[0]) + 1, "{now:?} {baseline:?}");
            assert!(now[0].pinned_bytes <= 2 * baseline[0].pinned_bytes);
        }
    }
}

#[test]
fn nodes_recover_from_a_failed_cq_srq_or_device() {
    recovers(&[], &[&[Fault::Cq], &[Fault::Srq], &[Fault::Device]]);
}

#[test]
fn nodes_recover_when_a_link_comes_back_with_its_gid_table_reordered() {
    recovers(&[], &[&[Fault::PortDown, Fault::GidMoved], &[Fault::PortDown], &[Fault::GidMoved]]);
}

#[test]
fn nodes_recover_when_a_new_subnet_manager_hands_out_lids() {
    let restart = Fault::Event(17);
    recovers(&[Quirk::InfiniBand], &[&[restart], &[restart, Fault::LidChanged]]);
}
