//! The second part of a run: the faults stop, and all must end, work again and be given back.

use std::time::Duration;

use verbline::sim::Counters;
use verbline::{QpKind, Stats};

use crate::KINDS;
use crate::hosts::{LEAST_MAX_CALLS, Machine, Programs, mend};
use crate::ledger::{CallNumber, Pair, Place};
use crate::world::World;

struct Greeting {
    from: Place,
    to: Place,
    qp: QpKind,
    call: Option<CallNumber>,
}

impl World {
    /// Mends what a person would: cables, stuck threads and processes that have ended.
    pub fn heal(&mut self) {
        self.book.lock().winding_down = true;
        self.book.lock().narrate(format_args!("HEALING"));
        for (host, other) in std::mem::take(&mut self.partitions) {
            self.simulation.heal(host, other);
        }
        for site in self.sites.clone() {
            let Some(machine) = self.machines.get_mut(&site) else { continue };
            mend(machine.host, &mut self.simulation);
            machine.workers().iter_mut().for_each(|worker| worker.stuck = false);
            let whole = self.book.lock().places.iter().filter(|it| it.site == site).count();

            if (1..whole).contains(&machine.workers().len()) {
                self.crash(site);
            }
        }
        self.start_missing();
    }

    /// Every call and stream ends by itself, and every subscription catches up.
    pub fn settle(&mut self) {
        self.overcome(|world| {
            let of_programs = world.machines.values().find_map(|machine| match &machine.programs {
                Programs::Workers(workers) => workers.iter().find_map(|it| it.unfinished()),
                Programs::Node(node) => node.unfinished(),
            });
            of_programs.or_else(|| world.book.lock().unfinished())
        });
    }

    /// Every worker of a victim calls and is called on every kind of QP.
    pub fn greet(&mut self) {
        self.book.lock().narrate(format_args!("GREETING"));
        let (places, mut greetings) = (self.book.lock().places.clone(), Vec::new());
        for qp in KINDS {
            let shift = self.rng.usize(1..places.len());
            let pairs = places.iter().zip(places.iter().cycle().skip(shift));
            greetings.extend(pairs.map(|(&from, &to)| Greeting { from, to, qp, call: None }));
        }
        greetings.retain(|it| {
            !self.book.lock().is_sheltered(Pair { from: it.from.site, to: it.to.site })
        });
        let has_xrc = |place: Place| self.fabric.has_xrc(place.site);
        greetings.retain(|it| it.qp != QpKind::Xrc || (has_xrc(it.from) && has_xrc(it.to)));
        self.overcome(|world| {
            greetings.retain_mut(|greeting| !world.attempt(greeting));
            let Greeting { from, to, qp, call } = greetings.first()?;
            Some(format!("{from:?} cannot call {to:?} on {qp}: {call:?}"))
        });
    }

    /// Returns whether it has been answered. A failure that was still on its way may cost a try.
    fn attempt(&mut self, Greeting { from, to, qp, call }: &mut Greeting) -> bool {
        // Pools do not shrink, so a host that they have filled may rightly refuse another QP.
        if call.is_some_and(|call| self.book.lock().lacked_memory(call)) {
            self.book.lock().tally.count("greeting refused for want of memory");
            return true;
        }
        // So may one whose few places are all taken by subscriptions.
        if call.is_some_and(|call| self.book.lock().met_overload(call))
            && self.machines[&to.site].stats(&self.simulation)[to.worker].channels
                >= LEAST_MAX_CALLS
        {
            self.book.lock().tally.count("greeting refused for want of a place");
            return true;
        }
        match call.map_or(Some(false), |call| self.book.lock().was_answered(call)) {
            Some(true) => return true,
            Some(false) => {}
            None => return false,
        }
        *call = Some(match &mut self.machines.get_mut(&from.site).unwrap().programs {
            Programs::Workers(workers) => {
                workers[from.worker].greet(*to, *qp, &mut self.book.lock())
            }
            Programs::Node(node) => node.greet(*to, *qp),
        });
        false
    }

    /// Once every connection is closed, each host holds what it did before the first.
    pub fn close(&mut self) {
        self.book.lock().narrate(format_args!("CLOSING"));
        self.machines.values_mut().filter_map(Machine::node).for_each(|it| it.unsubscribe_all());
        self.overcome(|world| {
            for machine in world.machines.values_mut() {
                machine.workers().iter_mut().for_each(|worker| worker.close_all());
                machine.node().into_iter().for_each(|node| node.close_all());
            }
            let departing = world.departing.first().map(|_| "a node's tasks outlive it".into());
            departing.or_else(|| {
                let mut machines = world.machines.iter_mut();
                machines.find_map(|(site, machine)| {
                    let all = machine.stats(&world.simulation);
                    let counters = world.simulation.counters(machine.host);
                    let unreported = machine.workers().iter().any(|it| it.connections() > 0);
                    // Each worker keeps its UD QP for the group.
                    let extra_qps =
                        counters.rc_qps + counters.xrc_qps > 0 || counters.ud_qps != all.len();
                    (unreported || extra_qps || !all.iter().all(is_at_rest))
                        .then(|| format!("{site:?} holds {counters:?} {all:#?}"))
                })
            })
        });
        let mut ledger = self.book.lock();
        ledger.audit_regions();
        for stats in self.machines.values().flat_map(|machine| machine.stats(&self.simulation)) {
            assert_eq!(stats.stale_completions, 0, "a QP was let go before it had drained");
            ledger.tally.add("RDMA READs", stats.reads);
            ledger.tally.add("RDMA WRITEs", stats.writes);
            ledger.tally.add("retransmissions", stats.retransmissions);
            ledger.tally.add("flushed sends", stats.flushed_sends);
            ledger.tally.add("stray packets", stats.stray_packets);
        }
    }

    /// Once every node has ended, no host holds anything, and no CQ has ever overrun.
    pub fn switch_off(&mut self) {
        self.sites.clone().into_iter().for_each(|site| self.stop(site, Some(Duration::ZERO)));
        self.overcome(|world| world.departing.first().map(|_| "a node's tasks outlive it".into()));
        self.book.lock().audit();
        for &host in &self.hosts {
            let mut counters = self.simulation.counters(host);
            self.book.lock().tally.add("RNR NAKs", std::mem::take(&mut counters.rnr_naks));
            assert_eq!(counters, Counters::default(), "{host:?}");
        }
    }
}

fn is_at_rest(stats: &Stats) -> bool {
    let held = [
        stats.connections,
        stats.channels,
        stats.channel_bytes,
        stats.transfer_bytes,
        stats.grants,
        stats.batches,
        stats.abandoned_transfers,
        stats.send_buffers_in_use,
        stats.sends_outstanding,
        stats.credits_granted,
    ];
    held.iter().all(|&count| count == 0)
        && stats.qps == 1
        && stats.receives_posted == stats.receive_buffers
}
