//! What the program starts: calls, streams and subscriptions, and the items on them.
//!
//! The frequent ones have a direct form in two steps. The first gives a frame's head if nothing
//! waits; the second keeps the books, after the frame has left.

use bytes::Bytes;
use verbline_transport::usually;

use super::channel::{Channel, Outgoing, Pipe, Purpose, cost};
use super::{Key, Ledger, Mux, REQUEST_WINDOWS, request_class};
use crate::wire::channel::{Alias, ChannelId, Opening, Role, Signal, Status, Timeout};
use crate::{Metadata, SendError};

impl Mux {
    #[inline(always)]
    fn next_channel(&self, request_len: usize) -> Option<ChannelId> {
        let ours = &self.requests[usize::from(true)];
        let fits = request_class(request_len).is_none_or(|at| ours[at] < REQUEST_WINDOWS[at]);
        self.table.next_id().filter(|_| fits)
    }

    #[inline(always)]
    pub fn prepare_call(&mut self, method: &str, len: usize) -> Option<(ChannelId, Alias)> {
        let id = self.next_channel(len).filter(|_| usually(self.ready.is_empty()))?;
        Some((id, self.aliases.find(method, &mut self.last_method)?))
    }

    /// Its timeout does not run until it is [started](Self::start_timeout).
    #[inline(always)]
    pub fn commit_call(&mut self, id: ChannelId, len: usize, timeout: Timeout) -> Key {
        self.traffic.messages_sent += 1;
        self.insert(id, len, Channel::new(Purpose::Call, timeout))
    }

    /// Its timeout starts at the next [`stamp`](Self::stamp).
    #[inline(always)]
    pub fn commit_timed_call(&mut self, id: ChannelId, len: usize, timeout: Timeout) -> Key {
        self.unstamped.push(id);
        self.commit_call(id, len, timeout)
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, id: ChannelId, request_len: usize, channel: Channel) -> Key {
        if let Some(bytes) = self.requests_like(id, request_len) {
            *bytes += request_len;
        }
        self.table.insert(id, Channel { request_len: request_len as u32, ..channel })
    }

    /// Refuses now what [`open`](Self::open) would, so that no request is copied in vain.
    pub fn admit(&mut self, request_len: usize) -> Result<ChannelId, SendError> {
        self.check_len(request_len)?;
        let id = self.next_channel(request_len);
        self.refused |= id.is_none();
        id.ok_or(SendError::Full)
    }

    pub fn check_len(&self, len: usize) -> Result<(), SendError> {
        let limit = self.limits.longest;
        if len > limit { Err(SendError::TooLarge { len, limit }) } else { Ok(()) }
    }

    pub fn open(
        &mut self,
        opening: Opening,
        timeout: Timeout,
        metadata: &Metadata,
        request: Bytes,
    ) -> Result<Key, SendError> {
        if metadata.0.len() > Metadata::MAX_LEN {
            return Err(SendError::MetadataTooLarge { len: metadata.0.len() });
        }
        let (id, len) = (self.admit(request.len())?, request.len());
        let purpose = Purpose::of(&opening);
        let mut channel =
            Channel { announced: false, sent: false, ..Channel::new(purpose, timeout) };
        let outlet = &mut channel.pipe().outlet;
        outlet.push(Outgoing::Signal(Signal::Open(opening)));
        if !metadata.is_empty() {
            outlet.push(Outgoing::Parcel(Role::Metadata, metadata.0.clone().into()));
        }
        if matches!(purpose, Purpose::Call | Purpose::Stream) {
            outlet.push(Outgoing::Parcel(Role::Request, request));
        }
        let key = self.insert(id, len, channel);
        self.unstamped.push(id);
        self.make_ready(id);
        Ok(key)
    }

    /// The pipe of a channel that the program may still write to.
    #[inline(always)]
    fn writable(&mut self, key: Key) -> Result<&mut Pipe, SendError> {
        let channel = self.table.find(key).filter(|channel| channel.known);
        let pipe = channel.and_then(|channel| channel.pipe.as_deref_mut());
        pipe.filter(|pipe| !pipe.outlet.finished).ok_or(SendError::Closed)
    }

    /// Whether an item or a publication may be written straight into a packet.
    #[inline(always)]
    pub fn prepare_item(&mut self, key: Key) -> bool {
        let (window, clear) = (self.limits.peer_window, self.ready.is_empty());
        let Ok(Pipe { outlet, .. }) = self.writable(key) else { return false };
        clear && outlet.is_empty() && outlet.uncredited < window
    }

