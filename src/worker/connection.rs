//! A worker's connections, found by token.

use std::time::{Duration, Instant};

use verbline_transport::queue::Sweep;
use verbline_transport::{rarely, unusually, usually};

use super::accounts::Entry;
use super::link::Link;
use super::packet::OpenPacket;
use super::regions::Regions;
use crate::control::mail::{Request, Serial};
use crate::proto::backlog::Backlog;
use crate::proto::mux::{Limits, Mux};
use crate::proto::reassembly::Reassembly;
use crate::settings::Settings;
use crate::wire::control::Farewell;
use crate::wire::packet::Token;
use crate::{ConnectionInfo, Error};

pub(super) enum Phase {
    /// No packet has come from the peer yet.
    Connecting,
    Open,
    Ending(Box<Ending>),
}

pub(super) struct Ending {
    pub cause: Cause,
    /// When to stop waiting for the device, or for the cause to be explained.
    pub deadline: Instant,
    pub awaits: Awaits,
}

pub(super) enum Cause {
    /// Each side has seen the other's close.
    Closed,
    Failed(Error),
    /// The QP failed. That is usually the echo of something that the control plane can name.
    Unexplained {
        error: Error,
        patience: Instant,
    },
}

/// What must happen before a connection's resources can go.
#[derive(Clone, Copy)]
pub(super) enum Awaits {
    /// RC: its own QP's drain.
    Drain,
    /// UD and XRC: its sends' completions, and whatever had arrived for it.
    Sends(Sweep),
    Nothing,
}

/// How far our half of a clean close has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Closing {
    #[default]
    No,
    Queued,
    Written,
}

/// Which of the worker's lists a connection is on.
#[derive(Default)]
pub(super) struct Listed {
    pub due: bool,
    pub blocked: bool,
    pub watched: bool,
    pub timed: bool,
    pub deadlined: bool,
}

/// What the last idle check saw.
#[derive(Default)]
pub(super) struct Watch {
    pub packets_sent: u32,
    pub packets_received: u32,
    pub confirmed: u64,
    pub delivered: u64,
    pub packets_reassembled: usize,
    pub sending_stalled_for: Duration,
    pub waited_for_peer: Duration,
}

pub(super) struct Connection {
    pub token: Token,
    pub serial: Serial,
    pub phase: Phase,
    /// `None` until the control plane has set it up.
    pub link: Option<Link>,
    pub info: Option<Box<ConnectionInfo>>,
    /// Where we dialled, until the connection is open.
    pub dialling: Option<String>,
    /// Whether another transport is to be tried if no packet comes.
    pub has_fallback: bool,
    /// Whether the program has its id.
    pub known: bool,
    /// `None` until it is up.
    pub entry: Option<Entry>,
    pub listed: Listed,
    pub watch: Watch,

    pub max_message_len: usize,
    /// Messages taken from the program, and how many the peer's side has. A close counts as one.
    pub accepted: u64,
    pub confirmed: u64,
    /// How many of them the peer's program got, if the peer has said so.
    pub peer_delivered: Option<u64>,
    pub backlog: Backlog,
    /// The length of a message that was refused for want of room.
    pub refused_len: Option<usize>,
    /// The turn in which a message last left at once.
    pub last_prompt_turn: u64,
    pub closing: Closing,
    pub returning_credits: bool,
    /// Made for the first call, stream or subscription.
    pub mux: Option<Box<Mux>>,
    pub regions: Option<Box<Regions>>,
    /// The backlog and the channels take turns to go first.
    pub channels_first: bool,

    /// Messages given to the program.
    pub delivered: u64,
    pub reassembly: Reassembly,
    pub peer_closed: bool,
    /// Something was lost, so nothing after it may be delivered.
    pub deaf: bool,
}

impl Connection {
    pub fn is_ending(&self) -> bool {
        matches!(self.phase, Phase::Ending(_))
    }

    /// The news of a peer's leaving can overtake its first packets. The program that dialled
    /// still gets those, and so must hear that the connection was up.
    #[inline]
    pub fn awaits_first_packet(&self) -> bool {
        rarely(matches!(self.phase, Phase::Connecting)) || rarely(self.dialling.is_some())
    }

    #[inline]
    pub fn takes_messages(&self) -> bool {
        usually(self.closing == Closing::No) && !rarely(self.is_ending())
    }

