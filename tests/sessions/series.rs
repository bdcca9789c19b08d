//! The Prometheus series, against the manual's list and against what moves them.

use std::collections::BTreeMap;
use std::time::Duration;

use verbline::metrics::prometheus;
use verbline::sim::{Conditions, Fault, Quirk};
use verbline::{Access, Batch, Lag, QpKind, SubscribeOptions, Worker};

use crate::pair::Pair;

/// Each family that has been rendered, and whether a sample of it was above 0.
#[derive(Default)]
struct Moved(BTreeMap<String, bool>);

impl Moved {
    fn settle(&mut self, pair: &mut Pair) {
        let mut last = None;
        pair.settle_watched(|workers| {
            let metrics = workers.each_ref().map(Worker::metrics);
            if last.as_ref() != Some(&metrics) {
                for line in prometheus(&metrics).lines().filter(|line| !line.starts_with('#')) {
                    let name = &line["verbline_".len()..line.find('{').unwrap()];
                    *self.0.entry(name.to_owned()).or_default() |= !line.ends_with(" 0");
                }
            }
            last = Some(metrics);
        });
    }

    fn by_calls_and_regions(&mut self) {
        let mut pair = Pair::with_quirks(&Worker::builder(), &[Quirk::LockedMemory(64 << 20)]);
        let connection = pair.connect(QpKind::Rc);
        pair.workers[0].call(connection, "echo", &[0; 600_000]).unwrap();
        self.settle(&mut pair);
        let [near, far] = pair.workers.each_ref().map(|worker| worker.region(8).unwrap());
        let grant = pair.workers[1].grant(pair.accepted.unwrap(), &far, .., Access::Write).unwrap();
        let mut slow = Conditions::default();
        slow.latency = Duration::from_millis(20);
        pair.simulation.set_conditions(slow);
        let write = Batch::new().write(&near, .., &grant.descriptor(), 0);
        pair.workers[0].transfer(connection, write.timeout(slow.latency / 2)).unwrap();
        self.settle(&mut pair);
    }

    fn by_slow_subscribers(&mut self) {
        for lag in [Lag::Wait, Lag::DropOldest] {
            let mut pair = Pair::new(&Worker::builder().send_backlog(4096));
            let connection = pair.connect(QpKind::Rc);
            let topic = pair.workers[1].topic("news").unwrap();
            let options = SubscribeOptions::new().lag(lag);
            pair.workers[0].subscribe_with(connection, ">", &options).unwrap();
            pair.settle();
            (0..200).for_each(|_| _ = pair.workers[1].publish(topic, &[0; 1000]));
            self.settle(&mut pair);
        }
    }

    fn by_loss_and_a_late_packet(&mut self) {
        let mut pair = Pair::new(&Worker::builder());
        // The first keeps the shared QP when the second ends.
        let [_, connection] = [(); 2].map(|()| pair.connect(QpKind::Ud));
        let mut lossy = Conditions::default();
        lossy.loss = 0.2;
        pair.simulation.set_conditions(lossy);
        pair.workers[0].send(connection, &[0; 100_000]).unwrap();
        pair.settle();
        pair.simulation.set_conditions(Conditions::default());
        pair.workers[1].abort(pair.accepted.unwrap());
        while pair.workers[1].stats().connections > 1 {
            pair.simulation.step(&mut pair.workers[1..], |_, _, _| ());
        }
        pair.workers[0].send(connection, b"too late").unwrap();
        pair.workers[0].flush();
        self.settle(&mut pair);
    }

    fn by_an_empty_srq_and_failures(&mut self) {
        let mut pair = Pair::with_quirks(&Worker::builder(), &[Quirk::MaxCqEntries(128)]);
        for connection in [(); 30].map(|()| pair.connect(QpKind::Rc)) {
            pair.workers[0].send(connection, b"hi").unwrap();
        }
        (0..200).for_each(|_| pair.simulation.step(&mut pair.workers[..1], |_, _, _| ()));
        assert!(pair.simulation.inject(pair.server, Fault::AllQps));
        pair.settle();
        pair.connect(QpKind::Rc);
        pair.workers[0].connect(format!("{}:1", pair.address.ip())).unwrap();
        self.settle(&mut pair);
    }
}

#[test]
fn every_series_is_in_the_manual_and_moves() {
    let mut moved = Moved::default();
    moved.by_calls_and_regions();
    moved.by_slow_subscribers();
    moved.by_loss_and_a_late_packet();
    moved.by_an_empty_srq_and_failures();

    let manual = include_str!("../../docs/metrics.md");
    let tables = manual.split("\n## ").find(|section| section.starts_with("Series")).unwrap();
    let rows = tables.lines().filter(|line| line.starts_with("| `"));
    let first_cells = rows.filter_map(|row| row.split('|').nth(1));
    let mut listed: Vec<_> = first_cells.flat_map(|it| it.split('`').skip(1).step_by(2)).collect();
    listed.sort_unstable();
    assert_eq!(listed, Vec::from_iter(moved.0.keys()));

    // Only a `Node` moves the first, and only a faulty device the second. Each has its own test.
    let still = moved.0.iter().filter(|(_, moved)| !**moved).map(|(name, _)| name);
    let expected = ["missed_publications_total", "worker_stale_completions_total"];
    assert_eq!(Vec::from_iter(still), expected);
}
