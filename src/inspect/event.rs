//! What a watcher is told.

use std::fmt;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::Peer;
use crate::wire::control::Escaped;

/// Something that happened to a node's devices or connections. It displays as one line, escaped,
/// without its time and kind.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Event {
    /// When the node learnt of it. It serializes as in RFC 3339, to the microsecond.
    #[serde(with = "rfc3339")]
    pub time: SystemTime,
    /// The node's [id](crate::NodeId), as it displays.
    pub node: String,
    /// What sort of thing it is.
    pub kind: EventKind,
    /// What happened, for people.
    pub message: String,
    /// The device that it concerns.
    pub device: Option<String>,
    /// The port of it that the node uses.
    pub port: Option<u8>,
    /// Its `ibv_event_type`, if a device raised it.
    pub code: Option<u32>,
    /// That type's [name](crate::DeviceEvent::name).
    pub name: Option<String>,
    /// The one worker that it concerns.
    pub worker: Option<usize>,
    /// The QP that it concerns.
    pub lqpn: Option<u32>,
    /// The [id](super::Connection::id) of the connection that it concerns.
    pub connection: Option<u64>,
    /// The peer that it concerns.
    pub peer: Option<Peer>,
    /// For [`EventKind::Missed`], how many events.
    pub missed: Option<u64>,
}

vocabulary! {
    /// What sort of thing an [`Event`] is.
    EventKind {
        /// An async event of a device, or of one of the node's ports, QPs, CQs or SRQs.
        Async "async",
        /// A worker's queue has failed, or could not be rebuilt yet.
        QueueFailed "queue-failed",
        /// It has been rebuilt.
        Rebuilt "rebuilt",
        /// A connection is up.
        Connected "connected",
        /// A connection has ended cleanly.
        Closed "closed",
        /// A connection has ended with an error, or never came up.
        Failed "failed",
        /// This node has turned a peer or a connection away.
        Refused "refused",
        /// A transport did not work, and the next is being tried.
        Fallback "fallback",
        /// The watcher was too slow, and some events are gone.
        Missed "missed",
    }
}

impl Default for Event {
    fn default() -> Self {
        Self {
            time: SystemTime::UNIX_EPOCH,
            node: String::new(),
            kind: EventKind::Unknown,
            message: String::new(),
            device: None,
            port: None,
            code: None,
            name: None,
            worker: None,
            lqpn: None,
            connection: None,
            peer: None,
            missed: None,
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subjects = [
            self.device.as_deref().map(|device| Escaped(device).to_string()),
            self.worker.map(|worker| format!("worker {worker}")),
            self.lqpn.map(|lqpn| format!("QP {lqpn}")),
            self.peer.as_ref().map(|peer| format!("peer {peer}")),
        ];
        let subjects: Vec<_> = subjects.into_iter().flatten().collect();
        let colon = if subjects.is_empty() { "" } else { ": " };
        write!(f, "{}{colon}{}", subjects.join(", "), Escaped(&self.message))
    }
}

mod rfc3339 {
    use std::time::SystemTime;

    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(time: &SystemTime, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&humantime::format_rfc3339_micros(SystemTime::UNIX_EPOCH.max(*time)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<SystemTime, D::Error> {
        humantime::parse_rfc3339(&String::deserialize(from)?).map_err(de::Error::custom)
    }
}
