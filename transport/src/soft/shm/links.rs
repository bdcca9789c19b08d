//! All the shared-memory links of one engine, polled at a cost of the active ones only.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use super::bell::{Class, SleepNumber};
use super::inbound::Inbound;
use super::outbound::Outbound;
use super::pace::Pace;
use super::port::{Notice, Station, Watched};
use super::ring::FreeLine;
use super::windows::LOOK_EVERY;
use crate::device::{AnyCq, Cq, Span};
use crate::soft::Engine;
use crate::soft::link::{LinkHint, Links, Outgoing, Peer, Refusal, Responder, Slot, Tag, Verdict};
use crate::soft::link::{Route, Service, report_failure};
use crate::soft::operation::{Loan, Operation};

/// Empty polls after which a ring is left to the bell.
const DORMANT_AFTER_POLLS: u64 = 2048;
/// Any peer can erase the bell, so one dormant ring is looked at unasked this often.
const SWEEP_EVERY_TENDINGS: u32 = 64;
/// For the same reason an engine looks at every ring before it sleeps for good. With more than a
/// few, it does that only so often, and cuts its other sleeps short.
pub(super) const FEW_RINGS: usize = 16;
const SEARCH_EVERY: Duration = Duration::from_millis(100);
const MAX_INBOUND: usize = 1 << 14;

#[derive(Clone, Copy)]
struct Primed {
    line: FreeLine,
    /// But for its length.
    label: u64,
    link: usize,
}

pub(crate) struct ShmLinks {
    station: Arc<Station>,
    outbound: Slab<Outbound>,
    by_peer: HashMap<Peer, usize>,
    /// Outbound links that await verdicts or room.
    awaiting: Vec<usize>,
    /// The outbound link whose latest records have not been announced.
    unannounced: Option<usize>,
    /// Where another packet like the last would go. Any send, rewind or lost link clears it.
    primed: Option<Primed>,
    pace: Pace,
    /// The inbound link that had the latest record.
    last_heard: usize,
    inbound: Slab<Inbound>,
    /// Inbound links that are not dormant.
    active: Vec<usize>,
    tendings: u32,
    /// When to look for peers' blocks to unmap, if any is mapped.
    next_look: Option<Instant>,
    next_search: Option<Instant>,
    asleep: bool,
    last_sleep: SleepNumber,
}

impl ShmLinks {
    pub(super) fn new(station: Arc<Station>) -> Self {
        Self {
            last_sleep: SleepNumber(u64::from(station.endpoint.0) << 56),
            station,
            outbound: Slab::new(),
            by_peer: HashMap::new(),
            awaiting: Vec::new(),
            unannounced: None,
            primed: None,
            pace: Pace::default(),
            last_heard: 0,
            inbound: Slab::new(),
            active: Vec::new(),
            tendings: 0,
            next_look: None,
            next_search: None,
            asleep: false,
        }
    }

    #[inline(never)]
    fn find_or_dial(&mut self, peer: &Peer) -> Result<usize, Refusal> {
        if let Some(&index) = self.by_peer.get(peer) {
            return Ok(index);
        }
        let entry = self.outbound.vacant_entry();
        let index = entry.key();
        let dialled = Outbound::dial(*peer, &self.station).and_then(|link| {
            self.station.watch(link.socket.as_fd(), Watched::Outbound(index))?;
            Ok(link)
        });
        entry.insert(dialled.map_err(|error| report_failure("open a shared-memory link", error))?);
        self.by_peer.insert(*peer, index);
        self.awaiting.reserve(self.outbound.len());
        Ok(index)
    }

    /// Points `hint` at the link to `peer`, which is about to be written.
    #[inline(always)]
    fn turn_to(&mut self, peer: &Peer, hint: &mut LinkHint) -> Result<(), Refusal> {
        if self.outbound.get(hint.0).is_none_or(|link| link.peer != *peer) {
            hint.0 = self.find_or_dial(&{ *peer })?;
        }
        if self.unannounced != Some(hint.0) {
            self.announce();
            self.unannounced = Some(hint.0);
        }
        Ok(())
    }

