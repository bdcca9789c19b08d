//! What handles ask of a reactor.
//!
//! The queue has no bound of its own. Each command is covered by one on what it stands for: the
//! calls of a peer, the requests in hand, a stream's single reminder, the publications in transit.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Bytes;
use crossbeam_queue::SegQueue;
use verbline_transport::Signal;

use super::call::CallSlot;
use super::feed::Feed;
use super::peer::Route;
use super::pipe::Pipe;
use super::publisher::TopicIndex;
use super::regions::RegionWork;
use super::watched::Watched;
use crate::wire::name::Name;
use crate::worker::Interrupt;
use crate::{CallId, ConnectionId, DatagramAddress, Error, Metadata, Transport};

/// Names a route or a job to its reactor. Later ones are greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64);

/// Where a reactor leaves one result.
pub(super) type Answer<T> = Arc<Watched<Option<Result<T, Error>>>>;

/// Something that needs a connection, and waits for one if need be.
pub(super) struct Job {
    pub ticket: Ticket,
    pub route: Arc<Route>,
    pub timeout: Option<Duration>,
    /// It outlasts dials that fail.
    pub patient: bool,
    pub work: Work,
}

pub(super) enum Work {
    Connect(Answer<()>),
    Call { method: Name, body: Bytes, metadata: Metadata, slot: Arc<CallSlot> },
    Stream { method: Name, metadata: Metadata, pipe: Arc<Pipe> },
    Messages(Arc<Pipe>),
    Subscribe(Arc<Feed>),
    Region(Box<RegionWork>),
}

impl Work {
    pub fn fail(self, error: Error) {
        match self {
            Self::Connect(answer) => answer.update(|answer| *answer = Some(Err(error))),
            Self::Call { slot, .. } => slot.complete(Err(error)),
            Self::Stream { pipe, .. } | Self::Messages(pipe) => pipe.end(Err(error)),
            Self::Subscribe(feed) => feed.end(error),
            Self::Region(work) => work.fail(error),
        }
    }
}

pub(super) enum Command {
    Start(Job),
    Cancel(Arc<CallSlot>),
    Answer(CallId, Result<Bytes, String>),
    /// Its handle has changed something.
    Attend(Arc<Pipe>),
    AttendFeed(Arc<Feed>),
    ResumeMessages(ConnectionId),
    Disconnect(Ticket),
    AddTopic(Name, Option<DatagramAddress>),
    Publish(TopicIndex, Bytes),
    /// It is answered with the group and the room in its datagrams.
    Join(Transport, IpAddr, Answer<(DatagramAddress, usize)>),
    Stop(Instant),
}

impl Command {
    fn refuse(self) {
        match self {
            Self::Start(job) => job.work.fail(Error::shut_down()),
            Self::Join(.., answer) => answer.update(|it| *it = Some(Err(Error::shut_down()))),
            _ => {}
        }
    }
}

pub(super) struct Commands {
    queue: SegQueue<Command>,
    asleep: AtomicBool,
    /// Like `asleep`, for a reactor that is a task.
    suspended: AtomicBool,
    task: OnceLock<Waker>,
    closed: AtomicBool,
    signal: Arc<Signal>,
    tickets: AtomicU64,
}

impl Commands {
    pub fn new(signal: Arc<Signal>) -> Self {
        let (queue, asleep, suspended, task, closed, tickets) = Default::default();
        Self { queue, asleep, suspended, task, closed, signal, tickets }
    }

    pub fn ticket(&self) -> Ticket {
        Ticket(self.tickets.fetch_add(1, Ordering::Relaxed))
    }

    /// For a command that someone waits for. Call it with no lock held: if the reactor has ended,
    /// it fails whatever is in the queue.
    pub fn request(&self, command: Command) {
        self.enqueue(command);
        if self.is_closed() {
            self.close();
        }
    }

    /// For a command that nobody waits for. It may be called under any lock.
    pub fn push(&self, command: Command) {
        if !self.is_closed() {
            self.enqueue(command);
        }
    }

    fn enqueue(&self, command: Command) {
        self.queue.push(command);
        // Either the reactor sees the command, or this sees that it sleeps or has ended.
        fence(Ordering::SeqCst);
        self.rouse();
    }

    fn rouse(&self) {
        if self.asleep.load(Ordering::Relaxed) && self.asleep.swap(false, Ordering::Relaxed) {
            self.signal.raise();
        }
        // Unlike the program's wakers, tokio's only queues its task, so a lock may be held.
        if self.suspended.load(Ordering::Relaxed) && self.suspended.swap(false, Ordering::Acquire) {
            self.task.get().into_iter().for_each(Waker::wake_by_ref);
        }
    }

    /// Has the next command wake the reactor's task, which is always the same one.
    #[cfg(feature = "tokio")]
    pub fn suspend_task(&self, task: &Waker) {
        self.task.get_or_init(|| task.clone());
        self.suspended.store(true, Ordering::Release);
        fence(Ordering::SeqCst);
        if self.is_pending() {
            self.rouse();
        }
    }

    #[cfg(feature = "tokio")]
    pub fn resume_task(&self) {
        self.suspended.store(false, Ordering::Relaxed);
    }

    pub fn pop(&self) -> Option<Command> {
        let command = self.queue.pop()?;
        // Whoever closed the queue may have taken commands that this one depends on.
        if self.is_closed() {
            command.refuse();
            return None;
        }
        Some(command)
    }

    /// A reactor that finds it so was given up on as stuck, and ends.
    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }

    /// Fails whoever waits for a command, now or later.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.rouse();
        while let Some(command) = self.queue.pop() {
            command.refuse();
        }
    }
}

impl Interrupt for Commands {
    #[inline]
    fn is_pending(&self) -> bool {
        !self.queue.is_empty() || self.is_closed()
    }

    fn doze(&self, sleep: impl FnOnce()) {
        self.asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        if !self.is_pending() {
            sleep();
        }
        self.asleep.store(false, Ordering::Relaxed);
    }
}
