//! One engine's UD traffic: a UDP socket at each local address that a peer was invited to.
//!
//! The secret in a datagram, not its source address, says who sent it.

use std::collections::HashMap;
use std::net::UdpSocket;
use std::sync::Arc;

use zerocopy::{FromBytes, IntoBytes};

use super::batch::{Arrivals, Departures};
use super::directory::Way;
use super::station::{Station, Watched};
use super::wire::{Arrival, DatagramHeader};
use crate::device::{Gid, Secret};
use crate::soft::link::{Peer, Responder, Route};

pub(super) struct Datagrams {
    station: Arc<Station>,
    /// These three are copies of what the directory says.
    sockets: Vec<Arc<UdpSocket>>,
    guests: HashMap<Secret, Gid>,
    ways: HashMap<Peer, (Way, usize)>,
    departures: Departures,
    /// The socket that the departures will leave through, if there are any.
    departing: Option<usize>,
    arrivals: Arrivals,
}

impl Datagrams {
    pub fn new(station: Arc<Station>) -> Self {
        let (sockets, guests, ways, departures, departing, arrivals) = Default::default();
        Self { station, sockets, guests, ways, departures, departing, arrivals }
    }

    #[inline]
    pub fn socket_count(&self) -> usize {
        self.sockets.len()
    }

    /// Whether a poll has work that no socket will announce.
    pub fn has_work(&self) -> bool {
        !self.arrivals.is_empty()
    }

    pub fn copy_directory(&mut self) {
        self.announce();
        self.sockets.drain(..).for_each(|socket| self.station.unwatch(socket));
        self.guests.clear();
        self.ways.clear();
        let directory = self.station.directory.lock();
        for (gid, secret, socket) in directory.datagram_guests(self.station.endpoint) {
            self.guests.insert(secret, gid);
            if !self.sockets.iter().any(|known| Arc::ptr_eq(known, socket)) {
                match self.station.watch(socket, Watched::Datagrams(self.sockets.len())) {
                    Ok(()) => self.sockets.push(Arc::clone(socket)),
                    Err(error) => tracing::warn!(%error, "cannot watch a UDP socket"),
                }
            }
        }
    }

    /// A datagram for a peer that has not invited it is lost.
    pub fn send(&mut self, peer: &Peer, route: &Route, payload: &[u8]) {
        let way = self.ways.get(peer).copied().or_else(|| self.learn_way(peer));
        let Some((Way { address, secret }, socket)) = way else { return };
        if self.departing != Some(socket) || self.departures.is_full() {
            self.announce();
        }
        self.departing = Some(socket);
        self.departures.push(address, DatagramHeader::new(secret, route).as_bytes(), payload);
    }

    #[cold]
    fn learn_way(&mut self, peer: &Peer) -> Option<(Way, usize)> {
        let (way, from) =
            self.station.directory.lock().datagram_way(self.station.endpoint, peer)?;
        let socket = self.sockets.iter().position(|socket| Arc::ptr_eq(socket, &from))?;
        self.ways.insert(*peer, (way, socket));
        Some((way, socket))
    }

    #[inline]
    pub fn announce(&mut self) {
        if let Some(socket) = self.departing.take() {
            self.departures.send(&self.sockets[socket]);
        }
    }

    /// Reads a socket that may be ready, once. What was read before must have been used up.
    pub fn serve(&mut self, index: usize) {
        if let Some(socket) = self.sockets.get(index) {
            self.arrivals.fill(socket);
        }
    }

    /// Delivers what has been read, until that or `budget` is used up.
    #[inline]
    pub fn consume(&mut self, budget: &mut usize, responder: &mut impl Responder) {
        while *budget > 0
            && let Some(datagram) = self.arrivals.take()
        {
            if let Ok((header, payload)) = DatagramHeader::ref_from_prefix(datagram)
                && let Some(&source) = self.guests.get(&header.secret)
            {
                *budget -= 1;
                responder.accept(&Arrival { source, route: header.route(), payload });
            }
        }
    }
}
