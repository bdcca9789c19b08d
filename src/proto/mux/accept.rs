//! What the peer starts: admitting its channels, and answering its calls.

use bytes::Bytes;
use verbline_transport::{rarely, unusually};

use super::channel::{Channel, Outgoing, Purpose};
use super::{Key, Ledger, Mux, Notice, REQUEST_WINDOWS, Violation};
use crate::proto::topic;
use crate::wire::channel::{Alias, ChannelId, Opening, Role, Signal, Status, Timeout};
use crate::wire::name::Name;
use crate::{Metadata, SendError};

/// A connection is not blamed for the worker's unsent replies while its own take less than this.
const MODEST_REPLY_BYTES: usize = 4 << 20;
const MODEST_CHANNELS: usize = 64;
const SLOT_TAKEN: Violation = "a channel opened in a slot that is not free";

impl Mux {
    /// Takes a call that came in one frame. Unless it is refused, the method's name is lent and
    /// must be [given back](Self::after_request).
    #[inline(always)]
    pub fn accept_call(
        &mut self,
        id: ChannelId,
        alias: Alias,
        len: usize,
        timeout: Timeout,
        ledger: &mut Ledger,
    ) -> Result<Option<(Key, Name)>, Violation> {
        if !self.table.is_open_to_peer(id) {
            return unusually(Err(SLOT_TAKEN));
        }
        let admitted = self.refusal(ledger).is_none();
        let entry = self.peer_aliases.get_mut(alias).filter(|entry| admitted && entry.served);
        let method = match entry.and_then(|entry| entry.name.take()) {
            Some(method) => method,
            None => match self.examine_call(id, alias, ledger)? {
                Some(method) => method,
                None => return Ok(None),
            },
        };
        ledger.accepted += 1;
        Ok(Some((self.insert(id, len, Channel::new(Purpose::Call, timeout)), method)))
    }

    /// For a method's first call, and one that may have to be refused.
    #[cold]
    fn examine_call(
        &mut self,
        id: ChannelId,
        alias: Alias,
        ledger: &mut Ledger,
    ) -> Result<Option<Name>, Violation> {
        let refusal = self.refusal(ledger);
        let entry = self.peer_aliases.get_mut(alias).ok_or("an undefined alias")?;
        let method = entry.name.take().ok_or("an undefined alias")?;
        entry.served = entry.served || ledger.serves(&method, Purpose::Call);
        if let Some(status) = refusal.or((!entry.served).then_some(Status::UnknownMethod)) {
            entry.name = Some(method.clone());
            self.refuse_opening(id, status, Some(&method), ledger);
            return Ok(None);
        }
        Ok(Some(method))
    }

    /// A call that was not answered at once needs its deadline.
    #[inline(always)]
    pub fn after_request(&mut self, key: Key, alias: Alias, method: Name) {
        self.give_back(alias, method);
        if self.table.find(key).is_some() {
            self.unstamped.push(key.id());
        }
    }

    #[inline(always)]
    pub fn give_back(&mut self, alias: Alias, name: Name) {
        if let Some(entry) = self.peer_aliases.get_mut(alias) {
            entry.name = Some(name);
        }
    }

    /// Why the peer may open no channel now.
    #[inline(always)]
    fn refusal(&self, ledger: &Ledger) -> Option<Status> {
        let crowded = ledger.accepted >= ledger.unreserved && !self.may_use_reserve(ledger);
        let overloaded = crowded || self.holds_too_much(ledger);
        if rarely(self.closing) {
            Some(Status::Closing)
        } else {
            rarely(overloaded).then_some(Status::Overloaded)
        }
    }

    /// The last of a worker's places are kept for connections that have few.
    #[cold]
    fn may_use_reserve(&self, ledger: &Ledger) -> bool {
        ledger.accepted < ledger.max_accepted && self.table.len() < MODEST_CHANNELS
    }

    /// Whether the peer's requests, or the replies that it has not taken, leave room for no more.
    #[inline(always)]
    pub(super) fn holds_too_much(&self, ledger: &Ledger) -> bool {
        // A peer that keeps to its window never has this much unanswered.
        self.requests[usize::from(false)][0] > 2 * REQUEST_WINDOWS[0]
            || (self.reply_bytes > MODEST_REPLY_BYTES && ledger.reply_bytes > ledger.budget)
    }

    #[cold]
    fn refuse_opening(
        &mut self,
        id: ChannelId,
        status: Status,
        method: Option<&Name>,
        ledger: &mut Ledger,
    ) {
        let channel = Channel { uncounted: true, ..Channel::new(Purpose::Call, Timeout::NONE) };
        let key = self.table.insert(id, channel);
        self.refuse(key, status, method.map_or("", |name| name), ledger);
    }

    /// Ends a channel of the peer's that no handler has seen, and says no more about it.
    pub fn refuse(&mut self, key: Key, status: Status, method: &str, ledger: &mut Ledger) {
        let last_words = match status {
            Status::UnknownMethod => failure(status, method),
            _ => Outgoing::Signal(Signal::End(status)),
        };
        self.end_untold(key, last_words, ledger);
    }

    /// Ends a subscription of the peer's that asks too much. What its policy still holds is lost.
    pub fn shed(&mut self, key: Key, reason: &str, ledger: &mut Ledger) {
        self.end_untold(key, failure(Status::Overloaded, reason), ledger);
    }

