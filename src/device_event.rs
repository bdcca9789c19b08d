//! What the program is told of its devices.

use std::fmt;

use verbline_transport::device::EventKind;

use crate::wire::control::WorkerIndex;

/// An asynchronous event from a device, such as a port going down, or a step in recovering from
/// one. It needs no answer, and displays as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceEvent {
    device: String,
    port: Option<u8>,
    worker: Option<WorkerIndex>,
    kind: DeviceEventKind,
    code: Option<u32>,
    message: String,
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
    /// A [`Watcher`](crate::fabric::Watcher) found a device that is new, or is back.
    Appeared,
    /// Anything else; [`DeviceEvent::code`] says what.
    Other,
}

impl DeviceEvent {
    pub(crate) fn reported(device: &str, worker: Option<WorkerIndex>, event: EventKind) -> Self {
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

    pub(crate) fn new(
        device: &str,
        worker: Option<WorkerIndex>,
        kind: DeviceEventKind,
        message: impl ToString,
    ) -> Self {
        let (device, message) = (device.to_owned(), message.to_string());
        Self { device, port: None, worker, kind, code: None, message }
    }

    pub(crate) fn on_port(self, number: u8) -> Self {
        Self { port: Some(number), ..self }
    }

    /// The device's name. A node uses one port of it.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// The port that it concerns, counted from 1: for a node, the one that it uses. `None` if a
    /// [`Watcher`](crate::fabric::Watcher) heard it of the whole device.
    pub fn port(&self) -> Option<u8> {
        self.port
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

    /// Its `ibv_event_type` without the prefix, such as `PORT_ERR`. What the device did not raise
    /// is `FAILED`, `REBUILD_FAILED`, `REBUILT` or `APPEARED`.
    pub fn name(&self) -> &'static str {
        const BY_CODE: &str = "CQ_ERR QP_FATAL QP_REQ_ERR QP_ACCESS_ERR COMM_EST SQ_DRAINED \
            PATH_MIG PATH_MIG_ERR DEVICE_FATAL PORT_ACTIVE PORT_ERR LID_CHANGE PKEY_CHANGE \
            SM_CHANGE SRQ_ERR SRQ_LIMIT_REACHED QP_LAST_WQE_REACHED CLIENT_REREGISTER GID_CHANGE \
            WQ_FATAL DEVICE_SPEED_CHANGE";
        match (self.code, self.kind) {
            (Some(code), _) => BY_CODE.split(' ').nth(code as usize).unwrap_or("UNKNOWN"),
            (None, DeviceEventKind::Failed) => "FAILED",
            (None, DeviceEventKind::RebuildFailed) => "REBUILD_FAILED",
            (None, DeviceEventKind::Rebuilt) => "REBUILT",
            (None, DeviceEventKind::Appeared) => "APPEARED",
            (None, _) => "UNKNOWN",
        }
    }

    /// What happened, for people.
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for DeviceEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.device, self.message)
    }
}

#[cfg(test)]
mod tests {
    use verbline_transport::verbs::abi;

    use super::*;

    #[test]
    fn events_are_named_as_the_c_header_names_them() {
        let events = abi::facts().filter_map(|(name, code)| {
            Some((name.strip_prefix("IBV_EVENT_")?, EventKind::from_code(*code as u32)))
        });
        let (expected, named): (Vec<_>, Vec<_>) = events
            .map(|(name, kind)| (name, DeviceEvent::reported("rxe0", None, kind).name()))
            .unzip();
        assert_eq!((named.len(), named), (20, expected));
    }
}
