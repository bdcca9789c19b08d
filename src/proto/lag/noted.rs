//! A [`LagQueue`] with notes between its entries, which no entry passes, even as a loss.

use std::collections::VecDeque;

use super::{Entry, LagQueue};
use crate::Lag;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Item<Note> {
    Entry(Entry),
    Note(Note),
}

pub(crate) struct NotedQueue<Note> {
    /// Each note, after a queue of what came before it. They all share one limit.
    earlier: VecDeque<(LagQueue, Note)>,
    latest: LagQueue,
}

impl<Note> NotedQueue<Note> {
    pub fn new(lag: Lag, limit: usize) -> Self {
        Self { earlier: VecDeque::new(), latest: LagQueue::new(lag, limit) }
    }

    /// Whether it holds all that it may, and drops nothing by itself.
    pub fn is_full(&self) -> bool {
        !self.latest.drops() && self.cost() >= self.latest.limit
    }

    pub fn is_half_empty(&self) -> bool {
        self.cost() <= self.latest.limit / 2
    }

    pub fn push(&mut self, entry: Entry) {
        self.latest.push(entry);
        if !self.earlier.is_empty() && self.latest.drops() && self.latest.cost > 0 {
            let mut room = self.latest.limit.saturating_sub(self.latest.cost);
            for (queue, _) in self.earlier.iter_mut().rev() {
                let limit = if queue.cost > room { std::mem::take(&mut room) } else { queue.cost };
                queue.shed(limit, 0);
                room = room.saturating_sub(queue.cost);
            }
        }
    }

    pub fn pop(&mut self) -> Option<Item<Note>> {
        let Some((queue, _)) = self.earlier.front_mut() else {
            return self.latest.pop().map(Item::Entry);
        };
        queue.pop().map(Item::Entry).or_else(|| Some(Item::Note(self.earlier.pop_front()?.1)))
    }

    pub fn push_note(&mut self, note: Note) {
        let empty = LagQueue::new(self.latest.lag, self.latest.limit);
        self.earlier.push_back((std::mem::replace(&mut self.latest, empty), note));
    }

    pub fn notes(&self) -> impl ExactSizeIterator<Item = &Note> {
        self.earlier.iter().map(|(_, note)| note)
    }

    /// Joins what lies on either side of it.
    pub fn remove_note(&mut self, index: usize) {
        let Some((mut joined, _)) = self.earlier.remove(index) else { return };
        let after = self.earlier.get_mut(index).map_or(&mut self.latest, |(queue, _)| queue);
        std::iter::from_fn(|| after.pop()).for_each(|entry| joined.push(entry));
        *after = joined;
    }

    fn cost(&self) -> usize {
        self.latest.cost + self.earlier.iter().map(|(queue, _)| queue.cost).sum::<usize>()
    }
}
