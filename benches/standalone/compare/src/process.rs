//! The programs under test, each with a deadline, and never left running.

use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::probe::{Probe, Side};
use crate::{Options, Result};

pub const PATIENCE: Duration = Duration::from_secs(120);

pub struct Process {
    child: Child,
    /// Its stdout and stderr together, once it has closed both. Waiting for that costs no CPU.
    output: Receiver<String>,
}

impl Process {
    pub fn start(mut command: Command) -> Result<Self> {
        let (mut reader, writer) = io::pipe()?;
        let child = command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn();
        let child =
            child.map_err(|why| format!("cannot start {:?}: {why}", command.get_program()))?;
        let (sender, output) = mpsc::channel();
        thread::spawn(move || {
            let mut bytes = Vec::new();
            let _ = reader.read_to_end(&mut bytes);
            sender.send(String::from_utf8_lossy(&bytes).into_owned())
        });
        Ok(Self { child, output })
    }

    /// Starts a probe's far end on a free port. It returns only once that port is known to be this
    /// process's, so that no client is ever sent to another.
    pub fn listen(probe: &Probe, ip: IpAddr, options: &Options) -> Result<(Self, SocketAddr)> {
        let address = TcpListener::bind((ip, 0))?.local_addr()?;
        let mut listener = Self::start(probe.command(Side::Listener, address, options)?)?;
        let deadline = Instant::now() + PATIENCE;
        while !listener.listens_on(address.port()) {
            if listener.child.try_wait()?.is_some() || Instant::now() > deadline {
                return Err(format!(
                    "the listener did not start: {}",
                    listener.finish(Duration::from_secs(1))?
                )
                .into());
            }
            thread::sleep(Duration::from_millis(5));
        }
        Ok((listener, address))
    }

    fn listens_on(&self, port: u16) -> bool {
        const LISTEN: &str = "0A";
        let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")));
        let sockets = tables.iter().flatten().flat_map(|table| table.lines()).filter_map(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let ours = fields.get(1)?.ends_with(&format!(":{port:04X}")) && fields[3] == LISTEN;
            ours.then(|| format!("socket:[{}]", fields[9]))
        });
        let sockets: Vec<_> = sockets.collect();
        let files = fs::read_dir(format!("/proc/{}/fd", self.child.id())).into_iter().flatten();
        let mut targets = files.filter_map(|file| fs::read_link(file.ok()?.path()).ok());
        targets.any(|target| sockets.iter().any(|socket| target.as_os_str() == socket.as_str()))
    }

    /// All that it printed, if it succeeds in time.
    pub fn finish(mut self, patience: Duration) -> Result<String> {
        let output = self.output.recv_timeout(patience);
        let output = output.map_err(|_| format!("it did not end within {patience:?}"))?;
        match self.child.wait()? {
            status if status.success() => Ok(output),
            status => {
                let lines: Vec<_> = output.lines().map(str::trim).collect();
                Err(format!("{status}: {}", lines[lines.len().saturating_sub(4)..].join(" "))
                    .into())
            }
        }
    }

    /// Gives a listener whose client has ended a moment to remove its shared memory.
    pub fn dismiss(self) {
        let _ = self.output.recv_timeout(Duration::from_secs(2));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
