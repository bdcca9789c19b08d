//! One node outlives hundreds of peers that are killed at random moments.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::mpsc;
use std::time::Duration;

use futures_lite::future::zip;
use rustix::process::{Signal, kill_process};
use verbline::{ConnectOptions, Error, ErrorKind, Node, NodeEvent, Outcome, QpKind};

use crate::census::{Census, live_heap, status_kib};
use crate::probes::all;
use crate::process::{Line, Process};
use crate::traffic::{self, Activity, TOPIC, Traffic};
use crate::world::{Device, PATIENCE, World, own_address};
use crate::{PATHS, peer, scaled, seeded};

const KILLS: usize = 200;
/// A worker keeps up to 2 MiB of spare UD packets, and its tables keep their capacity.
const HEAP_SLACK: usize = (2 << 20) + (128 << 10);
/// Receive pools grow to their busiest moment, and stay. One lost payload in ten kills is more.
const POOL_SLACK_KIB: usize = 3 << 10;
/// What the heap may gain in a typical tenth of the kills.
const HEAP_NOISE: usize = 8 << 10;

#[derive(Clone, Copy, Debug)]
enum Moment {
    Dialling,
    /// After that many of its exchanges, while all the others go on too.
    During(Activity, usize),
}

struct Survivor {
    node: Node,
    /// With the peers that live, in the order of the paths.
    others: Vec<Traffic>,
    /// What the kills cut short.
    cut: BTreeMap<String, usize>,
}

impl Survivor {
    /// Both dial, and the victim is killed `delay` after `moment`.
    fn outlive(&mut self, path: usize, moment: Moment, delay: Duration) {
        let world = &World::new(PATHS[path].0, PATHS[path].1);
        let (mut victim, address) = peer::start(world);
        let peer = self.node.peer_with(&address, world.options());
        let ((trigger, triggered), id) = (mpsc::channel(), victim.id());
        let killer = std::thread::spawn(move || {
            triggered.recv().unwrap();
            std::thread::sleep(delay);
            kill_process(id, Signal::KILL).unwrap();
        });
        victim.line.say(format_args!("exercise {}", self.node.local_addr().unwrap()));

        let (over, cut) = (Cell::new(false), std::cell::RefCell::new(&mut self.cut));
        let note = |what: String, error: Error| {
            let is_expected = match error.kind() {
                ErrorKind::PeerLost | ErrorKind::Unreachable => true,
                // Its shared memory can vanish before the end of its session shows.
                ErrorKind::Unavailable => world.device == Device::Shm && peer.info().is_none(),
                // So can the failure of the QP that it shares with the victim's own connection.
                ErrorKind::Transport => {
                    (world.qp, error.outcome()) == (QpKind::Xrc, Outcome::NotSent)
                        && peer.info().is_none()
                }
                _ => false,
            };
            assert!(is_expected, "{what} on {:?}: {error:?}", peer.info());
            *cut.borrow_mut().entry(what).or_default() += 1;
        };
        let with_the_victim = async {
            if let Moment::Dialling = moment {
                trigger.send(()).unwrap();
            }
            let traffic = match Traffic::open(&self.node, &peer).await {
                Ok(traffic) => traffic,
                Err(error) if peer.info().is_none() => return note("Handshake".into(), error),
                Err(error) => return note("Opening".into(), error),
            };
            all(Activity::ALL.map(async |activity| {
                for done in 0.. {
                    if matches!(moment, Moment::During(during, after) if (during, after) == (activity, done)) {
                        trigger.send(()).unwrap();
                    }
                    if let Err(error) = traffic.step(activity).await {
                        return note(format!("{activity:?}"), error);
                    }
                }
            }))
            .await;
        };
        // The one on the victim's path shares the most with it.
        let neighbour = &self.others[path];
        let with_the_neighbour = async {
            while !over.get() {
                neighbour.step_each().await.unwrap();
            }
        };
        let until_it_is_lost = async {
            with_the_victim.await;
            over.set(true);
        };
        world.wait(zip(until_it_is_lost, with_the_neighbour));
        killer.join().unwrap();
        victim.ends_by_a_kill();
        while let Some(event) = self.node.try_event() {
            if let NodeEvent::Disconnected { error, .. } = event.unwrap() {
                assert_eq!(error.as_ref().map(Error::kind), Some(ErrorKind::PeerLost), "{error:?}");
            }
        }
    }
}

