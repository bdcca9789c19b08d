//! One TCP socket to a peer node, and what has been agreed over it.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbline_transport::device::{Contact, QueuePair};

use super::mail::{PortIndex, Serial};
use super::network::{Ends, Network, SocketId};
use super::ports::Choice;
use crate::proto::channel::{Channel, Side};
use crate::proto::handshake::{Acquaintance, Handshake};
use crate::wire::control::{ConnectionNumber, Greeting, Introduction, ListenerKey, XrcPair};
use crate::{Error, ErrorKind, QpKind};

/// Far more than the requests of a full connection table: only a peer that does not read gets here.
const MAX_UNWRITTEN: usize = 64 << 20;
const HEARTBEATS_PER_TIMEOUT: u32 = 5;
const SHORTEST_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(5);

pub(super) enum Stage {
    Dialling,
    /// With the address that was dialled, on the listener.
    Shaking(Handshake, Option<ListenerKey>),
    /// Proven on the dialler, which has yet to decide whether another session makes it needless.
    /// It waits for that other until the given time at most.
    Proven(Box<Acquaintance>, Instant),
    Established(Greeting),
}

pub(super) struct Session {
    pub stage: Stage,
    pub channel: Channel,
    /// `None` while dialling.
    pub ends: Option<Ends>,
    /// When the peer counts as lost, or the handshake as failed.
    pub deadline: Instant,
    pub next_heartbeat: Instant,
    pub introduction: Introduction,
    pub connections: BTreeMap<ConnectionNumber, Serial>,
    pub xrc_receivers: BTreeMap<XrcPair, (PortIndex, Arc<dyn QueuePair>)>,
    pub choices: BTreeMap<QpKind, Choice>,
    pub contacts: BTreeMap<PortIndex, Option<Box<dyn Contact>>>,
}

impl Session {
    pub fn new(side: Side, stage: Stage, ends: Option<Ends>, deadline: Instant) -> Self {
        Self {
            stage,
            channel: Channel::new(side),
            ends,
            deadline,
            next_heartbeat: deadline,
            introduction: Introduction::default(),
            connections: BTreeMap::new(),
            xrc_receivers: BTreeMap::new(),
            choices: BTreeMap::new(),
            contacts: BTreeMap::new(),
        }
    }

    /// The peer and the socket's ends, once the session is established.
    pub fn peer(&self) -> Option<(&Greeting, Ends)> {
        match &self.stage {
            Stage::Established(peer) => Some((peer, self.ends?)),
            _ => None,
        }
    }

    /// Often enough for the peer's timeout, which may differ from ours.
    pub fn heartbeat_interval(&self) -> Option<Duration> {
        let timeout = Duration::from_millis(self.peer()?.0.peer_timeout_ms);
        let longest = crate::settings::Settings::LONGEST_WAIT;
        Some((timeout / HEARTBEATS_PER_TIMEOUT).clamp(SHORTEST_HEARTBEAT_INTERVAL, longest))
    }

    /// Returns whether any bytes came.
    pub fn read(&mut self, id: SocketId, network: &mut dyn Network) -> Result<bool, Error> {
        let mut bytes = [0; 4096];
        match network.read(id, &mut bytes) {
            Ok(0) => Err(self.lost("its socket closed")),
            Ok(len) => {
                self.channel.input.extend_from_slice(&bytes[..len]);
                Ok(true)
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(self.lost(error)),
        }
    }

    pub fn write(&mut self, id: SocketId, network: &mut dyn Network) -> Result<(), Error> {
        while self.ends.is_some() && !self.channel.output.is_empty() {
            match network.write(id, &self.channel.output) {
                Ok(len) => drop(self.channel.output.drain(..len)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // Reading finds the same failure, after whatever the peer said last.
                Err(_) => self.channel.output.clear(),
            }
        }
        if self.channel.output.len() > MAX_UNWRITTEN {
            return Err(self.lost("it has stopped reading its socket"));
        }
        Ok(())
    }

    fn lost(&self, how: impl std::fmt::Display) -> Error {
        match self.peer() {
            Some((_, ends)) => {
                Error::new(ErrorKind::PeerLost, format!("the peer at {} is gone: {how}", ends.peer))
            }
            None => {
                let message = format!("the other side left during the handshake: {how}");
                Error::new(ErrorKind::Unreachable, message)
            }
        }
    }

    /// Why the session ends at its deadline.
    pub fn timed_out(&self, handshake: Duration, silence: Duration) -> Error {
        match self.stage {
            Stage::Established(_) => self.lost(format_args!("no heartbeat for {silence:?}")),
            _ => {
                let message =
                    format!("no answer in {handshake:?}; check the address and any firewall");
                Error::new(ErrorKind::Unreachable, message)
            }
        }
    }
}
