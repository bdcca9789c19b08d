//! What all the channels of a worker share: its methods, its limits and its news.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use super::landing::Landings;
use super::{Key, Purpose};
use crate::proto::lag::Entry;
use crate::proto::reassembly::ReassemblyBudget;
use crate::wire::channel::{ChannelId, GroupCode, Timeout};
use crate::wire::name::Name;
use crate::{Error, Lag, Metadata};

/// What the worker must act on or tell the program, in order.
#[derive(Debug)]
pub(crate) enum Notice {
    Request {
        purpose: Purpose,
        method: Name,
        metadata: Metadata,
        body: Bytes,
        timeout: Timeout,
    },
    Reply(Bytes),
    Item(Purpose, Bytes),
    Entry(Entry),
    Finished,
    /// A stream has room, or an answer to its sync.
    Writable,
    /// The connection has room for another channel.
    Vacancy,
    /// Some of the connection's batches have ended.
    BatchesEnded,
    Subscribe {
        pattern: Name,
        lag: Lag,
        group: Option<GroupCode>,
    },
    Confirmed {
        epoch: u64,
        position: u64,
    },
    Mark {
        topic: Name,
        sequence: u64,
    },
    Lagging,
    CaughtUp,
    /// A long parcel's turn has come.
    Admitted,
    Ended(Purpose, Option<Error>),
}

pub(crate) struct Ledger {
    pub notices: VecDeque<(Key, Notice)>,
    pub landings: Landings,
    pub methods: BTreeMap<Name, Purpose>,
    /// The program itself refuses the methods that it lacks.
    pub takes_any_method: bool,
    /// A stream that both sides have finished stays until it is released or rejected.
    pub holds_streams: bool,
    /// The channels that peers have open, and how many they may.
    pub(super) accepted: usize,
    pub(super) max_accepted: usize,
    /// How many of those any connection can take. One alone can always have all that it may open.
    pub(super) unreserved: usize,
    /// Replies that wait to leave, and how much of that is too much.
    pub(super) reply_bytes: usize,
    pub(super) budget: usize,
    /// For the peers' channels, then ours. Requests that wait for our own calls to be answered
    /// must not keep those answers out.
    budgets: [ReassemblyBudget<Key>; 2],
    /// Each changes whenever those that wait for that budget come nearer to their turns.
    turnover: [u64; 2],
}

impl Ledger {
    pub fn new(max_accepted: usize, budget: usize) -> Self {
        Self {
            notices: VecDeque::new(),
            landings: Landings::default(),
            methods: BTreeMap::new(),
            takes_any_method: false,
            holds_streams: false,
            accepted: 0,
            max_accepted,
            unreserved: max_accepted - max_accepted.saturating_sub(ChannelId::MAX_OPEN) / 4,
            reply_bytes: 0,
            budget,
            budgets: [(); 2].map(|()| ReassemblyBudget::new(budget)),
            turnover: [0; 2],
        }
    }

    pub(super) fn serves(&self, method: &str, purpose: Purpose) -> bool {
        self.takes_any_method || self.methods.get(method) == Some(&purpose)
    }

    pub(super) fn tell(&mut self, key: Key, notice: Notice) {
        self.notices.push_back((key, notice));
    }

    /// Returns whether the parcel may come at once.
    pub(super) fn claim(&mut self, key: Key, len: usize) -> bool {
        self.budgets[usize::from(key.id().is_ours())].claim(key, len)
    }

    pub(super) fn turnover(&mut self, id: ChannelId) -> &mut u64 {
        &mut self.turnover[usize::from(id.is_ours())]
    }

    pub(super) fn release(&mut self, key: Key, len: usize) {
        *self.turnover(key.id()) += 1;
        let budget = &mut self.budgets[usize::from(key.id().is_ours())];
        budget.release(key, len);
        while let Some(next) = budget.admit_next() {
            self.notices.push_back((next, Notice::Admitted));
        }
    }

    pub fn bytes_held(&self) -> usize {
        self.reply_bytes + self.budgets.iter().map(|each| self.budget - each.free()).sum::<usize>()
    }
}
