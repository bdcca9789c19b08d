//! The options of `verbline bench`, and the defaults that depend on the test or the host.

use std::path::PathBuf;

use clap::{ValueEnum, value_parser};
use serde::Serialize;
use verbline::PollMode;

use super::control::MAX_SIZE;
use super::layer::Calls;
use crate::failure::{Failure, Result};
use crate::network::{NetworkArgs, parse_address};
use crate::units;

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Test {
    /// Ping-pong; reports half of each round trip
    Latency,
    /// A stream of small messages, timed until the receiver confirms the last
    Rate,
    /// The same with large messages
    Bandwidth,
    /// Calls to an echo method; reports each whole round trip
    Rpc,
    /// Ping-pong over two topics; reports half of each round trip
    Pubsub,
}

impl Test {
    /// Whether each message is answered and timed.
    fn is_timed(self) -> bool {
        !matches!(self, Self::Rate | Self::Bandwidth)
    }
}

#[derive(clap::Args)]
pub struct Args {
    /// What to measure
    pub test: Test,

    /// Message sizes, such as 8,4KiB,1MiB [default: 32, or 1MiB for bandwidth]
    #[arg(long, value_name = "BYTES", value_delimiter = ',', value_parser = parse_size)]
    size: Vec<usize>,

    /// Messages to measure at each size [default: as many as fit in a second]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=1 << 60))]
    pub count: Option<u64>,

    /// The most messages or calls in flight [default: 1; no limit for rate and bandwidth]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=1 << 20))]
    window: Option<u64>,

    /// Idle connections to hold beside the measured one, from up to 100 workers
    #[arg(long, value_name = "N", default_value_t = 0)]
    #[arg(value_parser = value_parser!(u64).range(..=1_000_000))]
    pub connections: u64,

    /// Send on a fixed schedule, and time each message from when it was due
    #[arg(long, value_name = "PER_SEC", value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    pub rate: Option<u64>,

    /// Cores for the client and the listener [default: the first two allowed]
    #[arg(long, value_name = "A,B", value_parser = parse_cores)]
    cores: Option<Cores>,

    /// Check every byte and the order
    #[arg(long)]
    pub verify: bool,

    /// Serve one client, which chooses the test and its parameters
    #[arg(long, value_name = "ADDR", value_parser = parse_address, conflicts_with = "connect")]
    pub listen: Option<String>,

    /// Measure against a listener [default: start one as a second process]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    pub connect: Option<String>,

    /// Print one JSON object per size instead of a table
    #[arg(long)]
    pub json: bool,

    /// Write the latency distribution in HdrHistogram's text format
    #[arg(long, value_name = "FILE")]
    hgrm: Option<PathBuf>,

    /// Draw latency by percentile and by size, or a stream's bandwidth and rate by size
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,

    /// The client that started this listener, which must not outlive it
    #[arg(long, value_name = "PID", hide = true, requires = "listen")]
    pub parent: Option<i32>,

    #[command(flatten)]
    pub network: NetworkArgs,
}

#[derive(Clone, Copy)]
struct Cores {
    client: usize,
    listener: usize,
}

/// Where this process runs, and how it waits unless `VERBLINE_POLL` says otherwise.
#[derive(Clone, Copy)]
pub struct Placement {
    pub core: usize,
    pub poll: PollMode,
}

impl Args {
    pub fn check(&self) -> Result<()> {
        if self.hgrm.is_some() && !self.test.is_timed() {
            let remedy = "use it with `bench latency`, `rpc` or `pubsub`";
            return Err(Failure::usage(format!("--hgrm needs timed messages; {remedy}")));
        }
        if self.test == Test::Rpc && self.window > Some(Calls::MAX_WINDOW) {
            let cause = format!("a connection has at most {} calls in flight", Calls::MAX_WINDOW);
            return Err(Failure::usage(format!("{cause}; lower --window")));
        }
        Ok(())
    }

    pub fn sizes(&self) -> &[usize] {
        match self.test {
            _ if !self.size.is_empty() => &self.size,
            Test::Bandwidth => &[1 << 20],
            _ => &[32],
        }
    }

    pub fn window(&self) -> Option<u64> {
        self.window.or(self.test.is_timed().then_some(1))
    }

    /// The format holds one distribution, so each of several sizes gets a file named after it.
    pub fn hgrm_path(&self, size: usize) -> Option<PathBuf> {
        let path = self.hgrm.as_ref()?;
        if self.sizes().len() == 1 {
            return Some(path.clone());
        }
        let extension = path.extension().unwrap_or("hgrm".as_ref()).display();
        Some(path.with_extension(format!("{size}.{extension}")))
    }

    /// Must be called before pinning, which narrows the allowed cores.
    pub fn placement(&self) -> Result<Placement> {
        let allowed = core_affinity::get_core_ids().unwrap_or_default();
        let allowed: Vec<_> = allowed.iter().map(|core| core.id).collect();
        let &first =
            allowed.first().ok_or_else(|| Failure::new("cannot list the allowed cores"))?;
        let second = allowed.get(1).copied().unwrap_or(first);
        let cores = self.cores.unwrap_or(Cores { client: first, listener: second });

        let both_here = self.parent.is_some() || (self.listen.is_none() && self.connect.is_none());
        let core = if self.listen.is_some() { cores.listener } else { cores.client };
        let needed = [core, if both_here { cores.listener } else { core }];
        if let Some(core) = needed.iter().find(|core| !allowed.contains(core)) {
            let cause = format!("this process may not run on core {core}");
            return Err(Failure::usage(format!("{cause}; choose --cores from {allowed:?}")));
        }
        // Two processes that spin on one core exchange a message per time slice.
        let crowded = cores.client == cores.listener && (both_here || self.cores.is_none());
        let default = if crowded { PollMode::Event } else { PollMode::Busy };
        Ok(Placement { core, poll: self.network.poll_mode().unwrap_or(default) })
    }
}

fn parse_size(text: &str) -> Result<usize, String> {
    match units::parse_bytes(text)? {
        size @ ..=MAX_SIZE => Ok(size),
        _ => Err(format!("a message holds at most {}", units::bytes(MAX_SIZE))),
    }
}

fn parse_cores(text: &str) -> Result<Cores, &'static str> {
    let (client, listener) = text.split_once(',').unwrap_or((text, text));
    match (client.parse(), listener.parse()) {
        (Ok(client), Ok(listener)) => Ok(Cores { client, listener }),
        _ => Err("expected one or two core numbers, such as 2,3"),
    }
}
