//! Async events: what a device reports outside any CQ.

use std::fmt;

/// A value given when a QP, SRQ or CQ is made and returned with its events. Unlike a queue
/// number it need never be reused, so a late event cannot be taken for a newer object's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EventContext(pub u64);

/// One async event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AsyncEvent {
    /// What happened.
    pub kind: EventKind,
    /// The QP, SRQ or CQ that it happened to; `None` for the port or the whole device.
    pub context: Option<EventContext>,
}

macro_rules! event_kinds {
    ($($code:literal $name:ident $meaning:literal,)*) => {
        /// The type of an async event.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum EventKind {
            $(#[doc = $meaning] $name,)*
            /// A type newer than this library.
            Unknown(u32),
        }

        impl EventKind {
            /// Reads an `ibv_event_type`.
            pub fn from_code(code: u32) -> Self {
                match code {
                    $($code => Self::$name,)*
                    other => Self::Unknown(other),
                }
            }

            /// The `ibv_event_type`.
            pub fn code(self) -> u32 {
                match self {
                    $(Self::$name => $code,)*
                    Self::Unknown(code) => code,
                }
            }
        }

        impl fmt::Display for EventKind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$name => f.write_str($meaning),)*
                    Self::Unknown(code) => write!(f, "unknown event {code}"),
                }
            }
        }
    };
}

event_kinds! {
    0 CqError "a CQ overran or failed",
    1 QpFatal "a QP failed",
    2 QpRequestError "a peer sent a QP an invalid request",
    3 QpAccessError "a peer broke a QP's access rules",
    4 CommunicationEstablished "a QP received its first packet",
    5 SendQueueDrained "a send queue finished draining",
    6 PathMigrated "a QP moved to its alternate path",
    7 PathMigrationError "a QP could not move to its alternate path",
    8 DeviceFatal "the device failed",
    9 PortActive "the port came up",
    10 PortError "the port went down",
    11 LidChange "the port's LID changed",
    12 PkeyChange "the port's P_Key table changed",
    13 SubnetManagerChange "the subnet manager changed",
    14 SrqError "an SRQ failed",
    15 SrqLimitReached "an SRQ fell below its limit",
    16 LastWqeReached "a QP that is closing or has failed will take no more SRQ buffers",
    17 ClientReregister "the subnet manager asked its clients to register again",
    18 GidChange "the port's GID table changed",
    19 WorkQueueFatal "a work queue failed",
    20 SpeedChange "the port's speed changed",
}
