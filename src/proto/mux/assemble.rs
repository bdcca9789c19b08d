//! Putting parcels together from their chunks.

use bytes::Bytes;

use super::accept::MAX_REASON_LEN;
use super::channel::{Outgoing, Purpose, Receiving, Store, cost};
use super::receive::MISPLACED;
use super::{Key, Ledger, Mux, Notice, Violation};
use crate::proto::lag::Entry;
use crate::wire::channel::{ChannelId, EAGER_LEN, LEAST_PULLED_LEN, Role, Signal, Status};
use crate::{Error, ErrorKind, Metadata};

/// A transfer must advance by this much between checks, or a trickle could hold its claim for ever.
const LEAST_ADVANCE: usize = 4096;

impl Mux {
    pub(super) fn on_begin(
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
            Role::LongMessage => !id.is_ours() && purpose == Purpose::LongMessage,
            Role::Item | Role::Publication { .. } => true,
        };
        if !belongs || inlet.receiving.as_ref().is_some_and(|parcel| !deaf || parcel.offered > 0) {
            return Err(MISPLACED);
        }
        // A stream that has been released is still told why it failed.
        let unwanted = deaf && !matches!(role, Role::Failure(_));
        let cost = if is_item && !deaf { cost(len, limits.window) } else { 0 };
        inlet.receiving = Some(Receiving::new(role, len, cost));
        if len == 0 {
            self.on_parcel(id, ledger);
        } else if unwanted {
            inlet.owes_leave = len > EAGER_LEN;
            self.make_ready(id);
        } else if len > EAGER_LEN {
            if inlet.claim.is_some() {
                return Err(MISPLACED);
            }
            inlet.claim = Some(len);
            if ledger.claim(key, len) {
                self.on_admitted(key, ledger);
            }
        } else {
            inlet.receiving.iter_mut().for_each(|parcel| parcel.allocate(ledger));
            // The peer begins another only if it has given up on the one before.
            let given_up = self.assembling.replace(id).filter(|&other| other != id);
            if let Some(channel) = given_up.and_then(|other| self.table.get_mut(other)) {
                channel.pipe().inlet.receiving.iter_mut().for_each(|parcel| parcel.bytes = None);
            }
        }
        Ok(())
    }

    pub fn on_admitted(&mut self, key: Key, ledger: &mut Ledger) {
        let Some(channel) = self.table.find(key).filter(|channel| !channel.deaf) else { return };
        let inlet = &mut channel.pipe().inlet;
        let Some(parcel) = &mut inlet.receiving else { return };
        parcel.allocate(ledger);
        if parcel.bytes.is_none() {
            let message =
                format!("cannot allocate {} bytes for a message; free some memory", parcel.len);
            let error = Error::new(ErrorKind::Exhausted, message);
            return self.abort(key.id(), Status::Overloaded, Some(error), ledger);
        }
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
        let parcel =
            parcel.filter(|parcel| parcel.offered == 0).ok_or("a chunk that was not expected")?;
        let missing = parcel.missing.checked_sub(chunk.len()).ok_or("a chunk that is too long")?;
        let advanced = missing / LEAST_ADVANCE != parcel.missing / LEAST_ADVANCE || missing == 0;
        if advanced {
            pipe.advanced = true;
            *ledger.turnover(id) += u64::from(pipe.inlet.claim.is_some());
        }
        match &mut parcel.bytes {
            Some(Store::Heap(bytes)) => bytes.extend_from_slice(chunk),
            Some(Store::Landing(landing)) => {
                let place = landing.lease(parcel.len - parcel.missing..parcel.len - missing);
                place.ok_or("a chunk where a slice is being read")?.copy_from_slice(chunk);
            }
            None => {}
        }
        (parcel.missing, parcel.next_slice) = (missing, None);
        self.parcels_advanced |= advanced;
        if missing == 0 {
            self.on_parcel(id, ledger);
        }
        Ok(())
    }

    fn on_parcel(&mut self, id: ChannelId, ledger: &mut Ledger) {
        self.assembling.take_if(|assembling| *assembling == id);
        let (key, overloaded) = (self.table.key(id), self.holds_too_much(ledger));
        let Some(channel) = self.table.get_mut(id) else { return };
        let (purpose, timeout, deaf) = (channel.purpose, channel.timeout, channel.deaf);
        let inlet = &mut channel.pipe().inlet;
        let Some(Receiving { role, bytes, len, .. }) = inlet.receiving.take() else { return };
        self.traffic.messages_received += u64::from(purpose.counts(&role));
        let bytes = match bytes {
            Some(Store::Heap(bytes)) => bytes.into(),
            Some(Store::Landing(landing)) => {
                landing.into_bytes(len).expect("no slice is unanswered, so no READ is under way")
            }
            None => Bytes::new(),
        };
        let notice = match role {
            Role::Failure(status) => return self.on_end(id, status, &bytes, ledger),
            Role::Reply => {
                if channel.known {
                    ledger.tell(key, Notice::Reply(bytes));
                }
                return self.remove(id, ledger);
            }
            _ if deaf => return,
            Role::Metadata => {
                return inlet
                    .heading
                    .iter_mut()
                    .next()
                    .map_or((), |it| it.1 = Metadata(bytes.into()));
            }
            // Checked again, since many openings may have come before any of their requests.
            Role::Request if overloaded => return self.refuse(key, Status::Overloaded, "", ledger),
            Role::Request => {
                let Some((method, metadata)) = inlet.heading.take() else { return };
                (channel.known, channel.request_len) = (true, bytes.len() as u32);
                self.requests_like(id, bytes.len()).into_iter().for_each(|all| *all += bytes.len());
                Notice::Request { purpose, method, metadata, body: bytes, timeout }
            }
            Role::Item => Notice::Item(purpose, bytes),
            Role::LongMessage => {
                channel.pipe().outlet.push(Outgoing::Signal(Signal::End(Status::Done)));
                ledger.tell(key, Notice::Item(purpose, bytes));
                return self.deafen(id, ledger);
            }
            Role::Publication { topic, sequence } => {
                Notice::Entry(Entry::Publication { topic, sequence, payload: bytes })
            }
        };
        ledger.tell(key, notice);
        self.make_ready(id);
    }
}

impl Receiving {
    fn new(role: Role, len: usize, cost: usize) -> Self {
        let (next_slice, declined) = (None, false);
        Self { role, len, missing: len, bytes: None, cost, next_slice, declined, offered: 0 }
    }

    /// Only a long one can be left without memory.
    fn allocate(&mut self, ledger: &mut Ledger) {
        self.bytes = match self.len {
            LEAST_PULLED_LEN.. => ledger.landings.take(self.len).map(Store::Landing),
            _ => Some(Store::Heap(Vec::with_capacity(self.len))),
        };
    }
}