    /// Returns how soon to call it again.
    fn close_unused_windows(&mut self) -> Option<Duration> {
        if self.station.mapped.get() == 0 {
            self.next_look = None;
            return None;
        }
        let now = Instant::now();
        if self.next_look.take_if(|due| *due <= now).is_some() {
            self.inbound.iter_mut().for_each(|(_, link)| link.windows.close_unused());
        }
        Some(*self.next_look.get_or_insert(now + LOOK_EVERY) - now)
    }

    /// With a sleep begun, rouses dormant rings whose ringing was erased. Returns how soon to do
    /// that if it is put off.
    fn search_dormant_rings(&mut self) -> Option<Duration> {
        if self.inbound.len() == self.active.len() {
            return None;
        }
        if self.inbound.len() > FEW_RINGS {
            let now = Instant::now();
            if let Some(due) = self.next_search.filter(|&due| now < due) {
                return Some(due - now);
            }
            self.next_search = Some(now + SEARCH_EVERY);
        }
        for (index, link) in &mut self.inbound {
            if link.dormant && link.has_record() {
                link.resume_polling();
                self.active.push(index);
            }
        }
        None
    }

    /// A peer that an answer has woken needs no second wake-up for its receipt.
    #[cold]
    fn spare_wake_up(&mut self, woken: usize) {
        let Outbound { peer, ended_sleep, .. } = &self.outbound[woken];
        let heard = self.inbound.get_mut(self.last_heard);
        if let Some(link) = heard.filter(|link| link.source == peer.gid) {
            link.ended_sleep = *ended_sleep;
        }
    }

    #[inline(always)]
    fn list_if_awaiting(&mut self, index: usize) {
        let link = &mut self.outbound[index];
        if !link.listed && link.awaits_anything() {
            link.listed = true;
            self.awaiting.push(index);
        }
    }

    #[cold]
    fn remove_outbound(&mut self, index: usize) {
        let link = self.outbound.remove(index);
        self.station.unwatch(link.socket.as_fd());
        self.by_peer.remove(&link.peer);
        self.unannounced.take_if(|unannounced| *unannounced == index);
    }

    #[cold]
    fn read_notices(&mut self) {
        for notice in self.station.notices.take() {
            match notice {
                Notice::Accepted(link) => self.adopt(*link),
                Notice::HungUp => self.take_notifications(),
            }
        }
    }

    fn adopt(&mut self, link: Inbound) {
        let index = self.inbound.vacant_key();
        let watched = match self.inbound.len() {
            ..MAX_INBOUND => self.station.watch(link.socket.as_fd(), Watched::Inbound(index)),
            _ => Err(io::Error::new(io::ErrorKind::QuotaExceeded, "a worker has the most links")),
        };
        if watched.map_err(|error| report_failure("take a shared-memory link", error)).is_ok() {
            self.inbound.insert(link);
            self.active.reserve(self.inbound.len());
            self.active.push(index);
        }
    }

    fn rouse(&mut self, index: usize) {
        if let Some(link) = self.inbound.get_mut(index)
            && link.dormant
            && (link.closed || link.has_record())
        {
            link.resume_polling();
            self.active.push(index);
        }
    }

    #[cold]
    fn answer_bell(&mut self, rung: u64) {
        let classes = (0..Class::COUNT as u64).map(Class::of);
        for class in classes.filter(|class| class.rang_in(rung)) {
            for index in (class.index()..self.inbound.capacity()).step_by(Class::COUNT) {
                self.rouse(index);
            }
        }
    }

