//! Finding the nodes' sockets, and asking them.
//!
//! Anyone can bind any abstract name, so a name is only a hint. Whose a socket is, the kernel says.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, SendFlags, SocketAddrUnix};
use rustix::process::geteuid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::protocol::{Answer, PREFIX, Request, VERSION, Wish, line, new_socket, own_peer};
use super::{Event, Snapshot};
use crate::wire::control::Escaped;
use crate::{Error, ErrorKind};

const PATIENCE: Duration = Duration::from_secs(5);
const LOOK_FOR_DEATH_AFTER: Duration = Duration::from_secs(1);
/// Room for a node with some hundreds of thousands of connections.
const MAX_LINE_LEN: usize = 512 << 20;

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

impl Process {
    /// `None` if it is dead. A forked child may keep a dead parent's socket open.
    fn find(pid: u32) -> Option<Self> {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (comm, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
        (!rest.starts_with(['Z', 'X'])).then(|| Self { pid, comm: comm.to_owned() })
    }
}

/// This user's processes that have a node open to inspection, this one too, in order of their ids.
/// It waits for none of them.
///
/// # Errors
///
/// If `/proc` cannot be read, or this process is out of descriptors.
pub fn processes() -> Result<Vec<Process>, Error> {
    let mut pids = BTreeSet::new();
    for name in names()?.iter().filter(|name| name.is_ours()) {
        pids.extend(name.connect()?.map(|(pid, _)| pid));
    }
    Ok(pids.into_iter().filter_map(Process::find).collect())
}

/// Asks each node of a process for its queues, connections and metrics. It blocks for half a
/// second if a worker is not being polled, and for 5 s at most.
///
/// # Errors
///
/// [`Unavailable`](ErrorKind::Unavailable) if the process is not among the [`processes`],
/// [`TimedOut`](ErrorKind::TimedOut) if it is stopped, and [`Refused`](ErrorKind::Refused) if it
/// has too many clients or is of a release that this one cannot read.
pub fn snapshot(pid: u32) -> Result<Snapshot, Error> {
    let (process, answers) = ask(pid, Wish::Snapshot)?;
    let nodes = answers.into_iter().filter_map(|(_, answer)| answer.snapshot).collect();
    Ok(Snapshot { process, nodes })
}

/// Follows the events of the nodes that a process has now. None that happens after this has
/// returned is missed without [notice](super::EventKind::Missed).
///
/// # Errors
///
/// As for [`snapshot`].
pub fn watch(pid: u32) -> Result<Watch, Error> {
    let nodes = ask(pid, Wish::Watch)?.1.into_iter().map(|(stream, _)| stream).collect();
    Ok(Watch { pid, nodes })
}

/// A process's events, from [`watch`]. A node keeps 1,024 for a watcher that is behind, beside
/// what the socket holds, and drops one that has taken none for ten minutes.
pub struct Watch {
    pid: u32,
    /// The first is next in turn.
    nodes: VecDeque<Stream>,
}

impl Watch {
    /// The next event, or `None` if `timeout` passes first. Each node's come in order.
    ///
    /// # Errors
    ///
    /// [`Closed`](ErrorKind::Closed) once all the nodes have ended, or dropped this watcher.
    pub fn next(&mut self, timeout: Option<Duration>) -> Result<Option<Event>, Error> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut is_dead = false;
        loop {
            for _ in 0..self.nodes.len() {
                let Some(mut node) = self.nodes.pop_front() else { break };
                match node.take_line() {
                    Err(error) if error.kind() == ErrorKind::Closed => {}
                    outcome => {
                        self.nodes.push_back(node);
                        if let Some(event) = outcome? {
                            return Ok(Some(event));
                        }
                    }
                }
            }
            if self.nodes.is_empty() || is_dead {
                return Err(Error::new(ErrorKind::Closed, "the process's nodes have ended"));
            }
            // A forked child may keep a dead parent's end open. What it said last is read first.
            is_dead = Process::find(self.pid).is_none();
            let look = Instant::now() + LOOK_FOR_DEATH_AFTER;
            if !is_dead && !await_input(&self.nodes, deadline.map_or(look, |at| at.min(look)))? {
                return Ok(None);
            }
        }
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").field("pid", &self.pid).finish_non_exhaustive()
    }
}

/// A socket's name, and what that claims.
struct Name {
    whole: String,
    uid: u32,
    pid: u32,
}

fn names() -> Result<Vec<Name>, Error> {
    let table = std::fs::read("/proc/net/unix");
    let table = table.map_err(|error| Error::os("list the sockets in /proc/net/unix", error))?;
    let parse = |row: &str| {
        let whole = row.split_once(" @")?.1;
        let mut numbers = whole.strip_prefix(PREFIX)?.split('/').map(|part| part.parse().ok());
        let (uid, pid) = (numbers.next()??, numbers.next()??);
        Some((whole.to_owned(), Name { whole: whole.to_owned(), uid, pid }))
    };
    // Each accepted socket is listed under its listener's name.
    let names: BTreeMap<_, _> = String::from_utf8_lossy(&table).lines().filter_map(parse).collect();
    Ok(names.into_values().collect())
}

impl Name {
    fn is_ours(&self) -> bool {
        self.uid == geteuid().as_raw()
    }

