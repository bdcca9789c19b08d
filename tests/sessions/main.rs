//! The control plane as users meet it: addresses, keys, transports, and peers that die.

mod admission;
mod devices;
mod inspection;
mod limits;
mod liveness;
mod log;
mod metrics;
mod names;
mod pair;
mod publishers;
mod raw;
mod refusals;
mod series;
mod socket;
mod tcp;
mod versions;
mod warnings;

use std::time::{Duration, Instant};

use verbline::{Error, Event, Node, NodeEvent, Worker};

/// Only a hang gets here.
const PATIENCE: Duration = Duration::from_secs(60);

/// Polls the workers until the first is told that a connection is up or has failed.
fn next_outcome(first: &mut Worker, others: &mut [&mut Worker]) -> Result<(), Error> {
    let (mut outcome, deadline) = (None, Instant::now() + PATIENCE);
    loop {
        assert!(Instant::now() < deadline, "the connection neither came up nor failed");
        for other in &mut *others {
            other.poll(|_, _| ());
        }
        first.wait(Some(Duration::from_millis(1)), |_, event| match event {
            Event::Connected { .. } => outcome = Some(Ok(())),
            Event::Closed { error, .. } => outcome = error.cloned().map(Err),
            _ => {}
        });
        if let Some(outcome) = outcome {
            return outcome;
        }
    }
}

fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "never came to pass: {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The first event that `pick` takes, passing over the others.
fn next_event<T>(node: &Node, pick: impl Fn(NodeEvent) -> Option<T>) -> T {
    let mut picked = None;
    eventually("the event comes", || {
        picked = node.try_event().and_then(|event| pick(event.unwrap()));
        picked.is_some()
    });
    picked.unwrap()
}

fn next_disconnection(node: &Node) -> Option<Error> {
    next_event(node, |event| match event {
        NodeEvent::Disconnected { error, .. } => Some(error),
        _ => None,
    })
}

fn worker() -> Worker {
    Worker::builder().build().unwrap()
}
