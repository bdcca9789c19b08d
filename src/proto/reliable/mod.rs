//! Reliable, ordered delivery for one connection over UD.
//!
//! Every transmission has a serial, and every acknowledgement echoes the serial that arrived last.
//! A packet is lost only when a later transmission is known to have overtaken it. A timeout
//! therefore proves nothing: it sends one probe, and the answer says what is missing. A peer that
//! was merely descheduled costs a few probes and none of the congestion window.
//!
//! Retries never end. Giving up on a peer is the caller's decision.

mod congestion;
mod receiver;
mod rtt;
mod sender;
#[cfg(test)]
mod tests;
mod timer;

use std::cell::LazyCell;
use std::time::Instant;

use zerocopy::IntoBytes;

use self::receiver::Receiver;
use self::sender::{Sender, Transmission};
use super::earlier;
use crate::wire::sequence::{PureAck, Report, SequenceHeader};

/// The most packets that either side keeps for one direction: one per bit of a selective ACK.
pub(crate) const WINDOW: usize = u128::BITS as usize;

/// What to do with a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum Arrival {
    /// Deliver it, then everything that [`Reliable::next_held`] yields.
    InOrder,
    /// Copy it for [`Reliable::hold`]. If it is dropped instead, the peer sends it again.
    Early,
    /// Drop it: it arrived before.
    Duplicate,
    /// It has no frames.
    AckOnly,
    /// Drop it: it is outside the window, or acknowledges what was never sent. Nothing changed.
    Invalid,
}

/// Both directions of a connection, storing packets of type `T`.
///
/// After a batch of arrivals or a timeout, the caller posts due retransmissions, then new packets,
/// then a pure ACK if one is still due, and [takes its deadline](Self::take_deadline) again. Due work
/// stays due until it is taken.
pub(crate) struct Reliable<T> {
    sender: Sender<T>,
    receiver: Receiver<T>,
}

impl<T> Reliable<T> {
    /// Starts from each side's first sequence number. Allocates nothing.
    pub(crate) fn new(first_local: u32, first_remote: u32) -> Self {
        Self { sender: Sender::new(first_local), receiver: Receiver::new(first_remote) }
    }

    /// Whether the window has room for a new packet.
    #[inline]
    pub(crate) fn can_send(&self) -> bool {
        self.sender.can_send()
    }

    /// Keeps `packet` until it is acknowledged. Post it under the returned header, then call
    /// [`sent_at`](Self::sent_at).
    ///
    /// A packet may exceed the congestion window, at the network's expense.
    ///
    /// # Panics
    ///
    /// If [`WINDOW`] packets are in flight, which [`can_send`](Self::can_send) rules out.
    #[inline(always)]
    pub(crate) fn send(&mut self, packet: T) -> (SequenceHeader, &mut T) {
        let previewed = cfg!(debug_assertions).then(|| self.next_header());
        let sent = stamp(self.sender.send(packet), &mut self.receiver);
        debug_assert!(previewed.is_some_and(|header| header.as_bytes() == sent.0.as_bytes()));
        sent
    }

    /// The header that [`send`](Self::send) would return, so that a packet can leave before it is
    /// kept.
    #[inline(always)]
    pub(crate) fn next_header(&self) -> SequenceHeader {
        let (sequence, serial, urgent) = self.sender.preview();
        SequenceHeader::data(sequence, serial.on_wire(), urgent, self.receiver.report())
    }

    /// The short way to [`receive`](Self::receive) a datagram that is in order, with none held
    /// behind it and a [plain report](SequenceHeader::plain_report). Otherwise it does nothing.
    #[inline(always)]
    pub(crate) fn receive_plain(&mut self, header: &SequenceHeader) -> bool {
        header.is_plain()
            && self.sender.has_sent_up_to(header.cumulative())
            && self.receiver.take_next(header)
    }

    /// Starts the timeout for the packets sent since the last call. Seldom asks for the time.
    #[inline]
    pub(crate) fn sent_at(&mut self, now: impl FnOnce() -> Instant) {
        let now = LazyCell::new(now);
        self.sender.sent_at(&|| *now);
    }

