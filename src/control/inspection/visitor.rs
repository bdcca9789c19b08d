//! One client of a node's socket, from its request to the last byte of its answer.

use std::os::fd::OwnedFd;
use std::task::Poll;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, SendFlags, Shutdown};

use super::asking::Asked;
use super::journal::Cursor;
use super::server::Host;
use crate::inspect::protocol::{Answer, Request, VERSION, Wish, line};
use crate::inspect::{Event, NodeSnapshot};

const MAX_REQUEST_LEN: usize = 4096;
/// For the whole of a request, and again for the whole of its answer.
const PATIENCE: Duration = Duration::from_secs(5);
/// A watcher may be a pager.
const PATIENCE_WITH_WATCHERS: Duration = Duration::from_secs(600);
const EVENTS_PER_WRITE: usize = 64;

pub(super) struct Visitor {
    socket: OwnedFd,
    stage: Stage,
    output: Vec<u8>,
    written: usize,
    /// For the request, or for the output.
    deadline: Instant,
}

enum Stage {
    Asking(Vec<u8>),
    /// The control plane keeps this one's deadline.
    Waiting(Asked),
    Watching(Cursor),
    Answered,
}

/// Nothing more can be done for it.
struct Over;

impl Visitor {
    pub fn new(socket: OwnedFd) -> Self {
        let (stage, deadline) = (Stage::Asking(Vec::new()), Instant::now() + PATIENCE);
        Self { socket, stage, output: Vec::new(), written: 0, deadline }
    }

    pub fn is_watching(&self) -> bool {
        matches!(self.stage, Stage::Watching(_))
    }

    pub fn interest(&self) -> PollFd<'_> {
        let flags = match self.stage {
            Stage::Asking(_) => PollFlags::IN,
            _ if self.output.is_empty() => PollFlags::empty(),
            _ => PollFlags::OUT,
        };
        PollFd::new(&self.socket, flags)
    }

    pub fn deadline(&self) -> Option<Instant> {
        (matches!(self.stage, Stage::Asking(_)) || !self.output.is_empty()).then_some(self.deadline)
    }

    /// Does what can be done without waiting. Returns whether there is more to come.
    pub fn advance(&mut self, host: &Host, may_watch: bool) -> bool {
        self.try_advance(host, may_watch).is_ok()
            && self.deadline().is_none_or(|deadline| Instant::now() < deadline)
    }

    fn try_advance(&mut self, host: &Host, may_watch: bool) -> Result<(), Over> {
        self.read_request(host, may_watch)?;
        if let Stage::Waiting(asked) = &self.stage
            && let Poll::Ready(snapshot) = asked.poll(&host.waker)
        {
            self.answer(Stage::Answered, None, Some(&*snapshot.ok_or(Over)?));
        }
        while self.write()? {
            match &mut self.stage {
                Stage::Watching(cursor) => {
                    for event in (0..EVENTS_PER_WRITE).map_while(|_| host.journal.next(cursor)) {
                        self.output.extend(line(&Event { node: host.node.to_string(), ..event }));
                    }
                    self.deadline = Instant::now() + PATIENCE_WITH_WATCHERS;
                }
                Stage::Answered => return Err(Over),
                Stage::Asking(_) => return Ok(()),
                Stage::Waiting(_) => {}
            }
            if self.output.is_empty() {
                // Sending nothing fails if the other end has gone.
                return self.send(&[]).map(drop);
            }
        }
        Ok(())
    }

    fn read_request(&mut self, host: &Host, may_watch: bool) -> Result<(), Over> {
        let Stage::Asking(input) = &mut self.stage else { return Ok(()) };
        let mut bytes = [0; MAX_REQUEST_LEN];
        match rustix::io::read(&self.socket, &mut bytes[input.len()..]) {
            Ok(len @ 1..) => input.extend_from_slice(&bytes[..len]),
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => return Err(Over),
        }
        let end = input.iter().position(|&byte| byte == b'\n');
        match end.map(|end| serde_json::from_slice::<Request>(&input[..end])) {
            None if input.len() < MAX_REQUEST_LEN => {}
            None => self.refuse(format!("a request is one line of up to {MAX_REQUEST_LEN} bytes")),
            Some(Err(error)) => self.refuse(format!("the request is malformed: {error}")),
            Some(Ok(Request { version: VERSION, request })) => match request {
                Wish::Snapshot => self.stage = Stage::Waiting(Asked::new(&host.control, true)),
                Wish::Watch if may_watch => {
                    self.answer(Stage::Watching(host.journal.follow(&host.signal)), None, None);
                }
                Wish::Watch => self.refuse("it has its limit of watchers; stop one".into()),
                Wish::Unknown => self.refuse("it knows only `snapshot` and `watch`".into()),
            },
            Some(Ok(Request { version, .. })) => {
                self.refuse(format!(
                    "it speaks version {VERSION}, not {version}; upgrade the older"
                ));
            }
        }
        Ok(())
    }

    pub fn refuse(&mut self, why: String) {
        self.answer(Stage::Answered, Some(why), None);
    }

    fn answer(&mut self, next: Stage, error: Option<String>, snapshot: Option<&NodeSnapshot>) {
        self.output = line(&Answer { version: VERSION, error, snapshot });
        (self.stage, self.deadline) = (next, Instant::now() + PATIENCE);
    }

    /// Returns whether all the output has gone.
    fn write(&mut self) -> Result<bool, Over> {
        while self.written < self.output.len() {
            match self.send(&self.output[self.written..])? {
                0 => return Ok(false),
                len => self.written += len,
            }
        }
        self.output.clear();
        self.written = 0;
        Ok(true)
    }

    fn send(&self, bytes: &[u8]) -> Result<usize, Over> {
        match net::send(&self.socket, bytes, SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            outcome => outcome.map_err(|_| Over),
        }
    }
}

impl Drop for Visitor {
    fn drop(&mut self) {
        // Closing would not do if a forked child had a copy.
        let _ = net::shutdown(&self.socket, Shutdown::Both);
    }
}
