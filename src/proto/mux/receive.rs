//! Frames on open channels. Whole replies, items and publications are only checked here, and lent
//! to the program by the caller; all else becomes a notice.

use verbline_transport::{unusually, usually};

use super::channel::{Channel, Outgoing, Purpose, cost};
use super::{Key, Ledger, Mux, Notice, Violation};
use crate::proto::lag::Entry;
use crate::wire::channel::{Alias, ChannelId, Signal, Status, Timeout};
use crate::wire::name::Name;

pub(super) const MISPLACED: Violation = "a frame that does not belong on its channel";

impl Mux {
    /// The peer goes on sending on its own channel until it hears that we have ended it.
    #[inline(always)]
    pub(super) fn arriving(&mut self, id: ChannelId) -> Result<Option<&mut Channel>, Violation> {
        match self.table.get_mut(id) {
            Some(channel) if channel.announced => Ok(Some(channel)),
            None if !id.is_ours() => unusually(Ok(None)),
            _ => unusually(Err("a frame on a channel that is not open")),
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
        let known = match self.arriving(id)? {
            Some(channel) if id.is_ours() && channel.purpose == Purpose::Call => channel.known,
            _ => return unusually(Err(MISPLACED)),
        };
        let key = self.table.key(id);
        self.remove(id, ledger);
        Ok(usually(known).then_some(key))
    }

    /// A subscription of ours that the program still wants. A publication on it can be delivered
    /// at once, and [counted](Self::on_item) afterwards.
    #[inline(always)]
    pub fn subscription(&self, id: ChannelId) -> Option<Key> {
        let wanted = |it: &Channel| it.purpose == Purpose::Subscription && it.sent && !it.deaf;
        (id.is_ours() && self.table.get(id).is_some_and(wanted)).then(|| self.table.key(id))
    }

    /// For a publication that has no [subscription](Self::subscription).
    #[inline(never)]
    pub fn discard_publication(&mut self, id: ChannelId, len: usize) -> Result<(), Violation> {
        self.on_item(id, len, true)?
            .map_or(Ok(()), |_| Err("a publication before its confirmation"))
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
            Purpose::Call | Purpose::LongMessage => false,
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
            Signal::Slice { remote, len } => return self.on_slice(id, remote, len as usize),
            Signal::Answer { taken } => return self.on_answer(taken),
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
            Signal::Pull => self.on_pull(key),
            Signal::Credit(bytes) => {
                let pipe = channel.pipe();
                pipe.outlet.uncredited = pipe.outlet.uncredited.saturating_sub(bytes as usize);
                pipe.advanced |= pipe.outlet.uncredited < peer_window;
            }
            Signal::Alive => channel.pipe().advanced = true,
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
                if pipe.outlet.finished && !ours && !ledger.holds_streams {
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
}
