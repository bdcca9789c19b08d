//! A reactor's calls, and running the handlers of its peers'.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;

use super::Core;
use crate::node::call::CallSlot;
use crate::node::operation::contain;
use crate::node::request::{PANICKED, Share};
use crate::node::serve::Service;
use crate::node::{Request, Responder};
use crate::wire::channel::Status;
use crate::{CallId, ConnectionId, Error, Metadata, Worker};

impl Core {
    pub(super) fn track_call(&mut self, call: CallId, slot: &Arc<CallSlot>) {
        slot.state.lock().id = Some(call);
        self.calls.insert(call, Arc::clone(slot));
    }

    pub(super) fn cancel(&mut self, worker: &mut Worker, slot: &CallSlot) {
        let id = slot.state.lock().id;
        if let Some(call) = id {
            worker.cancel(call);
        } else if let Some(job) = self.withdraw(slot.route.id, slot.ticket) {
            job.work.fail(Error::cancelled());
        }
    }

    pub(super) fn on_reply(
        &mut self,
        worker: &Worker,
        call: CallId,
        result: Result<&[u8], &Error>,
    ) {
        if let Some(slot) = self.calls.remove(&call) {
            if result.is_ok() {
                slot.route.answered.store(true, Ordering::Relaxed);
            }
            slot.complete(result.map(|reply| worker.keep(reply)).map_err(Error::clone));
        }
    }

    /// A method's handler and its request, or why the peer is turned away.
    pub(super) fn admit(
        &self,
        connection: ConnectionId,
        method: &str,
        body: Bytes,
        metadata: &Metadata,
        timeout: Option<Duration>,
    ) -> Result<(Service, Request), Status> {
        let peer = self.peer(connection).filter(|_| !self.stopping).ok_or(Status::Closing)?;
        let services = self.shared.services.read();
        let (method, service) = services.get_key_value(method).ok_or(Status::UnknownMethod)?;
        let deadline = timeout.and_then(|timeout| self.now().checked_add(timeout));
        let request =
            Request { method: method.clone(), body, metadata: metadata.clone(), deadline, peer };
        Ok((service.clone(), request))
    }

    pub(super) fn on_request(
        &mut self,
        worker: &mut Worker,
        call: CallId,
        method: &str,
        payload: &[u8],
        metadata: &Metadata,
        timeout: Option<Duration>,
    ) {
        let admitted =
            self.admit(call.connection(), method, worker.keep(payload), metadata, timeout);
        let handled =
            admitted.and_then(|(service, request)| self.handle(worker, call, service, request));
        if let Err(status) = handled {
            worker.refuse(call, status, method);
        }
    }

    fn handle(
        &mut self,
        worker: &mut Worker,
        call: CallId,
        service: Service,
        request: Request,
    ) -> Result<(), Status> {
        match service {
            Service::Inline(handler) => {
                let answer = contain(|| handler(request).map_err(|error| error.to_string()));
                self.answer(worker, call, answer.unwrap_or_else(|| Err(PANICKED.into())));
            }
            // A panic drops the responder, which fails the call.
            Service::Deferred(handler) => {
                let responder = self.responder(call, self.share(&request)?);
                contain(|| handler(request, responder));
            }
            Service::Async(begin) => {
                let (share, mut run) = (self.share(&request)?, begin(request));
                // A task costs more than the rest of a call, and here it would gain no thread.
                if self.shared.tasks.share_the_reactors_thread
                    && let Some(answer) = run.try_finish()
                {
                    self.answer(worker, call, answer);
                } else {
                    let task = run.into_task(self.responder(call, share));
                    contain(|| self.shared.tasks.spawn(task));
                }
            }
            Service::Stream(_) | Service::Listener(_) => return Err(Status::UnknownMethod),
        }
        Ok(())
    }

    fn share(&self, request: &Request) -> Result<Share, Status> {
        Share::take(&self.shared, request.body.len()).ok_or(Status::Overloaded)
    }

    fn responder(&mut self, call: CallId, share: Share) -> Responder {
        let cancelled = Arc::clone(self.requests.entry(call).or_default());
        Responder { call, commands: Arc::clone(&self.commands), cancelled, share: Some(share) }
    }

    pub(super) fn answer(
        &mut self,
        worker: &mut Worker,
        call: CallId,
        answer: Result<Bytes, String>,
    ) {
        self.requests.remove(&call);
        // The call has been cancelled, or its caller is told that the reply is too large.
        let _ = match answer {
            Ok(reply) => worker.answer(call, &reply),
            Err(reason) => worker.reject(call, reason),
        };
    }

    pub(super) fn on_cancelled(&mut self, call: CallId) {
        if let Some(cancelled) = self.requests.remove(&call) {
            cancelled.update(|cancelled| *cancelled = true);
        }
    }
}
