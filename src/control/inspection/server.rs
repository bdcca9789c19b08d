//! The thread that serves a node's socket.
//!
//! It is not the control thread, so that no client, and no long answer, can delay a heartbeat.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, Shutdown, SocketAddrUnix, SocketFlags};
use verbline_transport::Signal;

use super::journal::Journal;
use super::visitor::Visitor;
use crate::NodeId;
use crate::control::Commons;
use crate::control::mail::{Inbox, Request};
use crate::inspect::directory::own_name;
use crate::inspect::protocol::{new_socket, own_peer};

const MAX_VISITORS: usize = 32;
/// Half, so that watchers cannot keep snapshots out.
const MAX_WATCHERS: usize = MAX_VISITORS / 2;
const BACKLOG: i32 = 128;
const RETRY_ACCEPT_AFTER: Duration = Duration::from_millis(100);

/// Closes the socket and joins its thread when dropped.
pub(crate) struct Server {
    thread: Option<JoinHandle<()>>,
    host: Arc<Host>,
}

/// What serving a visitor takes.
pub(super) struct Host {
    pub node: NodeId,
    pub control: Arc<Inbox<Request>>,
    pub journal: Arc<Journal>,
    pub signal: Arc<Signal>,
    pub waker: Waker,
    stop: AtomicBool,
}

struct Raiser(Arc<Signal>);

impl Wake for Raiser {
    fn wake(self: Arc<Self>) {
        self.0.raise();
    }
}

impl Server {
    pub fn start(commons: &Commons, node: NodeId) -> io::Result<Self> {
        let name = own_name(node)?;
        let listener = new_socket()?;
        net::bind(&listener, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        net::listen(&listener, BACKLOG)?;
        let signal = Arc::new(Signal::new()?);
        let host = Arc::new(Host {
            node,
            control: Arc::clone(&commons.requests),
            journal: Arc::clone(&commons.journal),
            waker: Arc::new(Raiser(Arc::clone(&signal))).into(),
            signal,
            stop: AtomicBool::new(false),
        });
        let mut door = Door { listener, visitors: Vec::new(), shut_until: None };
        let thread = std::thread::Builder::new().name("verbline-inspect".into()).spawn({
            let host = Arc::clone(&host);
            move || door.run(&host)
        })?;
        Ok(Self { thread: Some(thread), host })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.host.stop.store(true, Ordering::Release);
        self.host.signal.raise();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct Door {
    listener: OwnedFd,
    visitors: Vec<Visitor>,
    /// After an accept has failed, as for want of descriptors.
    shut_until: Option<Instant>,
}

impl Door {
    fn run(&mut self, host: &Host) {
        loop {
            host.signal.clear();
            // Read first, so that watchers still get the node's last events.
            let stop = host.stop.load(Ordering::Acquire);
            self.serve(host);
            if stop {
                break;
            }
            self.admit(host);
            self.sleep(host);
        }
        // Closing would not do if a forked child had a copy.
        let _ = net::shutdown(&self.listener, Shutdown::Both);
    }

    fn watchers(&self) -> usize {
        self.visitors.iter().filter(|visitor| visitor.is_watching()).count()
    }

    fn serve(&mut self, host: &Host) {
        let mut watchers = self.watchers();
        self.visitors.retain_mut(|visitor| {
            watchers -= usize::from(visitor.is_watching());
            let stays = visitor.advance(host, watchers < MAX_WATCHERS);
            watchers += usize::from(stays && visitor.is_watching());
            stays
        });
        if watchers == 0 {
            host.journal.rest();
        }
    }

    /// Takes one at most, so that a flood of them cannot hold up those that are in.
    fn admit(&mut self, host: &Host) {
        self.shut_until.take_if(|until| *until <= Instant::now());
        if self.shut_until.is_some() {
            return;
        }
        match net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            Ok(socket) if own_peer(&socket).is_none() => {}
            Ok(socket) if self.visitors.len() >= MAX_VISITORS => {
                let mut visitor = Visitor::new(socket);
                visitor.refuse(format!("it has its limit of {MAX_VISITORS} clients; try again"));
                visitor.advance(host, false);
            }
            Ok(socket) => self.visitors.push(Visitor::new(socket)),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
            Err(_) => self.shut_until = Some(Instant::now() + RETRY_ACCEPT_AFTER),
        }
    }

    fn sleep(&self, host: &Host) {
        let listener = self.shut_until.is_none().then(|| self.listener.as_fd());
        let own = [host.signal.as_fd()].into_iter().chain(listener);
        let own = own.map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
        let mut all: Vec<_> = own.chain(self.visitors.iter().map(Visitor::interest)).collect();
        let deadline = self.visitors.iter().filter_map(Visitor::deadline).chain(self.shut_until);
        let left = deadline.min().map(|at| at.saturating_duration_since(Instant::now()));
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        // It can fail for want of memory, or under a lowered limit on descriptors.
        if poll(&mut all, timeout.as_ref()).is_err_and(|error| error != Errno::INTR) {
            std::thread::sleep(RETRY_ACCEPT_AFTER);
        }
    }
}