    fn end_untold(&mut self, key: Key, last_words: Outgoing, ledger: &mut Ledger) {
        let Some(channel) = self.table.find(key).filter(|channel| !channel.deaf) else { return };
        channel.known = false;
        channel.pipe().outlet.push(last_words);
        self.deafen(key.id(), ledger);
    }

    pub(super) fn on_open(
        &mut self,
        id: ChannelId,
        opening: Opening,
        ledger: &mut Ledger,
    ) -> Result<(), Violation> {
        if opening == Opening::LongMessage {
            return self.accept_long_message(id);
        }
        if !self.table.is_open_to_peer(id) {
            return Err(SLOT_TAKEN);
        }
        let purpose = Purpose::of(&opening);
        let (method, refusal) = match &opening {
            Opening::Call { method, .. } | Opening::Stream { method, .. } => {
                (Some(method), (!ledger.serves(method, purpose)).then_some(Status::UnknownMethod))
            }
            // Each new channel would bring a new window.
            Opening::Messages if self.messages.is_some() || self.messages_paused => {
                (None, Some(Status::Overloaded))
            }
            Opening::Subscription { pattern, .. } if topic::pattern(pattern).is_err() => {
                return Err("a malformed pattern");
            }
            Opening::Messages | Opening::Subscription { .. } | Opening::LongMessage => (None, None),
        };
        // A clean close delivers the one-way messages that cross it.
        let applies = |status: &Status| (purpose, *status) != (Purpose::Messages, Status::Closing);
        if let Some(status) = self.refusal(ledger).filter(applies).or(refusal) {
            self.refuse_opening(id, status, method, ledger);
            return Ok(());
        }
        ledger.accepted += 1;
        let mut channel = Channel { known: false, ..Channel::new(purpose, Timeout::NONE) };
        let inlet = &mut channel.pipe().inlet;
        let mut notice = None;
        match opening {
            Opening::Call { method, timeout } | Opening::Stream { method, timeout } => {
                inlet.heading = Some((method, Metadata::new()));
                channel.timeout = timeout;
                self.unstamped.push(id);
            }
            Opening::Messages => self.messages = Some(id),
            Opening::LongMessage => {}
            Opening::Subscription { pattern, lag, group } => {
                channel.known = true;
                notice = Some(Notice::Subscribe { pattern, lag: lag.into(), group });
            }
        }
        let key = self.table.insert(id, channel);
        ledger.notices.extend(notice.map(|notice| (key, notice)));
        Ok(())
    }

    fn accept_long_message(&mut self, id: ChannelId) -> Result<(), Violation> {
        let spare = !id.is_ours() && id.slot() == ChannelId::SPARE.slot();
        if !(spare || self.table.is_open_to_peer(id)) || self.long_message.replace(id).is_some() {
            return Err(SLOT_TAKEN);
        }
        let channel = Channel::new(Purpose::LongMessage, Timeout::NONE);
        let mut channel = Channel { known: false, uncounted: true, ..channel };
        channel.pipe();
        self.table.insert(id, channel);
        Ok(())
    }

    #[inline]
    fn unanswered(&mut self, key: Key) -> Option<&mut Channel> {
        self.table.find(key).filter(|channel| channel.known && !key.id().is_ours())
    }

    /// Whether a reply may be written straight into a packet. [Commit](Self::commit_reply) it
    /// afterwards.
    #[inline(always)]
    pub fn prepare_reply(&mut self, key: Key) -> bool {
        self.ready.is_empty() && self.unanswered(key).is_some()
    }

    #[inline(always)]
    pub fn commit_reply(&mut self, id: ChannelId, ledger: &mut Ledger) {
        self.traffic.messages_sent += 1;
        self.remove(id, ledger);
    }

    /// Queues a reply. One that is too large fails its call.
    pub fn reply(
        &mut self,
        key: Key,
        len: usize,
        bytes: impl FnOnce() -> Bytes,
        ledger: &mut Ledger,
    ) -> Result<(), SendError> {
        let fits = self.check_len(len);
        let channel = self.unanswered(key).ok_or(SendError::Closed)?;
        channel.known = false;
        let outlet = &mut channel.pipe().outlet;
        if fits.is_ok() {
            outlet.push(Outgoing::Parcel(Role::Reply, bytes()));
            outlet.reply_len = len;
            self.reply_bytes += len;
            ledger.reply_bytes += len;
        } else {
            outlet.push(Outgoing::Signal(Signal::End(Status::TooLarge)));
        }
        self.deafen(key.id(), ledger);
        fits
    }

    /// Fails a call or a stream of the peer's, after what has been written to it.
    pub fn reject(&mut self, key: Key, reason: &str, ledger: &mut Ledger) -> Result<(), SendError> {
        let channel = self.unanswered(key).filter(|channel| !channel.deaf);
        let channel = channel.ok_or(SendError::Closed)?;
        channel.known = channel.purpose != Purpose::Call;
        let outlet = &mut channel.pipe().outlet;
        if matches!(outlet.queue.back(), Some(Outgoing::Signal(Signal::End(_)))) {
            outlet.queue.pop_back();
        }
        outlet.finished = true;
        outlet.push(failure(Status::Failed, reason));
        self.deafen(key.id(), ledger);
        Ok(())
    }
}

pub(super) const MAX_REASON_LEN: usize = 4 << 10;

fn failure(status: Status, text: &str) -> Outgoing {
    let text = &text[..text.floor_char_boundary(MAX_REASON_LEN)];
    Outgoing::Parcel(Role::Failure(status), Bytes::copy_from_slice(text.as_bytes()))
}
