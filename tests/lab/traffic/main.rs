//! Checked traffic between the lab's two guests, for `tests/lab/pair/faults`.
//!
//! Each guest runs a server node and a client node, on RDMA alone. The client keeps calls, a stream
//! and a subscription running on RC and on UD, and a subscription through a multicast group. Damage,
//! a repeat or disorder ends the process. Each line of stdin is answered with `ok` once it holds:
//!
//! | Line | Holds when |
//! | --- | --- |
//! | `flowing` | every flow has delivered some more, with no error meanwhile |
//! | `interrupted` | every stream and subscription has had an error since the last audit |
//! | `failed KIND` | some flow has had an error of that kind since the last audit |
//! | `saw EVENT` | both nodes have had that device event since the last audit |
//! | `restarted` | every subscription has been told of exactly one restart since the last audit |
//! | `audit [KIND...]` | the server's ledger agrees, and all errors were of those kinds |
//! | `stop` | both nodes have shut down |

mod flow;
mod payload;
mod server;
mod watch;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fmt, io, mem, panic, process, thread};

use verbline::{ConnectOptions, Error, ErrorKind, Node, Peer, PollMode, QpKind, Transport};

use self::flow::Flow;
use self::server::{Ledger, MULTICAST_TOPIC, TOPIC};
use self::watch::Watch;

const PORT: u16 = 7701;
const QP_KINDS: [QpKind; 2] = [QpKind::Rc, QpKind::Ud];
/// Between a flow's messages. It leaves an emulated CPU time for the script.
const PACE: Duration = Duration::from_millis(100);
/// More than a flow can have had in hand when it was asked.
const DELIVERIES_THAT_SHOW_FLOW: u64 = 5;
/// Twice the default, for guests that a busy host leaves standing.
const PEER_TIMEOUT: Duration = Duration::from_secs(10);
/// For what should never time out.
const PATIENCE: Duration = Duration::from_secs(90);

static STOPPING: AtomicBool = AtomicBool::new(false);

fn is_stopping() -> bool {
    STOPPING.load(Ordering::Relaxed)
}

fn expect_stopping(error: &Error) {
    assert!(is_stopping() && error.kind() == ErrorKind::Closed, "a handle has ended: {error}");
}

fn is_named(kind: impl fmt::Debug, name: &str) -> bool {
    format!("{kind:?}") == name
}

fn main() -> Result<(), Error> {
    // A node survives a handler's panic, and a process that of a thread.
    panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        process::exit(1);
    }));
    let address = |variable| env::var(variable).expect("run this in the lab").parse().unwrap();
    let traffic = Traffic::start(address("LAB_ADDR"), address("LAB_PEER"))?;
    for line in io::stdin().lines().map(Result::unwrap) {
        match *line.split_whitespace().collect::<Vec<_>>() {
            ["flowing"] => traffic.await_flow(),
            ["interrupted"] => traffic.await_each(&line, |flow| {
                // A connection may fail and return between two calls.
                flow.name.ends_with("calls") || !flow.record().errors.is_empty()
            }),
            ["failed", kind] => traffic.await_error(kind),
            ["saw", event] => traffic.await_device_event(event),
            ["restarted"] => traffic.check_restart(),
            ["audit", ref kinds @ ..] => traffic.audit(kinds),
            ["stop"] => traffic.stop(),
            _ => panic!("{line:?} is no command"),
        }
        println!("ok");
    }
    Ok(())
}

struct Traffic {
    nodes: [Node; 2],
    watches: [Watch; 2],
    /// For the ledger. It shares its connection with the flows on RC.
    peer: Peer,
    flows: Vec<Flow>,
}

impl Traffic {
    fn start(own: Ipv4Addr, other: Ipv4Addr) -> Result<Self, Error> {
        let builder = || {
            let builder = Node::builder().transport(Transport::Rdma).no_auth();
            builder.poll_mode(PollMode::Event).peer_timeout(PEER_TIMEOUT).call_timeout(PATIENCE)
        };
        let (server, client) = (builder().start()?, builder().start()?);
        let watches =
            [Watch::start("server", server.clone()), Watch::start("client", client.clone())];
        let join = |node: &Node, publisher: Ipv4Addr| {
            node.join(Transport::Rdma, IpAddr::from([239, 1, 2, publisher.octets()[3]])).wait()
        };
        server::start(&server, join(&server, own)?)?;
        server.listen(format_args!("{own}:{PORT}"))?;

        let address = format!("{other}:{PORT}");
        let peers = QP_KINDS.map(|qp| client.peer_with(&address, ConnectOptions::new().qp(qp)));
        let mut flows = Vec::new();
        for (qp, peer) in QP_KINDS.iter().zip(&peers) {
            let subscription = peer.subscribe(TOPIC).wait_for_peer().wait()?;
            flows.push(Flow::subscription(format!("{qp} subscription"), false, subscription));
            flows.push(Flow::calls(format!("{qp} calls"), peer.clone()));
            flows.push(Flow::stream(format!("{qp} stream"), peer.clone()));
        }
        let [peer, _] = peers;
        let multicast = peer.subscribe(MULTICAST_TOPIC).multicast(join(&client, other)?).wait()?;
        flows.push(Flow::subscription("multicast subscription".into(), true, multicast));
        Ok(Self { nodes: [server, client], watches, peer, flows })
    }

