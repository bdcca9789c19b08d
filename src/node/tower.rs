//! A peer's method as a tower service, and a tower service as a handler.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use bytes::Bytes;
use futures_lite::future::Boxed;
use parking_lot::Mutex;
use tower_service::Service;

use super::gate::{Gate, Permit};
use super::serve::{self, Run};
use super::{Call, HandlerError, Node, Peer, Request};
use crate::wire::name::Name;
use crate::{CallOptions, Error, ErrorKind};

/// A quarter of what a connection takes, which leaves room for streams and plain calls.
const MOST_CALLS: usize = 1024;
/// What a connection takes of requests of a middling length.
const MOST_REQUEST_BYTES: usize = 4 << 20;

/// One method of a peer, as a tower [`Service`]. It needs the feature `tower`.
///
/// It is ready once the peer is connected and a place among its calls has been reserved. All the
/// services of one peer share 1,024 places, given out in turn while their unanswered requests
/// take less than 4 MiB. A place comes back when its call ends, even if nobody polls the call, or
/// when a service that holds it is dropped. A clone starts without one.
///
/// A dial that fails makes it ready too, and fails the next call, since tower discards a service
/// whose `poll_ready` has failed. That is kept for a malformed name and a node that has been shut
/// down. If the peer is back by then, or the failure is older than the
/// [redial interval](crate::Builder::max_redial_interval), that call is tried after all. A call
/// before it is ready fails as [`Full`](ErrorKind::Full).
pub struct Method {
    peer: Peer,
    name: Result<Name, Error>,
    options: CallOptions,
    readiness: Readiness,
}

enum Readiness {
    Unasked,
    Dialling(Mutex<Boxed<Result<(), Error>>>),
    /// With the time after which it says nothing of the peer any more.
    Unreachable(Error, Instant),
    InLine(Permit),
    Reserved(Permit),
}

impl Peer {
    /// A method of this peer as a tower service. It needs the feature `tower`.
    pub fn service(&self, method: &str) -> Method {
        self.service_with(method, CallOptions::new())
    }

    /// Like [`service`](Self::service), with a timeout or metadata for each call.
    pub fn service_with(&self, method: &str, options: CallOptions) -> Method {
        let name = Name::new(method).map_err(|why| Error::bad_name("method", method, why));
        Method { peer: self.clone(), name, options, readiness: Readiness::Unasked }
    }
}

impl Method {
    fn join_line(&self) -> Readiness {
        let gate = self.peer.route.gate.get_or_init(|| Gate::new(MOST_CALLS, MOST_REQUEST_BYTES));
        Readiness::InLine(gate.join())
    }
}

impl Service<Bytes> for Method {
    type Response = Bytes;
    type Error = Error;
    type Future = Call;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.name.as_ref().map_err(Error::clone)?;
        loop {
            self.peer.node.check_running()?;
            self.readiness = match &mut self.readiness {
                Readiness::Unasked if self.peer.is_connected() => self.join_line(),
                Readiness::Unasked => {
                    let peer = self.peer.clone();
                    Readiness::Dialling(Mutex::new(Box::pin(async move { peer.connect().await })))
                }
                Readiness::Dialling(dial) => match ready!(dial.get_mut().as_mut().poll(context)) {
                    Ok(()) => self.join_line(),
                    Err(error) => {
                        let node = &self.peer.node;
                        Readiness::Unreachable(error, node.environment.now() + node.longest_backoff)
                    }
                },
                Readiness::InLine(permit) => {
                    ready!(permit.poll_admitted(context));
                    match std::mem::replace(&mut self.readiness, Readiness::Unasked) {
                        Readiness::InLine(permit) => Readiness::Reserved(permit),
                        other => other,
                    }
                }
                Readiness::Unreachable(..) | Readiness::Reserved(_) => return Poll::Ready(Ok(())),
            };
        }
    }

    fn call(&mut self, request: Bytes) -> Call {
        let reserved = match std::mem::replace(&mut self.readiness, Readiness::Unasked) {
            Readiness::Reserved(permit) => Ok(Some(permit)),
            // It has said that it is ready, so this one call goes without a place.
            Readiness::Unreachable(_, until)
                if self.peer.is_connected() || self.peer.node.environment.now() > until =>
            {
                Ok(None)
            }
            Readiness::Unreachable(error, _) => Err(error),
            _ => {
                Err(Error::new(ErrorKind::Full, "the service was not ready; wait for `poll_ready`"))
            }
        };
        let admitted = self.name.clone().and_then(|name| Ok((name, reserved?)));
        Call::reserved(&self.peer, admitted, request, self.options.clone())
    }
}

impl Clone for Method {
    fn clone(&self) -> Self {
        let (peer, name, options) = (self.peer.clone(), self.name.clone(), self.options.clone());
        Self { peer, name, options, readiness: Readiness::Unasked }
    }
}

impl fmt::Debug for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut method = f.debug_struct("Method");
        method.field("peer", &self.peer).field("name", &self.name).finish_non_exhaustive()
    }
}

impl Node {
    /// Like [`serve`](Self::serve), with a tower service as the handler. It needs the feature
    /// `tower`.
    ///
    /// The service is never cloned. Requests wait in turn for its `poll_ready`, and their responses
    /// then run side by side. One that waits is still cancelled or timed out by its caller, and
    /// counts towards [`max_calls`](crate::Builder::max_calls). If `poll_ready` fails, the service
    /// is dropped, and every later call fails with that error's text.
    ///
    /// # Errors
    ///
    /// As for [`serve`](Self::serve).
    pub fn serve_service<S>(&self, method: &str, service: S) -> Result<(), Error>
    where
        S: Service<Request> + Send + 'static,
        S::Response: Into<Bytes>,
        S::Error: Into<HandlerError>,
        S::Future: Send,
    {
        // A service remembers one waker and one reservation, so only one request may ask it.
        let gate = Gate::new(1, usize::MAX);
        let service = Arc::new(Mutex::new(Ok(service)));
        let begin = move |request| {
            // As it arrives, since tasks on several threads start in any order.
            let (mut turn, service) = (gate.join(), Arc::clone(&service));
            Run::new(async move {
                poll_fn(|context| turn.poll_admitted(context)).await;
                let mut request = Some(request);
                let begin =
                    poll_fn(|context| poll_call(&mut service.lock(), context, &mut request));
                let response = begin.await?;
                drop(turn);
                response.await.map(Into::into).map_err(Into::into)
            })
        };
        self.add_service(method, serve::Service::Async(Arc::new(begin))).map(drop)
    }
}

/// Gives a request to a service once that is ready. One that has failed is replaced by its reason.
fn poll_call<S: Service<Request, Error: Into<HandlerError>>>(
    slot: &mut Result<S, String>,
    context: &mut Context<'_>,
    request: &mut Option<Request>,
) -> Poll<Result<S::Future, String>> {
    let service = slot.as_mut().map_err(|reason| reason.clone())?;
    Poll::Ready(match ready!(service.poll_ready(context)) {
        Ok(()) => Ok(service.call(request.take().expect("it is not polled after its result"))),
        Err(error) => {
            let reason = error.into().to_string();
            *slot = Err(reason.clone());
            Err(reason)
        }
    })
}
