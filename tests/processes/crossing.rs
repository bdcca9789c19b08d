//! Eight processes dial each other at once, and some handshakes are answered too late.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use verbline::{Event, QpKind, Worker};

use crate::on_every_path;
use crate::process::{Line, Process};
use crate::proxy::Proxy;
use crate::world::{PATIENCE, World, own_address};

const NODES: usize = 8;
const OTHERS: usize = NODES - 1;

pub fn one_of_eight(world: &World, line: &mut Line) {
    let builder = Worker::builder().transport(world.transport()).peer_timeout(PATIENCE);
    let mut worker = builder.connect_timeout(Duration::from_secs(1)).build().unwrap();
    worker.serve("hello").unwrap();
    let addresses = line.ask(worker.listen(own_address()).unwrap());

    let dial = |worker: &mut Worker, address: &str| worker.connect_with(address, world.options());
    let mut dialled: BTreeMap<_, _> = addresses
        .split(' ')
        .map(|address| (dial(&mut worker, address).unwrap(), address))
        .collect();
    let (answered, greeted) = (RefCell::new(BTreeSet::new()), RefCell::new(BTreeSet::new()));
    let mut talk = |worker: &mut Worker, event: Event<'_>| match event {
        // Whichever side dialled, so that every connection is used in both directions.
        Event::Connected { connection, .. } => drop(worker.call(connection, "hello", b"")),
        Event::Request { call, .. } => {
            greeted.borrow_mut().insert(call.connection());
            let _ = worker.reply(call, b"");
        }
        Event::Reply { call, result: Ok(_), .. } => {
            _ = answered.borrow_mut().insert(call.connection())
        }
        Event::Closed { connection, .. } => {
            answered.borrow_mut().remove(&connection);
            greeted.borrow_mut().remove(&connection);
            if let Some(address) = dialled.remove(&connection) {
                dialled.insert(dial(worker, address).unwrap(), address);
            }
        }
        _ => {}
    };
    let qps = match world.qp {
        QpKind::Rc => 2 * OTHERS,
        QpKind::Xrc => OTHERS,
        _ => 1,
    };
    let end = world.elapsed() + PATIENCE / 2;
    loop {
        let (stats, both) =
            (worker.stats(), answered.borrow().intersection(&greeted.borrow()).count());
        if (both, stats.connections, stats.qps) == (2 * OTHERS, 2 * OTHERS, qps) {
            break;
        }
        assert!(world.elapsed() < end, "{both} connections work both ways: {stats:?}");
        worker.wait(Some(Duration::from_millis(50)), &mut talk);
    }
    line.say("no spare QP");
    loop {
        worker.wait(None, &mut talk);
    }
}

#[test]
fn eight_nodes_that_dial_at_once_all_talk_and_keep_no_spare_qp_although_replies_are_late() {
    on_every_path(|world| {
        let mut nodes = [(); NODES].map(|()| Process::start(world, one_of_eight));
        let late = |nth| nth < OTHERS && nth % 3 == 0;
        let proxies = nodes.each_mut().map(|node| Proxy::start(&node.line.hear(), late));
        // They are the barrier: none reads its addresses until all have them.
        nodes.iter().for_each(Process::stop);
        for (own, node) in nodes.iter_mut().enumerate() {
            let others = (0..NODES).filter(|&other| other != own);
            let addresses: Vec<_> =
                others.map(|other| proxies[other].address.to_string()).collect();
            node.line.say(addresses.join(" "));
        }
        nodes.iter().for_each(Process::resume);
        nodes.iter_mut().for_each(|node| assert_eq!(node.line.hear(), "no spare QP"));
        assert!(proxies.iter().all(|proxy| proxy.late_replies() > 0));
    });
}
