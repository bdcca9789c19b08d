//! Ordered two-way streams of messages on a `Node`.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_lite::future::Boxed;

use super::command::Work;
use super::operation::poll_once;
use super::pipe::{Farewell, Pipe};
use super::{Operation, Peer};
use crate::wire::name::Name;
use crate::{CallOptions, Error, SendError};

/// An ordered two-way stream of messages. Clones name the same stream, so one task can send while
/// another receives. A reader that falls behind slows this stream's writer and nothing else.
///
/// On the side that opened it, dropping the last clone before the end cancels it and its handler.
/// [`close`](Self::close) waits for the end.
#[derive(Clone)]
pub struct Stream(Arc<Holder>);

struct Holder {
    pipe: Arc<Pipe>,
    peer: Peer,
    opened_here: bool,
}

impl Drop for Holder {
    fn drop(&mut self) {
        if !self.peer.node.is_inherited() {
            self.pipe.say(if self.opened_here { Farewell::Cancel } else { Farewell::Release });
        }
    }
}

impl Stream {
    pub(super) fn new(pipe: Arc<Pipe>, peer: Peer, opened_here: bool) -> Self {
        Self(Arc::new(Holder { pipe, peer, opened_here }))
    }

    pub(super) fn pipe(&self) -> &Arc<Pipe> {
        &self.0.pipe
    }

    #[cfg(feature = "tokio")]
    pub(super) fn was_opened_here(&self) -> bool {
        self.0.opened_here
    }

    /// Waits until the worker has all that has been sent.
    #[cfg(feature = "tokio")]
    pub(crate) async fn flushed(&self) -> Result<(), Error> {
        self.pipe().state.until(|state| state.flushed()).await
    }

    /// Who is at the other end.
    pub fn peer(&self) -> &Peer {
        &self.0.peer
    }

    /// Sends a message, once there is room for it.
    ///
    /// # Errors
    ///
    /// [`TooLarge`](crate::ErrorKind::TooLarge), [`Closed`](crate::ErrorKind::Closed) if this side
    /// has finished or the stream has ended well, or why the stream has failed.
    pub fn send<M: Into<Bytes>>(
        &self,
        message: M,
    ) -> Operation<impl Future<Output = Result<(), Error>> + Send + use<'_, M>> {
        let (pipe, mut message) = (self.pipe(), message.into());
        Operation::new(
            &self.0.peer.node,
            pipe.state.until(move |state| pipe.offer(state, &mut message)),
        )
    }

    /// Like [`send`](Self::send), but never waits.
    ///
    /// # Errors
    ///
    /// Also [`Full`](crate::ErrorKind::Full), if there is no room now.
    pub fn try_send(&self, message: impl Into<Bytes>) -> Result<(), Error> {
        let (pipe, mut message) = (self.pipe(), message.into());
        pipe.offer(&mut pipe.state.lock(), &mut message)
            .unwrap_or_else(|| Err(SendError::Full.into()))
    }

    /// Tells the peer, after what has been sent, that this side has no more. It can still receive.
    pub fn finish(&self) {
        self.pipe().finish();
    }

    /// The next message, or `None` once the peer has finished.
    ///
    /// # Errors
    ///
    /// Why the stream has failed, after all the messages that came before that.
    pub fn recv(
        &self,
    ) -> Operation<impl Future<Output = Result<Option<Bytes>, Error>> + Send + '_> {
        let pipe = self.pipe();
        Operation::new(&self.0.peer.node, pipe.state.until(|state| pipe.take(state)))
    }

    /// What [`recv`](Self::recv) would give at once, or `None` if it would wait.
    pub fn try_recv(&self) -> Option<Result<Option<Bytes>, Error>> {
        self.pipe().take(&mut self.pipe().state.lock())
    }

    /// [Finishes](Self::finish) it, discards what else the peer sends, and waits for the end. Only
    /// then does the side that opened it know that the handler did not fail. On the serving side
    /// it ends the stream well, whatever the handler returns afterwards.
    ///
    /// Once this has been polled, dropping it leaves this side finished, and what it has discarded
    /// is gone.
    ///
    /// # Errors
    ///
    /// Why the stream has failed.
    pub fn close(&self) -> Operation<impl Future<Output = Result<(), Error>> + Send + '_> {
        Operation::after_sending(&self.0.peer.node, async {
            self.finish();
            while self.recv().await?.is_some() {}
            if !self.0.opened_here {
                self.pipe().conclude();
            }
            self.pipe().state.until(|state| state.ended.clone()).await
        })
    }

    /// Ends it at once, for every clone. Messages that are on their way may be lost.
    pub fn cancel(&self) {
        self.pipe().say(Farewell::Cancel);
        self.pipe().end(Err(Error::cancelled().with_outcome(crate::Outcome::Unknown)));
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("peer", self.peer()).finish_non_exhaustive()
    }
}

