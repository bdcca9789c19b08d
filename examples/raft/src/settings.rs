//! What all members of a cluster are started with.

use std::num::NonZeroU64;
use std::time::Duration;

use openraft::{Config, SnapshotPolicy};
use verbline::{Node, NodeBuilder, Transport};

use crate::Result;

/// What all members of a cluster are started with.
#[derive(Clone, Debug, clap::Args)]
pub struct Settings {
    /// shm, rdma or tcp [default: the best that works]
    #[arg(long, value_parser = parse_transport)]
    pub transport: Option<Transport>,
    /// The heartbeat interval, which is also openraft's timeout for an append
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    pub heartbeat_ms: u32,
    /// A follower that hears no leader calls an election after 3/4 to all of this
    #[arg(long, default_value_t = 600)]
    pub election_ms: u32,
    /// How many log entries lie between snapshots
    #[arg(long, default_value = "100")]
    pub snapshot_every: NonZeroU64,
    /// Take a snapshot in at no more than this many bytes a second
    #[arg(long)]
    pub snapshot_rate: Option<NonZeroU64>,
}

fn parse_transport(name: &str) -> Result<Transport> {
    let all = [Transport::Shm, Transport::Rdma, Transport::Tcp];
    Ok(all.into_iter().find(|it| it.to_string() == name).ok_or("expected shm, rdma or tcp")?)
}

impl Settings {
    /// Across hosts, add a [`key`](NodeBuilder::key) here: only loopback needs none.
    pub(crate) fn node(&self) -> NodeBuilder {
        let builder = Node::builder().max_redial_interval(self.heartbeat());
        match self.transport {
            Some(transport) => builder.transport(transport),
            None => builder,
        }
    }

    pub(crate) fn heartbeat(&self) -> Duration {
        Duration::from_millis(self.heartbeat_ms.into())
    }

    pub(crate) fn raft(&self) -> Result<Config> {
        let election_ms = u64::from(self.election_ms);
        if election_ms / 4 <= u64::from(self.heartbeat_ms) {
            return Err("--election-ms must be more than four times --heartbeat-ms".into());
        }
        let config = Config {
            heartbeat_interval: self.heartbeat_ms.into(),
            // A follower first waits out the leader's lease, which is as long as the maximum.
            election_timeout_min: election_ms / 4,
            election_timeout_max: election_ms / 2,
            install_snapshot_timeout: 600_000,
            snapshot_policy: SnapshotPolicy::LogsSinceLast(self.snapshot_every.get()),
            max_in_snapshot_log_to_keep: 16,
            ..Config::default()
        };
        Ok(config.validate()?)
    }

    /// The same settings, for another process.
    pub(crate) fn arguments(&self) -> impl Iterator<Item = String> {
        let always = [
            format!("--heartbeat-ms={}", self.heartbeat_ms),
            format!("--election-ms={}", self.election_ms),
            format!("--snapshot-every={}", self.snapshot_every),
        ];
        always
            .into_iter()
            .chain(self.transport.map(|transport| format!("--transport={transport}")))
            .chain(self.snapshot_rate.map(|rate| format!("--snapshot-rate={rate}")))
    }
}
