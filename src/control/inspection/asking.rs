//! Asking a node's control plane for a snapshot, from any thread.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;

use crate::control::mail::{Inbox, Request};
use crate::inspect::NodeSnapshot;

struct Slot {
    /// Ready with `None` if the node ended first.
    answer: Poll<Option<Arc<NodeSnapshot>>>,
    waker: Option<Waker>,
}

/// The control plane's end. Dropping it ends the wait.
pub(crate) struct Asker {
    /// Otherwise metrics are enough.
    pub wants_rows: bool,
    slot: Arc<Mutex<Slot>>,
}

impl Asker {
    pub fn answer(self, snapshot: Arc<NodeSnapshot>) {
        self.slot.lock().answer = Poll::Ready(Some(snapshot));
    }
}

impl Drop for Asker {
    fn drop(&mut self) {
        let mut slot = self.slot.lock();
        if slot.answer.is_pending() {
            slot.answer = Poll::Ready(None);
        }
        let waker = slot.waker.take();
        drop(slot);
        // It is the program's code, and must not end the control thread.
        let _ = catch_unwind(AssertUnwindSafe(|| waker.map(Waker::wake)));
    }
}

/// The end that waits.
pub(crate) struct Asked(Arc<Mutex<Slot>>);

impl Asked {
    pub fn new(control: &Inbox<Request>, wants_rows: bool) -> Self {
        let slot = Arc::new(Mutex::new(Slot { answer: Poll::Pending, waker: None }));
        control.post(Request::Survey(Asker { wants_rows, slot: Arc::clone(&slot) }));
        Self(slot)
    }

    pub fn poll(&self, waker: &Waker) -> Poll<Option<Arc<NodeSnapshot>>> {
        let mut slot = self.0.lock();
        slot.waker = Some(waker.clone());
        slot.answer.clone()
    }
}
