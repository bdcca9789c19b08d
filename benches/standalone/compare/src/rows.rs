//! What is compared with what, and the targets.

use std::fmt;

use serde::Serialize;

use crate::probe::{Figure, Probe, Tool};

const MIB: usize = 1 << 20;
/// What a connection may cost among 10,000, over its cost among 1,000, for growth to count as linear.
const LINEAR: f64 = 1.25;
/// Slow enough for a listener to fall asleep between two messages.
const SLEEPY_PACE: &str = "--rate 5000";

pub struct Row {
    pub name: String,
    pub work: String,
    pub ours: Probe,
    pub peer: String,
    /// The peer with its defaults, and then with each tuning that may beat them. The best counts.
    pub theirs: Vec<Probe>,
    pub target: Target,
}

/// For our figure over the peer's.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    #[serde(untagged)]
    None,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtMost(ratio) => write!(f, "at most {ratio}"),
            Self::AtLeast(ratio) => write!(f, "at least {ratio}"),
            Self::None => write!(f, "no target"),
        }
    }
}

impl Row {
    fn new(name: impl Into<String>, work: impl Into<String>, ours: Probe) -> Self {
        let (peer, theirs) = Default::default();
        Self { name: name.into(), work: work.into(), ours, peer, theirs, target: Target::None }
    }

    fn against(self, peer: &str, defaults: Probe) -> Self {
        Self { peer: peer.into(), theirs: vec![defaults], ..self }
    }

    fn or_with(mut self, tunings: &[&str]) -> Self {
        let defaults = self.theirs[0].clone();
        let tuned = |&tuning: &&str| Probe { tuning: tuning.into(), ..defaults.clone() };
        self.theirs.extend(tunings.iter().map(tuned));
        self
    }

    fn at_most(self, ratio: f64) -> Self {
        Self { target: Target::AtMost(ratio), ..self }
    }

    fn at_least(self, ratio: f64) -> Self {
        Self { target: Target::AtLeast(ratio), ..self }
    }

    pub fn needs_rdma(&self) -> bool {
        self.name.starts_with("rdma")
    }

    /// Ours first.
    pub fn probes(&self) -> impl Iterator<Item = &Probe> {
        [&self.ours].into_iter().chain(&self.theirs)
    }
}

/// Counts are for runs of a few tenths of a second.
pub fn all() -> Vec<Row> {
    let groups = [shared_memory(), tcp(), tarpc(), lone_message(), idle(), layers(), scale()];
    groups.into_iter().chain(["rc", "ud"].map(rdma)).flatten().collect()
}

fn shm(test: &str, size: usize, count: u64, figure: Figure) -> Probe {
    Probe::new(Tool::Verbline, format!("{test} --transport shm"), size, count, figure)
}

fn shm_latency(options: &str) -> Probe {
    shm(&format!("latency {options}"), 32, 500_000, Figure::Median)
}

fn ucx(transports: &str, test: &str, size: usize, count: u64, figure: Figure) -> Probe {
    Probe::new(Tool::Ucx, format!("UCX_TLS={transports} -t {test}"), size, count, figure)
}

pub fn peers(kind: &str, count: u64) -> Probe {
    Probe::new(Tool::Peers, kind.into(), 32, count, Figure::Median)
}

