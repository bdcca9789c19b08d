//! Virtual time, for tasks.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::Book;
use crate::chance::Chance;

#[derive(Default)]
pub struct Clock {
    now: Duration,
    sleepers: BTreeMap<Duration, Vec<Waker>>,
}

impl Clock {
    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn set(&mut self, now: Duration) {
        self.now = now;
        while let Some(due) = self.sleepers.first_entry().filter(|first| *first.key() <= now) {
            due.remove().into_iter().for_each(Waker::wake);
        }
    }
}

impl Book {
    /// Sleeps for a random [moment](Chance::moment).
    pub async fn dawdle(&self) {
        let moment = self.lock().rng.moment();
        let end = self.lock().clock.now + moment;
        poll_fn(|context| {
            let clock = &mut self.lock().clock;
            if clock.now >= end {
                return Poll::Ready(());
            }
            clock.sleepers.entry(end).or_default().push(context.waker().clone());
            Poll::Pending
        })
        .await;
    }
}
