//! A node's methods, and the kinds of handler.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::sync::Arc;

use bytes::Bytes;
use futures_lite::FutureExt;

use super::listener::Door;
use super::operation::{ROLE, ThreadRole, contain, poll_once};
use super::pipe::Farewell;
use super::request::{DROPPED, PANICKED, Share};
use super::{Node, Request, Responder, Stream, Task};
use crate::Error;
use crate::wire::name::Name;

/// Why a handler failed: any error, or a string with `.into()`. The caller gets its text.
pub type HandlerError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Clone)]
pub(super) enum Service {
    Inline(Arc<dyn Fn(Request) -> Result<Bytes, HandlerError> + Send + Sync>),
    Deferred(Arc<dyn Fn(Request, Responder) + Send + Sync>),
    Async(Arc<dyn Fn(Request) -> Run + Send + Sync>),
    Stream(Arc<dyn Fn(Request, Stream, Share) -> Task + Send + Sync>),
    Listener(Arc<Door>),
}

/// An async handler's work on one call. None of it happens before the first poll.
pub(super) struct Run(Pin<Box<dyn Future<Output = Result<Bytes, HandlerError>> + Send>>);

impl Run {
    pub fn new(work: impl Future<Output = Result<Bytes, HandlerError>> + Send + 'static) -> Self {
        Self(Box::pin(work))
    }

    /// Its answer, unless it has to wait. Then only a task's poll gives it a real waker.
    pub fn try_finish(&mut self) -> Option<Result<Bytes, String>> {
        let poll = || Some(poll_once(&mut self.0)?.map_err(|error| error.to_string()));
        ThreadRole::Handlers.play(|| contain(poll)).unwrap_or_else(|| Some(Err(PANICKED.into())))
    }

    pub fn into_task(self, mut responder: Responder) -> Task {
        Box::pin(async move {
            if let Some(answer) = unless(responder.cancelled(), self.0).await {
                responder.answer(answer);
            }
        })
    }
}

impl Node {
    /// Answers calls to `method` with an async handler. It runs on the node's
    /// [handler threads](crate::Builder::handler_threads) or the program's
    /// [runtime](crate::Builder::spawner), so it cannot stall a reactor.
    ///
    /// Its future is dropped if the call is cancelled or times out. An error or a panic fails that
    /// call alone.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the name is empty, longer than 200
    /// bytes, has a control character or is already served. [`Closed`](crate::ErrorKind::Closed)
    /// once the node is shutting down, and [`Exhausted`](crate::ErrorKind::Exhausted) if the
    /// handler threads cannot be started.
    pub fn serve<H, F, R>(&self, method: &str, handler: H) -> Result<(), Error>
    where
        H: Fn(Request) -> F + Send + Sync + 'static,
        F: Future<Output = Result<R, HandlerError>> + Send + 'static,
        R: Into<Bytes>,
    {
        let handler = Arc::new(handler);
        let begin = move |request| {
            let handler = Arc::clone(&handler);
            Run::new(async move { handler(request).await.map(Into::into) })
        };
        self.add_service(method, Service::Async(Arc::new(begin))).map(drop)
    }

    /// Answers calls to `method` on the reactor's own thread, which is fastest. Every connection
    /// of that reactor waits while the handler runs, so it must be short and never block.
    ///
    /// # Errors
    ///
    /// As for [`serve`](Self::serve).
    pub fn serve_inline<H, R>(&self, method: &str, handler: H) -> Result<(), Error>
    where
        H: Fn(Request) -> Result<R, HandlerError> + Send + Sync + 'static,
        R: Into<Bytes>,
    {
        let handler = move |request| handler(request).map(Into::into);
        self.add_service(method, Service::Inline(Arc::new(handler))).map(drop)
    }

    /// Like [`serve_inline`](Self::serve_inline), but the handler may pass the [`Responder`] on,
    /// to answer later from any thread.
    ///
    /// # Errors
    ///
    /// As for [`serve`](Self::serve).
    pub fn serve_deferred<H>(&self, method: &str, handler: H) -> Result<(), Error>
    where
        H: Fn(Request, Responder) + Send + Sync + 'static,
    {
        self.add_service(method, Service::Deferred(Arc::new(handler))).map(drop)
    }

    /// Takes the streams that peers [open](crate::Peer::open) to `method`, with an async handler
    /// that runs as for [`serve`](Self::serve). Either side may send any number of messages.
    ///
    /// The stream ends well when the handler has returned, and either both sides have finished or
    /// no clone of it is left. An error or a panic fails it, even after both have finished. Either
    /// way, what has been sent is delivered first. If the peer cancels the stream or its connection
    /// fails, the handler's future is dropped, so clean up in `Drop`.
    ///
    /// # Errors
    ///
    /// As for [`serve`](Self::serve).
    pub fn serve_stream<H, F>(&self, method: &str, handler: H) -> Result<(), Error>
    where
        H: Fn(Request, Stream) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), HandlerError>> + Send + 'static,
    {
        let handler = Arc::new(handler);
        let begin = move |request, stream: Stream, share| -> Task {
            let (handler, mut verdict) =
                (Arc::clone(&handler), Verdict(stream, Some(DROPPED.into())));
            Box::pin(async move {
                let (_share, verdict) = (share, &mut verdict);
                let run = async { handler(request, verdict.0.clone()).await };
                verdict.1 = unless(verdict.0.pipe().failed(), run).await.and_then(Result::err);
            })
        };
        self.add_service(method, Service::Stream(Arc::new(begin))).map(drop)
    }

    pub(super) fn add_service(&self, method: &str, service: Service) -> Result<Name, Error> {
        let name = Name::new(method).map_err(|why| Error::bad_name("method", method, why))?;
        let mut services = self.0.services.write();
        self.0.check_running()?;
        if services.contains_key(method) {
            return Err(Error::already_served(method));
        }
        if matches!(service, Service::Async(_) | Service::Stream(_)) {
            self.0.shared.start_handler_threads()?;
        }
        services.insert(name.clone(), service);
        Ok(name)
    }
}

/// Fails a stream, with this reason, unless its handler has returned well.
struct Verdict(Stream, Option<String>);

impl Drop for Verdict {
    fn drop(&mut self) {
        if self.0.peer().node.is_inherited() {
            return;
        }
        match self.1.take() {
            Some(reason) => self.0.pipe().say(Farewell::Reject(reason)),
            None => self.0.pipe().conclude(),
        }
    }
}

/// Runs a handler, unless or until it is not wanted any more.
async fn unless<T>(
    unwanted: impl Future<Output = ()>,
    handler: impl Future<Output = Result<T, HandlerError>>,
) -> Option<Result<T, String>> {
    let mut handler = pin!(async { handler.await.map_err(|error| error.to_string()) });
    // On the program's runtime too, a handler that drops the node must not wait for itself.
    let handler = AssertUnwindSafe(poll_fn(|context| match ROLE.get() {
        ThreadRole::Program => ThreadRole::Handlers.play(|| handler.as_mut().poll(context)),
        _ => handler.as_mut().poll(context),
    }));
    let handled =
        async { Some(handler.catch_unwind().await.unwrap_or_else(|_| Err(PANICKED.into()))) };
    async {
        unwanted.await;
        None
    }
    .or(handled)
    .await
}
