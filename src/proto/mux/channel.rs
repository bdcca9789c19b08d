//! The state of one channel. A call whose request and reply each cross at once has no [`Pipe`].

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::landing::Landing;
use crate::Metadata;
use crate::proto::lag::{ENTRY_COST, LagQueue};
use crate::wire::channel::{EAGER_LEN, Role, Signal, Timeout};
use crate::wire::name::Name;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Call,
    Stream,
    Messages,
    Subscription,
    LongMessage,
}

impl Purpose {
    /// Whether such a parcel counts as a message. A connection counts its long plain ones itself.
    pub(super) fn counts(self, role: &Role) -> bool {
        match role {
            Role::Request => self == Self::Call,
            Role::Reply | Role::Item | Role::Publication { .. } => true,
            Role::Metadata | Role::Failure(_) | Role::LongMessage => false,
        }
    }
}

pub(super) struct Channel {
    pub purpose: Purpose,
    /// The peer knows of it.
    pub announced: bool,
    /// The whole request has left, so a handler may have run.
    pub sent: bool,
    /// The program knows of it, and has not been told of its end.
    pub known: bool,
    /// Nothing that arrives is wanted any more.
    pub deaf: bool,
    /// It was turned away at its opening, or cannot be, so it takes the place of no peer's call.
    pub uncounted: bool,
    /// The length of a call's request, which counts against a window until the end.
    pub request_len: u32,
    pub timeout: Timeout,
    /// Set once the clock has been read, which is after the request has left.
    pub deadline: Option<Instant>,
    pub pipe: Option<Box<Pipe>>,
}

impl Channel {
    #[inline]
    pub fn new(purpose: Purpose, timeout: Timeout) -> Self {
        Self {
            purpose,
            announced: true,
            sent: true,
            known: true,
            deaf: false,
            uncounted: false,
            request_len: 0,
            timeout,
            deadline: None,
            pipe: None,
        }
    }

    #[inline(always)]
    pub fn pipe(&mut self) -> &mut Pipe {
        #[cold]
        #[inline(never)]
        fn new() -> Box<Pipe> {
            Box::default()
        }
        self.pipe.get_or_insert_with(new)
    }

    /// The time that a request leaving now has left.
    pub fn remaining(&self, now: Instant) -> Timeout {
        self.deadline.map_or(self.timeout, |end| Timeout::new(end.saturating_duration_since(now)))
    }
}

#[derive(Default)]
pub(super) struct Pipe {
    pub outlet: Outlet,
    pub inlet: Inlet,
    /// Something that it waited for has come since the last check.
    pub advanced: bool,
    pub stalled_for: Duration,
}

pub(super) enum Outgoing {
    Signal(Signal),
    Parcel(Role, Bytes),
}

impl Outgoing {
    /// The length of an entry that needs credit.
    pub fn item_len(&self) -> Option<usize> {
        match self {
            Self::Parcel(Role::Item | Role::Publication { .. }, bytes) => Some(bytes.len()),
            Self::Signal(Signal::Gap { .. }) => Some(0),
            _ => None,
        }
    }
}

/// A parcel that has begun.
pub(super) struct Sending {
    pub role: Role,
    pub rest: Bytes,
    pub awaits_leave: bool,
    /// It is going in slices.
    pub pulled: bool,
    /// How much of `rest` is in slices that have not been answered.
    pub offered: usize,
}

/// The sending half.
#[derive(Default)]
pub(super) struct Outlet {
    pub queue: VecDeque<Outgoing>,
    /// What the items in the queue cost.
    pub queued: usize,
    pub sending: Option<Sending>,
    /// The cost of what has been sent and not credited.
    pub uncredited: usize,
    pub awaits_turn: bool,
    /// The program was refused, and waits to hear of room.
    pub refused: bool,
    pub finished: bool,
    /// Once all is sent, the peer owes the end at once.
    pub awaits_end: bool,
    pub reply_len: usize,
    pub synced: u64,
    pub feed: Option<Box<Feed>>,
}

impl Outlet {
    pub fn push(&mut self, outgoing: Outgoing) {
        self.queued += outgoing.item_len().map_or(0, |len| len + ENTRY_COST);
        self.queue.push_back(outgoing);
    }

    pub fn pop(&mut self) -> Option<Outgoing> {
        let outgoing = self.queue.pop_front()?;
        self.queued -= outgoing.item_len().map_or(0, |len| len + ENTRY_COST);
        Some(outgoing)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
            && self.sending.is_none()
            && self.feed.as_ref().is_none_or(|feed| feed.queue.is_empty())
    }
}

/// The publisher's side of a subscription.
pub(super) struct Feed {
    pub queue: LagQueue,
    /// The latest unsent mark of each multicast topic.
    pub marks: BTreeMap<Name, u64>,
    pub lagging: bool,
}

/// A parcel in the making.
pub(super) struct Receiving {
    pub role: Role,
    pub len: usize,
    pub missing: usize,
    /// `None` while it waits for its turn, and once it is not wanted.
    pub bytes: Option<Store>,
    /// What it takes of the window.
    pub cost: usize,
    /// Where its next slice begins, while the peer may send any.
    pub next_slice: Option<usize>,
    /// A slice could not be READ, so the rest comes in chunks.
    pub declined: bool,
    /// How much of what is missing is in slices that have not been answered.
    pub offered: usize,
}

/// Where a parcel's bytes go.
pub(super) enum Store {
    Heap(Vec<u8>),
    Landing(Landing),
}

impl Store {
    pub fn landing(&self) -> Option<&Landing> {
        if let Self::Landing(landing) = self { Some(landing) } else { None }
    }
}

/// The receiving half.
#[derive(Default)]
pub(super) struct Inlet {
    pub receiving: Option<Receiving>,
    /// The cost of what has begun to arrive and not been credited.
    pub uncredited: usize,
    /// What it holds of a budget for long parcels.
    pub claim: Option<usize>,
    /// That budget's turnover at the last check.
    pub turnover_seen: u64,
    pub owes_leave: bool,
    pub owes_alive: bool,
    pub owes_sync: Option<u64>,
    pub paused: bool,
    pub finished: bool,
    /// The method and metadata, until the request has come.
    pub heading: Option<(Name, Metadata)>,
}

impl Inlet {
    pub fn awaits_budget(&self) -> bool {
        self.claim.is_some() && self.receiving.as_ref().is_some_and(|parcel| parcel.bytes.is_none())
    }

    /// The credit to return, once that is worth a frame.
    #[inline]
    pub fn credit_due(&self, window: usize) -> Option<usize> {
        let consumed = self.uncredited - self.receiving.as_ref().map_or(0, |parcel| parcel.cost);
        (consumed >= window / 2 && !self.paused).then_some(consumed)
    }
}

/// What an item takes of a window. One that needs leave takes it all, so that a channel never
/// holds more than one claim on a budget.
#[inline]
pub(super) fn cost(len: usize, window: usize) -> usize {
    if len > EAGER_LEN { window.max(len + ENTRY_COST) } else { len + ENTRY_COST }
}
