//! The control plane as users meet it: addresses, keys, transports, and peers that die.

mod admission;
mod liveness;
mod refusals;
mod tcp;

use std::time::{Duration, Instant};

use verbline::{Error, Event, Worker};

/// Polls the workers until the first is told that a connection is up or has failed.
fn next_outcome(first: &mut Worker, others: &mut [&mut Worker]) -> Result<(), Error> {
    let (mut outcome, deadline) = (None, Instant::now() + Duration::from_secs(60));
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

fn worker() -> Worker {
    Worker::builder().build().unwrap()
}
