//! One TCP socket to a peer node, and what has been agreed over it.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use verbline_transport::device::{Contact, QueuePair};

use super::mail::{PortIndex, Serial};
use super::network::{Ends, Network, SocketId};
use super::ports::Choice;
use crate::inspect::Peer;
use crate::proto::channel::{Channel, Side};
use crate::proto::handshake::Handshake;
use crate::proto::patience::Patience;
use crate::wire::control::{Cause, ConnectionNumber, Greeting, Introduction, ListenerKey, Message};
use crate::wire::control::{NodeId, Text, Welcome, WorkerIndex, XrcPair};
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
    Proven(Box<(Greeting, Welcome)>, Instant),
    Established(Greeting),
}

pub(super) struct Session {
    pub stage: Stage,
    pub channel: Channel,
    /// `None` while dialling.
    pub ends: Option<Ends>,
    /// With the handshake, and then with the peer's silence.
    pub patience: Patience,
    pub last_heartbeat: Instant,
    /// The last heartbeat left too late for the peer's timeout.
    lapsed: bool,
    /// The system reports a socket's failure once, and to later reads it looks closed.
    failed_write: Option<io::Error>,
    pub introduction: Introduction,
    /// Whether the peer may make connections to this node.
    pub admitted: bool,
    /// How many it has made to each worker.
    pub accepted: BTreeMap<WorkerIndex, usize>,
    pub connections: BTreeMap<ConnectionNumber, Serial>,
    pub xrc_receivers: BTreeMap<XrcPair, (PortIndex, Arc<dyn QueuePair>)>,
    pub choices: BTreeMap<QpKind, Choice>,
    pub contacts: BTreeMap<PortIndex, Option<Box<dyn Contact>>>,
}

impl Session {
    pub fn new(side: Side, timeout: Duration, now: Instant) -> Self {
        Self {
            stage: Stage::Dialling,
            channel: Channel::new(side),
            ends: None,
            patience: Patience::new(timeout, now),
            last_heartbeat: now,
            lapsed: false,
            failed_write: None,
            introduction: Introduction::default(),
            admitted: false,
            accepted: BTreeMap::new(),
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

    /// Who the peer says it is, while the session is not yet established.
    pub fn claimed_node(&self) -> Option<NodeId> {
        match &self.stage {
            Stage::Shaking(handshake, _) => handshake.claimed_peer().map(|peer| peer.node),
            Stage::Proven(known, _) => Some(known.0.node),
            _ => None,
        }
    }

    /// What is known of a peer that has not been admitted.
    pub fn stranger(&self) -> Option<Peer> {
        let name = self.introduction.name.as_deref().map(str::to_owned);
        Some(Peer { name, address: self.ends?.peer.to_string(), ..Peer::default() })
    }

    /// Often enough for the peer's timeout, which may differ from ours.
    pub fn heartbeat_interval(&self) -> Option<Duration> {
        let timeout = Duration::from_millis(self.peer()?.0.peer_timeout_ms);
        let longest = crate::settings::Settings::LONGEST_WAIT;
        Some((timeout / HEARTBEATS_PER_TIMEOUT).clamp(SHORTEST_HEARTBEAT_INTERVAL, longest))
    }

    pub fn send_heartbeat(&mut self, now: Instant) {
        (self.lapsed, self.last_heartbeat) = (self.is_overdue(now), now);
        self.channel.send(&Message::Heartbeat);
    }

    fn is_overdue(&self, now: Instant) -> bool {
        let timeout = self.heartbeat_interval().map(|interval| interval * HEARTBEATS_PER_TIMEOUT);
        timeout.is_some_and(|timeout| now - self.last_heartbeat > timeout)
    }

    /// Tells the peer why the session ends, unless it was the peer that ended it. One that is not
    /// proven is told only that there is no room.
    pub fn say_goodbye(&mut self, error: &Error) {
        let cause = match error.kind() {
            ErrorKind::PeerLost | ErrorKind::PresumedDead | ErrorKind::Aborted => return,
            ErrorKind::PeerSilent => Cause::SILENCE,
            ErrorKind::Refused | ErrorKind::Exhausted => Cause::REFUSED,
            _ => Cause::FAULT,
        };
        match &self.stage {
            Stage::Established(_) | Stage::Shaking(Handshake::Unconfirmed(_), _) => {
                self.channel.send(&Message::Goodbye { cause, reason: Text::new(error) });
            }
            Stage::Shaking(handshake, Some(_)) if error.kind() == ErrorKind::Exhausted => {
                handshake.turn_away(&mut self.channel);
            }
            _ => {}
        }
    }

    /// Returns whether any bytes came.
    pub fn read(
        &mut self,
        id: SocketId,
        network: &mut dyn Network,
        now: Instant,
    ) -> Result<bool, Error> {
        let mut bytes = [0; 4096];
        match network.read(id, &mut bytes) {
            Ok(0) => Err(match &self.failed_write {
                Some(error) => self.explain(error, now),
                None => self.lost("its socket closed"),
            }),
            Ok(len) => {
                self.channel.input.extend_from_slice(&bytes[..len]);
                Ok(true)
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(self.explain(&error, now)),
        }
    }

    fn explain(&self, error: &io::Error, now: Instant) -> Error {
        use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        match (error.kind(), self.peer()) {
            (TimedOut | HostUnreachable | NetworkUnreachable, Some((_, ends))) => {
                silent(ends, error)
            }
            // A frozen host misses the peer's goodbye, and wakes to a reset.
            _ if self.lapsed || self.is_overdue(now) => Error::presumed_dead(),
            _ => self.lost(error),
        }
    }

    pub fn write(&mut self, id: SocketId, network: &mut dyn Network) -> Result<(), Error> {
        while self.ends.is_some() && !self.channel.output.is_empty() {
            match network.write(id, &self.channel.output) {
                Ok(len) => drop(self.channel.output.drain(..len)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // Reading ends the session, after whatever the peer said last.
                Err(error) => {
                    self.channel.output.clear();
                    // A broken pipe only follows a close or an earlier failure.
                    if error.kind() != io::ErrorKind::BrokenPipe {
                        self.failed_write = Some(error);
                    }
                }
            }
        }
        if self.channel.output.len() > MAX_UNWRITTEN {
            return Err(Error::protocol("it has stopped reading its socket"));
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
        match self.peer() {
            Some((_, ends)) => silent(ends, format_args!("no heartbeat for {silence:?}")),
            None => {
                let message =
                    format!("no answer in {handshake:?}; check the address and any firewall");
                Error::new(ErrorKind::Unreachable, message)
            }
        }
    }
}

fn silent(ends: Ends, how: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::PeerSilent, format!("the peer at {} is silent: {how}", ends.peer))
}
