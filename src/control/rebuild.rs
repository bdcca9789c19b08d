//! Making a worker's queue again after its CQ, an SRQ or the whole device has failed.
//!
//! ```text
//! worker                                    control plane
//!   ends the connections on the queue
//!   QueueFailed                       ->      forgets its SRQs and QPs; new connections wait
//!   drains every QP
//!   Rebuild (the old queue)           ->      destroys it, and opens the device if that was lost
//!   takes the new queue               <-      Rebuilt, or RebuildFailed and a later try
//! ```

use std::sync::Arc;
use std::time::{Duration, Instant};

use verbline_transport::device::{AsyncEvent, EventKind};
use verbline_transport::queue::Queue;

use super::Control;
use super::connections::Stage;
use super::mail::{Mail, PortIndex};
use super::ports::open_queue;
use super::queues::{Place, Stock};
use crate::wire::control::WorkerIndex;
use crate::{Error, ErrorKind, inspect};

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A worker has no queue on a port.
pub(super) struct Outage {
    /// Why the last try failed.
    setback: Option<Error>,
    /// When to try. `None` until the worker has let go of the old queue.
    due: Option<Instant>,
    /// What to wait before the next try.
    pause: Duration,
}

impl Outage {
    fn next_pause(&self) -> Duration {
        (2 * self.pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }
}

impl Control {
    /// Whether a new connection should wait for its queue. It fails once a try has.
    pub(super) fn is_being_rebuilt(&self, place: Place) -> Result<bool, Error> {
        match self.outages.get(&place) {
            Some(Outage { setback: Some(why), .. }) => Err(why.clone()),
            outage => Ok(outage.is_some()),
        }
    }

    pub(super) fn on_queue_failed(&mut self, place: Place, why: &Error) {
        if self.outages.contains_key(&place) {
            return;
        }
        self.note_queue(place, inspect::EventKind::QueueFailed, why);
        let rebuilt = std::mem::take(self.stock(place)).rebuilt;
        let relapse = rebuilt.filter(|(since, _)| self.now - *since < SHORTEST_PAUSE);
        let pause = relapse.map_or(Duration::ZERO, |(_, pause)| pause);
        self.outages.insert(place, Outage { setback: None, due: None, pause });
        self.lookups.retain(|each| (each.worker, each.port) != (place.worker, place.port));
        // The worker ends the attached ones itself, and knows what they had delivered.
        let unattached = self.connections_at(place, |stage, has_lease| {
            has_lease && matches!(stage, Stage::AwaitingQp | Stage::AwaitingAccept)
        });
        unattached.into_iter().for_each(|serial| self.fail_connection(serial, why));
        self.retire_shared_qps_at(place);
    }

    /// Every worker has been told to give its queue up.
    pub(super) fn on_device_lost(&mut self, port: PortIndex) {
        let Ok(name) = self.ports.get(port).device().map(|it| it.info().name.clone()) else {
            return;
        };
        let message = format!("cannot use {name}: the device failed, and is not back yet");
        let why = Error::new(ErrorKind::Transport, message);
        self.ports.lose(port, why.clone());
        self.announce_ports();
        self.orphans.retain(|(at, _)| *at != port);
        for worker in (0..).take(self.workers.len()).map(WorkerIndex) {
            self.on_queue_failed(Place { worker, port }, &why);
        }
        self.withdraw_xrc_receivers(&why, |_, each| each.port == port);
        self.sessions.values_mut().for_each(|session| drop(session.contacts.remove(&port)));
    }

    /// A worker that has just been added has missed the loss of any device before that.
    pub(super) fn report_lost_devices(&mut self, worker: WorkerIndex) {
        for port in (0..self.ports.open.len()).map(PortIndex) {
            if let Err(why) = self.ports.get(port).device().map(drop) {
                let event = AsyncEvent { kind: EventKind::DeviceFatal, context: None };
                self.mail(worker, Mail::Device { port, event });
                self.on_queue_failed(Place { worker, port }, &why);
            }
        }
    }

    pub(super) fn on_dismantled(&mut self, place: Place, remains: Box<Queue>) {
        drop(remains);
        let Some(outage) = self.outages.get_mut(&place) else { return };
        let lost = self.ports.get(place.port).device().is_err();
        let pause = if lost { outage.pause.max(SHORTEST_PAUSE) } else { outage.pause };
        outage.due = Some(self.now + pause);
        self.check_within(pause);
    }

    /// One at a time, since each pins megabytes and heartbeats must go out in between.
    pub(super) fn check_outages(&mut self) {
        self.outages.retain(|place, _| !self.workers[usize::from(place.worker.0)].stopped);
        if let Some((_, place)) = self.next_rebuild().filter(|(due, _)| *due <= self.now) {
            self.rebuild(place);
        }
        if let Some((due, _)) = self.next_rebuild() {
            self.check_within(due.saturating_duration_since(self.now));
        }
    }

    fn next_rebuild(&self) -> Option<(Instant, Place)> {
        self.outages.iter().filter_map(|(&place, outage)| Some((outage.due?, place))).min()
    }

    fn rebuild(&mut self, place: Place) {
        let Place { worker, port } = place;
        let opened = self.ports.reopen(port, &self.settings).and_then(|device| {
            let queue = open_queue(&*device, &self.ports.get(port).budget, worker);
            Ok((Box::new(queue.map_err(Error::device)?), device.info().name.clone()))
        });
        match opened {
            Ok((queue, name)) => {
                self.note_queue(place, inspect::EventKind::Rebuilt, &"the queue was rebuilt");
                let rebuilt = self.outages.remove(&place).map(|it| (self.now, it.next_pause()));
                *self.stock(place) = Stock::new(Arc::clone(queue.supplier()));
                self.stock(place).rebuilt = rebuilt;
                self.mail(worker, Mail::Rebuilt { port, name, queue });
                self.announce_ports();
            }
            Err(error) => self.postpone(place, error.prefixed(format_args!("cannot rebuild yet"))),
        }
        self.runnable.extend(self.connections_at(place, |stage, _| stage == Stage::AwaitingQp));
    }

    fn postpone(&mut self, place: Place, error: Error) {
        let Some(outage) = self.outages.get_mut(&place) else { return };
        outage.pause = outage.next_pause();
        outage.due = Some(self.now + outage.pause);
        let before = outage.setback.replace(error.clone());
        if before.is_none_or(|before| before.kind() != error.kind()) {
            self.note_queue(place, inspect::EventKind::QueueFailed, &error);
            self.mail(place.worker, Mail::RebuildFailed { port: place.port, error });
        }
    }

    fn connections_at(
        &self,
        Place { worker, port }: Place,
        wanted: impl Fn(Stage, bool) -> bool,
    ) -> Vec<super::Serial> {
        let here = self.connections.iter().filter(|(_, it)| (it.worker, it.port) == (worker, port));
        here.filter(|(_, it)| wanted(it.stage, it.lease.is_some())).map(|(&key, _)| key).collect()
    }
}
