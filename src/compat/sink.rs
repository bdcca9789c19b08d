//! Whatever a node sends to, as a `futures` sink.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_lite::future::Boxed;
use futures_sink::Sink;
use parking_lot::Mutex;

use crate::{Error, ErrorKind, Peer, Publisher, SendError, Stream};

/// A [`Sink`] for the messages of a stream, a peer or a topic. It needs the feature `tokio`, but
/// works on any runtime.
///
/// A message that finds no room waits in the sink, which is not ready until that has gone. Dropping
/// the sink loses that one message, so flush or close it first.
///
/// | Of a | A flush waits until | Closing also |
/// | --- | --- | --- |
/// | [`Stream`] | the reactor has taken all | [finishes](Stream::finish) the stream |
/// | [`Peer`] | the peer's node [has all](Peer::flush), which takes a round trip | |
/// | [`Publisher`] | all are [published](Publisher::publish) | |
#[must_use = "it does nothing until it is given a message"]
pub struct MessageSink {
    target: Target,
    // The lock is never taken. It makes this `Sync`, as handles are.
    waiting: Mutex<Option<Boxed<Result<(), Error>>>>,
    /// What waits is a flush of all that the sink has been given.
    flushing: bool,
}

#[derive(Clone, Debug)]
enum Target {
    Stream(Stream),
    Peer(Peer),
    Publisher(Publisher),
}

impl Target {
    fn into_sink(self) -> MessageSink {
        MessageSink { target: self, waiting: Mutex::new(None), flushing: false }
    }

    fn try_send(&self, message: Bytes) -> Result<(), Error> {
        match self {
            Self::Stream(stream) => stream.try_send(message),
            Self::Peer(peer) => peer.try_send(message),
            Self::Publisher(publisher) => publisher.try_publish(message).map(drop),
        }
    }

    async fn send(self, message: Bytes) -> Result<(), Error> {
        match self {
            Self::Stream(stream) => stream.send(message).await,
            Self::Peer(peer) => peer.send(message).await,
            Self::Publisher(publisher) => publisher.publish(message).await.map(drop),
        }
    }

    async fn flush(self) -> Result<(), Error> {
        match self {
            Self::Stream(stream) => stream.flushed().await,
            Self::Peer(peer) => peer.flush().await,
            Self::Publisher(_) => Ok(()),
        }
    }
}

impl MessageSink {
    fn poll_waiting(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let Some(waiting) = self.waiting.get_mut() else { return Poll::Ready(Ok(())) };
        let outcome = ready!(waiting.as_mut().poll(context));
        (*self.waiting.get_mut(), self.flushing) = (None, false);
        Poll::Ready(outcome)
    }

    /// A flush that was given up holds no message back.
    fn forget_flush(&mut self) {
        if std::mem::take(&mut self.flushing) {
            *self.waiting.get_mut() = None;
        }
    }
}

impl Sink<Bytes> for MessageSink {
    type Error = Error;

    fn poll_ready(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if self.flushing { Poll::Ready(Ok(())) } else { self.poll_waiting(context) }
    }

    fn start_send(mut self: Pin<&mut Self>, message: Bytes) -> Result<(), Error> {
        self.forget_flush();
        if self.waiting.get_mut().is_some() {
            return Err(SendError::Full.into());
        }
        match self.target.try_send(message.clone()) {
            Err(error) if error.kind() == ErrorKind::Full => {
                *self.waiting.get_mut() = Some(Box::pin(self.target.clone().send(message)));
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if !self.flushing {
            ready!(self.poll_waiting(context))?;
            *self.waiting.get_mut() = Some(Box::pin(self.target.clone().flush()));
            self.flushing = true;
        }
        self.poll_waiting(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        ready!(self.as_mut().poll_ready(context))?;
        if let Target::Stream(stream) = &self.target {
            stream.finish();
        }
        self.poll_flush(context)
    }
}

impl fmt::Debug for MessageSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MessageSink").field(&self.target).finish()
    }
}

impl Stream {
    /// A sink that [sends](Self::send) on a clone of this stream. It needs the feature `tokio`.
    pub fn sink(&self) -> MessageSink {
        Target::Stream(self.clone()).into_sink()
    }
}

impl Peer {
    /// A sink that [sends](Self::send) one-way messages. It needs the feature `tokio`.
    pub fn sink(&self) -> MessageSink {
        Target::Peer(self.clone()).into_sink()
    }
}

impl Publisher {
    /// A sink that [publishes](Self::publish). It needs the feature `tokio`.
    pub fn sink(&self) -> MessageSink {
        Target::Publisher(self.clone()).into_sink()
    }
}