    #[cold]
    fn sweep(&mut self) {
        self.close_unused_windows();
        let turn = (self.tendings / SWEEP_EVERY_TENDINGS) as usize;
        self.rouse(turn % self.inbound.capacity().max(1));
        // Backwards, so that a removal moves only entries that have had their turn.
        for place in (0..self.active.len()).rev() {
            let index = self.active[place];
            let link = &mut self.inbound[index];
            let idle = link.idle_polls >= DORMANT_AFTER_POLLS && self.active.len() > 1;
            if idle && !link.closed && link.go_dormant(Class::of(index as u64)) {
                self.active.swap_remove(place);
            }
        }
    }

    #[cold]
    fn remove_inbound(&mut self, place: usize) {
        let link = self.inbound.remove(self.active.remove(place));
        self.station.unwatch(link.socket.as_fd());
    }
}

impl Links for ShmLinks {
    const WAITS_FOR_POLLS: bool = true;

    #[inline(always)]
    unsafe fn send(&mut self, packet: &Outgoing<'_>, hint: &mut LinkHint) -> Result<(), Refusal> {
        self.primed = None;
        self.turn_to(packet.peer, hint)?;
        // SAFETY: the caller's promise is the one that this needs.
        let outcome = unsafe { self.outbound[hint.0].send(packet, &self.station.send_memory) };
        self.list_if_awaiting(hint.0);
        outcome
    }

    unsafe fn send_transfer(
        &mut self,
        packet: &Outgoing<'_>,
        operation: Operation,
        loan: Option<Loan<'_>>,
        hint: &mut LinkHint,
    ) -> Result<(), Refusal> {
        self.primed = None;
        self.turn_to(packet.peer, hint)?;
        // SAFETY: the caller's promise is the one that this needs.
        let outcome = unsafe { self.outbound[hint.0].send_transfer(packet, operation, loan) };
        self.list_if_awaiting(hint.0);
        outcome
    }

    #[inline(always)]
    fn announce(&mut self) {
        if let Some(index) = self.unannounced.take()
            && self.outbound[index].announce()
        {
            self.spare_wake_up(index);
        }
    }

    #[inline(always)]
    fn expect_send(&self) {
        if let Some(Primed { line, .. }) = self.primed {
            // SAFETY: `primed` is cleared before its ring is written or unmapped.
            unsafe { line.claim() };
        }
    }

    #[inline(always)]
    fn prime(&mut self, hint: LinkHint, peer: &Peer, route: &Route) {
        self.primed = self
            .outbound
            .get(hint.0)
            .filter(|link| link.peer == *peer)
            .and_then(|link| link.prime(route))
            .map(|(line, label)| Primed { line, label, link: hint.0 });
    }

    #[inline(always)]
    unsafe fn send_primed(&mut self, payload: Span) -> bool {
        let Some(Primed { line, label, .. }) = self.primed else { return false };
        // SAFETY: `primed` is cleared before its ring is written or unmapped, and the caller
        // vouches for the payload.
        unsafe { line.fill(label | u64::from(payload.len), payload.start, payload.len as usize) };
        true
    }

    #[inline(always)]
    fn count_primed(&mut self, tag: Option<Tag>, service: Service) {
        let Some(Primed { label, link: index, .. }) = self.primed else { return };
        let link = &mut self.outbound[index];
        let next = link.count_primed(tag, service);
        let woken = link.announce();
        self.primed = next.map(|line| Primed { line, label, link: index });
        if tag.is_some() && !std::mem::replace(&mut link.listed, true) {
            self.awaiting.push(index);
        }
        if woken {
            self.spare_wake_up(index);
        }
        // Announcing has fenced, and a second fence would wait for the claim on the next line.
        if self.pace.spoke()
            && let Some(link) = self.inbound.get_mut(self.last_heard)
        {
            link.pay_wake_up_after_fence();
        }
    }

    fn withdraw(&mut self, qp: Slot) {
        for &index in &self.awaiting {
            self.outbound[index].withdraw(qp);
        }
    }

