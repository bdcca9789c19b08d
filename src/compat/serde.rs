//! Typed calls. Requests and replies are encoded with postcard, whose format is stable.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Call, Error, ErrorKind, HandlerError, Node, Outcome, Peer, Request};

fn encode<T: Serialize + ?Sized>(what: &str, value: &T) -> Result<Bytes, Error> {
    let failed =
        |why| Error::new(ErrorKind::Codec, format_args!("cannot encode the {what}: {why}"));
    postcard::to_stdvec(value).map(Bytes::from).map_err(failed)
}

/// Bytes left over are refused too, as the likeliest sign that the two sides' types differ.
fn decode<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T, Error> {
    let why = match super::nesting::take_from_bytes(bytes) {
        Ok((value, 0)) => return Ok(value),
        Ok((_, left)) => format!("{left} bytes are left over"),
        Err(why) => why,
    };
    let name = std::any::type_name::<T>();
    let message = format!("cannot decode the {what} as {name}: {why}; use one type on both sides");
    Err(Error::new(ErrorKind::Codec, message).with_outcome(Outcome::Failed))
}

impl Node {
    /// Like [`serve`](Self::serve), for a handler that takes and returns values. They are encoded
    /// with [postcard](https://docs.rs/postcard), which has no field names: a type that must change
    /// needs a new method, or a new variant at the end of an enum. It needs the feature `serde`.
    ///
    /// A request that does not decode fails its call, but types are not sent, so one of another type
    /// may decode to a wrong value. For errors that callers can match on, return a `Result` as the
    /// value. A value of a recursive type fails to decode once that takes 256 KiB of stack,
    /// typically after hundreds or thousands of levels. Take no sequence of a type that encodes to
    /// nothing, such as `Vec<()>`: decoding it runs for whatever length a peer claims.
    ///
    /// # Errors
    ///
    /// As for [`serve`](Self::serve).
    pub fn serve_typed<H, F, A, R>(&self, method: &str, handler: H) -> Result<(), Error>
    where
        H: Fn(A, Request) -> F + Send + Sync + 'static,
        F: Future<Output = Result<R, HandlerError>> + Send + 'static,
        A: DeserializeOwned,
        R: Serialize,
    {
        self.serve(method, move |request| {
            let run = decode("request", request.body()).map(|argument| handler(argument, request));
            async move { Ok(encode("reply", &run?.await?)?) }
        })
    }
}

impl Peer {
    /// Like [`call`](Self::call), to a method that is [served with values](Node::serve_typed). It
    /// needs the feature `serde`.
    ///
    /// # Errors
    ///
    /// Those of a [`Call`], or [`Codec`](ErrorKind::Codec) if a value cannot be encoded or decoded.
    pub fn call_typed<R: DeserializeOwned>(
        &self,
        method: &str,
        argument: &(impl Serialize + ?Sized),
    ) -> TypedCall<R> {
        TypedCall(self.call_or_fail(method, encode("request", argument)), PhantomData)
    }
}

/// A [`Call`] whose reply is decoded. If it cannot be, the error is of the kind
/// [`Codec`](ErrorKind::Codec). Dropping it cancels the call and its handler.
#[must_use = "it does nothing until it is awaited, waited for or started"]
pub struct TypedCall<R>(Call, PhantomData<fn() -> R>);

impl<R: DeserializeOwned> TypedCall<R> {
    /// As [`Call::timeout`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(self.0.timeout(timeout), PhantomData)
    }

    /// As [`Call::metadata`].
    pub fn metadata(self, key: &str, value: impl AsRef<[u8]>) -> Self {
        Self(self.0.metadata(key, value), PhantomData)
    }

    /// As [`Call::wait_for_peer`].
    pub fn wait_for_peer(self) -> Self {
        Self(self.0.wait_for_peer(), PhantomData)
    }

    /// As [`Call::start`].
    pub fn start(self) -> Self {
        Self(self.0.start(), PhantomData)
    }

    /// As [`Call::wait`].
    ///
    /// # Errors
    ///
    /// As for [`Call::wait`], and [`Codec`](ErrorKind::Codec) if the request does not encode or the
    /// reply does not decode.
    pub fn wait(self) -> Result<R, Error> {
        decode("reply", &self.0.wait()?)
    }

    /// As [`Call::try_wait`].
    ///
    /// # Panics
    ///
    /// If it has returned the result before.
    pub fn try_wait(&mut self) -> Option<Result<R, Error>> {
        self.0.try_wait().map(|reply| decode("reply", &reply?))
    }
}

impl<R: DeserializeOwned> Future for TypedCall<R> {
    type Output = Result<R, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(context).map(|reply| decode("reply", &reply?))
    }
}

impl<R> fmt::Debug for TypedCall<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
