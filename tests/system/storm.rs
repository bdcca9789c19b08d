//! The first part of a run: programs do as they please, while things go wrong around them.

use std::time::Duration;

use verbline::sim::{Conditions, Fault};

use crate::chance::Chance;
use crate::hosts::Programs;
use crate::ledger::Site;
use crate::world::World;

const TURNS: usize = 240;

#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    /// These two are no excuse for any failure, so they spare nobody.
    Weather,
    Lull,
    Partition,
    Heal,
    Stick,
    Unstick,
    Device(Fault),
    AnyEvent,
    FailedCall,
    Repair,
    /// The process ends, and its peers' sockets say so.
    Crash,
    /// The host falls silent for good.
    PowerCut,
    Shutdown,
    DropWorker,
    Restart,
}

/// What goes wrong in only some runs, so that no kind of trouble always hides another.
pub const TROUBLES: [(u32, Mishap); 16] = [
    (3, Mishap::Partition),
    (3, Mishap::Stick),
    (5, Mishap::Device(Fault::Qp)),
    (1, Mishap::Device(Fault::AllQps)),
    (1, Mishap::Device(Fault::Srq)),
    (1, Mishap::Device(Fault::Cq)),
    (1, Mishap::Device(Fault::Device)),
    (2, Mishap::Device(Fault::PortDown)),
    (1, Mishap::Device(Fault::GidMoved)),
    (1, Mishap::Device(Fault::LidChanged)),
    (2, Mishap::AnyEvent),
    (3, Mishap::FailedCall),
    (1, Mishap::Crash),
    (1, Mishap::PowerCut),
    (1, Mishap::Shutdown),
    (1, Mishap::DropWorker),
];

pub const ALWAYS: [(u32, Mishap); 7] = [
    (2, Mishap::Weather),
    (2, Mishap::Lull),
    (2, Mishap::Heal),
    (2, Mishap::Unstick),
    (3, Mishap::Repair),
    (1, Mishap::Device(Fault::Stragglers)),
    (4, Mishap::Restart),
];

impl World {
    pub fn storm(&mut self) {
        let troubles = TROUBLES.into_iter().filter(|_| self.rng.one_in(3));
        let mishaps: Vec<_> = troubles.chain(ALWAYS).collect();
        self.change_weather();
        for _ in 0..TURNS {
            self.act();
            (0..self.rng.pick(&[0, 0, 1, 3, 10])).for_each(|_| self.step());
            if self.rng.one_in(12) {
                let mishap = self.rng.weighted(&mishaps);
                let victim = self.rng.choice(&self.book.lock().victims).copied();
                self.book.lock().narrate(format_args!("MISHAP {mishap:?} for {victim:?}"));
                if self.befall(mishap, victim).is_some() {
                    self.book.lock().tally.count(format_args!("mishap: {mishap:?}"));
                }
            }
        }
    }

    /// `None` if there was nothing for it to happen to.
    fn befall(&mut self, mishap: Mishap, victim: Option<Site>) -> Option<()> {
        let machine = victim.and_then(|site| self.machines.get_mut(&site));
        let host = machine.as_ref().map(|machine| machine.host);
        match mishap {
            Mishap::Weather => self.change_weather(),
            Mishap::Lull => {
                let millis = self.rng.weighted(&[(8, 30), (5, 250), (3, 1200), (1, 5500)]);
                self.pass(Duration::from_millis(millis));
            }
            Mishap::Partition => {
                let other = self.rng.choice(self.machines.values())?.host;
                let (host, other) = host.filter(|&host| host != other).zip(Some(other))?;
                self.simulation.partition(host, other);
                self.partitions.push((host, other));
            }
            Mishap::Heal => {
                let (host, other) = self.partitions.pop()?;
                self.simulation.heal(host, other);
            }
            Mishap::Stick => self.rng.choice(machine?.workers())?.stuck = true,
            Mishap::Unstick => {
                let mut workers = self.machines.values_mut().flat_map(|it| it.workers());
                workers.find(|worker| worker.stuck)?.stuck = false;
            }
            Mishap::Device(fault) => self.inject(victim?, fault)?,
            Mishap::AnyEvent => {
                let code = self.rng.u32(..22);
                self.inject(victim?, Fault::Event(code))?;
            }
            Mishap::FailedCall => {
                let successes = self.rng.u64(..40);
                self.inject(victim?, Fault::CallAfter(successes))?;
            }
            Mishap::Repair => self.simulation.repair(host?),
            Mishap::Crash => {
                self.vacant.insert(victim?, host?);
                self.crash(victim?);
            }
            Mishap::PowerCut => {
                let host = host?;
                self.partitions.retain(|&(one, other)| one != host && other != host);
                for &other in self.hosts.iter().filter(|&&other| other != host) {
                    self.simulation.partition(host, other);
                }
                self.crash(victim?);
            }
            Mishap::Shutdown => {
                machine?.node()?;
                let grace = Duration::from_micros(self.rng.pick(&[0, 100, 5000, 2_000_000]));
                self.book.lock().forgetful.insert(victim?);
                self.stop(victim?, Some(grace));
            }
            Mishap::DropWorker => {
                let Programs::Workers(workers) = &mut machine?.programs else { return None };
                let index = self.rng.choice(0..workers.len()).filter(|_| workers.len() > 1)?;
                let mut ledger = self.book.lock();
                ledger.forgetful.insert(victim?);
                workers.remove(index).crash(&mut ledger);
            }
            Mishap::Restart => self.start_missing().then_some(())?,
        }
        Some(())
    }

    fn change_weather(&mut self) {
        let mut conditions = Conditions::default();
        [conditions.loss, conditions.duplication, conditions.reordering] =
            [(); 3].map(|()| self.rng.pick(&[0.0, 0.02, 0.1]));
        conditions.jitter = Duration::from_micros(self.rng.pick(&[0, 0, 6]));
        conditions.switch_buffer = self.rng.pick(&[32 << 10, conditions.switch_buffer]);
        self.book.lock().narrate(format_args!("{conditions:?}"));
        self.simulation.set_conditions(conditions);
    }

    fn inject(&mut self, site: Site, fault: Fault) -> Option<()> {
        let host = self.machines.get(&site)?.host;
        let mut ledger = self.book.lock();
        ledger.narrate(format_args!("{fault:?}"));
        use Fault::{CallAfter, Cq, Device, Event, Srq};
        if matches!(fault, Cq | Srq | Device | Event(_) | CallAfter(_)) {
            ledger.forgetful.insert(site);
        }
        self.simulation.inject(host, fault).then_some(())
    }

    pub fn crash(&mut self, site: Site) {
        self.book.lock().forgetful.insert(site);
        self.stop(site, None);
    }
}