    /// The packet being packed, if a message of `len` bytes may join it. While there is one, the
    /// backlog is empty and the connection takes messages.
    #[inline(always)]
    pub fn open_packet(&mut self, len: usize) -> Option<&mut OpenPacket> {
        let packet = self.link.as_mut()?.open.as_mut()?;
        (usually(len <= self.max_message_len) && usually(packet.fits(len))).then_some(packet)
    }

    /// Tells the peer why the connection ends, and how far its messages got.
    pub fn farewell(&self, reason: impl ToString) -> Request {
        Request::Disconnect { serial: self.serial, farewell: Farewell::new(reason, self.delivered) }
    }

    /// The longest message that the peer may begin now. `None` if it may begin none.
    #[inline]
    pub fn longest_expected(&self) -> Option<usize> {
        let expected = self.known && !self.peer_closed && self.reassembly.total_len().is_none();
        usually(expected).then_some(self.max_message_len)
    }

    /// Stops or resumes the granting of credits.
    pub fn hold(&mut self, held: bool) {
        if let Some(link) = &mut self.link {
            link.credits.paused = held;
        }
    }

    /// Its channels, which are set up at their first use.
    #[inline(always)]
    pub fn mux(&mut self, settings: &Settings) -> &mut Mux {
        if self.mux.is_none() {
            self.start_mux(settings);
        }
        self.mux.as_mut().expect("it has just been made")
    }

    #[cold]
    fn start_mux(&mut self, settings: &Settings) {
        let limits = Limits {
            longest: self.max_message_len,
            window: settings.stream_window,
            peer_window: self.link.as_ref().map_or(0, |link| link.peer_window),
            backlog: settings.send_backlog,
        };
        let mut mux = Mux::new(self.token, limits);
        mux.closing = !self.takes_messages();
        self.mux = Some(Box::new(mux));
    }

    pub fn has_channel_output(&self) -> bool {
        let gagged = self.link.as_ref().is_some_and(|link| link.credits.paused);
        self.mux.as_ref().is_some_and(|mux| mux.has_output())
            || self.regions.as_ref().is_some_and(|regions| regions.awaits_peer(gagged))
    }

    pub fn refuse_new_channels(&mut self) {
        self.mux.iter_mut().for_each(|mux| mux.closing = true);
    }

    /// Messages that the peer's side may not have.
    pub fn unconfirmed(&self) -> u64 {
        let messages = self.accepted - u64::from(self.closing != Closing::No);
        messages.saturating_sub(self.peer_delivered.unwrap_or(self.confirmed))
    }
}

#[derive(Default)]
pub(super) struct Connections {
    slots: Vec<Option<Connection>>,
    /// The next token of each empty slot.
    vacant: Vec<Token>,
}

impl Connections {
    pub fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    pub fn insert(
        &mut self,
        serial: Serial,
        max_message_len: usize,
        random: u64,
    ) -> &mut Connection {
        let token = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            Token::new(self.slots.len() - 1, random)
        });
        self.slots[token.slot()].insert(Connection {
            token,
            serial,
            phase: Phase::Connecting,
            link: None,
            info: None,
            dialling: None,
            has_fallback: false,
            known: false,
            entry: None,
            listed: Listed::default(),
            watch: Watch::default(),
            max_message_len,
            accepted: 0,
            confirmed: 0,
            peer_delivered: None,
            delivered: 0,
            backlog: Backlog::default(),
            refused_len: None,
            last_prompt_turn: u64::MAX,
            closing: Closing::No,
            returning_credits: false,
            mux: None,
            regions: None,
            channels_first: false,
            reassembly: Reassembly::default(),
            peer_closed: false,
            deaf: false,
        })
    }

    #[inline]
    pub fn get(&self, token: Token) -> Option<&Connection> {
        self.slots.get(token.slot())?.as_ref().filter(|connection| connection.token == token)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, token: Token) -> Option<&mut Connection> {
        match self.slots.get_mut(token.slot()) {
            Some(Some(connection)) if connection.token == token => Some(connection),
            _ => unusually(None),
        }
    }

    pub fn remove(&mut self, token: Token) -> Option<Connection> {
        self.get(token)?;
        self.vacant.push(token.successor());
        self.slots[token.slot()].take()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Connection> {
        self.slots.iter().flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.slots.iter_mut().flatten()
    }
}
