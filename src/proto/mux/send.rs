//! Turning the channels' queues into frames.

use std::time::Instant;

use bytes::{Buf, Bytes};

use super::channel::{Outgoing, Sending, Store, cost};
use super::{Exposed, Ledger, Mux, Notice, Piece, Unread};
use crate::wire::channel::{Alias, ChannelId, EAGER_LEN, NamedHead, Opening, Role, Signal, Status};
use crate::wire::name::Name;
use crate::wire::packet::FrameKind;
use crate::{Error, SendError};

/// A chunk begins a new packet rather than make do with less room than this.
const LEAST_CHUNK_LEN: usize = 128;

/// Where frames and READs go.
pub(crate) trait Sink {
    /// The longest body that any frame can have.
    fn longest(&self) -> usize;

    /// `None` if there is no room now.
    fn put(&mut self, kind: FrameKind, head: &[u8], body: &[u8]) -> Option<()>;

    /// Writes a chunk with as much of `bytes` as there is room for, if that is `least` or more.
    /// Returns how much.
    fn put_chunk(&mut self, head: &[u8], bytes: &[u8], least: usize) -> Option<usize>;

    /// Sees to it that a frame with a body this long can be put, or returns `None`.
    fn make_room(&mut self, len: usize) -> Option<()>;

    fn can_read(&self) -> bool;

    /// [`Mux::on_read`] must follow if it is posted.
    fn read(&mut self, piece: Piece) -> Result<(), Unread>;

    /// `None` if the peer cannot READ, or the bytes cannot be pinned.
    fn expose(&mut self, bytes: Bytes) -> Option<Exposed>;
}

/// What came of a channel's turn, if the sink had room.
#[derive(PartialEq, Eq)]
enum Turn {
    Used,
    Idle,
}

impl Mux {
    /// Writes frames until there are none or the sink is full.
    pub fn pump(&mut self, sink: &mut impl Sink, now: Instant, ledger: &mut Ledger) {
        while let Some(&id) = self.ready.front() {
            let Some(turn) = self.take_turn(id, sink, now, ledger) else { return };
            self.ready.pop_front();
            if turn == Turn::Used && self.table.get(id).is_some() {
                self.ready.push_back(id);
            } else {
                self.table.set_listed(id, false);
            }
        }
    }

    fn take_turn(
        &mut self,
        id: ChannelId,
        sink: &mut impl Sink,
        now: Instant,
        ledger: &mut Ledger,
    ) -> Option<Turn> {
        let (key, limits) = (self.table.key(id), self.limits);
        let Some(pipe) = self.table.get_mut(id).and_then(|channel| channel.pipe.as_mut()) else {
            return if id == ChannelId::SLICES {
                self.serve_slices(sink, ledger)
            } else {
                Some(Turn::Idle)
            };
        };
        let (inlet, outlet) = (&mut pipe.inlet, &mut pipe.outlet);
        if inlet.owes_leave {
            let pullable = inlet.receiving.as_mut().filter(|parcel| {
                let untouched = parcel.missing == parcel.len;
                untouched && matches!(parcel.bytes, Some(Store::Landing(_))) && sink.can_read()
            });
            put_signal(
                sink,
                id,
                if pullable.is_some() { &Signal::Pull } else { &Signal::Proceed },
            )?;
            pullable.into_iter().for_each(|parcel| parcel.next_slice = Some(0));
            inlet.owes_leave = false;
        } else if let Some(consumed) = inlet.credit_due(limits.window) {
            put_signal(sink, id, &Signal::Credit(consumed as u64))?;
            inlet.uncredited -= consumed;
            if let Some(len) = inlet.claim.take_if(|_| inlet.receiving.is_none()) {
                ledger.release(key, len);
            }
        } else if inlet.owes_alive {
            put_signal(sink, id, &Signal::Alive)?;
            inlet.owes_alive = false;
        } else if let Some(number) = inlet.owes_sync {
            put_signal(sink, id, &Signal::Synced(number))?;
            inlet.owes_sync = None;
        } else if let Some(sending) = &mut outlet.sending {
            if sending.awaits_leave || sending.pulled || sending.offered > 0 {
                return Some(Turn::Idle);
            }
            let least = sending.rest.len().min(LEAST_CHUNK_LEN);
            sending.rest.advance(sink.put_chunk(&id.head(), &sending.rest, least)?);
            if let Some(sent) = outlet.sending.take_if(|sending| sending.rest.is_empty()) {
                self.pass_turn(id);
                self.after_parcel(id, &sent.role, ledger);
            }
        } else {
            outlet.refill(key, limits.peer_window, ledger);
            return match outlet.queue.front() {
                None => Some(Turn::Idle),
                Some(next)
                    if next.item_len().is_some() && outlet.uncredited >= limits.peer_window =>
                {
                    Some(Turn::Idle)
                }
                Some(Outgoing::Signal(_)) => self.send_signal(id, sink, now, ledger),
                Some(Outgoing::Parcel(..)) => self.send_parcel(id, sink, ledger),
            };
        }
        Some(Turn::Used)
    }

