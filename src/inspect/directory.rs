//! The sockets' names, and finding whose they are without disturbing anyone.
//!
//! A name is `verbline/inspect/UID/PID/START/NODE`. The process id is the one in its own namespace,
//! and its start time tells it from any other with that id. Anyone can bind any abstract name, so
//! it is only a hint: whose a socket is, the kernel says once it is connected.

use std::collections::BTreeSet;
use std::io;

use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use crate::{Error, NodeId};

const PREFIX: &str = "verbline/inspect/";

/// A process that can be inspected.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Process {
    /// Its id.
    pub pid: u32,
    /// Its name, as in `ps -o comm`.
    pub comm: String,
}

/// This user's processes that have a node open to inspection, this one too, in order of their ids.
/// It reads `/proc`, and asks none of them.
///
/// # Errors
///
/// If `/proc` cannot be read.
pub fn processes() -> Result<Vec<Process>, Error> {
    let names = names()?;
    let entries = std::fs::read_dir("/proc").map_err(|error| Error::os("read /proc", error))?;
    let pids = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let pids: BTreeSet<u32> = pids.filter(|_| !names.is_empty()).collect();
    let all = pids.into_iter().filter_map(Identity::of);
    let open = all.filter(|it| it.is_ours() && it.sockets(&names).next().is_some());
    Ok(open.map(|identity| identity.process).collect())
}

/// A process that is alive.
pub(super) struct Identity {
    pub process: Process,
    pub uid: u32,
    /// What its sockets' names begin with.
    prefix: String,
}

impl Identity {
    pub fn of(pid: u32) -> Option<Self> {
        Self::read(&pid.to_string())
    }

    fn read(directory: &str) -> Option<Self> {
        let read = |file| {
            let bytes = std::fs::read(format!("/proc/{directory}/{file}")).ok()?;
            Some(String::from_utf8_lossy(&bytes).into_owned())
        };
        let (stat, status) = (read("stat")?, read("status")?);
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        let (pid, rest) = stat.split_once(" (")?;
        let (comm, rest) = rest.rsplit_once(") ")?;
        let start = rest.split(' ').nth(19)?;
        let uid = field("Uid:")?.split_whitespace().nth(1)?.parse().ok()?;
        let own_pid = field("NSpid:").and_then(|all| all.split_whitespace().last()).unwrap_or(pid);
        let process = Process { pid: pid.parse().ok()?, comm: comm.to_owned() };
        let is_dead = rest.starts_with(['Z', 'X']) && field("Threads:")?.trim() == "1";
        (!is_dead).then(|| Self {
            process,
            uid,
            prefix: format!("{PREFIX}{uid}/{own_pid}/{start}/"),
        })
    }

    pub fn is_ours(&self) -> bool {
        self.uid == geteuid().as_raw()
    }

    /// Those of `names` that claim to be its.
    pub fn sockets<'a>(&self, names: &'a BTreeSet<String>) -> impl Iterator<Item = &'a String> {
        names.range(self.prefix.clone()..).take_while(|name| name.starts_with(&self.prefix))
    }
}

pub(crate) fn own_name(node: NodeId) -> io::Result<String> {
    let own = Identity::read("self").ok_or_else(|| io::Error::other("/proc cannot be read"))?;
    Ok(format!("{}{node}", own.prefix))
}

/// All that are bound in this network namespace.
pub(super) fn names() -> Result<BTreeSet<String>, Error> {
    // The table comes a page at a time, and a socket that closes in between can hide another.
    let read = || std::fs::read("/proc/net/unix");
    let table = read().and_then(|first| Ok([first, read()?].concat()));
    let table = table.map_err(|error| Error::os("list the sockets in /proc/net/unix", error))?;
    let table = String::from_utf8_lossy(&table);
    let names = table.lines().filter_map(|row| Some(row.split_once(" @")?.1));
    Ok(names.filter(|name| name.starts_with(PREFIX)).map(str::to_owned).collect())
}
