//! Frames on open channels. Whole replies, items and publications are only checked here, and lent
//! to the program by the caller; all else becomes a notice.

use bytes::Bytes;

use super::accept::MAX_REASON_LEN;
use super::channel::{Channel, Outgoing, Purpose, Receiving, cost};
use super::{Key, Ledger, Mux, Notice, Violation};
use crate::Metadata;
use crate::proto::lag::Entry;
use crate::wire::channel::{Alias, ChannelId, EAGER_LEN, Role, Signal, Status, Timeout};
use crate::wire::name::Name;

const MISPLACED: Violation = "a frame that does not belong on its channel";
/// A transfer must advance by this much between checks, or a trickle could hold its claim for ever.
const LEAST_ADVANCE: usize = 4096;

impl Mux {
    /// The peer goes on sending on its own channel until it hears that we have ended it.
    #[inline(always)]
    fn arriving(&mut self, id: ChannelId) -> Result<Option<&mut Channel>, Violation> {
        match self.table.get_mut(id) {
            Some(channel) if channel.announced => Ok(Some(channel)),
            None if !id.is_ours() => Ok(None),
            _ => Err("a frame on a channel that is not open"),
        }
    }

    pub fn define_alias(&mut self, alias: Alias, name: &[u8]) -> Result<(), Violation> {
        self.peer_aliases.define(alias, name)
    }

    /// It must be [given back](Self::give_back).
    #[inline(always)]
    pub fn lend_name(&mut self, alias: Alias) -> Result<Name, Violation> {
        let entry = self.peer_aliases.get_mut(alias);
        entry.and_then(|entry| entry.name.take()).ok_or("an undefined alias")
    }

    /// Ends a call. Returns its key if the program still waits for it.
    #[inline(always)]
    pub fn on_reply(
        &mut self,
        id: ChannelId,
        ledger: &mut Ledger,
    ) -> Result<Option<Key>, Violation> {
        let channel =
            self.arriving(id)?.filter(|each| each.purpose == Purpose::Call && id.is_ours());
        let known = channel.ok_or(MISPLACED)?.known;
        let key = self.table.key(id);
        self.remove(id, ledger);
        Ok(known.then_some(key))
    }

    /// Counts an item, or with `published` a publication or a gap, against its window. Returns its
    /// channel if the program wants it.
    #[inline(always)]
    pub fn on_item(
        &mut self,
        id: ChannelId,
        len: usize,
        published: bool,
    ) -> Result<Option<(Key, Purpose)>, Violation> {
        let window = self.limits.window;
        let Some(channel) = self.arriving(id)? else { return Ok(None) };
        let (purpose, deaf) = (channel.purpose, channel.deaf);
        let belongs = match purpose {
            Purpose::Subscription => published && id.is_ours(),
            Purpose::Stream => !published && channel.known,
            Purpose::Messages => !published && !id.is_ours(),
            Purpose::Call => false,
        };
        let inlet = &mut channel.pipe().inlet;
        if !deaf && (!belongs || inlet.finished || inlet.receiving.is_some()) {
            return Err(MISPLACED);
        }
        if !deaf && inlet.uncredited >= window {
            return Err("an item beyond its channel's window");
        }
        inlet.uncredited = inlet.uncredited.saturating_add(cost(len, window));
        if inlet.uncredited >= window / 2 {
            self.make_ready(id);
        }
        Ok((!deaf).then(|| (self.table.key(id), purpose)))
    }