/// The future of a new [`Stream`]. It is ready once there is a connection and the opening is on its
/// way; a refusal by the peer is the stream's own error. Its choices count until it is first
/// awaited or waited for, and dropping it cancels the stream.
#[must_use = "it does nothing until it is awaited or waited for"]
pub struct Open {
    peer: Peer,
    method: Result<Name, Error>,
    options: CallOptions,
    patient: bool,
    started: Option<Boxed<Result<Stream, Error>>>,
}

impl Peer {
    /// Opens a stream to a method that the peer [serves](crate::Node::serve_stream). It does not
    /// wait for the peer to accept, so a refusal, as of an unknown method, is an error of the stream.
    ///
    /// # Errors
    ///
    /// The opening fails as [`InvalidInput`](crate::ErrorKind::InvalidInput) for a malformed name,
    /// [`TimedOut`](crate::ErrorKind::TimedOut), or with the reason why the [dial](Self::connect)
    /// failed.
    pub fn open(&self, method: &str) -> Open {
        let method = Name::new(method).map_err(|why| Error::bad_name("method", method, why));
        Open {
            peer: self.clone(),
            method,
            options: CallOptions::new(),
            patient: false,
            started: None,
        }
    }
}

impl Open {
    /// How long the whole stream may last. By default only its opening has a
    /// [limit](crate::Builder::call_timeout).
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = Some(timeout);
        self
    }

    /// Adds a key and a value for the handler.
    pub fn metadata(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.options.metadata.push(key, value);
        self
    }

    /// Goes on waiting when a dial fails, until the peer is there or the time is up.
    pub fn wait_for_peer(mut self) -> Self {
        self.patient = true;
        self
    }

    /// Blocks the calling thread until the stream is open.
    ///
    /// # Errors
    ///
    /// As for [`Peer::open`], and [`InvalidInput`](crate::ErrorKind::InvalidInput) where [blocking
    /// is refused](Operation::wait).
    ///
    /// # Panics
    ///
    /// In an inline or deferred handler, where blocking would stop the reactor.
    pub fn wait(self) -> Result<Stream, Error> {
        self.peer.node.home.wait(self.started.is_some(), self)
    }

    /// Begins to open it, and returns the result if that is there. It never blocks.
    ///
    /// # Panics
    ///
    /// If it has returned the result before.
    pub fn try_wait(&mut self) -> Option<Result<Stream, Error>> {
        poll_once(self)
    }
}

impl Future for Open {
    type Output = Result<Stream, Error>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { peer, method, options, patient, started } = self.get_mut();
        let begin = || -> Boxed<Self::Output> {
            let (peer, method, patient) = (peer.clone(), method.clone(), *patient);
            let CallOptions { timeout, metadata } = std::mem::take(options);
            Box::pin(async move {
                let pipe = Pipe::new(&peer.route, &peer.node.settings);
                let work = Work::Stream { method: method?, metadata, pipe: Arc::clone(&pipe) };
                peer.start(pipe.ticket, timeout, patient, work);
                let stream = Stream::new(Arc::clone(&pipe), peer, true);
                let opened =
                    pipe.state.until(|state| state.id.map(|_| Ok(())).or(state.ended.clone()));
                opened.await.map(|()| stream)
            })
        };
        started.get_or_insert_with(begin).as_mut().poll(context)
    }
}

impl fmt::Debug for Open {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Open").field("peer", &self.peer).finish_non_exhaustive()
    }
}
