//! Reading the devices' async events, and passing each to whoever must act on it.

use verbline_transport::device::{AsyncEvent, EventKind};

use super::Control;
use super::mail::{Mail, Owner, PortIndex};
use crate::{Error, ErrorKind};

/// Events that no QP depends on are dropped for a worker that is this far behind.
const MAX_MAIL_FOR_NEWS: usize = 4096;

impl Control {
    pub(super) fn read_device_events(&mut self) {
        for port in (0..self.ports.open.len()).map(PortIndex) {
            while let Ok(device) = self.ports.get(port).device() {
                let event = device.next_event().unwrap_or_else(|error| {
                    tracing::warn!(device = device.info().name, %error, "a device's events cannot be read");
                    Some(AsyncEvent { kind: EventKind::DeviceFatal, context: None })
                });
                let Some(event) = event else { break };
                self.note_async_event(port, event);
                self.route_event(port, event);
                self.react(port, event);
            }
        }
    }

    fn route_event(&self, port: PortIndex, event: AsyncEvent) {
        let owner = event.context.map(Owner::of).and_then(|owner| owner.worker);
        for (index, link) in self.workers.iter().enumerate() {
            let concerned = match owner {
                Some(owner) => usize::from(owner.0) == index,
                None if event.kind == EventKind::DeviceFatal => true,
                None => link.inbox.mailbox.waiting() < MAX_MAIL_FOR_NEWS,
            };
            if concerned {
                link.post(Mail::Device { port, event });
            }
        }
    }

    /// For what belongs to no worker.
    fn react(&mut self, port: PortIndex, AsyncEvent { kind, context }: AsyncEvent) {
        use EventKind::{
            ClientReregister, GidChange, LidChange, PkeyChange, PortActive, PortError,
        };
        use EventKind::{DeviceFatal, QpAccessError, QpFatal, QpRequestError, SubnetManagerChange};
        match (kind, context.map(Owner::of)) {
            (DeviceFatal, _) => self.on_device_lost(port),
            (PortActive | PortError | LidChange | GidChange | PkeyChange, _)
            | (SubnetManagerChange | ClientReregister, _) => self.on_port_event(port, kind),
            (QpFatal | QpRequestError | QpAccessError, Some(Owner { worker: None, qp })) => {
                let why = Error::new(ErrorKind::Transport, kind);
                self.withdraw_xrc_receivers(&why, |serial, _| Some(serial) == qp);
            }
            _ => {}
        }
    }
}
