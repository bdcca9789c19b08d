//! How channels end, and what the program is told. It hears of each end exactly once.

use verbline_transport::rarely;

use super::channel::{Outgoing, Outlet, Pipe, Purpose};
use super::{Key, Ledger, Mux, Notice};
use crate::proto::lag::Entry;
use crate::wire::channel::{ChannelId, EAGER_LEN, Signal, Status, Timeout};
use crate::wire::control::Escaped;
use crate::{Error, ErrorKind, Outcome};

impl Mux {
    /// Frees a channel's slot and all that it holds.
    #[inline(always)]
    pub fn remove(&mut self, id: ChannelId, ledger: &mut Ledger) {
        let Some(channel) = self.table.remove(id) else { return };
        if let Some(bytes) = self.requests_like(id, channel.request_len as usize) {
            *bytes -= channel.request_len as usize;
        }
        if let Some(pipe) = channel.pipe {
            std::hint::cold_path();
            self.dismantle(id, pipe, ledger);
        }
        if !id.is_ours() {
            ledger.accepted -= usize::from(!channel.uncounted);
        } else if rarely(self.refused) {
            self.refused = false;
            ledger.tell(self.table.key(id), Notice::Vacancy);
        }
    }

    #[inline(never)]
    fn dismantle(&mut self, id: ChannelId, mut pipe: Box<Pipe>, ledger: &mut Ledger) {
        self.forget_outlet(id, std::mem::take(&mut pipe.outlet), ledger);
        self.forget_inlet(id, pipe.inlet.claim, ledger);
        self.long_message.take_if(|long_message| *long_message == id);
        self.table.withhold_spare();
        self.obstacles += 1;
    }

    fn forget_outlet(&mut self, id: ChannelId, outlet: Outlet, ledger: &mut Ledger) {
        if outlet.awaits_turn {
            self.awaiting_turn.retain(|&other| other != id);
        }
        if outlet.sending.is_some_and(|sending| sending.pulled) {
            self.offers.waiting.retain(|key| key.id() != id);
        }
        self.pass_turn(id);
        self.reply_bytes -= outlet.reply_len;
        ledger.reply_bytes -= outlet.reply_len;
    }

    fn forget_inlet(&mut self, id: ChannelId, claim: Option<usize>, ledger: &mut Ledger) {
        self.assembling.take_if(|assembling| *assembling == id);
        self.messages.take_if(|messages| *messages == id);
        if let Some(len) = claim {
            ledger.release(self.table.key(id), len);
        }
    }

    /// From now on what arrives is dropped. It is still credited, or a peer that writes before it
    /// reads would never get to our last words.
    pub(super) fn deafen(&mut self, id: ChannelId, ledger: &mut Ledger) {
        let Some(channel) = self.table.get_mut(id) else { return };
        let was_deaf = std::mem::replace(&mut channel.deaf, true);
        let inlet = &mut channel.pipe().inlet;
        if let Some(parcel) = inlet.receiving.as_mut().filter(|_| !was_deaf) {
            inlet.owes_leave |= parcel.bytes.take().is_none() && parcel.len > EAGER_LEN;
            parcel.cost = 0;
        }
        (inlet.paused, inlet.heading) = (false, None);
        let claim = inlet.claim.take();
        self.forget_inlet(id, claim, ledger);
        self.make_ready(id);
    }

    /// Tells the program that a channel is over, unless it has been told or never knew of it.
    fn settle(&mut self, id: ChannelId, error: Option<Error>, ledger: &mut Ledger) {
        let key = self.table.key(id);
        if let Some(channel) = self.table.get_mut(id)
            && std::mem::take(&mut channel.known)
        {
            ledger.tell(key, Notice::Ended(channel.purpose, error));
        }
    }

    pub(super) fn conclude(&mut self, id: ChannelId, error: Option<Error>, ledger: &mut Ledger) {
        self.settle(id, error, ledger);
        self.remove(id, ledger);
    }

    /// Ends a channel from this side, and drops what it had yet to send.
    pub(super) fn abort(
        &mut self,
        id: ChannelId,
        status: Status,
        error: Option<Error>,
        ledger: &mut Ledger,
    ) {
        let error = error.map(|error| self.with_outcome(id, error));
        let Some(channel) = self.table.get_mut(id) else { return };
        if !channel.announced {
            return self.conclude(id, error, ledger);
        }
        (channel.timeout, channel.deadline) = (Timeout::NONE, None);
        let mut last_words = Outlet { finished: true, ..Outlet::default() };
        last_words.push(Outgoing::Signal(match id.is_ours() {
            true => Signal::Cancel,
            false => Signal::End(status),
        }));
        let unsent = std::mem::replace(&mut channel.pipe().outlet, last_words);
        self.forget_outlet(id, unsent, ledger);
        self.settle(id, error, ledger);
        self.deafen(id, ledger);
    }

