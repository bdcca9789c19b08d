//! Whatever a node receives, as a `futures` stream.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_lite::stream::{Boxed, StreamExt, try_unfold};
use parking_lot::Mutex;

use crate::{ByteStream, Error, Listener, Message, Node, Stream, Subscription, Update};

/// What a handle receives, as a [`Stream`](futures_lite::Stream) of the `futures` crates. It needs
/// the feature `tokio`, but works on any runtime.
///
/// It holds a clone of its handle and takes nothing ahead, so dropping it loses nothing. After an
/// error it ends.
#[must_use = "it does nothing until it is polled"]
// The lock is never taken. It makes this `Sync`, as handles are.
pub struct Incoming<T>(Mutex<Boxed<Result<T, Error>>>);

impl<T> Incoming<T> {
    fn new<H, F>(handle: H, next: impl FnMut(H) -> F + Send + 'static) -> Self
    where
        H: Send + 'static,
        F: Future<Output = Result<Option<(T, H)>, Error>> + Send + 'static,
    {
        Self(Mutex::new(try_unfold(handle, next).fuse().boxed()))
    }
}

impl<T> futures_lite::Stream for Incoming<T> {
    type Item = Result<T, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut().0.get_mut().poll_next(context)
    }
}

impl<T> fmt::Debug for Incoming<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming").finish_non_exhaustive()
    }
}

impl Stream {
    /// What [`recv`](Self::recv) gives, until the peer has finished. It needs the feature `tokio`.
    pub fn incoming(&self) -> Incoming<Bytes> {
        Incoming::new(self.clone(), |stream| async {
            let message = stream.recv().await?;
            Ok(message.map(|message| (message, stream)))
        })
    }
}

impl Subscription {
    /// What [`recv`](Self::recv) gives. It ends only with an error. It needs the feature `tokio`.
    pub fn incoming(&self) -> Incoming<Update> {
        Incoming::new(self.clone(), |subscription| async {
            let update = subscription.recv().await?;
            Ok(Some((update, subscription)))
        })
    }
}

impl Node {
    /// What [`recv`](Self::recv) gives, until the node has been shut down. It needs the feature
    /// `tokio`.
    pub fn incoming(&self) -> Incoming<Message> {
        Incoming::new(self.clone(), |node| async {
            let message = node.recv().await.ok();
            Ok(message.map(|message| (message, node)))
        })
    }
}

impl Listener {
    /// The streams that it [accepts](Self::accept), as bytes, until the node has been shut down.
    /// That is what servers take in place of a TCP listener. It needs the feature `tokio`.
    pub fn into_incoming(self) -> Incoming<ByteStream> {
        Incoming::new(self, |listener| async {
            let accepted = listener.accept().await.ok();
            Ok(accepted.map(|(_, stream)| (stream.into(), listener)))
        })
    }
}
