//! State that handles and reactors share, and waiting for it to change.

use event_listener::Event;
use parking_lot::{Mutex, MutexGuard};

#[derive(Debug, Default)]
pub(super) struct Watched<T> {
    state: Mutex<T>,
    changed: Event,
}

impl<T> Watched<T> {
    pub fn new(state: T) -> Self {
        Self { state: Mutex::new(state), changed: Event::new() }
    }

    /// For what nobody waits for.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.state.lock()
    }

    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let outcome = change(&mut self.state.lock());
        self.changed.notify(usize::MAX);
        outcome
    }

    /// Tries `attempt` after each update until it gives something. All that happens, happens in
    /// that last attempt, so dropping the future loses nothing.
    pub async fn until<R>(&self, mut attempt: impl FnMut(&mut T) -> Option<R>) -> R {
        loop {
            if let Some(outcome) = attempt(&mut self.state.lock()) {
                return outcome;
            }
            event_listener::listener!(self.changed => listener);
            if let Some(outcome) = attempt(&mut self.state.lock()) {
                return outcome;
            }
            listener.await;
        }
    }
}
