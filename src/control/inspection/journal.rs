//! A node's latest events, kept only while someone is watching.

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use verbline_transport::Signal;

use crate::inspect::{Event, EventKind};

const CAPACITY: usize = 1024;

/// How many events had been recorded before the one that a watcher is to be told next.
#[derive(Clone, Copy)]
pub(super) struct Cursor(u64);

#[derive(Default)]
pub(crate) struct Journal(Mutex<Option<Ring>>);

struct Ring {
    events: VecDeque<Event>,
    /// How many have left the front.
    forgotten: u64,
    reader: Arc<Signal>,
}

impl Journal {
    /// `describe` fills in whom the event concerns. It is not called unless someone is watching.
    pub fn record(
        &self,
        kind: EventKind,
        message: &dyn Display,
        describe: impl FnOnce(Event) -> Event,
    ) {
        let Some(ring) = &mut *self.0.lock() else { return };
        if ring.events.len() == CAPACITY {
            ring.events.pop_front();
            ring.forgotten += 1;
        }
        let (time, message) = (SystemTime::now(), message.to_string());
        ring.events.push_back(describe(Event { time, kind, message, ..Event::default() }));
        ring.reader.raise();
    }

    /// From now on each event raises `reader`.
    pub(super) fn follow(&self, reader: &Arc<Signal>) -> Cursor {
        let new = || Ring { events: VecDeque::new(), forgotten: 0, reader: Arc::clone(reader) };
        let mut ring = self.0.lock();
        let ring = ring.get_or_insert_with(new);
        Cursor(ring.forgotten + ring.events.len() as u64)
    }

    /// Call when nobody follows it.
    pub(super) fn rest(&self) {
        *self.0.lock() = None;
    }

    pub(super) fn next(&self, Cursor(place): &mut Cursor) -> Option<Event> {
        let ring = self.0.lock();
        let ring = ring.as_ref()?;
        if let missed @ 1.. = ring.forgotten.saturating_sub(*place) {
            *place = ring.forgotten;
            return Some(Event {
                time: ring.events.front()?.time,
                kind: EventKind::Missed,
                message: format!("{missed} events were missed; read them sooner"),
                missed: Some(missed),
                ..Event::default()
            });
        }
        let event = ring.events.get((*place - ring.forgotten) as usize)?;
        *place += 1;
        Some(event.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reader_is_told_exactly_what_it_missed() {
        let (journal, signal) = (Journal::default(), Arc::new(Signal::new().unwrap()));
        journal.record(EventKind::Closed, &"unwatched", |_| unreachable!());
        let [mut slow, mut quick] = [(); 2].map(|()| journal.follow(&signal));
        for number in 0..CAPACITY + 5 {
            journal.record(EventKind::Closed, &number, |event| event);
            assert_eq!(journal.next(&mut quick).unwrap().message, number.to_string());
        }
        assert_eq!(journal.next(&mut quick), None);
        assert_eq!(journal.next(&mut slow).unwrap().missed, Some(5));
        let rest = std::iter::from_fn(|| journal.next(&mut slow)).map(|event| event.message);
        assert!(rest.eq((5..CAPACITY + 5).map(|number| number.to_string())));
    }
}
