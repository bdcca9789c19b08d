//! The sites of one run, and the passing of time.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use verbline::sim::{Host, Simulation};

use crate::chance::Chance;
use crate::hosts::{Fabric, Machine, Programs};
use crate::ledger::{Book, Ledger, Place, Site};
use crate::node::NodeProgram;

/// Longer than any chain of timeouts. Only a hang gets here.
const PATIENCE: Duration = Duration::from_secs(60);
/// Only a loop that does not let time pass gets here.
const MOST_STEPS: u64 = 2_000_000;

pub struct World {
    pub rng: Rng,
    pub book: Book,
    pub sites: Vec<Site>,
    /// A site that is down has none.
    pub machines: BTreeMap<Site, Machine>,
    /// Nodes that have been killed or are shutting down, until their tasks have ended.
    pub departing: Vec<NodeProgram>,
    /// Hosts whose process has ended, and that the next may start on.
    pub vacant: BTreeMap<Site, Host>,
    /// Every one that there has been.
    pub hosts: Vec<Host>,
    pub partitions: Vec<(Host, Host)>,
    pub steps: u64,
    pub fabric: Fabric,
    pub simulation: Simulation,
}

impl World {
    pub fn new(seed: u64, narrates: bool) -> Self {
        let (mut rng, mut ledger) = (Rng::with_seed(seed), Ledger::default());
        let sites: Vec<_> = (0..rng.pick(&[3, 3, 3, 4])).map(Site).collect();
        for &site in &sites {
            let workers = rng.pick(&[1, 1, 1, 2, 2, 3]);
            ledger.places.extend((0..workers).map(|worker| Place { site, worker }));
        }
        let victims = rng.weighted(&[(1, 0), (4, 1), (2, 2), (2, sites.len())]);
        ledger.victims.extend(&sites[..victims]);
        (ledger.rng, ledger.narrates) = (rng.fork(), narrates);
        let fabric = Fabric::any(&mut rng);
        ledger.narrate(format_args!("{fabric:?}, with the victims {:?}", ledger.victims));
        let (machines, departing, vacant, hosts, partitions, steps) = Default::default();
        let (book, simulation) = (Book::new(ledger), Simulation::new(seed));
        let mut world = Self {
            rng,
            book,
            sites,
            machines,
            departing,
            vacant,
            hosts,
            partitions,
            steps,
            fabric,
            simulation,
        };
        world.start_missing();
        world
    }

    /// Starts a node at each site that is down. Returns whether there was one.
    pub fn start_missing(&mut self) -> bool {
        let before = self.machines.len();
        for &site in &self.sites {
            self.machines.entry(site).or_insert_with(|| {
                let old = self.vacant.remove(&site);
                let machine =
                    Machine::start(site, old, self.fabric, &mut self.simulation, &self.book);
                self.hosts.extend(old.is_none().then_some(machine.host));
                machine
            });
        }
        self.machines.len() > before
    }

    /// Ends a site's host. A `Node` is given `grace` to shut down, or else is killed.
    pub fn stop(&mut self, site: Site, grace: Option<Duration>) {
        let Some(Machine { host, programs, .. }) = self.machines.remove(&site) else { return };
        match programs {
            Programs::Workers(all) => {
                all.into_iter().for_each(|it| it.crash(&mut self.book.lock()))
            }
            Programs::Node(mut node) => {
                match grace {
                    Some(grace) => node.shut_down(grace),
                    None => self.simulation.kill(host),
                }
                self.departing.push(*node);
            }
        }
    }

    /// Has one of the programs do something.
    pub fn act(&mut self) {
        let Some(machine) = self.rng.choice(self.machines.values_mut()) else { return };
        if let Some(node) = machine.node() {
            node.act();
        } else if let Some(worker) = self.rng.choice(machine.workers()).filter(|it| !it.stuck) {
            worker.act(&mut self.book.lock());
        }
    }

    pub fn step(&mut self) {
        self.steps += 1;
        assert!(self.steps < MOST_STEPS, "something spins, at {:?}", self.simulation.elapsed());
        self.book.lock().clock.set(self.simulation.elapsed());
        for machine in self.machines.values_mut() {
            machine.node().into_iter().for_each(NodeProgram::run_tasks);
            for worker in machine.workers().iter_mut().filter(|worker| !worker.stuck) {
                worker.poll(&mut self.book.lock());
            }
        }
        self.departing.retain_mut(|node| {
            node.run_tasks();
            !node.has_ended()
        });
        let workers = self.machines.values_mut().flat_map(Machine::workers);
        self.simulation.advance(workers.filter(|it| !it.stuck).map(|it| &mut it.worker));
    }

    pub fn pass(&mut self, time: Duration) {
        let end = self.simulation.elapsed() + time;
        while self.simulation.elapsed() < end {
            self.step();
        }
    }

    /// Steps until `obstacle` finds none.
    #[track_caller]
    pub fn overcome(&mut self, mut obstacle: impl FnMut(&mut Self) -> Option<String>) {
        /// Looking costs more than a step.
        const STEPS_PER_LOOK: usize = 16;
        let deadline = self.simulation.elapsed() + PATIENCE;
        while let Some(obstacle) = obstacle(self) {
            assert!(self.simulation.elapsed() < deadline, "after {PATIENCE:?}, {obstacle}");
            (0..STEPS_PER_LOOK).for_each(|_| self.step());
        }
    }
}
