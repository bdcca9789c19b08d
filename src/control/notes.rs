//! What the control plane logs, and tells those who watch it.

use std::fmt::Display;
use std::time::{Duration, Instant};

use tracing::field::display;
use verbline_transport::device::{AsyncEvent, EventKind as Raised};

use super::Control;
use super::mail::{Owner, PortIndex, Serial};
use super::network::SocketId;
use super::queues::Place;
use crate::inspect::{Event, EventKind, Peer};
use crate::{DeviceEvent, DeviceEventKind, Error};

const WARNINGS_PER_PERIOD: u32 = 10;
const PERIOD: Duration = Duration::from_secs(10);

/// Limits the warnings that others can cause at will, so that they cannot fill a disk.
#[derive(Default)]
pub(super) struct Throttle {
    /// When the period ends, and how many warnings it has had.
    period: Option<(Instant, u32)>,
}

impl Control {
    /// Whether such a warning may be logged now.
    pub(super) fn may_warn(&mut self) -> bool {
        self.check_throttle();
        let (end, count) = self.throttle.period.get_or_insert((self.now + PERIOD, 0));
        *count = count.saturating_add(1);
        let (left, allowed) = (*end - self.now, *count <= WARNINGS_PER_PERIOD);
        if !allowed {
            self.check_within(left);
        }
        allowed
    }

    pub(super) fn check_throttle(&mut self) {
        let Some((end, count)) = self.throttle.period else { return };
        let count = count.saturating_sub(WARNINGS_PER_PERIOD);
        self.throttle.period.take_if(|_| end <= self.now);
        match count {
            0 => {}
            _ if end > self.now => self.check_within(end - self.now),
            _ => tracing::warn!(count, "more warnings about peers were left out in {PERIOD:?}"),
        }
    }

    /// `what` is "a peer" or "a connection".
    pub(super) fn note_refusal(&mut self, what: &str, peer: Option<Peer>, error: &dyn Display) {
        let shown = peer.as_ref().map(display);
        match self.may_warn() {
            true => tracing::warn!(peer = shown, %error, "refused {what}"),
            false => tracing::debug!(peer = shown, %error, "refused {what}"),
        }
        self.journal.record(EventKind::Refused, error, |event| Event { peer, ..event });
    }

    pub(super) fn note_fallback(&self, session: SocketId, tried: [PortIndex; 2], why: &Error) {
        let (peer, [failed, instead]) =
            (self.peer_of(session), tried.map(|port| self.ports.get(port).transport));
        let what = format!("{failed} does not work; using {instead}");
        tracing::warn!(peer = peer.as_ref().map(display), %why, "{what}");
        self.journal.record(EventKind::Fallback, &format_args!("{what}: {why}"), |event| Event {
            peer,
            ..self.about(tried[0], event)
        });
    }

    pub(super) fn note_queue(&self, place: Place, kind: EventKind, what: &dyn Display) {
        let (device, worker) = (&self.ports.get(place.port).name, usize::from(place.worker.0));
        match kind {
            EventKind::Rebuilt => tracing::info!(device, worker, "{what}"),
            _ => tracing::warn!(device, worker, error = %what, "a queue is out of use"),
        }
        let fill = |event| Event { worker: Some(worker), ..self.about(place.port, event) };
        self.journal.record(kind, what, fill);
    }

    pub(super) fn note_async_event(
        &mut self,
        port: PortIndex,
        AsyncEvent { kind, context }: AsyncEvent,
    ) {
        let known = DeviceEvent::reported(&self.ports.get(port).name, None, kind);
        // A peer can fail its QP as often as it can connect.
        let is_left_out = known.kind() == DeviceEventKind::QpFailed && !self.may_warn();
        let (device, owner) = (&self.ports.get(port).name, context.map(Owner::of));
        let worker = owner.and_then(|owner| Some(usize::from(owner.worker?.0)));
        let describe = |event| {
            let event = Event {
                code: known.code(),
                name: Some(known.name().to_owned()),
                worker,
                ..self.about(port, event)
            };
            match owner.and_then(|owner| owner.qp) {
                Some(qp) => self.about_qp(qp, event),
                None => event,
            }
        };
        match known.kind() {
            // It is a step of every teardown.
            _ if kind == Raised::LastWqeReached => tracing::trace!(device, worker, "{kind}"),
            _ if is_left_out => tracing::debug!(device, worker, "{kind}"),
            DeviceEventKind::PortDown | DeviceEventKind::QpFailed | DeviceEventKind::Failed => {
                let Event { lqpn, peer, .. } = describe(Event::default());
                tracing::warn!(device, worker, lqpn, peer = peer.map(display), "{kind}");
            }
            _ => tracing::info!(device, worker, "{kind}"),
        }
        self.journal.record(EventKind::Async, &kind, describe);
    }

    fn about(&self, port: PortIndex, event: Event) -> Event {
        let port = self.ports.get(port);
        let number = port.device().ok().map(|device| device.info().port);
        Event { device: Some(port.name.clone()), port: number, ..event }
    }

    /// A shared QP that has been retired is no longer known here.
    fn about_qp(&self, qp: Serial, event: Event) -> Event {
        let owner = self.rc_owners.get(&qp).and_then(|id| Some((id, self.connections.get(id)?)));
        let (lqpn, session) = if let Some((_, connection)) = owner {
            (connection.lease.as_ref().map(|lease| lease.qp.number()), Some(connection.session))
        } else if let Some(receiver) = self.xrc_receivers.get(&qp) {
            (receiver.qp.upgrade().map(|qp| qp.number()), Some(receiver.session))
        } else {
            let shared = self.shared_qps.iter().find(|(_, shared)| shared.serial == qp);
            shared.map_or((None, None), |(by, shared)| (Some(shared.qp.number()), by.xrc_session))
        };
        let departed = || owner?.1.departed.as_deref().cloned();
        Event {
            lqpn: lqpn.map(|number| number.get()),
            connection: owner.map(|(id, _)| id.0),
            peer: session.and_then(|session| self.peer_of(session)).or_else(departed),
            ..event
        }
    }
}
