//! Many nodes: how many QPs they take, and what happens when all send to one.

use std::collections::BTreeMap;
use std::time::Duration;

use verbline::sim::Conditions;
use verbline::{QpKind, Worker};

use crate::world::{End, World, pattern};
use crate::{KINDS, fabric};

/// Each node has `N` peers, and `C` workers like each of them.
#[test]
fn all_to_all_takes_n_c_c_qps_on_rc_2_n_c_on_xrc_and_c_on_ud() {
    const NODES: usize = 4;
    const C: usize = 4;
    const N: usize = NODES - 1;
    for qp in KINDS {
        let mut world = World::new(fabric(qp, &[]));
        let firsts = [(); NODES].map(|()| world.add_node(Worker::builder(), C)[0]);
        let addresses = firsts.map(|first| world.listen(first));
        // One connection for each pair of workers, half of them dialled by either node.
        for from in 0..NODES * C {
            let dials = |&to: &usize| to / C != from / C && (from < to) == ((from + to) % 2 == 0);
            for to in (0..NODES * C).filter(dials) {
                let options = world.fabric.options().worker(to % C);
                world.worker(from).connect_with(addresses[to / C], options).unwrap();
            }
        }
        for member in 0..NODES * C {
            world.until("all are up", |world| world.record(member).connected.len() == N * C);
            for connection in world.record(member).connected.clone() {
                world.send(End(member, connection), &[member as u8]);
            }
        }
        for member in 0..NODES * C {
            world.until("all are heard", |world| world.record(member).messages.len() == N * C);
            let mut heard: Vec<_> =
                world.record(member).messages.values().map(|got| got[0][0]).collect();
            heard.sort_unstable();
            assert!(
                heard
                    .into_iter()
                    .map(usize::from)
                    .eq((0..NODES * C).filter(|m| m / C != member / C))
            );
        }
        let expected = match qp {
            QpKind::Rc => (N * C * C, 0, 0),
            QpKind::Xrc => (0, 2 * N * C, 0),
            _ => (0, 0, C),
        };
        for counters in firsts.map(|first| world.counters(first)) {
            assert_eq!((counters.rc_qps, counters.xrc_qps, counters.ud_qps), expected, "{qp}");
        }
    }
}

#[test]
fn more_connections_than_the_send_budget_all_get_their_turn() {
    const CONNECTIONS: usize = 3000;
    for qp in KINDS {
        let mut world = World::new(fabric(qp, &[]));
        let [hub, far] = [(); 2].map(|()| world.add_node(Worker::builder(), 1)[0]);
        let (address, options) = (world.listen(far), world.fabric.options());
        for _ in 0..CONNECTIONS {
            world.worker(hub).connect_with(address, options.clone()).unwrap();
        }
        world.until("all are up", |world| world.record(hub).connected.len() == CONNECTIONS);
        for connection in world.record(hub).connected.clone() {
            world.send(End(hub, connection), b"all at once");
        }
        world.until("all are heard", |world| world.record(far).messages.len() == CONNECTIONS);
    }
}

#[test]
fn nobody_starves_in_a_long_line_for_send_room() {
    for (qp, count) in KINDS.into_iter().flat_map(|qp| [(qp, 86), (qp, 130)]) {
        let mut world = World::new(fabric(qp, &[]));
        let [hub, far] = [(); 2].map(|()| world.add(Worker::builder().send_backlog(16 << 10)));
        let address = world.listen(far);
        let ends: Vec<_> = (0..count).map(|_| world.connect(hub, far, address)).collect();
        let (message, mut counts) = (pattern(0, 8 << 10), BTreeMap::new());
        world.until("each is heard, while all keep sending", |world| {
            ends.iter().for_each(|&(end, _)| while world.try_send(end, &message).is_ok() {});
            for (connection, got) in std::mem::take(&mut world.members[far].record.messages) {
                *counts.entry(connection).or_insert(0) += got.len();
            }
            let total: usize = counts.values().sum();
            assert!(total < 200 * count, "some starve on {qp}: {:?}", counts.values());
            counts.len() == count && counts.values().all(|&heard| heard >= 20)
        });
    }
}

pub struct Flood {
    pub world: World,
    pub server: usize,
    senders: Vec<End>,
}

impl Flood {
    const MESSAGE_LEN: usize = 32 << 10;

    /// Each sender is a node with a port of its own.
    pub fn new(qp: QpKind, senders: usize, conditions: Conditions) -> Self {
        let mut world = World::new(fabric(qp, &[]));
        let server = world.add(Worker::builder());
        let address = world.listen(server);
        let connect = |_| {
            let client = world.add(Worker::builder());
            world.connect(client, server, address).0
        };
        let senders = (0..senders).map(connect).collect();
        world.sim().set_conditions(conditions);
        Self { world, server, senders }
    }

    /// Keeps every sender's backlog full. Returns the bytes of each that arrived meanwhile.
    pub fn run(&mut self, length: Duration) -> Vec<usize> {
        let (end, message) = (self.world.elapsed() + length, pattern(0, Self::MESSAGE_LEN));
        let mut bytes = BTreeMap::new();
        self.world.until("the time is up", |world| {
            self.senders.iter().for_each(|&end| while world.try_send(end, &message).is_ok() {});
            for (connection, got) in std::mem::take(&mut world.members[self.server].record.messages)
            {
                assert!(got.iter().all(|got| *got == message));
                *bytes.entry(connection).or_insert(0) += got.len() * message.len();
            }
            world.elapsed() >= end
        });
        assert!(self.world.record(self.server).closed.is_empty());
        bytes.into_values().collect()
    }

    /// The share of the modelled link that carries payload, once the start is over.
    pub fn goodput(&mut self, length: Duration) -> f64 {
        self.run(length);
        let bytes = self.run(length);
        assert_eq!(bytes.len(), self.senders.len(), "a sender starved");
        let bits_per_second = 8.0 * bytes.iter().sum::<usize>() as f64 / length.as_secs_f64();
        bits_per_second / Conditions::default().bits_per_second as f64
    }
}

#[test]
fn a_64_to_1_incast_on_ud_through_a_1_mib_switch_buffer_keeps_70_percent_of_the_link() {
    let goodput =
        Flood::new(QpKind::Ud, 64, Conditions::default()).goodput(Duration::from_millis(10));
    println!("goodput: {goodput:.3} of the link");
    assert!(goodput > 0.7, "{goodput}");
}

#[test]
fn sixty_four_flooders_on_rc_and_xrc_meet_no_rnr_even_while_the_receiver_is_stuck() {
    for qp in [QpKind::Rc, QpKind::Xrc] {
        let mut flood = Flood::new(qp, 64, Conditions::default());
        for stuck in [false, true, false] {
            flood.world.members[flood.server].paused = stuck;
            let heard = flood.run(Duration::from_millis(if stuck { 300 } else { 5 })).len();
            assert_eq!(heard, if stuck { 0 } else { 64 }, "{qp}");
        }
        assert_eq!(flood.world.counters(flood.server).rnr_naks, 0, "{qp}");
    }
}