fn shared_memory() -> Vec<Row> {
    use Figure::{Bandwidth, Mean, Median, Rate};
    let against_ucx_rate = |row: Row| {
        row.against("UCX ucp_am_bw", ucx("sm", "ucp_am_bw", 32, 2_000_000, Rate))
            .or_with(&["UCX_MM_FIFO_SIZE=1024 -O 64"])
    };
    let unpacked = shm("rate --no-packing", 32, 2_000_000, Rate);
    let calls = shm("rpc --window 64", 32, 2_000_000, Rate);
    let paced = shm(&format!("latency --poll event {SLEEPY_PACE}"), 32, 2000, Median);
    let libfabric = Probe::new(Tool::Libfabric, "-p shm -e rdm".into(), 32, 300_000, Mean);
    vec![
        Row::new("shm-latency", "shm, 32 B, p50", shm_latency(""))
            .against("UCX ucp_am_lat", ucx("sm", "ucp_am_lat", 32, 500_000, Median))
            .at_most(0.95),
        Row::new("shm-libfabric", "shm, 32 B, mean", shm("latency", 32, 500_000, Mean))
            .against("libfabric fi_pingpong", libfabric)
            .at_most(1.0),
        Row::new("shm-floor", "shm, 32 B, p50", shm_latency(""))
            .against("a bare cache line", peers("cache-line", 500_000)),
        against_ucx_rate(Row::new(
            "shm-rate",
            "shm, 32 B, rate",
            shm("rate", 32, 15_000_000, Rate),
        ))
        .at_least(4.0),
        against_ucx_rate(Row::new("shm-rate-unpacked", "shm, 32 B, rate, no packing", unpacked)),
        Row::new("shm-4k", "shm, 4 KiB, p50", shm("latency", 4096, 100_000, Median))
            .against("UCX tag_lat", ucx("sm", "tag_lat", 4096, 100_000, Median))
            .at_most(1.0),
        Row::new("shm-bandwidth", "shm, 1 MiB, bandwidth", shm("bandwidth", MIB, 4000, Bandwidth))
            .against("UCX ucp_am_bw", ucx("sm", "ucp_am_bw", MIB, 2000, Bandwidth))
            .or_with(&["UCX_RNDV_THRESH=inf", "UCX_RNDV_SCHEME=put_zcopy -z"])
            .at_least(1.3),
        against_ucx_rate(Row::new("rpc-rate", "RPC, 32 B, 64 in flight", calls)).at_least(1.5),
        Row::new("pubsub", "pub/sub, 32 B, p50", shm("pubsub", 32, 500_000, Median))
            .against("iceoryx2", peers("iceoryx2", 300_000))
            .at_most(0.5),
        Row::new("event", "event mode, 32 B, p50", shm("latency --poll event", 32, 15_000, Median))
            .against("a bare eventfd", peers("eventfd", 15_000))
            .at_most(1.5),
        // Back to back, a quick reply can come before either side has fallen asleep.
        Row::new("event-paced", "waking a sleeper, 32 B, p50", paced)
            .against("a bare eventfd", peers(&format!("eventfd {SLEEPY_PACE}"), 2000))
            .at_most(1.5),
    ]
}

fn tcp() -> Vec<Row> {
    use Figure::{Bandwidth, Median, Rate};
    let ours = |test: &str, size, count, figure| {
        Probe::new(Tool::Verbline, format!("{test} --transport tcp"), size, count, figure)
    };
    let ucx = |test, size, count, figure| ucx("tcp UCX_NET_DEVICES=lo", test, size, count, figure);
    vec![
        Row::new("tcp-latency", "TCP, 32 B, p50", ours("latency", 32, 20_000, Median))
            .against("UCX ucp_am_lat", ucx("ucp_am_lat", 32, 20_000, Median))
            .at_most(1.0),
        Row::new("tcp-rate", "TCP, 32 B, rate", ours("rate", 32, 10_000_000, Rate))
            .against("UCX ucp_am_bw", ucx("ucp_am_bw", 32, 50_000, Rate))
            .or_with(&["UCX_TCP_NODELAY=n"])
            .at_least(20.0),
        Row::new("tcp-bandwidth", "TCP, 1 MiB, bandwidth", ours("bandwidth", MIB, 1000, Bandwidth))
            .against("UCX ucp_am_bw", ucx("ucp_am_bw", MIB, 400, Bandwidth))
            .or_with(&["UCX_TCP_TX_SEG_SIZE=256k UCX_TCP_RX_SEG_SIZE=256k"])
            .at_least(1.5),
    ]
}

fn tarpc() -> Vec<Row> {
    let rows = |name: &str, title: &str, (rpc, transport), targets: [Target; 2]| {
        let probe = |tool, figure| Probe::new(tool, String::new(), 32, 200, figure);
        let row = |aspect, words, figure, target| {
            let ours = probe(Tool::Tarpc(rpc, transport), figure);
            let row = Row::new(format!("{name}-{aspect}"), format!("{title}, {words}"), ours);
            Row { target, ..row }
                .against("tarpc on TCP", probe(Tool::Tarpc("tarpc", "tcp"), figure))
        };
        [
            row("latency", "32 B, p50", Figure::Median, targets[0]),
            row("rate", "64 in flight", Figure::Rate, targets[1]),
        ]
    };
    let far_ahead = [Target::AtMost(0.333), Target::AtLeast(5.0)];
    let no_slower = [Target::AtMost(1.0), Target::AtLeast(1.0)];
    let groups = [
        rows("async-shm", "async RPC, shm", ("verbline", "shm"), far_ahead),
        rows("async-tcp", "async RPC, TCP", ("verbline", "tcp"), no_slower),
        rows("async-tarpc", "tarpc on shm", ("tarpc", "verbline-shm"), [Target::None; 2]),
    ];
    groups.into_iter().flatten().collect()
}