    #[inline(always)]
    pub fn commit_item(&mut self, id: ChannelId, len: usize) {
        self.traffic.messages_sent += 1;
        if let Some(pipe) = self.table.get_mut(id).and_then(|channel| channel.pipe.as_mut()) {
            pipe.outlet.uncredited += cost(len, self.limits.peer_window);
            self.obstacles += u64::from(pipe.outlet.uncredited >= self.limits.peer_window);
        }
    }

    /// Queues an item. `bytes` is not called if it is refused.
    pub fn write(
        &mut self,
        key: Key,
        len: usize,
        bytes: impl FnOnce() -> Bytes,
    ) -> Result<(), SendError> {
        self.check_len(len)?;
        let backlog = self.limits.backlog;
        let outlet = &mut self.writable(key)?.outlet;
        if outlet.queued > 0 && outlet.queued >= backlog {
            outlet.refused = true;
            return Err(SendError::Full);
        }
        outlet.push(Outgoing::Parcel(Role::Item, bytes()));
        self.make_ready(key.id());
        Ok(())
    }

    /// Asks the peer to say `number` back once it has all that was written.
    pub fn sync(&mut self, key: Key, number: u64) {
        if let Ok(pipe) = self.writable(key) {
            pipe.outlet.push(Outgoing::Signal(Signal::Sync(number)));
            self.make_ready(key.id());
        }
    }

    pub fn await_end(&mut self, key: Key) {
        if let Some(pipe) = self.table.find(key).and_then(|channel| channel.pipe.as_mut()) {
            pipe.outlet.awaits_end = true;
        }
    }

    pub fn synced(&mut self, key: Key) -> u64 {
        self.writable(key).map_or(0, |pipe| pipe.outlet.synced)
    }

    /// Only a stream has halves to finish.
    pub fn finish(&mut self, key: Key, ledger: &Ledger) {
        let is_stream = self.table.find(key).is_some_and(|it| it.purpose == Purpose::Stream);
        let (true, Ok(pipe)) = (is_stream, self.writable(key)) else { return };
        pipe.outlet.finished = true;
        pipe.outlet.push(Outgoing::Signal(Signal::Finish));
        if pipe.inlet.finished && !key.id().is_ours() && !ledger.holds_streams {
            pipe.outlet.push(Outgoing::Signal(Signal::End(Status::Done)));
        }
        self.make_ready(key.id());
    }

    /// Finishes a stream and wants nothing more from it. What was written is still delivered.
    pub fn release(&mut self, key: Key, ledger: &mut Ledger) {
        self.finish(key, ledger);
        let Some(channel) = self.table.find(key).filter(|channel| !channel.deaf) else { return };
        let pipe = channel.pipe();
        if (!pipe.inlet.finished || ledger.holds_streams) && !key.id().is_ours() {
            pipe.outlet.push(Outgoing::Signal(Signal::End(Status::Done)));
        }
        self.deafen(key.id(), ledger);
    }

    pub fn pause(&mut self, key: Key, paused: bool) {
        if let Some(channel) = self.table.find(key).filter(|channel| !channel.deaf) {
            let inlet = &mut channel.pipe().inlet;
            inlet.owes_alive |= std::mem::replace(&mut inlet.paused, paused) && paused;
            self.make_ready(key.id());
        }
    }

    pub fn vouch(&mut self, key: Key) {
        if let Some(channel) = self.table.find(key).filter(|channel| !channel.deaf) {
            channel.pipe().inlet.owes_alive = true;
            self.make_ready(key.id());
        }
    }

    /// Sends a plain message on a channel of its own. The one before must have ended.
    pub fn send_long_message(&mut self, message: Bytes) {
        let id = self.table.next_id().unwrap_or(ChannelId::SPARE);
        let channel = Channel::new(Purpose::LongMessage, Timeout::NONE);
        let mut channel = Channel { announced: false, ..channel };
        let outlet = &mut channel.pipe().outlet;
        outlet.push(Outgoing::Signal(Signal::Open(Opening::LongMessage)));
        outlet.push(Outgoing::Parcel(Role::LongMessage, message));
        outlet.awaits_end = true;
        self.table.insert(id, channel);
        self.make_ready(id);
    }

    pub fn carries_messages(&self) -> bool {
        self.messages.is_some()
    }

    pub fn pause_messages(&mut self, paused: bool) {
        self.messages_paused = paused;
        if let Some(id) = self.messages {
            self.pause(self.table.key(id), paused);
        }
    }
}

impl Purpose {
    pub(super) fn of(opening: &Opening) -> Self {
        match opening {
            Opening::Call { .. } => Self::Call,
            Opening::Stream { .. } => Self::Stream,
            Opening::Messages => Self::Messages,
            Opening::LongMessage => Self::LongMessage,
            Opening::Subscription { .. } => Self::Subscription,
        }
    }
}
