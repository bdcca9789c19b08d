//! The sending half of the glue: openraft's RPCs as calls, and its snapshots as streams.
//!
//! A `Peer` dials and redials by itself, so there is no connection state here. Heartbeats and
//! snapshots share one connection: a stream has its own window, and calls pass its data.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use openraft::error::{Fatal, RPCError, RaftError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse};
use openraft::raft::{VoteRequest, VoteResponse};
use openraft::{AnyError, EmptyNode, RaftNetwork, RaftNetworkFactory, Snapshot};
use tokio::time::MissedTickBehavior;
use verbline::{ConnectOptions, Node, Peer};

use crate::protocol::{self, MemberId, member_name};
use crate::{Types, Vote};

type CallResult<T> = Result<T, RPCError<MemberId, EmptyNode, RaftError<MemberId>>>;

/// A peer for each member. The name catches a list of addresses that is in the wrong order.
pub fn peers(node: &Node, addresses: &[SocketAddr]) -> Arc<[Peer]> {
    let named = |id| ConnectOptions::new().peer_name(member_name(id));
    addresses.iter().enumerate().map(|(id, address)| node.peer_with(address, named(id))).collect()
}

pub struct Network {
    pub peers: Arc<[Peer]>,
    pub heartbeat: Duration,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, target: MemberId, _: &EmptyNode) -> Link {
        Link { peer: self.peers[target].clone(), heartbeat: self.heartbeat }
    }
}

/// The way to one other member.
pub struct Link {
    peer: Peer,
    heartbeat: Duration,
}

impl RaftNetwork<Types> for Link {
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        option: RPCOption,
    ) -> CallResult<AppendEntriesResponse<MemberId>> {
        let call = self.peer.call_typed(protocol::APPEND, &request).timeout(option.hard_ttl());
        Ok(call.await.map_err(|error| Unreachable::new(&error))?)
    }

    async fn vote(
        &mut self,
        request: VoteRequest<MemberId>,
        option: RPCOption,
    ) -> CallResult<VoteResponse<MemberId>> {
        let call = self.peer.call_typed(protocol::VOTE, &request).timeout(option.hard_ttl());
        // openraft asks once in each election, and the voter may be just starting.
        Ok(call.wait_for_peer().await.map_err(|error| Unreachable::new(&error))?)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot<Types>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<MemberId>, StreamingError<Types, Fatal<MemberId>>> {
        tokio::select! {
            response = self.send_snapshot(vote, snapshot, option.hard_ttl()) => {
                Ok(response.map_err(|error| Unreachable::new(&AnyError::error(error)))?)
            }
            higher = self.send_heartbeats(vote) => Ok(SnapshotResponse::new(higher)),
            // Dropping the stream cancels the follower's handler too.
            closed = cancel => Err(closed.into()),
        }
    }

    fn backoff(&self) -> Backoff {
        Backoff::new(std::iter::repeat(self.heartbeat))
    }
}

impl Link {
    /// openraft sends a follower nothing else while its snapshot is under way, so the heartbeats
    /// fall to us. Ends only if the follower has a higher vote.
    async fn send_heartbeats(&self, vote: Vote) -> Vote {
        let empty: AppendEntriesRequest<Types> =
            AppendEntriesRequest { vote, prev_log_id: None, entries: vec![], leader_commit: None };
        let mut ticks = tokio::time::interval(self.heartbeat);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            // If the connection fails, the stream says so.
            let response = self.peer.call_typed(protocol::APPEND, &empty).await;
            if let Ok(AppendEntriesResponse::HigherVote(higher)) = response {
                return higher;
            }
        }
    }

    async fn send_snapshot(
        &self,
        vote: Vote,
        Snapshot { meta, snapshot }: Snapshot<Types>,
        timeout: Duration,
    ) -> crate::Result<SnapshotResponse<MemberId>> {
        let stream = self.peer.open(protocol::SNAPSHOT).timeout(timeout).await?;
        stream.send(postcard::to_stdvec(&(vote, meta))?).await?;
        for part in snapshot.parts() {
            // This waits while the follower is behind, so only a window of it is ever encoded.
            stream.send(postcard::to_stdvec(&part)?).await?;
        }
        stream.finish();
        let response = stream.recv().await?.ok_or("the follower did not answer the snapshot")?;
        stream.close().await?;
        Ok(postcard::from_bytes(&response)?)
    }
}
