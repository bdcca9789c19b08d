//! One TCP connection between two engines: packets and receipts, both ways.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Instant;

use zerocopy::IntoBytes;

use super::directory::Way;
use super::held::{SharedSocket, Sweeper};
use super::intake::Intake;
use super::ledger::{Ledger, MAX_UNANSWERED, MAX_UNANSWERED_BYTES};
use super::output::Output;
use super::socket;
use super::wire::{Arrival, Corrupt, Frame, HEADER_LEN, Hello, OperationHeader};
use crate::soft::link::{Endpoint, Outgoing, Peer, Refusal, Responder, Verdict};
use crate::soft::operation::Operation;
use crate::soft::shares::Share;

/// A receipt for this many packets is not held back: their sender may be short of slots.
const PACKETS_PER_RECEIPT: u32 = 8;
/// A receipt for each packet that may be unanswered, and some to spare. Only a peer that sends and
/// never reads gets here.
pub(super) const MAX_UNWRITTEN_RECEIPTS_LEN: usize = (MAX_UNANSWERED + 64) * HEADER_LEN;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Dialling,
    Open,
    /// A write has failed. What the peer wrote first is still delivered.
    Mute,
    /// It only awaits the engine's hearing of that.
    Ended,
}

/// Which of the engine's lists a stream is on.
#[derive(Default)]
pub(super) struct Listed {
    pub unannounced: bool,
    pub unsettled: bool,
    pub holding: bool,
}

pub(super) struct Stream {
    pub peer: Peer,
    pub shared: Arc<SharedSocket>,
    state: State,
    /// Two engines that dial each other at once have two streams, and each sends on one only.
    pub carries_sends: bool,
    pub ledger: Ledger,
    output: Output,
    /// At most this much of the output is our own packets, and the rest is receipts.
    own_len: usize,
    /// Whether epoll has been asked to report room to write.
    pub awaits_room: bool,
    /// The start of a frame whose end has not come.
    pub partial: Vec<u8>,
    peer_round: bool,
    /// Since when receipts have been held back, and for how many packets.
    pub holding_since: Option<Instant>,
    held_packets: u32,
    pub listed: Listed,
    _share: Share,
}

impl Stream {
    pub fn accepted(peer: Peer, socket: TcpStream, share: Share) -> Self {
        Self {
            peer,
            shared: SharedSocket::new(socket),
            state: State::Open,
            carries_sends: false,
            ledger: Ledger::default(),
            output: Output::default(),
            own_len: 0,
            awaits_room: false,
            partial: Vec::new(),
            peer_round: false,
            holding_since: None,
            held_packets: 0,
            listed: Listed::default(),
            _share: share,
        }
    }

    pub fn dial(from: Endpoint, peer: Peer, Way { address, secret }: Way) -> io::Result<Self> {
        let mut stream = Self::accepted(peer, socket::dial(address)?, Share::default());
        let (from_endpoint, to_endpoint) = (from.0, peer.endpoint.0);
        let hello = Hello { magic: Hello::MAGIC, secret, from_endpoint, to_endpoint };
        stream.output.push(hello.as_bytes());
        stream.state = State::Dialling;
        Ok(stream)
    }

    /// # Safety
    ///
    /// The payload must stay readable and unchanged until the next [`write`](Self::write).
    #[inline]
    pub unsafe fn send(
        &mut self,
        packet: &Outgoing<'_>,
        operation: Option<Operation>,
    ) -> Result<(), Refusal> {
        if !self.ledger.has_room() || self.output.len() >= MAX_UNANSWERED_BYTES {
            return Err(Refusal::Full);
        }
        // Also on a stream that has ended, so that the verdicts keep their order.
        self.ledger.record(packet.tag, packet.payload.len);
        self.reclaim_receipts();
        let (route, round, len) = (*packet.route, self.ledger.round, packet.payload.len as usize);
        self.own_len += HEADER_LEN + OperationHeader::LEN + len;
        if let Some(operation) = operation {
            let len = OperationHeader::LEN + len;
            self.output.push(Frame::Transfer { route, round, len }.encode().as_bytes());
            self.output.push(OperationHeader::new(operation).as_bytes());
        } else {
            self.output.push(Frame::Packet { route, round, len }.encode().as_bytes());
        }
        // SAFETY: the caller's promise is the one that this needs.
        unsafe { self.output.lend(packet.payload) };
        Ok(())
    }

