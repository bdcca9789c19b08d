//! All the streams of one engine, tended at a cost of the busy ones only.

use std::collections::HashMap;
use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use super::intake::{Ended, Intake};
use super::station::{Station, Watched};
use super::stream::Stream;
use super::wire::Corrupt;
use crate::soft::link::report_failure;
use crate::soft::link::{LinkHint, Outgoing, Peer, Refusal, Responder, Slot, Tag, Verdict};
use crate::soft::operation::Operation;
use crate::soft::shares::Share;

const MAX_STREAMS: usize = 1 << 16;
/// How long a receipt waits for a reply to travel with.
const RECEIPT_PATIENCE: Duration = Duration::from_micros(50);

pub(super) struct Streams {
    station: Arc<Station>,
    all: Slab<Stream>,
    /// The stream that each peer has opened, and the one that carries our sends to it.
    accepted: HashMap<Peer, usize>,
    sending: HashMap<Peer, usize>,
    /// Those with packets since the last announcement, with news for the engine, and with receipts
    /// held back.
    unannounced: Vec<usize>,
    unsettled: Vec<usize>,
    holding: Vec<usize>,
    intake: Intake,
    /// The stream whose frames are in the intake.
    reading: Option<usize>,
    /// The stream, if there is just one.
    only: Option<usize>,
}

impl Streams {
    pub fn new(station: Arc<Station>) -> Self {
        let (all, accepted, sending, unannounced, unsettled, holding, intake) = Default::default();
        let (reading, only) = (None, None);
        Self {
            station,
            all,
            accepted,
            sending,
            unannounced,
            unsettled,
            holding,
            intake,
            reading,
            only,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    #[inline]
    pub fn only(&self) -> Option<usize> {
        self.only
    }

    /// Whether a poll has work that no socket will announce.
    pub fn has_work(&self) -> bool {
        self.holds_frames() || !self.unsettled.is_empty()
    }

    /// Whether some have been read and not yet acted on.
    pub fn holds_frames(&self) -> bool {
        self.reading.is_some()
    }

    /// A peer dials again only when it has lost its stream, so it never has two.
    pub fn adopt(&mut self, peer: Peer, socket: TcpStream, share: Share) {
        let added = self.add(Stream::accepted(peer, socket, share));
        if let Ok(index) = added.map_err(|error| report_failure("take a data stream", error))
            && let Some(old) = self.accepted.insert(peer, index)
        {
            self.end(old);
        }
    }

    /// Ends the streams of peers that have left the directory.
    pub fn shed_strangers(&mut self) {
        let directory = self.station.directory.lock();
        let strangers = self.all.iter().filter(|(_, stream)| !directory.knows(&stream.peer.gid));
        let strangers: Vec<_> = strangers.map(|(index, _)| index).collect();
        drop(directory);
        strangers.into_iter().for_each(|index| self.end(index));
    }

    fn add(&mut self, stream: Stream) -> io::Result<usize> {
        if self.all.len() >= MAX_STREAMS {
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, "a worker has the most"));
        }
        let index = self.all.vacant_key();
        self.station.watch(&stream.shared.socket, Watched::Stream(index))?;
        self.all.insert(stream);
        self.only = (self.all.len() == 1).then_some(index);
        for list in [&mut self.unannounced, &mut self.unsettled, &mut self.holding] {
            list.reserve(self.all.len());
        }
        Ok(index)
    }

    #[cold]
    fn end(&mut self, index: usize) {
        self.reading.take_if(|reading| *reading == index);
        self.all[index].end();
        enlist(&mut self.unsettled, &mut self.all[index].listed.unsettled, index);
    }

    #[cold]
    fn remove(&mut self, index: usize) {
        let stream = self.all.remove(index);
        self.station.unwatch(&stream.shared.socket);
        // A forked child may hold a copy, which would keep the peer from seeing the end.
        let _ = stream.shared.socket.shutdown(Shutdown::Both);
        for by_peer in [&mut self.accepted, &mut self.sending] {
            if by_peer.get(&stream.peer) == Some(&index) {
                by_peer.remove(&stream.peer);
            }
        }
        self.unannounced.retain(|&listed| listed != index);
        self.holding.retain(|&listed| listed != index);
        self.only = self.all.iter().next().map(|(index, _)| index).filter(|_| self.all.len() == 1);
    }

    #[inline(never)]
    fn find_or_dial(&mut self, peer: Peer) -> Result<usize, Refusal> {
        if let Some(&index) = self.sending.get(&peer) {
            return Ok(index);
        }
        let accepted = self.accepted.get(&peer).copied();
        let index = accepted.map_or_else(|| self.dial(peer), Ok)?;
        self.all[index].carries_sends = true;
        self.sending.insert(peer, index);
        Ok(index)
    }

