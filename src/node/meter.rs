//! How a [`Node`](crate::Node)'s handles take part in its metrics.

use std::future::poll_fn;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use crate::control::Commons;
use crate::control::inspection::asking::Asked;
use crate::control::mail::{Inbox, Request};
use crate::metrics::Metrics;
use crate::{Error, ErrorKind};

/// It does not keep the node alive.
#[derive(Clone)]
pub(super) struct Meter {
    control: Weak<Inbox<Request>>,
    missed_publications: Arc<AtomicU64>,
    process: u32,
}

impl Meter {
    pub fn new(commons: &Commons) -> Self {
        Self {
            control: Arc::downgrade(&commons.requests),
            missed_publications: Arc::clone(&commons.missed_publications),
            process: std::process::id(),
        }
    }

    #[cold]
    pub fn count_gap(&self, missing: u64) {
        // A peer says how long its gaps are.
        let add = |count: u64| count.saturating_add(missing);
        self.missed_publications.update(Ordering::Relaxed, Ordering::Relaxed, add);
    }

    pub async fn read(self) -> Result<Metrics, Error> {
        if self.process != std::process::id() {
            return Err(Error::new(ErrorKind::Closed, "the node belongs to the parent process"));
        }
        let asked = self.control.upgrade().map(|control| Asked::new(&control, false));
        let asked = asked.ok_or_else(Error::shut_down)?;
        let snapshot = poll_fn(|context| asked.poll(context.waker())).await;
        Ok(snapshot.ok_or_else(Error::shut_down)?.metrics.clone())
    }
}
