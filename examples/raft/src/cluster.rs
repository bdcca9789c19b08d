//! Three members as child processes, for the demonstration and the tests.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use tokio::net::TcpSocket;

use crate::{Client, MemberId, Result, Settings, Status};

/// How long a member may take to reach a state that is waited for.
const PATIENCE: Duration = Duration::from_secs(120);

/// Three members on loopback. Dropping it kills them and removes their files.
pub struct Cluster {
    members: [Option<Process>; 3],
    client: Client,
    program: PathBuf,
    settings: Settings,
    addresses: Vec<SocketAddr>,
    _ports: Vec<TcpSocket>,
    directory: TempDir,
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        // These fail only if it has been reaped already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// While this socket is bound, the kernel gives its port to nobody who asks for a free one. It
/// never listens, so a member can, again after each restart.
fn reserve_port() -> std::io::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    Ok(socket)
}

impl Cluster {
    /// Starts three members from `program`, which is this package's binary.
    pub fn start(program: impl Into<PathBuf>, settings: Settings) -> Result<Self> {
        // Refused once here, rather than by each child.
        settings.raft()?;
        let ports = vec![reserve_port()?, reserve_port()?, reserve_port()?];
        let addresses = ports.iter().map(|it| Ok(it.local_addr()?)).collect::<Result<Vec<_>>>()?;
        let mut cluster = Self {
            members: [None, None, None],
            client: Client::new(&addresses, &settings)?,
            program: program.into(),
            settings,
            addresses,
            _ports: ports,
            directory: TempDir::with_prefix("example-raft-")?,
        };
        for id in 0..3 {
            cluster.restart(id)?;
        }
        Ok(cluster)
    }

    /// A client of these members.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Where the members listen.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// Where a member keeps its files.
    pub fn directory(&self, id: MemberId) -> PathBuf {
        self.directory.path().join(id.to_string())
    }

    /// Ends a member with SIGKILL, and waits until it is gone.
    pub fn kill(&mut self, id: MemberId) {
        self.members[id] = None;
    }

    /// Starts a member with the address and the files that it had.
    pub fn restart(&mut self, id: MemberId) -> Result<()> {
        self.kill(id);
        let child = Command::new(&self.program)
            .args(self.settings.arguments())
            .args(["member", "--until-stdin-closes", &id.to_string()])
            .arg(self.directory(id))
            .args(self.addresses.iter().map(SocketAddr::to_string))
            .stdin(Stdio::piped())
            .spawn()?;
        self.members[id] = Some(Process(child));
        Ok(())
    }

    /// Asks a member for its status until that is as `wanted`. It fails if the member exits.
    pub fn wait_for(&mut self, id: MemberId, wanted: impl Fn(&Status) -> bool) -> Result<Status> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let process = self.members[id].as_mut().ok_or("that member has been killed")?;
            if let Some(exit) = process.0.try_wait()? {
                return Err(format!("member {id} has ended: {exit}").into());
            }
            match self.client.status(id) {
                Ok(status) if wanted(&status) => return Ok(status),
                last if Instant::now() > deadline => {
                    return Err(format!("member {id} after {PATIENCE:?}: {last:?}").into());
                }
                _ => std::thread::sleep(self.settings.heartbeat() / 2),
            }
        }
    }

    /// Waits until a member has applied every write that has been acknowledged so far.
    pub fn catch_up(&mut self, id: MemberId) -> Result<Status> {
        // This read is applied after them all, by the member that answers it.
        self.client.get("")?;
        let applied = self.client.status(self.client.leader())?.applied;
        self.wait_for(id, |status| status.applied >= applied)
    }
}