    fn dial(&mut self, peer: Peer) -> Result<usize, Refusal> {
        let way = self.station.directory.lock().stream_way(&peer.gid);
        let way = way.ok_or(Refusal::Unreachable)?;
        let added = Stream::dial(self.station.endpoint, peer, way).and_then(|it| self.add(it));
        added.map_err(|error| {
            report_failure(&format!("open a data stream to {}", way.address), error)
        })
    }

    /// # Safety
    ///
    /// The payload must stay readable and unchanged until the next [`announce`](Self::announce).
    #[inline]
    pub unsafe fn send(
        &mut self,
        packet: &Outgoing<'_>,
        operation: Option<Operation>,
        hint: &mut LinkHint,
    ) -> Result<(), Refusal> {
        let leads_there = |stream: &Stream| stream.carries_sends && stream.peer == *packet.peer;
        if !self.all.get(hint.0).is_some_and(leads_there) {
            hint.0 = self.find_or_dial(*packet.peer)?;
        }
        let stream = &mut self.all[hint.0];
        // SAFETY: the stream is listed just below, so the next announcement writes it.
        unsafe { stream.send(packet, operation) }?;
        enlist(&mut self.unannounced, &mut stream.listed.unannounced, hint.0);
        Ok(())
    }

    #[inline]
    pub fn announce(&mut self) {
        while let Some(index) = self.unannounced.pop() {
            self.all[index].listed.unannounced = false;
            self.all[index].write();
            self.watch_room(index);
        }
    }

    /// Has epoll report room exactly while there is something to write.
    #[inline]
    fn watch_room(&mut self, index: usize) {
        let stream = &mut self.all[index];
        let wanted = stream.has_unwritten();
        if std::mem::replace(&mut stream.awaits_room, wanted) != wanted
            && self
                .station
                .watch_room(&stream.shared.socket, Watched::Stream(index), wanted)
                .is_err()
        {
            self.end(index);
        }
    }

    /// What is on its way still arrives, but nobody hears of it.
    pub fn withdraw(&mut self, qp: Slot) {
        self.announce();
        self.all.iter_mut().for_each(|(_, stream)| stream.ledger.withdraw(qp));
    }

    #[inline]
    pub fn settle(&mut self, verdicts: &mut Vec<(Tag, Verdict)>) {
        while let Some(index) = self.unsettled.pop() {
            let stream = &mut self.all[index];
            stream.listed.unsettled = false;
            stream.ledger.settle(verdicts);
            if stream.has_ended() {
                stream.ledger.abandon(Verdict::Unreachable, verdicts);
                self.remove(index);
            }
        }
    }

    /// Sends the receipts that have waited long enough, or with `all` every one.
    #[inline]
    pub fn release_receipts(&mut self, all: bool) {
        let mut now = None;
        self.holding.retain(|&index| {
            let Stream { holding_since, listed, .. } = &mut self.all[index];
            let is_young = |since| *now.get_or_insert_with(Instant::now) - since < RECEIPT_PATIENCE;
            listed.holding = !all && holding_since.is_some_and(is_young);
            if !listed.holding && holding_since.is_some() {
                enlist(&mut self.unannounced, &mut listed.unannounced, index);
            }
            listed.holding
        });
        self.announce();
    }

    /// Writes and reads a stream that may be ready, once. The intake must have been used up.
    #[inline]
    pub fn serve(&mut self, index: usize) {
        let Some(stream) = self.all.get_mut(index).filter(|each| !each.has_ended()) else { return };
        if stream.has_unwritten() {
            stream.write();
        }
        match self.intake.fill(&stream.shared.socket, &mut stream.partial) {
            Ok(filled) => self.reading = filled.then_some(index),
            Err(Ended) => self.end(index),
        }
        self.watch_room(index);
    }

    /// Acts on what has been read, until that or `budget` is used up.
    #[inline]
    pub fn consume(&mut self, budget: &mut usize, responder: &mut impl Responder) {
        let Some(index) = self.reading else { return };
        let stream = &mut self.all[index];
        let outcome = stream.consume(&mut self.intake, budget, &self.station.sweeper, responder);
        if stream.ledger.has_verdicts() {
            enlist(&mut self.unsettled, &mut stream.listed.unsettled, index);
        }
        if stream.holding_since.is_some() {
            enlist(&mut self.holding, &mut stream.listed.holding, index);
        }
        match outcome {
            Ok(true) => self.reading = None,
            Ok(false) => {}
            Err(Corrupt) => {
                let peer = stream.shared.socket.peer_addr();
                tracing::warn!(?peer, "a data stream broke the protocol");
                self.end(index);
            }
        }
        self.watch_room(index);
    }
}

#[inline]
fn enlist(list: &mut Vec<usize>, listed: &mut bool, index: usize) {
    if !std::mem::replace(listed, true) {
        list.push(index);
    }
}