    pub fn on_signal(
        &mut self,
        id: ChannelId,
        bytes: &[u8],
        ledger: &mut Ledger,
    ) -> Result<(), Violation> {
        let signal = match postcard::from_bytes(bytes).map_err(|_| "a malformed signal")? {
            Signal::Open(opening) => return self.on_open(id, opening, ledger),
            signal => signal,
        };
        let (key, ours, peer_window) = (self.table.key(id), id.is_ours(), self.limits.peer_window);
        let Some(channel) = self.arriving(id)? else { return Ok(()) };
        let (purpose, deaf) = (channel.purpose, channel.deaf);
        let subscribed = ours && purpose == Purpose::Subscription;
        match signal {
            Signal::Begin { role, len } => return self.on_begin(id, role, len as usize, ledger),
            Signal::End(status) if ours => self.on_end(id, status, &[], ledger),
            Signal::Cancel if !ours => self.on_cancel(id, ledger),
            Signal::Proceed => {
                let pipe = channel.pipe();
                if let Some(sending) = &mut pipe.outlet.sending {
                    pipe.advanced |= std::mem::take(&mut sending.awaits_leave);
                }
            }
            Signal::Credit(bytes) => {
                let pipe = channel.pipe();
                pipe.outlet.uncredited = pipe.outlet.uncredited.saturating_sub(bytes as usize);
                pipe.advanced |= pipe.outlet.uncredited < peer_window;
            }
            Signal::Gap { topic, missing } => {
                if self.on_item(id, 0, true)?.is_some() {
                    ledger.tell(key, Notice::Entry(Entry::Gap { topic, missing }));
                }
            }
            _ if deaf => {}
            Signal::Finish if purpose == Purpose::Stream && channel.known => {
                let pipe = channel.pipe();
                if std::mem::replace(&mut pipe.inlet.finished, true) {
                    return Err(MISPLACED);
                }
                if pipe.outlet.finished && !ours {
                    pipe.outlet.push(Outgoing::Signal(Signal::End(Status::Done)));
                }
                ledger.tell(key, Notice::Finished);
            }
            Signal::Sync(number) => channel.pipe().inlet.owes_sync = Some(number),
            Signal::Synced(number) if purpose == Purpose::Messages && ours => {
                channel.pipe().outlet.synced = number;
                ledger.tell(key, Notice::Writable);
            }
            Signal::Confirmed { epoch, position } if subscribed && !channel.sent => {
                (channel.sent, channel.timeout, channel.deadline) = (true, Timeout::NONE, None);
                ledger.tell(key, Notice::Confirmed { epoch, position });
            }
            Signal::Mark { topic, sequence } if subscribed => {
                ledger.tell(key, Notice::Mark { topic, sequence });
            }
            _ => return Err(MISPLACED),
        }
        self.make_ready(id);
        Ok(())
    }

    fn on_begin(
        &mut self,
        id: ChannelId,
        role: Role,
        len: usize,
        ledger: &mut Ledger,
    ) -> Result<(), Violation> {
        let (key, limits) = (self.table.key(id), self.limits);
        let limit = match role {
            Role::Metadata => Metadata::MAX_LEN,
            Role::Failure(_) => MAX_REASON_LEN,
            _ => limits.longest,
        };
        if len > limit {
            return Err("a message that is too long");
        }
        let is_item = matches!(role, Role::Item | Role::Publication { .. });
        if is_item {
            self.on_item(id, len, role != Role::Item)?;
        }
        let Some(channel) = self.table.get_mut(id) else { return Ok(()) };
        let (purpose, deaf) = (channel.purpose, channel.deaf);
        let inlet = &mut channel.pipe().inlet;
        let belongs = match role {
            Role::Metadata | Role::Request if deaf => !id.is_ours(),
            Role::Metadata => inlet.heading.is_some(),
            Role::Request => inlet.heading.is_some() && (purpose == Purpose::Call || len == 0),
            Role::Reply => id.is_ours() && purpose == Purpose::Call,
            Role::Failure(_) => id.is_ours(),
            Role::Item | Role::Publication { .. } => true,
        };
        if !belongs || (!deaf && inlet.receiving.is_some()) {
            return Err(MISPLACED);
        }
        let cost = if is_item && !deaf { cost(len, limits.window) } else { 0 };
        inlet.receiving = Some(Receiving { role, len, bytes: None, missing: len, cost });
        if len == 0 {
            self.on_parcel(id, ledger);
        } else if deaf {
            inlet.owes_leave = len > EAGER_LEN;
            self.make_ready(id);
        } else if len > EAGER_LEN {
            if inlet.claim.is_some() {
                return Err(MISPLACED);
            }
            inlet.claim = Some(len);
            if ledger.claim(key, len) {
                self.on_admitted(key);
            }
        } else {
            inlet.receiving.iter_mut().for_each(Receiving::allocate);
            // The peer begins another only if it has given up on the one before.
            let given_up = self.assembling.replace(id).filter(|&other| other != id);
            if let Some(channel) = given_up.and_then(|other| self.table.get_mut(other)) {
                channel.pipe().inlet.receiving.iter_mut().for_each(|parcel| parcel.bytes = None);
            }
        }
        Ok(())
    }