    #[inline(never)]
    fn serve_slices(&mut self, sink: &mut impl Sink, ledger: &mut Ledger) -> Option<Turn> {
        self.read_slices(sink)?;
        self.answer_slices(sink, ledger)?;
        self.offer_slices(sink)?;
        self.slices_listed = false;
        Some(Turn::Idle)
    }

    fn send_signal(
        &mut self,
        id: ChannelId,
        sink: &mut impl Sink,
        now: Instant,
        ledger: &mut Ledger,
    ) -> Option<Turn> {
        let fits = self.table.get(id).map(|channel| self.check_len(channel.request_len as usize));
        let channel = self.table.get_mut(id)?;
        if let (false, Some(Err(too_large))) = (channel.announced, fits) {
            return self.give_up(id, too_large, ledger);
        }
        let remaining = channel.remaining(now);
        let queue = &mut channel.pipe.as_mut()?.outlet.queue;
        if let Some(Outgoing::Signal(Signal::Open(
            Opening::Call { timeout, .. } | Opening::Stream { timeout, .. },
        ))) = queue.front_mut()
        {
            *timeout = remaining;
        }
        match (queue.front()?, queue.get(1)) {
            (
                Outgoing::Signal(Signal::Open(Opening::Call { method, .. })),
                Some(Outgoing::Parcel(Role::Request, body)),
            ) if NamedHead::LEN + body.len() <= sink.longest() => {
                let alias = alias_of(method, &mut self.aliases, sink)?;
                sink.put(FrameKind::Call, &NamedHead::encode(id, alias, remaining.0), body)?;
                (channel.announced, channel.sent, channel.pipe) = (true, true, None);
                self.traffic.messages_sent += 1;
                return Some(Turn::Idle);
            }
            (Outgoing::Signal(signal), _) => put_signal(sink, id, signal)?,
            (Outgoing::Parcel(..), _) => return Some(Turn::Used),
        }
        channel.announced = true;
        if let Some(Outgoing::Signal(Signal::End(_))) = self.dequeue(id, ledger) {
            self.conclude(id, None, ledger);
        }
        Some(Turn::Used)
    }

