//! What every program has been promised and told, checked as it happens and again at the end.
//!
//! Both kinds of program report here, so the rules are written once.

mod calls;
mod clock;
mod flows;
mod streams;
mod topics;
mod transfers;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;
use verbline::{ConnectionInfo, Error, ErrorKind};

pub use self::calls::{CallNumber, Method, Request};
use self::clock::Clock;
pub use self::flows::FlowNumber;
pub use self::streams::{Side, StreamNumber};
pub use self::topics::{MULTICAST, PublisherNumber, ReaderNumber, TOPICS, Wish};
use crate::tally::Tally;

/// An address, and whichever host has it now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site(pub usize);

impl Site {
    pub fn address(self) -> SocketAddr {
        ([127, 0, 0, 1], 7000 + self.0 as u16).into()
    }
}

/// One worker or reactor of a site.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub site: Site,
    pub worker: usize,
}

impl Place {
    pub fn of_peer(info: &ConnectionInfo) -> Self {
        let site = Site(info.peer_name.as_ref().unwrap().parse().unwrap());
        Self { site, worker: info.peer_worker }
    }
}

/// Who began something, and with whom.
#[derive(Clone, Copy, Debug)]
pub struct Pair {
    pub from: Site,
    pub to: Site,
}

#[derive(Default)]
pub struct Ledger {
    pub rng: Rng,
    pub tally: Tally,
    pub clock: Clock,
    /// Every place that can be dialled.
    pub places: Vec<Place>,
    /// The only sites that faults strike. Between two others, nothing may fail.
    pub victims: BTreeSet<Site>,
    /// Those that may have lost what their device had acknowledged.
    pub forgetful: BTreeSet<Site>,
    /// Those whose drains last until their deadline, so that work may time out behind a close.
    pub slow_to_drain: BTreeSet<Site>,
    /// Programs begin nothing more, and finish what they have begun.
    pub winding_down: bool,
    pub narrates: bool,
    calls: Vec<calls::Call>,
    flows: Vec<flows::Flow>,
    streams: Vec<streams::Stream>,
    topics: topics::Topics,
    transfers: BTreeMap<CallNumber, transfers::Transfer>,
}

impl Ledger {
    pub fn narrate(&self, what: fmt::Arguments<'_>) {
        if self.narrates {
            println!("{:>14?} {:.400}", self.clock.now(), what.to_string());
        }
    }

    pub fn is_sheltered(&self, Pair { from, to }: Pair) -> bool {
        !self.victims.contains(&from) && !self.victims.contains(&to)
    }

    /// Checks that `error` is one that can befall this pair.
    pub fn judge(&mut self, what: &str, pair: Pair, error: &Error) {
        use ErrorKind::{Cancelled, Closed, Evicted, Exhausted, Full, Overloaded, Protocol};
        use ErrorKind::{Refused, Remote, Stalled, TimedOut, Unavailable, UnknownMethod};
        /// What programs, limits and a host without XRC can cause.
        const ORDINARY: [ErrorKind; 11] = [
            Cancelled,
            Closed,
            Evicted,
            Exhausted,
            Full,
            Overloaded,
            Refused,
            Remote,
            TimedOut,
            Unavailable,
            UnknownMethod,
        ];
        let kind = error.kind();
        self.narrate(format_args!("{what} of {pair:?} failed as {kind:?}: {error}"));
        let ordinary = ORDINARY.contains(&kind)
            || (kind == Stalled && what == "flush" && self.slow_to_drain.contains(&pair.from));
        let impossible = kind == Protocol || (!ordinary && self.is_sheltered(pair));
        assert!(!impossible, "{what} of {pair:?} failed for no fault: {error:?}");
        self.tally.count(format_args!("{what} failed: {kind:?}"));
    }

    /// Something that has yet to end or to catch up.
    pub fn unfinished(&self) -> Option<String> {
        self.unfinished_call().or_else(|| self.reader_behind())
    }

    /// The checks that must wait until nothing more can arrive.
    pub fn audit(&mut self) {
        self.audit_calls();
        self.audit_flows();
        self.audit_streams();
        self.audit_notices();
    }
}

/// The ledger, shared with a `Node`'s tasks and handlers.
#[derive(Clone)]
pub struct Book(Arc<Mutex<Ledger>>);

impl Book {
    pub fn new(ledger: Ledger) -> Self {
        Self(Arc::new(Mutex::new(ledger)))
    }

    /// A node contains its handlers' panics, so it is the poisoning that fails the run.
    pub fn lock(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().expect("a check has failed in a handler or a task")
    }
}
