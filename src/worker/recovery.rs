//! A worker's reactions to device events, and its part in rebuilding a failed queue.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use verbline_transport::device::{AsyncEvent, DeviceError, EventKind};
use verbline_transport::queue::{QpFailure, Queue};

use super::connection::{Cause, Connection, Phase};
use super::sleeper::Source;
use super::{ConnectionId, Event, Handler, Worker};
use crate::control::mail::{Owner, PortIndex, Request, Serial};
use crate::wire::packet::Token;
use crate::{DeviceEvent, DeviceEventKind, Error, ErrorKind};

/// How often what is left to do is looked at.
const TICK: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Recovery {
    /// For the program.
    pub events: VecDeque<DeviceEvent>,
    /// Whether a node runs it, which dials again by itself and leaves no group.
    pub unattended: bool,
    /// Ports whose queue has failed, and is still here.
    failed: BTreeSet<PortIndex>,
    /// Those whose failure the program has been shown as the device's own event.
    shown: BTreeSet<PortIndex>,
    /// Connections that a better transport could carry.
    outranked: BTreeSet<Token>,
    next_tick: Option<Instant>,
}

impl Worker {
    pub(super) fn on_device_event(&mut self, port: PortIndex, event: AsyncEvent) {
        use EventKind::{ClientReregister, CqError, DeviceFatal, PortActive, SrqError};
        use EventKind::{QpAccessError, QpFatal, QpRequestError, SubnetManagerChange};
        let (kind, owner) = (event.kind, event.context.map(Owner::of));
        let qp = owner.and_then(|owner| owner.qp);
        let held = qp.and_then(|qp| self.qps.get(&qp));
        let home = &mut self.outlets.ports[port.0];
        match (kind, qp) {
            (EventKind::LastWqeReached, _) => {
                if let Some(held) = held {
                    home.queue.last_wqe_reached(held.id);
                }
                // It is a step of every teardown, not news.
                return;
            }
            // It has failed on its way here, and must not be shared any more.
            (QpFatal | QpRequestError | QpAccessError, Some(qp)) if held.is_none() => {
                self.request(Request::QpFailed { qp });
            }
            (QpFatal | QpRequestError | QpAccessError, Some(qp)) => {
                self.on_qp_failed(qp, &QpFailure::other(kind));
            }
            (EventKind::PathMigrationError, Some(qp))
                if held.is_some_and(|held| held.handle.has_failed()) =>
            {
                self.on_qp_failed(qp, &QpFailure::other(kind));
            }
            (CqError | SrqError | DeviceFatal, _) => {
                let action = format!("use {}", home.name);
                home.queue.break_down(DeviceError::failed(action, kind.to_string()));
                // The rest follows from polling it.
                home.in_use |= home.queue.has_events();
                self.recovery.shown.insert(port);
            }
            (PortActive | SubnetManagerChange | ClientReregister, _) => self.renew_groups(port),
            (EventKind::GidChange, _) => self.rejoin_within(Duration::ZERO),
            _ => {}
        }
        let (home, worker) = (&self.outlets.ports[port.0], owner.and_then(|it| it.worker));
        let event = DeviceEvent::reported(&home.name, worker, kind);
        self.recovery.events.push_back(event.on_port(home.queue.port()));
    }

    #[cold]
    pub(super) fn on_broke_down(&mut self, port: PortIndex, cause: &DeviceError) {
        let error = Error::new(ErrorKind::Transport, cause);
        self.request(Request::QueueFailed { worker: self.index, port, why: error.clone() });
        let home = &self.outlets.ports[port.0];
        self.sleeper.forget(home.queue.descriptor());
        for serial in home.serials.values().copied().collect::<Vec<_>>() {
            self.on_qp_failed(serial, &QpFailure::other(cause));
        }
        // Flushes may have come first, and this explains them better than any peer could.
        for token in self.agenda.ending.clone() {
            if self.connections.get(token).is_some_and(|each| uses(each, port)) {
                self.end(token, Cause::Failed(error.clone()));
            }
        }
        if !self.recovery.shown.contains(&port) {
            self.report(port, DeviceEventKind::Failed, cause);
        }
        self.recovery.failed.insert(port);
        self.tick_within(TICK);
    }

