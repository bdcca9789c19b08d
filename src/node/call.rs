//! A call from a `Node`.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use super::Peer;
use super::command::{Command, Ticket, Work};
#[cfg(feature = "tower")]
use super::gate::Permit;
use super::operation::{poll_once, wake};
use super::peer::Route;
use crate::wire::name::Name;
use crate::{CallId, CallOptions, Error, ErrorKind};

/// The most calls to one peer, sent or waiting their turn.
const MAX_CALLS: usize = 1 << 16;

/// What a call's future and its reactor share.
pub(super) struct CallSlot {
    pub route: Arc<Route>,
    pub ticket: Ticket,
    pub state: Mutex<CallState>,
}

#[derive(Default)]
pub(super) struct CallState {
    /// Set once the worker has it.
    pub id: Option<CallId>,
    result: Option<Result<Bytes, Error>>,
    waker: Option<Waker>,
    #[cfg(feature = "tower")]
    permit: Option<Permit>,
}

impl CallSlot {
    /// The reactor does this once for each.
    pub fn complete(&self, result: Result<Bytes, Error>) {
        self.route.calls.fetch_sub(1, Ordering::Relaxed);
        let mut state = self.state.lock();
        state.result = Some(result);
        let waker = state.waker.take();
        #[cfg(feature = "tower")]
        let _permit = state.permit.take();
        drop(state);
        waker.into_iter().for_each(wake);
    }
}

/// A call, and the future of its reply. It is sent when it is first awaited, waited for or
/// [started](Self::start), and its choices count only until then.
///
/// Dropping it cancels the call and its handler. An error's [`outcome`](Error::outcome) says
/// whether the handler may have run.
#[must_use = "it does nothing until it is awaited, waited for or started"]
pub struct Call {
    peer: Peer,
    options: CallOptions,
    patient: bool,
    stage: Stage,
}

enum Stage {
    Unsent(Result<(Name, Bytes), Error>),
    Sent(Arc<CallSlot>),
    Over,
}

impl Peer {
    /// Calls a method of the peer. Many calls may be in flight at once, in no particular order.
    ///
    /// Those beyond what a connection takes wait their turn. With 65,536 calls to this peer under
    /// way, another fails as [`Full`](ErrorKind::Full).
    ///
    /// # Errors
    ///
    /// The call fails as [`InvalidInput`](ErrorKind::InvalidInput) for a malformed name,
    /// [`UnknownMethod`](ErrorKind::UnknownMethod) or [`Overloaded`](ErrorKind::Overloaded) if the
    /// peer turns it away, [`Remote`](ErrorKind::Remote) if the handler fails,
    /// [`TooLarge`](ErrorKind::TooLarge), [`TimedOut`](ErrorKind::TimedOut), or with the reason why
    /// the [dial](Self::connect) or the connection failed.
    pub fn call(&self, method: &str, request: impl Into<Bytes>) -> Call {
        self.call_or_fail(method, Ok(request.into()))
    }

    pub(crate) fn call_or_fail(&self, method: &str, request: Result<Bytes, Error>) -> Call {
        let name = Name::new(method).map_err(|why| Error::bad_name("method", method, why));
        let stage = Stage::Unsent(name.and_then(|name| Ok((name, request?))));
        Call { peer: self.clone(), options: CallOptions::new(), patient: false, stage }
    }
}

impl Call {
    /// How long it may take, dialling included, in place of the
    /// [default](crate::Builder::call_timeout). The handler is told how much of that is left.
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

    /// Sends it now, so that many can be in flight before any is awaited.
    pub fn start(mut self) -> Self {
        self.send();
        self
    }

    /// Blocks the calling thread until the reply has come.
    ///
    /// # Errors
    ///
    /// As for [`Peer::call`], and [`InvalidInput`](ErrorKind::InvalidInput) where [blocking is
    /// refused](crate::Operation::wait).
    ///
    /// # Panics
    ///
    /// In an inline or deferred handler, where blocking would stop the reactor.
    pub fn wait(self) -> Result<Bytes, Error> {
        self.peer.node.home.wait(matches!(self.stage, Stage::Sent(_)), self)
    }

    /// Sends it if it has not been sent, and returns the result if that is there. It never blocks.
    ///
    /// # Panics
    ///
    /// If it has returned the result before.
    pub fn try_wait(&mut self) -> Option<Result<Bytes, Error>> {
        poll_once(self)
    }

    fn send(&mut self) {
        let Stage::Unsent(Ok(_)) = self.stage else { return };
        let route = &self.peer.route;
        if route.calls.fetch_add(1, Ordering::Relaxed) >= MAX_CALLS {
            route.calls.fetch_sub(1, Ordering::Relaxed);
            let message = format!("{MAX_CALLS} calls to {} are under way; await some", self.peer);
            self.stage = Stage::Unsent(Err(Error::new(ErrorKind::Full, message)));
            return;
        }
        self.send_counted(CallState::default());
    }

    /// Sends a call at once in the place that has been reserved for it.
    #[cfg(feature = "tower")]
    pub(super) fn reserved(
        peer: &Peer,
        admitted: Result<(Name, Option<Permit>), Error>,
        request: Bytes,
        options: CallOptions,
    ) -> Self {
        let mut call = Self { peer: peer.clone(), options, patient: false, stage: Stage::Over };
        match admitted {
            Ok((method, mut permit)) => {
                permit.iter_mut().for_each(|permit| permit.weigh(request.len()));
                peer.route.calls.fetch_add(1, Ordering::Relaxed);
                call.stage = Stage::Unsent(Ok((method, request)));
                call.send_counted(CallState { permit, ..CallState::default() });
            }
            Err(error) => call.stage = Stage::Unsent(Err(error)),
        }
        call
    }

    fn send_counted(&mut self, state: CallState) {
        let route = &self.peer.route;
        let ticket = route.commands.ticket();
        let slot = Arc::new(CallSlot { route: Arc::clone(route), ticket, state: state.into() });
        let unsent = std::mem::replace(&mut self.stage, Stage::Sent(Arc::clone(&slot)));
        let Stage::Unsent(Ok((method, body))) = unsent else { return };
        let CallOptions { timeout, metadata } = std::mem::take(&mut self.options);
        let timeout = timeout.unwrap_or(self.peer.node.settings.call_timeout);
        let work = Work::Call { method, body, metadata, slot };
        self.peer.start(ticket, Some(timeout), self.patient, work);
    }
}

impl Future for Call {
    type Output = Result<Bytes, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.send();
        let result = match &self.stage {
            Stage::Unsent(Err(error)) => Err(error.clone()),
            Stage::Sent(slot) => {
                let mut state = slot.state.lock();
                let Some(result) = state.result.take() else {
                    let replaced = state.waker.replace(context.waker().clone());
                    drop(state);
                    drop(replaced);
                    return Poll::Pending;
                };
                result
            }
            Stage::Unsent(Ok(_)) | Stage::Over => panic!("a call was polled after its result"),
        };
        self.stage = Stage::Over;
        Poll::Ready(result)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if let Stage::Sent(slot) = std::mem::replace(&mut self.stage, Stage::Over)
            && !self.peer.node.is_inherited()
            && { slot.state.lock().result.is_none() }
        {
            self.peer.route.commands.push(Command::Cancel(slot));
        }
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("peer", &self.peer).finish_non_exhaustive()
    }
}