    /// Takes in a datagram, or returns `None` if it is invalid. Pass its report to
    /// [`acknowledge`](Self::acknowledge) before the next; that can wait until it is delivered.
    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        header: &SequenceHeader,
        rest: &[u8],
        now: impl Fn() -> Instant,
    ) -> Option<(Arrival, Report)> {
        let arrival = self.receiver.classify(header);
        let report = header
            .report(rest)
            .filter(|report| arrival != Arrival::Invalid && self.sender.admits(report))?;
        if arrival != Arrival::AckOnly {
            self.receiver.record(header, arrival, &now);
        }
        Some((arrival, report))
    }

    /// Hands the packets that a report acknowledges to `on_acked`, in order. Seldom asks for the
    /// time unless packets are being lost.
    #[inline(always)]
    pub(crate) fn acknowledge(
        &mut self,
        report: &Report,
        now: impl FnOnce() -> Instant,
        on_acked: impl FnMut(T),
    ) {
        let now = LazyCell::new(now);
        self.sender.acknowledge(report, &|| *now, on_acked);
    }

    /// Both steps at once.
    #[cfg(test)]
    fn take_in(
        &mut self,
        header: &SequenceHeader,
        rest: &[u8],
        now: impl FnOnce() -> Instant,
        on_acked: impl FnMut(T),
    ) -> Arrival {
        let now = LazyCell::new(now);
        let plain = self.receive_plain(header).then(|| (Arrival::InOrder, header.plain_report()));
        let Some((arrival, report)) = plain.or_else(|| self.receive(header, rest, || *now)) else {
            return Arrival::Invalid;
        };
        self.acknowledge(&report, || *now, on_acked);
        arrival
    }

    /// Keeps the packet that was just found to be [`Arrival::Early`].
    pub(crate) fn hold(&mut self, header: &SequenceHeader, packet: T) {
        self.receiver.hold(header, packet);
    }

    /// The held packet that is next in order, if any.
    #[inline]
    pub(crate) fn next_held(&mut self) -> Option<T> {
        self.receiver.next_held()
    }

    /// Whether [`due_retransmission`](Self::due_retransmission) would yield a packet.
    #[inline]
    pub(crate) fn retransmission_due(&self) -> bool {
        self.sender.next_retransmission().is_some()
    }

    /// Takes a packet to post again, under a fresh header.
    pub(crate) fn due_retransmission(&mut self, now: Instant) -> Option<(SequenceHeader, &mut T)> {
        Some(stamp(self.sender.retransmit(now)?, &mut self.receiver))
    }

    /// Whether a pure ACK should leave at the end of this batch.
    #[inline]
    pub(crate) fn ack_due(&self) -> bool {
        self.receiver.ack_due()
    }

    /// Whether an ACK is owed at all. If so, take it before sleeping or closing.
    #[inline]
    pub(crate) fn ack_pending(&self) -> bool {
        self.receiver.ack_pending()
    }

    /// A pure ACK of all that has arrived, whether or not one is due.
    pub(crate) fn take_ack(&mut self) -> PureAck {
        self.receiver.acknowledged();
        PureAck::new(self.receiver.report())
    }

    /// False if a deadline that has been [taken](Self::take_deadline) is soon enough.
    #[inline(always)]
    pub(crate) fn has_new_deadline(&self) -> bool {
        self.sender.has_new_deadline() || self.receiver.has_new_deadline()
    }

    /// When to call [`on_timeout`](Self::on_timeout). It may be in the past.
    pub(crate) fn take_deadline(&mut self) -> Option<Instant> {
        earlier(self.sender.take_deadline(), self.receiver.take_deadline())
    }

    #[cfg(test)]
    pub(crate) fn deadline(&self) -> Option<Instant> {
        earlier(self.sender.deadline(), self.receiver.deadline())
    }

    /// Makes work due, and moves the deadline past `now`. An early call does nothing.
    pub(crate) fn on_timeout(&mut self, now: Instant) {
        self.sender.on_timeout(now);
        self.receiver.on_timeout(now);
    }

    /// Packets sent and not yet handed back.
    pub(crate) fn in_flight(&self) -> usize {
        self.sender.in_flight()
    }

    /// Packets sent again so far, probes included.
    pub(crate) fn retransmissions(&self) -> u64 {
        self.sender.retransmissions()
    }

    /// Gives up the unacknowledged packets and the held ones, each in order.
    pub(crate) fn into_packets(self) -> (impl Iterator<Item = T>, impl Iterator<Item = T>) {
        (self.sender.into_packets(), self.receiver.into_packets())
    }
}

/// Builds the header for a transmission, with an acknowledgement riding on it.
#[inline(always)]
fn stamp<'a, T>(
    transmission: Transmission<'a, T>,
    receiver: &mut Receiver<T>,
) -> (SequenceHeader, &'a mut T) {
    let Transmission { sequence, serial, urgent, packet } = transmission;
    let header = SequenceHeader::data(sequence, serial.on_wire(), urgent, receiver.report());
    if !header.is_partial() {
        receiver.acknowledged();
    }
    (header, packet)
}

/// How far `sequence` is past `base`, or `None` if it comes before it.
#[inline]
fn offset(base: u32, sequence: u32) -> Option<usize> {
    usize::try_from(sequence.wrapping_sub(base).cast_signed()).ok()
}

/// Moves a bitmap's origin forward by `packets`, which may be the whole window.
#[inline]
fn slide(bitmap: u128, packets: usize) -> u128 {
    // A 128-bit shift is slow, and without loss there is nothing to shift.
    if bitmap == 0 { 0 } else { bitmap.unbounded_shr(packets as u32) }
}
