//! Puts arrivals in order, and decides when to acknowledge them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::timer::Timer;
use super::{Arrival, WINDOW, offset, slide};
use crate::wire::sequence::{Report, SequenceHeader};

/// An ACK waits for a packet to ride on for this long, and at most twice as long.
pub(super) const ACK_DELAY: Duration = Duration::from_micros(50);

/// An ACK does not wait once it covers this many packets.
const ACK_EVERY: u8 = 8;

pub(super) struct Receiver<T> {
    /// The next packet to deliver, and the origin of `held` and `present`.
    next: u32,
    held: VecDeque<Option<T>>,
    /// The occupied slots of `held`.
    present: u128,
    last_serial: u16,
    /// Arrivals since the last ACK. One that cannot wait counts as `ACK_EVERY`.
    owed: u8,
    timer: Timer,
}

impl<T> Receiver<T> {
    pub(super) fn new(first: u32) -> Self {
        Self {
            next: first,
            held: VecDeque::new(),
            present: 0,
            last_serial: 0,
            owed: 0,
            timer: Timer::default(),
        }
    }

    #[inline(always)]
    pub(super) fn classify(&self, header: &SequenceHeader) -> Arrival {
        if header.is_ack_only() {
            return Arrival::AckOnly;
        }
        match offset(self.next, header.sequence()) {
            None => Arrival::Duplicate,
            Some(WINDOW..) => Arrival::Invalid,
            Some(index) if super::slide(self.present, index) & 1 != 0 => Arrival::Duplicate,
            Some(0) => Arrival::InOrder,
            Some(_) => Arrival::Early,
        }
    }

    /// Classifies and records a plain packet, if it is the next and nothing else is pending.
    #[inline(always)]
    pub(super) fn take_next(&mut self, header: &SequenceHeader) -> bool {
        let timed = self.timer.deadline().is_some();
        let next = header.sequence() == self.next && self.held.is_empty() && timed;
        if next {
            self.last_serial = header.serial();
            self.owed = self.owed.saturating_add(1);
            self.next = self.next.wrapping_add(1);
        }
        next
    }

    /// Notes a valid, sequenced packet.
    #[inline(always)]
    pub(super) fn record(
        &mut self,
        header: &SequenceHeader,
        arrival: Arrival,
        now: &impl Fn() -> Instant,
    ) {
        self.last_serial = header.serial();
        // Anything unusual means that the sender is repairing a loss, or soon has to.
        if arrival != Arrival::InOrder || self.present != 0 || header.is_urgent() {
            self.owed = ACK_EVERY;
        } else {
            self.owed = self.owed.saturating_add(1);
            if self.timer.deadline().is_none() {
                self.timer.set(now() + ACK_DELAY);
            }
        }
        if arrival == Arrival::InOrder {
            self.advance();
        }
    }

    pub(super) fn hold(&mut self, header: &SequenceHeader, packet: T) {
        let Some(index @ ..WINDOW) = offset(self.next, header.sequence()) else { return };
        if self.held.len() <= index {
            // Powers of two keep the capacity within the window.
            self.held.reserve_exact((index + 1).next_power_of_two() - self.held.len());
            self.held.resize_with(index + 1, || None);
        }
        self.held[index] = Some(packet);
        self.present |= 1 << index;
    }

    #[inline]
    pub(super) fn next_held(&mut self) -> Option<T> {
        if self.present & 1 == 0 { None } else { self.advance() }
    }

    #[inline(always)]
    fn advance(&mut self) -> Option<T> {
        self.next = self.next.wrapping_add(1);
        self.present >>= 1;
        self.held.pop_front().flatten()
    }

    #[inline(always)]
    pub(super) fn report(&self) -> Report {
        if self.present == 0 {
            return Report { cumulative: self.next, selective: 0, echo: Some(self.last_serial) };
        }
        // A reply can leave while packets are deliverable but still held.
        let ready = self.present.trailing_ones();
        Report {
            cumulative: self.next.wrapping_add(ready),
            selective: slide(self.present, ready as usize + 1),
            echo: Some(self.last_serial),
        }
    }

    /// Notes that a whole report is on its way.
    #[inline]
    pub(super) fn acknowledged(&mut self) {
        self.owed = 0;
        self.timer.postpone();
    }

    #[inline]
    pub(super) fn ack_pending(&self) -> bool {
        self.owed > 0
    }

    #[inline]
    pub(super) fn ack_due(&self) -> bool {
        self.owed >= ACK_EVERY
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timer.deadline().filter(|_| self.ack_pending() && !self.ack_due())
    }

    #[inline(always)]
    pub(super) fn has_new_deadline(&self) -> bool {
        !self.timer.is_taken() && self.ack_pending()
    }

    pub(super) fn take_deadline(&mut self) -> Option<Instant> {
        self.deadline().inspect(|_| self.timer.mark_taken())
    }

    pub(super) fn on_timeout(&mut self, now: Instant) {
        self.timer.give_again();
        if self.deadline().is_some() && self.timer.fires(now, ACK_DELAY) {
            self.owed = ACK_EVERY;
        }
    }

    pub(super) fn into_packets(self) -> impl Iterator<Item = T> {
        self.held.into_iter().flatten()
    }
}
