//! The receiving half of the glue: one member's node, and its handlers.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use openraft::Snapshot;
use openraft::error::{ClientWriteError, RaftError};
use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse};
use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::time::{Instant, sleep_until};
use verbline::{Node, Peer, Stream};

use crate::network::{self, Network};
use crate::protocol::{self, Command, MAX_PAIR_LEN, MemberId, Reply, Status, Transfer};
use crate::storage::{Log, Machine, Part, Table};
use crate::{Raft, Result, Settings, Types};

/// Runs the member `id` of those at `addresses`, with its files in `directory`, until it fails.
pub fn run_member(
    id: MemberId,
    directory: &Path,
    addresses: &[SocketAddr],
    settings: &Settings,
) -> Result<()> {
    let address = addresses.get(id).ok_or_else(|| format!("member {id} has no address"))?;
    let config = Arc::new(settings.raft()?);
    // Verbline's reactor, the handlers and openraft share this one thread.
    runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let node = settings.node().name(protocol::member_name(id)).start_on(&Handle::current())?;
        let peers = network::peers(&node, addresses);
        let network = Network { peers: Arc::clone(&peers), heartbeat: settings.heartbeat() };

        let machine = Machine::open(directory)?;
        let log = Log::open(directory, &machine)?;
        let raft = Raft::new(id, config, network, log, machine.clone()).await?;

        let member = Member {
            raft: raft.clone(),
            machine,
            peers,
            snapshot_rate: settings.snapshot_rate,
            heartbeats: AtomicU64::new(0),
            received: Mutex::new(None),
        };
        // It lives as long as the process, and a plain reference is the easiest thing to share.
        Box::leak(Box::new(member)).serve(&node)?;
        // Only now, so that no early caller finds a method missing.
        node.listen(address)?;

        if id == 0 && !raft.is_initialized().await? {
            raft.initialize((0..addresses.len()).collect::<BTreeSet<_>>()).await?;
        }
        let mut metrics = raft.metrics();
        let last = metrics.wait_for(|metrics| metrics.running_state.is_err()).await?;
        Ok(last.running_state.clone()?)
    })
}

struct Member {
    raft: Raft,
    machine: Machine,
    peers: Arc<[Peer]>,
    snapshot_rate: Option<NonZeroU64>,
    heartbeats: AtomicU64,
    received: Mutex<Option<Transfer>>,
}

impl Member {
    fn serve(&'static self, node: &Node) -> Result<()> {
        node.serve_typed(protocol::APPEND, |request, _| self.append(request))?;
        node.serve_typed(protocol::VOTE, |request, _| async {
            Ok(self.raft.vote(request).await?)
        })?;
        node.serve_stream(protocol::SNAPSHOT, |_, stream| self.receive_snapshot(stream))?;
        node.serve_typed(protocol::EXECUTE, |command, _| self.execute(command))?;
        node.serve_typed(protocol::PEEK, move |key: String, _| async move {
            Ok(self.machine.get(&key))
        })?;
        node.serve_typed(protocol::STATUS, |(), _| async { Ok(self.status()) })?;
        Ok(())
    }

    async fn append(
        &self,
        request: AppendEntriesRequest<Types>,
    ) -> Result<AppendEntriesResponse<MemberId>> {
        self.heartbeats.fetch_add(request.entries.is_empty().into(), Relaxed);
        Ok(self.raft.append_entries(request).await?)
    }

    async fn receive_snapshot(&self, stream: Stream) -> Result<()> {
        let header = stream.recv().await?.ok_or("the snapshot has no header")?;
        let (vote, meta) = postcard::from_bytes(&header)?;
        let (start, heartbeats_before) = (Instant::now(), self.heartbeats.load(Relaxed));

        let (mut table, mut bytes) = (Table::new(), 0);
        // A stream that is cut short ends in an error, so `None` means that this is all of it.
        while let Some(part) = stream.recv().await? {
            table.extend(postcard::from_bytes::<Part>(&part)?);
            bytes += part.len() as u64;
            if let Some(rate) = self.snapshot_rate {
                // Reading slowly is all that it takes to slow the leader's sending.
                sleep_until(start + Duration::from_secs(bytes).div_f64(rate.get() as f64)).await;
            }
        }
        let heartbeats = self.heartbeats.load(Relaxed) - heartbeats_before;
        *self.received.lock() = Some(Transfer { bytes, took: start.elapsed(), heartbeats });

        // Written out first, since openraft answers no heartbeat while it installs.
        let snapshot = Box::new(self.machine.stage(&meta, table).await?);
        let response = self.raft.install_full_snapshot(vote, Snapshot { meta, snapshot }).await?;
        Ok(stream.send(postcard::to_stdvec(&response)?).await?)
    }

    async fn execute(&self, command: Command) -> Result<Reply> {
        let len = command.pair_len();
        if len > MAX_PAIR_LEN {
            return Err(format!("key and value have {len} bytes of at most {MAX_PAIR_LEN}").into());
        }
        match self.raft.client_write(command).await {
            Ok(response) => Ok(Reply::Done(response.data)),
            Err(RaftError::APIError(ClientWriteError::ForwardToLeader(to))) => {
                Ok(Reply::NotLeader { leader: to.leader_id })
            }
            Err(error) => Err(error.into()),
        }
    }

    fn status(&self) -> Status {
        let metrics = self.raft.metrics().borrow().clone();
        let transport = |(id, peer): (_, &Peer)| Some((id, peer.info()?.transport.to_string()));
        Status {
            term: metrics.current_term,
            leader: metrics.current_leader,
            applied: metrics.last_applied.map(|id| id.index),
            purged: metrics.purged.map(|id| id.index),
            transports: self.peers.iter().enumerate().filter_map(transport).collect(),
            received: *self.received.lock(),
        }
    }
}
