//! A stream as bytes, for tokio's I/O traits.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::coop;

use super::pipe::{Farewell, PipeState};
use super::watched::Turn;
use super::{Peer, Stream};
use crate::Error;

/// Long enough to cost little, and short enough for the reader to start while the rest is written.
const LONGEST_WRITE: usize = 64 << 10;

/// A [`Stream`] without its message boundaries, to use in place of a TCP socket. It needs the
/// feature `tokio`, but works on any runtime.
///
/// - A write becomes one message, and leaves without a flush.
/// - A flush waits until the reactor has taken all that was written. As with TCP, that does not
///   say that the peer has it.
/// - A shutdown flushes and [finishes](Stream::finish) this side, which can still read.
/// - A read gives 0 only after the peer has finished. Any other end is an error, which
///   [holds](io::Error::downcast) an [`Error`].
///
/// Dropping it finishes the stream for every clone, and discards what comes later. What was written
/// is still delivered. In a [handler](crate::Node::serve_stream) that waits for the handler to
/// return, so that its failure is not read as the end. The opener's is cancelled, with whatever has
/// not left yet, if the peer then sends more than a [window](crate::Builder::stream_window), or
/// neither reads nor ends the stream for the [stall timeout](crate::Builder::stall_timeout).
#[derive(Debug)]
pub struct ByteStream {
    stream: Stream,
    unread: Bytes,
    reading: Turn,
    writing: Turn,
}

impl From<Stream> for ByteStream {
    fn from(stream: Stream) -> Self {
        Self { stream, unread: Bytes::new(), reading: Turn::default(), writing: Turn::default() }
    }
}

impl ByteStream {
    /// Who is at the other end.
    pub fn peer(&self) -> &Peer {
        self.stream.peer()
    }

    /// Leaves `unread` empty only at the end.
    fn poll_fill(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let pipe = self.stream.pipe();
        while self.unread.is_empty() {
            let budget = ready!(coop::poll_proceed(context));
            let next = ready!(pipe.state.poll(&mut self.reading, context, |it| pipe.take(it)));
            budget.made_progress();
            let Some(message) = next? else { break };
            self.unread = message;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if buffer.remaining() > 0 {
            ready!(self.poll_fill(context))?;
            let len = self.unread.len().min(buffer.remaining());
            buffer.put_slice(&self.unread[..len]);
            self.consume(len);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncBufRead for ByteStream {
    fn poll_fill_buf(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        ready!(this.poll_fill(context))?;
        Poll::Ready(Ok(&this.unread))
    }

    fn consume(mut self: Pin<&mut Self>, len: usize) {
        if len < self.unread.len() {
            self.unread.advance(len);
        } else {
            self.unread = Bytes::new();
        }
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let offered = slices.iter().fold(0usize, |sum, slice| sum.saturating_add(slice.len()));
        if offered == 0 {
            return Poll::Ready(Ok(0));
        }
        let budget = ready!(coop::poll_proceed(context));
        let Self { stream, writing, .. } = self.get_mut();
        let pipe = stream.pipe();
        let written = ready!(pipe.state.poll(writing, context, |state| {
            let len = offered.min(LONGEST_WRITE).min(pipe.backlog).min(state.longest).max(1);
            let admitted = pipe.admits(state, len)?;
            Some(admitted.map(|()| pipe.accept(state, gather(slices, len))).map(|()| len))
        }));
        budget.made_progress();
        Poll::Ready(Ok(written?))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { stream, writing, .. } = self.get_mut();
        let flushed = |state: &mut PipeState| state.flushed();
        stream.pipe().state.poll(writing, context, flushed).map_err(io::Error::from)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.finish();
        self.poll_flush(context)
    }
}

impl Drop for ByteStream {
    fn drop(&mut self) {
        if !self.stream.peer().node.is_inherited() {
            let pipe = self.stream.pipe();
            pipe.state.leave(&mut self.reading);
            pipe.state.leave(&mut self.writing);
            if self.stream.was_opened_here() {
                pipe.finish();
                pipe.say(Farewell::HangUp { discarded: 0 });
            } else {
                pipe.let_go();
            }
        }
    }
}

fn gather(slices: &[IoSlice<'_>], len: usize) -> Bytes {
    let mut message = Vec::with_capacity(len);
    for slice in slices {
        message.extend_from_slice(&slice[..slice.len().min(len - message.len())]);
    }
    message.into()
}
