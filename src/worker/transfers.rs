//! A worker's part in a rendezvous: the READs that are under way, and exposures that have outlived
//! their connections.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;
use verbline_transport::queue::{Queue, Refusal, SendTag};

use super::Worker;
use super::connection::Connection;
use super::link::Link;
use crate::QpKind;
use crate::control::mail::Request;
use crate::proto::mux::{Exposed, Landing, PIECE_LEN, Piece, SliceNumber, Unread};
use crate::wire::packet::Token;

/// Time enough for a peer to hear that a connection has ended, and for its READs to finish.
const LINGER: Duration = Duration::from_secs(2);
const MOST_LINGERING: usize = 4096;

struct Read {
    connection: Token,
    slice: SliceNumber,
    _landing: Landing,
}

/// They may outlive their connections.
#[derive(Default)]
pub(super) struct Reads {
    by_tag: BTreeMap<u64, Read>,
    posted: u64,
}

impl Reads {
    pub fn post(&mut self, link: &mut Link, queue: &mut Queue, piece: Piece) -> Result<(), Unread> {
        let Piece { sink, remote, slice, landing } = piece;
        let outcome = queue.read(link.qp, &link.destination, sink, remote, SendTag(self.posted));
        match outcome.map_err(|refused| refused.reason) {
            Ok(()) => {
                let read = Read { connection: link.token, slice, _landing: landing };
                self.by_tag.insert(self.posted, read);
                self.posted += 1;
                Ok(())
            }
            Err(Refusal::NoRoom) => {
                link.starved = true;
                Err(Unread::NoRoom)
            }
            Err(_) => Err(Unread::Unable),
        }
    }
}

pub(super) fn can_read(link: &Link, queue: &Queue) -> bool {
    link.kind != QpKind::Ud && queue.max_transfer_len() >= PIECE_LEN
}

pub(super) fn expose(link: &Link, queue: &Queue, bytes: Bytes) -> Option<Exposed> {
    let exposure =
        can_read(link, queue).then(|| queue.supplier().expose_for_reading(bytes))?.ok()?;
    let (remote, len) = (exposure.remote(), exposure.len());
    Some(Exposed { remote, len, _registration: Box::new(exposure) })
}

/// What XRC connections had exposed when they ended. A READ that found it gone would fail the QP
/// that other connections share.
#[derive(Default)]
pub(super) struct Lingering(VecDeque<(Instant, Exposed)>);

impl Lingering {
    pub fn adopt(&mut self, connection: &mut Connection, now: Instant) {
        let shares_qp = connection.link.as_ref().is_some_and(|link| link.kind == QpKind::Xrc);
        if let Some(mux) = connection.mux.as_mut().filter(|_| shares_qp) {
            self.0.extend(mux.take_exposed().map(|exposed| (now + LINGER, exposed)));
            self.0.drain(..self.0.len().saturating_sub(MOST_LINGERING));
        }
    }

    /// Revokes what has lingered long enough, and returns when the next will have.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        while self.0.pop_front_if(|(end, _)| *end <= now).is_some() {}
        self.0.front().map(|(end, _)| *end)
    }
}

impl Worker {
    /// The READ's sink must have been dropped, since its block may now be used again.
    pub(super) fn on_read(&mut self, SendTag(tag): SendTag, succeeded: bool) {
        let Some(read) = self.outlets.reads.by_tag.remove(&tag) else { return };
        if let Some(connection) = self.connections.get_mut(read.connection) {
            connection.mux(&self.settings).on_read(read.slice, succeeded);
            self.agenda.mark_due(connection);
        }
    }

    pub(super) fn expire_exposures(&mut self, now: Instant) {
        if let Some(next) = self.lingering.expire(now) {
            self.agenda.wake_at(next);
        }
    }

    /// Frees what transfers no longer need, and returns whether to come back.
    pub(super) fn trim_transfers(&mut self) -> bool {
        let spares = self.ledger.landings.trim();
        if !spares.is_empty() {
            // Unmapping a long block would stall the reactor.
            self.request(Request::Dispose(Box::new(spares)));
        }
        self.ledger.landings.needs_trimming()
    }

    /// Leaves what peers may be READing to the control plane.
    pub(super) fn bequeath_exposures(&mut self, now: Instant) {
        self.connections.iter_mut().for_each(|connection| self.lingering.adopt(connection, now));
        if let Some(&(end, _)) = self.lingering.0.back() {
            let exposures = Box::new(std::mem::take(&mut self.lingering));
            self.request(Request::DisposeAt(end, exposures));
        }
    }

    pub(super) fn transfer_bytes(&self) -> usize {
        let muxes = self.connections.iter().filter_map(|connection| connection.mux.as_ref());
        self.ledger.landings.bytes_held()
            + muxes.map(|mux| mux.exposed_bytes()).sum::<usize>()
            + self.lingering.0.iter().map(|(_, exposed)| exposed.len).sum::<usize>()
    }
}
