//! A client that follows the leader. It blocks, and needs no runtime.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use verbline::{Outcome, Peer};

use crate::protocol::{self, Command, MemberId, Reply, Status};
use crate::{Result, Settings, network};

/// How long a command looks for a leader.
const PATIENCE: Duration = Duration::from_secs(60);

/// A client of the store. Threads may share one, and with it one connection to each member.
pub struct Client {
    members: Arc<[Peer]>,
    leader: AtomicUsize,
    try_timeout: Duration,
    pause: Duration,
}

impl Client {
    /// A client of the members at `addresses`. It dials each when it first needs it.
    pub fn new(addresses: &[SocketAddr], settings: &Settings) -> Result<Self> {
        if addresses.is_empty() {
            return Err("a client needs the address of at least one member".into());
        }
        Ok(Self {
            // The peers keep their node alive.
            members: network::peers(&settings.node().start()?, addresses),
            leader: AtomicUsize::new(0),
            try_timeout: 2 * Duration::from_millis(settings.election_ms.into()),
            pause: settings.heartbeat() / 2,
        })
    }

    /// Returns once a majority has the write on disk. A try whose outcome is unknown is repeated,
    /// so the write may be applied twice, with another's write in between.
    pub fn put(&self, key: &str, value: impl Into<Bytes>) -> Result<()> {
        self.execute(&Command::Put { key: key.into(), value: value.into() }).map(drop)
    }

    /// A value that is no older than any write acknowledged before.
    pub fn get(&self, key: &str) -> Result<Option<Bytes>> {
        self.execute(&Command::Get { key: key.into() })
    }

    /// The value in one member's copy, which may be behind.
    pub fn peek(&self, member: MemberId, key: &str) -> Result<Option<Bytes>> {
        Ok(self.member(member)?.call_typed(protocol::PEEK, key).wait()?)
    }

    /// One member's view. It fails if that member is down.
    pub fn status(&self, member: MemberId) -> Result<Status> {
        Ok(self.member(member)?.call_typed(protocol::STATUS, &()).wait()?)
    }

    /// The member that is tried first, as it carried out the last command.
    pub fn leader(&self) -> MemberId {
        self.leader.load(Relaxed)
    }

    fn member(&self, id: MemberId) -> Result<&Peer> {
        Ok(self.members.get(id).ok_or_else(|| format!("member {id} has no address"))?)
    }

    fn execute(&self, command: &Command) -> Result<Option<Bytes>> {
        let (deadline, mut id) = (Instant::now() + PATIENCE, self.leader());
        loop {
            let call = self.member(id)?.call_typed(protocol::EXECUTE, command);
            let (leader, why) = match call.timeout(self.try_timeout).wait() {
                Ok(Reply::Done(value)) => {
                    self.leader.store(id, Relaxed);
                    return Ok(value);
                }
                Ok(Reply::NotLeader { leader }) => (leader, "it does not lead".to_owned()),
                // The handler ran and said no, and would again.
                Err(error) if error.outcome() == Outcome::Failed => return Err(error.into()),
                Err(error) => (None, error.to_string()),
            };
            if Instant::now() > deadline {
                return Err(format!("no leader in {PATIENCE:?}; member {id} last: {why}").into());
            }
            id = leader.unwrap_or((id + 1) % self.members.len());
            std::thread::sleep(self.pause);
        }
    }
}
