//! What the program is told of its devices.

use std::fmt;

use verbline_transport::device::EventKind;

use crate::wire::control::WorkerIndex;

/// An asynchronous event from a device, such as a port going down, or a step in recovering from
/// one. It needs no answer, and displays as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceEvent {
    device: String,
    worker: Option<WorkerIndex>,
    kind: DeviceEventKind,
    code: Option<u32>,
    meaning: String,
}

/// What a [`DeviceEvent`] means for traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceEventKind {
    /// The port went down. New connections take another transport, or are refused.
    PortDown,
    /// The port came up.
    PortUp,
    /// The port's LID, GIDs or P_Keys changed. Connections whose address is gone end.
    AddressChanged,
    /// A QP failed, and the connections on it end.
    QpFailed,
    /// The device, or a worker's CQ or SRQ, failed. Its connections end, and it will be rebuilt.
    Failed,
    /// It could not be rebuilt yet, and will be tried again. This comes once for each reason.
    RebuildFailed,
    /// A worker can use the device again.
    Rebuilt,
    /// Anything else; [`DeviceEvent::code`] says what.
    Other,
}

impl DeviceEvent {
    pub(super) fn reported(device: &str, worker: Option<WorkerIndex>, event: EventKind) -> Self {
        use EventKind::{CqError, DeviceFatal, GidChange, LidChange, PkeyChange, SrqError};
        use EventKind::{PortActive, PortError, QpAccessError, QpFatal, QpRequestError};
        let kind = match event {
            PortError => DeviceEventKind::PortDown,
            PortActive => DeviceEventKind::PortUp,
            LidChange | GidChange | PkeyChange => DeviceEventKind::AddressChanged,
            QpFatal | QpRequestError | QpAccessError => DeviceEventKind::QpFailed,
            CqError | SrqError | DeviceFatal => DeviceEventKind::Failed,
            _ => DeviceEventKind::Other,
        };
        Self { code: Some(event.code()), ..Self::new(device, worker, kind, event) }
    }

    pub(super) fn new(
        device: &str,
        worker: Option<WorkerIndex>,
        kind: DeviceEventKind,
        meaning: impl ToString,
    ) -> Self {
        Self { device: device.to_owned(), worker, kind, code: None, meaning: meaning.to_string() }
    }

    /// The device's name. A node uses one port of it.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// The [index](crate::Worker::index) of the one worker that it concerns. `None` if every
    /// worker is told.
    pub fn worker(&self) -> Option<usize> {
        self.worker.map(|worker| worker.0.into())
    }

    /// What it means for traffic.
    pub fn kind(&self) -> DeviceEventKind {
        self.kind
    }

    /// Its `ibv_event_type`, if the device raised it.
    pub fn code(&self) -> Option<u32> {
        self.code
    }
}

impl fmt::Display for DeviceEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.device, self.meaning)
    }
}