    #[inline]
    fn settle(&mut self, promptly: bool, verdicts: &mut Vec<(Tag, Verdict)>) {
        for place in (0..self.awaiting.len()).rev() {
            let index = self.awaiting[place];
            let link = &mut self.outbound[index];
            let round = link.round;
            link.settle(promptly, verdicts);
            if link.broken || link.round != round {
                self.primed = None;
            }
            if link.broken || !link.awaits_anything() {
                link.listed = false;
                self.awaiting.swap_remove(place);
                if link.broken {
                    self.remove_outbound(index);
                }
            }
        }
    }

    #[inline]
    fn tend(&mut self) {
        if std::mem::take(&mut self.asleep) {
            self.station.sleep.end();
        }
        if self.station.notices.has_mail() {
            self.read_notices();
        }
        self.tendings = self.tendings.wrapping_add(1);
        if self.tendings.is_multiple_of(SWEEP_EVERY_TENDINGS) {
            self.sweep();
        }
    }

    #[inline(always)]
    fn receive(&mut self, mut limit: usize, responder: &mut impl Responder) {
        let rung = self.station.bell.answer();
        if rung != 0 {
            self.answer_bell(rung);
        }
        let (mut place, mut most, room) = (0, usize::MAX, limit);
        if self.pace.awaits_first_look() {
            self.expect_send();
            // One record from each ring: the line after it is probably its writer's.
            (place, most) = (self.pace.hold_off(), 1);
        }
        while limit > 0 && place < self.active.len() {
            let link = &mut self.inbound[self.active[place]];
            match link.receive(limit.min(most), responder) {
                Ok(0) if !link.closed => link.idle_polls += 1,
                Ok(0) | Err(_) => {
                    self.remove_inbound(place);
                    continue;
                }
                Ok(count) => {
                    link.idle_polls = 0;
                    self.last_heard = self.active[place];
                    limit -= count;
                }
            }
            place += 1;
        }
        self.pace.looked(limit < room);
        if place < self.active.len() {
            // Those that were not reached go first next time.
            self.active.rotate_left(place);
        }
    }

    fn holds_arrivals(&mut self) -> bool {
        if self.station.notices.has_mail() {
            self.read_notices();
        }
        let rung = self.station.bell.answer();
        self.answer_bell(rung);
        self.active.iter().any(|&index| self.inbound[index].has_record())
    }

    fn prepare_sleep(&mut self) -> Option<Duration> {
        self.asleep = true;
        self.last_sleep.0 += 1;
        self.station.sleep.begin(self.last_sleep);
        let for_search = self.search_dormant_rings();
        let mut quiet = self.station.bell.is_quiet() && !self.station.notices.has_mail();
        for &index in &self.active {
            let link = &mut self.inbound[index];
            link.pay_wake_up();
            // A sleeping engine polls seldom, and must still shed the rings that have gone quiet.
            link.idle_polls += DORMANT_AFTER_POLLS / 16;
            quiet &= !link.closed && !link.has_record();
        }
        let mut awaiting = self.awaiting.iter().map(|&index| &self.outbound[index]);
        if !quiet || awaiting.clone().any(Outbound::has_news) {
            return Some(Duration::ZERO);
        }
        let for_room = awaiting.any(Outbound::needs_polling).then_some(Duration::from_millis(1));
        for_room.or_else(|| self.close_unused_windows()).into_iter().chain(for_search).min()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.station.descriptor())
    }

    fn take_notifications(&mut self) {
        Arc::clone(&self.station).for_each_ready(|watched| match watched {
            Watched::Outbound(index) if self.outbound.contains(index) => {
                self.outbound[index].read_socket();
                self.list_if_awaiting(index);
            }
            Watched::Inbound(index) if self.inbound.contains(index) => {
                self.inbound[index].read_socket();
                self.rouse(index);
            }
            _ => {}
        });
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn erase(engine: Engine<Self>) -> Cq {
        Cq(AnyCq::Shm(Box::new(engine)))
    }
}

impl Drop for ShmLinks {
    fn drop(&mut self) {
        // The send memory may outlive the engine and be written again.
        for (_, link) in &mut self.outbound {
            link.broken = true;
            link.settle(true, &mut Vec::new());
        }
    }
}
