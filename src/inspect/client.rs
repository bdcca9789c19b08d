//! Asking a process's nodes.

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, SendFlags, SocketAddrUnix};
use serde::de::{DeserializeOwned, IgnoredAny};

use super::directory::{Identity, names};
use super::protocol::{Answer, Request, VERSION, Wish, line, new_socket, own_peer};
use super::{Event, Process, Snapshot};
use crate::wire::control::Escaped;
use crate::{Error, ErrorKind};

const PATIENCE: Duration = Duration::from_secs(5);
const LOOK_FOR_DEATH_AFTER: Duration = Duration::from_secs(1);
/// Room for a node with some hundreds of thousands of connections.
const MAX_LINE_LEN: usize = 512 << 20;

/// Asks each node of a process for its queues, connections and metrics. It blocks for half a
/// second if a worker is not being polled, and for 5 s at most.
///
/// # Errors
///
/// [`Unavailable`](ErrorKind::Unavailable) if the process is not among the [`processes`](super::processes),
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
                        if let Some(line) = outcome? {
                            return parse(&line).map(Some);
                        }
                    }
                }
            }
            if self.nodes.is_empty() || is_dead {
                return Err(Error::new(ErrorKind::Closed, "the process's nodes have ended"));
            }
            // A forked child may keep a dead parent's end open. What it said last is read first.
            is_dead = Identity::of(self.pid).is_none();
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

/// Sends a request to all of a process's nodes, and then takes their answers.
fn ask(pid: u32, request: Wish) -> Result<(Process, Vec<(Stream, Answer)>), Error> {
    let failed = |kind, why: &str| Error::new(kind, format!("cannot inspect process {pid}: {why}"));
    let silent = || failed(ErrorKind::TimedOut, "it does not answer; is it stopped?");
    let target = Identity::of(pid);
    let target = target.ok_or_else(|| failed(ErrorKind::Unavailable, "it is not running"))?;
    if !target.is_ours() {
        let why = format!("only its own user may; run as user {}", target.uid);
        return Err(failed(ErrorKind::Unavailable, &why));
    }
    let (mut streams, mut is_full) = (Vec::new(), false);
    for name in target.sockets(&names()?) {
        let socket = new_socket().map_err(|error| Error::os("open a local socket", error))?;
        let address = SocketAddrUnix::new_abstract_name(name.as_bytes());
        match address.and_then(|address| net::connect(&socket, &address)) {
            Ok(()) if own_peer(&socket) == Some(pid) => {
                // A node that has gone, or has turned us away, says so when it is read.
                let request = line(&Request { version: VERSION, request });
                let _ = net::send(&socket, &request, SendFlags::NOSIGNAL);
                streams.push(Stream { socket, input: Vec::new(), searched: 0 });
            }
            outcome => is_full |= outcome == Err(Errno::AGAIN),
        }
    }
    let (mut answers, deadline) = (Vec::new(), Instant::now() + PATIENCE);
    for mut stream in streams {
        match stream.take_answer(deadline) {
            Ok(Some(answer)) => answers.push((stream, answer)),
            Ok(None) => return Err(silent()),
            Err(error) if error.kind() == ErrorKind::Closed => {}
            Err(error) => return Err(failed(error.kind(), &error.to_string())),
        }
    }
    match answers.is_empty() {
        false => Ok((target.process, answers)),
        true if is_full => Err(silent()),
        true => Err(failed(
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
            match self.take_line()?.map(|line| read_answer(&line)).transpose()? {
                Some(Answer { error: Some(why), .. }) => {
                    return Err(Error::new(ErrorKind::Refused, Escaped(&why)));
                }
                Some(answer) => return Ok(Some(answer)),
                None if await_input([&*self], deadline)? => {}
                None => return Ok(None),
            }
        }
    }

    /// The next whole line, if it has come.
    fn take_line(&mut self) -> Result<Option<Vec<u8>>, Error> {
        loop {
            if let Some(at) = self.input[self.searched..].iter().position(|&byte| byte == b'\n') {
                let rest = self.input.split_off(std::mem::take(&mut self.searched) + at + 1);
                return Ok(Some(std::mem::replace(&mut self.input, rest)));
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

/// The version comes first, since the rest of another version's answer may have any shape.
fn read_answer(line: &[u8]) -> Result<Answer, Error> {
    match parse::<Answer<IgnoredAny>>(line)?.version {
        VERSION => parse(line),
        other => {
            let why = format!("it answers in version {other}, not {VERSION}; upgrade the older");
            Err(Error::new(ErrorKind::Refused, why))
        }
    }
}

fn parse<T: DeserializeOwned>(line: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(line).map_err(|error| malformed(&error.to_string()))
}

fn malformed(why: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("its answer is malformed: {}", Escaped(why)))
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
