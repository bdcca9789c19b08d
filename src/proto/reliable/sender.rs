//! Keeps packets until they are acknowledged, and finds the lost ones.

use std::collections::VecDeque;
use std::mem;
use std::time::Instant;

use super::congestion::Congestion;
use super::rtt::Rtt;
use super::timer::Timer;
use super::{WINDOW, offset, slide};
use crate::proto::earlier;
use crate::wire::sequence::{Report, SERIAL_MASK};

/// A packet overtaken by this many transmissions is lost, not late.
const REORDERING_LIMIT: u64 = 3;

/// Counts transmissions from one, repeats included.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Serial(u64);

impl Serial {
    pub(super) const NONE: Self = Self(0);

    #[inline]
    pub(super) fn on_wire(self) -> u16 {
        self.0 as u16 & SERIAL_MASK
    }

    /// The latest serial up to this one that `echo` could mean. A very old echo is misread, which
    /// can repeat packets but never release one: only sequence numbers do that.
    #[inline]
    fn resolve(self, echo: u16) -> Self {
        Self(self.0.saturating_sub((self.on_wire().wrapping_sub(echo) & SERIAL_MASK).into()))
    }
}

/// A packet about to be posted.
pub(super) struct Transmission<'a, T> {
    pub(super) sequence: u32,
    pub(super) serial: Serial,
    pub(super) urgent: bool,
    pub(super) packet: &'a mut T,
}

struct Slot<T> {
    packet: T,
    /// Its latest transmission.
    serial: Serial,
    repeated: bool,
}

pub(super) struct Sender<T> {
    /// The oldest unacknowledged packet, and the origin of `slots`, `sacked` and `lost`.
    oldest: u32,
    slots: VecDeque<Slot<T>>,
    sacked: u128,
    /// Waiting to be sent again. Never overlaps `sacked`.
    lost: u128,
    latest: Serial,
    /// The highest serial that the peer has echoed.
    echoed: Serial,
    /// Packets were sent since `sent_at` last ran.
    untimed: bool,
    probe_due: bool,
    probe_timer: Timer,
    /// When packets that are only just overtaken count as lost.
    reordering_deadline: Option<Instant>,
    rtt: Rtt,
    congestion: Congestion,
    retransmissions: u64,
}

impl<T> Sender<T> {
    pub(super) fn new(first: u32) -> Self {
        Self {
            oldest: first,
            slots: VecDeque::new(),
            sacked: 0,
            lost: 0,
            latest: Serial::NONE,
            echoed: Serial::NONE,
            untimed: false,
            probe_due: false,
            probe_timer: Timer::default(),
            reordering_deadline: None,
            rtt: Rtt::new(),
            congestion: Congestion::new(),
            retransmissions: 0,
        }
    }

    pub(super) fn in_flight(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn retransmissions(&self) -> u64 {
        self.retransmissions
    }

    /// Packets not known to have arrived or to be lost.
    #[inline]
    fn in_network(&self) -> usize {
        self.count_except(self.sacked | self.lost)
    }

    #[inline]
    fn count_except(&self, bitmap: u128) -> usize {
        // Baseline x86-64 has no instruction that counts bits, and there are seldom any.
        self.slots.len() - if bitmap == 0 { 0 } else { bitmap.count_ones() as usize }
    }

    #[inline]
    pub(super) fn can_send(&self) -> bool {
        // Lost packets keep their place in the window, so new ones cannot crowd them out.
        let claimed = self.count_except(self.sacked);
        self.slots.len() < WINDOW && claimed < self.congestion.window()
    }

    /// The sequence number, serial and urgency that [`send`](Self::send) would give.
    #[inline(always)]
    pub(super) fn preview(&self) -> (u32, Serial, bool) {
        let sequence = self.oldest.wrapping_add(self.slots.len() as u32);
        (sequence, Serial(self.latest.0 + 1), self.congestion.is_pressed(self.in_network() + 1))
    }

    #[inline(always)]
    pub(super) fn has_sent_up_to(&self, cumulative: u32) -> bool {
        cumulative.wrapping_sub(self.oldest) as usize <= self.slots.len()
    }

    #[inline(always)]
    pub(super) fn send(&mut self, packet: T) -> Transmission<'_, T> {
        let index = self.slots.len();
        assert!(index < WINDOW, "sent into a full window");
        self.slots.push_back(Slot { packet, serial: Serial::NONE, repeated: false });
        self.untimed = true;
        // A window that is filling must not wait out the peer's ACK delay.
        self.transmit(index, self.congestion.is_pressed(self.in_network()))
    }