    /// The process that listens there if it is this user's, and a socket unless its queue is full.
    fn connect(&self) -> Result<Option<(u32, Option<OwnedFd>)>, Error> {
        let failed = |error| Error::os("open a local socket", error);
        let socket = new_socket().map_err(failed)?;
        let address = SocketAddrUnix::new_abstract_name(self.whole.as_bytes());
        match address.and_then(|address| net::connect(&socket, &address)) {
            Ok(()) => Ok(own_peer(&socket).map_err(failed)?.map(|pid| (pid, Some(socket)))),
            // Only `/proc` can vouch for the name then.
            Err(Errno::AGAIN) => {
                let owner = rustix::fs::stat(format!("/proc/{}", self.pid)).map(|it| it.st_uid);
                Ok((owner == Ok(self.uid)).then_some((self.pid, None)))
            }
            Err(_) => Ok(None),
        }
    }
}

/// Sends a request to all of a process's nodes, and then takes their answers.
fn ask(pid: u32, request: Wish) -> Result<(Process, Vec<(Stream, Answer)>), Error> {
    let failed = |kind, why: &str| Error::new(kind, format!("cannot inspect process {pid}: {why}"));
    let process = Process::find(pid);
    let process = process.ok_or_else(|| failed(ErrorKind::Unavailable, "it is not running"))?;
    let (ours, foreign): (Vec<_>, Vec<_>) = names()?.into_iter().partition(Name::is_ours);
    let (mut streams, mut full) = (Vec::new(), false);
    for name in ours {
        let Some((_, socket)) = name.connect()?.filter(|(owner, _)| *owner == pid) else {
            continue;
        };
        full |= socket.is_none();
        streams.extend(socket.map(|socket| Stream { socket, input: Vec::new(), searched: 0 }));
    }
    let silent = || failed(ErrorKind::TimedOut, "it does not answer; is it stopped?");
    let deadline = Instant::now() + PATIENCE;
    for stream in &streams {
        // A node that has gone, or turned us away, says so when it is read.
        let _ = net::send(
            &stream.socket,
            &line(&Request { version: VERSION, request }),
            SendFlags::NOSIGNAL,
        );
    }
    let mut answers = Vec::new();
    for mut stream in streams {
        match stream.take_answer(deadline) {
            Ok(Some(answer)) => answers.push((stream, answer)),
            Ok(None) => return Err(silent()),
            Err(error) if error.kind() == ErrorKind::Closed => {}
            Err(error) => return Err(failed(error.kind(), &error.to_string())),
        }
    }
    match foreign.iter().find(|name| name.pid == pid) {
        _ if !answers.is_empty() => Ok((process, answers)),
        _ if full => Err(silent()),
        Some(Name { uid, .. }) => Err(failed(
            ErrorKind::Unavailable,
            &format!("only its own user may; run as user {uid}"),
        )),
        None => Err(failed(
            ErrorKind::Unavailable,
            "it has no node open to inspection in this network namespace; start it with VERBLINE_INSPECT=1",
        )),
    }
}

struct Stream {
    socket: OwnedFd,
    input: Vec<u8>,
    /// How much of it is known to have no end of line.
    searched: usize,
}

impl Stream {
    fn take_answer(&mut self, deadline: Instant) -> Result<Option<Answer>, Error> {
        loop {
            match self.take_line::<Answer>()? {
                Some(Answer { error: Some(why), .. }) => {
                    return Err(Error::new(ErrorKind::Refused, Escaped(&why)));
                }
                Some(Answer { version, .. }) if version != VERSION => {
                    let why = format!(
                        "it answers in version {version}, not {VERSION}; upgrade the older"
                    );
                    return Err(Error::new(ErrorKind::Refused, why));
                }
                Some(answer) => return Ok(Some(answer)),
                None if await_input([&*self], deadline)? => {}
                None => return Ok(None),
            }
        }
    }

    /// The next whole line, if it has come.
    fn take_line<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        let malformed = |why: &str| {
            Error::new(ErrorKind::Protocol, format!("its answer is malformed: {}", Escaped(why)))
        };
        loop {
            if let Some(at) = self.input[self.searched..].iter().position(|&byte| byte == b'\n') {
                let end = std::mem::take(&mut self.searched) + at;
                let parsed = serde_json::from_slice(self.input.drain(..=end).as_slice());
                return parsed.map(Some).map_err(|error| malformed(&error.to_string()));
            }
            self.searched = self.input.len();
            if self.searched > MAX_LINE_LEN {
                return Err(malformed("it is too long"));
            }
            let mut bytes = [0; 16 << 10];
            match rustix::io::read(&self.socket, &mut bytes) {
                Ok(len @ 1..) => self.input.extend_from_slice(&bytes[..len]),
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                _ => return Err(Error::new(ErrorKind::Closed, "the node has ended")),
            }
        }
    }
}

/// Returns false once the deadline has passed.
fn await_input<'a>(
    streams: impl IntoIterator<Item = &'a Stream>,
    deadline: Instant,
) -> Result<bool, Error> {
    let left = deadline.saturating_duration_since(Instant::now());
    let sockets = streams.into_iter().map(|stream| PollFd::new(&stream.socket, PollFlags::IN));
    let timeout = Timespec::try_from(left).ok();
    match poll(&mut sockets.collect::<Vec<_>>(), timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(!left.is_zero()),
        Err(error) => Err(Error::os("wait on a local socket", error)),
    }
}
