//! All the sockets of one engine, and when a poll spends a system call on them.
//!
//! A poll that finds nothing makes one call: a read if there is just one socket, and otherwise a
//! look at the epoll set. An engine without QPs makes none, and leaves the watching to the port.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::datagrams::Datagrams;
use super::station::{READY_BATCH, Station, Watched};
use super::streams::Streams;
use crate::device::{AnyCq, Cq, Span};
use crate::soft::Engine;
use crate::soft::link::{LinkHint, Links, Outgoing, Refusal, Responder, Service};
use crate::soft::link::{Slot, Tag, Verdict};
use crate::soft::operation::{Loan, Operation};

pub(crate) struct TcpLinks {
    station: Arc<Station>,
    streams: Streams,
    datagrams: Datagrams,
    /// Sockets that epoll has reported and that have yet to get their turn.
    ready: VecDeque<Watched>,
    has_qps: bool,
    /// The port is watching the sockets.
    dormant: bool,
}

impl TcpLinks {
    pub(super) fn new(station: Arc<Station>) -> Self {
        Self {
            streams: Streams::new(Arc::clone(&station)),
            datagrams: Datagrams::new(Arc::clone(&station)),
            station,
            ready: VecDeque::with_capacity(READY_BATCH),
            has_qps: false,
            dormant: false,
        }
    }

    #[cold]
    fn read_news(&mut self) {
        let accepted = self.station.accepted.take();
        // Their peers may have left while they waited.
        let any_accepted = !accepted.is_empty();
        accepted
            .into_iter()
            .for_each(|(peer, socket, share)| self.streams.adopt(peer, socket, share));
        let changed = self.station.directory_changed.take();
        if changed {
            self.datagrams.copy_directory();
        }
        if changed || any_accepted {
            self.streams.shed_strangers();
        }
    }

    fn rouse(&mut self) {
        if std::mem::take(&mut self.dormant) {
            self.station.take_back();
        }
    }

    #[inline]
    fn find_ready(&mut self) {
        if self.dormant && !self.station.stirred.take() {
            return;
        }
        self.rouse();
        match (self.streams.only(), self.datagrams.socket_count()) {
            (None, 0) if self.streams.is_empty() => {}
            (Some(index), 0) if self.has_qps => self.ready.push_back(Watched::Stream(index)),
            (None, 1) if self.has_qps && self.streams.is_empty() => {
                self.ready.push_back(Watched::Datagrams(0));
            }
            _ => {
                self.station.for_each_ready(|watched| self.ready.push_back(watched));
                if !self.has_qps && self.ready.is_empty() {
                    self.dormant = self.station.hand_over().is_ok();
                }
            }
        }
    }

    #[inline]
    fn consume(&mut self, budget: &mut usize, responder: &mut impl Responder) {
        self.streams.consume(budget, responder);
        self.datagrams.consume(budget, responder);
    }
}

impl Links for TcpLinks {
    const WAITS_FOR_POLLS: bool = true;
    const MAKES_SYSTEM_CALLS: bool = true;

    #[inline]
    unsafe fn send(&mut self, packet: &Outgoing<'_>, hint: &mut LinkHint) -> Result<(), Refusal> {
        if self.station.has_news() {
            self.read_news();
        }
        if packet.route.service != Service::Ud {
            // SAFETY: a payload that is long enough to be lent stays unchanged until its verdict
            // or withdrawal, or on XRC until the announcement, which comes before either.
            return unsafe { self.streams.send(packet, None, hint) };
        }
        let Span { start, len, .. } = packet.payload;
        // SAFETY: the caller says that the payload is readable.
        let payload = unsafe { std::slice::from_raw_parts(start, len as usize) };
        self.datagrams.send(packet.peer, packet.route, payload);
        Ok(())
    }

    unsafe fn send_transfer(
        &mut self,
        packet: &Outgoing<'_>,
        operation: Operation,
        _: Option<Loan<'_>>,
        hint: &mut LinkHint,
    ) -> Result<(), Refusal> {
        if self.station.has_news() {
            self.read_news();
        }
        // SAFETY: the caller keeps the payload as it is until the announcement.
        unsafe { self.streams.send(packet, Some(operation), hint) }
    }

    #[inline]
    fn announce(&mut self) {
        self.streams.announce();
        self.datagrams.announce();
    }

    fn withdraw(&mut self, qp: Slot) {
        self.streams.withdraw(qp);
    }

    #[inline]
    fn settle(&mut self, _promptly: bool, verdicts: &mut Vec<(Tag, Verdict)>) {
        self.streams.settle(verdicts);
    }

    #[inline]
    fn tend(&mut self) {
        if self.station.has_news() {
            self.read_news();
        }
        self.streams.release_receipts(false);
    }

    fn note_qps(&mut self, any: bool) {
        self.has_qps = any;
        if any {
            self.rouse();
        }
    }

    #[inline]
    fn receive(&mut self, mut limit: usize, responder: &mut impl Responder) {
        self.consume(&mut limit, responder);
        if limit > 0 && self.ready.is_empty() {
            self.find_ready();
        }
        while limit > 0
            && let Some(watched) = self.ready.pop_front()
        {
            match watched {
                Watched::Stream(index) => self.streams.serve(index),
                Watched::Datagrams(index) => self.datagrams.serve(index),
            }
            self.consume(&mut limit, responder);
        }
    }

    fn holds_arrivals(&mut self) -> bool {
        self.tend();
        self.rouse();
        if self.ready.is_empty() {
            self.station.for_each_ready(|watched| self.ready.push_back(watched));
        }
        !self.ready.is_empty() || self.streams.holds_frames() || self.datagrams.has_work()
    }

    fn prepare_sleep(&mut self) -> Option<Duration> {
        self.streams.release_receipts(true);
        let busy = self.streams.has_work() || self.datagrams.has_work() || self.station.has_news();
        busy.then_some(Duration::ZERO)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.station.descriptor())
    }

    /// A socket stays ready until a poll has read it.
    fn take_notifications(&mut self) {
        self.station.signal.clear();
        self.rouse();
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn erase(engine: Engine<Self>) -> Cq {
        Cq(AnyCq::Tcp(Box::new(engine)))
    }
}