    fn with_outcome(&self, id: ChannelId, error: Error) -> Error {
        let sent = self.table.get(id).is_some_and(|channel| channel.sent);
        error.with_outcome(if sent { Outcome::Unknown } else { Outcome::NotSent })
    }

    /// Ends a channel at the program's wish.
    pub fn cancel(&mut self, key: Key, ledger: &mut Ledger) {
        let Some(channel) = self.table.find(key).filter(|channel| channel.known) else { return };
        let error = Error::cancelled();
        let error = (channel.purpose != Purpose::Subscription).then_some(error);
        self.abort(key.id(), Status::Cancelled, error, ledger);
    }

    pub(super) fn on_cancel(&mut self, id: ChannelId, ledger: &mut Ledger) {
        let error = Error::new(ErrorKind::Cancelled, "the caller cancelled it");
        self.abort(id, Status::Cancelled, Some(error), ledger);
    }

    pub(super) fn on_end(
        &mut self,
        id: ChannelId,
        status: Status,
        text: &[u8],
        ledger: &mut Ledger,
    ) {
        let Some(channel) = self.table.get(id) else { return };
        if let (Status::Evicted { missing: missing @ 1.. }, Purpose::Subscription, true) =
            (status, channel.purpose, channel.known)
        {
            ledger.tell(self.table.key(id), Notice::Entry(Entry::Gap { topic: None, missing }));
        }
        let done = status == Status::Done
            && matches!(channel.purpose, Purpose::Stream | Purpose::LongMessage);
        let sent = channel.sent;
        let error = (!done).then(|| explain(status, text)).map(|error| match error.outcome() {
            Outcome::Unknown if !sent => error.with_outcome(Outcome::NotSent),
            _ => error,
        });
        self.conclude(id, error, ledger);
    }

    /// Ends every channel with its connection. `error` is `None` after a clean close.
    pub fn end_all(&mut self, error: Option<&Error>, ledger: &mut Ledger) {
        self.refused = false;
        let closed = Error::new(ErrorKind::Closed, "the connection was closed");
        for id in self.table.ids() {
            let Some(channel) = self.table.get(id) else { continue };
            // A clean close has delivered all one-way messages.
            let error = error.or((channel.purpose != Purpose::Messages).then_some(&closed));
            let error = error.map(|error| self.with_outcome(id, error.clone()));
            self.conclude(id, error, ledger);
        }
    }
}

fn explain(status: Status, text: &[u8]) -> Error {
    use {ErrorKind as Kind, Outcome::*};
    let text = String::from_utf8_lossy(text);
    let text = Escaped(&text);
    let (kind, outcome, message) = match status {
        Status::Failed => (Kind::Remote, Failed, format!("the handler failed: {text}")),
        Status::UnknownMethod => {
            let remedy = "check its name, and whether it takes calls or streams";
            (Kind::UnknownMethod, Refused, format!("the peer has no method \"{text}\"; {remedy}"))
        }
        Status::Overloaded if !text.0.is_empty() => {
            (Kind::Overloaded, Refused, format!("the peer is overloaded: {text}"))
        }
        Status::Overloaded => (
            Kind::Overloaded,
            Refused,
            "the peer is overloaded; try again later, or raise its `max_calls`".into(),
        ),
        Status::Closing => (Kind::Closed, Refused, "the peer is closing the connection".into()),
        Status::TooLarge => (
            Kind::TooLarge,
            Failed,
            "the reply is too large; raise `max_message_len` on both sides".into(),
        ),
        Status::Cancelled => (Kind::Cancelled, Unknown, "the peer cancelled it".into()),
        Status::TimedOut => (Kind::TimedOut, Unknown, "its time ran out on the peer".into()),
        Status::Stalled => (
            Kind::Stalled,
            Unknown,
            "the peer gave up waiting for this side; read sooner, or raise its `stall_timeout`"
                .into(),
        ),
        Status::Evicted { .. } => return Error::evicted(),
        Status::Done => return Error::protocol("an end without a reply").with_outcome(Unknown),
    };
    Error::new(kind, message).with_outcome(outcome)
}
