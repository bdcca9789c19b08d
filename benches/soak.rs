//! Whether memory stays flat while connections, peer nodes, topics and method names come and go.
//!
//! `cargo bench --bench soak -- [SECONDS]` runs for ten minutes unless told otherwise. One hub lasts
//! throughout, and every node is in this process, so the figures cover both ends.

#[path = "../tests/processes/census.rs"]
mod census;
#[path = "../tests/processes/traffic.rs"]
mod traffic;

use std::time::{Duration, Instant};

use futures_lite::future::block_on;
use rustix::time::{ClockId, clock_gettime};
use verbline::{ConnectOptions, Error, ErrorKind, Node, Peer, QpKind, Transport, Update};

use self::census::{Census, live_heap, status_kib};
use self::traffic::Traffic;

const SHARE_OF_A_CORE: f64 = 0.2;
const SAMPLES: u32 = 20;
/// For what is given back only after a quiet spell.
const SETTLING: Duration = Duration::from_millis(2500);
/// By each connection, so that many are used first, or filling that table would pass for growth.
const NAMES_REMEMBERED: usize = 1024;
const TRANSPORTS: [Transport; 2] = [Transport::Shm, Transport::Tcp];
const KINDS: [QpKind; 3] = [QpKind::Rc, QpKind::Ud, QpKind::Xrc];

struct Soak {
    hub: Node,
    /// Connections that last throughout, one for each transport and QP kind.
    lasting: Vec<(Peer, Traffic)>,
    /// The same, but made again in every round.
    returning: Vec<Peer>,
    /// All that last, whose unread events would pass for growth.
    nodes: Vec<Node>,
    rounds: usize,
}

fn start(transport: Option<Transport>) -> Result<Node, Error> {
    let builder = Node::builder().listen("127.0.0.1:0");
    let node =
        transport.into_iter().fold(builder, |builder, only| builder.transport(only)).start()?;
    traffic::serve(&node)?;
    Ok(node)
}

fn dial(from: &Node, to: &Node, qp: QpKind) -> Peer {
    from.peer_with(to.local_addr().expect("it listens"), ConnectOptions::new().qp(qp))
}

impl Soak {
    async fn new() -> Result<Self, Error> {
        let (hub, mut lasting, mut returning) = (start(None)?, Vec::new(), Vec::new());
        let mut nodes = vec![hub.clone()];
        for transport in TRANSPORTS {
            let (steady, restless) = (start(Some(transport))?, start(Some(transport))?);
            for qp in KINDS {
                let peer = dial(&hub, &steady, qp);
                let traffic = Traffic::open(&hub, &peer).await?;
                for nth in 0..NAMES_REMEMBERED {
                    peer.call(&format!("early.{nth}"), "").await.unwrap_err();
                }
                lasting.push((peer, traffic));
                returning.push(dial(&restless, &hub, qp));
            }
            nodes.extend([steady, restless]);
        }
        Ok(Self { hub, lasting, returning, nodes, rounds: 0 })
    }

    async fn round(&mut self) -> Result<(), Error> {
        self.rounds += 1;
        let (path, name) = (self.rounds % self.lasting.len(), format!("name.{}", self.rounds));
        let (lasting, traffic) = &self.lasting[path];
        traffic.step_each().await?;
        for peer in [lasting, &self.returning[path]] {
            assert_eq!(peer.call(&name, "").await.unwrap_err().kind(), ErrorKind::UnknownMethod);
            peer.subscribe(&name).await?;
        }
        self.returning[path].disconnect();

        let visitor = start(Some(TRANSPORTS[path / KINDS.len()]))?;
        let qp = KINDS[path % KINDS.len()];
        let (inward, outward) = (dial(&visitor, &self.hub, qp), dial(&self.hub, &visitor, qp));
        let visits =
            [Traffic::open(&visitor, &inward).await?, Traffic::open(&self.hub, &outward).await?];
        for visit in &visits {
            visit.step_each().await?;
        }
        visitor.serve_inline(&name, |request| Ok(request.into_body()))?;
        assert_eq!(outward.call(&name, "new").await?, "new");
        let news = outward.subscribe(&name).await?;
        visitor.publisher(&name)?.publish("new").await?;
        assert!(matches!(news.recv().await?, Update::Publication(_)));
        inward.send("goodbye").await?;
        self.hub.recv().await?;

        // Half of the visitors leave with everything still open.
        if (self.rounds / self.lasting.len()).is_multiple_of(2) {
            visitor.shutdown(Duration::ZERO).await;
        } else {
            drop((visits, news));
            visitor.shutdown(Duration::from_secs(10)).await;
        }
        self.nodes.iter().for_each(|node| while node.try_event().is_some() {});
        Ok(())
    }
}

fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default()
}

fn main() -> Result<(), Error> {
    let seconds = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(600);
    let (started, mut soak) = (Instant::now(), block_on(Soak::new())?);
    println!(
        "seconds  rounds  resident KiB  live heap KiB  mapped KiB  shared mappings  descriptors  threads"
    );
    for sample in 1..=SAMPLES {
        let due = started + Duration::from_secs(seconds) * sample / SAMPLES;
        // Whole turns, so that every sample finds the same state.
        loop {
            for _ in 0..soak.lasting.len() {
                block_on(soak.round())?;
                std::thread::sleep(
                    cpu_time().div_f64(SHARE_OF_A_CORE).saturating_sub(started.elapsed()),
                );
            }
            if Instant::now() + SETTLING >= due {
                break;
            }
        }
        std::thread::sleep(SETTLING);
        let (resident, heap) = (status_kib("VmRSS"), live_heap() / 1024);
        let Census { threads, descriptors, shared_mappings, mapped_kib } = Census::take();
        println!(
            "{:7} {:7} {resident:13} {heap:14} {mapped_kib:11} {shared_mappings:16} {descriptors:12} {threads:8}",
            started.elapsed().as_secs(),
            soak.rounds,
        );
    }
    println!("{:.0}% of a core", 100.0 * cpu_time().div_duration_f64(started.elapsed()));
    Ok(())
}