    #[inline]
    pub fn has_unwritten(&self) -> bool {
        self.output.len() > 0
    }

    #[inline]
    pub fn write(&mut self) {
        self.reclaim_receipts();
        if matches!(self.state, State::Mute | State::Ended) {
            return self.output.clear();
        }
        match self.output.write(&self.shared.socket) {
            Ok(1..) if self.state == State::Dialling => {
                socket::end_dial(&self.shared.socket);
                self.state = State::Open;
            }
            Ok(_) => {}
            Err(error) => {
                tracing::debug!(%error, "cannot write to a data stream");
                // So that reading is sure to find the end.
                let _ = self.shared.socket.shutdown(Shutdown::Both);
                self.output.clear();
                self.state = State::Mute;
            }
        }
    }

    /// Must come before anything is added to the output.
    #[inline]
    fn reclaim_receipts(&mut self) {
        if self.holding_since.take().is_some() {
            self.held_packets = 0;
            self.shared.reclaim(&mut self.output);
        }
    }

    pub fn end(&mut self) {
        self.output.clear();
        self.state = State::Ended;
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.state == State::Ended
    }

    /// Acts on the frames in the intake until `budget` is spent, and answers the packets among
    /// them. Returns whether none is left.
    #[inline]
    pub fn consume(
        &mut self,
        intake: &mut Intake,
        budget: &mut usize,
        sweeper: &Sweeper,
        responder: &mut impl Responder,
    ) -> Result<bool, Corrupt> {
        let (mut delivered, mut finished) = (0, false);
        while *budget > 0 && !finished {
            match intake.next_frame()? {
                Some((Frame::Receipt { delivered, refusal }, _)) => {
                    self.ledger.note_receipt(delivered, refusal)?;
                }
                // It was sent before the peer heard of a rewind.
                Some((Frame::Packet { round, .. } | Frame::Transfer { round, .. }, _))
                    if round != self.peer_round => {}
                Some((Frame::Packet { route, .. }, payload)) => {
                    *budget -= 1;
                    match responder.accept(&Arrival { source: self.peer.gid, route, payload }) {
                        Verdict::Delivered => delivered += 1,
                        refusal => self.refuse(std::mem::take(&mut delivered), refusal),
                    }
                }
                Some((Frame::Transfer { route, .. }, bytes)) => {
                    *budget -= 1;
                    let (operation, payload) = OperationHeader::split(bytes)?;
                    let arrival = Arrival { source: self.peer.gid, route, payload };
                    match responder.accept_transfer(&arrival, operation) {
                        Verdict::Delivered => delivered += 1,
                        refusal => self.refuse(std::mem::take(&mut delivered), refusal),
                    }
                }
                None => {
                    intake.keep_rest(&mut self.partial);
                    finished = true;
                }
            }
        }
        if delivered > 0 {
            self.answer(delivered, sweeper);
        }
        if self.has_unwritten() {
            self.write();
        }
        self.own_len = self.own_len.min(self.output.len());
        if self.output.len() - self.own_len > MAX_UNWRITTEN_RECEIPTS_LEN {
            Err(Corrupt)
        } else {
            Ok(finished)
        }
    }

    #[inline]
    fn answer(&mut self, delivered: u32, sweeper: &Sweeper) {
        let receipt = Frame::Receipt { delivered, refusal: None }.encode();
        if self.has_unwritten() || self.held_packets + delivered >= PACKETS_PER_RECEIPT {
            self.reclaim_receipts();
            self.output.push(receipt.as_bytes());
        } else {
            self.held_packets += delivered;
            self.holding_since.get_or_insert_with(Instant::now);
            self.shared.hold(receipt.as_bytes(), sweeper);
        }
    }

    #[cold]
    fn refuse(&mut self, delivered: u32, refusal: Verdict) {
        self.reclaim_receipts();
        self.output.push(Frame::Receipt { delivered, refusal: Some(refusal) }.encode().as_bytes());
        self.peer_round ^= refusal.rewinds();
    }
}
