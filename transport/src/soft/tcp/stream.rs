//! One TCP connection between two engines: packets and receipts, both ways.
//!
//! A lone packet's receipt is written corked, so that it travels with the reply if one comes soon.
//! If the engine is never polled again the kernel sends it anyway, within about 200 ms.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::time::Instant;

use rustix::net::SendFlags;
use zerocopy::IntoBytes;

use super::directory::Way;
use super::intake::Intake;
use super::ledger::{Ledger, MAX_UNANSWERED_BYTES};
use super::output::Output;
use super::socket;
use super::wire::{Arrival, Corrupt, Frame, Hello};
use crate::soft::link::{Endpoint, Outgoing, Peer, Refusal, Responder, Verdict};

/// A receipt for this many packets is not held back: their sender may be short of slots.
const PACKETS_PER_RECEIPT: u32 = 8;
/// Packets stop well short of this, so only a peer that sends and never reads gets here.
const MAX_UNWRITTEN: usize = 2 * MAX_UNANSWERED_BYTES;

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
    pub corked: bool,
}

pub(super) struct Stream {
    pub peer: Peer,
    pub socket: TcpStream,
    state: State,
    /// Two engines that dial each other at once have two streams, and each sends on one only.
    pub carries_sends: bool,
    pub ledger: Ledger,
    output: Output,
    /// Whether epoll has been asked to report room to write.
    pub awaits_room: bool,
    /// The start of a frame whose end has not come.
    pub partial: Vec<u8>,
    peer_round: bool,
    /// Since when the kernel has been holding receipts back, and for how many packets.
    pub corked_since: Option<Instant>,
    corked_packets: u32,
    pub listed: Listed,
}

impl Stream {
    pub fn accepted(peer: Peer, socket: TcpStream) -> Self {
        Self {
            peer,
            socket,
            state: State::Open,
            carries_sends: false,
            ledger: Ledger::default(),
            output: Output::default(),
            awaits_room: false,
            partial: Vec::new(),
            peer_round: false,
            corked_since: None,
            corked_packets: 0,
            listed: Listed::default(),
        }
    }

    pub fn dial(from: Endpoint, peer: Peer, Way { address, secret }: Way) -> io::Result<Self> {
        let mut stream = Self::accepted(peer, socket::dial(address)?);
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
    pub unsafe fn send(&mut self, packet: &Outgoing<'_>) -> Result<(), Refusal> {
        if !self.ledger.has_room() || self.output.len() >= MAX_UNANSWERED_BYTES {
            return Err(Refusal::Full);
        }
        // Also on a stream that has ended, so that the verdicts keep their order.
        self.ledger.record(packet.tag, packet.payload.len);
        let (round, len) = (self.ledger.round, packet.payload.len as usize);
        self.output.push(Frame::Packet { route: *packet.route, round, len }.encode().as_bytes());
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
        (self.corked_since, self.corked_packets) = (None, 0);
        self.write_with(SendFlags::empty());
    }

    #[inline]
    fn write_with(&mut self, flags: SendFlags) {
        if matches!(self.state, State::Mute | State::Ended) {
            return self.output.clear();
        }
        match self.output.write(&self.socket, flags) {
            Ok(1..) if self.state == State::Dialling => {
                socket::end_dial(&self.socket);
                self.state = State::Open;
            }
            Ok(_) => {}
            Err(error) => {
                tracing::debug!(%error, "cannot write to a data stream");
                // So that reading is sure to find the end.
                let _ = self.socket.shutdown(Shutdown::Both);
                self.output.clear();
                self.state = State::Mute;
            }
        }
    }

    /// Sends the receipts that the kernel is holding back.
    pub fn uncork(&mut self) {
        self.corked_packets = 0;
        if self.corked_since.take().is_some() {
            let _ = self.socket.set_nodelay(true);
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
        responder: &mut impl Responder,
    ) -> Result<bool, Corrupt> {
        let (mut delivered, mut refused, mut finished) = (0, false, false);
        while *budget > 0 && !finished {
            match intake.next_frame()? {
                Some((Frame::Receipt { delivered, refusal }, _)) => {
                    self.ledger.note_receipt(delivered, refusal)?;
                }
                // It was sent before the peer heard of a rewind.
                Some((Frame::Packet { round, .. }, _)) if round != self.peer_round => {}
                Some((Frame::Packet { route, .. }, payload)) => {
                    *budget -= 1;
                    match responder.accept(&Arrival { source: self.peer.gid, route, payload }) {
                        Verdict::Delivered => delivered += 1,
                        refusal => {
                            self.push_receipt(std::mem::take(&mut delivered), Some(refusal));
                            self.peer_round ^= refusal.rewinds();
                            refused = true;
                        }
                    }
                }
                None => {
                    self.partial.extend_from_slice(intake.rest());
                    finished = true;
                }
            }
        }
        if delivered > 0 || refused {
            self.answer(delivered, refused);
        }
        if self.output.len() > MAX_UNWRITTEN { Err(Corrupt) } else { Ok(finished) }
    }

    #[inline]
    fn answer(&mut self, delivered: u32, at_once: bool) {
        self.push_receipt(delivered, None);
        self.corked_packets += delivered;
        if at_once || self.corked_packets >= PACKETS_PER_RECEIPT {
            return self.write();
        }
        self.corked_since.get_or_insert_with(Instant::now);
        self.write_with(SendFlags::MORE);
    }

    /// An empty receipt is left out, since none may follow one that rewinds.
    #[inline]
    fn push_receipt(&mut self, delivered: u32, refusal: Option<Verdict>) {
        if delivered > 0 || refusal.is_some() {
            self.output.push(Frame::Receipt { delivered, refusal }.encode().as_bytes());
        }
    }
}