    fn send_parcel(
        &mut self,
        id: ChannelId,
        sink: &mut impl Sink,
        ledger: &mut Ledger,
    ) -> Option<Turn> {
        let limit = self.limits.longest;
        let outlet = &mut self.table.get_mut(id)?.pipe.as_mut()?.outlet;
        let Some(Outgoing::Parcel(role, bytes)) = outlet.queue.front() else { return None };
        let len = bytes.len();
        let fits = |head_len: usize| head_len + len <= sink.longest();
        let mut chunked = false;
        match role {
            Role::Item if len > limit => {
                return self.give_up(id, SendError::TooLarge { len, limit }, ledger);
            }
            Role::Item if fits(id.head().len()) => sink.put(FrameKind::Item, &id.head(), bytes)?,
            Role::Reply if fits(id.head().len()) => {
                sink.put(FrameKind::Reply, &id.head(), bytes)?
            }
            Role::Publication { topic, sequence } if fits(NamedHead::LEN) => {
                let head =
                    NamedHead::encode(id, alias_of(topic, &mut self.aliases, sink)?, *sequence);
                sink.put(FrameKind::Publication, &head, bytes)?;
            }
            _ => {
                chunked = len > 0;
                if chunked && len <= EAGER_LEN && *self.chunking.get_or_insert(id) != id {
                    if !std::mem::replace(&mut outlet.awaits_turn, true) {
                        self.awaiting_turn.push_back(id);
                    }
                    return Some(Turn::Idle);
                }
                put_signal(sink, id, &Signal::Begin { role: role.clone(), len: len as u32 })?;
            }
        }
        let Some(Outgoing::Parcel(role, rest)) = self.dequeue(id, ledger) else { return None };
        if chunked {
            let sending =
                Sending { role, rest, awaits_leave: len > EAGER_LEN, pulled: false, offered: 0 };
            self.table.get_mut(id)?.pipe().outlet.sending = Some(sending);
        } else {
            self.after_parcel(id, &role, ledger);
        }
        Some(Turn::Used)
    }

    /// For what was accepted before the peer's limit was known.
    #[cold]
    fn give_up(&mut self, id: ChannelId, why: SendError, ledger: &mut Ledger) -> Option<Turn> {
        self.abort(id, Status::TooLarge, Some(Error::from(why)), ledger);
        Some(Turn::Used)
    }

    /// Takes what has just been written off its queue.
    fn dequeue(&mut self, id: ChannelId, ledger: &mut Ledger) -> Option<Outgoing> {
        let (key, limits) = (self.table.key(id), self.limits);
        let channel = self.table.get_mut(id)?;
        let outlet = &mut channel.pipe.as_mut()?.outlet;
        let outgoing = outlet.pop()?;
        match &outgoing {
            Outgoing::Parcel(role, _) => {
                self.traffic.messages_sent += u64::from(channel.purpose.counts(role));
            }
            Outgoing::Signal(Signal::Gap { missing, .. }) => {
                self.traffic.dropped_publications += missing;
            }
            Outgoing::Signal(_) => {}
        }
        if let Some(len) = outgoing.item_len() {
            outlet.uncredited += cost(len, limits.peer_window);
            channel.sent = true;
        }
        if outlet.queued <= limits.backlog / 2 && std::mem::take(&mut outlet.refused) {
            ledger.tell(key, Notice::Writable);
        }
        Some(outgoing)
    }

    fn after_parcel(&mut self, id: ChannelId, role: &Role, ledger: &mut Ledger) {
        match (role, self.table.get_mut(id)) {
            (Role::Request, Some(channel)) => channel.sent = true,
            (Role::Reply | Role::Failure(_), _) => self.conclude(id, None, ledger),
            _ => {}
        }
    }

    /// Lets the next channel send in chunks, if it was this one's turn.
    pub(super) fn pass_turn(&mut self, from: ChannelId) {
        if self.chunking != Some(from) {
            return;
        }
        self.chunking = self.awaiting_turn.pop_front();
        if let Some(next) = self.chunking
            && let Some(channel) = self.table.get_mut(next)
        {
            channel.pipe().outlet.awaits_turn = false;
            self.make_ready(next);
        }
    }
}

/// Defines the alias first if the peer lacks it.
fn alias_of(name: &Name, aliases: &mut super::Aliases, sink: &mut impl Sink) -> Option<Alias> {
    aliases.search(name).or_else(|| {
        let alias = aliases.next();
        sink.put(FrameKind::Alias, &alias.0.to_le_bytes(), name.as_bytes())?;
        aliases.define(name.clone());
        Some(alias)
    })
}

pub(super) fn put_signal(sink: &mut impl Sink, id: ChannelId, signal: &Signal) -> Option<()> {
    let mut buffer = [0; Signal::MAX_LEN];
    let bytes = postcard::to_slice(signal, &mut buffer).expect("names are short enough to fit");
    sink.put(FrameKind::Signal, &id.head(), bytes)
}
