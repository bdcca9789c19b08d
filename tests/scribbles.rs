//! A worker on shared memory whose process scribbles on all that it can write there, while a
//! bystander talks to the same victim. The test finds that memory in its own list of mappings.

#[expect(dead_code, reason = "the messaging suite uses the rest")]
#[path = "messaging/world.rs"]
mod world;

use std::collections::BTreeSet;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use parking_lot::{Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use verbline::{ErrorKind, QpKind, Transport};

use world::{End, Fabric, World, pattern};

const KINDS: [QpKind; 3] = [QpKind::Rc, QpKind::Ud, QpKind::Xrc];
/// Within a ring's file, as docs/shm.md gives them.
const RECEIPTS: Range<usize> = 0..256;
const RECORDS: Range<usize> = 256..33_024;
const REFUSALS_AND_SPILL: Range<usize> = 33_024..37_120 + (64 << 10);
const RING_LEN: usize = 37_120 + (1 << 20);

#[derive(Clone, Copy, PartialEq)]
enum Memory {
    /// A doorbell, or the word that says whether the scribbler sleeps.
    Word,
    Ring,
    SendPool,
}

#[derive(Clone, Copy)]
struct Mapping {
    start: usize,
    len: usize,
    inode: u64,
}

impl Mapping {
    fn holds(&self) -> Memory {
        let page = rustix::param::page_size();
        match self.len {
            len if len == page => Memory::Word,
            len if len == RING_LEN.next_multiple_of(page) => Memory::Ring,
            _ => Memory::SendPool,
        }
    }
}

fn writable_shared_mappings() -> Vec<Mapping> {
    let parse = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [range, "rw-s", _, _, inode, "/memfd:verbline", ..] = fields[..] else { return None };
        let [start, end] =
            <[_; 2]>::from(range.split_once('-')?).map(|at| usize::from_str_radix(at, 16).unwrap());
        Some(Mapping { start, len: end - start, inode: inode.parse().unwrap() })
    };
    std::fs::read_to_string("/proc/self/maps").unwrap().lines().filter_map(parse).collect()
}

struct Scene {
    world: World,
    /// The bystander's connection and the scribbler's, each at its own end and at the victim.
    aside: (End, End),
    hostile: (End, End),
    sent_aside: usize,
    /// What has been mapped writable since the scribbler came.
    theirs: BTreeSet<(usize, u64)>,
    random: fastrand::Rng,
    _alone: MutexGuard<'static, ()>,
}

fn message(number: usize) -> Vec<u8> {
    pattern(number, [8, 2000, 9000][number % 3])
}

impl Scene {
    fn new(qp: QpKind) -> Self {
        static ALONE: Mutex<()> = Mutex::new(());
        let (alone, fabric) =
            (ALONE.lock(), Fabric { transport: Transport::Shm, qp, quirks: None });
        let (mut world, near, far) = World::pair(fabric);
        let all = || writable_shared_mappings().into_iter().map(|each| (each.start, each.inode));
        // Only a link that has carried something has been answered, and is mapped in full.
        let converse = |world: &mut World, near, far| {
            for (from, to) in [(near, far), (far, near), (near, far), (far, near)] {
                let count = world.received(to).len();
                world.send(from, b"");
                world.until_received(to, count + 1);
            }
            [near, far].iter().for_each(|end: &End| world.members[end.0].record.messages.clear());
        };
        converse(&mut world, near, far);
        let before: BTreeSet<_> = all().collect();
        let (scribbler, address) = (world.add(fabric.builder()), world.listen(far.0));
        let hostile = world.connect(scribbler, far.0, address);
        converse(&mut world, hostile.0, hostile.1);
        let theirs = all().filter(|each| !before.contains(each)).collect();
        let random = fastrand::Rng::with_seed(verbline::sim::seeds(0..1).next().unwrap());
        Self { world, aside: (near, far), hostile, sent_aside: 0, theirs, random, _alone: alone }
    }

    /// Only this thread unmaps them, when it polls.
    fn mappings(&self, memory: Memory) -> Vec<Mapping> {
        let mut mappings = writable_shared_mappings();
        mappings.retain(|each| {
            each.holds() == memory && self.theirs.contains(&(each.start, each.inode))
        });
        mappings
    }

    fn write(&self, memory: Memory, offset: usize, bytes: &[u8]) {
        let file = File::options().write(true).open("/proc/self/mem").unwrap();
        for Mapping { start, len, .. } in self.mappings(memory) {
            let bytes = &bytes[..bytes.len().min(len - offset)];
            file.write_all_at(bytes, (start + offset) as u64).unwrap();
        }
    }

    fn scribble(&mut self, memory: Memory, range: Range<usize>) {
        let mut bytes = vec![0; range.len()];
        self.random.fill(&mut bytes);
        self.write(memory, range.start, &bytes);
    }

