//! Admits a limited number at a time, in the order in which they came.
//!
//! Room is handed straight to the first in line, so a departure wakes only those that fit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use verbline_transport::Origin;

use super::operation::wake;

#[derive(Debug)]
pub(super) struct Gate {
    most_holders: usize,
    /// Nobody is admitted while the holders weigh this much.
    most_weight: usize,
    state: Mutex<State>,
    origin: Origin,
}

#[derive(Debug, Default)]
struct State {
    holders: usize,
    weight: usize,
    /// By turn. Whoever is missing from it has been admitted.
    line: BTreeMap<u64, Waker>,
    turns: u64,
}

/// A place in the line, and then the room that it leads to. Dropping it gives up either.
#[derive(Debug)]
pub(super) struct Permit {
    gate: Arc<Gate>,
    /// Set until it is known to have been admitted.
    turn: Option<u64>,
    weight: usize,
}

impl Gate {
    pub fn new(most_holders: usize, most_weight: usize) -> Arc<Self> {
        Arc::new(Self {
            most_holders,
            most_weight,
            state: Mutex::default(),
            origin: Origin::here(),
        })
    }

    pub fn join(self: &Arc<Self>) -> Permit {
        let mut state = self.state.lock();
        let turn = if state.line.is_empty() && self.has_room(&state) {
            state.holders += 1;
            None
        } else {
            let turn = state.turns;
            state.turns += 1;
            state.line.insert(turn, Waker::noop().clone());
            Some(turn)
        };
        Permit { gate: Arc::clone(self), turn, weight: 0 }
    }

    fn has_room(&self, state: &State) -> bool {
        state.holders < self.most_holders && state.weight < self.most_weight
    }
}

impl Permit {
    pub fn poll_admitted(&mut self, context: &Context<'_>) -> Poll<()> {
        let Some(turn) = self.turn else { return Poll::Ready(()) };
        let mut waker = context.waker().clone();
        let mut state = self.gate.state.lock();
        if let Some(waiting) = state.line.get_mut(&turn) {
            std::mem::swap(waiting, &mut waker);
            return Poll::Pending;
        }
        // Those admitted with it weighed nothing then. The next to leave admits it again.
        if state.weight >= self.gate.most_weight {
            state.holders -= 1;
            state.line.insert(turn, waker);
            return Poll::Pending;
        }
        self.turn = None;
        Poll::Ready(())
    }

    /// For one that has been admitted, once it knows what it carries.
    pub fn weigh(&mut self, weight: usize) {
        self.gate.state.lock().weight += weight;
        self.weight += weight;
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.gate.origin.is_inherited() {
            return;
        }
        let mut state = self.gate.state.lock();
        if let Some(waker) = self.turn.and_then(|turn| state.line.remove(&turn)) {
            drop(state);
            return drop(waker);
        }
        state.holders -= 1;
        state.weight -= self.weight;
        while self.gate.has_room(&state)
            && let Some((_, waker)) = state.line.pop_first()
        {
            state.holders += 1;
            drop(state);
            wake(waker);
            state = self.gate.state.lock();
        }
    }
}
