//! The hosts of a run: what each is like, and how it starts.

use std::net::IpAddr;
use std::time::Duration;

use fastrand::Rng;
use verbline::sim::{Fault, Host, Quirk, Simulation};
use verbline::{Builder, Node, Stats, Transport, Worker};

use crate::chance::Chance;
use crate::ledger::{Book, Site};
use crate::node::NodeProgram;
use crate::worker::WorkerProgram;

pub const LEAST_MAX_CALLS: usize = 16;

/// What all hosts of a run have in common.
#[derive(Clone, Copy, Debug)]
pub struct Fabric {
    addressing: Option<Quirk>,
    without_xrc: Site,
    /// At 20 s the device gives up on a silent peer before the heartbeats do.
    peer_timeout: Duration,
}

impl Fabric {
    pub fn any(rng: &mut Rng) -> Self {
        let addressing = rng.pick(&[None, Some(Quirk::Ipv6), Some(Quirk::InfiniBand)]);
        let peer_timeout = Duration::from_millis(rng.weighted(&[(4, 500), (1, 20_000)]));
        // Mostly one that does not exist.
        Self { addressing, without_xrc: Site(rng.usize(..16)), peer_timeout }
    }

    pub fn has_xrc(self, site: Site) -> bool {
        site != self.without_xrc
    }

    fn group(self) -> IpAddr {
        let group = if self.addressing == Some(Quirk::Ipv6) { "ff0e::7" } else { "239.1.1.7" };
        group.parse().unwrap()
    }

    fn quirks(self, site: Site, workers: usize, rng: &mut Rng) -> Vec<Quirk> {
        let all = [
            (4, Quirk::SmallMtu),
            (4, Quirk::NoInline),
            (4, Quirk::MaxCqEntries(512)),
            (4, Quirk::LockedMemory(workers * rng.pick(&[3 << 20, 8 << 20]))),
            (2, Quirk::KeptCompletions),
            (3, Quirk::SilentFlush),
            (8, Quirk::LostMarkers),
            (6, Quirk::MaxSendDepth(4)),
            (6, Quirk::LateCompletions(Duration::from_micros(30))),
            (4, Quirk::GidIndex(7)),
            (6, Quirk::LastWqeEvents(rng.pick(&[0, 3]))),
        ];
        let chosen = all.into_iter().filter(|&(rarity, _)| rng.one_in(rarity));
        let fixed = [self.addressing, (!self.has_xrc(site)).then_some(Quirk::NoXrc)];
        chosen.map(|(_, quirk)| quirk).chain(fixed.into_iter().flatten()).collect()
    }

    fn configure<T>(self, builder: Builder<T>, site: Site, rng: &mut Rng) -> Builder<T> {
        builder
            .name(site.0.to_string())
            .no_auth()
            .packing(!rng.one_in(4))
            .send_backlog(rng.pick(&[2000, 20_000, 256 << 10]))
            .stream_window(rng.pick(&[2000, 20_000, 256 << 10]))
            .max_calls(rng.pick(&[LEAST_MAX_CALLS, 1000, 1000]))
            .idle_after(Duration::from_millis(rng.pick(&[20, 100])))
            .peer_timeout(self.peer_timeout)
            .connect_timeout(Duration::from_secs(1))
            .call_timeout(Duration::from_secs(1))
            .stall_timeout(Duration::from_secs(2))
    }
}

/// Brings a host's port and device back, and lets no more calls fail.
pub fn mend(host: Host, simulation: &mut Simulation) {
    simulation.repair(host);
    simulation.inject(host, Fault::CallAfter(u32::MAX.into()));
}

pub enum Programs {
    Workers(Vec<WorkerProgram>),
    Node(Box<NodeProgram>),
}

/// One life of a site.
pub struct Machine {
    pub host: Host,

    pub programs: Programs,
}

impl Machine {
    /// On the `old` host it has the same GID and QP numbers as the last life.
    pub fn start(
        site: Site,
        old: Option<Host>,
        fabric: Fabric,
        simulation: &mut Simulation,
        book: &Book,
    ) -> Self {
        let mut rng = book.lock().rng.fork();
        let workers = book.lock().places.iter().filter(|place| place.site == site).count();
        let (quirks, is_node) = (fabric.quirks(site, workers, &mut rng), rng.one_in(3));
        book.lock().narrate(format_args!(
            "{site:?} starts {workers} on {old:?} or {quirks:?}, node: {is_node}"
        ));
        if let Some(host) = old {
            book.lock().tally.count("restart on the same adapter");
            mend(host, simulation);
        }
        if quirks.iter().any(|quirk| matches!(quirk, Quirk::LostMarkers | Quirk::LastWqeEvents(0)))
        {
            book.lock().slow_to_drain.insert(site);
        }
        let (host, programs) = if is_node {
            let builder = fabric.configure(Node::builder().workers(workers), site, &mut rng);
            let (host, node) = match old {
                Some(host) => (host, simulation.restart_node(host, builder).unwrap()),
                None => simulation.start_node(builder, &quirks).unwrap(),
            };
            let join = node.join(Transport::Rdma, fabric.group());
            let group = simulation.run(Duration::from_secs(1), join).unwrap().unwrap();
            (host, Programs::Node(Box::new(NodeProgram::start(node, site, group, book))))
        } else {
            let builder = fabric.configure(Worker::builder(), site, &mut rng);
            let (host, workers) = match old {
                Some(host) => (host, simulation.restart_workers(host, builder, workers).unwrap()),
                None => simulation.start_workers(builder, workers, &quirks).unwrap(),
            };
            let start =
                |worker| WorkerProgram::start(worker, site, fabric.group(), &mut book.lock());
            (host, Programs::Workers(workers.into_iter().map(start).collect()))
        };
        Self { host, programs }
    }

    /// None, if it runs a `Node`.
    pub fn workers(&mut self) -> &mut [WorkerProgram] {
        match &mut self.programs {
            Programs::Workers(workers) => workers,
            Programs::Node(_) => &mut [],
        }
    }

    pub fn node(&mut self) -> Option<&mut NodeProgram> {
        match &mut self.programs {
            Programs::Workers(_) => None,
            Programs::Node(node) => Some(node),
        }
    }

    pub fn stats(&self, simulation: &Simulation) -> Vec<Stats> {
        match &self.programs {
            Programs::Workers(workers) => workers.iter().map(|it| it.worker.stats()).collect(),
            Programs::Node(_) => simulation.stats(self.host),
        }
    }
}