    /// Has a message leave from every end, as far as there is room.
    fn send_everywhere(&mut self) {
        let (world, (near, far)) = (&mut self.world, self.aside);
        if self.sent_aside < world.received(near).len().min(world.received(far).len()) + 8 {
            [near, far]
                .iter()
                .for_each(|&end| world.try_send(end, &message(self.sent_aside)).unwrap());
            self.sent_aside += 1;
        }
        for end in [self.hostile.0, self.hostile.1] {
            let _ = world.try_send(end, &[7; 2000]);
            world.worker(end.0).flush();
        }
    }

    fn scribble_until(
        &mut self,
        memory: Memory,
        range: Range<usize>,
        done: impl Fn(&Self) -> bool,
    ) {
        let deadline = self.world.elapsed() + world::PATIENCE;
        while !done(self) {
            assert!(self.world.elapsed() < deadline, "the scribbles were put up with");
            // Before and after, since the workers repair some of it by writing over it.
            self.scribble(memory, range.clone());
            self.send_everywhere();
            self.scribble(memory, range.clone());
            self.world.step();
        }
    }

    fn is_cut_off(&self) -> bool {
        self.world.closure(self.hostile.1).is_some()
    }

    fn assert_the_bystander_lost_nothing(mut self) {
        self.send_everywhere();
        let (mut world, expected): (_, Vec<_>) =
            (self.world, (0..self.sent_aside).map(message).collect());
        for end in [self.aside.0, self.aside.1] {
            assert!(world.until_received(end, expected.len()) == expected);
        }
        for End(member, connection) in [self.hostile.0, self.aside.0] {
            world.worker(member).abort(connection);
        }
        world.until_empty(self.aside.1.0);
    }
}

/// UD takes a lost link for lost packets, and opens another.
fn costs_the_connection_or_on_ud_the_link(part: Range<usize>) {
    for qp in KINDS {
        let mut scene = Scene::new(qp);
        assert_eq!(scene.mappings(Memory::Ring).len(), 4, "both ends map a ring each way");
        if qp == QpKind::Ud {
            scene.scribble_until(Memory::Ring, part.clone(), |scene| {
                scene.is_cut_off() || scene.mappings(Memory::Ring).is_empty()
            });
        } else {
            scene.scribble_until(Memory::Ring, part.clone(), Scene::is_cut_off);
            scene.world.until_failed(scene.hostile.1);
            scene.world.until_failed(scene.hostile.0);
        }
        scene.assert_the_bystander_lost_nothing();
    }
}

#[test]
fn scribbled_records_cost_the_connection() {
    costs_the_connection_or_on_ud_the_link(RECORDS);
}

#[test]
fn scribbled_receipts_cost_the_connection() {
    costs_the_connection_or_on_ud_the_link(RECEIPTS);
}

#[test]
fn a_scribbled_send_pool_costs_the_connection() {
    let mut scene = Scene::new(QpKind::Rc);
    let [pool] = scene.mappings(Memory::SendPool)[..] else { panic!("it has one pool") };
    scene.scribble_until(Memory::SendPool, 0..pool.len, Scene::is_cut_off);
    assert_eq!(scene.world.until_failed(scene.hostile.1).kind(), ErrorKind::Protocol);
    scene.assert_the_bystander_lost_nothing();
}

/// UD and XRC packets are copied there, and no longer say whose they are.
#[test]
fn a_scribbled_spill_area_makes_strays() {
    for qp in [QpKind::Ud, QpKind::Xrc] {
        let mut scene = Scene::new(qp);
        let has_strays = |scene: &Scene| scene.world.stats(scene.hostile.1.0).stray_packets > 0;
        scene.scribble_until(Memory::Ring, REFUSALS_AND_SPILL, has_strays);
        scene.assert_the_bystander_lost_nothing();
    }
}

#[test]
fn a_scribbled_doorbell_silences_nobody() {
    for qp in KINDS {
        let mut scene = Scene::new(qp);
        assert_eq!(scene.mappings(Memory::Word).len(), 4, "its two, and each bell once more");
        let (near, far) = scene.aside;
        for round in 0..100 {
            scene.scribble(Memory::Word, 0..8);
            scene.world.until("the bystander has its credits and the victim may sleep", |world| {
                let is_idle = |world: &mut World| !world.worker(near.0).poll(|_, _| ());
                is_idle(world) && world.worker(far.0).arm(|_, _| ()) && is_idle(world)
            });
            scene.write(Memory::Word, 0, &[0; 8]);
            scene.world.try_send(near, &message(3 * round)).unwrap();
            scene.world.worker(near.0).flush();
            scene.write(Memory::Word, 0, &[0; 8]);
            let mut victim = [PollFd::new(&*scene.world.worker(far.0), PollFlags::IN)];
            assert_eq!(poll(&mut victim, Some(&Timespec::default())), Ok(1), "it was not woken");
            assert!(scene.world.until_received(far, round + 1)[round] == message(3 * round));
        }
        scene.world.members[far.0].record.messages.clear();
        scene.assert_the_bystander_lost_nothing();
    }
}
