//! The listener that a client starts for itself. It never outlives that client.

use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{self, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use rustix::process::{Pid, Signal, getppid, set_parent_process_death_signal};

use super::link::PATIENCE;
use crate::failure::{self, Failure, Result};
use crate::network::LISTENING;

/// A dying process closes its connections a moment before it can be waited for.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Child {
    process: process::Child,
    /// Kept from the terminal, so that one fault is reported once. A socket can time out.
    stderr: BufReader<UnixStream>,
}

impl Child {
    /// Starts this program again with the same options, and returns the address it listens on.
    pub fn start() -> Result<(Self, String)> {
        let cannot = |cause| Failure::new(format!("cannot start the peer process: {cause}"));
        let mut child = Self::spawn().map_err(|error| cannot(error.to_string()))?;
        let address = child.read_until(LISTENING).map_err(cannot)?;
        Ok((child, address))
    }

    fn spawn() -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(PATIENCE))?;
        let process = Command::new(env::current_exe()?)
            .args(["bench", "--listen", "127.0.0.1:0", "--parent", &process::id().to_string()])
            .args(env::args_os().skip(2))
            .stdout(Stdio::null())
            .stderr(OwnedFd::from(theirs))
            .spawn()?;
        Ok(Self { process, stderr: BufReader::new(ours) })
    }

    /// The rest of the first line with this prefix, or else all that the process said.
    fn read_until(&mut self, prefix: &str) -> Result<String, String> {
        let mut said = Vec::new();
        for line in (&mut self.stderr).lines().map_while(io::Result::ok) {
            match line.strip_prefix(prefix) {
                Some(rest) => return Ok(rest.into()),
                None => said.push(line.trim_start_matches(failure::PREFIX).to_owned()),
            }
        }
        Err(if said.is_empty() { "it gave no reason".into() } else { said.join(" ").trim().into() })
    }

    /// Adds to the report of a lost connection how the process ended, if it crashed.
    pub fn explain(&mut self, failure: Failure) -> Failure {
        match self.await_exit() {
            Some(status) if status.code().is_none() => {
                Failure::new(format!("the peer process was killed ({status}): {failure}"))
            }
            Some(status) if status.code() > Some(1) => {
                let (Ok(said) | Err(said)) = self.read_until(failure::PREFIX);
                Failure::new(format!("the peer process crashed: {said}"))
            }
            _ => failure,
        }
    }

    /// Gives the process a moment to end by itself.
    pub fn await_exit(&mut self) -> Option<ExitStatus> {
        let deadline = Instant::now() + EXIT_TIMEOUT;
        loop {
            match self.process.try_wait() {
                Ok(None) if Instant::now() < deadline => thread::sleep(Duration::from_millis(1)),
                outcome => return outcome.ok().flatten(),
            }
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Has the kernel end this process with its parent, however that ends.
pub fn die_with(parent: i32) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))
        .map_err(|error| Failure::new(format!("cannot tie this process to its parent: {error}")))?;
    // No signal comes for a parent that had already gone.
    if Pid::as_raw(getppid()) != parent {
        return Err(Failure::new("the process that started this one has ended"));
    }
    Ok(())
}
