//! The channels that share one connection: calls, streams, one-way messages and subscriptions.
//!
//! Each has a queue and a window of its own, so a slow consumer stalls only its own channel. Those
//! with something to send take turns, a frame each, so small messages pass long ones.

mod accept;
mod aliases;
mod assemble;
mod channel;
mod ending;
mod feed;
mod landing;
mod ledger;
mod offer;
mod open;
mod pull;
mod receive;
mod send;
mod survey;
mod table;
#[cfg(test)]
mod tests;
mod timers;

use std::collections::VecDeque;
use std::time::Instant;

use verbline_transport::rarely;

use self::aliases::{Aliases, PeerAliases};
pub(crate) use self::channel::Purpose;
pub(crate) use self::feed::Shortcut;
pub(crate) use self::landing::Landing;
pub(crate) use self::ledger::{Ledger, Notice};
pub(crate) use self::offer::Exposed;
use self::offer::Offers;
use self::pull::Pulls;
pub(crate) use self::pull::{PIECE_LEN, Piece, SliceNumber, Unread};
pub(crate) use self::send::Sink;
pub(crate) use self::table::Key;
use self::table::Table;
use crate::metrics::Traffic;
use crate::wire::channel::{Alias, ChannelId, EAGER_LEN};
use crate::wire::packet::Token;

/// How the peer broke the protocol.
pub(crate) type Violation = &'static str;

/// The number of channels is limit enough for requests up to this long.
const SHORT_REQUEST_LEN: usize = 1 << 10;
/// A call may start while the unanswered requests of its [class](request_class) take less than
/// this. They are counted apart so that long ones never keep shorter ones waiting.
const REQUEST_WINDOWS: [usize; 2] = [4 << 20, 64 << 20];

#[inline]
fn request_class(len: usize) -> Option<usize> {
    rarely(len > SHORT_REQUEST_LEN).then_some(usize::from(len > EAGER_LEN))
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub longest: usize,
    /// What each channel may have uncredited towards us, and towards the peer.
    pub window: usize,
    pub peer_window: usize,
    /// What may wait on each channel.
    pub backlog: usize,
}

pub(crate) struct Mux {
    pub limits: Limits,
    /// Its connection is closing or ending, so the peer may open nothing more.
    pub closing: bool,
    /// The channels' messages and gaps, and as bytes those of slices alone.
    pub traffic: Traffic,
    table: Table,
    /// The channels that may have a frame to send.
    ready: VecDeque<ChannelId>,
    /// Rises whenever a channel gets ready, uses up its window or ends. Aliases change only while
    /// one is ready. It starts above what a new [`Shortcut`] has.
    obstacles: u64,
    /// Parcels that need no leave cross one at a time, which bounds what a peer can make us hold.
    chunking: Option<ChannelId>,
    awaiting_turn: VecDeque<ChannelId>,
    assembling: Option<ChannelId>,
    /// Some parcel has advanced since the last check. They take turns, so that counts for all.
    parcels_advanced: bool,
    aliases: Aliases,
    last_method: Alias,
    peer_aliases: PeerAliases,
    /// The bytes of unanswered requests in each class: the peer's, then ours.
    requests: [[usize; 2]; 2],
    reply_bytes: usize,
    /// The program could not open a channel, and waits to hear of room.
    refused: bool,
    /// Channels whose timeout has yet to become a deadline.
    unstamped: Vec<ChannelId>,
    /// No deadline is before this.
    earliest: Option<Instant>,
    /// The peer's channel for one-way messages.
    messages: Option<ChannelId>,
    messages_paused: bool,
    /// The peer's channel for a long plain message.
    long_message: Option<ChannelId>,
    offers: Offers,
    pulls: Pulls,
    /// [`ChannelId::SLICES`] is among the ready.
    slices_listed: bool,
}

impl Mux {
    pub fn new(connection: Token, limits: Limits) -> Self {
        Self {
            limits,
            closing: false,
            traffic: Traffic::default(),
            table: Table::new(connection),
            ready: VecDeque::new(),
            obstacles: 1,
            chunking: None,
            awaiting_turn: VecDeque::new(),
            assembling: None,
            parcels_advanced: false,
            aliases: Aliases::default(),
            last_method: Alias::default(),
            peer_aliases: PeerAliases::default(),
            requests: Default::default(),
            reply_bytes: 0,
            refused: false,
            unstamped: Vec::new(),
            earliest: None,
            messages: None,
            messages_paused: false,
            long_message: None,
            offers: Offers::default(),
            pulls: Pulls::default(),
            slices_listed: false,
        }
    }

    #[inline]
    pub fn channels(&self) -> usize {
        self.table.len()
    }

    pub fn request_bytes(&self) -> usize {
        self.requests.iter().flatten().sum()
    }

    /// Whether frames wait for room on the connection.
    #[inline]
    pub fn has_output(&self) -> bool {
        !self.ready.is_empty()
    }

    #[inline]
    pub fn needs_serving(&self) -> bool {
        self.ready.len() | self.unstamped.len() != 0
    }

    /// Whether a close would cut off a call, or something that has been accepted for sending.
    pub fn holds_close(&self) -> bool {
        let busy = |channel: &channel::Channel| {
            channel.purpose == Purpose::Call
                || channel.pipe.as_ref().is_some_and(|pipe| !pipe.outlet.is_empty())
        };
        self.has_output() || self.has_slices() || self.table.iter().any(busy)
    }

    /// Whether a long parcel of the peer's is waiting or crossing. Its channel times it.
    pub fn receives_long(&self) -> bool {
        let mut pipes = self.table.iter().filter_map(|channel| channel.pipe.as_ref());
        pipes.any(|pipe| pipe.inlet.claim.is_some() && pipe.inlet.receiving.is_some())
    }

    /// Whether a close would end what this side cannot take up again: a stream, or a subscription
    /// of the peer's.
    pub fn has_irreplaceable_channels(&self) -> bool {
        self.table.ids().any(|id| match self.table.get(id).map(|channel| channel.purpose) {
            Some(Purpose::Subscription) => !id.is_ours(),
            purpose => purpose == Some(Purpose::Stream),
        })
    }

    /// Whether a call is in flight that will end by its own deadline.
    pub fn has_timed_call(&self) -> bool {
        self.table.iter().any(|each| each.purpose == Purpose::Call && each.deadline.is_some())
    }

    #[inline]
    fn make_ready(&mut self, id: ChannelId) {
        if self.table.set_listed(id, true) {
            self.ready.push_back(id);
            self.obstacles += 1;
        }
    }

    fn has_slices(&self) -> bool {
        !(self.offers.unanswered.is_empty() && self.pulls.is_empty())
    }

    /// Slices take their turns among the channels, so the short paths need not look for them.
    fn make_slices_ready(&mut self) {
        if !std::mem::replace(&mut self.slices_listed, true) {
            self.ready.push_back(ChannelId::SLICES);
            self.obstacles += 1;
        }
    }

    #[inline]
    fn requests_like(&mut self, id: ChannelId, len: usize) -> Option<&mut usize> {
        Some(&mut self.requests[usize::from(id.is_ours())][request_class(len)?])
    }
}