    pub fn on_admitted(&mut self, key: Key) {
        let Some(channel) = self.table.find(key).filter(|channel| !channel.deaf) else { return };
        let inlet = &mut channel.pipe().inlet;
        inlet.receiving.iter_mut().for_each(Receiving::allocate);
        inlet.owes_leave = true;
        self.make_ready(key.id());
    }

    pub fn on_chunk(
        &mut self,
        id: ChannelId,
        chunk: &[u8],
        ledger: &mut Ledger,
    ) -> Result<(), Violation> {
        let Some(channel) = self.arriving(id)? else { return Ok(()) };
        let deaf = channel.deaf;
        let pipe = channel.pipe();
        let parcel = pipe.inlet.receiving.as_mut().filter(|parcel| deaf || parcel.bytes.is_some());
        let parcel = parcel.ok_or("a chunk that was not expected")?;
        let missing = parcel.missing.checked_sub(chunk.len()).ok_or("a chunk that is too long")?;
        pipe.advanced |= missing / LEAST_ADVANCE != parcel.missing / LEAST_ADVANCE || missing == 0;
        parcel.missing = missing;
        parcel.bytes.iter_mut().for_each(|bytes| bytes.extend_from_slice(chunk));
        if missing == 0 {
            self.on_parcel(id, ledger);
        }
        Ok(())
    }

    fn on_parcel(&mut self, id: ChannelId, ledger: &mut Ledger) {
        self.assembling.take_if(|assembling| *assembling == id);
        let key = self.table.key(id);
        let Some(channel) = self.table.get_mut(id) else { return };
        let (purpose, timeout, deaf) = (channel.purpose, channel.timeout, channel.deaf);
        let inlet = &mut channel.pipe().inlet;
        let Some(Receiving { role, bytes, .. }) = inlet.receiving.take() else { return };
        let bytes = bytes.unwrap_or_default();
        let notice = match role {
            Role::Failure(status) => return self.on_end(id, status, &bytes, ledger),
            Role::Reply => {
                if channel.known {
                    ledger.tell(key, Notice::Reply(bytes.into()));
                }
                return self.remove(id, ledger);
            }
            _ if deaf => return,
            Role::Metadata => {
                return inlet.heading.iter_mut().next().map_or((), |it| it.1 = Metadata(bytes));
            }
            Role::Request => {
                let Some((method, metadata)) = inlet.heading.take() else { return };
                (channel.known, channel.request_len) = (true, bytes.len() as u32);
                self.requests_like(id, bytes.len()).into_iter().for_each(|all| *all += bytes.len());
                Notice::Request { purpose, method, metadata, body: bytes.into(), timeout }
            }
            Role::Item => Notice::Item(purpose, bytes.into()),
            Role::Publication { topic, sequence } => {
                Notice::Entry(Entry::Publication { topic, sequence, payload: Bytes::from(bytes) })
            }
        };
        ledger.tell(key, notice);
        self.make_ready(id);
    }
}

impl Receiving {
    fn allocate(&mut self) {
        self.bytes = Some(Vec::with_capacity(self.len));
    }
}