/// Waits until nothing has been given back for longer than any of it is kept.
fn settled(world: &World) -> Census {
    let mut last = (Census::take(), world.elapsed());
    while world.elapsed() < last.1 + Duration::from_secs(3) {
        std::thread::sleep(Duration::from_millis(100));
        last =
            Some((Census::take(), world.elapsed())).filter(|now| now.0 != last.0).unwrap_or(last);
    }
    last.0
}

/// Spares grow in rare steps, at a new peak of traffic, whereas a leak shows in every stretch.
fn typical_gain(heaps: &[usize]) -> usize {
    let lows: Vec<_> = heaps.chunks(heaps.len() / 10).flat_map(|each| each.iter().min()).collect();
    let mut gains: Vec<_> = lows.windows(2).map(|two| two[1].saturating_sub(*two[0])).collect();
    gains.sort_unstable();
    eprintln!("the heap's gain in each tenth of the kills: {gains:?}");
    gains[gains.len() / 2]
}

pub fn survivor(world: &World, _: &mut Line) {
    let builder = Node::builder().connect_timeout(PATIENCE).peer_timeout(PATIENCE);
    let node = builder.call_timeout(PATIENCE).listen(own_address()).start().unwrap();
    traffic::serve(&node).unwrap();
    let (mut bystanders, mut others) = (Vec::new(), Vec::new());
    for device in [Device::Shm, Device::Tcp] {
        let (mut bystander, address) = peer::start(&World::new(device, world.qp));
        for qp in [QpKind::Rc, QpKind::Ud, QpKind::Xrc] {
            let peer = node.peer_with(&address, ConnectOptions::new().qp(qp));
            others.push(world.wait(Traffic::open(&node, &peer)).unwrap());
        }
        // The victims wait on the same topic.
        bystander.line.ask(format_args!("subscribe {} {TOPIC} Wait", node.local_addr().unwrap()));
        bystander.line.say("read");
        bystanders.push(bystander);
    }
    let mut survivor = Survivor { node, others, cut: BTreeMap::new() };

    // Pools are made on first use, and keep the size that their most peers gave them.
    for path in 0..PATHS.len() {
        survivor.outlive(path, Moment::During(Activity::Regions, 3), Duration::ZERO);
    }
    let (baseline, heap, resident) = (settled(world), live_heap(), status_kib("VmRSS"));
    survivor.cut.clear();
    let (mut random, mut heaps) = (seeded(), Vec::with_capacity(scaled(KILLS)));
    for path in (0..PATHS.len()).cycle().take(scaled(KILLS)) {
        let moment = match Activity::ALL.get(random.usize(..Activity::ALL.len() + 3)) {
            Some(&activity) => Moment::During(activity, random.usize(..3)),
            None => Moment::Dialling,
        };
        let longest = 1 << random.u32(8..15);
        survivor.outlive(path, moment, Duration::from_micros(random.u64(..longest)));
        heaps.push(live_heap());
    }

    let end = world.elapsed() + PATIENCE / 4;
    let is_back = |now: Census| {
        now == Census { mapped_kib: now.mapped_kib, ..baseline }
            && now.mapped_kib <= baseline.mapped_kib + POOL_SLACK_KIB
            && live_heap() <= heap + HEAP_SLACK
    };
    while !is_back(Census::take()) {
        let now = (Census::take(), live_heap());
        assert!(world.elapsed() < end, "{now:?}, from {:?}", (baseline, heap));
        std::thread::sleep(Duration::from_millis(50));
    }
    eprintln!("cut short: {:?}; {baseline:?} to {:?}", survivor.cut, Census::take());
    eprintln!(
        "live heap: {heap} to {}; resident KiB: {resident} to {}",
        live_heap(),
        status_kib("VmRSS")
    );
    let gain = typical_gain(&heaps);
    assert!(gain < HEAP_NOISE, "the heap gains {gain} bytes in each tenth of the kills");
    assert!(survivor.cut.contains_key("Handshake") && survivor.cut.len() > Activity::ALL.len());

    world.wait(all(survivor.others.iter().map(async |other| other.step_each().await.unwrap())));
    let ticks = world.wait(survivor.node.publisher(TOPIC).unwrap().publish("")).unwrap();
    for bystander in &mut bystanders {
        assert_eq!(bystander.line.hear(), format!("{ticks} delivered, 0 missing"));
    }
}

#[test]
fn two_hundred_kills_leave_nothing_behind_and_cost_other_peers_nothing() {
    Process::start(&World::new(Device::Shm, QpKind::Rc), survivor).succeeds();
}