    fn until(&self, what: &str, mut holds: impl FnMut() -> bool) {
        let deadline = Instant::now() + PATIENCE;
        while !holds() {
            assert!(Instant::now() < deadline, "never {what}:\n{}", self.describe());
            thread::sleep(PACE);
        }
    }

    fn await_each(&self, what: &str, holds: impl Fn(&Flow) -> bool) {
        self.until(what, || self.flows.iter().all(&holds));
    }

    fn describe(&self) -> String {
        let line = |flow: &Flow| {
            let record = flow.record();
            let last = record.errors.last().map(|error| format!(", the last: {error}"));
            let (delivered, errors) = (record.delivered, record.errors.len());
            format!(
                "{}: {delivered} delivered, {errors} errors{}\n",
                flow.name,
                last.unwrap_or_default()
            )
        };
        self.flows.iter().map(line).collect()
    }

    fn await_flow(&self) {
        let counts = || -> (Vec<_>, Vec<_>) {
            let records = self.flows.iter().map(Flow::record);
            records.map(|record| (record.delivered, record.errors.len())).unzip()
        };
        let (mut before, mut errors) = counts();
        self.until("flowing", || {
            let (delivered, errors_now) = counts();
            if errors_now != errors {
                (before, errors) = (delivered.clone(), errors_now);
            }
            delivered.iter().zip(&before).all(|(now, then)| now - then >= DELIVERIES_THAT_SHOW_FLOW)
        });
    }

    fn await_error(&self, kind: &str) {
        let has =
            |flow: &Flow| flow.record().errors.iter().any(|error| is_named(error.kind(), kind));
        self.until(&format!("failed as {kind}"), || self.flows.iter().any(has));
    }

    fn await_device_event(&self, event: &str) {
        let saw =
            |watch: &Watch| watch.seen().device_events.iter().any(|seen| is_named(seen, event));
        self.until(&format!("saw {event}"), || self.watches.iter().all(saw));
    }

    fn check_restart(&self) {
        for flow in self.flows.iter().filter(|flow| flow.name.ends_with("subscription")) {
            assert_eq!(mem::take(&mut flow.record().restarts), 1, "restarts on {}", flow.name);
        }
    }

    /// With no `allowed` kinds, nothing may have been lost and no connection may have ended.
    fn audit(&self, allowed: &[&str]) {
        let endings: Vec<_> = self.flows.iter().map(Flow::take_endings).collect();
        let mut ledger = Ledger::default();
        self.until("one handler for each stream", || {
            ledger = self.peer.call_typed("ledger", &()).wait().unwrap();
            ledger.open_streams == QP_KINDS.len()
        });
        endings.iter().for_each(|endings| endings.check(&ledger));
        self.await_each("caught up", |flow| flow.has_caught_up(&ledger));
        self.until("one connection of each kind", || {
            self.watches.iter().all(|watch| watch.seen().connected.len() == QP_KINDS.len())
        });

        let (mut delivered, mut missing, mut failed) = (0, 0, BTreeMap::new());
        for flow in &self.flows {
            let (name, record) = (&flow.name, &mut *flow.record());
            let errors = mem::take(&mut record.errors);
            for error in &errors {
                let kind = format!("{:?}", error.kind());
                assert!(allowed.contains(&&*kind), "{name} failed as {kind}: {error}");
                *failed.entry(kind).or_insert(0) += 1;
            }
            let may_miss = flow.best_effort || !errors.is_empty();
            assert!(may_miss || record.missing == 0, "{name} missed {}", record.missing);
            assert_eq!(record.restarts, 0, "{name} was told of a restart");
            delivered += mem::take(&mut record.delivered);
            missing += mem::take(&mut record.missing);
        }
        for mut seen in self.watches.iter().map(Watch::seen) {
            let ended = mem::take(&mut seen.disconnections);
            assert!(ended == 0 || !allowed.is_empty(), "{ended} connections ended");
            seen.device_events.clear();
        }
        eprintln!("  {delivered} delivered, {missing} reported missing, errors: {failed:?}");
    }

    fn stop(&self) {
        STOPPING.store(true, Ordering::Relaxed);
        for node in &self.nodes {
            // The streams never finish, so there is nothing to wait for.
            node.shutdown(Duration::ZERO).wait();
        }
    }
}