    /// Hands over each failed queue that nothing refers to any more. No buffer may be on loan.
    #[cold]
    pub(super) fn dismantle_failed_queues(&mut self) {
        for port in self.recovery.failed.clone() {
            if !self.connections.iter().any(|each| uses(each, port))
                && let Some(remains) = self.outlets.ports[port.0].dismantle()
            {
                self.recovery.failed.remove(&port);
                let remains = Box::new(remains);
                self.request(Request::Rebuild { worker: self.index, port, remains });
            }
        }
    }

    pub(super) fn on_rebuilt(&mut self, port: PortIndex, name: String, queue: Queue) {
        // A sweep of the old queue would never end on the new one.
        self.finish_sweeps();
        let home = &mut self.outlets.ports[port.0];
        home.queue.replace_with(queue);
        home.name = name;
        self.recovery.shown.remove(&port);
        let watch = |descriptor| self.sleeper.watch(descriptor, Source::Port(port));
        match home.queue.descriptor().map_or(Ok(()), watch) {
            Ok(()) => {
                self.report(port, DeviceEventKind::Rebuilt, "its queues were rebuilt");
                self.rejoin_within(Duration::ZERO);
            }
            Err(error) => {
                let cause = DeviceError::os("wait on a new CQ", error);
                home.queue.break_down(cause.clone());
                home.in_use = true;
                self.report(port, DeviceEventKind::RebuildFailed, cause);
            }
        }
    }

    pub(super) fn report(&mut self, port: PortIndex, kind: DeviceEventKind, what: impl ToString) {
        let home = &self.outlets.ports[port.0];
        let event = DeviceEvent::new(&home.name, Some(self.index), kind, what);
        self.recovery.events.push_back(event.on_port(home.queue.port()));
    }

    #[cold]
    pub(super) fn report_device_events(&mut self, handler: &mut impl Handler) {
        while let Some(event) = self.recovery.events.pop_front() {
            handler(self, Event::Device(event));
        }
    }

    pub(super) fn on_outranked(&mut self, serial: Serial) {
        if let Some(&token) = self.tokens.get(&serial).filter(|_| self.recovery.unattended) {
            self.recovery.outranked.insert(token);
            self.tick_within(TICK);
        }
    }

    /// Closes each outranked connection at a moment when that cuts nothing off.
    fn close_outranked(&mut self) {
        for token in std::mem::take(&mut self.recovery.outranked) {
            let connection = self.connections.get(token).filter(|each| !each.is_ending());
            let Some(Connection { phase, mux, regions, .. }) = connection else { continue };
            let busy = mux
                .as_ref()
                .is_some_and(|mux| mux.holds_close() || mux.has_irreplaceable_channels());
            if busy || matches!(phase, Phase::Connecting) {
                self.recovery.outranked.insert(token);
            } else if regions.is_none() {
                self.close(ConnectionId(token));
            }
        }
    }

    pub(super) fn tick_within(&mut self, wait: Duration) {
        let due = self.outlets.environment.now() + wait;
        let due = self.recovery.next_tick.map_or(due, |next| next.min(due));
        self.agenda.wake_at(*self.recovery.next_tick.insert(due));
    }

    pub(super) fn run_recovery_timer(&mut self, now: Instant) {
        if self.recovery.next_tick.take_if(|tick| *tick <= now).is_none() {
            return self.recovery.next_tick.into_iter().for_each(|at| self.agenda.wake_at(at));
        }
        self.dismantle_failed_queues();
        self.close_outranked();
        self.rejoin_groups(now);
        if !(self.recovery.failed.is_empty() && self.recovery.outranked.is_empty()) {
            self.tick_within(TICK);
        }
    }
}

fn uses(connection: &Connection, port: PortIndex) -> bool {
    connection.link.as_ref().is_some_and(|link| link.port == port)
}
