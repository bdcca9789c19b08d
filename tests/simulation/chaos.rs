//! Everything at once: all QP kinds on shared CQs, among closes, faults, stalls and partitions.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;
use verbline::sim::{Fault, Host, Quirk, seeds};
use verbline::{ConnectOptions, QpKind, Worker};

use crate::networks::conditions_of;
use crate::world::{End, World, pattern};
use crate::{KINDS, fabric};

const NODES: usize = 3;
const WORKERS: usize = 2;
const MEMBERS: usize = NODES * WORKERS;
const QUIRKS: [&[Quirk]; 5] = [
    &[],
    &[Quirk::InfiniBand, Quirk::SilentFlush, Quirk::LastWqeEvents(3)],
    &[Quirk::LostMarkers, Quirk::KeptCompletions, Quirk::SmallMtu],
    &[Quirk::LastWqeEvents(0), Quirk::NoInline],
    &[Quirk::MaxCqEntries(512), Quirk::LockedMemory(8 << 20)],
];

struct Sender {
    end: End,
    qp: QpKind,
    /// Each begins with this sender's place in the list.
    accepted: Vec<Vec<u8>>,
}

struct Chaos {
    world: World,
    rng: Rng,
    addresses: [SocketAddr; NODES],
    senders: Vec<Sender>,
}

impl Chaos {
    fn new(seed: u64) -> Self {
        let mut world = World::seeded(fabric(KINDS[0], QUIRKS[seed as usize % QUIRKS.len()]), seed);
        world.sim().set_conditions(conditions_of(seed));
        let firsts = [(); NODES].map(|()| world.add_node(Worker::builder(), WORKERS)[0]);
        let addresses = firsts.map(|first| world.listen(first));
        Self { world, rng: Rng::with_seed(seed), addresses, senders: Vec::new() }
    }

    fn dial(&mut self, qp: QpKind, from: usize, to: usize) -> End {
        let options = ConnectOptions::new().qp(qp).worker(to % WORKERS);
        let address = self.addresses[to / WORKERS];
        let end = End(from, self.world.worker(from).connect_with(address, options).unwrap());
        self.senders.push(Sender { end, qp, accepted: Vec::new() });
        end
    }

    /// Lets the accepting ends send too.
    fn enlist(&mut self, member: usize) {
        for connection in self.world.record(member).connected.clone() {
            let end = End(member, connection);
            if let Some(info) = self.world.worker(member).info(connection)
                && self.senders.iter().all(|sender| sender.end != end)
            {
                self.senders.push(Sender { end, qp: info.qp, accepted: Vec::new() });
            }
        }
    }

    fn send(&mut self, index: usize) {
        let Sender { end, accepted, .. } = &mut self.senders[index];
        let len = self.rng.choice([0, 50, 3000, 30_000]).unwrap();
        let message = [&index.to_le_bytes()[..], &pattern(accepted.len(), len + 4)].concat();
        if self.world.try_send(*end, &message).is_ok() {
            accepted.push(message);
        }
    }

    fn act(&mut self) {
        let [a, b] = [(); 2].map(|()| self.rng.usize(..MEMBERS));
        let (host, other) = (self.world.hosts[a], self.world.hosts[b]);
        self.enlist(a);
        let open = |&index: &usize| self.world.closure(self.senders[index].end).is_none();
        let chosen = self.rng.choice((0..self.senders.len()).filter(open).collect::<Vec<_>>());
        match (self.rng.u8(..100), chosen.map(|index| (index, self.senders[index].end))) {
            (0..10, _) | (_, None) => {
                let qp = self.rng.choice(KINDS).unwrap();
                self.dial(qp, a, b);
            }
            (10..13, Some((_, End(member, id)))) => self.world.worker(member).close(id),
            (13..15, Some((_, End(member, id)))) => self.world.worker(member).abort(id),
            (15..17, _) => _ = self.world.sim().inject(host, Fault::Qp),
            (17..19, _) => self.world.members[a].paused = true,
            (19..27, _) => self.world.members[a].paused = false,
            (27, _) if host != other => {
                self.world.sim().partition(host, other);
                self.world.pass(Duration::from_millis(self.rng.choice([1, 600, 7000]).unwrap()));
                self.world.sim().heal(host, other);
            }
            (28, _) => self.break_adapter(host),
            (_, Some((index, _))) => (0..self.rng.u8(1..4)).for_each(|_| self.send(index)),
        }
        (0..self.rng.u8(..12)).for_each(|_| self.world.step());
    }

    fn break_adapter(&mut self, host: Host) {
        use Fault::{Cq, Device, GidMoved, LidChanged, PortDown, Srq};
        let fault = self.rng.choice([Cq, Srq, Device, PortDown, GidMoved, LidChanged]).unwrap();
        if matches!(fault, Cq | Srq | Device) {
            // What a stuck worker had not read would be lost, although its sender had it confirmed.
            self.world.members.iter_mut().for_each(|member| member.paused = false);
            (0..20).for_each(|_| self.world.step());
        }
        self.world.sim().inject(host, fault);
        self.world.pass(Duration::from_millis(self.rng.choice([1, 100]).unwrap()));
        self.world.sim().repair(host);
    }

    /// Closes everything, and waits until every resource is back.
    fn wind_down(&mut self) {
        self.world.members.iter_mut().for_each(|member| member.paused = false);
        for &Sender { end, .. } in &self.senders {
            self.world.worker(end.0).close(end.1);
        }
        self.senders.iter().for_each(|sender| _ = self.world.until_closed(sender.end));
        (0..MEMBERS).for_each(|member| self.world.until_empty(member));
    }

    fn check_deliveries(&self) {
        let records = (0..MEMBERS).flat_map(|member| self.world.record(member).messages.values());
        let by_sender = |got: &Vec<Vec<u8>>| {
            let index = usize::from_le_bytes(*got[0].first_chunk().unwrap());
            assert!(self.senders[index].accepted.starts_with(got), "sender {index} was garbled");
            (index, got.len())
        };
        let arrived: BTreeMap<_, _> = records.map(by_sender).collect();
        for (index, Sender { end, qp, accepted }) in self.senders.iter().enumerate() {
            let lost = accepted.len() - arrived.get(&index).unwrap_or(&0);
            let closure = self.world.closure(*end).unwrap();
            assert!(lost <= closure.unconfirmed as usize, "{qp}: {lost} were lost: {closure:?}");
        }
    }
}

#[test]
fn whatever_happens_messages_arrive_in_order_or_are_reported_and_the_nodes_recover() {
    for seed in seeds(0..100) {
        let mut chaos = Chaos::new(seed);
        (0..300).for_each(|_| chaos.act());
        chaos.wind_down();
        chaos.check_deliveries();
        // Time for a lost device to be opened again.
        chaos.world.pass(Duration::from_secs(1));
        for qp in KINDS {
            let end = chaos.dial(qp, 0, MEMBERS - 1);
            chaos.world.until_connected(end);
        }
        chaos.world.members.clear();
        assert!((0..MEMBERS).all(|member| chaos.world.counters(member).pinned_bytes == 0));
        assert!((0..MEMBERS).all(|member| chaos.world.counters(member).cq_overruns == 0));
    }
}
