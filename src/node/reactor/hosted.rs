//! A reactor's turn as a task.

use std::task::{Context, Poll};
use std::time::Duration;

use super::Reactor;
use crate::Error;
use crate::node::pacer::{Pacer, yield_to_others};
use crate::worker::Interrupt;

/// How long a reactor whose runtime has ended waits for a sign of its peers. They may have been
/// tasks of the same runtime, and then none will come.
const LONGEST_SILENCE: Duration = Duration::from_millis(100);

impl Reactor {
    /// Takes one turn, so that the tasks which it has woken run before the next. It is ready when
    /// the reactor has ended, or with an error when the runtime has.
    pub fn poll_hosted(
        &mut self,
        context: &mut Context<'_>,
        pacer: &mut Pacer,
    ) -> Poll<Result<(), Error>> {
        let Self { worker, core } = self;
        core.commands.resume_task();
        let commanded = core.commands.is_pending();
        if !core.tend(worker) {
            return Poll::Ready(Ok(()));
        }
        let deadline = core.timers.first().map(|(at, _)| *at);
        let turn = pacer.poll(context, worker, commanded, deadline, |worker, event| {
            core.on_event(worker, event);
        });
        if turn?.is_ready() {
            yield_to_others(context);
        }
        core.commands.suspend_task(context.waker());
        Poll::Pending
    }

    /// Goes on with a shutdown on the calling thread, for as long as that gets anywhere.
    pub fn linger(&mut self) {
        let Self { worker, core } = self;
        let commands = std::sync::Arc::clone(&core.commands);
        while core.tend(worker)
            && worker.wait_unless(&*commands, Some(LONGEST_SILENCE), |worker, event| {
                core.on_event(worker, event);
            })
        {}
    }
}
