//! Channels' frames as they arrive. Whole ones are lent to the program straight from the packet.

use std::panic::{AssertUnwindSafe, catch_unwind};

use verbline_transport::{rarely, unusually, usually};
use zerocopy::FromBytes;
use zerocopy::little_endian::U16;

use super::pipeline::{LEAST_BATCH, LEAST_BATCH_LEN};
use super::receive::MALFORMED;
use super::{CallId, ConnectionId, Event, Handler, StreamId, SubscriptionId, Worker};
use crate::Metadata;
use crate::proto::mux::{Key, Purpose, Violation};
use crate::wire::channel::{Alias, ChannelId, NamedHead, Timeout};
use crate::wire::packet::{Frame, FrameKind, Token};

const CUT: Violation = "a frame that is cut short";
const TOO_LONG: Violation = "a message that is too long";

impl Worker {
    /// Handles the channels' frames that `frames` begins with, and returns the rest.
    #[inline(never)]
    pub(super) fn on_channel_frames<'a>(
        &mut self,
        token: Token,
        mut frames: &'a [u8],
        handler: &mut impl Handler,
    ) -> Result<&'a [u8], Violation> {
        if let Some((body, rest)) = Frame::decode_as(FrameKind::Publication, frames) {
            self.on_channel_frame(token, FrameKind::Publication, body, handler)?;
            return Ok(rest);
        }
        let (all, mut calls) = (frames.len(), 0);
        if rarely(all >= LEAST_BATCH_LEN) {
            self.hold_first_send(token, frames);
        }
        while let Some((body, rest)) = Frame::decode_as(FrameKind::Reply, frames) {
            self.on_channel_frame(token, FrameKind::Reply, body, handler)?;
            frames = rest;
        }
        while let Some((body, rest)) = Frame::decode_as(FrameKind::Call, frames) {
            self.on_channel_frame(token, FrameKind::Call, body, handler)?;
            (frames, calls) = (rest, calls + 1);
        }
        if calls >= LEAST_BATCH {
            self.send_batch(token);
        }
        if frames.len() < all { Ok(frames) } else { self.on_other_frames(token, frames, handler) }
    }

    #[inline(never)]
    fn on_other_frames<'a>(
        &mut self,
        token: Token,
        frames: &'a [u8],
        handler: &mut impl Handler,
    ) -> Result<&'a [u8], Violation> {
        let Some((Frame::Channel(kind, body), rest)) = Frame::decode(frames) else {
            return Err(MALFORMED);
        };
        self.on_channel_frame(token, kind, body, handler).map(|()| rest)
    }

    #[inline(always)]
    fn on_channel_frame(
        &mut self,
        token: Token,
        kind: FrameKind,
        body: &[u8],
        handler: &mut impl Handler,
    ) -> Result<(), Violation> {
        let Some(connection) = self.connections.get_mut(token).filter(|each| usually(each.known))
        else {
            return Ok(());
        };
        let mux = connection.mux(&self.settings);
        let Ok((id, rest)) = U16::read_from_prefix(body) else { return unusually(Err(CUT)) };
        let (number, id, longest) = (id.get(), ChannelId::from_peer(id), mux.limits.longest);
        let named = || match NamedHead::ref_from_prefix(body) {
            Ok((_, payload)) if payload.len() > longest => unusually(Err(TOO_LONG)),
            Ok((head, payload)) => Ok((Alias(head.alias.get()), head.number.get(), payload)),
            Err(_) => unusually(Err(CUT)),
        };
        match kind {
            FrameKind::Call => {
                mux.traffic.messages_received += 1;
                let (alias, timeout, payload) = named()?;
                let timeout = Timeout(timeout);
                let accepted = mux.accept_call(id, alias, payload.len(), timeout, &mut self.ledger);
                let Some((key, method)) = accepted? else { return Ok(()) };
                static NONE: Metadata = Metadata::new();
                let (call, timeout) = (CallId(key), timeout.get());
                let event =
                    Event::Request { call, method: &method, payload, metadata: &NONE, timeout };
                self.hand_over_request(key, event, handler);
                if let Some(mux) = self.mux(token) {
                    mux.after_request(key, alias, method);
                }
            }
            FrameKind::Reply | FrameKind::Item if rarely(rest.len() > longest) => {
                return Err(TOO_LONG);
            }
            FrameKind::Reply => {
                mux.traffic.messages_received += 1;
                if let Some(key) = mux.on_reply(id, &mut self.ledger)? {
                    handler(self, Event::Reply { call: CallId(key), result: Ok(rest) });
                }
            }
            FrameKind::Item => {
                mux.traffic.messages_received += 1;
                if let Some((key, purpose)) = mux.on_item(id, rest.len(), false)? {
                    handler(self, item(key, purpose, rest));
                }
            }
            FrameKind::Publication => {
                mux.traffic.messages_received += 1;
                let (alias, sequence, payload) = named()?;
                let Some(subscription) = mux.subscription(id).map(SubscriptionId) else {
                    return mux.discard_publication(id, payload.len());
                };
                let name = mux.lend_name(alias)?;
                handler(self, Event::Publication { subscription, topic: &name, sequence, payload });
                if let Some(mux) = self.mux(token) {
                    mux.give_back(alias, name);
                    mux.on_item(id, payload.len(), true)?;
                }
            }
            FrameKind::Alias => mux.define_alias(Alias(number), rest)?,
            _ => {
                match kind {
                    FrameKind::Chunk => mux.on_chunk(id, rest, &mut self.ledger)?,
                    _ => mux.on_signal(id, rest, &mut self.ledger)?,
                }
                // At once, so that they keep their place among the frames that are lent.
                self.report_notices(handler);
            }
        }
        Ok(())
    }

    /// A panic fails that call or stream alone, and passes through when the poll is done.
    #[inline(always)]
    pub(super) fn hand_over_request(
        &mut self,
        key: Key,
        event: Event<'_>,
        handler: &mut impl Handler,
    ) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| handler(self, event))) {
            self.panic.get_or_insert(panic);
            // It may have been answered before the panic.
            let _ = self.reject(CallId(key), "it panicked");
        }
    }
}

#[inline(always)]
pub(super) fn item(key: Key, purpose: Purpose, payload: &[u8]) -> Event<'_> {
    match purpose {
        Purpose::Messages => Event::Message { connection: ConnectionId(key.connection), payload },
        _ => Event::StreamMessage { stream: StreamId(key), payload },
    }
}
