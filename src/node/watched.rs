//! State that handles and reactors share, and waiting for it to change.
//!
//! Wakers are the program's code, and may poll at once. None is woken or dropped under a lock.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use verbline_transport::Origin;

use super::operation::wake;

#[derive(Debug, Default)]
pub(super) struct Watched<T>(Mutex<Inner<T>>);

#[derive(Debug, Default)]
struct Inner<T> {
    state: T,
    /// Sorted by turn.
    waiting: Vec<(u64, Waker)>,
    turns: u64,
}

impl<T> Inner<T> {
    fn leave(&mut self, turn: u64) -> Option<Waker> {
        let place = self.waiting.binary_search_by_key(&turn, |(each, _)| *each).ok()?;
        Some(self.waiting.remove(place).1)
    }
}

/// A place among those that wait. Its holder must [leave](Watched::leave) in the end.
#[derive(Debug, Default)]
pub(super) struct Turn(Option<u64>);

struct Waiter<'a, T> {
    watched: &'a Watched<T>,
    turn: Turn,
    origin: Origin,
}

impl<T> Drop for Waiter<'_, T> {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            self.watched.leave(&mut self.turn);
        }
    }
}

impl<T> Watched<T> {
    pub fn new(state: T) -> Self {
        Self(Mutex::new(Inner { state, waiting: Vec::new(), turns: 0 }))
    }

    /// For what nobody waits for.
    pub fn lock(&self) -> MappedMutexGuard<'_, T> {
        MutexGuard::map(self.0.lock(), |inner| &mut inner.state)
    }

    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let mut inner = self.0.lock();
        let outcome = change(&mut inner.state);
        // A lone waiter leaves the list its memory.
        let last = inner.waiting.pop();
        let others = (!inner.waiting.is_empty()).then(|| std::mem::take(&mut inner.waiting));
        drop(inner);
        others.into_iter().flatten().chain(last).for_each(|(_, waker)| wake(waker));
        outcome
    }

    /// Tries `attempt` after each update until it gives something. All that happens, happens in
    /// that last attempt, so dropping the future loses nothing.
    pub fn until<R>(
        &self,
        mut attempt: impl FnMut(&mut T) -> Option<R>,
    ) -> impl Future<Output = R> {
        let mut waiter = Waiter { watched: self, turn: Turn::default(), origin: Origin::here() };
        poll_fn(move |context| {
            let waiter = &mut waiter;
            waiter.watched.poll(&mut waiter.turn, context, &mut attempt)
        })
    }

    /// One attempt. If it gives nothing, the next update wakes the task.
    pub fn poll<R>(
        &self,
        Turn(turn): &mut Turn,
        context: &Context<'_>,
        attempt: impl FnOnce(&mut T) -> Option<R>,
    ) -> Poll<R> {
        let mut inner = self.0.lock();
        let replaced = turn.take().and_then(|turn| inner.leave(turn));
        let outcome = attempt(&mut inner.state);
        if outcome.is_none() {
            inner.turns += 1;
            let turn = *turn.insert(inner.turns);
            inner.waiting.push((turn, context.waker().clone()));
        }
        drop(inner);
        drop(replaced);
        outcome.map_or(Poll::Pending, Poll::Ready)
    }

    pub fn leave(&self, Turn(turn): &mut Turn) {
        let waker = turn.take().and_then(|turn| self.0.lock().leave(turn));
        drop(waker);
    }
}