fn lone_message() -> Vec<Row> {
    let row = |name, words, limit: u32, figure| {
        let count = |tool| Probe::new(tool, String::new(), 32, 0, figure);
        Row::new(format!("lone-{name}"), format!("one message, {words}"), count(Tool::Callgrind))
            .against(&format!("a limit of {limit}"), count(Tool::Constant(limit)))
            .at_most(1.0)
    };
    vec![
        row("instructions", "instructions", 400, Figure::Instructions),
        row("posts", "posts + system calls", 1, Figure::PostsAndSystemCalls),
    ]
}

fn idle() -> Vec<Row> {
    let row = |qp: &str| {
        let work = format!("{}, p50 beside 1,000 idle", qp.to_uppercase());
        Row::new(format!("idle-{qp}"), work, shm_latency(&format!("--qp {qp} --connections 1000")))
            .against("the same alone", shm_latency(&format!("--qp {qp}")))
            .at_most(1.2)
    };
    ["rc", "ud", "xrc"].map(row).into()
}

fn layers() -> Vec<Row> {
    let [call, publication] = ["rpc", "pubsub"].map(|test| shm(test, 32, 500_000, Figure::Median));
    vec![
        Row::new("layer-rpc", "a call, 32 B, p50", call)
            .against("a plain round trip", shm("latency", 32, 500_000, Figure::TwiceMedian)),
        Row::new("layer-pubsub", "a publication, 32 B, p50", publication)
            .against("a plain message", shm_latency("")),
        Row::new("layer-ud", "UD, 32 B, p50", shm_latency("--qp ud"))
            .against("RC", shm_latency("")),
        Row::new("layer-xrc", "XRC, 32 B, p50", shm_latency("--qp xrc"))
            .against("RC", shm_latency("")),
    ]
}

fn scale() -> Vec<Row> {
    let rows = |(case, title): (&str, &str)| {
        let among =
            |count, figure| Probe::new(Tool::Scale, format!("{case} {count}"), 0, 0, figure);
        let linear = |aspect, words, figure| {
            let work = format!("{title}, {words} each of 10,000");
            Row::new(format!("scale-{case}-{aspect}"), work, among(10_000, figure))
                .against("each of 1,000", among(1000, figure))
                .at_most(LINEAR)
        };
        let allowance = Probe::new(Tool::Constant(16 << 10), String::new(), 0, 0, Figure::Resident);
        [
            linear("setup", "set-up of", Figure::Setup),
            linear("growth", "memory of", Figure::Resident),
            Row { target: Target::AtMost(1.0), ..linear("memory", "memory of", Figure::Resident) }
                .against("a limit of 16 KiB", allowance),
        ]
    };
    let cases = [
        ("shm-ud", "shm UD"),
        ("sim-rc", "simulated RC"),
        ("sim-ud", "simulated UD"),
        ("sim-xrc", "simulated XRC"),
    ];
    cases.into_iter().flat_map(rows).collect()
}

fn rdma(qp: &str) -> Vec<Row> {
    use Figure::{Median, Rate};
    let kind = qp.to_uppercase();
    let row = |aspect: &str, words: &str, test: &str, count, figure| {
        let arguments = format!("{test} --transport rdma --qp {qp}");
        let ours = Probe::new(Tool::Verbline, arguments, 64, count, figure);
        Row::new(format!("rdma-{qp}-{aspect}"), format!("RDMA {kind}, 64 B, {words}"), ours)
    };
    let latency = |aspect| row(aspect, "p50", "latency", 100_000, Median);
    let rate = |aspect| row(aspect, "rate", "rate", 20_000_000, Rate);
    let perftest = |name, count, figure| {
        Probe::new(Tool::Perftest(name), format!("-c {kind}"), 64, count, figure)
    };
    let against_send_bw = |row: Row| {
        row.against("ib_send_bw", perftest("ib_send_bw", 1_024_000, Rate))
            .or_with(&["-I 64 -l 16 -Q 16"])
    };
    vec![
        latency("latency")
            .against("ib_send_lat", perftest("ib_send_lat", 100_000, Median))
            .at_most(1.15),
        against_send_bw(rate("rate")).at_least(10.0),
        against_send_bw(row("unpacked", "rate, no packing", "rate --no-packing", 1_000_000, Rate))
            .at_least(0.9),
        latency("ucx-latency")
            .against("UCX ucp_am_lat", ucx(qp, "ucp_am_lat", 64, 100_000, Median)),
        rate("ucx-rate").against("UCX ucp_am_bw", ucx(qp, "ucp_am_bw", 64, 1_000_000, Rate)),
    ]
}