    #[inline(always)]
    fn transmit(&mut self, index: usize, urgent: bool) -> Transmission<'_, T> {
        self.latest.0 += 1;
        let slot = &mut self.slots[index];
        slot.serial = self.latest;
        let sequence = self.oldest.wrapping_add(index as u32);
        Transmission { sequence, serial: slot.serial, urgent, packet: &mut slot.packet }
    }

    #[inline]
    pub(super) fn sent_at(&mut self, now: &impl Fn() -> Instant) {
        if !mem::take(&mut self.untimed) || self.slots.is_empty() {
            return;
        }
        self.rtt.on_send(self.latest, now);
        if self.probe_timer.deadline().is_none() {
            self.probe_timer.set(now() + self.rtt.timeout());
        }
    }

    /// The index of the packet to repeat now.
    #[inline]
    pub(super) fn next_retransmission(&self) -> Option<usize> {
        // The oldest packet holds up delivery of all the others, so it ignores the window.
        if self.probe_due || self.lost & 1 != 0 {
            return Some(0);
        }
        (self.lost != 0 && self.in_network() < self.congestion.window())
            .then(|| self.lost.trailing_zeros() as usize)
    }

    pub(super) fn retransmit(&mut self, now: Instant) -> Option<Transmission<'_, T>> {
        let index = self.next_retransmission()?;
        if mem::take(&mut self.probe_due) {
            self.rtt.on_probe(Serial(self.latest.0 + 1));
        }
        self.lost &= !(1 << index);
        self.slots[index].repeated = true;
        self.retransmissions += 1;
        self.probe_timer.set(now + self.rtt.timeout());
        Some(self.transmit(index, true))
    }

    /// Whether `report` speaks only of packets that were sent.
    #[inline(always)]
    pub(super) fn admits(&self, report: &Report) -> bool {
        let Some(acked) = offset(self.oldest, report.cumulative) else { return true };
        let Some(left) = self.slots.len().checked_sub(acked) else { return false };
        slide(report.selective, left.saturating_sub(1)) == 0
    }

    /// Applies an admitted report, unless a newer one overtook it.
    #[inline(always)]
    pub(super) fn acknowledge(
        &mut self,
        report: &Report,
        now: &impl Fn() -> Instant,
        mut on_acked: impl FnMut(T),
    ) {
        // In a conversation it is for one packet, and nothing is amiss.
        let plain = report.cumulative == self.oldest.wrapping_add(1)
            && self.sacked | self.lost | report.selective == 0
            && !self.congestion.is_pressed(self.slots.len());
        let Some(slot) = self.slots.pop_front_if(|_| plain) else {
            return self.apply(report, now, on_acked);
        };
        on_acked(slot.packet);
        (self.oldest, self.probe_due) = (report.cumulative, false);
        self.probe_timer.postpone();
        self.take_echo(report, now);
        match self.slots.front() {
            Some(next) if !next.repeated && next.serial > self.echoed => {
                self.reordering_deadline = None
            }
            _ => self.look_for_losses(now),
        }
    }

    #[inline(always)]
    fn take_echo(&mut self, report: &Report, now: &impl Fn() -> Instant) {
        let Some(echo) = report.echo else { return };
        self.echoed = self.echoed.max(self.latest.resolve(echo));
        if self.rtt.on_echo(self.echoed, now) {
            self.probe_timer.set(now() + self.rtt.timeout());
            // The next packet must get a whole timeout, not the remains of this one.
            if self.slots.is_empty() {
                self.probe_timer.postpone();
            }
        }
    }

    #[inline(never)]
    fn apply(&mut self, report: &Report, now: &impl Fn() -> Instant, mut on_acked: impl FnMut(T)) {
        let Some(acked) = offset(self.oldest, report.cumulative) else { return };
        if self.slots.is_empty() {
            return;
        }
        let (in_network, sacked) = (self.in_network(), slide(self.sacked, acked));
        for _ in 0..acked {
            if let Some(slot) = self.slots.pop_front() {
                on_acked(slot.packet);
            }
        }
        self.oldest = report.cumulative;
        self.sacked = sacked | report.selective << 1;
        self.lost = slide(self.lost, acked) & !self.sacked;
        if acked > 0 || self.sacked != sacked {
            self.probe_due = false;
            self.probe_timer.postpone();
        }

        self.take_echo(report, now);
        if self.congestion.is_pressed(in_network) {
            self.congestion.on_delivered(in_network - self.in_network(), self.echoed);
        }
        self.look_for_losses(now);
    }

    #[inline(never)]
    fn look_for_losses(&mut self, now: &impl Fn() -> Instant) {
        if !self.mark_lost(REORDERING_LIMIT) {
            self.reordering_deadline = None;
        } else if self.reordering_deadline.is_none() {
            self.reordering_deadline = Some(now() + self.rtt.reordering_allowance());
        }
        if self.slots.is_empty() {
            self.rtt.on_idle();
        }
    }

    /// Marks the packets overtaken by at least `limit` transmissions. Returns whether any that are
    /// overtaken by fewer remain.
    #[inline]
    fn mark_lost(&mut self, limit: u64) -> bool {
        let mut suspects = false;
        for (index, slot) in self.slots.iter().enumerate() {
            match self.echoed.0.checked_sub(slot.serial.0) {
                // First transmissions are in order, so nothing later is overtaken either.
                None if !slot.repeated => break,
                None => {}
                Some(_) if (self.sacked | self.lost) >> index & 1 != 0 => {}
                Some(lead) if lead < limit => suspects = true,
                Some(_) => {
                    self.lost |= 1 << index;
                    self.congestion.on_lost(slot.serial, self.latest);
                }
            }
        }
        suspects
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        earlier(self.probe_deadline(), self.reordering_deadline)
    }

    #[inline]
    fn probe_deadline(&self) -> Option<Instant> {
        self.probe_timer.deadline().filter(|_| !self.slots.is_empty() && !self.probe_due)
    }

    #[inline(always)]
    pub(super) fn has_new_deadline(&self) -> bool {
        (!self.probe_timer.is_taken() && !self.slots.is_empty())
            || self.reordering_deadline.is_some()
    }

    pub(super) fn take_deadline(&mut self) -> Option<Instant> {
        if self.probe_deadline().is_some() {
            self.probe_timer.mark_taken();
        }
        self.deadline()
    }

    pub(super) fn on_timeout(&mut self, now: Instant) {
        self.probe_timer.give_again();
        if self.reordering_deadline.take_if(|deadline| *deadline <= now).is_some() {
            self.mark_lost(0);
        }
        if self.probe_deadline().is_some() && self.probe_timer.fires(now, self.rtt.timeout()) {
            self.probe_due = true;
            self.rtt.back_off();
        }
    }

    pub(super) fn into_packets(self) -> impl Iterator<Item = T> {
        self.slots.into_iter().map(|slot| slot.packet)
    }
}
